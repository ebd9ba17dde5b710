/* One call of a block, from an IN file's tensors to its outputs in host memory. */
#include "cli/run/call.h"

#include "common/core/block.h"

#include <stdlib.h>

static bool is_wanted(const moe4_layer *layer, int operand, moe4_role role, bool trace) {
    bool is_gates =
        operand == MOE4_BLOCK_G + MOE4_STAGE_G || operand == MOE4_BLOCK_G + MOE4_STAGE_GATE_INPUT;
    if (role == MOE4_ROLE_TAP)
        return trace && (layer->has_gate || !is_gates);
    return role == MOE4_ROLE_OUTPUT;
}

static moe4_status add_buffers(const moe4_input *input, bool trace, moe4_call *call,
                               moe4_block_outputs *outputs) {
    moe4_device *device = call->layer->device;
    const void *given[MOE4_MAX_OPERANDS] = {[MOE4_BLOCK_X] = input->x,
                                            [MOE4_BLOCK_ROUTER_X] = input->router_x,
                                            [MOE4_BLOCK_TOKEN_IDS] = input->token_ids,
                                            [MOE4_BLOCK_IDS] = input->ids,
                                            [MOE4_BLOCK_WEIGHTS] = input->weights};
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_resolved_operand *operand = &outputs->signature.operands[i];
        if (given[i] && operand->role != MOE4_ROLE_ABSENT) {
            MOE4_TRY(moe4_device_alloc(device, operand->bytes, &call->tensors[i]));
            MOE4_TRY(moe4_device_upload(device, call->tensors[i], given[i], operand->bytes));
        } else if (is_wanted(call->layer, i, operand->role, trace)) {
            MOE4_TRY(moe4_device_alloc(device, operand->bytes, &call->tensors[i]));
            outputs->tensors[i] = malloc(operand->bytes + 1); /* not NULL, even without tokens */
            if (!outputs->tensors[i])
                return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for %s", operand->name);
        }
    }
    if (input->shared_weights) {
        size_t bytes = (size_t)input->tokens * sizeof *input->shared_weights;
        MOE4_TRY(moe4_device_alloc(device, bytes, (void **)&call->shared.weights));
        MOE4_TRY(
            moe4_device_upload(device, (void *)call->shared.weights, input->shared_weights, bytes));
    }
    MOE4_TRY(moe4_call_workspace_size(device, call, &call->workspace_bytes));
    return moe4_device_alloc(device, call->workspace_bytes, &call->workspace);
}

static moe4_status compute(const moe4_input *input, bool trace, moe4_call *call,
                           moe4_block_outputs *outputs) {
    moe4_device *device = call->layer->device;
    if (call->op == MOE4_OP_BLOCK && !input->router_x)
        MOE4_TRY(moe4_check_routes_on_x(call->layer));
    MOE4_TRY(moe4_resolve(call, &outputs->signature));
    MOE4_TRY(add_buffers(input, trace, call, outputs));
    MOE4_TRY(moe4_dispatch(device, call));
    MOE4_TRY(moe4_device_synchronize(device, NULL));
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (outputs->tensors[i])
            MOE4_TRY(moe4_device_download(device, outputs->tensors[i], call->tensors[i],
                                          outputs->signature.operands[i].bytes));
    return MOE4_OK;
}

moe4_status moe4_run_block(const moe4_layer *layer, const moe4_input *input, moe4_schedule schedule,
                           bool trace, moe4_block_outputs *outputs) {
    int32_t top_k = input->top_k ? input->top_k : moe4_router_dim(layer, MOE4_DIM_TOP_K);
    moe4_call call = {.op = input->top_k ? MOE4_OP_BLOCK_WITH_ROUTES : MOE4_OP_BLOCK,
                      .layer = layer,
                      .dims = {[MOE4_DIM_TOKENS] = input->tokens, [MOE4_DIM_TOP_K] = top_k},
                      .schedule = schedule};
    *outputs = (moe4_block_outputs){0};
    moe4_status status = compute(input, trace, &call, outputs);
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        moe4_device_free(layer->device, call.tensors[i]);
    moe4_device_free(layer->device, (void *)call.shared.weights);
    moe4_device_free(layer->device, call.workspace);
    return status;
}

void moe4_block_outputs_free(moe4_block_outputs *outputs) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        free(outputs->tensors[i]);
    *outputs = (moe4_block_outputs){0};
}
