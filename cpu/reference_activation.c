/* The activations in float64, by libm. */
#include "cpu/reference.h"

#include <math.h>

/* These clamp by comparisons, which pass a NaN on. */
static double at_most(double x, double limit) {
    return x > limit ? limit : x;
}

static double within(double x, double limit) {
    return fabs(x) > limit ? copysign(limit, x) : x;
}

static double soft_cap(double x, double cap) {
    return isinf(cap) ? x : cap * tanh(x / cap);
}

double moe4_reference_activation(const moe4_layer *layer, double g, double u) {
    const double sqrt_2_over_pi = 0.79788456080286535588;
    moe4_constants constants = moe4_constants_of(layer->activation, layer->constants);
    double limit = (double)constants.limit, up_limit = (double)constants.up_limit;
    double alpha = constants.alpha == 1.702f ? 1.702 : (double)constants.alpha;
    double x = layer->has_gate ? g : u;
    double factor = layer->has_gate ? u : 1;
    switch (layer->activation) {
    case MOE4_ACTIVATION_SILU:
        return x / (1 + exp(-x)) * factor;
    case MOE4_ACTIVATION_GELU_TANH: /* 1 + tanh(z) is 2 / (1 + e^-2z), which does not cancel */
        return x / (1 + exp(-2 * sqrt_2_over_pi * (x + 0.044715 * x * x * x))) * factor;
    case MOE4_ACTIVATION_RELU2:
        return (x < 0 ? 0 : x * x) * factor;
    case MOE4_ACTIVATION_GELU:
        return x / 2 * erfc(-x / sqrt(2)) * factor;
    case MOE4_ACTIVATION_CLAMPED_SWIGLU:
    case MOE4_ACTIVATION_CLAMPED_SILU:
        g = at_most(g, limit);
        return g / (1 + exp(-alpha * g)) * (within(u, up_limit) + (double)constants.offset);
    case MOE4_ACTIVATION_SILU_THEN_CLAMP:
        return at_most(g / (1 + exp(-alpha * g)), limit) * within(u, up_limit);
    case MOE4_ACTIVATION_SOFT_CAPPED_SILU:
        return soft_cap(g, limit) / (1 + exp(-alpha * g)) * soft_cap(u, up_limit);
    }
    return (double)NAN;
}
