/* What the kernels share. They use no C library, whose exp and log differ from one system to the next.

   A kernel takes a struct of 8-byte fields, in the order that Program.add was given them, and the number of
   a task. The tasks of one kernel write to different places, so threads may take them in any order. */

#pragma once

typedef long long i64;

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#define HIDDEN
#else
#define EXPORTED __attribute__((visibility("default")))
#define HIDDEN __attribute__((visibility("hidden")))
#endif
#define INLINE static inline __attribute__((always_inline))

#if defined(__FMA__) || defined(__aarch64__)
#define multiply_add __builtin_elementwise_fma
#else
#define multiply_add(a, b, c) ((a) * (b) + (c))
#endif

/* The numbers from 0 up to `count` that fall to a task. */
#define FOR_CHUNK(i, count) for (i64 i = task * CHUNK, end = least(i + CHUNK, count); i < end; i++)

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE float magnitude(float x) { return __builtin_fabsf(x); }
INLINE float lower(float a, float b) { return b < a || b != b ? b : a; }

/* As everywhere here, a NaN stays one. */
INLINE float clamp(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

/* exp(x) is power * (1 + rest), for x from -87 to 88. */
INLINE float exp_rest(float x, float *power) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23, so adding it leaves a whole number in the low bits */
    float shifted = multiply_add(x, 1.44269504f, rounder), whole = shifted - rounder;
    float r = multiply_add(whole, 2.12194440e-4f, multiply_add(whole, -0.693359375f, x));
    *power = __builtin_bit_cast(float, (__builtin_bit_cast(unsigned, shifted) + 127u) << 23);
    float series = multiply_add(r, 1.0f / 5040, 1.0f / 720);
    series = multiply_add(r, series, 1.0f / 120);
    series = multiply_add(r, series, 1.0f / 24);
    series = multiply_add(r, series, 1.0f / 6);
    series = multiply_add(r, series, 0.5f);
    return multiply_add(r * r, series, r);
}

/* Zero below exp(-60), since CPUs are slow on the denormal numbers that would follow from less. */
INLINE float exponential(float x) {
    float power, rest = exp_rest(clamp(x, -60, 88), &power);
    return x < -60 ? 0 : multiply_add(power, rest, power);
}

INLINE float hyperbolic_tangent(float x) {
    float power, rest = exp_rest(2 * clamp(x, -10, 10), &power);
    float less_one = multiply_add(power, rest, power - 1);
    return less_one / (less_one + 2);
}

/* Of a number from 1 up. */
INLINE float logarithm(float x) {
    int whole = (int)(__builtin_bit_cast(unsigned, x) - 0x3f3504f3u) >> 23; /* Those bits are sqrt(1/2). */
    float near_one = x * __builtin_bit_cast(float, (unsigned)(127 - whole) << 23);
    float s = (near_one - 1) / (near_one + 1), square = s * s;
    float series = 1 + square * (1.0f / 3 + square * (1.0f / 5 + square * (1.0f / 7 + square * (1.0f / 9))));
    return whole * 0.693147181f + 2 * s * series;
}
