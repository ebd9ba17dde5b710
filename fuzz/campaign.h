/* Draws and checks cases on several threads until a budget ends or one fails. */
#ifndef MOE4_FUZZ_CAMPAIGN_H
#define MOE4_FUZZ_CAMPAIGN_H

#include "fuzz/rows.h"

typedef struct moe4_campaign {
    const moe4_fuzz_devices *devices;
    moe4_fuzz_filter filter;
    uint64_t seed;
    int64_t cases;  /* 0: no limit */
    double seconds; /* 0: no limit */
    int jobs;
    /* Called before each case, by one thread at a time. May be NULL. */
    void (*on_case)(void *context, int64_t number, const moe4_drawn *drawn, double seconds);
    void *context;
} moe4_campaign;

/* Cases are numbered from 0, and the outcome is that of checking them in turn: whatever the number
 * of threads, the failure is the lowest-numbered one, and it is the last case counted. */
typedef struct moe4_campaign_outcome {
    int64_t cases;
    double seconds;
    int64_t row_cases[MOE4_TABLE_COUNT][MOE4_MAX_TABLE_ROWS];
    int64_t check_cases[MOE4_FUZZ_CHECK_COUNT];
    moe4_finding finding;
    moe4_drawn failure; /* if something was found */
} moe4_campaign_outcome;

moe4_status moe4_campaign_run(const moe4_campaign *campaign, moe4_campaign_outcome *outcome);

#endif
