/* The combine and the tensor-core step: from a checked call to a launch on its stream. */
#include "gpu/gpu.h"

moe4_combine_params moe4_combine_of(const moe4_call *call, moe4_combine_params params) {
    params.tokens = (int32_t)call->dims[MOE4_DIM_TOKENS];
    params.top_k = (int32_t)call->dims[MOE4_DIM_TOP_K];
    params.hidden = (int32_t)call->dims[MOE4_DIM_HIDDEN];
    params.experts = (int32_t)call->dims[MOE4_DIM_EXPERTS];
    params.shared = call->shared;
    params.shared_is_route = call->shared_expert != NULL;
    return params;
}

moe4_status moe4_launch_combine(const moe4_device *gpu, moe4_combine_params params, void *stream) {
    int64_t warps = params.tokens * moe4_divide_up(params.hidden, MOE4_COMBINE_WARP_COLUMNS);
    return moe4_launch_threads(gpu, &moe4_combine_kernel, 32 * warps, &params, stream);
}

moe4_status moe4_gpu_combine(moe4_device *device, const moe4_call *call) {
    moe4_combine_params params = {
        .d = call->tensors[MOE4_COMBINE_D],
        .ids = call->tensors[MOE4_COMBINE_IDS],
        .weights = call->tensors[MOE4_COMBINE_WEIGHTS],
        .y = call->tensors[MOE4_COMBINE_Y],
        .first_expert = call->first_expert,
    };
    return moe4_launch_combine(device, moe4_combine_of(call, params), call->stream);
}

moe4_status moe4_gpu_step(moe4_device *device, const moe4_call *call) {
    moe4_step_params params = {
        .a = call->tensors[MOE4_STEP_A],
        .b = call->tensors[MOE4_STEP_B],
        .c = call->tensors[MOE4_STEP_C],
        .d = call->tensors[MOE4_STEP_D],
        .f16 = call->op == MOE4_OP_STEP_F16,
    };
    bool by_wgmma = call->schedule == MOE4_SCHEDULE_PREFILL && !moe4_is_portable(device);
    const moe4_kernel *kernel = by_wgmma ? &moe4_step_wgmma_kernel : &moe4_step_mma_kernel;
    if (call->op == MOE4_OP_STEP_E4M3) {
        MOE4_TRY(moe4_check_has_fp8_kernels(device, "operator", "step_e4m3"));
        kernel = &moe4_step_e4m3_kernel;
    }
    return moe4_launch(device, kernel, call->dims[MOE4_DIM_TOKENS], &params, call->stream);
}
