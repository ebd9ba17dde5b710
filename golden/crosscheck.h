/* A crosscheck: one case on a device, in each schedule, against the oracle and against itself. */
#ifndef MOE4_GOLDEN_CROSSCHECK_H
#define MOE4_GOLDEN_CROSSCHECK_H

#include "golden/compare.h"

typedef enum moe4_pairing {
    MOE4_ORACLE_TAPPED, /* these two on the sampled tokens */
    MOE4_ORACLE_UNTAPPED,
    MOE4_FIRST_TAPPED, /* these two on all tokens, against the first run */
    MOE4_FIRST_UNTAPPED,
    MOE4_TOKEN_ALONE, /* the last token by itself, against the first run */
    MOE4_PAIRING_COUNT
} moe4_pairing;

typedef struct moe4_pairing_row {
    const char *key; /* in JSON */
    const char *words;
} moe4_pairing_row;

extern const moe4_pairing_row moe4_pairings[MOE4_PAIRING_COUNT];

enum { MOE4_FAILURE_SIZE = 2 * MOE4_DIFFERENCE_SIZE };

typedef struct moe4_schedule_outcome {
    bool ran;
    moe4_comparison comparisons[MOE4_PAIRING_COUNT]; /* without stages where none was made */
    char failure[MOE4_FAILURE_SIZE];                 /* the first, or "" */
} moe4_schedule_outcome;

typedef struct moe4_crosscheck {
    moe4_schedule_outcome schedules[MOE4_SCHEDULE_COUNT];
    int64_t *tokens; /* which ones `sample` has */
    moe4_case sample;
    moe4_result expected; /* the oracle's, on `sample` */
    moe4_result first;    /* the device's, with taps, in the first schedule that ran */
} moe4_crosscheck;

enum { MOE4_EVERY_SCHEDULE = (1 << MOE4_SCHEDULE_COUNT) - 1 };

/* Both runners have loaded the case's layer. `schedules` has the bit 1 << schedule for each one to
 * run. The oracle takes a sample of at most `oracle_tokens`. Free it even after a failure. */
moe4_status moe4_crosscheck_run(moe4_runner *device, moe4_runner *oracle, const moe4_case *c,
                                unsigned schedules, int64_t oracle_tokens, moe4_crosscheck *check);

/* The first failure of any schedule, or NULL. */
const char *moe4_crosscheck_failure(const moe4_crosscheck *check);

void moe4_crosscheck_free(moe4_crosscheck *check);

/* Whether the operator has a choice of schedules, or `schedule` is the one that it takes. */
bool moe4_op_takes_schedule(moe4_op op, moe4_schedule schedule);

#endif
