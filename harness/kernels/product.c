/* c = bias + a b, or c += a b. Each entry is one chain of fused multiply-adds, in the order of the inner axis.

   The rows and the inner axis of `a` are found through tables of offsets. So the patches of a picture are a
   matrix without being copied, and a convolution is this same product. */

#include "numbers.h"

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

/* A tile of c stays in twelve registers, and a panel of b in the first cache. */
enum { TILE_ROWS = 6, WIDTH = 2 * LANES, DEPTH = 256 };

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float eight __attribute__((vector_size(32), aligned(4)));

struct product {
    const float *a;
    const i64 *a_rows, *a_inner;
    const float *b;
    i64 b_inner_step, b_column_step;
    float *c;
    const i64 *c_rows;
    const float *bias;
    i64 adds, rows, inner, columns, task_rows, task_columns;
};

INLINE void transpose_eight(const float *from, i64 step, float *to) {
    eight rows[8], pairs[8], fours[8];
    for (int i = 0; i < 8; i++) rows[i] = *(const eight *)(from + i * step);
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < 4; i++) {
        int first = i / 2 * 4 + i % 2;
        fours[2 * i] = __builtin_shufflevector(pairs[first], pairs[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        fours[2 * i + 1] = __builtin_shufflevector(pairs[first], pairs[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    for (int i = 0; i < 4; i++) {
        *(eight *)(to + i * WIDTH) = __builtin_shufflevector(fours[i], fours[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        *(eight *)(to + (i + 4) * WIDTH) =
            __builtin_shufflevector(fours[i], fours[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

/* Copies a piece of b into rows of WIDTH numbers, filled up with zeros. */
static void pack(const float *b, i64 down, i64 across, i64 depth, i64 width, float *restrict panel) {
    i64 done_depth = 0, done_width = 0;
    for (i64 k = 0; width < WIDTH && k < 2 * depth; k++) ((lanes *)panel)[k] = (lanes){0};
    if (across == 1) {
        done_depth = depth, done_width = width / 8 * 8;
        for (i64 k = 0; k < depth; k++)
            for (i64 j = 0; j < WIDTH; j += 8)
                if (j < done_width) *(eight *)(panel + k * WIDTH + j) = *(const eight *)(b + k * down + j);
    } else if (down == 1) {
        done_depth = depth / 8 * 8, done_width = width / 8 * 8;
        for (i64 j = 0; j < done_width; j += 8)
            for (i64 k = 0; k < done_depth; k += 8)
                transpose_eight(b + j * across + k, across, panel + k * WIDTH + j);
    }
    for (i64 j = 0; j < width; j++)
        for (i64 k = j < done_width ? done_depth : 0; k < depth; k++)
            panel[k * WIDTH + j] = b[k * down + j * across];
}

struct pass {
    const float *a, *panel, *start; /* Without a start, sums go on from what c has. */
    const i64 *a_inner;
    i64 depth;
};

INLINE void tile(const struct pass *p, const i64 *a_rows, float *c, const i64 *c_rows, int rows, int vectors) {
    lanes sums[TILE_ROWS][2];
    const float *a[TILE_ROWS];
    const lanes *panel = (const lanes *)p->panel;
    for (int i = 0; i < rows; i++) {
        a[i] = p->a + a_rows[i];
        for (int j = 0; j < vectors; j++) sums[i][j] = ((const lanes *)(p->start ? p->start : c + c_rows[i]))[j];
    }
#pragma clang loop unroll_count(4)
    for (i64 k = 0; k < p->depth; k++)
        for (int i = 0; i < rows; i++)
            for (int j = 0; j < vectors; j++)
                sums[i][j] = multiply_add(a[i][p->a_inner[k]] - (lanes){0}, panel[2 * k + j], sums[i][j]);
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < vectors; j++) ((lanes *)(c + c_rows[i]))[j] = sums[i][j];
}

__attribute__((noinline)) static void any_tile(
    const struct pass *p, const i64 *a_rows, float *c, const i64 *c_rows, i64 rows, int is_wide
) {
#define CASE(n) case n: return is_wide ? tile(p, a_rows, c, c_rows, n, 2) : tile(p, a_rows, c, c_rows, n, 1);
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
}

/* For columns that do not fill their vectors. */
static void ragged_tile(const struct pass *p, const i64 *a_rows, float *c, const i64 *c_rows, i64 rows, i64 width) {
    static const i64 own_rows[TILE_ROWS] = {0, WIDTH, 2 * WIDTH, 3 * WIDTH, 4 * WIDTH, 5 * WIDTH};
    float own[TILE_ROWS * WIDTH];
    for (i64 i = 0; !p->start && i < rows; i++)
        for (i64 j = 0; j < WIDTH; j++) own[i * WIDTH + j] = j < width ? c[c_rows[i] + j] : 0;
    any_tile(p, a_rows, own, own_rows, rows, width > LANES);
    for (i64 j = 0; j < width; j++)
        for (i64 i = 0; i < rows; i++) c[c_rows[i] + j] = own[i * WIDTH + j];
}

EXPORTED void product(const struct product *p, i64 task) {
    _Alignas(64) float panel[DEPTH * WIDTH], start[WIDTH];
    i64 across = (p->columns + p->task_columns - 1) / p->task_columns;
    i64 top = task / across * p->task_rows, bottom = least(top + p->task_rows, p->rows);
    i64 left = task % across * p->task_columns, right = least(left + p->task_columns, p->columns);
    for (i64 k = 0; k < p->inner; k += DEPTH)
        for (i64 column = left; column < right; column += WIDTH) {
            i64 width = least(WIDTH, right - column), depth = least(DEPTH, p->inner - k);
            struct pass pass = {p->a, panel, k || p->adds ? 0 : start, p->a_inner + k, depth};
            for (i64 j = 0; j < WIDTH; j++) start[j] = p->bias && j < width ? p->bias[column + j] : 0;
            const float *b = p->b + k * p->b_inner_step + column * p->b_column_step;
            pack(b, p->b_inner_step, p->b_column_step, depth, width, panel);
            for (i64 row = top, rows; row < bottom; row += rows) {
                rows = bottom - row; /* The last two tiles share their rows, since a flat one is slow. */
                rows = rows >= 2 * TILE_ROWS ? TILE_ROWS : rows > TILE_ROWS ? rows / 2 : rows;
                if (width % LANES)
                    ragged_tile(&pass, p->a_rows + row, p->c + column, p->c_rows + row, rows, width);
                else
                    any_tile(&pass, p->a_rows + row, p->c + column, p->c_rows + row, rows, width > LANES);
            }
        }
}
