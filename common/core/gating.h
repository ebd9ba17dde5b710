/* An activation's constants: their checks, their defaults, and what the devices take of them. */
#ifndef MOE4_CORE_GATING_H
#define MOE4_CORE_GATING_H

#include "common/numeric/activation.h"
#include "common/tables/operators.h"

/* Checks the activation and its constants. */
moe4_status moe4_check_activation(const moe4_layer_desc *desc);

/* The four constants of a moe4_layer_desc, with each 0 replaced by its default. */
typedef struct moe4_constants {
    float limit, up_limit, alpha, offset;
} moe4_constants;

moe4_constants moe4_constants_of(moe4_activation activation, moe4_constants given);
moe4_gating moe4_gating_of(moe4_activation activation, moe4_constants given);

/* Of an operator with the settings of an activation and its limit. */
moe4_gating moe4_gating_of_call(const moe4_call *call);

#endif
