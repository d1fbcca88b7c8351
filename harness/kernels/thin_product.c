/* A product with up to four rows, as in acting for one env. It reads b in place, since a copy would take longer
   than the product itself. One with up to four columns, as a network's head is, comes here transposed. */

#include "product.h"

enum { MOST_ROWS = 4, MOST_WIDTH = 64 };

/* Either b has eight columns or more, and one of its steps is 1, or `a` has one row. */
struct thin_product {
    i64 activation;
    const float *outputs;
    const float *a;
    i64 a_row_step, a_inner_step;
    const float *b;
    i64 b_inner_step, b_column_step;
    float *c;
    i64 c_row_step, c_column_step;
    const float *start; /* what the sums begin with: the bias, c itself, or a zero */
    i64 start_row_step, start_column_step, rows, inner, columns, task_columns;
};

typedef float strip[MOST_ROWS][MOST_WIDTH];

/* Each adds the product with some columns of b to `strip`. This one is for a b with dense rows. */
#define ALONG_ROWS(name, vector)                                                                             \
    INLINE void name(const struct thin_product *p, const float *b, strip strip, int rows, int vectors) {     \
        vector sums[MOST_ROWS][MOST_WIDTH / 8];                                                              \
        FOR_TILE(i, rows, j, vectors) sums[i][j] = ((vector *)strip[i])[j];                                  \
        const float *a = p->a;                                                                               \
        for (i64 k = 0; k < p->inner; k++, a += p->a_inner_step, b += p->b_inner_step)                       \
            FOR_TILE(i, rows, j, vectors)                                                                    \
                sums[i][j] = multiply_add(a[i * p->a_row_step] - (vector){0}, ((const vector *)b)[j], sums[i][j]); \
        FOR_TILE(i, rows, j, vectors) ((vector *)strip[i])[j] = sums[i][j];                                  \
    }
ALONG_ROWS(wide_along_rows, lanes)
ALONG_ROWS(narrow_along_rows, eight)

/* For a b with dense columns, whose tiles are turned in registers. Each group is eight columns. */
INLINE void along_columns(const struct thin_product *p, const float *b, strip strip, int rows, int groups) {
    eight sums[MOST_ROWS][MOST_WIDTH / 8], turned[4];
    i64 step = p->b_column_step, down = p->a_row_step, along = p->a_inner_step;
    const float *a = p->a, *end = b + p->inner;
    /* The CPU does not foresee so many short columns, so the next strip is fetched in the order of its memory. */
    const float *ahead = b + 8 * groups * step;
    i64 pace = step <= 512 ? 32 * groups : 0;
    FOR_TILE(i, rows, g, groups) sums[i][g] = ((eight *)strip[i])[g];
    for (; b + 4 <= end; b += 4, a += 4 * along) {
        const float *from = b;
        for (int i = 0; i < 2 * groups; i++) __builtin_prefetch(ahead + 16 * i);
        ahead += pace;
#pragma unroll
        for (int g = 0; g < groups; g++, from += 8 * step) {
            OPAQUE(from);
            turn_four(from, step, turned);
            FOR_TILE(i, rows, j, 4)
                sums[i][g] = multiply_add(a[i * down + j * along] - (eight){0}, turned[j], sums[i][g]);
        }
    }
    for (; b < end; b++, a += along)
#pragma unroll
        for (int g = 0; g < groups; g++) {
            eight row;
            for (int j = 0; j < 8; j++) row[j] = b[(8 * g + j) * step];
            for (int i = 0; i < rows; i++) sums[i][g] = multiply_add(a[i * down] - (eight){0}, row, sums[i][g]);
        }
    FOR_TILE(i, rows, g, groups) ((eight *)strip[i])[g] = sums[i][g];
}

/* How many columns give enough chains to keep the multipliers busy, and still fit into the registers. */
INLINE int full_width(int has_dense_rows, int rows) {
    if (has_dense_rows) return least(MOST_WIDTH, LANES * (rows == 1 ? 8 : rows < 4 ? 4 : 2));
    return rows <= 2 ? 16 : 8;
}

INLINE void add_strip(const struct thin_product *p, const float *b, strip strip, int rows, int is_full) {
    if (p->b_column_step == 1 && is_full) wide_along_rows(p, b, strip, rows, full_width(1, rows) / LANES);
    else if (p->b_column_step == 1) narrow_along_rows(p, b, strip, rows, 1);
    else if (is_full) along_columns(p, b, strip, rows, full_width(0, rows) / 8);
    else along_columns(p, b, strip, rows, 1);
}

/* A function for each case gives each loop all the registers. */
#define STRIPS(rows)                                                                                      \
    static void narrow_##rows(const struct thin_product *p, const float *b, strip s) { add_strip(p, b, s, rows, 0); } \
    static void full_##rows(const struct thin_product *p, const float *b, strip s) { add_strip(p, b, s, rows, 1); }
STRIPS(1) STRIPS(2) STRIPS(3) STRIPS(4)
static void (*const ADD_STRIP[MOST_ROWS][2])(const struct thin_product *, const float *, strip) = {
    {narrow_1, full_1}, {narrow_2, full_2}, {narrow_3, full_3}, {narrow_4, full_4}};

/* Copies a multiple of eight numbers, with plain loads where it can. */
INLINE void gather(const float *from, i64 step, float *restrict to, i64 count) {
    if (step == 1)
        for (i64 j = 0; j < count; j += 8) *(eight *)(to + j) = *(const eight *)(from + j);
    else if (step == 0)
        for (i64 j = 0; j < count; j += 8) *(eight *)(to + j) = *from - (eight){0};
    else
#pragma clang loop vectorize(disable)
        for (i64 j = 0; j < count; j++) to[j] = from[j * step];
}

/* For one row with too few columns for a vector. Four chains run side by side, and spare ones repeat the last. */
static void few_columns(const struct thin_product *p, i64 left) {
    const float *a = p->a, *b[4];
    float sums[4];
    for (int j = 0; j < 4; j++) {
        i64 column = least(left + j, p->columns - 1);
        b[j] = p->b + column * p->b_column_step;
        sums[j] = p->start[column * p->start_column_step];
    }
#pragma clang loop unroll(disable)
    for (i64 k = 0; k < p->inner; k++)
        for (int j = 0; j < 4; j++) sums[j] = multiply_add(a[k * p->a_inner_step], b[j][k * p->b_inner_step], sums[j]);
    for (i64 j = 0; j < least(4, p->columns - left); j++) {
        i64 offset = (left + j) * p->c_column_step;
        p->c[offset] = sums[j] + 0.0f;
        activate(p->activation, p->c + offset, p->outputs ? p->outputs + offset : 0, 1);
    }
}

EXPORTED void thin_product(const struct thin_product *p, i64 task) {
    if (p->columns < 8) {
        for (i64 left = 0; left < p->columns; left += 4) few_columns(p, left);
        return;
    }
    _Alignas(64) strip sums;
    _Alignas(64) float outputs[MOST_WIDTH];
    i64 left = task * p->task_columns, right = least(left + p->task_columns, p->columns);
    i64 full = full_width(p->b_column_step == 1, p->rows), step = p->c_column_step;
    while (left < right) {
        /* The last strip reaches back over columns that are done, and stores only the others. */
        i64 width = right >= full && right - left > 8 ? full : 8, first = least(left, right - width);
        const float *start = p->start + first * p->start_column_step;
        for (i64 i = 0; i < p->rows; i++) gather(start + i * p->start_row_step, p->start_column_step, sums[i], width);
        ADD_STRIP[p->rows - 1][width > 8](p, p->b + first * p->b_column_step, sums);
        for (i64 i = 0; i < p->rows; i++) {
            i64 offset = i * p->c_row_step + first * step;
            for (i64 j = 0; j < width; j += 8) *(eight *)(sums[i] + j) += 0.0f;
            if (p->outputs) gather(p->outputs + offset, step, outputs, width);
            activate(p->activation, sums[i], outputs, width);
            float *c = p->c + offset;
            if (step == 1 && first == left) gather(sums[i], 1, c, width);
            else for (i64 j = left - first; j < width; j++) c[j * step] = sums[i][j];
        }
        left = first + width;
    }
}
