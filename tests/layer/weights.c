/* Formats, scales and biases. */
#include "common/numeric/bf16.h"
#include "tests/layer/plain_layer.h"

#include <math.h>

enum { CODES = 16, SCALE_BYTES = 256 };

/* The two NaN bytes, which a layer refuses, give way to their neighbours. */
static uint8_t scale_of_row(int row) {
    return (uint8_t)((row & 0x7f) == 0x7f ? row - 1 : row);
}

/* From the formats' definitions, not from the library's conversions. */
static uint16_t expected_weight(int code, int scale) {
    static const double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    int exponent = scale >> 3 & 15, fraction = scale & 7;
    double size = magnitudes[code & 7] *
                  (exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9));
    bool negative = (code >> 3) != (scale >> 7) && size > 0; /* a chain's zero is +0 */
    return moe4_f32_to_bf16((float)(negative ? -size : size));
}

/* Row r holds the 16 codes under scale byte r. */
static void fill_with_every_weight(plain_bank *bank, float global) {
    for (int row = 0; row < SCALE_BYTES; row++) {
        memcpy(bank->codes[0] + row * CODES / 2, "\x10\x32\x54\x76\x98\xba\xdc\xfe", CODES / 2);
        bank->scales[0][row] = scale_of_row(row);
    }
    bank->globals[0] = global;
}

static void fill_diagonal(plain_bank *bank, float value) {
    fill_expert(bank, 0, 0, 0x38);
    for (int64_t row = 0; row < CODES; row++)
        bank->codes[0][(row * bank->bank.columns + row) / 2] = row % 2 ? 0x20 : 0x02;
    bank->globals[0] = value;
}

/* Token t is 1 in column t alone, so `stage` shows code t under every scale. */
static void check_every_weight(target on, const plain_layer *plain, moe4_stage stage) {
    const moe4_layer *layer = build_layer(on.device, &plain->desc);
    uint16_t *x = repeated(0, CODES * layer->hidden);
    for (int64_t token = 0; token < CODES; token++)
        x[token * layer->hidden + token] = moe4_f32_to_bf16(1);
    moe4_forward_args args =
        prepare_call(on, layer, (batch){CODES, 1, x, (int32_t[CODES]){0}, (float[CODES]){0}});
    size_t bytes = CODES * add_tap(layer, &args, stage);
    forward(layer, &args);
    const uint16_t *got = from_device(on.device, args.taps[stage], bytes);
    for (int code = 0; code < CODES; code++)
        for (int row = 0; row < SCALE_BYTES; row++) {
            uint16_t value = *got++, expected = expected_weight(code, scale_of_row(row));
            CHECK_THAT(value == expected, "stage %d, code %d, scale 0x%02x: 0x%04x, not 0x%04x",
                       stage, code, scale_of_row(row), value, expected);
        }
}

TEST_ON_DEVICES(layer_weights, every_scale_byte_with_every_code_in_gate_and_up) {
    plain_layer *plain = make_plain_layer(1, CODES, SCALE_BYTES);
    fill_with_every_weight(&plain->gate, 1);
    fill_with_every_weight(&plain->up, 1);
    check_every_weight(on, plain, MOE4_STAGE_G);
    check_every_weight(on, plain, MOE4_STAGE_U);
}

TEST_ON_DEVICES(layer_weights, every_scale_byte_with_every_code_in_down) {
    plain_layer *plain = make_plain_layer(1, SCALE_BYTES, CODES);
    fill_diagonal(&plain->gate, 32);
    fill_diagonal(&plain->up, 32);
    fill_with_every_weight(&plain->down, 0x1p-10F);
    check_every_weight(on, plain, MOE4_STAGE_D);
}

/* g = 64, u = 16, h = 1024. Expert 0 has other biases, which must not be used. */
TEST_ON_DEVICES(layer_weights, biases_follow_the_global_scale) {
    plain_layer *plain = base_layer();
    plain_bank *banks[] = {&plain->gate, &plain->up, &plain->down};
    const float values[] = {32, -16, 0.5F}, zeros[BASE_WIDTH] = {0};
    float biases[3][BASE_WIDTH];
    const float *entries[3][2];
    for (int bank = 0; bank < 3; bank++) {
        for (int row = 0; row < BASE_WIDTH; row++)
            biases[bank][row] = values[bank];
        entries[bank][0] = zeros;
        entries[bank][1] = biases[bank];
        banks[bank]->bank.biases = entries[bank];
    }
    check_ones(on, &plain->desc, 3, (int32_t[]){1, 0, -1}, (float[]){1.5F, 1, 0});

    plain->gate.bank.biases = NULL; /* g = 32, u = 16 */
    check_one_token(on, &plain->desc, 1, 1);
    plain->down.bank.biases = NULL;
    check_one_token(on, &plain->desc, 1, 0.5F);
}

/* A chain is never -0, so only a negative scale makes a zero that a bias of +0 would change. */
TEST_ON_DEVICES(layer_weights, a_bias_of_minus_zero_keeps_its_sign) {
    plain_layer *plain = base_layer();
    float biases[BASE_WIDTH];
    for (int row = 0; row < BASE_WIDTH; row++)
        biases[row] = -0.0F;
    plain->up.bank.biases = (const float *[]){biases, biases};
    plain->up.globals[0] = -1;
    const moe4_layer *layer = build_layer(on.device, &plain->desc);
    moe4_forward_args args = prepare_call(
        on, layer, (batch){1, 1, repeated(0, BASE_WIDTH), (int32_t[]){0}, (float[]){1}});
    size_t bytes = add_tap(layer, &args, MOE4_STAGE_U);
    forward(layer, &args);
    check_rows(from_device(on.device, args.taps[MOE4_STAGE_U], bytes), 1, BASE_WIDTH, biases);
}

/* The GPU pads the columns with zero weights, and zero times infinity would be a NaN. */
TEST_ON_DEVICES(layer_weights, an_infinity_never_meets_the_padding) {
    enum { WIDTH = BASE_WIDTH + 16 };
    const moe4_layer *layer = build_layer(on.device, &make_plain_layer(1, WIDTH, WIDTH)->desc);
    moe4_forward_args args = prepare_call(
        on, layer, (batch){1, 1, repeated(INFINITY, WIDTH), (int32_t[]){0}, (float[]){1}});
    check_rows(forward(layer, &args), 1, WIDTH, (float[]){INFINITY});
}

static moe4_case_spec small_spec(target on) {
    return (moe4_case_spec){.experts = 5,
                            .hidden = 80,
                            .intermediate = 48,
                            .tokens = on.device->is_gpu ? 11 : 2,
                            .top_k = 3,
                            .seed = 1};
}

/* The activations, the bias and the scales' dtypes take turns. */
TEST_ON_DEVICES(layer_weights, every_pair_of_formats) {
    for (int pair = 0; pair < MOE4_FORMAT_COUNT * MOE4_FORMAT_COUNT; pair++) {
        moe4_case_spec spec = small_spec(on);
        int up = pair / MOE4_FORMAT_COUNT;
        spec.gate_up_format = (moe4_format)up;
        spec.down_format = (moe4_format)(pair % MOE4_FORMAT_COUNT);
        spec.group_size = 32;
        spec.scale_dtype = (moe4_dtype)((pair + up) % MOE4_SCALE_DTYPE_COUNT);
        moe4_spec_set_activation(&spec, (moe4_activation)(pair % MOE4_ACTIVATION_COUNT));
        spec.bias = pair / MOE4_ACTIVATION_COUNT % 2;
        moe4_spec_fit(&spec);
        check_spec(on, spec);
    }
}

TEST_ON_DEVICES(layer_weights, strides_and_odd_addresses_change_no_bit) {
    for (int kind = 0, kinds = kinds_on(on); kind < kinds; kind++) {
        moe4_case_spec spec = of_kind(small_spec(on), kind);
        const moe4_result *expected = predict(on, generate(spec));
        spec.strided = true;
        const moe4_case *c = generate(spec);
        moe4_run_options options = {.schedule = on.schedule, .taps = true};
        check_same(kind_name(kind), expected, run_case(load_runner(on.device, c), c, options),
                   NULL);
    }
}

TEST_ON_DEVICES(layer_weights, every_kind_of_values) {
    moe4_case_spec spec = small_spec(on);
    for (int kind = 0, kinds = kinds_on(on); kind < kinds; kind++)
        for (spec.values = 0; spec.values < MOE4_VALUE_KIND_COUNT; spec.values++)
            if (takes_turn(on, kind, spec.values))
                check_spec(on, of_kind(spec, kind));
}
