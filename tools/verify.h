/* The two halves of `moe4 verify`. */
#ifndef MOE4_TOOLS_VERIFY_H
#define MOE4_TOOLS_VERIFY_H

#include "golden/accuracy.h"
#include "tools/cli/options.h"
#include "tools/input.h"
#include "tools/report.h"

typedef struct moe4_verify_plan {
    const char *name;    /* of the shape or the checkpoint */
    moe4_case_spec spec; /* of the inputs that are generated, and of the layer if that is */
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

/* Compares `device` with the oracle of its profile. Differences go to the report. */
moe4_status moe4_verify_device(moe4_device *device, const moe4_verify_plan *plan,
                               moe4_report *report);

/* Compares the oracle with the built-in goldens, and details the one of `shape`. */
moe4_status moe4_verify_oracle(const char *shape, const moe4_verify_plan *plan,
                               moe4_report *report);

/* Describes the checkpoint, with only the layers that `choice` names: "all", a number, which is
 * kept in `one`, or NULL for the first. */
moe4_status moe4_choose_layers(const moe4_checkpoint *checkpoint, const char *choice, int32_t *one,
                               moe4_checkpoint_info *info);

/* The call that `input`, which has the model's width, makes on a layer of the checkpoint: its
 * routed experts if it has routes, or else its whole block. The case borrows the layer. */
moe4_status moe4_case_from_files(moe4_checkpoint *checkpoint, int32_t layer,
                                 const moe4_variant *variant, const moe4_input *input,
                                 moe4_case *c);

#define MOE4_THREADS_OPTION(target)                                                                \
    {                                                                                              \
        "threads", "N", "of the oracle (default: one for each core)", .integer = (target),         \
                                                                      .min = 1, .max = 1024        \
    }

/* "2.31e-03" or "-", right-aligned under this heading, and a newline. */
#define MOE4_ERROR_HEADING "  error against float64"
void moe4_print_error_column(FILE *text, double error);

#endif
