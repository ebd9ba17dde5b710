/* The one place where the CPU side starts threads. */
#ifndef MOE4_CPU_PARALLEL_H
#define MOE4_CPU_PARALLEL_H

#include <stdint.h>

/* OpenMP ends the process if it cannot start a thread, so an absurd count is refused. */
enum { MOE4_MAX_THREADS = 1024 };

/* Work is counted in products of the vector path, about a tenth of a nanosecond each. */
enum { MOE4_STEP_PRODUCT_COST = 64, MOE4_SCALAR_COST = 32 };

typedef void moe4_task_fn(const void *context, int64_t task);

/* `threads`, or OpenMP's default if that is 0. */
int moe4_thread_count(int threads);

/* Runs independent tasks in the contract's floating-point mode, on moe4_thread_count(threads)
 * threads. The calling thread runs them alone if `work`, their total, is small, if it is already in
 * a parallel region, or if the process was forked after it had used threads. */
void moe4_parallel_for(int threads, int64_t tasks, int64_t work, moe4_task_fn *run,
                       const void *context);

static inline int64_t moe4_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

#endif
