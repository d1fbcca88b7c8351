/* The kernels for a product, and the usual way to one: tiles of c in registers, and panels of b in the cache. */

#include "product.h"

/* A tile takes 12 of 16 registers, or 24 of 32. */
enum { TILE_ROWS = 6, TILE_VECTORS = LANES / 4, WIDTH = TILE_VECTORS * LANES };
/* The panels that are in use together. Shallow ones are many, and then c is written row by row. */
enum { PANELS_SIZE = 512 * LANES, DEPTH = PANELS_SIZE / WIDTH, MOST_COLUMNS = 512 };
enum { BLOCK_ROWS = 256 };

/* Panels side by side, and where their product with some rows of `a` goes. */
struct pass {
    const float *a, *panels;
    const float *start; /* Without a start, sums go on from what c has. */
    const i64 *a_inner;
    i64 depth, count, activation;
    float *c;
    const float *outputs;
};

INLINE void tiles(const struct pass *p, const i64 *a_rows, const i64 *c_rows, int rows, int vectors) {
    const float *a[TILE_ROWS];
    const lanes *panel = (const lanes *)p->panels;
    for (int i = 0; i < rows; i++) a[i] = p->a + a_rows[i];
    for (i64 column = 0; column < p->count * WIDTH; column += WIDTH) {
        lanes sums[TILE_ROWS][TILE_VECTORS];
        if (p->start)
            FOR_TILE(i, rows, j, vectors) sums[i][j] = ((const lanes *)(p->start + column))[j];
        else
            FOR_TILE(i, rows, j, vectors) sums[i][j] = ((const lanes *)(p->c + column + c_rows[i]))[j];
        const i64 *inner = p->a_inner, *end = inner + p->depth;
#pragma clang loop unroll_count(2)
        do {
            FOR_TILE(i, rows, j, vectors) sums[i][j] = multiply_add(a[i][*inner] - (lanes){0}, panel[j], sums[i][j]);
            panel += TILE_VECTORS;
        } while (++inner < end);
        float *restrict c = p->c + column;
        const float *outputs = p->outputs + column;
        WITH_KNOWN(p->activation, FOR_TILE(i, rows, j, vectors)
            store(known, sums[i][j], c + c_rows[i] + j * LANES, outputs + c_rows[i] + j * LANES));
    }
}

__attribute__((noinline)) static void any_tiles(
    const struct pass *p, const i64 *a_rows, const i64 *c_rows, i64 rows, i64 vectors
) {
#define CASE(n, v) case 8 * v + n: return tiles(p, a_rows, c_rows, n, v);
#define CASES(v) CASE(1, v) CASE(2, v) CASE(3, v) CASE(4, v) CASE(5, v) CASE(6, v)
    switch (8 * vectors + rows) {
        CASES(1) CASES(2)
#if LANES == 16
        CASES(3) CASES(4)
#endif
    }
}

/* For a panel whose columns do not fill their vectors. */
static void ragged_tile(const struct pass *p, const i64 *a_rows, const i64 *c_rows, i64 rows, i64 width) {
    static const i64 own_rows[TILE_ROWS] = {0, WIDTH, 2 * WIDTH, 3 * WIDTH, 4 * WIDTH, 5 * WIDTH};
    _Alignas(64) float own[TILE_ROWS * WIDTH];
    struct pass onto_own = {p->a, p->panels, p->start, p->a_inner, p->depth, 1, NO_ACTIVATION, own, own};
    for (i64 i = 0; !p->start && i < rows; i++)
        for (i64 j = 0; j < WIDTH; j++) own[i * WIDTH + j] = j < width ? p->c[c_rows[i] + j] : 0;
    any_tiles(&onto_own, a_rows, own_rows, rows, width / LANES + 1);
    for (i64 i = 0; p->activation && p->activation != TANH && i < rows; i++)
        activate(p->activation, own + i * WIDTH, p->outputs + c_rows[i], width);
    for (i64 j = 0; j < width; j++)
        for (i64 i = 0; i < rows; i++) p->c[c_rows[i] + j] = own[i * WIDTH + j];
}

/* For a block whose piece of b fits into the panels. */
static void dense_pass(const struct product *p, struct block block) {
    _Alignas(64) float panels[PANELS_SIZE + 3 * WIDTH], start[MOST_COLUMNS];
    i64 left = block.left, width = block.right - left, depth = block.back - block.front;
    i64 rest = width % WIDTH, whole = width - rest;
    for (i64 j = 0; j < width; j += WIDTH)
        pack(p, block.front, depth, left + j, least(WIDTH, width - j), panels + j * depth, WIDTH);
    int starts = !block.front && !p->adds;
    for (i64 j = 0; starts && j < width; j += WIDTH)
        for (int i = 0; i < TILE_VECTORS; i++) ((lanes *)(start + j))[i] = (lanes){0};
    for (i64 j = 0; starts && p->bias && j < width; j++) start[j] = p->bias[left + j];
    i64 activation = block.back == p->inner ? p->activation : NO_ACTIVATION;
    const float *outputs = (p->outputs ? p->outputs : p->c) + left;
    const i64 *a_inner = p->a_inner + block.front;
    struct pass first = {
        p->a, panels, starts ? start : 0, a_inner, depth, whole / WIDTH, activation, p->c + left, outputs};
    struct pass last = {p->a, panels + whole * depth, starts ? start + whole : 0, a_inner, depth, 1, activation,
                        p->c + left + whole, outputs + whole};
    for (i64 row = block.top, rows; row < block.bottom; row += rows) {
        rows = block.bottom - row; /* The last two tiles share their rows, since a flat one is slow. */
        rows = rows >= 2 * TILE_ROWS ? TILE_ROWS : rows > TILE_ROWS ? rows / 2 : rows;
        const i64 *a_rows = p->a_rows + row, *c_rows = p->c_rows + row;
        if (whole) any_tiles(&first, a_rows, c_rows, rows, TILE_VECTORS);
        if (rest % LANES) ragged_tile(&last, a_rows, c_rows, rows, rest);
        else if (rest) any_tiles(&last, a_rows, c_rows, rows, rest / LANES);
        for (i64 i = 0; activation == TANH && i < rows; i++) activate(TANH, first.c + c_rows[i], 0, width);
    }
}

void dense_block(const struct product *p, struct block block) {
    struct block piece = block;
    for (; piece.front < block.back; piece.front = piece.back) {
        piece.back = least(piece.front + DEPTH, block.back);
        i64 width = least(DEPTH / (piece.back - piece.front) * WIDTH, MOST_COLUMNS);
        for (piece.left = block.left; piece.left < block.right; piece.left = piece.right) {
            piece.right = least(piece.left + width, block.right);
            dense_pass(p, piece);
        }
    }
}

static void any_block(const struct product *p, i64 top, i64 bottom, i64 left, i64 right) {
    i64 rows = even_share(bottom - top, BLOCK_ROWS);
    for (; top < bottom; top += rows) {
        struct block block = {top, least(top + rows, bottom), left, right, 0, p->inner};
        block.left = sparse_block(p, block);
        if (block.left < right) dense_block(p, block);
    }
}

EXPORTED void product(const struct product *p, i64 task) {
    i64 across = (p->columns + p->task_columns - 1) / p->task_columns;
    i64 top = task / across * p->task_rows, left = task % across * p->task_columns;
    any_block(p, top, least(top + p->task_rows, p->rows), left, least(left + p->task_columns, p->columns));
}

/* All tasks as one, which copies less. */
EXPORTED void whole_product(const struct product *p, i64 task) { any_block(p, 0, p->rows, 0, p->columns); }

/* The inner axis is cut into parts, and each part's product goes to a matrix of its own, after the one before. */
struct parted_product {
    i64 part_inner, part_tasks;
    struct product whole;
};

EXPORTED void parted_product(const struct parted_product *p, i64 task) {
    struct product part;
    __builtin_memcpy_inline(&part, &p->whole, sizeof part); /* An assignment may call the C library. */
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
