// Matrix products of bf16 operands. Unlike a library's, they need no set-up for a new shape, fetch the next weights
// while they compute, and can add their result straight to a window's sums.
#include "tiles.h"

enum { STORE, ADD_ROUNDED, SYMMETRIC };                         // as in products.py
enum { DEPTH = 2048, LEFT_VALUES = 1 << 20, MIN_LINES = 512 };  // a right panel stays in L2, the left ones in L3

typedef struct {
    void *data;
    i64 stride, mode;
    const bf16 *added;
    i64 added_stride;
    float alpha, beta;
} Result;

INLINE void write_tile(const Tile *t, Result r, i64 row, i64 column, i64 rows, i64 columns) {
    UNROLLED
    for (int i = 0; i < LEFT; i++) {
        if (i >= rows) break;
        vec x[2] = {t->v[i][0] * r.alpha, t->v[i][1] * r.alpha};
        i64 at = (row + i) * r.stride + column;
        UNROLLED
        for (int j = 0; j < 2; j++) {
            i64 left = columns - 16 * j;
            if (r.added)
                x[j] = fma16(load(r.added + (row + i) * r.added_stride + column + 16 * j, left), all(r.beta), x[j]);
            if (r.mode == ADD_ROUNDED) {
                float *sums = (float *)r.data + at + 16 * j;
                store_wide(sums, left, load_wide(sums, left) + rounded(x[j]));
            }
        }
        if (r.mode != ADD_ROUNDED) _mm512_mask_storeu_epi16((bf16 *)r.data + at, first32(columns), narrow2(x[0], x[1]));
    }
}

INLINE void ask_for_tile(Result r, i64 row, i64 column) {
    i64 size = r.mode == ADD_ROUNDED ? sizeof(float) : sizeof(bf16);
    UNROLLED
    for (int i = 0; i < LEFT; i++) {
        const char *p = (char *)r.data + ((row + i) * r.stride + column) * size;
        _mm_prefetch(p, _MM_HINT_T1);
        if (r.mode == ADD_ROUNDED) _mm_prefetch(p + 64, _MM_HINT_T1);
    }
}

// The cache lines of a panel that is not packed yet. `pack32` itself asks for those of the other orientation.
static Wanted lines_of(Operand x, const char **list) {
    Wanted wanted = {list, list};
    if (x.depth_stride == 1)
        for (i64 i = 0; i < x.lines; i++)
            for (i64 k = 0; k < x.depth; k += 32) *wanted.end++ = (const char *)(x.data + i * x.line_stride + k);
    else if (x.lines > 0)
        for (i64 k = 0; k < x.depth; k++) *wanted.end++ = (const char *)(x.data + k * x.depth_stride + x.lines - 1);
    return wanted;
}

typedef struct {
    pair *left, *right;
    i64 pairs;
} Packed;

// One right panel against a block of left ones. `partial` carries the sums from one block of the depth to the next.
static void panel(Packed x, Packed extra, i64 rows, i64 columns, Tile *partial, int first, int last, Result r, i64 row,
                  i64 column, Wanted wanted) {
    if (r.mode == SYMMETRIC) rows = MIN(rows, column + RIGHT - row);
    for (i64 i = 0; i < rows; i += LEFT) {
        Tile t;
        if (first) clear(&t);
        else copy(&t, partial + i / LEFT);
        if (last) ask_for_tile(r, row + i, column);
        multiply_strided(&t, x.left + i * x.pairs, 1, LEFT, x.right, x.pairs, &wanted);
        if (last) {
            multiply(&t, extra.left + i * extra.pairs, extra.right, extra.pairs);
            write_tile(&t, r, row + i, column, rows - i, columns);
        } else {
            copy(partial + i / LEFT, &t);
        }
    }
}

// Below the diagonal blocks, from above them.
static void mirror(bf16 *out, i64 size, i64 stride, i64 threads) {
    PARALLEL_FOR
    for (i64 row = RIGHT; row < size; row += RIGHT)
        for (i64 column = 0; column < row; column += RIGHT) {
            __m512i r[2][16];
            const bf16 *above = out + column * stride + row;
            __mmask32 inside = first32(size - row);
            for (int k = 0; k < 16; k++) {
                __m512i even = _mm512_maskz_loadu_epi16(inside, above + 2 * k * stride);
                __m512i odd = _mm512_maskz_loadu_epi16(inside, above + (2 * k + 1) * stride);
                r[0][k] = paired(even, odd, 0), r[1][k] = paired(even, odd, 1);
            }
            transpose16(r[0]), transpose16(r[1]);
            for (int i = 0; i < MIN(RIGHT, size - row); i++)
                _mm512_storeu_si512(out + (row + i) * stride + column, r[i / 16][i % 16]);
        }
}

static const Operand NONE = {0};

// The product of two operands, plus that of two shallow ones. No size is 0, but for the depth of those.
static int run(i64 threads, Operand lefts, Operand rights, Operand more_lefts, Operand more_rights, Result r) {
    i64 rows = lefts.lines, columns = rights.lines, depth = lefts.depth, rank = more_lefts.depth;
    i64 deep = MIN(depth, DEPTH), block = CEIL(MIN(rows, MAX(MIN_LINES, LEFT_VALUES / deep)), RIGHT);
    i64 shared = block * (pairs_of(deep) + pairs_of(rank));  // in pairs, as are the next two
    i64 own = RIGHT * (pairs_of(deep) + pairs_of(rank)) + 2 * CEIL(deep, 32);
    i64 carried = depth > DEPTH ? block * CEIL(columns, RIGHT) : 0;
    // Not `aligned_alloc`, which leaves holes in the heap that the same request cannot fill again.
    void *memory = malloc((shared + threads * own + carried) * sizeof(pair) + 64);
    if (!memory) return NO_MEMORY;
    pair *left = (pair *)CEIL((uintptr_t)memory, 64), *more_left = left + block * pairs_of(deep);
    Tile *partial = (Tile *)(left + shared + threads * own);
    for (i64 row = 0; row < rows; row += block) {
        if (rank) pack_left(part_of(more_lefts, row, block, 0, rank), more_left);
        for (i64 k = 0; k < depth; k += DEPTH) {
            Operand x = part_of(lefts, row, block, k, DEPTH);
            i64 pairs = pairs_of(x.depth);
            PARALLEL_FOR
            for (i64 i = 0; i < x.lines; i += RIGHT) pack_left(part_of(x, i, RIGHT, 0, DEPTH), left + i * pairs);
            PARALLEL_FOR
            for (i64 column = 0; column < columns; column += RIGHT) {
                pair *right = left + shared + omp_get_thread_num() * own, *more_right = right + RIGHT * pairs;
                pack_right(part_of(rights, column, RIGHT, k, DEPTH), right);
                if (rank) pack_right(part_of(more_rights, column, RIGHT, 0, rank), more_right);
                Wanted next = lines_of(part_of(rights, column + RIGHT, RIGHT, k, DEPTH),
                                       (void *)(more_right + RIGHT * pairs_of(rank)));
                panel((Packed){left, right, pairs}, (Packed){more_left, more_right, pairs_of(rank)}, x.lines,
                      columns - column, partial + column / RIGHT * (block / LEFT), !k, k + DEPTH >= depth, r, row,
                      column, next);
            }
        }
    }
    if (r.mode == SYMMETRIC) mirror(r.data, rows, r.stride, threads);
    free(memory);
    return DONE;
}

// out = alpha x a b + beta x added, for a of [rows, depth] and b of [depth, columns].
int product(i64 threads, const bf16 *a, i64 a_row, i64 a_column, const bf16 *b, i64 b_row, i64 b_column, i64 rows,
            i64 depth, i64 columns, void *out, i64 out_row, i64 mode, const bf16 *added, i64 added_row, double alpha,
            double beta) {
    Operand lefts = {a, rows, depth, a_row, a_column}, rights = {b, columns, depth, b_column, b_row};
    return run(threads, lefts, rights, NONE, NONE, (Result){out, out_row, mode, added, added_row, alpha, beta});
}

INLINE Operand matrix(const bf16 *data, i64 rows, i64 columns) { return (Operand){data, rows, columns, columns, 1}; }

INLINE int times_transposed(i64 threads, Operand a, Operand b, float alpha, bf16 *out) {
    return run(threads, a, b, NONE, NONE, (Result){out, b.lines, STORE, NULL, 0, alpha, 0});
}

// out = x w' + bias + narrow' b', with narrow = scale x a x'. The adapter only makes the one product a little deeper.
// Whatever has the rank for a side is kept with it first, because a tile has few rows and many columns.
int adapted(i64 threads, const bf16 *x, const bf16 *w, i64 w_row, i64 w_column, const bf16 *a, const bf16 *b,
            bf16 *narrow, i64 rows, i64 inputs, i64 outputs, i64 rank, double scale, const bf16 *bias, bf16 *out) {
    Operand xs = matrix(x, rows, inputs), ws = {w, outputs, inputs, w_row, w_column};
    return times_transposed(threads, matrix(a, rank, inputs), xs, scale, narrow) ||
           run(threads, xs, ws, transposed(matrix(narrow, rank, rows)), matrix(b, outputs, rank),
               (Result){out, outputs, STORE, bias, 0, 1, 1});
}

// `d_b` is transposed. Gradients that are null are left out.
int adapted_backward(i64 threads, const bf16 *x, const bf16 *w, i64 w_row, i64 w_column, const bf16 *a, const bf16 *b,
                     const bf16 *narrow, i64 rows, i64 inputs, i64 outputs, i64 rank, double scale, const bf16 *d_out,
                     bf16 *d_x, bf16 *d_a, bf16 *d_b) {
    Operand d_outs = matrix(d_out, rows, outputs), ws = {w, outputs, inputs, w_row, w_column};
    bf16 *d_narrow = malloc(rank * rows * sizeof(bf16));
    Operand d_narrows = matrix(d_narrow, rank, rows);
    int status = !d_narrow ||
                 times_transposed(threads, transposed(matrix(b, outputs, rank)), d_outs, scale, d_narrow) ||
                 (d_b && times_transposed(threads, matrix(narrow, rank, rows), transposed(d_outs), 1, d_b)) ||
                 (d_a && times_transposed(threads, d_narrows, transposed(matrix(x, rows, inputs)), 1, d_a)) ||
                 (d_x && run(threads, d_outs, transposed(ws), transposed(d_narrows),
                             transposed(matrix(a, rank, inputs)), (Result){d_x, inputs, STORE, NULL, 0, 1, 0}));
    free(d_narrow);
    return status;
}
