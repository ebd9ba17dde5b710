#include "golden/cases/spec.h"

#include "common/base/check.h"
#include "common/numeric/e4m3_quantize.h"
#include "common/tables/names.h"

#include <string.h>

enum { DEFAULT_GROUP_SIZE = 64 };

const int32_t moe4_group_sizes[MOE4_GROUP_SIZE_COUNT] = {32, 64, 128};

const moe4_shape moe4_shapes[] = {
    {"gemma4",
     {.activation = MOE4_ACTIVATION_GELU_TANH,
      .experts = 128,
      .hidden = 2816,
      .intermediate = 704,
      .top_k = 8}},
    {"qwen3",
     {.activation = MOE4_ACTIVATION_SILU,
      .experts = 128,
      .hidden = 2048,
      .intermediate = 768,
      .top_k = 8}},
    {"fixture", /* that of the original operators' tests */
     {.activation = MOE4_ACTIVATION_GELU_TANH,
      .fixture = true,
      .experts = 8,
      .hidden = 2816,
      .intermediate = 704,
      .top_k = 8}},
};

const int moe4_shape_count = sizeof moe4_shapes / sizeof *moe4_shapes;

moe4_status moe4_find_shape(const char *name, const moe4_shape **shape) {
    int index = 0;
    MOE4_TRY(MOE4_FIND_ROW("shape", name, moe4_shapes, &index));
    *shape = &moe4_shapes[index];
    return MOE4_OK;
}

bool moe4_op_has_input(moe4_op op, moe4_meaning meaning) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_operand *operand = &moe4_operators[op]->operands[i];
        if (operand->role == MOE4_ROLE_INPUT && operand->meaning == meaning &&
            !operand->is_present) /* or only some layers have it, as they do token ids */
            return true;
    }
    return false;
}

bool moe4_op_takes_routes(moe4_op op) {
    return moe4_op_has_input(op, MOE4_MEANS_IDS) || moe4_op_has_input(op, MOE4_MEANS_OFFSETS) ||
           moe4_op_has_input(op, MOE4_MEANS_PERMUTATION);
}

bool moe4_op_takes_dim(moe4_op op, moe4_dim dim) {
    const moe4_size_rule *rule = &moe4_operators[op]->sizes[dim];
    return rule->name && rule->least != rule->most;
}

bool moe4_op_separates_tokens(moe4_op op) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_operand *operand = &moe4_operators[op]->operands[i];
        moe4_extent first = operand->shape[0];
        bool is_output = operand->role == MOE4_ROLE_OUTPUT || operand->role == MOE4_ROLE_TAP;
        if (first.derive || (is_output && (first.fixed || first.dim != MOE4_DIM_TOKENS)))
            return false;
    }
    return !moe4_operators[op]->mixes_tokens;
}

int moe4_operand_position(moe4_op op, const char *name) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_operand *operand = &moe4_operators[op]->operands[i];
        if (operand->role != MOE4_ROLE_ABSENT && strcmp(operand->name, name) == 0)
            return i;
    }
    return -1;
}

uint32_t moe4_op_optional_inputs(moe4_op op) {
    uint32_t inputs = 0;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_operand *operand = &moe4_operators[op]->operands[i];
        if (operand->role == MOE4_ROLE_INPUT && operand->is_optional)
            inputs |= 1u << i;
    }
    return inputs;
}

const moe4_variant *moe4_spec_variant(const moe4_case_spec *spec) {
    bool has_one = spec->variant && !moe4_op_takes(spec->op, MOE4_TAKES_LINEAR);
    return has_one ? spec->variant : &moe4_variants[0];
}

void moe4_spec_set_variant(moe4_case_spec *spec, const moe4_variant *variant) {
    spec->variant = variant;
    if (!moe4_variant_has_e4m3_inputs(variant))
        return;
    spec->down_format = (moe4_format)(variant->recipe->only_format - moe4_formats);
    spec->gate_up_format = spec->gate_format = spec->down_format;
    spec->group_size = 0;
    spec->scale_dtype = MOE4_F32;
}

void moe4_spec_set_activation(moe4_case_spec *spec, moe4_activation activation) {
    bool needs_limit =
        moe4_activation_needs_gate(activation) && activation != MOE4_ACTIVATION_CLAMPED_SWIGLU;
    spec->activation = activation;
    spec->constants =
        (moe4_constants){.limit = needs_limit ? 0.4f : 0, .up_limit = needs_limit ? 0.75f : 0};
}

bool moe4_spec_has_e4m3_inputs(const moe4_case_spec *spec) {
    return moe4_operators[spec->op]->takes_layer &&
           moe4_variant_has_e4m3_inputs(moe4_spec_variant(spec));
}

bool moe4_spec_reads_input_scales(const moe4_case_spec *spec) {
    if (!moe4_spec_has_e4m3_inputs(spec))
        return moe4_variant_quantizes_inputs(moe4_spec_variant(spec));
    return spec->input_scaling == MOE4_SCALING_STATIC || spec->down_scaling == MOE4_SCALING_STATIC;
}

moe4_format moe4_spec_format(const moe4_case_spec *spec, moe4_projection projection) {
    if (projection == MOE4_DOWN || moe4_op_takes(spec->op, MOE4_TAKES_LINEAR))
        return spec->down_format;
    bool is_own = projection == MOE4_GATE && spec->gate == MOE4_GATE_OWN_FORMAT;
    return is_own ? spec->gate_format : spec->gate_up_format;
}

int32_t moe4_spec_group_size(const moe4_case_spec *spec) {
    if (spec->group_size)
        return spec->group_size;
    return moe4_spec_has_e4m3_inputs(spec) ? MOE4_SEGMENT_COLUMNS : DEFAULT_GROUP_SIZE;
}

bool moe4_spec_has_format(const moe4_case_spec *spec, moe4_format format) {
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        if (moe4_spec_format(spec, p) == format)
            return moe4_operators[spec->op]->takes_layer;
    return moe4_op_takes(spec->op, MOE4_TAKES_ROUTER) && spec->block.format == format;
}

bool moe4_spec_chooses_scales(const moe4_case_spec *spec) {
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++)
        if (moe4_formats[format].chooses_scales && moe4_spec_has_format(spec, (moe4_format)format))
            return true;
    return false;
}

int64_t moe4_spec_dim(const moe4_case_spec *spec, moe4_dim dim) {
    const int64_t dims[MOE4_DIM_COUNT] = {[MOE4_DIM_TOKENS] = spec->tokens,
                                          [MOE4_DIM_TOP_K] = spec->top_k,
                                          [MOE4_DIM_EXPERTS] = spec->experts,
                                          [MOE4_DIM_HIDDEN] = spec->hidden,
                                          [MOE4_DIM_INTERMEDIATE] = spec->intermediate};
    return dims[dim];
}

void moe4_spec_set_dim(moe4_case_spec *spec, moe4_dim dim, int64_t size) {
    if (dim == MOE4_DIM_TOKENS)
        spec->tokens = size;
    else if (dim == MOE4_DIM_TOP_K)
        spec->top_k = (int32_t)size;
    else if (dim == MOE4_DIM_EXPERTS)
        spec->experts = (int32_t)size;
    else if (dim == MOE4_DIM_HIDDEN)
        spec->hidden = size;
    else
        spec->intermediate = size;
}

static double setting_of(const moe4_case_spec *spec, moe4_setting setting) {
    const moe4_setting_rule *rule = &moe4_operators[spec->op]->settings[setting];
    bool takes_zero = rule->is_real && rule->least <= 0;
    for (int i = 0; i < rule->count; i++)
        takes_zero |= rule->values[i] == 0;
    if (!rule->name)
        return 0;
    return spec->settings[setting] != 0 || takes_zero ? spec->settings[setting] : rule->values[0];
}

static moe4_call call_of(const moe4_case_spec *spec) {
    moe4_call call = {.op = spec->op};
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++)
        call.dims[dim] = moe4_op_takes_dim(spec->op, dim)
                             ? moe4_spec_dim(spec, dim)
                             : moe4_operators[spec->op]->sizes[dim].least;
    for (moe4_setting setting = 0; setting < MOE4_SETTING_COUNT; setting++)
        call.settings[setting] = setting_of(spec, setting);
    return call;
}

/* The columns of a scale are a power of two, so the larger multiple is a multiple of both. */
static void hold_whole_scales(const moe4_case_spec *spec, moe4_format format,
                              moe4_size_rule *rule) {
    const moe4_format_row *row = &moe4_formats[format];
    int64_t columns = row->is_affine ? moe4_spec_group_size(spec) : row->scales.columns;
    if (columns > rule->multiple)
        rule->least = rule->multiple = columns;
}

moe4_size_rule moe4_spec_limits(const moe4_case_spec *spec, moe4_dim dim) {
    moe4_call call = call_of(spec);
    moe4_size_rule rule = moe4_size_limits(&call, dim);
    if (!moe4_operators[spec->op]->takes_layer)
        return rule;
    if (dim == MOE4_DIM_INTERMEDIATE)
        hold_whole_scales(spec, spec->down_format, &rule);
    if (dim == MOE4_DIM_HIDDEN && !moe4_op_takes(spec->op, MOE4_TAKES_LINEAR)) {
        hold_whole_scales(spec, moe4_spec_format(spec, MOE4_GATE), &rule);
        hold_whole_scales(spec, spec->gate_up_format, &rule);
        if (moe4_op_takes(spec->op, MOE4_TAKES_ROUTER))
            hold_whole_scales(spec, spec->block.format, &rule);
    }
    return rule;
}

void moe4_spec_fit(moe4_case_spec *spec) {
    for (int dim = MOE4_DIM_COUNT - 1; dim >= 0; dim--) { /* the experts before top_k */
        if (!moe4_operators[spec->op]->sizes[dim].name)
            continue;
        moe4_size_rule rule = moe4_spec_limits(spec, (moe4_dim)dim);
        int64_t size = moe4_spec_dim(spec, (moe4_dim)dim);
        size = size < rule.least ? rule.least : size;
        size = (size + rule.multiple - 1) / rule.multiple * rule.multiple;
        moe4_spec_set_dim(spec, (moe4_dim)dim, size < rule.most ? size : rule.most);
    }
}

moe4_case_spec moe4_spec_settled(const moe4_case_spec *spec) {
    moe4_case_spec settled = *spec;
    moe4_call call = call_of(spec);
    memcpy(settled.settings, call.settings, sizeof call.settings);
    settled.optional_inputs &= moe4_op_optional_inputs(spec->op);
    settled.variant = moe4_spec_variant(spec);
    settled.group_size = moe4_spec_group_size(spec);
    if (!moe4_spec_has_e4m3_inputs(spec))
        settled.input_scaling = settled.down_scaling = MOE4_SCALING_GROUP;
    if (!moe4_spec_has_format(spec, MOE4_FORMAT_FP8))
        settled.mixes_fp8_scales = false;
    if (!moe4_op_takes_dim(spec->op, MOE4_DIM_EXPERTS))
        settled.experts = 1;
    if (!moe4_op_takes_dim(spec->op, MOE4_DIM_TOP_K))
        settled.top_k = 1;
    if (!moe4_op_takes(spec->op, MOE4_TAKES_ROUTER))
        settled.block = (moe4_block_spec){0};
    if (!settled.block.latent)
        settled.block.norms &= ~(1u << MOE4_NORM_LATENT_IN | 1u << MOE4_NORM_LATENT_OUT);
    if (!moe4_op_takes(spec->op, MOE4_TAKES_ROUTER) &&
        !moe4_op_takes(spec->op, MOE4_TAKES_EXPERTS)) {
        settled.first_expert = 0;
        settled.weights_scale_input = false;
    }
    if (moe4_op_takes(spec->op, MOE4_TAKES_LINEAR)) {
        settled.gate = MOE4_GATE_LIKE_UP;
        settled.activation = MOE4_ACTIVATION_SILU;
        settled.constants = (moe4_constants){0};
    }
    return settled;
}

/* A bank's rows must be whole groups of the columns that share a scale. */
static moe4_status check_layer_widths(const moe4_case_spec *spec) {
    int32_t group_size = moe4_spec_group_size(spec);
    if (group_size != 32 && group_size != 64 && group_size != 128)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "group_size is %d, but must be 32, 64 or 128",
                         group_size);
    for (moe4_dim dim = MOE4_DIM_HIDDEN; dim <= MOE4_DIM_INTERMEDIATE; dim++) {
        moe4_size_rule rule = moe4_spec_limits(spec, dim);
        if (moe4_spec_dim(spec, dim) % rule.multiple != 0)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "%s is %d, but must be a multiple of the %d columns of a scale",
                             rule.name, (int)moe4_spec_dim(spec, dim), (int)rule.multiple);
    }
    return MOE4_OK;
}

moe4_status moe4_spec_dims(const moe4_case_spec *spec, int64_t dims[MOE4_DIM_COUNT]) {
    moe4_call call = call_of(spec);
    moe4_signature signature;
    MOE4_TRY(moe4_resolve(&call, &signature));
    memcpy(dims, signature.dims, sizeof signature.dims);
    if (moe4_operators[spec->op]->takes_layer)
        MOE4_TRY(check_layer_widths(spec));
    int64_t last_id = moe4_op_takes(spec->op, MOE4_TAKES_ROUTER) ? MOE4_MAX_EXPERTS - 1 : INT32_MAX;
    MOE4_TRY(moe4_check_range("first_expert", spec->first_expert, 0,
                              last_id - (dims[MOE4_DIM_EXPERTS] - 1)));
    return moe4_check_range("first_token", spec->first_token, 0, INT64_MAX / 2);
}
