/* The routed experts of a layer, with and without their combine. */
#include "common/core/layer.h"
#include "common/core/check.h"
#include "common/core/device.h"
#include "common/core/sized.h"
#include "common/operators/rows.h"

_Static_assert(MOE4_LAYER_G + MOE4_STAGE_COUNT == MOE4_LAYER_Y, "taps are in the order of stages");

static bool quantizes_x(const moe4_layer *layer) {
    return layer && layer->variant->recipe->gate_up.input != MOE4_INPUT_BF16;
}

static bool quantizes_h(const moe4_layer *layer) {
    return layer && layer->variant->recipe->down.input != MOE4_INPUT_BF16;
}

static bool weights_scale_input(const moe4_layer *layer) {
    return layer && layer->weights_scale_input;
}

/* clang-format off */
#define ROUTE_ROWS(width) MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_K, width)

/* top_k may pass the experts: a layer may hold a range of them, and ids may repeat. */
#define LAYER_SIZES                                                                                \
    {MOE4_TOKENS("tokens"), MOE4_TOP_K("top_k"), MOE4_EXPERTS("experts"),                          \
     MOE4_HIDDEN("hidden", 16), MOE4_INTERMEDIATE("intermediate", 16)}

#define LAYER_OPERANDS(d_role, has_weights)                                                        \
    [MOE4_LAYER_X] = {MOE4_INPUT("x", VALUES), MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_H)},               \
    [MOE4_LAYER_IDS] = {MOE4_INPUT("ids", IDS), MOE4_SHAPE(MOE4_I32, DIM_T, DIM_K)},               \
    [MOE4_LAYER_WEIGHTS] = {MOE4_INPUT("weights", ROUTING_WEIGHTS),                                \
                            MOE4_SHAPE(MOE4_F32, DIM_T, DIM_K), .is_present = (has_weights)},      \
    [MOE4_LAYER_G] = {MOE4_TAP("g"), ROUTE_ROWS(DIM_I)},                                           \
    [MOE4_LAYER_U] = {MOE4_TAP("u"), ROUTE_ROWS(DIM_I)},                                           \
    [MOE4_LAYER_H] = {MOE4_TAP("h"), ROUTE_ROWS(DIM_I)},                                           \
    [MOE4_LAYER_D] = {.name = "d", .role = (d_role), ROUTE_ROWS(DIM_H)},                           \
    [MOE4_LAYER_GATE_INPUT] = {MOE4_TAP("gate_input"), ROUTE_ROWS(DIM_H),                          \
                               .is_present = quantizes_x},                                         \
    [MOE4_LAYER_UP_INPUT] = {MOE4_TAP("up_input"), ROUTE_ROWS(DIM_H), .is_present = quantizes_x},  \
    [MOE4_LAYER_DOWN_INPUT] = {MOE4_TAP("down_input"), ROUTE_ROWS(DIM_I),                          \
                               .is_present = quantizes_h}

const moe4_operator moe4_forward_row = {
    .name = "forward", .takes_layer = true, .has_schedules = true, .sizes = LAYER_SIZES,
    .operands = {
        LAYER_OPERANDS(MOE4_ROLE_TAP, NULL),
        [MOE4_LAYER_Y] = {MOE4_OUTPUT("y"), MOE4_SHAPE(MOE4_BF16, DIM_T, DIM_H)},
    },
};

const moe4_operator moe4_experts_row = {
    .name = "experts", .takes_layer = true, .has_schedules = true, .sizes = LAYER_SIZES,
    .operands = {LAYER_OPERANDS(MOE4_ROLE_OUTPUT, weights_scale_input)},
};
/* clang-format on */

static moe4_status run_layer(moe4_op op, const moe4_layer *layer,
                             const moe4_forward_args *callers) {
    moe4_forward_args args;
    MOE4_TRY(moe4_check_pointer("layer", layer));
    MOE4_TRY(MOE4_READ_SIZED(moe4_forward_args, taps, callers, &args));
    moe4_call call = {.op = op,
                      .layer = layer,
                      .dims = {[MOE4_DIM_TOKENS] = args.tokens, [MOE4_DIM_TOP_K] = args.top_k},
                      .tensors = {[MOE4_LAYER_X] = (void *)args.x,
                                  [MOE4_LAYER_IDS] = (void *)args.ids,
                                  [MOE4_LAYER_WEIGHTS] = (void *)args.weights,
                                  [MOE4_LAYER_Y] = args.y},
                      .schedule = args.schedule,
                      .workspace = args.workspace,
                      .workspace_bytes = args.workspace_bytes,
                      .stream = args.stream};
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        call.tensors[MOE4_LAYER_G + stage] = args.taps[stage];
    for (int stage = MOE4_STAGE_COUNT; stage < MOE4_MAX_STAGES; stage++)
        if (args.taps[stage])
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "taps[%d] is set, but moe4 " MOE4_VERSION " has no such stage", stage);
    return moe4_dispatch(layer->device, &call);
}

moe4_status moe4_layer_forward(const moe4_layer *layer, const moe4_forward_args *args) {
    return run_layer(MOE4_OP_FORWARD, layer, args);
}

moe4_status moe4_layer_experts(const moe4_layer *layer, const moe4_forward_args *args) {
    return run_layer(MOE4_OP_EXPERTS, layer, args);
}

moe4_status moe4_layer_workspace_size(const moe4_layer *layer, int64_t tokens, int32_t top_k,
                                      size_t *bytes) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    moe4_call call = {.op = MOE4_OP_FORWARD,
                      .layer = layer,
                      .dims = {[MOE4_DIM_TOKENS] = tokens, [MOE4_DIM_TOP_K] = top_k}};
    return moe4_call_workspace_size(layer->device, &call, bytes);
}
