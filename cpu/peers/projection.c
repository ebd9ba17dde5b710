/* A projection's sums, and its epilogue. */
#include "cpu/peers/peer.h"

#include <math.h>

bool moe4_peer_sum(const moe4_peer_call *call, const moe4_cpu_path_row *path,
                   moe4_projection projection, const moe4_row_block *block,
                   const moe4_inputs *inputs, const int32_t *routes,
                   float (*sums)[MOE4_BLOCK_ROWS]) {
    const moe4_layer *layer = call->layer;
    const moe4_profile_row *profile = &moe4_profiles[layer->device->profile];
    moe4_inputs promoted = *inputs;
    moe4_marlin_task task = {&call->marlin, projection, routes};
    promoted.marlin = &task;
    promoted.promotion = call->rules->promotion;
    moe4_cpu_sum(path, moe4_layer_recipe(layer, projection)->sum, profile, block, &promoted, sums);
    return true;
}

moe4_peer_factors moe4_peer_factors_of(const moe4_peer_call *call, const moe4_row_block *stored,
                                       const moe4_row_block *block, int row) {
    const moe4_bank *bank = block->bank;
    const float *const *biases = stored->bank->biases;
    moe4_peer_factors factors = {
        .input_scale = 1,
        .weight_scale = 1,
        .alpha = bank->global_scales[block->expert] * moe4_formats[bank->format].alpha_factor,
        .bias = biases ? biases[stored->expert] + stored->first_row + row : NULL};
    if (call->rules->marlin.processors)
        factors.alpha = moe4_marlin_alpha(
            moe4_marlin_product_of(&call->marlin,
                                   (moe4_projection)(stored->bank - call->layer->banks)),
            bank->global_scales[block->expert]);
    if (call->rules->promotion.order == MOE4_PROMOTE_NEVER) {
        moe4_weight_row opened = moe4_open_weight_row(bank, block->expert, block->first_row + row);
        factors.weight_scale = moe4_weight_scale(&opened, 0);
    }
    return factors;
}

bool moe4_peer_weighs(const moe4_peer_call *call, moe4_projection projection) {
    return projection == MOE4_DOWN && call->rules->combine == MOE4_COMBINE_ADDS &&
           !call->layer->weights_scale_input;
}

static float tell_bias(const moe4_peer_factors *factors, const moe4_listener *listener) {
    return moe4_tell_operand(listener, "bias", moe4_bf16_rounded(*factors->bias));
}

static moe4_tracked round_once(const moe4_peer_call *call, const moe4_peer_factors *factors,
                               moe4_tracked v, const moe4_listener *listener) {
    float scale = moe4_tell_operand(listener, "scale", factors->weight_scale * factors->alpha);
    if (call->rules->promotion.order == MOE4_PROMOTE_NEVER) {
        float input_scale = moe4_tell_operand(listener, "input_scale", factors->input_scale);
        v = moe4_tell_f32(listener, "sum = sum * input_scale", v.value * input_scale,
                          v.exact * input_scale);
    }
    if (factors->bias) {
        float bias = tell_bias(factors, listener);
        v = moe4_tell_f32(listener, "v = fmaf(sum, scale, bias)", fmaf(v.value, scale, bias),
                          v.exact * scale + bias);
    } else {
        v = moe4_tell_f32(listener, "v = sum * scale", v.value * scale, v.exact * scale);
    }
    if (!factors->weight)
        return v;
    float weight = moe4_tell_operand(listener, "weight", *factors->weight);
    return moe4_tell_f32(listener, "v = v * weight", v.value * weight, v.exact * weight);
}

static moe4_tracked add_bias_last(const moe4_peer_factors *factors, moe4_tracked v,
                                  const moe4_listener *listener) {
    float scale = moe4_tell_operand(listener, "scale", factors->alpha);
    v = moe4_tell_f32(listener, "v = sum * scale", v.value * scale, v.exact * scale);
    if (!factors->bias)
        return v;
    float bias = tell_bias(factors, listener);
    v = moe4_tell_bf16(listener, "v = bf16(v)", v.value, v.exact);
    return moe4_tell_f32(listener, "v = v + bias", v.value + bias, v.exact + bias);
}

static moe4_tracked weigh_in_bf16(const moe4_peer_factors *factors, moe4_tracked v,
                                  const moe4_listener *listener) {
    float scale = moe4_tell_operand(listener, "scale", factors->alpha);
    float weight = moe4_tell_operand(listener, "weight", *factors->weight);
    v = moe4_tell_bf16(listener, "v = bf16(sum)", v.value, v.exact);
    if (factors->bias) {
        float bias = tell_bias(factors, listener);
        v = moe4_tell_bf16(listener, "v = bf16(v + bias)", v.value + bias, v.exact + bias);
    }
    moe4_tracked factor = moe4_tell_bf16(listener, "factor = bf16(weight * scale)", weight * scale,
                                         (double)weight * scale);
    return moe4_tell_f32(listener, "v = v * factor", v.value * factor.value,
                         v.exact * factor.exact);
}

moe4_tracked moe4_peer_finish(const moe4_peer_call *call, const moe4_peer_factors *factors,
                              moe4_tracked sum, const moe4_listener *listener) {
    switch (call->rules->epilogue) {
    case MOE4_EPILOGUE_ROUNDS_ONCE:
        break;
    case MOE4_EPILOGUE_MARLIN:
        return factors->weight ? weigh_in_bf16(factors, sum, listener)
                               : add_bias_last(factors, sum, listener);
    case MOE4_EPILOGUE_BIAS_LAST:
        return add_bias_last(factors, sum, listener);
    }
    return round_once(call, factors, sum, listener);
}
