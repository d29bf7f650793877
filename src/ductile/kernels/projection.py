"""A matmul whose weight may be packed, and may have low-rank adapters beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.choice import Operation
from ductile.kernels.nf4 import PackedNf4


@dataclass(frozen=True, eq=False)
class Factors:
    """An adapter, which adds scale x B A dropout(x) to the outputs."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float = 0.0
    outputs: slice | None = None  # if it adds only to some of them


@dataclass(frozen=True, eq=False)
class Weight:
    """One matrix with what is added to its product; or a stack of them, with the experts as each tensor's first dim."""

    outputs: int
    inputs: int
    stored: Sequence[Tensor]  # the floating values as they lie, or else the packed words
    # [outputs, inputs] in the rows' dtype. Backward calls it again, so that no decoded copy has to be kept.
    matrix: Callable[[], Tensor]
    transposed: bool = False  # floating values lie as [inputs, outputs]
    bias: Tensor | None = None
    adapters: Sequence[Factors] = ()
    words: Callable[[], PackedNf4 | None] = lambda: None  # for a kernel that decodes as it multiplies
    # In backward, what the values' gradient is going to be added to. A kernel may add it there itself.
    sums: Callable[[], Tensor] | None = None

    @property
    def values(self) -> Tensor | None:
        """None if it is packed."""
        return self.stored[0] if self.stored[0].is_floating_point() else None


@Operation
def project(rows: Tensor, weight: Weight) -> Tensor:
    """From [rows, inputs] to [rows, outputs]."""
    if weight.values is None:
        out = _QuantizedMatmul.apply(rows, weight.bias, weight.matrix)
    else:
        out = F.linear(rows, weight.matrix(), weight.bias)
    return add_adapters(out, rows, weight.adapters)


def add_adapters(out: Tensor, rows: Tensor, adapters: Sequence[Factors]) -> Tensor:
    """In place, to a product that has been rounded."""
    for adapter in adapters:
        narrow = F.linear(F.dropout(rows.to(adapter.a.dtype), adapter.dropout), adapter.a)
        if adapter.outputs is None and adapter.a.dtype == out.dtype:
            out.addmm_(narrow, adapter.b.T, alpha=adapter.scale)
        else:
            out[:, adapter.outputs or slice(None)].add_(F.linear(narrow, adapter.b), alpha=adapter.scale)
    return out


class _QuantizedMatmul(torch.autograd.Function):
    """Decodes again in backward, so that no floating copy of the weight outlives a product."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, bias: Tensor | None, decode: Callable[[], Tensor]) -> Tensor:
        ctx.decode = decode
        return F.linear(rows, decode(), bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        for_rows, for_bias, _ = ctx.needs_input_grad
        return d_out @ ctx.decode().to(d_out.dtype) if for_rows else None, d_out.sum(dim=0) if for_bias else None, None
