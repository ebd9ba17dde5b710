/* DRAM would be idle while a stream CTA finds its job. So each CTA prefetches into L2 one piece of
 * the start of the first routes' experts, which needs nothing but their ids. */
#pragma once

#include "kernels/decode/stream_scheduler.cuh"
#include "kernels/formats/segment_packing.h"
#include "kernels/layer/epilogue.cuh"

namespace stream {

/* This lives in shared memory, or the compiler would work it out only once the ids are there. */
struct L2Prefetch {
    static constexpr int FIRST_ROUTES = 8, SHARED_PIECES = 1024;

    const uint8_t *piece; /* of the layer's first expert */
    size_t expert_bytes;
    uint32_t bytes;

    MOE4_DEVICE void prepare(const moe4_stream_params &params, uint32_t unit_bytes, bool is_first) {
        const moe4_packed &packed = params.gemm.packed;
        int first_columns = params.one_token ? 512 : 640; /* as much as DRAM reads meanwhile */
        int first_units = quotient(first_columns, moe4_unit_columns(packed.codec));
        uint32_t panel_bytes = MOE4_PANEL_TILES * unit_bytes;
        int unit = quotient(blockIdx.x, packed.panels), panel = blockIdx.x - unit * packed.panels;
        piece = packed.weights + (static_cast<size_t>(panel) * packed.units + unit) * panel_bytes;
        expert_bytes = size_t{panel_bytes} * packed.units * packed.panels;
        bytes = unit < min(packed.units, first_units) ? panel_bytes : 0;
        /* A shared expert needs no ids, so DRAM can read it while the router runs. */
        if (packed.shared_weights && is_first)
#pragma unroll 1
            for (int i = blockIdx.x; i < min(packed.panels * packed.units, SHARED_PIECES);
                 i += gridDim.x)
                tma_prefetch(packed.shared_weights + static_cast<size_t>(i) * panel_bytes,
                             panel_bytes, evict_first_policy());
    }

    /* The warps that have no routes call this. A warp's requests go out one by one, so each makes
     * two. */
    MOE4_DEVICE void ask(const moe4_routes &routes) const {
        uint32_t lane = threadIdx.x % 32, route = (threadIdx.x - ALL_ROUTES) / 32 * 2 + lane;
        int expert = expert_of_route(routes, route, min(routes.count, FIRST_ROUTES)) -
                     (routes.slots_with_shared != 0);
        if (lane < 2 && expert >= 0 && bytes)
            tma_prefetch(piece + static_cast<uint32_t>(expert) * expert_bytes, bytes,
                         evict_first_policy());
    }
};

} // namespace stream
