/* The manual's recipes, one value at a time. They share none of the oracle's tables, decoders,
 * quantizer or blocking: only the step, the activations and the conversions, tested apart. */
#ifndef MOE4_TESTS_CPU_NAIVE_H
#define MOE4_TESTS_CPU_NAIVE_H

#include "tests/cpu/support.h"

/* The oracle gives those bits, with taps and without. */
void check_against_naive(moe4_device *cpu, const moe4_case *c);

/* One output of the default recipe, before its rounding. */
float naive_linear(moe4_profile profile, const moe4_bank *bank, int64_t row, const uint16_t *x);

/* One of the bank's weights before its global scale. */
double naive_weight(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column);

#endif
