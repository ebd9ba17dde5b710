/* Whether a case and its results are those of a golden. */
#ifndef MOE4_GOLDEN_MATCH_H
#define MOE4_GOLDEN_MATCH_H

#include "golden/crosscheck.h"
#include "golden/set.h"

typedef struct moe4_stage_match {
    size_t compared;
    size_t differing; /* at least: a digest that differs counts as one value */
    bool by_digest;
} moe4_stage_match;

/* Start from zero. Each call adds to it. */
typedef struct moe4_match {
    moe4_stage_match stages[MOE4_MAX_OPERANDS]; /* indexed like the operands */
    char failure[MOE4_FAILURE_SIZE];            /* the first, or "" */
    const char *changed_input;                  /* the name of the first that differs, or NULL */
    const char *differing_stage;
} moe4_match;

/* A golden says nothing of results whose inputs or recipe are not the recorded ones. */
moe4_status moe4_match_inputs(const moe4_golden *golden, const moe4_case *c, moe4_match *match);

/* `run` begins the failure's message: "decode schedule: ". */
void moe4_match_result(const moe4_golden_set *set, const moe4_golden *golden,
                       const moe4_result *result, const char *run, moe4_match *match);

#endif
