/* The mainloops of promoted sums. A consumer runs a segment's chains for 64 rows and then adds them
 * into its sums, while the other consumer has the tensor cores.
 *
 * wgmma takes much of the bandwidth of shared memory and of the registers, which bound them. So the
 * routes' scales are loaded once for both tiles. */
#pragma once

#include "kernels/formats/segment_decoders.cuh"
#include "kernels/prefill/prefill_pipeline.cuh"

namespace prefill {

/* Beside all the sums, registers hold one tile's chains, the routes' scales, and what is decoded.
 */
template <class Decoder>
constexpr int MAX_PROMOTED_ROUTES = std::is_same_v<Decoder, W8a8Decoder> ? 112 : 96;

template <class Decoder, int N>
struct PromotedMainloop {
    using Sums = float[N / 2];
    using InputScales = float2[N / 8]; /* of each fragment's two routes */

    static constexpr int GRANULES = N / GRANULE;

    const Cta &cta;
    StageCursor &pipeline;
    uint32_t first_tile;
    bool is_gated;
    uint32_t unit_bytes = Decoder::unit_bytes(cta.params.gemms[0].packed);
    uint32_t weights_at = cta.weights_at() + first_tile * unit_bytes;
    uint32_t scales_at = cta.input_scales_at() + threadIdx.x % 4 * sizeof(float4);
    uint32_t memory_at = uniform(smem_address(cta.memory) + unknown_zero());
    /* If ptxas knew that chains start from zero, it would give each tile's other registers. */
    int zero = uniform(unknown_zero());

    MOE4_DEVICE void await_stage() const {
        cta.full(pipeline).wait(pipeline.phase);
        fence_async_proxy(); /* so that wgmma sees what cp.async wrote */
    }

    MOE4_DEVICE void fetch(Decoder &decoder, int tile, uint32_t stage) const {
        decoder.fetch(cta.memory + stage + weights_at + tile * unit_bytes, unit_bytes);
    }

    template <int FIRST, int END>
    MOE4_DEVICE void load(InputScales &scales, StageCursor at) const {
        const float4 *from = reinterpret_cast<const float4 *>(cta.memory + at.stage + scales_at);
#pragma unroll
        for (int granule = FIRST; granule < END; granule++) {
            [[maybe_unused]] float4 four = from[granule * GRANULE / 4];
            scales[2 * granule] = {four.x, four.y}, scales[2 * granule + 1] = {four.z, four.w};
        }
    }

    static MOE4_DEVICE void await_chains(Sums &chains) {
        wgmma_wait<0>();
        fence_operands(chains);
    }

    static MOE4_DEVICE void promote_tile(Sums &sums, const Sums &chains, const InputScales &scales,
                                         const Decoder &decoder) {
#pragma unroll
        for (int i = 0; i < N / 8; i++)
            promote(sums + 4 * i, chains + 4 * i, scales[i], decoder);
        fence_operands(sums);
    }

    /* For the rare work tile of one panel. */
    MOE4_DEVICE void run(Sums (&sums)[1], int units) const {
        Decoder decoder;
        Sums chains = {};
#pragma unroll 1
        do {
            SegmentOperands a;
            InputScales scales;
            await_stage();
            fetch(decoder, 0, pipeline.stage);
            decode_segment(decoder, cta.control().fold_table, a);
            start_segment(chains, a, memory_at + pipeline.stage, zero);
            load<0, GRANULES>(scales, pipeline);
            await_chains(chains);
            cta.empty(pipeline).arrive();
            cta.advance(pipeline);
            promote_tile(sums[0], chains, scales, decoder);
        } while (--units > 0);
        apply_row_scales(sums[0], decoder);
    }

    /* Each tile is decoded while the other multiplies. It is fetched before that begins, since a
     * load that follows a wgmma is slow. */
    MOE4_DEVICE void run_decoding(Sums (&sums)[2], int units) const {
        /* The scales of so many granules stay in registers. The rest are loaded for each tile, into
         * registers that its first chains leave. */
        constexpr int HELD = GRANULES <= 5 ? GRANULES : 4;
        const FoldTable &table = cta.control().fold_table;
        Decoder decoders[2];
        SegmentOperands a[2];
        await_stage();
        fetch(decoders[0], 0, pipeline.stage);
        fetch(decoders[1], 1, pipeline.stage);
        decode_segment(decoders[0], table, a[0]);
        Sums chains = {};
#pragma unroll 1
        do {
            InputScales scales;
            StageCursor now = pipeline;
            start_segment(chains, a[0], memory_at + now.stage, zero);
            decode_segment(decoders[1], table, a[1]);
            load<0, HELD>(scales, now);
            cta.advance(pipeline);
            /* The last segment is fetched again in place of a next one. */
            uint32_t next = --units > 0 ? pipeline.stage : now.stage;
            if (units > 0)
                await_stage();
            await_chains(chains);
            fetch(decoders[0], 0, next);
            load<HELD, GRANULES>(scales, now);
            promote_tile(sums[0], chains, scales, decoders[0]);
            start_segment(chains, a[1], memory_at + now.stage, zero);
            decode_segment(decoders[0], table, a[0]);
            await_chains(chains);
            fetch(decoders[1], 1, next);
            load<HELD, GRANULES>(scales, now);
            promote_tile(sums[1], chains, scales, decoders[1]);
            cta.empty(now).arrive();
        } while (units > 0);
        apply_row_scales(sums[0], decoders[0]);
        apply_row_scales(sums[1], decoders[1]);
    }

    /* Here a fragment of `chains` has one half of both tiles, whose scales are those given. */
    static MOE4_DEVICE void promote_half(Sums (&sums)[2], int half, const Sums &chains,
                                         const InputScales &scales, float first, float second) {
#pragma unroll
        for (int i = 0; i < N / 2; i++) {
            int tile = i / 2 % 2;
            float &sum = sums[tile][i / 4 * 4 + 2 * half + i % 2];
            float scale = i % 2 ? scales[i / 4].y : scales[i / 4].x;
            sum = fmaf(chains[i], scale * (tile ? second : first), sum);
        }
        fence_operands(sums[0]), fence_operands(sums[1]);
    }

    /* wgmma reads the codes where they lie, a half of the panel's tiles at a time. A lane's four
     * rows have so many `SCALES`, and each costs a multiplication for every route. */
    template <int SCALES>
    MOE4_DEVICE void run_in_place(Sums (&sums)[2], int units) const {
        uint32_t panel_at =
            uniform(memory_at + weights_at - first_tile % MOE4_PANEL_TILES * unit_bytes);
        auto start = [&](Sums &chains, int half) {
            uint64_t a[MOE4_UNIT_STEPS];
#pragma unroll
            for (int step = 0; step < MOE4_UNIT_STEPS; step++)
                a[step] = core_matrices_at(panel_at + pipeline.stage +
                                               half * sizeof(moe4_w8a8_unit::codes[0]),
                                           unit_bytes, step);
            start_segment(chains, a, memory_at + pipeline.stage, zero);
        };
        Sums chains = {};
#pragma unroll 1
        do {
            InputScales scales;
            Decoder first, second;
            await_stage();
            start(chains, 0);
            load<0, GRANULES>(scales, pipeline);
            fetch(first, 0, pipeline.stage);
            if (SCALES <= 2)
                second = first;
            else
                fetch(second, 1, pipeline.stage);
            await_chains(chains);
            promote_half(sums, 0, chains, scales, first.segment_scale(0), second.segment_scale(0));
            start(chains, 1);
            Mbarrier &empty = cta.empty(pipeline);
            cta.advance(pipeline);
            await_chains(chains);
            empty.arrive();
            promote_half(sums, 1, chains, scales, first.segment_scale(SCALES > 1),
                         second.segment_scale(SCALES > 1));
        } while (--units > 0);
    }

    MOE4_DEVICE void run(Sums (&sums)[2], int units) const {
        if constexpr (Decoder::FOLDS)
            run_decoding(sums, units);
        else if (unit_bytes != MOE4_W8A8_BLOCKS_BYTES)
            run_in_place<4>(sums, units);
        else if (uniform(is_gated))
            run_in_place<2>(sums, units);
        else
            run_in_place<1>(sums, units);
    }
};

} // namespace prefill
