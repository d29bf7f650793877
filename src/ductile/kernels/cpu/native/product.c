// Matrix products of bf16 operands. Unlike a library's, they need no set-up for a new shape, fetch the next weights
// while they compute, and can add their result straight to a window's sums.
#include "product.h"

enum { DEPTH = 2048, LEFT_VALUES = 1 << 20, MIN_LINES = 512 };  // a right panel stays in L2, the left ones in L3

INLINE void write_tile(const Tile *t, Result r, i64 row, i64 column, i64 rows, i64 columns) {
    UNROLLED
    for (int i = 0; i < LEFT; i++) {
        if (i >= rows) break;
        vec x[2] = {t->v[i][0], t->v[i][1]};
        if (r.alpha != 1) x[0] *= r.alpha, x[1] *= r.alpha;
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

// The very values of `decode_nf4`, but for subnormal ones, which a product takes for zeros anyway.
INLINE __m512i decode32(Words w, vec book, i64 at) {
    vec values = book * w.scales[at >> w.block_bits];
    __m512i bytes = _mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)(w.codes + at / 2)));
    __m512i spread = _mm512_mullo_epi32(COUNTING, _mm512_set1_epi32(0x01010101));
    __m512i indices = _mm512_srlv_epi16(_mm512_shuffle_epi8(bytes, spread), _mm512_set1_epi32(4));
    return _mm512_permutexvar_epi16(indices, narrow2(values, values));  // twice, so a fifth bit is ignored
}

// `pack_right` for one panel, whose first value is number `first` of the words.
static void pack_words(Operand x, Words w, i64 first, pair *out) {
    vec book = _mm512_loadu_ps(w.codebook);
    if (x.depth_stride != 1) {
        for (i64 k = 0; k < x.depth; k += 2) {
            __m512i even = decode32(w, book, first + k * x.depth_stride), odd = _mm512_setzero_si512();
            if (k + 1 < x.depth) odd = decode32(w, book, first + (k + 1) * x.depth_stride);
            UNROLLED
            for (int half = 0; half < 2; half++) put16(out, RIGHT, 0, half, k / 2, paired(even, odd, half));
        }
        return;
    }
    for (int half = 0; half < 2; half++)
        for (i64 k = 0; k < x.depth; k += 32) {
            __m512i r[16];
            UNROLLED  // Lines beyond the edge repeat the last one. Their sums are never stored.
            for (int i = 0; i < 16; i++)
                r[i] = decode32(w, book, first + MIN(16 * half + i, x.lines - 1) * x.line_stride + k);
            transpose16(r);
            UNROLLED
            for (int i = 0; i < 16; i++) put16(out, RIGHT, 0, half, k / 2 + i, r[i]);
        }
}

typedef struct {
    const char **next, **end;
} Wanted;  // cache lines to ask for while tiles are computed

// Those of a panel that is not packed yet.
static Wanted lines_of(Operand x, const char **list) {
    Wanted wanted = {list, list};
    if (x.depth_stride == 1)
        for (i64 i = 0; i < x.lines; i++)
            for (i64 k = 0; k < x.depth; k += 32) *wanted.end++ = (const char *)(x.data + i * x.line_stride + k);
    else if (x.lines > 0)
        for (i64 k = 0; k < x.depth; k++) *wanted.end++ = (const char *)(x.data + k * x.depth_stride + x.lines - 1);
    return wanted;
}

static Wanted lines_of_words(Operand x, Words w, i64 first, const char **list) {
    Wanted wanted = {list, list};
    int along = x.depth_stride == 1;
    i64 runs = along ? x.lines : x.depth, length = along ? x.depth : x.lines;
    i64 stride = along ? x.line_stride : x.depth_stride;
    for (i64 i = 0, at = first; i < runs && (along || first % 128 == 0); i++, at += stride) {
        for (i64 k = 0; k < length; k += 128) *wanted.end++ = (const char *)(w.codes + (at + k) / 2);
        if (along || first % 1024 == 0) *wanted.end++ = (const char *)(w.scales + (at >> w.block_bits));
    }
    return wanted;
}

typedef struct {
    pair *left, *right;
    i64 pairs;
} Packed;

// The left lines before `direct.lines` are read where they lie, and the others from their panels.
INLINE void multiply_asking(Tile *t, Packed x, Operand direct, i64 line, Wanted *wanted) {
    enum { RUN = 8 };
    int packed = line >= direct.lines;
    i64 stride = direct.line_stride / 2, k = 0;
    const pair *left = packed ? x.left + line * x.pairs : (const pair *)direct.data + line * stride;
    for (; k < x.pairs; k += RUN) {
        if (wanted->next < wanted->end) {
            UNROLLED
            for (int i = 0; i < RUN / 2; i++) _mm_prefetch(*wanted->next++, _MM_HINT_T1);
        }
        UNROLLED
        for (int i = 0; i < 4; i++)
            _mm_prefetch(packed ? left + (k + 64) * LEFT + 16 * i : left + (LEFT + i + k % 16 / 2) * stride + k,
                         _MM_HINT_T0);
        if (packed) multiply(t, left + k * LEFT, x.right + k * RIGHT, MIN(RUN, x.pairs - k));
        else multiply_strided(t, left + k, stride, 1, x.right + k * RIGHT, MIN(RUN, x.pairs - k));
    }
}

// One right panel against a block of left ones. `partial` carries the sums from one block of the depth to the next.
static void panel(Packed x, Operand direct, Packed extra, i64 rows, i64 columns, Tile *partial, int first, int last,
                  Result r, i64 row, i64 column, Wanted wanted) {
    if (r.mode == SYMMETRIC) rows = MIN(rows, column + RIGHT - row);
    for (i64 i = 0; i < rows; i += LEFT) {
        Tile t;
        if (first) clear(&t);
        else copy(&t, partial + i / LEFT);
        if (last) ask_for_tile(r, row + i, column);
        multiply_asking(&t, x, direct, i, &wanted);
        if (!last) {
            copy(partial + i / LEFT, &t);
            continue;
        }
        multiply(&t, extra.left + i * extra.pairs, extra.right, extra.pairs);
        // The common cases, with constants that spare them every test and mask.
        int whole = rows - i >= LEFT && columns >= RIGHT && r.alpha == 1;
        if (whole && !r.added && r.mode != ADD_ROUNDED)
            write_tile(&t, stored(r.data, r.stride, 1), row + i, column, LEFT, RIGHT);
        else if (whole && !r.added)
            write_tile(&t, (Result){r.data, r.stride, ADD_ROUNDED, NULL, 0, 1, 0}, row + i, column, LEFT, RIGHT);
        else if (whole && r.mode != ADD_ROUNDED)
            write_tile(&t, (Result){r.data, r.stride, STORE, r.added, r.added_stride, 1, r.beta}, row + i, column, LEFT,
                       RIGHT);
        else write_tile(&t, r, row + i, column, rows - i, columns);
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

// How many of the first lines need no packing. Lines that are whole pages apart would evict each other from the cache.
INLINE i64 direct_lines(Operand x) {
    int fits = x.depth_stride == 1 && x.depth % 2 == 0 && x.line_stride % 2 == 0 && x.line_stride < DEPTH;
    return fits ? x.lines / LEFT * LEFT : 0;
}

INTERNAL int multiply_all(i64 threads, Factors f, Result r) {
    i64 rows = f.lefts.lines, columns = f.rights.lines, depth = f.lefts.depth, rank = f.more_lefts.depth;
    i64 deep = MIN(depth, DEPTH), block = CEIL(MIN(rows, MAX(MIN_LINES, LEFT_VALUES / deep)), RIGHT);
    i64 shared = (block + RIGHT) * pairs_of(deep) + block * pairs_of(rank);  // in pairs, as are the next two
    i64 own = RIGHT * (pairs_of(deep) + pairs_of(rank)) + 4 * CEIL(deep, 32) + 16;
    i64 carried = depth > DEPTH ? block * CEIL(columns, RIGHT) : 0;
    // Not `aligned_alloc`, which leaves holes in the heap that the same request cannot fill again.
    void *memory = malloc((shared + threads * own + carried) * sizeof(pair) + 64);
    if (!memory) return NO_MEMORY;
    pair *left = (pair *)CEIL((uintptr_t)memory, 64), *more_left = left + (block + RIGHT) * pairs_of(deep);
    Tile *partial = (Tile *)(left + shared + threads * own);
    for (i64 row = 0; row < rows; row += block) {
        if (rank) pack_left(part_of(f.more_lefts, row, block, 0, rank), more_left);
        for (i64 k = 0; k < depth; k += DEPTH) {
            Operand x = part_of(f.lefts, row, block, k, DEPTH), direct = part_of(x, 0, direct_lines(x), 0, DEPTH);
            i64 pairs = pairs_of(x.depth);
            PARALLEL_FOR
            for (i64 i = direct.lines; i < x.lines; i += RIGHT)
                pack_left(part_of(x, i, RIGHT, 0, DEPTH), left + i * pairs);
            PARALLEL_FOR
            for (i64 column = 0; column < columns; column += RIGHT) {
                pair *right = left + shared + omp_get_thread_num() * own, *more_right = right + RIGHT * pairs;
                Operand now = part_of(f.rights, column, RIGHT, k, DEPTH);
                Operand next = part_of(f.rights, column + RIGHT, RIGHT, k, DEPTH);
                i64 first = column * now.line_stride + k * now.depth_stride;
                if (f.words.codes) pack_words(now, f.words, first, right);
                else pack_right(now, right);
                if (rank) pack_right(part_of(f.more_rights, column, RIGHT, 0, rank), more_right);
                const char **list = (void *)(more_right + RIGHT * pairs_of(rank));
                Wanted wanted = f.words.codes ? lines_of_words(next, f.words, first + RIGHT * now.line_stride, list)
                                              : lines_of(next, list);
                for (int i = 0; i < 4; i++) wanted.end[i] = (const char *)right;  // they are asked for in fours
                panel((Packed){left, right, pairs}, direct, (Packed){more_left, more_right, pairs_of(rank)}, x.lines,
                      columns - column, partial + column / RIGHT * (block / LEFT), !k, k + DEPTH >= depth, r, row,
                      column, wanted);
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
    Factors factors = {{a, rows, depth, a_row, a_column}, {b, columns, depth, b_column, b_row}};
    return multiply_all(threads, factors, (Result){out, out_row, mode, added, added_row, alpha, beta});
}
