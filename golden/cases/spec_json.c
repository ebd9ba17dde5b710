/* A spec as JSON. The seed is a decimal string, since readers lose bits of large numbers. */
#include "golden/cases/spec.h"

#include "common/base/check.h"
#include "common/tables/names.h"

#include <ctype.h>
#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The `*` formats leave out a NULL: options are written only where they are in use. */
static json_t *true_or_nothing(bool value) {
    return value ? json_true() : NULL;
}

/* JSON has no infinity. */
static json_t *constant_or_nothing(float value) {
    if (value == 0)
        return NULL;
    return isinf(value) ? json_string("inf") : json_real((double)value);
}

static const char *gate_name(const moe4_case_spec *spec) {
    if (spec->gate == MOE4_GATE_LIKE_UP)
        return NULL;
    return spec->gate == MOE4_GATE_NONE ? "none" : moe4_formats[spec->gate_format].name;
}

static json_t *layer_to_json(const moe4_case_spec *spec) {
    bool has_fp8 = moe4_spec_has_format(spec, MOE4_FORMAT_FP8);
    bool grouped = moe4_spec_chooses_scales(spec);
    bool calibrated = moe4_spec_reads_input_scales(spec), e4m3 = moe4_spec_has_e4m3_inputs(spec);
    return json_pack(
        "{ss ss ss ss sb sb si ss* so* ss* ss* ss* so* so* so* ss* ss* so* so* so*}", "variant",
        spec->variant->name, "gate_up_format", moe4_formats[spec->gate_up_format].name,
        "down_format", moe4_formats[spec->down_format].name, "activation",
        moe4_activation_names[spec->activation], "bias", spec->bias, "strided", spec->strided,
        "first_expert", spec->first_expert, "gate_format", gate_name(spec), "group_size",
        grouped ? json_integer(moe4_spec_group_size(spec)) : NULL, "scale_dtype",
        grouped ? moe4_scale_dtype_names[spec->scale_dtype] : NULL, "fp8_scales",
        has_fp8 ? moe4_fp8_scale_kind_names[spec->fp8_scales] : NULL, "input_scales",
        calibrated ? moe4_input_scale_kind_names[spec->input_scales] : NULL, "activation_limit",
        constant_or_nothing(spec->constants.limit), "weights_scale_input",
        true_or_nothing(spec->weights_scale_input), "mixes_fp8_scales",
        true_or_nothing(spec->mixes_fp8_scales), "input_scaling",
        e4m3 ? moe4_input_scaling_names[spec->input_scaling] : NULL, "down_scaling",
        e4m3 ? moe4_input_scaling_names[spec->down_scaling] : NULL, "activation_up_limit",
        constant_or_nothing(spec->constants.up_limit), "activation_alpha",
        constant_or_nothing(spec->constants.alpha), "activation_offset",
        constant_or_nothing(spec->constants.offset));
}

static json_t *block_to_json(const moe4_block_spec *block) {
    return json_pack("{ss ss ss sb so*}", "router", moe4_router_kind_names[block->router], "shared",
                     moe4_shared_kind_names[block->shared], "format",
                     moe4_formats[block->format].name, "latent", block->latent, "norms",
                     block->norms ? json_integer(block->norms) : NULL);
}

/* Returns whether it failed. */
static bool add_call(json_t *object, const moe4_case_spec *spec) {
    const moe4_operator *op = moe4_operators[spec->op];
    json_t *settings = json_object(), *given = json_array();
    int failed = 0;
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++)
        if (moe4_op_takes_dim(spec->op, dim))
            failed |= json_object_set_new(object, moe4_dim_rows[dim].name,
                                          json_integer(moe4_spec_dim(spec, dim)));
    for (moe4_setting setting = 0; setting < MOE4_SETTING_COUNT; setting++) {
        const moe4_setting_rule *rule = &op->settings[setting];
        double value = spec->settings[setting];
        if (moe4_spec_uses_setting(spec, setting))
            failed |= json_object_set_new(settings, rule->name,
                                          rule->is_real ? json_real(value)
                                                        : json_integer((json_int_t)value));
    }
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (spec->optional_inputs >> i & 1)
            failed |= json_array_append_new(given, json_string(op->operands[i].name));
    if (json_object_size(settings))
        failed |= json_object_set(object, "settings", settings);
    if (json_array_size(given))
        failed |= json_object_set(object, "optional_inputs", given);
    json_decref(settings);
    json_decref(given);
    return failed;
}

json_t *moe4_spec_to_json(const moe4_case_spec *spec) {
    const moe4_case_spec settled = moe4_spec_settled(spec);
    char seed[sizeof "18446744073709551615"];
    snprintf(seed, sizeof seed, "%" PRIu64, spec->seed);
    const char *routes =
        moe4_op_takes_routes(spec->op) ? moe4_route_kind_names[spec->routes] : NULL;
    json_t *object =
        json_pack("{si ss ss ss ss* sI so*}", "generator", MOE4_GENERATOR_VERSION, "operator",
                  moe4_operators[spec->op]->name, "seed", seed, "values",
                  moe4_value_kind_names[spec->values], "routes", routes, "first_token",
                  (json_int_t)spec->first_token, "fixture", true_or_nothing(spec->fixture));
    int failed = add_call(object, &settled);
    if (moe4_operators[spec->op]->takes_layer)
        failed |= json_object_set_new(object, "layer", layer_to_json(&settled));
    if (moe4_op_takes(spec->op, MOE4_TAKES_ROUTER))
        failed |= json_object_set_new(object, "block", block_to_json(&settled.block));
    if (!failed)
        return object;
    json_decref(object);
    return NULL;
}

/* The layer checks their ranges. */
static moe4_status constant_from_json(const json_t *layer, const char *name, float *constant) {
    const json_t *value = json_object_get(layer, name);
    bool is_infinite = json_is_string(value) && strcmp(json_string_value(value), "inf") == 0;
    if (value && !is_infinite &&
        !(json_is_number(value) && fabs(json_number_value(value)) <= (double)FLT_MAX))
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case's %s is out of range", name);
    *constant = is_infinite ? INFINITY : (float)json_number_value(value);
    return MOE4_OK;
}

static moe4_status constants_from_json(const json_t *layer, moe4_constants *constants) {
    MOE4_TRY(constant_from_json(layer, "activation_limit", &constants->limit));
    MOE4_TRY(constant_from_json(layer, "activation_up_limit", &constants->up_limit));
    MOE4_TRY(constant_from_json(layer, "activation_alpha", &constants->alpha));
    if (constants->limit < 0)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case's activation_limit is out of range");
    return constant_from_json(layer, "activation_offset", &constants->offset);
}

static moe4_status layer_from_json(json_t *object, moe4_case_spec *spec) {
    const char *variant, *gate_up, *down, *activation, *gate = NULL;
    const char *dtype = moe4_scale_dtype_names[0], *input_scales = moe4_input_scale_kind_names[0];
    const char *fp8_scales = moe4_fp8_scale_kind_names[0];
    const char *input_scaling = moe4_input_scaling_names[0], *down_scaling = input_scaling;
    int bias, strided, weights_scale_input = 0, mixes_fp8_scales = 0, row = 0;
    json_int_t first_expert, group_size = 0;
    json_error_t error;
    if (!object)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case has no layer");
    if (json_unpack_ex(
            object, &error, 0, "{ss ss ss ss sb sb sI s?s s?I s?s s?s s?s s?b s?b s?s s?s}",
            "variant", &variant, "gate_up_format", &gate_up, "down_format", &down, "activation",
            &activation, "bias", &bias, "strided", &strided, "first_expert", &first_expert,
            "gate_format", &gate, "group_size", &group_size, "scale_dtype", &dtype, "fp8_scales",
            &fp8_scales, "input_scales", &input_scales, "weights_scale_input", &weights_scale_input,
            "mixes_fp8_scales", &mixes_fp8_scales, "input_scaling", &input_scaling, "down_scaling",
            &down_scaling) != 0)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case's layer: %s", error.text);
    if (first_expert < 0 || first_expert > INT32_MAX)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case's first_expert is out of range");
    MOE4_TRY(constants_from_json(object, &spec->constants));
    MOE4_TRY(moe4_check_range("group_size", group_size, 0, MOE4_MAX_WIDTH));
    spec->bias = bias;
    spec->strided = strided;
    spec->first_expert = (int32_t)first_expert;
    spec->group_size = (int32_t)group_size;
    spec->weights_scale_input = weights_scale_input;
    spec->mixes_fp8_scales = mixes_fp8_scales;
    MOE4_TRY(moe4_find_variant(variant, &spec->variant));
    MOE4_TRY(moe4_find_format(gate_up, &spec->gate_up_format));
    MOE4_TRY(moe4_find_format(down, &spec->down_format));
    MOE4_TRY(moe4_find_activation(activation, &spec->activation));
    MOE4_TRY(MOE4_FIND_ROW("scale dtype", dtype, moe4_scale_dtype_names, &row));
    spec->scale_dtype = (moe4_dtype)row;
    MOE4_TRY(moe4_find_fp8_scale_kind(fp8_scales, &spec->fp8_scales));
    MOE4_TRY(moe4_find_input_scaling(input_scaling, &spec->input_scaling));
    MOE4_TRY(moe4_find_input_scaling(down_scaling, &spec->down_scaling));
    MOE4_TRY(
        MOE4_FIND_ROW("kind of input scales", input_scales, moe4_input_scale_kind_names, &row));
    spec->input_scales = (moe4_input_scale_kind)row;
    if (!gate)
        return MOE4_OK;
    spec->gate = strcmp(gate, "none") == 0 ? MOE4_GATE_NONE : MOE4_GATE_OWN_FORMAT;
    return spec->gate == MOE4_GATE_NONE ? MOE4_OK : moe4_find_format(gate, &spec->gate_format);
}

static moe4_status block_from_json(json_t *object, moe4_block_spec *block) {
    const char *router, *shared, *format;
    int latent, row = 0;
    json_int_t norms = 0;
    json_error_t error;
    if (json_unpack_ex(object, &error, 0, "{ss ss ss sb s?I}", "router", &router, "shared", &shared,
                       "format", &format, "latent", &latent, "norms", &norms) != 0)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case's block: %s", error.text);
    MOE4_TRY(moe4_check_range("norms", norms, 0, MOE4_EVERY_NORM));
    block->latent = latent;
    block->norms = (unsigned)norms;
    MOE4_TRY(MOE4_FIND_ROW("router", router, moe4_router_kind_names, &row));
    block->router = (moe4_router_kind)row;
    MOE4_TRY(MOE4_FIND_ROW("kind of shared expert", shared, moe4_shared_kind_names, &row));
    block->shared = (moe4_shared_kind)row;
    block->format = MOE4_FORMAT_F32;
    return strcmp(format, moe4_formats[MOE4_FORMAT_F32].name) == 0
               ? MOE4_OK
               : moe4_find_format(format, &block->format);
}

/* A setting that is absent is newer than the case, and has its default. */
static moe4_status settings_from_json(const json_t *settings, moe4_case_spec *spec) {
    for (moe4_setting setting = 0; setting < MOE4_SETTING_COUNT; setting++) {
        const char *name = moe4_operators[spec->op]->settings[setting].name;
        const json_t *value = name ? json_object_get(settings, name) : NULL;
        if (value && !json_is_number(value))
            return MOE4_FAIL(MOE4_ERROR_FILE, "the case's %s is not a number", name);
        spec->settings[setting] = json_number_value(value);
    }
    return MOE4_OK;
}

static moe4_status optional_inputs_from_json(const json_t *given, moe4_case_spec *spec) {
    for (size_t i = 0; i < json_array_size(given); i++) {
        const char *name = json_string_value(json_array_get(given, i));
        int position = name ? moe4_operand_position(spec->op, name) : -1;
        if (position < 0 || !(moe4_op_optional_inputs(spec->op) >> position & 1))
            return MOE4_FAIL(MOE4_ERROR_FILE, "the case's optional_inputs are not those of %s",
                             moe4_operators[spec->op]->name);
        spec->optional_inputs |= 1u << position;
    }
    return MOE4_OK;
}

static moe4_status call_from_json(const json_t *object, moe4_case_spec *spec) {
    int64_t dims[MOE4_DIM_COUNT];
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++) {
        if (!moe4_op_takes_dim(spec->op, dim))
            continue;
        const moe4_size_rule *rule = &moe4_operators[spec->op]->sizes[dim];
        const char *name = moe4_dim_rows[dim].name;
        const json_t *size = json_object_get(object, name);
        if (!json_is_integer(size))
            return MOE4_FAIL(MOE4_ERROR_FILE, "the case has no integer %s", name);
        MOE4_TRY(moe4_check_range(name, json_integer_value(size), rule->least, rule->most));
        moe4_spec_set_dim(spec, dim, json_integer_value(size));
    }
    MOE4_TRY(settings_from_json(json_object_get(object, "settings"), spec));
    MOE4_TRY(optional_inputs_from_json(json_object_get(object, "optional_inputs"), spec));
    return moe4_spec_dims(spec, dims);
}

static moe4_status parse_seed(const char *text, uint64_t *seed) {
    char *end;
    errno = 0;
    *seed = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end || errno)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case's seed '%s' is not a 64-bit number", text);
    return MOE4_OK;
}

moe4_status moe4_spec_from_json(const json_t *object, moe4_case_spec *spec) {
    const char *op, *seed, *values, *routes = "";
    json_int_t generator = json_integer_value(json_object_get(object, "generator")), first_token;
    json_error_t error;

    *spec = (moe4_case_spec){0};
    if (generator > MOE4_GENERATOR_VERSION)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "the case needs generator %lld, and this moe4 has only %d", generator,
                         MOE4_GENERATOR_VERSION);
    if (generator < 1)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case does not name its generator's version");
    if (json_unpack_ex((json_t *)object, &error, 0, "{ss ss ss s?s sI}", "operator", &op, "seed",
                       &seed, "values", &values, "routes", &routes, "first_token",
                       &first_token) != 0)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case: %s", error.text);
    spec->first_token = first_token;
    spec->fixture = json_is_true(json_object_get(object, "fixture"));
    MOE4_TRY(moe4_find_operator(op, &spec->op));
    MOE4_TRY(parse_seed(seed, &spec->seed));
    MOE4_TRY(moe4_find_value_kind(values, &spec->values));
    if (moe4_op_takes_routes(spec->op))
        MOE4_TRY(moe4_find_route_kind(routes, &spec->routes));
    if (moe4_operators[spec->op]->takes_layer)
        MOE4_TRY(layer_from_json(json_object_get(object, "layer"), spec));
    if (moe4_op_takes(spec->op, MOE4_TAKES_ROUTER))
        MOE4_TRY(block_from_json(json_object_get(object, "block"), &spec->block));
    return call_from_json(object, spec);
}
