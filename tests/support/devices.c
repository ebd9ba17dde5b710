#include "common/internal.h"
#include "tests/support/runner.h"

static moe4_device *cpu, *gpu, *portable_gpu;

moe4_device *test_cpu(void) {
    if (!cpu && moe4_cpu_open(NULL, &cpu) != MOE4_OK)
        FAIL("%s", moe4_last_error());
    return cpu;
}

moe4_device *test_gpu(void) {
    if (!test_is_named_for_gpu(test_current_name()))
        FAIL("the GPU check would miss this test: begin its suite, name or row with 'gpu'");
    if (!gpu && moe4_open_gpu_if_any(MOE4_DEVICE_AUTO, &gpu) != MOE4_OK)
        FAIL("%s", moe4_last_error());
    if (!gpu)
        test_skip("%s", moe4_last_error());
    return gpu;
}

moe4_device *test_portable_gpu(void) {
    test_gpu();
    if (!portable_gpu && moe4_gpu_open_portable(0, &portable_gpu) != MOE4_OK)
        FAIL("%s", moe4_last_error());
    return portable_gpu;
}

static void close_device(void *device) {
    moe4_device_close(device);
}

void test_close_at_end(moe4_device *device) {
    test_defer(close_device, device);
}

moe4_device *test_open_cpu(moe4_profile profile) {
    moe4_cpu_options options = {.size = sizeof options, .profile = profile};
    moe4_device *device = NULL;
    if (moe4_cpu_open(&options, &device) != MOE4_OK)
        FAIL("%s", moe4_last_error());
    test_close_at_end(device);
    return device;
}

void test_close_devices(void) {
    moe4_device_close(cpu);
    moe4_device_close(gpu);
    moe4_device_close(portable_gpu);
    cpu = gpu = portable_gpu = NULL;
}
