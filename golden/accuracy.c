#include "golden/accuracy.h"

#include "common/numeric/bf16.h"

#include <math.h>
#include <stdlib.h>

static bool is_block(moe4_op op) {
    return op == MOE4_OP_BLOCK || op == MOE4_OP_BLOCK_WITH_ROUTES;
}

/* Whether the float64 reference has this operand. */
static bool is_stage(moe4_op op, int index) {
    if (op != MOE4_OP_FORWARD)
        return is_block(op) && index == MOE4_BLOCK_Y;
    return index == MOE4_LAYER_Y || (index >= MOE4_LAYER_G && index <= MOE4_LAYER_D);
}

static double relative_error(const uint16_t *values, const double *exact, size_t count,
                             size_t *lost) {
    double error = 0, norm = 0;
    for (size_t i = 0; i < count; i++) {
        double difference = (double)moe4_bf16_to_f32(values[i]) - exact[i];
        if (isfinite(difference)) {
            error += difference * difference;
            norm += exact[i] * exact[i];
        } else {
            *lost += fabs(exact[i]) < 0x1p64;
        }
    }
    return norm > 0 ? sqrt(error / norm) : (double)NAN;
}

static moe4_status run_reference(const moe4_layer *layer, const moe4_case *c,
                                 const moe4_result *result, double **exact) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        if (!is_stage(c->op, i))
            continue;
        exact[i] = calloc(c->operands[i].elements + 1, sizeof(double));
        if (!exact[i])
            return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for the float64 reference");
    }
    moe4_forward_args args = {.size = sizeof args,
                              .tokens = c->dims[MOE4_DIM_TOKENS],
                              .top_k = (int32_t)c->dims[MOE4_DIM_TOP_K]};
    if (is_block(c->op)) {
        void *const *routes = c->op == MOE4_OP_BLOCK ? result->outputs : c->inputs;
        args.x = c->inputs[MOE4_BLOCK_X];
        args.ids = routes[MOE4_BLOCK_IDS];
        args.weights = routes[MOE4_BLOCK_WEIGHTS];
        return moe4_reference_block(layer, &args, exact[MOE4_BLOCK_Y]);
    }
    args.x = c->inputs[MOE4_LAYER_X];
    args.ids = c->inputs[MOE4_LAYER_IDS];
    args.weights = c->inputs[MOE4_LAYER_WEIGHTS];
    double *stages[MOE4_MAX_STAGES] = {[MOE4_STAGE_G] = exact[MOE4_LAYER_G],
                                       [MOE4_STAGE_U] = exact[MOE4_LAYER_U],
                                       [MOE4_STAGE_H] = exact[MOE4_LAYER_H],
                                       [MOE4_STAGE_D] = exact[MOE4_LAYER_D]};
    return moe4_reference_forward(layer, &args, stages, exact[MOE4_LAYER_Y]);
}

moe4_status moe4_measure_accuracy(const moe4_layer *layer, const moe4_case *c,
                                  const moe4_result *result, moe4_accuracy *accuracy) {
    double *exact[MOE4_MAX_OPERANDS] = {0};
    bool has_reference = c->op == MOE4_OP_FORWARD || is_block(c->op);
    moe4_status status = has_reference ? run_reference(layer, c, result, exact) : MOE4_OK;
    *accuracy = (moe4_accuracy){.op = c->op};
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        accuracy->errors[i] = (double)NAN;
        if (status == MOE4_OK && exact[i] && result->outputs[i])
            accuracy->errors[i] = relative_error(result->outputs[i], exact[i],
                                                 c->operands[i].elements, &accuracy->lost);
        free(exact[i]);
    }
    return status;
}

json_t *moe4_accuracy_to_json(const moe4_accuracy *accuracy) {
    json_t *errors = json_object();
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (is_stage(accuracy->op, i))
            json_object_set_new(errors, moe4_operators[accuracy->op]->operands[i].name,
                                isfinite(accuracy->errors[i]) ? json_real(accuracy->errors[i])
                                                              : json_null());
    return errors;
}
