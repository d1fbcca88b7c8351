/* PPO's distributions and its loss. */

#include "columns.h"

/* A row of logits has those of each group of choices in turn, then `size` means of a Gaussian, and then its log
   deviations, which lie within `limit`. Actions are whole numbers if that size is 0, and else floats. */
struct policy {
    const float *logits;
    const void *actions;
    const i64 *choices;
    i64 rows, width, groups, size;
    double limit;
};

/* For a block of rows. Each distribution adds to the actions' log probabilities and to the entropies, and sets the
   gradients if it is given any: those of log_prob_weight * log probability + entropy_weight * entropy. */
struct terms {
    column log_prob, entropy, log_prob_weight;
    float entropy_weight;
    i64 rows, width;
};

INLINE void categorical(const float *logits, i64 count, const int *actions, struct terms *restrict t,
                        float *gradients) {
    column logit, highest, odds, total, weighted, log_total, entropy;
    read_column(logits, t->width, t->rows, highest);
    for (i64 j = 1; j < count; j++) {
        read_column(logits + j, t->width, t->rows, logit);
        FOR_BLOCK(i) highest[i] = logit[i] > highest[i] ? logit[i] : highest[i];
    }
    FOR_BLOCK(i) total[i] = weighted[i] = 0;
    for (i64 j = 0; j < count; j++) {
        read_column(logits + j, t->width, t->rows, logit);
        FOR_BLOCK(i) {
            odds[i] = exponential(logit[i] - highest[i]);
            total[i] += odds[i];
            weighted[i] += odds[i] * (logit[i] - highest[i]);
        }
    }
    FOR_BLOCK(i) {
        log_total[i] = logarithm(total[i]);
        entropy[i] = log_total[i] - weighted[i] / total[i];
        t->entropy[i] += entropy[i];
    }
    for (int j = 0; j < count; j++) {
        column log_prob, gradient;
        read_column(logits + j, t->width, t->rows, logit);
        FOR_BLOCK(i) {
            log_prob[i] = logit[i] - highest[i] - log_total[i];
            t->log_prob[i] += j == actions[i] ? log_prob[i] : 0;
        }
        if (!gradients) continue;
        FOR_BLOCK(i) {
            float probability = exponential(logit[i] - highest[i]) / total[i];
            gradient[i] = t->log_prob_weight[i] * ((j == actions[i]) - probability) -
                          t->entropy_weight * probability * (log_prob[i] + entropy[i]);
        }
        write_column(gradient, gradients + j, t->width, t->rows);
    }
}

INLINE void gaussian(const struct policy *p, const float *logits, const float *actions, struct terms *restrict t,
                     float *gradients) {
    double limit = p->limit;
    float entropy_weight = t->entropy_weight;
    for (i64 j = 0; j < p->size; j++) {
        column mean, log_deviation, action, mean_gradient, deviation_gradient;
        read_column(logits + j, t->width, t->rows, mean);
        read_column(logits + p->size + j, t->width, t->rows, log_deviation);
        read_column(actions + j, p->groups + p->size, t->rows, action);
        FOR_BLOCK(i) {
            float precision = exponential(-log_deviation[i]), z = (action[i] - mean[i]) * precision;
            t->log_prob[i] += -z * z / 2 - log_deviation[i] - 0.918938533f;
            t->entropy[i] += log_deviation[i] + 1.418938533f;
            float within_limit = t->log_prob_weight[i] * (z * z - 1) + entropy_weight;
            mean_gradient[i] = t->log_prob_weight[i] * z * precision;
            deviation_gradient[i] = magnitude(log_deviation[i]) >= limit ? 0 : within_limit;
        }
        if (!gradients) continue;
        write_column(mean_gradient, gradients + j, t->width, t->rows);
        write_column(deviation_gradient, gradients + p->size + j, t->width, t->rows);
    }
}

/* Works out the terms of the block that begins at the row `top`. Only gradients need the weights to be set. */
static void add_up(const struct policy *p, i64 top, struct terms *restrict t, float *gradients) {
    t->rows = least(BLOCK, p->rows - top);
    t->width = p->width;
    FOR_BLOCK(i) t->log_prob[i] = t->entropy[i] = 0;
    const float *logits = p->logits + top * p->width;
    const float *floats = (const float *)p->actions + top * (p->groups + p->size);
    const i64 *integers = (const i64 *)p->actions + top * p->groups;
    i64 first = 0;
    for (i64 group = 0; group < p->groups; first += p->choices[group++]) {
        int actions[BLOCK] = {0};
        for (i64 i = 0; i < t->rows; i++)
            actions[i] = p->size ? (int)floats[i * (p->groups + p->size) + group] : integers[i * p->groups + group];
        categorical(logits + first, p->choices[group], actions, t, gradients ? gradients + first : 0);
    }
    gaussian(p, logits + first, floats + p->groups, t, gradients ? gradients + first : 0);
}

struct log_probs {
    struct policy policy;
    float *log_probs;
};

EXPORTED void log_probs(const struct log_probs *p, i64 task) {
    struct terms t;
    t.entropy_weight = 0;
    FOR_BLOCK(i) t.log_prob_weight[i] = 0;
    for (i64 top = 0; top < p->policy.rows; top += BLOCK) {
        add_up(&p->policy, top, &t, 0);
        write_column(t.log_prob, p->log_probs + top, 1, t.rows);
    }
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

/* Says whether a value has moved so far towards its target that it gets no gradient. */
INLINE int is_value_clipped(const struct ppo_loss *p, i64 i) {
    if (!p->old_values) return 0;
    double target = p->value_targets[i];
    float moved = p->values[i] - p->old_values[i], allowed = clamp(moved, -p->value_clip, p->value_clip);
    return allowed != moved && magnitude(p->old_values[i] + allowed - target) > magnitude(p->values[i] - target);
}

EXPORTED void ppo_loss(const struct ppo_loss *p, i64 task) {
    i64 rows = p->policy.rows;
    float share = 1.0f / rows, entropy_coeff = p->now->entropy_coeff;
    double clip = p->now->clip, distances = 0, clipped = 0;
    double gains = 0, entropies = 0, errors = 0, error_squares = 0, targets = 0, target_squares = 0;
    float low = 1 - clip, high = 1 + clip;
    struct terms t;
    t.entropy_weight = -entropy_coeff * share;
    FOR_BLOCK(i) t.log_prob_weight[i] = 0;
    for (i64 top = 0; top < rows; top += BLOCK) {
        column old_log_prob, advantage, log_ratio, ratio, lower_gain;
        add_up(&p->policy, top, &t, 0);
        read_column(p->old_log_probs + top, 1, t.rows, old_log_prob);
        read_column(p->advantages + top, 1, t.rows, advantage);
        FOR_BLOCK(i) {
            log_ratio[i] = t.log_prob[i] - old_log_prob[i];
            ratio[i] = exponential(log_ratio[i]);
            float gain = advantage[i] * ratio[i], clipped_gain = advantage[i] * clamp(ratio[i], low, high);
            t.log_prob_weight[i] = clipped_gain < gain ? 0 : -gain * share;
            lower_gain[i] = lower(gain, clipped_gain);
        }
        add_up(&p->policy, top, &t, p->logit_gradients + top * p->policy.width);
        for (i64 i = 0; i < t.rows; i++) {
            double target = p->value_targets[top + i], error = p->values[top + i] - target;
            p->value_gradients[top + i] = is_value_clipped(p, top + i) ? 0 : 2 * p->value_coeff * error * share;
            distances += ratio[i] - 1.0 - log_ratio[i];
            clipped += magnitude(ratio[i] - 1) > clip;
            gains += lower_gain[i];
            entropies += t.entropy[i];
            errors += error;
            error_squares += error * error;
            targets += target;
            target_squares += target * target;
        }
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
