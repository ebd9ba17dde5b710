/* `moe4 golden record` */
#include "cli/golden/golden.h"
#include "golden/cases/catalog.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct recorder {
    const moe4_golden_job *job;
    moe4_report *report;
    moe4_golden_set set;
    moe4_runner device;
    moe4_runner oracle;
    size_t total; /* the cases to record */
    size_t added, replaced, unchanged;
    bool lacks_fp8;
} recorder;

/* `match` says why the set's golden stays although it differs, if it does. */
static moe4_status store(recorder *r, const moe4_golden_source *source, const moe4_case *c,
                         const moe4_result *result, moe4_match *match) {
    const moe4_golden *old = moe4_golden_find(&r->set, source->name);
    if (old) {
        MOE4_TRY(moe4_match_inputs(old, c, match));
        if (!match->failure[0])
            moe4_match_result(&r->set, old, result, "", match);
        if (match->failure[0] && !r->job->replace)
            return MOE4_OK;
        if (!match->failure[0] && (old->source.whole || !source->whole) &&
            (old->source.like || !source->like)) {
            r->unchanged++;
            return MOE4_OK;
        }
        *match = (moe4_match){0};
    }
    r->replaced += old != NULL;
    r->added += old == NULL;
    return moe4_golden_set_put(&r->set, source, r->device.device, c, result);
}

static moe4_status record_case(recorder *r, const moe4_golden_source *source, const moe4_case *c,
                               moe4_crosscheck *crosscheck) {
    double start = moe4_seconds();
    moe4_match match = {0};
    char refusal[2 * MOE4_FAILURE_SIZE];
    MOE4_TRY(moe4_runner_load(&r->oracle, c));
    if (source->checkpoint) {
        MOE4_TRY(moe4_check_router_input(r->oracle.layer, c));
        moe4_report_skipped_routes(r->report, r->job->text, source->name, c);
    }
    MOE4_TRY(moe4_runner_load(&r->device, c));
    MOE4_TRY(moe4_crosscheck_run(&r->device, &r->oracle, c, MOE4_EVERY_SCHEDULE, MOE4_MAX_TOKENS,
                                 crosscheck));
    const char *failure = moe4_crosscheck_failure(crosscheck);
    if (!failure && source->checkpoint && !moe4_experts_had_effect(&crosscheck->first))
        return moe4_nothing_compared();
    if (!failure)
        MOE4_TRY(store(r, source, c, &crosscheck->first, &match));
    if (match.failure[0]) {
        snprintf(refusal, sizeof refusal,
                 "the set has another golden of this name, which only --replace replaces: %s",
                 match.failure);
        failure = refusal;
    }
    moe4_golden_report(r->job, r->report,
                       moe4_check_of(source->name, failure, moe4_seconds() - start, NULL));
    return MOE4_OK;
}

static moe4_status record_source(void *context, const moe4_golden_source *source) {
    recorder *r = context;
    size_t done = json_array_size(r->report->checks);
    moe4_golden_case loaded;
    moe4_crosscheck crosscheck = {0};
    if (!moe4_golden_selected(r->job, source->name) ||
        moe4_golden_skips(r->job, r->report, r->lacks_fp8 && !source->checkpoint, source))
        return MOE4_OK;
    moe4_progress((double)done / (double)r->total, "%zu of %zu goldens", done, r->total);
    moe4_status status = moe4_golden_case_load(r->job, source, &loaded);
    moe4_golden_source settled = *source;
    settled.spec.op = loaded.c.op; /* which an input file decides */
    if (status == MOE4_OK)
        status = moe4_in_context(source->name, record_case(r, &settled, &loaded.c, &crosscheck));
    moe4_crosscheck_free(&crosscheck);
    moe4_golden_case_free(&loaded);
    return status;
}

static moe4_status count_seeded(void *context, const moe4_golden_source *source) {
    recorder *r = context;
    r->total += moe4_golden_selected(r->job, source->name);
    return MOE4_OK;
}

static moe4_path last_name(const char *path) {
    moe4_path copy, name;
    snprintf(copy.text, sizeof copy.text, "%s", path);
    snprintf(name.text, sizeof name.text, "%s", basename(copy.text));
    return name;
}

static moe4_status record_layers(recorder *r, const moe4_checkpoint *opened) {
    const moe4_golden_job *job = r->job;
    moe4_path checkpoint, input;
    moe4_checkpoint_info info;
    int32_t one;
    MOE4_TRY(moe4_choose_layers(opened, job->layer, &one, &info));
    MOE4_TRY(moe4_golden_stored_path(job->folder, job->checkpoint, &checkpoint));
    MOE4_TRY(moe4_golden_stored_path(job->folder, job->input, &input));

    r->total = (size_t)info.layer_count;
    for (int32_t i = 0; i < info.layer_count; i++) {
        char name[4 * PATH_MAX];
        moe4_golden_source source = {.name = name,
                                     .spec = {.variant = job->variant},
                                     .checkpoint = checkpoint.text,
                                     .like = job->like,
                                     .layer = info.layers[i],
                                     .input = input.text,
                                     .whole = job->whole};
        snprintf(name, sizeof name, "%s/layer%d/%s/%s",
                 job->name ? job->name : last_name(job->checkpoint).text, source.layer,
                 moe4_spec_variant(&source.spec)->name, last_name(job->input).text);
        MOE4_TRY(record_source(r, &source));
    }
    return MOE4_OK;
}

static moe4_status record_all(recorder *r) {
    if (!r->job->checkpoint) {
        MOE4_TRY(moe4_catalog_walk(count_seeded, r));
        return moe4_catalog_walk(record_source, r);
    }
    moe4_checkpoint *checkpoint;
    MOE4_TRY(moe4_checkpoint_open_like(r->job->checkpoint, r->job->like, &checkpoint));
    moe4_output_note_checkpoint(checkpoint);
    moe4_status status = record_layers(r, checkpoint);
    moe4_checkpoint_close(checkpoint);
    return status;
}

static void report_outcome(const recorder *r, bool ok) {
    moe4_report_set(r->report, "added", json_integer(ok ? (json_int_t)r->added : 0));
    moe4_report_set(r->report, "replaced", json_integer(ok ? (json_int_t)r->replaced : 0));
    if (ok)
        moe4_say(r->job->text, "%s: %zu added, %zu replaced and %zu unchanged, from %s",
                 r->job->folder, r->added, r->replaced, r->unchanged, r->device.device->name);
    else
        moe4_say(r->job->text, "%s: nothing was written", r->job->folder);
}

static moe4_status record_set(recorder *r) {
    const moe4_golden_job *job = r->job;
    moe4_path index;
    MOE4_TRY(moe4_open_oracle(job->oracle, r->device.device->profile, &r->oracle.device));
    MOE4_TRY(moe4_golden_set_check_folder(job->folder));
    MOE4_TRY(moe4_join_path(job->folder, MOE4_GOLDEN_INDEX, &index));
    if (moe4_path_exists(index.text))
        MOE4_TRY(moe4_golden_set_load(job->folder, &r->set));

    moe4_report_set_device(r->report, r->device.device);
    MOE4_TRY(record_all(r));
    if (!r->report->checks)
        return moe4_golden_none_selected(job);
    bool ok = moe4_report_ok(r->report);
    if (ok && r->added + r->replaced > 0)
        MOE4_TRY(moe4_golden_set_save(&r->set, job->folder));
    report_outcome(r, ok);
    return MOE4_OK;
}

moe4_status moe4_golden_record(moe4_device *device, const moe4_golden_job *job,
                               moe4_report *report) {
    moe4_path target;
    MOE4_TRY(moe4_follow_links(job->folder, &target));
    bool created = mkdir(target.text, 0777) == 0;
    int folder = created || errno == EEXIST ? open(job->folder, O_RDONLY | O_DIRECTORY) : -1;
    if (folder < 0)
        return MOE4_FAIL(MOE4_ERROR_IO, "%s: %s", job->folder, strerror(errno));
    /* So that two recordings do not lose each other's goldens. Some file systems have no locks. */
    (void)flock(folder, LOCK_EX);

    recorder r = {.job = job, .report = report, .device = {.device = device}};
    r.lacks_fp8 = moe4_device_lacks_fp8(device);
    moe4_status status = record_set(&r);
    moe4_runner_release(&r.device);
    moe4_runner_release(&r.oracle);
    moe4_device_close(r.oracle.device);
    moe4_golden_set_free(&r.set);
    if (created)
        (void)rmdir(target.text); /* which succeeds only if nothing was written */
    close(folder);
    return status;
}
