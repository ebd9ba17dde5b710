/* Not every GPU has kernels for the FP8 tensor cores. Checks skip the cases that need them. */
#ifndef MOE4_GOLDEN_FP8_SUPPORT_H
#define MOE4_GOLDEN_FP8_SUPPORT_H

#include "golden/cases/spec.h"

#define MOE4_LACKS_FP8 "this device has no kernels for the FP8 tensor cores"

/* Whether the device refuses step_e4m3 as unsupported. It runs one to find out. */
bool moe4_device_lacks_fp8(moe4_device *device);

static inline bool moe4_spec_needs_fp8(const moe4_case_spec *spec) {
    return spec->op == MOE4_OP_STEP_E4M3 || moe4_spec_has_e4m3_inputs(spec);
}

#endif
