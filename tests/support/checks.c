#include "tests/support/test.h"

#include <inttypes.h>

void test_check_fails(const char *file, int line, const char *call, moe4_status actual,
                      moe4_status expected, const char *part) {
    if (actual == MOE4_OK)
        test_fail(file, line, "%s succeeded", call);
    if (actual != expected)
        test_fail(file, line, "%s gave status %d, not %d: %s", call, actual, expected,
                  moe4_last_error());
    test_check_text(file, line, moe4_last_error(), part, false);
}

void test_check_equal(const char *file, int line, const char *what, int64_t actual,
                      int64_t expected) {
    if (actual != expected)
        test_fail(file, line, "%s is %" PRId64 " (0x%" PRIx64 "), not %" PRId64 " (0x%" PRIx64 ")",
                  what, actual, (uint64_t)actual, expected, (uint64_t)expected);
    test_pass();
}

void test_check_bytes(const char *file, int line, const char *what, const void *actual,
                      const void *expected, size_t bytes) {
    const uint8_t *got = actual, *wanted = expected;
    if (bytes > 0 && memcmp(got, wanted, bytes) != 0) {
        size_t at = 0;
        while (got[at] == wanted[at])
            at++;
        test_fail(file, line, "byte %zu of the %zu of %s is 0x%02x, not 0x%02x", at, bytes, what,
                  got[at], wanted[at]);
    }
    test_pass();
}

void test_check_text(const char *file, int line, const char *text, const char *wanted, bool whole) {
    if (!text || (whole ? strcmp(text, wanted) != 0 : !strstr(text, wanted)))
        test_fail(file, line, "expected \"%s\"%s \"%s\"", wanted, whole ? ", not" : " in",
                  text ? text : "(NULL)");
    test_pass();
}

void test_check_exit(const char *file, int line, test_output output, int expected) {
    if (output.exit_code != expected)
        test_fail(file, line, "the exit code is %d, not %d\nstderr: %s\nstdout: %s",
                  output.exit_code, expected, output.err, output.out);
    test_pass();
}
