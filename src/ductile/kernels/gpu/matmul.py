"""Matmuls and norms over a batch of matrices.

Keeps the bits: the tiles and the order of every sum follow from one matrix's shape, and never from the batch's size.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.gpu.launch import HALF, launch, takes

_HALF_TILE = {"SIDE": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3}
_FULL_TILE = {"SIDE": 64, "DEPTH": 16, "num_warps": 4, "num_stages": 3}  # fp32 has no tensor cores
_BLOCK = 4096
_MIN_BLOCKS = 8  # the fewest blocks that one program of a norm handles
_MAX_PROGRAMS = 128  # the most programs that share one matrix's norm


def batched_matmul(
    left: Tensor, right: Tensor, added: Tensor | None, *, beta: float, alpha: float = 1.0, symmetric: bool = False
) -> Any:
    if not takes(left, right, *([] if added is None else [added])):
        return NotImplemented
    (count, rows, depth), columns = left.shape, right.shape[2]
    out = left.new_empty(count, rows, columns)
    fits = right.shape[:2] == (count, depth) and (added is None or added.shape == out.shape)
    if not fits or (symmetric and rows != columns):
        return NotImplemented
    tile = _HALF_TILE if left.dtype in HALF else _FULL_TILE
    grid = (count * triton.cdiv(rows, tile["SIDE"]) * triton.cdiv(columns, tile["SIDE"]),)
    strides = *left.stride(), *right.stride(), *((0, 0, 0) if added is None else added.stride())
    sizes, factors = (rows, columns, depth), (float(alpha), float(beta))
    launch(multiply_batch, grid, out, left, right, added, *sizes, *strides, *factors, symmetric, **tile)
    return out


@triton.jit
def multiply_batch(
    out,
    left,
    right,
    added,
    rows,
    columns,
    depth,
    left_matrix,
    left_row,
    left_column,
    right_matrix,
    right_row,
    right_column,
    added_matrix,
    added_row,
    added_column,
    alpha,
    beta,
    SYMMETRIC: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    down, across = tl.cdiv(rows, SIDE), tl.cdiv(columns, SIDE)
    matrix, tile = (tl.program_id(0) // (down * across)).to(tl.int64), tl.program_id(0) % (down * across)
    # Programs that run together share the tiles of the longer side, and the shorter side's operand stays in the cache.
    row_tile = tl.where(down <= across, tile % down, tile // across)
    column_tile = tl.where(down <= across, tile // down, tile % across)
    if SYMMETRIC and column_tile < row_tile:
        return
    i = (row_tile.to(tl.int64) * SIDE + tl.arange(0, SIDE))[:, None]
    j = (column_tile.to(tl.int64) * SIDE + tl.arange(0, SIDE))[None, :]
    k = tl.arange(0, DEPTH)
    left += matrix * left_matrix + i * left_row + k[None, :].to(tl.int64) * left_column
    right += matrix * right_matrix + k[:, None].to(tl.int64) * right_row + j * right_column
    total = tl.zeros([SIDE, SIDE], tl.float32)
    for done in range(0, depth, DEPTH):
        a = tl.load(left, (i < rows) & (k[None, :] < depth - done), other=0.0)
        b = tl.load(right, (k[:, None] < depth - done) & (j < columns), other=0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        left += tl.cast(left_column, tl.int64) * DEPTH
        right += tl.cast(right_row, tl.int64) * DEPTH

    total *= alpha
    inside = (i < rows) & (j < columns)
    if added is not None:
        total += beta * tl.load(added + matrix * added_matrix + i * added_row + j * added_column, inside).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    out += matrix * rows * columns
    tl.store(out + i * columns + j, result, inside)
    if SYMMETRIC and column_tile > row_tile:
        tl.store(out + j * columns + i, result, inside)


def normalise_batch(matrices: Tensor, floor: float) -> Any:
    # The order of a compiled sum depends on the width of its loads, so the batch must be 16-byte aligned.
    if not (takes(matrices) and matrices.is_contiguous() and matrices.data_ptr() % 16 == 0):
        return NotImplemented
    size = matrices.shape[1] * matrices.shape[2]
    span = _BLOCK * max(_MIN_BLOCKS, triton.cdiv(size, _BLOCK * _MAX_PROGRAMS))
    partial = matrices.new_empty(len(matrices), triton.cdiv(size, span), dtype=torch.float32)
    grid, arguments = (partial.numel(),), (matrices, partial, size, span)
    launch(sum_spans, grid, *arguments, _BLOCK, num_warps=8)
    launch(divide_by_norms, grid, *arguments, float(floor), _BLOCK, _MAX_PROGRAMS, num_warps=8)
    return None


@triton.jit
def _my_span(matrices, size, span):
    """This program's matrix, how many programs share it, and the start and length of this program's span."""
    programs = tl.cdiv(size, span)
    matrix, start = (tl.program_id(0) // programs).to(tl.int64), (tl.program_id(0) % programs).to(tl.int64) * span
    return matrix, programs, matrices + matrix * size + start, tl.minimum(span, size - start)


@triton.jit
def sum_spans(matrices, partial, size, span, BLOCK: tl.constexpr):
    _, _, first, length = _my_span(matrices, size, span)
    lanes = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.load(first + at, at < length, other=0.0).to(tl.float32)
        lanes += values * values
    tl.store(partial + tl.program_id(0), tl.sum(lanes))


@triton.jit
def divide_by_norms(matrices, partial, size, span, floor, BLOCK: tl.constexpr, MAX_PROGRAMS: tl.constexpr):
    matrix, programs, first, length = _my_span(matrices, size, span)
    index = tl.arange(0, MAX_PROGRAMS)
    squares = tl.sum(tl.load(partial + matrix * programs + index, index < programs, other=0.0))
    norm = tl.maximum(tl.sqrt_rn(squares), floor)
    for start in range(0, length, BLOCK):
        at = start + tl.arange(0, BLOCK)
        values = tl.div_rn(tl.load(first + at, at < length).to(tl.float32), norm)
        tl.store(first + at, values.to(matrices.dtype.element_ty), at < length)
