// Causal attention, one key head at a time. Nothing quadratic in the length exists: backward computes the
// probabilities again, from each query's largest score and the logarithm of its sum. The two are kept apart, since a
// large score would round the other away.
#include "tiles.h"

enum { QUERIES = 64 };  // in a block of backward

typedef struct {
    bf16 *data;
    i64 row, head, position;
} Heads;  // strides. That of the width is 1
typedef struct {
    i64 rows, heads, key_heads, length, width, value_width;
    const i64 *starts;  // null, or [rows, length]: the first key that each query sees. It never falls along a row
} Sizes;

INLINE i64 first_key(Sizes n, i64 row, i64 query) {
    return n.starts ? n.starts[row * n.length + MIN(query, n.length - 1)] : 0;
}

INLINE bf16 *at(Heads x, i64 row, i64 head, i64 position) {
    return x.data + row * x.row + head * x.head + position * x.position;
}

INLINE Operand head_of(Heads x, i64 row, i64 head, i64 length, i64 width) {
    return (Operand){at(x, row, head, 0), length, width, x.position, 1};
}

// Rows of weights, for the 8 queries from `query` on, times a packed [width, keys]; each row then times its factor.
// The keys before `key` are left out.
static void mix(const bf16 *weights, i64 stride, const pair *values, i64 key, i64 query, i64 length, i64 width,
                const float *factors, bf16 *out, i64 out_stride) {
    for (i64 column = 0; column < width; column += RIGHT) {
        Tile t;
        clear(&t);
        multiply_strided(&t, (const pair *)(weights + key), stride / 2, 1,
                         values + column * pairs_of(length) + key / 2 * RIGHT, pairs_of(MIN(query + LEFT, length) - key));
        UNROLLED
        for (int i = 0; i < LEFT; i++)
            _mm512_mask_storeu_epi16(out + i * out_stride + column, query + i < length ? first32(width - column) : 0,
                                     narrow2(t.v[i][0] * factors[i], t.v[i][1] * factors[i]));
    }
}

static int forward_head(Heads q, Heads k, Heads v, Heads out, float *logs, Sizes n, float scale, i64 row,
                        i64 key_head) {
    i64 pairs = pairs_of(n.width), stride = CEIL(n.length, 64) + 32, group = n.heads / n.key_heads;
    pair *keys = allocate(packed_bytes(n.length, n.width)), *queries = allocate(packed_bytes(n.length, n.width));
    pair *values = allocate(packed_bytes(n.value_width, n.length));
    Tile *scores = allocate(stride / RIGHT * sizeof(Tile));
    bf16 *weights = allocate(LEFT * stride * sizeof(bf16));
    int status = keys && queries && values && scores && weights ? DONE : NO_MEMORY;
    if (status == DONE) {
        pack_right(head_of(k, row, key_head, n.length, n.width), keys);
        pack_right(transposed(head_of(v, row, key_head, n.length, n.value_width)), values);
    }
    for (i64 head = key_head * group; head < (key_head + 1) * group && status == DONE; head++) {
        pack_left(head_of(q, row, head, n.length, n.width), queries);
        for (i64 query = 0; query < n.length; query += LEFT) {
            i64 first = first_key(n, row, query) / RIGHT, panels = query / RIGHT + 1;
            for (i64 p = first; p < panels; p++) {
                Tile t;
                clear(&t);
                multiply(&t, queries + query * pairs, keys + p * RIGHT * pairs, pairs);
                EACH_VECTOR(i, j) scores[p].v[i][j] = t.v[i][j] * (scale * LOG2_E);
            }
            EACH_VECTOR(i, j) {
                vec *last = &scores[panels - 1].v[i][j];
                *last = _mm512_mask_mov_ps(all(-INFINITY), first16(query % RIGHT + i + 1 - 16 * j), *last);
            }
            float factors[LEFT];
            for (int i = 0; i < LEFT; i++) {
                for (i64 key = first * RIGHT, seen = first_key(n, row, query + i); key < seen; key += 16) {
                    vec *early = &scores[key / RIGHT].v[i][key / 16 % 2];
                    *early = _mm512_mask_mov_ps(*early, first16(seen - key), all(-INFINITY));
                }
                vec top = all(-INFINITY), sum = all(0);
                for (i64 p = first; p < panels; p++)
                    top = _mm512_max_ps(top, _mm512_max_ps(scores[p].v[i][0], scores[p].v[i][1]));
                float largest = _mm512_reduce_max_ps(top);
                for (i64 p = first; p < panels; p++) {
                    vec low = power_of_two(scores[p].v[i][0] - largest),
                        high = power_of_two(scores[p].v[i][1] - largest);
                    sum += low + high;
                    _mm512_store_si512(weights + i * stride + p * RIGHT, narrow2(low, high));
                }
                factors[i] = 1 / total(sum);
                if (query + i < n.length) {
                    float *saved = logs + 2 * ((row * n.heads + head) * n.length + query + i);
                    saved[0] = largest, saved[1] = log2f(total(sum));
                }
            }
            mix(weights, stride, values, first * RIGHT, query, n.length, n.value_width, factors,
                at(out, row, head, query), out.position);
        }
    }
    free(keys), free(queries), free(values), free(scores), free(weights);
    return status;
}

// `tensors` has the query, the key, the value and the output.
int attention(i64 threads, const Heads *tensors, const Sizes *sizes, float *logs, double scale) {
    Sizes n = *sizes;
    int status = DONE;
    PARALLEL_FOR
    for (i64 job = 0; job < n.rows * n.key_heads; job++)
        if (forward_head(tensors[0], tensors[1], tensors[2], tensors[3], logs, n, scale, job / n.key_heads,
                         job % n.key_heads))
            __atomic_store_n(&status, NO_MEMORY, __ATOMIC_RELAXED);
    return status;
}

// The gradients of 32 keys or values are summed transposed, as tiles of [width, keys].
static void add_to_keys(Tile *sums, const pair *left, i64 width, i64 pairs, i64 skipped, const pair *right) {
    for (i64 line = 0; line < width; line += LEFT, sums++) {
        Tile t;
        copy(&t, sums);
        multiply(&t, left + line * pairs + skipped * LEFT, right + skipped * RIGHT, pairs - skipped);
        copy(sums, &t);
    }
}

static void write_keys(const float *sums, i64 length, i64 width, bf16 *out, i64 stride) {
    for (i64 key = 0; key < length; key += 16)
        for (i64 line = 0; line < width; line += 16) {
            const float *from = sums + key / RIGHT * RIGHT * CEIL(width, 16) + line * RIGHT + key % RIGHT;
            __m512i r[16];
            UNROLLED
            for (int i = 0; i < 16; i++) r[i] = _mm512_load_si512(from + i * RIGHT);
            transpose16(r);
            for (int i = 0; i < MIN(16, length - key); i++)
                store(out + (key + i) * stride + line, width - line, (vec)r[i]);
        }
}

INLINE void put_pairs(pair *out, __m512i even, __m512i odd) {
    _mm512_store_si512(out, paired(even, odd, 0)), _mm512_store_si512(out + 16, paired(even, odd, 1));
}

static int backward_head(const Heads *tensors, const float *all_logs, Sizes n, float scale, i64 row, i64 key_head) {
    Heads q = tensors[0], k = tensors[1], v = tensors[2], out = tensors[3];
    Heads d_q = tensors[4], d_k = tensors[5], d_v = tensors[6], d_out = tensors[7];
    i64 pairs = pairs_of(n.width), value_pairs = pairs_of(n.value_width), group = n.heads / n.key_heads;
    i64 stride = CEIL(n.length, 64) + 32, key_lines = CEIL(n.width, 16), value_lines = CEIL(n.value_width, 16);
    i64 bytes[] = {
        packed_bytes(n.length, n.width),      packed_bytes(n.length, n.value_width),
        packed_bytes(n.width, n.length),      packed_bytes(QUERIES, n.width),
        packed_bytes(QUERIES, n.value_width), packed_bytes(n.width, QUERIES),
        packed_bytes(n.value_width, QUERIES), stride * key_lines * sizeof(float),
        stride * value_lines * sizeof(float), QUERIES * stride * sizeof(bf16),
    };
    enum { BUFFERS = sizeof bytes / sizeof *bytes };
    void *buffers[BUFFERS];
    int status = DONE;
    for (int i = 0; i < BUFFERS; i++)
        if (!(buffers[i] = allocate(bytes[i]))) status = NO_MEMORY;
    pair *keys = buffers[0], *values = buffers[1], *keys_t = buffers[2];
    pair *queries = buffers[3], *d_outs = buffers[4], *queries_t = buffers[5], *d_outs_t = buffers[6];
    float *d_keys = buffers[7], *d_values = buffers[8];
    bf16 *d_scores = buffers[9];
    if (status == DONE) {
        memset(d_keys, 0, bytes[7]), memset(d_values, 0, bytes[8]);
        pack_right(head_of(k, row, key_head, n.length, n.width), keys);
        pack_right(transposed(head_of(k, row, key_head, n.length, n.width)), keys_t);
        pack_right(head_of(v, row, key_head, n.length, n.value_width), values);
    }
    for (i64 head = key_head * group; head < (key_head + 1) * group && status == DONE; head++)
        for (i64 start = 0; start < n.length; start += QUERIES) {
            Operand block = part_of(head_of(q, row, head, n.length, n.width), start, QUERIES, 0, n.width);
            Operand d_block =
                part_of(head_of(d_out, row, head, n.length, n.value_width), start, QUERIES, 0, n.value_width);
            pack_left(block, queries), pack_left(transposed(block), queries_t);
            pack_left(d_block, d_outs), pack_left(transposed(d_block), d_outs_t);
            float tops[QUERIES] = {0}, logs[QUERIES] = {0}, means[QUERIES] = {0};
            float ones[LEFT] = {1, 1, 1, 1, 1, 1, 1, 1};
            for (i64 i = 0; i < block.lines; i++) {
                const bf16 *x = at(out, row, head, start + i), *y = at(d_out, row, head, start + i);
                vec sum = all(0);
                for (i64 c = 0; c < n.value_width; c += 16)
                    sum = fma16(load(x + c, n.value_width - c), load(y + c, n.value_width - c), sum);
                const float *saved = all_logs + 2 * ((row * n.heads + head) * n.length + start + i);
                means[i] = total(sum), tops[i] = saved[0], logs[i] = saved[1];
            }
            i64 earliest = first_key(n, row, start) / RIGHT * RIGHT;
            for (i64 key = earliest; key < start + block.lines; key += RIGHT) {
                _Alignas(64) pair weights_t[QUERIES / 2 * RIGHT], d_scores_t[QUERIES / 2 * RIGHT];
                i64 first = MAX(0, key - start);  // earlier queries see none of these keys
                for (i64 query = first; query < block.lines; query += LEFT) {
                    Tile t, weights;
                    clear(&t);
                    multiply(&t, queries + query * pairs, keys + key * pairs, pairs);
                    EACH_VECTOR(i, j) {
                        __mmask16 seen = query + i < block.lines ? first16(start + query + i + 1 - key - 16 * j) : 0;
                        vec exponent = t.v[i][j] * (scale * LOG2_E) - tops[query + i] - logs[query + i];
                        weights.v[i][j] = _mm512_maskz_mov_ps(seen, power_of_two(exponent));
                    }
                    if (key < first_key(n, row, start + query + LEFT - 1)) {
                        EACH_VECTOR(i, j) {
                            __mmask16 early = first16(first_key(n, row, start + query + i) - key - 16 * j);
                            weights.v[i][j] = _mm512_mask_mov_ps(weights.v[i][j], early, all(0));
                        }
                    }
                    clear(&t);
                    multiply(&t, d_outs + query * value_pairs, values + key * value_pairs, value_pairs);
                    EACH_VECTOR(i, j) t.v[i][j] = (t.v[i][j] - means[query + i]) * weights.v[i][j] * scale;
                    UNROLLED
                    for (int i = 0; i < LEFT; i += 2) {
                        __m512i even = narrow2(t.v[i][0], t.v[i][1]), odd = narrow2(t.v[i + 1][0], t.v[i + 1][1]);
                        _mm512_store_si512(d_scores + (query + i) * stride + key, even);
                        _mm512_store_si512(d_scores + (query + i + 1) * stride + key, odd);
                        put_pairs(d_scores_t + (query + i) / 2 * RIGHT, even, odd);
                        put_pairs(weights_t + (query + i) / 2 * RIGHT, narrow2(weights.v[i][0], weights.v[i][1]),
                                  narrow2(weights.v[i + 1][0], weights.v[i + 1][1]));
                    }
                }
                i64 deep = pairs_of(block.lines);
                add_to_keys((Tile *)(d_values + key * value_lines), d_outs_t, n.value_width, deep, first / 2,
                            weights_t);
                add_to_keys((Tile *)(d_keys + key * key_lines), queries_t, n.width, deep, first / 2, d_scores_t);
            }
            for (i64 query = 0; query < block.lines; query += LEFT)
                mix(d_scores + query * stride, stride, keys_t, earliest, start + query, n.length, n.width, ones,
                    at(d_q, row, head, start + query), d_q.position);
        }
    if (status == DONE) {
        write_keys(d_keys, n.length, n.width, at(d_k, row, key_head, 0), d_k.position);
        write_keys(d_values, n.length, n.value_width, at(d_v, row, key_head, 0), d_v.position);
    }
    for (int i = 0; i < BUFFERS; i++) free(buffers[i]);
    return status;
}

// `tensors` has those of forward, and then their gradients.
int attention_backward(i64 threads, const Heads *tensors, const Sizes *sizes, const float *logs, double scale) {
    Sizes n = *sizes;
    int status = DONE;
    PARALLEL_FOR
    for (i64 job = 0; job < n.rows * n.key_heads; job++)
        if (backward_head(tensors, logs, n, scale, job / n.key_heads, job % n.key_heads))
            __atomic_store_n(&status, NO_MEMORY, __ATOMIC_RELAXED);
    return status;
}
