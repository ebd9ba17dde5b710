/* What a user's checkpoint and IN file come to together: layers, cases and skipped routes. */
#ifndef MOE4_CLI_IO_CHECKPOINT_CASES_H
#define MOE4_CLI_IO_CHECKPOINT_CASES_H

#include "cli/io/input.h"
#include "cli/io/report.h"
#include "golden/runner.h"

/* Describes the checkpoint, with only the layers that `choice` names: "all", a number, which is
 * kept in `one`, or NULL for the first. */
moe4_status moe4_choose_layers(const moe4_checkpoint *checkpoint, const char *choice, int32_t *one,
                               moe4_checkpoint_info *info);

/* With routes and latent projections, x may have the model's width or the experts' own. */
moe4_status moe4_read_layer_input(moe4_checkpoint *checkpoint, int32_t layer, const char *path,
                                  moe4_input *input);

/* The call that `input` makes on a layer of the checkpoint: its routed experts if it has routes, or
 * else its whole block. The case borrows the layer. */
moe4_status moe4_case_from_files(moe4_checkpoint *checkpoint, int32_t layer,
                                 const moe4_variant *variant, const moe4_input *input,
                                 moe4_case *c);

/* The checkpoint's description, with the experts and top-k of the layer `desc`. */
moe4_status moe4_describe_with_layer(const moe4_checkpoint *checkpoint, const moe4_layer_desc *desc,
                                     moe4_checkpoint_info *info);

/* For an x of the routed experts' own width. */
static inline void moe4_drop_latent_parts(moe4_layer_desc *desc) {
    desc->latent_in = desc->latent_out = NULL;
    desc->latent_in_norm = desc->latent_out_norm = desc->output_norm = NULL;
}

/* Fails if the case would route on x where `layer`, which was built from it, needs router_x. */
moe4_status moe4_check_router_input(const moe4_layer *layer, const moe4_case *c);

/* Whether the tapped d of a layer has a finite value other than zero. Without one, wrong weights
 * or wrong kernels would give the same bits. */
bool moe4_experts_had_effect(const moe4_result *result);

/* The error of a check that found no difference because it had nothing to compare. */
moe4_status moe4_nothing_compared(void);

/* The routes of an IN file whose id is none of the layer's experts. They add nothing to y. */
typedef struct moe4_skipped_routes {
    int64_t count;
    int64_t of; /* the routes that were given; 0 where the router chooses */
} moe4_skipped_routes;

moe4_skipped_routes moe4_count_skipped_routes(const int32_t *ids, int64_t routes, int32_t experts);

/* A line that begins with `name`, unless none is skipped. */
void moe4_print_skipped_routes(FILE *stream, const char *name, moe4_skipped_routes skipped);

/* Adds those of a checkpoint's case to the report's "skipped_routes", and prints them. */
void moe4_report_skipped_routes(moe4_report *report, FILE *text, const char *name,
                                const moe4_case *c);

#endif
