/* Blocks and names of released checkpoints that transformers does not write. */
#include "tests/checkpoint/model.h"

#include <math.h>

#define BLOCK "model.layers.3.mlp."

static void add_matrix(test_model *model, const char *name, int64_t rows, int64_t columns) {
    test_model_set(model, test_format("%s.weight", name), MOE4_BF16, 2, (int64_t[]){rows, columns},
                   0);
}

static void add_mlp(test_model *model, const char *prefix, const char *const names[3],
                    int64_t outer, int64_t inner) {
    for (int p = 0; p < 3; p++)
        add_matrix(model, test_format("%s%s", prefix, names[p]), p < 2 ? inner : outer,
                   p < 2 ? outer : inner);
}

#define K3 "language_model.model.layers.3.block_sparse_moe."

static test_model *kimi_k3(const char *members) {
    test_model *model = test_model_empty();
    test_model_configure(
        model, test_format("'model_type': 'kimi_k3', 'text_config': {'model_type': 'kimi_linear', "
                           "'num_experts_per_token': 1, 'num_shared_experts': 2, 'hidden_act': "
                           "'situ', 'routed_expert_hidden_size': 32, 'rms_norm_eps': 0.5, %s}",
                           members));
    for (int expert = 0; expert < TEST_MODEL_EXPERTS; expert++)
        add_mlp(model, test_format(K3 "experts.%d.", expert), (const char *[]){"w1", "w3", "w2"},
                32, 64);
    add_mlp(model, K3 "shared_experts.", (const char *[]){"gate_proj", "up_proj", "down_proj"}, 64,
            128);
    add_matrix(model, K3 "gate", 2, 64);
    add_matrix(model, K3 "routed_expert_down_proj", 32, 64);
    add_matrix(model, K3 "routed_expert_up_proj", 64, 32);
    test_model_set(model, K3 "gate.e_score_correction_bias", MOE4_F32, 1, (int64_t[]){2}, 0);
    test_model_set(model, K3 "routed_expert_norm.weight", MOE4_BF16, 1, (int64_t[]){32}, 0x40);
    test_model_write(model);
    return model;
}

TEST(families, kimi_k3_has_soft_caps_and_a_norm_before_its_last_projection) {
    moe4_layer_desc desc;
    CHECK_OK(test_model_load(kimi_k3("'latent_moe_use_norm': true, 'activation_situ_beta': 4, "
                                     "'activation_situ_linear_beta': 25"),
                             &desc));
    CHECK(desc.router && desc.latent_in->rows == 32 && desc.latent_out->rows == 64);
    for (const moe4_layer_desc *each = &desc; each; each = each->shared)
        CHECK(each->activation == MOE4_ACTIVATION_SOFT_CAPPED_SILU && each->activation_limit == 4 &&
              each->activation_up_limit == 25);
    CHECK(desc.shared && !desc.latent_in_norm && desc.latent_out_norm->epsilon == 0.5f);
    CHECK(desc.latent_out_norm->scales[31] == 3);

    CHECK_OK(test_model_load(kimi_k3("'activation_situ_beta': null"), &desc));
    CHECK(desc.activation_limit == 1 && isinf(desc.activation_up_limit) && !desc.router);
    CHECK_CONTAINS(desc.missing_parts, "unsupported tensor '" K3 "routed_expert_norm.weight'");
}

static test_model *qwen3_vl(int64_t width) {
    test_model *model = test_model_empty();
    test_model_configure(
        model,
        test_format("'model_type': 'qwen3_vl_moe', 'moe_intermediate_size': %d", (int)width));
    uint16_t *both = test_model_set(model, QWEN_EXPERTS "gate_up_proj", MOE4_BF16, 3,
                                    (int64_t[]){2, 64, 2 * width}, 0);
    both[width + 1] = 0x3f80; /* the second row of up, in its first column */
    test_model_set(model, QWEN_EXPERTS "down_proj", MOE4_BF16, 3, (int64_t[]){2, width, 64}, 0);
    test_model_write(model);
    return model;
}

TEST(families, qwen3_vl_is_transposed_unless_no_shape_can_show_it) {
    moe4_layer_desc desc;
    CHECK_OK(test_model_load(qwen3_vl(16), &desc));
    CHECK_EQUAL(((const uint16_t *)desc.up->weights[0])[64], 0x3f80);
    CHECK_FAILS(test_model_load(qwen3_vl(32), NULL), MOE4_ERROR_FILE, "down_proj' has shape");
}

static const struct {
    const char *name;
    moe4_dtype dtype;
    int64_t top_k;
    uint8_t last_byte;
    const char *fault;
} TABLES[] = {
    {"i64", MOE4_I64, 1, 0, NULL},
    {"i32", MOE4_I32, 1, 0, NULL},
    {"negative", MOE4_I32, 1, 0xff, "tid2eid' gives token 4 an expert outside 0 to 1"},
    {"high_half", MOE4_I64, 1, 1, "tid2eid' gives token 4 an expert outside 0 to 1"},
    {"floats", MOE4_F32, 1, 0, "tid2eid' has dtype"},
    {"top_k", MOE4_I64, 2, 0, "tid2eid' has shape"},
};

static const char *table_name(int row) {
    return TABLES[row].name;
}

TEST_ROWS(families, deepseek_v4_routes_by_a_sound_table, MOE4_COUNT_OF(TABLES), table_name) {
    test_model *model = test_model_base();
    test_model_configure(model, "'model_type': 'deepseek_v4', 'num_experts_per_tok': 1, "
                                "'n_shared_experts': 0, 'num_hash_layers': 4, "
                                "'topk_method': 'noaux_tc'");
    add_matrix(model, BLOCK "gate", 2, 64);
    uint8_t *table = test_model_set(model, BLOCK "gate.tid2eid", TABLES[row].dtype, 2,
                                    (int64_t[]){5, TABLES[row].top_k}, 0);
    size_t bytes = test_model_tensor(model, "tid2eid")->bytes;
    table[bytes / 5] = 1;
    table[bytes - 1] = TABLES[row].last_byte;
    test_model_write(model);
    moe4_layer_desc desc;
    CHECK_OK(test_model_load(model, &desc));
    test_output output = RUN_MOE4("inspect", model->folder);
    CHECK_EXIT(output, TABLES[row].fault != NULL);
    CHECK_CONTAINS(output.out, TABLES[row].fault ? TABLES[row].fault : "run needs    x, token_ids");
    CHECK_EQUAL(!desc.router, TABLES[row].fault != NULL);
    if (desc.router) {
        CHECK(desc.router->vocabulary == 5 && !desc.router->selection_bias);
        CHECK_BYTES(desc.router->token_experts, ((int32_t[]){0, 1, 0, 0, 0}), 5 * sizeof(int32_t));
    }
}
