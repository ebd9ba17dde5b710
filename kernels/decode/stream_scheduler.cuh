/* The static tile scheduler of the stream kernels. Each CTA works out its jobs from the ids, so no
 * kernel has to bucket them, and the shares are even however few experts the routes reach. */
#pragma once

#include "kernels/formats/packing.h"
#include "kernels/layer/routes.cuh"

namespace stream {

constexpr int ROUTES = MOE4_DECODE_GRANULE; /* of a chunk */
constexpr int ALL_ROUTES = MOE4_UNBUCKETED_ROUTES;

/* Gives a / b in a third of the time of a division. It is exact for an a below 2^21. */
MOE4_DEVICE int quotient(int a, int b) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(static_cast<float>(b)));
    return static_cast<int>((static_cast<float>(a) + 0.5f) * reciprocal);
}

static_assert(ALL_ROUTES * (2 * MOE4_MAX_WIDTH / MOE4_TILE_ROWS) < 1 << 21, "the most jobs");

/* ---- Chunks ---- */

struct RouteSet {
    uint32_t words[ALL_ROUTES / 32];

    MOE4_DEVICE int count_below(int route) const {
        int count = 0;
#pragma unroll
        for (int i = 0; i < ALL_ROUTES / 32; i++)
            count += __popc(words[i] & __funnelshift_lc(~0u, 0, max(route - 32 * i, 0)));
        return count;
    }

    /* The set must have a route above `route`. */
    MOE4_DEVICE int first_above(int route) const {
        int first = 0;
#pragma unroll
        for (int i = ALL_ROUTES / 32 - 1; i >= 0; i--) {
            uint32_t above = words[i] & __funnelshift_lc(0, ~0u, max(route + 1 - 32 * i, 0));
            first = above ? 32 * i + __ffs(above) - 1 : first;
        }
        return first;
    }
};

/* A chunk is up to ROUTES routes of one expert. Chunks are in the order of their first routes. */
struct Chunks {
    RouteSet firsts;
    int32_t count;
    int16_t experts[ALL_ROUTES];
    uint8_t sizes[ALL_ROUTES], routes[ALL_ROUTES][ROUTES];

    /* The whole CTA calls this, with the expert of each thread's route. `of_expert` is an empty set
     * for each expert, or NULL to give each route a chunk of its own. */
    MOE4_DEVICE void find(int expert, RouteSet *of_expert) {
        uint32_t route = threadIdx.x;
        int size = 1;
        bool is_first = expert != SKIPPED;
        RouteSet peers = {};
        if (of_expert) {
            if (expert != SKIPPED)
                atomicOr(&of_expert[expert].words[route / 32], 1u << route % 32);
            __syncthreads();
            if (expert != SKIPPED) {
                peers = of_expert[expert];
                int rank = peers.count_below(route);
                is_first = rank % ROUTES == 0;
                size = min(peers.count_below(ALL_ROUTES) - rank, ROUTES);
            }
        }
        uint32_t first_lanes = __ballot_sync(ALL_LANES, is_first);
        if (route < ALL_ROUTES && route % 32 == 0)
            firsts.words[route / 32] = first_lanes;
        __syncthreads();
        if (route == ALL_ROUTES - 1)
            count = firsts.count_below(ALL_ROUTES);
        if (is_first) {
            int chunk = firsts.count_below(route);
            experts[chunk] = expert, sizes[chunk] = size, routes[chunk][0] = route;
#pragma unroll 1
            for (int i = 1; i < size; i++)
                routes[chunk][i] = route = peers.first_above(route);
        }
        __syncthreads();
    }
};

/* ---- Jobs ---- */

/* A work tile: a chunk by a run of tiles, over all of K. It fits one register, for shuffles. */
struct Job {
    uint32_t bits; /* 0: the CTA has no job */

    static MOE4_DEVICE Job of(int chunk, int first_tile, int tiles, bool is_last) {
        return {static_cast<uint32_t>(first_tile << 16 | chunk << 8 | is_last << 7 | tiles)};
    }

    MOE4_DEVICE int first_tile() const {
        return bits >> 16;
    }

    MOE4_DEVICE int chunk() const {
        return bits >> 8 & 0xff;
    }

    /* Whether the CTA has no job after this one. */
    MOE4_DEVICE bool is_last() const {
        return bits & 0x80;
    }

    MOE4_DEVICE int tiles() const {
        return bits & 0x7f;
    }
};

/* Items dealt to parts in runs, of which the first few are one longer. */
struct Runs {
    int shortest, longer;

    MOE4_DEVICE Runs(int items, int parts)
        : shortest(quotient(items, parts)), longer(items - shortest * parts) {}

    MOE4_DEVICE int start(int part) const {
        return part * shortest + min(part, longer);
    }

    MOE4_DEVICE int length(int part) const {
        return shortest + (part < longer);
    }

    MOE4_DEVICE int part_of(int item) const {
        bool in_longer = item < longer * (shortest + 1);
        return quotient(in_longer ? item : item - longer, shortest + in_longer);
    }
};

/* All CTAs have the same number of jobs, the fewest that have at most `most_tiles` each. Inlined,
 * this would be hoisted in front of the first load. */
static __device__ __noinline__ Job job_of_turn(int turn, int chunks, int rows, int most_tiles) {
    int ctas = gridDim.x, index = blockIdx.x + turn * ctas;
    int tiles = (rows + MOE4_TILE_ROWS - 1) / MOE4_TILE_ROWS;
    int fewest = chunks * quotient(tiles + most_tiles - 1, most_tiles);
    int jobs = min(quotient(fewest + ctas - 1, ctas) * ctas, chunks * tiles);
    if (index >= jobs)
        return {};
    Runs jobs_of_chunk(jobs, chunks);
    int chunk = jobs_of_chunk.part_of(index), run = index - jobs_of_chunk.start(chunk);
    Runs runs(tiles, jobs_of_chunk.length(chunk));
    return Job::of(chunk, runs.start(run), runs.length(run), index + ctas >= jobs);
}

} // namespace stream
