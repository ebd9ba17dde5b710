/* One element of a block's output, or of a stage, taken apart. */
#ifndef MOE4_CLI_EXPLAIN_EXPLANATION_H
#define MOE4_CLI_EXPLAIN_EXPLANATION_H

#include "cli/io/elements.h"
#include "cli/run/call.h"
#include "cpu/marlin/product.h"
#include "cpu/sums.h"

enum { MOE4_NO_INDEX = MOE4_NO_LANE, MOE4_FORMULA_SIZE = 80, MOE4_MOST_OPERANDS_SHOWN = 6 };

/* One column of a sum. What a format or a recipe lacks is MOE4_NO_INDEX or 0. */
typedef struct moe4_product {
    int weight_code, input_code;
    float weight_scale, weight_offset, input_scale; /* of the columns that share a scale */
    float weight, input;                            /* the operands */
    float source;                                   /* the input before it was quantized */
    double exact_weight;                            /* the operand before it was rounded */
    double factor; /* of its chain, where that is promoted; else 1 */
} moe4_product;

typedef struct moe4_sum_step {
    moe4_rounding taken;
    double exact;    /* with no rounding so far */
    double rounding; /* what this step alone changed */
} moe4_sum_step;

typedef struct moe4_sum {
    moe4_sum_rule rule;
    moe4_rule_traits traits;
    moe4_format format;
    int64_t columns, step_count; /* 0 in a part that has no sum */
    moe4_product *products;
    moe4_sum_step *steps;
    int64_t largest; /* the column of the largest product */
    float row_scale; /* 0 unless the weights are folded */
    moe4_promotion promotion;
    moe4_marlin_product marlin; /* of a sum by warps */
    int32_t row_block;
} moe4_sum;

typedef struct moe4_operation {
    char formula[MOE4_FORMULA_SIZE];
    moe4_dtype dtype;
    uint32_t bits;
    double exact; /* from the part's operands, with no rounding */
} moe4_operation;

typedef struct moe4_named_value {
    const char *name;
    float value;
} moe4_named_value;

/* How one element of one stage came about: perhaps a sum, and then operations. */
typedef struct moe4_part {
    const char *stage;
    int slot, expert;
    int64_t channel;
    moe4_named_value operands[MOE4_MOST_OPERANDS_SHOWN];
    int operand_count, operation_count;
    moe4_sum sum;
    bool is_requantized; /* the sum's weights are not the stored ones */
    moe4_operation operations[MOE4_MAX_TOP_K + 8];
    bool has_reference;
    double reference; /* the element in the float64 layer, which rounds nothing from x on */
} moe4_part;

typedef struct moe4_explained_route {
    int32_t expert;
    bool is_skipped;
    float weight, logit;
    double exact_weight; /* from the logits; without a router there are neither */
} moe4_explained_route;

/* One that is zeroed, or that a failure left, may be freed. */
typedef struct moe4_explanation {
    bool has_router;
    int top_k;
    moe4_explained_route routes[MOE4_MAX_TOP_K];
    moe4_explained_route runner_up; /* the expert not chosen that has the highest logit, if any */
    moe4_part *parts;               /* the element itself, and then what it was made of */
    int part_count;
    bool disagrees; /* the failure is that the replay and the oracle gave different bits */
} moe4_explanation;

typedef struct moe4_element {
    const char *stage;
    int64_t slot, channel; /* MOE4_NO_INDEX where the stage has no such axis */
} moe4_element;

/* The result borrows the input's memory. */
moe4_input moe4_one_token(const moe4_input *input, int64_t token);

/* `layer` is on the CPU, and `trace` is what moe4_run_block made of `input`. Every value that is
 * replayed must have the bits that the oracle gave it. */
moe4_status moe4_explain(const moe4_layer *layer, const moe4_input *input, int64_t token,
                         const moe4_block_outputs *trace, moe4_element element,
                         moe4_explanation *explanation);

void moe4_explanation_free(moe4_explanation *explanation);

/* ---- For a terminal and for a program ---- */

typedef enum moe4_detail {
    MOE4_SOME_STEPS, /* the ends of each sum, its largest product and its largest rounding */
    MOE4_ALL_STEPS,
    MOE4_ALL_PRODUCTS
} moe4_detail;

void moe4_explanation_print(const moe4_explanation *explanation, moe4_detail detail);

/* {"routes", "runner_up", "parts"}, always with every step. NULL if memory runs out. */
json_t *moe4_explanation_to_json(const moe4_explanation *explanation, moe4_detail detail);

#endif
