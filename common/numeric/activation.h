/* The activations, from multiplications, additions and fmaf alone, so that every machine gives the
 * same bits. They have no division, whose slow path would put a branch in the GPU's epilogue.
 *
 * On every bf16 input the relative error is at most 2^-16 where the result is above 2^-40; in the
 * exact GELU it is 2^-15, and with soft caps 2^-12. A NaN or -Inf gives NaN, and +Inf gives +Inf,
 * as in PyTorch, unless a clamp or a cap bounds it. */
#ifndef MOE4_NUMERIC_ACTIVATION_H
#define MOE4_NUMERIC_ACTIVATION_H

#include "common/moe4.h"
#include "common/numeric/bits.h"

#include <math.h>
#include <stdbool.h>

/* 1 / d for d from 1 to 2^126: a guess good to 5%, a cubic step and a quadratic one. */
MOE4_INLINE float moe4_reciprocal(float d) {
    float r = moe4_f32_from_bits(0x7ef311c7u - moe4_f32_bits(d));
    float error = fmaf(-d, r, 1.0f);
    r = fmaf(r, fmaf(error, error, error), r);
    return fmaf(r, fmaf(-d, r, 1.0f), r);
}

/* 2^max(t, least) + addend, for a t below 127. A `least` of -127 stands for a power of 0. */
MOE4_INLINE float moe4_exp2_plus(float t, float least, float addend) {
    const float round_to_integer = 0x1.8p23f;
#ifdef __CUDA_ARCH__ /* one instruction fewer; what a NaN becomes is not used */
    float bounded = fmaxf(t, least);
#else
    float bounded = t < least ? least : t;
#endif
    float shifted = bounded + round_to_integer;
    float f = bounded - (shifted - round_to_integer);
    float whole = moe4_f32_from_bits((moe4_f32_bits(shifted) << 23) + 0x3f800000u);

    /* 2^f for f from -0.5 to 0.5: the minimax fit with p(0) = 1, good to 2^-23. */
    float p = fmaf(0x1.5bba14p-10f, f, 0x1.3cea88p-7f);
    p = fmaf(p, f, 0x1.c6b752p-5f);
    p = fmaf(p, f, 0x1.ebf9bcp-3f);
    p = fmaf(p, f, 0x1.62e42ap-1f);
    p = fmaf(p, f, 1.0f);
    return fmaf(p, whole, addend);
}

/* 1 / (1 + 2^t), and 0 for a t above 125 or NaN. */
MOE4_INLINE float moe4_logistic2(float t) {
    float r = moe4_reciprocal(moe4_exp2_plus(t, -126.0f, 1.0f));
    return t <= 125.0f ? r : 0.0f;
}

/* x / (1 + e^-x) */
MOE4_INLINE float moe4_silu(float x) {
    return x * moe4_logistic2(x * -0x1.715476p+0f);
}

/* x/2 * (1 + tanh(z)) = x / (1 + e^-2z), with z = sqrt(2/pi) * (x + 0.044715 x^3). The second form
 * does not cancel for negative x. */
MOE4_INLINE float moe4_gelu_tanh(float x) {
    return x * moe4_logistic2(x * fmaf(x * x, -0x1.a5a7dp-4f, -0x1.26aec2p+1f));
}

/* x * Phi(x). The polynomial is the minimax fit of log2 Phi(-|x|), and falls for ever. */
MOE4_INLINE float moe4_gelu(float x) {
    float a = fabsf(x);
    float t = fmaf(-0x1.8b9698p-20f, a, 0x1.c0fab8p-15f);
    t = fmaf(t, a, -0x1.c2c7dcp-11f);
    t = fmaf(t, a, 0x1.0cc3d8p-7f);
    t = fmaf(t, a, -0x1.b484eep-5f);
    t = fmaf(t, a, -0x1.d62e32p-2f);
    t = fmaf(t, a, -0x1.26a7c6p+0f);
    float tail = moe4_exp2_plus(fmaf(t, a, -1.0f), -127.0f, 0.0f);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}

MOE4_INLINE float moe4_sigmoid(float x) {
    return x != x ? x : moe4_logistic2(x * -0x1.715476p+0f);
}

/* The comparisons here and below pass a NaN on, which fmaxf and fminf would not. */
MOE4_INLINE float moe4_relu2(float x) {
    return x < 0.0f ? 0.0f : x * x;
}

/* Applies any activation that takes one value. */
MOE4_INLINE float moe4_activate(moe4_activation activation, float x) {
    if (activation == MOE4_ACTIVATION_SILU)
        return moe4_silu(x);
    if (activation == MOE4_ACTIVATION_GELU)
        return moe4_gelu(x);
    return activation == MOE4_ACTIVATION_GELU_TANH ? moe4_gelu_tanh(x) : moe4_relu2(x);
}

/* ---- The activations that need a gate. Limits are positive, and may be infinite. ---- */

/* An activation and its constants, as moe4_gating_of derives them. */
typedef struct moe4_gating {
    moe4_activation activation;
    float slope;               /* the sigmoid is 1 / (1 + 2^(slope * g)) */
    float limit, up_limit;     /* of g and u; under a soft cap, where its tanh is taken as 1 */
    float late_limit, offset;  /* of the clamped forms */
    float inverse, up_inverse; /* of the soft caps, times MOE4_TANH_SCALE */
    float least_g, most_g;     /* under a soft cap: where that power is 2^112 and 2^-112 */
} moe4_gating;

MOE4_INLINE float moe4_at_most(float x, float limit) {
#ifdef __CUDA_ARCH__
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
    return x;
#else
    return x > limit ? limit : x;
#endif
}

MOE4_INLINE float moe4_at_least(float x, float limit) {
#ifdef __CUDA_ARCH__
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
    return x;
#else
    return x < limit ? limit : x;
#endif
}

MOE4_INLINE float moe4_within(float x, float limit) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 860
    asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
    return x;
#else
    return x > limit ? limit : x < -limit ? -limit : x;
#endif
}

/* The three clamped activations are one form, so that kernels hold its code once. */
MOE4_INLINE float moe4_clamped(const moe4_gating *gating, float g, float u) {
    float gate = moe4_at_most(g, gating->limit);
    float factor = moe4_at_most(gate * moe4_logistic2(gate * gating->slope), gating->late_limit);
    return (moe4_within(u, gating->up_limit) + gating->offset) * factor;
}

/* ---- Soft caps. Three functions make one value, so each is a little coarser than those above,
 * and its square is completed: (a + b)^2 + c takes an instruction less than Horner's rule. ---- */

#define MOE4_TANH_END 5.0f
#define MOE4_TANH_SCALE 0x1.4a741cp-3f

typedef struct moe4_fraction {
    float above, below;
} moe4_fraction;

/* cap * tanh(x / cap) is 0.0525 times this, by the minimax fit up to MOE4_TANH_END. `below` is from
 * 0.05 to 1.1. An Inf under an infinite cap gives NaN. */
MOE4_INLINE moe4_fraction moe4_soft_cap(float x, float limit, float inverse) {
    float bounded = moe4_within(x, limit), z = bounded * inverse;
    float above = fmaf(z, z, 0x1.f91504p+0f), below = fmaf(z, z, 0x1.c24376p-2f);
    moe4_fraction capped = {bounded * fmaf(above, above, -0x1.7241f6p+1f),
                            fmaf(below, below, -0x1.2062a6p-3f)};
    return capped;
}

/* 2^(a * b) for a product within 125 of 0: the minimax cubic, good to 2^-13.7. */
MOE4_INLINE float moe4_coarse_exp2(float a, float b) {
    const float round_to_integer = 0x1.8p23f;
    float shifted = fmaf(a, b, round_to_integer), f = fmaf(a, b, round_to_integer - shifted);
    float p =
        fmaf(fmaf(fmaf(0x1.c3f76cp-5f, f, 0x1.f0de2p-3f), f, 0x1.62f31ap-1f), f, 0x1.fff692p-1f);
    return moe4_f32_from_bits((moe4_f32_bits(shifted) << 23) + moe4_f32_bits(p));
}

/* 0.0525^2 / d, for both caps: a guess and one cubic step, good to 2^-15. */
MOE4_INLINE float moe4_caps_reciprocal(float d) {
    float guess = moe4_f32_from_bits(0x7d88c652u - moe4_f32_bits(d));
    float error = fmaf(d, guess, -0x1.af2576p-3f);
    return guess * fmaf(error, error, 0x1.e2f3bcp-7f);
}

/* A very negative g, even -Inf, counts as `least_g`, whose factor is under 2^-95. */
MOE4_INLINE float moe4_soft_capped(const moe4_gating *gating, float g, float u) {
    float raised = moe4_at_least(g, gating->least_g);
    moe4_fraction gate = moe4_soft_cap(raised, gating->limit, gating->inverse);
    moe4_fraction up = moe4_soft_cap(u, gating->up_limit, gating->up_inverse);
    float power = moe4_coarse_exp2(moe4_at_most(raised, gating->most_g), gating->slope);
    float below = gate.below * up.below;
    return gate.above * moe4_caps_reciprocal(fmaf(below, power, below)) * up.above;
}

MOE4_INLINE bool moe4_activation_needs_gate(moe4_activation activation) {
    return activation >= MOE4_ACTIVATION_CLAMPED_SWIGLU && activation != MOE4_ACTIVATION_GELU;
}

/* h before its rounding, in a layer with a gate. `form` is the gating's activation, or any other
 * of the clamped ones for one of those: a kernel passes a constant. */
MOE4_INLINE float moe4_gated_as(moe4_activation form, const moe4_gating *gating, float g, float u) {
    if (!moe4_activation_needs_gate(form))
        return moe4_activate(form, g) * u;
    return form == MOE4_ACTIVATION_SOFT_CAPPED_SILU ? moe4_soft_capped(gating, g, u)
                                                    : moe4_clamped(gating, g, u);
}

MOE4_INLINE float moe4_gated(const moe4_gating *gating, float g, float u) {
    return moe4_gated_as(gating->activation, gating, g, u);
}

/* What a grouped GEMM makes of an f32 sum before it rounds it. */
MOE4_INLINE float moe4_gemm_activate(moe4_gemm_activation activation, float sum) {
    if (activation == MOE4_GEMM_IDENTITY)
        return sum;
    return activation == MOE4_GEMM_SILU ? moe4_silu(sum) : moe4_gelu_tanh(sum);
}

#endif
