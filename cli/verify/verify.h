/* The parts of `moe4 verify`. */
#ifndef MOE4_CLI_VERIFY_VERIFY_H
#define MOE4_CLI_VERIFY_VERIFY_H

#include "cli/io/checkpoint_cases.h"
#include "cli/support/options.h"
#include "golden/accuracy.h"

#include <math.h>

typedef struct moe4_verify_plan {
    const char *name;    /* of the shape or the checkpoint */
    moe4_case_spec spec; /* what is generated: the inputs, the layer, or both */
    moe4_integer_list tokens;
    unsigned schedules;    /* the bit 1 << schedule for each */
    int64_t oracle_tokens; /* the most that the oracle computes of one call */
    moe4_cpu_options oracle;
    moe4_checkpoint *checkpoint; /* NULL: a generated layer */
    const int32_t *layers;
    int32_t layer_count;
    const moe4_input *input; /* NULL: generated inputs */
    FILE *text;              /* NULL: print nothing */
} moe4_verify_plan;

enum { MOE4_VECTOR_PATH_COUNT = 2 };

/* Set all but the last three fields. The runners' devices are borrowed. */
typedef struct moe4_verifier {
    const moe4_verify_plan *plan;
    moe4_report *report;
    moe4_status (*check)(struct moe4_verifier *v, const moe4_case *c);
    moe4_runner oracle;
    moe4_runner subjects[MOE4_VECTOR_PATH_COUNT]; /* a GPU, or the oracle's vector paths */
    int subject_count;
    char layer_name[1024];
    int32_t layers_done;
    bool had_effect; /* whether wrong weights would have shown in any call */
} moe4_verifier;

/* Loads each layer of the plan in all the runners, and gives `check` each of its calls. */
moe4_status moe4_verify_calls(moe4_verifier *v);

/* Probes the tensor core of `device`, and compares it with the oracle of its profile. Differences
 * go to the report. */
moe4_status moe4_verify_device(moe4_device *device, const moe4_verify_plan *plan,
                               moe4_report *report);

/* Adds the checks "tensor_core" and "fp8_tensor_core", which fail unless the device follows the
 * profile that it reports. A device without FP8 steps skips the second. Each prints a line to
 * `text`, which may be NULL. */
moe4_status moe4_verify_profile(moe4_device *device, FILE *text, moe4_report *report);

/* Compares the oracle's vector paths with its plain one, and that with float64. The second form
 * takes the devices that compute them. */
moe4_status moe4_verify_paths(const moe4_verify_plan *plan, moe4_report *report);
moe4_status moe4_verify_paths_on(moe4_device *plain, moe4_device *const *vector, int vector_count,
                                 const moe4_verify_plan *plan, moe4_report *report);

/* Compares the oracle with the built-in goldens, and details the one of `shape`. */
moe4_status moe4_verify_oracle(const char *shape, const moe4_verify_plan *plan,
                               moe4_report *report);

/* The last column of a table of stages. */
#define MOE4_ERROR_HEADING "  error against float64"
static inline void moe4_print_error_column(FILE *text, double error) {
    fprintf(text, "%*s\n", (int)strlen(MOE4_ERROR_HEADING),
            isnan(error) ? "-" : MOE4_TEXT("%.2e", error).text);
}

#endif
