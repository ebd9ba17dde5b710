/* A layer's bucketing: a counting sort of the routes by expert, and the chunks that they fall into.
 * No result depends on a route's place among its expert's, so atomics choose it. */
#include "kernels/builds.cuh"
#include "kernels/layer/counting_sort.cuh"

namespace {

using namespace sorting;

/* A thread's routes among a CTA's next MOE4_BUCKET_BATCH_ROUTES. */
struct Batch {
    static constexpr int SIZE = MOE4_BUCKET_BATCH_ROUTES / THREADS;

    int first, experts[SIZE];

    MOE4_DEVICE Batch(const moe4_routes &routes, int begin, int end) : first(begin + threadIdx.x) {
        experts_of_routes(routes, first, THREADS, end, experts);
    }

    MOE4_DEVICE void count(int *counts) const {
#pragma unroll
        for (int expert : experts)
            if (expert != SKIPPED)
                atomicAdd(&counts[expert], 1);
    }

    MOE4_DEVICE void place(int *next_places, int32_t *order) const {
        int places[SIZE];
#pragma unroll
        for (int i = 0; i < SIZE; i++)
            places[i] = experts[i] == SKIPPED ? 0 : atomicAdd(&next_places[experts[i]], 1);
#pragma unroll
        for (int i = 0; i < SIZE; i++)
            if (experts[i] != SKIPPED)
                order[places[i]] = first + i * THREADS;
    }
};

/* An expert's routes are split evenly, in granules, so that no chunk is a sliver. The CTAs share
 * the writing, since one expert may have all the chunks. Returns the most granules in one. */
MOE4_DEVICE int write_chunks(const moe4_bucket_params &params, int expert, Tally start,
                             Tally size) {
    if (size.y == 0)
        return 0;
    int granules = (size.x + params.chunk_granule - 1) / params.chunk_granule;
    int each = granules / size.y, longer = granules % size.y;
#pragma unroll 1
    for (int part = blockIdx.x; part < size.y; part += gridDim.x) {
        int first = (part * each + min(part, longer)) * params.chunk_granule;
        int count = min((each + (part < longer)) * params.chunk_granule, size.x - first);
        reinterpret_cast<int4 *>(params.routes.chunks)[start.y + part] = {expert, start.x + first,
                                                                          count, 0};
    }
    return each + (longer > 0);
}

__global__ void __launch_bounds__(THREADS)
    histogram(const __grid_constant__ moe4_bucket_params params) {
    __shared__ int counts[MOE4_MAX_EXPERTS];
    int experts = params.routes.experts;
    CtaRun run(params);
    clear(counts, experts);
    pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (int first = run.begin; first < run.end; first += MOE4_BUCKET_BATCH_ROUTES)
        Batch(params.routes, first, run.end).count(counts);
    __syncthreads();
#pragma unroll 1
    for (int expert = threadIdx.x; expert < experts; expert += THREADS)
        params.histograms[blockIdx.x * experts + expert] = counts[expert];
}

/* Without histograms, the routes must be one batch. */
__global__ void __launch_bounds__(THREADS)
    bucket(const __grid_constant__ moe4_bucket_params params) {
    __shared__ int counts[MOE4_MAX_EXPERTS], most_granules;
    const moe4_routes &routes = params.routes;
    CtaRun run(params);
    if (threadIdx.x == 0)
        most_granules = 0;
    clear(counts, routes.experts);
    pdl_wait_and_launch_dependents();

    Batch batch(routes, run.begin, run.end);
    if (!params.histograms) {
        batch.count(counts);
        __syncthreads();
    }
    int chunks = place_experts(params, counts, 1, [&](int expert, Tally start, Tally size) {
                     atomicMax(&most_granules, write_chunks(params, expert, start, size));
                 }).y;
    __syncthreads();
#pragma unroll 1
    for (int first = run.begin;; batch = Batch(routes, first, run.end)) {
        batch.place(counts, routes.order);
        if ((first += MOE4_BUCKET_BATCH_ROUTES) >= run.end)
            break;
    }

    int thread = blockIdx.x * THREADS + threadIdx.x;
#pragma unroll 1
    for (int unused = chunks + thread; unused < routes.max_chunks; unused += gridDim.x * THREADS)
        reinterpret_cast<int4 *>(routes.chunks)[unused] = {0, 0, 0, 0};
    if (thread == 0)
        *routes.counters = {chunks, most_granules * params.chunk_granule, {}};
}

} // namespace

MOE4_KERNEL(moe4_histogram_kernel, "histogram", histogram, THREADS, 0, 0, 0);
MOE4_KERNEL(moe4_bucket_kernel, "bucket", bucket, THREADS, 0, 0, 0);
