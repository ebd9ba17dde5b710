#include "tests/layer/harness.h"

target target_at(int row) {
    if (row == 0)
        return (target){test_cpu(), MOE4_SCHEDULE_AUTO};
    if (row == TARGET_COUNT - 1)
        return (target){test_portable_gpu(), MOE4_SCHEDULE_AUTO};
    return (target){test_gpu(), (moe4_schedule)(row - 1)};
}

const char *gpu_target_name(int row) {
    static char name[64];
    snprintf(name, sizeof name, "gpu_%s",
             row < MOE4_SCHEDULE_COUNT ? moe4_schedule_names[row] : "portable");
    return name;
}

const char *target_name(int row) {
    return row == 0 ? "cpu" : gpu_target_name(row - 1);
}

static void free_case(void *c) {
    moe4_case_free(c);
}

static moe4_case *new_case(void) {
    moe4_case *c = test_alloc(sizeof *c);
    test_defer(free_case, c);
    return c;
}

const moe4_case *generate(moe4_case_spec spec) {
    moe4_case *c = new_case();
    CHECK_OK(moe4_case_generate(&spec, c));
    return c;
}

const moe4_case *select_tokens(const moe4_case *from, const int64_t *tokens, int64_t count) {
    moe4_case *c = new_case();
    CHECK_OK(moe4_case_select(from, tokens, count, c));
    return c;
}

static void release_runner(void *runner) {
    moe4_runner_release(runner);
}

moe4_runner *load_runner(moe4_device *device, const moe4_case *c) {
    moe4_runner *runner = test_alloc(sizeof *runner);
    runner->device = device;
    test_defer(release_runner, runner);
    CHECK_OK(moe4_runner_load(runner, c));
    return runner;
}

static void free_result(void *result) {
    moe4_result_free(result);
}

const moe4_result *run_case(moe4_runner *runner, const moe4_case *c, moe4_run_options options) {
    moe4_result *result = test_alloc(sizeof *result);
    test_defer(free_result, result);
    CHECK_OK(moe4_runner_run(runner, c, options, result));
    return result;
}

const moe4_result *predict(target on, const moe4_case *c) {
    moe4_cpu_options options = {.size = sizeof options,
                                .profile = on.device->profile,
                                .path = on.device->is_gpu ? MOE4_CPU_AUTO : MOE4_CPU_PLAIN};
    moe4_device *oracle = NULL;
    CHECK_OK(moe4_cpu_open(&options, &oracle));
    test_close_at_end(oracle);
    return run_case(load_runner(oracle, c), c, (moe4_run_options){.taps = true});
}

void check_same(const char *what, const moe4_result *expected, const moe4_result *actual,
                const int64_t *tokens) {
    moe4_comparison comparison;
    char difference[MOE4_DIFFERENCE_SIZE];
    bool same = moe4_compare(expected, actual, tokens, &comparison);
    moe4_comparison_describe(&comparison, difference);
    CHECK_THAT(same, "%s: %s", what, difference);
    CHECK_THAT(comparison.stage_count > 0 || expected->dims[MOE4_DIM_TOKENS] == 0,
               "%s: nothing was compared", what);
}

void check_case(target on, const char *what, const moe4_case *c, moe4_memory_mode memory) {
    int64_t most = on.device->is_gpu ? 32768 : 256;
    int64_t *sample = NULL;
    const moe4_case *predicted = c;
    if (c->dims[MOE4_DIM_TOKENS] > most && moe4_op_separates_tokens(c->op)) {
        sample = test_alloc((size_t)most * sizeof *sample);
        predicted =
            select_tokens(c, sample, moe4_sample_tokens(c->dims[MOE4_DIM_TOKENS], most, sample));
    }
    const moe4_result *expected = predict(on, predicted);

    moe4_runner *runner = load_runner(on.device, c);
    runner->memory = memory;
    for (int taps = 1; taps >= 0; taps--) {
        moe4_run_options options = {.schedule = on.schedule, .taps = taps};
        check_same(what, expected, run_case(runner, c, options), sample);
    }
}

void check_spec(target on, moe4_case_spec spec) {
    char name[MOE4_SPEC_NAME_SIZE];
    moe4_spec_name(&spec, name);
    check_case(on, name, generate(spec), MOE4_MEMORY_GUARDED);
}
