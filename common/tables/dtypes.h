/* The element types of tensors: those of safetensors, under its names. */
#ifndef MOE4_TABLES_DTYPES_H
#define MOE4_TABLES_DTYPES_H

#include "common/moe4.h"

enum { MOE4_DTYPE_COUNT = MOE4_F4 + 1 };

typedef struct moe4_dtype_row {
    const char *name; /* "BF16" */
    int bits;
    int fraction_bits;   /* of the floats that a tensor core takes or gives; else 0 */
    uint32_t not_finite; /* of operands and scales: the bits that all Inf and NaN have */
} moe4_dtype_row;

extern const moe4_dtype_row moe4_dtypes[MOE4_DTYPE_COUNT];

#endif
