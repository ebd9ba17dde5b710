/* The vector path against the plain one, on f32 sums: rounding to bf16 would hide most faults. */
#include "cpu/device.h"
#include "golden/random.h"
#include "tests/cpu/support.h"

enum { ROWS = 32, COLUMNS = 64, INPUTS = 3, BLOCKS = COLUMNS / 16, TRIALS = 1500 };

typedef struct trial {
    moe4_format format;
    uint16_t weights[ROWS][COLUMNS]; /* NVFP4 reads the first quarter of each row */
    uint8_t scales[ROWS][BLOCKS];
    uint16_t inputs[INPUTS][COLUMNS];
} trial;

static void check_trial(int profile, const trial *t, int number) {
    const void *weights = t->weights;
    const void *scales = t->scales;
    moe4_bank bank = {.format = t->format,
                      .rows = ROWS,
                      .columns = COLUMNS,
                      .weights = &weights,
                      .scales = &scales,
                      .weight_stride = sizeof t->weights[0],
                      .scale_stride = sizeof t->scales[0]};
    moe4_row_block block = {.bank = &bank, .rows = ROWS};
    moe4_inputs inputs = {INPUTS, {t->inputs[0], t->inputs[1], t->inputs[2]}};
    float plain[INPUTS][MOE4_BLOCK_ROWS] = {0};
    float vector[INPUTS][MOE4_BLOCK_ROWS] = {0};
    if (!moe4_has_avx2())
        test_skip("this processor lacks AVX2");
    moe4_chains_ref(&moe4_profiles[profile], &block, &inputs, plain);
    moe4_as_cpu(test_cpu())
        ->path->sums[MOE4_SUM_CHAIN](&moe4_profiles[profile], &block, &inputs, vector);
    CHECK_THAT(memcmp(plain, vector, sizeof plain) == 0, "trial %d of %s differs", number,
               moe4_formats[t->format].name);
}

/* Values near 2^exponent. Their spread, and how many are zeros or specials, are drawn too. */
static void draw_values(moe4_stream *stream, int exponent, uint16_t *values, int count) {
    static const int spreads[] = {0, 1, 3, 14, 30};
    static const uint32_t zeros_in_16[] = {0, 0, 8, 15};
    int spread = spreads[moe4_draw_below(stream, 5)];
    uint32_t zeros = zeros_in_16[moe4_draw_below(stream, 4)];
    uint32_t fraction_mask = moe4_draw_below(stream, 4) ? 0x7f : 0x40;
    bool has_specials = moe4_draw_below(stream, 16) == 0;
    for (int i = 0; i < count; i++) {
        int field = 127 + exponent + moe4_draw_between(stream, -spread, spread);
        uint32_t bits = (uint32_t)moe4_draw(stream) & (0x8000 | fraction_mask);
        field = field < 0 ? 0 : field > 254 ? 254 : field;
        if (moe4_draw_below(stream, 16) < zeros)
            bits &= 0x8000;
        else if (has_specials && moe4_draw_below(stream, 32) == 0)
            bits = (moe4_draw_below(stream, 4) ? bits & 0x8000 : bits) | 0x7f80;
        else
            bits |= (uint32_t)field << 7;
        values[i] = (uint16_t)bits;
    }
}

/* That of the products: at f32's two ends, where the plain step takes over, or anywhere. */
static int draw_exponent(moe4_stream *stream) {
    switch (moe4_draw_below(stream, 3)) {
    case 0:
        return moe4_draw_between(stream, -160, -90);
    case 1:
        return moe4_draw_between(stream, 108, 130);
    default:
        return moe4_draw_between(stream, -254, 254);
    }
}

TEST_ROWS(chains, bf16_over_the_whole_range, MOE4_PROFILE_COUNT, cpu_profile_name) {
    for (int number = 0; number < TRIALS; number++) {
        trial t = {.format = MOE4_FORMAT_BF16};
        moe4_stream stream = moe4_stream_at(1, (uint64_t)number);
        int exponent = draw_exponent(&stream);
        int of_weights = exponent / 2 + moe4_draw_between(&stream, -80, 80);
        for (int i = 0; i < ROWS; i++)
            draw_values(&stream, of_weights, t.weights[i], COLUMNS);
        for (int i = 0; i < INPUTS; i++)
            draw_values(&stream, exponent - of_weights, t.inputs[i], COLUMNS);
        check_trial(row, &t, number);
    }
}

static uint8_t finite_scale(int number) {
    return (uint8_t)(number % 127 + number / 127 % 2 * 0x80);
}

TEST_ROWS(chains, nvfp4_over_the_whole_range, MOE4_PROFILE_COUNT, cpu_profile_name) {
    for (int number = 0; number < TRIALS; number++) {
        trial t = {.format = MOE4_FORMAT_NVFP4};
        moe4_stream stream = moe4_stream_at(2, (uint64_t)number);
        int exponent = draw_exponent(&stream);
        for (int i = 0; i < ROWS * COLUMNS; i++)
            t.weights[i / COLUMNS][i % COLUMNS] = (uint16_t)moe4_draw(&stream);
        for (int i = 0; i < ROWS * BLOCKS; i++)
            t.scales[i / BLOCKS][i % BLOCKS] = finite_scale(moe4_draw_between(&stream, 0, 253));
        for (int i = 0; i < INPUTS; i++)
            draw_values(&stream, exponent, t.inputs[i], COLUMNS);
        check_trial(row, &t, number);
    }
}

/* Inputs with every fraction bit set, of either sign and of both, give the widest sums. */
static void set_widest_inputs(trial *t) {
    for (int k = 0; k < COLUMNS; k++) {
        t->inputs[0][k] = 0x3fff;
        t->inputs[1][k] = 0xbfff;
        t->inputs[2][k] = k ? 0 : 0x3f80;
    }
}

TEST_ROWS(chains, every_scale_with_every_code, MOE4_PROFILE_COUNT, cpu_profile_name) {
    trial t = {.format = MOE4_FORMAT_NVFP4};
    set_widest_inputs(&t);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        t.weights[i / COLUMNS][i % COLUMNS] = (uint16_t)(i / COLUMNS % 16 * 0x1111);
    for (int number = 0; number < 254; number++) {
        memset(t.scales, finite_scale(number), sizeof t.scales);
        check_trial(row, &t, number);
    }
}

/* One product makes c almost 2, and then 16 of almost 4 each pass 2^31 units. */
TEST_ROWS(chains, sums_that_pass_32_bits, MOE4_PROFILE_COUNT, cpu_profile_name) {
    trial t = {.format = MOE4_FORMAT_BF16};
    set_widest_inputs(&t);
    for (int number = 0; number < 128; number++) {
        for (int i = 0; i < ROWS; i++) {
            t.weights[i][0] = (uint16_t)(0x3f00 + number);
            for (int k = 16; k < 32; k++)
                t.weights[i][k] = (uint16_t)(0x3fff - (i + k % 2) / 2);
        }
        check_trial(row, &t, number);
    }
}
