#include "fuzz/campaign.h"

#include "common/base/parallel.h"
#include "golden/cases/random.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MAX_DRAWS_A_CASE = 1 << 23, FEW_DRAWS = 1 << 10, MANY_DRAWS = 1 << 22 };

/* What the threads share. They change it under the lock. */
typedef struct progress {
    pthread_mutex_t lock;
    const moe4_campaign *campaign;
    int turns[MOE4_MAX_COMBINATIONS]; /* the combinations that the filter leaves */
    int turn_count;
    int64_t cases; /* 0: no limit */
    struct timespec start;
    int64_t next;
    bool stopped;
    int failed_turns;
    moe4_fuzz_failure *failures; /* for each turn its lowest; the number INT64_MAX: none */
    moe4_status status;
    char error[512]; /* the message is the failed thread's own, so it is copied */
} progress;

/* The filter only passes over keys, so a key gives the same case with it and without. */
static bool find_case(const moe4_campaign *campaign, int combination, uint64_t number, int draws,
                      moe4_drawn *drawn) {
    moe4_stream keys = moe4_stream_at(campaign->seed, number);
    for (int i = 0; i < draws; i++) {
        *drawn = moe4_fuzz_draw(moe4_fuzz_key(moe4_draw(&keys), combination));
        if (moe4_fuzz_filter_allows(&campaign->filter, campaign->devices, drawn))
            return true;
    }
    return false;
}

static moe4_status no_case(const moe4_campaign *campaign) {
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "no case on this device has all the rows asked for%s",
                     campaign->devices->lacks_fp8 ? ", and " MOE4_LACKS_FP8 : "");
}

static void list_turns(progress *p, int draws) {
    const moe4_fuzz_filter *filter = &p->campaign->filter;
    for (int c = 0; c < moe4_combination_count(); c++) {
        moe4_op op = moe4_combination_at(c)->spec.op;
        moe4_drawn drawn;
        if (moe4_fuzz_filter_allows_row(filter, MOE4_TABLE_COMBINATION, c) &&
            moe4_fuzz_filter_allows_row(filter, MOE4_TABLE_OPERATOR, (int)op) &&
            find_case(p->campaign, c, UINT64_MAX, draws, &drawn))
            p->turns[p->turn_count++] = c;
    }
}

static moe4_status draw_case(const progress *p, int64_t number, moe4_drawn *drawn) {
    int combination = p->turns[number % p->turn_count];
    return find_case(p->campaign, combination, (uint64_t)number, MAX_DRAWS_A_CASE, drawn)
               ? MOE4_OK
               : no_case(p->campaign);
}

static double seconds_spent(const progress *p) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)(now.tv_sec - p->start.tv_sec) + (double)(now.tv_nsec - p->start.tv_nsec) / 1e9;
}

static bool is_past_failure(const progress *p, int64_t number) {
    return number > p->failures[number % p->turn_count].number;
}

/* Numbers go out in order, so all below a failure are finished by the time the threads are. */
static int64_t take_number(progress *p) {
    double limit = p->campaign->seconds;
    bool out_of_time = limit > 0 && seconds_spent(p) >= limit;
    int64_t number = -1;
    pthread_mutex_lock(&p->lock);
    if (p->next == 0 || (!p->stopped && !out_of_time)) {
        while (is_past_failure(p, p->next))
            p->next++;
        if (p->cases == 0 || p->next < p->cases)
            number = p->next++;
    }
    pthread_mutex_unlock(&p->lock);
    return number;
}

static moe4_status check_case(progress *p, moe4_fuzz_worker *worker, moe4_fuzz_failure *attempt) {
    const moe4_campaign *campaign = p->campaign;
    MOE4_TRY(draw_case(p, attempt->number, &attempt->drawn));
    if (campaign->on_case) {
        moe4_campaign_progress now = {attempt->number, p->cases, seconds_spent(p)};
        pthread_mutex_lock(&p->lock);
        campaign->on_case(campaign->context, &now, &attempt->drawn);
        pthread_mutex_unlock(&p->lock);
    }
    moe4_status status = moe4_fuzz_check_trial(worker, &attempt->drawn.trial, &attempt->finding);
    if (status != MOE4_OK)
        return MOE4_FAIL(status, "key 0x%016" PRIx64 ": %s", attempt->drawn.key, moe4_last_error());
    return MOE4_OK;
}

static void note_failure(progress *p, const moe4_fuzz_failure *failure) {
    moe4_fuzz_failure *lowest = &p->failures[failure->number % p->turn_count];
    p->failed_turns += lowest->number == INT64_MAX;
    if (failure->number < lowest->number)
        *lowest = *failure;
    p->stopped |=
        !p->campaign->keep_going || failure->finding.is_lasting || p->failed_turns == p->turn_count;
}

/* Each job takes cases until there are none, so a job that gets no thread is not missed. */
static void work(const void *context, int64_t job) {
    progress *p = *(progress *const *)context;
    (void)job;
    moe4_fuzz_worker worker = {.devices = p->campaign->devices};
    for (int64_t number = take_number(p); number >= 0; number = take_number(p)) {
        moe4_fuzz_failure attempt = {.number = number};
        moe4_status status = check_case(p, &worker, &attempt);
        if (status == MOE4_OK && attempt.finding.kind == MOE4_FOUND_NOTHING)
            continue;
        pthread_mutex_lock(&p->lock);
        if (status == MOE4_OK) {
            note_failure(p, &attempt);
        } else {
            p->stopped = true;
            p->status = status;
            snprintf(p->error, sizeof p->error, "%s", moe4_last_error());
        }
        pthread_mutex_unlock(&p->lock);
    }
    moe4_fuzz_worker_release(&worker);
}

static void count_case(const moe4_fuzz_devices *devices, const moe4_drawn *drawn, int checks_run,
                       moe4_campaign_outcome *outcome) {
    moe4_fuzz_rows rows = moe4_fuzz_rows_of(devices, drawn);
    for (int table = 0; table < MOE4_TABLE_COUNT; table++)
        if (rows.of[table] >= 0)
            outcome->row_cases[table][rows.of[table]]++;
    for (int check = 0; check < checks_run; check++)
        if (moe4_fuzz_check_applies(devices, &drawn->trial, (moe4_fuzz_check)check))
            outcome->check_cases[check]++;
}

/* Drawing again is cheap, and leaves out what other threads began after a failure. */
static moe4_status count_cases(const progress *p, moe4_campaign_outcome *outcome) {
    int64_t end = p->cases && p->cases < p->next ? p->cases : p->next;
    for (int64_t number = 0; number < end; number++) {
        const moe4_fuzz_failure *failure = &p->failures[number % p->turn_count];
        bool failed = number == failure->number;
        moe4_drawn drawn;
        if (is_past_failure(p, number))
            continue;
        MOE4_TRY(draw_case(p, number, &drawn));
        count_case(p->campaign->devices, &drawn,
                   failed ? (int)failure->finding.check + 1 : MOE4_FUZZ_CHECK_COUNT, outcome);
        outcome->cases++;
        outcome->any_had_outputs |= moe4_trial_has_outputs(&drawn.trial);
        if (failed && !p->campaign->keep_going)
            break;
    }
    return MOE4_OK;
}

static int by_number(const void *a, const void *b) {
    int64_t left = ((const moe4_fuzz_failure *)a)->number;
    int64_t right = ((const moe4_fuzz_failure *)b)->number;
    return (left > right) - (left < right);
}

moe4_status moe4_campaign_run(const moe4_campaign *campaign, moe4_campaign_outcome *outcome) {
    memset(outcome, 0, sizeof *outcome);
    progress p = {
        .lock = PTHREAD_MUTEX_INITIALIZER, .campaign = campaign, .failures = outcome->failures};
    list_turns(&p, FEW_DRAWS);
    if (p.turn_count == 0)
        list_turns(&p, MANY_DRAWS / moe4_combination_count());
    if (p.turn_count == 0)
        return no_case(campaign);
    for (int turn = 0; turn < p.turn_count; turn++)
        p.failures[turn].number = INT64_MAX;
    p.cases = campaign->cases_each ? campaign->cases_each * p.turn_count : campaign->cases;

    clock_gettime(CLOCK_MONOTONIC, &p.start);
    moe4_parallel_for(campaign->jobs, campaign->jobs, INT64_MAX, work, &(progress *){&p});
    outcome->seconds = seconds_spent(&p);
    if (p.status != MOE4_OK && p.failed_turns == 0)
        return MOE4_FAIL(p.status, "%s", p.error);

    MOE4_TRY(count_cases(&p, outcome));
    qsort(p.failures, (size_t)p.turn_count, sizeof *p.failures, by_number);
    outcome->failure_count = campaign->keep_going ? p.failed_turns : p.failed_turns > 0;
    return MOE4_OK;
}
