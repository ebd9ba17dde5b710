/* What the GEMMs of every schedule share: finding a panel, and the epilogue, which is all that
 * follows a chain in the recipe. */
#pragma once

#include "common/numeric/activation.h"
#include "kernels/formats/packing.h"
#include "kernels/kernels.h"
#include "kernels/ptx/ptx.cuh"

/* An expert's `count` values in one of a packing's arrays. */
template <class Value>
MOE4_DEVICE const Value *of_expert(const Value *own, const Value *shared, int expert,
                                   size_t count) {
    int place = expert - (shared != nullptr);
    return place < 0 ? shared : own + static_cast<uint32_t>(place) * count;
}

MOE4_DEVICE float2 alphas_of(const moe4_packed &packed, int expert) {
    return __ldg(reinterpret_cast<const float2 *>(
        of_expert<float>(packed.alphas, packed.shared_alphas, expert, 2)));
}

/* `panel_bytes` is the size of one unit of each of a panel's tiles. */
MOE4_DEVICE const uint8_t *panel_start(const moe4_packed &packed, int expert, int panel,
                                       uint32_t panel_bytes) {
    size_t all_units = size_t{panel_bytes} * static_cast<uint32_t>(packed.units);
    return of_expert<uint8_t>(packed.weights, packed.shared_weights, expert,
                              all_units * static_cast<uint32_t>(packed.panels)) +
           all_units * static_cast<uint32_t>(panel);
}

/* The alpha and the bias of rows r and r + 8 of a tile. */
struct TileScaling {
    static constexpr float NO_BIAS = -0.0f; /* adding -0 changes nothing, not even a zero's sign */

    float alpha[2], bias[2];

    static MOE4_DEVICE TileScaling without_biases(float2 alphas) {
        return {{alphas.x, alphas.y}, {NO_BIAS, NO_BIAS}};
    }

    MOE4_DEVICE void load(const moe4_packed &packed, int expert, int tile,
                          int r = threadIdx.x % 32 / 4) {
        *this = without_biases(alphas_of(packed, expert));
        if (!packed.biases)
            return;
        const float *biases = of_expert<float>(packed.biases, packed.shared_biases, expert,
                                               packed.panels * MOE4_PANEL_ROWS);
#pragma unroll
        for (int half = 0; half < 2; half++)
            bias[half] = __ldg(biases + tile * MOE4_TILE_ROWS + r + 8 * half);
    }

    MOE4_DEVICE float scale(float sum, int half) const {
        return fmaf(sum, alpha[half], bias[half]);
    }

    /* `acc` is a lane's four accumulators of a 16 x 8 fragment. Gives one row's pair, for two
     * routes. */
    MOE4_DEVICE uint32_t apply(const float *acc, int half) const {
        return round_pair(scale(acc[2 * half], half), scale(acc[2 * half + 1], half));
    }
};

template <int N>
MOE4_DEVICE void round_in_place(float (&acc)[N]) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
        uint32_t pair = round_pair(acc[i], acc[i + 1]);
        acc[i] = low_of(pair), acc[i + 1] = high_of(pair);
    }
}

/* These call work(form) with a constant, so that a run of values shares one branch. */
template <class Work>
MOE4_DEVICE auto with_ungated_form(moe4_activation activation, Work work) {
    if (activation == MOE4_ACTIVATION_SILU)
        return work(MOE4_ACTIVATION_SILU);
    if (activation == MOE4_ACTIVATION_GELU_TANH)
        return work(MOE4_ACTIVATION_GELU_TANH);
    if (activation == MOE4_ACTIVATION_RELU2)
        return work(MOE4_ACTIVATION_RELU2);
    return work(MOE4_ACTIVATION_GELU);
}

template <class Work>
MOE4_DEVICE auto with_form(moe4_activation activation, Work work) {
    if (activation == MOE4_ACTIVATION_SILU || !moe4_activation_needs_gate(activation))
        return with_ungated_form(activation, work);
    if (activation == MOE4_ACTIVATION_SOFT_CAPPED_SILU)
        return work(MOE4_ACTIVATION_SOFT_CAPPED_SILU);
    return work(MOE4_ACTIVATION_CLAMPED_SILU);
}

/* These overloads compute h of a run of 2 or 8 bf16. */
MOE4_DEVICE uint32_t gated_as(moe4_activation form, const moe4_gating &gating, uint32_t g,
                              uint32_t u) {
    return round_pair(moe4_gated_as(form, &gating, low_of(g), low_of(u)),
                      moe4_gated_as(form, &gating, high_of(g), high_of(u)));
}

MOE4_DEVICE uint4 gated_as(moe4_activation form, const moe4_gating &gating, uint4 g, uint4 u) {
    return {gated_as(form, gating, g.x, u.x), gated_as(form, gating, g.y, u.y),
            gated_as(form, gating, g.z, u.z), gated_as(form, gating, g.w, u.w)};
}

template <class Run>
MOE4_DEVICE Run gated(const moe4_gating &gating, Run g, Run u) {
    return with_form(
        gating.activation, [&](moe4_activation form) __attribute__((always_inline)) {
            return gated_as(form, gating, g, u);
        });
}

constexpr uint32_t ONES = 0x3f803f80; /* act(u) is act(u) * 1, to the bit */

MOE4_DEVICE uint32_t activated(const moe4_gating &gating, uint32_t u) {
    return with_ungated_form(
        gating.activation, [&](moe4_activation form) __attribute__((always_inline)) {
            return gated_as(form, gating, u, ONES);
        });
}

MOE4_DEVICE uint4 activated(const moe4_gating &gating, uint4 u) {
    return with_ungated_form(
        gating.activation, [&](moe4_activation form) __attribute__((always_inline)) {
            return gated_as(form, gating, u, uint4{ONES, ONES, ONES, ONES});
        });
}

/* A pair whose activation is a call, for a kernel with too many epilogues to inline it in each. */
struct CalledPair {
    uint32_t bits;
};

/* The activation comes by value, so that one without constants waits for no load. */
static inline __device__ __noinline__ uint32_t call_gated(moe4_activation activation,
                                                          const moe4_gating &gating, uint32_t g,
                                                          uint32_t u) {
    return with_form(activation,
                     [&](moe4_activation form) { return gated_as(form, gating, g, u); });
}

MOE4_DEVICE CalledPair gated(const moe4_gating &gating, CalledPair g, CalledPair u) {
    return {call_gated(gating.activation, gating, g.bits, u.bits)};
}

MOE4_DEVICE CalledPair activated(const moe4_gating &gating, CalledPair u) {
    return gated(gating, u, CalledPair{ONES});
}

/* A route and a column of the tensors that are in route order. */
struct Place {
    int route, column;

    template <class Value>
    MOE4_DEVICE Value *in(Value *tensor, int width) const {
        return tensor + (static_cast<size_t>(route) * width + column);
    }
};

template <class Where, class Run>
MOE4_DEVICE void store_run(uint16_t *tensor, int width, Where place, Run values) {
    *reinterpret_cast<Run *>(place.in(tensor, width)) = values;
}

template <class Where, class Run>
MOE4_DEVICE void store_if_wanted(uint16_t *tensor, int width, Where place, Run values) {
    if (tensor)
        store_run(tensor, width, place, values);
}

/* These store a run of a route's outputs, and of its taps. */
template <class Where, class Run>
MOE4_DEVICE void store_gated(const moe4_gemm &gemm, Where place, Run g, Run u) {
    int width = gemm.packed.rows / 2;
    store_if_wanted(gemm.g, width, place, g);
    store_if_wanted(gemm.u, width, place, u);
    store_run(gemm.out, width, place, gated(gemm.gating, g, u));
}

template <class Where, class Run>
MOE4_DEVICE void store_activated(const moe4_gemm &gemm, Where place, Run u) {
    store_if_wanted(gemm.u, gemm.packed.rows, place, u);
    store_run(gemm.out, gemm.packed.rows, place, activated(gemm.gating, u));
}

template <class Where, class Run>
MOE4_DEVICE void store_plain(const moe4_gemm &gemm, Where place, Run values) {
    store_run(gemm.out, gemm.packed.rows, place, values);
}

MOE4_DEVICE void store_unrounded(const moe4_gemm &gemm, Place place, float value) {
    *place.in(gemm.out_f32, gemm.packed.rows) = value;
    store_if_wanted(gemm.out, gemm.packed.rows, place, static_cast<uint16_t>(round_pair(value, 0)));
}
