/* From stored weights to the units of packing.h. The host and the packing kernel both compile this,
 * and so give the same bytes. A packer writes all that rows r and r + 8 of a tile have in a unit.
 */
#ifndef MOE4_KERNELS_FORMATS_PACKERS_H
#define MOE4_KERNELS_FORMATS_PACKERS_H

#include "common/numeric/floats.h"
#include "kernels/formats/segment_packing.h"
#include "kernels/kernels.h"

/* The part of a stored row that lies in one unit. */
typedef struct moe4_unit_row {
    const moe4_stored_matrix *matrix;
    int64_t row, first_column;
    int steps;         /* how many runs of 16 columns hold weights; the others are padding */
    uint8_t top_scale; /* of the whole row, in w4a8 */
} moe4_unit_row;

/* Loads up to 8 bytes from any address. */
MOE4_INLINE uint64_t moe4_load_bytes(const uint8_t *from, int count) {
    uint64_t bytes = 0;
#ifdef __CUDA_ARCH__
    if (count == 8 && (uintptr_t)from % 8 == 0)
        return *(const uint64_t *)from;
    if (count == 4 && (uintptr_t)from % 4 == 0)
        return *(const uint32_t *)from;
#else
    if (count == 8 || count == 4) {
        memcpy(&bytes, from, 4);
        if (count == 8)
            memcpy(&bytes, from, 8);
        return bytes;
    }
#endif
    for (int i = 0; i < count; i++)
        bytes |= (uint64_t)from[i] << 8 * i;
    return bytes;
}

/* Stores four words to an address that is a multiple of 16. */
MOE4_INLINE void moe4_store_piece(void *to, const uint32_t *words) {
#ifdef __CUDA_ARCH__
    *(uint4 *)to = make_uint4(words[0], words[1], words[2], words[3]);
#else
    memcpy(to, words, 4 * sizeof *words);
#endif
}

/* The codes of `count` columns of a step from `first`, which fill at most 8 bytes. */
MOE4_INLINE uint64_t moe4_load_codes(const moe4_unit_row *at, int bits, int step, int first,
                                     int count) {
    if (step >= at->steps)
        return 0;
    const uint8_t *row = at->matrix->weights + at->row * at->matrix->weight_stride;
    int column = step * MOE4_TILE_DEPTH + first;
    return moe4_load_bytes(row + at->first_column / 8 * bits + column / 8 * bits +
                               column % 8 * bits / 8,
                           count * bits / 8);
}

/* `entries` is the matrix's scales or its offsets. */
MOE4_INLINE float moe4_load_scale(const moe4_unit_row *at, const uint8_t *entries, moe4_dtype dtype,
                                  int step) {
    if (!entries || step >= at->steps)
        return 0;
    uint32_t column = (uint32_t)at->first_column + (uint32_t)step * MOE4_TILE_DEPTH;
    return moe4_float_at(entries +
                             (at->row >> at->matrix->log2_scale_rows) * at->matrix->scale_stride,
                         dtype, column >> at->matrix->log2_scale_columns);
}

/* ---- FP4 ---- */

/* `codes` has each step's 16 codes, of rows r and r + 8. */
MOE4_INLINE void moe4_pack_fp4_codes(uint64_t (*codes)[MOE4_UNIT_STEPS],
                                     uint32_t (*lanes)[MOE4_UNIT_STEPS]) {
    uint32_t eights[4][MOE4_UNIT_STEPS]; /* [pair][step] */
    for (int pair = 0; pair < 4; pair++)
        for (int step = 0; step < MOE4_UNIT_STEPS; step++)
            eights[pair][step] = (uint32_t)(codes[pair % 2][step] >> pair / 2 * 32);
    for (int c = 0; c < 4; c++) {
        uint32_t words[MOE4_UNIT_STEPS];
        for (int step = 0; step < MOE4_UNIT_STEPS; step++)
            words[step] = moe4_pack_codes(eights[0][step] >> 8 * c, 0) |
                          moe4_pack_codes(eights[1][step] >> 8 * c, 1) |
                          moe4_pack_codes(eights[2][step] >> 8 * c, 2) |
                          moe4_pack_codes(eights[3][step] >> 8 * c, 3);
        moe4_store_piece(lanes[c], words);
    }
}

/* A scale's sign, or its being zero, moves into the codes. Zeroed codes keep their signs, which a
 * sum by lanes can see. */
MOE4_INLINE void moe4_pack_nvfp4(const moe4_unit_row *rows, int r, const moe4_packed *packed,
                                 void *to) {
    const uint64_t signs = 0x8888888888888888u;
    moe4_nvfp4_unit *unit = (moe4_nvfp4_unit *)to;
    uint64_t codes[2][MOE4_UNIT_STEPS];
    uint32_t scales[MOE4_UNIT_STEPS / 2] = {0, 0};
    for (int half = 0; half < 2; half++)
        for (int step = 0; step < MOE4_UNIT_STEPS; step++) {
            float scale =
                moe4_load_scale(&rows[half], rows[half].matrix->scales, MOE4_F8_E4M3, step);
            uint64_t stored = moe4_load_codes(&rows[half], 4, step, 0, MOE4_TILE_DEPTH);
            codes[half][step] =
                (scale == 0 ? stored & signs : stored) ^ (moe4_f32_sign(scale) ? signs : 0);
            scales[step / 2] |= moe4_pack_scale(scale, half, step);
        }
    moe4_pack_fp4_codes(codes, unit->codes + 4 * (size_t)r);
    unit->scales[r][0] = scales[0], unit->scales[r][1] = scales[1];
    (void)packed;
}

MOE4_INLINE void moe4_pack_mxfp4(const moe4_unit_row *rows, int r, const moe4_packed *packed,
                                 void *to) {
    moe4_mxfp4_unit *unit = (moe4_mxfp4_unit *)to;
    uint64_t codes[2][MOE4_UNIT_STEPS];
    uint32_t scales[MOE4_UNIT_STEPS / 2] = {0, 0};
    for (int half = 0; half < 2; half++)
        for (int step = 0; step < MOE4_UNIT_STEPS; step++) {
            float scale =
                moe4_load_scale(&rows[half], rows[half].matrix->scales, MOE4_F8_E8M0, step);
            codes[half][step] = moe4_load_codes(&rows[half], 4, step, 0, MOE4_TILE_DEPTH);
            scales[step / 2] |= moe4_f32_bits(scale) >> 16 << 16 * half;
        }
    moe4_pack_fp4_codes(codes, unit->codes + 4 * (size_t)r);
    unit->scales[r][0] = scales[0], unit->scales[r][1] = scales[1];
    (void)packed;
}

/* ---- bf16 ---- */

MOE4_INLINE void moe4_pack_bf16(const moe4_unit_row *rows, int r, const moe4_packed *packed,
                                void *to) {
    moe4_bf16_unit *unit = (moe4_bf16_unit *)to;
    for (int step = 0; step < MOE4_UNIT_STEPS; step++)
        for (int c = 0; c < 4; c += 2) {
            uint32_t lanes[2][4];
            for (int pair = 0; pair < 4; pair++) {
                uint64_t both = moe4_load_codes(&rows[pair % 2], 16, step, pair / 2 * 8 + 2 * c, 4);
                lanes[0][pair] = (uint32_t)both, lanes[1][pair] = (uint32_t)(both >> 32);
            }
            moe4_store_piece(unit->pairs[step][4 * r + c], lanes[0]);
            moe4_store_piece(unit->pairs[step][4 * r + c + 1], lanes[1]);
        }
    (void)packed;
}

/* ---- Affine ---- */

/* Packs the scale and the offset that `step` has into the entry for r. */
MOE4_INLINE void moe4_pack_affine_group(const moe4_unit_row *rows, int r, int step, void *entries) {
    for (int half = 0; half < 2; half++) {
        const moe4_stored_matrix *matrix = rows[half].matrix;
        float scale = moe4_load_scale(&rows[half], matrix->scales, matrix->scale_dtype, step);
        float offset = moe4_load_scale(&rows[half], matrix->offsets, matrix->scale_dtype, step);
        if (matrix->scale_dtype == MOE4_BF16) {
            ((moe4_bf16_group *)entries)[r].scales[half] = (uint16_t)(moe4_f32_bits(scale) >> 16);
            ((moe4_bf16_group *)entries)[r].offsets[half] = (uint16_t)(moe4_f32_bits(offset) >> 16);
        } else {
            ((moe4_f32_group *)entries)[r].scales[half] = scale;
            ((moe4_f32_group *)entries)[r].offsets[half] = offset;
        }
    }
}

/* Packs codes of any stored width, widened to `bits`. */
MOE4_INLINE void moe4_pack_affine(int bits, const moe4_unit_row *rows, int r, int unit_bytes,
                                  uint8_t *unit) {
    uint32_t words[4][8] = {{0}}; /* [c][the lane's word] */
    for (int step = 0; step < MOE4_UNIT_STEPS; step++)
        for (int pair = 0; pair < 4; pair++) {
            int stored = rows[pair % 2].matrix->bits;
            uint32_t mask = (1u << stored) - 1;
            uint64_t eight = moe4_load_codes(&rows[pair % 2], stored, step, pair / 2 * 8, 8);
            for (int c = 0; c < 4; c++, eight >>= 2 * stored) {
                uint32_t both = ((uint32_t)eight & mask) | ((uint32_t)(eight >> stored) & mask)
                                                               << 16;
                words[c][moe4_affine_word(bits, step, pair)] |= both
                                                                << moe4_affine_shift(bits, pair);
            }
        }
    for (int c = 0; c < 4; c++)
        for (int word = 0; word < bits; word += 4)
            moe4_store_piece(unit + (size_t)(word / 4 * 32 + 4 * r + c) * 16, &words[c][word]);
    int first_at = moe4_affine_code_bytes(bits);
    int last_at = unit_bytes - moe4_affine_group_bytes(rows->matrix->scale_dtype == MOE4_BF16);
    moe4_pack_affine_group(rows, r, 0, unit + first_at);
    if (last_at != first_at)
        moe4_pack_affine_group(rows, r, MOE4_UNIT_STEPS / 2, unit + last_at);
}

MOE4_INLINE void moe4_pack_affine4(const moe4_unit_row *rows, int r, const moe4_packed *packed,
                                   void *to) {
    moe4_pack_affine(4, rows, r, packed->unit_bytes, (uint8_t *)to);
}

MOE4_INLINE void moe4_pack_affine8(const moe4_unit_row *rows, int r, const moe4_packed *packed,
                                   void *to) {
    moe4_pack_affine(8, rows, r, packed->unit_bytes, (uint8_t *)to);
}

/* ---- E4M3 ---- */

MOE4_INLINE void moe4_pack_e4m3_codes(const moe4_unit_row *rows, int r, moe4_e4m3_codes *to) {
    for (int piece = 0; piece < MOE4_UNIT_STEPS / 2; piece++) {
        uint32_t words[4][4]; /* [c][word] */
        for (int word = 0; word < 4; word++) {
            uint64_t low = moe4_load_codes(&rows[0], 8, 2 * piece + word / 2, word % 2 * 8, 8);
            uint64_t high = moe4_load_codes(&rows[1], 8, 2 * piece + word / 2, word % 2 * 8, 8);
            for (int c = 0; c < 4; c++)
                words[c][word] = (uint16_t)(low >> 16 * c) | (uint32_t)(high >> 16 * c) << 16;
        }
        for (int c = 0; c < 4; c++)
            moe4_store_piece(to->words[piece][4 * r + c], words[c]);
    }
}

MOE4_INLINE void moe4_pack_fp8(const moe4_unit_row *rows, int r, const moe4_packed *packed,
                               void *to) {
    moe4_pack_e4m3_codes(rows, r, (moe4_e4m3_codes *)to);
    if (r > 0 && packed->unit_bytes == MOE4_FP8_BLOCKS_BYTES)
        return;
    for (int step = 0; step < (packed->unit_bytes == MOE4_FP8_ROWS_BYTES ? 1 : 3); step += 2)
        for (int half = 0; half < 2; half++) {
            const moe4_stored_matrix *matrix = rows[half].matrix;
            float *entry =
                (float *)((uint8_t *)to + moe4_fp8_entry_at(packed->unit_bytes, r, step));
            entry[half] = matrix->scales ? moe4_load_scale(&rows[half], matrix->scales,
                                                           matrix->scale_dtype, step)
                                         : 1;
        }
}

MOE4_INLINE void moe4_pack_mxfp8(const moe4_unit_row *rows, int r, const moe4_packed *packed,
                                 void *to) {
    moe4_mxfp8_unit *unit = (moe4_mxfp8_unit *)to;
    moe4_pack_e4m3_codes(rows, r, &unit->codes);
    for (int half = 0; half < 2; half++)
        for (int step = 0; step < MOE4_UNIT_STEPS; step += 2) {
            float scale =
                moe4_load_scale(&rows[half], rows[half].matrix->scales, MOE4_F8_E8M0, step);
            unit->scales[r][step / 2][half] = (uint8_t)(moe4_f32_bits(scale) >> 23);
        }
    (void)packed;
}

/* ---- Segments. One of their steps is two runs of 16 columns. ---- */

MOE4_INLINE void moe4_pack_w8a8(const moe4_unit_row *rows, int r, const moe4_packed *packed,
                                void *to) {
    moe4_w8a8_unit *unit = (moe4_w8a8_unit *)to;
    for (int half = 0; half < 2; half++)
        for (int run = 0; run < 2 * MOE4_UNIT_STEPS; run++) {
            uint64_t low = moe4_load_codes(&rows[half], 8, run, 0, 8);
            uint64_t high = moe4_load_codes(&rows[half], 8, run, 8, 8);
            const uint32_t words[] = {(uint32_t)low, (uint32_t)(low >> 32), (uint32_t)high,
                                      (uint32_t)(high >> 32)};
            moe4_store_piece(unit->codes[half][run][r], words);
        }
    if (r >= 2 && packed->unit_bytes == MOE4_W8A8_BLOCKS_BYTES)
        return;
    for (int half = 0; half < 2; half++) {
        const moe4_stored_matrix *matrix = rows[half].matrix;
        unit->scales[r][half] =
            matrix->scales ? moe4_load_scale(&rows[half], matrix->scales, matrix->scale_dtype, 0)
                           : 1;
    }
}

MOE4_INLINE const uint8_t *moe4_scales_of_row(const moe4_unit_row *at) {
    return at->matrix->scales + at->row * at->matrix->scale_stride;
}

MOE4_INLINE int moe4_load_drop(const moe4_unit_row *at, int step) {
    if (2 * step >= at->steps)
        return 0;
    return moe4_fold_drop(at->top_scale,
                          moe4_scales_of_row(at)[at->first_column / MOE4_MXFP4_BLOCK + step]);
}

MOE4_INLINE void moe4_pack_w4a8(const moe4_unit_row *rows, int r, const moe4_packed *packed,
                                void *to) {
    moe4_w4a8_unit *unit = (moe4_w4a8_unit *)to;
    for (int piece = 0; piece < MOE4_UNIT_STEPS / 2; piece++) {
        uint32_t words[4][4]; /* [c][word] */
        for (int word = 0; word < 4; word++) {
            int run = 4 * piece + word / 2 * 2;
            uint64_t low = moe4_load_codes(&rows[word % 2], 4, run, 0, MOE4_TILE_DEPTH);
            uint64_t high = moe4_load_codes(&rows[word % 2], 4, run + 1, 0, MOE4_TILE_DEPTH);
            for (int c = 0; c < 4; c++)
                words[c][word] = moe4_pack_w4a8_codes((uint16_t)(low >> 16 * c) |
                                                      (uint32_t)(high >> 16 * c) << 16);
        }
        for (int c = 0; c < 4; c++)
            moe4_store_piece(unit->codes[piece][4 * r + c], words[c]);
    }
    for (int half = 0; half < 2; half++) {
        uint32_t drops = moe4_pack_top_scale(rows[half].top_scale);
        for (int step = 0; step < MOE4_UNIT_STEPS; step++)
            drops |= (uint32_t)moe4_load_drop(&rows[half], step) << (8 * step + 3);
        unit->drops[r][half] = drops;
    }
    (void)packed;
}

/* ---- Any codec ---- */

/* Gives a row that is at no unit yet. */
MOE4_INLINE moe4_unit_row moe4_find_row(const moe4_pack_params *params, int tile, int r, int half) {
    moe4_unit_row at = {&params->halves[half], moe4_stored_row(params->gated, tile, r, half), 0, 0,
                        0};
    if (params->packed.codec == MOE4_CODEC_W4A8 && at.row < params->packed.rows >> params->gated)
        at.top_scale = moe4_mxfp4_top_scale(at.matrix->weights + at.row * at.matrix->weight_stride,
                                            moe4_scales_of_row(&at), params->packed.columns);
    return at;
}

MOE4_INLINE void moe4_move_to_unit(const moe4_pack_params *params, moe4_unit_row *at, int unit) {
    int unit_columns = moe4_unit_columns(params->packed.codec);
    int left = params->packed.columns - unit * unit_columns;
    at->first_column = (int64_t)unit * unit_columns;
    if (at->row < params->packed.rows >> params->gated)
        at->steps = (left < unit_columns ? left : unit_columns) / MOE4_TILE_DEPTH;
}

/* `rows` are r and r + 8, and are left at the unit. `tile` counts through the expert, and `panel`
 * is where the tile's panel begins. */
MOE4_INLINE void moe4_pack_unit_rows(const moe4_pack_params *params, moe4_unit_row *rows, int tile,
                                     int r, int unit, uint8_t *panel) {
    moe4_move_to_unit(params, &rows[0], unit);
    moe4_move_to_unit(params, &rows[1], unit);
    uint8_t *to = panel + (size_t)(unit * MOE4_PANEL_TILES + tile % MOE4_PANEL_TILES) *
                              (size_t)params->packed.unit_bytes;
#define MOE4_PACK_CASE(codec, name, decoder, packer)                                               \
    case MOE4_CODEC_##codec:                                                                       \
        packer(rows, r, &params->packed, to);                                                      \
        break;
    switch (params->packed.codec) {
        MOE4_CODECS(MOE4_PACK_CASE) /* NOLINT(bugprone-branch-clone): codecs may share a packer */
    case MOE4_CODEC_COUNT:
        break;
    }
}

#endif
