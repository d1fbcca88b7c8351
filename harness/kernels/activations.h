/* Activations and their backward passes, in place: as kernels of their own, or at the end of a product. */

#pragma once

#include "numbers.h"

/* In the order of `Activation` in program.py. */
enum activation { NO_ACTIVATION, RELU, TANH, RELU_BACKWARD, TANH_BACKWARD };

/* A backward pass takes the gradients as `x`, and needs the activation's own `outputs`.
   Adding zero keeps the compiler from a masked store, which takes AMD's CPUs five times as long. */
INLINE void activate(i64 activation, float *restrict x, const float *restrict outputs, i64 count) {
    switch (activation) {
    case RELU:
        for (i64 i = 0; i < count; i++) x[i] = (x[i] < 0 ? 0 : x[i]) + 0.0f;
        return;
    case TANH:
#pragma clang loop interleave_count(4)
        for (i64 i = 0; i < count; i++) x[i] = hyperbolic_tangent(x[i]);
        return;
    case RELU_BACKWARD:
        for (i64 i = 0; i < count; i++) x[i] = (outputs[i] <= 0 ? 0 : x[i]) + 0.0f;
        return;
    case TANH_BACKWARD:
        for (i64 i = 0; i < count; i++) x[i] *= 1 - outputs[i] * outputs[i];
    }
}
