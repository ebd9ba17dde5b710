/* DRAM would be idle while a stream CTA finds its job. So each CTA prefetches into L2 one piece of
 * the start of the first routes' experts, which needs nothing but their ids. */
#pragma once

#include "kernels/decode/stream_scheduler.cuh"
#include "kernels/formats/segment_packing.h"
#include "kernels/layer/epilogue.cuh"

namespace stream {

/* This lives in shared memory, or the compiler would work it out only once the ids are there. */
struct L2Prefetch {
    static constexpr int FIRST_ROUTES = 8;

    const uint8_t *piece; /* of the first expert */
    size_t expert_bytes;
    uint32_t bytes;

    MOE4_DEVICE void prepare(const moe4_stream_params &params, uint32_t unit_bytes) {
        const moe4_packed &packed = params.gemm.packed;
        int first_columns = params.one_token ? 384 : 640; /* as much as DRAM reads meanwhile */
        int first_units = quotient(first_columns, moe4_unit_columns(packed.codec));
        uint32_t panel_bytes = MOE4_PANEL_TILES * unit_bytes;
        int unit = quotient(blockIdx.x, packed.panels), panel = blockIdx.x - unit * packed.panels;
        piece = panel_start(packed, 0, panel, panel_bytes) + unit * panel_bytes;
        expert_bytes = size_t{panel_bytes} * packed.units * packed.panels;
        bytes = unit < min(packed.units, first_units) ? panel_bytes : 0;
    }

    /* The warps that have no routes call this. A warp's requests go out one by one, so each makes
     * two. */
    MOE4_DEVICE void ask(const moe4_routes &routes) const {
        uint32_t lane = threadIdx.x % 32, route = (threadIdx.x - ALL_ROUTES) / 32 * 2 + lane;
        int expert = expert_of_route(routes, route, min(routes.count, FIRST_ROUTES));
        if (lane < 2 && expert != SKIPPED && bytes)
            tma_prefetch(piece + static_cast<uint32_t>(expert) * expert_bytes, bytes,
                         evict_first_policy());
    }
};

} // namespace stream
