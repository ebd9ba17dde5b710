/* What the warps of a prefill block share: the queue of jobs, the ring, and the staged sums. */
#pragma once

#include "kernels/kernels.h"
#include "kernels/packing.h"
#include "kernels/sectors.cuh"
#include "kernels/wgmma.cuh"

namespace prefill {

constexpr int SHARED_BYTES = 227 * 1024; /* the most that a block of Hopper can have */
constexpr int MAX_ROUTES = MOE4_PREFILL_MAX_ROUTES;
constexpr int GRANULE = MOE4_PREFILL_GRANULE;
constexpr int ROUTE_WORDS = (MAX_ROUTES + 31) / 32;
constexpr int PARTS = 2; /* warpgroups that multiply */
constexpr int THREADS = 512;
constexpr int GATHERERS = 64;
constexpr int STORERS = 128;
constexpr int JOBS = 4;
constexpr int MAX_SLOTS = 6; /* more only lengthens the end, when memory is idle */

template <int COUNT>
struct Granules {
    static constexpr int value = COUNT;
};

/* Calls work(Granules<N>{}) with the least N, from LOW to HIGH, that holds `routes`. */
template <int LOW, int HIGH, class Work>
MOE4_DEVICE void with_granules(int routes, const Work &work) {
    constexpr int MIDDLE = (LOW + HIGH) / 2;
    if constexpr (LOW == HIGH)
        work(Granules<LOW>{});
    else if (routes <= MIDDLE * GRANULE)
        with_granules<LOW, MIDDLE>(routes, work);
    else
        with_granules<MIDDLE + 1, HIGH>(routes, work);
}

MOE4_DEVICE uint32_t jobs_per_chunk(const moe4_product &product) {
    return (product.packed.panels + PARTS - 1) / PARTS;
}

struct Job {
    int product, chunk, expert;
    int first, count;  /* of the chunk; a count of 0 ends the kernel */
    int panel, panels; /* one for each part, or a last panel whose tiles the parts share */
    float2 alphas;
    int32_t routes[32 * ROUTE_WORDS];
    /* Route 32 * i + 8 * j + r reads from sector [i][r][j], so a gatherer gets four in one load. */
    alignas(16) uint32_t input_sectors[ROUTE_WORDS][8][4];
};

struct Control {
    Job jobs[JOBS];
    Barrier job_wanted, job_planned[JOBS], job_left[JOBS];
    struct {
        Barrier full, empty;
    } slots[MAX_SLOTS];
    Barrier staging_full[PARTS], staging_empty[PARTS];

    /* Each thread that touches the data arrives itself. One lane could stand for its warp, but
     * racecheck cannot follow that. */
    MOE4_DEVICE void init_barriers() {
        job_wanted.init(1);
        for (int i = 0; i < JOBS; i++) {
            job_planned[i].init(32);
            job_left[i].init(THREADS - 32); /* all but the planner */
        }
        for (int i = 0; i < MAX_SLOTS; i++) {
            slots[i].full.init(GATHERERS + 1); /* and the loader */
            slots[i].empty.init(128 * PARTS);
        }
        for (int i = 0; i < PARTS; i++) {
            staging_full[i].init(128);
            staging_empty[i].init(STORERS);
        }
        fence_async_proxy();
    }
};

constexpr int CONTROL_AT = SHARED_BYTES - sizeof(Control);

MOE4_DEVICE Control &control_in(uint8_t *memory) {
    return *reinterpret_cast<Control *>(memory + CONTROL_AT);
}

/* A route's rounded sums for one panel. The padding spreads rows over the banks. */
using StagedRow = uint4[MOE4_PANEL_ROWS / 8 + 1];

/* A place in the ring, as offsets in bytes: every instruction of the main loops counts. */
struct SlotCursor {
    uint32_t slot = 0, barriers = 0, parity = 0;
};

/* Shared memory runs [slots][staging][control], and a slot [inputs][a unit of each panel].
 * Smaller chunks leave room for a deeper ring, which short products need to hide DRAM's latency. */
struct Block {
    uint8_t *memory;
    const moe4_prefill_params &params;
    uint32_t panel_bytes; /* of one unit of each of a panel's tiles */
    uint32_t largest_chunk, slot_bytes, ring_bytes;

    static constexpr __host__ __device__ uint32_t bytes_of_slot(uint32_t routes,
                                                                uint32_t panel_bytes) {
        return (routes * SwizzledRows::ROW_BYTES + PARTS * panel_bytes + 1023) / 1024 * 1024;
    }

    static constexpr __host__ __device__ uint32_t slots_that_fit(uint32_t routes,
                                                                 uint32_t panel_bytes) {
        return (CONTROL_AT - PARTS * routes * sizeof(StagedRow)) /
               bytes_of_slot(routes, panel_bytes);
    }

    /* Only once the routes are bucketed. */
    MOE4_DEVICE Block(uint8_t *memory, const moe4_prefill_params &params, uint32_t panel_bytes)
        : memory(memory), params(params), panel_bytes(panel_bytes),
          largest_chunk(uniform(__ldcg(&params.routes.counters->largest_chunk))),
          slot_bytes(bytes_of_slot(largest_chunk, panel_bytes)),
          ring_bytes(slot_bytes *
                     uniform(min(slots_that_fit(largest_chunk, panel_bytes), MAX_SLOTS))) {}

    MOE4_DEVICE Control &control() const {
        return control_in(memory);
    }

    MOE4_DEVICE void advance(SlotCursor &at) const {
        at.slot += slot_bytes, at.barriers += sizeof control().slots[0];
        if (at.slot == ring_bytes)
            at = {0, 0, at.parity ^ 1};
    }

    MOE4_DEVICE Barrier &full(SlotCursor at) const {
        return *reinterpret_cast<Barrier *>(reinterpret_cast<uint8_t *>(control().slots) +
                                            at.barriers);
    }

    MOE4_DEVICE Barrier &empty(SlotCursor at) const {
        return (&full(at))[1];
    }

    /* In a slot. */
    MOE4_DEVICE uint32_t weights_at() const {
        return largest_chunk * SwizzledRows::ROW_BYTES;
    }

    MOE4_DEVICE StagedRow *staged(int panel) const {
        return reinterpret_cast<StagedRow *>(memory + ring_bytes) + panel * largest_chunk;
    }

    MOE4_DEVICE const moe4_product &product(const Job &job) const {
        return params.products[job.product];
    }

    /* Whether the job's inputs are h in tiles. */
    MOE4_DEVICE bool reads_tiles(const Job &job) const {
        return params.tiles_h && job.product == 1;
    }

    /* A tile is a unit of a chunk's h, as a slot holds it. */
    MOE4_DEVICE uint8_t *tile_of_h(const Job &job, int unit) const {
        size_t rows_before =
            static_cast<size_t>(job.first) * params.products[1].packed.units + unit * job.count;
        return reinterpret_cast<uint8_t *>(params.products[0].out) +
               rows_before * SwizzledRows::ROW_BYTES;
    }

    /* The block's job of this turn, once it is planned, or nullptr if there are no more. */
    MOE4_DEVICE const Job *await_job(uint32_t turn) const {
        control().job_planned[turn % JOBS].wait(turn / JOBS % 2);
        const Job &job = control().jobs[turn % JOBS];
        return uniform(job.count) ? &job : nullptr;
    }

    /* Once every warp has left a job, the planner may write another over it. */
    MOE4_DEVICE void leave_job(uint32_t turn) const {
        control().job_left[turn % JOBS].arrive();
    }
};

} // namespace prefill
