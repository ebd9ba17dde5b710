/* An explanation for a program. */
#include "cli/explain/explanation.h"

static json_t *index_or_null(int64_t index) {
    return index == MOE4_NO_INDEX ? json_null() : json_integer(index);
}

static json_t *number_if(bool exists, double value) {
    return exists ? moe4_json_number(value) : json_null();
}

static json_t *describe_route(const moe4_explained_route *route, bool has_router) {
    return json_pack("{si sb so so so}", "expert", route->expert, "skipped", route->is_skipped,
                     "weight", moe4_json_number(route->weight), "exact_weight",
                     number_if(has_router, route->exact_weight), "logit",
                     number_if(has_router, route->logit));
}

static json_t *describe_product(const moe4_sum *sum, const moe4_product *p) {
    return json_pack(
        "{so so so so so so so so so}", "weight_code", index_or_null(p->weight_code),
        "weight_scale", number_if(p->weight_code != MOE4_NO_INDEX, p->weight_scale),
        "weight_offset", number_if(moe4_formats[sum->format].is_affine, p->weight_offset), "weight",
        moe4_json_number(p->weight), "exact_weight", moe4_json_number(p->exact_weight), "source",
        moe4_json_number(p->source), "input_code", index_or_null(p->input_code), "input_scale",
        number_if(p->input_code != MOE4_NO_INDEX, p->input_scale), "input",
        moe4_json_number(p->input));
}

static json_t *describe_step(const moe4_sum *sum, const moe4_sum_step *step) {
    bool promotes = sum->traits.has_segments && step->taken.columns == 0;
    return json_pack("{so sI so so so so ss so so}", "first_column",
                     index_or_null(step->taken.columns ? step->taken.first_column : MOE4_NO_INDEX),
                     "columns", (json_int_t)step->taken.columns, "lane",
                     index_or_null(step->taken.lane), "added_lane",
                     index_or_null(step->taken.added_lane), "factor",
                     number_if(promotes, sum->products[step->taken.first_column].factor), "value",
                     moe4_json_number(step->taken.value), "bits",
                     moe4_format_bits(MOE4_F32, moe4_f32_bits(step->taken.value)).text, "exact",
                     moe4_json_number(step->exact), "rounding", moe4_json_number(step->rounding));
}

static json_t *describe_sum(const moe4_sum *sum, moe4_detail detail) {
    if (!sum->columns)
        return json_null();
    json_t *steps = json_array();
    json_t *products = detail == MOE4_ALL_PRODUCTS ? json_array() : json_null();
    for (int64_t i = 0; i < sum->step_count; i++)
        steps = moe4_json_append(steps, describe_step(sum, &sum->steps[i]));
    for (int64_t k = 0; k < sum->columns && detail == MOE4_ALL_PRODUCTS; k++)
        products = moe4_json_append(products, describe_product(sum, &sum->products[k]));
    return json_pack("{ss ss sI so so}", "rule", sum->traits.sum_name, "format",
                     moe4_formats[sum->format].name, "largest", (json_int_t)sum->largest, "steps",
                     steps, "products", products);
}

static json_t *describe_operation(const moe4_operation *operation) {
    moe4_dtype dtype = operation->dtype;
    return json_pack(
        "{ss ss so ss so}", "formula", operation->formula, "dtype", moe4_dtypes[dtype].name,
        "value", moe4_json_number((double)moe4_value_of_bits(dtype, operation->bits)), "bits",
        moe4_format_bits(dtype, operation->bits).text, "exact", moe4_json_number(operation->exact));
}

static json_t *describe_part(const moe4_part *part, moe4_detail detail) {
    json_t *operands = json_object(), *operations = json_array();
    for (int i = 0; i < part->operand_count; i++)
        operands = moe4_json_merge(operands, json_pack("{so}", part->operands[i].name,
                                                       moe4_json_number(part->operands[i].value)));
    for (int i = 0; i < part->operation_count; i++)
        operations = moe4_json_append(operations, describe_operation(&part->operations[i]));
    return json_pack("{ss so so so so so so so}", "stage", part->stage, "slot",
                     index_or_null(part->slot), "expert", index_or_null(part->expert), "channel",
                     index_or_null(part->channel), "operands", operands, "sum",
                     describe_sum(&part->sum, detail), "operations", operations, "float64",
                     number_if(part->has_reference, part->reference));
}

json_t *moe4_explanation_to_json(const moe4_explanation *explanation, moe4_detail detail) {
    const moe4_explained_route *next = &explanation->runner_up;
    json_t *routes = json_array(), *parts = json_array();
    for (int slot = 0; slot < explanation->top_k; slot++)
        routes = moe4_json_append(
            routes, describe_route(&explanation->routes[slot], explanation->has_router));
    for (int i = 0; i < explanation->part_count; i++)
        parts = moe4_json_append(parts, describe_part(&explanation->parts[i], detail));
    return json_pack(
        "{so so so}", "routes", routes, "runner_up",
        next->expert == MOE4_NO_INDEX
            ? json_null()
            : json_pack("{si so}", "expert", next->expert, "logit", moe4_json_number(next->logit)),
        "parts", parts);
}
