/* Weights that are (q - z) * scale: compressed-tensors' packed integers, GPTQ and AWQ. */
#include "common/core/bank.h"
#include "tests/checkpoint/model.h"

#define COMPRESSED(groups)                                                                         \
    "'quantization_config': {'quant_method': 'compressed-tensors', 'format': 'pack-quantized', "   \
    "'config_groups': {" groups "}}"
#define GROUP(name, weights) "'" name "': {'targets': ['Linear'], 'weights': {" weights "}}"
#define INT4(weights) COMPRESSED(GROUP("a", "'num_bits': 4, " weights))
#define GPTQ(members) "'quantization_config': {'quant_method': 'gptq', " members "}"
#define GPTQ4(members) GPTQ("'bits': 4, 'group_size': 32, " members)

/* Square experts whose q counts along each row. `zeros` is every byte of the zero points, or 0. */
static test_model *packed(const char *config, int64_t width, int64_t groups, moe4_dtype dtype,
                          uint8_t zeros) {
    static const char *const projections[] = {"gate_proj", "up_proj", "down_proj"};
    test_model *model = test_model_empty();
    test_model_configure(model, test_format("%s, 'hidden_size': %d, 'moe_intermediate_size': %d",
                                            config, (int)width, (int)width));
    for (int i = 0; i < 3 * TEST_MODEL_EXPERTS; i++) {
        const char *name = test_format(QWEN_EXPERTS "%d.%s.weight_", i / 3, projections[i % 3]);
        uint8_t *codes = test_model_set(model, test_format("%spacked", name), MOE4_I32, 2,
                                        (int64_t[]){width, width / 8}, 0);
        for (int64_t at = 0; at < width * width / 2; at++)
            codes[at] = (uint8_t)(at % 8 * 0x22 + 0x10);
        uint8_t *scales = test_model_set(model, test_format("%sscale", name), dtype, 2,
                                         (int64_t[]){width, groups}, 0x3b);
        for (int64_t at = 0; at < width * groups; at++)
            scales[at * moe4_dtypes[dtype].bits / 8] = (uint8_t)(2 * at + 1);
        if (zeros)
            test_model_set(model, test_format("%szero_point", name), MOE4_I32, 2,
                           (int64_t[]){width / 8, groups}, zeros);
    }
    test_model_write(model);
    return model;
}

static const struct {
    const char *name, *config;
    int width, group;
    moe4_dtype dtype;
    int zero, bank_group;
    moe4_dtype bank_dtype;
} EXACT[] = {
    {"symmetric", INT4("'group_size': 64"), 128, 64, MOE4_BF16, 8, 64, MOE4_BF16},
    {"asymmetric", INT4("'group_size': 32"), 64, 32, MOE4_BF16, 7, 32, MOE4_F32},
    {"f16", INT4("'group_size': 32"), 64, 32, MOE4_F16, 8, 32, MOE4_F16},
    {"f16_asymmetric", INT4("'group_size': 32"), 64, 32, MOE4_F16, 11, 32, MOE4_F32},
    {"f32", INT4("'group_size': 32"), 64, 32, MOE4_F32, 8, 32, MOE4_F32},
    {"f32_asymmetric", INT4("'group_size': 32"), 64, 32, MOE4_F32, 13, 0, MOE4_BF16},
    {"large_groups", INT4("'group_size': 256"), 512, 256, MOE4_BF16, 5, 128, MOE4_F32},
    {"groups_of_96", INT4("'group_size': 96"), 192, 96, MOE4_BF16, 5, 32, MOE4_F32},
    {"short_last_group", INT4("'group_size': 128"), 192, 128, MOE4_BF16, 8, 64, MOE4_BF16},
    {"channel", INT4("'strategy': 'channel'"), 96, 96, MOE4_BF16, 3, 32, MOE4_F32},
};

static const char *exact_name(int row) {
    return EXACT[row].name;
}

TEST_ROWS(integers, operands_are_rounded_once, MOE4_COUNT_OF(EXACT), exact_name) {
    int width = EXACT[row].width, zero = EXACT[row].zero;
    int groups = (width + EXACT[row].group - 1) / EXACT[row].group;
    test_model *model = packed(EXACT[row].config, width, groups, EXACT[row].dtype,
                               (uint8_t)(zero == 8 ? 0 : zero * 0x11));
    moe4_layer_desc desc;
    CHECK_OK(test_model_load(model, &desc));
    CHECK_EQUAL(desc.up->group_size, EXACT[row].bank_group);
    CHECK_EQUAL(desc.up->scale_dtype, EXACT[row].bank_dtype);
    const moe4_tensor *scales = test_model_tensor(model, "1.up_proj.weight_scale");
    for (int at = 0; at < width * width; at += MOE4_RUN_COLUMNS) {
        uint16_t ours[MOE4_RUN_COLUMNS], wanted[MOE4_RUN_COLUMNS];
        moe4_stored_run run = moe4_bank_run(desc.up, 1, at / width, at % width);
        run.format->to_operands(&run, ours);
        float scale = moe4_float_at(scales->data, scales->dtype,
                                    at / width * groups + at % width / EXACT[row].group);
        for (int q = 0; q < MOE4_RUN_COLUMNS; q++)
            wanted[q] = moe4_f32_to_bf16((float)(q - zero) * scale);
        CHECK_BYTES(ours, wanted, sizeof ours);
    }
}

/* Each has scales for two groups a row. */
static const struct {
    const char *name, *config;
    int width;
    const char *message;
} UNFIT[] = {
    {"groups_of_16", INT4("'group_size': 16"), 32, "weight_scale' scales groups of 16 in 32"},
    {"half_a_group", INT4("'group_size': 32"), 48, "weight_scale' scales groups of 32 in 48"},
    {"other_group", INT4("'group_size': 32"), 128, "scale' has shape [128, 2], expected [128, 4]"},
    {"no_group", INT4("'strategy': 'tensor'"), 64, "weight_scale' has scales, but the config"},
    {"either_group",
     COMPRESSED(GROUP("a", "'num_bits': 4, 'group_size': 96") ", " GROUP("b", "'group_size': 128")),
     192, "weight_scale' may scale blocks of 1 x 96 or of 1 x 128"},
    {"other_width", COMPRESSED(GROUP("a", "'num_bits': 8, 'group_size': 32")), 64,
     "weight_packed' has shape [64, 8], expected [64, 16]"},
    {"seven_bits", COMPRESSED(GROUP("a", "'num_bits': 7, 'group_size': 32")), 64,
     "weight_packed' holds integers, but the config states no width"},
    {"lost_zero_points", INT4("'group_size': 32, 'symmetric': false"), 64,
     "weight_zero_point' is missing"},
    {"lost_order", INT4("'group_size': 32, 'actorder': 'group'"), 64, "weight_g_idx' is missing"},
    {"lost_zero_points_of_one_width",
     COMPRESSED(GROUP("a", "'num_bits': 4, 'group_size': 32, 'symmetric': false") ", " GROUP(
         "b", "'num_bits': 8, 'symmetric': true")),
     64, "weight_zero_point' is missing"},
    {"lost_order_that_is_inherited",
     INT4("'group_size': 32, 'desc_act': true, 'dynamic': {'bits': 4}"), 64,
     "weight_g_idx' is missing"},
    {"no_config", "'quantization_config': null", 64, "weight_packed'"},
};

static const char *unfit_name(int row) {
    return UNFIT[row].name;
}

TEST_ROWS(integers, refuses_scheme, MOE4_COUNT_OF(UNFIT), unfit_name) {
    test_model *model = packed(UNFIT[row].config, UNFIT[row].width, 2, MOE4_BF16, 0);
    CHECK(test_model_load(model, NULL) != MOE4_OK);
    CHECK_CONTAINS(moe4_last_error(), UNFIT[row].message);
    test_output output = RUN_MOE4("inspect", model->folder);
    CHECK_CONTAINS(test_format("%s%s", output.out, output.err), UNFIT[row].message);
}

static const struct {
    const char *name, *layout, *members, *message;
} CONTRADICTED[] = {
    {"marlin", "gptq", GPTQ4("'checkpoint_format': 'marlin'"), "checkpoint_format is 'marlin'"},
    {"old_marlin", "gptq", GPTQ4("'is_marlin_format': true"), "is_marlin_format is set"},
    {"two_formats", "gptq", GPTQ4("'checkpoint_format': 'gptq', 'format': 'gptq_v2'"),
     "format is 'gptq_v2', but checkpoint_format is 'gptq'"},
    {"rotation", "gptq", GPTQ4("'rotation': 'hadamard'"), "rotation is set"},
    {"adapter", "gptq", GPTQ4("'dynamic': {'+:.*up_proj': {'adapter': {'rank': 8}}}"), "adapter"},
    {"gemv", "awq", "'quantization_config': {'quant_method': 'awq', 'version': 'gemv'}",
     "version is 'gemv', and of awq moe4 reads gemm"},
    {"other_method", "awq", GPTQ4("'sym': true"), "qweight' has shape [64, 4], expected [8, 32]"},
    {"not_symmetric", "gptq", GPTQ4("'sym': true"), "not that of the symmetric weights"},
    {"three_bits_less_one", "gptq_v2",
     GPTQ("'bits': 8, 'group_size': 32, 'dynamic': {'a': {'bits': 3}, 'b': {'bits': 2}}"),
     "up_proj.qzeros' has"},
    {"quantized_as_it_runs", "plain_f32", "'quantization_config': {'quant_method': 'bitnet'}",
     "quant_method is 'bitnet'"},
    {"no_method", "gptq", "'quantization_config': null", "0.down_proj.qweight'"},
};

static const char *contradicted_name(int row) {
    return CONTRADICTED[row].name;
}

TEST_ROWS(integers, refuses_config, MOE4_COUNT_OF(CONTRADICTED), contradicted_name) {
    test_model *model = test_model_of_layout(CONTRADICTED[row].layout);
    test_model_configure(model, CONTRADICTED[row].members);
    test_model_write(model);
    test_output output = RUN_MOE4("inspect", model->folder, "--layer", "1");
    CHECK_CONTAINS(test_format("%s%s", output.out, output.err), CONTRADICTED[row].message);
}

static void check_refused(const test_model *model, const char *name, const char *message) {
    message = test_format("tensor '%s'%s", name, message);
    CHECK_FAILS(test_model_load_block(model, &(moe4_layer_desc){0}), MOE4_ERROR_UNSUPPORTED,
                message);
    test_output output = RUN_MOE4("inspect", model->folder, "--layer", "1");
    CHECK_EXIT(output, 1);
    CHECK_CONTAINS(output.out, message);
}

TEST(integers, only_the_plain_order_is_followed) {
    static const char *const cases[][2] = {
        {"gptq", "model.layers.1.mlp.experts.1.up_proj.g_idx"},
        {"compressed_int4", "model.layers.1.mlp.experts.1.up_proj.weight_g_idx"},
        {"compressed_integers", "model.layers.1.mlp.gate.weight_g_idx"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_model *model = test_model_of_layout(cases[i][0]);
        int32_t *order = test_model_set(model, cases[i][1], MOE4_I32, 1, (int64_t[]){64}, 0);
        for (int column = 0; column < 64; column++)
            order[column] = column / 32;
        CHECK_OK(test_model_load_block(model, &(moe4_layer_desc){0}));
        order[31] = 1;
        order[32] = 0;
        check_refused(model, cases[i][1], " puts column 31 in group 1");
    }
}

TEST(integers, a_zero_point_that_wrapped_is_refused_only_in_the_first_gptq) {
    test_model *model = test_model_of_layout("gptq");
    moe4_tensor old = *test_model_tensor(model, "1.up_proj.qzeros");
    ((uint8_t *)test_model_set(model, old.name, MOE4_I32, 2, old.shape, 0x77))[17] = 0xf7;
    check_refused(model, old.name, " has 15 in row 3, group 1");
    test_model_configure(model, GPTQ4("'format': 'gptq_v2'"));
    CHECK_OK(test_model_load_block(model, &(moe4_layer_desc){0}));
}

TEST(integers, symmetric_zero_points_tell_the_two_gptq_formats_apart) {
    test_model *model = test_model_of_layout("gptq");
    for (int i = 0; i < 6; i++) {
        static const char *const projections[] = {"gate", "up", "down"};
        moe4_tensor old =
            *test_model_tensor(model, test_format("%d.%s_proj.qzeros", i / 3, projections[i % 3]));
        test_model_set(model, old.name, MOE4_I32, 2, old.shape, 0x77);
    }
    test_model_configure(model, GPTQ4("'sym': true"));
    CHECK_OK(test_model_load_block(model, &(moe4_layer_desc){0}));
    test_model_configure(model, GPTQ4("'sym': true, 'format': 'gptq_v2'"));
    CHECK_FAILS(test_model_load_block(model, &(moe4_layer_desc){0}), MOE4_ERROR_UNSUPPORTED,
                "qzeros' has 7 in row 0");
}

TEST(integers, gptqs_own_file_must_agree_with_the_config) {
    static const char *const cases[][2] = {
        {"{\"bits\": 4}", NULL},
        {"{\"checkpoint_format\": \"gptq_v2\"}", "name both gptq and gptq_v2"},
        {"{\"rotation\": \"hadamard\"}", "rotation is set"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_model *model = test_model_of_layout("gptq");
        test_model_write(model);
        test_write_file(test_format("%s/quantize_config.json", model->folder), cases[i][0],
                        strlen(cases[i][0]));
        test_output output = RUN_MOE4("inspect", model->folder, "--layer", "1");
        CHECK_EXIT(output, cases[i][1] ? 2 : 0);
        CHECK_CONTAINS(output.err, cases[i][1] ? cases[i][1] : "");
    }
}

TEST(integers, an_input_scale_that_may_be_for_fp8_is_not_given_to_nvfp4) {
    test_model *model = test_model_of_layout("modelopt_w4a8");
    test_model_configure(
        model,
        "'quantization_config': {'quant_method': 'modelopt', 'quant_algo': 'MIXED_PRECISION', "
        "'quantized_layers': {'a.experts': {'quant_algo': 'NVFP4'}, 'b.experts': {'quant_algo': "
        "'W4A8_NVFP4_FP8'}}}");
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(model, &desc));
    CHECK(!desc.up->input_scales);
}

TEST(integers, no_tensor_of_one_expert_is_dropped) {
    static const char *const cases[][2] = {{"compressed_int4", "weight_zero_point"},
                                           {"modelopt_int4", "pre_quant_scale"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_model *model = test_model_of_layout(cases[i][0]);
        const char *name = test_format("model.layers.1.mlp.experts.1.up_proj.%s", cases[i][1]);
        test_model_set(model, name, MOE4_I32, 2, (int64_t[]){4, 2}, 0);
        check_refused(model, name, "");
    }
}

TEST(integers, autogptqs_biases_are_applied) {
    test_model *model = test_model_of_layout("gptq");
    for (int expert = 0; expert < 2; expert++)
        test_model_set(model, test_format("model.layers.1.mlp.experts.%d.up_proj.bias", expert),
                       MOE4_F16, 1, (int64_t[]){32}, 0x3c);
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(model, &desc));
    CHECK(desc.up->biases[1][31] == moe4_f16_to_f32(0x3c3c) && !desc.gate->biases);
}

TEST(integers, a_router_is_not_rounded_and_streams_stay_in_place) {
    test_model *model = test_model_of_layout("compressed_integers");
    moe4_layer_desc desc;
    CHECK_OK(test_model_load_block(model, &desc));
    CHECK_EQUAL(desc.router->logits->format, MOE4_FORMAT_F32);
    CHECK(desc.gate->format == MOE4_FORMAT_AFFINE4 && desc.up->format == MOE4_FORMAT_AFFINE8);
    const moe4_tensor *first = test_model_tensor(model, "0.up_proj.weight_packed");
    const moe4_tensor *second = test_model_tensor(model, "1.up_proj.weight_packed");
    CHECK_EQUAL((intptr_t)desc.up->weights[1] - (intptr_t)desc.up->weights[0],
                (intptr_t)second->position - (intptr_t)first->position);
}

TEST(integers, a_zero_scale_is_healthy_where_q_is_z) {
    test_model *model = packed(INT4("'group_size': 32"), 64, 2, MOE4_BF16, 0x33);
    memset((uint8_t *)test_model_tensor(model, "1.up_proj.weight_scale")->data + 2, 0, 2);
    test_model_write(model);
    CHECK_CONTAINS(RUN_MOE4("inspect", model->folder).out, "has zero in row 0, column 1");
    memset((uint8_t *)test_model_tensor(model, "1.up_proj.weight_packed")->data + 16, 0x33, 16);
    test_model_write(model);
    CHECK_EXIT(RUN_MOE4("inspect", model->folder), 0);
}
