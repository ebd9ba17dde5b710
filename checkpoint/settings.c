/* The settings of one layer's block, from the keys that its family names. */
#include "checkpoint/config.h"
#include "common/base/check.h"
#include "common/tables/variants.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

static const char EXPERT_COUNT_KEYS[] =
    "num_experts num_local_experts n_routed_experts moe_num_experts";
static const char TOP_K_KEYS[] = "top_k_experts num_experts_per_tok experts_per_token";

/* Tensors confirm sizes, so those may also come from outside text_config. No other setting may: the
 * outer model's can be another's. */
typedef enum reach { LANGUAGE_MODEL = MOE4_SCOPES - 1, WHOLE_CONFIG = MOE4_SCOPES } reach;

typedef struct setting {
    char key[64];        /* as the config spells it, or else the first spelling */
    const json_t *value; /* NULL if absent. It is null only if no spelling has more to say. */
} setting;

/* A list has a value for each layer. One that lacks this layer's stays a list, and is refused. */
static setting find(const moe4_model_config *config, moe4_config_key wanted, reach scopes_read) {
    const json_t *scopes[MOE4_SCOPES];
    moe4_config_scopes(config, scopes);
    setting found = {0};
    for (int scope = 0; scope < (int)scopes_read; scope++)
        for (const char *at = wanted.key; at && *at; at += strcspn(at, " "), at += *at == ' ') {
            setting next = {0};
            (void)snprintf(next.key, sizeof next.key, "%.*s", (int)strcspn(at, " "), at);
            next.value = json_object_get(scopes[scope], next.key);
            if (json_is_array(next.value) && json_array_size(next.value) == 0)
                next.value = json_null();
            if (json_array_get(next.value, (size_t)config->layer))
                next.value = json_array_get(next.value, (size_t)config->layer);
            if (next.value && !json_is_null(next.value))
                return next;
            if (!found.key[0] || (next.value && !wanted.null_is_absent))
                found = next;
        }
    found.value = wanted.null_is_absent ? NULL : found.value;
    return found;
}

static moe4_status refuse(const moe4_model_config *config, setting found, const char *fault) {
    if (json_is_array(found.value))
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s has no entry for layer %d", found.key, config->layer);
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s is %s", found.key, fault);
}

static moe4_status to_size(const moe4_model_config *config, setting found, int64_t multiple,
                           int64_t limit, int64_t *out) {
    if (!found.value || json_is_null(found.value))
        return refuse(config, found, "missing, which a model with experts has");
    double value = json_real_value(found.value);
    if (value > (double)limit)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s is %.15g, past the limit of %" PRId64,
                         found.key, value, limit);
    if (value < 1 || value != floor(value))
        return refuse(config, found, "not a positive whole number");
    *out = (int64_t)value;
    if (*out % multiple != 0)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s is %" PRId64 ", not a multiple of %" PRId64,
                         found.key, *out, multiple);
    return MOE4_OK;
}

static bool is_zero(const json_t *value) {
    return json_is_real(value) && json_real_value(value) == 0;
}

static moe4_status read_width(const moe4_model_config *config, const char *key, int64_t *out) {
    return to_size(config, find(config, (moe4_config_key){.key = key}, WHOLE_CONFIG),
                   MOE4_WIDTH_MULTIPLE, MOE4_MAX_WIDTH, out);
}

/* A size that may be absent, or 0 or null for none. */
static moe4_status read_count(const moe4_model_config *config, moe4_config_key wanted, reach scopes,
                              int64_t multiple, int64_t limit, int64_t *out) {
    setting found = find(config, wanted, scopes);
    *out = found.value ? 0 : (int64_t)wanted.fallback;
    if (!found.value || json_is_null(found.value) || is_zero(found.value))
        return MOE4_OK;
    return to_size(config, found, multiple, limit, out);
}

typedef enum least { POSITIVE, ZERO, ZERO_OR_NULL } least;

static moe4_status read_factor(const moe4_model_config *config, moe4_config_key wanted,
                               least allowed, float *out) {
    setting found = find(config, wanted, LANGUAGE_MODEL);
    double number = found.value ? moe4_json_number_of(found.value) : wanted.fallback;
    number = allowed == ZERO_OR_NULL && json_is_null(found.value) ? 0 : number;
    *out = (float)fmax(-1, fmin(number, FLT_MAX));
    if (found.value && (!(number >= 0) || (*out == 0 && allowed == POSITIVE)))
        return refuse(config, found, "not a positive number");
    return MOE4_OK;
}

/* Python takes None for false. */
static moe4_status read_flag(const moe4_model_config *config, moe4_config_key wanted, bool *out) {
    setting found = find(config, wanted, LANGUAGE_MODEL);
    const json_t *value = found.value;
    if (value && !json_is_boolean(value) && !json_is_real(value) && !json_is_null(value))
        return refuse(config, found, "neither true nor false");
    *out = value ? json_is_true(value) || json_real_value(value) != 0 : wanted.fallback != 0;
    return MOE4_OK;
}

/* NULL if the config has none. */
static const char *read_word(const moe4_model_config *config, const char *key) {
    const json_t *value = find(config, (moe4_config_key){key, 0, true}, LANGUAGE_MODEL).value;
    return value ? moe4_json_string_of(value) : NULL;
}

/* ---- The experts ---- */

static moe4_status read_sizes(moe4_model_config *config) {
    const moe4_family *family = config->family;
    setting experts = find(config, (moe4_config_key){.key = EXPERT_COUNT_KEYS}, WHOLE_CONFIG);
    if (is_zero(experts.value))
        return refuse(config, experts, "0, so the model has no experts");
    MOE4_TRY(to_size(config, experts, 1, MOE4_MAX_EXPERTS, &config->experts));
    MOE4_TRY(read_width(config, "hidden_size", &config->hidden));
    MOE4_TRY(read_width(config, family->intermediate_key, &config->intermediate));
    return read_count(config, family->latent_width, WHOLE_CONFIG, MOE4_WIDTH_MULTIPLE,
                      MOE4_MAX_WIDTH, &config->latent);
}

static moe4_status read_shared_sizes(moe4_model_config *config) {
    const moe4_family_shared *row = &config->family->shared;
    int64_t count = row->arrangements[0] != NULL, width = config->intermediate;
    if (row->count.key)
        MOE4_TRY(read_count(config, row->count, WHOLE_CONFIG, 1, MOE4_MAX_WIDTH, &count));
    if (row->width.key)
        MOE4_TRY(read_count(config, row->width, WHOLE_CONFIG, 1, MOE4_MAX_WIDTH, &width));
    config->shared_experts = width ? count : 0;
    config->shared_width = count * width;
    return MOE4_OK;
}

static moe4_status read_activation_name(const moe4_model_config *config, moe4_activation *kind) {
    const moe4_family *family = config->family;
    const char *name = read_word(config, family->activation_key);
    *kind = family->activation;
    if (!name)
        return MOE4_OK;
    for (*kind = 0; (int)*kind < MOE4_ACTIVATION_COUNT; ++*kind) {
        bool has_constants = *kind == MOE4_ACTIVATION_SOFT_CAPPED_SILU && family->limits.up.key;
        if ((!moe4_activation_needs_gate(*kind) || has_constants) &&
            moe4_matches(name, moe4_activation_spellings[*kind]))
            return MOE4_OK;
    }
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                     "unsupported activation '%s' in %s; moe4 has silu, gelu, gelu_pytorch_tanh "
                     "and relu2",
                     name, family->activation_key);
}

/* A limit that the activation cannot take is left at 0, and so refused among the stated keys. */
static moe4_status read_activation(const moe4_model_config *config, moe4_config_key limit,
                                   moe4_config_activation *out) {
    const moe4_family_limits *row = &config->family->limits;
    *out = (moe4_config_activation){0};
    MOE4_TRY(read_activation_name(config, &out->kind));
    if (row->clamped && !moe4_activation_needs_gate(out->kind)) {
        setting found = find(config, limit, LANGUAGE_MODEL);
        MOE4_TRY(read_factor(config, limit, ZERO_OR_NULL, &out->limit));
        if (out->limit != 0 && out->kind != MOE4_ACTIVATION_SILU)
            return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s is %g, but moe4 has limits only for silu",
                             found.key, (double)out->limit);
        out->kind = out->limit != 0 ? row->clamped : out->kind;
        return MOE4_OK;
    }
    if (!moe4_activation_needs_gate(out->kind))
        return MOE4_OK;
    MOE4_TRY(read_factor(config, limit, POSITIVE, &out->limit));
    MOE4_TRY(read_factor(config, row->up, POSITIVE, &out->up_limit));
    MOE4_TRY(read_factor(config, row->alpha, POSITIVE, &out->alpha));
    out->alpha = out->alpha == (float)row->alpha.fallback ? 0 : out->alpha;
    /* The largest float is as good as no clamp, but as a soft cap it would lose every value. */
    bool is_capped = out->kind == MOE4_ACTIVATION_SOFT_CAPPED_SILU;
    out->limit = is_capped && out->limit == FLT_MAX ? INFINITY : out->limit;
    out->up_limit = out->up_limit == FLT_MAX ? INFINITY : out->up_limit;
    return MOE4_OK;
}

static moe4_status read_vectors(moe4_model_config *config) {
    bool *has = config->has_vector;
    for (int role = 0; role < MOE4_STORED_VECTORS; role++) {
        const moe4_family_vector *row = &config->family->vectors[role];
        has[role] = row->names[0] != NULL;
        if (row->present.key)
            MOE4_TRY(read_flag(config, row->present, &has[role]));
        if (has[role] && role >= MOE4_STORED_LATENT_IN_NORM)
            MOE4_TRY(read_factor(config, row->epsilon, ZERO, &config->epsilons[role]));
    }
    has[MOE4_STORED_LATENT_OUT_NORM] &= config->latent != 0;
    has[MOE4_STORED_TOKEN_EXPERTS] = moe4_config_has_table(config);
    has[MOE4_STORED_SELECTION_BIAS] &= !has[MOE4_STORED_TOKEN_EXPERTS];
    return MOE4_OK;
}

moe4_status moe4_read_block_settings(moe4_model_config *config) {
    const moe4_family *family = config->family;
    MOE4_TRY(read_sizes(config));
    MOE4_TRY(read_shared_sizes(config));
    MOE4_TRY(read_activation(config, family->limits.routed, &config->activation));
    MOE4_TRY(read_activation(config, family->limits.shared, &config->shared_activation));
    MOE4_TRY(read_flag(config, family->dense_biased, &config->dense_biased));
    MOE4_TRY(read_vectors(config));
    MOE4_TRY(moe4_check_expert_keys(config));
    (void)moe4_read_router_settings(config); /* moe4_check_router_settings tells of a failure */
    return MOE4_OK;
}

/* ---- The router ---- */

static moe4_status check_choice(const moe4_router *router, int64_t experts) {
    if (router->groups) {
        if (experts % router->groups != 0 || experts / router->groups < 2)
            return MOE4_FAIL(MOE4_ERROR_FILE,
                             "n_group is %d, which does not cut %d experts into equal groups of "
                             "two or more",
                             router->groups, (int)experts);
        MOE4_TRY(moe4_check_range("topk_group", router->top_groups, 1, router->groups));
        experts = experts / router->groups * router->top_groups;
    }
    return moe4_check_range("the number of experts a token", router->top_k, 1, experts);
}

/* A name that moe4 lacks leaves the family's, and is refused among the stated keys. */
static moe4_scoring read_scoring(const moe4_model_config *config) {
    const moe4_family_router *row = &config->family->router;
    const char *name = read_word(config, row->scoring_key);
    if (!name || moe4_matches(name, moe4_scoring_spellings[row->scoring]))
        return row->scoring;
    for (moe4_scoring scoring = MOE4_SCORING_SIGMOID; scoring <= MOE4_SCORING_SQRT_SOFTPLUS;
         scoring++)
        if (moe4_matches(name, moe4_scoring_spellings[scoring]))
            return scoring;
    return row->scoring;
}

static moe4_status read_groups(moe4_model_config *config) {
    const moe4_family_router *row = &config->family->router;
    config->groups = config->top_groups = 0;
    if (row->groups_by_best && !read_word(config, "topk_method"))
        return MOE4_OK;
    MOE4_TRY(read_count(config, row->groups, LANGUAGE_MODEL, 1, MOE4_MAX_EXPERTS, &config->groups));
    MOE4_TRY(read_count(config, row->top_groups, LANGUAGE_MODEL, 1, MOE4_MAX_EXPERTS,
                        &config->top_groups));
    if (config->groups > 1 && config->top_groups != config->groups) {
        config->router.groups = (int32_t)config->groups;
        config->router.top_groups = (int32_t)config->top_groups;
        config->router.groups_by_best = row->groups_by_best;
    }
    return MOE4_OK;
}

moe4_status moe4_read_router_settings(moe4_model_config *config) {
    const moe4_family *family = config->family;
    const moe4_family_router *row = &family->router;
    moe4_router *router = &config->router;
    *router = (moe4_router){.size = sizeof *router,
                            .scoring = read_scoring(config),
                            .needs_router_x = row->needs_router_x,
                            .bias_on_logits = row->bias_on_logits};
    MOE4_TRY(read_count(config,
                        (moe4_config_key){.key = row->top_k.key ? row->top_k.key : TOP_K_KEYS},
                        WHOLE_CONFIG, 1, MOE4_MAX_TOP_K, &config->top_k));
    router->top_k = config->top_k ? (int32_t)config->top_k : (int32_t)row->top_k.fallback;
    bool normalize;
    MOE4_TRY(read_flag(config, row->normalize, &normalize));
    router->normalize = normalize && router->scoring != MOE4_SCORING_TOP_SOFTMAX;
    router->sum_epsilon = router->normalize ? row->sum_epsilon : 0;
    MOE4_TRY(read_groups(config));
    MOE4_TRY(read_factor(config, row->scale, POSITIVE, &router->scale));
    MOE4_TRY(read_factor(config, row->logit_cap, ZERO_OR_NULL, &router->logit_cap));
    MOE4_TRY(read_factor(config, row->logit_factor, POSITIVE, &config->logit_factor));
    MOE4_TRY(read_factor(config, family->vectors[MOE4_STORED_NORM_SCALES].epsilon, ZERO,
                         &router->norm_epsilon));
    MOE4_TRY(moe4_check_router_keys(config));
    return check_choice(router, config->experts);
}
