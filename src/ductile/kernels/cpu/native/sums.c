// Gradient accumulation in 64-bit integers. It gives the very bits of the torch code that it stands in for.
#include "vectors.h"

enum { BF16, FP16, FP32 };  // as in state.py
enum { AHEAD = 1024 };      // values to prefetch. Without that, the loop takes five times as long.

INLINE vec load_kind(const void *part, int kind, i64 i, i64 left) {
    if (kind == FP32) return load_wide((const float *)part + i, left);
    __m256i halves = _mm256_maskz_loadu_epi16(first16(left), (const uint16_t *)part + i);
    return kind == FP16 ? _mm512_cvtph_ps(halves) : widen(halves);
}

// Returns the bit pattern of the largest magnitude among the values from `start` to `stop`.
INLINE int32_t add_block(i64 *sums, const void *const *parts, i64 how_many, int kind, i64 start, i64 stop,
                         float factor) {
    __m512i largest = _mm512_setzero_si512();
    for (i64 i = start; i < stop; i += 16) {
        __mmask16 inside = first16(stop - i);
        _mm_prefetch(sums + i + AHEAD, _MM_HINT_T0), _mm_prefetch(sums + i + AHEAD + 8, _MM_HINT_T0);
        __m512i low = _mm512_maskz_loadu_epi64(inside, sums + i);
        __m512i high = _mm512_maskz_loadu_epi64(inside >> 8, sums + i + 8);
        for (i64 p = 0; p < how_many; p++) {
            _mm_prefetch((const char *)parts[p] + (i + AHEAD) * (kind == FP32 ? 4 : 2), _MM_HINT_T0);
            vec x = load_kind(parts[p], kind, i, stop - i), scaled = x * factor;
            largest = _mm512_max_epi32(largest, (__m512i)_mm512_abs_ps(x));
            __mmask16 fits = _mm512_cmp_ps_mask(_mm512_abs_ps(scaled), all(0x1p63f), _CMP_LT_OQ);
            low = _mm512_add_epi64(low, _mm512_maskz_cvtps_epi64(fits, _mm512_castps512_ps256(scaled)));
            high = _mm512_add_epi64(high, _mm512_maskz_cvtps_epi64(fits >> 8, _mm512_extractf32x8_ps(scaled, 1)));
        }
        _mm512_mask_storeu_epi64(sums + i, inside, low);
        _mm512_mask_storeu_epi64(sums + i + 8, inside >> 8, high);
    }
    return _mm512_reduce_max_epi32(largest);
}

// sums += round(part x factor) for each part, and `peak` grows to the bit pattern of the largest magnitude.
int add_rounded(i64 threads, i64 *sums, const void *const *parts, i64 how_many, i64 kind, i64 count, double factor,
                int32_t *peak) {
    enum { BLOCK = 1 << 14, INFINITE = 0x7f800000 };
    int32_t largest = *peak;
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1) reduction(max : largest)
    for (i64 start = 0; start < count; start += BLOCK) {
        i64 stop = MIN(count, start + BLOCK);
        int32_t found = kind == BF16   ? add_block(sums, parts, how_many, BF16, start, stop, factor)
                        : kind == FP16 ? add_block(sums, parts, how_many, FP16, start, stop, factor)
                                       : add_block(sums, parts, how_many, FP32, start, stop, factor);
        largest = MAX(largest, found);
    }
    *peak = MIN(largest, INFINITE);
    return DONE;
}
