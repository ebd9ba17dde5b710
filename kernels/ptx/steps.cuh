/* A step is the tensor-core instruction that multiplies a decoder's operands. Its bits are those of
 * a moe4_step_row on the CPU. */
#pragma once

#include "kernels/ptx/wgmma.cuh"

#include <type_traits>

/* Its chains are short, and are then promoted: see segment_decoders.cuh. */
struct E4m3Step {};

template <class Decoder>
constexpr bool PROMOTES = std::is_same_v<typename Decoder::Step, E4m3Step>;

struct Bf16Step {
    static MOE4_DEVICE void mma(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
        mma_bf16(d, a, b0, b1);
    }

    template <int ACCUMULATORS>
    static MOE4_DEVICE void wgmma(float (&d)[ACCUMULATORS], const uint32_t (&a)[4], uint64_t b) {
        wgmma_bf16(d, a, b);
    }
};
