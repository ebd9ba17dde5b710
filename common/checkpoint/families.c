#include "common/checkpoint/families.h"

const char *const moe4_layer_prefixes[] = {"model.layers.", "model.language_model.layers.",
                                           "language_model.model.layers.", NULL};

const moe4_layout moe4_layouts[] = {
    {/* ModelOpt */
     .format = MOE4_FORMAT_NVFP4,
     .weight = ".weight",
     .weight_dtype = MOE4_U8,
     .scale = ".weight_scale",
     .global_scale = ".weight_scale_2",
     .unused = {".input_scale", ".input_quantizer._amax", ".weight_quantizer._amax"}},
    {.format = MOE4_FORMAT_BF16, .stacks = true, .weight = ".weight", .weight_dtype = MOE4_BF16},
    {0},
};

static const moe4_arrangement ONE_BY_ONE = {
    .sources = {{"gate_proj", 0, 1}, {"up_proj", 0, 1}, {"down_proj", 0, 1}}};

static const moe4_arrangement STACKED_GATE_FIRST = {
    .stacked = true,
    .sources = {{"gate_up_proj", 0, 2}, {"gate_up_proj", 1, 2}, {"down_proj", 0, 1}}};

const moe4_family moe4_families[] = {
    {.model_types = {"gemma4", "gemma4_text"},
     .experts = ".experts.",
     .arrangements = {&ONE_BY_ONE, &STACKED_GATE_FIRST},
     .intermediate_key = "moe_intermediate_size",
     .top_k_keys = {"top_k_experts", "num_experts_per_tok"},
     .activation_keys = {"hidden_activation", "hidden_act"},
     .activation = MOE4_ACTIVATION_GELU_TANH},
    {.model_types = {"qwen3_moe"},
     .experts = ".mlp.experts.",
     .arrangements = {&ONE_BY_ONE, &STACKED_GATE_FIRST},
     .intermediate_key = "moe_intermediate_size",
     .top_k_keys = {"num_experts_per_tok"},
     .activation_keys = {"hidden_act", "hidden_activation"},
     .activation = MOE4_ACTIVATION_SILU},
    {.experts = NULL},
};
