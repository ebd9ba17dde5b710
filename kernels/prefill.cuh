/* The prefill schedule: both products on wgmma in one persistent kernel.
 *
 * A job is a chunk of an expert's routes by two panels, over all of K. Jobs are handed out in
 * order, all of gate and up and then all of down, and a job of down waits only for its own chunk's
 * h. A block's warps form a pipeline:
 *
 *     planner (1 warp)      draws a job and looks up its routes
 *     loaders (2 warps)     fill a ring with the job's weights and gathered inputs
 *     relay (1 warp)        makes the inputs visible to wgmma
 *     multipliers (2 x 4)   decode weights into registers, run the chains, and stage rounded sums
 *     storers (4 warps)     apply the activation and scatter rows, while the next job multiplies */
#pragma once

#include "kernels/decoders.cuh"
#include "kernels/prefill_movers.cuh"

namespace prefill {

constexpr int MOVER_REGISTERS = 48, MULTIPLIER_REGISTERS = 208;
constexpr int TILES = MOE4_PANEL_TILES / 4; /* of a multiplier warp */
static_assert((MOVER_REGISTERS + MULTIPLIER_REGISTERS) * THREADS / 2 <= 65536, "an SM's registers");

template <class Decoder>
struct Multiplier {
    static constexpr uint32_t MAX_PANEL_BYTES = MOE4_PANEL_TILES * Decoder::MAX_UNIT_BYTES;

    /* The largest chunk that leaves a ring worth having. */
    static constexpr __host__ __device__ int max_routes(int routes = MAX_ROUTES) {
        return Block::slots_that_fit(routes, MAX_PANEL_BYTES) >= 3 ? routes
                                                                   : max_routes(routes - GRANULE);
    }

    const Block &block;
    int part;
    RingCursor ring = {};
    uint32_t staging_parity = 0;

    /* While one batch of steps is in the tensor cores, the next is decoded. Nothing is in flight
     * from one turn of the loop to the next, and the loop has no branch: either makes ptxas
     * serialize wgmma. The other warpgroup fills the gap between turns. */
    template <int N>
    MOE4_DEVICE void run_chains(float (&sums)[TILES][N / 2], int units, int first_row, int panel) {
        constexpr int STEPS = N <= 96 ? 2 : 1; /* of a batch, as registers allow */
        constexpr int BATCHES = MOE4_UNIT_STEPS / STEPS;
        uint32_t unit_bytes = Decoder::unit_bytes(block.params.products[0].packed);
        Decoder decoders[TILES];
        uint32_t a[2][STEPS * TILES][4];
        auto fetch = [&](RingCursor from) {
            block.control().slot_full[from.slot].wait(from.parity);
            const uint8_t *tiles = block.weights(from.slot, panel);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                decoders[tile].fetch(tiles + (threadIdx.x / 32 % 4 * TILES + tile) * unit_bytes,
                                     unit_bytes);
        };
        auto decode = [&](int batch) {
#pragma unroll
            for (int i = 0; i < STEPS * TILES; i++) {
                decoders[i % TILES].decode(batch * STEPS + i / TILES, a[batch % 2][i]);
                pin(a[batch % 2][i]);
            }
        };

        fetch(ring);
        decode(0);
#pragma unroll 1
        do {
            RingCursor current = ring;
            ring.advance(block.slots);
            units--;
            const uint8_t *inputs =
                block.inputs(current.slot) + first_row * SwizzledRows::ROW_BYTES;
#pragma unroll
            for (int batch = 0; batch < BATCHES; batch++) {
                if (batch == BATCHES - 1) /* the last unit is fetched twice, to save a branch */
                    fetch(units > 0 ? RingCursor(ring) : RingCursor(current));
                wgmma_fence();
#pragma unroll
                for (int i = 0; i < STEPS * TILES; i++)
                    wgmma_bf16(sums[i % TILES], a[batch % 2][i],
                               SwizzledRows::descriptor(inputs, batch * STEPS + i / TILES));
                wgmma_commit();
                if (batch > 0)
                    wgmma_wait<1>(); /* frees the registers that the next batch is decoded into */
                decode((batch + 1) % BATCHES);
            }
            wgmma_wait<0>();
            block.control().slot_empty[current.slot].arrive();
        } while (units > 0);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            pin(sums[tile]);
    }

    template <int N>
    MOE4_DEVICE void multiply(const Job &job) {
        const moe4_packed &packed = block.product(job).packed;
        Part mine = job.parts[part];
        uint32_t lane = threadIdx.x % 32, first_tile = threadIdx.x / 32 % 4 * TILES;
        TileScaling scaling[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            scaling[tile].load(packed, job.expert,
                               mine.panel * MOE4_PANEL_TILES + first_tile + tile);

        float sums[TILES][N / 2] = {};
        run_chains<N>(sums, uniform(packed.units), uniform(mine.first),
                      mine.panel - job.parts[0].panel);

        if (block.product(job).rounds_sums)
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                round_in_place(sums[tile]);

        block.control().staging_empty[part].wait(staging_parity ^ 1);
#pragma unroll
        for (int group = 0; group < N / 8; group++) {
            uint32_t rounded[2 * TILES];
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++)
                rounded[i] = scaling[i / 2].apply(&sums[i / 2][4 * group], i % 2);
            store_matrices_transposed(
                &block.staged(part)[8 * group + lane % 8][2 * first_tile + lane / 8], rounded);
        }
        block.control().staging_full[part].arrive();
        staging_parity ^= 1;
    }

    /* Each on the narrowest instruction that holds its routes. */
    MOE4_DEVICE void multiply_jobs() {
        for (RingCursor queue; const Job *job = block.await_job(queue); block.leave_job(queue))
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
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        shrink_registers_to<MOVER_REGISTERS>();
        int warp = uniform(threadIdx.x / 32);
        if (warp < LOADERS / 32)
            load_jobs(block);
        else if (warp == LOADERS / 32)
            plan_jobs(block);
        else
            relay_jobs(block);
    } else if (warpgroup == 1) {
        shrink_registers_to<MOVER_REGISTERS>();
        store_jobs(block);
    } else {
        grow_registers_to<MULTIPLIER_REGISTERS>();
        Multiplier<Decoder>{block, warpgroup - 2}.multiply_jobs();
    }
}

} // namespace prefill
