/* The probe of the tensor core, as `moe4 verify` reports it. */
#ifndef MOE4_TOOLS_PROBE_H
#define MOE4_TOOLS_PROBE_H

#include "tools/report.h"

/* Adds the check "tensor_core", which fails unless the device follows the profile that it reports,
 * and prints a line to `text`, which may be NULL. */
moe4_status moe4_verify_profile(moe4_device *device, FILE *text, moe4_report *report);

#endif
