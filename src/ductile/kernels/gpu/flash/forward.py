"""The forward pass of flash attention: an online softmax over blocks of keys, as in FlashAttention-2."""

import triton
import triton.language as tl

from ductile.kernels.gpu.flash.tiles import (
    LOG2_E,
    count_blocks,
    in_band,
    key_blocks,
    load_tile,
    nth_block,
    padded,
    statistics_offset,
    store_tile,
    tanh,
)

# Finite, so that a query that sees no key of its first block gets weights of zero there, and not NaN.
_LOWEST = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["length", "heads"])
def attention_forward(
    query, key, value, sinks, limits, out, lse,
    query_row, query_head, query_step, key_row, key_head, key_step, value_row, value_head, value_step,
    length, heads, factor, cap_scale,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CAPPED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """`lse` receives each softmax's log-sum-exp, in base 2."""
    # A row's last queries see the most keys, so they start first.
    tiles = tl.cdiv(length, QUERIES)
    row, place = (tl.program_id(0) // (tiles * heads)).to(tl.int64), tl.program_id(0) % (tiles * heads)
    start, head = (tiles - 1 - place // heads) * QUERIES, (place % heads).to(tl.int64)
    key += row * key_row + head // GROUP * key_head
    value += row * value_row + head // GROUP * value_head

    queries = start + tl.arange(0, QUERIES)
    first_keys, low, inner_low, inner_high, high = key_blocks(limits + 2 * row * length, start, length, QUERIES, KEYS)
    q = load_tile(query + row * query_row + head * query_head, query_step, start, length, QUERIES, WIDTH, True)
    # Each softmax starts with one term: its sink, or one so low that it vanishes beside the first key.
    peak, total = tl.full([QUERIES], _LOWEST, tl.float32), tl.full([QUERIES], 1.0, tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head).to(tl.float32) * LOG2_E)
    result = tl.zeros([QUERIES, padded(VALUE_WIDTH)], tl.float32)

    for EDGE in tl.static_range(1, -1, -1):
        for n in range(count_blocks(low, inner_low, inner_high, high, EDGE)):
            first = nth_block(n, low, inner_low, inner_high, EDGE) * KEYS
            k = load_tile(key, key_step, first, length, KEYS, WIDTH, EDGE)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if CAPPED:
                scores = tanh(scores * cap_scale)
            if EDGE:
                scores = tl.where(in_band(first_keys, queries + 1 - first_keys, first, KEYS), scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights, decay = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            v = load_tile(value, value_step, first, length, KEYS, VALUE_WIDTH, EDGE)
            result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision="ieee")

    store_tile(out, result * (1.0 / total)[:, None], row, head, start, length, heads, QUERIES, VALUE_WIDTH)
    tl.store(lse + statistics_offset(row, head, length, heads) + queries, peak + tl.log2(total))
