/* The FP8 weights that vLLM's loader makes of a checkpoint's. A block of rows is made when it is
 * needed, so a layer holds no second copy. */
#include "common/numeric/f16.h"
#include "cpu/peers/peer.h"

#include <stdlib.h>

enum { BLOCK = MOE4_SEGMENT_COLUMNS, CODES = 256 };

_Static_assert(BLOCK % MOE4_BLOCK_ROWS == 0, "a block of rows has one row of scales");

/* Gives `weights` a bank of its own, with the stored rows alone. */
static uint8_t *take_memory(const moe4_row_block *stored, size_t scales,
                            moe4_peer_weights *weights) {
    const moe4_bank *bank = stored->bank;
    size_t scale_bytes = scales * sizeof(float);
    weights->memory = malloc(scale_bytes + (size_t)(stored->rows * bank->columns));
    if (!weights->memory)
        return NULL;
    uint8_t *codes = (uint8_t *)weights->memory + scale_bytes;
    weights->scales = weights->memory;
    weights->codes = codes;
    weights->bank = (moe4_bank){.format = bank->format,
                                .experts = 1,
                                .rows = stored->rows,
                                .columns = bank->columns,
                                .weights = &weights->codes,
                                .scales = scales ? &weights->scales : NULL,
                                .weight_stride = bank->columns,
                                .global_scales = &weights->global_scale,
                                .group_size = bank->group_size,
                                .scale_dtype = MOE4_F32,
                                .group_rows = bank->group_rows};
    weights->block = (moe4_row_block){.bank = &weights->bank, .rows = stored->rows};
    return codes;
}

/* `magnitudes` has the new code of each old one without a sign, and room for the others. */
static void recode(const moe4_row_block *stored, int64_t first, int64_t columns,
                   uint8_t *magnitudes, uint8_t *codes) {
    for (int code = 0; code < MOE4_E4M3_SIGN; code++)
        magnitudes[MOE4_E4M3_SIGN + code] = magnitudes[code] | MOE4_E4M3_SIGN;
    for (int row = 0; row < stored->rows; row++) {
        const uint8_t *from =
            moe4_bank_weight_row(stored->bank, stored->expert, stored->first_row + row);
        uint8_t *to = codes + row * stored->bank->columns;
        for (int64_t k = first; k < first + columns; k++)
            to[k] = magnitudes[from[k]];
    }
}

static uint8_t largest_code(const moe4_row_block *stored, int64_t first) {
    int64_t top = stored->first_row - stored->first_row % BLOCK;
    uint8_t largest = 0;
    for (int64_t row = top; row < top + BLOCK && largest < MOE4_E4M3_MAX; row++) {
        const uint8_t *codes = moe4_bank_weight_row(stored->bank, stored->expert, row) + first;
#pragma omp simd reduction(max : largest)
        for (int k = 0; k < BLOCK; k++) {
            uint8_t magnitude = codes[k] % MOE4_E4M3_SIGN;
            largest = magnitude > largest ? magnitude : largest;
        }
    }
    return largest;
}

static bool round_scales_up(const moe4_row_block *stored, moe4_peer_weights *weights) {
    const float least_largest = 1e-4f;
    int64_t columns = stored->bank->columns;
    uint8_t *codes = take_memory(stored, (size_t)(columns / BLOCK), weights);
    if (!codes)
        return false;
    moe4_weight_row row = moe4_open_weight_row(stored->bank, stored->expert, stored->first_row);
    for (int64_t first = 0; first < columns; first += BLOCK) {
        float old = moe4_weight_scale(&row, first);
        float largest = moe4_e4m3_to_f32(largest_code(stored, first)) * fabsf(old);
        float scale = moe4_power_of_two_above(fmaxf(largest, least_largest) * (1 / 448.0f));
        uint8_t magnitudes[CODES];
        for (int code = 0; code < MOE4_E4M3_SIGN; code++)
            magnitudes[code] =
                moe4_f32_to_e4m3(moe4_e4m3_to_f32((uint8_t)code) * fabsf(old) * (1 / scale));
        recode(stored, first, BLOCK, magnitudes, codes);
        ((float *)weights->memory)[first / BLOCK] = copysignf(scale, old);
    }
    return true;
}

static float rounded_to_f16(float value) {
    return moe4_f16_to_f32(moe4_f32_to_f16(value));
}

/* The loader dequantizes them in f16. */
static bool share_one_scale(const moe4_layer *layer, const moe4_row_block *stored,
                            moe4_peer_weights *weights) {
    uint8_t *codes = take_memory(stored, 0, weights), magnitudes[CODES];
    if (!codes)
        return false;
    float old = rounded_to_f16(weights->global_scale);
    float scale = fmaxf(layer->banks[MOE4_GATE].global_scales[stored->expert],
                        layer->banks[MOE4_UP].global_scales[stored->expert]);
    for (int code = 0; code < MOE4_E4M3_SIGN; code++)
        magnitudes[code] =
            moe4_f32_to_e4m3(rounded_to_f16(moe4_e4m3_to_f32((uint8_t)code) * old) * (1 / scale));
    recode(stored, 0, stored->bank->columns, magnitudes, codes);
    weights->global_scale = scale;
    return true;
}

bool moe4_peer_weights_open(const moe4_peer_call *call, moe4_projection projection,
                            const moe4_row_block *stored, moe4_peer_weights *weights) {
    *weights = (moe4_peer_weights){.block = *stored,
                                   .global_scale = stored->bank->global_scales[stored->expert]};
    switch (call->rules->weights) {
    case MOE4_WEIGHTS_AS_STORED:
        break;
    case MOE4_WEIGHTS_POWER_OF_TWO:
        return stored->bank->scale_dtype == MOE4_F8_E8M0 || round_scales_up(stored, weights);
    case MOE4_WEIGHTS_ONE_SCALE:
        return projection == MOE4_DOWN || !call->layer->has_gate ||
               share_one_scale(call->layer, stored, weights);
    }
    return true;
}

void moe4_peer_weights_close(moe4_peer_weights *weights) {
    free(weights->memory);
}
