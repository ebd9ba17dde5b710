/* Quantizing a segment of a row to E4M3, which eight neighbouring lanes do together. It gives the
 * bits of common/numeric/e4m3_quantize.h. */
#pragma once

#include "common/numeric/e4m3_quantize.h"
#include "kernels/ptx/ptx.cuh"

constexpr int SEGMENT_LANES = 8;

/* Each half of the result has the larger magnitude of the two there, or NaN, and any sign. */
MOE4_DEVICE uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

/* From each lane's pair of magnitudes, the `largest` of moe4_segment_scale. The whole warp calls
 * this. */
template <int LANES = SEGMENT_LANES>
MOE4_DEVICE uint32_t largest_of_lanes(uint32_t pair) {
#pragma unroll
    for (int distance = 1; distance < LANES; distance *= 2)
        pair = larger_magnitudes(pair, __shfl_xor_sync(ALL_LANES, pair, distance));
    return larger_magnitudes(pair, pair >> 16) & 0x7fff;
}

/* A lane's share: 8 columns in each half of the segment, so that accesses fill their sectors. */
struct SegmentShare {
    uint4 halves[2];

    static MOE4_DEVICE int first_column(int half) {
        return half * (MOE4_SEGMENT_COLUMNS / 2) + threadIdx.x % SEGMENT_LANES * 8;
    }

    /* `columns` are those that the row has from the segment's first on. The rest are zeros. */
    static MOE4_DEVICE SegmentShare load(const uint16_t *segment, int columns) {
        SegmentShare share;
#pragma unroll
        for (int half = 0; half < 2; half++)
            share.halves[half] =
                first_column(half) < columns
                    ? __ldcg(reinterpret_cast<const uint4 *>(segment + first_column(half)))
                    : uint4{};
        return share;
    }

    MOE4_DEVICE uint32_t magnitudes() const {
        auto of = [](uint4 piece) {
            return larger_magnitudes(larger_magnitudes(piece.x, piece.y),
                                     larger_magnitudes(piece.z, piece.w));
        };
        return larger_magnitudes(of(halves[0]), of(halves[1]));
    }

    /* Padding stays zero even where the inverse is not finite. */
    MOE4_DEVICE uint2 codes(int half, float inverse_scale, int columns) const {
        auto of = [&](uint32_t first, uint32_t second) {
            return round_to_e4m3({low_of(first) * inverse_scale, high_of(first) * inverse_scale,
                                  low_of(second) * inverse_scale, high_of(second) * inverse_scale});
        };
        uint2 words = {of(halves[half].x, halves[half].y), of(halves[half].z, halves[half].w)};
        return first_column(half) < columns ? words : uint2{};
    }
};

/* The magnitudes of this lane's shares in every `stride`-th segment of a row, from `first`. */
MOE4_DEVICE uint32_t magnitudes_in_row(const uint16_t *row, int columns, int first, int stride) {
    constexpr int AT_ONCE = 4;
    uint32_t pair = 0;
#pragma unroll 1
    for (int segment = first; segment * MOE4_SEGMENT_COLUMNS < columns;) {
        SegmentShare shares[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; i++, segment += stride)
            shares[i] = SegmentShare::load(row + segment * MOE4_SEGMENT_COLUMNS,
                                           columns - segment * MOE4_SEGMENT_COLUMNS);
#pragma unroll
        for (const SegmentShare &share : shares)
            pair = larger_magnitudes(pair, share.magnitudes());
    }
    return pair;
}
