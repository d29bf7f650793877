// The steps of layers.c that other kernels call.
#pragma once
#include "vectors.h"

int swiglu(i64 threads, const bf16 *gate, const bf16 *up, i64 stride, bf16 *out, i64 rows, i64 width);
int swiglu_backward(i64 threads, const bf16 *gate, const bf16 *up, i64 stride, const bf16 *d_out, bf16 *d_gate,
                    bf16 *d_up, i64 rows, i64 width);
