/* The prefill schedule: both products on wgmma in one persistent kernel.
 *
 * A job is a chunk of an expert's routes by two panels, over all of K. Jobs are handed out in
 * order, all of gate and up and then all of down, and a job of down waits only for its own chunk's
 * h. A block's warps form a pipeline:
 *
 *     planner (1 warp)      draws a job and looks up its routes
 *     loader (1 warp)       fills a ring with the job's weights, and with h if that is in tiles
 *     gatherers (2 warps)   fill it with any other inputs, row by row
 *     multipliers (2 x 4)   decode weights into registers, run the chains, and stage rounded sums
 *     storers (4 warps)     apply the activation and scatter rows, while the next job multiplies
 *
 * While its tensor core works, a scheduler issues about one other instruction in four cycles, and
 * decoding takes most of those. So every instruction of every warp here adds to the time. */
#pragma once

#include "kernels/decoders.cuh"
#include "kernels/prefill_loaders.cuh"
#include "kernels/prefill_planner.cuh"
#include "kernels/prefill_storers.cuh"

namespace prefill {

constexpr int MOVER_REGISTERS = 40, MULTIPLIER_REGISTERS = 216;
constexpr int TILES = MOE4_PANEL_TILES / 4; /* of a multiplier warp */
static_assert((MOVER_REGISTERS + MULTIPLIER_REGISTERS) * THREADS / 2 <= 65536, "an SM's registers");

template <class Decoder>
struct Multiplier {
    static constexpr uint32_t MAX_PANEL_BYTES = MOE4_PANEL_TILES * Decoder::MAX_UNIT_BYTES;

    /* The largest chunk that leaves registers for the decoders, and a ring worth having. */
    static constexpr __host__ __device__ int
    max_routes(int routes = sizeof(Decoder) <= 32 ? MAX_ROUTES : 144) {
        return Block::slots_that_fit(routes, MAX_PANEL_BYTES) >= 3 ? routes
                                                                   : max_routes(routes - GRANULE);
    }

    const Block &block;
    int part;
    SlotCursor ring = {};
    uint32_t staging_parity = 0;

    /* This warp's, in its panel. */
    static MOE4_DEVICE uint32_t first_tile() {
        return threadIdx.x / 32 % 4 * TILES;
    }

    /* A warpgroup decodes a batch of instructions while the other's is in the tensor cores. Nothing
     * is in flight from one turn of the loop to the next: that makes ptxas serialize wgmma. */
    template <int N>
    MOE4_DEVICE void run_chains(float (&sums)[TILES][N / 2], int units, int first_row, int panel) {
        constexpr int ALL = MOE4_UNIT_STEPS * TILES,
                      BATCH = N <= 160 ? 4 : 3; /* as registers allow */
        uint32_t unit_bytes = Decoder::unit_bytes(block.params.products[0].packed);
        uint32_t weights_at = block.weights_at(panel) + first_tile() * unit_bytes;
        uint32_t inputs_at = shared_address(block.memory) + first_row * SwizzledRows::ROW_BYTES;
        Decoder decoders[TILES];
        auto fetch = [&] {
            block.full(ring).wait(ring.parity);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                decoders[tile].fetch(block.memory + ring.slot + weights_at + tile * unit_bytes,
                                     unit_bytes);
        };
        auto start_batch = [&](int first) {
            uint32_t a[BATCH][4];
#pragma unroll
            for (int i = first; i < min(first + BATCH, ALL); i++) {
                decoders[i % TILES].decode(i / TILES, a[i - first]);
                pin(a[i - first]);
            }
            wgmma_fence();
#pragma unroll
            for (int i = first; i < min(first + BATCH, ALL); i++)
                wgmma_bf16(sums[i % TILES], a[i - first],
                           SwizzledRows::descriptor_at(inputs_at + ring.slot, i / TILES));
            wgmma_commit();
        };

        fetch();
#pragma unroll 1
        do {
            fence_async_proxy(); /* wgmma may read what the gatherers wrote only after this */
#pragma unroll
            for (int first = 0; first < ALL; first += BATCH) {
                if (first > 0)
                    wgmma_wait<0>();
                start_batch(first);
            }
            Barrier &empty = block.empty(ring);
            block.advance(ring);
            if (--units > 0)
                fetch();
            wgmma_wait<0>();
            empty.arrive();
        } while (units > 0);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            pin(sums[tile]);
    }

    template <int N, bool ROUNDS_SUMS>
    MOE4_DEVICE void stage(const float (&sums)[TILES][N / 2],
                           const TileScaling (&scaling)[TILES]) const {
        uint32_t lane = threadIdx.x % 32;
        StagedRow *rows = block.staged(part) + lane % 8;
#pragma unroll
        for (int group = 0; group < N / 8; group++) {
            uint32_t rounded[2 * TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; tile++) {
                float fragment[4];
                memcpy(fragment, &sums[tile][4 * group], sizeof fragment);
                if (ROUNDS_SUMS)
                    round_in_place(fragment);
                rounded[2 * tile] = scaling[tile].apply(fragment, 0);
                rounded[2 * tile + 1] = scaling[tile].apply(fragment, 1);
            }
            store_matrices_transposed(&rows[8 * group][2 * first_tile() + lane / 8], rounded);
        }
    }

    template <int N>
    MOE4_DEVICE void multiply(const Job &job) {
        float sums[TILES][N / 2] = {};
        run_chains<N>(sums, uniform(block.product(job).packed.units),
                      uniform(job.parts[part].first),
                      uniform(job.parts[part].panel - job.parts[0].panel));

        const moe4_product &product = block.product(job);
        TileScaling scaling[TILES]; /* only now are there registers for it */
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            scaling[tile] = TileScaling::without_biases(job.alphas);
        if (product.packed.biases)
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                scaling[tile].load(product.packed, job.expert,
                                   job.parts[part].panel * MOE4_PANEL_TILES + first_tile() + tile);
        bool rounds_sums = product.rounds_sums;
        block.control().staging_empty[part].wait(staging_parity ^ 1);
        if (rounds_sums)
            stage<N, true>(sums, scaling);
        else
            stage<N, false>(sums, scaling);
        block.control().staging_full[part].arrive();
        staging_parity ^= 1;
    }

    /* Each on the narrowest instruction that holds its routes. */
    MOE4_DEVICE void multiply_jobs() {
        for (uint32_t turn = 0; const Job *job = block.await_job(turn); block.leave_job(turn++))
            with_granules<1, max_routes() / GRANULE>(
                uniform(job->parts[part].count), [&](auto granules) __attribute__((always_inline)) {
                    multiply<granules.value * GRANULE>(*job);
                });
    }
};

template <class Decoder>
__global__ void __launch_bounds__(THREADS, 1)
    products(const __grid_constant__ moe4_prefill_params params) {
    extern __shared__ __align__(1024) uint8_t memory[];
    Block block(memory, params, MOE4_PANEL_TILES * Decoder::unit_bytes(params.products[0].packed));
    if (threadIdx.x == 0)
        block.control().init_barriers();
    if (threadIdx.x / 32 == 1 && params.most_experts_used)
        start_reading(block);
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        shrink_registers_to<MOVER_REGISTERS>();
        int warp = uniform(threadIdx.x / 32);
        if (warp < GATHERERS / 32)
            gather_jobs(block);
        else if (warp == GATHERERS / 32)
            plan_jobs(block);
        else
            load_jobs(block);
    } else if (warpgroup == 1) {
        shrink_registers_to<MOVER_REGISTERS>();
        store_jobs(block);
    } else {
        grow_registers_to<MULTIPLIER_REGISTERS>();
        Multiplier<Decoder>{block, warpgroup - 2}.multiply_jobs();
    }
}

} // namespace prefill
