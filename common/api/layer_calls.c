/* The public functions that run a layer or its block: from their arguments to a call. */
#include "common/base/check.h"
#include "common/base/sized.h"
#include "common/core/block.h"

static moe4_call call_on(moe4_op op, const moe4_layer *layer, const moe4_forward_args *args) {
    return (moe4_call){.op = op,
                       .layer = layer,
                       .dims = {args->tokens, args->top_k},
                       .schedule = args->schedule,
                       .workspace = args->workspace,
                       .workspace_bytes = args->workspace_bytes,
                       .stream = args->stream};
}

static moe4_status run_layer(moe4_op op, const moe4_layer *layer,
                             const moe4_forward_args *callers) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    MOE4_READ_ARGS(moe4_forward_args, router_x, callers, args);
    moe4_call call = call_on(op, layer, &args);
    call.tensors[MOE4_LAYER_X] = (void *)args.x;
    call.tensors[MOE4_LAYER_IDS] = (void *)args.ids;
    call.tensors[MOE4_LAYER_WEIGHTS] = (void *)args.weights;
    call.tensors[MOE4_LAYER_Y] = args.y;
    for (int stage = 0; stage < MOE4_STAGE_COUNT; stage++)
        call.tensors[MOE4_LAYER_G + stage] = args.taps[stage];
    for (int stage = MOE4_STAGE_COUNT; stage < MOE4_MAX_STAGES; stage++)
        if (args.taps[stage])
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "taps[%d] is set, but the routed experts have no such stage", stage);
    return moe4_dispatch(layer->device, &call);
}

moe4_status moe4_layer_forward(const moe4_layer *layer, const moe4_forward_args *args) {
    return run_layer(MOE4_OP_FORWARD, layer, args);
}

moe4_status moe4_layer_experts(const moe4_layer *layer, const moe4_forward_args *args) {
    return run_layer(MOE4_OP_EXPERTS, layer, args);
}

moe4_status moe4_check_routes_on_x(const moe4_layer *layer) {
    if (layer->block && layer->block->needs_router_x)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "router_x is missing: this model's router does not read the experts' x, "
                         "but the residual before their norm. Give router_x, or the routes");
    return MOE4_OK;
}

moe4_status moe4_check_routes_without_token_ids(const moe4_layer *layer) {
    if (moe4_vocabulary(layer))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "token_ids is missing: this layer's router looks a token's experts up by "
                         "its id. Give token_ids, or the routes");
    return MOE4_OK;
}

int moe4_block_operand_of(moe4_stage stage) {
    static const int own[] = {
        [MOE4_STAGE_ROUTER_INPUT] = MOE4_BLOCK_ROUTER_INPUT,
        [MOE4_STAGE_LOGITS] = MOE4_BLOCK_LOGITS,
        [MOE4_STAGE_IDS] = MOE4_BLOCK_IDS,
        [MOE4_STAGE_WEIGHTS] = MOE4_BLOCK_WEIGHTS,
        [MOE4_STAGE_SHARED_LOGIT] = MOE4_BLOCK_SHARED_LOGIT,
        [MOE4_STAGE_SHARED_D] = MOE4_BLOCK_SHARED_D,
        [MOE4_STAGE_LATENT_X] = MOE4_BLOCK_LATENT_X,
        [MOE4_STAGE_LATENT_Y] = MOE4_BLOCK_LATENT_Y,
        [MOE4_STAGE_UNNORMED_X] = MOE4_BLOCK_UNNORMED_X,
        [MOE4_STAGE_NORMED_D] = MOE4_BLOCK_NORMED_D,
        [MOE4_STAGE_NORMED_Y] = MOE4_BLOCK_NORMED_Y,
        [MOE4_STAGE_UNNORMED_Y] = MOE4_BLOCK_UNNORMED_Y,
    };
    return (int)stage < MOE4_STAGE_COUNT ? MOE4_BLOCK_G + (int)stage : own[stage];
}

static moe4_status add_taps(const moe4_forward_args *args, moe4_call *call) {
    const moe4_operator *row = moe4_operators[call->op];
    for (int stage = 0; stage < MOE4_MAX_STAGES; stage++) {
        if (!args->taps[stage])
            continue;
        if (stage >= MOE4_BLOCK_STAGE_COUNT)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "taps[%d] is set, but moe4 " MOE4_VERSION " has no such stage", stage);
        int operand = moe4_block_operand_of((moe4_stage)stage);
        moe4_role role = row->operands[operand].role;
        if (role != MOE4_ROLE_TAP && role != MOE4_ROLE_OUTPUT)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s is tapped, but %s does not compute it",
                             moe4_operators[MOE4_OP_BLOCK]->operands[operand].name, row->name);
        call->tensors[operand] = args->taps[stage];
    }
    return MOE4_OK;
}

static moe4_status run_block(moe4_op op, const moe4_layer *layer, const moe4_forward_args *args) {
    moe4_call call = call_on(op, layer, args);
    call.tensors[MOE4_BLOCK_X] = (void *)args->x;
    call.tensors[MOE4_BLOCK_ROUTER_X] = (void *)args->router_x;
    call.tensors[MOE4_BLOCK_TOKEN_IDS] = (void *)args->token_ids;
    call.tensors[MOE4_BLOCK_Y] = args->y;
    MOE4_TRY(moe4_check_pointer("layer", layer));
    if (op != MOE4_OP_ROUTE && layer->missing_parts)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the block is not whole: %s", layer->missing_parts);
    if (op == MOE4_OP_BLOCK_WITH_ROUTES) {
        call.tensors[MOE4_BLOCK_IDS] = (void *)args->ids;
        call.tensors[MOE4_BLOCK_WEIGHTS] = (void *)args->weights;
    } else if (args->top_k == 0) {
        if (!moe4_part_of(layer, MOE4_PART_ROUTER))
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT, MOE4_NO_ROUTER);
        call.dims[MOE4_DIM_TOP_K] = moe4_router_dim(layer, MOE4_DIM_TOP_K);
    }
    if (op != MOE4_OP_BLOCK_WITH_ROUTES && args->tokens && !args->router_x)
        MOE4_TRY(moe4_check_routes_on_x(layer));
    if (op != MOE4_OP_BLOCK_WITH_ROUTES && args->tokens && !args->token_ids)
        MOE4_TRY(moe4_check_routes_without_token_ids(layer));
    MOE4_TRY(add_taps(args, &call));
    return moe4_dispatch(layer->device, &call);
}

moe4_status moe4_layer_route(const moe4_layer *layer, const moe4_forward_args *args) {
    MOE4_READ_ARGS(moe4_forward_args, router_x, args, ours);
    ours.x = ours.router_x ? ours.router_x : ours.x;
    return run_block(MOE4_OP_ROUTE, layer, &ours);
}

moe4_status moe4_layer_block(const moe4_layer *layer, const moe4_forward_args *args) {
    MOE4_READ_ARGS(moe4_forward_args, router_x, args, ours);
    /* With no tokens every pointer may be NULL, even for a layer that needs routes. */
    bool has_routes =
        ours.ids || ours.weights || (ours.tokens == 0 && !moe4_part_of(layer, MOE4_PART_ROUTER));
    return run_block(has_routes ? MOE4_OP_BLOCK_WITH_ROUTES : MOE4_OP_BLOCK, layer, &ours);
}

static moe4_status make_room_for(moe4_op op, const moe4_layer *layer, int64_t tokens, int32_t top_k,
                                 size_t *bytes) {
    moe4_call call = {.op = op, .layer = layer, .dims = {tokens, top_k}};
    size_t needed = 0;
    MOE4_TRY(moe4_call_workspace_size(layer->device, &call, &needed));
    *bytes = needed > *bytes ? needed : *bytes;
    return MOE4_OK;
}

/* A block's workspace holds that of its router, and without an expert_norm that of its forward. */
moe4_status moe4_layer_workspace_size(const moe4_layer *layer, int64_t tokens, int32_t top_k,
                                      size_t *bytes) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    MOE4_TRY(moe4_check_pointer("bytes", bytes));
    *bytes = 0;
    int32_t chosen = moe4_router_dim(layer, MOE4_DIM_TOP_K);
    MOE4_TRY(
        make_room_for(MOE4_OP_BLOCK_WITH_ROUTES, layer, tokens, top_k ? top_k : chosen, bytes));
    if (moe4_norm_of(layer, MOE4_NORM_EXPERT))
        MOE4_TRY(make_room_for(MOE4_OP_FORWARD, layer, tokens, top_k ? top_k : chosen, bytes));
    return chosen ? make_room_for(MOE4_OP_BLOCK, layer, tokens, chosen, bytes) : MOE4_OK;
}
