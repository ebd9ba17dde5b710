/* The arithmetic of every weighted sum of rows, on pieces of 16 bytes: each column's f32 sum starts
 * at +0, takes fmaf(weight, value, sum) for each row in turn, and is rounded once. */
#pragma once

#include "common/core/shared_term.h"
#include "common/numeric/activation.h"
#include "kernels/ptx/ptx.cuh"

#include <cuda_fp16.h>

template <moe4_dtype DTYPE>
constexpr int PIECE_COLUMNS = DTYPE == MOE4_F32 ? 4 : 8;

/* `acc` holds the piece's columns. */
template <moe4_dtype DTYPE>
MOE4_DEVICE void accumulate_piece(float *acc, float weight, uint4 piece) {
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if constexpr (DTYPE == MOE4_F32) {
            acc[i] = fmaf(weight, __uint_as_float(words[i]), acc[i]);
        } else {
            float2 pair = DTYPE == MOE4_BF16
                              ? float2{low_of(words[i]), high_of(words[i])}
                              : __half22float2(reinterpret_cast<const __half2 &>(words[i]));
            acc[2 * i] = fmaf(weight, pair.x, acc[2 * i]);
            acc[2 * i + 1] = fmaf(weight, pair.y, acc[2 * i + 1]);
        }
    }
}

MOE4_DEVICE float shared_weight(const moe4_shared_term &term, size_t token) {
    size_t slot = token * term.stride;
    bool is_fused = term.weights && (!term.ids || __ldcg(term.ids + slot) == term.id);
    return is_fused      ? __ldcg(term.weights + slot)
           : term.logits ? moe4_sigmoid(__ldcg(term.logits + token))
                         : 1.0f;
}

/* A NaN comes out canonical: the GPU's fmaf and its conversions give no other. */
template <moe4_dtype DTYPE>
MOE4_DEVICE uint4 round_piece(const float *acc) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if constexpr (DTYPE == MOE4_F32) {
            words[i] = __float_as_uint(acc[i]);
        } else if constexpr (DTYPE == MOE4_BF16) {
            words[i] = round_pair(acc[2 * i], acc[2 * i + 1]);
        } else {
            __half2 pair = __floats2half2_rn(acc[2 * i], acc[2 * i + 1]);
            words[i] = reinterpret_cast<const uint32_t &>(pair);
        }
    }
    return {words[0], words[1], words[2], words[3]};
}
