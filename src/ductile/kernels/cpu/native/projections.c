// A matrix with its adapter, and a stack of gated experts that are made of two.
#include "layers.h"
#include "product.h"

// As in matrices.py. In a stack, each pointer is that of the first expert.
typedef struct {
    const void *values;  // bf16, or with scales NF4 codes
    const float *scales, *codebook;
    i64 block_bits, outputs, inputs, transposed, stride;
    const bf16 *a, *b;
    i64 rank;
    double scale;
    void *d_values, *d_a, *d_b;  // those that are null are left out
    i64 mode;                    // STORE them in bf16, or ADD_ROUNDED to fp32 sums
} Matrix;

INLINE void *advanced(const void *start, i64 bytes) { return start ? (char *)start + bytes : NULL; }

INLINE Matrix of_expert(Matrix m, i64 expert) {
    i64 values = expert * m.outputs * m.inputs, a = expert * m.rank * m.inputs, b = expert * m.outputs * m.rank;
    i64 size = m.mode == ADD_ROUNDED ? sizeof(float) : sizeof(bf16);
    m.values = advanced(m.values, m.scales ? values / 2 : values * 2);
    m.scales = advanced(m.scales, (values >> m.block_bits) * sizeof(float));
    m.a = advanced(m.a, a * 2), m.b = advanced(m.b, b * 2);
    m.d_values = advanced(m.d_values, values * size);
    m.d_a = advanced(m.d_a, a * size), m.d_b = advanced(m.d_b, b * size);
    return m;
}

INLINE Operand weight_of(Matrix m) {
    return (Operand){m.values, m.outputs, m.inputs, m.transposed ? 1 : m.stride, m.transposed ? m.stride : 1};
}

INLINE Words words_of(Matrix m) { return (Words){m.scales ? m.values : NULL, m.scales, m.codebook, m.block_bits}; }

// left x right'
INLINE int times(i64 threads, Operand left, Operand right, float alpha, void *out, i64 mode) {
    return multiply_all(threads, (Factors){left, right}, (Result){out, right.lines, mode, NULL, 0, alpha, 0});
}

// out = x w' + bias + narrow' b', with narrow = scale x a x'. The adapter only makes the one product a little deeper.
// Whatever has the rank for a side is kept with it first, because a tile has few rows and many columns.
int project(i64 threads, const Matrix *weights, const bf16 *bias, const bf16 *x, i64 rows, bf16 *narrow, bf16 *out) {
    Matrix m = *weights;
    Operand xs = matrix(x, rows, m.inputs), narrows = matrix(narrow, m.rank, rows);
    Factors factors = {xs, weight_of(m), transposed(narrows), matrix(m.b, m.outputs, m.rank), words_of(m)};
    return (m.rank && times(threads, matrix(m.a, m.rank, m.inputs), xs, m.scale, narrow, STORE)) ||
           multiply_all(threads, factors, (Result){out, m.outputs, STORE, bias, 0, 1, 1});
}

static void deliver_transposed(const bf16 *x, i64 rows, i64 columns, void *out, i64 mode) {
    for (i64 column = 0; column < columns; column++)
        for (i64 row = 0, at = column * rows; row < rows; row++, at++) {
            uint32_t bits = (uint32_t)x[row * columns + column] << 16;
            if (mode == ADD_ROUNDED) ((float *)out)[at] += *(float *)&bits;
            else ((bf16 *)out)[at] = bits >> 16;
        }
}

// `d_x` may be null.
int project_backward(i64 threads, const Matrix *weights, const bf16 *x, i64 rows, const bf16 *narrow, const bf16 *d_out,
                     bf16 *d_x) {
    Matrix m = *weights;
    bf16 *d_narrow = malloc((m.rank * (rows + m.outputs) + 1) * sizeof(bf16));
    if (!d_narrow) return NO_MEMORY;
    bf16 *d_b = d_narrow + m.rank * rows;
    Operand d_outs = matrix(d_out, rows, m.outputs), d_narrows = matrix(d_narrow, m.rank, rows);
    Operand by_input = transposed(matrix(x, rows, m.inputs)), by_output = transposed(d_outs);
    Factors back = {d_outs, transposed(weight_of(m)), transposed(d_narrows), transposed(matrix(m.a, m.rank, m.inputs)),
                    words_of(m)};
    int status =
        (m.rank && times(threads, transposed(matrix(m.b, m.outputs, m.rank)), d_outs, m.scale, d_narrow, STORE)) ||
        (m.d_b && times(threads, matrix(narrow, m.rank, rows), by_output, 1, d_b, STORE)) ||
        (m.d_a && times(threads, d_narrows, by_input, 1, m.d_a, m.mode)) ||
        (m.d_values && times(threads, m.transposed ? by_input : by_output, m.transposed ? by_output : by_input, 1,
                             m.d_values, m.mode)) ||
        (d_x && multiply_all(threads, back, stored(d_x, m.inputs, 1)));
    if (m.d_b && !status) deliver_transposed(d_b, m.rank, m.outputs, m.d_b, m.mode);
    free(d_narrow);
    return status;
}

typedef struct {
    i64 expert, first, rows;
} Group;  // `first` counts in the indices, and in what is kept for backward

// An index of -1 gives zeros.
static void take(const bf16 *from, const i64 *index, i64 rows, i64 width, bf16 *out) {
    for (i64 i = 0; i < rows; i++)
        if (index[i] < 0) memset(out + i * width, 0, width * sizeof(bf16));
        else memcpy(out + i * width, from + index[i] * width, width * sizeof(bf16));
}

static void put(const bf16 *from, const i64 *index, i64 rows, i64 width, bf16 *out) {
    for (i64 i = 0; i < rows; i++) memcpy(out + index[i] * width, from + i * width, width * sizeof(bf16));
}

static i64 most_rows(const Group *groups, i64 count) {
    i64 most = 1;
    for (i64 g = 0; g < count; g++) most = MAX(most, groups[g].rows);
    return most;
}

// Row i is token `sources[i]`, and its result goes to row `places[i]`. `kept` gets, for each group, the gate and up and
// then each adapter's narrow rows.
int experts(i64 threads, const Matrix *gate_up, const Matrix *down, const Group *groups, i64 count, const bf16 *tokens,
            const i64 *sources, const i64 *places, bf16 *kept, bf16 *results) {
    i64 width = gate_up->inputs, inner = down->inputs, most = most_rows(groups, count);
    bf16 *x = malloc(most * (width + inner) * sizeof(bf16));
    if (!x) return NO_MEMORY;
    bf16 *gated = x + most * width;
    int status = DONE;
    for (const Group *g = groups; g < groups + count && !status; g++) {
        Matrix first = of_expert(*gate_up, g->expert), second = of_expert(*down, g->expert);
        bf16 *hidden = kept + g->first * (2 * inner + first.rank + second.rank), *narrow = hidden + g->rows * 2 * inner;
        take(tokens, sources + g->first, g->rows, width, x);
        status = project(threads, &first, NULL, x, g->rows, narrow, hidden) ||
                 swiglu(threads, hidden, hidden + inner, 2 * inner, gated, g->rows, inner) ||
                 project(threads, &second, NULL, gated, g->rows, narrow + g->rows * first.rank, x);
        put(x, places + g->first, g->rows, width, results);
    }
    free(x);
    return status;
}

// Both `d_results` and `d_rows` have row i at `places[i]`. With STORE, an expert has one group at most.
int experts_backward(i64 threads, const Matrix *gate_up, const Matrix *down, const Group *groups, i64 count,
                     const bf16 *tokens, const i64 *sources, const i64 *places, const bf16 *kept, const bf16 *d_results,
                     bf16 *d_rows) {
    i64 width = gate_up->inputs, inner = down->inputs, most = most_rows(groups, count);
    bf16 *x = malloc(most * (width + 3 * inner) * sizeof(bf16));
    if (!x) return NO_MEMORY;
    bf16 *gated = x + most * width, *d_hidden = gated + most * inner;
    int status = DONE;
    for (const Group *g = groups; g < groups + count && !status; g++) {
        Matrix first = of_expert(*gate_up, g->expert), second = of_expert(*down, g->expert);
        const bf16 *hidden = kept + g->first * (2 * inner + first.rank + second.rank);
        const bf16 *narrow = hidden + g->rows * 2 * inner;
        take(d_results, places + g->first, g->rows, width, x);
        // Each gradient takes the place of its values, which are read first.
        status = swiglu(threads, hidden, hidden + inner, 2 * inner, gated, g->rows, inner) ||
                 project_backward(threads, &second, gated, g->rows, narrow + g->rows * first.rank, x, gated) ||
                 swiglu_backward(threads, hidden, hidden + inner, 2 * inner, gated, d_hidden, d_hidden + inner, g->rows,
                                 inner);
        take(tokens, sources + g->first, g->rows, width, x);
        status = status || project_backward(threads, &first, x, g->rows, narrow, d_hidden, x);
        put(x, places + g->first, g->rows, width, d_rows);
    }
    free(x);
    return status;
}
