#include "cpu/parallel.h"

#include "common/core/float_mode.h"

#include <omp.h>

/* About 100 us: less is done sooner than a sleeping team wakes. */
enum { LEAST_SHARED_WORK = 1 << 20 };

void moe4_parallel_for(int threads, int64_t tasks, int64_t work, moe4_task_fn *run,
                       const void *context) {
    if (threads == 1 || tasks < 2 || work < LEAST_SHARED_WORK || omp_in_parallel()) {
        moe4_float_mode mode = moe4_float_mode_enter();
        for (int64_t task = 0; task < tasks; task++)
            run(context, task);
        moe4_float_mode_leave(mode);
        return;
    }
    /* The whole team, even for few tasks: libgomp ends and restarts threads when its size moves. */
#pragma omp parallel num_threads(threads ? threads : omp_get_max_threads())
    {
        moe4_float_mode mode = moe4_float_mode_enter();
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < tasks; task++)
            run(context, task);
        moe4_float_mode_leave(mode);
    }
}
