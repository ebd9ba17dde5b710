#include "tools/exact_json.h"

#include "common/core/error.h"

#include <math.h>

json_t *moe4_json_number(double value) {
    if (isfinite(value))
        return json_real(value);
    return json_string(isnan(value) ? "nan" : value < 0 ? "-inf" : "inf");
}

double moe4_json_number_value(const json_t *number) {
    return json_is_string(number) ? strtod(json_string_value(number), NULL)
                                  : json_number_value(number);
}

static json_t *unless_failed(json_t *value, int failed) {
    if (failed)
        json_decref(value);
    return failed ? NULL : value;
}

json_t *moe4_json_append(json_t *array, json_t *value) {
    return unless_failed(array, json_array_append_new(array, value));
}

json_t *moe4_json_merge(json_t *object, json_t *more) {
    return unless_failed(object, json_object_update_new(object, more));
}

moe4_status moe4_print_exact_json(const json_t *value, FILE *stream) {
    if (!value)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "no memory for the report");
    if (json_dumpf(value, stream, JSON_INDENT(2) | JSON_ENSURE_ASCII) || fputc('\n', stream) == EOF)
        return MOE4_FAIL(MOE4_ERROR_IO, "cannot write the report");
    return MOE4_OK;
}
