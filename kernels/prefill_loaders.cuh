/* The warps of a prefill block that fill its ring. They are the same for every format. */
#pragma once

#include "kernels/decoders.cuh"
#include "kernels/epilogue.cuh"
#include "kernels/prefill_jobs.cuh"

namespace prefill {

/* Memory would be idle while the routes are bucketed, so a warp asks L2 for weights of the job that
 * its block is likely to draw. A block multiplies only a little faster than memory reads, and
 * would gain nothing from a run of units, so these are from all along the job. */
MOE4_DEVICE void start_reading(const moe4_prefill_params &params, uint32_t panel_bytes) {
    constexpr int UNITS = 8, UNITS_APART = 4;
    const moe4_packed &packed = params.products[0].packed;
    uint32_t jobs = jobs_per_chunk(params.products[0]), lane = threadIdx.x % 32;
    int expert = blockIdx.x / jobs, panel = blockIdx.x % jobs * PARTS + lane % PARTS;
    int unit = lane / PARTS * UNITS_APART;
    if (expert < params.routes.experts && panel < packed.panels &&
        unit < min(packed.units, UNITS * UNITS_APART))
        prefetch_bulk(panel_start(packed, expert, panel, panel_bytes) + unit * panel_bytes,
                      panel_bytes, evict_normal_policy());
}

MOE4_DEVICE void load_job(const Block &block, const Job &job, SlotCursor &ring) {
    constexpr int PLAN_AHEAD_UNITS = 10; /* about the time that planning takes */
    const moe4_packed &packed = block.product(job).packed;
    int units = uniform(packed.units), panel = uniform(job.panel), panels = uniform(job.panels);
    const uint8_t *from = panel_start(packed, uniform(job.expert), panel, block.panel_bytes);
    uint64_t policy = block.params.weights_read_once ? evict_first_policy() : evict_normal_policy();
    const uint8_t *tile = block.tile_of_h(job, 0);
    uint32_t tile_bytes = uniform(block.reads_tiles(job) ? job.count * SwizzledRows::ROW_BYTES : 0);
    if (tile_bytes)
        fence_async_proxy_global(); /* ordinary stores wrote them */
#pragma unroll 1
    for (int left = units; left > 0; left--, block.advance(ring)) {
        if (left == min(units, PLAN_AHEAD_UNITS) && is_elected())
            block.control().job_wanted.arrive();
        uint8_t *slot = block.memory + ring.slot;
        Barrier &full = block.full(ring);
        block.empty(ring).wait(ring.parity ^ 1);
        if (is_elected()) {
            full.arrive_expecting(panels * block.panel_bytes + tile_bytes);
            if (tile_bytes) {
                copy_bulk(slot, tile, tile_bytes, full, evict_normal_policy());
                full.arrive_for(GATHERERS);
            }
            copy_bulk(slot + block.weights_at(), from, block.panel_bytes, full, policy);
            if (panels > 1)
                copy_bulk(slot + block.weights_at() + block.panel_bytes,
                          from + units * block.panel_bytes, block.panel_bytes, full, policy);
        }
        from += block.panel_bytes;
        tile += tile_bytes;
    }
}

MOE4_DEVICE void load_jobs(const Block &block) {
    SlotCursor ring;
    for (uint32_t turn = 0; const Job *job = block.await_job(turn); block.leave_job(turn++))
        load_job(block, *job, ring);
}

/* To have no branch for a row, this is built for each number of granules. Columns past K are zeros,
 * like the weights there, and so are the rows past the count. */
template <int GRANULES>
MOE4_DEVICE void gather_job(const Block &block, const Job &job, SlotCursor &ring) {
    constexpr int ROWS = GRANULES * GRANULE / 8, SURE_ROWS = ROWS - GRANULE / 8;
    const moe4_product &product = block.product(job);
    int piece = threadIdx.x % 8, row = threadIdx.x / 8, rows_left = job.count - row;
    uint32_t row_bytes = 2 * product.packed.columns;
    const uint8_t *in = reinterpret_cast<const uint8_t *>(product.in);
    uint32_t in_slot = SwizzledRows::offset(row, piece), byte = 16 * piece;
#pragma unroll 1
    for (int left = uniform(product.packed.units); left > 0; left--, block.advance(ring)) {
        /* Read anew each time, so that their registers come free for the addresses. */
        uint4 input_sectors[(ROWS + 3) / 4];
#pragma unroll
        for (int i = 0; i < (ROWS + 3) / 4; i++)
            input_sectors[i] = *reinterpret_cast<const uint4 *>(job.input_sectors[i][row]);
        block.empty(ring).wait(ring.parity ^ 1);
        bool padding = byte >= row_bytes;
        const uint8_t *from = in + (padding ? 0 : byte);
        uint8_t *to = block.memory + ring.slot + in_slot;
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            copy_16(to + 8 * i * SwizzledRows::ROW_BYTES,
                    after_sectors(from, word_of(input_sectors[i / 4], i % 4)),
                    padding || (i >= SURE_ROWS && 8 * i >= rows_left));
        block.full(ring).arrive_after_copies();
        byte += SwizzledRows::ROW_BYTES;
    }
}

/* After a job that reads tiles all do, so the gatherers need not keep their place in the ring. */
MOE4_DEVICE void gather_jobs(const Block &block) {
    SlotCursor ring;
    for (uint32_t turn = 0; const Job *job = block.await_job(turn); block.leave_job(turn++))
        if (!uniform(block.reads_tiles(*job)))
            with_granules<1, MAX_ROUTES / GRANULE>(uniform(job->count), [&](auto granules) {
                gather_job<granules.value>(block, *job, ring);
            });
}

} // namespace prefill
