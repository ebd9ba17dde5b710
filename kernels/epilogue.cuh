/* What every schedule does alike: finding a panel, and what follows a chain in the recipe. */
#pragma once

#include "common/numeric/activation.h"
#include "kernels/kernels.h"
#include "kernels/packing.h"
#include "kernels/ptx.cuh"

/* `panel_bytes` are those of one unit of each of a panel's tiles. */
MOE4_DEVICE const uint8_t *panel_start(const moe4_packed &packed, int expert, int panel,
                                       uint32_t panel_bytes) {
    size_t panels_before = static_cast<size_t>(expert) * packed.panels + panel;
    return packed.weights + panels_before * packed.units * panel_bytes;
}

/* The scaling of the two rows of a tile whose sums this lane holds. */
struct TileScaling {
    float alpha[2], bias[2];

    MOE4_DEVICE void load(const moe4_packed &packed, int expert, int tile) {
        size_t row = (static_cast<size_t>(expert) * packed.panels * MOE4_PANEL_TILES + tile) *
                         MOE4_TILE_ROWS +
                     threadIdx.x % 32 / 4;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            alpha[half] = __ldg(packed.alphas + 2 * expert + half);
            /* Adding -0 changes no product, not even a zero's sign. */
            bias[half] = packed.biases ? __ldg(packed.biases + row + 8 * half) : -0.0f;
        }
    }

    /* `sums` is a lane's four of a 16 x 8 fragment. The result is one row's, for two routes. */
    MOE4_DEVICE uint32_t apply(const float *sums, int half) const {
        return round_pair(fmaf(sums[2 * half], alpha[half], bias[half]),
                          fmaf(sums[2 * half + 1], alpha[half], bias[half]));
    }
};

/* h = B(act(g) * u), for pairs. */
MOE4_DEVICE uint32_t gated_pair(moe4_activation activation, uint32_t g, uint32_t u) {
    return round_pair(moe4_activate(activation, low_of(g)) * low_of(u),
                      moe4_activate(activation, high_of(g)) * high_of(u));
}

template <moe4_activation ACTIVATION>
MOE4_DEVICE uint32_t gated(uint32_t g, uint32_t u) {
    return gated_pair(ACTIVATION, g, u);
}

template <moe4_activation ACTIVATION>
MOE4_DEVICE uint4 gated(uint4 g, uint4 u) {
    return {gated_pair(ACTIVATION, g.x, u.x), gated_pair(ACTIVATION, g.y, u.y),
            gated_pair(ACTIVATION, g.z, u.z), gated_pair(ACTIVATION, g.w, u.w)};
}

/* Stores a run of a route's h, and of its taps. `Run` is 2 or 8 bf16. */
template <class Run>
MOE4_DEVICE void store_gated(const moe4_product &product, int route, int column, Run g, Run u) {
    size_t at = static_cast<size_t>(route) * (product.packed.rows / 2) + column;
    if (product.g)
        *reinterpret_cast<Run *>(product.g + at) = g;
    if (product.u)
        *reinterpret_cast<Run *>(product.u + at) = u;
    *reinterpret_cast<Run *>(product.out + at) = product.activation == MOE4_ACTIVATION_SILU
                                                     ? gated<MOE4_ACTIVATION_SILU>(g, u)
                                                     : gated<MOE4_ACTIVATION_GELU_TANH>(g, u);
}

template <class Run>
MOE4_DEVICE void store_plain(const moe4_product &product, int route, int column, Run values) {
    size_t at = static_cast<size_t>(route) * product.packed.rows + column;
    *reinterpret_cast<Run *>(product.out + at) = values;
}
