/* Reading the caller's expert ids, which may hold anything. */
#pragma once

#include "kernels/kernels.h"
#include "kernels/ptx/ptx.cuh"

constexpr int SKIPPED = -1;

/* The expert's place among those that the layer holds. */
MOE4_DEVICE int held_expert(int32_t id, int32_t first_expert, int32_t experts) {
    uint32_t place = static_cast<uint32_t>(id) - static_cast<uint32_t>(first_expert);
    return place < static_cast<uint32_t>(experts) ? static_cast<int>(place) : SKIPPED;
}

/* The load bypasses L1, which may be stale in a kernel that PDL started early. */
MOE4_DEVICE int expert_of_route(const moe4_routes &routes, int route, int end) {
    if (route >= end)
        return SKIPPED;
    if (!routes.slots_with_shared)
        return routes.ids
                   ? held_expert(__ldcg(routes.ids + route), routes.first_expert, routes.experts)
                   : 0;
    /* The shared slot reads its neighbour's id, so that no load waits for a branch. */
    uint32_t slots = routes.slots_with_shared, shared_so_far = (route + 1u) / slots;
    int own = held_expert(__ldcg(routes.ids + (route - shared_so_far)), routes.first_expert,
                          routes.experts - 1);
    return shared_so_far * slots == route + 1u ? 0 : own == SKIPPED ? SKIPPED : own + 1;
}

MOE4_DEVICE moe4_chunk load_chunk(const moe4_routes &routes, int index) {
    int4 words = __ldcg(reinterpret_cast<const int4 *>(routes.chunks + index));
    return {words.x, words.y, words.z, words.w};
}

/* How many of `lanes` are below this one. */
MOE4_DEVICE int lanes_below(uint32_t lanes) {
    return __popc(lanes & ((1u << threadIdx.x % 32) - 1));
}
