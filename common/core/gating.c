#include "common/core/gating.h"

#include "common/base/check.h"
#include "common/tables/variants.h"

#include <float.h>

#define GPT_OSS_ALPHA 1.702f

/* 0 is always taken, as the default. */
static moe4_status check_constant(moe4_activation activation, const char *name, float value,
                                  bool is_read, float least, float most) {
    if (value == 0)
        return MOE4_OK;
    if (!is_read)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s is %g, but activation %s has no such constant",
                         name, (double)value, moe4_activation_names[activation]);
    if (!(value >= least && value <= most))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s is %g, but must be from %g to %g", name,
                         (double)value, (double)least, (double)most);
    return MOE4_OK;
}

moe4_status moe4_check_activation(const moe4_layer_desc *desc) {
    moe4_activation activation = desc->activation;
    MOE4_TRY(moe4_check_range("activation", activation, 0, MOE4_ACTIVATION_COUNT - 1));
    bool needs_gate = moe4_activation_needs_gate(activation);
    if (!desc->gate && needs_gate)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "gate is NULL, but activation %s needs one",
                         moe4_activation_names[activation]);
    if (isnan(desc->activation_limit) || desc->activation_limit < 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "activation_limit is %g, but must be 0 or more",
                         (double)desc->activation_limit);
    if (activation == MOE4_ACTIVATION_SOFT_CAPPED_SILU) /* which needs a finite inverse */
        MOE4_TRY(check_constant(activation, "activation_limit", desc->activation_limit, true,
                                FLT_MIN, INFINITY));
    MOE4_TRY(check_constant(activation, "activation_up_limit", desc->activation_up_limit,
                            needs_gate, FLT_MIN, INFINITY));
    MOE4_TRY(check_constant(activation, "activation_alpha", desc->activation_alpha, needs_gate,
                            0x1p-10f, 0x1p10f));
    return check_constant(activation, "activation_offset", desc->activation_offset,
                          activation == MOE4_ACTIVATION_CLAMPED_SWIGLU, -FLT_MAX, FLT_MAX);
}

static float or_default(float given, float usual) {
    return given != 0 ? given : usual;
}

moe4_constants moe4_constants_of(moe4_activation activation, moe4_constants given) {
    bool is_gpt_oss = activation == MOE4_ACTIVATION_CLAMPED_SWIGLU;
    bool has_no_default = moe4_activation_needs_gate(activation) && !is_gpt_oss;
    float limit =
        or_default(given.limit, has_no_default ? INFINITY : MOE4_DEFAULT_ACTIVATION_LIMIT);
    /* Adding -0 changes nothing, not even a zero's sign. */
    return (moe4_constants){.limit = limit,
                            .up_limit = or_default(given.up_limit, limit),
                            .alpha = or_default(given.alpha, is_gpt_oss ? GPT_OSS_ALPHA : 1),
                            .offset = is_gpt_oss ? or_default(given.offset, 1) : -0.0f};
}

/* gpt-oss's slope is a literal, since an operator's call may come in any rounding mode. */
static float slope_of(float alpha) {
    return alpha == GPT_OSS_ALPHA ? -0x1.3a4cbep+1f : alpha * -0x1.715476p+0f;
}

moe4_gating moe4_gating_of(moe4_activation activation, moe4_constants given) {
    moe4_constants constants = moe4_constants_of(activation, given);
    moe4_gating gating = {.activation = activation,
                          .slope = slope_of(constants.alpha),
                          .limit = constants.limit,
                          .up_limit = constants.up_limit,
                          .late_limit = INFINITY,
                          .offset = constants.offset};
    if (activation == MOE4_ACTIVATION_SILU_THEN_CLAMP) {
        gating.limit = INFINITY;
        gating.late_limit = constants.limit;
    } else if (activation == MOE4_ACTIVATION_SOFT_CAPPED_SILU) {
        gating.limit *= MOE4_TANH_END;
        gating.up_limit *= MOE4_TANH_END;
        gating.inverse = MOE4_TANH_SCALE / constants.limit;
        gating.up_inverse = MOE4_TANH_SCALE / constants.up_limit;
        gating.least_g = 112 / gating.slope;
        gating.most_g = -gating.least_g;
    }
    return gating;
}

moe4_gating moe4_gating_of_call(const moe4_call *call) {
    return moe4_gating_of((moe4_activation)moe4_int_setting(call, MOE4_SETTING_ACTIVATION),
                          (moe4_constants){.limit = moe4_real_setting(call, MOE4_SETTING_LIMIT)});
}
