/* The packing, read back on the CPU by the kernels' own bit arithmetic. */
#ifdef MOE4_WITH_CUDA

#include "kernels/packing.h"
#include "common/numeric/bf16.h"
#include "common/numeric/e2m1.h"
#include "common/numeric/e4m3.h"
#include "golden/case.h"
#include "gpu/pack.h"
#include "tests/support/test.h"

TEST(packing, every_byte_of_codes_keeps_to_its_own_pair) {
    for (int pair = 0; pair < 4; pair++)
        for (int byte = 0; byte < 256; byte++) {
            uint32_t others = 0;
            for (int other = 0; other < 4; other++)
                others |= other == pair ? 0 : moe4_pack_codes(0xff, other);
            uint32_t both = moe4_unpack_codes(moe4_pack_codes((uint8_t)byte, pair) | others, pair);
            for (int half = 0; half < 2; half++) {
                float code = moe4_bf16_to_f32((uint16_t)(both >> 16 * half)) * 0x1p126f;
                CHECK_EQUAL(moe4_f32_bits(code),
                            moe4_f32_bits(moe4_e2m1_to_f32((uint8_t)(byte >> 4 * half & 15))));
            }
        }
}

/* The operand that the tensor core gets for a packed row and column of one panel. */
static float operand_of(moe4_format format, const void *panel, int row, int column) {
    int unit = column / MOE4_UNIT_COLUMNS * MOE4_PANEL_TILES + row / MOE4_TILE_ROWS;
    int step = column / MOE4_TILE_DEPTH % MOE4_UNIT_STEPS, half = row / 8 % 2;
    int lane = row % 8 * 4 + column % 8 / 2, pair = column / 8 % 2 * 2 + half;
    int shift = column % 2 * 16;
    if (format == MOE4_FORMAT_BF16)
        return moe4_bf16_to_f32(
            (uint16_t)(((const moe4_bf16_unit *)panel)[unit].pairs[step][lane][pair] >> shift));
    const moe4_nvfp4_unit *packed = (const moe4_nvfp4_unit *)panel + unit;
    uint32_t codes = moe4_unpack_codes(packed->codes[lane][step], pair);
    uint32_t scales = moe4_unpack_scales(packed->scales[row % 8][step / 2], step);
    return moe4_bf16_to_f32((uint16_t)(codes >> shift)) *
           moe4_bf16_to_f32((uint16_t)(scales >> 16 * half));
}

static float stored_operand(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column) {
    if (row >= bank->rows || column >= bank->columns)
        return 0;
    const uint8_t *weights = (const uint8_t *)bank->weights[expert] + row * bank->weight_stride;
    if (bank->format == MOE4_FORMAT_BF16)
        return moe4_bf16_to_f32((uint16_t)(weights[2 * column] | weights[2 * column + 1] << 8));
    uint8_t scale = ((const uint8_t *)bank->scales[expert])[row * bank->scale_stride + column / 16];
    return moe4_e2m1_to_f32(weights[column / 2] >> column % 2 * 4 & 15) * moe4_e4m3_to_f32(scale) /
           128;
}

static void check_panel(moe4_pack_source source, bool gated, int32_t expert, int32_t panel) {
    void *packed = test_alloc(moe4_panel_bytes(source));
    memset(packed, 0xff, moe4_panel_bytes(source));
    moe4_pack_panel(source, expert, panel, packed);
    int wrong = 0;
    for (int row = 0; row < MOE4_PANEL_ROWS; row++) {
        const moe4_bank *bank = source.banks[row / 8 % 2];
        int64_t stored_row = gated ? panel * 64 + row / 16 * 8 + row % 8 : panel * 128 + row;
        for (int column = 0; column < moe4_packed_sizes(source).units * MOE4_UNIT_COLUMNS; column++)
            wrong += operand_of(bank->format, packed, row, column) !=
                     stored_operand(bank, expert, stored_row, column);
    }
    CHECK_EQUAL(wrong, 0);
}

static void free_case(void *c) {
    moe4_case_free(c);
}

static void destroy_layer(void *layer) {
    moe4_layer_destroy(layer);
}

static const char *format_name(int row) {
    return moe4_formats[row].name;
}

TEST_ROWS(packing, holds_every_operand_and_pads_with_zeros, MOE4_FORMAT_COUNT, format_name) {
    moe4_case_spec spec = {
        .gate_up_format = (moe4_format)row,
        .down_format = (moe4_format)row,
        .strided = true,
        .experts = 2,
        .hidden = 272,
        .intermediate = 176,
        .top_k = 1,
        .values = MOE4_VALUES_SCALES,
    };
    moe4_case *c = test_alloc(sizeof *c);
    test_defer(free_case, c);
    CHECK_OK(moe4_case_generate(&spec, c));
    moe4_layer *layer = NULL;
    CHECK_OK(moe4_layer_create(test_cpu(), &c->desc, &layer));
    test_defer(destroy_layer, layer);
    for (moe4_product_index product = 0; product < MOE4_PRODUCT_COUNT; product++) {
        moe4_pack_source source = moe4_product_source(layer, product);
        for (int32_t expert = 0; expert < spec.experts; expert++)
            for (int32_t panel = 0; panel < moe4_packed_sizes(source).panels; panel++)
                check_panel(source, product == MOE4_PRODUCT_GATE_UP, expert, panel);
    }
}

#else
typedef int without_cuda_there_is_no_packing;
#endif
