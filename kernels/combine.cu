/* y = B(sum), where sum = fmaf(weight, d, sum) over a token's routes in slot order. */
#include "kernels/routes.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int BATCH = 8; /* slots whose loads are in flight together */

static_assert(MOE4_COMBINE_COLUMNS * sizeof(uint16_t) == sizeof(uint4), "one load a slot");

MOE4_DEVICE void accumulate(float (&sums)[MOE4_COMBINE_COLUMNS], float weight, uint4 d) {
    const uint32_t pairs[] = {d.x, d.y, d.z, d.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        sums[2 * i] = fmaf(weight, low_of(pairs[i]), sums[2 * i]);
        sums[2 * i + 1] = fmaf(weight, high_of(pairs[i]), sums[2 * i + 1]);
    }
}

__global__ void __launch_bounds__(THREADS)
    combine(const __grid_constant__ moe4_combine_params params) {
    if (!params.follows_products)
        wait_for_previous_kernel();
    size_t run = static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x;
    size_t runs_per_row = params.hidden / MOE4_COMBINE_COLUMNS;
    size_t token = run / runs_per_row;
    if (token >= params.tokens)
        return;
    const uint4 *column = reinterpret_cast<const uint4 *>(params.d) + run % runs_per_row;

    float sums[MOE4_COMBINE_COLUMNS] = {};
    for (int first = 0; first < params.top_k; first += BATCH) {
        size_t route = token * params.top_k + first;
        bool held[BATCH];
        float weights[BATCH];
        uint4 d[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            bool exists = first + i < params.top_k;
            int32_t id = exists ? __ldcg(params.ids + route + i) : SKIPPED;
            weights[i] = exists ? __ldcg(params.weights + route + i) : 0.0f;
            held[i] = held_expert(id, params.first_expert, params.experts) != SKIPPED;
        }
        wait_for_previous_kernel();
        let_next_kernel_start();
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            d[i] = held[i] ? __ldcg(column + (route + i) * runs_per_row) : uint4{};
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (held[i])
                accumulate(sums, weights[i], d[i]);
    }
    reinterpret_cast<uint4 *>(params.y)[run] = {
        round_pair(sums[0], sums[1]), round_pair(sums[2], sums[3]), round_pair(sums[4], sums[5]),
        round_pair(sums[6], sums[7])};
}

} // namespace

const moe4_kernel moe4_combine_kernel = {"combine", (const void *)combine, THREADS, 0, 0, 0};
