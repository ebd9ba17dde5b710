/* NVFP4 on buffers, and the gated activation. All of these kernels are bound by memory. */
#include "common/numeric/activation.h"
#include "common/numeric/nvfp4_fast.h"
#include "common/numeric/rms_norm.h"
#include "kernels/builds.cuh"
#include "kernels/operators/matrix.h"
#include "kernels/ptx/ptx.cuh"

namespace {

constexpr int THREADS = MOE4_MATRIX_THREADS;
constexpr int BLOCK_PIECES = MOE4_NVFP4_BLOCK / MOE4_PIECE;

static_assert(MOE4_SCALE_TILE_BYTES % THREADS == 0, "no thread lies past the tiles");

enum class Source { PLAIN, GATED, NORMALIZED };

MOE4_DEVICE moe4_scale_place thread_place(const moe4_tiled_matrix &matrix) {
    return moe4_scale_place_of(blockIdx.x * (THREADS / 32) + threadIdx.x / 32, threadIdx.x % 32,
                               matrix.tiles_across);
}

MOE4_DEVICE uint4 piece_at(const void *tensor, size_t index) {
    return static_cast<const uint4 *>(tensor)[index];
}

/* Gives function(a, b) of each column, rounded to bf16. */
template <typename Function>
MOE4_DEVICE uint4 map_pieces(uint4 a, uint4 b, Function function) {
    auto pair = [&](uint32_t x, uint32_t y) {
        return round_pair(function(low_of(x), low_of(y)), function(high_of(x), high_of(y)));
    };
    return {pair(a.x, b.x), pair(a.y, b.y), pair(a.z, b.z), pair(a.w, b.w)};
}

MOE4_DEVICE uint4 gated_piece(const moe4_gating &gating, uint4 g, uint4 u) {
    return map_pieces(g, u, [&](float gate, float up) { return moe4_gated(&gating, gate, up); });
}

template <Source SOURCE>
MOE4_DEVICE uint4 piece_to_quantize(const moe4_quantize_params &params, uint32_t row,
                                    uint32_t piece) {
    size_t index = static_cast<size_t>(row) * (params.matrix.blocks * BLOCK_PIECES) + piece;
    uint4 x = piece_at(params.x, index);
    if (SOURCE == Source::GATED)
        return gated_piece(params.gating, x, piece_at(params.factor, index));
    if (SOURCE == Source::NORMALIZED) {
        float inverse_rms = params.inverse_rms[row];
        return map_pieces(x, piece_at(params.factor, piece), [&](float value, float weight) {
            return moe4_normalized(value, inverse_rms, weight);
        });
    }
    return x;
}

/* The two loads of an NVFP4 block share their sectors, so they go through L1. */
template <Source SOURCE>
__global__ void __launch_bounds__(THREADS)
    quantize(const __grid_constant__ moe4_quantize_params params) {
    moe4_scale_place place = thread_place(params.matrix);
    pdl_wait_and_launch_dependents();
    uint8_t scale = 0;
    if (place.row < params.matrix.rows && place.block < params.matrix.blocks) {
        uint4 a = piece_to_quantize<SOURCE>(params, place.row, place.block * BLOCK_PIECES);
        uint4 b = piece_to_quantize<SOURCE>(params, place.row, place.block * BLOCK_PIECES + 1);
        const uint32_t pairs[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
        moe4_nvfp4_block block = moe4_nvfp4_quantize_pairs(pairs, params.input_scale);
        size_t index = static_cast<size_t>(place.row) * params.matrix.blocks + place.block;
        static_cast<uint2 *>(params.codes)[index] = {block.codes[0], block.codes[1]};
        scale = block.scale;
    }
    params.scales[place.offset] = scale;
}

__global__ void __launch_bounds__(MOE4_NORM_THREADS)
    inverse_rms(const __grid_constant__ moe4_quantize_params params) {
    __shared__ float warps[MOE4_NORM_WARPS];
    pdl_wait_and_launch_dependents();
    int64_t columns = params.matrix.blocks * MOE4_NVFP4_BLOCK;
    const uint16_t *x = static_cast<const uint16_t *>(params.x) + blockIdx.x * columns;
    float inverse = moe4_cta_inverse_rms(x, nullptr, columns, params.epsilon, warps);
    if (threadIdx.x == 0)
        params.inverse_rms[blockIdx.x] = inverse;
}

__global__ void __launch_bounds__(THREADS)
    retile(const __grid_constant__ moe4_retile_params params) {
    moe4_scale_place place = thread_place(params.matrix);
    bool exists = place.row < params.matrix.rows && place.block < params.matrix.blocks;
    size_t index = static_cast<size_t>(place.row) * params.matrix.blocks + place.block;
    pdl_wait_and_launch_dependents();
    if (exists)
        static_cast<uint2 *>(params.out_codes)[index] =
            static_cast<const uint2 *>(params.codes)[index];
    if (params.to_tiles)
        params.out_scales[place.offset] = exists ? params.scales[index] : 0;
    else if (exists)
        params.out_scales[index] = params.scales[place.offset];
}

MOE4_DEVICE uint4 dequantize_piece(uint32_t codes, float scale, float global_scale) {
    auto pair = [&](int first) {
        return round_pair(moe4_nvfp4_value_in_word(codes, first) * scale * global_scale,
                          moe4_nvfp4_value_in_word(codes, first + 1) * scale * global_scale);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
}

__global__ void __launch_bounds__(THREADS)
    dequantize(const __grid_constant__ moe4_dequantize_params params) {
    constexpr int PIECES = MOE4_DEQUANTIZE_PIECES;
    size_t first = static_cast<size_t>(blockIdx.x) * (THREADS * PIECES) + threadIdx.x;
    uint32_t codes[PIECES];
    uint8_t scales[PIECES];
    pdl_wait_and_launch_dependents();
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
        size_t piece = min(first + i * THREADS, params.pieces - 1);
        codes[i] = params.codes[piece];
        scales[i] = params.scales[piece / BLOCK_PIECES];
    }
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
        uint4 values = dequantize_piece(codes[i], moe4_e4m3_to_f32(scales[i]), params.global_scale);
        if (first + i * THREADS < params.pieces)
            static_cast<uint4 *>(params.values)[first + i * THREADS] = values;
    }
}

__global__ void __launch_bounds__(THREADS) gated(const __grid_constant__ moe4_gated_params params) {
    size_t piece = static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x;
    pdl_wait_and_launch_dependents();
    if (piece < params.pieces)
        static_cast<uint4 *>(params.h)[piece] =
            gated_piece(params.gating, piece_at(params.g, piece), piece_at(params.u, piece));
}

} // namespace

MOE4_KERNEL(moe4_nvfp4_quantize_kernel, "nvfp4_quantize", quantize<Source::PLAIN>, THREADS, 0, 0,
            0);
MOE4_KERNEL(moe4_nvfp4_gated_quantize_kernel, "nvfp4_gated_quantize", quantize<Source::GATED>,
            THREADS, 0, 0, 0);
MOE4_KERNEL(moe4_nvfp4_norm_quantize_kernel, "nvfp4_norm_quantize", quantize<Source::NORMALIZED>,
            THREADS, 0, 0, 0);
MOE4_KERNEL(moe4_inverse_rms_kernel, "inverse_rms", inverse_rms, MOE4_NORM_THREADS, 0, 0, 0);
MOE4_KERNEL(moe4_nvfp4_retile_kernel, "nvfp4_retile", retile, THREADS, 0, 0, 0);
MOE4_KERNEL(moe4_nvfp4_dequantize_kernel, "nvfp4_dequantize", dequantize, THREADS, 0, 0, 0);
MOE4_KERNEL(moe4_gated_activation_kernel, "gated_activation", gated, THREADS, 0, 0, 0);
