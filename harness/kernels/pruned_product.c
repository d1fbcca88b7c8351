/* A product that leaves out the rows and the columns of `a` that are all zero, and is dense in the rest.

   Gradients have many: the units that are never active, and the rows that a minimum or a clip has passed over.
   The bits are those of the whole product, for the reason in sparse_product.c. */

#include "product.h"

enum { MOST_INNER = 1024 };
typedef unsigned eight_bits __attribute__((vector_size(32), aligned(4)));

INLINE int is_zero(unsigned bits) { return !(bits << 1); }

/* Joins by OR the bits of each line of a matrix, and those of each place in its lines. The places come in runs. */
static void join_bits(const float *a, const i64 *lines, i64 line_count, const i64 *places, i64 place_count,
                      unsigned *restrict of_lines, unsigned *restrict of_places) {
    i64 whole = place_count / 8 * 8;
    for (i64 k = 0; k < place_count; k++) of_places[k] = 0;
    for (i64 first = 0; first < line_count; first += 4) {
        const float *line[4];
        eight_bits joined[4] = {0};
        for (int i = 0; i < 4; i++) line[i] = a + lines[least(first + i, line_count - 1)];
        for (i64 k = 0; k < whole; k += 8) {
            eight_bits of_run = *(eight_bits *)(of_places + k);
            for (int i = 0; i < 4; i++) {
                eight_bits bits = (eight_bits)(*(const eight *)(line[i] + places[k]));
                joined[i] |= bits;
                of_run |= bits;
            }
            *(eight_bits *)(of_places + k) = of_run;
        }
        for (int i = 0; i < 4; i++) of_lines[first + i] = __builtin_reduce_or(joined[i]);
        for (i64 k = whole; k < place_count; k++)
            for (int i = 0; i < 4; i++) {
                unsigned bits = __builtin_bit_cast(unsigned, line[i][places[k]]);
                of_lines[first + i] |= bits;
                of_places[k] |= bits;
            }
    }
}

/* Says whether the block's columns of b are finite. It may say no of huge numbers. */
static int is_finite(const struct product *p, struct block block) {
    eight total = {0};
    for (i64 k = 0; k < p->inner; k++) {
        const float *row = p->b + k * p->b_inner_step;
        eight sum = {0};
        i64 j = block.left;
        for (; j + 32 <= block.right; j += 32) {
            const eight *next = (const eight *)(row + j);
            sum += (next[0] + next[1]) + (next[2] + next[3]);
        }
        for (; j < block.right; j++) sum += row[j];
        total += sum;
    }
    return !__builtin_reduce_or(total * 0 != 0);
}

int pruned_block(const struct product *p, struct block block, float cost_to_beat) {
    i64 rows = block.bottom - block.top, inner = p->inner;
    int has_runs = p->a_runs == INNER_RUNS || (p->a_runs == ROW_RUNS && block.top % 8 == 0);
    if (!has_runs || p->b_column_step != 1 || inner > MOST_INNER || rows < 16) return 0;
    unsigned of_rows[BLOCK_ROWS + 3], of_inner[MOST_INNER + 3];
    const i64 *all_rows = p->a_rows + block.top;
    if (p->a_runs == INNER_RUNS) join_bits(p->a, all_rows, rows, p->a_inner, inner, of_rows, of_inner);
    else join_bits(p->a, p->a_inner, inner, all_rows, rows, of_inner, of_rows);

    /* The rows that are left come first in the tables, and the others from their ends. */
    i64 a_rows[BLOCK_ROWS], c_rows[BLOCK_ROWS], a_inner[MOST_INNER], b_rows[MOST_INNER], kept_rows = 0, kept_inner = 0;
    for (i64 i = 0; i < rows; i++) {
        i64 is_kept = !is_zero(of_rows[i]), place = kept_rows + (1 - is_kept) * (rows - 1 - i);
        a_rows[place] = all_rows[i];
        c_rows[place] = p->c_rows[block.top + i];
        kept_rows += is_kept;
    }
    for (i64 k = 0; k < inner; k++) {
        a_inner[kept_inner] = p->a_inner[k];
        b_rows[kept_inner] = k;
        kept_inner += !is_zero(of_inner[k]);
    }
    float cost = 0.05f + (float)(kept_rows * kept_inner) / (rows * inner);
    if (cost >= cost_to_beat || !is_finite(p, block)) return 0;

    struct product pruned;
    __builtin_memcpy_inline(&pruned, p, sizeof pruned);
    pruned.a_rows = a_rows;
    pruned.c_rows = c_rows;
    pruned.a_inner = a_inner;
    pruned.inner = kept_inner;
    dense_block(&pruned, (struct block){0, kept_rows, block.left, block.right, 0, kept_inner, b_rows});
    pruned.inner = 1; /* The other rows still need their bias and their activation. */
    if (kept_rows < rows) dense_block(&pruned, (struct block){kept_rows, rows, block.left, block.right, 0, 1, b_rows});
    return 1;
}
