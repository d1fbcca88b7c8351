/* What the ways to a product share. Whichever is taken, each entry is one chain of fused multiply-adds in the
   order of the inner axis, and then zero is added, so that no sum is -0. So all give the same bits. */

#pragma once

#include "activations.h"

#ifndef LANES
#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif
#endif

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int lane_bits __attribute__((vector_size(4 * LANES), aligned(4)));
typedef unsigned long long u64;
typedef float four __attribute__((vector_size(16), aligned(4)));
typedef float eight __attribute__((vector_size(32), aligned(4)));

/* Hides how a value came about, where the compiler would use that to choose slower instructions. */
#define OPAQUE(variable) __asm__("" : "+r"(variable))
#ifdef __AVX2__
#define OPAQUE_VECTOR(variable) __asm__("" : "+v"(variable))
#else
#define OPAQUE_VECTOR(variable)
#endif

/* Along which axis of `a` each eight entries, counted from the first, lie side by side. */
enum runs { NO_RUNS, INNER_RUNS, ROW_RUNS };

/* c = activation(bias + a b), or c = activation(c + a b).

   The rows and the inner axis of `a` are found through tables of offsets. So the patches of a picture are a
   matrix without being copied, and a convolution is this same product. */
struct product {
    i64 activation;
    const float *outputs; /* for a backward pass. They are laid out as c is. */
    const float *a;
    const i64 *a_rows, *a_inner;
    i64 a_runs;
    const float *b;
    i64 b_inner_step, b_column_step;
    float *c;
    const i64 *c_rows;
    const float *bias;
    i64 adds, rows, inner, columns, task_rows, task_columns;
};

enum { BLOCK_ROWS = 256 }; /* at most */

/* Some rows and columns of c, and the piece of the inner axis that is to be added to them. */
struct block {
    i64 top, bottom, left, right, front, back;
    const i64 *b_rows; /* Null, or the row of b for each place of the inner axis. Those rows must be dense. */
};

HIDDEN void dense_block(const struct product *p, struct block block);
/* Two ways to skip the zeros of `a`. A cost is a share of the time of `dense_block`. */
HIDDEN float sparse_cost(const struct product *p, struct block block, float density);
HIDDEN void sparse_block(const struct product *p, struct block block);
/* Does nothing and returns false unless it costs less than that. */
HIDDEN int pruned_block(const struct product *p, struct block block, float cost_to_beat);

/* Four columns of eight rows, each column as one vector. */
INLINE void turn_rows(const float *const *from, i64 offset, eight *columns) {
    eight rows[4], pairs[4];
    for (int i = 0; i < 4; i++) {
        four low = *(const four *)(from[i] + offset), high = *(const four *)(from[i + 4] + offset);
        eight highs = __builtin_shufflevector(high, high, 0, 1, 2, 3, 0, 1, 2, 3);
        eight lows = __builtin_shufflevector(low, (four){0}, 0, 1, 2, 3, 4, 5, 6, 7);
        OPAQUE_VECTOR(lows); /* A blend of two loads leaves the few units that shuffle to the rest. */
        OPAQUE_VECTOR(highs);
        rows[i] = __builtin_shufflevector(lows, highs, 0, 1, 2, 3, 12, 13, 14, 15);
    }
    for (int i = 0; i < 4; i += 2) {
        pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < 2; i++) {
        columns[2 * i] = __builtin_shufflevector(pairs[i], pairs[i + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        columns[2 * i + 1] = __builtin_shufflevector(pairs[i], pairs[i + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
}

/* The same, of rows that are `step` apart. Four registers address all, where the compiler would take eight. */
INLINE void turn_four(const float *from, i64 step, eight *columns) {
    const char *low = (const char *)from, *high = low + 16 * step;
    i64 one = 4 * step, three = 12 * step;
    OPAQUE(low);
    OPAQUE(high);
    OPAQUE(one);
    OPAQUE(three);
    const i64 offsets[4] = {0, one, 2 * one, three};
    const float *rows[8];
    for (int i = 0; i < 8; i++) rows[i] = (const float *)((i < 4 ? low : high) + offsets[i % 4]);
    turn_rows(rows, 0, columns);
}

INLINE i64 b_row(struct block block, i64 k) { return block.b_rows ? block.b_rows[block.front + k] : block.front + k; }

/* Copies a block's piece of b, from the column `left` on, into rows of `panel_width` numbers, filled up with zeros.
   It may write three rows more. It returns false if a number is not finite, and may do so if one is huge. */
INLINE int pack(const struct product *p, struct block block, i64 left, float *restrict panel, i64 panel_width) {
    i64 front = block.front, depth = block.back - front, width = least(panel_width, block.right - left);
    i64 down = p->b_inner_step, across = p->b_column_step, j = 0;
    const float *b = p->b + left * across;
    eight total = {0};
    for (i64 i = 0; width < panel_width && i < depth * panel_width; i += LANES) *(lanes *)(panel + i) = (lanes){0};
    if (across == 1) {
        j = width / 8 * 8;
        for (i64 k = 0; k < depth; k++) {
            const float *row = b + b_row(block, k) * down;
            eight sum = -(eight){0};
            for (i64 i = 0; i < panel_width; i += 8)
                if (i < j) sum += *(eight *)(panel + k * panel_width + i) = *(const eight *)(row + i);
            total += sum;
        }
    } else if (down == 1 && across > 0) {
        /* Fours may reach beyond the end of a column, but never beyond that of b's last. */
        i64 beyond = (depth + 3) / 4 * 4 + front - p->inner;
        for (; j + 8 <= width && beyond <= (p->columns - left - j - 8) * across; j += 8)
            for (i64 k = 0; k < depth; k += 4) {
                eight turned[4];
                turn_four(b + j * across + front + k, across, turned);
                for (int i = 0; i < 4; i++) *(eight *)(panel + (k + i) * panel_width + j) = turned[i];
                total += (turned[0] + turned[1]) + (turned[2] + turned[3]);
            }
    }
    for (; j < width; j++)
#pragma clang loop vectorize(disable) unroll(disable)
        for (i64 k = 0; k < depth; k++) total += panel[k * panel_width + j] = b[b_row(block, k) * down + j * across];
    return !__builtin_reduce_or(total * 0 != 0);
}

/* Stores sums that are in registers. It does what `activate` does, but leaves tanh to that. */
INLINE void store(i64 activation, lanes sums, float *c, const float *outputs) {
    if (activation == RELU) sums = (lanes)((lane_bits)sums & ~(sums <= 0));
    else sums += 0.0f;
    if (activation == RELU_BACKWARD) sums = (lanes)((lane_bits)sums & ~(*(const lanes *)outputs <= 0));
    if (activation == TANH_BACKWARD) sums *= 1 - *(const lanes *)outputs * *(const lanes *)outputs;
    *(lanes *)c = sums;
}

/* Runs a statement with the activation as the constant `known`, so that no loop in it tests for each kind. */
#define WITH_KNOWN(activation, statement)                                    \
    switch (activation) {                                                    \
    case RELU: { enum { known = RELU }; statement; } break;                  \
    case RELU_BACKWARD: { enum { known = RELU_BACKWARD }; statement; } break; \
    case TANH_BACKWARD: { enum { known = TANH_BACKWARD }; statement; } break; \
    default: { enum { known = NO_ACTIVATION }; statement; }                  \
    }

#define FOR_TILE(i, rows, j, vectors) \
    _Pragma("unroll") for (int i = 0; i < rows; i++) _Pragma("unroll") for (int j = 0; j < vectors; j++)

/* Returns a multiple of eight, up to `most`, that cuts `count` into few pieces of much the same size. */
INLINE i64 even_share(i64 count, i64 most) {
    i64 pieces = (count + most - 1) / most;
    return pieces > 1 ? (count + 8 * pieces - 1) / (8 * pieces) * 8 : most;
}
