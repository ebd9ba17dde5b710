#include "cli/io/report.h"

#include "common/internal.h"

void moe4_report_set(moe4_report *report, const char *key, json_t *value) {
    if (!report->properties)
        report->properties = json_object();
    report->incomplete |= json_object_set_new(report->properties, key, value) != 0;
}

void moe4_report_set_device(moe4_report *report, const moe4_device *device) {
    moe4_report_set(report, "gpu", json_boolean(device->is_gpu));
    moe4_report_set(report, "device", moe4_json_text(device->name));
    moe4_report_set(report, "toolkit", moe4_json_text(device->toolkit));
    moe4_report_set(report, "profile", json_string(moe4_profiles[device->profile].name));
}

void moe4_report_add(moe4_report *report, moe4_check check) {
    json_t *entry = json_pack("{so ss so sf}", "name", moe4_json_text(check.name), "verdict",
                              moe4_verdict_names[check.verdict], "message",
                              check.message ? moe4_json_text(check.message) : json_null(),
                              "seconds", check.seconds);
    if (check.details)
        report->incomplete |= json_object_update_missing(entry, check.details) != 0;
    json_decref(check.details);
    if (!report->checks)
        report->checks = json_array();
    report->incomplete |= json_array_append_new(report->checks, entry) != 0;
    report->counts[check.verdict]++;
}

bool moe4_report_ok(const moe4_report *report) {
    return report->counts[MOE4_FAILED] == 0 && report->counts[MOE4_PASSED] > 0;
}

void moe4_report_print_summary(const moe4_report *report, FILE *stream) {
    const size_t *counts = report->counts;
    const char *ok = report->without_gpu ? "OK for the oracle alone: no GPU was checked ("
                                         : "OK: no bit differs (";
    moe4_say(stream, "\n%s%zu passed%s).",
             moe4_report_ok(report) ? ok
                                    : MOE4_TEXT("FAILED (%zu failed, ", counts[MOE4_FAILED]).text,
             counts[MOE4_PASSED],
             counts[MOE4_SKIPPED] ? MOE4_TEXT(", %zu skipped", counts[MOE4_SKIPPED]).text : "");
}

moe4_status moe4_report_print_json(const moe4_report *report, FILE *stream) {
    json_t *keys = report->incomplete ? NULL : json_pack("{sb}", "ok", moe4_report_ok(report));
    for (int verdict = 0; verdict < MOE4_VERDICT_COUNT; verdict++)
        keys = moe4_json_merge(keys, json_pack("{sI}", moe4_verdict_names[verdict],
                                               (json_int_t)report->counts[verdict]));
    json_object_update_missing(keys, report->properties);
    json_t *checks = report->checks ? json_incref(report->checks) : json_array();
    return moe4_print_results(stream, report->command, MOE4_FEW_DIGITS,
                              moe4_json_merge(keys, json_pack("{so}", "checks", checks)));
}

int moe4_report_finish(moe4_report *report, moe4_status status, bool json, const char *junit) {
    if (status == MOE4_OK && json)
        status = moe4_report_print_json(report, stdout);
    if (status != MOE4_OK)
        moe4_report_add(report,
                        (moe4_check){report->command, MOE4_FAILED, .message = moe4_last_error()});
    int code = moe4_exit_code(status);
    int written = junit ? moe4_exit_code(moe4_report_write_junit(report, junit)) : MOE4_EXIT_OK;
    if (code == MOE4_EXIT_OK)
        code = moe4_report_ok(report) ? written : MOE4_EXIT_FINDING;
    moe4_report_free(report);
    return code;
}

void moe4_report_free(moe4_report *report) {
    json_decref(report->properties);
    json_decref(report->checks);
    *report = (moe4_report){.command = report->command};
}
