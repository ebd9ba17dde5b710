/* The GPU side of a build without CUDA. */
#include "common/internal.h"

static moe4_status absent(void) {
    return MOE4_FAIL(MOE4_ERROR_NO_GPU, "no usable GPU: this moe4 was built without CUDA");
}

moe4_status moe4_gpu_open(int32_t index, moe4_device **device) {
    (void)index;
    if (!device)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "device is NULL");
    *device = NULL;
    return absent();
}

moe4_status moe4_gpu_open_portable(int32_t index, moe4_device **device) {
    return moe4_gpu_open(index, device);
}

moe4_status moe4_graph_capture(moe4_device *gpu, moe4_enqueue_fn *enqueue, void *context,
                               moe4_graph **graph) {
    (void)gpu, (void)enqueue, (void)context;
    *graph = NULL;
    return absent();
}

moe4_status moe4_graph_replay(moe4_graph *graph, double *microseconds) {
    (void)graph, (void)microseconds;
    return absent();
}

void moe4_graph_destroy(moe4_graph *graph) {
    (void)graph;
}

moe4_status moe4_graph_time(moe4_device *gpu, moe4_enqueue_fn *enqueue, void *context, bool burst,
                            double *microseconds) {
    (void)gpu, (void)enqueue, (void)context, (void)burst, (void)microseconds;
    return absent();
}

int moe4_kernel_count(void) {
    return 0;
}

const char *moe4_kernel_name(int kernel) {
    (void)kernel;
    return NULL;
}

bool moe4_kernel_is_portable(int kernel) {
    (void)kernel;
    return false;
}

uint64_t moe4_kernel_launches(int kernel) {
    (void)kernel;
    return 0;
}

moe4_status moe4_gpu_time_read(moe4_device *gpu, size_t bytes, double *microseconds) {
    (void)gpu, (void)bytes, (void)microseconds;
    return absent();
}

moe4_status moe4_gpu_time_dense(moe4_device *gpu, bool burst, double *teraflops) {
    (void)gpu, (void)burst, (void)teraflops;
    return absent();
}

moe4_status moe4_gpu_time_copy(moe4_device *gpu, double *terabytes_a_second) {
    (void)gpu, (void)terabytes_a_second;
    return absent();
}
