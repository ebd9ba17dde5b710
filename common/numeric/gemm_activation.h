/* What a grouped GEMM makes of an f32 sum before it rounds it. */
#ifndef MOE4_NUMERIC_GEMM_ACTIVATION_H
#define MOE4_NUMERIC_GEMM_ACTIVATION_H

#include "common/numeric/activation.h"

MOE4_INLINE float moe4_gemm_activate(moe4_gemm_activation activation, float sum) {
    if (activation == MOE4_GEMM_IDENTITY)
        return sum;
    return activation == MOE4_GEMM_SILU ? moe4_silu(sum) : moe4_gelu_tanh(sum);
}

#endif
