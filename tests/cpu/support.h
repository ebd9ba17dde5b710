/* What the tests of the CPU side share. Everything returned lasts until the test ends. */
#ifndef MOE4_TESTS_CPU_SUPPORT_H
#define MOE4_TESTS_CPU_SUPPORT_H

#include "golden/case.h"
#include "tests/support/test.h"

/* Skips the test if the processor lacks the path. */
moe4_device *cpu_open(moe4_profile profile, moe4_cpu_path path, int threads);

const moe4_case *cpu_case(moe4_case_spec spec);
const moe4_layer *cpu_layer(moe4_device *device, const moe4_case *c);

/* The case's inputs, with poisoned buffers for y and every tap. */
moe4_forward_args cpu_forward_args(const moe4_case *c);

/* The same, after a forward call on `device`. */
moe4_forward_args cpu_forward(moe4_device *device, const moe4_case *c);

/* Compares y, and the taps that `actual` has. */
void cpu_check_outputs(const moe4_case *c, const moe4_forward_args *actual,
                       const moe4_forward_args *expected);

/* Of the case's tensor at `operand`, such as MOE4_LAYER_Y. */
size_t cpu_elements(const moe4_case *c, int operand);

/* One of the bank's weights before its global scale, decoded apart from the oracle. */
double cpu_weight(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column);

const char *cpu_profile_name(int row);

#endif
