/* The public ways to run an operator: each turns its arguments into a moe4_call. */
#include "common/core/check.h"
#include "common/core/device.h"
#include "common/core/layer.h"
#include "common/core/sized.h"

_Static_assert(MOE4_LAYER_G + MOE4_STAGE_COUNT == MOE4_LAYER_Y, "taps are in the order of stages");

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

moe4_status moe4_combine(moe4_device *device, const moe4_combine_args *args) {
    moe4_combine_args ours;
    MOE4_TRY(MOE4_READ_SIZED(moe4_combine_args, stream, args, &ours));
    moe4_call call = {.op = MOE4_OP_COMBINE,
                      .dims = {[MOE4_DIM_TOKENS] = ours.tokens,
                               [MOE4_DIM_TOP_K] = ours.top_k,
                               [MOE4_DIM_EXPERTS] = ours.experts,
                               [MOE4_DIM_HIDDEN] = ours.hidden},
                      .tensors = {[MOE4_COMBINE_D] = (void *)ours.d,
                                  [MOE4_COMBINE_IDS] = (void *)ours.ids,
                                  [MOE4_COMBINE_WEIGHTS] = (void *)ours.weights,
                                  [MOE4_COMBINE_Y] = ours.y},
                      .stream = ours.stream};
    return moe4_dispatch(device, &call);
}
