"""The backward pass of flash attention.

Keeps the bits: one program accumulates each tile of a gradient, in a fixed order and with no atomics. The attention
weights are therefore recomputed twice, once for the keys and values and once for the queries. Both kinds of program
share a launch, so the short ones for queries fill the SMs that the long ones for grouped keys leave idle.
"""

import triton
import triton.language as tl

from ductile.kernels.gpu.flash.tiles import (
    LOG2_E,
    STATISTICS_TILE,
    count_blocks,
    in_band,
    key_blocks,
    load_tile,
    nth_block,
    padded,
    query_blocks,
    statistics_offset,
    store_tile,
    tanh,
)


@triton.jit(do_not_specialize=["length", "heads"])
def attention_deltas(out, d_out, deltas, length, heads, VALUE_WIDTH: tl.constexpr):
    """Compute each output vector's dot product with its gradient, which the softmax's backward subtracts."""
    tiles = tl.cdiv(length, STATISTICS_TILE)
    row, place = (tl.program_id(0) // (tiles * heads)).to(tl.int64), tl.program_id(0) % (tiles * heads)
    start, head = place // heads * STATISTICS_TILE, place % heads
    offset, step = (row * length * heads + head) * VALUE_WIDTH, heads * VALUE_WIDTH
    o = load_tile(out + offset, step, start, length, STATISTICS_TILE, VALUE_WIDTH, True)
    d_o = load_tile(d_out + offset, step, start, length, STATISTICS_TILE, VALUE_WIDTH, True)
    places = statistics_offset(row, head, length, heads) + start + tl.arange(0, STATISTICS_TILE)
    tl.store(deltas + places, tl.sum(o.to(tl.float32) * d_o.to(tl.float32), 1))


@triton.jit(do_not_specialize=["rows", "length", "heads"])
def attention_sinks_backward(sinks, lse, deltas, d_sinks, rows, length, heads, BLOCK: tl.constexpr):
    head = tl.program_id(0).to(tl.int64)
    sink, total = tl.load(sinks + head).to(tl.float32) * LOG2_E, tl.zeros([BLOCK], tl.float32)
    for row in range(rows):
        offset = statistics_offset(tl.cast(row, tl.int64), head, length, heads)
        for start in range(0, length, BLOCK):
            places = start + tl.arange(0, BLOCK)
            weights = tl.exp2(sink - tl.load(lse + offset + places, places < length, float("inf")))
            total -= weights * tl.load(deltas + offset + places, places < length, 0.0)
    tl.store(d_sinks + head, tl.sum(total).to(d_sinks.dtype.element_ty))


@triton.jit(do_not_specialize=["length", "key_heads"])
def attention_backward(
    query, key, value, limits, lse, deltas, d_out, d_query, d_key, d_value,
    query_row, query_head, query_step, key_row, key_head, key_step, value_row, value_head, value_step,
    length, key_heads, scale, factor, cap_scale,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CAPPED: tl.constexpr,
    TILE: tl.constexpr, BLOCK: tl.constexpr, KEY_PASSES: tl.constexpr,
):  # fmt: skip
    """If `KEY_PASSES` is 2, keys and values get separate programs, as both accumulators would not fit in registers."""
    tiles, heads = tl.cdiv(length, TILE), key_heads * GROUP
    for_keys = tiles * key_heads
    for_row = for_keys * (KEY_PASSES + GROUP)
    row, place = (tl.program_id(0) // for_row).to(tl.int64), tl.program_id(0) % for_row
    query += row * query_row
    key += row * key_row
    value += row * value_row
    d_out += row * length * heads * VALUE_WIDTH
    limits += 2 * row * length

    # A row's first keys and last queries have the most work, so they start first.
    if place < KEY_PASSES * for_keys:
        for PASS in tl.static_range(KEY_PASSES):
            if place % KEY_PASSES == PASS:
                start, head = place // KEY_PASSES // key_heads * TILE, (place // KEY_PASSES % key_heads).to(tl.int64)
                _key_gradients(
                    query + head * GROUP * query_head, key + head * key_head, value + head * value_head, limits,
                    lse, deltas, d_out + head * GROUP * VALUE_WIDTH, d_key, d_value,
                    query_head, query_step, key_step, value_step,
                    row, head, start, length, key_heads, scale, factor, cap_scale,
                    GROUP, WIDTH, VALUE_WIDTH, CAPPED, TILE, BLOCK, PASS == 0, PASS == KEY_PASSES - 1,
                )  # fmt: skip
    else:
        place -= KEY_PASSES * for_keys
        start, head = (tiles - 1 - place // heads) * TILE, (place % heads).to(tl.int64)
        _query_gradient(
            query + head * query_head, key + head // GROUP * key_head, value + head // GROUP * value_head, limits,
            lse, deltas, d_out + head * VALUE_WIDTH, d_query,
            query_step, key_step, value_step,
            row, head, start, length, heads, scale, factor, cap_scale,
            WIDTH, VALUE_WIDTH, CAPPED, TILE, BLOCK,
        )  # fmt: skip


@triton.jit
def _key_gradients(
    query, key, value, limits, lse, deltas, d_out, d_key, d_value,
    query_head, query_step, key_step, value_step,
    row, head, start, length, key_heads, scale, factor, cap_scale,
    GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CAPPED: tl.constexpr,
    KEYS: tl.constexpr, QUERIES: tl.constexpr, OF_KEYS: tl.constexpr, OF_VALUES: tl.constexpr,
):  # fmt: skip
    """Scores are [keys, queries] here, so that they are the left operand of both matmuls and stay in registers."""
    heads, keys = key_heads * GROUP, start + tl.arange(0, KEYS)
    query_ends, low, inner_low, inner_high, high = query_blocks(limits, start, length, KEYS, QUERIES)
    k = load_tile(key, key_step, start, length, KEYS, WIDTH, True)
    v = load_tile(value, value_step, start, length, KEYS, VALUE_WIDTH, True)
    d_k, d_v = tl.zeros([KEYS, padded(WIDTH)], tl.float32), tl.zeros([KEYS, padded(VALUE_WIDTH)], tl.float32)

    for EDGE in tl.static_range(1, -1, -1):
        # One loop covers the group's heads too, so that the pipeline of loads fills only once.
        for n in range(count_blocks(low, inner_low, inner_high, high, EDGE) * GROUP):
            first = nth_block(n // GROUP, low, inner_low, inner_high, EDGE) * QUERIES
            member, places = tl.cast(n % GROUP, tl.int64), tl.arange(0, QUERIES)
            statistics = statistics_offset(row, head * GROUP + member, length, heads) + first
            q = load_tile(query + member * query_head, query_step, first, length, QUERIES, WIDTH, EDGE)
            d_o = load_tile(
                d_out + member * VALUE_WIDTH, heads * VALUE_WIDTH, first, length, QUERIES, VALUE_WIDTH, EDGE
            )
            scores = tl.dot(k, tl.trans(q), input_precision="ieee")
            if CAPPED:
                scores = tanh(scores * cap_scale)
            weights = tl.exp2(scores * factor - tl.load(lse + statistics + places)[None, :])
            if EDGE:
                weights = tl.where(in_band(keys, tl.maximum(query_ends - keys, 0), first, QUERIES), weights, 0.0)
            if OF_VALUES:
                d_v = tl.dot(weights.to(d_o.dtype), d_o, d_v, input_precision="ieee")
            if OF_KEYS:
                d_weights = tl.dot(v, tl.trans(d_o), input_precision="ieee")
                d_scores = weights * (d_weights - tl.load(deltas + statistics + places)[None, :])
                if CAPPED:
                    d_scores *= 1.0 - scores * scores
                d_k = tl.dot(d_scores.to(q.dtype), q, d_k, input_precision="ieee")

    if OF_KEYS:
        store_tile(d_key, d_k * scale, row, head, start, length, key_heads, KEYS, WIDTH)
    if OF_VALUES:
        store_tile(d_value, d_v, row, head, start, length, key_heads, KEYS, VALUE_WIDTH)


@triton.jit
def _query_gradient(
    query, key, value, limits, lse, deltas, d_out, d_query,
    query_step, key_step, value_step,
    row, head, start, length, heads, scale, factor, cap_scale,
    WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, CAPPED: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    queries = start + tl.arange(0, QUERIES)
    first_keys, low, inner_low, inner_high, high = key_blocks(limits, start, length, QUERIES, KEYS)
    q = load_tile(query, query_step, start, length, QUERIES, WIDTH, True)
    d_o = load_tile(d_out, heads * VALUE_WIDTH, start, length, QUERIES, VALUE_WIDTH, True)
    statistics = statistics_offset(row, head, length, heads) + queries
    log, delta = tl.load(lse + statistics, queries < length, 0.0), tl.load(deltas + statistics)
    d_q = tl.zeros([QUERIES, padded(WIDTH)], tl.float32)

    for EDGE in tl.static_range(1, -1, -1):
        for n in range(count_blocks(low, inner_low, inner_high, high, EDGE)):
            first = nth_block(n, low, inner_low, inner_high, EDGE) * KEYS
            k = load_tile(key, key_step, first, length, KEYS, WIDTH, EDGE)
            v = load_tile(value, value_step, first, length, KEYS, VALUE_WIDTH, EDGE)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            d_weights = tl.dot(d_o, tl.trans(v), input_precision="ieee")
            if CAPPED:
                scores = tanh(scores * cap_scale)
            weights = tl.exp2(scores * factor - log[:, None])
            if EDGE:
                weights = tl.where(in_band(first_keys, queries + 1 - first_keys, first, KEYS), weights, 0.0)
            d_scores = weights * (d_weights - delta[:, None])
            if CAPPED:
                d_scores *= 1.0 - scores * scores
            d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision="ieee")

    store_tile(d_query, d_q * scale, row, head, start, length, heads, QUERIES, WIDTH)
