// Matrix products, as the other kernels call them.
#pragma once
#include "tiles.h"

enum { STORE, ADD_ROUNDED, SYMMETRIC };  // as in products.py

typedef struct {
    void *data;
    i64 stride, mode;
    const bf16 *added;
    i64 added_stride;
    float alpha, beta;
} Result;

// NF4 words, which stand in for a right operand's values and are decoded as it is packed. Its side with the stride 1 is
// a multiple of 32, and so is a block.
typedef struct {
    const uint8_t *codes;
    const float *scales, *codebook;
    i64 block_bits;
} Words;

// lefts x rights', plus the product of two shallow operands. No size is 0, but for the depth of those.
typedef struct {
    Operand lefts, rights, more_lefts, more_rights;
    Words words;
} Factors;

INTERNAL int multiply_all(i64 threads, Factors factors, Result result);

INLINE Operand matrix(const bf16 *data, i64 rows, i64 columns) { return (Operand){data, rows, columns, columns, 1}; }
INLINE Result stored(bf16 *out, i64 stride, float alpha) { return (Result){out, stride, STORE, NULL, 0, alpha, 0}; }
