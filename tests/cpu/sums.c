/* The vector path's decoders and lanes against the plain ones, on banks of any finite bits. */
#include "cpu/sums.h"

#include "common/core/bank.h"
#include "common/numeric/nvfp4_quantize.h"
#include "golden/cases/numbers.h"
#include "tests/cpu/support.h"

#include <math.h>

#ifdef __x86_64__
#include "cpu/simd/decode_avx2.h"

enum { ROWS = MOE4_AVX2_ROWS, RUN = MOE4_STEP_DEPTH, INPUTS = 3 };

typedef struct drawn_bank {
    moe4_bank bank;
    uint8_t *codes, *scales, *offsets;
    float global_scale;
    moe4_row_block block;
} drawn_bank;

/* Random codes and zero scales, in just the bytes that they need, which a sanitizer guards. */
static drawn_bank *draw_bank(moe4_stream *stream, moe4_bank bank) {
    if (!moe4_has_avx2())
        test_skip("this processor lacks AVX2");
    drawn_bank *made = test_alloc(sizeof *made);
    bank.weight_stride = moe4_bank_weight_row_bytes(&bank);
    bank.scale_stride = moe4_bank_scale_row_bytes(&bank);
    bank.weights = (const void *const *)&made->codes;
    bank.scales = (const void *const *)&made->scales;
    bank.offsets = (const void *const *)&made->offsets;
    bank.global_scales = &made->global_scale;
    *made = (drawn_bank){.bank = bank,
                         .codes = test_alloc((size_t)(ROWS * bank.weight_stride)),
                         .scales = test_alloc((size_t)(ROWS * bank.scale_stride)),
                         .offsets = test_alloc((size_t)(ROWS * bank.scale_stride)),
                         .block = {.bank = &made->bank, .rows = ROWS}};
    for (int64_t i = 0; i < ROWS * bank.weight_stride; i++)
        made->codes[i] = (uint8_t)moe4_draw(stream);
    return made;
}

static MOE4_AVX2 void check_operands(const drawn_bank *drawn) {
    for (int64_t column = 0; column < drawn->bank.columns; column += RUN) {
        __m256i columns[RUN];
        uint16_t vector[RUN][ROWS];
        moe4_decode_avx2(&drawn->block, 0, column, columns);
        memcpy(vector, columns, sizeof vector);
        for (int row = 0; row < ROWS; row++) {
            uint16_t plain[RUN];
            moe4_decode_ref(&drawn->block, row, column, plain);
            for (int k = 0; k < RUN; k++)
                if (vector[k][row] != plain[k] && (vector[k][row] | plain[k]) != 0x8000) /* zeros */
                    FAIL("[%d, %d] is 0x%04x, not 0x%04x", row, (int)column + k, vector[k][row],
                         plain[k]);
        }
    }
    test_pass();
}

static const moe4_strand repacked = {.repacking.least_scale = 0x1p-126f};

TEST(vector_decoders, mxfp4_with_every_scale) {
    moe4_stream stream = moe4_stream_at(3, 0);
    drawn_bank *drawn =
        draw_bank(&stream, (moe4_bank){.format = MOE4_FORMAT_MXFP4, .columns = 32 * 255});
    for (int i = 0; i < ROWS * 255; i++)
        drawn->scales[i] = (uint8_t)((i + i / 255) % 255);
    check_operands(drawn);
    drawn->block.strand = &repacked;
    check_operands(drawn);
}

/* Of any size, or of near sizes, so that both show in the sum; now and then zero. */
static void draw_groups(moe4_stream *stream, drawn_bank *drawn) {
    const moe4_float_layout layouts[] = {MOE4_LAYOUT_BF16, MOE4_LAYOUT_F16, MOE4_LAYOUT_F32};
    moe4_float_layout layout = layouts[drawn->bank.scale_dtype];
    int bytes = moe4_dtypes[moe4_bank_scale_block(&drawn->bank).dtype].bits / 8;
    for (int64_t at = 0; at < ROWS * drawn->bank.scale_stride; at += bytes) {
        bool are_near = moe4_one_in(stream, 2);
        for (int i = 0; i < 2; i++) {
            uint32_t bits = moe4_one_in(stream, 16) ? moe4_draw_zero(stream, layout)
                            : are_near              ? moe4_draw_number(stream, layout, -14, 10)
                                                    : moe4_draw_finite(stream, layout);
            memcpy((i ? drawn->offsets : drawn->scales) + at, &bits, (size_t)bytes);
        }
    }
}

TEST(vector_decoders, e4m3_with_any_scale) {
    for (int number = 0; number < 200; number++) {
        moe4_stream stream = moe4_stream_at(4, (uint64_t)number);
        drawn_bank *drawn = draw_bank(
            &stream, (moe4_bank){.format = number % 4 < 3 ? MOE4_FORMAT_FP8 : MOE4_FORMAT_MXFP8,
                                 .columns = 96,
                                 .group_size = 32 << number % 3,
                                 .scale_dtype = (moe4_dtype)(number % 4 % 3)});
        for (int i = 0; i < ROWS * 96; i++)
            drawn->codes[i] &= (drawn->codes[i] & 0x7f) == 0x7f ? 0xfe : 0xff;
        if (drawn->bank.format == MOE4_FORMAT_FP8)
            draw_groups(&stream, drawn);
        else
            for (int i = 0; i < ROWS * 3; i++)
                drawn->scales[i] = (uint8_t)((number * ROWS + i) % 255);
        check_operands(drawn);
    }
}

static const char *affine_name(int row) {
    return moe4_formats[MOE4_FORMAT_AFFINE2 + row].name;
}

TEST_ROWS(vector_decoders, affine, MOE4_FORMAT_AFFINE8 + 1 - MOE4_FORMAT_AFFINE2, affine_name) {
    for (int number = 0; number < 540; number++) {
        moe4_stream stream = moe4_stream_at(100 + (uint64_t)row, (uint64_t)number);
        int group_size = 32 << number % 3;
        drawn_bank *drawn =
            draw_bank(&stream, (moe4_bank){.format = (moe4_format)(MOE4_FORMAT_AFFINE2 + row),
                                           .columns = group_size * (1 + number / 9 % 4),
                                           .group_size = group_size,
                                           .scale_dtype = (moe4_dtype)(number / 3 % 3)});
        draw_groups(&stream, drawn);
        check_operands(drawn);
        drawn->block.strand = &repacked;
        if (drawn->bank.scale_dtype == MOE4_F16) /* whose scales change, and stay finite */
            check_operands(drawn);
    }
}

static void check_lanes(moe4_sums_fn *plain_sums, moe4_sums_fn *vector_sums,
                        const drawn_bank *drawn, const moe4_inputs *inputs) {
    float plain[INPUTS][MOE4_BLOCK_ROWS];
    float vector[INPUTS][MOE4_BLOCK_ROWS];
    plain_sums(NULL, &drawn->block, inputs, plain);
    vector_sums(NULL, &drawn->block, inputs, vector);
    for (int i = 0; i < INPUTS; i++)
        for (int row = 0; row < ROWS; row++)
            CHECK_THAT(isnan(plain[i][row])
                           ? isnan(vector[i][row])
                           : moe4_f32_bits(plain[i][row]) == moe4_f32_bits(vector[i][row]),
                       "%a, not %a", (double)vector[i][row], (double)plain[i][row]);
}

TEST(vector_lanes, equal_the_plain_ones_at_every_width) {
    for (int number = 0; number < 210; number++) {
        moe4_stream stream = moe4_stream_at(5, (uint64_t)number);
        int columns = RUN * (1 + number % 70);
        int exponent = number < 70 ? 0 : moe4_draw_between(&stream, -149, 127);
        drawn_bank *drawn = draw_bank(&stream, (moe4_bank){.columns = columns});
        drawn->global_scale =
            moe4_f32_from_bits(moe4_draw_number(&stream, MOE4_LAYOUT_F32, exponent, exponent));
        for (int i = 0; i < ROWS * columns / RUN; i++) {
            drawn->scales[i] = (uint8_t)moe4_draw_below(&stream, MOE4_E4M3_NAN);
            drawn->scales[i] |= moe4_one_in(&stream, 2) ? MOE4_E4M3_SIGN : 0;
        }
        uint16_t *x = test_alloc((size_t)(INPUTS * columns) * sizeof *x);
        for (int i = 0; i < INPUTS * columns; i++)
            x[i] = (uint16_t)moe4_draw_bell(&stream, MOE4_LAYOUT_BF16, i / RUN % 23 - 12);
        x[0] = number % 4 ? x[0] : (uint16_t)moe4_draw_special(&stream, MOE4_LAYOUT_BF16);
        moe4_inputs inputs = {INPUTS, .rows = {x, x + columns, x + 2 * columns}};
        check_lanes(moe4_lanes2_ref, moe4_lanes2_avx2, drawn, &inputs);
        for (int i = 0; i < INPUTS * columns; i += RUN)
            moe4_nvfp4_round_block(x + i, 0.75f, x + i);
        check_lanes(moe4_lanes16_ref, moe4_lanes16_avx2, drawn, &inputs);
    }
}
#endif
