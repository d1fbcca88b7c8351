/* What a layer does besides its product. A slope is the loss's gradient at an array. */

#include "numbers.h"

struct activation {
    float *values, *slopes;
    i64 count;
};

/* Adding zero keeps the compiler from a masked store, which takes AMD's CPUs five times as long. */
EXPORTED void relu(const struct activation *p, i64 task) {
    float *x = p->values;
    FOR_CHUNK(i, p->count) x[i] = (x[i] < 0 ? 0 : x[i]) + 0.0f;
}

EXPORTED void relu_back(const struct activation *p, i64 task) {
    float *restrict y = p->values, *restrict slopes = p->slopes;
    FOR_CHUNK(i, p->count) slopes[i] = (y[i] <= 0 ? 0 : slopes[i]) + 0.0f;
}

EXPORTED void squash(const struct activation *p, i64 task) {
    float *x = p->values;
    FOR_CHUNK(i, p->count) x[i] = hyperbolic_tangent(x[i]);
}

EXPORTED void squash_back(const struct activation *p, i64 task) {
    float *restrict y = p->values, *restrict slopes = p->slopes;
    FOR_CHUNK(i, p->count) slopes[i] *= 1 - y[i] * y[i];
}

struct fill {
    float *values;
    i64 count;
    double value;
};

EXPORTED void fill(const struct fill *p, i64 task) {
    float *x = p->values, value = p->value;
    FOR_CHUNK(i, p->count) x[i] = value;
}

struct copy {
    const float *from;
    i64 from_row_step, from_column_step;
    float *to;
    i64 to_row_step, rows, columns;
    double limit;
};

EXPORTED void copy(const struct copy *p, i64 task) {
    struct copy c = *p;
    for (i64 i = 0; i < c.rows; i++)
        for (i64 j = 0; j < c.columns; j++)
            c.to[i * c.to_row_step + j] =
                clamp(c.from[i * c.from_row_step + j * c.from_column_step], -c.limit, c.limit);
}

struct column_sums {
    const float *values;
    i64 row_step, rows, columns;
    float *sums;
};

EXPORTED void column_sums(const struct column_sums *p, i64 task) {
    typedef float sixteen __attribute__((vector_size(64), aligned(4)));
    struct column_sums c = *p;
    i64 j = 0;
    for (; j + 16 <= c.columns; j += 16) {
        sixteen sum = {0};
        for (i64 i = 0; i < c.rows; i++) sum += *(const sixteen *)(c.values + i * c.row_step + j);
        *(sixteen *)(c.sums + j) = sum;
    }
    for (; j < c.columns; j++) {
        float sum = 0;
        for (i64 i = 0; i < c.rows; i++) sum += c.values[i * c.row_step + j];
        c.sums[j] = sum;
    }
}
