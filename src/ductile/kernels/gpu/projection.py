"""A projection and its adapter as one autograd node, on torch's matmuls.

The adapter's term is computed first, and the base matmul adds to it in its fp32 accumulators. If it were added after
the base result is rounded, most of a small adapter's effect would round away.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ductile.kernels.autograd import first_order, kept
from ductile.kernels.gpu.launch import takes
from ductile.kernels.projection import Weight, add_adapters


def project(rows: Tensor, weight: Weight) -> Tensor:
    if not weight.adapters or rows.ndim != 2:
        return NotImplemented
    (first, *others), bias = weight.adapters, weight.bias
    if first.outputs is not None or not takes(rows, first.a, first.b, *([] if bias is None else [bias])):
        return NotImplemented
    dropped = F.dropout(rows, first.dropout) if first.dropout else None
    matrix = None if weight.values is None else weight.matrix()
    out = _Adapted.apply(rows, dropped, matrix, bias, first.a, first.b, first.scale, weight.matrix)
    return add_adapters(out, rows, others)


class _Adapted(torch.autograd.Function):
    """The adapter's input is `dropped` if given, or else `rows`. For a quantized weight, `matrix` is None."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        dropped: Tensor | None,
        matrix: Tensor | None,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scale: float,
        decode: Callable[[], Tensor],
    ) -> Tensor:
        adapted = rows if dropped is None else dropped

        def products(x: Tensor) -> tuple[Tensor, Tensor]:
            latent = adapted @ a.T
            out = _scaled(latent, b.T, scale) if bias is None else torch.addmm(bias, latent, b.T, alpha=scale)
            return latent, out.addmm_(x, (decode() if matrix is None else matrix).T)

        latent, out = kept(products, rows)
        _, _, for_matrix, _, for_a, *_ = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_matrix else None, adapted if for_a else None, matrix, a, b, latent)
        ctx.scale, ctx.decode, ctx.dropout = scale, decode, dropped is not None
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (rows, adapted, matrix, a, b, latent), d_out = ctx.saved_tensors, d_out.contiguous()
        for_rows, _, for_matrix, for_bias, for_a, for_b, _, _ = ctx.needs_input_grad
        d_latent, d_rows, d_dropped = _scaled(d_out, b, ctx.scale), None, None
        if for_rows:
            matrix, term = ctx.decode() if matrix is None else matrix, d_latent @ a
            d_rows, d_dropped = (d_out @ matrix, term) if ctx.dropout else (term.addmm_(d_out, matrix), None)
        return (
            d_rows,
            d_dropped,
            d_out.T @ rows if for_matrix else None,
            d_out.sum(dim=0) if for_bias else None,
            d_latent.T @ adapted if for_a else None,
            _scaled(d_out.T, latent, ctx.scale) if for_b else None,
            None,
            None,
        )


def _scaled(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """scale x (left @ right) in one launch. With a beta of 0, the uninitialised tensor is never read."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)
