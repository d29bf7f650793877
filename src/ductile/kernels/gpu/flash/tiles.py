"""Helpers that the forward and backward attention kernels share.

A program holds one tile of queries and loops over the blocks of keys that the mask lets it see, or the other way round.
Those are blocks `low` to `high`. The blocks from `inner_low` to `inner_high` are fully visible, and have a loop with no
masking. The partly masked blocks at both edges (`EDGE`) share a second loop.

Scores are kept in base 2, for exp2: `factor` includes log2(e), and the scale or the soft cap.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
STATISTICS_TILE = tl.constexpr(128)  # Each head's row of statistics is padded to this, so its loads need no mask.


@triton.constexpr_function
def padded(width):
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def load_tile(pointer, stride, start, length, ROWS: tl.constexpr, WIDTH: tl.constexpr, EDGE: tl.constexpr):
    """Load a tile, with zeros beyond the width and, if `EDGE`, beyond the length."""
    rows, columns = start + tl.arange(0, ROWS)[:, None], tl.arange(0, padded(WIDTH))[None, :]
    # Offsets are recomputed in each iteration. Keeping them would spill registers in backward.
    pointers = pointer + columns + rows.to(tl.int64) * stride
    if EDGE:
        tile = tl.load(pointers, (rows < length) & (columns < WIDTH), 0.0)
    elif padded(WIDTH) > WIDTH:
        tile = tl.load(pointers, columns < WIDTH, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_tile(pointer, tile, row, head, start, length, heads, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Store a tile into a contiguous [rows, length, heads, width] tensor."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, padded(WIDTH))[None, :]
    pointers = pointer + ((row * length + start) * heads + head) * WIDTH + (rows * heads * WIDTH + columns)
    tl.store(pointers, tile.to(pointer.dtype.element_ty), (rows < length - start) & (columns < WIDTH))


@triton.jit
def statistics_offset(row, head, length, heads):
    return (row * heads + head) * tl.cdiv(length, STATISTICS_TILE) * STATISTICS_TILE


@triton.jit
def key_blocks(limits, start, length, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Each query's first key, and the four loop bounds. `QUERIES` must be a multiple of `KEYS`."""
    stop = tl.minimum(start + QUERIES, length)
    first_keys = tl.load(limits + 2 * tl.minimum(start + tl.arange(0, QUERIES), length - 1))
    inner_high = start // KEYS
    inner_low = tl.minimum(tl.cdiv(tl.load(limits + 2 * (stop - 1)), KEYS), inner_high)
    return first_keys, tl.load(limits + 2 * start) // KEYS, inner_low, inner_high, tl.cdiv(stop, KEYS)


@triton.jit
def query_blocks(limits, start, length, KEYS: tl.constexpr, QUERIES: tl.constexpr):
    """One past each key's last query, and the four loop bounds. `KEYS` must be a multiple of `QUERIES`."""
    query_ends = tl.load(limits + 2 * tl.minimum(start + tl.arange(0, KEYS), length - 1) + 1)
    high = tl.cdiv(tl.load(limits + 2 * tl.minimum(start + KEYS, length) - 1), QUERIES)
    inner_low = tl.minimum((start + KEYS) // QUERIES, high)
    inner_high = tl.maximum(tl.load(limits + 2 * start + 1) // QUERIES, inner_low)
    return query_ends, start // QUERIES, inner_low, inner_high, high


@triton.jit
def count_blocks(low, inner_low, inner_high, high, EDGE: tl.constexpr):
    return (high - low) - (inner_high - inner_low) if EDGE else inner_high - inner_low


@triton.jit
def nth_block(n, low, inner_low, inner_high, EDGE: tl.constexpr):
    return low + n + tl.where(low + n < inner_low, 0, inner_high - inner_low) if EDGE else inner_low + n


@triton.jit
def in_band(lowest, spans, first, COLUMNS: tl.constexpr):
    """A tile's mask: whether each column from `first` on lies in its row's range [lowest, lowest + spans)."""
    offsets = tl.arange(0, COLUMNS)[None, :] + (first - lowest)[:, None]
    return offsets.to(tl.uint32) < spans.to(tl.uint32)[:, None]  # One comparison, since a negative offset wraps round.


@triton.jit
def tanh(x):
    return 1.0 - 2.0 / (tl.exp2(x * (2 * LOG2_E)) + 1.0)
