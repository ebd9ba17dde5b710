/* What some layers need between GEMMs: weighting x, the activation where gate and up were separate
 * GEMMs, and quantizing a GEMM's input. */
#include "common/numeric/nvfp4_fast.h"
#include "kernels/builds.cuh"
#include "kernels/layer/epilogue.cuh"
#include "kernels/layer/routes.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int PIECES = MOE4_PREPARED_COLUMNS / 8;
static_assert(MOE4_PREPARED_COLUMNS == static_cast<int>(MOE4_NVFP4_BLOCK), "a thread has a block");

union Run {
    uint4 pieces[PIECES];
    uint32_t pairs[MOE4_PREPARED_COLUMNS / 2];

    MOE4_DEVICE void load(const uint16_t *from) {
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            pieces[i] = __ldcg(reinterpret_cast<const uint4 *>(from) + i);
    }

    /* Gives the bits of moe4_nvfp4_round_block. */
    MOE4_DEVICE void quantize(float input_scale) {
        moe4_nvfp4_block block = moe4_nvfp4_quantize_pairs(pairs, input_scale);
        float scale = moe4_e4m3_to_f32(block.scale);
#pragma unroll
        for (int i = 0; i < MOE4_PREPARED_COLUMNS; i += 2) {
            uint32_t codes = block.codes[i / 8];
            pairs[i / 2] = round_pair(moe4_nvfp4_value_in_word(codes, i % 8) * scale,
                                      moe4_nvfp4_value_in_word(codes, i % 8 + 1) * scale);
        }
    }

    MOE4_DEVICE void store(uint16_t *to) const {
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            reinterpret_cast<uint4 *>(to)[i] = pieces[i];
    }
};

__global__ void __launch_bounds__(THREADS)
    prepare(const __grid_constant__ moe4_prepare_params params) {
    if (params.routes_are_final) /* the next GEMM may run its prologue meanwhile */
        pdl_launch_dependents();
    pdl_wait();
    pdl_launch_dependents();
    size_t index = static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x;
    size_t runs_per_row = params.columns / MOE4_PREPARED_COLUMNS;
    int route = index / runs_per_row;
    int expert = expert_of_route(params.routes, route, params.routes.count);
    if (expert == SKIPPED)
        return;
    size_t at = index * MOE4_PREPARED_COLUMNS;
    size_t earlier_rows = route - route / params.routes_per_input;

    Run run;
    run.load(params.in + at - earlier_rows * params.columns);
    if (params.weights) {
        float weight = __ldcg(params.weights + route);
#pragma unroll
        for (uint32_t &pair : run.pairs)
            pair = round_pair(weight * low_of(pair), weight * high_of(pair));
    }
    if (params.gate) {
        Run gate;
        gate.load(params.gate + at);
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            run.pieces[i] = gated(params.gating, gate.pieces[i], run.pieces[i]);
    }
    if (params.out)
        run.store(params.out + at);
    if (params.quantized) {
        run.quantize(__ldg(params.input_scales + expert));
        run.store(params.quantized + at);
    }
}

} // namespace

MOE4_KERNEL(moe4_prepare_kernel, "prepare", prepare, THREADS, 0, 0, 0);
