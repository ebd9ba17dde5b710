/* Checkpoints that the real tools wrote, against those tools' values: see docs/evidence.md. */
#include "checkpoint/matrix.h"
#include "cli/io/input.h"
#include "cli/verify/verify.h"
#include "common/numeric/bf16.h"
#include "cpu/weights.h"
#include "tests/checkpoint/model.h"
#include "tests/golden/support.h"
#include "tests/layer/harness.h"

#include <glob.h>
#include <math.h>
#include <stdlib.h>

enum { LAYER = 1 };
static const double BOUND = 0.01;

static const char *const FIXTURES[] = {"layouts/modelopt",
                                       "layouts/modelopt_granite",
                                       "layouts/modelopt_llama4",
                                       "layouts/modelopt_gpt_oss",
                                       "layouts/modelopt_mixed",
                                       "layouts/compressed_nvfp4",
                                       "layouts/compressed_nvfp4a16",
                                       "layouts/modelopt_mxfp4",
                                       "layouts/modelopt_w4a8",
                                       "layouts/modelopt_int4",
                                       "layouts/compressed_mxfp4",
                                       "layouts/compressed_int4",
                                       "layouts/compressed_integers",
                                       "layouts/gptq",
                                       "layouts/gptq_v2",
                                       "layouts/awq",
                                       "layouts/fp8_mxfp4",
                                       "layouts/fp8_block",
                                       "layouts/fp8_stacked",
                                       "layouts/fp8_tensor",
                                       "layouts/compressed_fp8",
                                       "layouts/compressed_fp8_static",
                                       "layouts/compressed_fp8_block",
                                       "layouts/compressed_fp8_dynamic",
                                       "layouts/compressed_mxfp4_fp8",
                                       "layouts/compressed_mxfp8",
                                       "layouts/modelopt_fp8",
                                       "layouts/modelopt_fp8_rows",
                                       "layouts/modelopt_fp8_blocks",
                                       "layouts/modelopt_mxfp8",
                                       "layouts/mlx_mxfp8",
                                       "layouts/mlx_affine4",
                                       "layouts/mlx_affine2_f32",
                                       "layouts/mlx_affine8_f16",
                                       "layouts/mlx_overrides",
                                       "layouts/mlx_nvfp4",
                                       "layouts/mlx_nvfp4_global",
                                       "layouts/mlx_mxfp4",
                                       "layouts/gpt_oss",
                                       "layouts/plain_f16",
                                       "layouts/plain_f32",
                                       "families/gemma4",
                                       "families/qwen3_moe",
                                       "families/qwen3_next",
                                       "families/qwen3_5_moe",
                                       "families/mixtral",
                                       "families/olmoe",
                                       "families/granitemoe",
                                       "families/granitemoeshared",
                                       "families/granitemoehybrid",
                                       "families/deepseek_v3",
                                       "families/glm4_moe",
                                       "families/nemotron_h",
                                       "families/nemotron_h_latent",
                                       "families/gpt_oss",
                                       "families/llama4",
                                       "families/mixtral_in_memory",
                                       "families/granitemoe_in_memory",
                                       "families/nemotron_h_in_memory"};

/* The layouts come first. */
static int layout_count(void) {
    int count = 0;
    while (strstr(FIXTURES[count], "layouts/"))
        count++;
    return count;
}

static const char *fixture_name(int row) {
    return FIXTURES[row];
}

typedef struct fixture {
    moe4_layer_desc desc;
    const moe4_input *input;
    const moe4_tensor *token_ids;
    const moe4_safetensors *expected;
} fixture;

static void free_input(void *input) {
    moe4_input_free(input);
}

static fixture load_folder(const char *folder, int32_t layer) {
    moe4_checkpoint *checkpoint = test_open_checkpoint(test_format("%s/checkpoint", folder));
    moe4_input *input = test_alloc(sizeof *input);
    test_defer(free_input, input);
    CHECK_OK(moe4_input_read(test_format("%s/input.safetensors", folder), 0, 0, input));
    fixture loaded = {.desc.size = sizeof loaded.desc,
                      .input = input,
                      .expected =
                          test_open_tensors(test_format("%s/expected.safetensors", folder))};
    CHECK_OK(moe4_checkpoint_require_router(checkpoint, layer));
    CHECK_OK(moe4_checkpoint_layer(checkpoint, layer, &loaded.desc));
    loaded.token_ids = moe4_safetensors_find(
        test_open_tensors(test_format("%s/input.safetensors", folder)), "token_ids");
    return loaded;
}

static fixture load(int row) {
    return load_folder(test_project_path(test_format("tests/data/%s", FIXTURES[row])), LAYER);
}

static const void *expected_values(const fixture *f, const char *name, moe4_dtype dtype, int rank,
                                   const int64_t *shape) {
    const moe4_tensor *tensor;
    CHECK_OK(moe4_safetensors_require(f->expected, name, &tensor));
    CHECK_OK(moe4_tensor_expect(tensor, dtype, rank, shape));
    return tensor->data;
}

TEST(real_tools, every_fixture_is_listed) {
    glob_t found;
    CHECK_EQUAL(
        glob(test_project_path("tests/data/{families,layouts}/*/"), GLOB_BRACE, NULL, &found), 0);
    size_t count = found.gl_pathc;
    globfree(&found);
    CHECK_EQUAL(count, MOE4_COUNT_OF(FIXTURES));
}

/* The tools round twice in f32. An affine weight is a sum, so its error goes by its terms' size. */
static void check_row(const moe4_bank *bank, const double *ours, const float *theirs,
                      const char *role) {
    double largest = 0;
    for (int64_t column = 0; bank->offsets && column < bank->columns; column++)
        largest = fmax(largest, fabs(ours[column]));
    for (int64_t column = 0; column < bank->columns; column++)
        if (!(fabs(ours[column] - theirs[column]) <= 0x1p-22 * fmax(largest, fabs(ours[column]))))
            FAIL("%s has %.9g, and the tool %.9g", role, ours[column], (double)theirs[column]);
}

static void check_bank(const fixture *f, int role, const moe4_bank *bank) {
    const char *name = moe4_role_names[role];
    CHECK_THAT(!bank == !moe4_safetensors_find(f->expected, name), "only one side has %s", name);
    if (!bank)
        return;
    const float *theirs = expected_values(f, name, MOE4_F32, 3,
                                          (int64_t[]){bank->experts, bank->rows, bank->columns});
    double *ours = test_alloc((size_t)bank->columns * sizeof *ours);
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        for (int64_t row = 0; row < bank->rows; row++, theirs += bank->columns) {
            moe4_bank_dequantize_row(bank, expert, row, ours);
            check_row(bank, ours, theirs, name);
        }
    }
}

TEST_ROWS(real_tools, weights_are_the_tools, layout_count(), fixture_name) {
    fixture f = load(row);
    const moe4_layer_desc *desc = &f.desc,
                          *shared = desc->shared ? desc->shared : &(moe4_layer_desc){0};
    const moe4_bank *banks[MOE4_ROLE_COUNT] = {
        desc->gate,   desc->up,          desc->down,           shared->gate,    shared->up,
        shared->down, desc->shared_gate, desc->router->logits, desc->latent_in, desc->latent_out};
    for (int role = 0; role < MOE4_ROLE_COUNT; role++)
        check_bank(&f, role, banks[role]);
}

typedef struct block_output {
    const uint16_t *y;
    int32_t *ids;
    const float *weights;
    size_t y_bytes, routes;
} block_output;

static block_output run_block(target on, const fixture *f) {
    const moe4_input *in = f->input;
    const moe4_layer *layer = build_layer(on.device, &f->desc);
    block_output out = {.y_bytes = (size_t)(in->tokens * in->hidden) * sizeof *out.y,
                        .routes = (size_t)(in->tokens * f->desc.router->top_k)};
    size_t route_bytes = out.routes * sizeof *out.ids;
    moe4_forward_args args = {
        .size = sizeof args,
        .tokens = in->tokens,
        .schedule = on.schedule,
        .x = to_device(on.device, in->x, out.y_bytes),
        .router_x = in->router_x ? to_device(on.device, in->router_x, out.y_bytes) : NULL,
        .token_ids =
            f->token_ids ? to_device(on.device, f->token_ids->data, f->token_ids->bytes) : NULL,
        .y = to_device(on.device, NULL, out.y_bytes),
        .taps = {[MOE4_STAGE_IDS] = to_device(on.device, NULL, route_bytes),
                 [MOE4_STAGE_WEIGHTS] = to_device(on.device, NULL, route_bytes)}};
    CHECK_OK(moe4_layer_workspace_size(layer, in->tokens, 0, &args.workspace_bytes));
    args.workspace = to_device(on.device, NULL, args.workspace_bytes);
    CHECK_OK(moe4_layer_block(layer, &args));
    CHECK_OK(moe4_device_synchronize(on.device, NULL));
    out.y = from_device(on.device, args.y, out.y_bytes);
    out.ids = from_device(on.device, args.taps[MOE4_STAGE_IDS], route_bytes);
    out.weights = from_device(on.device, args.taps[MOE4_STAGE_WEIGHTS], route_bytes);
    return out;
}

static int compare_ids(const void *left, const void *right) {
    return *(const int32_t *)left - *(const int32_t *)right;
}

/* The relative L2 error of so many first tokens. */
static double error_of_first(const fixture *f, const uint16_t *ours, int64_t count) {
    int64_t tokens = f->input->tokens, hidden = f->input->hidden;
    const float *y = expected_values(f, "y", MOE4_F32, 2, (int64_t[]){tokens, hidden});
    double error = 0, norm = 0;
    for (int64_t i = 0; i < count * hidden; i++) {
        error = hypot(error, (double)moe4_bf16_to_f32(ours[i]) - y[i]);
        norm = hypot(norm, y[i]);
    }
    return error / norm;
}

/* The fixtures' tokens have no near ties, so every choice must be the same. */
TEST_ROWS(real_tools, block_is_transformers, MOE4_COUNT_OF(FIXTURES), fixture_name) {
    fixture f = load(row);
    block_output out = run_block((target){.device = test_cpu()}, &f);
    int64_t tokens = f.input->tokens, top_k = f.desc.router->top_k;
    for (int64_t token = 0; token < tokens; token++)
        qsort(out.ids + token * top_k, (size_t)top_k, sizeof *out.ids, compare_ids);
    CHECK_BYTES(out.ids, expected_values(&f, "ids", MOE4_I32, 2, (int64_t[]){tokens, top_k}),
                out.routes * sizeof *out.ids);

    double error = error_of_first(&f, out.y, f.input->tokens);
    if (getenv("MOE4_FIGURES"))
        (void)printf("      relative L2 from transformers: %.5f\n", error);
    CHECK_THAT(error < BOUND, "the relative L2 error is %g", error);
}

/* Zeroes each field of the block in turn, if it is set. */
TEST_ROWS(real_tools, no_part_can_be_ignored, MOE4_COUNT_OF(FIXTURES), fixture_name) {
    fixture f = load(row);
    moe4_router router = *f.desc.router;
    moe4_bank logits = *router.logits, up = *f.desc.up, down = *f.desc.down;
    f.desc.router = &router;
    f.desc.up = &up;
    f.desc.down = &down;
    router.logits = &logits;
    router.scale = router.scale == 1 ? 0 : router.scale;
#define FIELD(field)                                                                               \
    { #field, (uint8_t *)&(field), sizeof(__typeof__(field)) }
    const struct {
        const char *name;
        uint8_t *bytes;
        size_t size;
    } fields[] = {FIELD(router.selection_bias),
                  FIELD(router.expert_scales),
                  FIELD(router.norm_scales),
                  FIELD(router.normalize),
                  FIELD(router.scale),
                  FIELD(logits.biases),
                  FIELD(up.biases),
                  FIELD(down.biases),
                  FIELD(f.desc.shared_gate),
                  FIELD(f.desc.weights_scale_input)};
    for (size_t i = 0; i < MOE4_COUNT_OF(fields); i++) {
        uint64_t kept = 0;
        memcpy(&kept, fields[i].bytes, fields[i].size);
        memset(fields[i].bytes, 0, fields[i].size);
        double error =
            error_of_first(&f, run_block((target){.device = test_cpu()}, &f).y, f.input->tokens);
        CHECK_THAT((error > BOUND) == (kept != 0), "without %s it is %g", fields[i].name, error);
        memcpy(fields[i].bytes, &kept, fields[i].size);
    }
}

TEST(real_tools, verify_does_not_route_gemma_4_on_x) {
    fixture f = load(layout_count());
    moe4_input input = *f.input;
    input.router_x = NULL;
    moe4_verify_plan plan = {.name = "gemma4",
                             .spec = test_small_spec(MOE4_OP_FORWARD),
                             .checkpoint = test_open_checkpoint(
                                 test_project_path("tests/data/families/gemma4/checkpoint")),
                             .layers = (int32_t[]){LAYER},
                             .layer_count = 1,
                             .input = &input,
                             .schedules = MOE4_EVERY_SCHEDULE,
                             .oracle_tokens = 16,
                             .oracle.size = sizeof plan.oracle};
    CHECK_FAILS(moe4_verify_device(test_cpu(), &plan, test_new_report()), MOE4_ERROR_ARGUMENT,
                "router_x is missing");
}

static void check_every_schedule(moe4_device *device, fixture f) {
    block_output oracle = run_block((target){.device = test_cpu()}, &f);
    for (int schedule = 0; schedule < MOE4_SCHEDULE_COUNT; schedule++) {
        block_output out = run_block((target){device, (moe4_schedule)schedule}, &f);
        CHECK_BYTES(out.ids, oracle.ids, oracle.routes * sizeof *out.ids);
        CHECK_BYTES(out.weights, oracle.weights, oracle.routes * sizeof *out.weights);
        CHECK_BYTES(out.y, oracle.y, oracle.y_bytes);
    }
}

TEST_ROWS(gpu_checkpoints, equal_the_oracle, MOE4_COUNT_OF(FIXTURES), fixture_name) {
    check_every_schedule(test_gpu(), load(row));
}

TEST(real_tools, the_cpu_takes_the_gpus_place) {
    check_every_schedule(test_cpu(), load(layout_count()));
}

/* ---- What scripts/fixtures/all_types.py keeps: a block of each type of transformers ---- */

enum { TYPES_LAYER = 3, TYPE_CASES = 74 };

static const char *type_folder(int row) {
    glob_t found;
    CHECK_EQUAL(glob(test_project_path("tests/data/types/*"), 0, NULL, &found), 0);
    size_t count = found.gl_pathc;
    const char *folder = test_format("%s", found.gl_pathv[(size_t)row % count]);
    globfree(&found);
    CHECK_EQUAL(count, TYPE_CASES);
    return folder;
}

/* The first half of the tokens are small, and would not show beside the others. */
TEST(all_types, give_transformers_block) {
    for (int i = 0; i < TYPE_CASES; i++) {
        const char *folder = type_folder(i);
        fixture f = load_folder(folder, TYPES_LAYER);
        const uint16_t *y = run_block((target){.device = test_cpu()}, &f).y;
        int64_t tokens = f.input->tokens;
        double small = error_of_first(&f, y, tokens / 2), all = error_of_first(&f, y, tokens);
        CHECK_THAT(small < BOUND && all < BOUND, "%s: the relative L2 errors are %g and %g", folder,
                   small, all);
    }
}

static const char *case_number(int row) {
    static char text[8];
    (void)snprintf(text, sizeof text, "%d", row);
    return text;
}

TEST_ROWS(gpu_all_types, equal_the_oracle, TYPE_CASES, case_number) {
    moe4_device *gpu = test_gpu();
    check_every_schedule(gpu, load_folder(type_folder(row), TYPES_LAYER));
}
