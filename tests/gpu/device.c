/* The GPU device's own behaviour. What layers compute is tested in tests/layer. */
#include "common/internal.h"
#include "tests/support/test.h"

TEST(gpu_device, an_index_past_the_last_is_no_gpu) {
    moe4_device *device = test_gpu();
    CHECK_FAILS(moe4_gpu_open(4096, &device), MOE4_ERROR_NO_GPU, "index is 4096");
    CHECK(device == NULL);
    CHECK_FAILS(moe4_gpu_open(-1, &device), MOE4_ERROR_ARGUMENT, "index is -1");
    CHECK_FAILS(moe4_gpu_open(0, NULL), MOE4_ERROR_ARGUMENT, "device");
}

TEST(gpu_device, survives_running_out_of_memory) {
    moe4_device *gpu = test_gpu();
    void *memory = NULL;
    CHECK_FAILS(moe4_device_alloc(gpu, (size_t)1 << 50, &memory), MOE4_ERROR_MEMORY,
                "1125899906842624 bytes");
    uint32_t sent = 0x12345678, received = 0;
    CHECK_OK(moe4_device_alloc(gpu, sizeof sent, &memory));
    CHECK_OK(moe4_device_upload(gpu, memory, &sent, sizeof sent));
    CHECK_OK(moe4_device_download(gpu, &received, memory, sizeof received));
    moe4_device_free(gpu, memory);
    CHECK_EQUAL(received, sent);
}

static moe4_status refuse(void *context, void *stream) {
    (void)context, (void)stream;
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "refused inside the capture");
}

TEST(gpu_device, a_failed_capture_keeps_its_cause) {
    moe4_graph *graph = NULL;
    CHECK_FAILS(moe4_graph_capture(test_gpu(), refuse, NULL, &graph), MOE4_ERROR_ARGUMENT,
                "refused inside");
    CHECK(graph == NULL);
}
