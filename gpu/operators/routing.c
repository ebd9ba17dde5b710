/* The router's own operators on the GPU. */
#include "gpu/gpu.h"
#include "kernels/router/route.h"

moe4_status moe4_gpu_top_k(moe4_device *device, const moe4_call *call) {
    moe4_routing routing = moe4_routing_of(call);
    int64_t ctas = moe4_divide_up(routing.tokens, moe4_top_k_cta_tokens(routing.rule.experts));
    return moe4_launch(device, &moe4_top_k_kernel, ctas, &routing, call->stream);
}

moe4_status moe4_gpu_router_norm(moe4_device *device, const moe4_call *call) {
    moe4_router_norm_params params = {
        .x = call->tensors[MOE4_ROUTER_NORM_X],
        .weights = call->tensors[MOE4_ROUTER_NORM_WEIGHTS],
        .y = call->tensors[MOE4_ROUTER_NORM_Y],
        .hidden = (int32_t)call->dims[MOE4_DIM_HIDDEN],
        .epsilon = (float)call->settings[MOE4_SETTING_EPSILON],
        .scales_first = call->settings[MOE4_SETTING_SCALES_FIRST] != 0,
    };
    return moe4_launch(device, &moe4_router_norm_kernel, call->dims[MOE4_DIM_TOKENS], &params,
                       call->stream);
}
