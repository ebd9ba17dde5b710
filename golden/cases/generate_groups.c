/* Rows of MXFP4, affine and E4M3 weights. Kinds that need a structure take it from an NVFP4 row. */
#include "common/core/bank.h"
#include "common/numeric/affine.h"
#include "common/numeric/mxfp4_fold.h"
#include "common/numeric/nvfp4.h"
#include "golden/cases/generators.h"

enum { BLOCK = MOE4_NVFP4_BLOCK, E8M0_ONE = 127, LARGEST_GROUP = 128 };

/* The power of two that stands for several NVFP4 scales, whatever their order. */
static int common_exponent(const uint8_t *scales, int count) {
    int field = 0;
    for (int i = 0; i < count; i++) {
        if (scales[i] == MOE4_UNIT_SCALE)
            return 0;
        field = (scales[i] >> 3 & 15) > field ? scales[i] >> 3 & 15 : field;
    }
    return field - (MOE4_UNIT_SCALE >> 3);
}

/* One such row of gate or up can turn all of d into NaN, so they are far rarer there. */
static bool is_wild(const moe4_weight_row *row, moe4_stream *stream) {
    return moe4_one_in(stream, row->projection == MOE4_DOWN ? 8 : 16 * (uint32_t)row->rows);
}

/* Apart from the draws of the NVFP4 row, but like them equal in rows that must cancel. */
static moe4_stream own_stream(const moe4_weight_row *row) {
    return moe4_stream_at(moe4_row_stream(row).key, UINT64_MAX);
}

void moe4_generate_mxfp4_row(const moe4_weight_row *row, uint8_t *codes, uint8_t *scales) {
    uint8_t coded[MOE4_MAX_WIDTH / BLOCK];
    moe4_generate_nvfp4_row(row, codes, coded);
    moe4_stream stream = own_stream(row);
    moe4_value_kind kind = row->spec->values;
    bool rare = moe4_one_in(&stream, 4), wild = is_wild(row, &stream);

    for (int64_t block = 0; block < row->columns / MOE4_MXFP4_BLOCK; block++) {
        int biased = E8M0_ONE + common_exponent(coded + 2 * block, 2);
        uint64_t scale = (uint64_t)biased;
        uint64_t turn = row->key % MOE4_E8M0_NAN + (uint64_t)(row->row + block * row->rows);
        if (kind == MOE4_VALUES_SCALES && !moe4_row_passes_x(row)) /* h must stay finite */
            scale = row->projection == MOE4_DOWN ? turn : E8M0_ONE - 16 + turn % 32;
        else if (kind == MOE4_VALUES_SUBNORMAL_INPUTS && rare)
            scale = moe4_draw_below(&stream, 4);
        else if ((kind == MOE4_VALUES_ANY_BITS || kind == MOE4_VALUES_WIDE) && rare)
            scale = moe4_draw_below(&stream, E8M0_ONE + 4);
        else if ((kind == MOE4_VALUES_ANY_BITS || kind == MOE4_VALUES_SPECIALS) && wild)
            scale = MOE4_E8M0_NAN - 1 - moe4_draw_below(&stream, 4); /* some operands are Inf */
        scales[block] = (uint8_t)(scale % MOE4_E8M0_NAN);
    }
}

enum { MXFP4_BLOCK_BYTES = MOE4_MXFP4_BLOCK / 2, CODE_SIGN = 8 };

static void clear_codes_that_round(uint8_t *block, int drop) {
    for (int i = 0; i < MOE4_MXFP4_BLOCK; i++)
        if (!moe4_code_folds_exactly(moe4_nvfp4_code(block, i), drop))
            block[i / 2] &= (uint8_t) ~((CODE_SIGN - 1) << i % 2 * 4);
}

void moe4_make_row_foldable(const moe4_weight_row *row, uint8_t *codes, uint8_t *scales) {
    moe4_stream stream = moe4_stream_at(own_stream(row).key, 0);
    moe4_value_kind kind = row->spec->values;
    int64_t blocks = row->columns / MOE4_MXFP4_BLOCK;
    if (kind == MOE4_VALUES_ANY_BITS || kind == MOE4_VALUES_WIDE)
        for (int64_t block = 0; block < blocks; block++)
            if (moe4_one_in(&stream, 8))
                clear_codes_that_round(codes + block * MXFP4_BLOCK_BYTES, MOE4_FOLD_ONLY_ZERO);

    int top = moe4_mxfp4_top_scale(codes, scales, row->columns);
    for (int64_t block = 0; block < blocks; block++) {
        uint8_t *at = codes + block * MXFP4_BLOCK_BYTES;
        if (moe4_mxfp4_block_is_zero(at)) {
            scales[block] = (uint8_t)moe4_draw_below(&stream, MOE4_E8M0_NAN);
        } else if (top - scales[block] > MOE4_FOLD_ANY_CODE) {
            int drop = (top - scales[block]) % MOE4_FOLD_ONLY_ZERO;
            scales[block] = (uint8_t)(top - drop);
            clear_codes_that_round(at, drop);
        }
    }
}

typedef struct affine_row {
    const moe4_weight_row *at;
    moe4_stream stream;
    moe4_float_layout layout;
    int bits;
    int group_size;
    bool rare, wild;
} affine_row;

typedef struct parameters {
    uint32_t scale, offset;
} parameters;

static bool has_structure(const moe4_weight_row *row) {
    moe4_value_kind kind = row->spec->values;
    return kind == MOE4_VALUES_TIES || kind == MOE4_VALUES_CANCELLATION ||
           kind == MOE4_VALUES_SIGNED_ZEROS || kind == MOE4_VALUES_EVERY_GATE ||
           kind == MOE4_VALUES_ZERO_TIMES_HUGE ||
           (kind == MOE4_VALUES_SCALES && moe4_row_passes_x(row));
}

/* A group of NVFP4 codes as small whole numbers round the middle q, which stands for 0. */
static parameters recode_group(affine_row *row, const uint8_t *codes, const uint8_t *scales,
                               uint8_t *out) {
    int middle = 1 << (row->bits - 1), exponent = common_exponent(scales, row->group_size / BLOCK);
    uint8_t q[LARGEST_GROUP] = {0};
    for (int i = 0; i < row->group_size; i++) {
        int code = codes[i / 2] >> (i % 2 * 4) & 15, level = (code % 8 + 1) / 2;
        level = level < middle ? level : middle - 1;
        q[i] = (uint8_t)(code < 8 ? middle + level : middle - level);
    }
    for (int i = 0; i < row->group_size; i += 8)
        moe4_affine_pack_eight(q + i, row->bits, out + i / 8 * row->bits);

    parameters p = {moe4_pack_number(row->layout, 1, exponent),
                    moe4_pack_number(row->layout, -middle, exponent)};
    if (row->at->spec->values == MOE4_VALUES_SIGNED_ZEROS && moe4_one_in(&row->stream, 2)) {
        p.scale = moe4_draw_zero(&row->stream, row->layout);
        p.offset = moe4_draw_zero(&row->stream, row->layout);
    }
    return p;
}

/* Weights on both sides of 0, as a quantizer leaves them, of about 2^exponent. */
static parameters centred(affine_row *row, int exponent) {
    uint32_t sign = moe4_draw_zero(&row->stream, row->layout);
    int step = exponent - row->bits + 1;
    uint32_t scale = moe4_draw_positive(&row->stream, row->layout, step, step);
    uint32_t offset = moe4_draw_positive(&row->stream, row->layout, exponent, exponent);
    return (parameters){scale | sign, offset | (sign ^ moe4_sign_bit(row->layout))};
}

/* A short scale, so that q * scale is often a tie of bf16, and an offset that may be too small to
 * show in f32 but breaks the tie. */
static parameters near_ties(affine_row *row) {
    int top = moe4_top_exponent(row->layout);
    int most = row->rare && row->at->projection == MOE4_DOWN ? top - 17 : -2; /* h stays finite */
    int exponent = moe4_draw_between(&row->stream, row->rare ? -top - 8 : -12, most);
    int32_t significand = moe4_draw_between(&row->stream, -255, 255);
    uint32_t offset = moe4_draw_number(&row->stream, row->layout, exponent - 30, exponent + 14);
    return (parameters){moe4_pack_number(row->layout, significand, exponent), offset};
}

static parameters draw_parameters(affine_row *row) {
    moe4_value_kind kind = row->at->spec->values;
    int top = moe4_top_exponent(row->layout);
    if (kind == MOE4_VALUES_SCALES)
        return near_ties(row);
    if ((kind == MOE4_VALUES_ANY_BITS || kind == MOE4_VALUES_SPECIALS) && row->wild) {
        uint32_t scale = kind == MOE4_VALUES_SPECIALS
                             ? moe4_draw_number(&row->stream, row->layout, top - row->bits, top)
                             : moe4_draw_finite(&row->stream, row->layout);
        return (parameters){scale, moe4_draw_finite(&row->stream, row->layout)};
    }
    if (kind == MOE4_VALUES_ANY_BITS || kind == MOE4_VALUES_WIDE)
        return centred(row, moe4_draw_between(&row->stream, row->rare ? -top - 6 : -14, 6));
    if (kind == MOE4_VALUES_SUBNORMAL_INPUTS && row->rare)
        return centred(row, moe4_draw_between(&row->stream, -top - 3, -top + 6));
    return centred(row, 2);
}

static void draw_codes(affine_row *row, uint8_t *out) {
    for (int i = 0; i < row->group_size * row->bits / 8; i += 4) {
        uint32_t four = (uint32_t)moe4_draw(&row->stream);
        memcpy(out + i, &four, sizeof four);
    }
}

void moe4_generate_affine_row(const moe4_weight_row *at, int bits, uint8_t *codes, uint8_t *scales,
                              uint8_t *offsets) {
    uint8_t coded[MOE4_MAX_WIDTH / 2], coded_scales[MOE4_MAX_WIDTH / BLOCK];
    affine_row row = {.at = at,
                      .stream = own_stream(at),
                      .layout = moe4_float_layout_of(at->spec->scale_dtype),
                      .bits = bits,
                      .group_size = moe4_spec_group_size(at->spec)};
    bool structured = has_structure(at);
    row.rare = moe4_one_in(&row.stream, 4);
    row.wild = is_wild(at, &row.stream);
    if (structured)
        moe4_generate_nvfp4_row(at, coded, coded_scales);

    for (int64_t group = 0; group < at->columns / row.group_size; group++) {
        int64_t column = group * row.group_size;
        uint8_t *out = codes + column / 8 * bits;
        if (!structured)
            draw_codes(&row, out);
        parameters p =
            structured ? recode_group(&row, coded + column / 2, coded_scales + column / BLOCK, out)
                       : draw_parameters(&row);
        moe4_store_number(row.layout, scales, group, p.scale);
        moe4_store_number(row.layout, offsets, group, p.offset);
    }
}

/* An ordinary scale is about 2^-E4M3_SHIFT. Without scales the codes are that much smaller. */
enum { E4M3_SHIFT = 3 };

static void draw_e4m3_codes(const moe4_weight_row *row, moe4_stream *stream, int shift,
                            uint8_t *codes) {
    const uint64_t ones = 0x0101010101010101u;
    moe4_value_kind kind = row->spec->values;
    for (int64_t column = 0; column < row->columns; column += 8) {
        uint64_t eight = moe4_draw(stream);
        if (kind != MOE4_VALUES_SCALES && kind != MOE4_VALUES_ANY_BITS && kind != MOE4_VALUES_WIDE)
            eight = (eight & 0x9f * ones) + (uint64_t)(6 + shift) * 8 * ones; /* four binades */
        eight -= ((eight & MOE4_E4M3_NAN * ones) + ones) >> 7 & ones;         /* NaN becomes 448 */
        memcpy(codes + column, &eight, sizeof eight);
    }
}

static void recode_as_e4m3(const moe4_weight_row *row, int shift, uint8_t *codes) {
    uint16_t weights[MOE4_MAX_WIDTH];
    moe4_generate_bf16_row(row, (uint8_t *)weights);
    for (int64_t column = 0; column < row->columns; column++)
        codes[column] = moe4_f32_to_e4m3(moe4_bf16_to_f32(weights[column]) * (float)(1 << shift));
}

/* Between the two, a scale's exponent may be any. */
typedef struct exponent_range {
    int low, high;
} exponent_range;

static exponent_range e4m3_scale_range(const moe4_weight_row *row, moe4_stream *stream) {
    moe4_value_kind kind = row->spec->values;
    bool rare = moe4_one_in(stream, 4), wild = is_wild(row, stream) && row->part % 4 == 1;
    if (kind == MOE4_VALUES_SCALES) /* h must stay finite */
        return row->projection == MOE4_DOWN ? (exponent_range){-149, 118}
                                            : (exponent_range){-20, 4};
    if ((kind == MOE4_VALUES_ANY_BITS || kind == MOE4_VALUES_SPECIALS) && wild)
        return (exponent_range){118, 127}; /* some operands are Inf */
    if (kind == MOE4_VALUES_ANY_BITS || kind == MOE4_VALUES_WIDE)
        return (exponent_range){rare ? -149 : -14, -1};
    if (kind == MOE4_VALUES_SUBNORMAL_INPUTS && rare)
        return (exponent_range){-137, -126};
    return (exponent_range){-E4M3_SHIFT - 1, -E4M3_SHIFT};
}

void moe4_generate_e4m3_row(const moe4_weight_row *row, const moe4_bank *bank, uint8_t *codes,
                            uint8_t *scales) {
    moe4_stream stream = own_stream(row);
    moe4_dtype dtype = moe4_bank_scale_block(bank).dtype;
    moe4_float_layout layout = moe4_float_layout_of(dtype);
    bool structured = has_structure(row), is_signed = row->spec->values != MOE4_VALUES_ORDINARY;
    exponent_range range = e4m3_scale_range(row, &stream);
    if (structured)
        recode_as_e4m3(row, scales ? E4M3_SHIFT : 0, codes);
    else
        draw_e4m3_codes(row, &stream, scales ? E4M3_SHIFT : 0, codes);

    int64_t groups = moe4_bank_scale_row_bytes(bank) * 8 / moe4_dtypes[dtype].bits;
    for (int64_t group = 0; scales && group < groups; group++) {
        uint32_t scale = structured ? moe4_pack_number(layout, 1, -E4M3_SHIFT)
                                    : moe4_draw_positive(&stream, layout, range.low, range.high);
        if (dtype == MOE4_F8_E8M0) {
            scales[group] = (uint8_t)(scale >> layout.fraction_bits);
            continue;
        }
        if (row->spec->values == MOE4_VALUES_SIGNED_ZEROS && moe4_one_in(&stream, 2))
            scale = moe4_draw_zero(&stream, layout);
        else if (!structured && is_signed)
            scale |= moe4_draw_zero(&stream, layout);
        moe4_store_number(layout, scales, group, scale);
    }
}
