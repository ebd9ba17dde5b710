/* What the counting sorts of routes by expert share. A CTA takes a run of the routes. With several
 * CTAs, a kernel before has counted each one's. */
#pragma once

#include "kernels/layer/routes.cuh"

namespace sorting {

constexpr int THREADS = MOE4_BUCKET_THREADS;
constexpr int WARPS = THREADS / 32;

struct CtaRun {
    int begin, end;

    MOE4_DEVICE explicit CtaRun(const moe4_bucket_params &params) {
        begin = min(static_cast<int>(blockIdx.x) * params.cta_routes, params.routes.count);
        end = min(begin + params.cta_routes, params.routes.count);
    }
};

/* Routes and chunks, summed together. */
using Tally = int2;

MOE4_DEVICE Tally warp_inclusive_sum(Tally value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        int routes = __shfl_up_sync(ALL_LANES, value.x, distance);
        int chunks = __shfl_up_sync(ALL_LANES, value.y, distance);
        if (threadIdx.x % 32 >= distance)
            value = {value.x + routes, value.y + chunks};
    }
    return value;
}

/* Returns `total` plus the values of the threads below, and adds all the values to `total`. */
MOE4_DEVICE Tally cta_exclusive_sum(Tally value, Tally &total) {
    __shared__ Tally warp_sums[WARPS];
    uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Tally inclusive = warp_inclusive_sum(value);
    if (lane == 31)
        warp_sums[warp] = inclusive;
    __syncthreads();
    Tally of_warp = warp_sums[lane];
    __syncthreads(); /* the next call writes warp_sums again */
    Tally below = {total.x + inclusive.x - value.x +
                       __reduce_add_sync(ALL_LANES, lane < warp ? of_warp.x : 0),
                   total.y + inclusive.y - value.y +
                       __reduce_add_sync(ALL_LANES, lane < warp ? of_warp.y : 0)};
    total.x += __reduce_add_sync(ALL_LANES, of_warp.x);
    total.y += __reduce_add_sync(ALL_LANES, of_warp.y);
    return below;
}

/* Turns counts[slice][expert] into the place of that slice's first route to that expert, and
 * returns the totals. It calls report(expert, start, size) for each expert. */
template <class Report>
MOE4_DEVICE Tally place_experts(const moe4_bucket_params &params, int *counts, int slices,
                                const Report &report) {
    int experts = params.routes.experts;
    Tally total = {0, 0};
#pragma unroll 1
    for (int first = 0; first < experts; first += THREADS) {
        int expert = first + threadIdx.x, routes = 0, in_earlier_ctas = 0;
        if (expert < experts && params.histograms) {
            constexpr int LOADS = 8; /* those past the last CTA repeat it, to have no predicate */
#pragma unroll 1
            for (int cta = 0; cta < gridDim.x; cta += LOADS) {
                int loaded[LOADS];
#pragma unroll
                for (int i = 0; i < LOADS; i++)
                    loaded[i] =
                        __ldcg(params.histograms + min(cta + i, gridDim.x - 1) * experts + expert);
#pragma unroll
                for (int i = 0; i < LOADS; i++) {
                    routes += cta + i < gridDim.x ? loaded[i] : 0;
                    in_earlier_ctas += cta + i < blockIdx.x ? loaded[i] : 0;
                }
            }
        } else if (expert < experts) {
#pragma unroll 8
            for (int slice = 0; slice < slices; slice++)
                routes += counts[slice * experts + expert];
        }
        int chunk_routes = params.chunk_routes;
        Tally size = {routes, chunk_routes ? (routes + chunk_routes - 1) / chunk_routes : 0};
        Tally start = cta_exclusive_sum(size, total);
        if (expert >= experts)
            continue;
        report(expert, start, size);
        int place = start.x + in_earlier_ctas;
        for (int slice = 0; slice < slices; slice++) {
            int count = counts[slice * experts + expert];
            counts[slice * experts + expert] = place;
            place += count;
        }
    }
    return total;
}

MOE4_DEVICE void clear(int *counts, int size) {
#pragma unroll 1
    for (int i = threadIdx.x; i < size; i += THREADS)
        counts[i] = 0;
    __syncthreads();
}

} // namespace sorting
