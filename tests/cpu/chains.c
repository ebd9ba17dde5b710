/* Each vector path against the plain one, on f32 sums: rounding to bf16 would hide most faults. */
#include "cpu/device.h"
#include "golden/cases/random.h"
#include "tests/cpu/support.h"

enum { ROWS = 32, COLUMNS = 64, INPUTS = 3, BLOCKS = COLUMNS / 16, TRIALS = 1500 };

typedef struct trial {
    moe4_format format;
    uint16_t weights[ROWS][COLUMNS]; /* NVFP4 reads the first quarter of each row */
    uint8_t scales[ROWS][BLOCKS];
    uint16_t inputs[INPUTS][COLUMNS];
    const moe4_strand *strand;
} trial;

static void check_block(int setup, const moe4_row_block *block, const moe4_inputs *inputs,
                        int number) {
    const moe4_cpu_path_row *path = cpu_setup_path(setup);
    const moe4_step_row *step = &cpu_setup_profile(setup)->step16;
    float plain[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];
    float vector[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];
    memset(vector, 0xff, (size_t)inputs->count * sizeof vector[0]);
    moe4_chains_ref(step, block, inputs, plain);
    path->chains(step, block, inputs, vector);
    for (int i = 0; i < inputs->count; i++)
        CHECK_THAT(memcmp(plain[i], vector[i], (size_t)block->rows * sizeof(float)) == 0,
                   "input %d of trial %d of %s differs", i, number,
                   moe4_formats[block->bank->format].name);
}

static void check_trial(int setup, const trial *t, int number) {
    const void *weights = t->weights;
    const void *scales = t->scales;
    moe4_bank bank = {.format = t->format,
                      .rows = ROWS,
                      .columns = COLUMNS,
                      .weights = &weights,
                      .scales = &scales,
                      .weight_stride = sizeof t->weights[0],
                      .scale_stride = sizeof t->scales[0]};
    moe4_row_block block = {.bank = &bank, .rows = ROWS, .strand = t->strand};
    moe4_inputs inputs = {INPUTS, .rows = {t->inputs[0], t->inputs[1], t->inputs[2]}};
    check_block(setup, &block, &inputs, number);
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

TEST_ROWS(chains, bf16_over_the_whole_range, CPU_SETUPS, cpu_setup_name) {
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

TEST_ROWS(chains, nvfp4_over_the_whole_range, CPU_SETUPS, cpu_setup_name) {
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

/* Marlin's: the smallest operand is 2^-126, and the inputs take sums from under f32 to Inf. */
TEST_ROWS(chains, strands_at_the_bottom_of_f32, CPU_SETUPS, cpu_setup_name) {
    for (int number = 0; number < TRIALS / 3; number++) {
        moe4_stream stream = moe4_stream_at(4, (uint64_t)number);
        int doublings = moe4_draw_between(&stream, 0, 3),
            exponent = moe4_draw_between(&stream, -45, 5);
        moe4_strand strand = {number % 4 ? 0 : 32,
                              number % 5 ? 32 : 64,
                              number % 3 ? COLUMNS : 48,
                              {0x1p-6f / (float)(1 << doublings), 112 - doublings}};
        trial t = {.format = MOE4_FORMAT_NVFP4, .strand = &strand};
        for (int i = 0; i < ROWS * COLUMNS; i++)
            t.weights[i / COLUMNS][i % COLUMNS] = (uint16_t)moe4_draw(&stream);
        for (int i = 0; i < ROWS * BLOCKS; i++)
            t.scales[i / BLOCKS][i % BLOCKS] = finite_scale(moe4_draw_between(&stream, 0, 140));
        for (int i = 0; i < INPUTS; i++)
            draw_values(&stream, number % 8 ? exponent : exponent + 135, t.inputs[i], COLUMNS);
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

TEST_ROWS(chains, every_scale_with_every_code, CPU_SETUPS, cpu_setup_name) {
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
TEST_ROWS(chains, sums_that_pass_32_bits, CPU_SETUPS, cpu_setup_name) {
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

/* Rows that fill no vector go to a narrower path, and inputs are taken several at a time. */
TEST_ROWS(chains, every_count_of_rows_and_of_inputs, CPU_SETUPS, cpu_setup_name) {
    uint16_t values[MOE4_BLOCK_ROWS + 1 + MOE4_BLOCK_INPUTS][32];
    moe4_stream stream = moe4_stream_at(3, 0);
    for (size_t i = 0; i < sizeof values / sizeof values[0]; i++)
        draw_values(&stream, 0, values[i], 32);
    const void *weights = values;
    moe4_bank bank = {.format = MOE4_FORMAT_BF16,
                      .rows = MOE4_BLOCK_ROWS + 1,
                      .columns = 32,
                      .weights = &weights,
                      .weight_stride = sizeof values[0]};
    for (int rows = 1; rows <= MOE4_BLOCK_ROWS; rows++) {
        moe4_row_block block = {.bank = &bank, .first_row = 1, .rows = rows};
        moe4_inputs inputs = {.count = 1 + rows * 37 % MOE4_BLOCK_INPUTS};
        for (int i = 0; i < inputs.count; i++)
            inputs.rows[i] = values[bank.rows + i];
        check_block(row, &block, &inputs, rows);
    }
}
