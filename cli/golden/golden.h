/* The parts of `moe4 golden`. */
#ifndef MOE4_CLI_GOLDEN_GOLDEN_H
#define MOE4_CLI_GOLDEN_GOLDEN_H

#include "cli/io/checkpoint_cases.h"
#include "golden/fp8_support.h"
#include "golden/match.h"

/* A golden that has just been checked. */
typedef struct moe4_golden_checked {
    const moe4_golden *golden;
    const moe4_match *match;
    const moe4_case *c;
    const moe4_layer *layer;
    const moe4_result *result; /* the oracle's, with taps */
} moe4_golden_checked;

typedef struct moe4_golden_job {
    const char *folder;     /* NULL: the built-in set */
    const char *only;       /* NULL, or what a golden's name must contain */
    const char *checkpoint; /* these three are recorded, or checked in place of the recorded ones */
    const char *input;
    const char *like;
    moe4_cpu_options oracle;
    FILE *text; /* NULL: print nothing */

    /* Recording */
    const char *layer; /* as moe4_choose_layers takes it */
    const char *name;
    const moe4_variant *variant;
    bool whole;
    bool replace;

    /* Checking */
    moe4_status (*observe)(void *context, const moe4_golden_checked *checked); /* may be NULL */
    void *context;
} moe4_golden_job;

/* Adds the goldens that the folder lacks, and compares those that it has. If any check fails it
 * writes nothing. The command gives it only a GPU. */
moe4_status moe4_golden_record(moe4_device *device, const moe4_golden_job *job,
                               moe4_report *report);

/* `device` runs every schedule. If it is NULL, the oracle of each golden's profile runs once. */
moe4_status moe4_golden_check(moe4_device *device, const moe4_golden_job *job, moe4_report *report);

/* ---- What they share ---- */

/* The built-in set is $MOE4_ROOT/golden/data if that variable is set, or else compiled in. */
moe4_status moe4_golden_open(const moe4_golden_job *job, moe4_golden_set *set);

bool moe4_golden_selected(const moe4_golden_job *job, const char *name);
moe4_status moe4_golden_none_selected(const moe4_golden_job *job);

/* Adds a check to the report, and prints it unless it passed. */
void moe4_golden_report(const moe4_golden_job *job, moe4_report *report, moe4_check check);

/* Reports the source as skipped, and returns true, if it needs what the device lacks. */
bool moe4_golden_skips(const moe4_golden_job *job, moe4_report *report, bool lacks_fp8,
                       const moe4_golden_source *source);

/* A source's case, and the checkpoint that it borrows from. Free it even after a failure. */
typedef struct moe4_golden_case {
    moe4_case c;
    moe4_checkpoint *checkpoint;
} moe4_golden_case;

moe4_status moe4_golden_case_load(const moe4_golden_job *job, const moe4_golden_source *source,
                                  moe4_golden_case *loaded);
void moe4_golden_case_free(moe4_golden_case *loaded);

/* How a set in `folder` stores `path`: as it is if absolute, or else relative to the folder, so
 * that the two can move together. Both exist. */
moe4_status moe4_golden_stored_path(const char *folder, const char *path, moe4_path *stored);

#endif
