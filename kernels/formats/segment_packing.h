/* The units of the codecs whose operands are E4M3. Tiles and panels are as in packing.h, but a unit
 * is a whole segment: 4 steps of 32 columns. In a step, lane 4 * r + c holds four words of codes:
 *
 *     word 0: row r, columns 4c to 4c + 3         word 2: row r, columns 4c + 16 to 4c + 19
 *     word 1: row r + 8, the same columns         word 3: row r + 8, the same columns */
#ifndef MOE4_KERNELS_FORMATS_SEGMENT_PACKING_H
#define MOE4_KERNELS_FORMATS_SEGMENT_PACKING_H

#include "common/numeric/e4m3_quantize.h"
#include "common/numeric/mxfp4_fold.h"
#include "kernels/formats/codecs.h"
#include "kernels/formats/packing.h"

MOE4_INLINE int moe4_unit_columns(moe4_codec codec) {
    return (int)codec < MOE4_BF16_CODEC_COUNT ? (int)MOE4_UNIT_COLUMNS : (int)MOE4_SEGMENT_COLUMNS;
}

/* The codes are in wgmma's core matrices of 8 rows by 16 bytes, so that it can read them in place.
 * Where 32 rows share their scales, the unit ends after two entries, of which one is padding. */
typedef struct moe4_w8a8_unit {
    uint8_t codes[2][2 * MOE4_UNIT_STEPS][8][16]; /* [half][column / 16][r][column % 16] */
    float scales[8][2];                           /* [r][half] */
} moe4_w8a8_unit;

enum {
    MOE4_W8A8_BLOCK_ROWS = 2 * MOE4_TILE_ROWS,
    MOE4_W8A8_BLOCKS_BYTES = sizeof(moe4_w8a8_unit) - 6 * sizeof(float[2])
};

/* A word of codes has the eight that a lane takes from one row in a step: their magnitudes in
 * order, and the signs where two masks find them. A word of drops has a byte for each step. */
typedef struct moe4_w4a8_unit {
    uint32_t codes[MOE4_UNIT_STEPS / 2][32][4]; /* [step / 2][lane][step % 2 * 2 + half] */
    uint32_t drops[8][2];                       /* [r][half] */
} moe4_w4a8_unit;

#define MOE4_W4A8_MAGNITUDES 0x77777777u
#define MOE4_W4A8_SIGNS 0x80808080u /* of the first four codes; the others' are 4 bits lower */
#define MOE4_W4A8_DROPS 0xf8f8f8f8u /* so a byte is the offset of its drop's 8 folded codes */

/* From eight codes as they are stored. */
MOE4_INLINE uint32_t moe4_pack_w4a8_codes(uint32_t codes) {
    uint32_t word = codes & MOE4_W4A8_MAGNITUDES;
    for (int i = 0; i < 8; i++)
        word |= (codes >> (4 * i + 3) & 1) << (i % 4 * 8 + 7 - i / 4 * 4);
    return word;
}

/* The row's top scale rides in the bits that the drops leave, so no epilogue has to load it. */
MOE4_INLINE uint32_t moe4_pack_top_scale(uint32_t top) {
    return (top & 7) | (top >> 3 & 7) << 8 | top >> 6 << 16;
}

MOE4_INLINE uint8_t moe4_unpack_top_scale(uint32_t drops) {
    return (uint8_t)((drops & 7) | (drops >> 8 & 7) << 3 | (drops >> 16 & 3) << 6);
}

#endif
