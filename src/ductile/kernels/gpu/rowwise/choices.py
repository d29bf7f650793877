"""The sum of each token's expert outputs, in fp32 and in the order of its choices."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.autograd import first_order
from ductile.kernels.gpu.launch import FLOATS, launch, takes, tiled

_TOKENS, _COLUMNS = 4, 512  # a tile in backward, where one program walks the whole width


def combine(rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    fits = takes(rows) and takes(weights) and dtype in FLOATS and weights.shape == rows.shape[:2]
    return _Combine.apply(rows, weights, dtype) if fits else NotImplemented


def sum_of_choices(rows: Tensor) -> Tensor:
    return _combined(rows.contiguous(), None, rows.dtype) if takes(rows) else NotImplemented


def _combined(rows: Tensor, weights: Tensor | None, dtype: torch.dtype) -> Tensor:
    tokens, choices, width = rows.shape
    out, (grid, tile) = rows.new_empty(tokens, width, dtype=dtype), tiled(tokens, width)
    launch(_combine, grid, rows, weights, out, tokens, width, choices, *tile, num_warps=8)
    return out


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
        rows, weights = rows.contiguous(), weights.contiguous()
        ctx.save_for_backward(rows, weights)
        return _combined(rows, weights, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, weights = ctx.saved_tensors
        (tokens, choices, width), d_rows, d_weights = rows.shape, torch.empty_like(rows), torch.empty_like(weights)
        tensors, grid = (rows, weights, d_out.contiguous(), d_rows, d_weights), triton.cdiv(tokens, _TOKENS)
        launch(_combine_backward, (grid,), *tensors, tokens, width, choices, _TOKENS, _COLUMNS, num_warps=8)
        return d_rows, d_weights, None


@triton.jit(do_not_specialize=["tokens"])
def _combine(rows, weights, out, tokens, width, CHOICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < width)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in range(CHOICES):
        values = tl.load(rows + (token * CHOICES + choice) * width + column, inside, 0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + token * CHOICES + choice, token < tokens, 0.0).to(tl.float32)
        total += values
    tl.store(out + token * width + column, total.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def _combine_backward(
    rows, weights, d_out, d_rows, d_weights, tokens, width,
    CHOICES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    for choice in range(CHOICES):
        row = token * CHOICES + choice
        weight = tl.load(weights + row, token < tokens, 0.0).to(tl.float32)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            inside = (token < tokens) & (column < width)
            d = tl.load(d_out + token * width + column, inside, 0.0).to(tl.float32)
            total += d * tl.load(rows + row * width + column, inside, 0.0).to(tl.float32)
            tl.store(d_rows + row * width + column, (d * weight).to(d_rows.dtype.element_ty), inside)
        tl.store(d_weights + row, tl.sum(total, axis=1)[:, None].to(d_weights.dtype.element_ty), token < tokens)
