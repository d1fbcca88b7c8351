/* The usual way to a product: tiles of c in registers, and panels of b in the cache. */

#include "product.h"

/* A tile takes 12 of 16 registers, or 24 of 32. */
enum { TILE_ROWS = 6, TILE_VECTORS = LANES / 4, WIDTH = TILE_VECTORS * LANES };
/* The panels that are in use together. Tiles of 24 registers read them twice as fast, and so from the first cache. */
enum { PANELS_SIZE = 131072 / LANES, DEPTH = 2048 / LANES, MOST_COLUMNS = 512, MOST_SHALLOW = 4 };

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

/* For a first layer's few inputs, or the gradient of a few outputs. To begin and end a tile would take longer than its
   sums, so here two rows of `a` stay in registers. If the rows are odd, the last is done twice. */
INLINE void shallow_rows(const struct pass *p, const i64 *a_rows, const i64 *c_rows, i64 rows, int depth,
                         int activation) {
    const float *start = p->start, *panels = p->panels;
    i64 width = p->count * WIDTH;
    for (i64 row = 0; row < rows; row += 2) {
        i64 pair[2] = {row, least(row + 1, rows - 1)};
        lanes a[2][MOST_SHALLOW];
        FOR_TILE(i, 2, k, depth) a[i][k] = p->a[a_rows[pair[i]] + p->a_inner[k]] - (lanes){0};
        float *c[2] = {p->c + c_rows[pair[0]], p->c + c_rows[pair[1]]};
        const float *outputs[2] = {p->outputs + c_rows[pair[0]], p->outputs + c_rows[pair[1]]};
#pragma clang loop unroll(disable)
        for (i64 column = 0; column < width; column += WIDTH)
#pragma unroll
            for (int j = 0; j < WIDTH; j += LANES) {
                const float *b = panels + column * depth + j;
                lanes sums[2] = {*(const lanes *)(start + column + j), *(const lanes *)(start + column + j)};
                FOR_TILE(k, depth, i, 2) sums[i] = multiply_add(a[i][k], *(const lanes *)(b + k * WIDTH), sums[i]);
                for (int i = 0; i < 2; i++) store(activation, sums[i], c[i] + column + j, outputs[i] + column + j);
            }
    }
}

__attribute__((noinline)) static void any_shallow_rows(
    const struct pass *p, const i64 *a_rows, const i64 *c_rows, i64 rows
) {
#define SHALLOW(n) case n: WITH_KNOWN(p->activation, shallow_rows(p, a_rows, c_rows, rows, n, known)); return;
    switch (p->depth) { SHALLOW(1) SHALLOW(2) SHALLOW(3) SHALLOW(4) }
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
    for (i64 j = 0; j < width; j += WIDTH) pack(p, block, left + j, panels + j * depth, WIDTH);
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
        if (whole && depth <= MOST_SHALLOW && starts) any_shallow_rows(&first, a_rows, c_rows, rows);
        else if (whole) any_tiles(&first, a_rows, c_rows, rows, TILE_VECTORS);
        if (rest % LANES) ragged_tile(&last, a_rows, c_rows, rows, rest);
        else if (rest) any_tiles(&last, a_rows, c_rows, rows, rest / LANES);
        for (i64 i = 0; activation == TANH && i < rows; i++) activate(TANH, first.c + c_rows[i], 0, width);
    }
}

void dense_block(const struct product *p, struct block block) {
    struct block piece = block;
    for (; piece.front < block.back; piece.front = piece.back) {
        piece.back = least(piece.front + DEPTH, block.back);
        i64 width = least(PANELS_SIZE / WIDTH / (piece.back - piece.front) * WIDTH, MOST_COLUMNS);
        for (piece.left = block.left; piece.left < block.right; piece.left = piece.right) {
            piece.right = least(piece.left + width, block.right);
            dense_pass(p, piece);
        }
    }
}
