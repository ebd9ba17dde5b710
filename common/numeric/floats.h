/* Elements of the float types in which scales and offsets are stored. They need no alignment. */
#ifndef MOE4_NUMERIC_FLOATS_H
#define MOE4_NUMERIC_FLOATS_H

#include "common/moe4.h"
#include "common/numeric/e4m3.h"
#include "common/numeric/f16.h"
#include "common/numeric/mxfp4.h"

/* The arrays of a stored matrix. */
typedef enum moe4_stored_part {
    MOE4_STORED_SCALES,
    MOE4_STORED_OFFSETS,
    MOE4_STORED_CODES,
    MOE4_STORED_FOLDED /* MXFP4 codes, as w4a8 must hold them in E4M3 */
} moe4_stored_part;

/* Any dtype but F32, BF16, F16, F8_E4M3 and F8_E8M0 gives NaN, which no layer takes as a scale. */
MOE4_INLINE float moe4_float_at(const void *elements, moe4_dtype dtype, int64_t index) {
    const uint8_t *bytes = (const uint8_t *)elements;
    uint32_t wide = MOE4_F32_NAN;
    uint16_t narrow = 0;
    if (dtype == MOE4_F8_E4M3)
        return moe4_e4m3_to_f32(bytes[index]);
    if (dtype == MOE4_F8_E8M0)
        return moe4_e8m0_to_f32(bytes[index]);
    if (dtype == MOE4_BF16 || dtype == MOE4_F16) {
        memcpy(&narrow, bytes + index * 2, sizeof narrow);
        return dtype == MOE4_BF16 ? moe4_bf16_to_f32(narrow) : moe4_f16_to_f32(narrow);
    }
    if (dtype == MOE4_F32)
        memcpy(&wide, bytes + index * 4, sizeof wide);
    return moe4_f32_from_bits(wide);
}

#endif
