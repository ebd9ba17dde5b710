/* The packing, read back on the CPU by the kernels' own bit arithmetic. */
#ifdef MOE4_WITH_CUDA

#include "kernels/formats/packing.h"
#include "common/core/bank.h"
#include "common/numeric/affine.h"
#include "common/numeric/e2m1.h"
#include "common/numeric/e4m3.h"
#include "golden/cases/case.h"
#include "gpu/pack.h"
#include "kernels/formats/segment_packing.h"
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

static float half_of(uint32_t pair, int half) {
    return moe4_bf16_to_f32((uint16_t)(pair >> 16 * half));
}

/* A place in a unit. */
typedef struct place {
    const uint8_t *unit;
    int step, lane, pair, r, half, odd;
} place;

static float affine_operand(const moe4_packed *sizes, place at) {
    bool narrow = sizes->codec == MOE4_CODEC_AFFINE4 || sizes->codec == MOE4_CODEC_AFFINE4_F32;
    bool bf16 = sizes->codec == MOE4_CODEC_AFFINE4 || sizes->codec == MOE4_CODEC_AFFINE8;
    int bits = narrow ? 4 : 8, word = moe4_affine_word(bits, at.step, at.pair);
    uint32_t codes = ((const uint32_t *)at.unit)[(word / 4 * 32 + at.lane) * 4 + word % 4];
    uint32_t q = codes >> (moe4_affine_shift(bits, at.pair) + 16 * at.odd) & ((1u << bits) - 1);
    const void *group = at.unit + (at.step < 2 ? moe4_affine_code_bytes(bits)
                                               : sizes->unit_bytes - (bf16 ? 64 : 128));
    const moe4_bf16_group *short_entry = (const moe4_bf16_group *)group + at.r;
    const moe4_f32_group *long_entry = (const moe4_f32_group *)group + at.r;
    return moe4_bf16_to_f32(
        bf16 ? moe4_affine_fma_bf16(q, moe4_bf16_to_f32(short_entry->scales[at.half]),
                                    moe4_bf16_to_f32(short_entry->offsets[at.half]))
             : moe4_affine_operand(q, MOE4_F32, long_entry->scales[at.half],
                                   long_entry->offsets[at.half]));
}

static float e4m3_operand(const moe4_packed *sizes, place at) {
    const moe4_mxfp8_unit *unit = (const moe4_mxfp8_unit *)at.unit; /* FP8's begins alike */
    uint32_t word = unit->codes.words[at.step / 2][at.lane][at.step % 2 * 2 + at.pair / 2];
    float code = moe4_e4m3_to_f32((uint8_t)(word >> (16 * at.half + 8 * at.odd)));
    float scale = sizes->codec == MOE4_CODEC_MXFP8
                      ? moe4_e8m0_to_f32(unit->scales[at.r][at.step / 2][at.half])
                      : moe4_float_at(at.unit + moe4_fp8_entry_at(sizes->unit_bytes, at.r, at.step),
                                      MOE4_F32, at.half);
    return code * scale;
}

/* The operand that the tensor core gets for a packed row and column of one panel. */
static float operand_of(const moe4_packed *sizes, const uint8_t *panel, int row, int column) {
    int64_t unit = column / MOE4_UNIT_COLUMNS * MOE4_PANEL_TILES + row / MOE4_TILE_ROWS;
    place at = {
        .unit = panel + unit * sizes->unit_bytes,
        .step = column / MOE4_TILE_DEPTH % MOE4_UNIT_STEPS,
        .lane = row % 8 * 4 + column % 8 / 2,
        .pair = column / 8 % 2 * 2 + row / 8 % 2,
        .r = row % 8,
        .half = row / 8 % 2,
        .odd = column % 2,
    };
    if (sizes->codec == MOE4_CODEC_BF16)
        return half_of(((const moe4_bf16_unit *)at.unit)->pairs[at.step][at.lane][at.pair], at.odd);
    if (sizes->codec == MOE4_CODEC_FP8 || sizes->codec == MOE4_CODEC_MXFP8)
        return e4m3_operand(sizes, at);
    if (sizes->codec != MOE4_CODEC_NVFP4 && sizes->codec != MOE4_CODEC_MXFP4)
        return affine_operand(sizes, at);
    const moe4_nvfp4_unit *packed = (const moe4_nvfp4_unit *)at.unit; /* MXFP4's has its shape */
    float code = half_of(moe4_unpack_codes(packed->codes[at.lane][at.step], at.pair), at.odd);
    uint32_t scales = packed->scales[at.r][at.step / 2];
    if (sizes->codec == MOE4_CODEC_MXFP4)
        return code * 0x1p126f * half_of(scales, at.half);
    return code * half_of(moe4_unpack_scales(scales, at.step), at.half);
}

static float stored_operand(const moe4_bank *bank, int32_t expert, int64_t row, int64_t column) {
    if (row >= bank->rows || column >= bank->columns)
        return 0;
    const uint8_t *weights = moe4_bank_weight_row(bank, expert, row);
    if (bank->format == MOE4_FORMAT_BF16)
        return moe4_bf16_to_f32((uint16_t)(weights[2 * column] | weights[2 * column + 1] << 8));
    if (moe4_formats[bank->format].is_e4m3) /* both sides leave out its rounding to bf16 */
        return moe4_e4m3_to_f32(weights[column]) *
               moe4_bank_run(bank, expert, row, column / 16 * 16).scale;
    const uint8_t *scales = moe4_bank_scale_row(bank, expert, row);
    if (moe4_formats[bank->format].is_affine) {
        int64_t group = column / bank->group_size;
        return moe4_bf16_to_f32(moe4_affine_operand(
            moe4_affine_code(weights, moe4_formats[bank->format].weight_bits, column),
            bank->scale_dtype, moe4_float_at(scales, bank->scale_dtype, group),
            moe4_float_at(moe4_bank_offset_row(bank, expert, row), bank->scale_dtype, group)));
    }
    float code = moe4_e2m1_to_f32(weights[column / 2] >> column % 2 * 4 & 15);
    if (bank->format == MOE4_FORMAT_MXFP4)
        return ldexpf(code, scales[column / 32] - 127);
    return code * moe4_e4m3_to_f32(scales[column / 16]) / 128;
}

/* A weight under w8a8 or w4a8: its E4M3 operand times its scales. */
static double promoted_weight(const moe4_packed *sizes, const uint8_t *panel, int row, int column) {
    int64_t index = column / MOE4_SEGMENT_COLUMNS * MOE4_PANEL_TILES + row / MOE4_TILE_ROWS;
    const void *at = panel + index * sizes->unit_bytes;
    int r = row % 8, half = row / 8 % 2, step = column / 32 % MOE4_UNIT_STEPS;
    if (sizes->codec == MOE4_CODEC_W8A8) {
        const moe4_w8a8_unit *unit = at;
        return (double)moe4_e4m3_to_f32(unit->codes[half][column / 16 % 8][r][column % 16]) *
               unit->scales[sizes->unit_bytes == MOE4_W8A8_BLOCKS_BYTES ? 0 : r][half];
    }
    const moe4_w4a8_unit *unit = at;
    uint32_t word = unit->codes[step / 2][4 * r + column % 16 / 4][step % 2 * 2 + half];
    int later = column / 16 % 2, byte = column % 4;
    uint8_t magnitude = (word & MOE4_W4A8_MAGNITUDES) >> (16 * later + 4 * byte) & 0xf;
    uint8_t sign = (uint8_t)((word << 4 * later & MOE4_W4A8_SIGNS) >> 8 * byte);
    int drop = (uint8_t)((unit->drops[r][half] & MOE4_W4A8_DROPS) >> 8 * step) / 8;
    return (double)moe4_e4m3_to_f32(moe4_fold_code(magnitude, drop) | sign) *
           moe4_folded_row_scale(moe4_unpack_top_scale(unit->drops[r][half]));
}

static double stored_weight(const moe4_bank *bank, int32_t expert, int64_t row, int column) {
    double weights[MOE4_RUN_COLUMNS] = {0};
    if (row < bank->rows && column < bank->columns) {
        moe4_stored_run run = moe4_bank_run(bank, expert, row, column - column % MOE4_RUN_COLUMNS);
        run.format->dequantize(&run, weights);
    }
    return weights[column % MOE4_RUN_COLUMNS];
}

static void check_panel(moe4_pack_source source, int32_t expert, int32_t panel) {
    moe4_packed sizes = moe4_packed_sizes(source);
    void *packed = test_alloc(moe4_panel_bytes(source));
    memset(packed, 0xff, moe4_panel_bytes(source));
    moe4_pack_panel(source, expert, panel, packed);
    bool gated = source.halves[0] != source.halves[1];
    int wrong = 0;
    for (int row = 0; row < MOE4_PANEL_ROWS; row++) {
        const moe4_bank *bank = &source.layer->banks[source.halves[row / 8 % 2]];
        int64_t stored_row = gated ? panel * 64 + row / 16 * 8 + row % 8 : panel * 128 + row;
        for (int column = 0; column < sizes.units * moe4_unit_columns(sizes.codec); column++)
            wrong += (int)sizes.codec < MOE4_BF16_CODEC_COUNT
                         ? operand_of(&sizes, packed, row, column) !=
                               stored_operand(bank, expert, stored_row, column)
                         : promoted_weight(&sizes, packed, row, column) !=
                               stored_weight(bank, expert, stored_row, column);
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

static void check_layer(const char *variant, moe4_format format, int32_t group_size,
                        moe4_dtype scale_dtype, moe4_fp8_scale_kind fp8_scales) {
    moe4_case_spec spec = {
        .gate_up_format = format,
        .down_format = format,
        .group_size = group_size,
        .scale_dtype = scale_dtype,
        .fp8_scales = fp8_scales,
        .strided = true,
        .experts = 2,
        .hidden = 272,
        .intermediate = 176,
        .top_k = 1,
        .values = MOE4_VALUES_SCALES,
    };
    CHECK_OK(moe4_find_variant(variant, &spec.variant));
    moe4_spec_fit(&spec);
    moe4_case *c = test_alloc(sizeof *c);
    test_defer(free_case, c);
    CHECK_OK(moe4_case_generate(&spec, c));
    moe4_layer *layer = NULL;
    CHECK_OK(moe4_layer_create(test_cpu(), &c->desc, &layer));
    test_defer(destroy_layer, layer);
    const moe4_pack_source sources[] = {{layer, {MOE4_GATE, MOE4_UP}},
                                        {layer, {MOE4_DOWN, MOE4_DOWN}}};
    for (size_t i = 0; i < MOE4_COUNT_OF(sources); i++)
        for (int32_t expert = 0; expert < spec.experts; expert++)
            for (int32_t panel = 0; panel < moe4_packed_sizes(sources[i]).panels; panel++)
                check_panel(sources[i], expert, panel);
}

TEST_ROWS(packing, holds_every_operand_and_pads_with_zeros, MOE4_FORMAT_COUNT, format_name) {
    int kinds = moe4_formats[row].is_affine ? MOE4_GROUP_SIZE_COUNT * MOE4_SCALE_DTYPE_COUNT : 1;
    if (row == MOE4_FORMAT_FP8)
        kinds = MOE4_GROUP_SIZE_COUNT * MOE4_FP8_SCALE_KIND_COUNT;
    for (int kind = 0; kind < kinds; kind++)
        check_layer(NULL, (moe4_format)row, moe4_group_sizes[kind % MOE4_GROUP_SIZE_COUNT],
                    (moe4_dtype)(kind / MOE4_GROUP_SIZE_COUNT % MOE4_SCALE_DTYPE_COUNT),
                    (moe4_fp8_scale_kind)(kind % MOE4_FP8_SCALE_KIND_COUNT));
}

TEST(packing, holds_every_weight_of_the_fp8_recipes) {
    check_layer("w4a8", MOE4_FORMAT_MXFP4, 0, MOE4_BF16, 0);
    for (int kind = 0; kind < MOE4_FP8_SCALE_KIND_COUNT; kind++)
        check_layer("w8a8", MOE4_FORMAT_FP8, MOE4_SEGMENT_COLUMNS, MOE4_F32,
                    (moe4_fp8_scale_kind)kind);
}

#else
typedef int without_cuda_there_is_no_packing;
#endif
