"""A linear projection whose weight may be quantized, and may have LoRA adapters."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.autograd import adding_to, kept
from ductile.kernels.choice import Operation
from ductile.kernels.nf4 import PackedNf4
from ductile.kernels.state import IntegerSums


@dataclass(frozen=True, eq=False)
class Factors:
    """The two matrices of a LoRA adapter, which adds scale x B A dropout(x) to the outputs."""

    a: Tensor
    b: Tensor
    scale: float
    dropout: float = 0.0
    outputs: slice | None = None  # the outputs that it adds to, if not all


@dataclass(frozen=True, eq=False)
class Weight:
    """A projection's matrix, bias and adapters. For a stack of experts, each tensor's first dim is the expert."""

    outputs: int
    inputs: int
    stored: Sequence[Tensor]  # the floating-point weight in its stored layout, or else the quantized tensors
    # Returns [outputs, inputs] in the compute dtype. Backward calls it again, so no dequantized copy is saved.
    matrix: Callable[[], Tensor]
    transposed: bool = False  # the floating-point weight is stored as [inputs, outputs]
    bias: Tensor | None = None
    adapters: Sequence[Factors] = ()
    nf4: Callable[[], PackedNf4 | None] = lambda: None  # for a kernel that dequantizes inside its matmul
    # Returns the weight's gradient accumulator during backward. A kernel may add the gradient to it directly.
    sums: Callable[[], Tensor | IntegerSums] | None = None

    @property
    def values(self) -> Tensor | None:
        """The floating-point weight, or None if it is quantized."""
        return self.stored[0] if self.stored[0].is_floating_point() else None


@Operation
def project(rows: Tensor, weight: Weight) -> Tensor:
    """Project [rows, inputs] to [rows, outputs]."""
    if weight.values is None:
        out = _QuantizedMatmul.apply(rows, weight.bias, weight.matrix)
    else:
        out = F.linear(rows, weight.matrix(), weight.bias)
    return add_adapters(out, rows, weight.adapters)


def add_adapters(out: Tensor, rows: Tensor, adapters: Sequence[Factors]) -> Tensor:
    """Add the adapters' terms in place to the base matmul's result, which is already rounded."""
    for adapter in adapters:
        latent = F.linear(F.dropout(rows.to(adapter.a.dtype), adapter.dropout), adapter.a)
        with adding_to(out):
            if adapter.outputs is None and adapter.a.dtype == out.dtype:
                out.addmm_(latent, adapter.b.T, alpha=adapter.scale)
            else:
                out[:, adapter.outputs or slice(None)].add_(F.linear(latent, adapter.b), alpha=adapter.scale)
    return out


class _QuantizedMatmul(torch.autograd.Function):
    """Dequantizes again in backward, so that no floating-point copy of the weight outlives a matmul."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, bias: Tensor | None, decode: Callable[[], Tensor]) -> Tensor:
        ctx.decode = decode
        return kept(lambda x: F.linear(x, decode(), bias), rows)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        for_rows, for_bias, _ = ctx.needs_input_grad
        return d_out @ ctx.decode().to(d_out.dtype) if for_rows else None, d_out.sum(dim=0) if for_bias else None, None
