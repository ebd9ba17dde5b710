/* What a correct kernel may make of the inputs of its projections. */
#ifndef MOE4_JUDGE_ARITHMETIC_H
#define MOE4_JUDGE_ARITHMETIC_H

#include <stdbool.h>

/* How a block's unit, the value of the code 1, follows from its largest magnitude. */
typedef enum moe4_block_rule {
    MOE4_RULE_16_BIT, /* nothing is quantized */
    MOE4_RULE_NVFP4,
    MOE4_RULE_NVFP4_IN_BF16, /* llm-compressor rounds a sixth of that magnitude to bf16 */
    MOE4_RULE_FOUR_OVER_SIX, /* it goes to the code 4 where that has the smaller squared error */
    MOE4_RULE_MX_DOWN,       /* a power of two for 32 values, as the specification rounds it */
    MOE4_RULE_MX_UP,         /* the least one under which nothing saturates */
    MOE4_RULE_MX_NEAREST,    /* that of the magnitude rounded to E2M1's precision */
    MOE4_RULE_ANY,           /* four bits, known only by the size of their noise */
    MOE4_RULE_E4M3,          /* that magnitude is the largest code; so too in INT8 */
    MOE4_RULE_E4M3_IN_BF16,  /* llm-compressor rounds the unit and each quotient to bf16 */
    MOE4_RULE_E4M3_POWER_OF_TWO,
    MOE4_RULE_INT8,
    MOE4_RULE_COUNT
} moe4_block_rule;

/* Where NVFP4's global scale comes from, or the unit of eight bits. */
typedef enum moe4_scale_source {
    MOE4_SCALE_NONE,
    MOE4_SCALE_OWN,     /* the checkpoint's, of that expert */
    MOE4_SCALE_LARGEST, /* the checkpoint's largest */
    MOE4_SCALE_BATCH,   /* the largest magnitude of all the rows */
    MOE4_SCALE_EXPERT,  /* that of the expert's rows */
    MOE4_SCALE_TOKEN,   /* that of the row */
    MOE4_SCALE_GROUP,   /* that of some of its columns */
    MOE4_SCALE_COUNT
} moe4_scale_source;

/* An input that bf16 does not hold takes other codes if it is rounded first. */
typedef enum moe4_input_rounding {
    MOE4_ROUNDS_NOTHING,
    MOE4_ROUNDS_X,
    MOE4_ROUNDS_ROUTER, /* x, and the logit and the sigmoid of a weight that multiplies it */
    /* Of a norm before the experts, whose input and result MOE4_ROUNDS_X rounds. */
    MOE4_ROUNDS_NORM_INPUT, /* alone, as when the norm is fused with the quantizer */
    MOE4_ROUNDS_NORM_STEPS, /* its first product too, as transformers does */
    MOE4_ROUNDING_COUNT
} moe4_input_rounding;

/* Zeroed, it has 16 bits. */
typedef struct moe4_arithmetic {
    moe4_block_rule rule;
    moe4_scale_source source;
    float least_scale; /* of a block; with 0, a tiny block becomes zeros */
    bool weighs_h;     /* the routing weight multiplies h before that is quantized */
    int group;         /* the columns of MOE4_SCALE_GROUP */
    bool requantizes;  /* FP8 weights, as vLLM: blocks to powers of two, tensors to one scale */
    moe4_input_rounding rounds;
    const struct moe4_arithmetic
        *shared; /* a row of a table, for the shared expert; NULL: 16 bits */
} moe4_arithmetic;

static inline int moe4_bits_of(const moe4_arithmetic *arithmetic) {
    return arithmetic->rule == MOE4_RULE_16_BIT ? 16 : arithmetic->rule > MOE4_RULE_ANY ? 8 : 4;
}

static inline bool moe4_rounds_x(const moe4_arithmetic *arithmetic) {
    return arithmetic->rounds && arithmetic->rounds != MOE4_ROUNDS_NORM_INPUT;
}

/* Whether the codes of h are emulated too, and their ties settled. */
static inline bool moe4_is_emulated(const moe4_arithmetic *arithmetic) {
    return moe4_bits_of(arithmetic) == 4 && arithmetic->rule != MOE4_RULE_ANY;
}

/* A scale from many rows is known only once their h is, and their ties of x are settled. */
static inline bool moe4_needs_peaks(const moe4_arithmetic *arithmetic) {
    return arithmetic->source == MOE4_SCALE_BATCH || arithmetic->source == MOE4_SCALE_EXPERT;
}

static inline bool moe4_same_arithmetic(moe4_arithmetic a, moe4_arithmetic b) {
    return a.rule == b.rule && a.source == b.source && a.least_scale == b.least_scale &&
           a.weighs_h == b.weighs_h && a.group == b.group && a.requantizes == b.requantizes &&
           a.shared == b.shared && a.rounds == b.rounds;
}

#endif
