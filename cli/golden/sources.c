/* Finds sets of goldens, and the cases that they name. */
#include "cli/golden/golden.h"

#include <errno.h>
#include <stdlib.h>

moe4_status moe4_golden_open(const moe4_golden_job *job, moe4_golden_set *set) {
    const char *root = getenv("MOE4_ROOT");
    moe4_path folder;
    *set = (moe4_golden_set){0};
    if (job->folder)
        return moe4_golden_set_load(job->folder, set);
    if (!root || !root[0])
        return moe4_golden_set_builtin(set);
    MOE4_TRY(moe4_join_path(root, "golden/data", &folder));
    return moe4_golden_set_load(folder.text, set);
}

bool moe4_golden_selected(const moe4_golden_job *job, const char *name) {
    return !job->only || strstr(name, job->only);
}

moe4_status moe4_golden_none_selected(const moe4_golden_job *job) {
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "no golden's name contains '%s'", job->only);
}

void moe4_golden_report(const moe4_golden_job *job, moe4_report *report, moe4_check check) {
    if (check.verdict != MOE4_PASSED)
        moe4_say(job->text, "%s %s: %s", check.verdict == MOE4_FAILED ? "FAILED" : "skipped",
                 check.name, check.message);
    moe4_report_add(report, check);
}

bool moe4_golden_skips(const moe4_golden_job *job, moe4_report *report, bool lacks_fp8,
                       const moe4_golden_source *source) {
    if (!lacks_fp8 || !moe4_spec_needs_fp8(&source->spec))
        return false;
    moe4_golden_report(job, report,
                       (moe4_check){source->name, MOE4_SKIPPED, .message = MOE4_LACKS_FP8});
    return true;
}

static moe4_status resolve(const char *path, moe4_path *real) {
    if (!realpath(path, real->text))
        return MOE4_FAIL(MOE4_ERROR_IO, "%s: %s", path, strerror(errno));
    return MOE4_OK;
}

/* The last name stays as it is: a link there is the user's way to find the file. */
static moe4_status resolve_parent(const char *path, moe4_path *real) {
    moe4_path copy, parent;
    MOE4_TRY(moe4_join_path(".", path, &copy));
    size_t end = strlen(copy.text);
    while (copy.text[end - 1] == '/')
        copy.text[--end] = '\0';
    char *slash = strrchr(copy.text, '/');
    if (!slash)
        return resolve(path, real);
    *slash = '\0';
    MOE4_TRY(resolve(copy.text, &parent));
    return moe4_join_path(parent.text, slash + 1, real);
}

moe4_status moe4_golden_stored_path(const char *folder, const char *path, moe4_path *stored) {
    moe4_path from, to, real_folder;
    if (path[0] == '/') {
        snprintf(stored->text, sizeof stored->text, "%s", path);
        return MOE4_OK;
    }
    MOE4_TRY(resolve(folder, &real_folder));
    MOE4_TRY(moe4_join_path(real_folder.text, "", &from));
    MOE4_TRY(resolve_parent(path, &to));

    size_t shared = 0;
    for (size_t i = 0; from.text[i] && from.text[i] == to.text[i]; i++)
        if (from.text[i] == '/')
            shared = i + 1;
    snprintf(stored->text, sizeof stored->text, "%s", to.text + shared);
    for (const char *at = from.text + shared; *at; at++) {
        if (*at == '/') {
            to = *stored;
            MOE4_TRY(moe4_join_path("..", to.text, stored));
        }
    }
    return MOE4_OK;
}

static moe4_status locate(const moe4_golden_job *job, const char *given, const char *stored,
                          moe4_path *path) {
    if (!given && stored[0] != '/' && job->folder)
        return moe4_join_path(job->folder, stored, path);
    snprintf(path->text, sizeof path->text, "%s", given ? given : stored);
    return MOE4_OK;
}

moe4_status moe4_golden_case_load(const moe4_golden_job *job, const moe4_golden_source *source,
                                  moe4_golden_case *loaded) {
    *loaded = (moe4_golden_case){0};
    if (!source->checkpoint)
        return moe4_case_generate(&source->spec, &loaded->c);

    moe4_path path;
    moe4_input in;
    MOE4_TRY(locate(job, job->checkpoint, source->checkpoint, &path));
    MOE4_TRY(moe4_checkpoint_open_like(path.text, job->like ? job->like : source->like,
                                       &loaded->checkpoint));
    MOE4_TRY(locate(job, job->input, source->input, &path));
    MOE4_TRY(moe4_read_layer_input(loaded->checkpoint, source->layer, path.text, &in));
    moe4_status status = moe4_case_from_files(loaded->checkpoint, source->layer,
                                              moe4_spec_variant(&source->spec), &in, &loaded->c);
    moe4_input_free(&in);
    return status;
}

void moe4_golden_case_free(moe4_golden_case *loaded) {
    moe4_case_free(&loaded->c);
    moe4_checkpoint_close(loaded->checkpoint);
    loaded->checkpoint = NULL;
}
