/* The prefill schedule: both products on wgmma in one persistent kernel, for experts with many
 * routes, where the time goes into the tensor cores.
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
#include "kernels/epilogue.cuh"
#include "kernels/routes.cuh"
#include "kernels/wgmma.cuh"

/* Chunks have up to ROUTES routes, and the instruction is as wide as the next multiple of GRANULE.
 */
template <class Decoder, int ROUTES_, int GRANULE_, int SLOTS, int BATCH_STEPS = 0, int PENDING = 0,
          int KNOB = 0>
struct Prefill {
    using Unit = typename Decoder::Unit;

    static constexpr int ROUTES = ROUTES_;
    static constexpr int GRANULE = GRANULE_;
    static constexpr int THREADS = 512;
    static constexpr int PARTS = 2;                    /* warpgroups that multiply */
    static constexpr int TILES = MOE4_PANEL_TILES / 4; /* of each of their warps */
    static constexpr int LOADERS = 64;
    static constexpr int STORER_WARPS = 4;
    static constexpr int JOBS = 4;
    static constexpr int PLAN_AHEAD_UNITS = 6; /* about the time that planning takes */

    /* What one warpgroup multiplies. */
    struct Part {
        int panel, first, count;
    };

    struct Job {
        int product, chunk, expert;
        int count; /* 0 ends the kernel */
        Part parts[PARTS];
        int32_t routes[ROUTES];
        /* The input row of route 32 * i + 8 * j + r is [i][r][j], so a loader reads four at once.
         */
        alignas(16) uint32_t input_rows[(ROUTES + 31) / 32][8][4];
    };

    struct Shared {
        alignas(1024) uint8_t inputs[SLOTS][ROUTES * SwizzledRows::ROW_BYTES];
        Unit weights[SLOTS][PARTS][MOE4_PANEL_TILES];
        uint4 staged[PARTS][ROUTES][MOE4_PANEL_ROWS / 8 + 1]; /* padded, to spread the banks */
        Job jobs[JOBS];
        Barrier job_wanted, job_planned[JOBS], job_stored[JOBS];
        Barrier slot_gathered[SLOTS], slot_full[SLOTS], slot_empty[SLOTS];
        Barrier staging_full[PARTS], staging_empty[PARTS];
    };
    static_assert(sizeof(Shared) <= 227 * 1024, "the most that a block of Hopper can have");
    static_assert(ROUTES % GRANULE == 0 && GRANULE % 8 == 0, "widths that wgmma has");

    Shared &shared;
    const moe4_prefill_params &params;

    MOE4_DEVICE void init_barriers() {
        shared.job_wanted.init(1);
        for (int i = 0; i < JOBS; i++) {
            shared.job_planned[i].init(1);
            shared.job_stored[i].init(STORER_WARPS);
        }
        for (int i = 0; i < SLOTS; i++) {
            shared.slot_gathered[i].init(LOADERS);
            shared.slot_full[i].init(KNOB & 1 ? LOADERS + 1 : 2); /* the weights and the relay */
            shared.slot_empty[i].init(4 * PARTS);
        }
        for (int i = 0; i < PARTS; i++) {
            shared.staging_full[i].init(4);
            shared.staging_empty[i].init(STORER_WARPS);
        }
        fence_async_proxy();
    }

    /* Calls work(job, place in the queue) until the planner has no more. */
    template <class Work>
    MOE4_DEVICE void for_each_job(Work work) {
        for (RingCursor<JOBS> queue;; queue.advance()) {
            shared.job_planned[queue.slot].wait(queue.parity);
            const Job &job = shared.jobs[queue.slot];
            if (uniform(job.count) == 0)
                return;
            work(job, queue.slot);
        }
    }

    /* Tells the compiler that all lanes agree, which it must know to pipeline wgmma. */
    static MOE4_DEVICE int uniform(int value) {
        return __shfl_sync(ALL_LANES, value, 0);
    }

    /* ---- The planner ---- */

    MOE4_DEVICE uint32_t jobs_per_chunk(int product) const {
        return (params.products[product].packed.panels + PARTS - 1) / PARTS;
    }

    MOE4_DEVICE void describe(Job &job, int product, uint32_t ticket) {
        int lane = threadIdx.x % 32;
        int index = ticket / jobs_per_chunk(product),
            panel = ticket % jobs_per_chunk(product) * PARTS;
        moe4_chunk chunk = load_chunk(params.routes, index);
        uint32_t routes[(ROUTES + 31) / 32];
#pragma unroll
        for (int i = 0; 32 * i < ROUTES; i++)
            routes[i] =
                __ldcg(params.routes.order + chunk.first + min(32 * i + lane, chunk.count - 1));
#pragma unroll
        for (int i = 0; 32 * i < ROUTES; i++) {
            if (32 * i + lane < ROUTES)
                job.routes[32 * i + lane] = routes[i];
            job.input_rows[i][lane % 8][lane / 8] =
                routes[i] / params.products[product].routes_per_input;
        }
        if (lane != 0)
            return;
        job.product = product, job.chunk = index, job.expert = chunk.expert,
        job.count = chunk.count;
        if (panel + 1 < params.products[product].packed.panels) {
            job.parts[0] = {panel, 0, chunk.count};
            job.parts[1] = {panel + 1, 0, chunk.count};
        } else { /* a last panel on its own: the warpgroups share the routes instead */
            int half = (chunk.count + 2 * GRANULE - 1) / (2 * GRANULE) * GRANULE;
            job.parts[0] = {panel, 0, min(half, chunk.count)};
            job.parts[1] = {panel, half, chunk.count - half};
        }
        /* The jobs waited for have lower tickets, so blocks that are running hold them. */
        int stores = jobs_per_chunk(MOE4_PRODUCT_GATE_UP) * STORER_WARPS;
        if (product == MOE4_PRODUCT_DOWN)
            while (load_acquire(&params.routes.chunks[index].finished) < stores)
                __nanosleep(100);
    }

    MOE4_DEVICE void plan() {
        uint32_t chunks = __ldcg(&params.routes.counters->chunks), wanted_parity = 0;
        for (RingCursor<JOBS> queue;; queue.advance()) {
            uint32_t ticket = 0;
            if (threadIdx.x % 32 == 0)
                ticket = atomicAdd(&params.routes.counters->tickets[params.begin], 1);
            ticket = uniform(ticket);
            int product = params.begin;
            for (; product < params.end && ticket >= chunks * jobs_per_chunk(product); product++)
                ticket -= chunks * jobs_per_chunk(product);

            shared.job_stored[queue.slot].wait(queue.parity ^ 1);
            if (product < params.end)
                describe(shared.jobs[queue.slot], product, ticket);
            else if (threadIdx.x % 32 == 0)
                shared.jobs[queue.slot].count = 0;
            shared.job_planned[queue.slot].arrive_warp();
            if (product == params.end)
                return;
            /* Drawing no earlier than needed leaves the last jobs to the blocks that are free. */
            shared.job_wanted.wait(wanted_parity);
            wanted_parity ^= 1;
        }
    }

    /* ---- The loaders ---- */

    /* Columns past K are zeros, like the weights there. Rows past the count are left as they are:
     * they reach only their own sums, which nobody stores. */
    MOE4_DEVICE void gather_inputs(const Job &job, int count, const uint16_t *in, int columns,
                                   int unit, int slot) {
        uint32_t piece = threadIdx.x % 8, row = threadIdx.x % LOADERS / 8;
        int column = unit * MOE4_UNIT_COLUMNS + piece * 8;
        bool padding = column >= columns;
        const uint8_t *from = reinterpret_cast<const uint8_t *>(in + (padding ? 0 : column));
        uint8_t *to = shared.inputs[slot] + SwizzledRows::offset(row, piece);
        uint32_t row_bytes = 2 * columns;
#pragma unroll
        for (int i = 0; 32 * i < ROUTES; i++) {
            if (32 * i >= count)
                break;
            uint4 four = *reinterpret_cast<const uint4 *>(job.input_rows[i][row]);
            const uint32_t rows[] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int j = 0; j < 4; j++)
                if (32 * i + 8 * j < ROUTES && 32 * i + 8 * j < count - static_cast<int>(row))
                    copy_16(to + (32 * i + 8 * j) * SwizzledRows::ROW_BYTES,
                            from + static_cast<size_t>(rows[j]) * row_bytes, padding);
        }
        (KNOB & 1 ? shared.slot_full : shared.slot_gathered)[slot].arrive_after_copies();
    }

    MOE4_DEVICE void load(const Job &job, RingCursor<SLOTS> &ring) {
        constexpr uint32_t PANEL_BYTES = MOE4_PANEL_TILES * sizeof(Unit);
        const moe4_product &product = params.products[job.product];
        const Unit *weights = panel_start<Unit>(product.packed, job.expert, job.parts[0].panel);
        const uint16_t *in = product.in;
        int count = job.count, units = product.packed.units, columns = product.packed.columns;
        bool two_panels = job.parts[1].panel != job.parts[0].panel;
#pragma unroll 1
        for (int unit = 0; unit < units; unit++, ring.advance(), weights += MOE4_PANEL_TILES) {
            if (threadIdx.x == 32 && unit == max(units - PLAN_AHEAD_UNITS, 0))
                shared.job_wanted.arrive();
            if (KNOB & 2 && threadIdx.x == 32 && unit + 6 < units) {
                prefetch_to_l2(weights + 6 * MOE4_PANEL_TILES, PANEL_BYTES);
                if (two_panels)
                    prefetch_to_l2(weights + (6 + units) * MOE4_PANEL_TILES, PANEL_BYTES);
            }
            shared.slot_empty[ring.slot].wait(ring.parity ^ 1);
            if (threadIdx.x == 0) {
                Barrier &full = shared.slot_full[ring.slot];
                uint64_t policy = KNOB & 4 ? evict_first_policy() : evict_normal_policy();
                full.arrive_expecting(two_panels ? 2 * PANEL_BYTES : PANEL_BYTES);
                copy_bulk(shared.weights[ring.slot][0], weights, PANEL_BYTES, full, policy);
                if (two_panels)
                    copy_bulk(shared.weights[ring.slot][1], weights + units * MOE4_PANEL_TILES,
                              PANEL_BYTES, full, policy);
            }
            gather_inputs(job, count, in, columns, unit, ring.slot);
        }
    }

    /* ---- The relay ---- */

    /* wgmma may read what ordinary copies wrote only after a proxy fence. That is slow, so it has
     * a warp of its own instead of stalling the multipliers. */
    MOE4_DEVICE void relay(const Job &job, RingCursor<SLOTS> &ring) {
        for (int units = params.products[job.product].packed.units; units > 0;
             units--, ring.advance()) {
            shared.slot_gathered[ring.slot].wait(ring.parity);
            fence_async_proxy();
            shared.slot_full[ring.slot].arrive_warp();
        }
    }

    /* ---- The multipliers ---- */

    template <int N>
    MOE4_DEVICE void run_chains(float (&sums)[TILES][N / 2], int units, int first_row,
                                int panel_slot, RingCursor<SLOTS> &ring) {
        constexpr int STEPS = N <= BATCH_STEPS ? 2 : 1, BATCHES = MOE4_UNIT_STEPS / STEPS;
        Decoder decoders[TILES];
        uint32_t a[2][STEPS][TILES][4] = {};
        auto fetch = [&](RingCursor<SLOTS> from) {
            shared.slot_full[from.slot].wait(from.parity);
#pragma unroll
            for (int tile = 0; tile < TILES; tile++)
                decoders[tile].fetch(
                    shared.weights[from.slot][panel_slot][threadIdx.x / 32 % 4 * TILES + tile]);
        };
        auto decode = [&](int batch) {
#pragma unroll
            for (int i = 0; i < STEPS * TILES; i++) {
                decoders[i % TILES].decode(batch * STEPS + i / TILES,
                                           a[batch % 2][i / TILES][i % TILES]);
                pin(a[batch % 2][i / TILES][i % TILES]);
            }
        };
        auto issue = [&](int batch, const uint8_t *inputs) {
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < STEPS * TILES; i++)
                wgmma_bf16(sums[i % TILES], a[batch % 2][i / TILES][i % TILES],
                           SwizzledRows::descriptor(inputs, batch * STEPS + i / TILES));
            wgmma_commit();
        };

        fetch(ring);
        decode(0);
        uint32_t previous = 0, started = 0;
#pragma unroll 1
        do {
            uint32_t slot = ring.slot;
            const uint8_t *inputs = shared.inputs[slot] + first_row * SwizzledRows::ROW_BYTES;
            RingCursor<SLOTS> ahead = ring;
            ring.advance();
            if (--units > 0) /* after the last unit, fetching it again saves a branch */
                ahead = ring;
#pragma unroll
            for (int batch = 0; batch < BATCHES; batch++) {
                if (batch == BATCHES - 1 && KNOB & 16)
                    fetch(ahead);
                issue(batch, inputs);
                if (batch == BATCHES - 1 && !(KNOB & 16))
                    fetch(ahead);
                if (batch > 0 || PENDING)
                    wgmma_wait<1>();
                if (batch == 0 && PENDING) {
                    uint32_t any = started;
#pragma unroll
                    for (int i = 0; i < 4 * STEPS * TILES; i++)
                        any |= a[1][i / 4 / TILES][i / 4 % TILES][i % 4];
                    shared.slot_empty[previous].arrive_warp(any);
                }
                decode((batch + 1) % BATCHES);
            }
            if (!PENDING) {
                wgmma_wait<0>();
                shared.slot_empty[slot].arrive_warp();
            }
            previous = slot, started = 1;
        } while (units > 0);
        if (PENDING) {
            wgmma_wait<0>();
            shared.slot_empty[previous].arrive_warp();
        }
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            pin(sums[tile]);
    }

    template <int N>
    MOE4_DEVICE void multiply(const Job &job, int part, RingCursor<SLOTS> &ring,
                              uint32_t staging_parity) {
        const moe4_packed &packed = params.products[job.product].packed;
        uint32_t lane = threadIdx.x % 32, first_tile = threadIdx.x / 32 % 4 * TILES;
        TileScaling scaling[TILES];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++)
            scaling[tile].load(packed, job.expert,
                               job.parts[part].panel * MOE4_PANEL_TILES + first_tile + tile);

        float sums[TILES][N / 2] = {};
        run_chains<N>(sums, uniform(packed.units), uniform(job.parts[part].first),
                      job.parts[part].panel - job.parts[0].panel, ring);

        shared.staging_empty[part].wait(staging_parity ^ 1);
#pragma unroll
        for (int group = 0; group < N / 8; group++) {
            uint32_t rounded[2 * TILES];
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++)
                rounded[i] = scaling[i / 2].apply(&sums[i / 2][4 * group], i % 2);
            store_matrices_transposed(
                &shared.staged[part][8 * group + lane % 8][2 * first_tile + lane / 8], rounded);
        }
        shared.staging_full[part].arrive_warp();
    }

    /* Picks the narrowest instruction that holds `count` routes, between LOW and HIGH granules. */
    template <int LOW, int HIGH>
    MOE4_DEVICE void multiply_narrowest(int count, const Job &job, int part,
                                        RingCursor<SLOTS> &ring, uint32_t staging_parity) {
        constexpr int MIDDLE = (LOW + HIGH) / 2;
        if constexpr (LOW == HIGH)
            multiply<LOW * GRANULE>(job, part, ring, staging_parity);
        else if (count <= MIDDLE * GRANULE)
            multiply_narrowest<LOW, MIDDLE>(count, job, part, ring, staging_parity);
        else
            multiply_narrowest<MIDDLE + 1, HIGH>(count, job, part, ring, staging_parity);
    }

    /* ---- The storers ---- */

    MOE4_DEVICE void store(const Job &job, int part) {
        const moe4_product &product = params.products[job.product];
        int storer = threadIdx.x % (32 * STORER_WARPS);
        Part mine = job.parts[part];
        const int32_t *routes = job.routes + mine.first;
        if (product.gated) {
            int tile = storer % 8, column = (mine.panel * MOE4_PANEL_TILES + tile) * 8;
            if (2 * column >= product.packed.rows)
                return;
#pragma unroll 1
            for (int row = storer / 8; row < mine.count; row += 4 * STORER_WARPS)
                store_gated(product, routes[row], column, shared.staged[part][row][2 * tile],
                            shared.staged[part][row][2 * tile + 1]);
        } else {
            int piece = storer % 16, column = mine.panel * MOE4_PANEL_ROWS + piece * 8;
            if (column >= product.packed.rows)
                return;
#pragma unroll 4
            for (int row = storer / 16; row < mine.count; row += 2 * STORER_WARPS)
                store_plain(product, routes[row], column, shared.staged[part][row][piece]);
        }
    }

    MOE4_DEVICE void run() {
        if (threadIdx.x == 0)
            init_barriers();
        __syncthreads();
        wait_for_previous_kernel();
        let_next_kernel_start();

        int warpgroup = uniform(threadIdx.x / 128);
        RingCursor<SLOTS> ring;
        uint32_t staging_parity = 0;
        if (warpgroup == 0) {
            shrink_registers_to<48>();
            int warp = uniform(threadIdx.x / 32);
            if (warp < LOADERS / 32)
                for_each_job([&](const Job &job, int) { load(job, ring); });
            else if (warp == LOADERS / 32)
                plan();
            else if (!(KNOB & 1))
                for_each_job([&](const Job &job, int) { relay(job, ring); });
        } else if (warpgroup == 1) {
            shrink_registers_to<48>();
            for_each_job([&](const Job &job, int place) {
#pragma unroll 1
                for (int part = 0; part < PARTS; part++) {
                    shared.staging_full[part].wait(staging_parity);
                    store(job, part);
                    shared.staging_empty[part].arrive_warp();
                }
                staging_parity ^= 1;
                if (job.product == MOE4_PRODUCT_GATE_UP && threadIdx.x % 32 == 0)
                    increment_release(&params.routes.chunks[job.chunk].finished);
                shared.job_stored[place].arrive_warp();
            });
        } else {
            grow_registers_to<208>();
            int part = warpgroup - 2;
            for_each_job([&](const Job &job, int) __attribute__((always_inline)) {
                multiply_narrowest<1, ROUTES / GRANULE>(uniform(job.parts[part].count), job, part,
                                                        ring, staging_parity);
                staging_parity ^= 1;
            });
        }
    }
};

template <class Block>
__global__ void __launch_bounds__(Block::THREADS, 1)
    prefill(const __grid_constant__ moe4_prefill_params params) {
    extern __shared__ __align__(1024) uint8_t prefill_memory[];
    Block{*reinterpret_cast<typename Block::Shared *>(prefill_memory), params}.run();
}

#define MOE4_PREFILL_KERNEL(name, ...)                                                             \
    {                                                                                              \
        name, (const void *)prefill<__VA_ARGS__>, __VA_ARGS__::THREADS,                            \
            sizeof(__VA_ARGS__::Shared), __VA_ARGS__::ROUTES, __VA_ARGS__::GRANULE,                \
            __VA_ARGS__::PARTS *MOE4_PANEL_ROWS                                                    \
    }
