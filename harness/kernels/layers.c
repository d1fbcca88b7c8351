/* What a layer does besides its product. A gradient is that of the loss, with respect to an array. */

#include "activations.h"

struct activated {
    i64 activation;
    const float *outputs;
    float *values;
    i64 count;
};

EXPORTED void activation(const struct activated *p, i64 task) {
    i64 first = task * CHUNK;
    activate(p->activation, p->values + first, p->outputs ? p->outputs + first : 0, least(CHUNK, p->count - first));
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

/* A line is one row of a picture's pixels, with their channels. */
struct shift {
    const float *from;
    i64 from_lines, from_line_size;
    float *to;
    i64 to_lines, to_line_size, down, across;
};

/* Copies a picture into one of another size, `down` lines and `across` numbers further on, with zeros round it.
   That pads, and with negative offsets it crops. A task is one picture. */
EXPORTED void shift(const struct shift *p, i64 task) {
    struct shift s = *p;
    i64 first = s.across < 0 ? 0 : s.across, end = least(s.to_line_size, s.from_line_size + s.across);
    for (i64 line = 0; line < s.to_lines; line++) {
        float *restrict to = s.to + (task * s.to_lines + line) * s.to_line_size;
        for (i64 j = 0; j < s.to_line_size; j++) to[j] = 0;
        if (line < s.down || line >= s.from_lines + s.down) continue;
        const float *restrict from = s.from + (task * s.from_lines + line - s.down) * s.from_line_size;
        for (i64 j = first; j < end; j++) to[j] = from[j - s.across];
    }
}

struct column_sums {
    const float *values;
    i64 row_step, rows, columns;
    float *sums;
};

/* Each column is one chain, so the more of them run side by side, the faster. */
#define SUM_COLUMNS(width)                                                                   \
    for (; j + width <= c.columns; j += width) {                                             \
        typedef float many __attribute__((vector_size(4 * width), aligned(4)));              \
        many sum = {0};                                                                      \
        for (i64 i = 0; i < c.rows; i++) sum += *(const many *)(c.values + i * c.row_step + j); \
        *(many *)(c.sums + j) = sum;                                                         \
    }

EXPORTED void column_sums(const struct column_sums *p, i64 task) {
    struct column_sums c = *p;
    i64 j = 0;
    SUM_COLUMNS(64) SUM_COLUMNS(32) SUM_COLUMNS(16) SUM_COLUMNS(4) SUM_COLUMNS(2) SUM_COLUMNS(1)
}

/* Of a[j] * b[j], or of a[j] alone. Sixteen sums run side by side, whatever the CPU's own width. */
INLINE float row_sum(const float *a, const float *b, i64 count) {
    typedef float sixteen __attribute__((vector_size(64), aligned(4)));
    sixteen sums = {0};
    i64 j = 0;
    for (; j + 16 <= count; j += 16)
        sums += b ? *(const sixteen *)(a + j) * *(const sixteen *)(b + j) : *(const sixteen *)(a + j);
    float sum = 0;
    for (int lane = 0; lane < 16; lane++) sum += sums[lane];
    for (; j < count; j++) sum += b ? a[j] * b[j] : a[j];
    return sum;
}

/* `standard` keeps each row before its gain and bias, and `factors` one over its deviation. */
struct layer_norm {
    float *standard, *factors;
    const float *gain;
    i64 rows, columns;
    float *values;
    const float *bias;
    double epsilon;
};

EXPORTED void layer_norm(const struct layer_norm *p, i64 task) {
    for (i64 i = 0, n = p->columns; i < p->rows; i++) {
        float *restrict x = p->values + i * n, *restrict standard = p->standard + i * n;
        const float *restrict gain = p->gain, *restrict bias = p->bias, mean = row_sum(x, 0, n) / n;
        for (i64 j = 0; j < n; j++) standard[j] = x[j] - mean;
        float factor = p->factors[i] = 1 / __builtin_sqrtf(row_sum(standard, standard, n) / n + (float)p->epsilon);
        for (i64 j = 0; j < n; j++) x[j] = (standard[j] *= factor) * gain[j] + bias[j];
    }
}

struct layer_norm_backward {
    const float *standard, *factors, *gain;
    i64 rows, columns;
    float *gradients, *gain_gradients, *bias_gradients; /* The last two may be null. */
};

EXPORTED void layer_norm_backward(const struct layer_norm_backward *p, i64 task) {
    float *restrict gain_gradients = p->gain_gradients, *restrict bias_gradients = p->bias_gradients;
    for (i64 i = 0, n = p->columns; i < p->rows; i++) {
        float *restrict gradients = p->gradients + i * n;
        const float *restrict standard = p->standard + i * n, *restrict gain = p->gain, factor = p->factors[i];
        for (i64 j = 0; gain_gradients && j < n; j++) {
            gain_gradients[j] = (i ? gain_gradients[j] : 0) + gradients[j] * standard[j];
            bias_gradients[j] = (i ? bias_gradients[j] : 0) + gradients[j];
        }
        for (i64 j = 0; j < n; j++) gradients[j] *= gain[j];
        float mean = row_sum(gradients, 0, n) / n, along = row_sum(gradients, standard, n) / n;
        for (i64 j = 0; j < n; j++) gradients[j] = (gradients[j] - mean - standard[j] * along) * factor;
    }
}

struct forbid {
    float *scores;
    const _Bool *allowed;
    i64 row_step, rows, columns;
    double lowest;
};

EXPORTED void forbid(const struct forbid *p, i64 task) {
    for (i64 i = 0; i < p->rows; i++)
        for (i64 j = 0; j < p->columns; j++)
            if (!p->allowed[i * p->columns + j]) p->scores[i * p->row_step + j] = p->lowest;
}
