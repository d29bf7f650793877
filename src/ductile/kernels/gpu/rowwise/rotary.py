"""RoPE on queries and keys in one launch. Inputs may have any strides, and outputs are stored token by token."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.autograd import first_order
from ductile.kernels.gpu.launch import launch, takes
from ductile.kernels.layers import is_plain_rotation

_TILE_PAIRS = 2048


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    fits = takes(query, key, cos, sin) and all(is_plain_rotation(x, cos, sin) for x in (query, key))
    if not (fits and len(query) == len(key) and 0 < query.shape[3] <= 2 * _TILE_PAIRS):
        return NotImplemented
    return _Rotate.apply(cos.contiguous(), sin.contiguous(), query, key)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cos: Tensor, sin: Tensor, *heads: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        return _rotated(cos, sin, heads, backward=False)

    @staticmethod
    @first_order
    def backward(ctx: Any, *d_outs: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return None, None, *_rotated(cos, sin, d_outs, backward=True)


def _rotated(cos: Tensor, sin: Tensor, inputs: Sequence[Tensor], *, backward: bool) -> tuple[Tensor, ...]:
    rows, _, length, width = inputs[0].shape
    columns = triton.next_power_of_2(width // 2)
    height, outs, sides, programs = _TILE_PAIRS // columns, [], list[Any](), []
    for x in (x if x.stride(3) == 1 else x.contiguous() for x in inputs):
        heads = x.shape[1]
        outs.append(x.new_empty_strided(x.shape, (length * heads * width, width, heads * width, 1)))
        sides += [x, outs[-1], *x.stride()[:3], heads]
        programs.append(triton.cdiv(rows * length * heads, height))
    sizes = programs[0], rows * length, length, len(cos) > 1, width // 2, backward, height, columns
    launch(_rotate, (sum(programs),), cos, sin, *sides, *sizes, num_warps=8)
    return tuple(outs)


@triton.jit(do_not_specialize=["query_programs", "tokens", "length"])
def _rotate(
    cos, sin,
    query, query_out, query_by_row, query_by_head, query_by_position, QUERY_HEADS: tl.constexpr,
    key, key_out, key_by_row, key_by_head, key_by_position, KEY_HEADS: tl.constexpr,
    query_programs, tokens, length,
    ANGLES_BY_ROW: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    if program < query_programs:
        _rotate_tile(
            program, cos, sin, query, query_out, query_by_row, query_by_head, query_by_position, tokens, length,
            QUERY_HEADS, ANGLES_BY_ROW, HALF, BACKWARD, ROWS, COLUMNS,
        )  # fmt: skip
    else:
        _rotate_tile(
            program - query_programs, cos, sin, key, key_out, key_by_row, key_by_head, key_by_position, tokens, length,
            KEY_HEADS, ANGLES_BY_ROW, HALF, BACKWARD, ROWS, COLUMNS,
        )  # fmt: skip


@triton.jit
def _rotate_tile(
    tile, cos, sin, x, out, by_row, by_head, by_position, tokens, length,
    HEADS: tl.constexpr, ANGLES_BY_ROW: tl.constexpr, HALF: tl.constexpr, BACKWARD: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row of the tile is one head of one token."""
    vector = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token = (vector // HEADS).to(tl.int32)  # A 64-bit division by the length would be slow.
    row, position = (token // length).to(tl.int64), (token % length).to(tl.int64)
    inside = (token < tokens) & (column < HALF)
    x += row * by_row + (vector % HEADS) * by_head + position * by_position + column
    angle = (token.to(tl.int64) if ANGLES_BY_ROW else position) * (2 * HALF) + column
    first, second = tl.load(x, inside, 0.0).to(tl.float32), tl.load(x + HALF, inside, 0.0).to(tl.float32)
    cos_first = tl.load(cos + angle, inside, 0.0).to(tl.float32)
    cos_second = tl.load(cos + angle + HALF, inside, 0.0).to(tl.float32)
    into_first = -tl.load(sin + angle, inside, 0.0).to(tl.float32)
    into_second = tl.load(sin + angle + HALF, inside, 0.0).to(tl.float32)
    if BACKWARD:
        into_first, into_second = into_second, into_first
    out += vector * (2 * HALF) + column
    tl.store(out, (first * cos_first + second * into_first).to(out.dtype.element_ty), inside)
    tl.store(out + HALF, (second * cos_second + first * into_second).to(out.dtype.element_ty), inside)
