/* A call leaves its thread's CUDA context as it found it. */
#ifdef MOE4_WITH_CUDA

#include "gpu/gpu.h"
#include "tests/support/test.h"

#include <pthread.h>

typedef struct visit {
    moe4_device *gpu;
    CUcontext before, after;
    moe4_status status;
} visit;

static void *open_and_use(void *object) {
    visit *v = object;
    const moe4_contexts *contexts = &moe4_as_gpu(v->gpu)->contexts;
    moe4_device *opened = NULL;
    void *memory = NULL;
    contexts->set_current(v->before);
    v->status = moe4_gpu_open_portable(0, &opened); /* which copies and launches, to probe it */
    if (v->status == MOE4_OK)
        v->status = moe4_device_alloc(opened, 1, &memory);
    moe4_device_free(opened, memory);
    moe4_device_close(opened);
    contexts->get_current(&v->after);
    return NULL;
}

static void check_visit(moe4_device *gpu, CUcontext context) {
    visit v = {.gpu = gpu, .before = context};
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, open_and_use, &v) == 0);
    pthread_join(thread, NULL);
    CHECK_EQUAL(v.status, MOE4_OK);
    CHECK(v.after == context);
}

TEST(gpu_context, a_thread_keeps_the_one_that_it_has_or_none) {
    moe4_device *gpu = test_gpu();
    check_visit(gpu, NULL);
    check_visit(gpu, moe4_as_gpu(gpu)->contexts.primary);
}

#else
typedef int without_cuda_there_are_no_contexts;
#endif
