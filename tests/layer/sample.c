/* What compute-sanitizer runs: small calls that launch every kernel, on buffers of exact size. */
#include "fuzz/sample.h"
#include "fuzz/checks.h"
#include "tests/layer/harness.h"

#ifdef MOE4_WITH_CUDA
#include "gpu/gpu.h"
#include "kernels/formats/packing.h"
#endif

/* So that several processes can share them. */
enum { PARTS = 13 };

typedef struct sampler {
    moe4_fuzz_devices devices;
    moe4_fuzz_worker worker;
} sampler;

static void release_sampler(void *object) {
    sampler *s = object;
    moe4_fuzz_worker_release(&s->worker);
    moe4_fuzz_devices_close(&s->devices);
}

static void check_calls(moe4_device *gpu, int first, int step) {
    sampler *s = test_alloc(sizeof *s);
    s->worker = (moe4_fuzz_worker){.devices = &s->devices, .memory = MOE4_MEMORY_EXACT};
    test_defer(release_sampler, s);
    CHECK_OK(moe4_fuzz_devices_open(gpu, &s->devices));
    for (int i = first; moe4_fuzz_sample(i); i += step) {
        const moe4_sample_call *call = moe4_fuzz_sample(i);
        char name[MOE4_TRIAL_NAME_SIZE];
        moe4_fuzz_finding finding;
        if (moe4_fuzz_skips(&s->devices, &call->trial.spec))
            continue;
        moe4_trial_name(&call->trial, name);
        CHECK_OK(moe4_fuzz_check_once(&s->worker, &call->trial, call->taps, &finding));
        CHECK_THAT(finding.kind == MOE4_FOUND_NOTHING, "%s: %s", name, finding.text);
    }
}

static const char *part_name(int row) {
    static char name[32];
    snprintf(name, sizeof name, "part%d", row + 1);
    return name;
}

TEST_ROWS(gpu_sample, calls, PARTS, part_name) {
    check_calls(test_gpu(), row, PARTS);
}

TEST_ROWS(gpu_sample, portable_calls, PARTS, part_name) {
    check_calls(test_portable_gpu(), row, PARTS);
}

TEST(sample, passes_on_the_cpu) {
    check_calls(NULL, 0, 1);
}

#ifdef MOE4_WITH_CUDA
static bool shares_a_whole_panel_of_h(const moe4_trial *trial) {
    const moe4_case_spec *spec = &trial->spec;
    return spec->op == MOE4_OP_FORWARD && trial->schedule == MOE4_SCHEDULE_PREFILL &&
           spec->gate == MOE4_GATE_LIKE_UP && spec->routes == MOE4_ROUTES_UNIFORM &&
           2 * spec->intermediate % (2 * MOE4_PANEL_ROWS) == MOE4_PANEL_ROWS &&
           spec->tokens * spec->top_k > spec->experts * MOE4_PREFILL_GRANULE;
}

TEST(sample, has_two_warpgroups_store_one_panel_of_h) {
    int calls_by_taps[2] = {0};
    for (int i = 0; moe4_fuzz_sample(i); i++)
        calls_by_taps[moe4_fuzz_sample(i)->taps] +=
            shares_a_whole_panel_of_h(&moe4_fuzz_sample(i)->trial);
    CHECK(calls_by_taps[false] > 0 && calls_by_taps[true] > 0);
}

/* Directly, since the benchmark's own thousands of launches would take a sanitizer minutes. */
static void check_read_kernel(moe4_device *gpu) {
    enum { PIECES = 5000, PIECE_BYTES = 16 };
    moe4_read_params params = {.pieces = PIECES};
    params.memory = to_device(gpu, NULL, PIECES * PIECE_BYTES);
    params.sink = to_device(gpu, NULL, sizeof *params.sink);
    CHECK_OK(moe4_launch(gpu, &moe4_read_kernel, 2, &params, NULL));
    CHECK_EQUAL(*(uint32_t *)from_device(gpu, params.sink, sizeof *params.sink), UINT32_MAX);
}

TEST(gpu_sample, the_read_kernel) {
    check_read_kernel(test_gpu());
    check_read_kernel(test_portable_gpu());
}
#endif
