/* Decode on Hopper, for up to MOE4_UNBUCKETED_ROUTES: one GEMM, persistent and warp-specialized.
 * Each CTA's producers stream an even share of the weights through one pipeline, from job to job,
 * and a consumer warp runs each tile's chain on mma.sync. */
#pragma once

#include "kernels/decode/fragments.cuh"
#include "kernels/decode/stream_producers.cuh"
#include "kernels/decode/stream_promoted.cuh"
#include "kernels/formats/decoders.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace stream {

template <class Pipeline>
struct Consumer {
    using Decoder = typename Pipeline::Decoder;
    static constexpr int UNITS = Pipeline::UNITS, STAGES = Pipeline::STAGES,
                         TILES = Pipeline::Kind::TILES;

    Pipeline &pipeline;
    const moe4_gemm &gemm;
    int place; /* of this warp's tile, in the job's run */
    PipelineState state = {};

    using Operands = stream::Operands<Decoder>;

    MOE4_DEVICE Operands fetch(int stage, int unit) const {
        const typename Pipeline::Stage &filled = pipeline.stages[stage];
        uint32_t unit_bytes = Decoder::unit_bytes(gemm.packed);
        return {filled.weights[unit] + place * unit_bytes, unit_bytes,
                &filled.inputs[threadIdx.x % 8][8 * unit]};
    }

    /* A warp may be alone on its warp scheduler, with no other to hide its latency. So each unit is
     * fetched while the one before it multiplies, from stage to stage too. */
    MOE4_DEVICE void run_chain(float (&acc)[4]) {
        int left = gemm.packed.units;
        pipeline.full[state.stage].wait(state.phase);
        Operands next = fetch(state.stage, 0);
#pragma unroll 1
        for (; left > UNITS; left -= UNITS) {
            int stage = state.stage;
            state.advance(STAGES);
#pragma unroll
            for (int unit = 1; unit <= UNITS; unit++) {
                Operands now = next;
                if (unit == UNITS)
                    pipeline.full[state.stage].wait(state.phase);
                next = unit < UNITS ? fetch(stage, unit) : fetch(state.stage, 0);
                now.multiply(acc);
            }
            pipeline.empty[stage].arrive();
        }
#pragma unroll
        for (int unit = 1; unit <= UNITS; unit++) {
            Operands now = next;
            if (unit < UNITS)
                next = fetch(state.stage, unit); /* not used if it is past K */
            now.multiply(acc);
            if (unit == left)
                break;
        }
        pipeline.empty[state.stage].arrive();
        state.advance(STAGES);
    }

    MOE4_DEVICE void multiply(Job job) {
        int tile = job.first_tile() + place;
        TileScaling scaling;
        scaling.load(gemm.packed, pipeline.chunks.experts[job.chunk()], tile);
        float acc[4] = {};
        pdl_wait();
        run_chain(acc);
        store_fragment<uint32_t>(gemm, pipeline.chunks.routes[job.chunk()],
                                 pipeline.chunks.sizes[job.chunk()], tile, scaling, acc);
    }

    MOE4_DEVICE void consume_jobs() {
        pipeline.for_each_job(gemm.packed, [&](Job job) {
            if (place < job.tiles())
                multiply(job);
            else
                pipeline.sit_out(state, gemm.packed.units);
            /* Warps that sat out come first next time, so that the warp schedulers share the
             * work. */
            place = uniform(place - job.tiles() + (place < job.tiles() ? TILES : 0));
        });
        pdl_wait(); /* or a kernel without jobs could end before the previous one */
    }
};

template <class Pipeline>
__global__ void __maxnreg__(Pipeline::Kind::REGISTERS)
    stream_gemm(const __grid_constant__ moe4_stream_params params) {
    using Kind = typename Pipeline::Kind;
    extern __shared__ __align__(1024) uint8_t memory[];
    static_assert(sizeof(Pipeline) <= Kind::SMEM_BYTES);
    Pipeline &pipeline = *reinterpret_cast<Pipeline *>(memory);
    if constexpr (!Kind::IS_FIRST) {
        /* Or ptxas would ask only for the registers that it uses. */
        setmaxnreg_inc<Kind::REGISTERS>();
        if (params.routes_are_final)
            pdl_launch_dependents();
    }
    pipeline.prepare(params);
    int warp = uniform(threadIdx.x / 32), expert = SKIPPED;
    if (!params.routes_are_final)
        pdl_wait();
    if (warp < ALL_ROUTES / 32)
        expert = expert_of_route(params.routes, threadIdx.x, params.routes.count);
    else if (Kind::IS_FIRST && !params.routes_are_final)
        pipeline.l2_prefetch.ask(params.routes);
    pipeline.chunks.find(expert, params.one_token ? nullptr : pipeline.routes_of_expert);

    /* In this order the first GEMM's first three consumers share no warp scheduler with the
     * weights' producer, which would slow a long chain by half. */
    int producer = warp - Kind::INPUT_PRODUCERS, place = producer - Kind::PRODUCERS;
    if (producer >= 0 && place < 0) {
        produce_weights(pipeline, params, producer);
    } else if constexpr (PROMOTES<typename Pipeline::Decoder>) {
        if (place < 0)
            Quantizer<Pipeline>{pipeline, params.gemm, warp}.quantize_jobs();
        else
            PromotingConsumer<Pipeline>{pipeline, params.gemm, place}.consume_jobs();
    } else if (place < 0) {
        produce_inputs(pipeline, params.gemm);
    } else {
        Consumer<Pipeline>{pipeline, params.gemm, place}.consume_jobs();
    }
}

} // namespace stream
