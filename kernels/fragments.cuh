/* Storing the sums of the kernels on mma.sync. Weights are the instruction's 16-row operand, and up
 * to 8 routes its 8-column one. */
#pragma once

#include "kernels/epilogue.cuh"

/* Calls take(row, column, value) with this lane's scaled sums, of the first `count` rows. */
template <class Take>
MOE4_DEVICE void for_each_scaled_sum(int count, int tile, const TileScaling &scaling,
                                     const float (&sums)[4], const Take &take) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = threadIdx.x % 4 * 2 + i % 2;
        int column = MOE4_TILE_ROWS * tile + threadIdx.x % 32 / 4 + i / 2 * 8;
        if (row < count)
            take(row, column, scaling.scale(sums[i], i / 2));
    }
}

/* Stores the sums of the first `count` of `routes`. `Pair` is uint32_t or CalledPair. */
template <class Pair, class Route>
MOE4_DEVICE void store_fragment(const moe4_product &product, const Route *routes, int count,
                                int tile, const TileScaling &scaling, float (&sums)[4]) {
    if (product.epilogue == MOE4_EPILOGUE_F32)
        return for_each_scaled_sum(count, tile, scaling, sums,
                                   [&](int row, int column, float value) {
                                       if (column < product.packed.rows)
                                           store_unrounded(product, {routes[row], column}, value);
                                   });
    if (product.rounds_sums)
        round_in_place(sums);
    /* After the transposition a lane holds two neighbouring outputs of one route. */
    Pair upper = {transpose_matrix(scaling.apply(sums, 0))};
    Pair lower = {transpose_matrix(scaling.apply(sums, 1))};
    int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    if (row >= count || tile * MOE4_TILE_ROWS >= product.packed.rows)
        return;
    int route = routes[row];
    if (product.epilogue == MOE4_EPILOGUE_GATED) {
        store_gated(product, Place{route, 8 * tile + column}, upper, lower);
    } else if (product.epilogue == MOE4_EPILOGUE_ACTIVATED) {
        store_activated(product, Place{route, 16 * tile + column}, upper);
        store_activated(product, Place{route, 16 * tile + column + 8}, lower);
    } else {
        store_plain(product, Place{route, 16 * tile + column}, upper);
        store_plain(product, Place{route, 16 * tile + column + 8}, lower);
    }
}
