/* Keys by which transformers or an engine changes a block. */
#include "tests/checkpoint/model.h"

#define DEEPSEEK "'model_type': 'deepseek_v3', 'n_group': 1, 'topk_group': 1, "
#define QWEN3_5 "'model_type': 'qwen3_5_moe', 'shared_expert_intermediate_size': 64, "
#define OLMOE "'model_type': 'olmoe', 'intermediate_size': 64, "
#define QUANTIZED(members) "'quantization_config': {" members "}"

/* `members` has the value in place of its %s. */
static const struct {
    const char *key, *members, *neutral, *changed;
    bool only_router;
} KEYS[] = {
    {"swiglu_limit", DEEPSEEK "'swiglu_limit': %s", "null", "10", false},
    {"swiglu_limits", "'swiglu_limits': %s", "[0, null, 1e308, {'__float__': 'Infinity'}]",
     "[0, 0, 0, 7]", false},
    {"swiglu_limits_shared", DEEPSEEK "'swiglu_limits_shared': %s", "[]", "[16]", false},
    {"hidden_act_alpha", "'hidden_act_alpha': %s", "1", "1.702", false},
    {"hidden_activation", "'hidden_activation': %s", "'swish'", "'gelu_new'", false},
    {"hidden_act", "'text_config': {}, 'hidden_act': %s", "'silu'", "'gelu_new'", false},
    {"n_routed_experts", "'n_routed_experts': %s", "2", "4", false},
    {"shared_expert_intermediate_size", "'shared_expert_intermediate_size': %s", "0", "64", false},
    {"n_shared_experts", QWEN3_5 "'n_shared_experts': %s", "1", "2", false},
    {"mlp_bias", OLMOE "'mlp_bias': %s", "false", "true", false},
    {"enable_moe_block", "'enable_moe_block': %s", "true", "false", false},
    {"quantize_activations", "'quantize_activations': %s", "false", "true", false},
    {"model_file", "'model_file': %s", "null", "'own.py'", false},
    {"text_config/swiglu_limit", "'text_config': {'swiglu_limit': %s}", "0", "10", false},
    {"per_layer_config/swiglu_limit",
     "'per_layer_config': {'3': {'head_dim': 512, 'swiglu_limit': %s}}", "0", "7", false},
    {"mlp_up_softcap", "'mlp_up_softcap': %s", "null", "25", false},
    {"routed_expert_hidden_size", "'routed_expert_hidden_size': %s", "null", "32", false},
    {"moe_layers_enum", "'moe_layers_enum': %s", "'2,3'", "'2,30'", false},
    {"moe_layer_end_index", "'moe_layer_end_index': %s", "-1", "2", false},
    {"expert_layer_period", "'expert_layer_offset': 1, 'expert_layer_period': %s", "2", "4", false},
    {"moe_sparsity_config", QUANTIZED("'moe_sparsity_config': %s"), "null", "{'method': 'novice'}",
     false},
    {"outer/moe_sparsity_config",
     "'text_config': {" QUANTIZED("") "}, " QUANTIZED("'moe_sparsity_config': %s"), "{}",
     "{'a': 1}", false},
    {"compression_config/transform_config", "'compression_config': {'transform_config': %s}", "{}",
     "{'a': 1}", false},
    {"output_activations", QUANTIZED("'config_groups': {'a': {'output_activations': %s}}"), "null",
     "{'num_bits': 8}", false},
    {"weight_scale_encoding", QUANTIZED("'quantized_layers': {'a': {'weight_scale_encoding': %s}}"),
     "null", "'csf'", false},
    {"quant_algo", QUANTIZED("'quantization': {'quant_algo': %s}"), "'NVFP4'", "'NVFP4_SVD'",
     false},
    {"first_k_dense_replace", DEEPSEEK "'first_k_dense_replace': %s", "3", "4", false},
    {"moe_layer_freq", DEEPSEEK "'moe_layer_freq': %s", "3", "2", false},
    {"mlp_only_layers", "'mlp_only_layers': %s", "[2]", "[3]", false},

    {"scoring_func", DEEPSEEK "'scoring_func': %s", "'sigmoid'", "'softmax'", true},
    {"topk_method", DEEPSEEK "'topk_method': %s", "'noaux_tc'", "'greedy'", true},
    {"num_hash_layers", DEEPSEEK "'num_hash_layers': %s", "0", "4", true},
    {"routed_scaling_factor", DEEPSEEK "'routed_scaling_factor': %s", "1.5", "null", true},
    {"num_expert_group", DEEPSEEK "'num_expert_group': %s", "1", "2", true},
    {"norm_topk_prob", QWEN3_5 "'norm_topk_prob': %s", "true", "false", true},
    {"null/norm_topk_prob", QWEN3_5 "'norm_topk_prob': %s", "1", "null", true},
    {"text/norm_topk_prob", "'norm_topk_prob': %s", "true", "'false'", true},
    {"outer/norm_topk_prob", "'text_config': {}, 'norm_topk_prob': %s", "false", "true", true},
    {"olmoe/routed_scaling_factor", OLMOE "'routed_scaling_factor': %s", "1", "2.5", true},
    {"olmoe/n_group", OLMOE "'topk_group': 1, 'n_group': %s", "1", "2", true},
    {"moe_norm_min", "'moe_norm_min': %s", "1e-12", "0.5", true},
    {"moe_router_logit_softcapping", "'moe_router_logit_softcapping': %s", "0", "30", true},
    {"block_configs/scoring_func", "'block_configs': [{}, {}, {}, {'scoring_func': %s}]",
     "'softmax'", "'sigmoid'", true},
};

static const char *key_name(int row) {
    return KEYS[row].key;
}

/* Base with a router, and whatever else its family has. */
static test_model *whole_block(int row, const char *value) {
    static const char *const shared[] = {"gate_proj", "up_proj", "down_proj"};
    const char *members = KEYS[row].members, *place = strstr(members, "%s");
    test_model *model = test_model_base();
    test_model_configure(model, test_format("'num_experts_per_tok': 1, %.*s%s%s",
                                            (int)(place - members), members, value, place + 2));
    test_model_set(model, "model.layers.3.mlp.gate.weight", MOE4_BF16, 2, (int64_t[]){2, 64}, 0);
    bool deepseek = strstr(members, DEEPSEEK), qwen = strstr(members, QWEN3_5);
    for (int i = 0; i < 3 && (deepseek || qwen); i++)
        test_model_set(
            model,
            test_format("model.layers.3.mlp.shared_expert%s.%s.weight", qwen ? "" : "s", shared[i]),
            MOE4_BF16, 2, (int64_t[]){64, 64}, 0);
    if (deepseek)
        test_model_set(model, "model.layers.3.mlp.gate.e_score_correction_bias", MOE4_F32, 1,
                       (int64_t[]){2}, 0);
    if (qwen)
        test_model_set(model, "model.layers.3.mlp.shared_expert_gate.weight", MOE4_BF16, 2,
                       (int64_t[]){1, 64}, 0);
    test_model_write(model);
    return model;
}

TEST_ROWS(stated_keys, pass_only_if_neutral, MOE4_COUNT_OF(KEYS), key_name) {
    moe4_layer_desc whole, desc;
    CHECK_OK(test_model_load(whole_block(row, KEYS[row].neutral), &whole));
    CHECK(whole.router);

    test_model *model = whole_block(row, KEYS[row].changed);
    CHECK_EQUAL(test_model_load(model, &desc) == MOE4_OK, KEYS[row].only_router);
    if (KEYS[row].only_router) {
        CHECK(!desc.router && !desc.shared == !whole.shared);
        CHECK(moe4_checkpoint_require_router(test_open_checkpoint(model->folder), 3) != MOE4_OK);
        CHECK_EXIT(RUN_MOE4("inspect", model->folder), 1);
    }
    const char *slash = strchr(KEYS[row].key, '/');
    CHECK_CONTAINS(moe4_last_error(), slash ? slash + 1 : KEYS[row].key);
}

TEST(stated_keys, hold_under_like) {
    test_model *model = test_model_base();
    test_model_configure(model, "'model_type': 'step3p7', 'swiglu_limits': [7.0]");
    test_model_write(model);
    model->like = "qwen3_moe";
    CHECK_FAILS(test_model_load(model, NULL), MOE4_ERROR_UNSUPPORTED,
                "config.json: unsupported setting: swiglu_limits is 7.0, but moe4 computes this "
                "qwen3_moe block with none");
}
