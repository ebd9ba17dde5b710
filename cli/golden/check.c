/* `moe4 golden check` */
#include "cli/golden/golden.h"
#include "common/internal.h"
#include "golden/cases/catalog.h"

typedef struct checker {
    const moe4_golden_job *job;
    moe4_report *report;
    moe4_golden_set set;
    moe4_runner device; /* unused if it has no device */
    moe4_runner oracles[MOE4_PROFILE_COUNT];
    bool compared_any;
} checker;

static void match_result(checker *k, const moe4_golden *golden, const moe4_result *result,
                         const char *run, moe4_match *match) {
    moe4_match_result(&k->set, golden, result, run, match);
    for (int i = 0; i < MOE4_MAX_OPERANDS && !k->compared_any; i++)
        k->compared_any = match->stages[i].compared &&
                          (!golden->source.checkpoint || moe4_experts_had_effect(result));
}

static moe4_status open_oracle(checker *k, moe4_profile profile) {
    moe4_device **oracle = &k->oracles[profile].device;
    return *oracle ? MOE4_OK : moe4_open_oracle(k->job->oracle, profile, oracle);
}

static moe4_status check_run(checker *k, const moe4_golden *golden, const moe4_case *c,
                             moe4_run_options options, moe4_match *match) {
    moe4_result result;
    moe4_text run = MOE4_TEXT("%s schedule%s: ", moe4_schedule_names[options.schedule],
                              options.taps ? "" : ", without taps");
    MOE4_TRY(moe4_runner_run(&k->device, c, options, &result));
    match_result(k, golden, &result, run.text, match);
    moe4_result_free(&result);
    return MOE4_OK;
}

static moe4_status check_on_device(checker *k, const moe4_golden *golden, const moe4_case *c,
                                   moe4_match *match) {
    MOE4_TRY(moe4_runner_load(&k->device, c));
    for (moe4_schedule schedule = 0; schedule < (int)MOE4_SCHEDULE_COUNT; schedule++)
        for (int taps = 1; taps >= 0 && moe4_op_takes_schedule(c->op, schedule); taps--)
            MOE4_TRY(check_run(k, golden, c, (moe4_run_options){.schedule = schedule, .taps = taps},
                               match));
    return MOE4_OK;
}

static moe4_status run_oracle(checker *k, moe4_profile profile, const moe4_case *c,
                              moe4_result *result) {
    MOE4_TRY(open_oracle(k, profile));
    MOE4_TRY(moe4_runner_load(&k->oracles[profile], c));
    return moe4_runner_run(&k->oracles[profile], c, (moe4_run_options){.taps = true}, result);
}

/* A golden holds for a device of another profile if that profile gives the same bits, as it does
 * wherever no tensor core is used. */
static moe4_status holds_for_device(checker *k, const moe4_golden *golden, const moe4_case *c,
                                    bool *holds) {
    const moe4_device *device = k->device.device;
    *holds = !device || moe4_profiles_agree(device->profile, golden->profile);
    if (*holds)
        return MOE4_OK;
    moe4_result result;
    moe4_match match = {0};
    MOE4_TRY(run_oracle(k, device->profile, c, &result));
    moe4_match_result(&k->set, golden, &result, "", &match);
    moe4_result_free(&result);
    *holds = !match.failure[0];
    return MOE4_OK;
}

static moe4_status check_on_oracle(checker *k, const moe4_golden *golden, const moe4_case *c,
                                   moe4_match *match) {
    moe4_runner *oracle = &k->oracles[golden->profile];
    moe4_result result;
    MOE4_TRY(run_oracle(k, golden->profile, c, &result));
    match_result(k, golden, &result, "", match);
    moe4_golden_checked checked = {golden, match, c, oracle->layer, &result};
    moe4_status status = k->job->observe ? k->job->observe(k->job->context, &checked) : MOE4_OK;
    moe4_result_free(&result);
    return status;
}

static json_t *details(const moe4_golden *golden, const moe4_match *match) {
    json_t *stages = json_array();
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const char *name = moe4_operators[golden->source.spec.op]->operands[i].name;
        const moe4_stage_match *stage = &match->stages[i];
        if (stage->compared)
            json_array_append_new(
                stages, json_pack("{ss sI so}", "stage", name, "compared",
                                  (json_int_t)stage->compared, "differing",
                                  stage->by_digest ? json_null()
                                                   : json_integer((json_int_t)stage->differing)));
    }
    return json_pack("{ss ss? ss? so}", "recorded_on", golden->gpu, "changed_input",
                     match->changed_input, "differing_stage", match->differing_stage, "stages",
                     stages);
}

/* A tensor that IN has gained is a change too, though the golden has no digest of it. */
static moe4_status match_inputs(const moe4_golden *golden, const moe4_case *c, moe4_match *match) {
    MOE4_TRY(moe4_match_inputs(golden, c, match));
    for (int i = 0; i < MOE4_MAX_OPERANDS && golden->source.checkpoint && !match->failure[0]; i++) {
        const char *name = moe4_operators[c->op]->operands[i].name;
        if (c->inputs[i] && !json_object_get(golden->inputs, name)) {
            match->changed_input = name;
            snprintf(match->failure, sizeof match->failure,
                     "the input has changed since the recording: the tensor %s is new", name);
        }
    }
    if (!match->failure[0] && c->op == MOE4_OP_BLOCK && c->desc.router->needs_router_x &&
        !c->inputs[MOE4_BLOCK_ROUTER_X])
        moe4_note("%s was recorded without router_x, so its routes are not the model's",
                  golden->source.name);
    return MOE4_OK;
}

static moe4_status check_golden(checker *k, const moe4_golden *golden, moe4_golden_case *loaded) {
    const char *name = golden->source.name;
    const moe4_case *c = &loaded->c;
    moe4_match match = {0};
    double start = moe4_seconds();
    bool holds = true;
    MOE4_TRY(moe4_golden_case_load(k->job, &golden->source, loaded));
    if (golden->source.checkpoint)
        moe4_report_skipped_routes(k->report, k->job->text, name, c);
    MOE4_TRY(match_inputs(golden, c, &match));
    if (!match.failure[0])
        MOE4_TRY(holds_for_device(k, golden, c, &holds));
    if (!match.failure[0] && holds)
        MOE4_TRY((k->device.device ? check_on_device : check_on_oracle)(k, golden, c, &match));
    double seconds = moe4_seconds() - start;
    const char *why = "it was recorded on a GPU of another profile, which gives other bits";
    moe4_golden_report(k->job, k->report,
                       holds ? moe4_check_of(name, match.failure, seconds, details(golden, &match))
                             : (moe4_check){name, MOE4_SKIPPED, why, seconds, NULL});
    return MOE4_OK;
}

static moe4_status require_golden(void *context, const moe4_golden_source *source) {
    checker *k = context;
    const char *name = source->name;
    const char *why = "the tables call for this golden, but the set lacks it; record it on a GPU";
    if (moe4_golden_selected(k->job, name) && !moe4_golden_find(&k->set, name))
        moe4_golden_report(k->job, k->report, moe4_check_of(name, why, 0, NULL));
    return MOE4_OK;
}

static void print_heading(const checker *k, const moe4_device *device) {
    FILE *text = k->job->text;
    fprintf(text, "%s%s%s against the goldens recorded on ", device->is_gpu ? "" : "The oracle, ",
            device->name, device->is_gpu ? "" : ",");
    for (size_t i = 0; i < k->set.count; i++) {
        size_t first = 0;
        while (strcmp(k->set.goldens[first].gpu, k->set.goldens[i].gpu) != 0)
            first++;
        if (first == i) {
            fputs(i ? " and " : "", text);
            moe4_print_text(text, k->set.goldens[i].gpu);
        }
    }
    fputc('\n', text);
    fflush(text);
}

/* Paths that stand in for nothing would look checked. */
static moe4_status check_paths_apply(const checker *k) {
    for (size_t i = 0; i < k->set.count; i++)
        if (k->set.goldens[i].source.checkpoint &&
            moe4_golden_selected(k->job, k->set.goldens[i].source.name))
            return MOE4_OK;
    return MOE4_FAIL(
        MOE4_ERROR_ARGUMENT,
        "a checkpoint or an input is given, but none of these goldens was recorded from one");
}

static moe4_status check_set(checker *k) {
    const moe4_golden_job *job = k->job;
    MOE4_TRY(moe4_golden_open(job, &k->set));
    if (job->checkpoint || job->input)
        MOE4_TRY(check_paths_apply(k));
    const moe4_device *device = k->device.device;
    if (!device) {
        MOE4_TRY(open_oracle(k, k->set.goldens[0].profile));
        device = k->oracles[k->set.goldens[0].profile].device;
    }
    moe4_report_set(k->report, "against", json_string("goldens"));
    moe4_report_set_device(k->report, device);
    if (job->text)
        print_heading(k, device);

    /* Another set may be older than the tables. Its digest shows that nothing was removed. */
    if (!job->folder)
        MOE4_TRY(moe4_catalog_walk(require_golden, k));
    bool lacks_fp8 = k->device.device && moe4_device_lacks_fp8(k->device.device);
    for (size_t i = 0; i < k->set.count; i++) {
        moe4_progress((double)i / (double)k->set.count, "%zu of %zu goldens", i, k->set.count);
        const moe4_golden *golden = &k->set.goldens[i];
        if (!moe4_golden_selected(job, golden->source.name) ||
            moe4_golden_skips(job, k->report, lacks_fp8, &golden->source))
            continue;
        moe4_golden_case loaded;
        moe4_status status = check_golden(k, golden, &loaded);
        moe4_golden_case_free(&loaded);
        MOE4_TRY(moe4_in_context(golden->source.name, status));
    }
    if (!k->report->checks)
        return moe4_golden_none_selected(job);
    return moe4_report_ok(k->report) && !k->compared_any ? moe4_nothing_compared() : MOE4_OK;
}

moe4_status moe4_golden_check(moe4_device *device, const moe4_golden_job *job,
                              moe4_report *report) {
    checker k = {.job = job, .report = report, .device = {.device = device}};
    moe4_status status = check_set(&k);
    moe4_progress_clear();
    moe4_runner_release(&k.device);
    for (int profile = 0; profile < MOE4_PROFILE_COUNT; profile++) {
        moe4_runner_release(&k.oracles[profile]);
        moe4_device_close(k.oracles[profile].device);
    }
    moe4_golden_set_free(&k.set);
    return status;
}
