/* What comes before and after a network when it acts, and the sums of a rollout. */

#include "numbers.h"

/* In place, as `Moments.standardize` does it. */
struct standardize {
    float *values;
    const float *means, *factors;
    i64 rows, width;
    double limit;
};

EXPORTED void standardize(const struct standardize *p, i64 task) {
    for (i64 i = 0; i < p->rows; i++)
        for (i64 j = 0; j < p->width; j++) {
            float *value = p->values + i * p->width + j;
            *value = clamp((*value - p->means[j]) * p->factors[j], -p->limit, p->limit);
        }
}

/* Takes the first of the highest scores in each group. If it is given NumPy's `gumbel`, it adds a draw to each. */
struct choose {
    const float *scores;
    const i64 *choices;
    i64 rows, groups;
    double (*gumbel)(void *generator, double middle, double scale);
    void *generator;
    i64 *actions;
};

EXPORTED void choose(const struct choose *p, i64 task) {
    const float *scores = p->scores;
    i64 *action = p->actions;
    for (i64 i = 0; i < p->rows; i++)
        for (i64 group = 0; group < p->groups; scores += p->choices[group++], action++) {
            double highest = 0;
            for (i64 j = 0; j < p->choices[group]; j++) {
                double score = p->gumbel ? scores[j] + p->gumbel(p->generator, 0, 1) : scores[j];
                if (j == 0 || score > highest) highest = score, *action = j;
            }
        }
}

/* Adds to each step the decayed sum of the step `envs` places later, unless an episode begins there. */
struct discount {
    float *sums;
    const unsigned char *begins;
    i64 count, envs;
    double decay;
};

EXPORTED void discount(const struct discount *p, i64 task) {
    float decay = p->decay;
    for (i64 i = p->count - p->envs - 1; i >= 0; i--)
        p->sums[i] += decay * p->sums[i + p->envs] * !p->begins[i + p->envs];
}
