/* The GPU's private packing of a projection, which both schedules read. It is never stored.
 *
 * A tile is 16 rows, the A operand of one tensor-core instruction. In the packing of gate and up
 * it holds 8 rows of gate and then the same 8 rows of up. A unit is a tile by 64 columns, or 4
 * steps, laid out so that each lane loads its own fragments. A panel is 8 tiles. Memory runs
 * [expert][panel][unit][tile], so that a CTA reads one contiguous stream. Padding is
 * zero bytes, which every format decodes to zeros.
 *
 * In a step, lane 4 * r + c holds four pairs of columns:
 *
 *     pair 0: row r, columns 2c and 2c + 1         pair 2: row r, columns 2c + 8 and 2c + 9
 *     pair 1: row r + 8, the same columns          pair 3: row r + 8, the same columns
 *
 * That is the instruction's own order, so no column moves and the chain is the oracle's. */
#ifndef MOE4_KERNELS_FORMATS_PACKING_H
#define MOE4_KERNELS_FORMATS_PACKING_H

#include "common/numeric/bits.h"

enum {
    MOE4_TILE_ROWS = 16,
    MOE4_TILE_DEPTH = 16, /* the columns of one step */
    MOE4_UNIT_STEPS = 4,
    MOE4_UNIT_COLUMNS = MOE4_UNIT_STEPS * MOE4_TILE_DEPTH,
    MOE4_PANEL_TILES = 8,
    MOE4_PANEL_ROWS = MOE4_PANEL_TILES * MOE4_TILE_ROWS
};

/* The row of its bank that is row r + 8 * half of a tile. It may be past the bank's last. */
MOE4_INLINE int moe4_stored_row(int gated, int tile, int r, int half) {
    return gated ? 8 * tile + r : MOE4_TILE_ROWS * tile + 8 * half + r;
}

typedef struct moe4_bf16_unit {
    uint32_t pairs[MOE4_UNIT_STEPS][32][4]; /* [step][lane][pair] */
} moe4_bf16_unit;

/* Scales here have no sign and no zero: packing flips or zeroes the block's codes instead. */
typedef struct moe4_nvfp4_unit {
    uint32_t codes[32][MOE4_UNIT_STEPS];     /* [lane][step] */
    uint32_t scales[8][MOE4_UNIT_STEPS / 2]; /* [r][step / 2], for rows r and r + 8 */
} moe4_nvfp4_unit;

/* The codes are as in NVFP4's unit. A scale is the bf16 that its E8M0 byte stands for. */
typedef struct moe4_mxfp4_unit {
    uint32_t codes[32][MOE4_UNIT_STEPS];
    uint32_t scales[8][MOE4_UNIT_STEPS / 2]; /* row r in the low half, r + 8 in the high */
} moe4_mxfp4_unit;

/* An affine unit is its codes and then one group, or two if a group has 32 columns. A code takes 4
 * bits, or 8 if it has more than 4: in 16-byte pieces [bits / 4][lane], a lane's 16 pairs in order,
 * with each pair's codes 16 bits apart. A group is an entry for each r. */
typedef struct moe4_bf16_group {
    uint16_t scales[2], offsets[2]; /* of rows r and r + 8 */
} moe4_bf16_group;

typedef struct moe4_f32_group { /* also for f16 */
    float scales[2], offsets[2];
} moe4_f32_group;

MOE4_INLINE int moe4_affine_group_bytes(int is_bf16) {
    return 8 * (int)(is_bf16 ? sizeof(moe4_bf16_group) : sizeof(moe4_f32_group));
}

MOE4_INLINE int moe4_affine_code_bytes(int bits) {
    return MOE4_TILE_ROWS * MOE4_UNIT_COLUMNS * bits / 8;
}

/* Which of a lane's words holds a pair. The next function gives its first code's shift there. */
MOE4_INLINE int moe4_affine_word(int bits, int step, int pair) {
    return (4 * step + pair) * bits / 16;
}

MOE4_INLINE int moe4_affine_shift(int bits, int pair) {
    return pair * bits % 16;
}

/* E4M3 codes. A word has a pair of row r in its low half, and that of row r + 8 in its high one. */
typedef struct moe4_e4m3_codes {
    uint32_t words[MOE4_UNIT_STEPS / 2][32][4]; /* [step / 2][lane][step % 2 * 2 + pair / 2] */
} moe4_e4m3_codes;

typedef struct moe4_mxfp8_unit {
    moe4_e4m3_codes codes;
    uint8_t scales[8][2][2]; /* [r][step / 2][half] */
} moe4_mxfp8_unit;

/* An FP8 unit is its codes and then entries of two f32 scales, of rows r and r + 8. Its size tells
 * how they are laid out. */
enum {
    MOE4_FP8_ENTRY_BYTES = 2 * sizeof(float),
    MOE4_FP8_BLOCKS_BYTES = sizeof(moe4_e4m3_codes) + 2L * MOE4_FP8_ENTRY_BYTES, /* [step / 2] */
    MOE4_FP8_ROWS_BYTES = sizeof(moe4_e4m3_codes) + 8L * MOE4_FP8_ENTRY_BYTES,   /* [r] */
    MOE4_FP8_GROUPS_BYTES = sizeof(moe4_e4m3_codes) + 16L * MOE4_FP8_ENTRY_BYTES /* [step / 2][r] */
};

/* Where the entry for r and a step lies in an FP8 unit. */
MOE4_INLINE int moe4_fp8_entry_at(int unit_bytes, int r, int step) {
    int entries = unit_bytes == MOE4_FP8_BLOCKS_BYTES ? 1 : 8;
    int first =
        step < 2 ? (int)sizeof(moe4_e4m3_codes) : unit_bytes - entries * MOE4_FP8_ENTRY_BYTES;
    return first + (r & (entries - 1)) * MOE4_FP8_ENTRY_BYTES;
}

MOE4_INLINE uint32_t moe4_rotate_right(uint32_t word, int bits) {
    return word >> bits | word << (-bits & 31);
}

/* One pair of a word of codes, as two bf16 worth the code times 2^-126: the sign at bit 15, and
 * the exponent and mantissa at bits 8 to 6. Three rotations of that mask are disjoint. The fourth
 * pair has the bits left over, and one multiplication makes its three shifts without a carry. */
MOE4_INLINE uint32_t moe4_unpack_codes(uint32_t word, int pair) {
    const uint32_t fields = 0x81c081c0u, left_over = 0x001b001bu;
    if (pair < 3)
        return moe4_rotate_right(word, 3 * pair) & fields;
    return (word & left_over) * (1u << 2 | 1u << 7 | 1u << 12) & fields;
}

/* The inverse of moe4_unpack_codes: the bits that the two codes in the low byte set in the word. */
MOE4_INLINE uint32_t moe4_pack_codes(uint32_t codes, int pair) {
    uint32_t both = (codes & 0xfu) | (codes & 0xf0u) << 12;
    uint32_t sign = both & 0x00080008u;
    if (pair < 3)
        return moe4_rotate_right(sign << 12 | (both & 0x00070007u) << 6, -3 * pair & 31);
    return sign | (both & 0x00010001u) << 4 | (both & 0x00060006u) >> 1;
}

/* A step's two scales as bf16 worth the scale times 2^119, row r in the low half. Times a code
 * that is the operand, code * scale * 2^-7. Such a bf16 has 8 bits that vary, even where the E4M3
 * was subnormal. */
MOE4_INLINE uint32_t moe4_unpack_scales(uint32_t word, int step) {
    uint32_t pair = moe4_rotate_right(word, step % 2 * 8);
#ifdef __CUDA_ARCH__ /* the same in one instruction, where the compiler would take two */
    asm("lop3.b32 %0, %0, 0x0ff00ff0, 0x70007000, 0xea;" : "+r"(pair));
    return pair;
#else
    return (pair & 0x0ff00ff0u) | 0x70007000u;
#endif
}

/* The inverse of moe4_unpack_scales, for the finite scale of row r + 8 * half. */
MOE4_INLINE uint32_t moe4_pack_scale(float scale, int half, int step) {
    uint32_t varying = moe4_f32_bits(scale * 0x1p119f) >> 16 & 0x0ff0u;
    return moe4_rotate_right(varying << 16 * half, step % 2 * 24);
}

#endif
