#include "tools/run_call.h"

#include "common/core/error.h"

/* With routes and latent projections, x may have the model's width or the experts' own. */
static moe4_status read_input(const char *path, int64_t hidden, moe4_run_call *call) {
    int64_t routed_hidden = call->desc.up->columns;
    if (routed_hidden != hidden &&
        moe4_input_read_either(path, hidden, routed_hidden, &call->input) == MOE4_OK)
        return MOE4_OK;
    return moe4_input_read_either(path, hidden, hidden, &call->input);
}

moe4_status moe4_run_call_read(const char *checkpoint, int32_t layer, const char *input,
                               moe4_run_call *call) {
    *call = (moe4_run_call){.desc.size = sizeof call->desc};
    moe4_layer_desc *desc = &call->desc;
    moe4_checkpoint_info model = {.size = sizeof model};
    MOE4_TRY(moe4_checkpoint_open(checkpoint, &call->checkpoint));
    MOE4_TRY(moe4_checkpoint_layer(call->checkpoint, layer, desc));
    MOE4_TRY(moe4_checkpoint_describe(call->checkpoint, &model));
    MOE4_TRY(read_input(input, model.hidden, call));
    bool has_routes = call->input.top_k != 0;
    if (!has_routes || (call->input.hidden != desc->up->columns && !desc->latent_in))
        MOE4_TRY(moe4_checkpoint_require_router(call->checkpoint, layer));
    if (has_routes) {
        desc->router = NULL;
        desc->shared = NULL;
        desc->shared_gate = NULL;
    }
    if (call->input.hidden != model.hidden)
        desc->latent_in = desc->latent_out = NULL;
    return MOE4_OK;
}

void moe4_run_call_free(moe4_run_call *call) {
    moe4_input_free(&call->input);
    moe4_checkpoint_close(call->checkpoint);
    *call = (moe4_run_call){0};
}

const char *moe4_run_call_scope(const moe4_run_call *call) {
    return call->desc.router ? "block" : "routed experts";
}
