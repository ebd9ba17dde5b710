/* What a layer's block computes, and what a call must bring to it. */
#include "cli/inspect/inspect.h"

static const char *const SCORINGS[] = {[MOE4_SCORING_SOFTMAX] = "softmax",
                                       [MOE4_SCORING_TOP_SOFTMAX] = "top_softmax",
                                       [MOE4_SCORING_SIGMOID] = "sigmoid",
                                       [MOE4_SCORING_SQRT_SOFTPLUS] = "sqrt_softplus"};

typedef struct trait {
    const char *name;
    bool holds;
} trait;

static json_t *names_of(const trait *traits, size_t count) {
    json_t *names = json_array();
    for (size_t i = 0; i < count; i++)
        if (traits[i].holds)
            names = moe4_json_append(names, json_string(traits[i].name));
    return names;
}

json_t *moe4_block_json(const moe4_listing *listing) {
    const moe4_model_config *config = &listing->config;
    const moe4_router *router = &config->router;
    const bool *has = config->has_vector;
    bool routes = listing->has_block && moe4_check_router_settings(config) == MOE4_OK;
    const trait parts[] = {
        {"router norm", has[MOE4_STORED_NORM_SCALES]},
        {"logit factor", config->logit_factor != 0},
        {"logit cap", router->logit_cap != 0},
        {"selection bias", has[MOE4_STORED_SELECTION_BIAS] && !router->bias_on_logits},
        {"selection bias on logits", router->bias_on_logits},
        {"table of token ids", has[MOE4_STORED_TOKEN_EXPERTS]},
        {"groups", router->groups && !router->groups_by_best},
        {"groups by their best", router->groups_by_best},
        {"expert scales", has[MOE4_STORED_EXPERT_SCALES]},
        {"weights on the input", config->family->weights_scale_input},
        {"biases", config->family->biased},
        {"no gate", config->family->gateless},
        {"latent projections", config->latent != 0},
        {"latent norm", has[MOE4_STORED_LATENT_IN_NORM] || has[MOE4_STORED_LATENT_OUT_NORM]},
        {"expert norm", has[MOE4_STORED_EXPERT_NORM]},
        {"shared expert", config->shared_width && !config->family->shared.logit},
        {"gated shared expert", config->shared_width && config->family->shared.logit},
        {"output norm", has[MOE4_STORED_OUTPUT_NORM]},
    };
    const trait needs[] = {{"x", true},
                           {"router_x", routes && router->needs_router_x},
                           {"token_ids", routes && has[MOE4_STORED_TOKEN_EXPERTS]},
                           {"ids", !routes},
                           {"weights", !routes}};
    float limit = config->activation.limit;
    return json_pack("{ss? si ss so so so}", "scoring", routes ? SCORINGS[router->scoring] : NULL,
                     "top_k", router->top_k, "activation",
                     moe4_activation_names[config->activation.kind], "limit",
                     limit != 0 ? moe4_json_number(limit) : json_null(), "parts",
                     names_of(parts, routes ? sizeof parts / sizeof *parts : 0), "inputs",
                     names_of(needs, sizeof needs / sizeof *needs));
}

void moe4_print_block(const json_t *block) {
    const char *scoring = json_string_value(json_object_get(block, "scoring"));
    const json_t *limit = json_object_get(block, "limit"), *name;
    size_t i;
    printf("  %-12s %s", "block", json_string_value(json_object_get(block, "activation")));
    if (json_is_number(limit))
        printf(" with limit %g", json_number_value(limit));
    if (scoring)
        printf(", top %lld by %s", json_integer_value(json_object_get(block, "top_k")), scoring);
    else
        fputs(", no router that moe4 can run", stdout);
    json_array_foreach(json_object_get(block, "parts"), i, name) {
        printf(", %s", json_string_value(name));
    }
    printf("\n  %-12s", "run needs");
    json_array_foreach(json_object_get(block, "inputs"), i, name) {
        printf("%s %s", i ? "," : "", json_string_value(name));
    }
    putchar('\n');
}
