/* PPO's distributions and its loss. */

#include "numbers.h"

/* A row of logits has those of each group of choices in turn, then `size` means of a Gaussian, and then its log
   deviations, which lie within `limit`. Actions are whole numbers if that size is 0, and else floats. */
struct policy {
    const float *logits;
    const void *actions;
    const i64 *choices;
    i64 rows, width, groups, size;
    double limit;
};

/* Each adds to the action's log probability and to the entropy, and sets the gradients if it is given any: those of
   log_prob_weight * log probability + entropy_weight * entropy. */
struct terms {
    float log_prob, entropy, log_prob_weight, entropy_weight;
};

INLINE void categorical(const float *logits, i64 count, i64 action, struct terms *t, float *gradients) {
    float highest = logits[0], total = 0, weighted = 0;
    for (i64 j = 1; j < count; j++) highest = logits[j] > highest ? logits[j] : highest;
    for (i64 j = 0; j < count; j++) {
        float odds = exponential(logits[j] - highest);
        total += odds;
        weighted += odds * (logits[j] - highest);
        if (gradients) gradients[j] = odds;
    }
    float log_total = logarithm(total), entropy = log_total - weighted / total;
    for (i64 j = 0; j < count; j++) {
        float log_prob = logits[j] - highest - log_total;
        if (j == action) t->log_prob += log_prob;
        if (!gradients) continue;
        float probability = gradients[j] / total;
        gradients[j] = t->log_prob_weight * ((j == action) - probability) -
                       t->entropy_weight * probability * (log_prob + entropy);
    }
    t->entropy += entropy;
}

INLINE void gaussian(const struct policy *p, const float *logits, const float *action, struct terms *t,
                     float *gradients) {
    for (i64 j = 0; j < p->size; j++) {
        float log_deviation = logits[p->size + j], precision = exponential(-log_deviation);
        float z = (action[j] - logits[j]) * precision;
        t->log_prob += -z * z / 2 - log_deviation - 0.918938533f;
        t->entropy += log_deviation + 1.418938533f;
        if (!gradients) continue;
        gradients[j] = t->log_prob_weight * z * precision;
        gradients[p->size + j] =
            magnitude(log_deviation) >= p->limit ? 0 : t->log_prob_weight * (z * z - 1) + t->entropy_weight;
    }
}

INLINE struct terms row(const struct policy *p, i64 i, float log_prob_weight, float entropy_weight,
                        float *gradients) {
    struct terms t = {0, 0, log_prob_weight, entropy_weight};
    const float *logits = p->logits + i * p->width;
    const float *floats = (const float *)p->actions + i * (p->groups + p->size);
    i64 first = 0;
    for (i64 group = 0; group < p->groups; first += p->choices[group++]) {
        i64 action = p->size ? (i64)floats[group] : ((const i64 *)p->actions)[i * p->groups + group];
        categorical(logits + first, p->choices[group], action, &t, gradients ? gradients + first : 0);
    }
    gaussian(p, logits + first, floats + p->groups, &t, gradients ? gradients + first : 0);
    return t;
}

struct log_probs {
    struct policy policy;
    float *log_probs;
};

EXPORTED void log_probs(const struct log_probs *p, i64 task) {
    for (i64 i = 0; i < p->policy.rows; i++) p->log_probs[i] = row(&p->policy, i, 0, 0, 0).log_prob;
}

struct ppo_loss {
    struct policy policy;
    const float *values, *old_log_probs, *advantages, *value_targets, *old_values; /* The last may be null. */
    const struct {
        double entropy_coeff, clip;
    } *now;
    double value_coeff, value_clip;
    float *logit_gradients, *value_gradients;
    float *policy_loss, *value_loss, *explained_variance, *entropy, *kl, *clip_fraction;
};

EXPORTED void ppo_loss(const struct ppo_loss *p, i64 task) {
    i64 rows = p->policy.rows;
    float share = 1.0f / rows, entropy_coeff = p->now->entropy_coeff;
    double clip = p->now->clip, distances = 0, clipped = 0;
    double gains = 0, entropies = 0, errors = 0, error_squares = 0, targets = 0, target_squares = 0;
    for (i64 i = 0; i < rows; i++) {
        struct terms t = row(&p->policy, i, 0, 0, 0);
        float log_ratio = t.log_prob - p->old_log_probs[i], ratio = exponential(log_ratio);
        float gain = p->advantages[i] * ratio, clipped_gain = p->advantages[i] * clamp(ratio, 1 - clip, 1 + clip);
        distances += ratio - 1.0 - log_ratio;
        clipped += magnitude(ratio - 1) > clip;
        float *gradients = p->logit_gradients + i * p->policy.width;
        row(&p->policy, i, clipped_gain < gain ? 0 : -gain * share, -entropy_coeff * share, gradients);
        double target = p->value_targets[i], error = p->values[i] - target;
        p->value_gradients[i] = 2 * p->value_coeff * error * share;
        if (p->old_values) {
            float moved = p->values[i] - p->old_values[i], allowed = clamp(moved, -p->value_clip, p->value_clip);
            if (allowed != moved && magnitude(p->old_values[i] + allowed - target) > magnitude(error))
                p->value_gradients[i] = 0;
        }
        gains += lower(gain, clipped_gain);
        entropies += t.entropy;
        errors += error;
        error_squares += error * error;
        targets += target;
        target_squares += target * target;
    }
    double error_variance = (error_squares - errors * errors / rows) / (rows - 1);
    double target_variance = (target_squares - targets * targets / rows) / (rows - 1);
    *p->explained_variance = clamp(1 - error_variance / (target_variance + 1e-6), -1, 1);
    *p->policy_loss = -gains / rows;
    *p->value_loss = error_squares / rows;
    *p->entropy = entropies / rows;
    *p->kl = distances / rows;
    *p->clip_fraction = clipped / rows;
}
