/* The epilogue of the kernels on mma.sync. An accumulator fragment is 16 rows of weights by up to 8
 * routes. */
#pragma once

#include "kernels/layer/epilogue.cuh"

/* Calls take(row, column, value) with this lane's scaled accumulators, for the first `count` rows
 * of the output. */
template <class Take>
MOE4_DEVICE void for_each_scaled_acc(int count, int tile, const TileScaling &scaling,
                                     const float (&acc)[4], const Take &take) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int row = threadIdx.x % 4 * 2 + i % 2;
        int column = MOE4_TILE_ROWS * tile + threadIdx.x % 32 / 4 + i / 2 * 8;
        if (row < count)
            take(row, column, scaling.scale(acc[i], i / 2));
    }
}

/* Stores the outputs of the first `count` of `routes`. `Pair` is uint32_t or CalledPair. */
template <class Pair, class Routes>
MOE4_DEVICE void store_fragment(const moe4_gemm &gemm, Routes routes, int count, int tile,
                                const TileScaling &scaling, float (&acc)[4]) {
    if (gemm.epilogue == MOE4_EPILOGUE_F32)
        return for_each_scaled_acc(count, tile, scaling, acc,
                                   [&](int row, int column, float value) {
                                       if (column < gemm.packed.rows)
                                           store_unrounded(gemm, {routes[row], column}, value);
                                   });
    if (gemm.rounds_acc)
        round_in_place(acc);
    /* After the transposition a lane holds two neighbouring outputs of one route. */
    Pair upper = {movmatrix_trans(scaling.apply(acc, 0))};
    Pair lower = {movmatrix_trans(scaling.apply(acc, 1))};
    int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    if (row >= count || tile * MOE4_TILE_ROWS >= gemm.packed.rows)
        return;
    int route = routes[row];
    if (gemm.epilogue == MOE4_EPILOGUE_GATED) {
        store_gated(gemm, Place{route, 8 * tile + column}, upper, lower);
    } else if (gemm.epilogue == MOE4_EPILOGUE_ACTIVATED) {
        store_activated(gemm, Place{route, 16 * tile + column}, upper);
        store_activated(gemm, Place{route, 16 * tile + column + 8}, lower);
    } else {
        store_plain(gemm, Place{route, 16 * tile + column}, upper);
        store_plain(gemm, Place{route, 16 * tile + column + 8}, lower);
    }
}
