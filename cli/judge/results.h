/* What `moe4 judge` found in one layer or several, and its reports. */
#ifndef MOE4_CLI_JUDGE_RESULTS_H
#define MOE4_CLI_JUDGE_RESULTS_H

#include "cli/io/report.h"
#include "cli/judge/request.h"
#include "judge/judgement.h"

/* Starts zeroed, but for the command of `checks`. */
typedef struct moe4_judge_results {
    json_t *layers;     /* each judgement's JSON, with "layer", "file", "tensor" and "summary" */
    size_t files;       /* of which some may not have been judged */
    json_t *missing;    /* the model's layers of which a folder has no file; NULL for one file */
    moe4_ruling ruling; /* the worst */
    bool has_scope;     /* some layer's verdict is of its experts' kernel alone */
    /* The first that is wrong, or else the one nearest to its bounds, and its entry of `layers`. */
    moe4_judgement *shown;
    const json_t *shown_entry;
    moe4_report checks; /* one for each layer, for JUnit */
} moe4_judge_results;

typedef struct moe4_judged_layer {
    moe4_judgement *judgement;
    int32_t number;
    const char *file, *tensor;
    const char *scope; /* the end of its summary */
} moe4_judged_layer;

/* The results take the judgement, after a failure too. */
moe4_status moe4_judge_results_add(moe4_judge_results *results, moe4_judged_layer layer);

void moe4_judge_results_free(moe4_judge_results *results);

typedef struct moe4_judge_headline {
    char text[512];
} moe4_judge_headline;

/* "the first wrong layer is 12: gate and up are swapped" */
moe4_judge_headline moe4_judge_headline_of(const moe4_judge_results *results);

/* The line of a folder's latest layer, as soon as it is known. */
void moe4_judge_print_latest(const moe4_judge_results *results);
void moe4_judge_print(const moe4_judge_results *results);
moe4_status moe4_judge_print_json(const moe4_judge_results *results);

moe4_status moe4_judge_write_page(const moe4_judge_request *request,
                                  const moe4_judge_results *results);

static inline const char *moe4_entry_text(const json_t *entry, const char *key) {
    return json_string_value(json_object_get(entry, key));
}

static inline moe4_percent moe4_entry_error(const json_t *entry) {
    const json_t *error = json_object_get(entry, "error");
    return moe4_in_percent(json_is_real(error) ? json_real_value(error) : (double)INFINITY);
}

static inline int moe4_entry_layer(const json_t *entry) {
    return (int)json_integer_value(json_object_get(entry, "layer"));
}

#endif
