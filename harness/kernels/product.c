/* The kernels for a product that is not thin. Each block of it takes the way that suits its numbers. */

#include "product.h"

enum { SAMPLES = 96, FIRST_SAMPLES = 16 };
/* Below these, to look for zeros costs more than it can save. */
enum { LEAST_ROWS = 8, LEAST_INNER = 16, LEAST_COLUMNS = 32 };

/* Guesses from a sample how much of a block's part of `a` is not zero. */
static float density(const struct product *p, struct block block) {
    unsigned across = 0, along = 0, found = 0;
    for (int i = 0; i < SAMPLES; i++) {
        if (i == FIRST_SAMPLES && found == FIRST_SAMPLES) return 1;
        across += 0xc13fa9a9; /* Two fractions of 2^32, whose multiples cover a square evenly. */
        along += 0x91e10da6;
        i64 row = block.top + (across * (block.bottom - block.top) >> 32);
        found += p->a[p->a_rows[row] + p->a_inner[along * p->inner >> 32]] != 0;
    }
    return (float)found / SAMPLES;
}

/* Takes the way that should be the fastest. */
static void any_block(const struct product *p, struct block block) {
    int is_large = block.bottom - block.top >= LEAST_ROWS && block.right - block.left >= LEAST_COLUMNS;
    float filled = p->a_runs && is_large && p->inner >= LEAST_INNER ? density(p, block) : 1;
    if (filled > 0.85f) return dense_block(p, block);
    float cost = sparse_cost(p, block, filled);
    if (pruned_block(p, block, lower(cost, 1))) return;
    if (cost < 0.95f) sparse_block(p, block);
    else dense_block(p, block);
}

static void blocks(const struct product *p, i64 top, i64 bottom, i64 left, i64 right) {
    for (i64 rows = even_share(bottom - top, BLOCK_ROWS); top < bottom; top += rows)
        any_block(p, (struct block){top, least(top + rows, bottom), left, right, 0, p->inner, 0});
}

EXPORTED void product(const struct product *p, i64 task) {
    i64 across = (p->columns + p->task_columns - 1) / p->task_columns;
    i64 top = task / across * p->task_rows, left = task % across * p->task_columns;
    blocks(p, top, least(top + p->task_rows, p->rows), left, least(left + p->task_columns, p->columns));
}

/* All tasks as one, which copies less. */
EXPORTED void whole_product(const struct product *p, i64 task) { blocks(p, 0, p->rows, 0, p->columns); }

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
