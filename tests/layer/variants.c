/* The variants on layers worked out by hand, among them the field faults of W4A4. */
#include "tests/layer/plain_layer.h"

#include <math.h>

enum { W = BASE_WIDTH };

static const float ones[] = {1, 1};

static plain_layer *calibrated_layer(const char *variant) {
    plain_layer *plain = base_layer();
    plain->desc.variant = variant;
    plain->gate.bank.input_scales = plain->up.bank.input_scales = ones;
    plain->down.bank.input_scales = ones;
    return plain;
}

/* x = 1 becomes 6 * 11/64, so g = u = 33 and h = B(1089) = 1088, which becomes 6 * 176. Then
 * d = 64 * 1056 / 65536. */
static const float quantized_y = 1.03125F;

TEST_ON_DEVICES(field_faults, an_uncalibrated_expert_stops_only_w4a4) {
    const float wrong[] = {0, NAN, INFINITY};
    moe4_layer *layer = NULL;
    check_one_token(on, &calibrated_layer("w4a4")->desc, 1, quantized_y);
    for (size_t i = 0; i <= MOE4_COUNT_OF(wrong); i++) {
        plain_layer *plain = calibrated_layer(NULL);
        const float scales[] = {1, wrong[i % MOE4_COUNT_OF(wrong)]};
        bool is_absent = i == MOE4_COUNT_OF(wrong);
        plain->down.bank.input_scales = is_absent ? NULL : scales;
        check_one_token(on, &plain->desc, 1, 1);
        plain->desc.variant = "w4a4";
        CHECK_FAILS(moe4_layer_create(on.device, &plain->desc, &layer), MOE4_ERROR_ARGUMENT,
                    is_absent ? "down: input_scales is NULL" : "down: expert 1: the input scale");
    }
}

TEST_ON_DEVICES(field_faults, quantizing_keeps_a_nan_in_its_own_token) {
    const float spoilers[] = {NAN, INFINITY};
    for (int v = 0; v < moe4_variant_count; v++) {
        const moe4_variant *variant = &moe4_variants[v];
        if (!moe4_variant_takes_format(variant, MOE4_FORMAT_NVFP4))
            continue;
        const moe4_layer *layer = build_layer(on.device, &calibrated_layer(variant->name)->desc);
        bool quantizes = moe4_variant_quantizes_inputs(variant);
        float y = quantizes ? quantized_y : 1;
        for (int i = 0; i < 4; i++) {
            uint16_t *x = repeated(1, 3 * W);
            memcpy(x + W, repeated(spoilers[i % 2], W), W * sizeof *x);
            int32_t id = i < 2 ? 0 : -1;
            float spoiled = id < 0 ? 0 : quantizes ? NAN : spoilers[i % 2];
            moe4_forward_args args = prepare_call(
                on, layer, (batch){3, 1, x, (int32_t[]){0, id, 0}, (float[]){1, 1, 1}});
            check_rows(forward(layer, &args), 3, W, (float[]){y, spoiled, y});
        }
    }
}

/* Under an input scale of 2^-13 the largest input is 6 * 448 * 2^-13 = 21/64, so u = 10.5. Then
 * h = B(33 * 10.5) = 346 becomes 6 * 56, and d = 64 * 336 / 65536. */
TEST_ON_DEVICES(field_faults, each_expert_and_projection_keeps_its_input_scale) {
    plain_layer *plain = calibrated_layer("w4a4");
    plain->up.bank.input_scales = (const float[]){1, 0x1p-13F};
    check_ones(on, &plain->desc, 2, (int32_t[]){0, 1}, (float[]){quantized_y, 0.328125F});
}

/* Each row is a block of 6 * 448, one weight of 2^-10, and a block of -6 * 448. A chain drops the
 * small weight. In lanes, the tree cancels the two blocks first. */
static void hide_a_small_weight(plain_bank *bank) {
    static const uint8_t scales[W / 16] = {0x7e, 0x01, 0xfe, 0};
    fill_expert(bank, 0, 0x77, 0);
    for (int row = 0; row < W; row++) {
        uint8_t *second_block = bank->codes[0] + row * (W / 2) + 8;
        memset(second_block, 0, 8);
        second_block[0] = 0x01;
        memcpy(bank->scales[0] + row * (W / 16), scales, sizeof scales);
    }
}

static bool keeps_the_small_weight(target on, const char *variant, moe4_stage stage) {
    plain_layer *plain = calibrated_layer(variant);
    hide_a_small_weight(stage == MOE4_STAGE_U ? &plain->up : &plain->down);
    const moe4_layer *layer = build_layer(on.device, &plain->desc);
    moe4_forward_args args =
        prepare_call(on, layer, (batch){1, 1, repeated(1, W), (int32_t[]){0}, (float[]){1}});
    size_t bytes = add_tap(layer, &args, stage);
    forward(layer, &args);
    const uint16_t *tap = from_device(on.device, args.taps[stage], bytes);
    return tap[W - 1] != 0;
}

/* On ordinary values the orders of summation nearly always round to the same bf16. */
TEST_ON_DEVICES(variants, sum_in_their_own_order) {
    for (int v = 0; v < moe4_variant_count; v++) {
        const char *name = moe4_variants[v].name;
        if (!moe4_variant_takes_format(&moe4_variants[v], MOE4_FORMAT_NVFP4))
            continue;
        bool all_lanes = !strcmp(name, "reference") || !strcmp(name, "direct");
        CHECK_EQUAL(keeps_the_small_weight(on, name, MOE4_STAGE_U),
                    all_lanes || !strcmp(name, "hybrid"));
        CHECK_EQUAL(keeps_the_small_weight(on, name, MOE4_STAGE_D),
                    all_lanes || !strcmp(name, "direct_down"));
    }
}
