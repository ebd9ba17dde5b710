/* The recipes with E4M3 activations. Python's tests have other people's kernels. */
#include "tests/golden/support.h"
#include "tests/judge/rig.h"
#include "tests/layer/harness.h"

#include <math.h>

static const char *variant_of(int row) {
    return row < MOE4_SCALING_COUNT ? "w8a8" : "w4a8";
}

static const char *row_name(int row) {
    static char name[32];
    (void)snprintf(name, sizeof name, "%s_%s", variant_of(row),
                   moe4_input_scaling_names[row % MOE4_SCALING_COUNT]);
    return name;
}

TEST_ROWS(judge, names_a_recipe_of_eight_bits, 2 * MOE4_SCALING_COUNT, row_name) {
    moe4_case_spec spec = test_small_spec(MOE4_OP_FORWARD);
    CHECK_OK(moe4_find_variant(variant_of(row), &spec.variant));
    spec.gate_up_format = spec.down_format =
        (moe4_format)(spec.variant->recipe->only_format - moe4_formats);
    spec.input_scaling = spec.down_scaling = (moe4_input_scaling)(row % MOE4_SCALING_COUNT);
    spec.hidden = 288;
    spec.intermediate = 160;
    double *y;
    moe4_judge_args args = case_args(generate(spec), &y);
    moe4_judgement_info info = test_judge(args);
    CHECK_RULING(info, MOE4_RULING_EXACT, NULL);
    CHECK_TEXT(info.recipe, variant_of(row));
    CHECK_EQUAL(info.activation_bits, 8);
    args.activation_bits = 16;
    CHECK_EQUAL(test_judge(args).ruling, MOE4_RULING_WRONG);

    y[0] = nextafter(y[0], 1e9);
    for (args.activation_bits = 0; args.activation_bits <= 8; args.activation_bits += 4) {
        info = test_judge(args);
        CHECK_RULING(info, MOE4_RULING_ROUNDING, NULL);
        CHECK_CONTAINS(info.text, "correct kernel with 8-bit activations\n  Kernel      FP8");
    }
}
