/* What the tests of the CPU side share. Everything returned lasts until the test ends. */
#ifndef MOE4_TESTS_CPU_SUPPORT_H
#define MOE4_TESTS_CPU_SUPPORT_H

#include "cpu/device.h"
#include "golden/cases/case.h"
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

/* The case with another variant, and an input scale of its own for each expert and projection. */
moe4_case *cpu_with_variant(const moe4_case *c, const char *variant);

/* The case of `spec` with its three projections in `formats`. In the MXFP4 and affine ones the
 * values are ordinary, and the seed also picks the group size and the scales' type. */
moe4_case *cpu_case_in(moe4_case_spec spec, const moe4_format formats[MOE4_PROJECTION_COUNT]);

/* The case of `spec` as cpu_with_variant gives it, in a format that the variant takes, to whose
 * blocks the widths are rounded up. The seed picks the input scalings. */
moe4_case *cpu_variant_case(moe4_case_spec spec, const char *variant);

/* Of bf16 values. */
double *cpu_widened(const void *values, size_t count);

/* Of bf16 values, in the L2 norm. */
double cpu_relative_error(const void *actual, const double *exact, size_t count);

/* A test of vector sums has a row for each vector path and profile. */
enum { CPU_SETUPS = (MOE4_CPU_PATH_COUNT - MOE4_CPU_AVX2) * MOE4_PROFILE_COUNT };

/* Skips the test if the processor lacks the path. */
const moe4_cpu_path_row *cpu_setup_path(int setup);
const moe4_profile_row *cpu_setup_profile(int setup);

const char *cpu_setup_name(int setup);
const char *cpu_variant_name(int row);
const char *cpu_format_name(int row);
const char *cpu_profile_name(int row);

#endif
