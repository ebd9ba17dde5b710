/* What the float64 reference shares with the judge's model. */
#ifndef MOE4_CPU_REFERENCE_H
#define MOE4_CPU_REFERENCE_H

#include "common/core/layer.h"

/* Computes h with libm's functions. */
double moe4_reference_activation(const moe4_layer *layer, double g, double u);

/* Normalizes each row in place. `norm` is as moe4_norm_of gives it on the CPU, so it may be NULL.
 */
void moe4_reference_norm(const moe4_norm *norm, int64_t rows, int64_t columns, double *values);

/* The routed experts as a block runs them, with its expert_norm. `x` may be NULL, for the bf16 one
 * of `args`. */
moe4_status moe4_reference_routed(const moe4_layer *layer, const moe4_forward_args *args,
                                  const double *x, double *y);

#endif
