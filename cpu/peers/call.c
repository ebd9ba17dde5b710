/* What the elements of one call share. */
#include "cpu/peers/peer.h"

static float largest_input_scale(const moe4_bank *bank, float largest) {
    for (int32_t expert = 0; expert < bank->experts; expert++)
        largest = fmaxf(largest, bank->input_scales[expert]);
    return largest;
}

/* The kernel also sees the x of a token whose routes are all skipped. */
static float largest_x(const moe4_layer *layer, const moe4_forward_args *args) {
    float largest = 0;
    for (int64_t token = 0; token < args->tokens; token++) {
        const uint16_t *x = (const uint16_t *)args->x + token * layer->hidden;
        uint16_t own = moe4_f32_to_bf16(moe4_largest_magnitude(x, layer->hidden));
        for (int64_t route = token * args->top_k; route < (token + 1) * args->top_k; route++) {
            bool weighs = layer->weights_scale_input && args->weights;
            uint16_t weighted = weighs ? moe4_peer_weigh_input(args->weights[route], own) : own;
            largest = fmaxf(largest, fabsf(moe4_bf16_to_f32(weighted)));
        }
    }
    return largest;
}

moe4_status moe4_peer_call_open(const moe4_layer *layer, const moe4_forward_args *args,
                                moe4_peer_call *call) {
    const moe4_bank *banks = layer->banks;
    *call = (moe4_peer_call){.layer = layer,
                             .rules = moe4_peer_rules_of(layer->variant),
                             .activation = moe4_peer_activation_of(layer)};
    if (call->rules->quantizer.span == MOE4_SPAN_STATIC) {
        call->of_x =
            largest_input_scale(&banks[MOE4_UP], largest_input_scale(&banks[MOE4_GATE], 0));
        call->of_h = largest_input_scale(&banks[MOE4_DOWN], 0);
    }
    if (call->rules->quantizer.span == MOE4_SPAN_CALL)
        call->of_x = largest_x(layer, args);
    if (call->rules->marlin.processors)
        return moe4_marlin_plan_create(layer, args->ids, args->tokens * args->top_k, &call->marlin);
    return MOE4_OK;
}

moe4_status moe4_peer_call_of(const moe4_call *of_layer, moe4_peer_call *call) {
    moe4_forward_args args = {.tokens = of_layer->dims[MOE4_DIM_TOKENS],
                              .top_k = (int32_t)of_layer->dims[MOE4_DIM_TOP_K],
                              .x = of_layer->tensors[MOE4_LAYER_X],
                              .ids = of_layer->tensors[MOE4_LAYER_IDS],
                              .weights = of_layer->tensors[MOE4_LAYER_WEIGHTS]};
    return moe4_peer_call_open(of_layer->layer, &args, call);
}

void moe4_peer_call_close(moe4_peer_call *call) {
    moe4_marlin_plan_free(&call->marlin);
    *call = (moe4_peer_call){0};
}
