/* The tensor core's accumulation step, in integers: the definition that every chain rests on. */
#ifndef MOE4_CPU_STEP_H
#define MOE4_CPU_STEP_H

#include "common/tables/operators.h"
#include "common/tables/variants.h"

/* c + a[0] * b[0] + ... over step->products products. `dtype`, that of a and b, is MOE4_BF16,
 * MOE4_F16 or MOE4_F8_E4M3; c and the result are the bits of an f32. */
uint32_t moe4_step(const moe4_step_row *step, moe4_dtype dtype, const void *a, const void *b,
                   uint32_t c);

static inline int moe4_instruction_depth(moe4_dtype dtype) {
    return dtype == MOE4_F8_E4M3 ? MOE4_STEP_E4M3_DEPTH : MOE4_STEP_DEPTH;
}

static inline const moe4_step_row *moe4_step_for(const moe4_profile_row *profile,
                                                 moe4_dtype dtype) {
    return dtype == MOE4_F8_E4M3 ? &profile->step8 : &profile->step16;
}

/* One matrix instruction: moe4_instruction_depth products, in as many steps as that takes. */
uint32_t moe4_instruction(const moe4_step_row *step, moe4_dtype dtype, const void *a, const void *b,
                          uint32_t c);

#endif
