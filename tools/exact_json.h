/* JSON whose numbers lose no bit. */
#ifndef MOE4_TOOLS_EXACT_JSON_H
#define MOE4_TOOLS_EXACT_JSON_H

#include "common/moe4.h"

#include <jansson.h>

/* A number, or one of the strings "nan", "inf" and "-inf", which JSON has no number for. */
json_t *moe4_json_number(double value);
double moe4_json_number_value(const json_t *number);

/* Each takes both arguments, and returns the first with the second added. If either is NULL, or
 * memory runs out, the result is NULL. */
json_t *moe4_json_append(json_t *array, json_t *value);
json_t *moe4_json_merge(json_t *object, json_t *more);

/* As moe4_print_json, with all the digits. */
moe4_status moe4_print_exact_json(const json_t *value, FILE *stream);

#endif
