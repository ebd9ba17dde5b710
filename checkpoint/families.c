/* scripts/fixtures/all_types.py checks these rows against transformers. */
#include "checkpoint/families.h"

#include <math.h>
#include <string.h>

/* Some releases of transformers repeat "language_model." when they save a fine-tuned model. */
const char *const moe4_layer_prefixes[] = {
    "model.layers.",
    "model.language_model.layers.",
    "model.language_model.language_model.layers.",
    "model.language_model.language_model.language_model.layers.",
    "language_model.model.layers.",
    "language_model.layers.",
    "backbone.layers.",
    "language_model.backbone.layers.",
    "model.decoder.layers.",
    "model.llm.layers.",
    "thinker.model.layers.",
    "layers.",
    NULL};

const char *const moe4_activation_spellings[] = {
    [MOE4_ACTIVATION_SILU] = "silu swish",
    [MOE4_ACTIVATION_GELU_TANH] = "gelu_pytorch_tanh gelu_new gelu_tanh",
    [MOE4_ACTIVATION_RELU2] = "relu2",
    [MOE4_ACTIVATION_CLAMPED_SWIGLU] = "silu swish swigluoai",
    [MOE4_ACTIVATION_GELU] = "gelu",
    [MOE4_ACTIVATION_CLAMPED_SILU] = "silu swish",
    [MOE4_ACTIVATION_SILU_THEN_CLAMP] = "silu swish",
    [MOE4_ACTIVATION_SOFT_CAPPED_SILU] = "situ silu"};

const char *const moe4_scoring_spellings[] = {[MOE4_SCORING_SOFTMAX] = "softmax",
                                              [MOE4_SCORING_TOP_SOFTMAX] = "softmax",
                                              [MOE4_SCORING_SIGMOID] = "sigmoid",
                                              [MOE4_SCORING_SQRT_SOFTPLUS] = "sqrtsoftplus"};

/* ---- Names ---- */

#define SEPARATE .sources = {"gate_proj", "up_proj", "down_proj"}
#define NUMERALS .sources = {"w1", "w3", "w2"}
#define JOINED .sources = {"gate_up_proj", "gate_up_proj", "down_proj"}
#define FUSED JOINED, .bare = true
#define LINEARS .sources = {"input_linear", "input_linear", "output_linear"}

static const moe4_arrangement ONE_BY_ONE = {"experts.", SEPARATE, .numbered = true};
static const moe4_arrangement UNDER_MOE = {"moe.experts.", SEPARATE, .numbered = true};
static const moe4_arrangement MIXTRAL = {"experts.", NUMERALS, .numbered = true};
static const moe4_arrangement STACKED = {"experts.", FUSED};
static const moe4_arrangement STACKED_APART = {"experts.", SEPARATE, .bare = true};
static const moe4_arrangement TRANSPOSED = {"experts.", FUSED, .transposed = true};
static const moe4_arrangement GPT_OSS = {"experts.", FUSED, .transposed = true,
                                         .interleaved = true};
static const moe4_arrangement ARIA = {"experts.", {"fc1", "fc1", "fc2"}, .transposed = true};
static const moe4_arrangement INKLING = {
    "experts.", {"w13_weight", "w13_weight", "w2_weight"}, .bare = true, .interleaved = true};
static const moe4_arrangement GRANITE = {"", LINEARS};
static const moe4_arrangement STEP = {"", SEPARATE, .in_block = "moe."};
static const moe4_arrangement MLX = {"switch_mlp.", SEPARATE, .of_mlx = true};
static const moe4_arrangement MLX_EXPERTS = {"experts.", SEPARATE, .of_mlx = true};
static const moe4_arrangement MLX_GEMMA4 = {"experts.switch_glu.", SEPARATE, .of_mlx = true};
static const moe4_arrangement MLX_NEMOTRON = {"switch_mlp.", .sources = {NULL, "fc1", "fc2"},
                                              .of_mlx = true};

static const moe4_arrangement SHARED_EXPERT = {"shared_expert.", SEPARATE};
static const moe4_arrangement SHARED_EXPERTS = {"shared_experts.", SEPARATE};
static const moe4_arrangement SHARED_NUMERALS = {"shared_experts.", NUMERALS};
static const moe4_arrangement SHARED_JOINED = {"shared_experts.", JOINED};
/* transformers saves Hy4's under a name that it meant for attention. */
static const moe4_arrangement SHARED_HY4 = {"shared_experts.",
                                            .sources = {"linear_gate", "up_proj", "down_proj"}};
static const moe4_arrangement SHARED_MLP = {"shared_mlp.", SEPARATE};
static const moe4_arrangement SHARED_GRANITE = {MOE4_BESIDE_BLOCK "shared_mlp.", LINEARS};
static const moe4_arrangement SHARED_STEP = {MOE4_BESIDE_BLOCK "share_expert.", SEPARATE};
static const moe4_arrangement SHARED_MLX_STEP = {"share_expert.", SEPARATE};

/* ---- Parts of rows. No two in a row set the same field. ---- */

#define FAMILY(family, ...) .name = family, .model_types = {__VA_ARGS__}

/* Released checkpoints, transformers and mlx-lm may each have their own name for the block. */
#define IN_BLOCKS(...)                                                                             \
    .blocks = {__VA_ARGS__}, .arrangements = {&ONE_BY_ONE, &STACKED, &MLX, &MLX_EXPERTS}
#define NUMERALS_IN(...)                                                                           \
    .blocks = {__VA_ARGS__}, .arrangements = {&MIXTRAL, &ONE_BY_ONE, &STACKED, &MLX, &MLX_EXPERTS}

#define WIDE .intermediate_key = "intermediate_size", .activation_key = "hidden_act"
#define NARROW .intermediate_key = "moe_intermediate_size", .activation_key = "hidden_act"
#define MLP_BLOCK IN_BLOCKS("mlp."), NARROW

#define ROUTER(kind, k, ...)                                                                       \
    .router.names = {__VA_ARGS__}, .router.scoring = MOE4_SCORING_##kind,                          \
    .router.top_k.fallback = (k)
#define NORM_TOPK_PROB(normalized) .router.normalize = {"norm_topk_prob", .fallback = (normalized)}
#define NORMALIZED .router.normalize = {NULL, .fallback = true}
#define SCALE(key, factor) .router.scale = {key, .fallback = (factor)}
#define GROUPS(count, chosen)                                                                      \
    .router.groups = {"n_group", .fallback = (count)},                                             \
    .router.top_groups = {"topk_group", .fallback = (chosen)}
#define BIAS(...) .vectors[MOE4_STORED_SELECTION_BIAS].names = {__VA_ARGS__}
#define CORRECTION "e_score_correction_bias"

#define SHARED(...) .shared.arrangements = {__VA_ARGS__}
#define SHARED_COUNT(key, experts) .shared.count = {key, .fallback = (experts)}
#define SHARED_WIDTH(key, columns) .shared.width = {key, .fallback = (columns)}

#define QWEN_SHARED(columns)                                                                       \
    SHARED(&SHARED_EXPERT), SHARED_WIDTH("shared_expert_intermediate_size", columns),              \
        .shared.logit = "shared_expert_gate"
#define DEEPSEEK_SHARED(experts) SHARED(&SHARED_EXPERTS), SHARED_COUNT("n_shared_experts", experts)

#define DEEPSEEK_ROUTER(k, count, chosen, factor)                                                  \
    ROUTER(SIGMOID, k, "gate"), BIAS("gate." CORRECTION), NORM_TOPK_PROB(true),                    \
        GROUPS(count, chosen), SCALE("routed_scaling_factor", factor)

#define DEEPSEEK_BLOCK(k, count, chosen, factor, dense_layers)                                     \
    MLP_BLOCK, DEEPSEEK_ROUTER(k, count, chosen, factor), DEEPSEEK_SHARED(1),                      \
        .leading_dense_layers = (dense_layers)

#define DEEPSEEK_V2_BLOCK(k)                                                                       \
    MLP_BLOCK, ROUTER(SOFTMAX, k, "gate"), GROUPS(0, 0),                                           \
        .router.groups_by_best = true, SCALE("routed_scaling_factor", 1), DEEPSEEK_SHARED(2),      \
        .dense_biased = {"mlp_bias", .fallback = false}

#define DEEPSEEK_V4_BLOCK(hashed)                                                                  \
    NUMERALS_IN("ffn.", "mlp."), NARROW, SWIGLU_LIMIT(10),                                         \
        .limits.shared = {"swiglu_limit", .fallback = 10}, ROUTER(SQRT_SOFTPLUS, 6, "gate"),       \
        .router.scoring_key = "scoring_func", NORMALIZED, SCALE("routed_scaling_factor", 1.5),     \
        BIAS("gate.bias", "gate." CORRECTION),                                                     \
        .router.table_layers = {"num_hash_layers", .fallback = (hashed)},                          \
        .vectors[MOE4_STORED_TOKEN_EXPERTS].names = {"gate.tid2eid"},                              \
        SHARED(&SHARED_NUMERALS, &SHARED_EXPERTS), SHARED_COUNT("n_shared_experts", 1),            \
        .dense_biased = {"mlp_bias", .fallback = false}

/* DeepSeek's, under the keys of Kimi, Ling and their like. */
#define KIMI_ROUTER(k, count, chosen, factor)                                                      \
    ROUTER(SIGMOID, k, "gate", "gate.gate_proj"),                                                  \
        .router.top_k.key = "num_experts_per_token num_experts_per_tok",                           \
        .router.normalize = {"moe_renormalize norm_topk_prob", .fallback = true},                  \
        .router.groups = {"num_expert_group n_group", .fallback = (count)},                        \
        .router.top_groups = {"topk_group", .fallback = (chosen)},                                 \
        SCALE("routed_scaling_factor", factor)

#define LING_BLOCK(k, count, chosen, factor, shared_experts, dense_layers)                         \
    MLP_BLOCK, KIMI_ROUTER(k, count, chosen, factor),                                              \
        BIAS("gate.expert_bias", "gate." CORRECTION), SHARED(&SHARED_EXPERTS),                     \
        SHARED_COUNT("num_shared_experts n_shared_experts", shared_experts),                       \
        .leading_dense_layers = (dense_layers)

#define SWIGLU_LIMIT(limit)                                                                        \
    .limits.clamped = MOE4_ACTIVATION_CLAMPED_SILU,                                                \
    .limits.routed = {"swiglu_limit", .fallback = (limit)}

#define LIMITS_BY_LAYER                                                                            \
    .limits = {.clamped = MOE4_ACTIVATION_SILU_THEN_CLAMP,                                         \
               .routed.key = "swiglu_limits expert_swiglu_limit_list",                             \
               .shared.key = "swiglu_limits_shared share_expert_swiglu_limit_list"}

#define GPT_OSS_EXPERTS                                                                            \
    .intermediate_key = "intermediate_size", .activation = MOE4_ACTIVATION_CLAMPED_SWIGLU,         \
    .limits = {.routed = {"swiglu_limit", .fallback = 7},                                          \
               .shared = {"swiglu_limit", .fallback = 7},                                          \
               .alpha = {"swiglu_alpha", .fallback = 1.702}}

#define GEMMA_BLOCK                                                                                \
    .blocks = {""}, .arrangements = {&ONE_BY_ONE, &STACKED, &MLX_GEMMA4, &UNDER_MOE},              \
    .intermediate_key = "moe_intermediate_size", .activation_key = "hidden_activation",            \
    .activation = MOE4_ACTIVATION_GELU_TANH, ROUTER(SOFTMAX, 0, "router.proj"), NORMALIZED,        \
    .router.needs_router_x = true,                                                                 \
    .vectors = {[MOE4_STORED_EXPERT_SCALES] = {.names = {"router.per_expert_scale"}},              \
                [MOE4_STORED_NORM_SCALES] = {{"router.scale"},                                     \
                                             .epsilon = {"rms_norm_eps", .fallback = 1e-6}}}

#define GRANITE_BLOCK                                                                              \
    .blocks = {"block_sparse_moe."}, .arrangements = {&ONE_BY_ONE, &GRANITE, &STACKED, &MLX},      \
    WIDE, ROUTER(TOP_SOFTMAX, 2, "router.layer", "router")
#define GRANITE_SHARED(columns)                                                                    \
    SHARED(&SHARED_GRANITE), SHARED_WIDTH("shared_intermediate_size", columns)

#define INKLING2_BLOCK                                                                             \
    .blocks = {"mlp."}, .arrangements = {&INKLING, &STACKED, &ONE_BY_ONE},                         \
    .intermediate_key = "moe_intermediate_size", .activation = MOE4_ACTIVATION_SOFT_CAPPED_SILU,   \
    .limits = {.routed = {"mlp_gate_softcap", .fallback = 4},                                      \
               .up = {"mlp_up_softcap", .fallback = 25}},                                          \
    ROUTER(SIGMOID, 8, "gate"), .router.scoring_key = "scoring_func", NORMALIZED,                  \
    SCALE("route_scale routed_scaling_factor", 8), BIAS("gate.bias", "gate." CORRECTION)

#define KOLIBRI_BLOCK                                                                              \
    MLP_BLOCK, ROUTER(SIGMOID, 6, "gate"), NORM_TOPK_PROB(false),                                  \
        BIAS(MOE4_BESIDE_BLOCK "moe.router.expert_bias", "gate." CORRECTION),                      \
        .router.bias_on_logits = true, SHARED(&SHARED_EXPERTS),                                    \
        SHARED_WIDTH("shared_expert_intermediate_size", 512)

#define MISTRAL_BLOCK                                                                              \
    NUMERALS_IN("mlp.", ""), NARROW, ROUTER(SOFTMAX, 4, "gate"), GROUPS(1, 1),                     \
        SCALE("routed_scaling_factor", 1), SHARED(&SHARED_EXPERTS, &SHARED_NUMERALS),              \
        SHARED_COUNT("n_shared_experts", 1)

const moe4_family moe4_families[] = {
    /* ---- Softmax routers ---- */

    {FAMILY("Gemma 4", "gemma4", "gemma4_text"), GEMMA_BLOCK, .matches_mlx = true},

    {FAMILY("DiffusionGemma", "diffusion_gemma", "diffusion_gemma_text"), GEMMA_BLOCK},

    {FAMILY("Qwen2-MoE", "qwen2_moe"), MLP_BLOCK, ROUTER(SOFTMAX, 4, "gate"), NORM_TOPK_PROB(false),
     QWEN_SHARED(5632)},

    {FAMILY("Qwen3-MoE", "qwen3_moe"), MLP_BLOCK, ROUTER(SOFTMAX, 8, "gate"), NORM_TOPK_PROB(false),
     .matches_mlx = true},

    {FAMILY("Qwen3-VL", "qwen3_vl_moe", "qwen3_vl_moe_text"), MLP_BLOCK, .may_be_transposed = true,
     ROUTER(SOFTMAX, 4, "gate"), NORMALIZED},

    {FAMILY("Qwen3-Omni", "qwen3_omni_moe", "qwen3_omni_moe_text"), MLP_BLOCK,
     ROUTER(SOFTMAX, 8, "gate"), NORM_TOPK_PROB(true)},

    {FAMILY("Qwen3-Omni's talker", "qwen3_omni_moe_talker_text"),
     .architectures = "Qwen3OmniMoeTalker*", MLP_BLOCK, ROUTER(SOFTMAX, 8, "gate"),
     NORM_TOPK_PROB(false), QWEN_SHARED(0)},

    {FAMILY("Qwen3-Next", "qwen3_next"), MLP_BLOCK, ROUTER(SOFTMAX, 10, "gate"),
     NORM_TOPK_PROB(true), QWEN_SHARED(512), .mlx_converts_by_experts = true, .matches_mlx = true},

    {FAMILY("Qwen3.5", "qwen3_5_moe", "qwen3_5_moe_text"), MLP_BLOCK, ROUTER(SOFTMAX, 8, "gate"),
     NORMALIZED, QWEN_SHARED(512), .matches_mlx = true,
     .no_layout = {"mlx", "qwen3_5_moe_text", "mlx-lm has only the whole model, qwen3_5_moe"}},

    {FAMILY("Qwen4", "qwen4_moe", "qwen4_moe_text"), MLP_BLOCK, ROUTER(SOFTMAX, 10, "gate"),
     NORM_TOPK_PROB(true), QWEN_SHARED(512)},

    {FAMILY("Qwen4-Exp", "qwen4_exp", "qwen4_exp_text"), MLP_BLOCK, ROUTER(SOFTMAX, 10, "gate"),
     NORM_TOPK_PROB(true), QWEN_SHARED(512)},

    {FAMILY("Mellum", "mellum"), MLP_BLOCK, ROUTER(SOFTMAX, 8, "gate"), NORM_TOPK_PROB(true)},

    {FAMILY("Lara", "lara_mini"), MLP_BLOCK, ROUTER(SOFTMAX, 4, "gate"), NORM_TOPK_PROB(true),
     SHARED(&SHARED_EXPERT), SHARED_WIDTH("shared_expert_intermediate_size", 512)},

    {FAMILY("Mixtral", "mixtral"), NUMERALS_IN("block_sparse_moe.", "mlp."), WIDE,
     ROUTER(SOFTMAX, 2, "gate"), NORMALIZED, .matches_mlx = true},

    {FAMILY("Mistral 4", "mistral4"), MISTRAL_BLOCK, NORM_TOPK_PROB(true)},

    {FAMILY("Mistral Large 4", "mistral_large4", "mistral_large4_text"), MISTRAL_BLOCK, NORMALIZED,
     .leading_dense_layers = 1},

    {FAMILY("MiniMax-M1", "minimax", "minimax_m1", "minimax_text_01"),
     NUMERALS_IN("block_sparse_moe.", "mlp."), WIDE, ROUTER(SOFTMAX, 2, "gate"), NORMALIZED},

    {FAMILY("OLMoE", "olmoe"), IN_BLOCKS("mlp."), WIDE, ROUTER(SOFTMAX, 8, "gate"),
     NORM_TOPK_PROB(false), .matches_mlx = true},

    {FAMILY("FlexOlmo", "flex_olmo"), IN_BLOCKS("mlp."), WIDE, ROUTER(SOFTMAX, 5, "gate"),
     NORM_TOPK_PROB(false)},

    {FAMILY("Jamba", "jamba"), IN_BLOCKS("feed_forward."), WIDE, ROUTER(SOFTMAX, 2, "router")},

    {FAMILY("Hunyuan", "hunyuan_v1_moe"), .architectures = "HunYuanMoEV1*", IN_BLOCKS("mlp."), WIDE,
     ROUTER(SOFTMAX, 1, "gate.wg"), .router.top_k.key = "moe_topk num_experts_per_tok", NORMALIZED,
     SHARED(&SHARED_MLP), SHARED_COUNT("num_shared_expert", 1)},

    {FAMILY("ERNIE 4.5", "ernie4_5_moe"), MLP_BLOCK, ROUTER(SOFTMAX, 6, "gate"),
     .router.top_k.key = "moe_k num_experts_per_tok", NORMALIZED,
     BIAS("moe_statics." CORRECTION, "gate.moe_statics." CORRECTION), SHARED(&SHARED_EXPERTS),
     SHARED_COUNT("moe_num_shared_experts", 2), .dense_biased = {"use_bias", .fallback = false}},

    {FAMILY("DeepSeek-V2", "deepseek_v2"), DEEPSEEK_V2_BLOCK(0)},

    {FAMILY("DeepSeek-OCR 2", "deepseek_ocr2", "deepseek_ocr2_text"), DEEPSEEK_V2_BLOCK(0)},

    {FAMILY("Unlimited-OCR", "unlimited_ocr", "unlimited_ocr_text"), DEEPSEEK_V2_BLOCK(6),
     .leading_dense_layers = 1},

    /* ---- Softmax over the chosen ---- */

    {FAMILY("Granite MoE", "granitemoe"), GRANITE_BLOCK, .matches_mlx = true},

    {FAMILY("Granite MoE", "granitemoeshared", "granitemoe_swa"), GRANITE_BLOCK, GRANITE_SHARED(0),
     .no_layout = {"mlx", "*", "mlx-lm has no such model"}},

    {FAMILY("Granite MoE", "granitemoehybrid"), GRANITE_BLOCK, GRANITE_SHARED(1024),
     .matches_mlx = true},

    {FAMILY("gpt-oss", "gpt_oss"), .blocks = {"mlp."},
     .arrangements = {&GPT_OSS, &MLX_EXPERTS, &ONE_BY_ONE}, GPT_OSS_EXPERTS, .biased = true,
     ROUTER(TOP_SOFTMAX, 4, "router"), .matches_mlx = true,
     .no_layout = {"compressed-tensors", "*",
                   "transformers has no modules for its packed experts"}},

    {FAMILY("OpenAI Privacy Filter", "openai_privacy_filter"), .blocks = {"mlp."},
     .arrangements = {&TRANSPOSED, &ONE_BY_ONE}, GPT_OSS_EXPERTS, .biased = true,
     ROUTER(TOP_SOFTMAX, 4, "router")},

    {FAMILY("Aria", "aria", "aria_text"), .blocks = {"mlp."},
     .arrangements = {&ARIA, &TRANSPOSED, &ONE_BY_ONE}, .intermediate_key = "intermediate_size",
     ROUTER(TOP_SOFTMAX, 2, "router"), .router.top_k.key = "moe_topk", SHARED(&SHARED_EXPERTS),
     SHARED_COUNT("moe_num_shared_experts", 2), .dense_biased = {"mlp_bias", .fallback = false}},

    {FAMILY("Command A", "cohere2_moe"), IN_BLOCKS("mlp."), WIDE, ROUTER(TOP_SOFTMAX, 2, "gate"),
     .router.scoring_key = "expert_selection_fn", NORM_TOPK_PROB(true), SHARED(&SHARED_EXPERTS),
     SHARED_COUNT("num_shared_experts", 0), .shared.averaged_by_default = true},

    /* ---- Sigmoid routers ---- */

    {FAMILY("DeepSeek-V3", "deepseek_v3"), DEEPSEEK_BLOCK(8, 8, 4, 2.5, 3), .matches_mlx = true},

    {FAMILY("DeepSeek-V3.2", "deepseek_v32"), DEEPSEEK_BLOCK(8, 8, 4, 2.5, 3)},

    {FAMILY("Kimi K2", "kimi_k2"), .architectures = "DeepseekV3*", DEEPSEEK_BLOCK(8, 8, 4, 2.5, 3)},

    {FAMILY("Kimi Linear and K3", "kimi_linear", "kimi_k3"), .architectures = "KimiK3*",
     NUMERALS_IN("block_sparse_moe.", "mlp."), NARROW, KIMI_ROUTER(8, 1, 1, 2.446),
     BIAS("gate." CORRECTION, CORRECTION), SHARED(&SHARED_EXPERTS),
     SHARED_COUNT("num_shared_experts n_shared_experts", 1), .leading_dense_layers = 1,
     .limits = {.routed = {"activation_situ_beta", 1, true},
                .shared = {"activation_situ_beta", 1, true},
                .up = {"activation_situ_linear_beta", INFINITY, true}},
     .latent_width = {"routed_expert_hidden_size", .fallback = 0},
     .latent_names = {"routed_expert_down_proj", "routed_expert_up_proj"},
     .vectors[MOE4_STORED_LATENT_OUT_NORM] = {{"routed_expert_norm.weight"},
                                              .present = {"latent_moe_use_norm", .fallback = false},
                                              .epsilon = {"rms_norm_eps", .fallback = 1e-6}}},

    {FAMILY("GLM-4.5", "glm4_moe"), DEEPSEEK_BLOCK(8, 1, 1, 1, 1), .matches_mlx = true},

    {FAMILY("GLM-4.5V", "glm4v_moe", "glm4v_moe_text"), DEEPSEEK_BLOCK(8, 1, 1, 1, 1)},

    {FAMILY("GLM-4.7-Flash", "glm4_moe_lite"), DEEPSEEK_BLOCK(4, 1, 1, 1.8, 1)},

    {FAMILY("GLM-5", "glm_moe_dsa"), DEEPSEEK_BLOCK(8, 1, 1, 2.5, 3)},

    {FAMILY("GLM-5.3-Flash", "glm5_next", "glm5_next_text"), DEEPSEEK_BLOCK(8, 1, 1, 2.5, 3),
     SWIGLU_LIMIT(10), .limits.shared = {"swiglu_limit", .fallback = 10}},

    {FAMILY("Hy3", "hy_v3"), MLP_BLOCK, ROUTER(SIGMOID, 8, "router.gate", "gate"), NORMALIZED,
     SCALE("router_scaling_factor", 2.826), BIAS("expert_bias", CORRECTION),
     SHARED(&SHARED_MLP, &SHARED_EXPERTS), SHARED_COUNT("num_shared_experts", 1),
     .dense_biased = {"mlp_bias", .fallback = false}, .leading_dense_layers = 1},

    /* Its shared expert has no limit. */
    {FAMILY("Hy4", "hy_v4", "hy_v4_vl", "hy_v4_vl_text"), MLP_BLOCK,
     DEEPSEEK_ROUTER(8, 1, 1, 2.827), SHARED(&SHARED_EXPERTS, &SHARED_HY4),
     SHARED_COUNT("n_shared_experts", 1), .leading_dense_layers = 1, SWIGLU_LIMIT(10)},

    {FAMILY("MiniMax-M2", "minimax_m2"), NUMERALS_IN("block_sparse_moe.", "mlp."), WIDE,
     ROUTER(SIGMOID, 8, "gate"), NORMALIZED, BIAS(CORRECTION)},

    {FAMILY("MiniMax-M3", "minimax_m3_vl", "minimax_m3_vl_text", "minimax_m3"),
     NUMERALS_IN("block_sparse_moe.", "mlp."), GPT_OSS_EXPERTS, ROUTER(SIGMOID, 4, "gate"),
     NORMALIZED, SCALE("routed_scaling_factor", 2), BIAS(CORRECTION, "gate." CORRECTION),
     SHARED(&SHARED_EXPERTS, &SHARED_JOINED), SHARED_WIDTH("shared_intermediate_size", 3072)},

    {FAMILY("Step 3.5", "step3p5", "step3p7"), .blocks = {"moe.", "mlp."},
     .arrangements = {&STEP, &ONE_BY_ONE, &STACKED, &MLX},
     .intermediate_key = "moe_intermediate_size", LIMITS_BY_LAYER,
     ROUTER(SIGMOID, 8, "gate", "gate.gate"), .router.top_k.key = "moe_top_k num_experts_per_tok",
     NORMALIZED, SCALE("moe_router_scaling_factor", 1),
     BIAS("router_bias", "gate." CORRECTION, "gate.router_bias"),
     SHARED(&SHARED_STEP, &SHARED_EXPERTS, &SHARED_MLX_STEP),
     SHARED_WIDTH("share_expert_dim share_expert_dims", 1280),
     .dense_biased = {"mlp_bias", .fallback = false}, .leading_dense_layers = 3},

    {FAMILY("Ling 2", "bailing_moe"), LING_BLOCK(8, 0, 0, 1, 1, 0)},

    {FAMILY("Ling 3", "bailing_hybrid"), .architectures = "BailingMoe*",
     LING_BLOCK(8, 8, 4, 2.5, 1, 2), LIMITS_BY_LAYER},

    {FAMILY("Param 2", "param2moe"), .architectures = "Glm4Moe*", LING_BLOCK(6, 1, 1, 2.5, 2, 1)},

    {FAMILY("Sarvam", "sarvam_moe"), .architectures = "Glm4Moe*", LING_BLOCK(6, 1, 1, 2.5, 1, 1)},

    {FAMILY("Sarvam MLA", "sarvam_mla"), .architectures = "DeepseekV3*",
     LING_BLOCK(8, 1, 1, 2.5, 1, 1)},

    {FAMILY("MiMo-V2", "mimo_v2_flash", "mimo_v2"), MLP_BLOCK, ROUTER(SIGMOID, 8, "gate"),
     BIAS("gate." CORRECTION), NORM_TOPK_PROB(true), GROUPS(1, 1),
     .router.scale = {"routed_scaling_factor", 1, true}, .leading_dense_layers = 1},

    {FAMILY("LFM2", "lfm2_moe"), NUMERALS_IN("feed_forward."),
     .intermediate_key = "moe_intermediate_size", ROUTER(SIGMOID, 4, "gate"), NORM_TOPK_PROB(true),
     .router.sum_epsilon = 1e-6f, SCALE("routed_scaling_factor", 1),
     .vectors[MOE4_STORED_SELECTION_BIAS] = {{"expert_bias"},
                                             .present = {"use_expert_bias", .fallback = true}},
     .leading_dense_layers = 2},

    {FAMILY("Nemotron", "nemotron_h"), .blocks = {"mixer."},
     .arrangements = {&ONE_BY_ONE, &STACKED_APART, &MLX_NEMOTRON},
     .intermediate_key = "moe_intermediate_size", .activation_key = "mlp_hidden_act",
     .activation = MOE4_ACTIVATION_RELU2, .gateless = true,
     .dense_biased = {"mlp_bias", .fallback = false},
     .latent_width = {"moe_latent_size", .fallback = 0},
     .latent_names = {"fc1_latent_proj", "fc2_latent_proj"},
     .layer_kind_keys = {"layers_block_type", "layer_types", "hybrid_override_pattern"},
     DEEPSEEK_ROUTER(2, 1, 1, 1), SHARED(&SHARED_EXPERTS),
     SHARED_WIDTH("moe_shared_expert_intermediate_size", 7688), .matches_mlx = true},

    {FAMILY("Llama 4", "llama4", "llama4_text"), .blocks = {"feed_forward."},
     .arrangements = {&ONE_BY_ONE, &TRANSPOSED, &MLX_EXPERTS}, WIDE, .weights_scale_input = true,
     ROUTER(SIGMOID, 1, "router"), SHARED(&SHARED_EXPERT), .matches_mlx = true,
     .no_layout = {"mlx", "llama4_text", "mlx-lm has experts only in the whole model, llama4"}},

    {FAMILY("A.X K1", "axk1"), DEEPSEEK_BLOCK(8, 8, 4, 2.5, 1),
     .vectors[MOE4_STORED_OUTPUT_NORM] = {{MOE4_BESIDE_BLOCK "post_mlp_layernorm.weight",
                                           "post_mlp_layernorm.weight"},
                                          .epsilon = {"rms_norm_eps", .fallback = 1e-6}}},

    {FAMILY("A.X K2", "axk2"), DEEPSEEK_BLOCK(8, 0, 0, 2.5, 1)},

    {FAMILY("Beam", "beam"), MLP_BLOCK, DEEPSEEK_ROUTER(8, 8, 4, 2.5), .leading_dense_layers = 3},

    {FAMILY("dots.llm1", "dots1"), MLP_BLOCK, ROUTER(SIGMOID, 0, "gate"), BIAS("gate." CORRECTION),
     NORM_TOPK_PROB(false), GROUPS(1, 1), SCALE("routed_scaling_factor", 1), DEEPSEEK_SHARED(0)},

    {FAMILY("dots3", "dots3_note", "dots3_note_text"), DEEPSEEK_BLOCK(8, 1, 1, 1, 1),
     SHARED_WIDTH("shared_experts_intermediate_size moe_shared_expert_intermediate_size", 1536)},

    {FAMILY("K-EXAONE", "exaone_moe"), MLP_BLOCK, ROUTER(SIGMOID, 8, "gate"),
     BIAS(CORRECTION, "gate." CORRECTION), NORM_TOPK_PROB(true), GROUPS(1, 1),
     SCALE("routed_scaling_factor", 2.5), SHARED(&SHARED_EXPERTS),
     SHARED_COUNT("num_shared_experts", 1), .leading_dense_layers = 1},

    {FAMILY("Flint", "flint"), MLP_BLOCK, ROUTER(SIGMOID, 6, "gate"), NORM_TOPK_PROB(true),
     SHARED(&SHARED_EXPERT), SHARED_WIDTH("shared_expert_intermediate_size", 1024),
     .leading_dense_layers = 2},

    {FAMILY("Inkling 2", "inkling2", "inkling2_text"), INKLING2_BLOCK},

    {FAMILY("Inkling 2 Loop", "inkling2_loop", "inkling2_loop_text"), INKLING2_BLOCK},

    {FAMILY("Kolibri", "kolibri1"), KOLIBRI_BLOCK},

    {FAMILY("Kolibri", "kolibri1_1"), KOLIBRI_BLOCK, .leading_dense_layers = 2},

    {FAMILY("Laguna", "laguna"), MLP_BLOCK, ROUTER(SIGMOID, 8, "gate", "gate.proj"), NORMALIZED,
     SCALE("moe_routed_scaling_factor", 1),
     .router.logit_cap = {.key = "moe_router_logit_softcapping"},
     BIAS("experts." CORRECTION, "gate." CORRECTION), SHARED(&SHARED_EXPERT, &SHARED_EXPERTS),
     SHARED_WIDTH("shared_expert_intermediate_size", 512), .leading_dense_layers = 1},

    {FAMILY("MiniCPM5", "minicpm5_moe"), DEEPSEEK_BLOCK(16, 1, 1, 3.66, 1)},

    {FAMILY("Muse Spark", "muse_spark", "muse_spark_text"), MLP_BLOCK, ROUTER(SIGMOID, 8, "gate"),
     NORMALIZED, .router.sum_epsilon = 1e-15f, SCALE("routed_scaling_factor", 1),
     .router.logit_factor = {"output_multiplier", .fallback = 0.1767766952966369},
     BIAS("gate." CORRECTION), .latent_width = {"moe_hidden_size", .fallback = 4096},
     .latent_names = {"pre_expert_proj", "post_expert_proj"},
     .vectors[MOE4_STORED_LATENT_IN_NORM] = {{"pre_expert_norm.weight"},
                                             .epsilon = {"rms_norm_eps", .fallback = 1e-5},
                                             .less_one = true},
     .vectors[MOE4_STORED_EXPERT_NORM] = {{"experts.post_expert_norm.weight"},
                                          .epsilon = {"post_norm_eps", .fallback = 1e-8},
                                          .less_one = true,
                                          .scales_first = true}},

    {FAMILY("Solar Open", "solar_open"), DEEPSEEK_BLOCK(8, 1, 1, 1, 0)},

    {FAMILY("Trinity", "afmoe"), MLP_BLOCK, ROUTER(SIGMOID, 6, "router.gate"), NORMALIZED,
     SCALE("route_scale", 1), BIAS("expert_bias"), SHARED(&SHARED_EXPERTS),
     SHARED_COUNT("num_shared_experts", 2), .leading_dense_layers = 1},

    /* ---- The square root of the softplus ---- */

    {FAMILY("DeepSeek-V4", "deepseek_v4"), DEEPSEEK_V4_BLOCK(3)},

    {FAMILY("DeepSeek-V4.1", "deepseek_v41", "deepseek_v41_text"), DEEPSEEK_V4_BLOCK(0)},
    {0}};

const moe4_family *moe4_find_family(const char *model_type) {
    for (const moe4_family *family = moe4_families; model_type && family->name; family++)
        for (int i = 0; i < MOE4_MAX_ALIASES && family->model_types[i]; i++)
            if (strcmp(family->model_types[i], model_type) == 0)
                return family;
    return NULL;
}
