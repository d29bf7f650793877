"""The weight gradient of a grouped matmul.

Keeps the bits: a group's rows are summed in fixed-size steps from its first row on, so its gradient does not depend on
where the rows lie. Each group's gradient is rounded, and then written, or accumulated in the order of the sources.
Integer sums need no order, so each source gets programs of its own, which add atomically.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.experts import ExpertGroups
from ductile.kernels.gpu.grouped.tiling import Indexed, below, cast, pick, row_at, tile_side
from ductile.kernels.gpu.launch import launch
from ductile.kernels.gpu.state import magnitude_bits, note_peak, to_integers
from ductile.kernels.state import IntegerSums

_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def gradient(
    out: Tensor | IntegerSums,
    left: Indexed,
    right: Indexed,
    groups: ExpertGroups,
    stops: Tensor | None,
    dtype: torch.dtype,
    adding: bool,
) -> None:
    """Write or add each group's left.T @ right to its expert's matrix in `out`, rounding to `dtype` first.

    `stops` gives each group's end, and is needed only to leave groups out, by ending them where they start.
    """
    peaks, index, factor = None, 0, 0.0
    if isinstance(out, IntegerSums):
        peaks, index, factor, out = out.peaks, out.index, out.factor, out.integers
    if out.shape[1] < min(64, out.shape[2]):  # Hopper's matmul instruction needs 64 on the left.
        out, left, right = out.mT, right, left
    (experts, height, width), full = out.shape, dtype == torch.float32
    tile = (64, tile_side(width, 64), 16) if full else (max(64, tile_side(height, 128)), tile_side(width, 128), 64)
    several = groups.sources > 1 and (stops is not None or not groups.merged)
    assert adding or not several
    apart = peaks is not None and (several or groups.sources == 1)
    launch(
        _grouped_gradient,
        (experts * (groups.sources if apart else 1) * triton.cdiv(height, tile[0]) * triton.cdiv(width, tile[1]),),
        *(out, left.values, right.values, left.index, right.index),
        *(groups.starts, groups.starts[1:] if stops is None else stops, groups.sources, peaks, index, factor),
        *(out.stride(), left.values.stride(), right.values.stride(), height, width, *tile),
        *(
            _TYPES[dtype],
            adding,
            max(32, triton.next_power_of_2(groups.sources)) if several and not apart else 0,
            apart,
        ),
        num_warps=8 if min(tile[:2]) > 64 else 4,
        # An index is loaded ahead of its rows, which takes stages and no more buffers for the rows.
        num_stages=3 if left.index is None and right.index is None else 5,
    )


@triton.jit(do_not_specialize=["sources", "index"], do_not_specialize_on_alignment=["starts", "stops"])
def _grouped_gradient(
    out,
    left,
    right,
    left_index,
    right_index,
    starts,
    stops,
    sources,
    peaks,  # None, unless `out` holds integer sums
    index,
    factor,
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
    SLOTS: tl.constexpr,  # at least the number of sources, or 0 if each expert has a single matmul
    APART: tl.constexpr,  # each program has one source's group
):
    """Read and write each accumulator once. With a single matmul it is read last, so that two programs fit an SM."""
    across: tl.constexpr = (RIGHTS + WIDTH - 1) // WIDTH
    tiles: tl.constexpr = (LEFTS + HEIGHT - 1) // HEIGHT * across
    expert, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    group, last_group = expert * sources, expert * sources + sources - 1
    if APART:
        group, last_group, expert = expert, expert, expert // sources
    top, side = tile // across * HEIGHT, tile % across * WIDTH
    lefts, rights = top + tl.arange(0, HEIGHT), side + tl.arange(0, WIDTH)
    is_left, is_right = below(lefts, LEFTS, HEIGHT)[:, None], below(rights, RIGHTS, WIDTH)[None, :]
    if SLOTS:
        slots = tl.arange(0, SLOTS)
        firsts = tl.load(starts + expert * sources + slots, slots < sources, 0).to(tl.int32)
        lasts = tl.load(stops + expert * sources + slots, slots < sources, 0).to(tl.int32)
        lengths = (lasts - firsts + DEPTH - 1) // DEPTH
        before = tl.cumsum(lengths, 0) - lengths
        steps = tl.sum(lengths)
    else:
        first, stop = tl.load(starts + group).to(tl.int32), tl.load(stops + last_group).to(tl.int32)
        steps = (stop - first + DEPTH - 1) // DEPTH
    if ADDING:  # noqa: SIM102  (one is decided as it compiles, and the other as it runs)
        if steps == 0:
            return
    out += expert.to(tl.int64) * OUT[0] + top.to(tl.int64) * OUT[1] + side.to(tl.int64) * OUT[2]
    if SLOTS:
        total = tl.load(_tile_at(out, HEIGHT, WIDTH, OUT), is_left & is_right)

    # One loop runs through all sources, so that the loads for a group overlap the end of the group before it.
    part = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(steps):
        if SLOTS:
            mine = (step >= before) & (step < before + lengths)
            start, end = pick(mine, firsts + (step - before) * DEPTH), pick(mine, lasts)
        else:
            start, end = first + step * DEPTH, stop
        live = tl.arange(0, DEPTH) < end - start
        left_at = left + lefts[:, None] * LEFT[1] + _offsets(left_index, start, live, LEFT[0], DEPTH)[None, :]
        right_at = right + rights[None, :] * RIGHT[1] + _offsets(right_index, start, live, RIGHT[0], DEPTH)[:, None]
        a, b = tl.load(left_at, is_left & live[None, :], 0.0), tl.load(right_at, live[:, None] & is_right, 0.0)
        part = tl.dot(cast(a, DTYPE), cast(b, DTYPE), part, input_precision="ieee")
        if SLOTS:  # noqa: SIM102
            if start + DEPTH >= end:
                total = _add_rounded(total, part, DTYPE)
                # This is always zero. A constant would be hoisted out of the branch, to where the matmul is in flight.
                part = tl.where(end < 0, part, 0.0)

    # Half a tile at a time takes fewer registers.
    result = total if SLOTS else part.to(DTYPE)
    halves = tl.split(tl.permute(tl.reshape(result, (HEIGHT, 2, WIDTH // 2)), (0, 2, 1)))
    for half in tl.static_range(2):
        at = _tile_at(out + half * (WIDTH // 2) * OUT[2], HEIGHT, WIDTH // 2, OUT)
        mask = is_left & below(side + half * (WIDTH // 2) + tl.arange(0, WIDTH // 2), RIGHTS, WIDTH)[None, :]
        if peaks is not None:
            values = halves[half].to(tl.float32)
            note_peak(peaks + index, magnitude_bits(values))
            tl.atomic_add(at, to_integers(values, factor), mask, sem="relaxed")
        elif ADDING and not SLOTS:
            tl.store(at, _add_rounded(tl.load(at, mask), halves[half], DTYPE), mask)
        else:
            tl.store(at, halves[half], mask)


@triton.jit
def _offsets(index, start, live, STRIDE: tl.constexpr, DEPTH: tl.constexpr):
    if index is not None:
        return row_at(index + start, tl.arange(0, DEPTH), live) * STRIDE
    else:
        return start.to(tl.int64) * STRIDE + tl.arange(0, DEPTH) * STRIDE


@triton.jit
def _add_rounded(total, part, DTYPE: tl.constexpr):
    return total + part.to(DTYPE).to(tl.float32).to(total.dtype)


@triton.jit
def _tile_at(corner, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STRIDES: tl.constexpr):
    return corner + tl.arange(0, HEIGHT)[:, None] * STRIDES[1] + tl.arange(0, WIDTH)[None, :] * STRIDES[2]
