/* E4M3 weights with a scale for each tensor, row or block. */
#include "common/core/bank.h"
#include "tests/checkpoint/model.h"

#define BLOCKS(sides)                                                                              \
    "'quantization_config': {'quant_method': 'fp8', 'weight_block_size': " sides "}"
#define GPT_OSS "'model_type': 'gpt_oss', 'intermediate_size': 96, "

enum { H = 192, I = 96 };

/* Codes of 1, and scales that count up from 1. */
static void set_stack(test_model *model, const char *module, int64_t rows, int64_t columns,
                      const int *block, bool transposed) {
    int64_t high = (rows - 1) / block[0] + 1, wide = (columns - 1) / block[1] + 1;
    test_model_set(model, test_format(QWEN_EXPERTS "%s", module), MOE4_F8_E4M3, 3,
                   transposed ? (int64_t[]){2, columns, rows} : (int64_t[]){2, rows, columns},
                   0x38);
    float *scales =
        test_model_set(model, test_format(QWEN_EXPERTS "%s_scale_inv", module), MOE4_F32, 3,
                       transposed ? (int64_t[]){2, wide, high} : (int64_t[]){2, high, wide}, 0);
    for (int64_t at = 0; at < 2 * high * wide; at++) {
        int64_t expert = at / (high * wide), row = at / wide % high, column = at % wide;
        scales[transposed ? (expert * wide + column) * high + row : at] = (float)(at + 1);
    }
    if (transposed)
        test_model_set(model, test_format(QWEN_EXPERTS "%s_bias", module), MOE4_BF16, 2,
                       (int64_t[]){2, rows}, 0);
}

static test_model *fused(const int *block, bool alternating) {
    test_model *model = test_model_empty();
    test_model_configure(
        model, test_format("%s'hidden_size': %d, 'moe_intermediate_size': %d, " BLOCKS("[%d, %d]"),
                           alternating ? GPT_OSS : "", H, I, block[0], block[1]));
    set_stack(model, "gate_up_proj", 2 * (int64_t)I, H, block, alternating);
    set_stack(model, "down_proj", H, I, block, alternating);
    test_model_write(model);
    return model;
}

static const struct {
    const char *name;
    int block[2];
    bool alternating;
    int gates_rows, ups_rows, group_size;
} FUSED[] = {{"up_begins_a_block", {32, 64}, false, 32, 32, 64},
             {"up_begins_inside", {128, 128}, false, 128, 0, 128},
             {"odd_sides", {48, 96}, false, 0, 0, 32},
             {"whole_rows", {1, 256}, false, 0, 0, 0},
             {"alternating", {64, 64}, true, 0, 0, 64}};

static const char *fused_name(int row) {
    return FUSED[row].name;
}

TEST_ROWS(fp8_layouts, each_weight_has_its_blocks_scale, MOE4_COUNT_OF(FUSED), fused_name) {
    const int *block = FUSED[row].block;
    moe4_layer_desc desc;
    CHECK_OK(test_model_load(fused(block, FUSED[row].alternating), &desc));
    CHECK_EQUAL(desc.gate->group_rows, FUSED[row].gates_rows);
    CHECK_EQUAL(desc.up->group_rows, FUSED[row].ups_rows);
    CHECK_EQUAL(desc.up->group_size, FUSED[row].group_size);
    CHECK(!desc.up->input_scales);
    int high = (2 * I - 1) / block[0] + 1, wide = (H - 1) / block[1] + 1;
    for (int part = 0; part < 2; part++) {
        for (int at = 0; at < I * H; at += MOE4_RUN_COLUMNS) {
            int stored = FUSED[row].alternating ? at / H * 2 + part : part * I + at / H;
            int wanted = (high + stored / block[0]) * wide + at % H / block[1] + 1;
            CHECK(moe4_bank_run(part ? desc.up : desc.gate, 1, at / H, at % H).scale ==
                  (float)wanted);
        }
    }
}

TEST(fp8_layouts, refuses_blocks_that_it_cannot_hold_or_tell) {
    test_model *model = fused((int[]){16, 16}, false);
    CHECK_FAILS(test_model_load(model, NULL), MOE4_ERROR_UNSUPPORTED,
                "gate_up_proj_scale_inv' scales groups of 16 in 192 columns");
    static const char *const cases[][2] = {
        {BLOCKS("[128, 128]"), "scale_inv' has shape [2, 12, 12], expected [2, 2, 2]"},
        {BLOCKS("null"), "scale_inv' has shape [2, 12, 12], expected []"},
        {BLOCKS("[0, 'a']"), "scale_inv' has scales, but the config states no strategy or block"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_model_configure(model, cases[i][0]);
        test_model_write(model);
        CHECK(test_model_load(model, NULL) != MOE4_OK);
        CHECK_CONTAINS(moe4_last_error(), cases[i][1]);
    }
}

TEST(fp8_layouts, a_zero_scale_is_healthy_over_a_block_of_zeros) {
    test_model *model = fused((int[]){128, 256}, false);
    ((float *)test_model_tensor(model, "down_proj_scale_inv")->data)[1] = 0;
    uint8_t *codes = (uint8_t *)test_model_tensor(model, "down_proj")->data;
    memset(codes + (size_t)128 * I, 0x80, (size_t)(H - 128) * I);
    test_model_write(model);
    CHECK_EXIT(RUN_MOE4("inspect", model->folder), 0);
    codes[H * I - 1] = 1;
    test_model_write(model);
    CHECK_CONTAINS(RUN_MOE4("inspect", model->folder).out, "has zero in row 1, column 0");
}

TEST(fp8_layouts, one_scale_is_the_global_one_and_input_scales_are_kept) {
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(test_model_of_layout("compressed_fp8_static"), &desc));
    CHECK(desc.up->format == MOE4_FORMAT_FP8 && !desc.up->scales);
    CHECK(desc.up->input_scales[1] == moe4_bf16_to_f32(moe4_f32_to_bf16(4.0f / 448)));

    /* As vLLM names them, and as transformers does. */
    static const char *const names[][2] = {{"weight_scale", "input_scale"},
                                           {"weight_scale_inv", "activation_scale"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(names); i++) {
        test_model *model = test_model_empty();
        test_model_configure(model, BLOCKS("null"));
        for (int m = 0; m < 6; m++) {
            const char *stem = test_format(QWEN_EXPERTS "%d.%s_proj.", m / 3,
                                           (const char *[]){"gate", "up", "down"}[m % 3]);
            test_model_set(model, test_format("%sweight", stem), MOE4_F8_E4M3, 2,
                           (int64_t[]){64, 64}, 0);
            test_model_set_scalar(model, test_format("%s%s", stem, names[i][0]), (float)m);
            test_model_set_scalar(model, test_format("%s%s", stem, names[i][1]), (float)(10 + m));
        }
        test_model_write(model);
        CHECK_OK(test_model_load(model, &desc));
        CHECK(desc.up->global_scales[1] == 4 && desc.up->input_scales[1] == 14);
    }
}

TEST(fp8_layouts, a_router_is_not_rounded) {
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(test_model_of_layout("compressed_fp8"), &desc));
    CHECK_EQUAL(desc.router->logits->format, MOE4_FORMAT_F32);
}

TEST(fp8_layouts, inspect_words_them_and_quantize_refuses_them) {
    static const char *const cases[][2] = {
        {"compressed_fp8", "fp8 in blocks of 32 x 32, compressed-tensors-fp8, no input scales"},
        {"modelopt_fp8_rows", "fp8 by row, modelopt-fp8, with input scales"},
        {"fp8_tensor", "fp8 by tensor, fp8, no input scales"},
        {"gptq", "affine4 in groups of 32, gptq, weight-only"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        const char *folder =
            test_project_path(test_format("tests/data/layouts/%s/checkpoint", cases[i][0]));
        CHECK_CONTAINS(RUN_MOE4("inspect", folder, "--layer", "1").out, cases[i][1]);
        test_output output =
            RUN_MOE4("quantize", folder, test_format("%s/out", test_folder()), "--tool", "mlx");
        CHECK_EXIT(output, 2);
        CHECK_CONTAINS(output.err, "quantized already");
    }
}
