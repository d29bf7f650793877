// The heart of every product: a tile of 8 x 32 fp32 sums, over pairs of bf16 values.
//
// Both operands are seen as lines that are multiplied along their depth, and are first packed into panels of
// [depth / 2][lines of the panel] pairs. A left panel has 8 lines and a right one 32. Zeros fill the edges.
//
// Keeps the bits: each sum is one chain over the depth, whatever the other lines, the addresses or the blocking.
#pragma once
#include "vectors.h"

enum { LEFT = 8, RIGHT = 32 };
typedef uint32_t pair;
typedef struct {
    vec v[LEFT][2];
} Tile;
typedef struct {
    const bf16 *data;
    i64 lines, depth, line_stride, depth_stride;
} Operand;  // one stride is 1

INLINE i64 pairs_of(i64 depth) { return (depth + 1) / 2; }
INLINE i64 packed_bytes(i64 lines, i64 depth) { return CEIL(lines, RIGHT) * pairs_of(depth) * sizeof(pair); }

INLINE Operand part_of(Operand x, i64 line, i64 lines, i64 deep, i64 depth) {
    x.data += line * x.line_stride + deep * x.depth_stride;
    x.lines = MIN(lines, x.lines - line), x.depth = MIN(depth, x.depth - deep);
    return x;
}

INLINE Operand transposed(Operand x) { return (Operand){x.data, x.depth, x.lines, x.depth_stride, x.line_stride}; }

INLINE void transpose16(__m512i r[16]) {
    __m512i t[16];
    UNROLLED
    for (int i = 0; i < 16; i += 2)
        t[i] = _mm512_unpacklo_epi32(r[i], r[i + 1]), t[i + 1] = _mm512_unpackhi_epi32(r[i], r[i + 1]);
    UNROLLED
    for (int i = 0; i < 16; i += 4) UNROLLED
    for (int j = 0; j < 2; j++) {
        r[i + 2 * j] = _mm512_unpacklo_epi64(t[i + j], t[i + j + 2]);
        r[i + 2 * j + 1] = _mm512_unpackhi_epi64(t[i + j], t[i + j + 2]);
    }
    UNROLLED
    for (int i = 0; i < 16; i += 8) UNROLLED
    for (int j = i; j < i + 4; j++)
        t[j] = _mm512_shuffle_i32x4(r[j], r[j + 4], 0x88), t[j + 4] = _mm512_shuffle_i32x4(r[j], r[j + 4], 0xdd);
    UNROLLED
    for (int j = 0; j < 8; j++)
        r[j] = _mm512_shuffle_i32x4(t[j], t[j + 8], 0x88), r[j + 8] = _mm512_shuffle_i32x4(t[j], t[j + 8], 0xdd);
}

#define COUNTING _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)

// Sixteen pairs (even[i], odd[i]), from the lower or the upper half of two vectors of 32 values.
INLINE __m512i paired(__m512i even, __m512i odd, int half) {
    __m512i i = _mm512_add_epi32(COUNTING, _mm512_set1_epi32(16 * half));
    i = _mm512_or_si512(_mm512_or_si512(i, _mm512_slli_epi32(i, 16)), _mm512_set1_epi32(32 << 16));
    return _mm512_permutex2var_epi16(even, i, odd);
}

INLINE void put16(pair *out, int width, i64 pairs, int half, i64 k, __m512i x) {
    if (width == RIGHT) {
        _mm512_store_si512(out + k * RIGHT + 16 * half, x);
    } else {
        _mm256_store_si256((__m256i *)(out + (2 * half * pairs + k) * LEFT), _mm512_castsi512_si256(x));
        _mm256_store_si256((__m256i *)(out + ((2 * half + 1) * pairs + k) * LEFT), _mm512_extracti64x4_epi64(x, 1));
    }
}

// Up to 32 lines, into one right panel or four left ones.
INLINE void pack32(Operand x, int width, pair *out) {
    i64 pairs = pairs_of(x.depth);
    if (x.depth_stride != 1) {
        __mmask32 lines = first32(x.lines);
        for (i64 k = 0; k < pairs; k++) {
            const bf16 *p = x.data + 2 * k * x.depth_stride;
            _mm_prefetch(p + 32, _MM_HINT_T1), _mm_prefetch(p + x.depth_stride + 32, _MM_HINT_T1);
            __m512i even = _mm512_maskz_loadu_epi16(lines, p);
            __m512i odd = _mm512_maskz_loadu_epi16(2 * k + 1 < x.depth ? lines : 0, p + x.depth_stride);
            UNROLLED
            for (int half = 0; half < 2; half++) put16(out, width, pairs, half, k, paired(even, odd, half));
        }
        return;
    }
    for (int half = 0; half < 2; half++)
        for (i64 k = 0; k < pairs; k += 16) {
            __m512i r[16];
            __mmask32 deep = first32(x.depth - 2 * k);
            UNROLLED
            for (int i = 0; i < 16; i++) {
                const bf16 *p = x.data + (16 * half + i) * x.line_stride + 2 * k;
                r[i] = _mm512_maskz_loadu_epi16(16 * half + i < x.lines ? deep : 0, p);
            }
            transpose16(r);
            UNROLLED
            for (int i = 0; i < 16; i++)
                if (k + i < pairs) put16(out, width, pairs, half, k + i, r[i]);
        }
}

// The panel of line `i` starts at `out + i * pairs_of(depth)`.
static void pack_left(Operand x, pair *out) {
    for (i64 i = 0; i < x.lines; i += RIGHT)
        pack32(part_of(x, i, RIGHT, 0, x.depth), LEFT, out + i * pairs_of(x.depth));
}

static void pack_right(Operand x, pair *out) {
    for (i64 i = 0; i < x.lines; i += RIGHT)
        pack32(part_of(x, i, RIGHT, 0, x.depth), RIGHT, out + i * pairs_of(x.depth));
}

#define EACH_VECTOR(i, j)                   \
    UNROLLED                                \
    for (int i = 0; i < LEFT; i++) UNROLLED \
    for (int j = 0; j < 2; j++)

INLINE void clear(Tile *t) {
    EACH_VECTOR(i, j) t->v[i][j] = _mm512_setzero_ps();
}
INLINE void copy(Tile *to, const Tile *from) {
    EACH_VECTOR(i, j) to->v[i][j] = from->v[i][j];
}

// The left pair of line i at depth k is left[i * line_stride + k * depth_stride].
INLINE void multiply_strided(Tile *t, const pair *left, i64 line_stride, i64 depth_stride, const pair *right,
                             i64 pairs) {
    for (i64 k = 0; k < pairs; k++, left += depth_stride, right += RIGHT) {
        __m512bh low = (__m512bh)_mm512_load_si512(right), high = (__m512bh)_mm512_load_si512(right + 16);
        UNROLLED
        for (int i = 0; i < LEFT; i++) {
            __m512bh x = (__m512bh)_mm512_set1_epi32(left[i * line_stride]);
            t->v[i][0] = _mm512_dpbf16_ps(t->v[i][0], x, low);
            t->v[i][1] = _mm512_dpbf16_ps(t->v[i][1], x, high);
        }
    }
}

INLINE void multiply(Tile *t, const pair *left, const pair *right, i64 pairs) {
    multiply_strided(t, left, 1, LEFT, right, pairs);
}
