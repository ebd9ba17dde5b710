#include "judge/scores.h"

#include "common/core/block.h"
#include "common/core/routing.h"
#include "cpu/weights.h"

#include <float.h>
#include <string.h>

enum { DRAWS = 256 };

/* How far a sum may lie from its exact value, in deviations. */
static const double REACH = 4;

/* What stands for MOE4_ROUNDOFF in a long sum in f32, in one in f16, and in a few steps in f32. */
static const double F32_SUM = 0x1p-17, F16_SUM = 0x1p-11, F32_STEPS = 0x1p-22;

/* Where each expert's rank, its score plus its bias, may lie. */
typedef struct ranks {
    double low[MOE4_MAX_EXPERTS], exact[MOE4_MAX_EXPERTS], high[MOE4_MAX_EXPERTS];
} ranks;

static void load_inputs(const moe4_subject *subject, moe4_noisy rows) {
    const moe4_block *block = subject->layer->block;
    const float *norm = block->vectors[MOE4_VECTOR_NORM_WEIGHTS];
    int64_t width = subject->width;
    for (int64_t first = 0; first < subject->tokens * width; first += width) {
        const double *x = subject->router_x + first;
        moe4_noisy row = moe4_noisy_at(rows, first);
        double rms = sqrt(moe4_energy(x, width) / (double)width + (double)block->norm_epsilon);
        for (int64_t i = 0; i < width; i++) {
            row.values[i] = norm ? x[i] / rms * (double)norm[i] : x[i];
            /* A norm has three factors, and each product may be rounded. */
            row.variances[i] =
                norm ? 4 * MOE4_ROUNDING * moe4_square(row.values[i]) : moe4_input_variance(x[i]);
        }
    }
}

/* A router with more bits than bf16 holds must keep them, or it chooses other experts. */
static bool has_f32_weights(const moe4_bank *bank, double *row) {
    for (int64_t r = 0; bank->format == MOE4_FORMAT_F32 && r < bank->rows; r++) {
        moe4_bank_dequantize_row(bank, 0, r, row);
        for (int64_t i = 0; i < bank->columns; i++)
            if (moe4_input_variance(row[i]) > 0)
                return true;
    }
    return false;
}

/* Partial sums may be rounded, and so may weights that are quantized. `x` is used up. */
static void find_reaches(const moe4_subject *subject, moe4_expert_view router, moe4_noisy x,
                         double *scratch, moe4_scores *scores) {
    const moe4_bank *bank = &router.layer->banks[MOE4_DOWN];
    double roundoff = subject->args->y_dtype == MOE4_F16 ? F16_SUM : F32_SUM;
    double rounding = scores->may_round ? MOE4_ROUNDING : roundoff * roundoff / 3;
    double of_terms = bank->scales ? 2 * rounding : rounding;
    for (int64_t i = 0; i < subject->tokens * subject->width; i++)
        x.variances[i] += of_terms * moe4_square(x.values[i]);
    moe4_noisy_multiply(router, MOE4_DOWN, subject->tokens, x,
                        (moe4_noisy){scratch, scores->reaches});
    for (int64_t i = 0; i < subject->tokens * bank->rows; i++)
        scores->reaches[i] =
            REACH * sqrt(scores->reaches[i] + rounding / 4 * moe4_square(scratch[i]));
}

/* In bf16, the quotient, the tanh and the product are each rounded. */
static void cap_logits(int64_t count, moe4_scores *scores) {
    double cap = (double)scores->rule.logit_cap, roundoff = scores->may_round ? MOE4_ROUNDOFF : 0;
    for (int64_t i = 0; cap > 0 && i < count; i++) {
        double logit = scores->logits.values[i], capped = cap * tanh(logit / cap);
        double reach = scores->reaches[i] + 2 * roundoff * fabs(logit);
        double slope = 1 - moe4_square(capped / cap);
        scores->logits.values[i] = capped;
        scores->logits.variances[i] =
            slope * slope * scores->logits.variances[i] + 3 * MOE4_ROUNDING * capped * capped;
        scores->reaches[i] = slope * reach + (roundoff + 2 * F32_STEPS) * fabs(capped);
    }
}

moe4_status moe4_scores_compute(const moe4_subject *subject, moe4_pool *pool,
                                const moe4_scores **result) {
    const moe4_block *block = subject->layer->block;
    const moe4_layer *router = block->parts[MOE4_PART_ROUTER];
    moe4_scores *scores = MOE4_TAKE(pool, moe4_scores, 1);
    MOE4_TRY(moe4_pool_check(pool));
    *result = scores;
    *scores = (moe4_scores){.rule = moe4_routing_of(&block->routing).rule,
                            .bias = block->vectors[MOE4_VECTOR_SELECTION_BIAS],
                            .expert_scales = block->vectors[MOE4_VECTOR_EXPERT_SCALES],
                            .table = {block->vectors[MOE4_VECTOR_TOKEN_EXPERTS],
                                      subject->args->token_ids, (uint32_t)block->vocabulary},
                            .logits = moe4_noisy_take(pool, subject->tokens * router->hidden),
                            .reaches = MOE4_TAKE(pool, double, subject->tokens * router->hidden)};
    moe4_noisy x = moe4_noisy_take(pool, subject->tokens * subject->width);
    double *scratch = MOE4_TAKE(pool, double, subject->tokens * router->hidden);
    MOE4_TRY(moe4_pool_check(pool));
    moe4_expert_view view = {router, 0, &(moe4_change){0}, .peaks = NULL};
    scores->may_round = !has_f32_weights(&router->banks[MOE4_DOWN], x.values);
    load_inputs(subject, x);
    find_reaches(subject, view, x, scratch, scores);
    load_inputs(subject, x);
    /* Of the two roundings that a term is allowed, that of a bf16 weight changes nothing. */
    bool is_bf16 = router->banks[MOE4_DOWN].format == MOE4_FORMAT_BF16;
    for (int64_t i = 0; is_bf16 && i < subject->tokens * subject->width; i++)
        x.variances[i] -= MOE4_ROUNDING * moe4_square(x.values[i]);
    moe4_noisy_project(view, MOE4_DOWN, subject->tokens, x, scores->logits);
    cap_logits(subject->tokens * router->hidden, scores);
    return MOE4_OK;
}

static moe4_noisy logits_of(const moe4_scores *scores, int64_t token) {
    return moe4_noisy_at(scores->logits, token * scores->rule.experts);
}

bool moe4_scores_decide(const moe4_scores *scores, int64_t token) {
    for (int32_t e = 0; e < scores->rule.experts; e++)
        if (!isfinite(logits_of(scores, token).values[e]))
            return false;
    return true;
}

static double log_sum_exp(const double *logits, int32_t count) {
    double highest = -(double)INFINITY;
    double total = 0;
    for (int32_t e = 0; e < count; e++)
        highest = fmax(highest, logits[e]);
    for (int32_t e = 0; e < count; e++)
        total += exp(logits[e] - highest);
    return highest + log(total);
}

static double softplus(double logit) {
    return fmax(logit, 0) + log1p(exp(-fabs(logit)));
}

/* `total` is the token's log_sum_exp. */
static double score_of(moe4_scoring scoring, double total, double logit) {
    if (scoring == MOE4_SCORING_SQRT_SOFTPLUS)
        return sqrt(softplus(logit));
    return scoring == MOE4_SCORING_SIGMOID ? moe4_sigmoid_f64(logit) : exp(logit - total);
}

/* Of the logarithm of that, in the logit. */
static double slope_of(moe4_scoring scoring, double logit) {
    if (scoring == MOE4_SCORING_SQRT_SOFTPLUS)
        return fmin(moe4_sigmoid_f64(logit) / softplus(logit), 1) / 2;
    return scoring == MOE4_SCORING_SIGMOID ? 1 - moe4_sigmoid_f64(logit) : 1;
}

/* The value, or where it may be rounded to bf16, the further of the two on that side. */
static double outward(const moe4_scores *scores, double value, int side) {
    double rounded = moe4_nearest_bf16(value);
    return scores->may_round && side * (rounded - value) > 0 ? rounded : value;
}

/* `side` is -1, 0 or 1. The bias and its sum with the score stay in f32: bf16 would hold too little
 * of the scores' differences. */
static double rank_of(const moe4_scores *scores, int64_t token, double total, int32_t expert,
                      int side) {
    int64_t at = token * scores->rule.experts + expert;
    double score = outward(scores, scores->logits.values[at] + side * scores->reaches[at], side);
    moe4_scoring scoring = scores->rule.scoring;
    if (scoring != MOE4_SCORING_TOP_SOFTMAX && !(scores->bias && scores->rule.bias_on_logits))
        score = score_of(scoring, total, score);
    if (scoring == MOE4_SCORING_SQRT_SOFTPLUS) /* the softplus may be rounded before its root */
        score = copysign(sqrt(outward(scores, score * score, score < 0 ? -side : side)), score);
    double bias = scores->bias ? (double)scores->bias[expert] : 0;
    return outward(scores, score, side) + bias +
           side * (F32_STEPS * (fabs(score) + fabs(bias)) + (double)FLT_MIN);
}

static void find_ranks(const moe4_scores *scores, int64_t token, ranks *found) {
    double total = log_sum_exp(logits_of(scores, token).values, scores->rule.experts);
    for (int32_t e = 0; e < scores->rule.experts; e++) {
        found->low[e] = rank_of(scores, token, total, e, -1);
        found->exact[e] = rank_of(scores, token, total, e, 0);
        found->high[e] = rank_of(scores, token, total, e, 1);
    }
}

/* Its best, or the sum of its best two. */
static double group_rank(const moe4_routing_rule *rule, const double *values, int32_t group) {
    int32_t size = rule->experts / rule->groups;
    double best = -(double)INFINITY;
    double second = best;
    for (int32_t e = group * size; e < (group + 1) * size; e++) {
        second = fmax(second, fmin(best, values[e]));
        best = fmax(best, values[e]);
    }
    return rule->groups_by_best ? best : best + second;
}

/* Which groups are kept if each has its `own` ranks, and its rivals theirs. */
static void keep_groups(const moe4_routing_rule *rule, const double *own, const double *rivals,
                        bool *is_kept) {
    double rival_ranks[MOE4_MAX_EXPERTS / 2];
    for (int32_t group = 0; group < rule->groups; group++)
        rival_ranks[group] = group_rank(rule, rivals, group);
    is_kept[0] = true;
    for (int32_t group = 0; group < rule->groups; group++) {
        double rank = group_rank(rule, own, group);
        int32_t ahead = 0;
        for (int32_t other = 0; other < rule->groups; other++)
            ahead += other != group && rival_ranks[other] > rank;
        is_kept[group] = ahead < rule->top_groups;
    }
}

static int32_t group_of(const moe4_routing_rule *rule, int32_t expert) {
    return rule->groups ? expert / (rule->experts / rule->groups) : 0;
}

static bool holds(const int32_t *ids, int32_t count, int32_t id) {
    for (int32_t slot = 0; slot < count; slot++)
        if (ids[slot] == id)
            return true;
    return false;
}

bool moe4_same_ids(const int32_t *a, const int32_t *b, int32_t count) {
    for (int32_t slot = 0; slot < count; slot++)
        if (!holds(a, count, b[slot]))
            return false;
    return true;
}

static void choose(const moe4_routing_rule *rule, const double *values, int32_t *ids) {
    bool is_kept[MOE4_MAX_EXPERTS / 2] = {false};
    keep_groups(rule, values, values, is_kept);
    for (int32_t slot = 0; slot < rule->top_k; slot++) {
        ids[slot] = -1;
        for (int32_t e = 0; e < rule->experts; e++)
            if (is_kept[group_of(rule, e)] && (ids[slot] < 0 || values[e] > values[ids[slot]]) &&
                !holds(ids, slot, e))
                ids[slot] = e;
    }
}

/* NULL if the router chooses by its scores. */
static const int32_t *row_of_table(const moe4_scores *scores, int64_t token) {
    moe4_token_table table = scores->table;
    return table.experts ? table.experts + (int64_t)table.token_ids[token] * scores->rule.top_k
                         : NULL;
}

/* A row of the table may repeat an id. */
static bool is_permutation(const int32_t *a, const int32_t *b, int32_t count) {
    for (int32_t slot = 0; slot < count; slot++) {
        int excess = 0;
        for (int32_t i = 0; i < count; i++)
            excess += (a[i] == a[slot]) - (b[i] == a[slot]);
        if (excess)
            return false;
    }
    return true;
}

/* Whether no rounding could bring another expert among these. With groups, it does not tell. */
static bool is_clear(const moe4_routing_rule *rule, const ranks *found, const int32_t *ids) {
    if (rule->groups > 1)
        return false;
    double weakest = (double)INFINITY;
    for (int32_t slot = 0; slot < rule->top_k; slot++)
        weakest = fmin(weakest, found->low[ids[slot]]);
    for (int32_t e = 0; e < rule->experts; e++)
        if (!(found->high[e] < weakest) && !holds(ids, rule->top_k, e))
            return false;
    return true;
}

/* The draws reach further and further, so that the likeliest choices come first, and
 * the last ones mostly take the ends of the ranges. */
int moe4_scores_choices(const moe4_scores *scores, int64_t token, int most, int32_t *ids) {
    const moe4_routing_rule *rule = &scores->rule;
    const int32_t *row = row_of_table(scores, token);
    if (row) {
        memcpy(ids, row, (size_t)rule->top_k * sizeof *ids);
        return 1;
    }
    ranks found = {0};
    double values[MOE4_MAX_EXPERTS] = {0};
    find_ranks(scores, token, &found);
    uint64_t state = 0;
    int count = 0;
    for (int round = 0; round < DRAWS && count < most; round++) {
        for (int32_t e = 0; e < rule->experts; e++) {
            double move = moe4_uniform(&state) * moe4_square(2.0 * round / DRAWS);
            double end = move < 0 ? found.low[e] : found.high[e];
            values[e] = found.exact[e] + fmin(1, fabs(move)) * (end - found.exact[e]);
        }
        int32_t *choice = ids + (ptrdiff_t)count * rule->top_k;
        choose(rule, values, choice);
        if (round == 0 && is_clear(rule, &found, choice))
            return 1;
        bool is_new = true;
        for (const int32_t *earlier = ids; earlier < choice; earlier += rule->top_k)
            is_new &= !moe4_same_ids(earlier, choice, rule->top_k);
        count += is_new;
    }
    return count;
}

bool moe4_scores_allow(const moe4_scores *scores, int64_t token, const int32_t *ids) {
    const moe4_routing_rule *rule = &scores->rule;
    const int32_t *row = row_of_table(scores, token);
    if (row)
        return is_permutation(row, ids, rule->top_k);
    ranks found = {0};
    bool may_be_kept[MOE4_MAX_EXPERTS / 2] = {false};
    bool is_kept[MOE4_MAX_EXPERTS / 2] = {false};
    find_ranks(scores, token, &found);
    keep_groups(rule, found.high, found.low, may_be_kept);
    keep_groups(rule, found.low, found.high, is_kept);
    double weakest = (double)INFINITY;
    for (int32_t slot = 0; slot < rule->top_k; slot++) {
        int32_t e = ids[slot];
        if (e < 0 || e >= rule->experts || holds(ids, slot, e) || !may_be_kept[group_of(rule, e)])
            return false;
        is_kept[group_of(rule, e)] = true;
        weakest = fmin(weakest, found.high[e]);
    }
    for (int32_t e = 0; e < rule->experts; e++)
        if (is_kept[group_of(rule, e)] && found.low[e] > weakest && !holds(ids, rule->top_k, e))
            return false;
    return true;
}

bool moe4_scores_normalize(const moe4_scores *scores) {
    return scores->rule.normalize || scores->rule.scoring == MOE4_SCORING_TOP_SOFTMAX;
}

/* A weight is a term over a sum, so it errs by its own term's error less each term's share of the
 * sum's. The score and the quotient are rounded too. */
void moe4_scores_weigh(const moe4_scores *scores, int64_t token, const int32_t *ids, int32_t count,
                       bool toggled, float *weights, double *variances) {
    const moe4_routing_rule *rule = &scores->rule;
    moe4_noisy logits = logits_of(scores, token);
    double total = log_sum_exp(logits.values, rule->experts);
    bool is_softmax =
        rule->scoring == MOE4_SCORING_SOFTMAX || rule->scoring == MOE4_SCORING_TOP_SOFTMAX;
    double terms[MOE4_MAX_TOP_K] = {0};
    double own[MOE4_MAX_TOP_K] = {0};
    double factors[MOE4_MAX_TOP_K] = {0};
    double sum = 0;
    for (int32_t slot = 0; slot < count; slot++) {
        int32_t e = ids[slot];
        if (e < 0 || e >= rule->experts)
            continue;
        terms[slot] = score_of(rule->scoring, total, logits.values[e]);
        own[slot] = logits.variances[e] * moe4_square(slope_of(rule->scoring, logits.values[e]));
        factors[slot] =
            (double)(rule->scale * (scores->expert_scales ? scores->expert_scales[e] : 1));
        sum += terms[slot];
    }
    bool divides = moe4_scores_normalize(scores) != toggled && sum > 0;
    sum += is_softmax ? 0 : (double)rule->sum_epsilon;
    double share = divides ? 1 / sum : is_softmax; /* of the sum, for a term of 1 */
    double of_sum = 0;
    for (int32_t slot = 0; slot < count; slot++)
        of_sum += moe4_square(share * terms[slot]) * own[slot];
    for (int32_t slot = 0; slot < count; slot++) {
        weights[slot] = (float)(terms[slot] / (divides ? sum : 1) * factors[slot]);
        if (variances)
            variances[slot] =
                own[slot] * (1 - 2 * share * terms[slot]) + of_sum + 2 * MOE4_ROUNDING;
    }
}
