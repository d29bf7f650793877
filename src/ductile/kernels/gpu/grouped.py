"""Grouped matmuls: each expert's rows times its matrix, and the gradient of the matrices.

Keeps the bits: a tile follows from the model's widths alone, and every sum runs in one order, with no split. So a
row's result depends only on that row, and a group's gradient only on that group, wherever they lie. How many rows each
expert has is read on the device, so the host never waits for it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.experts import Groups
from ductile.kernels.gpu.launch import launch

_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_BAND = 8  # row tiles that run side by side, so that they find their expert's matrix in the L2 cache
_short_of_memory = False


@dataclass(frozen=True, eq=False)
class Indexed:
    """Row i of the groups is `values[index[i]]`, or with no index `values[i]`."""

    values: Tensor
    index: Tensor | None = None


def matmul(
    out: Indexed,
    x: Indexed,
    stack: Tensor,
    groups: Groups,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    added: Tensor | None = None,
) -> Tensor:
    """out = scale x (x stack' + narrow B') + bias + added, rounded once. `x` is cast to the dtype of the stack.

    `stack` is [experts, outputs, inputs], `low_rank` is narrow and B, and `added` lies like `out` would with no index.
    """
    (experts, outputs, inputs), count = stack.shape, len(groups.places)
    narrow, b = low_rank or (None, None)
    if stack.dtype == torch.float32:
        tile = 64, _side(outputs, 64), _side(inputs, 16)
    else:  # as is usual on Hopper. A second tile of fp32 values leaves registers for half of it only
        tile = 128, _side(outputs, 256 if added is None else 128), _side(inputs, 64)
    # Each expert may end in a short tile, and so may the rows that chose none. Programs that are left over do nothing.
    row_tiles = min(count, count // tile[0] + experts + 1)
    tensors = out.values, x.values, stack, bias, narrow, b, added
    _pipelined(
        lambda stages: launch(
            _grouped_matmul,
            (row_tiles * triton.cdiv(outputs, tile[1]),),
            *tensors,
            *(out.index, x.index, groups.starts, count, experts, groups.sources, scale),
            *(None if tensor is None else tensor.stride() for tensor in tensors),
            *(outputs, inputs, 0 if b is None else b.shape[2], *tile, _side(1 if b is None else b.shape[2], 32)),
            *(max(256, triton.next_power_of_2(experts + 1)), _BAND),
            num_warps=8 if tile[1] > 64 else 4,
            num_stages=stages,
        )
    )
    return out.values


def gradient(
    out: Tensor, left: Indexed, right: Indexed, groups: Groups, stops: Tensor | None, dtype: torch.dtype, adding: bool
) -> None:
    """Write or add each group's left' right to its expert's matrix in `out`. Operands and product are in `dtype`.

    `stops` has the end of each group, if some are to be left out: those end where they start.
    """
    if out.shape[1] < min(64, out.shape[2]):  # Hopper's matmul instruction needs 64 on the left.
        out, left, right = out.mT, right, left
    (experts, height, width), full = out.shape, dtype == torch.float32
    tile = (64, _side(width, 64), 16) if full else (max(64, _side(height, 128)), _side(width, 128), 64)
    several = groups.sources > 1 and (stops is not None or not groups.merged)
    assert adding or not several
    launch(
        _grouped_gradient,
        (experts * triton.cdiv(height, tile[0]) * triton.cdiv(width, tile[1]),),
        *(out, left.values, right.values, left.index, right.index),
        *(groups.starts, groups.starts[1:] if stops is None else stops, groups.sources),
        *(out.stride(), left.values.stride(), right.values.stride(), height, width, *tile),
        *(_TYPES[dtype], adding, max(32, triton.next_power_of_2(groups.sources)) if several else 0),
        num_warps=8 if min(tile[:2]) > 64 else 4,
        # An index is loaded ahead of its rows, which takes stages and no more buffers for the rows.
        num_stages=3 if left.index is None and right.index is None else 5,
    )


def _side(size: int, most: int) -> int:
    return min(most, max(16, triton.next_power_of_2(size)))


def _pipelined(start: Callable[[int], None]) -> None:
    """With four stages where shared memory holds them, as on an A100 or an H100. Stages change no bit."""
    global _short_of_memory
    try:
        start(3 if _short_of_memory else 4)
    except triton.OutOfResources:
        _short_of_memory = True
        start(3)


@triton.jit(do_not_specialize=["count", "experts", "sources"])
def _grouped_matmul(
    out,
    x,
    stack,
    bias,
    narrow,
    b,
    added,
    out_index,
    x_index,
    starts,
    count,
    experts,
    sources,
    scale,
    OUT: tl.constexpr,  # each tensor's strides
    X: tl.constexpr,
    STACK: tl.constexpr,
    BIAS: tl.constexpr,
    NARROW: tl.constexpr,
    B: tl.constexpr,
    ADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    RANK: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    RANK_DEPTH: tl.constexpr,
    SLOTS: tl.constexpr,  # more than there are experts
    BAND: tl.constexpr,
):
    across: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    band, inside = tl.program_id(0) // (BAND * across), tl.program_id(0) % (BAND * across)
    tiles = tl.minimum(tl.num_programs(0) // across - band * BAND, BAND)
    owner, start, stop = _row_tile(band * BAND + inside % tiles, starts, count, experts, sources, HEIGHT, SLOTS)
    if start >= stop:
        return
    expert = tl.minimum(owner, experts - 1).to(tl.int64)
    live = start + tl.arange(0, HEIGHT) < stop
    rows = tl.minimum(start + tl.arange(0, HEIGHT), stop - 1).to(tl.int64)  # so that no load needs a mask for them
    columns = (inside // tiles * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    wanted = _below(columns, OUTPUTS, WIDTH)

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    x_rows = x + _at(x_index, rows, live) * X[0]
    if narrow is not None:
        b_rows = b + expert * B[0] + columns * B[1]
        total = _add_product(total, narrow + rows * NARROW[0], b_rows, wanted, NARROW[1], B[2], RANK, RANK_DEPTH)
    stack_rows = stack + expert * STACK[0] + columns * STACK[1]
    total = _add_product(total, x_rows, stack_rows, wanted, X[1], STACK[2], INPUTS, DEPTH)
    total *= tl.where(owner < experts, scale, float("nan"))
    if bias is not None:
        total += tl.load(bias + expert * BIAS[0] + columns * BIAS[1], wanted, 0.0).to(tl.float32)[None, :]
    mask = live[:, None] & wanted[None, :]
    if added is not None:
        total += tl.load(added + rows[:, None] * ADDED[0] + columns[None, :] * ADDED[1], mask, 0.0)
    at = out + _at(out_index, rows, live)[:, None] * OUT[0] + columns[None, :] * OUT[1]
    tl.store(at, total.to(out.dtype.element_ty), mask)


@triton.jit
def _row_tile(tile, starts, count, experts, sources, HEIGHT: tl.constexpr, SLOTS: tl.constexpr):
    """A tile's expert, its first row, and the end of that expert's rows. An expert's sources share tiles."""
    slots = tl.arange(0, SLOTS)
    firsts = tl.load(starts + slots * sources, slots <= experts, count).to(tl.int32)
    lasts = tl.load(starts + (slots + 1) * sources, slots < experts, count).to(tl.int32)
    tiles = (lasts - firsts + HEIGHT - 1) // HEIGHT
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    return _pick(mine, slots), _pick(mine, firsts + within * HEIGHT), _pick(mine, lasts)


@triton.jit
def _add_product(
    total, left, right, wanted, LEFT: tl.constexpr, RIGHT: tl.constexpr, LENGTH: tl.constexpr, DEPTH: tl.constexpr
):
    """`left` and `right` point at lines of that length, with those strides."""
    steps = tl.arange(0, DEPTH)
    lefts, rights = left[:, None] + steps[None, :] * LEFT, right[None, :] + steps[:, None] * RIGHT
    for first in range(0, LENGTH, DEPTH):
        inside = _below(first + steps, LENGTH, DEPTH)
        ours = tl.load(lefts, inside[None, :], 0.0)
        theirs = tl.load(rights, inside[:, None] & wanted[None, :], 0.0)
        total = tl.dot(_cast(ours, theirs.dtype), theirs, total, input_precision="ieee")
        lefts += DEPTH * LEFT
        rights += DEPTH * RIGHT
    return total


@triton.jit(do_not_specialize=["sources"], do_not_specialize_on_alignment=["starts", "stops"])
def _grouped_gradient(
    out,
    left,
    right,
    left_index,
    right_index,
    starts,
    stops,
    sources,
    OUT: tl.constexpr,  # each tensor's strides
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    LEFTS: tl.constexpr,
    RIGHTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    DTYPE: tl.constexpr,
    ADDING: tl.constexpr,
    SLOTS: tl.constexpr,  # at least as many as there are sources, or 0 if an expert has one product
):
    """The sums are read and written once. With one product they are read last, so that two programs fit an SM."""
    across: tl.constexpr = (RIGHTS + WIDTH - 1) // WIDTH
    tiles: tl.constexpr = (LEFTS + HEIGHT - 1) // HEIGHT * across
    expert, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    lefts, rights = tile // across * HEIGHT + tl.arange(0, HEIGHT), tile % across * WIDTH + tl.arange(0, WIDTH)
    is_left, is_right = _below(lefts, LEFTS, HEIGHT)[:, None], _below(rights, RIGHTS, WIDTH)[None, :]
    if SLOTS:
        slots = tl.arange(0, SLOTS)
        firsts = tl.load(starts + expert * sources + slots, slots < sources, 0).to(tl.int32)
        lasts = tl.load(stops + expert * sources + slots, slots < sources, 0).to(tl.int32)
        lengths = (lasts - firsts + DEPTH - 1) // DEPTH
        before = tl.cumsum(lengths, 0) - lengths
        steps = tl.sum(lengths)
    else:
        first = tl.load(starts + expert * sources).to(tl.int32)
        stop = tl.load(stops + expert * sources + sources - 1).to(tl.int32)
        steps = (stop - first + DEPTH - 1) // DEPTH
    if ADDING:  # noqa: SIM102  (one is decided as it compiles, and the other as it runs)
        if steps == 0:
            return
    out += expert.to(tl.int64) * OUT[0]
    if SLOTS:
        total = tl.load(_tile_at(out, lefts, rights, OUT[1], OUT[2]), is_left & is_right)

    # One loop runs through all sources, so that the loads for a group overlap the end of the group before it.
    part = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(steps):
        if SLOTS:
            mine = (step >= before) & (step < before + lengths)
            start, end = _pick(mine, firsts + (step - before) * DEPTH), _pick(mine, lasts)
        else:
            start, end = first + step * DEPTH, stop
        rows = start + tl.arange(0, DEPTH)
        live = rows < end
        left_at = left + _at(left_index, rows, live)[None, :] * LEFT[0] + lefts[:, None] * LEFT[1]
        right_at = right + _at(right_index, rows, live)[:, None] * RIGHT[0] + rights[None, :] * RIGHT[1]
        ours, theirs = tl.load(left_at, is_left & live[None, :], 0.0), tl.load(right_at, live[:, None] & is_right, 0.0)
        part = tl.dot(_cast(ours, DTYPE), _cast(theirs, DTYPE), part, input_precision="ieee")
        if SLOTS:  # noqa: SIM102
            if start + DEPTH >= end:
                total = _add_rounded(total, part, DTYPE)
                part = tl.zeros((HEIGHT, WIDTH), tl.float32)

    at = _tile_at(out, lefts, rights, OUT[1], OUT[2])
    if SLOTS:
        tl.store(at, total, is_left & is_right)
    elif ADDING:
        tl.store(at, _add_rounded(tl.load(at, is_left & is_right), part, DTYPE), is_left & is_right)
    else:
        tl.store(at, part.to(DTYPE), is_left & is_right)


@triton.jit
def _add_rounded(total, part, DTYPE: tl.constexpr):
    return total + part.to(DTYPE).to(tl.float32).to(total.dtype)


@triton.jit
def _tile_at(matrix, rows, columns, BY_ROW: tl.constexpr, BY_COLUMN: tl.constexpr):
    return matrix + rows.to(tl.int64)[:, None] * BY_ROW + columns.to(tl.int64)[None, :] * BY_COLUMN


@triton.jit
def _at(index, rows, live):
    if index is not None:
        return tl.load(index + rows, live, 0)
    else:
        return rows.to(tl.int64)


@triton.jit
def _below(places, SIZE: tl.constexpr, TILE: tl.constexpr):
    """A mask that compiles to nothing where the tiles are whole."""
    if SIZE % TILE:
        return places < SIZE
    else:
        return tl.full((TILE,), True, tl.int1)


@triton.jit
def _pick(mask, values):
    return tl.sum(tl.where(mask, values, 0))


@triton.jit
def _cast(values, DTYPE: tl.constexpr):
    if values.dtype != DTYPE:
        return values.to(tl.float32).to(DTYPE)
    else:
        return values
