/* A token's routes as the oracle chose them, each weight beside its value in float64. */
#include "cli/explain/replay.h"
#include "common/core/block.h"
#include "common/core/routing.h"
#include "cpu/batch.h"

static double capped(const moe4_routing_rule *rule, double logit) {
    return rule->logit_cap != 0 ? rule->logit_cap * tanh(logit / rule->logit_cap) : logit;
}

/* A weight before its division. `highest` is a softmax's highest logit. */
static double exact_term(const moe4_routing_rule *rule, double logit, double highest) {
    logit = capped(rule, logit);
    if (rule->scoring == MOE4_SCORING_SIGMOID)
        return 1 / (1 + exp(-logit));
    if (rule->scoring == MOE4_SCORING_SQRT_SOFTPLUS)
        return sqrt((logit > 0 ? logit : 0) + log1p(exp(-fabs(logit))));
    return exp(logit - capped(rule, highest));
}

static void add_exact_weights(const moe4_block *block, const float *logits,
                              moe4_explanation *explanation) {
    moe4_routing_rule rule = moe4_routing_of(&block->routing).rule;
    const float *expert_scales = block->vectors[MOE4_VECTOR_EXPERT_SCALES];
    bool over_all = rule.scoring == MOE4_SCORING_SOFTMAX && !rule.normalize;
    bool divides = over_all || rule.normalize || rule.scoring == MOE4_SCORING_TOP_SOFTMAX;
    int count = over_all ? rule.experts : rule.top_k;
    double highest = -INFINITY, total = rule.sum_epsilon;
    for (int i = 0; i < count; i++)
        highest = fmax(highest, over_all ? logits[i] : explanation->routes[i].logit);
    for (int i = 0; i < count; i++)
        total += exact_term(&rule, over_all ? logits[i] : explanation->routes[i].logit, highest);
    for (int slot = 0; slot < rule.top_k; slot++) {
        moe4_explained_route *route = &explanation->routes[slot];
        route->exact_weight = exact_term(&rule, route->logit, highest) / (divides ? total : 1) *
                              rule.scale * (expert_scales ? expert_scales[route->expert] : 1);
    }
}

static void find_runner_up(const float *logits, int32_t experts, moe4_explanation *explanation) {
    moe4_explained_route *best = &explanation->runner_up;
    for (int32_t expert = 0; expert < experts; expert++) {
        bool is_chosen = false;
        for (int slot = 0; slot < explanation->top_k; slot++)
            is_chosen |= explanation->routes[slot].expert == expert;
        if (!is_chosen && (best->expert == MOE4_NO_INDEX || logits[expert] > best->logit))
            *best = (moe4_explained_route){.expert = expert, .logit = logits[expert]};
    }
}

void moe4_replay_routes(const moe4_replay *replay) {
    const moe4_layer *layer = replay->layer;
    void *const *stages = replay->trace->tensors;
    const float *logits = stages[MOE4_BLOCK_LOGITS];
    const int32_t *ids = logits ? stages[MOE4_BLOCK_IDS] : replay->token->ids;
    const float *weights = logits ? stages[MOE4_BLOCK_WEIGHTS] : replay->token->weights;
    moe4_explanation *explanation = replay->explanation;
    explanation->has_router = logits != NULL;
    explanation->top_k = (int)replay->trace->signature.dims[MOE4_DIM_TOP_K];
    explanation->runner_up.expert = MOE4_NO_INDEX;
    for (int slot = 0; slot < explanation->top_k; slot++)
        explanation->routes[slot] = (moe4_explained_route){
            ids[slot], !moe4_holds_id(layer->first_expert, layer->experts, ids[slot]),
            weights[slot], .logit = logits ? logits[ids[slot]] : 0};
    if (!logits)
        return;
    add_exact_weights(layer->block, logits, explanation);
    if (!moe4_vocabulary(layer)) /* a table has none */
        find_runner_up(logits, moe4_router_dim(layer, MOE4_DIM_EXPERTS), explanation);
}
