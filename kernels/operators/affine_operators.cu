/* Affine weights on buffers. A tensor is one stream of codes, and a piece's 8 fill `bits` bytes. */
#include "common/numeric/activation.h"
#include "common/numeric/affine.h"
#include "common/numeric/lanes.h"
#include "common/operators/affine.h"
#include "kernels/builds.cuh"
#include "kernels/operators/matrix.h"
#include "kernels/ptx/ptx.cuh"

#include <cuda_fp16.h>

namespace {

constexpr int THREADS = MOE4_MATRIX_THREADS;
constexpr int WARPS = THREADS / MOE4_LANES;

/* The `count` bits from bit `first`, and perhaps more above them. They must lie within two words,
 * as a piece of every width does. It reads no word that holds none of them. */
MOE4_DEVICE uint64_t read_bits(const uint32_t *stream, size_t first, int count) {
    const uint32_t *at = stream + first / 32;
    int shift = static_cast<int>(first % 32);
    uint64_t high = shift + count > 32 ? at[1] : 0;
    return (high << 32 | at[0]) >> shift;
}

MOE4_DEVICE uint64_t read_piece(const uint32_t *stream, size_t piece, int bits) {
    return read_bits(stream, piece * (MOE4_PIECE * bits), MOE4_PIECE * bits);
}

MOE4_DEVICE uint32_t code_in(uint64_t codes, int bits, int index) {
    return static_cast<uint32_t>(codes >> index * bits) & ((1u << bits) - 1);
}

MOE4_DEVICE float parameter_at(const void *tensor, moe4_dtype dtype, size_t index) {
    if (dtype == MOE4_F32)
        return static_cast<const float *>(tensor)[index];
    uint16_t narrow = static_cast<const uint16_t *>(tensor)[index];
    return dtype == MOE4_BF16 ? low_of(narrow) : __half2float(__ushort_as_half(narrow));
}

/* Computes moe4_affine_fma_bf16 of both halves. */
MOE4_DEVICE uint32_t fma_pairs(uint32_t q, uint32_t scales, uint32_t offsets) {
    uint32_t pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(q), "r"(scales), "r"(offsets));
    return pair;
}

struct Group {
    float scale, offset;

    MOE4_DEVICE Group(const moe4_affine_matrix &matrix, size_t weight)
        : scale(parameter_at(matrix.scales, matrix.dtype, weight >> matrix.group_shift)),
          offset(parameter_at(matrix.offsets, matrix.dtype, weight >> matrix.group_shift)) {}

    MOE4_DEVICE float add_product(float sum, float x, uint32_t q) const {
        return fmaf(x, fmaf(static_cast<float>(q), scale, offset), sum);
    }
};

__global__ void __launch_bounds__(THREADS)
    pack(const __grid_constant__ moe4_affine_pack_params params) {
    size_t piece = static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x;
    pdl_wait_and_launch_dependents();
    if (piece >= params.pieces)
        return;
    if (!params.unpacks) {
        moe4_affine_pack_eight(static_cast<const uint8_t *>(params.from) + piece * MOE4_PIECE,
                               params.bits,
                               static_cast<uint8_t *>(params.to) + piece * params.bits);
        return;
    }
    uint64_t codes = read_piece(static_cast<const uint32_t *>(params.from), piece, params.bits);
    uint64_t bytes = 0;
#pragma unroll
    for (int i = 0; i < MOE4_PIECE; i++)
        bytes |= static_cast<uint64_t>(code_in(codes, params.bits, i)) << 8 * i;
    static_cast<uint64_t *>(params.to)[piece] = bytes;
}

__global__ void __launch_bounds__(THREADS)
    dequantize(const __grid_constant__ moe4_affine_dequantize_params params) {
    const moe4_affine_matrix &matrix = params.matrix;
    size_t piece = static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x;
    pdl_wait_and_launch_dependents();
    if (piece >= params.pieces)
        return;
    uint64_t codes = read_piece(matrix.packed, piece, matrix.bits);
    Group group(matrix, piece * MOE4_PIECE);
    uint32_t scales = round_pair(group.scale, group.scale);
    uint32_t offsets = round_pair(group.offset, group.offset);
    auto pair = [&](int first) {
        float low = static_cast<float>(code_in(codes, matrix.bits, first));
        float high = static_cast<float>(code_in(codes, matrix.bits, first + 1));
        if (matrix.dtype == MOE4_BF16)
            return fma_pairs(round_pair(low, high), scales, offsets);
        return round_pair(fmaf(low, group.scale, group.offset),
                          fmaf(high, group.scale, group.offset));
    };
    static_cast<uint4 *>(params.values)[piece] = {pair(0), pair(2), pair(4), pair(6)};
}

/* A lane's sum, for a width whose runs are whole pieces. `first` is the row's first weight. */
template <int BITS>
MOE4_DEVICE float sum_runs(const moe4_affine_matrix &matrix, size_t first, const uint16_t *x,
                           int columns, int lane) {
    constexpr int RUN = MOE4_AFFINE_RUN(BITS);
    static_assert(RUN * BITS == 64 && RUN % MOE4_PIECE == 0, "one load a run");
    float sum = 0.0f;
    for (int column = lane * RUN; column < columns; column += MOE4_LANES * RUN) {
        uint64_t codes = reinterpret_cast<const uint64_t *>(matrix.packed)[(first + column) / RUN];
        Group group(matrix, first + column);
#pragma unroll
        for (int start = 0; start < RUN; start += MOE4_PIECE) {
            uint4 piece = *reinterpret_cast<const uint4 *>(x + column + start);
            const uint32_t pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
            for (int i = 0; i < MOE4_PIECE; i++)
                sum = group.add_product(sum, i % 2 ? high_of(pairs[i / 2]) : low_of(pairs[i / 2]),
                                        code_in(codes, BITS, start + i));
        }
    }
    return sum;
}

/* A lane's sum, for the widths whose runs are one column. */
MOE4_DEVICE float sum_columns(const moe4_affine_matrix &matrix, size_t first, const uint16_t *x,
                              int columns, int lane) {
    float sum = 0.0f;
    for (int column = lane; column < columns; column += MOE4_LANES) {
        uint64_t code = read_bits(matrix.packed, (first + column) * matrix.bits, matrix.bits);
        sum = Group(matrix, first + column)
                  .add_product(sum, low_of(x[column]), code_in(code, matrix.bits, 0));
    }
    return sum;
}

MOE4_DEVICE float dot(const moe4_affine_matrix &matrix, size_t first, const uint16_t *x,
                      int columns) {
    int lane = threadIdx.x % MOE4_LANES;
    return moe4_warp_tree(matrix.bits == 4   ? sum_runs<4>(matrix, first, x, columns, lane)
                          : matrix.bits == 8 ? sum_runs<8>(matrix, first, x, columns, lane)
                                             : sum_columns(matrix, first, x, columns, lane));
}

__global__ void __launch_bounds__(THREADS)
    selected_pair(const __grid_constant__ moe4_affine_pair_params params) {
    pdl_wait_and_launch_dependents();
    for (size_t at = static_cast<size_t>(blockIdx.x) * WARPS + threadIdx.x / MOE4_LANES;
         at < params.outputs; at += static_cast<size_t>(gridDim.x) * WARPS) {
        size_t route = at / params.rows, row = at % params.rows;
        int32_t id = params.ids[route];
        uint32_t pair = 0;
        if (id >= 0 && id < params.experts) {
            const uint16_t *x = params.x + route / params.top_k * params.columns;
            size_t first = (static_cast<size_t>(id) * params.rows + row) * params.columns;
            pair = round_pair(dot(params.gate, first, x, params.columns),
                              dot(params.up, first, x, params.columns));
        }
        if (threadIdx.x % MOE4_LANES != 0)
            continue;
        params.g[at] = static_cast<uint16_t>(pair);
        params.u[at] = static_cast<uint16_t>(pair >> 16);
        if (params.h)
            params.h[at] =
                moe4_f32_to_bf16(moe4_gated(&params.gating, low_of(pair), high_of(pair)));
    }
}

} // namespace

MOE4_KERNEL(moe4_affine_pack_kernel, "affine_pack", pack, THREADS, 0, 0, 0);
MOE4_KERNEL(moe4_affine_dequantize_kernel, "affine_dequantize", dequantize, THREADS, 0, 0, 0);
MOE4_KERNEL(moe4_affine_pair_kernel, "affine_pair", selected_pair, THREADS, 0, 0, 0);
