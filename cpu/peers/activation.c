/* From g and u to h. The clamps are CUDA's, which drop a NaN. */
#include "cpu/peers/peer.h"
#include "cpu/reference.h"

#include <math.h>

static const char *const formulas[] = {
    [MOE4_CURVE_SILU] = "a = g / (1 + expf(-alpha g))",
    [MOE4_CURVE_SILU_BY_SIGMOID] = "a = g * (1 / (1 + expf(-alpha g)))",
    [MOE4_CURVE_DIVISOR] = "a = 1 + expf(-alpha g)",
    [MOE4_CURVE_TRITON_SILU] = "a = g / (1 + exp(-alpha g)), approximately",
    [MOE4_CURVE_TRITON_SILU_BY_SIGMOID] = "a = g * sigmoid(alpha g), approximately",
    [MOE4_CURVE_HUMMING_SILU] = "a = g / (1 + exp(-alpha g)), approximately",
    [MOE4_CURVE_TORCH_SWIGLU] = "a = g * bf16(sigmoid(bf16(alpha g)))",
    [MOE4_CURVE_GELU] = "a = g / 2 * (1 + erff(g / sqrt(2)))",
    [MOE4_CURVE_GELU_TANH] = "a = gelu_tanh(g)",
    [MOE4_CURVE_HUMMING_GELU_TANH] = "a = gelu_tanh(g)",
    [MOE4_CURVE_RELU2] = "v = max(u, 0)^2",
};

static moe4_tracked rounded_if(bool rounds, const moe4_listener *listener, const char *formula,
                               moe4_tracked v) {
    return rounds ? moe4_tell_bf16(listener, formula, v.value, v.exact) : v;
}

static double exact_curve(const moe4_peer_call *call, float g) {
    const moe4_layer *layer = call->layer;
    double alpha = moe4_constants_of(layer->activation, layer->constants).alpha;
    double divisor = 1 + exp(-alpha * g);
    if (call->activation.curve == MOE4_CURVE_DIVISOR)
        return divisor;
    return moe4_activation_needs_gate(layer->activation) ? g / divisor
                                                         : moe4_reference_activation(layer, g, 1);
}

/* The limit is a bf16, and so the result is one. */
static float clamp_gate(const moe4_layer *layer, float g, const moe4_listener *listener) {
    float limit = layer->gating.limit;
    if (!moe4_activation_needs_gate(layer->activation) || !isfinite(limit))
        return g;
    return moe4_tell_f32(listener, "g = min(g, limit)", fminf(g, limit), fminf(g, limit)).value;
}

static moe4_tracked gate_factor(const moe4_peer_call *call, float g,
                                const moe4_listener *listener) {
    const moe4_layer *layer = call->layer;
    const moe4_gating *gating = &layer->gating;
    moe4_curve curve = call->activation.curve;
    bool is_steep = layer->activation == MOE4_ACTIVATION_CLAMPED_SWIGLU;
    moe4_tracked a = moe4_tell_f32(listener, formulas[curve],
                                   moe4_curve_at(curve, is_steep, moe4_f32_to_bf16(g)),
                                   listener ? exact_curve(call, g) : 0);
    if (isfinite(gating->late_limit))
        a = moe4_tell_f32(listener, "a = min(a, limit)", fminf(a.value, gating->late_limit),
                          fmin(a.exact, gating->late_limit));
    return rounded_if(call->activation.roundings & MOE4_ROUNDS_CURVE, listener, "a = bf16(a)", a);
}

static moe4_tracked up_factor(const moe4_peer_call *call, float u, const moe4_listener *listener) {
    const moe4_gating *gating = &call->layer->gating;
    if (!moe4_activation_needs_gate(call->layer->activation))
        return (moe4_tracked){u, u};
    float bounded = fmaxf(fminf(u, gating->up_limit), -gating->up_limit);
    moe4_tracked b = moe4_tell_f32(
        listener, gating->offset != 0 ? "u = clamp(u, limit) + 1" : "u = clamp(u, limit)",
        bounded + gating->offset, (double)bounded + gating->offset);
    return rounded_if(call->activation.roundings & MOE4_ROUNDS_U, listener, "u = bf16(u)", b);
}

static moe4_tracked gated(const moe4_peer_call *call, float g, float u,
                          const moe4_listener *listener) {
    g = clamp_gate(call->layer, g, listener);
    moe4_tracked a = gate_factor(call, g, listener), b = up_factor(call, u, listener);
    if (call->activation.curve != MOE4_CURVE_DIVISOR)
        return moe4_tell_f32(listener, "v = a * u", a.value * b.value, a.exact * b.exact);
    b = moe4_tell_f32(listener, "v = u * g", b.value * g, b.exact * g);
    return moe4_tell_f32(listener, "v = v / a", b.value / a.value, b.exact / a.exact);
}

static void tell_constants(const moe4_layer *layer, const moe4_listener *listener) {
    moe4_constants constants = moe4_constants_of(layer->activation, layer->constants);
    bool is_clamped = moe4_activation_needs_gate(layer->activation);
    if (is_clamped)
        moe4_tell_operand(listener, "limit", constants.limit);
    if (is_clamped || layer->activation == MOE4_ACTIVATION_SILU)
        moe4_tell_operand(listener, "alpha", constants.alpha);
}

float moe4_peer_activate(const moe4_peer_call *call, uint16_t g, uint16_t u,
                         const moe4_listener *listener) {
    const moe4_layer *layer = call->layer;
    moe4_tracked h;
    if (layer->has_gate)
        moe4_tell_operand(listener, "g", moe4_bf16_to_f32(g));
    float up = moe4_tell_operand(listener, "u", moe4_bf16_to_f32(u));
    if (listener)
        tell_constants(layer, listener);
    if (layer->has_gate) {
        h = gated(call, moe4_bf16_to_f32(g), up, listener);
    } else {
        h = moe4_tell_f32(listener, formulas[call->activation.curve],
                          moe4_curve_at(call->activation.curve, false, u),
                          listener ? moe4_reference_activation(layer, 0, up) : 0);
    }
    bool rounds = call->activation.roundings & MOE4_ROUNDS_H;
    moe4_tracked stored =
        moe4_tell_bf16(listener, rounds ? "h = bf16(v)" : "h = bf16(v), for the trace; v goes on",
                       h.value, h.exact);
    return rounds ? stored.value : h.value;
}
