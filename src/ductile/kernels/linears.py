"""Linear layers and embeddings. Only CPUs have kernels for these: on a GPU, cuBLAS is the fastest."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.choice import Operation


@Operation
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, weight, bias)


@Operation
def linears(input: Tensor, layers: Sequence[tuple[Tensor, Tensor | None]]) -> Sequence[Tensor]:
    """Apply several (weight, bias) pairs to one input."""
    return [F.linear(input, *layer) for layer in layers]


@Operation
def feed_forward(input: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(input, gate)) * F.linear(input, up), down)


@Operation
def embedding(table: Tensor, tokens: Tensor, padding: int | None) -> Tensor:
    return F.embedding(tokens, table, padding)


def set_gradient_buffer(weight: Tensor, buffer: Callable[[], Tensor]) -> None:
    """Let backward write this weight's gradient straight into the contiguous tensor that `buffer` returns."""
    vars(weight)["_gradient_buffer"] = buffer
