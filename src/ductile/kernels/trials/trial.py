"""A trial, and the comparisons that trials are made of. Each comparison raises `Mismatch` if it fails."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}


@dataclass(frozen=True)
class Trial:
    """A kernel's self-test. `run(device, *settings)` calls it through `Operation.on`, and raises if it fails."""

    kernel: str  # the operation's name
    run: Callable[..., None]
    settings: tuple[Hashable, ...] = ()


class Mismatch(Exception):
    """A kernel gave a wrong result."""


def random_tensors(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Normally distributed tensors from a private generator, so that a trial leaves the run's random state alone."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=torch.float32).to(dtype).to(device) for shape in shapes]


def with_gradients(function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the function's outputs, followed by each input's gradient.

    The upstream gradient is an elementwise function of the output, so a row gets the same one in any batch.
    """
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        result = function(*leaves)
        if result is NotImplemented:
            raise Mismatch("it declined its trial's tensors")
        outputs = [result] if isinstance(result, Tensor) else [*result]
        gradients = torch.autograd.grad(outputs, leaves, [out.detach().tanh() + 0.25 for out in outputs])
    return [*(out.detach() for out in outputs), *gradients]


def require_close(actual: Sequence[Tensor], expected: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Check that each tensor's error, relative to its norm, is within the tolerance of that dtype."""
    for ours, plain in zip(actual, expected, strict=True):
        ours, plain = ours.cpu().double(), plain.cpu().double()
        if ours.shape != plain.shape or not (ours - plain).norm() <= _TOLERANCES[dtype] * plain.norm():
            raise Mismatch("it differs from its plain form")


def require_same_bits(actual: Sequence[Tensor], expected: Sequence[Tensor], fault: str) -> None:
    """Check that the bytes are equal. `fault` completes an error message that starts with "it"."""
    for ours, other in zip(actual, expected, strict=True):
        if not torch.equal(*(t.cpu().flatten().contiguous().view(torch.uint8) for t in (ours, other))):
            raise Mismatch(f"it {fault}")


def require_like_plain(kernel: Callable[..., Any], plain: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Check forward and backward against the plain form in fp32, and check that a second run has the same bits.

    Returns the kernel's `with_gradients`.
    """
    actual = with_gradients(kernel, inputs)
    require_close(actual, with_gradients(plain, [tensor.float() for tensor in inputs]), inputs[0].dtype)
    require_same_bits(with_gradients(kernel, inputs), actual, "differs from one run to the next")
    return actual


def require_rows_alone(kernel: Callable[..., Any], plain: Callable[..., Any], *by_row: Tensor, shared: int = 0) -> None:
    """Do `require_like_plain`, and check that some rows give the same bits without the others (batch invariance).

    The first dim of each input is the row, except for the last `shared` inputs, which all rows use.
    """
    among_all, count = require_like_plain(kernel, plain, by_row), len(by_row) - shared
    some = slice(1, len(by_row[0]) // 2 + 2)
    alone = with_gradients(kernel, [*(tensor[some].clone() for tensor in by_row[:count]), *by_row[count:]])
    kept = len(alone) - shared
    require_same_bits(alone[:kept], [t[some] for t in among_all[:kept]], "depends on a row's neighbours")
