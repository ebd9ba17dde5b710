#include "tests/support/test.h"

TEST(bench, needs_a_gpu) {
    test_hide_gpu();
    test_output output = RUN_MOE4("bench");
    CHECK_EXIT(output, MOE4_EXIT_NO_GPU);
    CHECK_CONTAINS(output.err, "no usable GPU");
    CHECK_TEXT(output.out, "");
}

TEST(bench, names_a_wrong_option_before_it_looks_for_a_gpu) {
    test_output output = RUN_MOE4("bench", "--shape", "gemma5");
    CHECK_EXIT(output, MOE4_EXIT_BAD_INPUT);
    CHECK_CONTAINS(output.err, "gemma5");
    CHECK_EXIT(RUN_MOE4("bench", "--tokens", "0"), MOE4_EXIT_BAD_INPUT);
}
