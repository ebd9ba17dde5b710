/* The warps of a prefill block that store the staged sums. They are the same for every format. */
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/prefill_jobs.cuh"

namespace prefill {

/* Calls store(row, g, u) with a thread's tile of its rows. Of 10 turns at four rows, the warps that
 * share a scheduler with a gatherer take 2 each, and the others 3. */
template <class Store>
MOE4_DEVICE void for_each_gated_row(int count, const StagedRow *staged, const Store &store) {
    constexpr int PERIOD = 40, ROWS_AT_ONCE = STORERS / 8;
    int tile = threadIdx.x % 8, first = (threadIdx.x + GATHERERS) % STORERS / 8;
#pragma unroll 1
    for (int base = 0; base < count; base += PERIOD)
#pragma unroll 1
        for (int row = base + first; row < min(base + PERIOD, count); row += ROWS_AT_ONCE)
            store(row, staged[row][2 * tile], staged[row][2 * tile + 1]);
}

/* A panel gives a unit of h. A thread's rows are multiples of 8 apart, so it has one swizzle. */
MOE4_DEVICE void store_tile_of_h(const Block &block, const Job &job, int panel,
                                 const StagedRow *staged) {
    const moe4_product &product = block.product(job);
    uint8_t *to = block.tile_of_h(job, panel) + (threadIdx.x ^ threadIdx.x / 8) % 8 * 16;
    for_each_gated_row(job.count, staged, [&](int row, uint4 g, uint4 u) {
        *reinterpret_cast<uint4 *>(after_sectors(to, row * sectors_of(MOE4_UNIT_COLUMNS))) =
            gated(product.activation, product.activation_limit, g, u);
    });
}

MOE4_DEVICE void store_panel(const Block &block, const Job &job, int panel,
                             const StagedRow *staged) {
    const moe4_product &product = block.product(job);
    int storer = threadIdx.x % STORERS;
    if (product.epilogue == MOE4_EPILOGUE_GATED) {
        int column = (panel * MOE4_PANEL_TILES + storer % 8) * 8;
        if (block.params.tiles_h)
            store_tile_of_h(block, job, panel, staged);
        else if (2 * column < product.packed.rows)
            for_each_gated_row(job.count, staged, [&](int row, uint4 g, uint4 u) {
                store_gated(product, SectorPlace{job.routes[row], column}, g, u);
            });
    } else {
        int piece = storer % 16, column = panel * MOE4_PANEL_ROWS + piece * 8;
        if (column >= product.packed.rows)
            return;
        if (product.epilogue == MOE4_EPILOGUE_ACTIVATED)
#pragma unroll 1
            for (int row = storer / 16; row < job.count; row += STORERS / 16)
                store_activated(product, SectorPlace{job.routes[row], column}, staged[row][piece]);
        else
#pragma unroll 4
            for (int row = storer / 16; row < job.count; row += STORERS / 16)
                store_plain(product, SectorPlace{job.routes[row], column}, staged[row][piece]);
    }
}

MOE4_DEVICE void store_jobs(const Block &block) {
    static_assert(PARTS == 2);
    Control &control = block.control();
    for (uint32_t turn = 0; const Job *job = block.await_job(turn); block.leave_job(turn++)) {
        bool is_shared = job->panels == 1;
#pragma unroll 1
        for (int panel = 0; panel < job->panels; panel++) {
            control.staging_full[panel].wait_idly(turn % 2);
            if (is_shared)
                control.staging_full[1].wait_idly(turn % 2);
            store_panel(block, *job, job->panel + panel, block.staged(panel));
            control.staging_empty[panel].arrive();
            if (is_shared)
                control.staging_empty[1].arrive();
        }
        __syncwarp(); /* one lane releases the whole warp's stores */
        if (job->product + 1 < block.params.product_count && threadIdx.x % 32 == 0)
            increment_release(&block.params.routes.chunks[job->chunk].finished);
    }
}

} // namespace prefill
