/* The warps of a prefill block that move data: planner, loaders, relay and storers. They are the
 * same for every format. */
#pragma once

#include "kernels/decoders.cuh"
#include "kernels/epilogue.cuh"
#include "kernels/prefill_jobs.cuh"
#include "kernels/routes.cuh"

namespace prefill {

/* ---- The planner ---- */

MOE4_DEVICE uint32_t jobs_per_chunk(const moe4_product &product) {
    return (product.packed.panels + PARTS - 1) / PARTS;
}

MOE4_DEVICE void look_up_routes(const moe4_prefill_params &params, Job &job, moe4_chunk chunk,
                                uint32_t routes_per_input) {
    int lane = threadIdx.x % 32;
    uint32_t routes[ROUTE_WORDS];
#pragma unroll
    for (int i = 0; i < ROUTE_WORDS; i++)
        routes[i] = __ldcg(params.routes.order + chunk.first + min(32 * i + lane, chunk.count - 1));
#pragma unroll
    for (int i = 0; i < ROUTE_WORDS; i++) {
        job.routes[32 * i + lane] = routes[i];
        job.input_rows[i][lane % 8][lane / 8] = routes[i] / routes_per_input;
    }
}

MOE4_DEVICE void describe_job(const moe4_prefill_params &params, Job &job, int which,
                              uint32_t ticket) {
    const moe4_product &product = params.products[which];
    int index = ticket / jobs_per_chunk(product);
    int panel = ticket % jobs_per_chunk(product) * PARTS;
    moe4_chunk chunk = load_chunk(params.routes, index);
    look_up_routes(params, job, chunk, product.routes_per_input);
    if (threadIdx.x % 32 != 0)
        return;
    job.product = which;
    job.chunk = index;
    job.expert = chunk.expert;
    job.count = chunk.count;
    if (panel + 1 < product.packed.panels) {
        job.parts[0] = {panel, 0, chunk.count};
        job.parts[1] = {panel + 1, 0, chunk.count};
    } else { /* a last panel on its own: the warpgroups share the routes instead */
        int half = (chunk.count + 2 * GRANULE - 1) / (2 * GRANULE) * GRANULE;
        job.parts[0] = {panel, 0, min(half, chunk.count)};
        job.parts[1] = {panel, chunk.count > half ? half : 0, chunk.count - half};
    }
    /* Waits for the chunk's h. Those jobs have lower tickets, so running blocks hold them. */
    if (which > 0) {
        int stores = jobs_per_chunk(params.products[0]) * (STORERS / 32);
        while (load_acquire(&params.routes.chunks[index].finished) < stores)
            __nanosleep(100);
    }
}

MOE4_DEVICE void plan_jobs(const Block &block) {
    const moe4_prefill_params &params = block.params;
    Control &control = block.control();
    uint32_t chunks = __ldcg(&params.routes.counters->chunks), wanted_parity = 0;
    for (RingCursor queue;; queue.advance(JOBS)) {
        uint32_t ticket = 0;
        if (threadIdx.x % 32 == 0)
            ticket = atomicAdd(params.tickets, 1);
        ticket = uniform(ticket);
        int which = 0;
        while (which < params.product_count &&
               ticket >= chunks * jobs_per_chunk(params.products[which]))
            ticket -= chunks * jobs_per_chunk(params.products[which++]);

        control.job_left[queue.slot].wait(queue.parity ^ 1);
        if (which < params.product_count)
            describe_job(params, control.jobs[queue.slot], which, ticket);
        else if (threadIdx.x % 32 == 0)
            control.jobs[queue.slot].count = 0;
        control.job_planned[queue.slot].arrive();
        if (which == params.product_count)
            return;
        /* Drawing no earlier than needed leaves the last jobs to the blocks that are free. */
        control.job_wanted.wait(wanted_parity);
        wanted_parity ^= 1;
    }
}

/* ---- The loaders ---- */

static_assert(LOADERS == 32 * PARTS, "a warp loads each part's weights");

/* Each instruction in this loop delays the multipliers. So it has no branch for a row, but
 * is built for each number of granules. Columns past K are zeros, like the weights
 * there, and so are the rows past the count. */
template <int GRANULES>
MOE4_DEVICE void load_job(const Block &block, const Job &job, RingCursor &ring) {
    constexpr int PLAN_AHEAD_UNITS = 6; /* about the time that planning takes */
    constexpr int ROWS = GRANULES * GRANULE / 8, SURE_ROWS = ROWS - GRANULE / 8;
    Control &control = block.control();
    const moe4_product &product = block.product(job);
    int part = uniform(threadIdx.x / 32), piece = threadIdx.x % 8, row = threadIdx.x / 8;
    int units = uniform(product.packed.units), rows_left = job.count - row;
    bool shares_panel = part > 0 && job.parts[part].panel == job.parts[0].panel;
    uint32_t weight_bytes = uniform(shares_panel ? 0 : block.panel_bytes);
    const uint8_t *weights = panel_start(product.packed, uniform(job.expert),
                                         uniform(job.parts[part].panel), block.panel_bytes);
    uint64_t policy = block.params.weights_read_once ? evict_first_policy() : evict_normal_policy();
    uint32_t row_bytes = 2 * product.packed.columns;
    const uint8_t *in = reinterpret_cast<const uint8_t *>(product.in);
    uint32_t in_slot = SwizzledRows::offset(row, piece), byte = 16 * piece;
#pragma unroll 1
    for (int left = units; left > 0; left--, ring.advance(block.slots)) {
        if (part == 0 && left == min(units, PLAN_AHEAD_UNITS) && is_elected())
            control.job_wanted.arrive();
        /* Read anew each time, so that their registers come free for the addresses. */
        uint4 input_rows[(ROWS + 3) / 4];
#pragma unroll
        for (int i = 0; i < (ROWS + 3) / 4; i++)
            input_rows[i] = *reinterpret_cast<const uint4 *>(job.input_rows[i][row]);
        control.slot_empty[ring.slot].wait(ring.parity ^ 1);
        if (is_elected()) {
            control.slot_full[ring.slot].arrive_expecting(weight_bytes);
            if (weight_bytes)
                copy_bulk(block.weights(ring.slot, part), weights, weight_bytes,
                          control.slot_full[ring.slot], policy);
        }
        bool padding = byte >= row_bytes;
        const uint8_t *from = in + (padding ? 0 : byte);
        uint32_t stride = padding ? 0 : row_bytes; /* ptxas overlaps more copies if it varies */
        uint8_t *to = block.inputs(ring.slot) + in_slot;
#pragma unroll
        for (int i = 0; i < ROWS; i++)
            copy_16(to + 8 * i * SwizzledRows::ROW_BYTES,
                    offset_by(from, word_of(input_rows[i / 4], i % 4), stride),
                    padding || (i >= SURE_ROWS && 8 * i >= rows_left));
        control.slot_gathered[ring.slot].arrive_after_copies();
        weights += block.panel_bytes;
        byte += SwizzledRows::ROW_BYTES;
    }
}

MOE4_DEVICE void load_jobs(const Block &block) {
    RingCursor ring;
    for (RingCursor queue; const Job *job = block.await_job(queue); block.leave_job(queue))
        with_granules<1, MAX_ROUTES / GRANULE>(uniform(job->count), [&](auto granules) {
            load_job<granules.value>(block, *job, ring);
        });
}

/* ---- The relay ---- */

/* wgmma may read what ordinary copies wrote only after a proxy fence. That is slow, so it has a
 * warp of its own instead of stalling the multipliers. */
MOE4_DEVICE void relay_jobs(const Block &block) {
    RingCursor ring;
    for (RingCursor queue; const Job *job = block.await_job(queue); block.leave_job(queue))
        for (int units = block.product(*job).packed.units; units > 0; units--) {
            block.control().slot_gathered[ring.slot].wait(ring.parity);
            fence_async_proxy();
            block.control().slot_full[ring.slot].arrive_warp();
            ring.advance(block.slots);
        }
}

/* ---- The storers ---- */

MOE4_DEVICE void store_part(const moe4_product &product, const Job &job, Part part,
                            const StagedRow *staged) {
    int storer = threadIdx.x % STORERS;
    const int32_t *routes = job.routes + part.first;
    if (product.epilogue == MOE4_EPILOGUE_GATED) {
        int tile = storer % 8, column = (part.panel * MOE4_PANEL_TILES + tile) * 8;
        if (2 * column >= product.packed.rows)
            return;
#pragma unroll 1
        for (int row = storer / 8; row < part.count; row += STORERS / 8)
            store_gated(product, routes[row], column, staged[row][2 * tile],
                        staged[row][2 * tile + 1]);
    } else {
        int piece = storer % 16, column = part.panel * MOE4_PANEL_ROWS + piece * 8;
        if (column >= product.packed.rows)
            return;
        if (product.epilogue == MOE4_EPILOGUE_ACTIVATED)
#pragma unroll 1
            for (int row = storer / 16; row < part.count; row += STORERS / 16)
                store_activated(product, routes[row], column, staged[row][piece]);
        else
#pragma unroll 4
            for (int row = storer / 16; row < part.count; row += STORERS / 16)
                store_plain(product, routes[row], column, staged[row][piece]);
    }
}

MOE4_DEVICE void store_jobs(const Block &block) {
    Control &control = block.control();
    uint32_t staging_parity = 0;
    for (RingCursor queue; const Job *job = block.await_job(queue); block.leave_job(queue)) {
#pragma unroll 1
        for (int part = 0; part < PARTS; part++) {
            control.staging_full[part].wait(staging_parity);
            store_part(block.product(*job), *job, job->parts[part], block.staged(part));
            control.staging_empty[part].arrive();
        }
        staging_parity ^= 1;
        __syncwarp(); /* one lane releases the whole warp's stores */
        if (job->product + 1 < block.params.product_count && threadIdx.x % 32 == 0)
            increment_release(&block.params.routes.chunks[job->chunk].finished);
    }
}

} // namespace prefill
