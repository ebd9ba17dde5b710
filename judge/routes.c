#include "judge/routes.h"

#include "common/base/parallel.h"
#include "common/core/block.h"
#include "judge/scores.h"

#include <float.h>
#include <string.h>

/* The tokens whose near ties are settled at a time. */
enum { BATCH = 256 };

/* How far a weight may lie from the router's, in deviations, and f16's smallest number. */
static const double WEIGHT_REACH = 8;
static const double LEAST_WEIGHT = 0x1p-24;

/* Below this, f16 holds fewer bits of a weight than bf16. */
static const double LEAST_FULL_WEIGHT = 0x1p-17;

/* A tie falls the other way only if that leaves this share of the distance or less. A route too
 * light to show in y can still decide a scale that other tokens share, so a second search for
 * the peaks asks for more. */
static const double SHOWN = 0.98, CLEARLY_SHOWN = 0.8;

/* Queries, with routes of their own. */
typedef struct trials {
    moe4_query *queries;
    int32_t *ids;
    float *weights;
    double *distances;
    int64_t count;
} trials;

static trials take_trials(const moe4_subject *subject, int64_t most, moe4_pool *pool) {
    int64_t routes = most * subject->top_k;
    return (trials){.queries = MOE4_TAKE(pool, moe4_query, most),
                    .ids = MOE4_TAKE(pool, int32_t, routes),
                    .weights = MOE4_TAKE(pool, float, routes),
                    .distances = MOE4_TAKE(pool, double, most)};
}

static void set_routes(moe4_subject *subject, int64_t token, const int32_t *ids, bool toggled) {
    const moe4_judge_args *args = subject->args;
    size_t count = (size_t)subject->top_k;
    int64_t first = token * subject->top_k;
    memmove(subject->ids + first, ids, count * sizeof *ids);
    float *weights = subject->weights + first;
    double *variances = subject->weight_variances + first;
    double gain = subject->layer->weights_scale_input ? MOE4_INPUT_GAIN : 1;
    if (subject->scores)
        moe4_scores_weigh(subject->scores, token, ids, subject->top_k, toggled, weights, variances);
    for (size_t slot = 0; slot < count; slot++) {
        variances[slot] *= gain * gain;
        if (!args->weights)
            continue;
        float given = args->weights[first + (int64_t)slot];
        if (subject->weight_factors)
            subject->weight_factors[first + (int64_t)slot] =
                1 + gain * (double)(given - weights[slot]) /
                        fmax((double)weights[slot], LEAST_FULL_WEIGHT);
        weights[slot] = given;
    }
}

moe4_status moe4_routes_begin(moe4_subject *subject, moe4_pool *pool) {
    const int32_t *given = subject->args->ids;
    subject->top_k = given ? subject->args->top_k : moe4_router_dim(subject->layer, MOE4_DIM_TOP_K);
    int64_t routes = subject->tokens * subject->top_k;
    subject->ids = MOE4_TAKE(pool, int32_t, routes);
    subject->weights = MOE4_TAKE(pool, float, routes);
    subject->weight_variances = MOE4_TAKE(pool, double, routes);
    bool checks_weights = subject->scores && subject->args->weights && !subject->args->trust_routes;
    subject->weight_factors = checks_weights ? MOE4_TAKE(pool, double, routes) : NULL;
    MOE4_TRY(moe4_pool_check(pool));
    for (int64_t token = 0; token < subject->tokens; token++) {
        int32_t chosen[MOE4_MAX_TOP_K] = {0};
        if (!given)
            moe4_scores_choices(subject->scores, token, 1, chosen);
        set_routes(subject, token, given ? given + token * subject->top_k : chosen, false);
    }
    return MOE4_OK;
}

/* Adds a query for each choice that the token has, and returns how many. */
static int add_trials(const moe4_subject *subject, const moe4_change *change, int64_t token,
                      const moe4_arithmetic *arithmetic, trials *list) {
    int32_t top_k = subject->top_k;
    int count = subject->args->ids ? 1
                                   : moe4_scores_choices(subject->scores, token, MOE4_MOST_CHOICES,
                                                         list->ids + list->count * top_k);
    for (int i = 0; i < count; i++, list->count++) {
        moe4_query *query = &list->queries[list->count];
        *query = moe4_query_of(subject, token, arithmetic);
        if (!subject->args->ids)
            query->ids = list->ids + list->count * top_k;
        if (subject->args->weights)
            continue;
        float *weights = list->weights + list->count * top_k;
        moe4_scores_weigh(subject->scores, token, query->ids, top_k,
                          change->kind == MOE4_CHANGE_TOGGLE_NORMALIZE, weights, NULL);
        query->weights = weights;
    }
    return count;
}

/* The closest of the queries of one token and arithmetic, which begin at `*next`. */
static int64_t next_closest(const trials *list, int64_t *next) {
    const moe4_query *first = &list->queries[*next];
    int64_t closest = *next;
    for (; *next < list->count && list->queries[*next].token == first->token &&
           list->queries[*next].arithmetic == first->arithmetic;
         ++*next)
        if (list->distances[*next] < list->distances[closest])
            closest = *next;
    return closest;
}

static moe4_status settle_batch(moe4_subject *subject, const moe4_change *change,
                                const moe4_arithmetic *arithmetic, int64_t first, moe4_pool *pool) {
    bool toggled = change->kind == MOE4_CHANGE_TOGGLE_NORMALIZE;
    trials list = take_trials(subject, BATCH * MOE4_MOST_CHOICES, pool);
    MOE4_TRY(moe4_pool_check(pool));
    for (int64_t token = first; token < moe4_min(first + BATCH, subject->tokens); token++)
        if (add_trials(subject, change, token, arithmetic, &list) == 1)
            set_routes(subject, token, list.queries[--list.count].ids, toggled);
    MOE4_TRY(moe4_measure(subject, change, list.queries, list.count, true, list.distances));
    for (int64_t next = 0; next < list.count;) {
        int64_t likeliest = next, best = next_closest(&list, &next);
        double share = subject->seeks_peaks ? CLEARLY_SHOWN : SHOWN;
        bool is_shown = list.distances[best] < share * list.distances[likeliest];
        const moe4_query *closest = &list.queries[is_shown ? best : likeliest];
        set_routes(subject, closest->token, closest->ids, toggled);
    }
    return MOE4_OK;
}

moe4_status moe4_routes_settle(moe4_subject *subject, const moe4_change *change,
                               const moe4_arithmetic *arithmetic) {
    for (int64_t first = 0; first < subject->tokens && !moe4_keeps_routes(change); first += BATCH) {
        moe4_pool pool = {0};
        MOE4_TRY(moe4_pool_release(&pool, settle_batch(subject, change, arithmetic, first, &pool)));
    }
    return MOE4_OK;
}

/* It is a geometric mean, or a huge token, or one whose largest code fell the other way, would
 * rule. */
moe4_status moe4_routes_measure(const moe4_subject *subject, const moe4_change *change,
                                const moe4_arithmetic *arithmetics, int ways, const int64_t *tokens,
                                int64_t count, double *distance) {
    moe4_pool pool = {0};
    trials list = take_trials(subject, ways * count * MOE4_MOST_CHOICES, &pool);
    moe4_status status = moe4_pool_check(&pool);
    for (int64_t i = 0; i < ways * count && status == MOE4_OK; i++)
        add_trials(subject, change, tokens[i % count], &arithmetics[i / count], &list);
    if (status == MOE4_OK)
        status = moe4_measure(subject, change, list.queries, list.count, false, list.distances);
    *distance = (double)INFINITY;
    for (int64_t next = 0; next < list.count && status == MOE4_OK;) {
        double mean = 1;
        for (int64_t i = 0; i < count; i++)
            mean *= pow(list.distances[next_closest(&list, &next)] + DBL_MIN, 1 / (double)count);
        *distance = fmin(*distance, mean);
    }
    return moe4_pool_release(&pool, status);
}

static bool weights_fit(const moe4_subject *subject, const moe4_query *routes, bool toggled) {
    float expected[MOE4_MAX_TOP_K];
    double variances[MOE4_MAX_TOP_K];
    moe4_scores_weigh(subject->scores, routes->token, routes->ids, subject->top_k, toggled,
                      expected, variances);
    for (int32_t slot = 0; slot < subject->top_k; slot++) {
        double reach =
            WEIGHT_REACH * sqrt(variances[slot]) * fabs((double)expected[slot]) + LEAST_WEIGHT;
        if (!(fabs((double)(routes->weights[slot] - expected[slot])) <= reach))
            return false;
    }
    return true;
}

static bool lacks_routes(const moe4_subject *subject, const int32_t *ids) {
    int32_t count = 0;
    for (int32_t slot = 0; slot < subject->top_k; slot++)
        count += ids[slot] >= 0 && ids[slot] < subject->scores->rule.experts;
    return count < subject->scores->rule.top_k;
}

/* False if the token's routes are not the router's. */
static bool check_token(const moe4_subject *subject, const moe4_assessment *assessment,
                        int64_t token, moe4_route_check *check) {
    const moe4_scores *scores = subject->scores;
    moe4_query routes = moe4_query_of(subject, token, NULL);
    bool lacks_shared = subject->shared_weights && subject->shared_weights[token] == 0;
    if (subject->args->ids && (subject->top_k != scores->rule.top_k || lacks_shared ||
                               !moe4_scores_allow(scores, token, routes.ids))) {
        check->wrong_ids++;
        check->lacking += lacks_shared || lacks_routes(subject, routes.ids);
        return false;
    }
    int32_t own[MOE4_MAX_TOP_K];
    moe4_scores_choices(scores, token, 1, own);
    check->near_ties += !moe4_same_ids(own, routes.ids, subject->top_k);
    bool fits = weights_fit(subject, &routes, false);
    if (fits && !assessment->tokens[token].is_misweighed)
        return true;
    check->wrong_weights++;
    check->toggled += weights_fit(subject, &routes, true);
    check->unlike += !fits;
    return false;
}

/* Such a weight makes the reference NaN too, and must not excuse its token. */
static bool has_wild_weight(const moe4_subject *subject, int64_t token) {
    moe4_query routes = moe4_query_of(subject, token, NULL);
    bool is_wild = subject->shared_weights && !isfinite(subject->shared_weights[token]);
    for (int32_t slot = 0; slot < subject->top_k && subject->args->weights; slot++)
        is_wild |=
            !isfinite(routes.weights[slot]) && moe4_slot_expert(subject, routes.ids, slot) >= 0;
    int64_t first = token * subject->width;
    return is_wild && isfinite(moe4_energy(subject->x + first, subject->width) +
                               moe4_energy(subject->router_x + first, subject->width));
}

moe4_route_check moe4_routes_check(const moe4_subject *subject, const moe4_assessment *assessment) {
    moe4_route_check check = {.first_wrong = -1, .is_compared = subject->scores != NULL};
    if (!moe4_part_of(subject->layer, MOE4_PART_ROUTER))
        check.source = MOE4_ROUTES_NO_ROUTER;
    else if (subject->args->ids)
        check.source = subject->args->trust_routes ? MOE4_ROUTES_TRUSTED : MOE4_ROUTES_CHECKED;
    for (int64_t token = 0; token < subject->tokens; token++) {
        for (int32_t slot = 0; slot < subject->top_k; slot++)
            check.skipped +=
                moe4_slot_expert(subject, subject->ids + token * subject->top_k, slot) < 0;
        check.not_finite += has_wild_weight(subject, token);
        if (subject->scores && moe4_scores_decide(subject->scores, token) &&
            !check_token(subject, assessment, token, &check) && check.first_wrong < 0)
            check.first_wrong = token;
    }
    return check;
}
