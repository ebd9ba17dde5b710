/* Every known fault is measured on the worst tokens, and the closest are tested on all. Then come
 * the faults that the regression suggests. */
#include "judge/diagnose.h"

#include "common/base/parallel.h"
#include "judge/kernel.h"
#include "judge/mixups.h"
#include "judge/routes.h"

#include <inttypes.h>
#include <math.h>

enum { MOST_TESTED = 3, FEWEST_TOKENS = 4 };

/* The share of the error that a fault may leave: to be worth a test or to displace another, to
 * overturn a pass, and to be mentioned though it fails. */
static const double BETTER = 0.85, FAR_BETTER = 0.6, CLOSE = 0.5;

/* The same of the worst token's squared distance, for a fault to be measured on more. */
static const double HELPS = 0.95;

/* The share of its values that must be off for a channel to be at fault, and not some elements. */
static const double MOST_VALUES = 0.8;

/* Of the bounds, what a fault that leaves values out may use. */
static const double CLEAR_PASS = 0.8;

/* Truncating in place of rounding shrinks every route by a factor in this range. */
static const double LEAST_TRUNCATED = 0.96, MOST_TRUNCATED = 0.997;

typedef struct search {
    const moe4_subject *subject;
    const moe4_assessment *symptoms;
    moe4_diagnosis *found;
    moe4_pool *pool;
} search;

static moe4_status assess_with(const search *s, const moe4_change *change, moe4_pool *pool,
                               moe4_assessment *assessment) {
    moe4_subject subject = *s->subject;
    double error;
    if (!moe4_keeps_routes(change)) /* the near ties may now fall otherwise */
        MOE4_TRY(moe4_routes_begin(&subject, pool));
    moe4_arithmetic shown = s->symptoms->arithmetic;
    if (moe4_shows_arithmetic(s->symptoms) && shown.rule != MOE4_RULE_ANY) {
        MOE4_TRY(moe4_assess_as(&subject, change, shown, pool, assessment));
        /* The fault may have hidden which of two similar quantizers it is. */
        if (assessment->passes || !moe4_is_emulated(&shown) ||
            assessment->error > 2 * MOE4_FARTHEST)
            return MOE4_OK;
    }
    return moe4_assess_kernel(&subject, change, pool, assessment, &error);
}

static moe4_status test_fault(const search *s, moe4_fault fault) {
    moe4_pool pool = {0};
    moe4_assessment result = {0};
    MOE4_TRY(moe4_pool_release(&pool, assess_with(s, &fault.change, &pool, &result)));
    moe4_diagnosis *found = s->found;
    /* If the other channels are nearly off too, the error is not one of channels. */
    if (fault.change.ignored_channels && result.usage > CLEAR_PASS)
        return MOE4_OK;
    fault.change = (moe4_change){0}; /* its arrays do not last */
    if (result.tokens_judged < s->symptoms->tokens_judged)
        return MOE4_OK;
    /* Wider bounds alone must not pass for a fault. */
    bool is_earned = result.arithmetic.rule != MOE4_RULE_ANY ||
                     s->symptoms->arithmetic.rule == MOE4_RULE_ANY ||
                     result.error < BETTER * s->symptoms->error;
    if (result.passes && is_earned &&
        (!found->fault.name || result.error < BETTER * found->error)) {
        found->fault = fault;
        found->arithmetic = result.arithmetic;
        found->error = result.error;
    } else if (!found->closest.name && result.error < CLOSE * fmin(1, s->symptoms->error)) {
        found->closest = fault;
        found->closest_error = result.error;
    }
    return MOE4_OK;
}

/* ---- Known faults ---- */

/* `faults` ends in one that changes nothing. Those that do not help the worst token are left at an
 * infinite distance. */
static moe4_status measure_faults(const search *s, const moe4_fault *faults, int count,
                                  double *distances) {
    int64_t tokens[MOE4_MOST_SAMPLES + 1] = {0};
    int64_t samples = moe4_pick_worst_tokens(s->subject, s->symptoms, tokens);
    moe4_arithmetic ways[] = {{0},
                              {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_OWN},
                              {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_LARGEST}};
    /* A fault may hide the quantizer, under which h may then saturate. */
    bool is_quantized =
        moe4_is_emulated(&s->symptoms->arithmetic) || moe4_bits_of(&s->symptoms->arithmetic) == 8;
    int32_t stated = s->subject->args->activation_bits;
    bool is_hidden = stated <= 4 && (is_quantized ? s->symptoms->typical_remainder > CLOSE
                                                  : moe4_is_noisy(s->symptoms));
    int way_count = is_hidden ? 3 : 1 + is_quantized;
    ways[1] = is_hidden ? ways[1] : s->symptoms->arithmetic;
    double faultless = (double)INFINITY;
    for (int i = count; i >= 0; i--) {
        const moe4_change *change = &faults[i].change;
        double first;
        MOE4_TRY(moe4_routes_measure(s->subject, change, ways, way_count, tokens,
                                     moe4_min(1, samples), &first));
        distances[i] = (double)INFINITY;
        if (i == count || first < HELPS * faultless)
            MOE4_TRY(moe4_routes_measure(s->subject, change, ways, way_count, tokens, samples,
                                         &distances[i]));
        faultless = i == count ? first : faultless;
    }
    return MOE4_OK;
}

static moe4_status test_closest(const search *s, const moe4_fault *faults, int count) {
    double distances[MOE4_MOST_FAULTS + 1] = {0};
    MOE4_TRY(measure_faults(s, faults, count, distances));
    double limit = distances[count] * moe4_square(s->symptoms->passes ? FAR_BETTER : BETTER);
    for (int round = 0; round < MOST_TESTED && !s->found->fault.name; round++) {
        int best = 0;
        for (int i = 1; i < count; i++)
            best = distances[i] < distances[best] ? i : best;
        if (!(distances[best] < limit))
            break;
        MOE4_TRY(test_fault(s, faults[best]));
        limit = fmin(limit, distances[best] / moe4_square(BETTER));
        distances[best] = (double)INFINITY;
    }
    return MOE4_OK;
}

static moe4_status try_known_faults(const search *s) {
    moe4_fault faults[MOE4_MOST_FAULTS + 1] = {0};
    return test_closest(s, faults, moe4_list_faults(s->subject, faults));
}

/* ---- One token or expert in another's place ---- */

static moe4_status try_swapped_tokens(const search *s) {
    moe4_subject subject = *s->subject;
    moe4_fault fault = {0};
    MOE4_TRY(moe4_find_swapped_tokens(s->subject, s->symptoms, s->pool, &subject.y, &fault));
    return fault.name ? test_fault(&(search){&subject, s->symptoms, s->found, s->pool}, fault)
                      : MOE4_OK;
}

static moe4_status try_mixed_experts(const search *s) {
    for (int i = 0; i < MOE4_PLACE_COUNT && !s->found->fault.name; i++) {
        moe4_fault faults[MOE4_MOST_FAULTS + 1] = {0};
        moe4_place place = moe4_place_in(s->subject->layer, i);
        int count = 0;
        if (place.name)
            MOE4_TRY(
                moe4_list_mixed_experts(s->subject, s->symptoms, place, s->pool, faults, &count));
        if (count)
            MOE4_TRY(test_closest(s, faults, count));
    }
    return MOE4_OK;
}

/* ---- Faults that the regression suggests. Each fills `factors`, [T, k + 1]. ---- */

static int64_t slot_count(const search *s) {
    return s->subject->tokens * (s->subject->top_k + 1);
}

static moe4_status try_dropped_routes(const search *s, double *factors) {
    int64_t dropped = 0;
    for (int64_t i = 0; i < slot_count(s); i++) {
        const moe4_factor *route = &s->symptoms->routes[i];
        factors[i] = route->limit > 0 && route->factor < 0.5 ? 0 : 1;
        dropped += route->is_off && factors[i] == 0;
        if (route->is_off && factors[i] == 0 && fabs(route->factor) > route->limit)
            return MOE4_OK;
    }
    if (!dropped)
        return MOE4_OK;
    return test_fault(s, moe4_make_fault("dropped_route", (moe4_change){.factors = factors},
                                         "%" PRId64 " %s nothing to y", dropped,
                                         dropped == 1 ? "route adds" : "routes add"));
}

static moe4_status try_output_scale(const search *s, double *factors) {
    int32_t slots = s->subject->top_k + 1;
    int64_t count = 0;
    for (int64_t token = 0; token < s->subject->tokens; token++)
        if (s->symptoms->tokens[token].is_judged)
            factors[count++] = s->symptoms->tokens[token].factor;
    double factor = moe4_median(factors, count);
    if (s->symptoms->experts_off < 2 || !(fabs(factor - 1) > s->symptoms->expert_limit))
        return MOE4_OK;
    for (int64_t i = 0; i < slot_count(s); i++)
        factors[i] = i % slots == slots - 1 ? 1 : factor;
    return test_fault(
        s, moe4_make_fault("output_scale",
                           (moe4_change){.kind = MOE4_CHANGE_SCALE, .factors = factors},
                           "every routed expert gives %.4g times what it should", factor));
}

static moe4_status try_expert_scales(const search *s, double *factors) {
    const moe4_subject *subject = s->subject;
    const moe4_factor *experts = s->symptoms->experts;
    int32_t last = -1;
    for (int64_t i = 0; i < slot_count(s); i++) {
        int32_t e = moe4_route_expert(subject, i);
        bool is_off = e >= 0 && experts[e].is_off;
        factors[i] = is_off ? experts[e].factor : 1;
        last = is_off ? e : last;
    }
    if (last < 0)
        return MOE4_OK;
    moe4_change change = {.factors = factors};
    moe4_fault fault;
    if (s->symptoms->experts_off > 1)
        fault =
            moe4_make_fault("expert_scale", change, "%" PRId64 " experts are each off by a factor",
                            s->symptoms->experts_off);
    else if (last == subject->layer->experts)
        fault = moe4_make_fault("expert_scale", change,
                                "the shared expert gives %.4g times what it should",
                                experts[last].factor);
    else
        fault = moe4_make_fault("expert_scale", change, "expert %d gives %.4g times what it should",
                                subject->layer->first_expert + last, experts[last].factor);
    return test_fault(s, fault);
}

static moe4_status try_channels(const search *s) {
    int64_t count = s->symptoms->channels_off;
    int64_t width = s->subject->width;
    int64_t tokens = s->symptoms->tokens_judged;
    int64_t values = 0;
    for (int64_t i = 0; i < s->subject->tokens * width; i++)
        values += s->symptoms->channel_is_off[i % width] && s->symptoms->deviations[i] > 1;
    if (count == 0 || count > width / 2 || tokens < FEWEST_TOKENS ||
        (double)values < MOST_VALUES * (double)(count * tokens))
        return MOE4_OK;
    int64_t first = 0;
    while (!s->symptoms->channel_is_off[first])
        first++;
    moe4_change change = {.ignored_channels = s->symptoms->channel_is_off};
    return test_fault(s, count == 1
                             ? moe4_make_fault("wrong_channel", change,
                                               "all is right but channel %" PRId64, first)
                             : moe4_make_fault("wrong_channel", change,
                                               "all is right but %" PRId64 " channels", count));
}

static moe4_status try_route_weights(const search *s, double *factors) {
    bool adds = false; /* or else the routes that are off may as well be dropped */
    for (int64_t i = 0; i < slot_count(s); i++) {
        const moe4_factor *route = &s->symptoms->routes[i];
        factors[i] = route->limit > 0 ? route->factor : 1;
        adds |= route->is_off && route->factor > route->limit;
    }
    if (!adds)
        return MOE4_OK;
    return test_fault(s, moe4_make_fault("route_weights", (moe4_change){.factors = factors},
                                         "the experts are right, but routes have other weights"));
}

static bool factors_may_do_better(const search *s) {
    return !s->found->fault.name || s->symptoms->remainder < BETTER * s->found->error;
}

/* Then factors would fit, but they are not the cause. */
static bool may_be_truncated(const search *s, double *scratch) {
    const moe4_factor *experts = s->symptoms->experts;
    int64_t count = 0;
    for (const moe4_factor *expert = experts; expert <= experts + s->subject->layer->experts;
         expert++) {
        if (expert->is_off && !(expert->factor > LEAST_TRUNCATED && expert->factor < 1))
            return false;
        if (expert->limit > 0)
            scratch[count++] = expert->factor;
    }
    return s->symptoms->experts_off && moe4_median(scratch, count) < MOST_TRUNCATED;
}

static moe4_status run_search(const search *s) {
    MOE4_TRY(try_swapped_tokens(s));
    if (s->found->fault.name)
        return MOE4_OK;
    MOE4_TRY(try_known_faults(s));
    if (s->symptoms->passes)
        return MOE4_OK;
    double *factors = MOE4_TAKE(s->pool, double, slot_count(s));
    MOE4_TRY(moe4_pool_check(s->pool));
    if (factors_may_do_better(s))
        MOE4_TRY(try_dropped_routes(s, factors));
    if (!s->found->fault.name)
        MOE4_TRY(try_channels(s));
    if (s->found->fault.name || may_be_truncated(s, factors))
        return MOE4_OK;
    MOE4_TRY(try_output_scale(s, factors));
    if (!s->found->fault.name)
        MOE4_TRY(try_expert_scales(s, factors));
    if (!s->found->fault.name)
        MOE4_TRY(try_route_weights(s, factors));
    return try_mixed_experts(s);
}

moe4_status moe4_diagnose(const moe4_subject *subject, const moe4_assessment *symptoms,
                          moe4_diagnosis *diagnosis) {
    *diagnosis = (moe4_diagnosis){0};
    moe4_pool pool = {0};
    search s = {subject, symptoms, diagnosis, &pool};
    return moe4_pool_release(&pool, run_search(&s));
}
