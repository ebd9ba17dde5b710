/* A spec as JSON. The seed is a decimal string, since JSON readers lose the bits of large numbers.
 */
#include "golden/spec.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static json_t *layer_to_json(const moe4_case_spec *spec) {
    return json_pack("{ss ss ss ss sb sb si}", "variant", moe4_spec_variant(spec)->name,
                     "gate_up_format", moe4_formats[spec->gate_up_format].name, "down_format",
                     moe4_formats[spec->down_format].name, "activation",
                     moe4_activation_names[spec->activation], "bias", spec->bias, "strided",
                     spec->strided, "first_expert", spec->first_expert);
}

json_t *moe4_spec_to_json(const moe4_case_spec *spec) {
    char seed[sizeof "18446744073709551615"];
    snprintf(seed, sizeof seed, "%" PRIu64, spec->seed);
    const char *routes =
        moe4_op_takes_routes(spec->op) ? moe4_route_kind_names[spec->routes] : NULL;
    json_t *object = json_pack("{si ss ss ss ss* sI}", "generator", MOE4_GENERATOR_VERSION,
                               "operator", moe4_operators[spec->op]->name, "seed", seed, "values",
                               moe4_value_kind_names[spec->values], "routes", routes, "first_token",
                               (json_int_t)spec->first_token);
    int failed = 0;
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++)
        if (moe4_op_takes_dim(spec->op, dim))
            failed |= json_object_set_new(object, moe4_dim_rows[dim].name,
                                          json_integer(moe4_spec_dim(spec, dim)));
    if (moe4_operators[spec->op]->takes_layer)
        failed |= json_object_set_new(object, "layer", layer_to_json(spec));
    if (!failed)
        return object;
    json_decref(object);
    return NULL;
}

static moe4_status layer_from_json(json_t *object, moe4_case_spec *spec) {
    const char *variant, *gate_up, *down, *activation;
    int bias, strided;
    json_int_t first_expert;
    json_error_t error;
    if (!object)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case has no layer");
    if (json_unpack_ex(object, &error, 0, "{ss ss ss ss sb sb sI}", "variant", &variant,
                       "gate_up_format", &gate_up, "down_format", &down, "activation", &activation,
                       "bias", &bias, "strided", &strided, "first_expert", &first_expert) != 0)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case's layer: %s", error.text);
    if (first_expert < 0 || first_expert > INT32_MAX)
        return MOE4_FAIL(MOE4_ERROR_FILE, "the case's first_expert is out of range");
    spec->bias = bias;
    spec->strided = strided;
    spec->first_expert = (int32_t)first_expert;
    MOE4_TRY(moe4_find_variant(variant, &spec->variant));
    MOE4_TRY(moe4_find_format(gate_up, &spec->gate_up_format));
    MOE4_TRY(moe4_find_format(down, &spec->down_format));
    return moe4_find_activation(activation, &spec->activation);
}

static moe4_status dims_from_json(const json_t *object, moe4_case_spec *spec) {
    int64_t dims[MOE4_DIM_COUNT] = {0};
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++) {
        if (!moe4_op_takes_dim(spec->op, dim))
            continue;
        const json_t *size = json_object_get(object, moe4_dim_rows[dim].name);
        if (!json_is_integer(size))
            return MOE4_FAIL(MOE4_ERROR_FILE, "the case has no integer %s",
                             moe4_dim_rows[dim].name);
        dims[dim] = json_integer_value(size);
        MOE4_TRY(moe4_check_dim(dim, dims[dim]));
    }
    spec->tokens = dims[MOE4_DIM_TOKENS];
    spec->top_k = (int32_t)dims[MOE4_DIM_TOP_K];
    spec->experts = (int32_t)dims[MOE4_DIM_EXPERTS];
    spec->hidden = dims[MOE4_DIM_HIDDEN];
    spec->intermediate = dims[MOE4_DIM_INTERMEDIATE];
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
    MOE4_TRY(moe4_find_operator(op, &spec->op));
    MOE4_TRY(parse_seed(seed, &spec->seed));
    MOE4_TRY(moe4_find_value_kind(values, &spec->values));
    if (moe4_op_takes_routes(spec->op))
        MOE4_TRY(moe4_find_route_kind(routes, &spec->routes));
    if (moe4_operators[spec->op]->takes_layer)
        MOE4_TRY(layer_from_json(json_object_get(object, "layer"), spec));
    return dims_from_json(object, spec);
}
