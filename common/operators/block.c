/* A model's MoE block: its router alone, the whole of it, and the whole with routes given. */
#include "common/core/block.h"
#include "common/base/check.h"
#include "common/operators/rows.h"

#include <inttypes.h>

_Static_assert(MOE4_BLOCK_G + MOE4_STAGE_COUNT == MOE4_BLOCK_NORMED_D, "the experts' own stages");

static int64_t block_hidden(const moe4_call *call) {
    return call->layer ? moe4_block_hidden(call->layer) : call->dims[MOE4_DIM_HIDDEN];
}

static int64_t router_experts(const moe4_call *call) {
    return call->layer ? moe4_router_dim(call->layer, MOE4_DIM_EXPERTS)
                       : call->dims[MOE4_DIM_EXPERTS];
}

static bool has_norm(const moe4_layer *layer) {
    return layer && layer->block && layer->block->vectors[MOE4_VECTOR_NORM_WEIGHTS];
}

static bool has_shared(const moe4_layer *layer) {
    return moe4_part_of(layer, MOE4_PART_SHARED);
}

static bool has_shared_gate(const moe4_layer *layer) {
    return moe4_part_of(layer, MOE4_PART_SHARED_GATE);
}

static bool has_latent(const moe4_layer *layer) {
    return moe4_part_of(layer, MOE4_PART_LATENT_IN);
}

static bool has_table(const moe4_layer *layer) {
    return moe4_vocabulary(layer) != 0;
}

static bool norms_latent_x(const moe4_layer *layer) {
    return moe4_norm_of(layer, MOE4_NORM_LATENT_IN);
}

static bool norms_d(const moe4_layer *layer) {
    return moe4_norm_of(layer, MOE4_NORM_EXPERT);
}

static bool norms_latent_y(const moe4_layer *layer) {
    return moe4_norm_of(layer, MOE4_NORM_LATENT_OUT);
}

static bool norms_y(const moe4_layer *layer) {
    return moe4_norm_of(layer, MOE4_NORM_OUTPUT);
}

static bool quantizes(const moe4_layer *layer) {
    return layer && moe4_variant_quantizes_inputs(layer->variant);
}

static moe4_status check_routed_call(const moe4_call *call) {
    if (!call->layer)
        return MOE4_OK;
    if (!moe4_part_of(call->layer, MOE4_PART_ROUTER))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, MOE4_NO_ROUTER);
    int32_t top_k = moe4_router_dim(call->layer, MOE4_DIM_TOP_K);
    if (call->dims[MOE4_DIM_TOP_K] != top_k)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "top_k is %" PRId64 ", but the layer's router chooses %" PRId32,
                         call->dims[MOE4_DIM_TOP_K], top_k);
    return MOE4_OK;
}

/* clang-format off */
#define TOKEN_ROWS MOE4_SHAPE(MOE4_BF16, DIM_T, MOE4_DERIVED(block_hidden))
#define LATENT_ROWS MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_H)

/* A block's experts, hidden size and intermediate size are those of its routed experts. */
#define BLOCK_ROW(text) MOE4_ON_LAYER(text, MOE4_TAKES_ROUTER), .sizes = MOE4_ROUTED_SIZES

#define X_AND_ROUTES(routes_role)                                                                  \
    [MOE4_BLOCK_X] = {MOE4_INPUT("x", VALUES), TOKEN_ROWS},                                        \
    [MOE4_BLOCK_IDS] = {.name = "ids", .role = (routes_role), .meaning = MOE4_MEANS_IDS,           \
                        MOE4_SHAPE(MOE4_I32, DIM_T, DIM_K)},                                       \
    [MOE4_BLOCK_WEIGHTS] = {.name = "weights", .role = (routes_role),                              \
                            .meaning = MOE4_MEANS_ROUTING_WEIGHTS,                                 \
                            MOE4_SHAPE(MOE4_F32, DIM_T, DIM_K)}

#define ROUTER_STAGES                                                                              \
    [MOE4_BLOCK_TOKEN_IDS] = {MOE4_INPUT("token_ids", TOKEN_IDS), MOE4_SHAPE(MOE4_I32, DIM_T),     \
                              .is_present = has_table},                                            \
    [MOE4_BLOCK_ROUTER_INPUT] = {MOE4_TAP("router_input"), TOKEN_ROWS, .is_present = has_norm},    \
    [MOE4_BLOCK_LOGITS] = {MOE4_TAP("logits"),                                                     \
                           MOE4_SHAPE(MOE4_F32, DIM_T, MOE4_DERIVED(router_experts))}

#define EXPERT_STAGES_AND_Y                                                                        \
    [MOE4_BLOCK_SHARED_LOGIT] = {MOE4_TAP("shared_logit"), MOE4_SHAPE(MOE4_F32, DIM_T),            \
                                 .is_present = has_shared_gate},                                   \
    [MOE4_BLOCK_SHARED_D] = {MOE4_TAP("shared_d"), TOKEN_ROWS, .is_present = has_shared},          \
    [MOE4_BLOCK_UNNORMED_X] = {MOE4_TAP("unnormed_x"), LATENT_ROWS, .is_present = norms_latent_x}, \
    [MOE4_BLOCK_LATENT_X] = {MOE4_TAP("latent_x"), LATENT_ROWS, .is_present = has_latent},         \
    [MOE4_BLOCK_G + MOE4_STAGE_G] = {MOE4_TAP("g"), MOE4_ROUTE_ROWS(DIM_I)},                       \
    [MOE4_BLOCK_G + MOE4_STAGE_U] = {MOE4_TAP("u"), MOE4_ROUTE_ROWS(DIM_I)},                       \
    [MOE4_BLOCK_G + MOE4_STAGE_H] = {MOE4_TAP("h"), MOE4_ROUTE_ROWS(DIM_I)},                       \
    [MOE4_BLOCK_G + MOE4_STAGE_D] = {MOE4_TAP("d"), MOE4_ROUTE_ROWS(DIM_H)},                       \
    [MOE4_BLOCK_G + MOE4_STAGE_GATE_INPUT] = {MOE4_TAP("gate_input"), MOE4_ROUTE_ROWS(DIM_H),      \
                                              .is_present = quantizes},                            \
    [MOE4_BLOCK_G + MOE4_STAGE_UP_INPUT] = {MOE4_TAP("up_input"), MOE4_ROUTE_ROWS(DIM_H),          \
                                            .is_present = quantizes},                              \
    [MOE4_BLOCK_G + MOE4_STAGE_DOWN_INPUT] = {MOE4_TAP("down_input"), MOE4_ROUTE_ROWS(DIM_I),      \
                                              .is_present = quantizes},                            \
    [MOE4_BLOCK_NORMED_D] = {MOE4_TAP("normed_d"), MOE4_ROUTE_ROWS(DIM_H), .is_present = norms_d}, \
    [MOE4_BLOCK_LATENT_Y] = {MOE4_TAP("latent_y"), LATENT_ROWS, .is_present = has_latent},         \
    [MOE4_BLOCK_NORMED_Y] = {MOE4_TAP("normed_y"), LATENT_ROWS, .is_present = norms_latent_y},     \
    [MOE4_BLOCK_UNNORMED_Y] = {MOE4_TAP("unnormed_y"), TOKEN_ROWS, .is_present = norms_y},         \
    [MOE4_BLOCK_Y] = {MOE4_OUTPUT("y"), TOKEN_ROWS}

const moe4_operator moe4_route_row = {
    BLOCK_ROW("route"), .check = check_routed_call,
    .operands = {X_AND_ROUTES(MOE4_ROLE_OUTPUT), ROUTER_STAGES},
};

const moe4_operator moe4_block_row = {
    BLOCK_ROW("block"), .check = check_routed_call,
    .operands = {
        [MOE4_BLOCK_ROUTER_X] = {MOE4_INPUT("router_x", VALUES), TOKEN_ROWS, .is_optional = true},
        X_AND_ROUTES(MOE4_ROLE_TAP), ROUTER_STAGES, EXPERT_STAGES_AND_Y,
    },
};

/* It takes any layer, but only one with a block makes it more than a forward. */
const moe4_operator moe4_block_with_routes_row = {
    BLOCK_ROW("block_with_routes"),
    .operands = {X_AND_ROUTES(MOE4_ROLE_INPUT), EXPERT_STAGES_AND_Y},
};
/* clang-format on */
