/* For losses, whose rows are short: they take a column of some rows at a time, which the compiler makes vectors of. */

#pragma once

#include "numbers.h"

enum { BLOCK = 16 };
typedef float column[BLOCK];

#define FOR_BLOCK(i) _Pragma("clang loop vectorize_width(16) unroll(disable)") for (int i = 0; i < BLOCK; i++)

/* Reads `count` numbers that are `step` apart, and fills the column up with the last. */
INLINE void read_column(const float *from, i64 step, i64 count, float *restrict to) {
    typedef float whole __attribute__((vector_size(4 * BLOCK), aligned(4)));
    whole numbers;
    if (count == BLOCK)
        for (int i = 0; i < BLOCK; i++) numbers[i] = from[i * step];
    else
        for (int i = 0; i < BLOCK; i++) numbers[i] = from[least(i, count - 1) * step];
    *(whole *)to = numbers;
}

INLINE void write_column(const float *restrict from, float *to, i64 step, i64 count) {
#pragma clang loop vectorize(disable)
    for (i64 i = 0; i < count; i++) to[i * step] = from[i];
}
