/* The oracle of top-k routing, and of a block's norms. */
#include "common/core/routing.h"
#include "common/numeric/elements.h"
#include "common/numeric/rms_norm.h"
#include "cpu/device.h"

typedef struct token_state {
    const moe4_routing_rule *rule;
    float logits[MOE4_MAX_EXPERTS];
    uint32_t keys[MOE4_MAX_EXPERTS];
    moe4_softmax softmax;
} token_state;

/* The index of the highest key, and of equal ones the first. */
static int best_of(const uint32_t *keys, int count) {
    int best = 0;
    for (int i = 1; i < count; i++)
        if (keys[i] > keys[best])
            best = i;
    return best;
}

static int take_best(uint32_t *keys, int count) {
    int best = best_of(keys, count);
    keys[best] = MOE4_KEY_NONE;
    return best;
}

static float sum_by_lanes(const float *terms, int count) {
    float lanes[MOE4_LANES] = {0};
    for (int i = 0; i < count; i++)
        lanes[moe4_lane_of(i, 1)] += terms[i];
    return moe4_lanes_tree(lanes);
}

static void find_softmax(token_state *token) {
    float terms[MOE4_MAX_EXPERTS] = {0};
    int experts = token->rule->experts;
    token->softmax.highest = token->logits[best_of(token->keys, experts)];
    for (int expert = 0; expert < experts; expert++)
        terms[expert] = moe4_exp(token->logits[expert] - token->softmax.highest);
    token->softmax.total = sum_by_lanes(terms, experts);
}

static void keep_top_groups(token_state *token) {
    const moe4_routing_rule *rule = token->rule;
    uint32_t group_keys[MOE4_MAX_EXPERTS / 2] = {0};
    int size = rule->experts / rule->groups;
    for (int group = 0; group < rule->groups; group++) {
        uint32_t *keys = token->keys + (ptrdiff_t)group * size;
        int best = best_of(keys, size);
        uint32_t best_key = keys[best];
        keys[best] = MOE4_KEY_NONE;
        group_keys[group] =
            moe4_group_key(rule, token->softmax, best_key, keys[best_of(keys, size)]);
        keys[best] = best_key;
    }
    for (int kept = 0; kept < rule->top_groups; kept++)
        take_best(group_keys, rule->groups);
    for (int expert = 0; expert < rule->experts; expert++)
        if (group_keys[expert / size] != MOE4_KEY_NONE)
            token->keys[expert] = MOE4_KEY_NONE;
}

static void weigh(const token_state *token, const float *expert_scales, bool is_nan,
                  const int32_t *ids, float *weights) {
    const moe4_routing_rule *rule = token->rule;
    float highest = -INFINITY; /* if one is NaN, so are the weights */
    for (int slot = 0; slot < rule->top_k; slot++)
        highest = token->logits[ids[slot]] > highest ? token->logits[ids[slot]] : highest;
    for (int slot = 0; slot < rule->top_k; slot++)
        weights[slot] = moe4_slot_term(rule, token->softmax, highest, token->logits[ids[slot]]);
    float total = sum_by_lanes(weights, rule->top_k);
    for (int slot = 0; slot < rule->top_k; slot++)
        weights[slot] = moe4_slot_weight(rule, is_nan, weights[slot], total,
                                         expert_scales ? expert_scales[ids[slot]] : 1.0f);
}

static void route_token(const void *context, int64_t index) {
    const moe4_routing *routing = context;
    const moe4_routing_rule *rule = &routing->rule;
    token_state token = {.rule = rule};
    for (int expert = 0; expert < rule->experts; expert++) {
        token.logits[expert] =
            moe4_capped_logit(rule, moe4_load_element(routing->dtype, routing->logits,
                                                      index * rule->experts + expert));
        token.keys[expert] = moe4_key_of(token.logits[expert]);
    }
    if (moe4_needs_softmax(rule))
        find_softmax(&token);
    for (int expert = 0; rule->has_bias && expert < rule->experts; expert++)
        token.keys[expert] = moe4_key_of(moe4_biased(rule, token.softmax, token.logits[expert],
                                                     routing->selection_bias[expert]));
    bool is_nan = moe4_token_is_nan(token.softmax, token.keys[best_of(token.keys, rule->experts)]);
    if (rule->groups)
        keep_top_groups(&token);
    int32_t *ids = routing->ids + index * rule->top_k;
    if (routing->table.experts) {
        const int32_t *row = moe4_table_row(routing, routing->table.token_ids[index]);
        is_nan |= !row;
        for (int slot = 0; slot < rule->top_k; slot++)
            ids[slot] = row ? row[slot] : slot;
    } else {
        for (int slot = 0; slot < rule->top_k; slot++)
            ids[slot] = take_best(token.keys, rule->experts);
    }
    weigh(&token, routing->expert_scales, is_nan, ids, routing->weights + index * rule->top_k);
}

moe4_status moe4_cpu_top_k(moe4_device *device, const moe4_call *call) {
    moe4_routing routing = moe4_routing_of(call);
    int64_t work =
        (int64_t)routing.tokens * routing.rule.experts * routing.rule.top_k * MOE4_SCALAR_COST;
    moe4_parallel_for(moe4_as_cpu(device)->threads, routing.tokens, work, route_token, &routing);
    return MOE4_OK;
}

static void normalize_token(const void *context, int64_t token) {
    const moe4_call *call = context;
    int64_t hidden = call->dims[MOE4_DIM_HIDDEN];
    const uint16_t *x = (const uint16_t *)call->tensors[MOE4_ROUTER_NORM_X] + token * hidden;
    const float *weights = call->tensors[MOE4_ROUTER_NORM_WEIGHTS];
    uint16_t *y = (uint16_t *)call->tensors[MOE4_ROUTER_NORM_Y] + token * hidden;
    const float *first = call->settings[MOE4_SETTING_SCALES_FIRST] != 0 ? weights : NULL;
    float inverse = moe4_inverse_rms(x, first, hidden, (float)call->settings[MOE4_SETTING_EPSILON]);
    for (int64_t i = 0; i < hidden; i++)
        y[i] = moe4_f32_to_bf16(moe4_normalized(moe4_bf16_to_f32(x[i]), inverse, weights[i]));
}

moe4_status moe4_cpu_router_norm(moe4_device *device, const moe4_call *call) {
    return moe4_cpu_each_row(device, call, normalize_token);
}
