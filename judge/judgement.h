/* Whether someone else's output of a layer is exact, within rounding, or wrong, and why.
 * docs/debugging.md gives the method. */
#ifndef MOE4_JUDGE_JUDGEMENT_H
#define MOE4_JUDGE_JUDGEMENT_H

#include "judge/causes.h"
#include "judge/diagnose.h"
#include "judge/exact.h"
#include "judge/routes.h"

#include <jansson.h>

enum { MOE4_RULING_COUNT = MOE4_RULING_EXACT + 1 };

extern const char *const moe4_ruling_names[MOE4_RULING_COUNT]; /* "exact" */

struct moe4_judgement {
    moe4_ruling ruling;
    moe4_bit_match expected; /* zeroed unless a recipe is */
    moe4_bit_match found;    /* the same if that is exact, and else among all the recipes */
    double error;            /* against float64, with no activation quantized */
    moe4_assessment assessment;
    moe4_diagnosis diagnosis;
    moe4_route_check route_check;
    moe4_causes causes;
    int64_t tokens, width;
    int32_t top_k, experts, first_expert;
    bool has_shared, without_shared;
    bool is_off_as_expected; /* the tokens that are off are so under the expected recipe too */
    const double *y;         /* [T, W] */
    int32_t *slot_experts;   /* [T, k + 1], as moe4_slot_expert gives them */
    char *text, *json;
    moe4_pool pool;
};

static inline int moe4_activation_bits(const moe4_judgement *judgement) {
    return moe4_bits_of(&judgement->assessment.arithmetic);
}

/* The first value of y from `index` on that is not the match's; -1 if there is none. */
int64_t moe4_next_differing(const moe4_judgement *judgement, const moe4_bit_match *match,
                            int64_t index);

/* For a y with the right values and no known bits: a kernel's mode that may explain it, or NULL. */
const char *moe4_other_mode(const moe4_judgement *judgement);

typedef struct moe4_percent {
    char text[16];
} moe4_percent;

moe4_percent moe4_in_percent(double share);

enum { MOE4_LABEL_WIDTH = 12 };

/* The reports, which the caller frees. NULL if memory runs out. The text's first line is a summary,
 * and each other one is two spaces, a label and the rest. */
char *moe4_judgement_text(const moe4_judgement *judgement);
json_t *moe4_judgement_json(const moe4_judgement *judgement);

#endif
