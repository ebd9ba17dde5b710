#include "tools/probe.h"

#include "common/core/error.h"
#include "common/core/probe.h"
#include "tools/cli/cli.h"

static void describe(const moe4_probe *probe, moe4_profile reported, char *text, size_t size) {
    const char *nearest = moe4_profiles[probe->nearest].name;
    if (probe->differing[probe->nearest])
        snprintf(text, size,
                 "The tensor core follows none of moe4's profiles, so the oracle cannot predict "
                 "this GPU. The nearest, %s, differs in %zu of %zu sums.",
                 nearest, probe->differing[probe->nearest], probe->compared);
    else if (probe->nearest != reported)
        snprintf(text, size, "The tensor core follows profile %s, but the device reports %s.",
                 nearest, moe4_profiles[reported].name);
    else
        snprintf(text, size, "The tensor core follows profile %s in all %zu sums probed.", nearest,
                 probe->compared);
}

static json_t *details(const moe4_probe *probe) {
    json_t *differing = json_object();
    for (int profile = 0; profile < MOE4_PROFILE_COUNT; profile++)
        json_object_set_new(differing, moe4_profiles[profile].name,
                            json_integer((json_int_t)probe->differing[profile]));
    return json_pack("{ss? sI so}", "follows",
                     probe->differing[probe->nearest] ? NULL : moe4_profiles[probe->nearest].name,
                     "compared", (json_int_t)probe->compared, "differing", differing);
}

moe4_status moe4_verify_profile(moe4_device *device, FILE *text, moe4_report *report) {
    double start = moe4_seconds();
    moe4_probe probe;
    char finding[256];
    MOE4_TRY(moe4_probe_profile(device, &probe));
    describe(&probe, device->profile, finding, sizeof finding);
    bool passed = probe.differing[device->profile] == 0;
    if (text)
        fprintf(text, "%s%s\n", passed ? "" : "FAILED: ", finding);
    moe4_report_add(report, (moe4_check){.name = "tensor_core",
                                         .verdict = passed ? MOE4_PASSED : MOE4_FAILED,
                                         .message = passed ? NULL : finding,
                                         .seconds = moe4_seconds() - start,
                                         .details = details(&probe)});
    return MOE4_OK;
}
