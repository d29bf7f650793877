// Passes over a rank's pieces. Each gives the very bits of the torch code that it stands in for.
#include "vectors.h"

#define EACH(i, count) \
    PARALLEL_FOR       \
    for (i64 i = 0; i < (count); i += 16)

// sums += first, and then += second unless that is null.
int add_in_order(i64 threads, float *sums, const bf16 *first, const bf16 *second, i64 count) {
    EACH(i, count) {
        vec sum = load_wide(sums + i, count - i) + load(first + i, count - i);
        if (second) sum += load(second + i, count - i);
        store_wide(sums + i, count - i, sum);
    }
    return DONE;
}

// The sum of the integer parts of (x factor)^2, each below 2^56, as its bits from 31 up and its bits below.
int sum_squares(i64 threads, const float *x, i64 count, double factor, i64 *high_and_low) {
    enum { BLOCK = 1024 };  // so that a lane adds 128 squares
    PARALLEL_FOR
    for (i64 first = 0; first < count; first += BLOCK) {
        __m512i lanes = _mm512_setzero_si512();
        for (i64 i = first; i < MIN(count, first + BLOCK); i += 16) {
            vec scaled = load_wide(x + i, count - i) * (float)factor, squares = scaled * scaled;
            lanes += _mm512_cvttps_epi64(_mm512_castps512_ps256(squares));
            lanes += _mm512_cvttps_epi64(_mm512_extractf32x8_ps(squares, 1));
        }
        __atomic_fetch_add(high_and_low, _mm512_reduce_add_epi64(_mm512_srli_epi64(lanes, 31)), __ATOMIC_RELAXED);
        __atomic_fetch_add(high_and_low + 1, _mm512_reduce_add_epi64(lanes & 0x7fffffff), __ATOMIC_RELAXED);
    }
    return DONE;
}

// momentum = beta x momentum + kept x gradient. Nesterov's direction is beta x momentum + ahead x gradient.
int muon_direction(i64 threads, float *momentum, const float *gradient, bf16 *out, i64 count, double beta, double kept,
                   double ahead, i64 nesterov) {
    EACH(i, count) {
        vec g = load_wide(gradient + i, count - i);
        vec m = load_wide(momentum + i, count - i) * (float)beta + g * (float)kept;
        store_wide(momentum + i, count - i, m);
        if (nesterov) m = m * (float)beta + g * (float)ahead;
        _mm256_mask_storeu_epi16(out + i, first16(count - i), narrow_as_torch(m));
    }
    return DONE;
}

int muon_apply(i64 threads, float *weight, const bf16 *update, i64 count, double kept, double rate) {
    EACH(i, count)
        store_wide(weight + i, count - i,
                   load_wide(weight + i, count - i) * (float)kept - load(update + i, count - i) * (float)rate);
    return DONE;
}

// Blocks of a multiple of 32 codes, two to a byte with the even one in the high nibble.
int decode_nf4(i64 threads, const uint8_t *codes, const float *scales, const float *codebook, bf16 *out, i64 blocks,
               i64 block) {
    vec book = _mm512_loadu_ps(codebook);
    PARALLEL_FOR
    for (i64 b = 0; b < blocks; b++) {
        __m512i values = _mm512_broadcast_i64x4(narrow_as_torch(book * scales[b]));  // twice, so a fifth bit is ignored
        for (i64 i = b * block; i < (b + 1) * block; i += 32) {
            __m512i bytes = _mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i *)(codes + i / 2)));
            __m512i indices = _mm512_srli_epi32(bytes, 4) | _mm512_slli_epi32(bytes, 16);
            _mm512_storeu_si512(out + i, _mm512_permutexvar_epi16(indices, values));
        }
    }
    return DONE;
}
