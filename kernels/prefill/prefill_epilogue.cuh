/* The epilogue warps of a prefill CTA, which store the staged outputs. They serve every codec. */
#pragma once

#include "kernels/layer/epilogue.cuh"
#include "kernels/layer/segment.cuh"
#include "kernels/prefill/prefill_pipeline.cuh"

namespace prefill {

/* Calls store(row, g, u) with a thread's tile of its rows. Of 10 turns at four rows, the warps that
 * share a warp scheduler with a gather warp take 2 each, and the others 3. */
template <class Store>
MOE4_DEVICE void for_each_gated_row(int count, const StagedRow *staged, const Store &store) {
    constexpr int PERIOD = 40, ROWS_AT_ONCE = EPILOGUE_THREADS / 8;
    int tile = threadIdx.x % 8, first = (threadIdx.x + GATHER_THREADS) % EPILOGUE_THREADS / 8;
#pragma unroll 1
    for (int base = 0; base < count; base += PERIOD)
#pragma unroll 1
        for (int row = base + first; row < min(base + PERIOD, count); row += ROWS_AT_ONCE)
            store(row, staged[row][2 * tile], staged[row][2 * tile + 1]);
}

/* Only the first GEMM can be gated. At a fixed place, its constants take no registers. */
MOE4_DEVICE const moe4_gemm &gated_gemm(const Cta &cta) {
    return cta.params.gemms[0];
}

/* A panel gives a unit of h. A thread's rows are multiples of 8 apart, so it has one swizzle. */
MOE4_DEVICE void store_tile_of_h(const Cta &cta, const Job &job, int panel,
                                 const StagedRow *staged) {
    uint8_t *to = cta.tile_of_h(job, panel) + (threadIdx.x ^ threadIdx.x / 8) % 8 * 16;
    for_each_gated_row(job.count, staged, [&](int row, uint4 g, uint4 u) {
        *reinterpret_cast<uint4 *>(after_sectors(to, row * sectors_of(MOE4_UNIT_COLUMNS))) =
            gated(gated_gemm(cta).gating, g, u);
    });
}

/* A work tile's two panels give a segment of h, which is quantized for down. A staged row past the
 * count is computed, since the whole warp shuffles, but not stored. */
MOE4_DEVICE void store_segment_of_h(const Cta &cta, const Job &job, int segment,
                                    moe4_activation form) {
    const moe4_gemm &down = cta.params.gemms[1];
    const moe4_e4m3_rows &to = down.quantized_in;
    uint32_t thread = threadIdx.x % EPILOGUE_THREADS, tile = thread % SEGMENT_LANES;
    int count = uniform(job.count);
    int columns = down.packed.columns - segment * MOE4_SEGMENT_COLUMNS;
    float static_scale = to.static_scales ? __ldg(to.static_scales + job.expert) : 0;
#pragma unroll 1
    for (int row = thread / SEGMENT_LANES; row / 4 * 4 < count;
         row += EPILOGUE_THREADS / SEGMENT_LANES) {
        SegmentShare share;
#pragma unroll
        for (int panel = 0; panel < CONSUMERS; panel++) {
            const uint4 *staged = &cta.staged(panel)[row][2 * tile];
            uint4 h = gated_as(form, gated_gemm(cta).gating, staged[0], staged[1]);
            share.halves[panel] = SegmentShare::first_column(panel) < columns ? h : uint4{};
        }
        uint32_t sector = (job.routes[row] * down.packed.units + segment) * SEGMENT_SECTORS;
        float scale =
            moe4_segment_scale(to.scaling, largest_of_lanes(share.magnitudes()), static_scale);
        if (row >= count)
            continue;
        if (tile == 0)
            *reinterpret_cast<float *>(reinterpret_cast<uint8_t *>(to.scales) + sector) = scale;
        uint8_t *codes = after_sectors(to.codes, sector);
#pragma unroll
        for (int half = 0; half < 2; half++)
            *reinterpret_cast<uint2 *>(codes + SegmentShare::first_column(half)) =
                share.codes(half, 1.0f / scale, columns);
    }
}

MOE4_DEVICE void store_panel(const Cta &cta, const Job &job, int panel, const StagedRow *staged) {
    const moe4_gemm &gemm = cta.gemm(job);
    int thread = threadIdx.x % EPILOGUE_THREADS;
    if (gemm.epilogue == MOE4_EPILOGUE_GATED) {
        int column = (panel * MOE4_PANEL_TILES + thread % 8) * 8;
        if (cta.params.tiles_h)
            store_tile_of_h(cta, job, panel, staged);
        else if (2 * column < gemm.packed.rows)
            for_each_gated_row(job.count, staged, [&](int row, uint4 g, uint4 u) {
                store_gated(gated_gemm(cta), SectorPlace{job.routes[row], column}, g, u);
            });
    } else {
        int piece = thread % 16, column = panel * MOE4_PANEL_ROWS + piece * 8;
        if (column >= gemm.packed.rows)
            return;
        if (gemm.epilogue == MOE4_EPILOGUE_ACTIVATED)
#pragma unroll 1
            for (int row = thread / 16; row < job.count; row += EPILOGUE_THREADS / 16)
                store_activated(gemm, SectorPlace{job.routes[row], column}, staged[row][piece]);
        else
#pragma unroll 4
            for (int row = thread / 16; row < job.count; row += EPILOGUE_THREADS / 16)
                store_plain(gemm, SectorPlace{job.routes[row], column}, staged[row][piece]);
    }
}

MOE4_DEVICE void store_panels(const Cta &cta, const Job &job, int first, uint32_t phase) {
    static_assert(CONSUMERS == 2);
    Control &control = cta.control();
    bool shares_panel = first + 1 == job.end_panel;
#pragma unroll 1
    for (int panel = 0; panel < CONSUMERS - shares_panel; panel++) {
        control.staging_full[panel].wait_idly(phase);
        if (shares_panel)
            control.staging_full[1].wait_idly(phase);
        store_panel(cta, job, first + panel, cta.staged(panel));
        control.staging_empty[panel].arrive();
        if (shares_panel)
            control.staging_empty[1].arrive();
    }
}

MOE4_DEVICE void store_segment(const Cta &cta, const Job &job, int segment, uint32_t phase) {
    for (Mbarrier &full : cta.control().staging_full)
        full.wait_idly(phase);
    with_form(
        gated_gemm(cta).gating.activation, [&](moe4_activation form)
                                               __attribute__((always_inline)) {
                                                   store_segment_of_h(cta, job, segment, form);
                                               });
    for (Mbarrier &empty : cta.control().staging_empty)
        empty.arrive();
}

template <bool PROMOTES>
MOE4_DEVICE void run_epilogues(const Cta &cta) {
    uint32_t phase = 0;
    for (uint32_t turn = 0; const Job *job = cta.await_job(turn); cta.leave_job(turn++)) {
#pragma unroll 1
        for (int panel = uniform(job->panel); panel < uniform(job->end_panel);
             panel += CONSUMERS, phase ^= 1)
            if (PROMOTES && job->gemm + 1 < cta.params.gemm_count)
                store_segment(cta, *job, panel / CONSUMERS, phase);
            else
                store_panels(cta, *job, panel, phase);
        __syncwarp(); /* one lane releases the whole warp's stores */
        if (job->gemm + 1 < cta.params.gemm_count && threadIdx.x % 32 == 0)
            increment_release(&cta.params.routes.chunks[job->chunk].finished);
    }
}

} // namespace prefill
