/* The registered tests and how one is run, for tests/main.c. */
#ifndef MOE4_TESTS_RUNNER_H
#define MOE4_TESTS_RUNNER_H

#include "tests/support/test.h"

typedef struct test_entry {
    const char *suite;
    char *name; /* "suite/name", or "suite/name/row" */
    void (*run)(int row);
    int row;
} test_entry;

typedef enum test_outcome { TEST_PASSED, TEST_FAILED, TEST_SKIPPED, TEST_OUTCOMES } test_outcome;

/* In the order of the files' paths, then of the lines. */
const test_entry *test_entries(size_t *count);

/* Whether the suite, the name or the row begins with "gpu". */
bool test_is_named_for_gpu(const char *name);

const char *test_current_name(void);

/* Needs CUnit's registry. Prints the outcome with its reason; if `quiet`, only a failure. */
test_outcome test_run_entry(const test_entry *entry, bool quiet);

/* Makes a crash or a time limit print the name of the test that was running. */
void test_watch_signals(void);

void test_close_devices(void);

#endif
