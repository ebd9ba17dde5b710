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

/* Of COUNT routes that are `stride` apart. The loads are in flight together, and bypass L1, which
 * may be stale in a kernel that PDL started early. */
template <int COUNT>
MOE4_DEVICE void experts_of_routes(const moe4_routes &routes, int first, int stride, int end,
                                   int (&experts)[COUNT]) {
    uint32_t slots = routes.slots_with_shared, shared_so_far[COUNT] = {};
    int32_t ids[COUNT];
    if (slots)
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            shared_so_far[i] = (first + i * stride + 1u) / slots;
#pragma unroll
    for (int i = 0; i < COUNT; i++) /* a shared slot reads its neighbour's id */
        ids[i] = routes.ids && first + i * stride < end
                     ? __ldcg(routes.ids + (first + i * stride - shared_so_far[i]))
                     : routes.first_expert;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        int route = first + i * stride, before = slots != 0; /* the shared expert is number 0 */
        int own = held_expert(ids[i], routes.first_expert, routes.experts - before);
        experts[i] = shared_so_far[i] * slots == route + 1u ? 0
                     : own == SKIPPED                       ? SKIPPED
                                                            : own + before;
        experts[i] = route < end ? experts[i] : SKIPPED;
    }
}

MOE4_DEVICE int expert_of_route(const moe4_routes &routes, int route, int end) {
    int experts[1];
    experts_of_routes(routes, route, 0, end, experts);
    return experts[0];
}

MOE4_DEVICE moe4_chunk load_chunk(const moe4_routes &routes, int index) {
    int4 words = __ldcg(reinterpret_cast<const int4 *>(routes.chunks + index));
    return {words.x, words.y, words.z, words.w};
}

/* How many of `lanes` are below this one. */
MOE4_DEVICE int lanes_below(uint32_t lanes) {
    return __popc(lanes & ((1u << threadIdx.x % 32) - 1));
}
