"""A projection and its adapter as one step of autograd. An expert has few rows, so each step's own cost counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ductile.nn.native.library import call, first_order
from ductile.nn.native.products import add_product, product, strided


@dataclass(frozen=True)
class Terms:
    decode: Callable[[], Tensor]  # if no matrix is given. It runs again in backward, so no floating copy is kept
    scale: float
    sums: Callable[[], Tensor] | None  # takes the matrix's gradient as it is computed, which then never exists whole
    transposed: bool  # the sums are [inputs, outputs]


class AdaptedProduct(torch.autograd.Function):
    """rows matrix' + bias + scale x rows A' B'."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        matrix: Tensor | None,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        terms: Terms,
    ) -> Tensor:
        weight = strided(terms.decode() if matrix is None else matrix)
        narrow = None
        if a is None or b is None:
            out = product(rows, weight.T, bias)
        else:
            rows, a, b = rows.contiguous(), a.contiguous(), b.contiguous()
            (count, inputs), (outputs, rank) = rows.shape, b.shape
            if (weight.shape, a.shape) != ((outputs, inputs), (rank, inputs)) or weight.dtype != rows.dtype:
                raise RuntimeError(f"rows of {tuple(rows.shape)} do not fit {tuple(weight.shape)} and its adapter")
            ctx.sizes = count, inputs, outputs, rank, terms.scale
            narrow, out = rows.new_empty((rank, count)), rows.new_empty((count, outputs))
            added = None if bias is None else bias.to(rows.dtype).expand(outputs).contiguous()
            call("adapted", rows, weight, *weight.stride(), a, b, narrow, *ctx.sizes, added, out)
        _, for_matrix, _, for_a, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(rows if for_matrix or for_a else None, matrix, a, b, narrow)
        ctx.terms = terms
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (rows, matrix, a, b, narrow), terms, d_out = ctx.saved_tensors, ctx.terms, d_out.contiguous()
        for_rows, for_matrix, for_bias, for_a, for_b, _ = ctx.needs_input_grad
        weight = strided(terms.decode() if matrix is None else matrix) if for_rows else None
        d_matrix = d_a = d_b = None
        if narrow is None:
            d_rows = None if weight is None else product(d_out, weight)
        else:
            count, inputs, outputs, rank, _ = ctx.sizes
            d_rows = d_out.new_empty((count, inputs)) if for_rows else None
            d_a = d_out.new_empty((rank, inputs)) if for_a else None
            d_b = d_out.new_empty_strided((outputs, rank), (1, outputs)) if for_b else None
            strides = (0, 0) if weight is None else weight.stride()
            call("adapted_backward", rows, weight, *strides, a, b, narrow, *ctx.sizes, d_out, d_rows, d_a, d_b)
        if for_matrix and terms.sums:
            add_product(terms.sums(), *((rows.T, d_out) if terms.transposed else (d_out.T, rows)))
        elif for_matrix:
            d_matrix = product(d_out.T, rows)
        return d_rows, d_matrix, d_out.sum(dim=0) if for_bias else None, d_a, d_b, None
