/* Each activation in each width of activations, on values that reach its limits. */
#include "common/numeric/bf16.h"
#include "tests/layer/harness.h"

#include <math.h>

/* Of the values of a stage, the share that is above `limit`, or with `either_sign` beyond it. */
static double share_past(const moe4_result *result, int operand, float limit, bool either_sign) {
    const uint16_t *values = result->outputs[operand];
    size_t count = result->operands[operand].elements, past = 0;
    for (size_t i = 0; i < count; i++) {
        float value = moe4_bf16_to_f32(values[i]);
        past += (either_sign ? fabsf(value) : value) > limit;
    }
    return (double)past / (double)count;
}

/* Few routes take the stream kernels, and many take the others. */
static void check_activations(target on, const char *variant) {
    moe4_case_spec spec = {.experts = 3, .hidden = 144, .intermediate = 208, .top_k = 2};
    CHECK_OK(moe4_find_variant(variant, &spec.variant));
    moe4_spec_set_variant(&spec, spec.variant);
    for (int row = MOE4_ACTIVATION_CLAMPED_SWIGLU; row < MOE4_ACTIVATION_COUNT; row++) {
        moe4_spec_set_activation(&spec, (moe4_activation)row);
        if (row == MOE4_ACTIVATION_CLAMPED_SWIGLU)
            spec.constants = (moe4_constants){0.4f, 0.75f, .alpha = 1.25f, .offset = 0.5f};
        spec.seed = (uint64_t)row;
        spec.bias = row % 2;
        spec.tokens = 3;
        moe4_spec_fit(&spec);
        check_spec(on, spec);
        const moe4_result *expected = predict(on, generate(spec));
        CHECK(share_past(expected, MOE4_LAYER_G, 0.75f, false) > 0.02);
        CHECK(share_past(expected, MOE4_LAYER_U, 0.75f, true) > 0.1);
        spec.tokens = 90;
        if (on.device->is_gpu)
            check_spec(on, spec);
    }
}

TEST_ON_DEVICES(gatings, with_16_and_4_bits) {
    check_activations(on, "w4a16");
    check_activations(on, "w4a4");
}

TEST_ON_FP8_DEVICES(gatings, with_8_bits) {
    check_activations(on, "w8a8");
    check_activations(on, "w4a8");
}
