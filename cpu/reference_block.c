/* A block in float64, from the references of its parts. */
#include "common/base/check.h"
#include "common/core/block.h"
#include "common/internal.h"
#include "cpu/reference.h"

#include <math.h>
#include <stdlib.h>

/* `x` and `y` are scratch of the latent width. */
static moe4_status run_latent(const moe4_layer *layer, const moe4_forward_args *args, double *x,
                              double *y, double *projected) {
    MOE4_TRY(
        moe4_reference_dense(moe4_part_of(layer, MOE4_PART_LATENT_IN), args->tokens, args->x, x));
    moe4_reference_norm(moe4_norm_of(layer, MOE4_NORM_LATENT_IN), args->tokens, layer->hidden, x);
    MOE4_TRY(moe4_reference_routed(layer, args, x, y));
    moe4_reference_norm(moe4_norm_of(layer, MOE4_NORM_LATENT_OUT), args->tokens, layer->hidden, y);
    return moe4_reference_wide(moe4_part_of(layer, MOE4_PART_LATENT_OUT), args, y, projected);
}

/* `d` and `logits` are scratch. */
static moe4_status add_shared(const moe4_layer *layer, const moe4_forward_args *args, double *d,
                              double *logits, double *y) {
    const moe4_layer *shared = moe4_part_of(layer, MOE4_PART_SHARED);
    const moe4_layer *gate = moe4_part_of(layer, MOE4_PART_SHARED_GATE);
    MOE4_TRY(moe4_reference_dense(shared, args->tokens, args->x, d));
    if (gate)
        MOE4_TRY(moe4_reference_dense(gate, args->tokens, args->x, logits));
    for (int64_t token = 0; token < args->tokens; token++) {
        double weight = gate ? 1 / (1 + exp(-logits[token])) : 1;
        for (int64_t at = token * shared->hidden; at < (token + 1) * shared->hidden; at++)
            y[at] += weight * d[at];
    }
    return MOE4_OK;
}

moe4_status moe4_reference_block(const moe4_layer *layer, const moe4_forward_args *args,
                                 double *y) {
    MOE4_TRY(moe4_check_pointer("layer", layer));
    MOE4_TRY(moe4_check_pointer("args", args));
    MOE4_TRY(moe4_check_range("tokens", args->tokens, 0, MOE4_MAX_TOKENS));
    if (!layer->block || args->tokens == 0)
        return moe4_reference_forward(layer, args, NULL, y);
    int64_t width = moe4_block_hidden(layer);
    size_t half = (size_t)(args->tokens * (width > layer->hidden ? width : layer->hidden));
    double *scratch = malloc(2 * half * sizeof *scratch);
    if (!scratch)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the float64 reference of a block");
    moe4_status status = moe4_part_of(layer, MOE4_PART_LATENT_IN)
                             ? run_latent(layer, args, scratch, scratch + half, y)
                             : moe4_reference_routed(layer, args, NULL, y);
    if (status == MOE4_OK && moe4_part_of(layer, MOE4_PART_SHARED))
        status = add_shared(layer, args, scratch, scratch + half, y);
    if (status == MOE4_OK)
        moe4_reference_norm(moe4_norm_of(layer, MOE4_NORM_OUTPUT), args->tokens, width, y);
    free(scratch);
    return status;
}
