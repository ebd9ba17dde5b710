/* The router's own operators on the GPU. */
#include "gpu/gpu.h"
#include "kernels/route.h"

static moe4_status launch_on(moe4_device *device, const moe4_kernel *kernel, int64_t blocks,
                             void *params, void *stream) {
    CUcontext previous = NULL;
    MOE4_TRY(moe4_gpu_enter(device, &previous));
    return moe4_gpu_leave(device, previous, moe4_launch(device, kernel, blocks, params, stream));
}

moe4_status moe4_gpu_top_k(moe4_device *device, const moe4_call *call) {
    moe4_routing routing = moe4_routing_of(call);
    int64_t blocks = moe4_divide_up(routing.tokens, moe4_top_k_block_tokens(routing.rule.experts));
    return launch_on(device, &moe4_top_k_kernel, blocks, &routing, call->stream);
}

moe4_status moe4_gpu_router_norm(moe4_device *device, const moe4_call *call) {
    moe4_router_norm_params params = {
        .x = call->tensors[MOE4_ROUTER_NORM_X],
        .weights = call->tensors[MOE4_ROUTER_NORM_WEIGHTS],
        .y = call->tensors[MOE4_ROUTER_NORM_Y],
        .hidden = (int32_t)call->dims[MOE4_DIM_HIDDEN],
        .epsilon = (float)call->settings[MOE4_SETTING_EPSILON],
    };
    return launch_on(device, &moe4_router_norm_kernel, call->dims[MOE4_DIM_TOKENS], &params,
                     call->stream);
}
