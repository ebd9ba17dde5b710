/* The warp of a prefill block that draws its jobs, and describes them to the others. */
#pragma once

#include "kernels/prefill_jobs.cuh"
#include "kernels/routes.cuh"

namespace prefill {

MOE4_DEVICE void look_up_routes(const moe4_prefill_params &params, Job &job, moe4_chunk chunk,
                                const moe4_product &product) {
    int lane = threadIdx.x % 32;
    uint32_t routes[ROUTE_WORDS];
#pragma unroll
    for (int i = 0; i < ROUTE_WORDS; i++)
        routes[i] = __ldcg(params.routes.order + chunk.first + min(32 * i + lane, chunk.count - 1));
#pragma unroll
    for (int i = 0; i < ROUTE_WORDS; i++) {
        job.routes[32 * i + lane] = routes[i];
        job.input_sectors[i][lane % 8][lane / 8] =
            routes[i] / product.routes_per_input * sectors_of(product.packed.columns);
    }
}

MOE4_DEVICE void describe_job(const moe4_prefill_params &params, Job &job, int which,
                              uint32_t ticket) {
    const moe4_product &product = params.products[which];
    int index = ticket / jobs_per_chunk(product);
    int panel = ticket % jobs_per_chunk(product) * PARTS;
    moe4_chunk chunk = load_chunk(params.routes, index);
    float2 alphas = __ldg(reinterpret_cast<const float2 *>(product.packed.alphas) + chunk.expert);
    look_up_routes(params, job, chunk, product);
    if (threadIdx.x % 32 != 0)
        return;
    job.product = which;
    job.chunk = index;
    job.expert = chunk.expert;
    job.first = chunk.first;
    job.count = chunk.count;
    job.alphas = alphas;
    job.panel = panel;
    job.panels = min(product.packed.panels - panel, PARTS);
    /* Waits for the chunk's h. Those jobs have lower tickets, so running blocks hold them. */
    if (which > 0) {
        int stores = jobs_per_chunk(params.products[0]) * (STORERS / 32);
        while (load_acquire(&params.routes.chunks[index].finished) < stores)
            __nanosleep(100);
    }
}

MOE4_DEVICE void plan_jobs(const moe4_prefill_params &params, Control &control) {
    uint32_t chunks = __ldcg(&params.routes.counters->chunks), wanted_parity = 0;
    for (RingCursor queue;; queue.advance(JOBS)) {
        uint32_t ticket = 0;
        if (threadIdx.x % 32 == 0)
            ticket = atomicAdd(params.tickets, 1);
        ticket = uniform(ticket);
        int which = 0;
        while (which < params.product_count &&
               ticket >= chunks * jobs_per_chunk(params.products[which]))
            ticket -= chunks * jobs_per_chunk(params.products[which++]);

        control.job_left[queue.slot].wait(queue.parity ^ 1);
        if (which < params.product_count)
            describe_job(params, control.jobs[queue.slot], which, ticket);
        else if (threadIdx.x % 32 == 0)
            control.jobs[queue.slot].count = 0;
        control.job_planned[queue.slot].arrive();
        if (which == params.product_count)
            return;
        /* Drawing no earlier than needed leaves the last jobs to the blocks that are free. */
        control.job_wanted.wait_idly(wanted_parity);
        wanted_parity ^= 1;
    }
}

} // namespace prefill
