#include "tests/support/runner.h"

#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct deferred {
    void (*cleanup)(void *object);
    void *object;
    struct deferred *next;
} deferred;

static test_entry *entries;
static size_t entry_count;

static struct {
    const test_entry *entry;
    jmp_buf end;
    char skip_reason[512];
    deferred *cleanups;
} current;

static void *or_abort(void *memory) {
    if (!memory) {
        fputs("moe4-tests: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void test_register(const char *suite, const char *name, void (*run)(int row), int rows,
                   test_row_name_fn *row_name) {
    for (int row = 0; row < rows; row++) {
        char full[256];
        if (row_name && !row_name(row))
            continue;
        snprintf(full, sizeof full, "%s/%s%s%s", suite, name, row_name ? "/" : "",
                 row_name ? row_name(row) : "");
        entries = or_abort(realloc(entries, (entry_count + 1) * sizeof *entries));
        entries[entry_count++] = (test_entry){suite, or_abort(strdup(full)), run, row};
    }
}

const test_entry *test_entries(size_t *count) {
    *count = entry_count;
    return entries;
}

bool test_is_named_for_gpu(const char *name) {
    return strncmp(name, "gpu", 3) == 0 || strstr(name, "/gpu");
}

const char *test_current_name(void) {
    return current.entry->name;
}

void test_pass(void) {
    CU_PASS("");
}

void test_fail(const char *file, int line, const char *format, ...) {
    char message[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    CU_assertImplementation(CU_FALSE, (unsigned)line, message, file, "", CU_FALSE);
    longjmp(current.end, 1);
}

void test_skip(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(current.skip_reason, sizeof current.skip_reason, format, arguments);
    va_end(arguments);
    longjmp(current.end, 1);
}

void test_defer(void (*cleanup)(void *object), void *object) {
    deferred *added = or_abort(malloc(sizeof *added));
    *added = (deferred){cleanup, object, current.cleanups};
    current.cleanups = added;
}

void *test_alloc(size_t bytes) {
    void *memory = or_abort(calloc(1, bytes ? bytes : 1));
    test_defer(free, memory);
    return memory;
}

char *test_format(const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    test_defer(free, or_abort(length < 0 ? NULL : text));
    return text;
}

static void run_current(void) {
    if (setjmp(current.end) == 0)
        current.entry->run(current.entry->row);
}

static void run_cleanups(void) {
    while (current.cleanups) {
        deferred *first = current.cleanups;
        current.cleanups = first->next;
        first->cleanup(first->object);
        free(first);
    }
}

static void print_failures(const char *name) {
    enum { MOST_SHOWN = 10 };
    const CU_FailureRecord *failure = CU_get_failure_list();
    printf("FAIL  %s\n%s", name, failure ? "" : "      it checked nothing\n");
    for (int shown = 0; failure && shown < MOST_SHOWN; shown++, failure = failure->pNext)
        printf("      %s:%u: %s\n", failure->strFileName, failure->uiLineNumber,
               failure->strCondition);
}

static test_outcome outcome_of_current(void) {
    if (CU_get_failure_list())
        return TEST_FAILED;
    if (current.skip_reason[0])
        return TEST_SKIPPED;
    return CU_get_number_of_asserts() > 0 ? TEST_PASSED : TEST_FAILED;
}

test_outcome test_run_entry(const test_entry *entry, bool quiet) {
    CU_pSuite suite = CU_get_suite(entry->suite);
    if (!suite)
        suite = or_abort(CU_add_suite(entry->suite, NULL, NULL));
    current.entry = entry;
    current.skip_reason[0] = '\0';
    double start = moe4_seconds();
    CU_run_test(suite, or_abort(CU_add_test(suite, entry->name, run_current)));
    run_cleanups();

    test_outcome outcome = outcome_of_current();
    if (outcome == TEST_FAILED)
        print_failures(entry->name);
    else if (outcome == TEST_SKIPPED && !quiet)
        printf("skip  %s: %s\n", entry->name, current.skip_reason);
    else if (!quiet)
        printf("ok    %s (%.2f s)\n", entry->name, moe4_seconds() - start);
    current.entry = NULL;
    return outcome;
}

static void name_the_culprit(int number) {
    const char *parts[] = {"FAIL  ", current.entry ? current.entry->name : "(between tests)",
                           number == SIGTERM ? ": stopped\n" : ": crashed\n"};
    for (size_t i = 0; i < MOE4_COUNT_OF(parts); i++)
        if (write(STDOUT_FILENO, parts[i], strlen(parts[i])) < 0)
            break;
    raise(number);
}

void test_watch_signals(void) {
    static const int numbers[] = {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTERM};
    struct sigaction action = {.sa_handler = name_the_culprit, .sa_flags = (int)SA_RESETHAND}, old;
    for (size_t i = 0; i < MOE4_COUNT_OF(numbers); i++)
        if (sigaction(numbers[i], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            sigaction(numbers[i], &action, NULL); /* else a sanitizer will say more */
}
