#include "gpu/pack.h"

#include "common/numeric/e4m3.h"
#include "kernels/packing.h"

#include <threads.h>

/* A row of a bank, and where it goes in the units of its tile. */
typedef struct row_place {
    const uint8_t *weights;
    const uint8_t *scales;
    int64_t steps;
    int r, half; /* it is row r + 8 * half of the tile */
    void *first_unit;
} row_place;

static uint32_t code_bits[4][256];  /* [pair][byte of two codes] */
static uint32_t scale_bits[4][256]; /* [2 * (step % 2) + half][E4M3 byte] */
static once_flag tables_once = ONCE_FLAG_INIT;

static void fill_tables(void) {
    for (int place = 0; place < 4; place++)
        for (int byte = 0; byte < 256; byte++) {
            code_bits[place][byte] = moe4_pack_codes((uint8_t)byte, place);
            scale_bits[place][byte] =
                moe4_pack_scale(moe4_e4m3_to_f32((uint8_t)byte), place % 2, place / 2);
        }
}

static void pack_nvfp4_row(const row_place *row) {
    const uint8_t sign = 0x80, both_code_signs = 0x88;
    const uint32_t *first_pair = code_bits[row->half], *second_pair = code_bits[2 + row->half];
    for (int64_t block = 0; block < row->steps; block++) {
        moe4_nvfp4_unit *unit =
            (moe4_nvfp4_unit *)row->first_unit + block / MOE4_UNIT_STEPS * MOE4_PANEL_TILES;
        int step = (int)(block % MOE4_UNIT_STEPS);
        uint8_t scale = row->scales[block], flip = scale & sign ? both_code_signs : 0;
        if ((scale & ~sign) == 0)
            continue; /* the codes stay zero */
        const uint8_t *codes = row->weights + block * MOE4_TILE_DEPTH / 2;
        for (int c = 0; c < 4; c++)
            unit->codes[4 * row->r + c][step] |=
                first_pair[codes[c] ^ flip] | second_pair[codes[4 + c] ^ flip];
        unit->scales[row->r][step / 2] |= scale_bits[2 * (step % 2) + row->half][scale];
    }
}

static void pack_bf16_row(const row_place *row) {
    for (int64_t step = 0; step < row->steps; step++) {
        moe4_bf16_unit *unit =
            (moe4_bf16_unit *)row->first_unit + step / MOE4_UNIT_STEPS * MOE4_PANEL_TILES;
        uint32_t pairs[MOE4_TILE_DEPTH / 2];
        memcpy(pairs, row->weights + (size_t)step * sizeof pairs, sizeof pairs);
        for (int i = 0; i < MOE4_TILE_DEPTH / 2; i++)
            unit->pairs[step % MOE4_UNIT_STEPS][4 * row->r + i % 4][i / 4 * 2 + row->half] =
                pairs[i];
    }
}

static const struct {
    size_t unit_bytes;
    void (*pack_row)(const row_place *row); /* into units that start as zeros */
} packers[MOE4_FORMAT_COUNT] = {
    [MOE4_FORMAT_NVFP4] = {sizeof(moe4_nvfp4_unit), pack_nvfp4_row},
    [MOE4_FORMAT_BF16] = {sizeof(moe4_bf16_unit), pack_bf16_row},
};

static bool is_gated(moe4_pack_source source) {
    return source.banks[0] != source.banks[1];
}

/* Which row of its bank a packed row is. It may be past the bank's last. */
static int64_t bank_row(moe4_pack_source source, int64_t packed_row) {
    return is_gated(source) ? packed_row / MOE4_TILE_ROWS * 8 + packed_row % 8 : packed_row;
}

moe4_pack_source moe4_product_source(const moe4_layer *layer, moe4_product_index product) {
    if (product == MOE4_PRODUCT_GATE_UP)
        return (moe4_pack_source){{&layer->banks[MOE4_GATE], &layer->banks[MOE4_UP]}};
    return (moe4_pack_source){{&layer->banks[MOE4_DOWN], &layer->banks[MOE4_DOWN]}};
}

moe4_packed moe4_packed_sizes(moe4_pack_source source) {
    int32_t rows = (int32_t)source.banks[0]->rows * (is_gated(source) ? 2 : 1);
    int32_t columns = (int32_t)source.banks[0]->columns;
    return (moe4_packed){
        .rows = rows,
        .columns = columns,
        .panels = (rows + MOE4_PANEL_ROWS - 1) / MOE4_PANEL_ROWS,
        .units = (columns + MOE4_UNIT_COLUMNS - 1) / MOE4_UNIT_COLUMNS,
    };
}

size_t moe4_panel_bytes(moe4_pack_source source) {
    return (size_t)moe4_packed_sizes(source).units * MOE4_PANEL_TILES *
           packers[source.banks[0]->format].unit_bytes;
}

void moe4_pack_panel(moe4_pack_source source, int32_t expert, int32_t panel, void *to) {
    call_once(&tables_once, fill_tables);
    memset(to, 0, moe4_panel_bytes(source));
    for (int in_panel = 0; in_panel < MOE4_PANEL_ROWS; in_panel++) {
        int half = in_panel / 8 % 2;
        const moe4_bank *bank = source.banks[half];
        int64_t row = bank_row(source, (int64_t)panel * MOE4_PANEL_ROWS + in_panel);
        if (row >= bank->rows)
            break;
        row_place place = {
            .weights = (const uint8_t *)bank->weights[expert] + row * bank->weight_stride,
            .steps = bank->columns / MOE4_TILE_DEPTH,
            .r = in_panel % 8,
            .half = half,
            .first_unit = (uint8_t *)to +
                          (size_t)(in_panel / MOE4_TILE_ROWS) * packers[bank->format].unit_bytes,
        };
        if (moe4_formats[bank->format].scale_columns)
            place.scales = (const uint8_t *)bank->scales[expert] + row * bank->scale_stride;
        packers[bank->format].pack_row(&place);
    }
}

size_t moe4_alpha_bytes(moe4_pack_source source) {
    return (size_t)source.banks[0]->experts * 2 * sizeof(float);
}

size_t moe4_bias_bytes(moe4_pack_source source) {
    if (!source.banks[0]->biases && !source.banks[1]->biases)
        return 0;
    return (size_t)source.banks[0]->experts * (size_t)moe4_packed_sizes(source).panels *
           MOE4_PANEL_ROWS * sizeof(float);
}

void moe4_pack_alphas(moe4_pack_source source, float *to) {
    for (int32_t expert = 0; expert < source.banks[0]->experts; expert++)
        for (int half = 0; half < 2; half++)
            *to++ = moe4_bank_alpha(source.banks[half], expert);
}

void moe4_pack_biases(moe4_pack_source source, float *to) {
    int64_t padded_rows = (int64_t)moe4_packed_sizes(source).panels * MOE4_PANEL_ROWS;
    for (int32_t expert = 0; expert < source.banks[0]->experts; expert++)
        for (int64_t packed_row = 0; packed_row < padded_rows; packed_row++) {
            const moe4_bank *bank = source.banks[packed_row / 8 % 2];
            int64_t row = bank_row(source, packed_row);
            /* Adding -0 is the same as adding nothing. */
            *to++ = bank->biases && row < bank->rows ? bank->biases[expert][row] : -0.0f;
        }
}
