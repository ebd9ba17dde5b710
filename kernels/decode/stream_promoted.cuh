/* The stream kernels of promoted sums. Only wgmma reaches the FP8 unit, so four consumer warps
 * multiply together, each with a tile of its own. The input producers quantize as they go, which
 * saves a kernel before each GEMM. */
#pragma once

#include "kernels/decode/fragments.cuh"
#include "kernels/decode/stream_producers.cuh"
#include "kernels/formats/segment_decoders.cuh"
#include "kernels/layer/segment.cuh"

namespace stream {

/* The warps take stages in turn, and a warp takes four rows at a time. Rows past the chunk's reach
 * only their own accumulators, which are never stored. */
template <class Pipeline>
struct Quantizer {
    static constexpr int WARPS = Pipeline::Kind::INPUT_PRODUCERS, ROWS_AT_ONCE = 32 / SEGMENT_LANES;

    Pipeline &pipeline;
    const moe4_gemm &gemm;
    int unit; /* the warp's next, counted from the job's first */
    PipelineState state = {static_cast<uint32_t>(unit), 0};

    struct Row {
        const uint16_t *inputs;
        uint32_t largest; /* where the whole row has one scale; else 0 */
    };

    MOE4_DEVICE Row find_row(Job job, int pass) const {
        int row = pass * ROWS_AT_ONCE + threadIdx.x % 32 / SEGMENT_LANES;
        int route =
            pipeline.chunks.routes[job.chunk()][min(row, pipeline.chunks.sizes[job.chunk()] - 1)];
        return {gemm.in + quotient(route, gemm.routes_per_input) * gemm.packed.columns, 0};
    }

    MOE4_DEVICE void measure(Row &row) const {
        row.largest = largest_of_lanes(magnitudes_in_row(row.inputs, gemm.packed.columns, 0, 1));
    }

    MOE4_DEVICE int columns_from(int segment) const {
        return gemm.packed.columns - segment * MOE4_SEGMENT_COLUMNS;
    }

    MOE4_DEVICE SegmentShare load(Row row, int segment) const {
        return SegmentShare::load(row.inputs + segment * MOE4_SEGMENT_COLUMNS,
                                  columns_from(segment));
    }

    MOE4_DEVICE void store(SegmentShare share, Row from, int pass, float static_scale) const {
        typename Pipeline::Stage &stage = pipeline.stages[state.stage];
        int row = pass * ROWS_AT_ONCE + threadIdx.x % 32 / SEGMENT_LANES;
        float scale = moe4_segment_scale(gemm.quantized_in.scaling,
                                         max(from.largest, largest_of_lanes(share.magnitudes())),
                                         static_scale);
        if (threadIdx.x % SEGMENT_LANES == 0)
            stage.input_scales[row] = scale;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int column = SegmentShare::first_column(half);
            *reinterpret_cast<uint2 *>(stage.inputs + SwizzledRows::offset(row, column / 16) +
                                       column % 16) =
                share.codes(half, 1.0f / scale, columns_from(unit));
        }
    }

    MOE4_DEVICE void quantize_job(Job job) {
        bool has_second_pass = pipeline.chunks.sizes[job.chunk()] > ROWS_AT_ONCE;
        Row rows[] = {find_row(job, 0), find_row(job, 1)};
        const float *static_scales = gemm.quantized_in.static_scales;
        float static_scale =
            static_scales ? __ldg(static_scales + pipeline.chunks.experts[job.chunk()]) : 0;
        pdl_wait();
        if (gemm.quantized_in.scaling == MOE4_SCALING_TOKEN) {
            measure(rows[0]);
            if (has_second_pass)
                measure(rows[1]);
        }
        SegmentShare next = load(rows[0], unit);
#pragma unroll 1
        for (; unit < gemm.packed.units; unit += WARPS) {
            SegmentShare now = next;
            next = load(rows[0], unit + WARPS);
            pipeline.empty[state.stage].wait(state.phase ^ 1);
            store(now, rows[0], 0, static_scale);
            if (has_second_pass)
                store(load(rows[1], unit), rows[1], 1, static_scale);
            fence_async_proxy();
            pipeline.full[state.stage].arrive();
#pragma unroll
            for (int i = 0; i < WARPS; i++)
                state.advance(Pipeline::STAGES);
        }
        unit -= gemm.packed.units;
    }

    MOE4_DEVICE void quantize_jobs() {
        pipeline.for_each_job(gemm.packed, [&](Job job) { quantize_job(job); });
    }
};

template <class Pipeline>
struct PromotingConsumer {
    using Decoder = typename Pipeline::Decoder;

    Pipeline &pipeline;
    const moe4_gemm &gemm;
    int place; /* of this warp's tile, in the job's run */
    PipelineState state = {};

    struct Segment {
        Decoder decoder;
        SegmentOperands a;
        float2 input_scales;
        uint32_t stage;
    };

    MOE4_DEVICE void fetch(Segment &segment, int tile) {
        const typename Pipeline::Stage &filled = pipeline.stages[segment.stage = state.stage];
        uint32_t unit_bytes = Decoder::unit_bytes(gemm.packed);
        pipeline.full[state.stage].wait(state.phase);
        state.advance(Pipeline::STAGES);
        segment.decoder.fetch(filled.weights[0] + tile * unit_bytes, unit_bytes);
        segment.input_scales =
            reinterpret_cast<const float2 *>(filled.input_scales)[threadIdx.x % 4];
        decode_segment<true>(segment.decoder, pipeline.fold_table, segment.a);
    }

    /* The next segment is decoded while this one multiplies. */
    MOE4_DEVICE void run_segment(float (&sums)[4], Segment &now, Segment &next, int tile,
                                 bool is_last) {
        float chains[4] = {};
        start_segment(chains, now.a, smem_address(pipeline.stages[now.stage].inputs));
        if (!is_last)
            fetch(next, tile);
        wgmma_wait<0>();
        fence_operands(chains);
        pipeline.empty[now.stage].arrive();
        promote(sums, chains, now.input_scales, now.decoder);
        if (is_last)
            apply_row_scales(sums, now.decoder);
    }

    /* A warp without a tile repeats the job's last, since its warpgroup needs it. */
    MOE4_DEVICE void multiply(Job job) {
        int own = min(place, job.tiles() - 1), tile = job.first_tile() + own;
        TileScaling scaling;
        scaling.load(gemm.packed, pipeline.chunks.experts[job.chunk()], tile);
        float sums[4] = {};
        Segment even, odd;
        pdl_wait();
        fetch(even, own);
#pragma unroll 1
        for (int left = uniform(gemm.packed.units); left > 0; left -= 2) {
            run_segment(sums, even, odd, own, left == 1);
            if (left > 1)
                run_segment(sums, odd, even, own, left == 2);
        }
        store_fragment<uint32_t>(gemm, pipeline.chunks.routes[job.chunk()],
                                 own == place ? pipeline.chunks.sizes[job.chunk()] : 0, tile,
                                 scaling, sums);
    }

    MOE4_DEVICE void consume_jobs() {
        pipeline.for_each_job(gemm.packed, [&](Job job) {
            if (uniform(place / 4 * 4 < job.tiles()))
                multiply(job);
            else
                pipeline.sit_out(state, gemm.packed.units);
        });
        pdl_wait(); /* or a kernel without jobs could end before the previous one */
    }
};

} // namespace stream
