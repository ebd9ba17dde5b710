/* The operators' stable counting sort of the routes by expert, into lists of places.
 *
 * Each of a CTA's warps takes a slice of its run. A route's place is its expert's start, plus that
 * expert's routes in earlier CTAs, slices and lanes. */
#include "kernels/builds.cuh"
#include "kernels/layer/counting_sort.cuh"
#include "kernels/operators/dense.h"

namespace {

using namespace sorting;

constexpr int BATCH = 4; /* loads of ids in flight in a lane */
constexpr int SMEM_COUNTS = 5 * MOE4_MAX_EXPERTS;

/* Calls visit(route, expert, exists) in every lane of the warp, 32 routes at a time, in order. */
template <class Visit>
MOE4_DEVICE void walk_slice(const moe4_routes &routes, CtaRun run, int slices, Visit visit) {
    int length = (run.end - run.begin + slices - 1) / slices;
    int begin = run.begin + static_cast<int>(threadIdx.x / 32) * length;
    int end = min(begin + length, run.end);
    for (int first = begin; first < end; first += 32 * BATCH) {
        int route = first + static_cast<int>(threadIdx.x % 32), experts[BATCH];
        experts_of_routes(routes, route, 32, end, experts);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + 32 * i < end)
                visit(route + 32 * i, experts[i], route + 32 * i < end);
    }
}

/* A ballot for each bit is quicker than match.any when most lanes differ. */
MOE4_DEVICE uint32_t lanes_with_expert(int expert, int experts) {
    uint32_t lanes = __ballot_sync(ALL_LANES, expert != SKIPPED);
    for (int bit = 1; bit < experts; bit *= 2) {
        uint32_t set = __ballot_sync(ALL_LANES, expert & bit);
        lanes &= expert & bit ? set : ~set;
    }
    return lanes;
}

MOE4_DEVICE void list_expert(const moe4_bucket_lists_params &lists, int expert, int start,
                             int routes) {
    lists.offsets[expert] = start;
    if (lists.counts)
        lists.counts[expert] = routes;
    if (lists.indices)
        lists.indices[expert] = expert;
}

__global__ void __launch_bounds__(THREADS)
    bucket_lists(const __grid_constant__ moe4_bucket_lists_params lists) {
    extern __shared__ int counts[]; /* [slices][experts] */
    const moe4_bucket_params &params = lists.bucket;
    const moe4_routes &routes = params.routes;
    CtaRun run(params);
    int slices =
        min(min(WARPS, SMEM_COUNTS / routes.experts), params.cta_routes / (32 * BATCH) + 1);
    int *slice_counts = counts + threadIdx.x / 32 * routes.experts; /* later warps get no routes */
    clear(counts, slices * routes.experts);
    pdl_wait_and_launch_dependents();

    walk_slice(routes, run, slices, [&](int, int expert, bool) {
        if (expert != SKIPPED)
            atomicAdd(&slice_counts[expert], 1);
    });
    __syncthreads();
    int total = place_experts(params, counts, slices, [&](int expert, Tally start, Tally size) {
                    if (blockIdx.x == 0)
                        list_expert(lists, expert, start.x, size.x);
                }).x;
    __syncthreads();

    walk_slice(routes, run, slices, [&](int route, int expert, bool exists) {
        uint32_t peers = lanes_with_expert(expert, routes.experts);
        int place = expert == SKIPPED ? 0 : slice_counts[expert] + lanes_below(peers);
        __syncwarp(); /* every peer has read the count before the first moves it on */
        if (expert != SKIPPED) {
            routes.order[place] = route;
            if (lanes_below(peers) == 0)
                slice_counts[expert] = place + __popc(peers);
        }
        __syncwarp();
        if (exists)
            lists.positions[route] = expert == SKIPPED ? SKIPPED : place;
    });
    int thread = blockIdx.x * THREADS + threadIdx.x;
    for (int unused = total + thread; unused < routes.count; unused += gridDim.x * THREADS)
        routes.order[unused] = SKIPPED;
    if (thread == 0 && lists.total)
        *lists.total = total;
}

} // namespace

MOE4_KERNEL(moe4_bucket_lists_kernel, "bucket_lists", bucket_lists, THREADS,
            SMEM_COUNTS * sizeof(int), 0, 0);
