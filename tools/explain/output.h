/* An explanation for a terminal and for a program. */
#ifndef MOE4_EXPLAIN_OUTPUT_H
#define MOE4_EXPLAIN_OUTPUT_H

#include "tools/explain/explanation.h"

#include <jansson.h>

typedef enum moe4_detail {
    MOE4_SOME_STEPS, /* the ends of each sum, its largest product and its largest rounding */
    MOE4_ALL_STEPS,
    MOE4_ALL_PRODUCTS
} moe4_detail;

void moe4_explanation_print(const moe4_explanation *explanation, moe4_detail detail);

/* {"routes", "runner_up", "parts"}, always with every step. NULL if memory runs out. */
json_t *moe4_explanation_to_json(const moe4_explanation *explanation, moe4_detail detail);

#endif
