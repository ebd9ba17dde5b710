/* The rules that a recipe chooses from. No switch on a rule has a default, so the compiler names
 * every place that a new one needs. */
#ifndef MOE4_TABLES_RULES_H
#define MOE4_TABLES_RULES_H

#include <stdbool.h>

typedef enum moe4_input_rule {
    MOE4_INPUT_BF16,
    MOE4_INPUT_NVFP4, /* code * block scale, quantized with the expert's input scale */
    MOE4_INPUT_E4M3   /* segments, scaled as the bank says; see common/numeric/e4m3_quantize.h */
} moe4_input_rule;

/* In the sums by lanes, 32 lanes take runs of columns in turn, and a fixed tree adds the lanes. */
typedef enum moe4_sum_rule {
    MOE4_SUM_CHAIN,
    MOE4_SUM_LANES_2,      /* an fmaf for each column, on bf16 inputs and weights that hold alpha */
    MOE4_SUM_LANES_16,     /* an fmaf for each block's exact sum, on NVFP4 inputs */
    MOE4_SUM_SPLIT_CHAINS, /* of f32 weights; see common/numeric/split.h */
    MOE4_SUM_FP4_UNIT,     /* a chain of Blackwell's FP4 steps, on NVFP4 inputs */
    MOE4_SUM_WARPS,        /* Marlin's; see cpu/marlin/product.h */
    MOE4_SUM_PROMOTED /* a chain of FP8 steps and then an fmaf for each segment, on E4M3 inputs */
} moe4_sum_rule;

typedef enum moe4_scale_rule {
    MOE4_SCALE_AFTER_SUM,      /* sum * alpha, or fmaf(sum, alpha, bias) */
    MOE4_SCALE_AFTER_ROUNDING, /* the same, of the sum rounded to bf16 */
    MOE4_SCALE_IN_WEIGHTS      /* a weight is code * (scale * alpha); then sum, or sum + bias */
} moe4_scale_rule;

typedef enum moe4_round_rule { MOE4_ROUND_BF16, MOE4_ROUND_NONE } moe4_round_rule;

typedef struct moe4_projection_recipe {
    moe4_input_rule input;
    moe4_sum_rule sum;
    moe4_scale_rule scale;
    moe4_round_rule round;
} moe4_projection_recipe;

/* What the four rules of a projection amount to. Code outside the arithmetic asks only this. */
typedef struct moe4_rule_traits {
    const char *input_name, *sum_name, *scale_name, *round_name;
    bool quantizes_input;      /* so it has a stage for that */
    bool input_scale_in_alpha; /* each expert's, which it therefore needs */
    bool has_segments;         /* of E4M3 inputs, which gate and up share, and of E4M3 operands */
    bool rounds_sum;           /* to bf16, before alpha */
    bool alpha_in_weights;
    bool rounds_result; /* to bf16; or else it goes on in f32 */
} moe4_rule_traits;

moe4_rule_traits moe4_traits_of(const moe4_projection_recipe *recipe);

#endif
