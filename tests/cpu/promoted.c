/* Each vector path's promoted sums against the plain ones, in f32. */
#include "cpu/device.h"
#include "golden/cases/random.h"
#include "tests/cpu/support.h"

#include <math.h>

enum { ROWS = MOE4_BLOCK_ROWS + 1, SEGMENTS = 3, COLUMNS = SEGMENTS * MOE4_SEGMENT_COLUMNS };

typedef struct trial {
    moe4_bank bank;
    int rows, count;
    moe4_promotion promotion;
    uint8_t weights[ROWS][COLUMNS];
    uint8_t block_scales[ROWS][COLUMNS / MOE4_MXFP4_BLOCK];
    float scales[ROWS][SEGMENTS];
    moe4_segment inputs[MOE4_BLOCK_INPUTS][SEGMENTS];
} trial;

/* No stage shows which NaN a sum was. */
static uint32_t bits_of(float sum) {
    return isnan(sum) ? MOE4_F32_NAN : moe4_f32_bits(sum);
}

static void check_trial(int setup, const trial *t, int number) {
    const moe4_cpu_path_row *path = cpu_setup_path(setup);
    const moe4_profile_row *profile = cpu_setup_profile(setup);
    const moe4_step_row *step = t->promotion.widens ? &profile->step16 : &profile->step8;
    bool is_fp8 = t->bank.format == MOE4_FORMAT_FP8;
    moe4_bank bank = t->bank;
    bank.weights = (const void *[]){t->weights};
    bank.weight_stride = sizeof t->weights[0];
    const void *scales = is_fp8 ? (const void *)t->scales : t->block_scales;
    bank.scales = is_fp8 && !bank.group_size ? NULL : &scales;
    bank.scale_dtype = MOE4_F32;
    bank.scale_stride = is_fp8 ? sizeof t->scales[0] : sizeof t->block_scales[0];
    moe4_row_block block = {.bank = &bank, .first_row = 1, .rows = t->rows};
    moe4_inputs inputs = {.count = t->count, .promotion = t->promotion};
    for (int i = 0; i < t->count; i++)
        inputs.segments[i] = t->inputs[i];

    float plain[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS], vector[MOE4_BLOCK_INPUTS][MOE4_BLOCK_ROWS];
    memset(vector, 0x55, sizeof vector);
    moe4_promoted_ref(step, &block, &inputs, plain);
    path->promoted(step, &block, &inputs, vector);
    for (int i = 0; i < t->count; i++)
        for (int row = 0; row < t->rows; row++)
            CHECK_THAT(bits_of(vector[i][row]) == bits_of(plain[i][row]),
                       "trial %d, input %d, row %d: %a, not %a", number, i, row,
                       (double)vector[i][row], (double)plain[i][row]);
}

/* Their exponents' range, their signs, and how many are zeros or NaN are drawn too. */
static void draw_codes(moe4_stream *stream, uint8_t *codes, int count) {
    static const uint32_t zeros_in_32[] = {0, 0, 16, 31};
    int lowest = moe4_draw_between(stream, 0, 15), highest = moe4_draw_between(stream, lowest, 15);
    uint32_t zeros = zeros_in_32[moe4_draw_below(stream, 4)];
    uint32_t mask = moe4_draw_below(stream, 4) ? 0x87 : 0x07;
    for (int k = 0; k < count; k++) {
        uint32_t code = ((uint32_t)moe4_draw(stream) & mask) |
                        (uint32_t)moe4_draw_between(stream, lowest, highest) << 3;
        code -= (code & MOE4_E4M3_NAN) == MOE4_E4M3_NAN;
        codes[k] = (uint8_t)(moe4_draw_below(stream, 32) < zeros ? code & MOE4_E4M3_SIGN : code);
    }
    if (moe4_draw_below(stream, 32) == 0)
        codes[moe4_draw_below(stream, (uint32_t)count)] |= MOE4_E4M3_NAN;
}

/* Mostly near 1, or else any finite f32, so that factors and sums overflow and underflow. */
static float draw_scale(moe4_stream *stream) {
    uint32_t field = moe4_draw_below(stream, 8) ? 120 + moe4_draw_below(stream, 8)
                                                : moe4_draw_below(stream, 255);
    return moe4_f32_from_bits(((uint32_t)moe4_draw(stream) & 0x807fffff) | field << 23);
}

static void draw_trial(trial *t, moe4_format format, int number) {
    moe4_stream stream = moe4_stream_at(format, (uint64_t)number);
    int multiple = format == MOE4_FORMAT_FP8 ? 16 : MOE4_MXFP4_BLOCK;
    int columns = multiple * moe4_draw_between(&stream, 1, COLUMNS / multiple);
    memset(t, 0, sizeof *t);
    t->bank = (moe4_bank){.format = format, .rows = ROWS, .columns = columns};
    if (format == MOE4_FORMAT_FP8 && number % 4) {
        t->bank.group_size = MOE4_SEGMENT_COLUMNS << number % 3;
        t->bank.group_rows = number % 5 ? 0 : 4;
    }
    t->rows = 1 + number % MOE4_BLOCK_ROWS;
    t->count = number % 61 ? 1 + number % 3 : MOE4_BLOCK_INPUTS;
    for (int row = 0; row <= t->rows; row++) {
        int top = moe4_draw_between(&stream, 20, 254);
        draw_codes(&stream, t->weights[row], COLUMNS);
        for (int s = 0; s < SEGMENTS; s++)
            t->scales[row][s] = draw_scale(&stream);
        for (int block = 0; block < COLUMNS / MOE4_MXFP4_BLOCK; block++)
            t->block_scales[row][block] = (uint8_t)(top - moe4_draw_between(&stream, 0, 20));
    }
    for (int i = 0; i < t->count; i++)
        for (int first = 0; first < columns; first += MOE4_SEGMENT_COLUMNS) {
            moe4_segment *segment = &t->inputs[i][first / MOE4_SEGMENT_COLUMNS];
            draw_codes(&stream, segment->codes, moe4_segment_width(columns, first));
            segment->scale = draw_scale(&stream);
        }
}

TEST_ROWS(promoted, any_codes_scales_and_sizes, CPU_SETUPS, cpu_setup_name) {
    trial *t = test_alloc(sizeof *t);
    for (int number = 0; number < 8 * MOE4_BLOCK_ROWS; number++) {
        draw_trial(t, number / MOE4_BLOCK_ROWS % 4 ? MOE4_FORMAT_FP8 : MOE4_FORMAT_MXFP4, number);
        check_trial(row, t, number);
    }
}

TEST_ROWS(promoted, every_promotion, CPU_SETUPS, cpu_setup_name) {
    enum { ORDERS = MOE4_PROMOTE_NEVER + 1, LENGTHS = 3 };
    trial *t = test_alloc(sizeof *t);
    for (int number = 0; number < ORDERS * LENGTHS * 2 * 4; number++) {
        draw_trial(t, MOE4_FORMAT_FP8, 1 + number * 7 % 60);
        t->promotion = (moe4_promotion){(moe4_promotion_order)(number % ORDERS),
                                        number / ORDERS % LENGTHS, number / ORDERS / LENGTHS % 2};
        check_trial(row, t, number);
    }
}

/* A whole chain of one product has the widest sums. Beside one of 1 or of 448 * 448, which the
 * next column takes back, it is all that a step truncates. */
TEST_ROWS(promoted, every_pair_of_codes, CPU_SETUPS, cpu_setup_name) {
    static const uint8_t beside[] = {0, 0x38, MOE4_E4M3_MAX};
    trial *t = test_alloc(sizeof *t);
    t->rows = t->count = MOE4_BLOCK_ROWS;
    for (int number = 0; number < 16 * 3; number++) {
        uint8_t large = beside[number / 16];
        size_t columns = large ? 16 : MOE4_SEGMENT_COLUMNS;
        t->bank = (moe4_bank){.format = MOE4_FORMAT_FP8, .rows = ROWS, .columns = (int64_t)columns};
        for (int i = 0; i < MOE4_BLOCK_ROWS; i++) {
            uint8_t *w = t->weights[i + 1], *x = t->inputs[i][0].codes;
            t->inputs[i][0] = (moe4_segment){.scale = 1};
            memset(w, number % 4 * MOE4_BLOCK_ROWS + i, columns);
            memset(x, number / 4 % 4 * MOE4_BLOCK_ROWS + i, columns);
            if (large) {
                w[0] = x[0] = x[1] = large;
                w[1] = large | MOE4_E4M3_SIGN;
            }
        }
        check_trial(row, t, number);
    }
}
