/* Top-k routing, and the norm of a router's input or of any other stage of a block. */
#include "common/core/routing.h"
#include "common/base/check.h"
#include "common/operators/rows.h"

#include <inttypes.h>

static moe4_status check_groups(const moe4_call *call) {
    int64_t experts = call->dims[MOE4_DIM_EXPERTS];
    int64_t groups = (int64_t)call->settings[MOE4_SETTING_GROUPS];
    int64_t top_groups = (int64_t)call->settings[MOE4_SETTING_TOP_GROUPS];
    MOE4_TRY(moe4_check_range("top_groups", top_groups, groups != 0, groups));
    if (groups == 0)
        return MOE4_OK;
    if (experts % groups != 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "groups is %" PRId64 ", which does not divide the %" PRId64 " experts",
                         groups, experts);
    if (groups == experts && top_groups < groups)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "groups is %" PRId64 ", but a group's score needs two experts", groups);
    int64_t left = experts / groups * top_groups;
    if (call->dims[MOE4_DIM_TOP_K] > left)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "top_k is %" PRId64 ", but top_groups leaves only %" PRId64 " experts",
                         call->dims[MOE4_DIM_TOP_K], left);
    return MOE4_OK;
}

/* clang-format off */
#define EXPERT_VECTOR MOE4_SHAPE(MOE4_F32, DIM_E), .is_optional = true

const moe4_operator moe4_top_k_row = {
    .name = "top_k", .check = check_groups,
    .sizes = {MOE4_TOKENS("tokens"), MOE4_TOP_K_OF_EXPERTS("top_k"), MOE4_EXPERTS("experts")},
    .settings = {
        MOE4_CHOICE(DTYPE, "dtype", MOE4_F32, MOE4_F16, MOE4_BF16),
        MOE4_CHOICE(SCORING, "scoring", MOE4_SCORING_SOFTMAX, MOE4_SCORING_TOP_SOFTMAX,
                    MOE4_SCORING_SIGMOID, MOE4_SCORING_SQRT_SOFTPLUS),
        MOE4_CHOICE(NORMALIZE, "normalize", 1, 0),
        MOE4_REAL(SCALE, "scale", -FLT_MAX, FLT_MAX, 1, 2.5),
        /* No other values suit every size. */
        MOE4_REAL(GROUPS, "groups", 0, MOE4_MAX_EXPERTS, 0),
        MOE4_REAL(TOP_GROUPS, "top_groups", 0, MOE4_MAX_EXPERTS, 0),
        MOE4_SWITCH(GROUPS_BY_BEST, "groups_by_best"),
        MOE4_SWITCH(BIAS_ON_LOGITS, "bias_on_logits"),
        MOE4_REAL_OPTION(LOGIT_CAP, "logit_cap", FLT_MAX, 3),
        MOE4_REAL_OPTION(SUM_EPSILON, "sum_epsilon", FLT_MAX, 0x1p-10),
    },
    .operands = {
        [MOE4_TOP_K_LOGITS] = {MOE4_INPUT("logits", LOGITS), MOE4_SHAPE_IN_SET_DTYPE(DIM_T, DIM_E),
                               .alignment = MOE4_ALIGN_ELEMENT},
        [MOE4_TOP_K_SELECTION_BIAS] = {MOE4_INPUT("selection_bias", VALUES), EXPERT_VECTOR},
        [MOE4_TOP_K_EXPERT_SCALES] = {MOE4_INPUT("expert_scales", VALUES), EXPERT_VECTOR},
        [MOE4_TOP_K_IDS] = {MOE4_OUTPUT("ids"), MOE4_SHAPE(MOE4_I32, DIM_T, DIM_K)},
        [MOE4_TOP_K_WEIGHTS] = {MOE4_OUTPUT("weights"), MOE4_SHAPE(MOE4_F32, DIM_T, DIM_K)},
    },
};

const moe4_operator moe4_router_norm_row = {
    .name = "router_norm",
    .sizes = {MOE4_TOKENS("tokens"), MOE4_HIDDEN("hidden", 16)},
    .settings = {MOE4_REAL(EPSILON, "epsilon", 0, FLT_MAX, 0x1p-20, 0),
                 MOE4_SWITCH(SCALES_FIRST, "scales_first")},
    .operands = {
        [MOE4_ROUTER_NORM_X] = {MOE4_INPUT("x", VALUES), MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_H)},
        [MOE4_ROUTER_NORM_WEIGHTS] = {MOE4_INPUT("weights", VALUES), MOE4_SHAPE(MOE4_F32, DIM_H)},
        [MOE4_ROUTER_NORM_Y] = {MOE4_OUTPUT("y"), MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_H)},
    },
};
/* clang-format on */

moe4_call moe4_top_k_call(const moe4_top_k_args *args) {
    return (moe4_call){
        .op = MOE4_OP_TOP_K,
        .dims = {args->tokens, args->top_k, args->experts},
        .settings = {[MOE4_SETTING_DTYPE] = args->dtype,
                     [MOE4_SETTING_SCORING] = args->scoring,
                     [MOE4_SETTING_NORMALIZE] = args->normalize != 0,
                     [MOE4_SETTING_SCALE] = args->scale != 0 ? (double)args->scale : 1,
                     [MOE4_SETTING_GROUPS] = args->groups,
                     [MOE4_SETTING_TOP_GROUPS] = args->top_groups,
                     [MOE4_SETTING_GROUPS_BY_BEST] = args->groups_by_best != 0,
                     [MOE4_SETTING_BIAS_ON_LOGITS] = args->bias_on_logits != 0,
                     [MOE4_SETTING_LOGIT_CAP] = (double)args->logit_cap,
                     [MOE4_SETTING_SUM_EPSILON] = (double)args->sum_epsilon},
        .tensors = {[MOE4_TOP_K_LOGITS] = (void *)args->logits,
                    [MOE4_TOP_K_SELECTION_BIAS] = (void *)args->selection_bias,
                    [MOE4_TOP_K_EXPERT_SCALES] = (void *)args->expert_scales,
                    [MOE4_TOP_K_IDS] = args->ids,
                    [MOE4_TOP_K_WEIGHTS] = args->weights},
        .stream = args->stream};
}

static moe4_routing_rule rule_of(const moe4_call *call) {
    const double *settings = call->settings;
    int32_t groups = (int32_t)settings[MOE4_SETTING_GROUPS];
    int32_t top_groups = (int32_t)settings[MOE4_SETTING_TOP_GROUPS];
    moe4_scoring scoring = (moe4_scoring)settings[MOE4_SETTING_SCORING];
    float epsilon = (float)settings[MOE4_SETTING_SUM_EPSILON];
    bool is_softmax = scoring == MOE4_SCORING_SOFTMAX || scoring == MOE4_SCORING_TOP_SOFTMAX;
    return (moe4_routing_rule){.scoring = scoring,
                               .experts = (int32_t)call->dims[MOE4_DIM_EXPERTS],
                               .top_k = (int32_t)call->dims[MOE4_DIM_TOP_K],
                               .groups = top_groups < groups ? groups : 0,
                               .top_groups = top_groups,
                               .scale = (float)settings[MOE4_SETTING_SCALE],
                               .logit_cap = (float)settings[MOE4_SETTING_LOGIT_CAP],
                               .sum_epsilon = is_softmax || epsilon == 0 ? 1e-20f : epsilon,
                               .normalize = settings[MOE4_SETTING_NORMALIZE] != 0,
                               .has_bias = call->tensors[MOE4_TOP_K_SELECTION_BIAS] != NULL,
                               .bias_on_logits = settings[MOE4_SETTING_BIAS_ON_LOGITS] != 0,
                               .groups_by_best = settings[MOE4_SETTING_GROUPS_BY_BEST] != 0};
}

moe4_routing moe4_routing_of(const moe4_call *call) {
    return (moe4_routing){.rule = rule_of(call),
                          .tokens = (int32_t)call->dims[MOE4_DIM_TOKENS],
                          .dtype = (moe4_dtype)call->settings[MOE4_SETTING_DTYPE],
                          .logits = call->tensors[MOE4_TOP_K_LOGITS],
                          .selection_bias = call->tensors[MOE4_TOP_K_SELECTION_BIAS],
                          .expert_scales = call->tensors[MOE4_TOP_K_EXPERT_SCALES],
                          .ids = call->tensors[MOE4_TOP_K_IDS],
                          .weights = call->tensors[MOE4_TOP_K_WEIGHTS],
                          .table = call->table};
}
