/* The prefill schedule: both GEMMs on wgmma, in one persistent, warp-specialized kernel.
 *
 * A work tile is a chunk of an expert's routes by two panels, over all of K. A job is one, or a run
 * of them if K is short. A counter hands out all the jobs of gate and up and then all those of
 * down, and a job of down waits only for its own chunk's h. A CTA's warps have these roles:
 *
 *     scheduler (1 warp)     draws a job and looks up its routes
 *     TMA producer (1)       fills the pipeline with the job's weights, and with h if that is tiled
 *     gather producers (2)   fill it with any other inputs, row by row, with cp.async
 *     consumers (2 x 4)      dequantize into registers, run the mainloop, and stage rounded outputs
 *     epilogue warps (4)     apply the activation and scatter rows, during the next mainloop
 *
 * Promoted sums have mainloops of their own, and their epilogue warps also quantize h.
 *
 * No loop over units or rows may have a multiplication with a result of 64 bits: see sectors.cuh.
 */
#pragma once

#include "kernels/formats/decoders.cuh"
#include "kernels/prefill/prefill_epilogue.cuh"
#include "kernels/prefill/prefill_producers.cuh"
#include "kernels/prefill/prefill_promoted.cuh"
#include "kernels/prefill/prefill_scheduler.cuh"

namespace prefill {

constexpr int CONSUMER_REGISTERS = 216;
constexpr int PRODUCER_REGISTERS = 32;
/* The rest of the SM's. With fewer, ptxas computes one activation after the other. */
constexpr int EPILOGUE_REGISTERS =
    65536 / 128 - CONSUMERS * CONSUMER_REGISTERS - PRODUCER_REGISTERS;

template <class Decoder>
struct Consumer {
    static constexpr uint32_t MAX_PANEL_BYTES = MOE4_PANEL_TILES * Decoder::MAX_UNIT_BYTES;

    /* The largest chunk that leaves registers for the decoders, and room for three stages. */
    static constexpr __host__ __device__ int
    max_routes(int routes = PROMOTES<Decoder>       ? MAX_PROMOTED_ROUTES<Decoder>
                            : sizeof(Decoder) <= 32 ? MAX_ROUTES
                                                    : 144) {
        return Cta::stages_that_fit(routes, MAX_PANEL_BYTES, PROMOTES<Decoder>) >= 3
                   ? routes
                   : max_routes(routes - GRANULE);
    }

    const Cta cta;
    int consumer;
    StageCursor pipeline = {};
    uint32_t staging_phase = 0;

    /* This warp's first tile, counted through the work tile's panels. */
    template <int TILES>
    static MOE4_DEVICE uint32_t first_tile(uint32_t thread = threadIdx.x) {
        return thread / 32 % (4 * CONSUMERS) * TILES;
    }

    /* How many A fragments are in flight: a whole unit's, if there are registers for that. */
    static constexpr __device__ int operands_held(int routes, int tiles) {
        constexpr int OTHER_REGISTERS = 16, FEWEST = 3;
        int per_tile = routes / 2 + sizeof(Decoder) / 4 + 4 * MOE4_UNIT_STEPS;
        return tiles * per_tile + OTHER_REGISTERS <= CONSUMER_REGISTERS ? MOE4_UNIT_STEPS * tiles
                                                                        : FEWEST;
    }

    /* One consumer dequantizes while the other's wgmma are in the tensor cores. Nothing is in
     * flight from one turn of the loop to the next: that makes ptxas serialize wgmma. */
    template <int N, int TILES>
    MOE4_DEVICE void mainloop(float (&acc)[TILES][N / 2], int units) {
        constexpr int ALL = MOE4_UNIT_STEPS * TILES, HELD = operands_held(N, TILES);
        /* Narrow wgmma end sooner than the rest of a unit is decoded, and so are issued in
         * pairs. */
        constexpr int BATCH = HELD < ALL ? 1 : N <= 32 ? 2 : ALL, DEPTH = HELD / BATCH;
        uint32_t unit_bytes = Decoder::unit_bytes(cta.params.gemms[0].packed);
        uint32_t weights_at = cta.weights_at() + first_tile<TILES>() * unit_bytes;
        /* From a constant address, ptxas takes twelve more instructions to build the
         * descriptors. */
        uint32_t inputs_at = uniform(smem_address(cta.memory) + unknown_zero());
        Decoder decoders[TILES];
        auto fetch = [&] {
            cta.full(pipeline).wait(pipeline.phase);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                decoders[tile].fetch(cta.memory + pipeline.stage + weights_at + tile * unit_bytes,
                                     unit_bytes);
        };
        auto start_batch = [&](int first) {
            uint32_t a[BATCH][4];
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                decoders[(first + i) % TILES].decode((first + i) / TILES, a[i]);
                fence_operands(a[i]);
            }
            wgmma_fence();
#pragma unroll
            for (int i = first; i < first + BATCH; i++)
                Decoder::Step::wgmma(
                    acc[i % TILES], a[i - first],
                    SwizzledRows::descriptor_at(inputs_at + pipeline.stage, i / TILES));
            wgmma_commit();
        };

        fetch();
#pragma unroll 1
        do {
            fence_async_proxy(); /* so that wgmma sees what cp.async wrote */
#pragma unroll
            for (int batch = 0; batch < ALL / BATCH; batch++) {
                if (batch >= DEPTH)
                    wgmma_wait<DEPTH - 1>();
                start_batch(batch * BATCH);
            }
            Mbarrier &empty = cta.empty(pipeline);
            cta.advance(pipeline);
            if (--units > 0)
                fetch();
            wgmma_wait<0>();
            empty.arrive();
        } while (units > 0);
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            fence_operands(acc[tile]);
    }

    /* Writes the scaled accumulators to shared memory for the epilogue warps. One stmatrix takes
     * two fragments: both tiles by 8 routes, or the one tile by 16. */
    template <int N, int TILES, bool ROUNDS_ACC>
    MOE4_DEVICE void stage_output(const float (&acc)[TILES][N / 2],
                                  const TileScaling (&scaling)[TILES]) const {
        uint32_t thread = TILES == CONSUMERS ? threadIdx.x : unhoisted_thread();
        uint32_t lane = thread % 32, own = lane / 16;
        uint32_t own_tile = first_tile<TILES>(thread) + own % TILES;
        StagedRow *rows = cta.staged(own_tile / MOE4_PANEL_TILES) + 8 * (own / TILES) + lane % 8;
#pragma unroll
        for (int first = 0; first < N / 8 * TILES; first += 2) {
            uint32_t rounded[4];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                float fragment[4];
                memcpy(fragment, &acc[i % TILES][(first + i) / TILES * 4], sizeof fragment);
                if (ROUNDS_ACC)
                    round_in_place(fragment);
                rounded[2 * i] = scaling[i % TILES].apply(fragment, 0);
                rounded[2 * i + 1] = scaling[i % TILES].apply(fragment, 1);
            }
            stmatrix_trans(&rows[first / TILES * 8][own_tile % MOE4_PANEL_TILES * 2 + lane / 8 % 2],
                           rounded);
        }
    }

    /* One work tile: the panels from `panel` on, over all of K. */
    template <int N, int TILES>
    MOE4_DEVICE void multiply(const Job &job, int panel) {
        float acc[TILES][N / 2] = {};
        if constexpr (PROMOTES<Decoder>)
            PromotedMainloop<Decoder, N>{cta, pipeline, first_tile<TILES>(),
                                         cta.gemm(job).epilogue == MOE4_EPILOGUE_GATED}
                .run(acc, uniform(job.units));
        else
            mainloop<N, TILES>(acc, uniform(job.units));

        Job::Scaling of_job = job.scaling; /* only now are there registers for it */
        TileScaling scaling[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            scaling[tile] = TileScaling::without_biases(of_job.alphas);
        if (of_job.has_biases)
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                scaling[tile].load(cta.gemm(job).packed, job.expert,
                                   panel * MOE4_PANEL_TILES +
                                       first_tile<TILES>(unhoisted_thread()) + tile);
        /* The epilogue frees consumer 1's staging only after panel 0, so it may write there too. */
        cta.control().staging_empty[consumer].wait(staging_phase ^ 1);
        if (!PROMOTES<Decoder> && of_job.rounds_acc)
            stage_output<N, TILES, true>(acc, scaling);
        else
            stage_output<N, TILES, false>(acc, scaling);
        cta.control().staging_full[consumer].arrive();
        staging_phase ^= 1;
    }

    /* Runs the panels on the narrowest wgmma that holds the job's routes. A warp takes as many
     * tiles at a time as there are panels. Narrow pairs of panels on bf16 inputs also come in half
     * granules. */
    template <int TILES>
    MOE4_DEVICE void multiply_narrowly(const Job &job, int panel, int end) {
        constexpr int STEP = TILES == CONSUMERS && !PROMOTES<Decoder> ? GRANULE / 2 : GRANULE;
        constexpr int NARROW = 80;
        auto multiply_all = [&](auto width) __attribute__((always_inline)) {
#pragma unroll 1
            do
                multiply<width.value, TILES>(job, panel);
            while (TILES == CONSUMERS && (panel += CONSUMERS) < end);
        };
        if (panel == end)
            return;
        int routes = uniform(job.count);
        if (routes <= NARROW)
            with_width<STEP, NARROW, STEP>(routes, multiply_all);
        else
            with_width<NARROW + GRANULE, max_routes()>(routes, multiply_all);
    }

    MOE4_DEVICE void consume_jobs() {
        for (uint32_t turn = 0; const Job *job = cta.await_job(turn); cta.leave_job(turn++)) {
            int end = uniform(job->end_panel), paired = end & -CONSUMERS;
            multiply_narrowly<CONSUMERS>(*job, uniform(job->panel), paired);
            multiply_narrowly<1>(*job, paired, end);
        }
    }
};

template <class Decoder>
__global__ void __launch_bounds__(THREADS, 1)
    prefill_gemms(const __grid_constant__ moe4_prefill_params params) {
    extern __shared__ __align__(1024) uint8_t memory[];
    /* Computed once for all the roles, it would be spilled. */
    auto panel_bytes = [&] {
        return MOE4_PANEL_TILES * Decoder::unit_bytes(params.gemms[0].packed);
    };
    if (threadIdx.x == 0)
        control_in(memory).init_barriers();
    if (threadIdx.x / 32 == 1 && params.most_experts_used)
        prefetch_weights(params, panel_bytes());
    if constexpr (PROMOTES<Decoder>)
        if (Decoder::FOLDS)
            control_in(memory).fold_table.fill();
    __syncthreads();
    pdl_wait_and_launch_dependents();

    /* Making a Cta waits for a global load, which must not hold up the scheduler warp. */
    auto cta = [&] { return Cta(memory, params, panel_bytes(), PROMOTES<Decoder>); };
    int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        int warp = uniform(threadIdx.x / 32);
        if (warp < GATHER_THREADS / 32)
            gather_jobs<PROMOTES<Decoder>, Consumer<Decoder>::max_routes()>(cta());
        else if (warp == GATHER_THREADS / 32)
            schedule_jobs<Consumer<Decoder>::max_routes()>(params, control_in(memory));
        else
            produce_jobs(cta());
    } else if (warpgroup == 1) {
        setmaxnreg_dec<EPILOGUE_REGISTERS>();
        run_epilogues<PROMOTES<Decoder>>(cta());
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        Consumer<Decoder>{cta(), warpgroup - 2}.consume_jobs();
    }
}

} // namespace prefill
