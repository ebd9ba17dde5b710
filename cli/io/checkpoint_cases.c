#include "cli/io/checkpoint_cases.h"

#include "checkpoint/listing.h"
#include "cli/support/options.h"
#include "common/core/block.h"
#include "common/numeric/bf16.h"

#include <math.h>

static void note_lacking_layers(const moe4_checkpoint *checkpoint) {
    static const char lead[] =
        "moe4: note: the folder lacks these of the config's MoE layers, so 'all' leaves them out:";
    const int32_t *layers;
    int32_t count = moe4_checkpoint_lacking_layers(checkpoint, &layers);
    for (int32_t i = 0; i < count; i++)
        fprintf(stderr, "%s %d%s", i ? "," : lead, layers[i], i + 1 < count ? "" : "\n");
}

moe4_status moe4_choose_layers(const moe4_checkpoint *checkpoint, const char *choice, int32_t *one,
                               moe4_checkpoint_info *info) {
    *info = (moe4_checkpoint_info){.size = sizeof *info};
    MOE4_TRY(moe4_checkpoint_describe(checkpoint, info));
    if (choice && strcmp(choice, "all") == 0) {
        note_lacking_layers(checkpoint);
        return MOE4_OK;
    }
    info->layer_count = 1;
    if (choice) {
        int64_t number;
        MOE4_TRY(moe4_parse_integer("--layer", choice, 0, INT32_MAX, &number));
        *one = (int32_t)number;
        info->layers = one;
    }
    return MOE4_OK;
}

moe4_status moe4_describe_with_layer(const moe4_checkpoint *checkpoint, const moe4_layer_desc *desc,
                                     moe4_checkpoint_info *info) {
    MOE4_TRY(moe4_checkpoint_describe(checkpoint, info));
    info->experts = desc->up->experts;
    info->top_k = desc->router ? desc->router->top_k : info->top_k;
    return MOE4_OK;
}

moe4_status moe4_read_layer_input(moe4_checkpoint *checkpoint, int32_t layer, const char *path,
                                  moe4_input *input) {
    moe4_checkpoint_info model = {.size = sizeof model};
    moe4_layer_desc desc = {.size = sizeof desc};
    MOE4_TRY(moe4_checkpoint_describe(checkpoint, &model));
    MOE4_TRY(moe4_checkpoint_layer(checkpoint, layer, &desc));
    if (desc.up->columns != model.hidden &&
        moe4_input_read(path, model.hidden, desc.up->columns, input) == MOE4_OK)
        return MOE4_OK;
    return moe4_input_read(path, model.hidden, model.hidden, input);
}

moe4_status moe4_case_from_files(moe4_checkpoint *checkpoint, int32_t layer,
                                 const moe4_variant *variant, const moe4_input *input,
                                 moe4_case *c) {
    moe4_layer_desc desc = {.size = sizeof desc};
    *c = (moe4_case){0};
    MOE4_TRY(moe4_checkpoint_layer(checkpoint, layer, &desc));
    desc.variant = variant->name;
    if (input->top_k && input->hidden == desc.down->rows)
        return moe4_case_from_inputs(&desc, input->tokens, input->top_k, input->x, input->ids,
                                     input->weights, c);
    MOE4_TRY(moe4_checkpoint_require_router(checkpoint, layer));
    const void *tensors[MOE4_MAX_OPERANDS] = {[MOE4_BLOCK_X] = input->x,
                                              [MOE4_BLOCK_ROUTER_X] = input->router_x,
                                              [MOE4_BLOCK_TOKEN_IDS] = input->token_ids,
                                              [MOE4_BLOCK_IDS] = input->ids,
                                              [MOE4_BLOCK_WEIGHTS] = input->weights};
    if (!input->top_k) {
        MOE4_TRY(moe4_input_require_token_ids(input, desc.router->vocabulary));
        return moe4_case_from_tensors(MOE4_OP_BLOCK, &desc, input->tokens, desc.router->top_k,
                                      tensors, c);
    }
    /* The routed experts, between their latent projections. */
    desc.shared = NULL;
    desc.shared_gate = NULL;
    desc.output_norm = NULL;
    return moe4_case_from_tensors(MOE4_OP_BLOCK_WITH_ROUTES, &desc, input->tokens, input->top_k,
                                  tensors, c);
}

moe4_status moe4_check_router_input(const moe4_layer *layer, const moe4_case *c) {
    bool routes_on_x = c->op == MOE4_OP_BLOCK && !c->inputs[MOE4_BLOCK_ROUTER_X];
    return routes_on_x ? moe4_check_routes_on_x(layer) : MOE4_OK;
}

bool moe4_experts_had_effect(const moe4_result *result) {
    int position = moe4_operand_position(result->op, "d");
    const uint16_t *d = position < 0 ? NULL : result->outputs[position];
    for (size_t i = 0; d && i < result->operands[position].elements; i++)
        if (isfinite(moe4_bf16_to_f32(d[i])) && moe4_bf16_to_f32(d[i]) != 0)
            return true;
    return false;
}

moe4_status moe4_nothing_compared(void) {
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                     "nothing was compared: there is no token, or no route names an expert of the "
                     "layer, or the experts' outputs are all zero or not finite");
}

moe4_skipped_routes moe4_count_skipped_routes(const int32_t *ids, int64_t routes, int32_t experts) {
    moe4_skipped_routes skipped = {0, ids ? routes : 0};
    for (int64_t i = 0; i < skipped.of; i++)
        skipped.count += ids[i] < 0 || ids[i] >= experts;
    return skipped;
}

void moe4_print_skipped_routes(FILE *stream, const char *name, moe4_skipped_routes skipped) {
    if (skipped.count)
        moe4_say(stream,
                 "%s: %" PRId64 " of %" PRId64
                 " routes are skipped, since their ids name no expert",
                 name, skipped.count, skipped.of);
}

void moe4_report_skipped_routes(moe4_report *report, FILE *text, const char *name,
                                const moe4_case *c) {
    static const char key[] = "skipped_routes";
    moe4_skipped_routes skipped = moe4_count_skipped_routes(
        c->inputs[moe4_operand_position(c->op, "ids")],
        c->dims[MOE4_DIM_TOKENS] * c->dims[MOE4_DIM_TOP_K], c->desc.up->experts);
    json_int_t earlier = json_integer_value(json_object_get(report->properties, key));
    moe4_report_set(report, key, json_integer(earlier + skipped.count));
    moe4_print_skipped_routes(text, name, skipped);
}
