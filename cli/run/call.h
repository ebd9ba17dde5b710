/* What a checkpoint's layer and an IN file ask for together: the whole block, or with routes in IN
 * the routed experts alone, and the shared one too if those routes have it fused in. */
#ifndef MOE4_CLI_RUN_CALL_H
#define MOE4_CLI_RUN_CALL_H

#include "cli/io/checkpoint_cases.h"
#include "common/internal.h"

/* One that is zeroed, or that a failure left, may be freed. */
typedef struct moe4_block_outputs {
    moe4_signature signature;
    void *tensors[MOE4_MAX_OPERANDS]; /* indexed like the operands; NULL if not computed */
} moe4_block_outputs;

/* The input's routes, if it has any, take the router's place. With `trace`, the outputs are every
 * stage that the layer has, as well as y. */
moe4_status moe4_run_block(const moe4_layer *layer, const moe4_input *input, moe4_schedule schedule,
                           bool trace, moe4_block_outputs *outputs);

void moe4_block_outputs_free(moe4_block_outputs *outputs);

/* One that is zeroed, or that a failure left, may be freed. */
typedef struct moe4_run_call {
    moe4_checkpoint *checkpoint;
    int32_t number;       /* of the layer */
    moe4_layer_desc desc; /* without the parts that do not run */
    moe4_input input;
    moe4_skipped_routes skipped;
    moe4_device *device; /* the caller opens it, and the call then owns it */
    moe4_layer *layer;
    moe4_block_outputs outputs;
} moe4_run_call;

/* `like` is that of moe4_checkpoint_open_like. A negative layer is the first with experts, and
 * without an input the tokens are generated. */
moe4_status moe4_run_call_read(const char *checkpoint, const char *like, int32_t layer,
                               const char *input, moe4_run_call *call);

/* Builds the layer and runs `input`, which is the call's own or some of its tokens. */
moe4_status moe4_run_call_compute(moe4_run_call *call, const moe4_input *input,
                                  moe4_schedule schedule, bool trace);

void moe4_run_call_free(moe4_run_call *call);

/* "block" or "routed experts" */
const char *moe4_run_call_scope(const moe4_run_call *call);

#endif
