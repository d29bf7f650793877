"""The grouped matmul: each expert's rows times its matrix.

Keeps the bits: the tile size depends only on the model's widths, and there is no split-K, so a row's result depends
only on that row. Each expert's row count is read on the device, so there is no host sync.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from ductile.kernels.experts import ExpertGroups
from ductile.kernels.gpu.grouped.tiling import Indexed, below, cast, pick, row_at, tile_side
from ductile.kernels.gpu.launch import launch

_BAND = 8  # row tiles that run side by side, so that they find their expert's matrix in the L2 cache
_short_of_memory = False


def matmul(
    out: Indexed,
    x: Indexed,
    stack: Tensor,
    groups: ExpertGroups,
    *,
    scale: float = 1.0,
    bias: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
    added: Tensor | None = None,
) -> Tensor:
    """out = scale x (x @ stack.T + latent @ B.T) + bias + added, rounded once. `x` is cast to the stack's dtype.

    `stack` is [experts, outputs, inputs], `low_rank` is a LoRA adapter's (latent, B), and `added` is in sorted row
    order.
    """
    (experts, outputs, inputs), count = stack.shape, len(groups.places)
    latent, b = low_rank or (None, None)
    if stack.dtype == torch.float32:
        tile = 64, tile_side(outputs, 64), tile_side(inputs, 16)
    else:  # The usual tile on Hopper. The fp32 values of `added` leave registers for only half of it.
        tile = 128, tile_side(outputs, 256 if added is None else 128), tile_side(inputs, 64)
    # Each expert may end in a partial tile, and so may the rows with no valid expert. Spare programs do nothing.
    row_tiles = min(count, count // tile[0] + experts + 1)
    tensors = out.values, x.values, stack, bias, latent, b, added
    _pipelined(
        lambda stages: launch(
            _grouped_matmul,
            (row_tiles * triton.cdiv(outputs, tile[1]),),
            *tensors,
            *(out.index, x.index, groups.starts, count, experts, groups.sources, scale),
            *(None if tensor is None else tensor.stride() for tensor in tensors),
            *(outputs, inputs, 0 if b is None else b.shape[2], *tile, tile_side(1 if b is None else b.shape[2], 32)),
            *(max(256, triton.next_power_of_2(experts + 1)), _BAND),
            num_warps=8 if tile[1] > 64 else 4,
            num_stages=stages,
        )
    )
    return out.values


def _pipelined(start: Callable[[int], None]) -> None:
    """Launch with four pipeline stages, or three if shared memory is too small. The bits are the same either way."""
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
    latent,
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
    LATENT: tl.constexpr,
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
    slot, start, stop = _row_tile(band * BAND + inside % tiles, starts, count, experts, sources, HEIGHT, SLOTS)
    if start >= stop:
        return
    expert = tl.minimum(slot, experts - 1).to(tl.int64)
    live = start + tl.arange(0, HEIGHT) < stop
    rows = tl.minimum(start + tl.arange(0, HEIGHT), stop - 1).to(tl.int64)  # Clamped, so loads need no row mask.
    columns = (inside // tiles * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)
    wanted = below(columns, OUTPUTS, WIDTH)

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    x_rows = x + row_at(x_index, rows, live) * X[0]
    if latent is not None:
        b_rows = b + expert * B[0] + columns * B[1]
        total = _add_matmul(total, latent + rows * LATENT[0], b_rows, wanted, LATENT[1], B[2], RANK, RANK_DEPTH)
    stack_rows = stack + expert * STACK[0] + columns * STACK[1]
    total = _add_matmul(total, x_rows, stack_rows, wanted, X[1], STACK[2], INPUTS, DEPTH)
    total *= tl.where(slot < experts, scale, float("nan"))
    if bias is not None:
        total += tl.load(bias + expert * BIAS[0] + columns * BIAS[1], wanted, 0.0).to(tl.float32)[None, :]
    mask = live[:, None] & wanted[None, :]
    if added is not None:
        total += tl.load(added + rows[:, None] * ADDED[0] + columns[None, :] * ADDED[1], mask, 0.0)
    at = out + row_at(out_index, rows, live)[:, None] * OUT[0] + columns[None, :] * OUT[1]
    tl.store(at, total.to(out.dtype.element_ty), mask)


@triton.jit
def _row_tile(tile, starts, count, experts, sources, HEIGHT: tl.constexpr, SLOTS: tl.constexpr):
    """A tile's expert, its first row, and the end of that expert's rows. Rows from different sources share tiles."""
    slots = tl.arange(0, SLOTS)
    firsts = tl.load(starts + slots * sources, slots <= experts, count).to(tl.int32)
    lasts = tl.load(starts + (slots + 1) * sources, slots < experts, count).to(tl.int32)
    tiles = (lasts - firsts + HEIGHT - 1) // HEIGHT
    within = tile - (tl.cumsum(tiles, 0) - tiles)
    mine = (within >= 0) & (within < tiles)
    return pick(mine, slots), pick(mine, firsts + within * HEIGHT), pick(mine, lasts)


@triton.jit
def _add_matmul(
    total, left, right, wanted, LEFT: tl.constexpr, RIGHT: tl.constexpr, LENGTH: tl.constexpr, DEPTH: tl.constexpr
):
    """Add a matmul to `total`. `left` and `right` point at vectors of `LENGTH`, with strides `LEFT` and `RIGHT`."""
    steps = tl.arange(0, DEPTH)
    lefts, rights = left[:, None] + steps[None, :] * LEFT, right[None, :] + steps[:, None] * RIGHT
    for first in range(0, LENGTH, DEPTH):
        inside = below(first + steps, LENGTH, DEPTH)
        left_tile = tl.load(lefts, inside[None, :], 0.0)
        right_tile = tl.load(rights, inside[:, None] & wanted[None, :], 0.0)
        total = tl.dot(cast(left_tile, right_tile.dtype), right_tile, total, input_precision="ieee")
        lefts += DEPTH * LEFT
        rights += DEPTH * RIGHT
    return total
