#include "golden/accuracy.h"

#include "common/numeric/bf16.h"

#include <math.h>
#include <stdlib.h>

/* The stages that the float64 reference has. */
static bool is_stage(int index) {
    return index == MOE4_LAYER_Y || (index >= MOE4_LAYER_G && index <= MOE4_LAYER_D);
}

static double relative_error(const uint16_t *values, const double *exact, size_t count) {
    double error = 0, norm = 0;
    for (size_t i = 0; i < count; i++) {
        double difference = (double)moe4_bf16_to_f32(values[i]) - exact[i];
        if (isfinite(difference)) {
            error += difference * difference;
            norm += exact[i] * exact[i];
        }
    }
    return norm > 0 ? sqrt(error / norm) : (double)NAN;
}

static moe4_status run_reference(const moe4_layer *layer, const moe4_case *c, double **exact) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        if (!is_stage(i))
            continue;
        exact[i] = calloc(c->operands[i].elements + 1, sizeof(double));
        if (!exact[i])
            return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for the float64 reference");
    }
    moe4_forward_args args = {.size = sizeof args,
                              .tokens = c->dims[MOE4_DIM_TOKENS],
                              .top_k = (int32_t)c->dims[MOE4_DIM_TOP_K],
                              .x = c->inputs[MOE4_LAYER_X],
                              .ids = c->inputs[MOE4_LAYER_IDS],
                              .weights = c->inputs[MOE4_LAYER_WEIGHTS]};
    double *stages[MOE4_MAX_STAGES] = {[MOE4_STAGE_G] = exact[MOE4_LAYER_G],
                                       [MOE4_STAGE_U] = exact[MOE4_LAYER_U],
                                       [MOE4_STAGE_H] = exact[MOE4_LAYER_H],
                                       [MOE4_STAGE_D] = exact[MOE4_LAYER_D]};
    return moe4_reference_forward(layer, &args, stages, exact[MOE4_LAYER_Y]);
}

moe4_status moe4_measure_accuracy(const moe4_layer *layer, const moe4_case *c,
                                  const moe4_result *result, moe4_accuracy *accuracy) {
    double *exact[MOE4_MAX_OPERANDS] = {0};
    moe4_status status = c->op == MOE4_OP_FORWARD ? run_reference(layer, c, exact) : MOE4_OK;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        accuracy->errors[i] = (double)NAN;
        if (status == MOE4_OK && exact[i] && result->outputs[i])
            accuracy->errors[i] =
                relative_error(result->outputs[i], exact[i], c->operands[i].elements);
        free(exact[i]);
    }
    return status;
}

json_t *moe4_accuracy_to_json(const moe4_accuracy *accuracy) {
    json_t *errors = json_object();
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (is_stage(i))
            json_object_set_new(errors, moe4_operators[MOE4_OP_FORWARD]->operands[i].name,
                                isfinite(accuracy->errors[i]) ? json_real(accuracy->errors[i])
                                                              : json_null());
    return errors;
}
