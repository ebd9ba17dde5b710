#include "cpu/parallel.h"

#include "common/core/float_mode.h"

#include <omp.h>
#include <pthread.h>
#include <stdbool.h>

/* About 100 us: less is done sooner than a sleeping team wakes. */
enum { LEAST_SHARED_WORK = 1 << 20 };

/* A forked child inherits libgomp's team but not its threads, and would wait for them for ever. */
static bool team_is_lost;

static void lose_team(void) {
    team_is_lost = true;
}

static void watch_for_forks(void) {
    (void)pthread_atfork(NULL, NULL, lose_team);
}

int moe4_thread_count(int threads) {
    return threads ? threads : omp_get_max_threads();
}

void moe4_parallel_for(int threads, int64_t tasks, int64_t work, moe4_task_fn *run,
                       const void *context) {
    static pthread_once_t watching = PTHREAD_ONCE_INIT;
    if (threads == 1 || tasks < 2 || work < LEAST_SHARED_WORK || omp_in_parallel() ||
        team_is_lost) {
        moe4_float_mode mode = moe4_float_mode_enter();
        for (int64_t task = 0; task < tasks; task++)
            run(context, task);
        moe4_float_mode_leave(mode);
        return;
    }
    (void)pthread_once(&watching, watch_for_forks);
    /* The whole team, even for few tasks: libgomp ends and restarts threads when its size moves. */
#pragma omp parallel num_threads(moe4_thread_count(threads))
    {
        moe4_float_mode mode = moe4_float_mode_enter();
#pragma omp for schedule(dynamic) nowait
        for (int64_t task = 0; task < tasks; task++)
            run(context, task);
        moe4_float_mode_leave(mode);
    }
}
