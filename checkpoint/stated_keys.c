/* The keys by which transformers or an engine changes a block. Wherever a config has one, it must
 * state what moe4 computes, so that no key is ignored in silence. */
#include "checkpoint/config.h"
#include "common/base/check.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* One property of the block under all its spellings, also those of other families, since `like`
 * lets any model in and vLLM's transformers backend obeys several in every family. */
typedef struct property {
    const char *keys;  /* separated by spaces; may be NULL */
    double number;     /* what moe4 computes with; true is 1 */
    const char *words; /* or else its names */
    bool zero_is_unset;
    bool null_is_zero; /* otherwise it is unset */
} property;

static bool says(const json_t *value, const property *p) {
    if (json_is_null(value))
        return !p->null_is_zero || p->number == 0;
    if (p->words)
        return moe4_matches(moe4_json_string_of(value), p->words);
    double number = json_is_boolean(value) ? json_is_true(value) : moe4_json_number_of(value);
    /* An infinite limit is none. */
    if (number >= FLT_MAX)
        return p->number == 0 || p->number >= FLT_MAX;
    return (number > -FLT_MAX && (float)number == (float)p->number) ||
           (number == 0 && p->zero_is_unset);
}

/* A list has a value for each layer. If it lacks this one's, all that it has must agree. */
static moe4_status check_key(const moe4_model_config *config, const char *key, const json_t *value,
                             const property *p) {
    if (json_array_get(value, (size_t)config->layer))
        value = json_array_get(value, (size_t)config->layer);
    bool agrees = json_is_array(value) || says(value, p);
    for (size_t i = 0; i < json_array_size(value); i++)
        agrees &= says(json_array_get(value, i), p);
    if (agrees)
        return MOE4_OK;
    char stated[64] = "", own[16] = "none";
    if (json_dumpb(value, stated, sizeof stated - 1,
                   JSON_ENCODE_ANY | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(7)) >= sizeof stated)
        (void)snprintf(stated, sizeof stated, "something else");
    if (p->words)
        (void)snprintf(own, sizeof own, "%.*s", (int)strcspn(p->words, " "), p->words);
    else if (p->number != 0)
        (void)snprintf(own, sizeof own, "%g", p->number);
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                     "unsupported setting: %s is %s, but moe4 computes this %s block with %s", key,
                     stated, config->model_type, own);
}

static bool is_overridden(const json_t *const *scopes, int scope, const char *key) {
    while (scope-- > 0)
        if (moe4_json_member(scopes[scope], key))
            return true;
    return false;
}

static moe4_status check(const moe4_model_config *config, const property *properties,
                         size_t count) {
    const json_t *scopes[MOE4_SCOPES];
    moe4_config_scopes(config, scopes);
    for (int scope = 0; scope < MOE4_SCOPES; scope++) {
        const char *key;
        json_t *value;
        json_object_foreach((json_t *)scopes[scope], key, value) {
            for (size_t i = 0; i < count && !is_overridden(scopes, scope, key); i++)
                if (moe4_matches(key, properties[i].keys))
                    MOE4_TRY(check_key(config, key, value, &properties[i]));
        }
    }
    return MOE4_OK;
}

/* Its absence would be a statement too. */
static moe4_status check_combination(const moe4_model_config *config) {
    static const char key[] = "shared_expert_combination_strategy";
    if (!config->shared_width || !config->family->shared.averaged_by_default ||
        moe4_json_member(config->model, key))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                     "unsupported setting: %s is average by default, but moe4 computes this %s "
                     "block with sum",
                     key, config->model_type);
}

moe4_status moe4_check_expert_keys(const moe4_model_config *config) {
    const moe4_family *family = config->family;
    const moe4_config_activation *routed = &config->activation;
    bool is_capped = routed->kind == MOE4_ACTIVATION_SOFT_CAPPED_SILU;
    bool is_gpt_oss = routed->kind == MOE4_ACTIVATION_CLAMPED_SWIGLU;
    /* Beside the family's own key, another spelling is a leftover that no engine reads. */
    const char *activation_keys =
        moe4_json_member(config->model, family->activation_key)
            ? family->activation_key
            : "hidden_act hidden_activation mlp_hidden_act activation_function";
    const property properties[] = {
        {"num_experts num_local_experts n_routed_experts moe_num_experts",
         .number = (double)config->experts},
        {"hidden_size", .number = (double)config->hidden},
        {family->intermediate_key, .number = (double)config->intermediate},
        {"original_intermediate_size", .number = (double)config->intermediate},
        {"moe_latent_size routed_expert_hidden_size", .number = (double)config->latent,
         .null_is_zero = true},
        {activation_keys, .words = moe4_activation_spellings[routed->kind]},
        {"swiglu_limit swiglu_limits expert_swiglu_limit_list activation_clamp_value",
         .number = is_capped ? 0 : routed->limit, .null_is_zero = true},
        {"swiglu_limits_shared share_expert_swiglu_limit_list",
         .number = is_capped ? 0 : config->shared_activation.limit, .null_is_zero = true},
        {"mlp_gate_softcap", .number = is_capped ? routed->limit : 0},
        {"mlp_up_softcap", .number = routed->up_limit},
        {"swiglu_alpha hidden_act_alpha", .number = routed->alpha != 0 ? routed->alpha
                                                    : is_gpt_oss       ? 1.702
                                                                       : 1},
        {"swiglu_beta", .number = is_gpt_oss},
        {"mlp_bias", .number = config->dense_biased || family->biased},
        {"moe_apply_router_weight_on_input", .number = family->weights_scale_input},
        {"n_shared_experts num_shared_experts num_shared_expert moe_num_shared_experts",
         .number = (double)config->shared_experts, .null_is_zero = true},
        {"shared_expert_intermediate_size shared_intermediate_size share_expert_dim "
         "moe_shared_expert_intermediate_size",
         .number = (double)config->shared_width},
        {"shared_expert_combination_strategy",
         .words = config->shared_width ? "sum" : "sum average"},
        {"enable_moe_block", .number = true},
        {config->latent ? "latent_moe_use_norm" : NULL,
         .number = config->has_vector[MOE4_STORED_LATENT_OUT_NORM]},
        {"moe_expert_output_rms_norm moe_use_norm_before_up_proj zero_expert_num "
         "quantize_activations model_file",
         .number = 0},
    };
    MOE4_TRY(check_combination(config));
    return check(config, properties, sizeof properties / sizeof *properties);
}

moe4_status moe4_check_router_keys(const moe4_model_config *config) {
    const moe4_router *router = &config->router;
    const moe4_family_router *row = &config->family->router;
    bool has_table = config->has_vector[MOE4_STORED_TOKEN_EXPERTS];
    bool corrected = config->has_vector[MOE4_STORED_SELECTION_BIAS] || has_table;
    const char *method = corrected              ? "noaux_tc"
                         : !row->groups_by_best ? "greedy"
                         : router->groups       ? "group_limited_greedy"
                                                : "greedy group_limited_greedy";
    const property properties[] = {
        {"num_experts_per_tok num_experts_per_token top_k_experts moe_top_k moe_topk moe_k",
         .number = router->top_k},
        {"scoring_func score_func score_function router_score_func router_score_function "
         "moe_router_score_func moe_router_activation moe_router_activation_func moe_gate_act "
         "expert_selection_fn",
         .words = moe4_scoring_spellings[router->scoring]},
        {"topk_method", .words = method},
        {"use_expert_bias use_routing_bias use_moe_router_bias moe_router_enable_expert_bias "
         "router_enable_expert_bias router_bias_correction",
         .number = corrected},
        {"norm_topk_prob moe_renormalize route_norm norm_expert_weight",
         .number = router->normalize || router->scoring == MOE4_SCORING_TOP_SOFTMAX,
         .null_is_zero = true},
        {"routed_scaling_factor route_scale router_scaling_factor moe_routed_scaling_factor "
         "moe_router_scaling_factor",
         .number = router->scale != 0 ? router->scale : 1},
        {"n_group num_expert_group router_n_groups", .number = fmax(1, (double)config->groups),
         .zero_is_unset = !router->groups},
        {"topk_group", .number = fmax(1, (double)config->top_groups),
         .zero_is_unset = !router->groups},
        {router->groups ? "use_grouped_topk" : NULL, .number = true},
        {config->family->vectors[MOE4_STORED_NORM_SCALES].epsilon.key,
         .number = router->norm_epsilon},
        {"gate_temp", .number = 1},
        {"moe_norm_min", .number = 1e-12, .zero_is_unset = true},
        {"moe_router_logit_softcapping", .number = router->logit_cap},
        {row->table_layers.key ? NULL : "num_hash_layers", .number = 0},
        {"expert_capacity", .number = 0},
    };
    return check(config, properties, sizeof properties / sizeof *properties);
}
