/* Which of Marlin's possible results a y is. */
#ifndef MOE4_CPU_MARLIN_NEAREST_H
#define MOE4_CPU_MARLIN_NEAREST_H

#include "common/tables/operators.h"

/* Runs a forward call of a layer under Marlin, with each expert's routes in an order that gives
 * `candidate` if any does. The call has every token that the kernel had, and has passed the checks.
 *
 * The outputs are always those of one possible order. If none gives the candidate, that order still
 * explains all that it can of one that is wrong in a few elements. The search fails, and does not
 * guess, if it grows too long. */
moe4_status moe4_marlin_nearest(const moe4_call *call, const uint16_t *candidate);

#endif
