/* The producer warps of a stream CTA: weights come by TMA, and inputs by cp.async. */
#pragma once

#include "kernels/decode/stream_pipeline.cuh"
#include "kernels/layer/epilogue.cuh"

namespace stream {

/* There is a lane for each tile and unit of a stage, and those that start a contiguous run issue
 * its TMA load. Weights are constant, so no lane has a PDL wait. */
template <class Pipeline>
MOE4_DEVICE void produce_weights(Pipeline &pipeline, const moe4_stream_params &params,
                                 int producer) {
    static_assert(Pipeline::UNITS <= 4 && Pipeline::Kind::TILES <= 8 * Pipeline::Kind::PRODUCERS);
    const moe4_packed &packed = params.gemm.packed;
    int unit = threadIdx.x % 32 / 8, place = producer * 8 + threadIdx.x % 8;
    uint32_t unit_bytes = Pipeline::Decoder::unit_bytes(packed);
    uint32_t panel_bytes = MOE4_PANEL_TILES * unit_bytes;
    uint64_t policy = evict_first_policy();
    PipelineState state;
    fence_async_proxy(); /* the stages' memory held sets of routes */
    pipeline.for_each_job(packed, [&](Job job) {
        int tile = job.first_tile() + place, in_panel = tile % MOE4_PANEL_TILES;
        bool copies =
            place < job.tiles() && (place == 0 || in_panel == 0) && unit < Pipeline::UNITS;
        uint32_t bytes = min(job.tiles() - place, MOE4_PANEL_TILES - in_panel) * unit_bytes;
        const uint8_t *from = panel_start(packed, pipeline.chunks.experts[job.chunk()],
                                          tile / MOE4_PANEL_TILES, panel_bytes) +
                              unit * panel_bytes + in_panel * unit_bytes;
#pragma unroll 1
        for (int left = packed.units; left > 0;
             left -= Pipeline::UNITS, state.advance(Pipeline::STAGES)) {
            pipeline.empty[state.stage].wait(state.phase ^ 1);
            if (threadIdx.x % 32 == 0)
                pipeline.full[state.stage].arrive_expect_tx(
                    place ? 0 : min(left, Pipeline::UNITS) * job.tiles() * unit_bytes);
            __syncwarp();
            if (copies && unit < left)
                tma_load(pipeline.stages[state.stage].weights[unit] + place * unit_bytes, from,
                         bytes, pipeline.full[state.stage], policy);
            if (job.is_last() && left <= params.lead_stages * Pipeline::UNITS)
                pdl_launch_dependents();
            from += Pipeline::UNITS * panel_bytes;
        }
    });
    pdl_launch_dependents();
}

/* Columns past K are zero-filled, like the weights there. Rows past the chunk's are left as they
 * are: they reach only their own accumulators, which are never stored. */
template <class Pipeline>
MOE4_DEVICE void produce_inputs(Pipeline &pipeline, const moe4_gemm &gemm) {
    constexpr int LANES = 32 * Pipeline::Kind::PRODUCERS,
                  ROWS_AT_ONCE = LANES / Pipeline::ROW_PIECES;
    constexpr int PASSES = ROUTES / ROWS_AT_ONCE;
    static_assert(PASSES * LANES == ROUTES * Pipeline::ROW_PIECES);
    int piece = threadIdx.x % Pipeline::ROW_PIECES,
        first_row = threadIdx.x % LANES / Pipeline::ROW_PIECES;
    PipelineState state;
    pipeline.for_each_job(gemm.packed, [&](Job job) {
        int rows = pipeline.chunks.sizes[job.chunk()];
        uint32_t starts[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; pass++) {
            int route =
                pipeline.chunks.routes[job.chunk()][min(first_row + pass * ROWS_AT_ONCE, rows - 1)];
            starts[pass] = quotient(route, gemm.routes_per_input) * gemm.packed.columns;
        }
        pdl_wait();
#pragma unroll 1
        for (int unit = 0; unit < gemm.packed.units;
             unit += Pipeline::UNITS, state.advance(Pipeline::STAGES)) {
            int column = unit * MOE4_UNIT_COLUMNS + 8 * piece;
            bool padding = column >= gemm.packed.columns;
            const uint16_t *from = gemm.in + (padding ? 0 : column);
            pipeline.empty[state.stage].wait(state.phase ^ 1);
#pragma unroll
            for (int pass = 0; pass < PASSES; pass++) {
                int row = first_row + pass * ROWS_AT_ONCE;
                if (row < rows)
                    cp_async_16(&pipeline.stages[state.stage].inputs[row][piece],
                                from + starts[pass], padding);
                else if (pass == 1)
                    break; /* most chunks end here */
            }
            pipeline.full[state.stage].cp_async_arrive();
            pipeline.full[state.stage].arrive();
        }
    });
    cp_async_wait_all();
}

} // namespace stream
