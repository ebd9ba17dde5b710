#include "fuzz/checks.h"

#include "cpu/sums.h"
#include "golden/cases/random.h"

#include <stdio.h>
#include <string.h>

/* Each run starts on other bytes, so that no two agree by reading the same unwritten memory. */
enum { POISON_ONES = 0x00, POISON_SMALL = 0xfe, POISON_ZEROS = 0xff, POISON_HUGE = 0x80 };
enum { MAX_BATCH = 40 };

static moe4_status open_cpu(moe4_profile profile, moe4_cpu_path path, moe4_device **device) {
    moe4_cpu_options options = {sizeof options, profile, path, .threads = 1};
    return moe4_cpu_open(&options, device);
}

moe4_status moe4_fuzz_devices_open(moe4_device *gpu, moe4_fuzz_devices *devices) {
    *devices = (moe4_fuzz_devices){.gpu = gpu};
    if (gpu) {
        devices->subjects[gpu->profile] = gpu;
        devices->lacks_fp8 = moe4_device_lacks_fp8(gpu);
        return open_cpu(gpu->profile, MOE4_CPU_AUTO, &devices->oracles[gpu->profile]);
    }
    for (int p = 0; p < MOE4_PROFILE_COUNT; p++) {
        MOE4_TRY(open_cpu((moe4_profile)p, MOE4_CPU_AUTO, &devices->subjects[p]));
        MOE4_TRY(open_cpu((moe4_profile)p, MOE4_CPU_PLAIN, &devices->oracles[p]));
        if (moe4_has_avx512())
            MOE4_TRY(open_cpu((moe4_profile)p, MOE4_CPU_AVX2, &devices->narrower[p]));
    }
    return MOE4_OK;
}

void moe4_fuzz_devices_close(moe4_fuzz_devices *devices) {
    for (int p = 0; p < MOE4_PROFILE_COUNT; p++) {
        if (!devices->gpu)
            moe4_device_close(devices->subjects[p]);
        moe4_device_close(devices->oracles[p]);
        moe4_device_close(devices->narrower[p]);
    }
    *devices = (moe4_fuzz_devices){0};
}

moe4_profile moe4_fuzz_profile(const moe4_fuzz_devices *devices, const moe4_trial *trial) {
    return devices->gpu ? devices->gpu->profile : trial->profile;
}

/* A trial while it is checked. */
typedef struct examination {
    const moe4_trial *trial;
    moe4_runner *subject;
    moe4_case inputs;
    moe4_result expected; /* the oracle's */
    moe4_result first;    /* the subject's */
    moe4_fuzz_finding *finding;
    moe4_device *narrower;
} examination;

/* Running out of memory says nothing about the subject. Any other failure of its is a finding. */
static moe4_status blame_subject(examination *e, moe4_status status) {
    if (status == MOE4_OK || status == MOE4_ERROR_MEMORY)
        return status;
    e->finding->kind = MOE4_FOUND_ERROR;
    snprintf(e->finding->text, sizeof e->finding->text, "%s", moe4_last_error());
    e->finding->is_lasting =
        moe4_device_synchronize(e->subject->device, e->subject->stream) != MOE4_OK;
    return MOE4_OK;
}

static void compare(examination *e, const moe4_result *expected, const moe4_result *actual,
                    const int64_t *tokens, const char *what) {
    moe4_comparison comparison;
    if (moe4_compare(expected, actual, tokens, &comparison))
        return;
    char difference[MOE4_DIFFERENCE_SIZE];
    moe4_comparison_describe(&comparison, difference);
    e->finding->kind = MOE4_FOUND_DIFFERENCE;
    snprintf(e->finding->text, sizeof e->finding->text, "%s: %s", what, difference);
}

/* Runs all the inputs, and compares the result with `expected`. */
static moe4_status run_again(examination *e, moe4_runner *runner, moe4_run_options options,
                             const moe4_result *expected, const char *what) {
    moe4_result again = {0};
    moe4_status status = moe4_runner_run(runner, &e->inputs, options, &again);
    if (status == MOE4_OK)
        compare(e, expected, &again, NULL, what);
    moe4_result_free(&again);
    return status;
}

static moe4_status check_oracle(examination *e) {
    compare(e, &e->expected, &e->first, NULL, "against the oracle");
    if (!e->narrower || e->finding->kind != MOE4_FOUND_NOTHING)
        return MOE4_OK;
    moe4_runner runner = {e->narrower, .memory = e->subject->memory};
    moe4_status status = moe4_runner_load(&runner, &e->inputs);
    if (status == MOE4_OK)
        status = run_again(e, &runner, (moe4_run_options){.taps = true}, &e->expected,
                           "avx2 against the oracle");
    moe4_runner_release(&runner);
    return status;
}

static moe4_status check_repeat(examination *e) {
    moe4_run_options options = {e->trial->schedule, .taps = true, .poison_flip = POISON_SMALL};
    return run_again(e, e->subject, options, &e->first, "in a second run");
}

static moe4_status check_no_taps(examination *e) {
    moe4_run_options options = {e->trial->schedule, .taps = false, .poison_flip = POISON_ZEROS};
    return run_again(e, e->subject, options, &e->first, "without taps");
}

/* Auto only picks among the others, so it is run just where it was drawn. */
static moe4_status check_schedules(examination *e) {
    for (int s = 0; s < MOE4_SCHEDULE_COUNT && e->finding->kind == MOE4_FOUND_NOTHING; s++) {
        if (s == MOE4_SCHEDULE_AUTO || (moe4_schedule)s == e->trial->schedule)
            continue;
        char what[64];
        snprintf(what, sizeof what, "in the schedule %s", moe4_schedule_names[s]);
        moe4_run_options options = {(moe4_schedule)s, .taps = true, .poison_flip = POISON_HUGE};
        MOE4_TRY(run_again(e, e->subject, options, &e->first, what));
    }
    return MOE4_OK;
}

/* Half the time the batch is one token.  Saved cases rely on this choice, so it must not change. */
static int64_t choose_batch(const moe4_case_spec *spec, int64_t tokens[MAX_BATCH]) {
    moe4_stream s = {spec->seed, 0};
    int most = spec->tokens < MAX_BATCH ? (int)spec->tokens : MAX_BATCH;
    int count = moe4_draw_below(&s, 2) ? moe4_draw_between(&s, 1, most) : 1;
    for (int i = 0; i < count; i++)
        tokens[i] = moe4_draw_below(&s, (uint32_t)spec->tokens);
    return count;
}

static moe4_status check_batch(examination *e) {
    int64_t tokens[MAX_BATCH];
    int64_t count = choose_batch(&e->trial->spec, tokens);
    moe4_case batch = {0};
    MOE4_TRY(moe4_case_select(&e->inputs, tokens, count, &batch));

    moe4_run_options options = {e->trial->schedule, .taps = true, .poison_flip = POISON_ONES};
    moe4_result result = {0};
    moe4_status status = moe4_runner_run(e->subject, &batch, options, &result);
    if (status == MOE4_OK) {
        char what[64];
        snprintf(what, sizeof what, "against a batch of %d of its tokens", (int)count);
        compare(e, &result, &e->first, tokens, what);
    }
    moe4_result_free(&result);
    moe4_case_free(&batch);
    return status;
}

static const struct {
    const char *name;
    moe4_status (*run)(examination *e);
} checks[MOE4_FUZZ_CHECK_COUNT] = {
    [MOE4_FUZZ_ORACLE] = {"oracle", check_oracle},
    [MOE4_FUZZ_REPEAT] = {"repeat", check_repeat},
    [MOE4_FUZZ_NO_TAPS] = {"no_taps", check_no_taps},
    [MOE4_FUZZ_SCHEDULES] = {"schedules", check_schedules},
    [MOE4_FUZZ_BATCH] = {"batch", check_batch},
};

const char *moe4_fuzz_check_name(moe4_fuzz_check check) {
    return checks[check].name;
}

static bool has_taps(const moe4_operator *op) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (op->operands[i].role == MOE4_ROLE_TAP)
            return true;
    return false;
}

bool moe4_fuzz_check_applies(const moe4_fuzz_devices *devices, const moe4_trial *trial,
                             moe4_fuzz_check check) {
    const moe4_operator *op = moe4_operators[trial->spec.op];
    moe4_profile profile = moe4_fuzz_profile(devices, trial);
    switch (check) {
    case MOE4_FUZZ_ORACLE: /* a processor without a vector path would meet itself */
        return devices->gpu ||
               strcmp(devices->subjects[profile]->name, devices->oracles[profile]->name) != 0;
    case MOE4_FUZZ_NO_TAPS:
        return has_taps(op);
    case MOE4_FUZZ_SCHEDULES:
        return devices->gpu && op->has_schedules;
    case MOE4_FUZZ_BATCH:
        return trial->spec.tokens > 1 && moe4_op_separates_tokens(trial->spec.op);
    default:
        return true;
    }
}

/* The oracle goes first, so that a case that is not valid is never blamed on the subject. */
static moe4_status run_both(examination *e, moe4_runner *oracle, bool taps) {
    moe4_run_options options = {e->trial->schedule, .taps = true, .poison_flip = POISON_SMALL};
    MOE4_TRY(moe4_case_generate(&e->trial->spec, &e->inputs));
    MOE4_TRY(moe4_runner_load(oracle, &e->inputs));
    MOE4_TRY(moe4_runner_run(oracle, &e->inputs, options, &e->expected));

    options.poison_flip = POISON_ONES;
    options.taps = taps;
    moe4_status status = moe4_runner_load(e->subject, &e->inputs);
    if (status == MOE4_OK)
        status = moe4_runner_run(e->subject, &e->inputs, options, &e->first);
    return blame_subject(e, status);
}

static moe4_status examine(moe4_fuzz_worker *worker, const moe4_trial *trial, bool taps,
                           int check_count, moe4_fuzz_finding *finding) {
    const moe4_fuzz_devices *devices = worker->devices;
    moe4_profile profile = moe4_fuzz_profile(devices, trial);
    moe4_runner *subject = &worker->subjects[profile], *oracle = &worker->oracles[profile];
    subject->device = devices->subjects[profile];
    subject->memory = worker->memory;
    subject->stream = MOE4_PER_THREAD_STREAM;
    oracle->device = devices->oracles[profile];

    *finding = (moe4_fuzz_finding){0};
    examination e = {trial, subject, .finding = finding, .narrower = devices->narrower[profile]};
    moe4_status status = run_both(&e, oracle, taps);
    for (int c = 0; c < check_count; c++) {
        if (status != MOE4_OK || finding->kind != MOE4_FOUND_NOTHING)
            break;
        finding->check = (moe4_fuzz_check)c;
        if (moe4_fuzz_check_applies(devices, trial, finding->check))
            status = blame_subject(&e, checks[c].run(&e));
    }
    moe4_result_free(&e.first);
    moe4_result_free(&e.expected);
    moe4_case_free(&e.inputs);
    return status;
}

moe4_status moe4_fuzz_check_trial(moe4_fuzz_worker *worker, const moe4_trial *trial,
                                  moe4_fuzz_finding *finding) {
    return examine(worker, trial, true, MOE4_FUZZ_CHECK_COUNT, finding);
}

moe4_status moe4_fuzz_check_once(moe4_fuzz_worker *worker, const moe4_trial *trial, bool taps,
                                 moe4_fuzz_finding *finding) {
    return examine(worker, trial, taps, MOE4_FUZZ_ORACLE + 1, finding);
}

void moe4_fuzz_worker_release(moe4_fuzz_worker *worker) {
    for (int p = 0; p < MOE4_PROFILE_COUNT; p++) {
        moe4_runner_release(&worker->subjects[p]);
        moe4_runner_release(&worker->oracles[p]);
    }
}
