#include "tools/report.h"

#include "common/internal.h"
#include "tools/cli/cli.h"

#include <stdlib.h>
#include <string.h>

const char *const moe4_verdict_names[MOE4_VERDICT_COUNT] = {"passed", "failed", "skipped"};

/* The bytes of the first character, or 0 if Jansson does not take it as UTF-8. */
static size_t character_length(const char *text) {
    for (size_t length = 1; length <= 4 && text[length - 1]; length++) {
        json_t *probe = json_stringn(text, length);
        bool valid = probe != NULL;
        json_decref(probe);
        if (valid)
            return length;
    }
    return 0;
}

json_t *moe4_json_text(const char *text) {
    static const char replacement[] = "\xef\xbf\xbd";
    json_t *string = json_string(text);
    char *clean = string ? NULL : malloc(strlen(text) * (sizeof replacement - 1) + 1);
    if (!clean)
        return string;
    char *end = clean;
    while (*text) {
        size_t length = character_length(text);
        end = length ? mempcpy(end, text, length) : stpcpy(end, replacement);
        text += length ? length : 1;
    }
    string = json_stringn(clean, (size_t)(end - clean));
    free(clean);
    return string;
}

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
    if (moe4_report_ok(report))
        fprintf(stream, "\nOK: no bit differs (%zu passed", counts[MOE4_PASSED]);
    else
        fprintf(stream, "\nFAILED (%zu failed, %zu passed", counts[MOE4_FAILED],
                counts[MOE4_PASSED]);
    if (counts[MOE4_SKIPPED])
        fprintf(stream, ", %zu skipped", counts[MOE4_SKIPPED]);
    fputs(").\n", stream);
}

moe4_status moe4_print_json(const json_t *value, FILE *stream) {
    if (!value)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "no memory for the report");
    /* ASCII alone, so that no name can steer a terminal. */
    if (json_dumpf(value, stream, JSON_INDENT(2) | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(6)) ||
        fputc('\n', stream) == EOF)
        return MOE4_FAIL(MOE4_ERROR_IO, "cannot write the report");
    return MOE4_OK;
}

moe4_status moe4_report_print_json(const moe4_report *report, FILE *stream) {
    json_t *root = json_pack("{si ss ss sb}", "version", MOE4_REPORT_VERSION, "command",
                             report->command, "moe4", moe4_version(), "ok", moe4_report_ok(report));
    int failed = report->incomplete;
    for (int verdict = 0; verdict < MOE4_VERDICT_COUNT; verdict++)
        failed |= json_object_set_new(root, moe4_verdict_names[verdict],
                                      json_integer((json_int_t)report->counts[verdict]));
    if (report->properties)
        failed |= json_object_update_missing(root, report->properties);
    failed |= json_object_set_new(root, "checks",
                                  report->checks ? json_incref(report->checks) : json_array());
    moe4_status status = moe4_print_json(failed ? NULL : root, stream);
    json_decref(root);
    return status;
}

int moe4_report_finish(moe4_report *report, moe4_status status, bool json, const char *junit) {
    if (status == MOE4_OK && json)
        status = moe4_report_print_json(report, stdout);
    if (status != MOE4_OK)
        moe4_report_add(report, (moe4_check){.name = report->command,
                                             .verdict = MOE4_FAILED,
                                             .message = moe4_last_error()});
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
