/* Every quantizer is measured on a few tokens, and the closest are tested on all. */
#include "judge/kernel.h"

#include "common/base/parallel.h"
#include "common/core/block.h"
#include "judge/routes.h"
#include "judge/scores.h"

#include <float.h>

static const moe4_arithmetic QUANTIZERS[] = {
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_OWN},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_LARGEST},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_BATCH},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_EXPERT},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_TOKEN},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_OWN, .weighs_h = true},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_LARGEST, .weighs_h = true},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_BATCH, .weighs_h = true},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_OWN, .least_scale = 0x1p-9f}, /* ModelOpt */
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_LARGEST, .least_scale = 0x1p-9f},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_OWN, .least_scale = 0x1p-6f}, /* torchao */
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_BATCH, .least_scale = 0x1p-6f},
    {.rule = MOE4_RULE_NVFP4, .source = MOE4_SCALE_EXPERT, .least_scale = 0x1p-6f},
    {.rule = MOE4_RULE_NVFP4_IN_BF16, .source = MOE4_SCALE_OWN},
    {.rule = MOE4_RULE_NVFP4_IN_BF16, .source = MOE4_SCALE_LARGEST},
    {.rule = MOE4_RULE_FOUR_OVER_SIX, .source = MOE4_SCALE_OWN},
    {.rule = MOE4_RULE_FOUR_OVER_SIX, .source = MOE4_SCALE_LARGEST},
    {.rule = MOE4_RULE_FOUR_OVER_SIX, .source = MOE4_SCALE_BATCH},
    {.rule = MOE4_RULE_FOUR_OVER_SIX, .source = MOE4_SCALE_EXPERT},
    {.rule = MOE4_RULE_FOUR_OVER_SIX, .source = MOE4_SCALE_TOKEN},
    {.rule = MOE4_RULE_MX_DOWN},
    {.rule = MOE4_RULE_MX_UP},
    {.rule = MOE4_RULE_MX_NEAREST},
};

/* Powers of two give E4M3 the same values whatever their groups, so one row serves MXFP8 too. */
static const moe4_arithmetic EIGHT_BITS[] = {
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_GROUP, .group = 128},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_GROUP, .group = 64},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_GROUP, .group = 32},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_TOKEN},
    {.rule = MOE4_RULE_E4M3_POWER_OF_TWO, .source = MOE4_SCALE_GROUP, .group = 128},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_OWN},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_LARGEST},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_BATCH},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_EXPERT},
    {.rule = MOE4_RULE_E4M3_IN_BF16, .source = MOE4_SCALE_GROUP, .group = 128},
    {.rule = MOE4_RULE_E4M3_IN_BF16, .source = MOE4_SCALE_TOKEN},
    {.rule = MOE4_RULE_E4M3_IN_BF16, .source = MOE4_SCALE_OWN},
    {.rule = MOE4_RULE_INT8, .source = MOE4_SCALE_GROUP, .group = 128},
    {.rule = MOE4_RULE_INT8, .source = MOE4_SCALE_TOKEN},
    {.rule = MOE4_RULE_E4M3_POWER_OF_TWO,
     .source = MOE4_SCALE_GROUP,
     .group = 128,
     .requantizes = true},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_OWN, .requantizes = true},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_LARGEST, .requantizes = true},
    {.rule = MOE4_RULE_E4M3, .source = MOE4_SCALE_BATCH, .requantizes = true},
};

enum {
    EIGHT_BIT_COUNT = sizeof EIGHT_BITS / sizeof *EIGHT_BITS,
    QUANTIZER_COUNT = sizeof QUANTIZERS / sizeof *QUANTIZERS,
    MOST_ARITHMETICS = 1 + QUANTIZER_COUNT * 2 * MOE4_ROUNDING_COUNT,
    SAMPLE_WEIGHTS = 1 << 24,
    MOST_TESTED = 4,
    MOST_DENSE_TESTED = 2,
    PEAK_PASSES = 2,
    /* Few tokens or short rows tell the quantizers apart badly, so that for this many weights more
     * of them are tested. */
    SHORT_ROW = 64,
    MANY_TOKENS = 16,
    SPARE_WEIGHTS = 1 << 25
};

/* Distances, over the yardstick's, up to which a quantizer is worth a test. */
static const double CLOSER = 0.95, FAR_CLOSER = 0.75;

/* If the closest quantizer leaves this error, no other is tested. */
static const double BEYOND_TIES = 0.8;

/* The share of NVFP4's own error that the error of any 4-bit kernel holds: all round the same small
 * values to zero. A fault holds none of it. */
static const double LEAST_LIKENESS = 0.2;

/* Eight bits err so little that a fault hides them sooner. Their bound is wider than the error of
 * many a fault, so it serves only if the error holds this share of that from the codes of x. */
static const double SLIGHTLY_CLOSER = 0.99, EIGHT_BIT_LIKENESS = 0.6;

/* Where x shows too little, the codes of h must bring y this much closer. A fault's error only
 * grows by theirs. They are not tried on a larger error than eight bits can leave. */
static const double CLOSER_BY_H = 0.9, LARGEST_EIGHT_BIT_NOISE = 0.15;

/* A few tokens do not tell apart two distances with a ratio over this. */
static const double AS_CLOSE = 0.9;

/* A larger error says nothing of a kernel's activations. */
static const double LARGEST_NOISE = 0.5;

static const moe4_change NO_CHANGE;

typedef struct ranking {
    moe4_arithmetic
        arithmetics[MOST_ARITHMETICS];  /* the first is the yardstick: 16 bits at first */
    double distances[MOST_ARITHMETICS]; /* over the first one's */
    int count;
} ranking;

static int64_t sample_count(const moe4_subject *subject, int64_t most) {
    return moe4_min(most, 1 + SAMPLE_WEIGHTS / moe4_weights_of_token(subject));
}

static double badness(const moe4_token_result *token) {
    return token->error > 0 ? token->error / token->bound : 0;
}

int64_t moe4_pick_worst_tokens(const moe4_subject *subject, const moe4_assessment *assessment,
                               int64_t tokens[MOE4_MOST_SAMPLES + 1]) {
    const moe4_token_result *results = assessment->tokens;
    int64_t count = 0;
    for (int64_t token = 0; token < subject->tokens; token++) {
        if (!results[token].is_judged)
            continue;
        int64_t at = count;
        for (; at > 0 && badness(&results[token]) > badness(&results[tokens[at - 1]]); at--)
            tokens[at] = tokens[at - 1];
        tokens[at] = token;
        count = moe4_min(count + 1, sample_count(subject, MOE4_MOST_SAMPLES));
    }
    return count;
}

/* From all over the batch. */
static int64_t pick_typical_tokens(const moe4_subject *subject, const moe4_assessment *assessment,
                                   int64_t most, int64_t *tokens) {
    most = sample_count(subject, most);
    int64_t count = 0;
    for (int64_t token = 0; token < subject->tokens && count < most; token++)
        if (assessment->tokens[token].error > 0 &&
            token >= count * assessment->tokens_judged / most)
            tokens[count++] = token;
    return count;
}

static bool has_several_input_scales(const moe4_layer *layer) {
    for (const moe4_bank *bank = layer->banks; bank < layer->banks + MOE4_PROJECTION_COUNT; bank++)
        for (int32_t e = 1; bank->input_scales && e < bank->experts; e++)
            if (bank->input_scales[e] != bank->input_scales[0])
                return true;
    return false;
}

/* Those of x that could make a difference, a bit for each. */
static unsigned list_roundings(const moe4_subject *subject, const moe4_change *change) {
    const moe4_layer *layer = subject->layer;
    bool weighs = moe4_weighs_input(layer, change);
    bool is_inexact = weighs || moe4_part_of(layer, MOE4_PART_LATENT_IN);
    for (int64_t i = 0; i < subject->tokens * subject->width && !is_inexact; i++)
        is_inexact = moe4_input_variance(subject->x[i]) > 0;
    unsigned roundings = 1u << MOE4_ROUNDS_NOTHING | (unsigned)is_inexact << MOE4_ROUNDS_X;
    if (weighs && !subject->args->weights && subject->scores->rule.scoring == MOE4_SCORING_SIGMOID)
        roundings |= 1u << MOE4_ROUNDS_ROUTER;
    if (moe4_norm_of(layer, MOE4_NORM_LATENT_IN))
        roundings |= 1u << MOE4_ROUNDS_NORM_INPUT | 1u << MOE4_ROUNDS_NORM_STEPS;
    return roundings;
}

static void add_roundings(moe4_arithmetic next, unsigned roundings, ranking *list) {
    for (next.rounds = 0; next.rounds < MOE4_ROUNDING_COUNT; next.rounds++)
        if (roundings >> next.rounds & 1)
            list->arithmetics[list->count++] = next;
}

static void list_arithmetics(const moe4_subject *subject, const moe4_change *change,
                             ranking *list) {
    bool has_shared = moe4_part_of(subject->layer, MOE4_PART_SHARED);
    unsigned roundings = list_roundings(subject, change);
    *list = (ranking){.count = 1};
    for (int row = 0; row < QUANTIZER_COUNT; row++) {
        moe4_arithmetic next = QUANTIZERS[row];
        if (next.source == MOE4_SCALE_LARGEST && !has_several_input_scales(subject->layer))
            continue;
        for (int shared = 0; shared <= has_shared; shared++) {
            next.shared = shared ? &QUANTIZERS[row] : NULL;
            add_roundings(next, roundings, list);
        }
    }
}

/* The distances of the list's arithmetics over that of its first: geometric means, so that no large
 * token rules. */
static moe4_status rank(const moe4_subject *subject, const moe4_change *change,
                        const int64_t *tokens, int64_t samples, ranking *list) {
    moe4_query queries[MOE4_MOST_SAMPLES * MOST_ARITHMETICS];
    double squares[MOE4_MOST_SAMPLES * MOST_ARITHMETICS];
    for (int64_t i = 0; i < samples * list->count; i++)
        queries[i] =
            moe4_query_of(subject, tokens[i / list->count], &list->arithmetics[i % list->count]);
    MOE4_TRY(moe4_measure(subject, change, queries, samples * list->count, true, squares));
    for (int a = 0; a < list->count; a++) {
        list->distances[a] = 1;
        for (const double *row = squares; row < squares + samples * list->count; row += list->count)
            list->distances[a] *=
                pow((row[a] + DBL_MIN) / (row[0] + DBL_MIN), 0.5 / (double)samples);
    }
    return MOE4_OK;
}

static moe4_status find_peaks(moe4_subject *subject, const moe4_change *change,
                              moe4_arithmetic arithmetic, moe4_pool *pool) {
    moe4_assessment rough;
    subject->seeks_peaks = true;
    MOE4_TRY(moe4_assess(subject, change, arithmetic, pool, &rough));
    subject->seeks_peaks = false;
    subject->peaks = rough.peaks;
    return MOE4_OK;
}

moe4_status moe4_assess_as(moe4_subject *subject, const moe4_change *change,
                           moe4_arithmetic arithmetic, moe4_pool *pool,
                           moe4_assessment *assessment) {
    MOE4_TRY(moe4_routes_settle(subject, change, &arithmetic));
    if (moe4_needs_peaks(&arithmetic))
        MOE4_TRY(find_peaks(subject, change, arithmetic, pool));
    for (int pass = 0; pass < (moe4_needs_peaks(&arithmetic) ? PEAK_PASSES : 1); pass++) {
        if (pass > 0 && !subject->args->ids) {
            subject->seeks_peaks = true;
            MOE4_TRY(moe4_routes_settle(subject, change, &arithmetic));
            MOE4_TRY(find_peaks(subject, change, arithmetic, pool));
        }
        MOE4_TRY(moe4_assess(subject, change, arithmetic, pool, assessment));
        subject->peaks = assessment->peaks;
        if (assessment->passes || assessment->typical_remainder > MOE4_FARTHEST)
            break;
    }
    return MOE4_OK;
}

/* Takes the closest of the quantizers out of the list. */
static moe4_arithmetic take_closest(ranking *list, double *distance) {
    int next = 1;
    for (int a = 2; a < list->count; a++)
        next = list->distances[a] < list->distances[next] ? a : next;
    moe4_arithmetic closest = list->arithmetics[next];
    *distance = list->distances[next];
    for (list->count--; next < list->count; next++) {
        list->arithmetics[next] = list->arithmetics[next + 1];
        list->distances[next] = list->distances[next + 1];
    }
    return closest;
}

/* A few short rows may hide the right quantizer, but over many it comes closer than none at all.
 * That is far sooner measured than its ties are settled. */
static moe4_status may_help(const moe4_subject *subject, const moe4_change *change,
                            const moe4_assessment *wide, moe4_arithmetic quantizer, bool *helps) {
    int64_t tokens[MANY_TOKENS], count = 0;
    for (int64_t token = 0; token < subject->tokens && count < MANY_TOKENS; token++)
        if (wide->tokens[token].error > 0)
            tokens[count++] = token;
    *helps = true;
    if (count < MANY_TOKENS)
        return MOE4_OK;
    double with, without;
    MOE4_TRY(moe4_routes_measure(subject, change, &quantizer, 1, tokens, count, &with));
    MOE4_TRY(moe4_routes_measure(subject, change, &wide->arithmetic, 1, tokens, count, &without));
    *helps = !(with >= without);
    return MOE4_OK;
}

/* `best` is left alone if no quantizer is worth a test. Once one fits the typical token, the next
 * must do better than it on the worst ones. */
static moe4_status test_quantizers(moe4_subject *subject, const moe4_change *change,
                                   const moe4_assessment *wide, moe4_pool *pool,
                                   moe4_assessment *best) {
    ranking list;
    int64_t tokens[MOE4_MOST_SAMPLES + 1] = {0};
    list_arithmetics(subject, change, &list);
    int64_t typical = pick_typical_tokens(subject, wide, MOE4_MOST_SAMPLES, tokens);
    MOE4_TRY(rank(subject, change, tokens, typical, &list));
    bool is_unsure = wide->tokens_judged < MOE4_MOST_SAMPLES || subject->width < SHORT_ROW ||
                     subject->top_k * subject->layer->intermediate < SHORT_ROW;
    int64_t spare =
        is_unsure ? SPARE_WEIGHTS / moe4_weights_of_token(subject) / subject->tokens : 0;
    bool is_asked = subject->args->activation_bits == 4 || subject->args->any_quantizer;
    double limit = is_asked ? (double)INFINITY : CLOSER;
    double previous = -1;
    bool has_tested = false;
    for (int round = 0; list.count > 1; round++) {
        double distance;
        moe4_arithmetic next = take_closest(&list, &distance);
        if (distance == previous) { /* it differs in nothing that these tokens show */
            round--;
            continue;
        }
        previous = distance;
        bool is_worth_it = round < MOST_TESTED && distance <= limit;
        if (round >= spare && !is_worth_it)
            break;
        if (!is_worth_it)
            MOE4_TRY(may_help(subject, change, wide, next, &is_worth_it));
        if (!is_worth_it)
            continue;
        moe4_assessment tested;
        MOE4_TRY(moe4_assess_as(subject, change, next, pool, &tested));
        bool is_best = !has_tested || tested.passes ||
                       tested.typical_remainder < FAR_CLOSER * best->typical_remainder;
        has_tested = true;
        *best = is_best ? tested : *best;
        if (best->passes || !(best->error < BEYOND_TIES))
            break;
        limit = best->typical_remainder < MOE4_FARTHEST ? CLOSER : FAR_CLOSER;
        if (!is_best || limit == FAR_CLOSER)
            continue;
        list.arithmetics[0] = next;
        int64_t samples = moe4_pick_worst_tokens(subject, best, tokens);
        MOE4_TRY(rank(subject, change, tokens, moe4_min(samples, 1 + best->tokens_off), &list));
    }
    return MOE4_OK;
}

/* Quantizing x moves the largest h by a few percent. With the peaks of 16-bit activations, a scale
 * from them may be so far off that the right quantizer looks no closer than none. */
static moe4_status test_with_own_peaks(moe4_subject *subject, const moe4_change *change,
                                       const moe4_assessment *wide, moe4_pool *pool,
                                       moe4_assessment *best) {
    ranking list;
    int64_t tokens[MOE4_MOST_SAMPLES + 1] = {0};
    int64_t samples = pick_typical_tokens(subject, wide, MOE4_MOST_SAMPLES, tokens);
    list_arithmetics(subject, change, &list);
    int count = 1;
    for (int a = 1; a < list.count; a++)
        if (moe4_needs_peaks(&list.arithmetics[a]))
            list.arithmetics[count++] = list.arithmetics[a];
    list.count = count;
    double distance;
    MOE4_TRY(rank(subject, change, tokens, samples, &list));
    ranking first = list;
    MOE4_TRY(find_peaks(subject, change, take_closest(&first, &distance), pool));
    MOE4_TRY(rank(subject, change, tokens, samples, &list));
    moe4_arithmetic closest = take_closest(&list, &distance);
    if (!(distance < CLOSER))
        return MOE4_OK;
    moe4_assessment tested;
    MOE4_TRY(moe4_assess_as(subject, change, closest, pool, &tested));
    *best = moe4_shows_arithmetic(&tested) ? tested : *best;
    return MOE4_OK;
}

/* The regression of the candidate's error on that of the quantized reference, for the median token.
 */
static double likeness(const moe4_subject *subject, const double *exact, const double *quantized,
                       double *scratch) {
    int64_t count = 0;
    for (int64_t token = 0; token < subject->tokens; token++) {
        double product = 0;
        double energy = 0;
        for (int64_t i = token * subject->width; i < (token + 1) * subject->width; i++)
            if (isfinite(subject->y[i])) {
                product += (subject->y[i] - exact[i]) * (quantized[i] - exact[i]);
                energy += moe4_square(quantized[i] - exact[i]);
            }
        if (isfinite(product / energy))
            scratch[count++] = product / energy;
    }
    return moe4_median(scratch, count);
}

/* ---- Eight bits ---- */

/* Whether the loader of a kernel with that rule would give the weights other codes. */
static bool is_requantized(const moe4_layer *layer, moe4_block_rule rule) {
    const moe4_bank *up = &layer->banks[MOE4_UP];
    if (up->format != MOE4_FORMAT_FP8)
        return false;
    if (rule == MOE4_RULE_E4M3_POWER_OF_TWO)
        return up->scales;
    for (int32_t e = 0; layer->has_gate && !up->scales && e < up->experts; e++)
        if (up->global_scales[e] != layer->banks[MOE4_GATE].global_scales[e])
            return true;
    return false;
}

static bool can_have(const moe4_layer *layer, const moe4_arithmetic *arithmetic) {
    if (arithmetic->requantizes && !is_requantized(layer, arithmetic->rule))
        return false;
    return arithmetic->source != MOE4_SCALE_LARGEST || has_several_input_scales(layer);
}

/* The shared expert is another kernel's work, with a quantizer of its own or none. */
static moe4_status choose_shared(const moe4_subject *subject, const moe4_change *change,
                                 const int64_t *tokens, int64_t samples, moe4_arithmetic *chosen) {
    const moe4_layer *shared = moe4_part_of(subject->layer, MOE4_PART_SHARED);
    if (!shared)
        return MOE4_OK;
    ranking list = {.arithmetics = {*chosen}, .count = 1};
    for (const moe4_arithmetic *row = EIGHT_BITS; row < EIGHT_BITS + EIGHT_BIT_COUNT; row++) {
        list.arithmetics[list.count] = *chosen;
        list.arithmetics[list.count].shared = row;
        list.count += can_have(shared, row);
    }
    MOE4_TRY(rank(subject, change, tokens, samples, &list));
    double distance;
    moe4_arithmetic closest = take_closest(&list, &distance);
    *chosen = distance < 1 ? closest : *chosen;
    return MOE4_OK;
}

/* Unlike the median, this sees a scale that only a few tokens tell from another. */
static double log_remainder(const moe4_subject *subject, const moe4_assessment *assessment) {
    double sum = 0;
    for (int64_t token = 0; token < subject->tokens; token++)
        sum += log(assessment->tokens[token].remainder + DBL_MIN);
    return sum;
}

/* `best` starts as `wide`, and stays so unless the candidate shows eight bits or has them stated.
 * With `by_h`, the codes of h help to show them. */
static moe4_status test_eight_bits(moe4_subject *subject, const moe4_change *change, bool by_h,
                                   const moe4_assessment *wide, moe4_pool *pool,
                                   moe4_assessment *best) {
    int64_t tokens[MOE4_MOST_SAMPLES + 1] = {0};
    int64_t samples = pick_typical_tokens(subject, wide, MOE4_MOST_SAMPLES, tokens);
    double *scratch = MOE4_TAKE(pool, double, subject->tokens);
    MOE4_TRY(moe4_pool_check(pool));
    moe4_change ranked = *change;
    ranked.emulates_h = by_h;
    ranking list = {.count = 1};
    MOE4_TRY(choose_shared(subject, &ranked, tokens, samples, list.arithmetics));
    unsigned roundings = list_roundings(subject, change);
    for (const moe4_arithmetic *row = EIGHT_BITS; row < EIGHT_BITS + EIGHT_BIT_COUNT; row++) {
        moe4_arithmetic next = *row;
        next.shared = list.arithmetics->shared;
        if (can_have(subject->layer, row))
            add_roundings(next, roundings, &list);
    }
    list.arithmetics->shared = NULL;
    MOE4_TRY(rank(subject, &ranked, tokens, samples, &list));
    /* An input scale that the checkpoint lacks is 1, whose codes are nearly those of any power of
     * two. That is the likelier kernel. */
    for (int a = 1; a < list.count && !subject->layer->banks[MOE4_UP].input_scales; a++)
        list.distances[a] /= list.arithmetics[a].source == MOE4_SCALE_OWN ? SLIGHTLY_CLOSER : 1;
    bool is_stated = subject->args->activation_bits == 8;
    for (int round = 0; round < MOST_TESTED; round++) {
        double distance;
        moe4_arithmetic next = take_closest(&list, &distance);
        bool is_forced = is_stated && round == 0 && !by_h;
        if (!(distance < (by_h && round == 0 ? CLOSER_BY_H : SLIGHTLY_CLOSER)) && !is_forced)
            break;
        next.shared = NULL;
        MOE4_TRY(choose_shared(subject, &ranked, tokens, samples, &next));
        moe4_assessment tested;
        MOE4_TRY(moe4_assess_as(subject, change, next, pool, &tested));
        bool is_best = tested.passes
                           ? is_stated || by_h ||
                                 likeness(subject, wide->reference, tested.reference, scratch) >=
                                     EIGHT_BIT_LIKENESS
                           : is_forced ||
                                 log_remainder(subject, &tested) < log_remainder(subject, best) ||
                                 (by_h && !moe4_is_noisy(&tested) && moe4_is_noisy(best));
        if (!is_best)
            continue;
        *best = tested;
        if (best->passes)
            break;
        /* The next must do better than this one, on the worst tokens. */
        list.arithmetics[0] = next;
        samples = moe4_pick_worst_tokens(subject, best, tokens);
        MOE4_TRY(rank(subject, &ranked, tokens, samples, &list));
    }
    return MOE4_OK;
}

/* ---- All widths ---- */

/* `assessment` starts as that of 16 bits. */
static moe4_status test_four_bits(moe4_subject *subject, const moe4_change *change, moe4_pool *pool,
                                  moe4_assessment *assessment) {
    static const moe4_arithmetic ANY = {.rule = MOE4_RULE_ANY};
    const moe4_judge_args *args = subject->args;
    moe4_assessment best = *assessment;
    MOE4_TRY(test_quantizers(subject, change, assessment, pool, &best));
    if (!best.passes && best.typical_remainder > MOE4_FARTHEST &&
        assessment->typical_remainder < LARGEST_NOISE)
        MOE4_TRY(test_with_own_peaks(subject, change, assessment, pool, &best));
    double *scratch = MOE4_TAKE(pool, double, subject->tokens);
    MOE4_TRY(moe4_pool_check(pool));
    bool is_noisy = moe4_is_noisy(assessment); /* or else factors explain it */
    bool is_stated = args->activation_bits == 4;
    if (is_noisy && args->any_quantizer && !moe4_shows_arithmetic(&best) &&
        (is_stated ||
         (assessment->typical_remainder < LARGEST_NOISE &&
          likeness(subject, assessment->reference, best.reference, scratch) >= LEAST_LIKENESS))) {
        const moe4_layer *shared = moe4_part_of(subject->layer, MOE4_PART_SHARED);
        moe4_arithmetic any = ANY;
        any.shared = shared && shared->banks[MOE4_UP].input_scales ? &ANY : NULL;
        return moe4_assess_as(subject, change, any, pool, assessment);
    }
    bool is_closer = best.typical_remainder < FAR_CLOSER * assessment->typical_remainder;
    if (moe4_shows_arithmetic(&best) || (is_noisy && (is_stated || is_closer)))
        *assessment = best;
    return MOE4_OK;
}

/* Gives the subject back the peaks and the routes of an earlier assessment. */
static moe4_status return_to(moe4_subject *subject, const moe4_change *change,
                             const moe4_assessment *assessment) {
    subject->peaks = assessment->peaks;
    return moe4_routes_settle(subject, change, &assessment->arithmetic);
}

moe4_status moe4_assess_kernel(moe4_subject *subject, const moe4_change *change, moe4_pool *pool,
                               moe4_assessment *assessment, double *error) {
    int32_t stated = subject->args->activation_bits;
    MOE4_TRY(moe4_assess_as(subject, change, (moe4_arithmetic){0}, pool, assessment));
    *error = assessment->error;
    bool shows_sixteen = moe4_shows_arithmetic(assessment);
    /* The noise that the dense parts are allowed may hide the experts' own eight bits. */
    if ((shows_sixteen && !subject->dense) || stated == 16)
        return MOE4_OK;
    moe4_assessment eight = *assessment;
    MOE4_TRY(test_eight_bits(subject, change, false, assessment, pool, &eight));
    if (shows_sixteen) {
        *assessment = eight.passes || !assessment->passes ? eight : *assessment;
        return return_to(subject, change, assessment);
    }
    if (!moe4_shows_arithmetic(&eight) && eight.typical_remainder < LARGEST_EIGHT_BIT_NOISE) {
        MOE4_TRY(return_to(subject, change, assessment));
        MOE4_TRY(test_eight_bits(subject, change, true, assessment, pool, &eight));
    }
    if (!moe4_shows_arithmetic(&eight) && stated != 8) {
        MOE4_TRY(return_to(subject, change, assessment));
        MOE4_TRY(test_four_bits(subject, change, pool, assessment));
    }
    bool has_four = moe4_bits_of(&assessment->arithmetic) == 4;
    if (!has_four || (!assessment->passes && moe4_bits_of(&eight.arithmetic) == 8 &&
                      eight.typical_remainder < assessment->typical_remainder))
        *assessment = eight;
    return assessment->passes ? MOE4_OK : return_to(subject, change, assessment);
}

/* ---- The dense parts ---- */

static bool has_dense_parts(const moe4_subject *subject) {
    const moe4_layer *layer = subject->layer;
    return moe4_has_eight_bits(moe4_part_of(layer, MOE4_PART_LATENT_IN)) ||
           moe4_has_eight_bits(moe4_part_of(layer, MOE4_PART_LATENT_OUT)) ||
           (moe4_has_eight_bits(moe4_part_of(layer, MOE4_PART_SHARED)) &&
            !subject->args->without_shared);
}

/* Each quantizer's distance from y, over that with none; infinite if no linear layer has it. The
 * experts' own is not known yet, so each is measured with the one that has fitted best so far, and
 * with the usual ones. */
static moe4_status measure_dense(const moe4_subject *subject, const moe4_assessment *so_far,
                                 double distances[EIGHT_BIT_COUNT]) {
    int64_t tokens[MANY_TOKENS] = {0};
    int64_t samples = pick_typical_tokens(subject, so_far, MANY_TOKENS, tokens);
    moe4_arithmetic ways[] = {{0}, so_far->arithmetic, EIGHT_BITS[0], QUANTIZERS[0], QUANTIZERS[1]};
    int way_count = so_far->typical_remainder > MOE4_FARTHEST ? 5 : 3;
    moe4_input_rounding rounds = moe4_part_of(subject->layer, MOE4_PART_LATENT_IN) != NULL;
    ways[1].shared =
        moe4_has_eight_bits(moe4_part_of(subject->layer, MOE4_PART_SHARED)) ? NULL : ways[1].shared;
    ways[2].rounds = ways[3].rounds = ways[4].rounds = rounds;
    for (int row = 0; row < EIGHT_BIT_COUNT; row++)
        distances[row] = (double)INFINITY;
    /* The codes of latent_out's input can be followed only behind experts that add little noise.
     * Behind others they add as much again. */
    for (int emulates_h = 0; emulates_h < 2; emulates_h++) {
        const moe4_change change = {.emulates_h = emulates_h};
        moe4_subject trial = *subject;
        double without, with;
        MOE4_TRY(moe4_routes_measure(&trial, &change, ways, way_count, tokens, samples, &without));
        for (int row = 0; row < EIGHT_BIT_COUNT; row++) {
            trial.dense = &EIGHT_BITS[row];
            if (moe4_needs_peaks(trial.dense) || trial.dense->requantizes ||
                trial.dense->source == MOE4_SCALE_LARGEST)
                continue;
            MOE4_TRY(moe4_routes_measure(&trial, &change, ways, way_count, tokens, samples, &with));
            distances[row] = fmin(distances[row], sqrt(with / without));
        }
    }
    return MOE4_OK;
}

/* Leaves `best`, and the subject's dense parts, with the one of the two that fits better. */
static moe4_status test_dense(moe4_subject *subject, const moe4_arithmetic *dense, moe4_pool *pool,
                              moe4_assessment *best) {
    moe4_assessment tested;
    double given_codes;
    subject->dense = dense;
    MOE4_TRY(moe4_assess_kernel(subject, &NO_CHANGE, pool, &tested, &given_codes));
    bool is_closer = log_remainder(subject, &tested) < log_remainder(subject, best);
    if (tested.passes == best->passes ? is_closer : tested.passes) {
        *best = tested;
        return MOE4_OK;
    }
    subject->dense = best->dense;
    return return_to(subject, &NO_CHANGE, best);
}

moe4_status moe4_assess_block(moe4_subject *subject, moe4_pool *pool, moe4_assessment *assessment,
                              double *error) {
    MOE4_TRY(moe4_assess_kernel(subject, &NO_CHANGE, pool, assessment, error));
    /* The bound of the experts' eight bits may hide those of the dense parts. */
    bool is_settled = assessment->passes && moe4_bits_of(&assessment->arithmetic) != 8;
    if (is_settled || subject->args->activation_bits == 16 || !has_dense_parts(subject))
        return MOE4_OK;
    double distances[EIGHT_BIT_COUNT], limit = CLOSER;
    MOE4_TRY(measure_dense(subject, assessment, distances));
    /* A few tokens may favour a quantizer that differs from the right one in only a few codes. */
    for (int round = 0; round < MOST_DENSE_TESTED && !(round && assessment->passes); round++) {
        int next = 0;
        for (int row = 1; row < EIGHT_BIT_COUNT; row++)
            next = distances[row] < distances[next] ? row : next;
        if (!(distances[next] < limit))
            break;
        MOE4_TRY(test_dense(subject, &EIGHT_BITS[next], pool, assessment));
        limit = fmin(limit, distances[next] / AS_CLOSE);
        distances[next] = (double)INFINITY;
    }
    return MOE4_OK;
}
