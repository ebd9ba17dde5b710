/* The real command. On the base model, an x of ones gives a y of ones. */
#include "tests/cli/support/traces.h"
#include "tests/golden/support.h"

#include <glob.h>
#include <math.h>

enum { TOKENS = 4, WIDTH = TEST_MODEL_WIDTH };

static void free_paths(void *paths) {
    globfree(paths);
}

/* Their y is transformers', in f32. */
TEST(judge_command, passes_every_family_and_layout) {
    glob_t *found = test_alloc(sizeof *found);
    CHECK(glob(test_project_path("tests/data/[fl]a*/*/checkpoint"), 0, NULL, found) == 0);
    test_defer(free_paths, found);
    for (char **path = found->gl_pathv; *path; path++) {
        test_output output = RUN_MOE4("judge", *path, "--layer", "1", "--input",
                                      test_format("%s/../input.safetensors", *path), "--candidate",
                                      test_format("%s/../expected.safetensors", *path));
        CHECK_EXIT(output, 0);
        CHECK_CONTAINS(output.out, "rounding: consistent with a correct kernel with 16-bit");
    }
}

TEST_ROWS(judge_command, finds_moe4_run_exact, TRACED_LAYER_COUNT, traced_layer_name) {
    const char *outputs[] = {write_y(row, "cpu", "auto"), write_trace(row, "cpu", "auto")};
    for (size_t i = 0; i < MOE4_COUNT_OF(outputs); i++) {
        test_output output =
            RUN_MOE4("judge", traced_path(row, "checkpoint"), "--input",
                     traced_path(row, "input.safetensors"), "--candidate", outputs[i]);
        CHECK_EXIT(output, 0);
        CHECK_CONTAINS(output.out, test_format("layer %s: exact: ", traced_layers[row].layer));
        CHECK_CONTAINS(output.out, traced_layers[row].variant);
    }
}

TEST(judge_command, flags_say_whether_y_has_the_shared_expert) {
    const char *folder = test_project_path("tests/data/families/qwen3_next");
#define JUDGE_QWEN(...)                                                                            \
    RUN_MOE4("judge", test_format("%s/checkpoint", folder), "--layer", "1", "--input",             \
             test_format("%s/input.safetensors", folder), "--candidate",                           \
             test_format("%s/expected.safetensors", folder), __VA_ARGS__)
    CHECK_EXIT(JUDGE_QWEN("--with-shared"), 0);
    test_output output = JUDGE_QWEN("--without-shared");
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "wrong: y includes the shared expert");
    CHECK_CONTAINS(output.out, "say so with --with-shared or --without-shared");
    CHECK_EXIT(JUDGE_QWEN("--with-shared", "--without-shared"), 2);
}

static float *fill(test_model *file, const char *name, int64_t rows, int64_t columns, float value) {
    float *values = test_model_set(file, name, MOE4_F32, 2, (int64_t[]){rows, columns}, 0);
    for (int64_t i = 0; i < rows * columns; i++)
        values[i] = value;
    return values;
}

/* x, y, and one route a token, to experts 0 and 1 in turn. */
static test_model *new_candidate(float y) {
    test_model *file = test_model_empty();
    fill(file, "x", TOKENS, WIDTH, 1);
    fill(file, "y", TOKENS, WIDTH, y);
    fill(file, "weights", TOKENS, 1, 1);
    int64_t *ids = test_model_set(file, "ids", MOE4_I64, 1, (int64_t[]){TOKENS}, 0);
    ids[1] = ids[3] = 1;
    return file;
}

static const char *saved(const test_model *file) {
    test_model_write(file);
    return test_model_path(file, "model.safetensors");
}

static const char *folder_of(const test_model *model) {
    test_model_write(model);
    return model->folder;
}

#define JUDGE_ON(model, file, ...)                                                                 \
    RUN_MOE4("judge", folder_of(model), "--layer", "3", "--candidate", saved(file), __VA_ARGS__)
#define JUDGE(file, ...) JUDGE_ON(test_model_base(), file, __VA_ARGS__)

static void check_refusal(test_output output, const char *part) {
    CHECK_EXIT(output, 2);
    CHECK_TEXT(output.out, "");
    CHECK_CONTAINS(output.err, part);
}

TEST(judge_command, holds_the_routes_of_out_to_the_router_and_trusts_those_of_in) {
    test_model *model = test_model_base(), *file = new_candidate(1);
    test_model_configure(model, "'num_experts_per_tok': 1, 'norm_topk_prob': true");
    fill(model, "model.layers.3.mlp.gate.weight", TEST_MODEL_EXPERTS, WIDTH, 0)[0] = 1;
    test_output output = JUDGE_ON(model, file, "--");
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "2 tokens in ids, 0 in weights, from token 1");
    CHECK_EXIT(JUDGE_ON(model, file, "--trust-routes"), 0);
    CHECK_EXIT(JUDGE_ON(model, file, "--input", saved(new_candidate(1))), 0);
    CHECK_EXIT(JUDGE_ON(model, file, "--input", saved(new_candidate(1)), "--check-routes"), 1);
}

/* In bf16 both biases are 34.5, and the tie would go to expert 0. */
TEST(judge_command, holds_the_routes_to_every_bit_of_the_correction_bias) {
    test_model *model = test_model_base(), *file = new_candidate(1);
    test_model_configure(model, "'model_type': 'glm4_moe', 'num_experts_per_tok': 1, "
                                "'n_shared_experts': 0, 'norm_topk_prob': true");
    fill(model, "model.layers.3.mlp.gate.weight", TEST_MODEL_EXPERTS, WIDTH, 0);
    memcpy(test_model_set(model, "model.layers.3.mlp.gate.e_score_correction_bias", MOE4_F32, 1,
                          (int64_t[]){TEST_MODEL_EXPERTS}, 0),
           (float[]){34.4f, 34.6f}, sizeof(float[2]));
    test_output output = JUDGE_ON(model, file, "--");
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "wrong_experts");
    CHECK_CONTAINS(output.out, "2 tokens in ids, 0 in weights, from token 0");
}

TEST(judge_command, passes_nothing_where_there_is_nothing_to_judge) {
    test_model *file = new_candidate(0);
    fill(file, "x", TOKENS, WIDTH, 0);
    check_refusal(JUDGE(file, "--"), "every routed expert gives zeros");
    file = new_candidate(0);
    test_model_set(file, "ids", MOE4_I64, 1, (int64_t[]){TOKENS}, 0xff);
    check_refusal(JUDGE(file, "--"), "all 4 routes are skipped");
    file = new_candidate(1);
    fill(file, "weights", TOKENS, 1, NAN)[0] = 1;
    test_output output = JUDGE(file, "--any-quantizer");
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "the routing weights hold NaN or Inf");
}

TEST(judge_command, refuses_what_does_not_fit) {
    static const struct {
        const char *name;
        moe4_dtype dtype;
        int64_t rows, columns;
        const char *message;
    } cases[] = {
        {"y", MOE4_F32, 3, WIDTH, "'y' has shape [3, 64], but x in "},
        {"y", MOE4_F32, WIDTH, TOKENS, "'y' has shape [64, 4], but x in "},
        {"y", MOE4_I32, TOKENS, WIDTH, "'y' has dtype I32, expected BF16"},
        {"x", MOE4_F32, 0, WIDTH, "nothing to judge"},
        {"router_x", MOE4_F32, 1, WIDTH, "'router_x' has shape [1, 64]"},
        {"ids", MOE4_F32, TOKENS, 1, "'ids' has dtype F32, expected an integer"},
        {"ids", MOE4_I32, 3, 2, "'ids' has shape [3, 2], expected [4, k]"},
        {"ids", MOE4_I32, TOKENS, 0, "'ids' has shape [4, 0], expected [4, k]"},
        {"weights", MOE4_F32, TOKENS, 2, "'weights' has shape [4, 2], but ids has [4]"},
        {"weights", MOE4_I32, TOKENS, 1, "'weights' has dtype I32, expected a float"},
    };
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_model *file = new_candidate(1);
        test_model_set(file, cases[i].name, cases[i].dtype, 2,
                       (int64_t[]){cases[i].rows, cases[i].columns}, 0);
        check_refusal(JUDGE(file, "--"), cases[i].message);
    }
    static const char *const missing[][2] = {{"x", "give the tokens with --input"},
                                             {"y", "name the output with --tensor"},
                                             {"ids", "weights need their ids"},
                                             {"weights", "mlp.gate"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(missing); i++) {
        test_model *file = new_candidate(1);
        test_model_remove(file, missing[i][0]);
        check_refusal(JUDGE(file, "--"), missing[i][1]);
    }
    test_model *file = new_candidate(1);
    check_refusal(JUDGE(file, "--activation-bits", "6"), "must be 4, 8 or 16");
    check_refusal(JUDGE(file, "--html", saved(file)), "would overwrite");
    check_refusal(RUN_MOE4("judge", folder_of(test_model_base()), "--candidate", saved(file)),
                  "give --layer");
    fill(file, "x", TOKENS, 48, 1);
    fill(file, "y", TOKENS, 48, 1);
    check_refusal(JUDGE(file, "--"), "has shape [4, 48], but the model's hidden size is 64");
}

TEST(judge_command, reports_a_nan_in_every_form) {
    test_model *file = new_candidate(1);
    fill(file, "y", TOKENS, WIDTH, 1)[WIDTH + 5] = NAN;
    const char *page = test_format("%s/page.html", test_folder());
    test_output output = JUDGE(file, "--html", page);
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "layer 3: wrong: y holds NaN or Inf");
    CHECK_CONTAINS(output.out, "1 value, from y[1, 5] = NaN");
    CHECK_CONTAINS(test_read_file(page, NULL), "is nan at token 1, channel 5");

    output = JUDGE(file, "--json");
    CHECK_EXIT(output, 1);
    int version, first_wrong, not_finite;
    const char *verdict, *fault;
    CHECK(json_unpack(test_parse_json(output.out), "{si ss si s[{si s{ss}}]}", "version", &version,
                      "verdict", &verdict, "first_wrong", &first_wrong, "layers", "not_finite",
                      &not_finite, "fault", "name", &fault) == 0);
    CHECK(version == 1 && first_wrong == 3 && not_finite == 1);
    CHECK_TEXT(verdict, "wrong");
    CHECK_TEXT(fault, "not_finite");
}

TEST(judge_command, markup_in_names_stays_text) {
    static const char name[] = "<script>alert(1)</script>\033[2J";
    test_model *model = test_model_base(), *file = new_candidate(1);
    test_model_set_scalar(model, QWEN_EXPERTS "1.up_proj.weight_scale_2", 0);
    test_model_set_scalar(model, "model.layers.3.mlp.gate.<img src=x>\033[2J", 1);
    fill(model, "model.layers.3.mlp.gate.weight", TEST_MODEL_EXPERTS, WIDTH, 0);
    test_model_configure(model, "'num_experts_per_tok': 1");
    fill(file, name, TOKENS, WIDTH, 2);
    const char *path = test_format("%s/page.html", test_folder());
    test_output output = JUDGE_ON(model, file, "--tensor", name, "--trust-routes", "--html", path);
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "a possible cause: ");
    CHECK_CONTAINS(output.out, "<img src=x>\\x1b[2J");
    const char *page = test_read_file(path, NULL);
    CHECK_CONTAINS(page, "&#60;script&#62;alert(1)");
    CHECK_CONTAINS(page, "&#60;img src=x&#62;");
    CHECK(!strstr(page, "<script") && !strstr(page, "<img") && !strchr(page, '\033'));
    CHECK_CONTAINS(JUDGE_ON(model, file, "--trust-routes", "--json").out,
                   "\"kind\": \"zero_scale\"");
}

/* ---- Folders ---- */

static void add_layer(const char *folder, const char *name, float y, const char *version) {
    const test_model *file = new_candidate(y);
    const moe4_metadata metadata = {"moe4_capture_version", version};
    CHECK_OK(moe4_safetensors_write(test_format("%s/layer_%s.safetensors", folder, name),
                                    file->tensors, file->count, &metadata, 1));
}

static const char *four_layers(void) {
    test_model *model = test_model_base();
    test_model_add_experts(model, "model.layers.9.mlp.experts.");
    test_model_add_experts(model, "model.layers.10.mlp.experts.");
    test_model_add_experts(model, "model.layers.11.mlp.experts.");
    return folder_of(model);
}

TEST(judge_command, names_the_first_wrong_layer_of_a_folder) {
    const char *model = four_layers(), *folder = test_folder();
    const char *page = test_format("%s/page.html", test_folder());
#define JUDGE_FOLDER(...) RUN_MOE4("judge", model, "--candidate", folder, __VA_ARGS__)
    check_refusal(JUDGE_FOLDER("--"), "no file is named like layer_12.safetensors");
    add_layer(folder, "3", 1, "1");
    add_layer(folder, "11", 1.001f, "1");
    test_output output = JUDGE_FOLDER("--html", page);
    CHECK_EXIT(output, 0);
    CHECK_CONTAINS(output.out, "16-bit activations (error 0.1%)\n");
    CHECK_CONTAINS(output.out, "no layer is wrong (2 judged); the folder lacks layers 9-10\n");
    int not_judged, missing[2];
    CHECK(json_unpack(test_parse_json(JUDGE_FOLDER("--json").out), "{si s[ii!]}", "not_judged",
                      &not_judged, "missing", &missing[0], &missing[1]) == 0);
    CHECK(not_judged == 2 && missing[0] == 9 && missing[1] == 10);
    check_refusal(JUDGE_FOLDER("--expect", "w4a16"), "it lacks layer 9, and --expect holds every");
    CHECK_EXIT(JUDGE_FOLDER("--expect", "w4a16", "--layer", "3"), 0);
    CHECK_CONTAINS(test_read_file(page, NULL), "Layer 11, the nearest to its bounds");

    add_layer(folder, "9", 1.5f, "1");
    add_layer(folder, "10", 0, "1");
    output = JUDGE_FOLDER("--");
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, "the first wrong layer is 9: every routed expert gives 1.5 times");
    CHECK_CONTAINS(output.out, "2 more layers were not judged");
    output = JUDGE_FOLDER("--all", "--input", folder);
    CHECK_CONTAINS(output.out, "layer 11: rounding");
    CHECK_CONTAINS(output.out, "the first wrong layer is 9");
    CHECK_EXIT(JUDGE_FOLDER("--layer", "11"), 0);
    check_refusal(JUDGE_FOLDER("--html", test_format("%s/layer_11.safetensors", folder)),
                  "would overwrite");

    add_layer(folder, "3", 1, "2");
    check_refusal(JUDGE_FOLDER("--"), "moe4_capture_version is 2, and this moe4 reads 1");
    add_layer(folder, "03", 1, "1");
    check_refusal(JUDGE_FOLDER("--"), "layer_03.safetensors is not named like");
}

/* A copy of a fixture's checkpoint, whose config.json has been through sed. */
static const char *edited_deepseek(const char *script) {
    const char *copy = test_format("%s/model", test_folder());
    CHECK_EXIT(RUN("sh", "-ec", "cp -r \"$0\" \"$1\"; sed -i \"$2\" \"$1/config.json\"",
                   test_project_path("tests/data/families/deepseek_v3/checkpoint"), copy, script),
               0);
    return copy;
}

#define DEEPSEEK_X test_project_path("tests/data/families/deepseek_v3/input.safetensors")

/* The y, ids and weights of the whole block. */
static const char *deepseek_output(void) {
    const char *path = test_format("%s/out.safetensors", test_folder());
    CHECK_EXIT(RUN_MOE4("run", test_project_path("tests/data/families/deepseek_v3/checkpoint"),
                        "--layer", "1", "--input", DEEPSEEK_X, "--output", path, "--device", "cpu",
                        "--trace"),
               0);
    return path;
}

#define JUDGE_DEEPSEEK(checkpoint, ...)                                                            \
    RUN_MOE4("judge", checkpoint, "--input", DEEPSEEK_X, "--candidate", deepseek_output(),         \
             __VA_ARGS__)

TEST(judge_command, reads_an_unknown_family_like_a_known_one) {
    const char *model = edited_deepseek("s/deepseek_v3/unheard_of/");
    CHECK_EXIT(JUDGE_DEEPSEEK(model, "--json"), 2);
    CHECK_EXIT(JUDGE_DEEPSEEK(model, "--like", "deepseek_v3"), 0);
}

TEST(judge_command, refuses_routes_that_it_cannot_hold_to_the_models_router) {
    const char *model = edited_deepseek("s/^{/{\"scoring_func\": \"softmax\",/");
    test_output output = JUDGE_DEEPSEEK(model, "--json");
    CHECK_EXIT(output, 2);
    CHECK_CONTAINS(output.err, "scoring_func");
    CHECK_EXIT(JUDGE_DEEPSEEK(model, "--trust-routes"), 0);

    test_model *experts_alone = test_model_base();
    test_model_write(experts_alone);
    output = RUN_MOE4("judge", experts_alone->folder, "--layer", "3", "--candidate",
                      saved(new_candidate(1)), "--check-routes");
    CHECK_EXIT(output, 2);
    CHECK_CONTAINS(output.err, "gate.weight");
}

TEST(judge_command, refuses_a_y_whose_shared_expert_it_cannot_read) {
    const char *model = edited_deepseek("s/\"n_shared_experts\": [0-9]*/\"n_shared_experts\": 7/");
    test_output output = JUDGE_DEEPSEEK(model, "--trust-routes");
    CHECK_EXIT(output, 2);
    CHECK_CONTAINS(output.err, "shared_experts");
    CHECK_EXIT(JUDGE_DEEPSEEK(model, "--trust-routes", "--without-shared"), 1);
}
