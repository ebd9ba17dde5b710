/* No test looks at a time, but for how the figures follow from each other. */
#include "cli/support/cli.h"
#include "tests/support/test.h"

#include <jansson.h>
#include <math.h>

static void release(void *value) {
    json_decref(value);
}

static double number(const json_t *check, const char *key) {
    return json_number_value(json_object_get(check, key));
}

TEST(bench_oracle, gives_a_checked_row_for_each_thread_count) {
    test_output out = RUN_MOE4("bench", "oracle", "--shape=qwen3", "--experts=1", "--routes=2",
                               "--format=bf16", "--threads=1,2", "--repeats=1", "--json");
    CHECK_EXIT(out, MOE4_EXIT_OK);
    json_t *report = json_loads(out.out, 0, NULL);
    test_defer(release, report);
    CHECK_EQUAL(json_integer_value(json_object_get(report, "passed")), 2);
    const json_t *checks = json_object_get(report, "checks");
    const json_t *one = json_array_get(checks, 0), *two = json_array_get(checks, 1);
    CHECK_CONTAINS(json_string_value(json_object_get(two, "name")), "/routes2/threads2");
    double time = number(two, "microseconds"); /* the JSON keeps only some digits */
    CHECK(fabs(number(two, "ratio") * time / number(two, "sgemm_microseconds") - 1) < 1e-4);
    CHECK(fabs(number(two, "gain") * time / number(one, "microseconds") - 1) < 1e-4);
}

TEST(bench_oracle, prints_a_table_for_the_path_named) {
    test_output out =
        RUN_MOE4("bench", "oracle", "--experts=1", "--routes=1", "--repeats=1", "--path=plain");
    CHECK_EXIT(out, MOE4_EXIT_OK);
    CHECK_CONTAINS(out.out, "1 experts, top-1, H 2816, I 704");
    CHECK_CONTAINS(out.out, "\nnvfp4    plain ");
}

TEST(bench_oracle, times_a_variant_in_its_own_format) {
    static const char *const cases[][2] = {{"w8a8", "\nfp8 "}, {"w4a8", "\nmxfp4 "}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_output out = RUN_MOE4("bench", "oracle", "--shape=qwen3", "--experts=1", "--routes=1",
                                   "--repeats=1", "--variant", cases[i][0]);
        CHECK_EXIT(out, MOE4_EXIT_OK);
        CHECK_CONTAINS(out.out, test_format("qwen3, %s: ", cases[i][0]));
        CHECK_CONTAINS(out.out, cases[i][1]);
    }
}

TEST(bench_oracle, names_a_wrong_option) {
    static const char *const cases[][2] = {{"--path=sse", "avx512"},
                                           {"--format=affine7", "affine7"},
                                           {"--shape=gemma5", "gemma5"},
                                           {"--threads=0", "--threads"},
                                           {"--routes=1048576", "tokens"}};
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        test_output out = RUN_MOE4("bench", "oracle", cases[i][0]);
        CHECK_EXIT(out, MOE4_EXIT_BAD_INPUT);
        CHECK_CONTAINS(out.err, cases[i][1]);
    }
}
