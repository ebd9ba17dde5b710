/* The arithmetic of routing: the order of scores, the scores, and the weights of the chosen.
 * Every sum is lanes(1): term i joins lane i % 32 in ascending order, and the lanes' tree ends it.
 */
#ifndef MOE4_NUMERIC_ROUTING_H
#define MOE4_NUMERIC_ROUTING_H

#include "common/numeric/activation.h"

#include <stdbool.h>

/* ---- Keys: unsigned integers in the order of the values ---- */

#define MOE4_KEY_NONE 0u /* below -Inf: an expert that is taken, or outside the chosen groups */
#define MOE4_KEY_NAN 0xffffffffu

/* -0 has the key of +0, and every NaN the highest. */
MOE4_INLINE uint32_t moe4_key_of(float value) {
    uint32_t bits = moe4_f32_bits(value);
    if (moe4_f32_is_nan(value))
        return MOE4_KEY_NAN;
    return bits > MOE4_F32_SIGN ? ~bits : bits | MOE4_F32_SIGN;
}

MOE4_INLINE float moe4_key_value(uint32_t key) {
    return moe4_f32_from_bits(key & MOE4_F32_SIGN ? key ^ MOE4_F32_SIGN : ~key);
}

/* ---- Scores ---- */

/* e^x for an x of at most 0, within 2^-23 of it; 0 below -87, near where normal numbers end. */
MOE4_INLINE float moe4_exp(float x) {
    const float round_to_integer = 0x1.8p23f;
    float shifted = fmaf(x, 0x1.715476p+0f, round_to_integer);
    float n = shifted - round_to_integer;
    float r = fmaf(n, 0x1.05c61p-29f, fmaf(n, -0x1.62e43p-1f, x)); /* x - n ln 2 */

    float p = fmaf(1.0f / 5040, r, 1.0f / 720);
    p = fmaf(p, r, 1.0f / 120);
    p = fmaf(p, r, 1.0f / 24);
    p = fmaf(p, r, 1.0f / 6);
    p = fmaf(p, r, 0.5f);
    p = fmaf(p, r, 1.0f);
    p = fmaf(p, r, 1.0f);
    float whole = moe4_f32_from_bits((moe4_f32_bits(shifted) << 23) + 0x3f800000u);
    return x < -87.0f ? 0.0f : p * whole;
}

/* sqrt(log(1 + e^x)), within 2^-22 of it; 0 below -87. With e = e^-|x|, the logarithm is
 * max(x, 0) + 2 atanh(e / (2 + e)), whose series converges fast. */
MOE4_OUT_OF_LINE float moe4_sqrt_softplus(float x) {
    float e = moe4_exp(-fabsf(x));
    float twice = e / fmaf(0.5f, e, 1.0f), s = 0.25f * twice * twice;
    float p = fmaf(1.0f / 13, s, 1.0f / 11);
    p = fmaf(p, s, 1.0f / 9);
    p = fmaf(p, s, 1.0f / 7);
    p = fmaf(p, s, 1.0f / 5);
    p = fmaf(p, s, 1.0f / 3);
    return sqrtf(fmaf(twice, fmaf(p, s, 1.0f), x > 0.0f ? x : 0.0f));
}

/* cap * tanh(x / cap), within 2^-21 of it. Near 0, where 1 - e^-2z cancels, it takes Lambert's
 * continued fraction. */
MOE4_OUT_OF_LINE float moe4_cap_logit(float x, float cap) {
    float z = fabsf(x) / cap, s = z * z;
    if (z < 0.5f)
        return x * (fmaf(s + 105.0f, s, 945.0f) / fmaf(fmaf(15.0f, s, 420.0f), s, 945.0f));
    float e = moe4_exp(-2.0f * z);
    return (x < 0.0f ? -cap : cap) * ((1.0f - e) / (1.0f + e));
}

/* A checked moe4_router's options. */
typedef struct moe4_routing_rule {
    moe4_scoring scoring;
    int32_t experts;
    int32_t top_k;
    int32_t groups; /* 0 if all the groups are kept */
    int32_t top_groups;
    float scale;
    float logit_cap;   /* 0: none */
    float sum_epsilon; /* never 0 */
    bool normalize;
    bool has_bias;
    bool bias_on_logits;
    bool groups_by_best;
} moe4_routing_rule;

/* The logit as every function below takes it. */
MOE4_INLINE float moe4_capped_logit(const moe4_routing_rule *rule, float logit) {
    return rule->logit_cap != 0.0f ? moe4_cap_logit(logit, rule->logit_cap) : logit;
}

/* What a token's softmax over all the experts needs. */
typedef struct moe4_softmax {
    float highest; /* logit */
    float total;   /* of e^(logit - highest) */
} moe4_softmax;

/* If so, the experts that were not chosen cancel out of the weights, and are left out. */
MOE4_INLINE bool moe4_weights_are_top_softmax(const moe4_routing_rule *rule) {
    return rule->scoring == MOE4_SCORING_TOP_SOFTMAX ||
           (rule->scoring == MOE4_SCORING_SOFTMAX && rule->normalize);
}

MOE4_INLINE bool moe4_needs_softmax(const moe4_routing_rule *rule) {
    return rule->scoring == MOE4_SCORING_SOFTMAX &&
           (!rule->normalize || rule->has_bias || rule->groups);
}

/* Under MOE4_SCORING_TOP_SOFTMAX nothing has a probability before the choice: it is the logit. */
MOE4_INLINE float moe4_score(const moe4_routing_rule *rule, moe4_softmax softmax, float logit) {
    if (rule->scoring == MOE4_SCORING_SOFTMAX)
        return moe4_exp(logit - softmax.highest) / softmax.total;
    /* Three tests for equality would become a jump table on the GPU, which is slower. */
    if (rule->scoring >= MOE4_SCORING_SQRT_SOFTPLUS)
        return moe4_sqrt_softplus(logit);
    return rule->scoring == MOE4_SCORING_SIGMOID ? moe4_sigmoid(logit) : logit;
}

MOE4_INLINE float moe4_biased(const moe4_routing_rule *rule, moe4_softmax softmax, float logit,
                              float bias) {
    return (rule->bias_on_logits ? logit : moe4_score(rule, softmax, logit)) + bias;
}

/* A group's key, from its two highest. An expert's key is that of moe4_biased, or
 * without a bias that of its logit, which still tells apart what the score has rounded together. */
MOE4_INLINE uint32_t moe4_group_key(const moe4_routing_rule *rule, moe4_softmax softmax,
                                    uint32_t best, uint32_t second) {
    if (rule->groups_by_best)
        return best;
    float a = moe4_key_value(best);
    float b = moe4_key_value(second);
    if (rule->has_bias)
        return moe4_key_of(a + b);
    return moe4_key_of(moe4_score(rule, softmax, a) + moe4_score(rule, softmax, b));
}

/* ---- Weights ---- */

/* A chosen expert's weight before any division. `highest` is the highest chosen logit. */
MOE4_INLINE float moe4_slot_term(const moe4_routing_rule *rule, moe4_softmax softmax, float highest,
                                 float logit) {
    return moe4_weights_are_top_softmax(rule) ? moe4_exp(logit - highest)
                                              : moe4_score(rule, softmax, logit);
}

/* Whether all the token's weights are NaN. `highest_key` is over all the experts. */
MOE4_INLINE bool moe4_token_is_nan(moe4_softmax softmax, uint32_t highest_key) {
    return highest_key == MOE4_KEY_NAN || moe4_f32_is_nan(softmax.total);
}

/* `total` is the sum of the token's terms. The epsilon keeps scores that are all 0 from giving
 * NaN. A softmax's is 10^-20, and is lost in its total, which is at least 1. */
MOE4_INLINE float moe4_slot_weight(const moe4_routing_rule *rule, bool token_is_nan, float term,
                                   float total, float expert_scale) {
    bool divides = rule->normalize || rule->scoring == MOE4_SCORING_TOP_SOFTMAX;
    float weight =
        (divides ? term / (total + rule->sum_epsilon) : term) * rule->scale * expert_scale;
    return token_is_nan || moe4_f32_is_nan(weight) ? moe4_f32_from_bits(MOE4_F32_NAN) : weight;
}

#endif
