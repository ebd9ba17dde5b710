/* The names of a spec and of its kinds. Goldens are found by them, so none may change. */
#include "golden/cases/spec.h"

#include "common/tables/names.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

const char *const moe4_route_kind_names[MOE4_ROUTE_KIND_COUNT] = {
    [MOE4_ROUTES_UNIFORM] = "uniform",     [MOE4_ROUTES_SKEWED] = "skewed",
    [MOE4_ROUTES_EMPTY] = "empty_experts", [MOE4_ROUTES_ONE_EXPERT] = "one_expert",
    [MOE4_ROUTES_SKIPPED] = "skipped",     [MOE4_ROUTES_REPEATED] = "repeated",
};

const char *const moe4_value_kind_names[MOE4_VALUE_KIND_COUNT] = {
    [MOE4_VALUES_ORDINARY] = "ordinary",
    [MOE4_VALUES_SCALES] = "scales",
    [MOE4_VALUES_TIES] = "ties",
    [MOE4_VALUES_CANCELLATION] = "cancellation",
    [MOE4_VALUES_SUBNORMAL_INPUTS] = "subnormal_inputs",
    [MOE4_VALUES_UNDERFLOW] = "underflow",
    [MOE4_VALUES_OVERFLOW] = "overflow",
    [MOE4_VALUES_SPECIALS] = "specials",
    [MOE4_VALUES_SIGNED_ZEROS] = "signed_zeros",
    [MOE4_VALUES_ANY_BITS] = "any_bits",
    [MOE4_VALUES_EVERY_GATE] = "every_gate",
    [MOE4_VALUES_WIDE] = "wide",
    [MOE4_VALUES_ZERO_TIMES_HUGE] = "zero_times_huge",
};

const char *const moe4_input_scale_kind_names[MOE4_INPUT_SCALE_KIND_COUNT] = {
    [MOE4_INPUT_SCALES_EQUAL] = "equal",          [MOE4_INPUT_SCALES_DISTINCT] = "distinct",
    [MOE4_INPUT_SCALES_POWERS] = "powers_of_two", [MOE4_INPUT_SCALES_SATURATING] = "saturating",
    [MOE4_INPUT_SCALES_VANISHING] = "vanishing",  [MOE4_INPUT_SCALES_COMMON] = "common",
};

const char *const moe4_fp8_scale_kind_names[MOE4_FP8_SCALE_KIND_COUNT] = {
    "blocks", "e8m0_blocks", "groups", "rows", "tensor"};

const char *const moe4_router_kind_names[MOE4_ROUTER_KIND_COUNT] = {
    [MOE4_ROUTER_SOFTMAX] = "softmax",
    [MOE4_ROUTER_SOFTMAX_NORMALIZED] = "softmax_normalized",
    [MOE4_ROUTER_TOP_SOFTMAX] = "top_softmax",
    [MOE4_ROUTER_SIGMOID] = "sigmoid",
    [MOE4_ROUTER_SIGMOID_BIASED] = "sigmoid_biased",
    [MOE4_ROUTER_SIGMOID_GROUPED] = "sigmoid_grouped",
    [MOE4_ROUTER_RMS_SOFTMAX] = "rms_softmax",
    [MOE4_ROUTER_SQRT_SOFTPLUS] = "sqrt_softplus",
    [MOE4_ROUTER_TOKEN_TABLE] = "token_table",
    [MOE4_ROUTER_SOFTMAX_BIASED] = "softmax_biased",
    [MOE4_ROUTER_SOFTMAX_BEST_GROUPS] = "softmax_best_groups",
    [MOE4_ROUTER_SOFTMAX_CAPPED] = "softmax_capped",
    [MOE4_ROUTER_SIGMOID_LOGIT_BIASED] = "sigmoid_logit_biased",
};

const char *const moe4_shared_kind_names[MOE4_SHARED_KIND_COUNT] = {[MOE4_SHARED_NONE] = "none",
                                                                    [MOE4_SHARED_PLAIN] = "plain",
                                                                    [MOE4_SHARED_GATED] = "gated",
                                                                    [MOE4_SHARED_ALIKE] = "alike",
                                                                    [MOE4_SHARED_ALIKE_GATED] =
                                                                        "alike_gated"};

const char *const moe4_scale_dtype_names[MOE4_SCALE_DTYPE_COUNT] = {
    [MOE4_BF16] = "bf16", [MOE4_F16] = "f16", [MOE4_F32] = "f32"};

const moe4_dim_row moe4_dim_rows[MOE4_DIM_COUNT] = {
    [MOE4_DIM_TOKENS] = {"tokens", 'T'},
    [MOE4_DIM_TOP_K] = {"top_k", 'k'},
    [MOE4_DIM_EXPERTS] = {"experts", 'E'},
    [MOE4_DIM_HIDDEN] = {"hidden", 'H'},
    [MOE4_DIM_INTERMEDIATE] = {"intermediate", 'I'},
};

moe4_status moe4_find_route_kind(const char *name, moe4_route_kind *kind) {
    int index = 0;
    MOE4_TRY(MOE4_FIND_ROW("kind of routes", name, moe4_route_kind_names, &index));
    *kind = (moe4_route_kind)index;
    return MOE4_OK;
}

moe4_status moe4_find_value_kind(const char *name, moe4_value_kind *kind) {
    int index = 0;
    MOE4_TRY(MOE4_FIND_ROW("kind of values", name, moe4_value_kind_names, &index));
    *kind = (moe4_value_kind)index;
    return MOE4_OK;
}

moe4_status moe4_find_fp8_scale_kind(const char *name, moe4_fp8_scale_kind *kind) {
    int index = 0;
    MOE4_TRY(MOE4_FIND_ROW("kind of FP8 scales", name, moe4_fp8_scale_kind_names, &index));
    *kind = (moe4_fp8_scale_kind)index;
    return MOE4_OK;
}

moe4_status moe4_find_input_scaling(const char *name, moe4_input_scaling *scaling) {
    int index = 0;
    MOE4_TRY(MOE4_FIND_ROW("input scaling", name, moe4_input_scaling_names, &index));
    *scaling = (moe4_input_scaling)index;
    return MOE4_OK;
}

void moe4_append_to_name(char name[MOE4_SPEC_NAME_SIZE], const char *format, ...) {
    size_t used = strlen(name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name + used, MOE4_SPEC_NAME_SIZE - used, format, arguments);
    va_end(arguments);
}

void moe4_append_setting(char name[MOE4_SPEC_NAME_SIZE], moe4_op op, moe4_setting setting,
                         double value) {
    bool is_dtype = setting == MOE4_SETTING_DTYPE || setting == MOE4_SETTING_WEIGHTS_DTYPE;
    const char *label = moe4_operators[op]->settings[setting].name;
    if (is_dtype && value >= 0 && value < MOE4_SCALE_DTYPE_COUNT)
        moe4_append_to_name(name, "%s%s", setting == MOE4_SETTING_DTYPE ? "" : "weights_",
                            moe4_scale_dtype_names[(int)value]);
    else
        moe4_append_to_name(name, "%s%g", label, value);
}

static void append_formats(char *name, const moe4_case_spec *spec) {
    moe4_append_to_name(name, "/");
    if (spec->gate == MOE4_GATE_OWN_FORMAT)
        moe4_append_to_name(name, "%s+", moe4_formats[spec->gate_format].name);
    if (!moe4_op_takes(spec->op, MOE4_TAKES_LINEAR))
        moe4_append_to_name(name, "%s+", moe4_formats[spec->gate_up_format].name);
    moe4_append_to_name(name, "%s", moe4_formats[spec->down_format].name);
    if (moe4_spec_chooses_scales(spec))
        moe4_append_to_name(name, "/g%d,%s", moe4_spec_group_size(spec),
                            moe4_scale_dtype_names[spec->scale_dtype]);
    if (moe4_spec_has_format(spec, MOE4_FORMAT_FP8))
        moe4_append_to_name(name, ",%s", moe4_fp8_scale_kind_names[spec->fp8_scales]);
    if (spec->mixes_fp8_scales)
        moe4_append_to_name(name, ",mixed");
}

static void append_block(char *name, const moe4_block_spec *block) {
    moe4_append_to_name(name, "/%s,%s", moe4_router_kind_names[block->router],
                        moe4_formats[block->format].name);
    if (block->shared != MOE4_SHARED_NONE)
        moe4_append_to_name(name, ",%s_shared", moe4_shared_kind_names[block->shared]);
    if (block->latent)
        moe4_append_to_name(name, ",latent");
    for (int norm = 0; norm < MOE4_NORM_COUNT; norm++)
        if (block->norms >> norm & 1)
            moe4_append_to_name(name, ",%s", moe4_norm_names[norm]);
}

static void append_constant(char *name, const char *label, float value) {
    if (value != 0)
        moe4_append_to_name(name, "/%s%g", label, (double)value);
}

static void append_layer(char *name, const moe4_case_spec *spec) {
    bool is_linear = moe4_op_takes(spec->op, MOE4_TAKES_LINEAR);
    if (!is_linear)
        moe4_append_to_name(name, "/%s", moe4_spec_variant(spec)->name);
    append_formats(name, spec);
    if (!is_linear)
        moe4_append_to_name(name, "/%s", moe4_activation_names[spec->activation]);
    append_constant(name, "limit", spec->constants.limit);
    append_constant(name, "up_limit", spec->constants.up_limit);
    append_constant(name, "alpha", spec->constants.alpha);
    append_constant(name, "offset", spec->constants.offset);
    moe4_append_to_name(name, "%s%s%s%s", spec->gate == MOE4_GATE_NONE ? "/no_gate" : "",
                        spec->bias ? "/bias" : "", spec->strided ? "/strided" : "",
                        spec->weights_scale_input ? "/weights_scale_input" : "");
    if (moe4_spec_has_e4m3_inputs(spec))
        moe4_append_to_name(name, "/%s+%s", moe4_input_scaling_names[spec->input_scaling],
                            moe4_input_scaling_names[spec->down_scaling]);
    if (moe4_spec_reads_input_scales(spec))
        moe4_append_to_name(name, "/%s_scales", moe4_input_scale_kind_names[spec->input_scales]);
    if (spec->first_expert)
        moe4_append_to_name(name, "/first_expert%d", spec->first_expert);
    if (moe4_op_takes(spec->op, MOE4_TAKES_ROUTER))
        append_block(name, &spec->block);
}

static void append_call(char *name, const moe4_case_spec *spec) {
    const moe4_operator *op = moe4_operators[spec->op];
    const char *separator = "/";
    for (moe4_setting setting = 0; setting < MOE4_SETTING_COUNT; setting++) {
        if (moe4_spec_uses_setting(spec, setting)) {
            moe4_append_to_name(name, "%s", separator);
            moe4_append_setting(name, spec->op, setting, spec->settings[setting]);
            separator = ",";
        }
    }
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (spec->optional_inputs >> i & 1)
            moe4_append_to_name(name, "/%s", op->operands[i].name);
    separator = "/";
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++) {
        if (moe4_op_takes_dim(spec->op, dim)) {
            moe4_append_to_name(name, "%s%c%" PRId64, separator, moe4_dim_rows[dim].letter,
                                moe4_spec_dim(spec, dim));
            separator = ",";
        }
    }
}

void moe4_spec_name(const moe4_case_spec *spec, char name[MOE4_SPEC_NAME_SIZE]) {
    const moe4_case_spec settled = moe4_spec_settled(spec);
    snprintf(name, MOE4_SPEC_NAME_SIZE, "%s", moe4_operators[spec->op]->name);
    if (moe4_operators[spec->op]->takes_layer)
        append_layer(name, &settled);
    append_call(name, &settled);
    if (spec->first_token)
        moe4_append_to_name(name, "/first_token%" PRId64, spec->first_token);
    if (spec->fixture)
        moe4_append_to_name(name, "/fixture");
    if (moe4_op_takes_routes(spec->op))
        moe4_append_to_name(name, "/%s", moe4_route_kind_names[spec->routes]);
    moe4_append_to_name(name, "/%s/seed%" PRIu64, moe4_value_kind_names[spec->values], spec->seed);
}
