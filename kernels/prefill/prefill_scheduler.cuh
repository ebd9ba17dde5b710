/* The dynamic tile scheduler of a prefill CTA: one warp draws jobs, and describes them to the
 * rest. */
#pragma once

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
    int index = ticket / jobs_per_chunk(gemm);
    int panel = ticket % jobs_per_chunk(gemm) * CONSUMERS;
    moe4_chunk chunk = load_chunk(params.routes, index);
    float2 alphas = __ldg(reinterpret_cast<const float2 *>(gemm.packed.alphas) + chunk.expert);
    look_up_routes<WORDS>(params, job, chunk, gemm);
    if (threadIdx.x % 32 != 0)
        return;
    job.gemm = which;
    job.chunk = index;
    job.expert = chunk.expert;
    job.first = chunk.first;
    job.count = chunk.count;
    job.alphas = alphas;
    job.panel = panel;
    job.panels = min(gemm.packed.panels - panel, CONSUMERS);
    /* Down waits for the chunk's h. That cannot deadlock: the jobs that write it have lower
     * tickets, so running CTAs hold them. */
    if (which > 0) {
        int stores = jobs_per_chunk(params.gemms[0]) * (EPILOGUE_THREADS / 32);
        while (load_acquire(&params.routes.chunks[index].finished) < stores)
            __nanosleep(100);
    }
}

template <int MOST_ROUTES>
MOE4_DEVICE void schedule_jobs(const moe4_prefill_params &params, Control &control) {
    uint32_t chunks = __ldcg(&params.routes.counters->chunks);
    /* One counter gives the slot and both phases, since this warp has no register to spare. */
    for (uint32_t turn = 0;; turn++) {
        uint32_t slot = turn % JOBS, ticket = 0;
        if (threadIdx.x % 32 == 0)
            ticket = atomicAdd(params.tickets, 1);
        ticket = uniform(ticket);
        int which = 0;
        while (which < params.gemm_count && ticket >= chunks * jobs_per_chunk(params.gemms[which]))
            ticket -= chunks * jobs_per_chunk(params.gemms[which++]);

        control.job_left[slot].wait(turn / JOBS % 2 ^ 1);
        if (which < params.gemm_count)
            describe_job<(MOST_ROUTES + 31) / 32>(params, control.jobs[slot], which, ticket);
        else if (threadIdx.x % 32 == 0)
            control.jobs[slot].count = 0;
        control.job_scheduled[slot].arrive();
        if (which == params.gemm_count)
            return;
        /* Drawing no earlier than needed leaves the last jobs to the CTAs that are free. */
        control.job_wanted.wait_idly(turn % 2);
    }
}

} // namespace prefill
