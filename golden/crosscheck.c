#include "golden/crosscheck.h"

#include <stdio.h>
#include <stdlib.h>

const moe4_pairing_row moe4_pairings[MOE4_PAIRING_COUNT] = {
    [MOE4_ORACLE_TAPPED] = {"oracle", "against the oracle"},
    [MOE4_ORACLE_UNTAPPED] = {"oracle_without_taps", "without taps, against the oracle"},
    [MOE4_FIRST_TAPPED] = {"first_run", "against the first schedule"},
    [MOE4_FIRST_UNTAPPED] = {"first_run_without_taps", "without taps, against a run with them"},
    [MOE4_TOKEN_ALONE] = {"token_alone", "the last token in the batch, against itself alone"},
};

bool moe4_op_takes_schedule(moe4_op op, moe4_schedule schedule) {
    return moe4_operators[op]->has_schedules || schedule == MOE4_SCHEDULE_AUTO;
}

static void pair(moe4_crosscheck *check, moe4_schedule schedule, moe4_pairing pairing,
                 const moe4_result *expected, const moe4_result *actual, const int64_t *tokens) {
    moe4_schedule_outcome *out = &check->schedules[schedule];
    moe4_comparison *comparison = &out->comparisons[pairing];
    if (!moe4_compare(expected, actual, tokens, comparison) && !out->failure[0]) {
        char difference[MOE4_DIFFERENCE_SIZE];
        moe4_comparison_describe(comparison, difference);
        snprintf(out->failure, sizeof out->failure, "%s schedule, %s: %s",
                 moe4_schedule_names[schedule], moe4_pairings[pairing].words, difference);
    }
    comparison->damage = NULL; /* it points into a result that is about to be freed */
}

static moe4_status try_batch(moe4_runner *device, const moe4_case *c, moe4_run_options options,
                             moe4_crosscheck *check) {
    moe4_result result;
    MOE4_TRY(moe4_runner_run(device, c, options, &result));
    pair(check, options.schedule, options.taps ? MOE4_ORACLE_TAPPED : MOE4_ORACLE_UNTAPPED,
         &check->expected, &result, check->tokens);
    if (!check->first.storage) {
        check->first = result;
        return MOE4_OK;
    }
    pair(check, options.schedule, options.taps ? MOE4_FIRST_TAPPED : MOE4_FIRST_UNTAPPED,
         &check->first, &result, NULL);
    moe4_result_free(&result);
    return MOE4_OK;
}

static moe4_status try_token_alone(moe4_runner *device, const moe4_case *c,
                                   moe4_run_options options, moe4_crosscheck *check) {
    int64_t last = c->dims[MOE4_DIM_TOKENS] - 1;
    moe4_case alone;
    moe4_result result;
    MOE4_TRY(moe4_case_select(c, &last, 1, &alone));
    moe4_status status = moe4_runner_run(device, &alone, options, &result);
    if (status == MOE4_OK)
        pair(check, options.schedule, MOE4_TOKEN_ALONE, &result, &check->first, &last);
    moe4_result_free(&result);
    moe4_case_free(&alone);
    return status;
}

static moe4_status try_schedule(moe4_runner *device, const moe4_case *c, moe4_schedule schedule,
                                moe4_crosscheck *check) {
    moe4_run_options tapped = {.schedule = schedule, .taps = true};
    /* Another poison, so that a result that depends on it shows. */
    moe4_run_options untapped = {.schedule = schedule, .poison_flip = 0x80};
    check->schedules[schedule].ran = true;
    MOE4_TRY(try_batch(device, c, tapped, check));
    MOE4_TRY(try_batch(device, c, untapped, check));
    if (c->dims[MOE4_DIM_TOKENS] <= 1 || !moe4_op_separates_tokens(c->op))
        return MOE4_OK;
    /* Without taps a lone token has a kernel of its own. Both calls share one comparison. */
    MOE4_TRY(try_token_alone(device, c, untapped, check));
    if (check->schedules[schedule].failure[0])
        return MOE4_OK;
    return try_token_alone(device, c, tapped, check);
}

moe4_status moe4_crosscheck_run(moe4_runner *device, moe4_runner *oracle, const moe4_case *c,
                                unsigned schedules, int64_t oracle_tokens, moe4_crosscheck *check) {
    int64_t tokens = c->dims[MOE4_DIM_TOKENS];
    *check = (moe4_crosscheck){.tokens = calloc((size_t)tokens + 1, sizeof *check->tokens)};
    if (!check->tokens)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for a sample of tokens");
    int64_t sampled = moe4_sample_tokens(
        tokens, moe4_op_separates_tokens(c->op) ? oracle_tokens : tokens, check->tokens);
    MOE4_TRY(moe4_case_select(c, check->tokens, sampled, &check->sample));
    MOE4_TRY(moe4_runner_run(oracle, &check->sample, (moe4_run_options){.taps = true},
                             &check->expected));
    for (moe4_schedule schedule = 0; schedule < (int)MOE4_SCHEDULE_COUNT; schedule++)
        if (schedules >> schedule & 1 && moe4_op_takes_schedule(c->op, schedule))
            MOE4_TRY(try_schedule(device, c, schedule, check));
    return MOE4_OK;
}

const char *moe4_crosscheck_failure(const moe4_crosscheck *check) {
    for (int schedule = 0; schedule < MOE4_SCHEDULE_COUNT; schedule++)
        if (check->schedules[schedule].failure[0])
            return check->schedules[schedule].failure;
    return NULL;
}

void moe4_crosscheck_free(moe4_crosscheck *check) {
    free(check->tokens);
    moe4_case_free(&check->sample);
    moe4_result_free(&check->expected);
    moe4_result_free(&check->first);
    *check = (moe4_crosscheck){0};
}
