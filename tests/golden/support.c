#include "tests/golden/support.h"

const char *test_operator_name(int row) {
    return moe4_operators[row]->name;
}

moe4_case_spec test_small_spec(moe4_op op) {
    moe4_case_spec spec = {.op = op,
                           .tokens = 19,
                           .top_k = 3,
                           .experts = 5,
                           .hidden = 176,
                           .intermediate = 80,
                           .seed = 1};
    moe4_spec_fit(&spec);
    return spec;
}

static void free_case(void *c) {
    moe4_case_free(c);
}

static void release_runner(void *runner) {
    moe4_runner_release(runner);
}

static void free_result(void *result) {
    moe4_result_free(result);
}

static void free_report(void *report) {
    moe4_report_free(report);
}

static void free_json(void *value) {
    json_decref(value);
}

moe4_case *test_seeded_case(moe4_case_spec spec) {
    moe4_case *c = test_alloc(sizeof *c);
    test_defer(free_case, c);
    CHECK_OK(moe4_case_generate(&spec, c));
    return c;
}

moe4_runner *test_loaded_runner(moe4_device *device, const moe4_case *c) {
    moe4_runner *runner = test_alloc(sizeof *runner);
    runner->device = device;
    test_defer(release_runner, runner);
    CHECK_OK(moe4_runner_load(runner, c));
    return runner;
}

moe4_result *test_run_case(moe4_runner *runner, const moe4_case *c, moe4_run_options options) {
    moe4_result *result = test_alloc(sizeof *result);
    test_defer(free_result, result);
    CHECK_OK(moe4_runner_run(runner, c, options, result));
    return result;
}

moe4_result *test_oracle_result(const moe4_case *c) {
    return test_run_case(test_loaded_runner(test_cpu(), c), c, (moe4_run_options){.taps = true});
}

static struct {
    const moe4_device_table *sound;
    moe4_device_table table;
    void (*fault)(const moe4_call *call);
    size_t workspace_bytes;
} faulty;

static moe4_status run_with_fault(moe4_device *device, const moe4_call *call) {
    MOE4_TRY(faulty.sound->operators[call->op](device, call));
    faulty.fault(call);
    return MOE4_OK;
}

static size_t faulty_workspace_size(const moe4_call *call) {
    (void)call;
    return faulty.workspace_bytes;
}

moe4_device *test_device_with_fault(void (*fault)(const moe4_call *call), size_t workspace_bytes) {
    moe4_device *device;
    CHECK_OK(moe4_cpu_open(NULL, &device));
    test_close_at_end(device);
    faulty.sound = device->table;
    faulty.table = *device->table;
    faulty.fault = fault;
    faulty.workspace_bytes = workspace_bytes;
    for (int op = 0; op < MOE4_OP_COUNT; op++)
        faulty.table.operators[op] = run_with_fault;
    faulty.table.workspace_size = faulty_workspace_size;
    device->table = &faulty.table;
    device->alignment = 16;
    return device;
}

void test_fault_in_prefill_h(const moe4_call *call) {
    uint16_t *h = call->tensors[MOE4_LAYER_H];
    moe4_signature signature;
    if (call->layer && h && call->schedule == MOE4_SCHEDULE_PREFILL &&
        moe4_resolve(call, &signature) == MOE4_OK)
        h[signature.operands[MOE4_LAYER_H].elements - 1] ^= 1;
}

void test_no_fault(const moe4_call *call) {
    (void)call;
}

moe4_report *test_new_report(void) {
    moe4_report *report = test_alloc(sizeof *report);
    report->command = "golden check";
    test_defer(free_report, report);
    return report;
}

const char *test_first_failure(const moe4_report *report) {
    for (size_t i = 0; i < json_array_size(report->checks); i++) {
        const json_t *check = json_array_get(report->checks, i);
        if (strcmp(json_string_value(json_object_get(check, "verdict")), "failed") == 0)
            return test_format("%s: %s", json_string_value(json_object_get(check, "name")),
                               json_string_value(json_object_get(check, "message")));
    }
    return "";
}

json_t *test_parse_json(const char *text) {
    json_error_t error;
    json_t *value = json_loads(text, 0, &error);
    CHECK_THAT(value, "%s in %s", error.text, text);
    test_defer(free_json, value);
    return value;
}

moe4_report *test_record_goldens(moe4_device *device, const char *folder, const char *only) {
    moe4_golden_job job = {.folder = folder, .only = only, .oracle = {.size = sizeof job.oracle}};
    moe4_report *report = test_new_report();
    CHECK_OK(moe4_golden_record(device, &job, report));
    return report;
}
