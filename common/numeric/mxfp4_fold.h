/* MXFP4 weights on the FP8 tensor cores. A block's scale is folded into its codes, relative to the
 * row's top scale, which gives E4M3 operands and one factor for the whole row. */
#ifndef MOE4_NUMERIC_MXFP4_FOLD_H
#define MOE4_NUMERIC_MXFP4_FOLD_H

#include "common/numeric/e4m3.h"
#include "common/numeric/mxfp4.h"

#include <stdbool.h>

enum {
    MOE4_FOLD_HEADROOM = 6,  /* 6 * 2^6 is within 448 */
    MOE4_FOLD_ANY_CODE = 14, /* up to this drop, every code folds exactly */
    MOE4_FOLD_ONLY_ZERO = 18 /* and from this one, no other does */
};

MOE4_INLINE bool moe4_mxfp4_block_is_zero(const uint8_t *codes) {
    int magnitudes = 0;
    for (int i = 0; i < MOE4_MXFP4_BLOCK / 2; i++)
        magnitudes |= codes[i] & (MOE4_E2M1_MAX << 4 | MOE4_E2M1_MAX);
    return magnitudes == 0;
}

/* The largest scale byte among a row's blocks that are not all zeros, or 0. Tools give a block of
 * zeros any scale. */
MOE4_INLINE uint8_t moe4_mxfp4_top_scale(const uint8_t *codes, const uint8_t *scales,
                                         int64_t columns) {
    uint8_t top = 0;
    for (int64_t block = 0; block < columns / MOE4_MXFP4_BLOCK; block++)
        if (scales[block] > top && !moe4_mxfp4_block_is_zero(codes + block * MOE4_MXFP4_BLOCK / 2))
            top = scales[block];
    return top;
}

/* How many binades a block's scale is below the top one, from 0 to MOE4_FOLD_ONLY_ZERO. */
MOE4_INLINE int moe4_fold_drop(uint8_t top, uint8_t scale) {
    int drop = top - scale;
    return drop < 0 ? 0 : drop < MOE4_FOLD_ONLY_ZERO ? drop : MOE4_FOLD_ONLY_ZERO;
}

MOE4_INLINE float moe4_folded_value(uint8_t code, int drop) {
    return moe4_e2m1_to_f32(code) * moe4_e8m0_to_f32((uint8_t)(127 + MOE4_FOLD_HEADROOM - drop));
}

MOE4_INLINE uint8_t moe4_fold_code(uint8_t code, int drop) {
    return moe4_f32_to_e4m3(moe4_folded_value(code, drop));
}

/* A layer is refused unless all its codes do. */
MOE4_INLINE bool moe4_code_folds_exactly(uint8_t code, int drop) {
    return moe4_e4m3_to_f32(moe4_fold_code(code, drop)) == moe4_folded_value(code, drop);
}

/* 2^(top - 133), exactly: a weight is its folded code times this. */
MOE4_INLINE float moe4_folded_row_scale(uint8_t top) {
    return moe4_e8m0_to_f32(top) * (1.0f / (1 << MOE4_FOLD_HEADROOM));
}

#endif
