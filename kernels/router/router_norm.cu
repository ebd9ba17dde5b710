/* A norm of a block: y = bf16(rms_norm(x) * weights), with a CTA for each row. */
#include "common/numeric/rms_norm.h"
#include "kernels/builds.cuh"
#include "kernels/ptx/ptx.cuh"
#include "kernels/router/route.h"

namespace {

__global__ void __launch_bounds__(MOE4_NORM_THREADS)
    router_norm(const __grid_constant__ moe4_router_norm_params params) {
    __shared__ float warps[MOE4_NORM_WARPS];
    const uint16_t *x = params.x + static_cast<size_t>(blockIdx.x) * params.hidden;
    uint16_t *y = params.y + static_cast<size_t>(blockIdx.x) * params.hidden;
    pdl_wait_and_launch_dependents();
    /* Two calls, so that the usual one's loop has no weights in it. */
    float inverse =
        params.scales_first
            ? moe4_cta_inverse_rms(x, params.weights, params.hidden, params.epsilon, warps)
            : moe4_cta_inverse_rms(x, nullptr, params.hidden, params.epsilon, warps);
    for (int column = 8 * threadIdx.x; column < params.hidden; column += 8 * MOE4_NORM_THREADS) {
        uint4 piece = __ldcg(reinterpret_cast<const uint4 *>(x + column));
        uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
        const float *weights = params.weights + column;
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = round_pair(moe4_normalized(low_of(pairs[i]), inverse, weights[2 * i]),
                                  moe4_normalized(high_of(pairs[i]), inverse, weights[2 * i + 1]));
        *reinterpret_cast<uint4 *>(y + column) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
}

} // namespace

MOE4_KERNEL(moe4_router_norm_kernel, "router_norm", router_norm, MOE4_NORM_THREADS, 0, 0, 0);
