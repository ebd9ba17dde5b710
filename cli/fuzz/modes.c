/* The four ways in which `moe4 fuzz` comes by its cases. */
#include "cli/fuzz/fuzz.h"

#include "common/base/paths.h"
#include "fuzz/sample.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>

static void show_case(void *context, const moe4_campaign_progress *now, const moe4_drawn *drawn) {
    const moe4_fuzz_request *request = ((const moe4_fuzz_job *)context)->request;
    const moe4_campaign *budget = &request->campaign;
    if (request->verbose) {
        char name[MOE4_TRIAL_NAME_SIZE];
        moe4_trial_name(&drawn->trial, name);
        moe4_note("key 0x%016" PRIx64 " %s", drawn->key, name);
        return;
    }
    double of_cases = now->cases ? (double)now->number / (double)now->cases : 0;
    double of_time = budget->seconds > 0 ? now->seconds / budget->seconds : 0;
    moe4_progress(fmax(of_cases, of_time), "%" PRId64 " cases, %.0f s", now->number, now->seconds);
}

static moe4_status run_campaign_into(moe4_fuzz_job *job, moe4_campaign_outcome *outcome) {
    moe4_campaign campaign = job->request->campaign;
    campaign.devices = &job->devices;
    campaign.on_case = show_case;
    campaign.context = job;
    moe4_say(job->text, "Seed %" PRIu64 ", %d thread%s.", campaign.seed, campaign.jobs,
             moe4_plural(campaign.jobs));

    MOE4_TRY(moe4_campaign_run(&campaign, outcome));
    moe4_report_set(&job->report, "seed", json_sprintf("%" PRIu64, campaign.seed));
    moe4_report_set(&job->report, "cases", json_integer(outcome->cases));
    moe4_report_set(&job->report, "seconds", json_real(outcome->seconds));
    moe4_fuzz_report_rows(job, outcome);
    job->compared_any = outcome->any_had_outputs;

    moe4_text verdict =
        MOE4_TEXT("%s", outcome->failure_count ? "the last one FAILED" : "no difference");
    if (outcome->failure_count && campaign.keep_going)
        verdict = MOE4_TEXT("%d FAILED, each ending its combination", outcome->failure_count);
    moe4_say(job->text, "%" PRId64 " case%s in %.1f s: %s.", outcome->cases,
             moe4_plural(outcome->cases), outcome->seconds, verdict.text);
    moe4_fuzz_report_failures(job, outcome->failures, outcome->failure_count);
    return MOE4_OK;
}

static moe4_status run_campaign(moe4_fuzz_job *job) {
    moe4_campaign_outcome *outcome = malloc(sizeof *outcome); /* too large for a stack */
    if (!outcome)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the campaign");
    moe4_status status = run_campaign_into(job, outcome);
    free(outcome);
    return status;
}

static void report_verdict(moe4_fuzz_job *job, moe4_check check) {
    static const char *const words[MOE4_VERDICT_COUNT] = {"ok  ", "FAIL", "skip"};
    moe4_say(job->text, "%s  %s%s%s", words[check.verdict], check.name, check.message ? ": " : "",
             check.message ? check.message : "");
    moe4_report_add(&job->report, check);
}

/* `path` is NULL for a trial that has no file, and `once` for one that gets every check. */
static moe4_status run_trial(moe4_fuzz_job *job, const char *path, const moe4_trial *trial,
                             const moe4_sample_call *once, moe4_fuzz_finding *finding) {
    char trial_name[MOE4_TRIAL_NAME_SIZE];
    moe4_trial_name(trial, trial_name);
    const char *name = path ? path : trial_name;
    if (job->request->verbose)
        moe4_note("%s", trial_name);

    if (moe4_fuzz_skips(&job->devices, &trial->spec)) {
        *finding = (moe4_fuzz_finding){0};
        report_verdict(job, (moe4_check){name, MOE4_SKIPPED, .message = MOE4_LACKS_FP8});
        return MOE4_OK;
    }

    double start = moe4_seconds();
    MOE4_TRY(
        moe4_in_context(name, once ? moe4_fuzz_check_once(&job->worker, trial, once->taps, finding)
                                   : moe4_fuzz_check_trial(&job->worker, trial, finding)));
    job->compared_any |= moe4_trial_has_outputs(trial);
    bool failed = finding->kind != MOE4_FOUND_NOTHING;
    report_verdict(job, (moe4_check){name, failed ? MOE4_FAILED : MOE4_PASSED,
                                     failed ? finding->text : NULL, moe4_seconds() - start,
                                     json_pack("{so}", "trial", moe4_trial_to_json(trial))});
    return MOE4_OK;
}

static moe4_status run_key(moe4_fuzz_job *job) {
    moe4_fuzz_failure attempt = {.drawn = moe4_fuzz_draw(job->request->key)};
    MOE4_TRY(run_trial(job, NULL, &attempt.drawn.trial, NULL, &attempt.finding));
    moe4_fuzz_report_failures(job, &attempt, attempt.finding.kind != MOE4_FOUND_NOTHING);
    return MOE4_OK;
}

static moe4_status replay_file(moe4_fuzz_job *job, const char *path) {
    moe4_trial trial;
    moe4_fuzz_finding finding;
    MOE4_TRY(moe4_trial_load(path, &trial));
    return run_trial(job, path, &trial, NULL, &finding);
}

static int is_saved_case(const struct dirent *entry) {
    return fnmatch("*.json", entry->d_name, FNM_PERIOD) == 0;
}

static moe4_status run_replay(moe4_fuzz_job *job) {
    const char *path = job->request->replay;
    struct dirent **entries;
    int count = scandir(path, &entries, is_saved_case, alphasort);
    if (count < 0 && errno == ENOTDIR)
        return replay_file(job, path);
    if (count < 0)
        return MOE4_FAIL(MOE4_ERROR_IO, "%s: %s", path, strerror(errno));

    moe4_status status = MOE4_OK;
    if (count == 0)
        status = MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s: the folder has no .json file", path);
    for (int i = 0; i < count; i++) {
        moe4_path file;
        if (status == MOE4_OK)
            status = moe4_join_path(path, entries[i]->d_name, &file);
        if (status == MOE4_OK)
            status = replay_file(job, file.text);
        free(entries[i]);
    }
    free((void *)entries);
    return status;
}

/* A GPU runs Hopper's kernels or the portable ones, and answers for that set alone. */
static void report_kernels(moe4_fuzz_job *job) {
    bool ran_portable = false;
    for (int kernel = 0; kernel < moe4_kernel_count(); kernel++)
        ran_portable |= moe4_kernel_is_portable(kernel) && moe4_kernel_launches(kernel) > 0;
    for (int kernel = 0; kernel < moe4_kernel_count(); kernel++) {
        if (moe4_kernel_is_portable(kernel) != ran_portable)
            continue;
        const char *name = MOE4_TEXT("kernel/%s", moe4_kernel_name(kernel)).text;
        json_int_t launches = (json_int_t)moe4_kernel_launches(kernel);
        moe4_check check = {name, MOE4_PASSED, .details = json_pack("{sI}", "launches", launches)};
        if (launches == 0) {
            bool is_exempt =
                moe4_matches(moe4_kernel_name(kernel), "read portable_read pack portable_pack");
            check.verdict = is_exempt ? MOE4_SKIPPED : MOE4_FAILED;
            check.message = is_exempt ? "no operator uses it" : "never launched";
        }
        report_verdict(job, check);
    }
}

static moe4_status run_sample(moe4_fuzz_job *job) {
    job->worker.memory = MOE4_MEMORY_EXACT;
    for (int i = 0; moe4_fuzz_sample(i); i++) {
        const moe4_sample_call *call = moe4_fuzz_sample(i);
        moe4_fuzz_finding finding;
        MOE4_TRY(run_trial(job, NULL, &call->trial, call, &finding));
        if (finding.is_lasting)
            return MOE4_OK;
    }
    if (job->devices.gpu && job->devices.gpu->is_gpu)
        report_kernels(job);
    else
        report_verdict(job, (moe4_check){"kernels", MOE4_SKIPPED, .message = "no GPU"});
    return MOE4_OK;
}

static void introduce(moe4_fuzz_job *job) {
    const moe4_trial any = {0};
    const moe4_fuzz_devices *devices = &job->devices;
    moe4_profile profile = moe4_fuzz_profile(devices, &any);
    const char *subject = devices->subjects[profile]->name;
    const char *oracle = devices->oracles[profile]->name;
    moe4_report_set_device(&job->report, devices->subjects[profile]);
    if (!devices->gpu)
        moe4_report_set(&job->report, "profile", json_string("all"));
    moe4_report_set(&job->report, "oracle", moe4_json_text(oracle));
    if (devices->gpu)
        moe4_say(job->text, "Comparing %s with the oracle, %s.", subject, oracle);
    else if (moe4_fuzz_check_applies(devices, &any, MOE4_FUZZ_ORACLE))
        moe4_say(job->text,
                 "No GPU is tested: comparing the vector oracle, %s%s, with the plain one.",
                 subject, devices->narrower[profile] ? " and CPU (avx2)" : "");
    else
        moe4_say(job->text, "No GPU is tested, and this processor has no vector oracle: checking "
                            "only that the plain one agrees with itself.");
    if (devices->lacks_fp8)
        moe4_say(job->text, "Cases with E4M3 inputs are skipped: " MOE4_LACKS_FP8 ".");
}

static moe4_status run_mode(moe4_fuzz_job *job, moe4_device *gpu, FILE *out) {
    static moe4_status (*const modes[])(moe4_fuzz_job *) = {
        [MOE4_FUZZ_CAMPAIGN] = run_campaign,
        [MOE4_FUZZ_KEY] = run_key,
        [MOE4_FUZZ_REPLAY] = run_replay,
        [MOE4_FUZZ_SAMPLE] = run_sample,
    };
    const moe4_fuzz_request *request = job->request;
    MOE4_TRY(moe4_fuzz_devices_open(gpu, &job->devices));
    introduce(job);
    MOE4_TRY(modes[request->mode](job));
    if (job->devices.lacks_fp8 && !job->report.counts[MOE4_PASSED] &&
        !job->report.counts[MOE4_FAILED])
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "nothing was compared: " MOE4_LACKS_FP8);
    if (moe4_report_ok(&job->report) && !job->compared_any)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "nothing was compared: no case had a token");
    if (request->json)
        return moe4_report_print_json(&job->report, out);
    if (request->mode == MOE4_FUZZ_REPLAY || request->mode == MOE4_FUZZ_SAMPLE)
        moe4_report_print_summary(&job->report, out);
    return MOE4_OK;
}

int moe4_fuzz_execute(const moe4_fuzz_request *request, moe4_device *gpu, FILE *out) {
    moe4_fuzz_job job = {request, .report.command = "fuzz", .text = request->json ? NULL : out};
    job.worker.devices = &job.devices;
    moe4_status status = run_mode(&job, gpu, out);
    int code = moe4_report_finish(&job.report, status, false, request->junit);
    moe4_fuzz_worker_release(&job.worker);
    moe4_fuzz_devices_close(&job.devices);
    return code;
}
