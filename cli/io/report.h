/* The findings of a checking command, for programs: JSON and JUnit XML. */
#ifndef MOE4_CLI_IO_REPORT_H
#define MOE4_CLI_IO_REPORT_H

#include "checkpoint/io/output_file.h"
#include "cli/io/json.h"

typedef enum moe4_verdict {
    MOE4_PASSED,
    MOE4_FAILED,
    MOE4_SKIPPED,
    MOE4_VERDICT_COUNT
} moe4_verdict;

static const char *const moe4_verdict_names[] = {"passed", "failed", "skipped"};

typedef struct moe4_check {
    const char *name;
    moe4_verdict verdict;
    const char *message; /* why it failed or was skipped; may be NULL */
    double seconds;
    json_t *details; /* an object of more keys for the JSON, which the report takes; may be NULL */
} moe4_check;

/* A check that has passed if `failure` is NULL or, as in a moe4_match, empty. */
static inline moe4_check moe4_check_of(const char *name, const char *failure, double seconds,
                                       json_t *details) {
    bool failed = failure && failure[0];
    return (moe4_check){name, failed ? MOE4_FAILED : MOE4_PASSED, failed ? failure : NULL, seconds,
                        details};
}

/* Set `command` ("golden check") and zero the rest. Texts are copied, and may hold any bytes. If
 * memory runs out, that is reported when the report is written. */
typedef struct moe4_report {
    const char *command;
    size_t counts[MOE4_VERDICT_COUNT];
    json_t *properties;
    json_t *checks;
    bool incomplete;
    bool without_gpu; /* no GPU, and no recording of one, took part: the summary says so */
} moe4_report;

/* A key of the JSON's top level, and unless it is an array or an object a property in the XML.
 * The report takes `value`. */
void moe4_report_set(moe4_report *report, const char *key, json_t *value);

/* Sets "gpu", "device", "toolkit" and "profile". */
void moe4_report_set_device(moe4_report *report, const moe4_device *device);

void moe4_report_add(moe4_report *report, moe4_check check);

/* No check failed, and at least one passed. */
bool moe4_report_ok(const moe4_report *report);

/* A blank line, then "OK: no bit differs (9 passed)." or "FAILED (1 failed, 8 passed)." */
void moe4_report_print_summary(const moe4_report *report, FILE *stream);

/* {"version": 1, "command", "moe4", "ok", "passed", "failed", "skipped", the keys set, "checks":
 * [{"name", "verdict", "message", "seconds", the details}]} */
moe4_status moe4_report_print_json(const moe4_report *report, FILE *stream);

extern const moe4_output_kind moe4_junit_kind;

moe4_status moe4_report_write_junit(const moe4_report *report, const char *path);

/* The end of a command whose work returned `status`: writes the XML unless `junit` is NULL, prints
 * the JSON if asked, frees the report and gives the exit code. An error is printed, and is a failed
 * check in the XML, so that a pipeline never reads the file of an earlier run. */
int moe4_report_finish(moe4_report *report, moe4_status status, bool json, const char *junit);

void moe4_report_free(moe4_report *report);

#endif
