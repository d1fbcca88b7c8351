/* Adam with clipping, and the step of a target network. */

#include "numbers.h"

struct squares {
    const float *values;
    i64 count;
    float *sums; /* one for each task */
};

EXPORTED void squares(const struct squares *p, i64 task) {
    typedef float many __attribute__((vector_size(128), aligned(4)));
    i64 i = task * CHUNK, end = least(i + CHUNK, p->count);
    many sums = {0};
    for (; i + 32 <= end; i += 32) sums += *(const many *)(p->values + i) * *(const many *)(p->values + i);
    float sum = 0;
    for (int lane = 0; lane < 32; lane++) sum += sums[lane];
    for (; i < end; i++) sum += p->values[i] * p->values[i];
    p->sums[task] = sum;
}

struct clipping {
    const float *sums;
    const i64 *ends; /* of each group's sums */
    i64 groups;
    double clip;
    float *factors, *norm;
};

EXPORTED void clipping(const struct clipping *p, i64 task) {
    double total = 0;
    for (i64 group = 0, i = 0; group < p->groups; group++) {
        double sum = 0;
        for (; i < p->ends[group]; i++) sum += p->sums[i];
        p->factors[group] = lower(1, p->clip / (__builtin_sqrt(sum) + 1e-6));
        total += sum;
    }
    *p->norm = __builtin_sqrt(total);
}

struct adam {
    float *values, *means, *squares;
    const float *gradients;
    i64 count;
    const float *factor, *norm, *rates; /* The rates are the step's size, and the squares' correction. */
    double epsilon, tiny;
};

/* Leaves all as it is if learning has diverged. */
EXPORTED void adam(const struct adam *p, i64 task) {
    float *restrict values = p->values, *restrict means = p->means, *restrict squares = p->squares;
    const float *restrict gradients = p->gradients;
    float factor = *p->factor, size = p->rates[0], correction = p->rates[1], epsilon = p->epsilon, tiny = p->tiny;
    if (!__builtin_isfinite(*p->norm)) return;
    FOR_CHUNK(i, p->count) {
        float gradient = gradients[i] * factor;
        float mean = multiply_add(gradient - means[i], 0.1f, means[i]);
        float square = multiply_add(gradient * gradient, 0.001f, 0.999f * squares[i]);
        means[i] = magnitude(mean) < tiny ? 0 : mean;
        squares[i] = square < tiny ? 0 : square;
        values[i] -= size * mean / multiply_add(__builtin_sqrtf(square), correction, epsilon);
    }
}

struct polyak {
    float *target;
    const float *values;
    i64 count;
    double share;
};

EXPORTED void polyak(const struct polyak *p, i64 task) {
    float *restrict target = p->target, share = p->share;
    const float *restrict values = p->values;
    FOR_CHUNK(i, p->count) target[i] = multiply_add(values[i] - target[i], share, target[i]);
}
