#include "gpu/pack.h"

#include "common/core/bank.h"
#include "kernels/formats/packers.h"

typedef struct codec_choice {
    moe4_codec codec;
    int32_t unit_bytes;
} codec_choice;

static codec_choice affine_codec(const moe4_bank *bank, int bits, moe4_codec with_bf16,
                                 moe4_codec with_f32) {
    bool is_bf16 = bank->scale_dtype == MOE4_BF16;
    int groups = bank->group_size < MOE4_UNIT_COLUMNS ? 2 : 1;
    return (codec_choice){is_bf16 ? with_bf16 : with_f32,
                          moe4_affine_code_bytes(bits) + groups * moe4_affine_group_bytes(is_bf16)};
}

static bool shares_scales(const moe4_bank *bank, int rows) {
    return !bank->scales || bank->group_rows >= rows;
}

static int32_t fp8_unit_bytes(const moe4_bank *bank) {
    if (shares_scales(bank, MOE4_TILE_ROWS / 2))
        return MOE4_FP8_BLOCKS_BYTES;
    return moe4_bank_scale_columns(bank) < MOE4_UNIT_COLUMNS ? MOE4_FP8_GROUPS_BYTES
                                                             : MOE4_FP8_ROWS_BYTES;
}

static codec_choice choose_codec(const moe4_bank *bank) {
    switch (bank->format) {
    case MOE4_FORMAT_NVFP4:
        return (codec_choice){MOE4_CODEC_NVFP4, sizeof(moe4_nvfp4_unit)};
    case MOE4_FORMAT_BF16:
        return (codec_choice){MOE4_CODEC_BF16, sizeof(moe4_bf16_unit)};
    case MOE4_FORMAT_MXFP4:
        return (codec_choice){MOE4_CODEC_MXFP4, sizeof(moe4_mxfp4_unit)};
    case MOE4_FORMAT_AFFINE2:
    case MOE4_FORMAT_AFFINE3:
    case MOE4_FORMAT_AFFINE4:
        return affine_codec(bank, 4, MOE4_CODEC_AFFINE4, MOE4_CODEC_AFFINE4_F32);
    case MOE4_FORMAT_AFFINE5:
    case MOE4_FORMAT_AFFINE6:
    case MOE4_FORMAT_AFFINE8:
        return affine_codec(bank, 8, MOE4_CODEC_AFFINE8, MOE4_CODEC_AFFINE8_F32);
    case MOE4_FORMAT_FP8:
        return (codec_choice){MOE4_CODEC_FP8, fp8_unit_bytes(bank)};
    case MOE4_FORMAT_MXFP8:
        return (codec_choice){MOE4_CODEC_MXFP8, sizeof(moe4_mxfp8_unit)};
    case MOE4_FORMAT_F32: /* f32_router.c keeps these unpacked */
        break;
    }
    return (codec_choice){MOE4_CODEC_COUNT, 0};
}

static const moe4_bank *bank_of(moe4_pack_source source, int half) {
    return &source.layer->banks[source.halves[half]];
}

static bool is_promoted(const moe4_layer *layer, moe4_projection projection) {
    return moe4_layer_recipe(layer, projection)->sum == MOE4_SUM_PROMOTED;
}

static codec_choice codec_of(moe4_pack_source source) {
    if (!is_promoted(source.layer, source.halves[0]))
        return choose_codec(bank_of(source, 0));
    if (bank_of(source, 0)->format == MOE4_FORMAT_MXFP4)
        return (codec_choice){MOE4_CODEC_W4A8, sizeof(moe4_w4a8_unit)};
    bool by_blocks = shares_scales(bank_of(source, 0), MOE4_W8A8_BLOCK_ROWS) &&
                     shares_scales(bank_of(source, 1), MOE4_W8A8_BLOCK_ROWS);
    return (codec_choice){MOE4_CODEC_W8A8,
                          by_blocks ? MOE4_W8A8_BLOCKS_BYTES : sizeof(moe4_w8a8_unit)};
}

moe4_codec moe4_projection_codec(const moe4_layer *layer, moe4_projection projection) {
    return codec_of((moe4_pack_source){layer, {projection, projection}}).codec;
}

bool moe4_packs_gate_with_up(const moe4_layer *layer) {
    const moe4_bank *gate = &layer->banks[MOE4_GATE], *up = &layer->banks[MOE4_UP];
    if (is_promoted(layer, MOE4_UP))
        return layer->has_gate;
    if (!layer->has_gate || layer->variant->fuses_quantizer ||
        choose_codec(gate).codec != choose_codec(up).codec ||
        choose_codec(gate).unit_bytes != choose_codec(up).unit_bytes)
        return false;
    if (moe4_layer_traits(layer, MOE4_UP).quantizes_input)
        for (int32_t expert = 0; expert < layer->experts; expert++)
            if (gate->input_scales[expert] != up->input_scales[expert])
                return false;
    return true;
}

static bool is_gated(moe4_pack_source source) {
    return source.halves[0] != source.halves[1];
}

moe4_packed moe4_packed_sizes(moe4_pack_source source) {
    const moe4_bank *bank = bank_of(source, 0);
    int32_t rows = (int32_t)bank->rows * (is_gated(source) ? 2 : 1);
    int32_t columns = (int32_t)bank->columns;
    codec_choice choice = codec_of(source);
    return (moe4_packed){
        .codec = choice.codec,
        .unit_bytes = choice.unit_bytes,
        .rows = rows,
        .columns = columns,
        .panels = (rows + MOE4_PANEL_ROWS - 1) / MOE4_PANEL_ROWS,
        .units = (columns - 1) / moe4_unit_columns(choice.codec) + 1,
    };
}

size_t moe4_panel_bytes(moe4_pack_source source) {
    moe4_packed sizes = moe4_packed_sizes(source);
    return (size_t)sizes.units * MOE4_PANEL_TILES * (size_t)sizes.unit_bytes;
}

static moe4_stored_matrix matrix_of(const moe4_bank *bank, int32_t expert) {
    moe4_scale_block block = moe4_bank_scale_block(bank);
    return (moe4_stored_matrix){
        .weights = bank->weights[expert],
        .scales = bank->scales ? bank->scales[expert] : NULL,
        .offsets = bank->offsets ? bank->offsets[expert] : NULL,
        .weight_stride = bank->weight_stride,
        .scale_stride = bank->scale_stride,
        .bits = moe4_formats[bank->format].weight_bits,
        .log2_scale_rows = moe4_bank_log2_group_rows(bank),
        .log2_scale_columns = block.columns ? __builtin_ctz((unsigned)block.columns) : 0,
        .scale_dtype = block.dtype,
        .is_e4m3 = moe4_formats[bank->format].is_e4m3,
    };
}

moe4_pack_params moe4_pack_params_of(moe4_pack_source source, int32_t expert) {
    return (moe4_pack_params){
        .halves = {matrix_of(bank_of(source, 0), expert), matrix_of(bank_of(source, 1), expert)},
        .packed = moe4_packed_sizes(source),
        .expert = expert,
        .gated = is_gated(source),
    };
}

void moe4_pack_panel(moe4_pack_source source, int32_t expert, int32_t panel, void *to) {
    const moe4_pack_params params = moe4_pack_params_of(source, expert);
    for (int tile = panel * MOE4_PANEL_TILES; tile < (panel + 1) * MOE4_PANEL_TILES; tile++)
        for (int r = 0; r < 8; r++) {
            moe4_unit_row rows[] = {moe4_find_row(&params, tile, r, 0),
                                    moe4_find_row(&params, tile, r, 1)};
            for (int unit = 0; unit < params.packed.units; unit++)
                moe4_pack_unit_rows(&params, rows, tile, r, unit, to);
        }
}

size_t moe4_alpha_bytes(moe4_pack_source source) {
    return (size_t)source.layer->experts * 2 * sizeof(float);
}

size_t moe4_bias_bytes(moe4_pack_source source) {
    if (!bank_of(source, 0)->biases && !bank_of(source, 1)->biases)
        return 0;
    return (size_t)source.layer->experts * (size_t)moe4_packed_sizes(source).panels *
           MOE4_PANEL_ROWS * sizeof(float);
}

void moe4_pack_alphas(moe4_pack_source source, float *to) {
    for (int32_t expert = 0; expert < source.layer->experts; expert++)
        for (int half = 0; half < 2; half++)
            *to++ = moe4_layer_alpha(source.layer, source.halves[half], expert);
}

void moe4_pack_biases(moe4_pack_source source, float *to) {
    int padded_rows = moe4_packed_sizes(source).panels * MOE4_PANEL_ROWS;
    for (int32_t expert = 0; expert < source.layer->experts; expert++)
        for (int packed_row = 0; packed_row < padded_rows; packed_row++) {
            int half = packed_row / 8 % 2;
            const moe4_bank *bank = bank_of(source, half);
            int row = moe4_stored_row(is_gated(source), packed_row / MOE4_TILE_ROWS, packed_row % 8,
                                      half);
            /* Adding -0 is the same as adding nothing. */
            *to++ = bank->biases && row < bank->rows ? bank->biases[expert][row] : -0.0f;
        }
}
