/* Works out an expression for each entry of strided arrays. harness/compiler/assembly.py writes its instructions.

   It takes a block of entries through one instruction after the other, so what lies between two of them stays
   in the first cache. A register holds floats or doubles. Booleans and short integers are floats there, and
   long integers are doubles. No two instructions round as one, so fusing them changes no bit. */

#include "functions.h"

enum { BLOCK = 512, REGISTERS = 32, MOST_AXES = 12, TOO_LARGE = 1, SHORT_ROW = 8 };

struct axis {
    i64 size, step;
};

struct block {
    i64 start, count, *fault;
    const void *values[REGISTERS]; /* of each instruction */
};

struct instruction {
    /* It returns where its values are: at `out`, or for a dense load in the array itself. */
    const void *(*run)(const struct instruction *, const struct block *, void *out);
    i64 target, a, b, c;    /* its register, and the instructions that give its operands */
    char *memory;           /* the array of a load or a store */
    const struct axis *axes; /* of that array, innermost first. Null if it is dense. */
    i64 axis_count;
    double value;
};

struct elementwise {
    i64 *fault; /* Once this is set, nothing more is read or written. */
    i64 count, uniform, instructions; /* The first `uniform` instructions are the same for every block. */
    char *result; /* where the last instruction puts its values, or null if that is a store */
    i64 result_bytes;
    struct instruction each[];
};

EXPORTED void elementwise(const struct elementwise *p, i64 task) {
    _Alignas(64) double registers[REGISTERS][BLOCK + 8];
    struct block block;
    if (*p->fault) return;
    block.fault = p->fault;
    i64 first = 0, end = least((task + 1) * CHUNK, p->count);
    for (block.start = task * CHUNK; block.start < end; block.start += BLOCK, first = p->uniform) {
        block.count = least(BLOCK, end - block.start);
        for (i64 i = first; i < p->instructions; i++) {
            const struct instruction *each = p->each + i;
            void *out = registers[each->target];
            if (p->result && i == p->instructions - 1) out = p->result + block.start * p->result_bytes;
            block.values[i] = each->run(each, &block, out);
        }
    }
}

#define INSTRUCTION(name) \
    EXPORTED const void *name(const struct instruction *p, const struct block *block, void *out)

/* An output may be the very memory of an input, and never overlaps it otherwise. */
#define FOR_EACH(i, count) \
    _Pragma("clang loop vectorize(assume_safety) interleave_count(1)") for (i64 i = 0, n = count; i < n; i++)

#define CONVERTING(name, T, U, formula)                                                      \
    INSTRUCTION(name) {                                                                      \
        const T *as = block->values[p->a], *bs = block->values[p->b], *cs = block->values[p->c]; \
        FOR_EACH(i, block->count) {                                                          \
            T a = as[i], b = bs[i], c = cs[i];                                               \
            ((U *)out)[i] = formula;                                                         \
        }                                                                                    \
        return out;                                                                          \
    }

#define OPERATION(name, T, formula) CONVERTING(name##_##T, T, T, formula)

#define OPERATIONS(T)                                                    \
    OPERATION(same, T, a)                                                \
    OPERATION(add, T, a + b)                                             \
    OPERATION(sub, T, a - b)                                             \
    OPERATION(mul, T, a * b)                                             \
    OPERATION(div, T, a / b)                                             \
    OPERATION(neg, T, -a)                                                \
    OPERATION(abs, T, absolute(a))                                       \
    OPERATION(sqrt, T, __builtin_elementwise_sqrt(a))                    \
    OPERATION(floor, T, downward(a))                                     \
    OPERATION(round, T, nearest(a))                                      \
    OPERATION(trunc, T, a < 0 ? -downward(-a) : downward(a))             \
    OPERATION(maximum, T, b > a || b != b ? b : a)                       \
    OPERATION(minimum, T, b < a || b != b ? b : a)                       \
    OPERATION(eq, T, a == b ? 1 : 0)                                     \
    OPERATION(ne, T, a != b ? 1 : 0)                                     \
    OPERATION(lt, T, a < b ? 1 : 0)                                      \
    OPERATION(le, T, a <= b ? 1 : 0)                                     \
    OPERATION(where, T, a != 0 ? b : c)                                  \
    OPERATION(relu, T, a < 0 ? 0 : a)                                    \
    OPERATION(threshold, T, b <= c ? 0 : a)                              \
    OPERATION(shrink, T, absolute(a) <= b ? 0 : a)                       \
    OPERATION(exponential, T, exp_##T(a))                                \
    OPERATION(logarithm, T, log_##T(a))                                  \
    OPERATION(exp_less_one, T, expm1_##T(a))                             \
    OPERATION(log_one_plus, T, log1p_##T(a))                             \
    OPERATION(hyperbolic_tangent, T, tanh_##T(a))                        \
    OPERATION(sin, T, sine(a, 0))                                        \
    OPERATION(cos, T, sine(a, 0.5))                                      \
    OPERATION(pow, T, power(a, b))                                       \
    INSTRUCTION(constant_##T) {                                          \
        T value = p->value;                                              \
        FOR_EACH(i, block->count) ((T *)out)[i] = value;                 \
        return out;                                                      \
    }                                                                    \
    /* Of integers: a larger one may have been rounded, and an infinity is from a division by zero. */ \
    INLINE void require_exact_##T(const T *values, const struct block *block) { \
        int fails = 0;                                                   \
        for (i64 i = 0; i < block->count; i++) fails |= !(absolute(values[i]) < (T)0x1p53); \
        if (fails) *block->fault = TOO_LARGE;                            \
    }                                                                    \
    INSTRUCTION(exact_##T) {                                             \
        require_exact_##T(block->values[p->a], block);                   \
        return same_##T(p, block, out);                                  \
    }                                                                    \
    INSTRUCTION(require_##T) {                                           \
        const T *holds = block->values[p->a];                            \
        int fails = 0;                                                   \
        for (i64 i = 0; i < block->count; i++) fails |= holds[i] == 0;   \
        if (fails) *block->fault = p->value;                             \
        return out;                                                      \
    }

OPERATIONS(float)
OPERATIONS(double)
OPERATION(erf, float, error_function(a))
CONVERTING(widen_double, float, double, a)
CONVERTING(narrow_float, double, float, a)

INSTRUCTION(position_double) {
    FOR_EACH(i, block->count) ((double *)out)[i] = (double)block->start + (int)i;
    return out;
}

/* Goes through a block in runs along the innermost axis. `at` is a run's offset in the array. */
#define FOR_RUNS(body)                                                                       \
    i64 index[MOST_AXES], at = 0, rest = block->start, axis_count = p->axis_count;           \
    const struct axis *axes = p->axes;                                                       \
    for (i64 axis = 0; axis < axis_count; axis++) {                                          \
        index[axis] = rest ? rest % axes[axis].size : 0;                                     \
        rest = rest ? rest / axes[axis].size : 0;                                            \
        at += index[axis] * axes[axis].step;                                                 \
    }                                                                                        \
    i64 size = axes[0].size, step = axes[0].step, skipped = index[0], count = block->count;  \
    for (i64 done = 0, run; done < count; done += run, skipped = 0) {                        \
        run = least(size - skipped, count - done);                                           \
        body;                                                                                \
        at -= skipped * step;                                                                \
        for (i64 axis = 1; axis < axis_count; axis++) {                                      \
            at += axes[axis].step;                                                           \
            if (++index[axis] < axes[axis].size) break;                                      \
            at -= axes[axis].size * axes[axis].step;                                         \
            index[axis] = 0;                                                                 \
        }                                                                                    \
    }

/* Goes through a block of a matrix with short rows column by column. `i` counts in the block, and `at` in the array. */
#define HAS_SHORT_ROWS (p->axis_count == 2 && p->axes[0].size < SHORT_ROW)
#define FOR_COLUMNS(body)                                                                    \
    i64 size = p->axes[0].size, step = p->axes[0].step, down = p->axes[1].step, count = block->count; \
    i64 row = block->start / size, column = block->start % size;                             \
    for (i64 first = 0; first < size; first++) {                                             \
        for (i64 i = first, at = row * down + column * step; i < count; i += size, at += down) body; \
        if (++column == size) column = 0, row++;                                             \
    }

/* `S` is the array's type, and `T` the register's. */
#define ACCESSES(name, S, T, is_long)                                                        \
    INSTRUCTION(load_##name) {                                                               \
        const S *from = (const S *)p->memory;                                                \
        T *to = out;                                                                         \
        if (!p->axes && __builtin_types_compatible_p(S, T)) return from + block->start;      \
        if (!p->axes) {                                                                      \
            from += block->start;                                                            \
            FOR_EACH(i, block->count) to[i] = from[i];                                       \
        } else if (HAS_SHORT_ROWS) {                                                         \
            FOR_COLUMNS(to[i] = from[at])                                                    \
        } else {                                                                             \
            FOR_RUNS(                                                                        \
                if (step == 1) { FOR_EACH(i, run) to[done + i] = from[at + i]; }             \
                else if (step == 0) { T value = from[at]; FOR_EACH(i, run) to[done + i] = value; } \
                else for (i64 i = 0; i < run; i++) to[done + i] = from[at + i * step])       \
        }                                                                                    \
        if (is_long) require_exact_double(out, block);                                       \
        return out;                                                                          \
    }                                                                                        \
    INSTRUCTION(take_##name) {                                                               \
        const double *offsets = block->values[p->a];                                         \
        const S *from = (const S *)p->memory;                                                \
        if (*block->fault) return out;                                                       \
        for (i64 i = 0, n = block->count; i < n; i++) ((T *)out)[i] = from[(i64)offsets[i]]; \
        if (is_long) require_exact_double(out, block);                                       \
        return out;                                                                          \
    }                                                                                        \
    INSTRUCTION(store_##name) {                                                              \
        const T *from = block->values[p->a];                                                 \
        S *to = (S *)p->memory;                                                              \
        if (is_long) require_exact_double(block->values[p->a], block);                       \
        if (*block->fault) return out;                                                       \
        if (!p->axes) {                                                                      \
            to += block->start;                                                              \
            FOR_EACH(i, block->count) to[i] = from[i];                                       \
        } else if (HAS_SHORT_ROWS) {                                                         \
            FOR_COLUMNS(to[at] = from[i])                                                    \
        } else {                                                                             \
            FOR_RUNS(                                                                        \
                if (step == 1) { FOR_EACH(i, run) to[at + i] = from[done + i]; }             \
                else for (i64 i = 0; i < run; i++) to[at + i * step] = from[done + i])       \
        }                                                                                    \
        return out;                                                                          \
    }

ACCESSES(float32, float, float, 0)
ACCESSES(float64, double, double, 0)
ACCESSES(uint8, unsigned char, float, 0)
ACCESSES(int8, signed char, float, 0)
ACCESSES(int16, short, float, 0)
ACCESSES(int32, int, double, 0)
ACCESSES(int64, i64, double, 1)

/* The three steps of harness/compiler/adam_steps.py in one pass, with the very same roundings. */
struct adam_steps {
    const i64 *fault;
    i64 count;
    float *values, *means, *squares;
    const float *gradients, *factor;
    struct {
        const float *kept, *share, *tiny;
    } first, second;
    const float *size, *correction, *epsilon;
};

EXPORTED void adam_steps(const struct adam_steps *p, i64 task) {
    float *restrict values = p->values, *restrict means = p->means, *restrict squares = p->squares;
    const float *restrict gradients = p->gradients;
    float factor = *p->factor, size = *p->size, correction = *p->correction, epsilon = *p->epsilon;
    float first_kept = *p->first.kept, first_share = *p->first.share, first_tiny = *p->first.tiny;
    float second_kept = *p->second.kept, second_share = *p->second.share, second_tiny = *p->second.tiny;
    if (*p->fault) return;
    FOR_CHUNK(i, p->count) {
        float gradient = gradients[i] * factor;
        float mean = means[i] * first_kept + gradient * first_share;
        float square = squares[i] * second_kept + gradient * gradient * second_share;
        means[i] = mean = absolute(mean) <= first_tiny ? 0 : mean;
        squares[i] = square = absolute(square) <= second_tiny ? 0 : square;
        values[i] -= mean * size / (__builtin_sqrtf(square) * correction + epsilon);
    }
}
