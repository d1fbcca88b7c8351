/* The losses of DQN, SAC and TD3, each with its gradients and with the numbers that it reports. */

#include "columns.h"

struct batch {
    i64 rows;
    const float *rewards, *weights;
    const i64 *n_steps;
    const _Bool *terminated;
    double gamma;
    float *td_errors;
};

INLINE float bootstrap(const struct batch *b, i64 i, float next_value) {
    double discount = 1;
    for (i64 step = 0; step < b->n_steps[i]; step++) discount *= b->gamma;
    return b->rewards[i] + (b->terminated[i] ? 0 : (float)discount * next_value);
}

/* Returns the gradient of this row's share of the weighted mean, and adds that share to `loss`. */
INLINE float huber(const struct batch *b, i64 i, float error, double *loss) {
    float clipped = clamp(error, -1, 1), gradient = clipped * b->weights[i] / b->rows;
    *loss += gradient * (error - clipped / 2);
    return gradient;
}

struct heads {
    float *advantages, *value; /* Only a dueling network has a value. */
};

INLINE float q_value(struct heads q, i64 i, i64 choices, i64 action) {
    float sum = 0, chosen = 0;
    for (i64 j = 0; j < choices; j++) {
        sum += q.advantages[i * choices + j];
        if (j == action) chosen = q.advantages[i * choices + j];
    }
    return q.value ? chosen - sum / choices + q.value[i] : chosen;
}

struct dqn_loss {
    struct batch batch;
    struct heads now, next, gradients;
    const float *next_ranks;
    const i64 *actions;
    i64 choices;
    float *loss, *q_mean, *q_max, *td_error;
};

EXPORTED void dqn_loss(const struct dqn_loss *p, i64 task) {
    i64 rows = p->batch.rows, choices = p->choices;
    double loss = 0, values = 0, errors = 0;
    for (i64 i = 0; i < rows; i++) {
        i64 best = 0, action = p->actions[i];
        for (i64 j = 1; j < choices; j++)
            if (p->next_ranks[i * choices + j] > p->next_ranks[i * choices + best]) best = j;
        float value = q_value(p->now, i, choices, action);
        float error = value - bootstrap(&p->batch, i, q_value(p->next, i, choices, best));
        float gradient = huber(&p->batch, i, error, &loss), shared = p->gradients.value ? gradient / choices : 0;
        for (i64 j = 0; j < choices; j++)
            p->gradients.advantages[i * choices + j] = (j == action ? gradient : 0) - shared;
        if (p->gradients.value) p->gradients.value[i] = gradient;
        errors += p->batch.td_errors[i] = magnitude(error);
        values += value;
        if (!i || value > *p->q_max) *p->q_max = value;
    }
    *p->loss = loss;
    *p->q_mean = values / rows;
    *p->td_error = errors / rows;
}

static const float LOWEST_LOG_DEVIATION = -5, HIGHEST_LOG_DEVIATION = 2;

/* Actions drawn from a Gaussian, and then put through tanh. */
struct tanh_gaussian {
    const float *logits, *noise; /* A row of logits has the means, and then the log deviations. */
    i64 rows, size;
    float *actions, *log_probs;
};

EXPORTED void sac_draw(const struct tanh_gaussian *p, i64 task) {
    for (i64 top = 0, size = p->size; top < p->rows; top += BLOCK) {
        i64 rows = least(BLOCK, p->rows - top);
        column mean, log_deviation, noise, action, sum;
        FOR_BLOCK(i) sum[i] = 0;
        for (i64 j = 0; j < size; j++) {
            read_column(p->logits + 2 * top * size + j, 2 * size, rows, mean);
            read_column(p->logits + 2 * top * size + size + j, 2 * size, rows, log_deviation);
            read_column(p->noise + top * size + j, size, rows, noise);
            FOR_BLOCK(i) {
                float clamped = clamp(log_deviation[i], LOWEST_LOG_DEVIATION, HIGHEST_LOG_DEVIATION);
                float drawn = mean[i] + exponential(clamped) * noise[i], far = magnitude(drawn);
                float log_tanh_derivative = 2 * (0.693147181f - far - logarithm(1 + exponential(-2 * far)));
                action[i] = hyperbolic_tangent(drawn);
                sum[i] += -noise[i] * noise[i] / 2 - clamped - 0.918938533f - log_tanh_derivative;
            }
            write_column(action, p->actions + top * size + j, size, rows);
        }
        write_column(sum, p->log_probs + top, 1, rows);
    }
}

struct sac_loss {
    struct batch batch;
    const float *taken[2], *chosen[2], *next[2]; /* each critic's values, for those actions */
    float *taken_gradients[2], *chosen_gradients[2];
    const float *log_probs, *next_log_probs, *log_alpha;
    double target_entropy;
    float *alpha_gradient, *critic_loss, *actor_loss, *q_mean, *td_error, *entropy, *alpha;
};

EXPORTED void sac_loss(const struct sac_loss *p, i64 task) {
    i64 rows = p->batch.rows;
    float alpha = *p->alpha = exponential(*p->log_alpha);
    double losses[2] = {0, 0}, values = 0, errors = 0, log_probs = 0;
    for (i64 i = 0; i < rows; i++) {
        float next_value = lower(p->next[0][i], p->next[1][i]) - alpha * p->next_log_probs[i];
        float target = bootstrap(&p->batch, i, next_value), error = 0;
        int lowest = p->chosen[1][i] < p->chosen[0][i];
        for (int critic = 0; critic < 2; critic++) {
            p->taken_gradients[critic][i] = huber(&p->batch, i, p->taken[critic][i] - target, losses + critic);
            p->chosen_gradients[critic][i] = critic == lowest ? -1.0f / rows : 0;
            error += magnitude(p->taken[critic][i] - target) / 2;
        }
        errors += p->batch.td_errors[i] = error;
        values += p->chosen[lowest][i];
        log_probs += p->log_probs[i];
    }
    *p->alpha_gradient = -log_probs / rows - p->target_entropy;
    *p->critic_loss = losses[0];
    *p->actor_loss = (alpha * log_probs - values) / rows;
    *p->q_mean = values / rows;
    *p->td_error = errors / rows;
    *p->entropy = -log_probs / rows;
}

struct sac_draw_backward {
    struct tanh_gaussian draw;
    const float *action_gradients, *alpha;
    float *gradients;
};

EXPORTED void sac_draw_backward(const struct sac_draw_backward *p, i64 task) {
    struct tanh_gaussian d = p->draw;
    float log_prob_gradient = *p->alpha / d.rows;
    for (i64 i = 0; i < d.rows; i++)
        for (i64 j = 0; j < d.size; j++) {
            i64 at = i * d.size + j, mean = at + i * d.size;
            float action = d.actions[at], log_deviation = d.logits[mean + d.size];
            float gradient = p->action_gradients[at] * (1 - action * action) + log_prob_gradient * 2 * action;
            int is_clamped = log_deviation < LOWEST_LOG_DEVIATION || log_deviation > HIGHEST_LOG_DEVIATION;
            p->gradients[mean] = gradient;
            p->gradients[mean + d.size] =
                is_clamped ? 0 : gradient * exponential(log_deviation) * d.noise[at] - log_prob_gradient;
        }
}

struct td3_smooth {
    float *actions;
    const float *noise;
    i64 count;
    double deviation, clip;
};

EXPORTED void td3_smooth(const struct td3_smooth *p, i64 task) {
    for (i64 i = 0; i < p->count; i++)
        p->actions[i] = clamp(p->actions[i] + clamp(p->noise[i] * p->deviation, -p->clip, p->clip), -1, 1);
}

struct td3_loss {
    struct batch batch;
    const float *taken[2], *next[2];
    float *gradients[2], *critic_loss, *q_mean, *td_error;
};

EXPORTED void td3_loss(const struct td3_loss *p, i64 task) {
    i64 rows = p->batch.rows;
    double loss = 0, values = 0, errors = 0;
    for (i64 i = 0; i < rows; i++) {
        float target = bootstrap(&p->batch, i, lower(p->next[0][i], p->next[1][i])), mean_error = 0;
        for (int critic = 0; critic < 2; critic++) {
            float error = p->taken[critic][i] - target, weighted = p->batch.weights[i] * error / rows;
            p->gradients[critic][i] = 2 * weighted;
            loss += weighted * error;
            values += p->taken[critic][i];
            mean_error += magnitude(error) / 2;
        }
        errors += p->batch.td_errors[i] = mean_error;
    }
    *p->critic_loss = loss;
    *p->q_mean = values / (2 * rows);
    *p->td_error = errors / rows;
}

struct td3_actor_loss {
    const float *values;
    i64 rows;
    float *gradients, *loss;
};

EXPORTED void td3_actor_loss(const struct td3_actor_loss *p, i64 task) {
    double sum = 0;
    for (i64 i = 0; i < p->rows; i++) {
        sum += p->values[i];
        p->gradients[i] = -1.0f / p->rows;
    }
    *p->loss = -sum / p->rows;
}

/* A row of `outputs` has `width` numbers, and the first `size` of them give the actor's action. */
struct imitate {
    const float *outputs, *taken, *weights, *values[2];
    i64 rows, size, width, needs_tanh;
    float *gradients, *loss;
};

EXPORTED void imitate(const struct imitate *p, i64 task) {
    double magnitudes = 0, loss = 0;
    for (i64 i = 0; i < p->rows; i++) magnitudes += magnitude(lower(p->values[0][i], p->values[1][i]));
    float scale = magnitudes / p->rows / (p->rows * p->size);
    for (i64 i = 0; i < p->rows; i++)
        for (i64 j = 0; j < p->size; j++) {
            float output = p->outputs[i * p->width + j];
            float action = p->needs_tanh ? hyperbolic_tangent(output) : output;
            float error = action - p->taken[i * p->size + j], weighted = scale * p->weights[i] * error;
            p->gradients[i * p->width + j] += 2 * weighted * (p->needs_tanh ? 1 - action * action : 1);
            loss += weighted * error;
        }
    *p->loss = loss;
}
