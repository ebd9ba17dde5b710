/* How far the outputs of a layer are from the same layer in float64. */
#ifndef MOE4_GOLDEN_ACCURACY_H
#define MOE4_GOLDEN_ACCURACY_H

#include "golden/runner.h"

/* Relative L2 errors, indexed like the operands, over the values that are finite on both sides.
 * NaN where there is no such output, or the float64 one is all zeros. */
typedef struct moe4_accuracy {
    moe4_op op;
    double errors[MOE4_MAX_OPERANDS];
    size_t lost; /* values that are not finite, where float64's is far from overflow */
} moe4_accuracy;

/* `result` is of the case `c`, whose layer on the CPU device is `layer`. Only a forward call has a
 * reference, and the y of a block, on the routes that `result` took. */
moe4_status moe4_measure_accuracy(const moe4_layer *layer, const moe4_case *c,
                                  const moe4_result *result, moe4_accuracy *accuracy);

/* From each stage's name to its error, or to null. */
json_t *moe4_accuracy_to_json(const moe4_accuracy *accuracy);

#endif
