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
typedef float four __attribute__((vector_size(16), aligned(4)));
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

/* Four columns of eight rows, each column as one vector. Halves are joined as they are loaded, which is free. */
INLINE void turn_four(const float *from, i64 step, eight *columns) {
    eight rows[4], pairs[4];
    for (int i = 0; i < 4; i++)
        rows[i] = __builtin_shufflevector(
            *(const four *)(from + i * step), *(const four *)(from + (i + 4) * step), 0, 1, 2, 3, 4, 5, 6, 7);
    for (int i = 0; i < 4; i += 2) {
        pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < 2; i++) {
        columns[2 * i] = __builtin_shufflevector(pairs[i], pairs[i + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        columns[2 * i + 1] = __builtin_shufflevector(pairs[i], pairs[i + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
}

/* Copies a piece of b into rows of WIDTH numbers, filled up with zeros. */
static void pack(const float *b, i64 down, i64 across, i64 depth, i64 width, float *restrict panel) {
    i64 done_depth = 0, done_width = 0;
    for (i64 k = 0; width < WIDTH && k < 2 * depth; k++) ((lanes *)panel)[k] = (lanes){0};
    if (across == 1) {
        done_depth = depth;
        done_width = width / 8 * 8;
        for (i64 k = 0; k < depth; k++)
            for (i64 j = 0; j < WIDTH; j += 8)
                if (j < done_width) *(eight *)(panel + k * WIDTH + j) = *(const eight *)(b + k * down + j);
    } else if (down == 1) {
        done_depth = depth / 4 * 4;
        done_width = width / 8 * 8;
        for (i64 j = 0; j < done_width; j += 8)
            for (i64 k = 0; k < done_depth; k += 4) {
                eight turned[4];
                turn_four(b + j * across + k, across, turned);
                for (int i = 0; i < 4; i++) *(eight *)(panel + (k + i) * WIDTH + j) = turned[i];
            }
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

/* For one row, as in acting for one env, where a copy of b would take longer than the product itself.
   Each group of eight columns has a chain of its own, and a tile of b is turned in registers. */
enum { GROUPS = 2 };

static void one_row(const struct product *p, i64 column) {
    const float *a = p->a + p->a_rows[0], *start = p->adds ? p->c + p->c_rows[0] : p->bias;
    eight sums[GROUPS], turned[4];
    for (int g = 0; g < GROUPS; g++) sums[g] = start ? ((const eight *)(start + column))[g] : (eight){0};
    for (i64 k = 0; k < p->inner; k += 4)
        for (int g = 0; g < GROUPS; g++) {
            turn_four(p->b + (column + 8 * g) * p->b_column_step + k, p->b_column_step, turned);
            for (int i = 0; i < 4; i++) sums[g] = multiply_add(a[p->a_inner[k + i]] - (eight){0}, turned[i], sums[g]);
        }
    for (int g = 0; g < GROUPS; g++) ((eight *)(p->c + p->c_rows[0] + column))[g] = sums[g];
}

EXPORTED void product(const struct product *p, i64 task) {
    _Alignas(64) float panel[DEPTH * WIDTH], start[WIDTH];
    i64 across = (p->columns + p->task_columns - 1) / p->task_columns;
    i64 top = task / across * p->task_rows, bottom = least(top + p->task_rows, p->rows);
    i64 left = task % across * p->task_columns, right = least(left + p->task_columns, p->columns);
    if (p->rows == 1 && p->b_inner_step == 1 && p->inner % 4 == 0)
        for (; left + 8 * GROUPS <= right; left += 8 * GROUPS) one_row(p, left);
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

/* The inner axis is cut into parts, and each part's product goes to a matrix of its own, after the one before. */
struct parted_product {
    i64 part_inner, part_tasks;
    struct product whole;
};

EXPORTED void parted_product(const struct parted_product *p, i64 task) {
    struct product part = p->whole;
    i64 place = task / p->part_tasks, k = place * p->part_inner;
    part.a_inner += k, part.b += k * part.b_inner_step, part.c += place * part.rows * part.columns;
    part.inner = least(p->part_inner, part.inner - k);
    product(&part, task % p->part_tasks);
}

/* Several products with the same tasks. A task does its piece of each, while that is still in the cache. */
struct products {
    i64 count;
    struct product each[];
};

EXPORTED void products(const struct products *p, i64 task) {
    for (i64 i = 0; i < p->count; i++) product(&p->each[i], task);
}
