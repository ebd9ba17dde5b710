/* `moe4 golden`, with the CPU device recording in the GPU's place. */
#include "tests/fuzz/faulty_device.h"
#include "tests/golden/support.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define WHOLE "forward/w4a16/nvfp4+bf16/silu/bias/T5,k2,E4,H32,I16/uniform/ordinary/seed1"
#define DIGESTS "forward/w4a16/nvfp4+nvfp4/silu/T33,k2,E4,H16,I16/uniform/ordinary/seed1"

static const char *record_two(void) {
    const char *folder = test_format("%s/set", test_folder());
    CHECK(moe4_report_ok(test_record_goldens(test_cpu(), folder, WHOLE)));
    CHECK(moe4_report_ok(test_record_goldens(test_cpu(), folder, DIGESTS)));
    return folder;
}

static const char *index_of(const char *folder) {
    return test_read_file(test_format("%s/" MOE4_GOLDEN_INDEX, folder), NULL);
}

static moe4_report *check_on(moe4_device *device, const char *folder, const char *only) {
    moe4_golden_job job = {.folder = folder, .only = only, .oracle = {.size = sizeof job.oracle}};
    moe4_report *report = test_new_report();
    CHECK_OK(moe4_golden_check(device, &job, report));
    return report;
}

/* Puts a golden whose u and y are not what any device computes in place of the true one. */
static void forge(const char *folder, const char *name) {
    moe4_golden_set set;
    CHECK_OK(moe4_golden_set_load(folder, &set));
    moe4_golden_source source = moe4_golden_find(&set, name)->source;
    source.name = name;
    const moe4_case *c = test_seeded_case(source.spec);
    moe4_result *result = test_oracle_result(c);
    ((uint16_t *)result->outputs[MOE4_LAYER_U])[17] ^= 1;
    ((uint16_t *)result->outputs[MOE4_LAYER_Y])[0] ^= 1;
    CHECK_OK(moe4_golden_set_put(&set, &source, test_cpu(), c, result));
    CHECK_OK(moe4_golden_set_save(&set, folder));
    moe4_golden_set_free(&set);
}

TEST(golden_command, checks_and_lists_what_was_recorded) {
    const char *folder = record_two();
    test_hide_gpu();
    test_output out = RUN_MOE4("golden", "check", "--set", folder, "--path=plain", "--threads=1");
    CHECK_EXIT(out, 0);
    CHECK_CONTAINS(out.out, "The oracle, CPU (plain), against the goldens recorded on CPU");
    CHECK_CONTAINS(out.out, "OK: no bit differs (2 passed)");

    out = RUN_MOE4("golden", "list", "--set", folder);
    CHECK_EXIT(out, 0);
    CHECK_CONTAINS(out.out, "tensors\n" DIGESTS "\tsm90\tCPU");
    out = RUN_MOE4("golden", "list", "--set", folder, "--only", "T33", "--json");
    CHECK_EQUAL(json_array_size(json_object_get(test_parse_json(out.out), "goldens")), 1);
}

TEST(golden_command, skips_e4m3_inputs_on_a_device_that_lacks_them) {
    const char *folder = test_format("%s/set", test_folder()), *only = "mlp/w";
    moe4_device *device = test_device_without_fp8();
    moe4_report *report = test_record_goldens(device, folder, only);
    size_t others = report->counts[MOE4_PASSED];
    CHECK_EQUAL(report->counts[MOE4_SKIPPED], 2);
    CHECK_EQUAL(test_record_goldens(test_cpu(), folder, only)->counts[MOE4_PASSED], others + 2);
    report = check_on(device, folder, only);
    CHECK(moe4_report_ok(report));
    CHECK_EQUAL(report->counts[MOE4_PASSED], others);
    CHECK_EQUAL(report->counts[MOE4_SKIPPED], 2);
    CHECK(!moe4_report_ok(check_on(device, folder, "mlp/w8a8")));
}

TEST(golden_command, a_failure_names_the_case_and_the_first_stage) {
    const char *folder = record_two(), *junit = test_format("%s/out.xml", folder);
    forge(folder, WHOLE);
    forge(folder, DIGESTS);
    test_output out =
        RUN_MOE4("golden", "check", "--set", folder, "--device=cpu", "--junit", junit);
    CHECK_EXIT(out, 1);
    CHECK_CONTAINS(out.out,
                   "FAILED " WHOLE
                   ": first differs at stage u: 1 of 160 values differ, first at [0, 1, 1]");
    CHECK_CONTAINS(out.out, "FAILED " DIGESTS ": first differs at stage u: expected the digest");
    CHECK_CONTAINS(test_read_file(junit, NULL), "tests=\"2\" failures=\"2\"");

    out = RUN_MOE4("golden", "check", "--set", folder, "--device=cpu", "--json");
    CHECK_EXIT(out, 1);
    const json_t *check = json_array_get(json_object_get(test_parse_json(out.out), "checks"), 1);
    CHECK_TEXT(json_string_value(json_object_get(check, "differing_stage")), "u");
}

TEST(golden_command, a_device_is_checked_in_every_schedule) {
    const char *folder = record_two();
    CHECK(moe4_report_ok(check_on(test_device_with_fault(test_no_fault, 64), folder, NULL)));
    moe4_device *device = test_device_with_fault(test_fault_in_prefill_h, 0);
    CHECK_CONTAINS(test_first_failure(check_on(device, folder, NULL)),
                   WHOLE ": prefill schedule: first differs at stage h");
}

TEST(golden_command, the_built_in_set_must_have_every_row) {
    const char *root = test_folder(), *folder = test_format("%s/golden/data", root);
    test_setenv("MOE4_ROOT", root);
    test_output out = RUN_MOE4("golden", "check", "--device=cpu");
    CHECK_EXIT(out, 2);
    CHECK_CONTAINS(out.err, "golden/data/goldens.json");

    CHECK_EQUAL(mkdir(test_format("%s/golden", root), 0777), 0);
    test_record_goldens(test_cpu(), folder, WHOLE);
    CHECK_EXIT(RUN_MOE4("golden", "check", "--device=cpu", "--only", WHOLE), 0);
    out = RUN_MOE4("golden", "check", "--device=cpu");
    CHECK_EXIT(out, 1);
    CHECK_CONTAINS(out.out, DIGESTS ": the tables call for this golden, but the set lacks it");
}

TEST(golden_command, recording_needs_a_gpu) {
    const char *folder = test_format("%s/set", test_folder());
    test_hide_gpu();
    test_output out = RUN_MOE4("golden", "record", "--set", folder);
    CHECK_EXIT(out, 3);
    CHECK_CONTAINS(out.err, "GPU");
    CHECK(!test_exists(folder));
    CHECK_EXIT(RUN_MOE4("golden", "check", "--set", record_two(), "--device=gpu"), 3);
}

TEST(golden_command, nothing_is_recorded_unless_all_runs_agree) {
    const char *folder = test_format("%s/set", test_folder());
    const moe4_report *report = test_record_goldens(
        test_device_with_fault(test_fault_in_prefill_h, 0), folder, "T5,k2,E4,H32");
    CHECK_CONTAINS(test_first_failure(report), "prefill schedule, against the oracle: h");
    CHECK(report->counts[MOE4_PASSED] > 0);
    CHECK(!test_exists(folder));
}

TEST(golden_command, a_golden_that_differs_is_replaced_only_on_request) {
    const char *folder = record_two(), *sound = index_of(folder);
    CHECK(moe4_report_ok(test_record_goldens(test_cpu(), folder, WHOLE)));
    CHECK_TEXT(index_of(folder), sound);

    forge(folder, WHOLE);
    const char *forged = index_of(folder);
    CHECK_CONTAINS(test_first_failure(test_record_goldens(test_cpu(), folder, WHOLE)),
                   "only --replace replaces: first differs at stage u");
    CHECK_TEXT(index_of(folder), forged);

    moe4_golden_job job = {
        .folder = folder, .only = WHOLE, .oracle = {.size = sizeof job.oracle}, .replace = true};
    CHECK_OK(moe4_golden_record(test_cpu(), &job, test_new_report()));
    CHECK_TEXT(index_of(folder), sound);
    CHECK(moe4_report_ok(check_on(NULL, folder, NULL)));

    test_write_file(test_format("%s/" MOE4_GOLDEN_INDEX, folder), "{}", 2);
    CHECK_FAILS(moe4_golden_record(test_cpu(), &job, test_new_report()), MOE4_ERROR_FILE,
                "not a set of goldens");
    CHECK_TEXT(index_of(folder), "{}");
}

static void return_to_folder(void *descriptor) {
    if (fchdir(*(int *)descriptor) == 0)
        close(*(int *)descriptor);
}

/* Records a copy of the real layer, from inside the copy and by relative paths. */
static void record_own_files(const char *project) {
    int *previous = test_alloc(sizeof *previous);
    CHECK_EXIT(RUN("cp", "-r", test_project_path("tests/data/granite"), project), 0);
    *previous = open(".", O_RDONLY);
    test_defer(return_to_folder, previous);
    CHECK_EQUAL(chdir(project), 0);
    moe4_golden_job job = {.folder = "goldens",
                           .checkpoint = "checkpoint/",
                           .input = "input.safetensors",
                           .layer = "all",
                           .oracle = {.size = sizeof job.oracle},
                           .whole = true};
    moe4_report *report = test_new_report();
    CHECK_OK(moe4_golden_record(test_cpu(), &job, report));
    CHECK_EQUAL(fchdir(*previous), 0);
    CHECK_EQUAL(report->counts[MOE4_PASSED], 1);
}

static void flip_a_bit_of(const char *path, const char *name) {
    size_t bytes;
    char *data = test_read_file(path, &bytes);
    moe4_safetensors *file;
    const moe4_tensor *tensor = NULL;
    CHECK_OK(moe4_safetensors_parse(path, data, bytes, &file));
    for (size_t i = 0; i < moe4_safetensors_count(file) && !tensor; i++)
        if (strstr(moe4_safetensors_at(file, i)->name, name))
            tensor = moe4_safetensors_at(file, i);
    CHECK(tensor);
    data[(const char *)tensor->data - data] ^= 1;
    moe4_safetensors_close(file);
    test_write_file(path, data, bytes);
}

TEST(golden_command, own_goldens_move_with_their_files_and_notice_changes) {
    const char *before = test_format("%s/before", test_folder());
    const char *project = test_format("%s/after", test_folder());
    const char *folder = test_format("%s/goldens", project);
    record_own_files(before);
    CHECK_EQUAL(rename(before, project), 0);
    CHECK_CONTAINS(index_of(folder), "\"checkpoint\":\"../checkpoint\"");
    CHECK_EXIT(RUN_MOE4("golden", "check", "--set", folder, "--device=cpu"), 0);

    flip_a_bit_of(test_format("%s/input.safetensors", project), "weights");
    CHECK_TEXT(test_first_failure(check_on(NULL, folder, NULL)),
               "checkpoint/layer12/w4a16/input.safetensors: the input has changed since the "
               "recording: the tensor weights differs");
    flip_a_bit_of(test_format("%s/checkpoint/model.safetensors", project), "up_proj.weight");
    CHECK_CONTAINS(test_first_failure(check_on(NULL, folder, NULL)),
                   "the checkpoint has changed since the recording: its up weights differ");
    CHECK_EXIT(RUN_MOE4("golden", "check", test_project_path("tests/data/granite/checkpoint"),
                        "--input", test_project_path("tests/data/granite/input.safetensors"),
                        "--set", folder, "--device=cpu"),
               0);

    CHECK_EQUAL(remove(test_format("%s/input.safetensors", project)), 0);
    test_output out = RUN_MOE4("golden", "check", "--set", folder, "--device=cpu");
    CHECK_EXIT(out, 2);
    CHECK_CONTAINS(out.err, "../input.safetensors");
}

TEST(golden_command, an_input_without_routes_records_the_whole_block) {
    const char *project = test_format("%s/project", test_folder());
    CHECK_EXIT(RUN("cp", "-r", test_project_path("tests/data/families/qwen3_next"), project), 0);
    moe4_golden_job job = {.folder = test_format("%s/goldens", project),
                           .checkpoint = test_format("%s/checkpoint", project),
                           .input = test_format("%s/input.safetensors", project),
                           .oracle = {.size = sizeof job.oracle},
                           .whole = true};
    CHECK_OK(moe4_golden_record(test_cpu(), &job, test_new_report()));
    CHECK_CONTAINS(index_of(job.folder), "\"operator\":\"block\"");
    CHECK_EXIT(RUN_MOE4("golden", "check", "--set", job.folder, "--device=cpu"), 0);
    flip_a_bit_of(test_format("%s/model.safetensors", job.checkpoint), "mlp.gate.weight");
    CHECK_CONTAINS(test_first_failure(check_on(NULL, job.folder, NULL)), "its router weights");
}

TEST(golden_command, bad_usage_is_refused) {
    const char *folder = record_two();
    CHECK_EXIT(RUN_MOE4("golden"), 2);
    CHECK_EXIT(RUN_MOE4("golden", "erase"), 2);
    CHECK_EXIT(RUN_MOE4("golden", "record"), 2);
    CHECK_EXIT(RUN_MOE4("golden", "record", "model", "--set", folder), 2);
    CHECK_EXIT(RUN_MOE4("golden", "record", "--layer=1", "--set", folder), 2);
    CHECK_EXIT(RUN_MOE4("golden", "check", "model"), 2);
    CHECK_EXIT(RUN_MOE4("golden", "check", "--set", folder, "--path=sse"), 2);
    CHECK_EXIT(RUN_MOE4("golden", "check", "--set", folder, "--path=plain", "--device=gpu"), 2);
    CHECK_EXIT(RUN_MOE4("golden", "check", "--set", folder, "--only=none", "--device=cpu"), 2);
    CHECK_EXIT(RUN_MOE4("golden", "check", "model", "--set", folder, "--device=cpu"), 2);
    CHECK_EXIT(RUN_MOE4("golden", "list", "--set", folder, "--only=none"), 2);
    CHECK_CONTAINS(RUN_MOE4("golden", "--help").out, "Example");
    CHECK_CONTAINS(RUN_MOE4("golden", "record", "--help").out, "--replace");
}
