#include "cli/run/call.h"

#include "checkpoint/listing.h"
#include "common/core/fused_shared.h"
#include "common/numeric/bf16.h"
#include "golden/cases/random.h"

#include <stdlib.h>

/* With no route left, y would be zeros whatever the weights. */
static moe4_status count_skipped(const char *path, moe4_run_call *call) {
    const moe4_input *input = &call->input;
    int32_t experts = call->desc.up->experts;
    call->skipped = moe4_count_skipped_routes(input->ids, input->tokens * input->top_k, experts);
    if (call->skipped.count == 0 || call->skipped.count < call->skipped.of || call->desc.shared)
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                     "%s: no route is left: the experts are 0 to %" PRId32
                     ", and tensor 'ids' names none of them (its first id is %" PRId32 ")",
                     path, experts - 1, input->ids[0]);
}

/* The slots' weights also take the place of the shared expert's gate. */
static moe4_status take_fused_shared(const char *path, const moe4_checkpoint_info *model,
                                     moe4_host_routes *routes, moe4_input *input) {
    if (input->hidden != model->hidden)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: ids has the shared expert fused in, which needs an x of the model's "
                         "width, %" PRId64,
                         path, model->hidden);
    input->shared_weights = calloc((size_t)input->tokens, sizeof *input->shared_weights);
    if (!input->shared_weights)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", path);
    input->top_k = model->top_k;
    return moe4_in_context(
        path, moe4_split_fused_shared(routes, model->experts, model->top_k, input->shared_weights));
}

/* The same on every machine, and about as large as a norm's output. */
static moe4_status generate_input(int64_t hidden, moe4_run_call *call) {
    enum { TOKENS = 16 };
    MOE4_TRY(moe4_checkpoint_require_router(call->checkpoint, call->number));
    const moe4_router *router = call->desc.router;
    size_t count = (size_t)(TOKENS * hidden);
    moe4_input *input = &call->input;
    *input = (moe4_input){TOKENS, hidden, .leading_rank = 1, .leading = {TOKENS}};
    input->x = calloc(count, sizeof *input->x);
    input->router_x = router->needs_router_x ? calloc(count, sizeof *input->x) : NULL;
    input->token_ids = calloc(TOKENS, sizeof *input->token_ids);
    if (!input->x || !input->token_ids || (router->needs_router_x && !input->router_x))
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the tokens");
    moe4_stream stream = {.key = 1};
    for (size_t i = 0; i < count; i++)
        input->x[i] = moe4_f32_to_bf16((float)moe4_draw_between(&stream, -128, 128) / 64);
    for (size_t i = 0; input->router_x && i < count; i++)
        input->router_x[i] = input->x[i];
    for (int token = 0; token < TOKENS; token++)
        input->token_ids[token] = (int32_t)moe4_draw_below(&stream, (uint32_t)router->vocabulary);
    return MOE4_OK;
}

moe4_status moe4_run_call_read(const char *checkpoint, const char *like, int32_t layer,
                               const char *input, moe4_run_call *call) {
    *call = (moe4_run_call){.desc.size = sizeof call->desc};
    moe4_layer_desc *desc = &call->desc;
    moe4_checkpoint_info model = {.size = sizeof model};
    MOE4_TRY(moe4_checkpoint_open_like(checkpoint, like, &call->checkpoint));
    MOE4_TRY(moe4_checkpoint_describe(call->checkpoint, &model));
    call->number = layer = layer < 0 ? model.layers[0] : layer;
    MOE4_TRY(moe4_checkpoint_layer(call->checkpoint, layer, desc));
    MOE4_TRY(moe4_describe_with_layer(call->checkpoint, desc, &model));
    if (!input)
        return generate_input(model.hidden, call);
    MOE4_TRY(moe4_read_layer_input(call->checkpoint, layer, input, &call->input));
    bool has_routes = call->input.top_k != 0;
    moe4_host_routes routes = {call->input.tokens, call->input.top_k, call->input.ids,
                               call->input.weights};
    bool has_shared = moe4_checkpoint_config(call->checkpoint)->shared_width && model.top_k &&
                      moe4_has_fused_shared(&routes, model.experts, model.top_k);
    if (!has_routes || has_shared || (call->input.hidden != desc->up->columns && !desc->latent_in))
        MOE4_TRY(moe4_checkpoint_require_router(call->checkpoint, layer));
    if (has_shared)
        MOE4_TRY(take_fused_shared(input, &model, &routes, &call->input));
    if (!has_routes)
        MOE4_TRY(moe4_input_require_token_ids(&call->input, desc->router->vocabulary));
    if (has_routes) {
        desc->router = NULL;
        desc->shared = has_shared ? desc->shared : NULL;
        desc->shared_gate = NULL;
        desc->output_norm = has_shared ? desc->output_norm : NULL;
    }
    if (call->input.hidden != model.hidden)
        moe4_drop_latent_parts(desc);
    return count_skipped(input, call);
}

moe4_status moe4_run_call_compute(moe4_run_call *call, const moe4_input *input,
                                  moe4_schedule schedule, bool trace) {
    MOE4_TRY(moe4_layer_create(call->device, &call->desc, &call->layer));
    return moe4_run_block(call->layer, input, schedule, trace, &call->outputs);
}

void moe4_run_call_free(moe4_run_call *call) {
    moe4_block_outputs_free(&call->outputs);
    moe4_layer_destroy(call->layer);
    moe4_device_close(call->device);
    moe4_input_free(&call->input);
    moe4_checkpoint_close(call->checkpoint);
    *call = (moe4_run_call){0};
}

const char *moe4_run_call_scope(const moe4_run_call *call) {
    return call->desc.router || call->desc.shared ? "block" : "routed experts";
}
