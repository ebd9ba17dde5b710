/* The dynamic tile scheduler of a prefill CTA: one warp draws jobs, and describes them to the
 * rest. */
#pragma once

#include "kernels/layer/epilogue.cuh"
#include "kernels/layer/routes.cuh"
#include "kernels/prefill/prefill_pipeline.cuh"

namespace prefill {

template <int WORDS>
MOE4_DEVICE void look_up_routes(const moe4_prefill_params &params, Job &job, moe4_chunk chunk,
                                const moe4_gemm &gemm) {
    int lane = threadIdx.x % 32;
    uint32_t routes[WORDS];
#pragma unroll
    for (int i = 0; i < WORDS; i++)
        routes[i] = __ldcg(params.routes.order + chunk.first + min(32 * i + lane, chunk.count - 1));
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        job.routes[32 * i + lane] = routes[i];
        job.input_sectors[i][lane % 8][lane / 8] =
            routes[i] / gemm.routes_per_input * sectors_of_input(gemm);
    }
}

template <int WORDS>
MOE4_DEVICE void describe_job(const moe4_prefill_params &params, Job &job, int which,
                              uint32_t ticket) {
    const moe4_gemm &gemm = params.gemms[which];
    int index = ticket / params.chunk_jobs[which];
    int panel = ticket % params.chunk_jobs[which] * params.job_panels[which];
    moe4_chunk chunk = load_chunk(params.routes, index);
    float2 alphas = alphas_of(gemm.packed, chunk.expert);
    if (threadIdx.x % 32 == 0) {
        job.gemm = which;
        job.chunk = index;
        job.expert = chunk.expert;
        job.first = chunk.first;
        job.count = chunk.count;
        job.panel = panel;
        job.end_panel = min(gemm.packed.panels, panel + params.job_panels[which]);
        job.units = gemm.packed.units;
    }
    look_up_routes<WORDS>(params, job, chunk, gemm);
    if (threadIdx.x % 32 != 0)
        return;
    job.scaling = {alphas, gemm.packed.biases != nullptr, gemm.rounds_acc};
    /* Down waits for the chunk's h. That cannot deadlock: the jobs that write it have lower
     * tickets, so running CTAs hold them. */
    if (which > 0) {
        int stores = params.chunk_jobs[0] * (EPILOGUE_THREADS / 32);
        while (load_acquire(&params.routes.chunks[index].finished) < stores)
            __nanosleep(100);
    }
}

/* Returns false, with a job that ends the kernel, if no ticket is left. */
template <int MOST_ROUTES>
MOE4_DEVICE bool draw_job(const moe4_prefill_params &params, Job &job, uint32_t chunks) {
    uint32_t ticket = 0;
    if (threadIdx.x % 32 == 0)
        ticket = atomicAdd(params.tickets, 1);
    ticket = uniform(ticket);
    uint32_t ups = params.chunk_jobs[0], downs = params.chunk_jobs[1];
    if (ticket >= chunks * (ups + downs)) {
        if (threadIdx.x % 32 == 0)
            job.count = 0;
        return false;
    }
    bool is_down = ticket >= chunks * ups;
    describe_job<(MOST_ROUTES + 31) / 32>(params, job, is_down,
                                          is_down ? ticket - chunks * ups : ticket);
    return true;
}

template <int MOST_ROUTES>
MOE4_DEVICE void schedule_jobs(const moe4_prefill_params &params, Control &control) {
    uint32_t chunks = __ldcg(&params.routes.counters->chunks);
    /* One counter gives the slot and both phases, since this warp has no register to spare. */
    for (uint32_t turn = 0;; turn++) {
        uint32_t slot = turn % JOBS;
        control.job_left[slot].wait(turn / JOBS % 2 ^ 1);
        bool has_job = draw_job<MOST_ROUTES>(params, control.jobs[slot], chunks);
        control.job_scheduled[slot].arrive();
        if (!has_job)
            return;
        /* Drawing no earlier than needed leaves the last jobs to the CTAs that are free. */
        control.job_wanted.wait_idly(turn % 2);
    }
}

} // namespace prefill
