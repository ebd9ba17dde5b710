/* The producer warps of a prefill CTA: one on TMA, and two on cp.async. They serve every codec. */
#pragma once

#include "kernels/formats/decoders.cuh"
#include "kernels/layer/epilogue.cuh"
#include "kernels/prefill/prefill_pipeline.cuh"

namespace prefill {

/* DRAM would be idle while the routes are bucketed, so before the PDL wait a warp prefetches into
 * L2 weights of the job that its CTA is likely to draw. A CTA multiplies only a little faster than
 * DRAM reads, and would gain nothing from a run of units, so these are from all along K. */
MOE4_DEVICE void prefetch_weights(const moe4_prefill_params &params, uint32_t panel_bytes) {
    constexpr int UNITS = 8, UNITS_APART = 4;
    const moe4_packed &packed = params.gemms[0].packed;
    uint32_t jobs = params.chunk_jobs[0], lane = threadIdx.x % 32;
    int expert = blockIdx.x / jobs,
        panel = blockIdx.x % jobs * params.job_panels[0] + lane % CONSUMERS;
    int unit = lane / CONSUMERS * UNITS_APART;
    if (expert < params.routes.experts && panel < packed.panels &&
        unit < min(packed.units, UNITS * UNITS_APART))
        tma_prefetch(panel_start(packed, expert, panel, panel_bytes) + unit * panel_bytes,
                     panel_bytes, evict_normal_policy());
}

MOE4_DEVICE void produce_work_tile(const Cta &cta, const Job &job, int panel,
                                   StageCursor &pipeline) {
    constexpr int SCHEDULE_AHEAD_UNITS = 10; /* about as long as scheduling a job takes */
    const moe4_packed &packed = cta.gemm(job).packed;
    int units = uniform(job.units), panels = uniform(min(job.end_panel - panel, CONSUMERS));
    int later_units = (job.end_panel - panel - 1) / CONSUMERS * units;
    int wanted_at = uniform(min(job.work_tiles() * units, SCHEDULE_AHEAD_UNITS) - later_units);
    const uint8_t *from = panel_start(packed, uniform(job.expert), panel, cta.panel_bytes);
    uint64_t policy = cta.params.weights_read_once ? evict_first_policy() : evict_normal_policy();
    const uint8_t *tile = cta.tile_of_h(job, 0);
    uint32_t tile_bytes = uniform(cta.reads_tiles(job) ? job.count * SwizzledRows::ROW_BYTES : 0);
#pragma unroll 1
    for (int left = units; left > 0; left--, cta.advance(pipeline)) {
        if (left == wanted_at && elect_one())
            cta.control().job_wanted.arrive();
        uint8_t *stage = cta.memory + pipeline.stage;
        Mbarrier &full = cta.full(pipeline);
        cta.empty(pipeline).wait(pipeline.phase ^ 1);
        if (elect_one()) {
            full.arrive_expect_tx(panels * cta.panel_bytes + tile_bytes);
            if (tile_bytes)
                tma_load(stage, tile, tile_bytes, full, evict_normal_policy());
            tma_load(stage + cta.weights_at(), from, cta.panel_bytes, full, policy);
            if (panels > 1)
                tma_load(stage + cta.weights_at() + cta.panel_bytes, from + units * cta.panel_bytes,
                         cta.panel_bytes, full, policy);
        }
        from += cta.panel_bytes;
        tile += tile_bytes;
    }
}

MOE4_DEVICE void produce_jobs(const Cta &cta) {
    StageCursor pipeline;
    for (uint32_t turn = 0; const Job *job = cta.await_job(turn); cta.leave_job(turn++)) {
        if (uniform(cta.reads_tiles(*job)))
            fence_async_proxy_global(); /* the generic proxy wrote the tiles of h */
#pragma unroll 1
        for (int panel = uniform(job->panel); panel < uniform(job->end_panel); panel += CONSUMERS)
            produce_work_tile(cta, *job, panel, pipeline);
    }
}

/* Waits for a stage, and calls copy(i, sectors) for this thread's row of each 8. There are
 * registers for only a batch's sectors. */
template <int ROWS, class Copy>
MOE4_DEVICE void for_each_gathered_row(const Cta &cta, const Job &job, StageCursor pipeline,
                                       const Copy &copy) {
    constexpr int BATCH = 8;
#pragma unroll
    for (int first = 0; first < ROWS; first += BATCH) {
        uint4 sectors[BATCH / 4];
#pragma unroll
        for (int i = 0; i < BATCH / 4; i++)
            sectors[i] =
                *reinterpret_cast<const uint4 *>(job.input_sectors[first / 4 + i][threadIdx.x / 8]);
        if (first == 0)
            cta.empty(pipeline).wait(pipeline.phase ^ 1);
#pragma unroll
        for (int i = first; i < first + BATCH && i < ROWS; i++)
            copy(i, word_of(sectors[i % BATCH / 4], i % 4));
    }
}

/* Gathers a work tile's input rows by cp.async. To have no branch for a row, it is built for each
 * width. Columns past K are zero-filled, and so are the rows past the count. */
template <int ROUTES>
MOE4_DEVICE void gather_units(const Cta &cta, const Job &job, StageCursor &pipeline) {
    constexpr int ROWS = ROUTES / 8, SURE_ROWS = ROWS - GRANULE / 8;
    const moe4_gemm &gemm = cta.gemm(job);
    int piece = threadIdx.x % 8, row = threadIdx.x / 8, rows_left = job.count - row;
    uint32_t row_bytes = 2 * gemm.packed.columns;
    const uint8_t *in = reinterpret_cast<const uint8_t *>(gemm.in);
    uint32_t in_slot = SwizzledRows::offset(row, piece), byte = 16 * piece;
#pragma unroll 1
    for (int left = uniform(job.units); left > 0; left--, cta.advance(pipeline)) {
        bool padding = byte >= row_bytes;
        const uint8_t *from = in + (padding ? 0 : byte);
        uint8_t *to = cta.memory + pipeline.stage + in_slot;
        for_each_gathered_row<ROWS>(cta, job, pipeline, [&](int i, uint32_t sectors) {
            cp_async_16(to + 8 * i * SwizzledRows::ROW_BYTES, after_sectors(from, sectors),
                        padding || (i >= SURE_ROWS && 8 * i >= rows_left));
        });
        cta.full(pipeline).cp_async_arrive_noinc();
        byte += SwizzledRows::ROW_BYTES;
    }
}

/* The same for rows in E4M3, which are whole segments, and for their scales. Rows past the count
 * repeat the last. */
template <int ROUTES>
MOE4_DEVICE void gather_segments(const Cta &cta, const Job &job, StageCursor &pipeline) {
    static_assert(SEGMENT_SECTORS == sizeof(float), "a row's scales take a byte for each sector");
    const moe4_gemm &gemm = cta.params.gemms[uniform(job.gemm)];
    uint32_t piece = threadIdx.x % 8, row = threadIdx.x / 8;
#pragma unroll 1
    for (uint32_t sector = 0; sector < gemm.packed.units * SEGMENT_SECTORS;
         sector += SEGMENT_SECTORS, cta.advance(pipeline)) {
        const uint8_t *from = after_sectors(gemm.quantized_in.codes + 16 * piece, sector);
        uint8_t *stage = cta.memory + pipeline.stage;
        for_each_gathered_row<ROUTES / 8>(cta, job, pipeline, [&](int i, uint32_t sectors) {
            cp_async_16(stage + SwizzledRows::offset(row, piece) + 8 * i * SwizzledRows::ROW_BYTES,
                        after_sectors(from, sectors), false);
        });
#pragma unroll
        for (int first = 0; first < ROUTES; first += GATHER_THREADS) {
            uint32_t route = first + threadIdx.x % GATHER_THREADS;
            if (route < ROUTES)
                cp_async_4(stage + cta.input_scales_at() + place_of_scale(route) * sizeof(float),
                           reinterpret_cast<const uint8_t *>(gemm.quantized_in.scales) +
                               (job.input_sectors[route / 32][route % 8][route / 8 % 4] + sector));
        }
        cta.full(pipeline).cp_async_arrive_noinc();
    }
}

/* These warps have no part in a job that reads tiles of h, but keep their place in the pipeline. */
MOE4_DEVICE void sit_out(const Cta &cta, const Job &job, StageCursor &pipeline) {
#pragma unroll 1
    for (int left = uniform(job.units); left > 0; left--, cta.advance(pipeline)) {
        cta.empty(pipeline).wait(pipeline.phase ^ 1);
        cta.full(pipeline).arrive();
    }
}

template <bool PROMOTES, int MOST_ROUTES>
MOE4_DEVICE void gather_work_tile(const Cta &cta, const Job &job, StageCursor &pipeline) {
    if (!PROMOTES && uniform(cta.reads_tiles(job)))
        return sit_out(cta, job, pipeline);
    with_width<GRANULE, MOST_ROUTES>(uniform(job.count), [&](auto width) {
        if constexpr (PROMOTES)
            gather_segments<width.value>(cta, job, pipeline);
        else
            gather_units<width.value>(cta, job, pipeline);
    });
}

/* One counter has the turn and the work tile, since these warps have no register to spare. */
template <bool PROMOTES, int MOST_ROUTES>
MOE4_DEVICE void gather_jobs(const Cta &cta) {
    constexpr uint32_t TURN = 1 << 16;
    StageCursor pipeline;
    for (uint32_t counter = 0; const Job *job = cta.await_job(counter / TURN);) {
        gather_work_tile<PROMOTES, MOST_ROUTES>(cta, *job, pipeline);
        if (++counter % TURN == uniform(job->work_tiles())) {
            cta.leave_job(counter / TURN);
            counter += TURN - counter % TURN;
        }
    }
}

} // namespace prefill
