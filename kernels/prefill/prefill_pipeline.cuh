/* What the warps of a prefill CTA share: the queue of jobs, the pipeline, and the staged
 * outputs. */
#pragma once

#include "kernels/formats/segment_decoders.cuh"
#include "kernels/kernels.h"
#include "kernels/ptx/sectors.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace prefill {

constexpr int SMEM_BYTES = 227 * 1024; /* the most that a CTA of Hopper can have */
constexpr int MAX_ROUTES = MOE4_PREFILL_MAX_ROUTES;
constexpr int GRANULE = MOE4_PREFILL_GRANULE;
constexpr int ROUTE_WORDS = (MAX_ROUTES + 31) / 32;
constexpr int CONSUMERS = 2; /* warpgroups */
constexpr int THREADS = 512;
constexpr int GATHER_THREADS = 64;
constexpr int EPILOGUE_THREADS = 128;
constexpr int JOBS = 4;
/* More stages lengthen the kernel's tail, when DRAM is idle. Even so, 8 were up to 0.8% quicker at
 * 64 and 256 tokens. */
constexpr int MAX_STAGES = 6;

/* Calls work(width) with the least constant from LOW to HIGH, by STEP, that holds `routes`. */
template <int LOW, int HIGH, int STEP = GRANULE, class Work>
MOE4_DEVICE void with_width(int routes, const Work &work) {
    static_assert(LOW <= HIGH);
    constexpr int MIDDLE = (LOW + HIGH) / 2 / STEP * STEP;
    if constexpr (LOW == HIGH)
        work(std::integral_constant<int, LOW>{});
    else if (routes <= MIDDLE)
        with_width<LOW, MIDDLE, STEP>(routes, work);
    else
        with_width<MIDDLE + STEP, HIGH, STEP>(routes, work);
}

constexpr int SEGMENT_SECTORS = MOE4_SEGMENT_COLUMNS / 32;

MOE4_DEVICE uint32_t sectors_of_input(const moe4_gemm &gemm) {
    return gemm.quantized_in.codes ? gemm.packed.units * SEGMENT_SECTORS
                                   : sectors_of(gemm.packed.columns);
}

struct Job {
    int count, first;        /* of the chunk; a count of 0 ends the kernel */
    int panel, end_panel;    /* one for each consumer at a time, but they share an odd last one */
    int gemm, chunk, expert; /* indices */
    int units;
    /* One load gives these, since the tensor cores are idle until they come. */
    struct alignas(16) Scaling {
        float2 alphas;
        int has_biases, rounds_acc;
    } scaling;
    int32_t routes[32 * ROUTE_WORDS];
    /* Route 32 * i + 8 * j + r reads from sector [i][r][j], so a thread loads four at once. */
    alignas(16) uint32_t input_sectors[ROUTE_WORDS][8][4];

    MOE4_DEVICE int work_tiles() const {
        return (end_panel - panel + CONSUMERS - 1) / CONSUMERS;
    }
};

struct Control {
    Job jobs[JOBS];
    Mbarrier job_wanted, job_scheduled[JOBS], job_left[JOBS];
    struct {
        Mbarrier full, empty;
    } stages[MAX_STAGES];
    Mbarrier staging_full[CONSUMERS], staging_empty[CONSUMERS];
    FoldTable fold_table;

    /* Each thread that touches the data arrives at its mbarrier itself. One lane could stand for
     * its warp, but racecheck cannot follow that. */
    MOE4_DEVICE void init_barriers() {
        job_wanted.init(1);
        for (int i = 0; i < JOBS; i++) {
            job_scheduled[i].init(32);
            job_left[i].init(THREADS - 32); /* all but the scheduler warp */
        }
        for (int i = 0; i < MAX_STAGES; i++) {
            stages[i].full.init(GATHER_THREADS + 1); /* and the TMA producer */
            stages[i].empty.init(128 * CONSUMERS);
        }
        for (int i = 0; i < CONSUMERS; i++) {
            staging_full[i].init(128);
            staging_empty[i].init(EPILOGUE_THREADS);
        }
        fence_async_proxy();
    }
};

constexpr int CONTROL_AT = SMEM_BYTES - sizeof(Control);

MOE4_DEVICE Control &control_in(uint8_t *memory) {
    return *reinterpret_cast<Control *>(memory + CONTROL_AT);
}

/* A route's rounded outputs for one panel. The padding spreads rows over the banks. */
using StagedRow = uint4[MOE4_PANEL_ROWS / 8 + 1];

/* A pipeline state in offsets of bytes, since every instruction of the mainloops counts. */
struct StageCursor {
    uint32_t stage = 0, barriers = 0, phase = 0;
};

/* Where a route's scale lies among a stage's, so that one load gives a lane those of two fragments.
 */
MOE4_DEVICE uint32_t place_of_scale(uint32_t route) {
    return route / GRANULE * GRANULE + route % 8 / 2 * 4 + route / 8 % 2 * 2 + route % 2;
}

/* Shared memory runs [stages][staging][control], and a stage [inputs][a unit of each panel], with
 * the inputs' scales last in promoted sums. Smaller chunks leave room for more stages, which a
 * short K needs to hide DRAM's latency. */
struct Cta {
    uint8_t *memory;
    const moe4_prefill_params &params;
    uint32_t panel_bytes; /* of one unit of each of a panel's tiles */
    uint32_t largest_chunk, stage_bytes, pipeline_bytes;

    static constexpr __host__ __device__ uint32_t bytes_of_stage(uint32_t routes,
                                                                 uint32_t panel_bytes,
                                                                 bool promotes) {
        uint32_t route_bytes = SwizzledRows::ROW_BYTES + (promotes ? sizeof(float) : 0);
        return (routes * route_bytes + CONSUMERS * panel_bytes + 1023) / 1024 * 1024;
    }

    static constexpr __host__ __device__ uint32_t stages_that_fit(uint32_t routes,
                                                                  uint32_t panel_bytes,
                                                                  bool promotes) {
        return (CONTROL_AT - CONSUMERS * routes * sizeof(StagedRow)) /
               bytes_of_stage(routes, panel_bytes, promotes);
    }

    /* It reads what bucketing wrote, so make one only after the PDL wait. */
    MOE4_DEVICE Cta(uint8_t *memory, const moe4_prefill_params &params, uint32_t panel_bytes,
                    bool promotes)
        : memory(memory), params(params), panel_bytes(panel_bytes),
          largest_chunk(uniform(__ldcg(&params.routes.counters->largest_chunk))),
          stage_bytes(bytes_of_stage(largest_chunk, panel_bytes, promotes)),
          pipeline_bytes(
              stage_bytes *
              uniform(min(stages_that_fit(largest_chunk, panel_bytes, promotes), MAX_STAGES))) {}

    MOE4_DEVICE Control &control() const {
        return control_in(memory);
    }

    MOE4_DEVICE void advance(StageCursor &at) const {
        at.stage += stage_bytes, at.barriers += sizeof control().stages[0];
        if (at.stage == pipeline_bytes)
            at = {0, 0, at.phase ^ 1};
    }

    MOE4_DEVICE Mbarrier &full(StageCursor at) const {
        return *reinterpret_cast<Mbarrier *>(reinterpret_cast<uint8_t *>(control().stages) +
                                             at.barriers);
    }

    MOE4_DEVICE Mbarrier &empty(StageCursor at) const {
        return (&full(at))[1];
    }

    /* The offset of the weights in a stage. */
    MOE4_DEVICE uint32_t weights_at() const {
        return largest_chunk * SwizzledRows::ROW_BYTES;
    }

    MOE4_DEVICE uint32_t input_scales_at() const {
        return weights_at() + CONSUMERS * panel_bytes;
    }

    MOE4_DEVICE StagedRow *staged(int panel) const {
        return reinterpret_cast<StagedRow *>(memory + pipeline_bytes) + panel * largest_chunk;
    }

    MOE4_DEVICE const moe4_gemm &gemm(const Job &job) const {
        return params.gemms[job.gemm];
    }

    /* Whether the job's inputs are h in tiles. */
    MOE4_DEVICE bool reads_tiles(const Job &job) const {
        return params.tiles_h && job.gemm == 1;
    }

    /* A tile of h is one unit of a chunk's h, swizzled as a stage holds it. */
    MOE4_DEVICE uint8_t *tile_of_h(const Job &job, int unit) const {
        size_t rows_before =
            static_cast<size_t>(job.first) * params.gemms[1].packed.units + unit * job.count;
        return reinterpret_cast<uint8_t *>(params.gemms[0].out) +
               rows_before * SwizzledRows::ROW_BYTES;
    }

    /* Waits for the CTA's job of this turn. Gives nullptr if there are no more. */
    MOE4_DEVICE const Job *await_job(uint32_t turn) const {
        control().job_scheduled[turn % JOBS].wait(turn / JOBS % 2);
        const Job &job = control().jobs[turn % JOBS];
        return uniform(job.count) ? &job : nullptr;
    }

    /* Once every warp has left a job, the scheduler may write another over it. */
    MOE4_DEVICE void leave_job(uint32_t turn) const {
        control().job_left[turn % JOBS].arrive();
    }
};

} // namespace prefill
