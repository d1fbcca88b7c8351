/* Elementary functions over their whole range, for floats and for doubles. Each has only one path, so that
   a loop over it can use vectors. */

#pragma once

#include "numbers.h"

typedef unsigned long long u64;

#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
#define absolute __builtin_elementwise_abs

/* Adding one of these leaves the nearest whole number in the low bits. */
#define FLOAT_ROUNDER 12582912.0f
#define DOUBLE_ROUNDER 6755399441055744.0

/* Without SSE4 a compiler would call the C library for these. */
#if defined(__SSE4_1__) || defined(__aarch64__)
#define nearest __builtin_elementwise_roundeven
#define downward __builtin_elementwise_floor
#else
INLINE double nearest(double x) {
    return absolute(x) < 0x1p52 ? __builtin_copysign(absolute(x) + 0x1p52 - 0x1p52, x) : x;
}
INLINE double downward(double x) { return nearest(x) > x ? nearest(x) - 1 : nearest(x); }
#endif

/* The power of two comes in two factors, since either end of the range has no float of its own. */
INLINE float exp_float(float x) {
    float within = x < -104 ? 0 : x > 89 ? 89 : x, unused, rest = exp_rest(within, &unused);
    int whole = __builtin_bit_cast(int, multiply_add(within, 1.44269504f, FLOAT_ROUNDER)) - 0x4b400000;
    float first = __builtin_bit_cast(float, (unsigned)((whole >> 1) + 127) << 23);
    float second = __builtin_bit_cast(float, (unsigned)(whole - (whole >> 1) + 127) << 23);
    return x < -104 ? 0 : multiply_add(first, rest, first) * second;
}

INLINE double exp_double(double x) {
    double within = x < -746 ? 0 : x > 710 ? 710 : x;
    double shifted = within * 1.4426950408889634 + DOUBLE_ROUNDER, rounded = shifted - DOUBLE_ROUNDER;
    double r = within - rounded * 0.6931471803691238 - rounded * 1.9082149292705877e-10, series = 1;
#pragma clang loop unroll(full)
    for (int k = 13; k; k--) series = multiply_add(series, r * (1.0 / k), 1.0);
    i64 whole = __builtin_bit_cast(i64, shifted) - __builtin_bit_cast(i64, DOUBLE_ROUNDER);
    double first = __builtin_bit_cast(double, (u64)((whole >> 1) + 1023) << 52);
    double second = __builtin_bit_cast(double, (u64)(whole - (whole >> 1) + 1023) << 52);
    return x < -746 ? 0 : series * first * second;
}

#define LOG_OR_LIMIT(x, found) (x > 0 ? (x < INFINITE ? found : x) : x == 0 ? -INFINITE : NOT_A_NUMBER)

INLINE float log_float(float x) {
    float factor = x < 0x1p-100f ? 0x1p32f : x > 0x1p100f ? 0x1p-32f : 1;
    float shift = x < 0x1p-100f ? -22.18070978f : x > 0x1p100f ? 22.18070978f : 0;
    float found = logarithm(x * factor) + shift;
    return LOG_OR_LIMIT(x, found);
}

INLINE double log_double(double x) {
    double scaled = x * (x < 0x1p-900 ? 0x1p64 : 1);
    u64 bits = __builtin_bit_cast(u64, scaled);
    i64 whole = (i64)(bits - 0x3fe6a09e667f3bcdull) >> 52; /* Those bits are sqrt(1/2). */
    double near_one = __builtin_bit_cast(double, bits - ((u64)whole << 52));
    double s = (near_one - 1) / (near_one + 1), series = 0;
#pragma clang loop unroll(full)
    for (int k = 21; k > 0; k -= 2) series = multiply_add(series, s * s, 1.0 / k);
    double found = ((int)whole - (x < 0x1p-900 ? 64 : 0)) * 0.6931471805599453 + 2 * s * series;
    return LOG_OR_LIMIT(x, found);
}

/* Near zero, it divides out the rounding error of the number that is near one. */
#define NEAR_ZERO(T)                                                                   \
    INLINE T log1p_##T(T x) {                                                          \
        T u = 1 + x;                                                                   \
        return u == 1 || u == INFINITE ? x : log_##T(u) * (x / (u - 1));               \
    }
NEAR_ZERO(float)
NEAR_ZERO(double)

INLINE double expm1_double(double x) {
    double u = exp_double(x);
    return u == 1 ? x : absolute(x) > 1 ? u - 1 : (u - 1) * (x / log_double(u));
}

/* The last unit before the overflow has no power of two, and is taken as a factor. */
INLINE float expm1_float(float x) {
    float power, rest = exp_rest(clamp(x > 88 ? x - 1 : x, -20, 88), &power);
    return multiply_add(power, rest, power - 1) * (x > 88 ? 2.71828183f : 1);
}

INLINE float tanh_float(float x) { return hyperbolic_tangent(x); }

INLINE double tanh_double(double x) {
    double less_one = expm1_double(2 * (x > 20 ? 20 : x));
    return less_one / (less_one + 2);
}

/* sin(x + half_turns * pi) */
INLINE double sine(double x, double half_turns) {
    double whole = nearest(x * 0.3183098861837907 + half_turns), turns = whole - half_turns;
    double r = x - turns * 3.1415926534682512 - turns * 1.2154201013012384e-10, series = 1;
#pragma clang loop unroll(full)
    for (int k = 20; k; k -= 2) series = multiply_add(series, r * r * (-1.0 / (k * (k + 1))), 1.0);
    return (nearest(whole / 2) == whole / 2 ? r : -r) * series;
}

INLINE double power(double x, double y) {
    double size = exp_double(y * log_double(absolute(x)));
    double of_negative = nearest(y) != y ? NOT_A_NUMBER : nearest(y / 2) == y / 2 ? size : -size;
    return y == 0 || x == 1 ? 1 : x < 0 ? of_negative : size;
}

/* Taylor's series near zero, and beyond that formula 7.1.26 of Abramowitz and Stegun, which is off by 1.5e-7. */
INLINE float error_function(float x) {
    float square = x * x, near = 1.0f / -1320;
    const float terms[] = {1.0f / 216, 1.0f / -42, 1.0f / 10, 1.0f / -3, 1};
    const float factors[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f, 0};
    float t = 1 / multiply_add(absolute(x), 0.3275911f, 1.0f), tail = 1.061405429f;
#pragma clang loop unroll(full)
    for (int k = 0; k < 5; k++) near = multiply_add(near, square, terms[k]), tail = multiply_add(tail, t, factors[k]);
    return square < 0.25f ? 1.12837917f * x * near : __builtin_copysignf(1 - tail * exponential(-square), x);
}
