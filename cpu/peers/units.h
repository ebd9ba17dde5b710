/* The GPU's approximate functions, at the bf16 inputs where their last bits matter.
 *
 * A table has a hexadecimal digit for each input: the last four bits of the GPU's f32. The result
 * is the f32 with those bits that is nearest to an estimate, so the estimate may be 7 ulps off,
 * and the C library's own last bit changes nothing. scripts/units.py writes the tables. */
#ifndef MOE4_CPU_PEERS_UNITS_H
#define MOE4_CPU_PEERS_UNITS_H

#include <stdint.h>

typedef enum moe4_unit {
    MOE4_UNIT_EXP,               /* expf(-g) */
    MOE4_UNIT_EXP_1702,          /* expf(-1.702 g) */
    MOE4_UNIT_FAST_SIGMOID,      /* rcp.approx(1 + ex2.approx(-g log2 e)) */
    MOE4_UNIT_FAST_SIGMOID_1702, /* the same of 1.702 g */
    MOE4_UNIT_ERF,               /* erff(g / sqrt(2)) */
    MOE4_UNIT_TANH,              /* tanhf of GELU's cubic */
    MOE4_UNIT_TANH_HUMMING,
    MOE4_UNIT_COUNT
} moe4_unit;

/* A table has the exponent fields from the first on: the positive inputs, and then the negative. */
enum { MOE4_UNIT_FIRST_FIELD = 127 - 27, MOE4_UNIT_FIELDS = 34, MOE4_UNIT_FRACTIONS = 128 };

extern const char *const moe4_unit_digits[MOE4_UNIT_COUNT][2 * MOE4_UNIT_FIELDS];

/* rcp.approx(g * (1 / 448)), for g from 1 up to 2. */
extern const char *const moe4_inverse_digits;

#endif
