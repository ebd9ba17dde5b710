/* The probes of the tensor core, as `moe4 verify` reports them. */
#include "cli/verify/verify.h"
#include "common/internal.h"

typedef struct unit {
    const char *check, *name;
    const char *predicted; /* what rests on it */
} unit;

static const unit bits16 = {"tensor_core", "tensor core", "this GPU"};
static const unit fp8 = {"fp8_tensor_core", "FP8 tensor core", "this GPU's w8a8 and w4a8"};

static moe4_text describe(const unit *probed, const moe4_probe *probe, moe4_profile reported) {
    const char *nearest = moe4_profiles[probe->nearest].name;
    if (probe->differing[probe->nearest])
        return MOE4_TEXT("The %s follows none of moe4's profiles, so the oracle cannot predict %s. "
                         "The nearest, %s, differs in %zu of %zu sums.",
                         probed->name, probed->predicted, nearest, probe->differing[probe->nearest],
                         probe->compared);
    if (probe->nearest != reported)
        return MOE4_TEXT("The %s follows profile %s, but the device reports %s.", probed->name,
                         nearest, moe4_profiles[reported].name);
    return MOE4_TEXT("The %s follows profile %s in all %zu sums probed.", probed->name, nearest,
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

static void add_check(const unit *probed, const moe4_probe *probe, moe4_profile reported,
                      double start, FILE *text, moe4_report *report) {
    moe4_text finding = describe(probed, probe, reported);
    bool passed = probe->differing[reported] == 0;
    moe4_say(text, "%s%s", passed ? "" : "FAILED: ", finding.text);
    moe4_report_add(report, moe4_check_of(probed->check, passed ? NULL : finding.text,
                                          moe4_seconds() - start, details(probe)));
}

moe4_status moe4_verify_profile(moe4_device *device, FILE *text, moe4_report *report) {
    double start = moe4_seconds();
    moe4_probe probe;
    MOE4_TRY(moe4_probe_profile(device, &probe));
    add_check(&bits16, &probe, device->profile, start, text, report);

    start = moe4_seconds();
    moe4_status status = moe4_probe_fp8_profile(device, &probe);
    if (status == MOE4_OK)
        add_check(&fp8, &probe, device->profile, start, text, report);
    if (status != MOE4_ERROR_UNSUPPORTED)
        return status;
    moe4_text reason =
        MOE4_TEXT("The probe of the %s does not apply: %s.", fp8.name, moe4_last_error());
    moe4_say(text, "%s", reason.text);
    moe4_report_add(report, (moe4_check){fp8.check, MOE4_SKIPPED, reason.text, 0, NULL});
    return MOE4_OK;
}
