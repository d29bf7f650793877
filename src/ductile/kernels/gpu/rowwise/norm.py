"""RMSNorm. Backward saves the input, and each row's reciprocal RMS in fp32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.autograd import first_order
from ductile.kernels.gpu.launch import launch, takes

_TILE, _WIDEST = 4096, 16384  # in elements. A whole row must fit in registers.
# Keeps the bits: how the weight's gradient is split among programs follows from the shape, never from the GPU.
_MOST_PARTS = 512


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float | None = None) -> Tensor:
    fits = takes(x, weight) and weight.shape == x.shape[-1:] and 0 < len(weight) <= _WIDEST
    return _RmsNorm.apply(x, weight, eps, offset) if fits else NotImplemented


def _tile(width: int) -> dict[str, int]:
    columns = triton.next_power_of_2(width)
    return {"ROWS": max(1, _TILE // columns), "COLUMNS": columns, "num_warps": 8 if columns <= _TILE else 16}


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float | None) -> Tensor:
        x, weight, width = x.contiguous(), weight.contiguous(), len(weight)
        rows, tile = x.numel() // width, _tile(width)
        out, factors = torch.empty_like(x), x.new_empty(rows, dtype=torch.float32)
        launch(_norm, (triton.cdiv(rows, tile["ROWS"]),), x, weight, out, factors, rows, width, eps, offset, **tile)
        ctx.save_for_backward(x, weight, factors)
        ctx.offset = offset
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, factors = ctx.saved_tensors
        rows, width, tile = len(factors), len(weight), _tile(len(weight))
        steps = max(1, triton.cdiv(rows, tile["ROWS"] * _MOST_PARTS))
        programs, d_x = triton.cdiv(rows, tile["ROWS"] * steps), torch.empty_like(x)
        parts = factors.new_empty(programs, width) if ctx.needs_input_grad[1] else None
        tensors = x, weight, factors, d_out.contiguous(), d_x, parts
        launch(_norm_backward, (programs,), *tensors, rows, steps, width, ctx.offset, **tile)
        if parts is None:
            return d_x, None, None, None
        d_weight = torch.empty_like(weight)
        launch(_add_parts, (triton.cdiv(width, 32),), parts, d_weight, programs, width, 128, 32)
        return d_x, d_weight, None, None


@triton.jit(do_not_specialize=["rows"])
def _norm(x, weight, out, factors, rows, width, eps, OFFSET: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row[:, None] * width + column, (row[:, None] < rows) & (column < width)
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + column, column < width, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, axis=1) / width + eps)
    tl.store(factors + row, factor, row < rows)
    normed = values * factor[:, None]
    if OFFSET is None:
        normed = normed.to(out.dtype.element_ty).to(tl.float32)
    else:
        gains += OFFSET
    tl.store(out + at, (normed * gains).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows", "steps"])
def _norm_backward(
    x, weight, factors, d_out, d_x, parts, rows, steps, width,
    OFFSET: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, COLUMNS)
    gains = tl.load(weight + column, column < width, 0.0).to(tl.float32)[None, :]
    if OFFSET is not None:
        gains += OFFSET
    d_gains = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(steps):
        row = (program * steps + step) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * width + column[None, :], (row < rows) & (column[None, :] < width)
        factor = tl.load(factors + row, row < rows, 0.0)
        normed = tl.load(x + at, inside, 0.0).to(tl.float32) * factor
        d = tl.load(d_out + at, inside, 0.0).to(tl.float32)
        d_gains += d * normed
        d *= gains
        along = tl.sum(d * normed, axis=1)[:, None] / width
        tl.store(d_x + at, ((d - normed * along) * factor).to(d_x.dtype.element_ty), inside)
    if parts is not None:
        tl.store(parts + program * width + column, tl.sum(d_gains, axis=0), column < width)


@triton.jit(do_not_specialize=["count"])
def _add_parts(parts, out, count, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        row = first + tl.arange(0, ROWS)[:, None]
        total += tl.load(parts + row * width + column[None, :], (row < count) & (column[None, :] < width), 0.0)
    tl.store(out + column, tl.sum(total, axis=0).to(out.dtype.element_ty), column < width)
