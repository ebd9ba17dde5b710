/* One tensor-core instruction on given operands, to hold the oracle's step against the hardware. */
#include "kernels/builds.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace {

constexpr int A_ROWS = 64, B_ROWS = 8, COLUMNS = 16, THREADS = 128;

/* Loads byte by byte, since the operands need no more than their own alignment here. */
MOE4_DEVICE uint16_t load_two_bytes(const uint16_t *from) {
    const uint8_t *bytes = reinterpret_cast<const uint8_t *>(from);
    return bytes[0] | bytes[1] << 8;
}

MOE4_DEVICE uint32_t load_pair(const uint16_t *values) {
    return load_two_bytes(values) | static_cast<uint32_t>(load_two_bytes(values + 1)) << 16;
}

/* Two E4M3 codes lie in a fragment just where one value of 16 bits does. */
template <bool WARPGROUP, bool E4M3 = false>
__global__ void __launch_bounds__(THREADS) step(const __grid_constant__ moe4_step_params params) {
    pdl_wait();
    size_t row =
        static_cast<size_t>(blockIdx.x) * A_ROWS + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    uint32_t column = threadIdx.x % 4 * 2;
    const uint16_t *b = static_cast<const uint16_t *>(params.b) +
                        static_cast<size_t>(blockIdx.x) * B_ROWS * COLUMNS;
    auto acc_at = [&](int i) { return (row + i / 2 * 8) * B_ROWS + column + i % 2; };

    uint32_t a[4];
    float d[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        a[i] = load_pair(static_cast<const uint16_t *>(params.a) + (row + i % 2 * 8) * COLUMNS +
                         column + i / 2 * 8);
        d[i] = params.c[acc_at(i)];
    }

    if constexpr (WARPGROUP) {
        __shared__ __align__(1024) uint16_t rows[B_ROWS * SwizzledRows::ROW_BYTES / 2];
        rows[SwizzledRows::offset(threadIdx.x / COLUMNS, threadIdx.x / 8 % 2) / 2 +
             threadIdx.x % 8] = load_two_bytes(b + threadIdx.x);
        fence_async_proxy();
        __syncthreads();
        auto multiply = [&](auto instruction) {
            fence_operands(a), fence_operands(d);
            wgmma_fence();
            instruction(SwizzledRows::descriptor(rows, 0));
            wgmma_commit();
            wgmma_wait<0>();
            fence_operands(d);
        };
        if (E4M3)
            multiply([&](uint64_t operand) { wgmma_e4m3(d, a, operand, 1); });
        else if (params.f16)
            multiply([&](uint64_t operand) { wgmma_f16(d, a, operand); });
        else
            multiply([&](uint64_t operand) { wgmma_bf16(d, a, operand); });
    } else {
        const uint16_t *mine = b + threadIdx.x % 32 / 4 * COLUMNS + column;
        if (params.f16)
            mma_f16(d, a, load_pair(mine), load_pair(mine + 8));
        else
            mma_bf16(d, a, load_pair(mine), load_pair(mine + 8));
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        params.d[acc_at(i)] = d[i];
}

} // namespace

MOE4_KERNEL(moe4_step_mma_kernel, "step_mma", step<false>, THREADS, 0, 0, 0);
#ifndef MOE4_PORTABLE
const moe4_kernel moe4_step_wgmma_kernel = {
    "step_wgmma", (const void *)step<true>, THREADS, 0, 0, 0};
const moe4_kernel moe4_step_e4m3_kernel = {
    "step_e4m3", (const void *)step<true, true>, THREADS, 0, 0, 0};
#endif
