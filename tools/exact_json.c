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

moe4_status moe4_print_exact_json(const json_t *value, FILE *stream) {
    if (!value)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "no memory for the report");
    if (json_dumpf(value, stream, JSON_INDENT(2) | JSON_ENSURE_ASCII) || fputc('\n', stream) == EOF)
        return MOE4_FAIL(MOE4_ERROR_IO, "cannot write the report");
    return MOE4_OK;
}
