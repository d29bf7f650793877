// Sixteen values at a time.
//
// Keeps the bits: a tail is a masked vector, never scalar code, so a value is treated alike wherever it lies. Sums are
// in a fixed order, and no result depends on the number of threads.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define INTERNAL __attribute__((visibility("hidden")))
#define UNROLLED _Pragma("GCC unroll 32")
#define PARALLEL_FOR _Pragma("omp parallel for schedule(static) num_threads(threads) if (threads > 1)")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL(n, step) (((n) + (step) - 1) / (step) * (step))

typedef uint16_t bf16;
typedef int64_t i64;
typedef __m512 vec;

enum { DONE, NO_MEMORY };

INLINE void *allocate(i64 bytes) { return aligned_alloc(64, CEIL(bytes + 1, 64)); }

INLINE __mmask16 first16(i64 n) { return n >= 16 ? 0xffff : n <= 0 ? 0 : (1u << n) - 1; }
INLINE __mmask32 first32(i64 n) { return n >= 32 ? 0xffffffff : n <= 0 ? 0 : (1u << n) - 1; }

INLINE vec all(float x) { return _mm512_set1_ps(x); }
INLINE vec fma16(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec widen(__m256i x) { return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(x), 16); }
INLINE __m256i narrow(vec x) { return (__m256i)_mm512_cvtneps_pbh(x); }
INLINE __m512i narrow2(vec low, vec high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }
INLINE vec rounded(vec x) { return widen(narrow(x)); }

// The instruction behind `narrow` flushes subnormals to zero. This keeps them, as torch's cast does.
INLINE __m256i narrow_as_torch(vec x) {
    __m512i bits = (__m512i)x, odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
    bits = _mm512_srli_epi32(_mm512_add_epi32(_mm512_add_epi32(bits, odd), _mm512_set1_epi32(0x7fff)), 16);
    return _mm512_cvtepi32_epi16(_mm512_mask_set1_epi32(bits, _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q), 0x7fc0));
}

// `left` counts the values from here to the end. Beyond it, loads give zeros and stores do nothing.
INLINE vec load(const bf16 *p, i64 left) { return widen(_mm256_maskz_loadu_epi16(first16(left), p)); }
INLINE void store(bf16 *p, i64 left, vec x) { _mm256_mask_storeu_epi16(p, first16(left), narrow(x)); }
INLINE vec load_wide(const float *p, i64 left) { return _mm512_maskz_loadu_ps(first16(left), p); }
INLINE void store_wide(float *p, i64 left, vec x) { _mm512_mask_storeu_ps(p, first16(left), x); }

// Written out, because compilers differ in the order of their own reduction.
INLINE float total(vec x) {
    x += _mm512_shuffle_f32x4(x, x, 0x4e);
    x += _mm512_shuffle_f32x4(x, x, 0xb1);
    x += _mm512_permute_ps(x, 0x4e);
    return _mm512_cvtss_f32(x + _mm512_permute_ps(x, 0xb1));
}

#define LOG2_E 1.44269504088896341f

// 2^x to about two units of fp32: a Taylor series around the nearest integer. A NaN stays one.
INLINE vec power_of_two(vec x) {
    x = _mm512_min_ps(all(200), _mm512_max_ps(all(-200), x));
    vec whole = _mm512_roundscale_ps(x, 0), f = x - whole;
    vec p = fma16(all(1.5403530e-4f), f, all(1.3333558e-3f));
    p = fma16(fma16(fma16(p, f, all(9.6181291e-3f)), f, all(5.5504109e-2f)), f, all(0.24022651f));
    p = fma16(fma16(p, f, all(0.69314718f)), f, all(1));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, all(-125), _CMP_NLT_UQ), p, whole);  // subnormals are slow
}
