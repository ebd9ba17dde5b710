#include "golden/spec.h"

#include "common/core/check.h"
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

const moe4_dim_row moe4_dim_rows[MOE4_DIM_COUNT] = {
    [MOE4_DIM_TOKENS] = {"tokens", 'T', 0, MOE4_MAX_TOKENS, 1},
    [MOE4_DIM_TOP_K] = {"top_k", 'k', 1, MOE4_MAX_TOP_K, 1},
    [MOE4_DIM_EXPERTS] = {"experts", 'E', 1, MOE4_MAX_EXPERTS, 1},
    [MOE4_DIM_HIDDEN] = {"hidden", 'H', MOE4_WIDTH_MULTIPLE, MOE4_MAX_WIDTH, MOE4_WIDTH_MULTIPLE},
    [MOE4_DIM_INTERMEDIATE] = {"intermediate", 'I', MOE4_WIDTH_MULTIPLE, MOE4_MAX_WIDTH,
                               MOE4_WIDTH_MULTIPLE},
};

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
};

const int moe4_shape_count = sizeof moe4_shapes / sizeof *moe4_shapes;

__attribute__((format(printf, 2, 3))) static void append(char text[MOE4_SPEC_NAME_SIZE],
                                                         const char *format, ...) {
    size_t used = strlen(text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + used, MOE4_SPEC_NAME_SIZE - used, format, arguments);
    va_end(arguments);
}

moe4_status moe4_find_shape(const char *name, const moe4_shape **shape) {
    int index = 0;
    MOE4_TRY(MOE4_FIND_ROW("shape", name, moe4_shapes, &index));
    *shape = &moe4_shapes[index];
    return MOE4_OK;
}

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

bool moe4_op_takes_routes(moe4_op op) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_operand *operand = &moe4_operators[op]->operands[i];
        if (operand->role == MOE4_ROLE_INPUT && strcmp(operand->name, "ids") == 0)
            return true;
    }
    return false;
}

bool moe4_op_takes_dim(moe4_op op, moe4_dim dim) {
    if (dim == MOE4_DIM_EXPERTS && moe4_op_takes_routes(op))
        return true;
    if (moe4_operators[op]->takes_layer && dim != MOE4_DIM_TOKENS && dim != MOE4_DIM_TOP_K)
        return true;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_operand *operand = &moe4_operators[op]->operands[i];
        for (int axis = 0; operand->role != MOE4_ROLE_ABSENT && axis < operand->rank; axis++)
            if (!operand->shape[axis].fixed && operand->shape[axis].dim == dim)
                return true;
    }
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

moe4_status moe4_check_dim(moe4_dim dim, int64_t size) {
    const moe4_dim_row *row = &moe4_dim_rows[dim];
    if (row->step == MOE4_WIDTH_MULTIPLE)
        return moe4_check_width(row->name, size);
    return moe4_check_range(row->name, size, row->least, row->most);
}

moe4_status moe4_spec_dims(const moe4_case_spec *spec, int64_t dims[MOE4_DIM_COUNT]) {
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++) {
        dims[dim] = 0;
        if (moe4_op_takes_dim(spec->op, dim)) {
            dims[dim] = moe4_spec_dim(spec, dim);
            MOE4_TRY(moe4_check_dim(dim, dims[dim]));
        }
    }
    MOE4_TRY(moe4_check_range("first_expert", spec->first_expert, 0,
                              INT32_MAX - (dims[MOE4_DIM_EXPERTS] - 1)));
    return moe4_check_range("first_token", spec->first_token, 0, INT64_MAX - MOE4_MAX_TOKENS);
}

const moe4_variant *moe4_spec_variant(const moe4_case_spec *spec) {
    return spec->variant ? spec->variant : &moe4_variants[0];
}

void moe4_spec_name(const moe4_case_spec *spec, char name[MOE4_SPEC_NAME_SIZE]) {
    const moe4_operator *op = moe4_operators[spec->op];
    name[0] = '\0';
    append(name, "%s", op->name);
    if (op->takes_layer) {
        append(name, "/%s/%s+%s/%s%s%s", moe4_spec_variant(spec)->name,
               moe4_formats[spec->gate_up_format].name, moe4_formats[spec->down_format].name,
               moe4_activation_names[spec->activation], spec->bias ? "/bias" : "",
               spec->strided ? "/strided" : "");
        if (spec->first_expert)
            append(name, "/first_expert%d", spec->first_expert);
    }
    char separator = '/';
    for (moe4_dim dim = 0; dim < MOE4_DIM_COUNT; dim++) {
        if (moe4_op_takes_dim(spec->op, dim)) {
            append(name, "%c%c%" PRId64, separator, moe4_dim_rows[dim].letter,
                   moe4_spec_dim(spec, dim));
            separator = ',';
        }
    }
    if (spec->first_token)
        append(name, "/first_token%" PRId64, spec->first_token);
    if (moe4_op_takes_routes(spec->op))
        append(name, "/%s", moe4_route_kind_names[spec->routes]);
    append(name, "/%s/seed%" PRIu64, moe4_value_kind_names[spec->values], spec->seed);
}
