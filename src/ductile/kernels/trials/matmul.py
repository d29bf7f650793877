"""The trials of batched matmuls and norms: they must match their plain forms, and not depend on the batch size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.matmul import batched_matmul, normalise_batch
from ductile.kernels.trials.trial import Mismatch, Trial, random_tensors, require_close, require_same_bits


def trials(dtype: torch.dtype) -> list[Trial]:
    """There are no kernels for fp64."""
    both = [Trial("batched_matmul", _try_matmuls, (dtype,)), Trial("normalise_batch", _try_norms, (dtype,))]
    return [] if dtype == torch.float64 else both


def _try_matmuls(device: torch.device, dtype: torch.dtype) -> None:
    def matmuls(multiply: Callable[..., Any], wide: Tensor, tall: Tensor, square: Tensor) -> list[Any]:
        """The matmuls of a Newton-Schulz step, on both wide and tall matrices."""
        square = square + square.mT
        small = square[:, :48, :48].contiguous()
        return [
            multiply(wide, wide.mT, None, beta=0, symmetric=True),
            multiply(tall.mT, tall, None, beta=0, symmetric=True),
            multiply(small, small, small, beta=-4.7, alpha=2.1, symmetric=True),
            multiply(square, wide, wide, beta=3.4),
            multiply(tall, small.mT, tall, beta=3.4),
        ]

    inputs = random_tensors(device, dtype, (2, 144, 160), (2, 80, 48), (2, 144, 144))
    _require_alone(matmuls, batched_matmul.on("gpu"), batched_matmul.plain, inputs)


def _try_norms(device: torch.device, dtype: torch.dtype) -> None:
    def normalised(normalise: Callable[..., Any], matrices: Tensor) -> list[Any]:
        copy = matrices.clone()
        return [None if normalise(copy, 1e-7) is NotImplemented else copy]

    _require_alone(
        normalised, normalise_batch.on("gpu"), normalise_batch.plain, random_tensors(device, dtype, (2, 144, 240))
    )


def _require_alone(run: Callable[..., list[Any]], kernel: Any, plain: Any, inputs: list[Tensor]) -> None:
    together = run(kernel, *inputs)
    if not all(isinstance(result, Tensor) for result in together):
        raise Mismatch("it declined its trial's tensors")
    require_close(together, run(plain, *(tensor.cpu().float() for tensor in inputs)), inputs[0].dtype)
    alone = run(kernel, *(tensor[1:].clone() for tensor in inputs))
    require_same_bits(alone, [result[1:] for result in together], "depends on the rest of its batch")
