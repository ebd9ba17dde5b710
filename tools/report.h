/* The findings of a checking command, for programs: JSON and JUnit XML. */
#ifndef MOE4_TOOLS_REPORT_H
#define MOE4_TOOLS_REPORT_H

#include "common/moe4.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

enum { MOE4_REPORT_VERSION = 1 };

typedef enum moe4_verdict {
    MOE4_PASSED,
    MOE4_FAILED,
    MOE4_SKIPPED,
    MOE4_VERDICT_COUNT
} moe4_verdict;

typedef struct moe4_check {
    const char *name;
    moe4_verdict verdict;
    const char *message; /* why it failed or was skipped; may be NULL */
    double seconds;
    json_t *details; /* an object of more keys for the JSON, which the report takes; may be NULL */
} moe4_check;

/* Set `command` ("golden check") and zero the rest. Texts are copied, and may hold any bytes. If
 * memory runs out, that is reported when the report is written. */
typedef struct moe4_report {
    const char *command;
    size_t counts[MOE4_VERDICT_COUNT];
    json_t *properties;
    json_t *checks;
    bool incomplete;
} moe4_report;

/* A key of the JSON's top level, and unless it is an array or an object a property in the XML.
 * The report takes `value`. */
void moe4_report_set(moe4_report *report, const char *key, json_t *value);

void moe4_report_add(moe4_report *report, moe4_check check);

/* {"version": 1, "command", "moe4", "ok", "passed", "failed", "skipped", the keys set, "checks":
 * [{"name", "verdict", "message", "seconds", the details}]} */
moe4_status moe4_report_print_json(const moe4_report *report, FILE *stream);

/* The file appears whole or not at all. */
moe4_status moe4_report_write_junit(const moe4_report *report, const char *path);

void moe4_report_free(moe4_report *report);

/* A JSON string of any bytes: those that are not UTF-8 become U+FFFD. */
json_t *moe4_json_text(const char *text);

#endif
