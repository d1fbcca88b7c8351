/* From stacks of byte planes to scaled floats, with each pixel's planes and channels side by side. */

#include "numbers.h"

typedef unsigned char byte;
typedef byte four_bytes __attribute__((vector_size(4), aligned(1)));
typedef float four __attribute__((vector_size(16), aligned(4)));

INLINE void weave(const byte *restrict from, float *restrict to, i64 planes, i64 pixels, i64 channels, float scale) {
    for (i64 i = 0; i < pixels; i++)
        for (i64 plane = 0; plane < planes; plane++)
            for (i64 j = 0; j < channels; j++)
                to[(i * planes + plane) * channels + j] = from[(plane * pixels + i) * channels + j] * scale;
}

/* Four numbers at a time, of which the next write replaces the last. */
static void weave_colours(const byte *restrict from, float *restrict to, i64 planes, i64 pixels, float scale) {
    for (i64 i = 0; i < pixels - 1; i++)
        for (i64 plane = 0; plane < planes; plane++)
            *(four *)(to + (i * planes + plane) * 3) =
                __builtin_convertvector(*(const four_bytes *)(from + (plane * pixels + i) * 3), four) * scale;
    for (i64 j = 0; j < 3 * planes; j++)
        to[(pixels - 1) * planes * 3 + j] = from[(j / 3 * pixels + pixels - 1) * 3 + j % 3] * scale;
}

EXPORTED void pictures(
    const byte *from, i64 step, float *to, i64 count, i64 planes, i64 pixels, i64 channels, float scale
) {
    for (; count--; from += step, to += planes * pixels * channels)
        if (planes == 1) weave(from, to, 1, pixels * channels, 1, scale);
        else if (planes == 4 && channels == 1) weave(from, to, 4, pixels, 1, scale);
        else if (channels == 3) weave_colours(from, to, planes, pixels, scale);
        else weave(from, to, planes, pixels, channels, scale);
}
