"""The trial of a projection with an adapter."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ductile.kernels.projection import Factors, Weight, project
from ductile.kernels.trials.trial import Trial, random_tensors, require_like_plain


def trials(dtype: torch.dtype) -> list[Trial]:
    return [Trial(project.name, _project, (dtype,))]


def _project(device: torch.device, dtype: torch.dtype) -> None:
    def apply(form: Callable[..., Tensor], rows: Tensor, matrix: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return form(rows, Weight(48, 64, [matrix], lambda: matrix, adapters=[Factors(a, b, 2.0)]))

    inputs = [tensor / 4 for tensor in random_tensors(device, dtype, (37, 64), (48, 64), (8, 64), (48, 8))]
    kernel, plain = (functools.partial(apply, form) for form in (project.on(device.type), project.plain))
    require_like_plain(kernel, plain, inputs)
