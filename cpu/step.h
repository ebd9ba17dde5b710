/* The tensor core's accumulation step, in integers: the definition that every chain rests on. */
#ifndef MOE4_CPU_STEP_H
#define MOE4_CPU_STEP_H

#include "common/tables/operators.h"
#include "common/tables/variants.h"
#include "cpu/fp4_block.h"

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

enum { MOE4_FP4_STEP_BLOCKS = 4, MOE4_FP4_KEPT_BITS = 35 };

/* The step of Blackwell's FP4 unit, which ignores a scale's sign. It has MOE4_FP4_STEP_BLOCKS
 * blocks, of which those past `blocks` are zeros. */
uint32_t moe4_fp4_step(const moe4_fp4_block *a, const moe4_fp4_block *b, int blocks, uint32_t c);

#endif
