/* No failure and no --force may cost the user a file that is not the old result. */
#include "common/quantize/folder.h"

#include "tests/common/quantize/support.h"

#include <sys/stat.h>
#include <unistd.h>

/* Its output exists, with a file that only the old one has. */
static test_job *job_done_once(void) {
    test_job *job = test_job_new("modelopt");
    test_model_write(job->model);
    test_model_write_text(job->model, "tokenizer.json", "{}");
    CHECK_OK(test_job_run(job));
    test_write_file(test_job_path(job, "old"), "", 0);
    job->request.force = true;
    return job;
}

static void check_only_output(const test_job *job, bool is_old) {
    CHECK_TEXT(test_list_folder(job->parent), "out ");
    CHECK(test_exists(test_job_path(job, "config.json")));
    CHECK_EQUAL(test_exists(test_job_path(job, "old")), is_old);
}

static void check_refused_output(test_job *job, const char *output, moe4_status status,
                                 const char *message) {
    const char *usual = job->request.output;
    job->request.output = output;
    CHECK_FAILS(test_job_run(job), status, message);
    job->request.output = usual;
    check_only_output(job, true);
}

TEST(quantize_folder, is_replaced_only_by_force) {
    test_job *job = job_done_once();
    job->request.force = false;
    check_refused_output(job, job->request.output, MOE4_ERROR_ARGUMENT, "--force replaces it");
    job->request.force = true;
    CHECK(chmod(job->request.output, 0710) == 0);
    CHECK_OK(test_job_run(job));
    check_only_output(job, false);
    struct stat status;
    CHECK(stat(job->request.output, &status) == 0 && (status.st_mode & 0777) == 0710);
}

TEST(quantize_folder, survives_a_stop_at_every_point) {
    test_job *job = job_done_once();
    int stops = 0;
    for (job->calls_left = 0; test_job_run(job) != MOE4_OK; job->calls_left = ++stops) {
        CHECK_CONTAINS(moe4_last_error(), "out was not written: stopped");
        check_only_output(job, true);
    }
    CHECK(stops > 12);
    check_only_output(job, false);
}

TEST(quantize_folder, never_costs_the_input) {
    test_job *job = job_done_once();
    const char *input = job->request.input, *link = test_format("%s/link", test_folder());
    CHECK(symlink(input, link) == 0);
    const char *const outputs[] = {input, link, test_format("%s/./", input),
                                   test_format("%s/new", link), test_format("%s/..", input)};
    for (size_t i = 0; i < MOE4_COUNT_OF(outputs); i++)
        check_refused_output(job, outputs[i], MOE4_ERROR_ARGUMENT, "must not be the input");
    CHECK_TEXT(test_list_folder(input), "config.json model.safetensors tokenizer.json ");

    CHECK(mkdir(test_model_path(job->model, "more"), 0700) == 0);
    CHECK(symlink(test_job_path(job, "old"), test_model_path(job->model, "more/link")) == 0);
    check_refused_output(job, job->request.output, MOE4_ERROR_ARGUMENT, "more/link links into it");
}

TEST(quantize_folder, never_costs_what_is_no_checkpoint) {
    test_job *job = job_done_once();
    const char *folder = test_folder(), *file = test_format("%s/config.json", folder);
    test_write_file(file, "{}", 2);
    check_refused_output(job, file, MOE4_ERROR_ARGUMENT, "is not a folder");
    check_refused_output(job, folder, MOE4_ERROR_ARGUMENT, "is not a checkpoint");
    CHECK(rename(file, test_format("%s/a.safetensors", folder)) == 0);
    check_refused_output(job, folder, MOE4_ERROR_ARGUMENT, "is not a checkpoint");
    CHECK_TEXT(test_list_folder(folder), "a.safetensors ");

    CHECK(mkdir(test_job_path(job, "notes"), 0700) == 0);
    check_refused_output(job, job->request.output, MOE4_ERROR_ARGUMENT, "the folder 'notes'");
    CHECK(mkdir(test_model_path(job->model, "notes"), 0700) == 0);
    CHECK(mkdir(test_model_path(job->model, ".git"), 0700) == 0);
    CHECK(mkdir(test_job_path(job, ".git"), 0700) == 0);
    check_refused_output(job, job->request.output, MOE4_ERROR_ARGUMENT, "the folder '.git'");

    CHECK(rmdir(test_job_path(job, ".git")) == 0);
    CHECK(symlink(folder, test_job_path(job, "link")) == 0);
    CHECK_OK(test_job_run(job));
    CHECK_TEXT(test_list_folder(folder), "a.safetensors ");
}

TEST(quantize_folder, needs_a_parent) {
    test_job *job = job_done_once();
    check_refused_output(job, test_job_path(job, "a/b"), MOE4_ERROR_IO, "a/b: cannot create");
    check_refused_output(job, test_job_path(job, "old/b"), MOE4_ERROR_IO, "Not a directory");
    check_refused_output(job, "", MOE4_ERROR_IO, "cannot create");
}

TEST(quantize_folder, may_be_empty_or_a_link_or_end_in_a_slash) {
    test_job *job = test_job_new("mlx");
    test_model_write(job->model);
    const char *empty = test_format("%s/empty", job->parent);
    CHECK(mkdir(empty, 0700) == 0 && symlink("empty", job->request.output) == 0);
    const char *stale = test_format(".moe4-%ld-0.tmp", (long)getpid());
    CHECK(mkdir(test_format("%s/%s", job->parent, stale), 0700) == 0);
    CHECK_OK(test_job_run(job));
    CHECK(test_exists(test_format("%s/config.json", empty)));
    job->request.output = test_format("%s/new//", job->parent);
    CHECK_OK(test_job_run(job));
    CHECK_TEXT(test_list_folder(job->parent), test_format("%s empty new out ", stale));
}

TEST(quantize_folder, is_checked_again_at_the_end) {
    const char *parent = test_folder(), *path = test_format("%s/out", parent);
    moe4_output_folder folder;
    CHECK_OK(moe4_output_folder_begin(path, test_folder(), true, &folder));
    CHECK(mkdir(path, 0700) == 0);
    test_write_file(test_format("%s/thesis", path), "", 0);
    CHECK_FAILS(moe4_output_folder_end(&folder, MOE4_OK), MOE4_ERROR_ARGUMENT, "not a checkpoint");
    CHECK_TEXT(test_list_folder(parent), "out ");
    CHECK_TEXT(test_list_folder(path), "thesis ");
}

/* With nothing to exchange, it takes the way of file systems that cannot. */
TEST(quantize_folder, comes_back_if_the_new_one_cannot_take_its_place) {
    test_job *job = job_done_once();
    moe4_output_folder folder;
    CHECK_OK(moe4_output_folder_begin(job->request.output, job->request.input, true, &folder));
    CHECK_OK(moe4_join_path(job->parent, "gone", &folder.temporary));
    CHECK(rmdir(test_format("%s/.moe4-%ld-0.tmp", job->parent, (long)getpid())) == 0);
    CHECK_FAILS(moe4_output_folder_end(&folder, MOE4_OK), MOE4_ERROR_IO, "cannot replace");
    check_only_output(job, true);
}
