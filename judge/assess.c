/* Each token's residual is split into a factor for each route and a remainder. The factors are
 * tested by route and by expert, and the remainder by token, by element and by channel. */
#include "judge/assess.h"

#include "common/base/parallel.h"
#include "judge/attempts.h"
#include "judge/outliers.h"
#include "judge/quantizer.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* For each family of tests, if the errors were Gaussian and as large as they are allowed to be. */
static const double FALSE_ALARMS = 1e-4;

/* What all of an expert's routes may share, besides the drift of its weights: one more rounded
 * factor, or the shrinking of what a quantizer rounds. */
static const double EMULATED_GAIN = 0.008, ANY_GAIN = 0.08;

/* Hopper's FP8 sums cut each product toward zero, 13 bits below the sum so far. If they are never
 * promoted, that shrinks a route by up to this, times the root of their length. */
static const double CUT_GAIN = 0x1p-13;

/* A scale from many rows has the error of their largest h, of up to so many deviations. */
static const double PEAK_REACH = 3;

/* With many more values of h than channels, settling could explain noise too. The median of enough
 * tokens must then lie near to the emulation before any tie is settled. */
enum { MANY_VALUES = 3, ENOUGH_TOKENS = 16 };

/* Eight bits round tokens alike if the square of their cosine is over this. So many earlier ones
 * are compared. */
static const double ALIKE = 0.99;
enum { MOST_COMPARED = 256 };

/* The deviation of a routing weight from which h, weighted by a guess of it, has other scales. */
static const double LOOSE_WEIGHT = 0.03;

/* Of a token's norm: the deviation of what an unsettled tie may add along a single route. */
static const double HIDDEN_TIE = 0.002;

/* A rounded weight errs alike for every token, so no number of tokens narrows a channel's limit on
 * its mean square, in variances, below this. */
static const double LEAST_CHANNEL_LIMIT = 6;

typedef struct expert_sums {
    double gain, precision;
} expert_sums;

typedef struct channel_sums {
    double misfit, variance, energy;
    int64_t count;
} channel_sums;

typedef struct tally {
    const moe4_subject *subject;
    const moe4_change *change;
    moe4_assessment *out;
    int32_t slots;
    double error, unexplained, energy;
    double *residual, *variances, *remainder; /* [W], of the token in hand */
    double *shared_gains;                     /* [E + 1] */
    expert_sums *experts;
    expert_sums *unweighed; /* the same, had the weights not been given */
    channel_sums *channels;
    double *misfits;   /* [T], of the tokens that are judged */
    double *unsettled; /* the errors of the tokens that are new */
    int64_t new_tokens;
    int64_t *unlike, unlike_count; /* [MOST_COMPARED], a ring of the latest that are unlike */
    double *new_misfits;           /* [T], of the tokens that are pooled */
    int64_t pooled;
    double concentration; /* the sum of theirs */
    double *scratch;      /* for medians */
    uint64_t *seen;       /* [2 T], a hash table of the tokens so far */
} tally;

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double moe4_median(double *values, int64_t count) {
    qsort(values, (size_t)count, sizeof *values, compare_doubles);
    return count ? values[count / 2] : 0;
}

/* -log of the chance that is left to each of so many tests. */
static double surprise(int64_t tests) {
    return log((double)tests / FALSE_ALARMS);
}

/* Laurent and Massart's bound on a mean of squares of unit Gaussians. */
static double mean_square_limit(double inverse_freedom, int64_t tests) {
    double x = surprise(tests) * inverse_freedom;
    return 1 + 2 * sqrt(x) + 2 * x;
}

static double gain_limit(const tally *t, int32_t expert, double variance, int64_t tests) {
    return sqrt(moe4_square(t->shared_gains[expert]) + 2 * surprise(tests) * variance);
}

static double shared_gain(const tally *t, int32_t expert) {
    const moe4_subject *subject = t->subject;
    const moe4_arithmetic *arithmetic = &t->out->arithmetic;
    moe4_expert_view view = moe4_view_of(subject, t->change, expert);
    if (moe4_knows_noise(t->out) && view.layer)
        return subject->drifts[expert] + MOE4_ROUNDOFF +
               CUT_GAIN * sqrt(fmax((double)view.layer->hidden, (double)view.layer->intermediate));
    if (!moe4_is_emulated(arithmetic) || !view.layer)
        return subject->drifts[expert] +
               (arithmetic->rule == MOE4_RULE_ANY ? ANY_GAIN : MOE4_ROUNDOFF);
    moe4_quantizer of_h = moe4_quantizer_of(view, MOE4_DOWN, arithmetic, (moe4_peak){0, 0});
    return subject->drifts[expert] + EMULATED_GAIN + PEAK_REACH * sqrt(of_h.scale_variance);
}

static bool exceeds(const tally *t, double statistic, double limit) {
    if (statistic > 0)
        t->out->usage = fmax(t->out->usage, statistic / limit);
    return !(statistic <= limit);
}

static double relative(double energy, double whole) {
    return energy == 0 ? 0 : sqrt(energy / whole);
}

/* Of storing y. f16 also underflows on the way, once for each slot at most. */
static double storage_variance(const tally *t, double value) {
    double least = t->subject->args->y_dtype == MOE4_F16 ? 0x1p-24 * t->slots : (double)FLT_MIN;
    return MOE4_ROUNDING * value * value + least * least / 3;
}

/* Returns how many values of the candidate are not finite. */
static int64_t load_residual(const tally *t, int64_t token, moe4_noisy reference) {
    int64_t width = t->subject->width;
    const double *y = t->subject->y + token * width;
    int64_t not_finite = 0;
    for (int64_t i = 0; i < width; i++) {
        bool is_ignored = t->change->ignored_channels && t->change->ignored_channels[i];
        bool counts = isfinite(y[i]) && !is_ignored;
        not_finite += !counts && !is_ignored;
        t->residual[i] = counts ? y[i] - reference.values[i] : 0;
        t->variances[i] = counts ? reference.variances[i] + storage_variance(t, reference.values[i])
                                 : (double)INFINITY;
        t->out->deviations[token * width + i] =
            counts ? (float)(fabs(t->residual[i]) / sqrt(t->variances[i])) : NAN;
    }
    return not_finite;
}

static void pool_gain(expert_sums *sums, double gain, double variance) {
    sums->gain += gain / variance;
    sums->precision += 1 / variance;
}

/* Returns the norm that the routes' factors may add to the residual. Given weights are tested in
 * sum with the factors too, so that nothing passes with them that would fail without. */
static double test_routes(const tally *t, const moe4_query *query, const moe4_fit *fit,
                          const moe4_route_noise *noise, double token_energy, bool pools) {
    const moe4_subject *subject = t->subject;
    moe4_factor *routes = t->out->routes + query->token * t->slots;
    int64_t tests = subject->tokens * t->slots;
    double room = 0;
    for (int32_t slot = 0; slot < t->slots; slot++) {
        double energy = moe4_energy(fit->parts + slot * fit->width, fit->width);
        routes[slot].factor = 1 + fit->gains[slot];
        if (energy == 0)
            continue;
        int32_t expert = moe4_slot_expert(subject, query->ids, slot);
        bool is_routed = slot < subject->top_k;
        bool is_given = is_routed ? subject->args->weights : subject->shared_weights;
        double of_weight = noise[slot].weight_variance;
        double own = MOE4_ROUNDING + noise[slot].norm_variance + (is_given ? 0 : of_weight);
        double variance = own + noise[slot].gain_variance + fit->gain_variances[slot];
        if (moe4_is_emulated(&t->out->arithmetic))
            variance += moe4_square(HIDDEN_TIE) * token_energy / energy;
        room += energy * moe4_square(gain_limit(t, expert, own, tests));
        routes[slot].limit = gain_limit(t, expert, variance, tests);
        routes[slot].is_off = exceeds(t, fabs(fit->gains[slot]), routes[slot].limit);
        t->out->routes_off += routes[slot].is_off;
        t->out->routes_judged += is_routed;
        if (pools)
            pool_gain(&t->experts[expert], fit->gains[slot], variance);
        if (!is_given || !subject->weight_factors)
            continue;
        double gain = routes[slot].factor * noise[slot].weight_factor - 1;
        variance = variance * moe4_square(noise[slot].weight_factor) + of_weight;
        bool is_off = fabs(gain) > gain_limit(t, expert, variance, tests);
        t->out->tokens[query->token].is_misweighed |= is_off && !routes[slot].is_off;
        if (pools && !is_off)
            pool_gain(&t->unweighed[expert], gain, variance);
    }
    return sqrt(room);
}

static bool test_remainder(const tally *t, const double *reference, double limit, bool pools) {
    int64_t width = t->subject->width;
    double misfit = 0;
    double worst = 0;
    for (int64_t i = 0; i < width; i++) {
        if (isinf(t->variances[i]))
            continue;
        double square = moe4_square(t->remainder[i]) / t->variances[i];
        misfit += square;
        worst = fmax(worst, square);
        if (pools) {
            channel_sums *sums = &t->channels[i];
            *sums = (channel_sums){sums->misfit + square, sums->variance + t->variances[i],
                                   sums->energy + moe4_square(reference[i]), sums->count + 1};
        }
    }
    t->misfits[t->out->tokens_judged] = misfit / (double)width;
    bool has_wild_element = exceeds(t, sqrt(worst), t->out->element_limit);
    return exceeds(t, sqrt(misfit / (double)width), sqrt(limit)) || has_wild_element;
}

static bool is_unlike(tally *t, int64_t token) {
    int64_t width = t->subject->width;
    const double *x = t->subject->x + token * width;
    double energy = moe4_energy(x, width);
    for (int64_t i = 0; i < moe4_min(t->unlike_count, MOST_COMPARED); i++) {
        const double *earlier = t->subject->x + t->unlike[i] * width;
        double product = 0, other = 0;
#pragma omp simd reduction(+ : product, other)
        for (int64_t k = 0; k < width; k++) {
            product += x[k] * earlier[k];
            other += earlier[k] * earlier[k];
        }
        if (product * fabs(product) > ALIKE * energy * other)
            return false;
    }
    t->unlike[t->unlike_count++ % MOST_COMPARED] = token;
    return true;
}

/* A token that repeats an earlier one repeats its errors, and is no new evidence of them. */
static bool is_new(tally *t, const moe4_query *query) {
    const moe4_subject *subject = t->subject;
    uint64_t of_ids = XXH3_64bits(query->ids, (size_t)subject->top_k * sizeof *query->ids);
    uint64_t digest = 1 | XXH3_64bits_withSeed(subject->x + query->token * subject->width,
                                               (size_t)subject->width * sizeof *subject->x, of_ids);
    uint64_t places = 2 * (uint64_t)subject->tokens;
    uint64_t at = digest / 2 % places;
    while (t->seen[at] && t->seen[at] != digest)
        at = (at + 1) % places;
    bool was_seen = t->seen[at];
    t->seen[at] = digest;
    return !was_seen && (!moe4_knows_noise(t->out) || is_unlike(t, query->token));
}

static moe4_status test_token(tally *t, const moe4_prediction *prediction,
                              const moe4_query *queries, int64_t query, bool pools) {
    int64_t token = queries[query].token;
    int64_t width = t->subject->width;
    moe4_noisy y = moe4_noisy_at(prediction->y, query * width);
    moe4_noisy parts = moe4_noisy_at(prediction->parts, query * t->slots * width);
    const moe4_route_noise *noise = prediction->noise + query * t->slots;
    memcpy(t->out->reference + token * width, y.values, (size_t)width * sizeof *y.values);
    double energy = moe4_energy(y.values, width);
    if (!isfinite(energy))
        return MOE4_OK;
    for (int32_t slot = 0; slot < t->slots; slot++) {
        int32_t e = moe4_slot_expert(t->subject, queries[query].ids, slot);
        for (int of = 0; of < MOE4_PEAK_COUNT && e >= 0; of++)
            t->out->peaks[e].of[of] =
                moe4_higher_peak(t->out->peaks[e].of[of], noise[slot].peaks.of[of]);
    }
    int64_t not_finite = load_residual(t, token, y);
    moe4_fit fit = {t->slots,    width,        parts.values,
                    t->residual, t->variances, .remainder = t->remainder};
    /* Settling leaves a small remainder, but a tie that it missed may lie along one route. */
    moe4_fit_routes(&fit, moe4_is_emulated(&t->out->arithmetic) ? 1 : 0);
    double concentration;
    MOE4_TRY(moe4_allow_outliers(t->subject, t->change, queries[query].ids, parts.variances, noise,
                                 &fit, &concentration));

    int64_t routes_off = t->out->routes_off;
    double limit = mean_square_limit(concentration, t->subject->tokens);
    double variance = 0;
    for (int64_t i = 0; i < width; i++)
        variance += y.variances[i] + storage_variance(t, y.values[i]);
    double bound =
        sqrt(limit * variance) + test_routes(t, &queries[query], &fit, noise, energy, pools);
    if (moe4_is_emulated(&t->out->arithmetic))
        bound = fmin(bound, moe4_with_dense_noise(t->subject, MOE4_FARTHEST) * sqrt(energy));
    double error = moe4_energy(t->residual, width);
    bool is_off = test_remainder(t, y.values, limit, pools);
    if (pools) {
        t->new_misfits[t->pooled++] = t->misfits[t->out->tokens_judged];
        t->concentration += concentration;
    }
    is_off |= exceeds(t, sqrt(error), bound) || t->out->routes_off > routes_off;
    double unexplained = moe4_energy(t->remainder, width);
    moe4_token_result *result = &t->out->tokens[token];
    *result = (moe4_token_result){.error = relative(error, energy),
                                  .bound = relative(bound * bound, energy),
                                  .remainder = relative(unexplained, energy),
                                  .factor = 1 + fit.common_gain,
                                  .is_judged = true,
                                  .is_off = is_off || not_finite,
                                  .is_misweighed = result->is_misweighed};
    t->scratch[t->out->tokens_judged++] = fmin(relative(limit * variance, energy), result->bound);
    t->out->tokens_off += is_off || not_finite;
    t->out->passes &= !is_off;
    t->unexplained += unexplained;
    t->out->not_finite += not_finite;
    t->error += error;
    t->energy += energy;
    return MOE4_OK;
}

static moe4_factor pooled_factor(const tally *t, const expert_sums *sums, int32_t expert) {
    if (!(sums[expert].precision > 0))
        return (moe4_factor){.factor = 1};
    double gain = sums[expert].gain / sums[expert].precision;
    double limit =
        gain_limit(t, expert, 1 / sums[expert].precision, t->subject->layer->experts + 1);
    return (moe4_factor){1 + gain, limit, !(fabs(gain) <= limit)};
}

static void test_experts(const tally *t) {
    const moe4_subject *subject = t->subject;
    int64_t seen = 0;
    for (int32_t e = 0; e <= subject->layer->experts; e++) {
        moe4_factor expert = t->out->experts[e] = pooled_factor(t, t->experts, e);
        if (expert.limit > 0) {
            t->scratch[seen++] = expert.limit;
            t->out->experts_off += exceeds(t, fabs(expert.factor - 1), expert.limit);
        }
    }
    t->out->expert_limit = moe4_median(t->scratch, seen);
    for (int64_t i = 0; i < subject->tokens * t->slots; i++) {
        int64_t token = i / t->slots;
        int32_t e = moe4_route_expert(subject, i);
        t->out->tokens[token].is_misweighed |=
            e >= 0 && !t->out->experts[e].is_off && pooled_factor(t, t->unweighed, e).is_off;
    }
}

static void test_channels(const tally *t) {
    int64_t seen = 0;
    for (int64_t i = 0; i < t->subject->width; i++) {
        const channel_sums *sums = &t->channels[i];
        if (!sums->count)
            continue;
        double limit = fmax(LEAST_CHANNEL_LIMIT,
                            mean_square_limit(1 / (double)sums->count, t->subject->width));
        t->out->channel_is_off[i] =
            exceeds(t, sqrt(sums->misfit / (double)sums->count), sqrt(limit));
        t->out->channels_off += t->out->channel_is_off[i];
        t->scratch[seen++] = relative(limit * sums->variance, sums->energy);
    }
    t->out->channel_limit = moe4_median(t->scratch, seen);
}

/* One token's bound is twice the noise of eight bits, and would hide as much again in all of them.
 * A median says less than a mean, by about this factor in its variance. */
static void test_median_token(const tally *t) {
    static const double OF_MEDIAN = 2;
    if (!moe4_knows_noise(t->out) || !t->pooled)
        return;
    double limit =
        mean_square_limit(OF_MEDIAN * t->concentration / moe4_square((double)t->pooled), 1);
    t->out->excess = sqrt(moe4_median(t->new_misfits, t->pooled) / limit);
    t->out->passes &= !exceeds(t, t->out->excess, 1);
}

static bool guesses_h(const tally *t, const moe4_route_noise *noise) {
    double variance = 0;
    for (int32_t slot = 0; slot < t->subject->top_k; slot++)
        variance = fmax(variance, noise[slot].weight_variance);
    return t->out->arithmetic.weighs_h && !t->subject->args->weights &&
           variance > moe4_square(LOOSE_WEIGHT);
}

static void note_unsettled(tally *t, const moe4_prediction *prediction, const bool *are_new,
                           int64_t count) {
    const moe4_layer *layer = t->subject->layer;
    if (t->subject->top_k * layer->intermediate < MANY_VALUES * layer->hidden)
        return;
    for (int64_t i = 0; i < count; i++)
        if (are_new[i] && isfinite(prediction->unsettled[i]) &&
            !guesses_h(t, prediction->noise + i * t->slots))
            t->unsettled[t->new_tokens++] = prediction->unsettled[i];
    if (t->new_tokens >= ENOUGH_TOKENS)
        t->out->unsettled = moe4_median(t->unsettled, t->new_tokens);
}

static moe4_status test_batch(tally *t, int64_t first, int64_t count, moe4_pool *pool) {
    moe4_query *queries = MOE4_TAKE(pool, moe4_query, count);
    bool *are_new = MOE4_TAKE(pool, bool, count);
    MOE4_TRY(moe4_pool_check(pool));
    for (int64_t i = 0; i < count; i++) {
        queries[i] = moe4_query_of(t->subject, first + i, &t->out->arithmetic);
        are_new[i] = is_new(t, &queries[i]);
    }
    moe4_prediction prediction;
    MOE4_TRY(moe4_predict(t->subject, t->change, queries, count, pool, &prediction));
    note_unsettled(t, &prediction, are_new, count);
    if (!t->subject->seeks_peaks && t->out->unsettled <= t->out->farthest_unsettled)
        MOE4_TRY(moe4_find_attempts(t->subject, t->change, queries, count, prediction.misfits));
    for (int64_t i = 0; i < count; i++) {
        moe4_prediction again;
        if (queries[i].attempt)
            MOE4_TRY(moe4_predict(t->subject, t->change, &queries[i], 1, pool, &again));
        MOE4_TRY(queries[i].attempt ? test_token(t, &again, &queries[i], 0, are_new[i])
                                    : test_token(t, &prediction, queries, i, are_new[i]));
    }
    return MOE4_OK;
}

moe4_status moe4_assess(const moe4_subject *subject, const moe4_change *change,
                        moe4_arithmetic arithmetic, moe4_pool *pool, moe4_assessment *assessment) {
    int64_t count = subject->tokens;
    int64_t width = subject->width;
    int64_t values = count * width;
    int32_t slots = subject->top_k + 1;
    int32_t experts = subject->layer->experts + 1;
    *assessment = (moe4_assessment){.arithmetic = arithmetic,
                                    .dense = subject->dense,
                                    .farthest_unsettled =
                                        moe4_with_dense_noise(subject, MOE4_FARTHEST_UNSETTLED),
                                    .passes = true,
                                    .element_limit = sqrt(2 * surprise(values)),
                                    .deviations = MOE4_TAKE(pool, float, values),
                                    .reference = MOE4_TAKE(pool, double, values),
                                    .tokens = MOE4_TAKE(pool, moe4_token_result, count),
                                    .routes = MOE4_TAKE(pool, moe4_factor, count * slots),
                                    .experts = MOE4_TAKE(pool, moe4_factor, experts),
                                    .channel_is_off = MOE4_TAKE(pool, bool, width),
                                    .peaks = MOE4_TAKE(pool, moe4_peaks, experts)};
    tally t = {.subject = subject,
               .change = change,
               .out = assessment,
               .slots = slots,
               .residual = MOE4_TAKE(pool, double, width),
               .variances = MOE4_TAKE(pool, double, width),
               .remainder = MOE4_TAKE(pool, double, width),
               .experts = MOE4_TAKE(pool, expert_sums, experts),
               .unweighed = MOE4_TAKE(pool, expert_sums, experts),
               .channels = MOE4_TAKE(pool, channel_sums, width),
               .seen = MOE4_TAKE(pool, uint64_t, 2 * count),
               .misfits = MOE4_TAKE(pool, double, count),
               .unsettled = MOE4_TAKE(pool, double, count),
               .unlike = MOE4_TAKE(pool, int64_t, MOST_COMPARED),
               .new_misfits = MOE4_TAKE(pool, double, count),
               .shared_gains = MOE4_TAKE(pool, double, experts),
               .scratch = MOE4_TAKE(pool, double, count + width + experts)};
    MOE4_TRY(moe4_pool_check(pool));
    for (int32_t expert = 0; expert < experts; expert++)
        t.shared_gains[expert] = shared_gain(&t, expert);
    for (int64_t first = 0; first < count; first += moe4_query_batch(subject)) {
        moe4_pool batch_pool = {0};
        int64_t batch = moe4_min(moe4_query_batch(subject), count - first);
        MOE4_TRY(moe4_pool_release(&batch_pool, test_batch(&t, first, batch, &batch_pool)));
    }
    assessment->token_limit = moe4_median(t.scratch, assessment->tokens_judged);
    test_experts(&t);
    test_channels(&t);
    test_median_token(&t);
    assessment->passes &= !exceeds(&t, assessment->unsettled, assessment->farthest_unsettled);
    assessment->error = relative(t.error, t.energy);
    assessment->remainder = relative(t.unexplained, t.energy);
    assessment->misfit = moe4_median(t.misfits, assessment->tokens_judged);
    for (int64_t token = 0, judged = 0; token < count; token++)
        if (assessment->tokens[token].is_judged)
            t.scratch[judged++] = assessment->tokens[token].remainder;
    assessment->typical_remainder = moe4_median(t.scratch, assessment->tokens_judged);
    assessment->passes &= !assessment->experts_off && !assessment->channels_off;
    return MOE4_OK;
}
