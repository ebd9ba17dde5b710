/* y = bf16(sum), where sum starts at +0 and takes sum = fmaf(weight, d, sum) in slot order. */
#ifndef MOE4_CPU_COMBINE_H
#define MOE4_CPU_COMBINE_H

#include "common/moe4.h"

/* `args` are checked, and hold `experts` ids from `first_expert` up. */
void moe4_combine_ref(const moe4_combine_args *args, int32_t first_expert, int threads);

#endif
