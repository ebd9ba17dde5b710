/* Runs the Python tests of the mutants' driver. */
#include "tests/support/test.h"

TEST(mutants, driver) {
    if (!test_exists(test_project_path("tests/fuzz/mutants.py")))
        test_skip("the sources are not here");
    if (RUN("sh", "-c", "command -v python3 && command -v make && command -v patch").exit_code != 0)
        test_skip("needs python3, make and patch");
    CHECK_EXIT(
        RUN("env", "-C", moe4_root(), "python3", "-BS", "-m", "unittest", "tests.fuzz.mutants"), 0);
}
