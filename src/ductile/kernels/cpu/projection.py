"""A projection and its adapter as one autograd node. An expert has few rows, so each node's overhead matters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ductile.kernels.autograd import first_order, kept
from ductile.kernels.cpu.native.library import call, takes
from ductile.kernels.cpu.native.matmul import add_matmul, is_native, matmul, strided
from ductile.kernels.cpu.native.operands import Operand
from ductile.kernels.nf4 import PackedNf4
from ductile.kernels.projection import Weight, add_adapters
from ductile.kernels.state import IntegerSums


def project(rows: Tensor, weight: Weight) -> Tensor:
    base, adapters = [*weight.stored, *([] if weight.bias is None else [weight.bias])], weight.adapters
    if rows.ndim != 2 or not is_native(rows) or not all(takes(tensor, dtype=tensor.dtype) for tensor in base):
        return NotImplemented
    a, b, scale = None, None, 1.0
    if adapters and (first := adapters[0]).outputs is None and not first.dropout and is_native(first.a, first.b):
        a, b, scale, adapters = first.a, first.b, first.scale, adapters[1:]
    untracked = _Untracked(weight.nf4, weight.matrix, scale, weight.sums, weight.transposed)
    out = AdaptedMatmul.apply(rows, None if weight.values is None else weight.matrix(), weight.bias, a, b, untracked)
    return add_adapters(out, rows, adapters)


@dataclass(frozen=True)
class _Untracked:
    """The parts of a `Weight` that autograd does not track."""

    nf4: Callable[[], PackedNf4 | None]
    decode: Callable[[], Tensor]
    scale: float
    sums: Callable[[], Tensor | IntegerSums] | None  # accumulates the weight gradient directly
    transposed: bool

    def matrix(self, given: Tensor | None, a: Tensor | None, b: Tensor | None) -> Operand:
        weight = (self.nf4() or self.decode()) if given is None else given
        return Operand(weight if isinstance(weight, PackedNf4) else strided(weight), a, b, self.scale)


class AdaptedMatmul(torch.autograd.Function):
    """rows @ matrix.T + bias + scale x (rows @ A.T @ B.T)."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        matrix: Tensor | None,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        untracked: _Untracked,
    ) -> Tensor:
        rows = rows.contiguous()
        a, b = (None if factor is None else factor.contiguous() for factor in (a, b))
        latent, out = kept(_project, rows, matrix, bias, a, b, untracked)
        _, for_matrix, _, for_a, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_matrix or for_a else None, matrix, a, b, latent)
        ctx.untracked = untracked
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrix, a, b, latent), untracked, d_out = ctx.saved_tensors, ctx.untracked, d_out.contiguous()
        for_rows, for_matrix, for_bias, for_a, for_b, _ = ctx.needs_input_grad
        operand, count = untracked.matrix(matrix, a, b), len(d_out)
        d_rows = d_out.new_empty((count, operand.shape[1])) if for_rows else None
        d_a, d_b = (d_out.new_empty(t.shape) if wanted else None for t, wanted in ((a, for_a), (b, for_b)))
        call("project_backward", operand.as_struct((None, d_a, d_b)), rows, count, latent, d_out, d_rows)
        d_matrix = None
        if for_matrix and untracked.sums:
            add_matmul(untracked.sums(), *((rows.T, d_out) if untracked.transposed else (d_out.T, rows)))
        elif for_matrix:
            d_matrix = matmul(d_out.T, rows)
        return d_rows, d_matrix, d_out.sum(dim=0) if for_bias else None, d_a, d_b, None


def _project(
    rows: Tensor, matrix: Tensor | None, bias: Tensor | None, a: Tensor | None, b: Tensor | None, untracked: _Untracked
) -> tuple[Tensor, Tensor]:
    operand = untracked.matrix(matrix, a, b)
    count, (outputs, inputs), rank = len(rows), operand.shape, operand.rank
    adapter_fits = a is None or b is None or (a.shape, b.shape) == ((rank, inputs), (outputs, rank))
    if rows.shape[1] != inputs or not adapter_fits:
        raise RuntimeError(f"rows of {tuple(rows.shape)} do not fit {operand.shape} and its adapter")
    latent, out = rows.new_empty((rank, count)), rows.new_empty((count, outputs))
    added = None if bias is None else bias.to(rows.dtype).expand(outputs).contiguous()
    call("project", operand.as_struct(), added, rows, count, latent, out)
    return latent, out
