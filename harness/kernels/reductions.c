/* Kernels that go along the middle axis of a dense array, and those that scatter, gather and draw. */

#include "functions.h"

struct along {
    const void *from;
    void *to;
    i64 outer, length, inner, task_outer;
};

#define FOR_OUTER(o) for (i64 o = task * p->task_outer, end = least(o + p->task_outer, p->outer); o < end; o++)

/* Along the last axis, sixteen chains run side by side, whatever the CPU's own width, and are then folded in
   halves. Along any other, each column is one chain. */
#define REDUCTION(name, T, first, term, join)                                                \
    INLINE T name##_join_##T(T a, T b) { return join; }                                      \
    INLINE T name##_term_##T(T x) { return term; }                                           \
    INLINE T name##_row_##T(const T *row, i64 length) {                                      \
        T result = first;                                                                    \
        i64 k = 0;                                                                           \
        if (length >= 16) {                                                                  \
            T lanes[16];                                                                     \
            for (int j = 0; j < 16; j++) lanes[j] = first;                                   \
            for (; k + 16 <= length; k += 16)                                                \
                _Pragma("clang loop vectorize_width(16) unroll(disable)")                    \
                for (int j = 0; j < 16; j++) lanes[j] = name##_join_##T(lanes[j], name##_term_##T(row[k + j])); \
            for (int half = 8; half; half /= 2)                                              \
                for (int j = 0; j < half; j++) lanes[j] = name##_join_##T(lanes[j], lanes[j + half]); \
            result = lanes[0];                                                               \
        }                                                                                    \
        for (; k < length; k++) result = name##_join_##T(result, name##_term_##T(row[k]));   \
        return result;                                                                       \
    }                                                                                        \
    EXPORTED void name##_along_##T(const struct along *p, i64 task) {                        \
        i64 length = p->length, inner = p->inner;                                            \
        if (inner == 1 && length < SHORT_ROW) { /* The chains of many rows then run side by side. */ \
            const T *restrict from = p->from;                                                \
            T *restrict to = p->to;                                                          \
            FOR_OUTER(o) to[o] = first;                                                      \
            for (i64 k = 0; k < length; k++)                                                 \
                FOR_OUTER(o) to[o] = name##_join_##T(to[o], name##_term_##T(from[o * length + k])); \
            return;                                                                          \
        }                                                                                    \
        FOR_OUTER(o) {                                                                       \
            const T *restrict from = (const T *)p->from + o * length * inner;                \
            T *restrict to = (T *)p->to + o * inner;                                         \
            if (inner == 1) {                                                                \
                T result = name##_row_##T(from, least(length, PIECE));                       \
                for (i64 k = PIECE; k < length; k += PIECE)                                  \
                    result = name##_join_##T(result, name##_row_##T(from + k, least(length - k, PIECE))); \
                *to = result;                                                                \
                continue;                                                                    \
            }                                                                                \
            for (i64 j = 0; j < inner; j++) to[j] = first;                                   \
            i64 k = 0;                                                                       \
            for (; k + 4 <= length; k += 4)                                                  \
                _Pragma("clang loop interleave_count(1)")                                    \
                for (i64 j = 0; j < inner; j++) {                                            \
                    T result = to[j];                                                        \
                    for (int i = 0; i < 4; i++)                                              \
                        result = name##_join_##T(result, name##_term_##T(from[(k + i) * inner + j])); \
                    to[j] = result;                                                          \
                }                                                                            \
            for (; k < length; k++)                                                          \
                for (i64 j = 0; j < inner; j++) to[j] = name##_join_##T(to[j], name##_term_##T(from[k * inner + j])); \
        }                                                                                    \
    }

enum { SHORT_ROW = 8 };
enum { PIECE = 4096 }; /* A long row is summed in pieces, which keeps its rounding error small. */

/* As in torch, a NaN is greater than any number. */
#define IS_ABOVE(a, b) ((a) > (b) || ((a) != (a) && (b) == (b)))

/* Each offset counts rows of `width` numbers. They are rows of `to` for a scatter, and of `values` for a gather. */
struct by_offsets {
    const i64 *fault, *offsets;
    const void *values;
    void *to;
    i64 count, width, adds;
};

/* Each number is a hash of a key, of the draw's own number and of its position. */
struct draw {
    const u64 *key;
    void *to;
    i64 count, number;
};

INLINE u64 mixed(u64 x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

#define GOLDEN 0x9e3779b97f4a7c15ull

#define KERNELS(T, bits)                                                                     \
    REDUCTION(sum, T, 0, x, a + b)                                                           \
    REDUCTION(squares, T, 0, x * x, a + b)                                                   \
    REDUCTION(prod, T, 1, x, a * b)                                                          \
    REDUCTION(max, T, -INFINITE, x, b > a || b != b ? b : a)                                 \
    EXPORTED void argmax_along_##T(const struct along *p, i64 task) {                        \
        FOR_OUTER(o) for (i64 j = 0; j < p->inner; j++) {                                    \
            const T *from = (const T *)p->from + o * p->length * p->inner + j;               \
            i64 best = 0;                                                                    \
            for (i64 k = 1; k < p->length; k++)                                              \
                best = IS_ABOVE(from[k * p->inner], from[best * p->inner]) ? k : best;       \
            ((i64 *)p->to)[o * p->inner + j] = best;                                         \
        }                                                                                    \
    }                                                                                        \
    EXPORTED void cumsum_along_##T(const struct along *p, i64 task) {                        \
        FOR_OUTER(o) for (i64 j = 0; j < p->inner; j++) {                                    \
            double sum = 0;                                                                  \
            for (i64 k = 0, at = o * p->length * p->inner + j; k < p->length; k++, at += p->inner) \
                ((T *)p->to)[at] = sum += ((const T *)p->from)[at];                          \
        }                                                                                    \
    }                                                                                        \
    /* Shell's sort, upwards. Equal values keep their order. */                              \
    EXPORTED void argsort_along_##T(const struct along *p, i64 task) {                       \
        i64 length = p->length, inner = p->inner;                                            \
        FOR_OUTER(o) for (i64 j = 0; j < inner; j++) {                                       \
            const T *from = (const T *)p->from + o * length * inner + j;                     \
            i64 *order = (i64 *)p->to + o * length * inner + j;                              \
            for (i64 k = 0; k < length; k++) order[k * inner] = k;                           \
            for (i64 gap = length; gap > 1;) {                                               \
                gap = gap < 5 ? 1 : gap * 5 / 11;                                            \
                for (i64 k = gap; k < length; k++) {                                         \
                    i64 moved = order[k * inner], at = k;                                    \
                    for (; at >= gap; at -= gap) {                                           \
                        i64 other = order[(at - gap) * inner];                               \
                        T a = from[other * inner], b = from[moved * inner];                  \
                        if (IS_ABOVE(b, a) || (!IS_ABOVE(a, b) && other < moved)) break;     \
                        order[at * inner] = other;                                           \
                    }                                                                        \
                    order[at * inner] = moved;                                               \
                }                                                                            \
            }                                                                                \
        }                                                                                    \
    }                                                                                        \
    EXPORTED void scatter_##T(const struct by_offsets *p, i64 task) {                        \
        if (*p->fault) return;                                                               \
        for (i64 i = 0, width = p->width, adds = p->adds; i < p->count; i++) {               \
            T *restrict to = (T *)p->to + p->offsets[i] * width;                             \
            const T *restrict values = (const T *)p->values + i * width;                     \
            if (width == 1) *to = adds ? *to + *values : *values;                            \
            else for (i64 j = 0; j < width; j++) to[j] = adds ? to[j] + values[j] : values[j]; \
        }                                                                                    \
    }                                                                                        \
    EXPORTED void gather_##T(const struct by_offsets *p, i64 task) {                         \
        if (*p->fault) return;                                                               \
        for (i64 i = 0, width = p->width; i < p->count; i++) {                               \
            const T *values = (const T *)p->values + p->offsets[i] * width;                  \
            _Pragma("clang loop vectorize(assume_safety)")                                   \
            for (i64 j = 0; j < width; j++) ((T *)p->to)[i * width + j] = values[j];         \
        }                                                                                    \
    }                                                                                        \
    /* Uniform between 0 and 1, and never either. */                                         \
    EXPORTED void draw_##T(const struct draw *p, i64 task) {                                 \
        u64 start = mixed(*p->key + GOLDEN * p->number);                                     \
        T *to = p->to;                                                                       \
        FOR_CHUNK(i, p->count)                                                               \
            to[i] = ((T)(i64)(mixed(start + GOLDEN * i) >> (64 - bits)) + (T)0.5) * ((T)1 / (1ll << bits)); \
    }

KERNELS(float, 23)
KERNELS(double, 52)
