/* The real command, on the base model, whose every d is 1. */
#include "common/numeric/bf16.h"
#include "tests/checkpoint/model.h"
#include "tests/golden/support.h"

#include <math.h>
#include <unistd.h>

#define QWEN_ROUTER "model.layers.3.mlp.gate.weight"

typedef struct job {
    test_model *model;
    test_model *call; /* its model.safetensors is the IN file */
    const char *input, *output_folder, *output;
} job;

/* Each token is all ones, with one route of weight 1: token t's to expert t. */
static job new_job(int64_t tokens) {
    job j = {
        .model = test_model_base(), .call = test_model_empty(), .output_folder = test_folder()};
    j.input = test_model_path(j.call, "model.safetensors");
    j.output = test_format("%s/out.safetensors", j.output_folder);
    float *x = test_model_set(j.call, "x", MOE4_F32, 2, (int64_t[]){tokens, TEST_MODEL_WIDTH}, 0);
    int64_t *ids = test_model_set(j.call, "ids", MOE4_I64, 2, (int64_t[]){tokens, 1}, 0);
    float *weights = test_model_set(j.call, "weights", MOE4_F32, 2, (int64_t[]){tokens, 1}, 0);
    for (int64_t i = 0; i < tokens * TEST_MODEL_WIDTH; i++)
        x[i] = 1;
    for (int64_t token = 0; token < tokens; token++) {
        ids[token] = token;
        weights[token] = 1;
    }
    return j;
}

static job written(job j) {
    test_model_write(j.model);
    test_model_write(j.call);
    return j;
}

#define RUN_JOB(j, ...)                                                                            \
    RUN_MOE4("run", (j).model->folder, "--layer", "3", "--input", (j).input, "--output",           \
             (j).output, __VA_ARGS__)

#define EXPLAIN_JOB(j, ...)                                                                        \
    RUN_MOE4("explain", (j).model->folder, "--layer=3", "--input", (j).input, "--token=0",         \
             "--channel=0", __VA_ARGS__)

static void close_file(void *file) {
    moe4_safetensors_close(file);
}

static const moe4_safetensors *open_output(job j, test_output output) {
    CHECK_EXIT(output, 0);
    moe4_safetensors *file;
    CHECK_OK(moe4_safetensors_open(j.output, &file));
    test_defer(close_file, file);
    return file;
}

static const moe4_safetensors *run_on_cpu(job j) {
    return open_output(j, RUN_JOB(written(j), "--device", "cpu"));
}

/* The value that all of a token's row has. */
static float row_value(const moe4_safetensors *file, const char *name, size_t token) {
    const moe4_tensor *tensor;
    CHECK_OK(moe4_safetensors_require(file, name, &tensor));
    const uint16_t *row = (const uint16_t *)tensor->data + token * TEST_MODEL_WIDTH;
    CHECK_BYTES(row + 1, row, (TEST_MODEL_WIDTH - 1) * sizeof *row);
    return moe4_bf16_to_f32(row[0]);
}

TEST(run, writes_y_and_says_how) {
    test_hide_gpu();
    job j = written(new_job(3));
    test_output output = RUN_JOB(j, "--schedule", "prefill");
    const moe4_safetensors *file = open_output(j, output);
    CHECK_CONTAINS(output.out, "y [3, 64] of layer 3, w4a16 on CPU");
    CHECK_EQUAL(moe4_safetensors_count(file), 1);
    CHECK_OK(moe4_tensor_expect(moe4_safetensors_at(file, 0), MOE4_BF16, 2, (int64_t[]){3, 64}));
    CHECK(row_value(file, "y", 0) == 1 && row_value(file, "y", 1) == 1);
    CHECK(row_value(file, "y", 2) == 0);
    CHECK_CONTAINS(output.out, "1 of 3 routes are skipped");
    CHECK_CONTAINS(RUN_JOB(j, "--json").out, "\"skipped_routes\": 1");
    CHECK_TEXT(moe4_safetensors_metadata(file, "moe4_output_version"), "1");
    CHECK_TEXT(moe4_safetensors_metadata(file, "recipe"), "w4a16");
    CHECK_TEXT(moe4_safetensors_metadata(file, "profile"), "sm90");
    CHECK_CONTAINS(moe4_safetensors_metadata(file, "device"), "CPU");
}

static void check_trace(const char *device, const char *schedule) {
    job j = written(new_job(2));
    const moe4_safetensors *file =
        open_output(j, RUN_JOB(j, "--device", device, "--schedule", schedule, "--trace"));
    CHECK_EQUAL(moe4_safetensors_count(file), 7);
    CHECK(row_value(file, "g", 1) == 32 && row_value(file, "u", 1) == 32);
    CHECK(row_value(file, "h", 1) == 1024 && row_value(file, "d", 1) == 1);
    CHECK(row_value(file, "y", 1) == 1);
    CHECK_OK(
        moe4_tensor_expect(moe4_safetensors_find(file, "d"), MOE4_BF16, 3, (int64_t[]){2, 1, 64}));
    CHECK_BYTES(moe4_safetensors_find(file, "ids")->data, ((int32_t[]){0, 1}), 8);
    CHECK_BYTES(moe4_safetensors_find(file, "weights")->data, ((float[]){1, 1}), 8);
}

TEST(run, traces_the_routes_and_every_stage) {
    check_trace("cpu", "auto");
}

TEST(gpu_run, traces_the_routes_and_every_stage) {
    test_gpu();
    check_trace("gpu", "decode");
    check_trace("gpu", "prefill");
}

TEST(run, prints_json_and_takes_a_profile) {
    test_setenv("REQUIRE_GPU", NULL);
    job j = new_job(1);
    j.output = test_format("%s/\xff\n", j.output_folder);
    test_output output = RUN_JOB(written(j), "--json", "--profile", "sm80");
    CHECK_TEXT(moe4_safetensors_metadata(open_output(j, output), "profile"), "sm80");
    json_t *summary = json_loads(output.out, 0, NULL);
    int version = 0, hidden = 0, is_gpu = 1;
    json_unpack(summary, "{si si sb}", "version", &version, "hidden", &hidden, "gpu", &is_gpu);
    json_decref(summary);
    CHECK(version == 1 && hidden == TEST_MODEL_WIDTH && !is_gpu);
}

TEST(run, no_tokens_give_an_empty_y) {
    job j = written(new_job(0));
    const moe4_safetensors *file = open_output(j, RUN_JOB(j, "--device", "cpu", "--trace"));
    CHECK_OK(
        moe4_tensor_expect(moe4_safetensors_find(file, "y"), MOE4_BF16, 2, (int64_t[]){0, 64}));
}

TEST(run, gate_and_up_keep_their_own_global_scales) {
    job j = new_job(2);
    test_model_set_scalar(j.model, QWEN_EXPERTS "0.up_proj.weight_scale_2", 0.125f);
    test_model_set_scalar(j.model, QWEN_EXPERTS "1.up_proj.weight_scale_2", 2);
    const moe4_safetensors *file = run_on_cpu(j);
    CHECK(row_value(file, "y", 0) == 0.25f && row_value(file, "y", 1) == 4);
}

TEST(run, an_uncalibrated_expert_runs) {
    const char *name = QWEN_EXPERTS "1.down_proj.input_scale";
    const float scales[] = {0, NAN, INFINITY};
    job j = new_job(2);
    for (size_t i = 0; i < MOE4_COUNT_OF(scales); i++) {
        test_model_set_scalar(j.model, name, scales[i]);
        CHECK(row_value(run_on_cpu(j), "y", 1) == 1);
    }
    test_model_remove(j.model, name);
    CHECK(row_value(run_on_cpu(j), "y", 1) == 1);
}

/* With g = 1 and u = 32, y is act(1); swapped, it would be 1. */
TEST(run, the_config_chooses_the_activation_of_the_gate) {
    job j = new_job(1);
    test_model_set_scalar(j.model, QWEN_EXPERTS "0.gate_proj.weight_scale_2", 0x1p-6f);
    test_model_set_scalar(j.model, QWEN_EXPERTS "0.down_proj.weight_scale_2", 0x1p-11f);
    CHECK(row_value(run_on_cpu(j), "y", 0) == 0.73046875f);
    test_model_configure(j.model, "'hidden_act': 'gelu_pytorch_tanh'");
    CHECK(row_value(run_on_cpu(j), "y", 0) == 0.83984375f);
}

/* ---- Without routes ---- */

/* Expert 0's logit is 0 and expert 1's is 2 * x[0]; their d are 1 and 4. One is chosen. */
static job new_block_job(int64_t tokens) {
    job j = new_job(tokens);
    test_model_remove(j.call, "ids");
    test_model_remove(j.call, "weights");
    test_model_configure(j.model, "'num_experts_per_tok': 1, 'norm_topk_prob': true");
    test_model_set_scalar(j.model, QWEN_EXPERTS "1.up_proj.weight_scale_2", 2);
    uint16_t *router =
        test_model_set(j.model, QWEN_ROUTER, MOE4_BF16, 2, (int64_t[]){2, TEST_MODEL_WIDTH}, 0);
    router[TEST_MODEL_WIDTH] = moe4_f32_to_bf16(2);
    return j;
}

static void check_block(const char *device) {
    job j = new_block_job(2);
    float *router_x =
        test_model_set(j.call, "router_x", MOE4_F32, 2, (int64_t[]){2, TEST_MODEL_WIDTH}, 0);
    router_x[0] = 3;
    router_x[TEST_MODEL_WIDTH] = -1;
    const moe4_safetensors *file =
        open_output(j, RUN_JOB(written(j), "--device", device, "--trace"));
    CHECK_EQUAL(moe4_safetensors_count(file), 8);
    CHECK_BYTES(moe4_safetensors_find(file, "logits")->data, ((float[]){0, 6, 0, -2}), 16);
    CHECK_BYTES(moe4_safetensors_find(file, "ids")->data, ((int32_t[]){1, 0}), 8);
    CHECK_BYTES(moe4_safetensors_find(file, "weights")->data, ((float[]){1, 1}), 8);
    CHECK(row_value(file, "y", 0) == 4 && row_value(file, "y", 1) == 1);
    CHECK_TEXT(moe4_safetensors_metadata(file, "computed"), "block");
}

TEST(run, the_router_sees_router_x) {
    check_block("cpu");
}

TEST(gpu_run, the_router_sees_router_x) {
    test_gpu();
    check_block("gpu");
}

TEST(run, y_has_the_shape_of_x) {
    const int64_t shapes[][4] = {{1, 64}, {2, 0, 64}, {3, 2, 3, 64}}; /* the rank, then extents */
    for (size_t i = 0; i < MOE4_COUNT_OF(shapes); i++) {
        job j = new_block_job(1);
        test_model_set(j.call, "x", MOE4_BF16, (int)shapes[i][0], &shapes[i][1], 0);
        CHECK_OK(moe4_tensor_expect(moe4_safetensors_find(run_on_cpu(j), "y"), MOE4_BF16,
                                    (int)shapes[i][0], &shapes[i][1]));
    }
}

TEST(run, a_variant_that_quantizes_traces_its_inputs) {
    job j = new_block_job(1);
    const moe4_safetensors *file =
        open_output(j, RUN_JOB(written(j), "--device", "cpu", "--variant", "w4a4", "--trace"));
    CHECK_EQUAL(moe4_safetensors_count(file), 11);
    CHECK(moe4_safetensors_find(file, "down_input"));
    CHECK_TEXT(moe4_safetensors_metadata(file, "variant"), "w4a4");
}

TEST(run, traces_e4m3_inputs_and_names_a_format_that_the_variant_lacks) {
    const char *model = test_project_path("tests/data/layouts/gpt_oss/checkpoint");
    const char *input = test_project_path("tests/data/layouts/gpt_oss/input.safetensors");
    const char *trace = test_format("%s/trace.safetensors", test_folder());
    test_output out = RUN_MOE4("run", model, "--layer=1", "--input", input, "--output", trace,
                               "--device=cpu", "--trace", "--variant=w4a8");
    CHECK_EXIT(out, 0);
    CHECK_CONTAINS(out.out, "w4a8 on CPU");
    CHECK_CONTAINS(RUN_MOE4("diff", trace, trace).out, "down_input ");
    out = RUN_MOE4("run", model, "--layer=1", "--input", input, "--output", trace, "--device=cpu",
                   "--variant=w8a8");
    CHECK_EXIT(out, MOE4_EXIT_BAD_INPUT);
    CHECK_CONTAINS(out.err, "variant w8a8 takes only fp8");
}

static void set_ones(test_model *model, const char *name, int64_t rows, int64_t columns) {
    uint16_t *values = test_model_set(model, name, MOE4_BF16, 2, (int64_t[]){rows, columns}, 0);
    for (int64_t i = 0; i < rows * columns; i++)
        values[i] = moe4_f32_to_bf16(1);
}

/* Every weight is 1, and the widths are 64, 32 in the latent space, and 16. So an x of ones gives
 * the experts 64 and y = 32 * 16 * (32 * 64)^2, or 16 * 32^2 if it is latent already. */
TEST(run, routes_take_x_on_either_side_of_a_latent_projection) {
    const struct {
        const char *name;
        int64_t rows, columns;
    } matrices[] = {{"experts.0.up_proj", 16, 32},
                    {"experts.0.down_proj", 32, 16},
                    {"fc1_latent_proj", 32, 64},
                    {"fc2_latent_proj", 64, 32},
                    {"shared_experts.up_proj", 16, 64},
                    {"shared_experts.down_proj", 64, 16},
                    {"gate", 1, 64}};
    job j = new_job(1);
    j.model = test_model_empty();
    test_model_configure(j.model, "'model_type': 'nemotron_h', 'mlp_hidden_act': 'relu2', "
                                  "'num_experts': 1, 'num_experts_per_tok': 1, "
                                  "'moe_intermediate_size': 16, 'moe_latent_size': 32, "
                                  "'moe_shared_expert_intermediate_size': 16");
    for (size_t i = 0; i < MOE4_COUNT_OF(matrices); i++)
        set_ones(j.model, test_format("backbone.layers.3.mixer.%s.weight", matrices[i].name),
                 matrices[i].rows, matrices[i].columns);
    test_model_set(j.model, "backbone.layers.3.mixer.gate.e_score_correction_bias", MOE4_F32, 1,
                   (int64_t[]){1}, 0);
    CHECK(row_value(run_on_cpu(j), "y", 0) == 0x1p31f);
    set_ones(j.call, "x", 1, 32);
    const moe4_tensor *y = moe4_safetensors_find(run_on_cpu(j), "y");
    CHECK_OK(moe4_tensor_expect(y, MOE4_BF16, 2, (int64_t[]){1, 32}));
    CHECK_EQUAL(((const uint16_t *)y->data)[31], moe4_f32_to_bf16(0x1p14f));
}

/* ---- Failures ---- */

static void check_refused(job j, test_output output, int exit_code, const char *cause) {
    CHECK_EXIT(output, exit_code);
    CHECK_CONTAINS(output.err, cause);
    CHECK_TEXT(output.out, "");
    CHECK_TEXT(RUN("ls", "-A", j.output_folder).out, "");
}

static void check_bad_input(job j, const char *cause) {
    check_refused(j, RUN_JOB(j, "--device", "cpu"), MOE4_EXIT_BAD_INPUT, cause);
}

static const char *file_name(int row) {
    return row == 0 ? "input" : row == 1 ? "config" : "weights";
}

static const char *file_path(job j, int row) {
    return row == 0 ? j.input
                    : test_model_path(j.model, row == 1 ? "config.json" : "model.safetensors");
}

TEST_ROWS(run, a_missing_file, 3, file_name) {
    job j = written(new_job(1));
    CHECK_EQUAL(unlink(file_path(j, row)), 0);
    check_bad_input(j, row == 2 ? "no .safetensors file"
                                : test_format("%s: cannot open: No such file", file_path(j, row)));
}

TEST_ROWS(run, a_truncated_file, 3, file_name) {
    job j = written(new_job(1));
    const char *path = file_path(j, row);
    size_t bytes;
    test_read_file(path, &bytes);
    const size_t lengths[] = {bytes - 1, 20, 0};
    for (size_t i = 0; i < MOE4_COUNT_OF(lengths); i++) {
        CHECK_EQUAL(truncate(path, (off_t)lengths[i]), 0);
        check_bad_input(j, test_format("%s: truncated", path));
    }
}

TEST(run, a_missing_tensor) {
    job j = new_job(1);
    test_model_remove(j.call, "ids");
    check_bad_input(written(j), "tensor 'ids' is missing");
    test_model_remove(j.call, "weights");
    check_bad_input(written(j), "tensor '" QWEN_ROUTER "' is missing");
    test_model_remove(j.model, QWEN_EXPERTS "1.up_proj.weight_scale");
    check_bad_input(written(j), "tensor '" QWEN_EXPERTS "1.up_proj.weight_scale' is missing");
}

TEST(run, an_unknown_model_type_needs_like) {
    job j = new_job(1);
    test_model_configure(j.model, "'model_type': 'novel_moe'");
    check_bad_input(written(j), "novel_moe");
    CHECK(row_value(open_output(j, RUN_JOB(j, "--device=cpu", "--like=qwen3_moe")), "y", 0) == 1);
    CHECK_EXIT(EXPLAIN_JOB(j, "--json"), 2);
    CHECK_EXIT(EXPLAIN_JOB(j, "--like=qwen3_moe"), 0);
}

TEST(run, needs_a_route_that_names_an_expert) {
    job j = written(new_job(3));
    CHECK_CONTAINS(EXPLAIN_JOB(j, "--steps").out, "1 of 3 routes are skipped");
    CHECK_CONTAINS(EXPLAIN_JOB(j, "--json").out, "\"skipped_routes\": 1");
    for (int fill = 2; fill <= 0xff; fill += 0xfd) {
        test_model_set(j.call, "ids", MOE4_I8, 2, (int64_t[]){3, 1}, (uint8_t)fill);
        check_bad_input(written(j), "no route is left: the experts are 0 to 1");
        check_refused(j, EXPLAIN_JOB(j, "--json"), MOE4_EXIT_BAD_INPUT, "no route is left");
    }
}

TEST(run, a_wrong_shape_or_dtype) {
    job j = new_job(1);
    test_model_set(j.call, "x", MOE4_BF16, 2, (int64_t[]){1, 48}, 0);
    check_bad_input(written(j), "'x' has shape [1, 48], expected [1, 64]");
    test_model_set(j.call, "x", MOE4_I32, 2, (int64_t[]){1, 64}, 0);
    check_bad_input(written(j), "'x' has dtype I32");
    test_model_set(j.model, QWEN_EXPERTS "1.up_proj.weight", MOE4_U8, 2, (int64_t[]){64, 64}, 0);
    check_bad_input(written(j), "1.up_proj.weight' has shape [64, 64], expected [64, 32]");
    test_model_set(j.model, QWEN_EXPERTS "1.up_proj.weight", MOE4_I8, 2, (int64_t[]){64, 32}, 0);
    check_bad_input(written(j), "1.up_proj.weight' has dtype I8, expected U8");
}

TEST(run, a_required_gpu_that_is_not_there) {
    test_hide_gpu();
    job j = written(new_job(1));
    check_refused(j, RUN_JOB(j, "--device", "gpu"), MOE4_EXIT_NO_GPU, "GPU");
    test_setenv("REQUIRE_GPU", "1");
    check_refused(j, RUN_JOB(j, "--profile", "sm90"), MOE4_EXIT_NO_GPU, "GPU");
}

TEST(run, an_unknown_name) {
    job j = written(new_job(1));
    const char *options[] = {"--variant", "--schedule", "--profile", "--device"};
    for (size_t i = 0; i < MOE4_COUNT_OF(options); i++)
        check_refused(j, RUN_JOB(j, options[i], "other"), MOE4_EXIT_BAD_INPUT, "other");
}

TEST(run, a_name_in_a_file_cannot_steer_the_terminal) {
    job j = new_job(1);
    test_model_set_scalar(j.model, QWEN_EXPERTS "\x1b[2J", 0);
    check_bad_input(written(j), "\\x1b[2J");
}

TEST_ROWS(run, never_overwrites, 3, file_name) {
    job j = written(new_job(1));
    j.output = file_path(j, row);
    size_t bytes;
    const char *before = test_read_file(j.output, &bytes);
    check_bad_input(j, "would overwrite");
    CHECK_BYTES(test_read_file(j.output, NULL), before, bytes);
}

TEST(run, an_output_named_as_numpys_is_refused) {
    job j = written(new_job(1));
    j.output = test_format("%s/y.npy", j.output_folder);
    check_bad_input(j, "y.npy: --output is a safetensors file");
    j.output = test_format("%s/y.npz", j.output_folder);
    check_bad_input(j, "y.npz: --output is a safetensors file");
}

TEST(run, an_output_that_cannot_be_written) {
    job j = written(new_job(1));
    j.output = test_format("%s/no/out", j.output_folder);
    check_bad_input(j, "no/out: cannot write");
}

/* A limit on the size of files fails a write as a full disk does. */
TEST(run, a_full_disk_leaves_no_output) {
    job j = written(new_job(64));
    check_refused(j,
                  RUN("sh", "-c", "ulimit -f 4 && exec \"$@\"", "sh", test_moe4_path(), "run",
                      j.model->folder, "--layer=3", "--device=cpu", "--input", j.input, "--output",
                      j.output),
                  MOE4_EXIT_BAD_INPUT, "cannot write: File too large");
}

static moe4_status record_golden(job j, moe4_report *report) {
    moe4_golden_job golden = {.folder = test_format("%s/set", j.output_folder),
                              .checkpoint = j.model->folder,
                              .input = j.input,
                              .oracle = {.size = sizeof golden.oracle}};
    return moe4_golden_record(test_cpu(), &golden, report);
}

TEST(run, a_golden_needs_a_route_too) {
    job j = new_job(3);
    uint8_t *ids = test_model_set(j.call, "ids", MOE4_U8, 2, (int64_t[]){3, 1}, 2);
    CHECK_FAILS(record_golden(written(j), test_new_report()), MOE4_ERROR_ARGUMENT, "no route");
    CHECK_TEXT(RUN("ls", "-A", j.output_folder).out, "");
    ids[1] = 0;
    moe4_report *report = test_new_report();
    CHECK_OK(record_golden(written(j), report));
    CHECK_EQUAL(json_integer_value(json_object_get(report->properties, "skipped_routes")), 2);
}
