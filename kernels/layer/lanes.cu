/* NVFP4 GEMMs on CUDA cores, for the variants that sum by lanes. They read the same packing as the
 * tensor cores. A CTA takes a route's tile, and warp r its rows r and r + 8. */
#include "common/numeric/lanes.h"
#include "kernels/builds.cuh"
#include "kernels/layer/epilogue.cuh"
#include "kernels/layer/routes.cuh"

namespace {

constexpr int THREADS = 8 * 32;

struct Rows {
    const moe4_nvfp4_unit *first_unit;
    const uint32_t *inputs; /* of x, two to a word */
    TileScaling scaling;

    /* These two give the scales of the warp's rows at a step, and the codes at columns 2 * c and 2
     * * c + 1. */
    MOE4_DEVICE uint32_t scales(int step) const {
        return moe4_unpack_scales(unit(step).scales[threadIdx.x / 32][step % MOE4_UNIT_STEPS / 2],
                                  step);
    }

    MOE4_DEVICE uint32_t codes(int step, int c, int half) const {
        uint32_t word = unit(step).codes[threadIdx.x / 32 * 4 + c % 4][step % MOE4_UNIT_STEPS];
        return c < 4 ? moe4_unpack_codes(word, half) : moe4_unpack_codes(word, 2 + half);
    }

    MOE4_DEVICE const moe4_nvfp4_unit &unit(int step) const {
        return first_unit[step / MOE4_UNIT_STEPS * MOE4_PANEL_TILES];
    }
};

MOE4_DEVICE float half_of(uint32_t pair, int half) {
    return half ? high_of(pair) : low_of(pair);
}

/* A lane takes runs of 2 columns, on w = code * (scale * global scale). Alpha is the global scale
 * here. */
MOE4_DEVICE void sum_pairs(const Rows &rows, int columns, float (&sums)[2]) {
#pragma unroll 4
    for (int pair = threadIdx.x % 32; 2 * pair < columns; pair += 32) {
        uint32_t x = __ldcg(rows.inputs + pair), scales = rows.scales(pair / 8);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float scale = half_of(scales, half) * 0x1p-119f * rows.scaling.alpha[half];
            uint32_t codes = rows.codes(pair / 8, pair % 8, half);
            sums[half] = fmaf(low_of(x), low_of(codes) * 0x1p126f * scale, sums[half]);
            sums[half] = fmaf(high_of(x), high_of(codes) * 0x1p126f * scale, sums[half]);
        }
    }
}

/* A lane takes runs of 16 columns. An NVFP4 block's sum of products has at most 20 bits, so adding
 * it is the recipe's fmaf of the codes' dot product and the two scales. */
MOE4_DEVICE void sum_blocks(const Rows &rows, int columns, float (&sums)[2]) {
    for (int step = threadIdx.x % 32; step * MOE4_TILE_DEPTH < columns; step += 32) {
        const uint4 *inputs = reinterpret_cast<const uint4 *>(rows.inputs) + 2 * step;
        uint4 first = __ldcg(inputs), second = __ldcg(inputs + 1);
        const uint32_t x[] = {first.x,  first.y,  first.z,  first.w,
                              second.x, second.y, second.z, second.w};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float scale = half_of(rows.scales(step), half), exact = 0;
#pragma unroll
            for (int c = 0; c < 8; c++) {
                uint32_t codes = rows.codes(step, c, half);
                exact = fmaf(low_of(x[c]), low_of(codes) * scale, exact);
                exact = fmaf(high_of(x[c]), high_of(codes) * scale, exact);
            }
            sums[half] += exact;
        }
    }
}

MOE4_DEVICE uint16_t rounded(float value) {
    return static_cast<uint16_t>(round_pair(value, 0));
}

/* `values` are those of the warp's two rows. */
MOE4_DEVICE void store(const moe4_gemm &gemm, int route, int tile, const float (&values)[2]) {
    int r = threadIdx.x / 32;
    if (gemm.epilogue == MOE4_EPILOGUE_GATED) {
        Place place = {route, 8 * tile + r};
        int width = gemm.packed.rows / 2;
        store_if_wanted(gemm.g, width, place, rounded(values[0]));
        store_if_wanted(gemm.u, width, place, rounded(values[1]));
        *place.in(gemm.out, width) = rounded(moe4_gated(&gemm.gating, values[0], values[1]));
        return;
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
        Place place = {route, MOE4_TILE_ROWS * tile + 8 * half + r};
        if (gemm.epilogue == MOE4_EPILOGUE_F32) {
            store_unrounded(gemm, place, values[half]);
        } else if (gemm.epilogue == MOE4_EPILOGUE_ACTIVATED) {
            store_if_wanted(gemm.u, gemm.packed.rows, place, rounded(values[half]));
            store_plain(gemm, place, rounded(moe4_activate(gemm.gating.activation, values[half])));
        } else {
            store_plain(gemm, place, rounded(values[half]));
        }
    }
}

template <int RUN>
MOE4_DEVICE void multiply_tile(const moe4_gemm &gemm, int route, int expert, int tile) {
    const moe4_packed &packed = gemm.packed;
    const uint8_t *panel = panel_start(packed, expert, tile / MOE4_PANEL_TILES,
                                       MOE4_PANEL_TILES * sizeof(moe4_nvfp4_unit));
    size_t input_row = route / gemm.routes_per_input;
    Rows rows = {reinterpret_cast<const moe4_nvfp4_unit *>(panel) + tile % MOE4_PANEL_TILES,
                 reinterpret_cast<const uint32_t *>(gemm.in + input_row * packed.columns),
                 {}};
    rows.scaling.load(packed, expert, tile, threadIdx.x / 32);

    float values[2] = {};
    if (RUN == 2)
        sum_pairs(rows, packed.columns, values);
    else
        sum_blocks(rows, packed.columns, values);
#pragma unroll
    for (int half = 0; half < 2; half++) {
        values[half] = moe4_warp_tree(values[half]);
        values[half] = RUN == 2 ? values[half] + rows.scaling.bias[half]
                                : rows.scaling.scale(values[half], half);
    }
    if (RUN != 2)
        round_in_place(values);
    if (threadIdx.x % 32 == 0)
        store(gemm, route, tile, values);
}

template <int RUN>
__global__ void __launch_bounds__(THREADS)
    lanes(const __grid_constant__ moe4_decode_params params) {
    pdl_wait_and_launch_dependents();
    size_t tiles = params.gemm.packed.rows / MOE4_TILE_ROWS;
    for (size_t job = blockIdx.x; job < params.routes.count * tiles; job += gridDim.x) {
        int route = job / tiles,
            expert = expert_of_route(params.routes, route, params.routes.count);
        if (expert != SKIPPED)
            multiply_tile<RUN>(params.gemm, route, expert, job % tiles);
    }
}

} // namespace

MOE4_KERNEL(moe4_lanes2_kernel, "lanes2", lanes<2>, THREADS, 0, 1, MOE4_TILE_ROWS);
MOE4_KERNEL(moe4_lanes16_kernel, "lanes16", lanes<16>, THREADS, 0, 1, MOE4_TILE_ROWS);
