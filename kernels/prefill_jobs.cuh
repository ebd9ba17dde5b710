/* What the warps of a prefill block share: the queue of jobs, the ring, and the staged sums. */
#pragma once

#include "kernels/kernels.h"
#include "kernels/packing.h"
#include "kernels/wgmma.cuh"

namespace prefill {

constexpr int SHARED_BYTES = 227 * 1024; /* the most that a block of Hopper can have */
constexpr int MAX_ROUTES = MOE4_PREFILL_MAX_ROUTES;
constexpr int GRANULE = MOE4_PREFILL_GRANULE;
constexpr int ROUTE_WORDS = (MAX_ROUTES + 31) / 32;
constexpr int PARTS = 2; /* warpgroups that multiply */
constexpr int THREADS = 512;
constexpr int LOADERS = 64;
constexpr int STORERS = 128;
constexpr int JOBS = 4;
constexpr int MAX_SLOTS = 12;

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

/* What one warpgroup multiplies: a panel by the job's routes from `first` on. */
struct Part {
    int panel, first, count;
};

struct Job {
    int product, chunk, expert;
    int count; /* 0 ends the kernel */
    Part parts[PARTS];
    int32_t routes[32 * ROUTE_WORDS];
    /* Route 32 * i + 8 * j + r reads input row [i][r][j], so a loader gets four in one load. */
    alignas(16) uint32_t input_rows[ROUTE_WORDS][8][4];
};

struct Control {
    Job jobs[JOBS];
    Barrier job_wanted, job_planned[JOBS], job_left[JOBS];
    Barrier slot_gathered[MAX_SLOTS], slot_full[MAX_SLOTS], slot_empty[MAX_SLOTS];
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
            slot_gathered[i].init(LOADERS);
            slot_full[i].init(PARTS + 1); /* each part's weights, and the relay */
            slot_empty[i].init(128 * PARTS);
        }
        for (int i = 0; i < PARTS; i++) {
            staging_full[i].init(128);
            staging_empty[i].init(STORERS);
        }
        fence_async_proxy();
    }
};

/* A route's rounded sums for one panel. The padding spreads rows over the banks. */
using StagedRow = uint4[MOE4_PANEL_ROWS / 8 + 1];

/* Shared memory runs [slots][staging][control], and a slot [inputs][a panel's unit for each part].
 * Smaller chunks leave room for a deeper ring, which short products need to hide DRAM's latency. */
struct Block {
    static constexpr int CONTROL_AT = SHARED_BYTES - sizeof(Control);

    uint8_t *memory;
    const moe4_prefill_params &params;
    uint32_t panel_bytes; /* of one unit of each of a panel's tiles */
    uint32_t slot_bytes, slots;

    static constexpr __host__ __device__ uint32_t bytes_of_slot(uint32_t routes,
                                                                uint32_t panel_bytes) {
        return (routes * SwizzledRows::ROW_BYTES + PARTS * panel_bytes + 1023) / 1024 * 1024;
    }

    static constexpr __host__ __device__ uint32_t slots_that_fit(uint32_t routes,
                                                                 uint32_t panel_bytes) {
        return (CONTROL_AT - PARTS * routes * sizeof(StagedRow)) /
               bytes_of_slot(routes, panel_bytes);
    }

    MOE4_DEVICE Block(uint8_t *memory, const moe4_prefill_params &params, uint32_t panel_bytes)
        : memory(memory), params(params), panel_bytes(panel_bytes),
          slot_bytes(bytes_of_slot(params.chunk_routes, panel_bytes)),
          slots(uniform(min(slots_that_fit(params.chunk_routes, panel_bytes), MAX_SLOTS))) {}

    MOE4_DEVICE Control &control() const {
        return *reinterpret_cast<Control *>(memory + CONTROL_AT);
    }

    MOE4_DEVICE uint8_t *inputs(uint32_t slot) const {
        return memory + slot * slot_bytes;
    }

    MOE4_DEVICE uint8_t *weights(uint32_t slot, uint32_t panel) const {
        return inputs(slot) + params.chunk_routes * SwizzledRows::ROW_BYTES + panel * panel_bytes;
    }

    MOE4_DEVICE StagedRow *staged(int part) const {
        return reinterpret_cast<StagedRow *>(inputs(slots)) + part * params.chunk_routes;
    }

    MOE4_DEVICE const moe4_product &product(const Job &job) const {
        return params.products[job.product];
    }

    /* The job at this place of the queue, once it is planned, or nullptr if there are no more. */
    MOE4_DEVICE const Job *await_job(RingCursor queue) const {
        control().job_planned[queue.slot].wait(queue.parity);
        const Job &job = control().jobs[queue.slot];
        return uniform(job.count) ? &job : nullptr;
    }

    /* Once every warp has left a job, the planner may write another over it. */
    MOE4_DEVICE void leave_job(RingCursor &queue) const {
        control().job_left[queue.slot].arrive();
        queue.advance(JOBS);
    }
};

} // namespace prefill
