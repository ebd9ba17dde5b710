/* The decoders of segment_packing.h's units. Beside the A fragments, they give the weights' factors
 * in a promoted sum: one for each segment, and one for the whole row. */
#pragma once

#include "kernels/formats/decoders.cuh"
#include "kernels/formats/segment_packing.h"

/* For each drop, the E4M3 codes of the eight magnitudes of E2M1. It lives in shared memory. */
struct FoldTable {
    uint2 rows[MOE4_FOLD_ONLY_ZERO + 1];

    /* The whole CTA calls this, before a barrier. */
    MOE4_DEVICE void fill() {
        if (threadIdx.x < sizeof rows)
            reinterpret_cast<uint8_t *>(rows)[threadIdx.x] =
                moe4_fold_code(threadIdx.x % 8, threadIdx.x / 8);
    }
};

struct W8a8Decoder {
    using Step = E4m3Step;
    static constexpr int MAX_UNIT_BYTES = sizeof(moe4_w8a8_unit);
    static constexpr bool FOLDS = false;

    const moe4_w8a8_unit *unit;
    float2 scales;

    static MOE4_DEVICE int unit_bytes(const moe4_packed &packed) {
        return packed.unit_bytes;
    }

    MOE4_DEVICE void fetch(const void *from, int bytes) {
        unit = static_cast<const moe4_w8a8_unit *>(from);
        scales = *reinterpret_cast<const float2 *>(
            unit->scales[bytes == MOE4_W8A8_BLOCKS_BYTES ? 0 : threadIdx.x % 32 / 4]);
    }

    template <bool>
    MOE4_DEVICE void decode(int step, const FoldTable &, uint32_t (&a)[4]) const {
        uint32_t lane = threadIdx.x % 32;
        ldmatrix(a, unit->codes[lane / 8 % 2][2 * step + lane / 16][lane % 8]);
    }

    MOE4_DEVICE float segment_scale(int half) const {
        return half ? scales.y : scales.x;
    }

    MOE4_DEVICE float row_scale(int) const {
        return 1;
    }
};

struct W4a8Decoder {
    using Step = E4m3Step;
    static constexpr int MAX_UNIT_BYTES = sizeof(moe4_w4a8_unit);
    static constexpr bool FOLDS = true;

    uint4 codes[MOE4_UNIT_STEPS / 2];
    uint2 drops;

    static MOE4_DEVICE int unit_bytes(const moe4_packed &) {
        return MAX_UNIT_BYTES;
    }

    MOE4_DEVICE void fetch(const void *from, int) {
        const moe4_w4a8_unit &unit = *static_cast<const moe4_w4a8_unit *>(from);
        drops = *reinterpret_cast<const uint2 *>(unit.drops[threadIdx.x % 32 / 4]);
#pragma unroll
        for (int i = 0; i < MOE4_UNIT_STEPS / 2; i++)
            codes[i] = *reinterpret_cast<const uint4 *>(unit.codes[i][threadIdx.x % 32]);
    }

    /* Where the tensor cores are mostly idle, the integer pipe is the limit. A dot product then
     * picks a byte or a half in another pipe. */
    template <bool BY_DOT_PRODUCTS>
    MOE4_DEVICE void decode(int step, const FoldTable &table, uint32_t (&a)[4]) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t offsets = (half ? drops.y : drops.x) & MOE4_W4A8_DROPS;
            uint32_t offset = BY_DOT_PRODUCTS ? __dp4a(offsets, 1u << 8 * step, 0u)
                                              : __byte_perm(offsets, 0, 0x4440 + step);
            uint2 folded = *reinterpret_cast<const uint2 *>(
                reinterpret_cast<const uint8_t *>(table.rows) + offset);
            uint32_t word = word_of(codes[step / 2], step % 2 * 2 + half);
            uint32_t magnitudes = word & MOE4_W4A8_MAGNITUDES;
            uint32_t later =
                BY_DOT_PRODUCTS ? __dp2a_lo(magnitudes, 1u << 8, 0u) : magnitudes >> 16;
            a[half] = mask_and_set(word, MOE4_W4A8_SIGNS, look_up_bytes(folded, magnitudes));
            a[half + 2] = mask_and_set(word << 4, MOE4_W4A8_SIGNS, look_up_bytes(folded, later));
        }
    }

    MOE4_DEVICE float segment_scale(int) const {
        return 1;
    }

    MOE4_DEVICE float row_scale(int half) const {
        return moe4_folded_row_scale(moe4_unpack_top_scale(half ? drops.y : drops.x));
    }
};

/* The A fragments of a unit. */
using SegmentOperands = uint32_t[MOE4_UNIT_STEPS][4];

template <bool BY_DOT_PRODUCTS = false, class Decoder>
MOE4_DEVICE void decode_segment(const Decoder &decoder, const FoldTable &table,
                                SegmentOperands &a) {
#pragma unroll
    for (int step = 0; step < MOE4_UNIT_STEPS; step++)
        decoder.template decode<BY_DOT_PRODUCTS>(step, table, a[step]);
#pragma unroll
    for (int step = 0; step < MOE4_UNIT_STEPS; step++)
        fence_operands(a[step]);
}

/* Starts a segment's chains from +0, against the swizzled rows at a shared address. An operand is a
 * step's fragment, or its descriptor. `zero` is 0. */
template <int ACCUMULATORS, class Operand>
MOE4_DEVICE void start_segment(float (&chains)[ACCUMULATORS], const Operand (&a)[MOE4_UNIT_STEPS],
                               uint32_t inputs_at, int zero = 0) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < MOE4_UNIT_STEPS; step++)
        wgmma_e4m3(chains, a[step], SwizzledRows::descriptor_at(inputs_at, step), step ? 1 : zero);
    wgmma_commit();
}

/* These take a lane's four values of a fragment: rows r and r + 8, by two routes. */
template <class Decoder>
MOE4_DEVICE void promote(float *sums, const float *chains, float2 input_scales,
                         const Decoder &decoder) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        sums[i] =
            fmaf(chains[i],
                 (i % 2 ? input_scales.y : input_scales.x) * decoder.segment_scale(i / 2), sums[i]);
}

template <class Decoder, int ACCUMULATORS>
MOE4_DEVICE void apply_row_scales(float (&sums)[ACCUMULATORS], const Decoder &decoder) {
    const float scales[] = {decoder.row_scale(0), decoder.row_scale(1)};
#pragma unroll
    for (int i = 0; i < ACCUMULATORS; i++)
        sums[i] *= scales[i / 2 % 2];
}
