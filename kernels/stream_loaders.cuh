/* The warps of a stream block that fill its ring. */
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/stream_ring.cuh"

namespace stream {

/* A lane for each tile and unit of a stage, of which those that start a contiguous run copy it.
 * None waits for the kernel ahead. */
template <class Ring>
MOE4_DEVICE void load_weights(Ring &ring, const moe4_packed &packed) {
    static_assert(Ring::UNITS <= 4 && Ring::Kind::TILES <= 8 * Ring::Kind::LOADERS);
    /* The next kernel's first copies then follow this one's last. Any earlier, they would hold this
     * one up, and it cannot multiply before this one ends. */
    constexpr int LEAD_STAGES = 8;
    int unit = threadIdx.x % 32 / 8, place = threadIdx.x / 32 * 8 + threadIdx.x % 8;
    uint32_t unit_bytes = Ring::Decoder::unit_bytes(packed);
    uint32_t panel_bytes = MOE4_PANEL_TILES * unit_bytes;
    uint64_t policy = evict_first_policy();
    RingCursor at;
    fence_async_proxy(); /* the stages held sets of routes */
    ring.for_each_job(packed, [&](Job job) {
        int tile = job.first_tile() + place, in_panel = tile % MOE4_PANEL_TILES;
        bool copies = place < job.tiles() && (place == 0 || in_panel == 0) && unit < Ring::UNITS;
        uint32_t bytes = min(job.tiles() - place, MOE4_PANEL_TILES - in_panel) * unit_bytes;
        const uint8_t *from = panel_start(packed, ring.chunks.experts[job.chunk()],
                                          tile / MOE4_PANEL_TILES, panel_bytes) +
                              unit * panel_bytes + in_panel * unit_bytes;
#pragma unroll 1
        for (int left = packed.units; left > 0; left -= Ring::UNITS, at.advance(Ring::STAGES)) {
            ring.empty[at.slot].wait(at.parity ^ 1);
            if (threadIdx.x % 32 == 0)
                ring.full[at.slot].arrive_expecting(
                    place ? 0 : min(left, Ring::UNITS) * job.tiles() * unit_bytes);
            __syncwarp();
            if (copies && unit < left)
                copy_bulk(ring.stages[at.slot].weights[unit] + place * unit_bytes, from, bytes,
                          ring.full[at.slot], policy);
            if (job.is_last() && left <= LEAD_STAGES * Ring::UNITS)
                let_next_kernel_start();
            from += Ring::UNITS * panel_bytes;
        }
    });
    let_next_kernel_start();
}

/* Columns past K are zeros, like the weights there. Rows past the chunk's are left as they are:
 * they reach only their own sums, which nobody stores. */
template <class Ring>
MOE4_DEVICE void load_inputs(Ring &ring, const moe4_product &product) {
    constexpr int LANES = 32 * Ring::Kind::LOADERS, ROWS_AT_ONCE = LANES / Ring::ROW_PIECES;
    constexpr int PASSES = ROUTES / ROWS_AT_ONCE;
    static_assert(PASSES * LANES == ROUTES * Ring::ROW_PIECES);
    int piece = threadIdx.x % Ring::ROW_PIECES, first_row = threadIdx.x % LANES / Ring::ROW_PIECES;
    RingCursor at;
    ring.for_each_job(product.packed, [&](Job job) {
        int rows = ring.chunks.sizes[job.chunk()];
        uint32_t starts[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            int route =
                ring.chunks.routes[job.chunk()][min(first_row + pass * ROWS_AT_ONCE, rows - 1)];
            starts[pass] = quotient(route, product.routes_per_input) * product.packed.columns;
        }
        wait_for_previous_kernel();
#pragma unroll 1
        for (int unit = 0; unit < product.packed.units;
             unit += Ring::UNITS, at.advance(Ring::STAGES)) {
            int column = unit * MOE4_UNIT_COLUMNS + 8 * piece;
            bool padding = column >= product.packed.columns;
            const uint16_t *from = product.in + (padding ? 0 : column);
            ring.empty[at.slot].wait(at.parity ^ 1);
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                int row = first_row + pass * ROWS_AT_ONCE;
                if (row < rows)
                    copy_16(&ring.stages[at.slot].inputs[row][piece], from + starts[pass], padding);
                else if (pass == 1)
                    break; /* as it does for most chunks */
            }
            ring.full[at.slot].hold_for_copies();
            ring.full[at.slot].arrive();
        }
    });
    wait_for_all_copies();
}

} // namespace stream
