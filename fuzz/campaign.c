#include "fuzz/campaign.h"

#include "golden/random.h"

#include <inttypes.h>
#include <omp.h>
#include <stdio.h>

enum { MAX_DRAWS_A_CASE = 1 << 23 };

/* The filter only passes over keys, so a key gives the same case with it and without. */
static moe4_status draw_case(const moe4_campaign *campaign, int64_t number, moe4_drawn *drawn) {
    moe4_stream keys = moe4_stream_at(campaign->seed, (uint64_t)number);
    for (int i = 0; i < MAX_DRAWS_A_CASE; i++) {
        *drawn = moe4_fuzz_draw(moe4_draw(&keys));
        if (moe4_fuzz_filter_allows(&campaign->filter, campaign->devices, drawn))
            return MOE4_OK;
    }
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "no case on this device has all the rows asked for");
}

/* What the threads share, inside the critical section `campaign`. */
typedef struct progress {
    const moe4_campaign *campaign;
    moe4_campaign_outcome *outcome;
    double start;
    int64_t next;
    int64_t stopped_at; /* the lowest case with a finding or a failure; INT64_MAX: none */
    moe4_status status;
    char error[512]; /* the message is the failed thread's own, so it is copied */
} progress;

/* Numbers go out in order, so all below a failure are finished by the time the threads are. */
static int64_t take_number(progress *p) {
    const moe4_campaign *campaign = p->campaign;
    bool out_of_time = campaign->seconds > 0 && omp_get_wtime() - p->start >= campaign->seconds;
    int64_t number = -1;
#pragma omp critical(campaign)
    {
        bool out_of_cases = campaign->cases > 0 && p->next >= campaign->cases;
        if (p->next == 0 || (p->stopped_at == INT64_MAX && !out_of_time && !out_of_cases))
            number = p->next++;
    }
    return number;
}

static moe4_status check_case(progress *p, moe4_fuzz_worker *worker, int64_t number,
                              moe4_finding *finding) {
    const moe4_campaign *campaign = p->campaign;
    moe4_drawn drawn;
    MOE4_TRY(draw_case(campaign, number, &drawn));
    if (campaign->on_case) {
#pragma omp critical(campaign)
        campaign->on_case(campaign->context, number, &drawn, omp_get_wtime() - p->start);
    }
    moe4_status status = moe4_fuzz_check_trial(worker, &drawn.trial, finding);
    if (status != MOE4_OK)
        return MOE4_FAIL(status, "key 0x%016" PRIx64 ": %s", drawn.key, moe4_last_error());
    return MOE4_OK;
}

static void work(progress *p) {
    moe4_fuzz_worker worker = {.devices = p->campaign->devices};
    for (int64_t number = take_number(p); number >= 0; number = take_number(p)) {
        moe4_finding finding = {0};
        moe4_status status = check_case(p, &worker, number, &finding);
        if (status == MOE4_OK && finding.kind == MOE4_FOUND_NOTHING)
            continue;
#pragma omp critical(campaign)
        if (number < p->stopped_at) {
            p->stopped_at = number;
            p->status = status;
            p->outcome->finding = finding;
            snprintf(p->error, sizeof p->error, "%s", moe4_last_error());
        }
    }
    moe4_fuzz_worker_release(&worker);
}

static void count_case(const moe4_fuzz_devices *devices, const moe4_drawn *drawn, int checks_run,
                       moe4_campaign_outcome *outcome) {
    for (int table = 0; table < MOE4_TABLE_COUNT; table++) {
        int row = moe4_fuzz_row_of(devices, drawn, (moe4_fuzz_table)table);
        if (row >= 0)
            outcome->row_cases[table][row]++;
    }
    for (int check = 0; check < checks_run; check++)
        if (moe4_fuzz_check_applies(devices, &drawn->trial, (moe4_fuzz_check)check))
            outcome->check_cases[check]++;
}

moe4_status moe4_campaign_run(const moe4_campaign *campaign, moe4_campaign_outcome *outcome) {
    *outcome = (moe4_campaign_outcome){0};
    progress p = {campaign, outcome, omp_get_wtime(), .stopped_at = INT64_MAX};
#pragma omp parallel num_threads(campaign->jobs)
    work(&p);
    outcome->seconds = omp_get_wtime() - p.start;
    if (p.status != MOE4_OK)
        return MOE4_FAIL(p.status, "%s", p.error);

    /* Drawing again is cheap, and leaves out what other threads began after a failure. */
    outcome->cases = p.stopped_at < p.next ? p.stopped_at + 1 : p.next;
    for (int64_t number = 0; number < outcome->cases; number++) {
        moe4_drawn drawn;
        MOE4_TRY(draw_case(campaign, number, &drawn));
        int checks_run = MOE4_FUZZ_CHECK_COUNT;
        if (number == p.stopped_at) {
            outcome->failure = drawn;
            checks_run = (int)outcome->finding.check + 1;
        }
        count_case(campaign->devices, &drawn, checks_run, outcome);
    }
    return MOE4_OK;
}
