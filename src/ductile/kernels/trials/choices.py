"""The trials of the kernels that sum a token's expert outputs."""

import torch

from ductile.kernels.layers import combine, sum_of_choices
from ductile.kernels.trials.trial import Trial, random_tensors, require_close, require_rows_alone, require_same_bits


def trials(dtype: torch.dtype) -> list[Trial]:
    return [Trial(combine.name, _combine, (dtype,)), Trial(sum_of_choices.name, _sum, (dtype,))]


def _combine(device: torch.device, dtype: torch.dtype) -> None:
    require_rows_alone(
        lambda rows, weights: combine.on(device.type)(rows, weights, dtype),
        lambda rows, weights: combine.plain(rows, weights, torch.float32),
        *random_tensors(device, dtype, (9, 3, 528), (9, 3)),
    )


def _sum(device: torch.device, dtype: torch.dtype) -> None:
    kernel, (rows,) = sum_of_choices.on(device.type), random_tensors(device, dtype, (19, 3, 272))
    sums = kernel(rows)
    require_close([sums], [sum_of_choices.plain(rows.float())], dtype)
    require_same_bits([kernel(rows[5:].clone())], [sums[5:]], "depends on a row's neighbours")
