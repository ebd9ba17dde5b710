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
    uint32_t chunks = __ldcg(&params.routes.counters->chunks), wanted_phase = 0;
    for (PipelineState queue;; queue.advance(JOBS)) {
        uint32_t ticket = 0;
        if (threadIdx.x % 32 == 0)
            ticket = atomicAdd(params.tickets, 1);
        ticket = uniform(ticket);
        int which = 0;
        while (which < params.gemm_count && ticket >= chunks * jobs_per_chunk(params.gemms[which]))
            ticket -= chunks * jobs_per_chunk(params.gemms[which++]);

        control.job_left[queue.stage].wait(queue.phase ^ 1);
        if (which < params.gemm_count)
            describe_job<(MOST_ROUTES + 31) / 32>(params, control.jobs[queue.stage], which, ticket);
        else if (threadIdx.x % 32 == 0)
            control.jobs[queue.stage].count = 0;
        control.job_scheduled[queue.stage].arrive();
        if (which == params.gemm_count)
            return;
        /* Drawing no earlier than needed leaves the last jobs to the CTAs that are free. */
        control.job_wanted.wait_idly(wanted_phase);
        wanted_phase ^= 1;
    }
}

} // namespace prefill
