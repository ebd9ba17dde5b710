#include "golden/digest.h"

#include "common/core/bank.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

static moe4_digest to_text(XXH128_hash_t hash) {
    moe4_digest digest;
    snprintf(digest.text, sizeof digest.text, "%016" PRIx64 "%016" PRIx64, (uint64_t)hash.high64,
             (uint64_t)hash.low64);
    return digest;
}

moe4_digest moe4_digest_bytes(const void *data, size_t bytes) {
    return to_text(XXH3_128bits(data, bytes));
}

static moe4_status no_memory(void) {
    return MOE4_FAIL(MOE4_ERROR_MEMORY, "no memory for a digest");
}

static moe4_status put(json_t *digests, const char *name, moe4_digest digest) {
    return json_object_set_new(digests, name, json_string(digest.text)) ? no_memory() : MOE4_OK;
}

static void add_rows(XXH3_state_t *state, const uint8_t *first, int64_t rows, int64_t row_bytes,
                     int64_t stride) {
    if (stride == row_bytes)
        XXH3_128bits_update(state, first, (size_t)(rows * row_bytes));
    else
        for (int64_t row = 0; row < rows; row++)
            XXH3_128bits_update(state, first + row * stride, (size_t)row_bytes);
}

static void add_expert(XXH3_state_t *state, const moe4_bank *bank, int32_t expert,
                       bool with_input_scale) {
    float global_scale = bank->global_scales ? bank->global_scales[expert] : 1.0f;
    int64_t scale_rows = moe4_bank_scale_rows(bank);
    int64_t scale_bytes = moe4_bank_scale_row_bytes(bank);
    add_rows(state, bank->weights[expert], bank->rows, moe4_bank_weight_row_bytes(bank),
             bank->weight_stride);
    if (bank->scales)
        add_rows(state, bank->scales[expert], scale_rows, scale_bytes, bank->scale_stride);
    if (bank->offsets)
        add_rows(state, bank->offsets[expert], scale_rows, scale_bytes, bank->scale_stride);
    if (moe4_formats[bank->format].chooses_scales)
        XXH3_128bits_update(state, &(uint8_t){(uint8_t)bank->scale_dtype}, 1);
    if (bank->format == MOE4_FORMAT_FP8) /* as many scales can cover other blocks */
        XXH3_128bits_update(state, (int64_t[]){scale_rows, scale_bytes}, 2 * sizeof(int64_t));
    XXH3_128bits_update(state, &global_scale, sizeof global_scale);
    if (bank->biases)
        XXH3_128bits_update(state, bank->biases[expert], (size_t)bank->rows * sizeof(float));
    if (with_input_scale && bank->input_scales)
        XXH3_128bits_update(state, &bank->input_scales[expert], sizeof(float));
}

/* A bank that is NULL has no digest. */
static moe4_status put_bank(json_t *digests, const char *name, const moe4_bank *given,
                            bool with_input_scales) {
    moe4_bank bank;
    if (!given)
        return MOE4_OK;
    MOE4_TRY(given->experts == 1 ? moe4_bank_read_matrix(given, true, &bank)
                                 : moe4_bank_read(given, &bank));
    XXH3_state_t *state = XXH3_createState();
    if (!state)
        return no_memory();
    XXH3_128bits_reset(state);
    for (int32_t expert = 0; expert < bank.experts; expert++)
        add_expert(state, &bank, expert, with_input_scales);
    moe4_digest digest = to_text(XXH3_128bits_digest(state));
    XXH3_freeState(state);
    return put(digests, name, digest);
}

static moe4_status put_text(json_t *digests, const char *name, const char *text) {
    return put(digests, name, moe4_digest_bytes(text, strlen(text)));
}

static bool reads_input_scales(const moe4_variant *variant, const moe4_bank *bank) {
    return moe4_variant_has_e4m3_inputs(variant) ? bank->input_scaling == MOE4_SCALING_STATIC
                                                 : moe4_variant_quantizes_inputs(variant);
}

/* To state a default changes no digest. */
static void append_if_unusual(char *text, const char *name, float value, float usual) {
    if (value != 0 && value != usual)
        moe4_append_to_name(text, " %s %.9g", name, (double)value);
}

/* `names` are those of the description, gate, up and down. */
static moe4_status put_layer(json_t *digests, const char *const *names,
                             const moe4_layer_desc *desc) {
    const moe4_bank *up = desc->up ? desc->up : desc->down;
    const moe4_variant *variant;
    char text[MOE4_SPEC_NAME_SIZE];
    MOE4_TRY(moe4_find_variant(desc->variant, &variant));
    snprintf(text, sizeof text, "%d %d %" PRId64 " %" PRId64 " %s %s %s", desc->down->experts,
             desc->first_expert, desc->down->rows, desc->down->columns,
             moe4_formats[up->format].name, moe4_formats[desc->down->format].name,
             moe4_activation_names[desc->activation]);
    if (!desc->gate || desc->gate->format != up->format)
        moe4_append_to_name(text, " gate %s",
                            desc->gate ? moe4_formats[desc->gate->format].name : "none");
    if (moe4_activation_needs_gate(desc->activation))
        moe4_append_to_name(text, " limit %.9g", (double)desc->activation_limit);
    moe4_constants usual =
        moe4_constants_of(desc->activation, (moe4_constants){.limit = desc->activation_limit});
    append_if_unusual(text, "up_limit", desc->activation_up_limit, usual.up_limit);
    append_if_unusual(text, "alpha", desc->activation_alpha, usual.alpha);
    append_if_unusual(text, "offset", desc->activation_offset, usual.offset);
    if (desc->weights_scale_input)
        moe4_append_to_name(text, " weights_scale_input");
    if (moe4_variant_has_e4m3_inputs(variant))
        moe4_append_to_name(text, " input_scaling %d %d", (int)up->input_scaling,
                            (int)desc->down->input_scaling);
    MOE4_TRY(put_text(digests, names[0], text));

    MOE4_TRY(put_bank(digests, names[1], desc->gate, reads_input_scales(variant, up)));
    MOE4_TRY(put_bank(digests, names[2], desc->up, reads_input_scales(variant, up)));
    return put_bank(digests, names[3], desc->down, reads_input_scales(variant, desc->down));
}

static void append_vector(char *text, const float *values, int64_t count) {
    moe4_append_to_name(
        text, " %s", values ? moe4_digest_bytes(values, (size_t)count * sizeof *values).text : "-");
}

static moe4_status put_router(json_t *digests, const moe4_router *router) {
    char text[MOE4_SPEC_NAME_SIZE];
    snprintf(text, sizeof text, "%d %d %d %d %d %.9g %.9g", (int)router->scoring, router->top_k,
             router->normalize != 0, router->groups, router->top_groups, (double)router->scale,
             (double)router->norm_epsilon);
    append_vector(text, router->selection_bias, router->logits->rows);
    append_vector(text, router->expert_scales, router->logits->rows);
    append_vector(text, router->norm_scales, router->logits->columns);
    append_if_unusual(text, "groups_by_best", router->groups_by_best != 0, 0);
    append_if_unusual(text, "bias_on_logits", router->bias_on_logits != 0, 0);
    append_if_unusual(text, "logit_cap", router->logit_cap, 0);
    append_if_unusual(text, "sum_epsilon", router->sum_epsilon, 1e-20f);
    MOE4_TRY(put_text(digests, "routing", text));
    size_t table_bytes = (size_t)(router->vocabulary * router->top_k) * sizeof(int32_t);
    if (router->token_experts)
        MOE4_TRY(
            put(digests, "token_experts", moe4_digest_bytes(router->token_experts, table_bytes)));
    return put_bank(digests, "router", router->logits, false);
}

static moe4_status put_norms(json_t *digests, const moe4_layer_desc *desc) {
    const moe4_norm *norms[MOE4_NORM_COUNT] = {desc->latent_in_norm, desc->expert_norm,
                                               desc->latent_out_norm, desc->output_norm};
    for (int which = 0; which < MOE4_NORM_COUNT; which++) {
        const moe4_norm *norm = norms[which];
        if (!norm)
            continue;
        bool is_wide = which == MOE4_NORM_OUTPUT && desc->latent_out;
        char text[MOE4_SPEC_NAME_SIZE];
        snprintf(text, sizeof text, "%.9g %d", (double)norm->epsilon, norm->scales_first != 0);
        append_vector(text, norm->scales, (is_wide ? desc->latent_out : desc->down)->rows);
        MOE4_TRY(put_text(digests, moe4_norm_names[which], text));
    }
    return MOE4_OK;
}

static moe4_status put_block(json_t *digests, const moe4_layer_desc *desc) {
    static const char *const shared[] = {"shared.layer", "shared.gate", "shared.up", "shared.down"};
    if (desc->router)
        MOE4_TRY(put_router(digests, desc->router));
    if (desc->shared)
        MOE4_TRY(put_layer(digests, shared, desc->shared));
    MOE4_TRY(put_norms(digests, desc));
    MOE4_TRY(put_bank(digests, "shared_gate", desc->shared_gate, false));
    MOE4_TRY(put_bank(digests, "latent_in", desc->latent_in, false));
    return put_bank(digests, "latent_out", desc->latent_out, false);
}

static moe4_status put_tensors(json_t *digests, const moe4_resolved_operand *operands,
                               void *const *tensors) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (tensors[i])
            MOE4_TRY(
                put(digests, operands[i].name, moe4_digest_bytes(tensors[i], operands[i].bytes)));
    return MOE4_OK;
}

moe4_status moe4_digest_inputs(const moe4_case *c, json_t **digests) {
    static const char *const routed[] = {"layer", "gate", "up", "down"};
    *digests = json_object();
    if (moe4_operators[c->op]->takes_layer)
        MOE4_TRY(put_layer(*digests, routed, &c->desc));
    if (moe4_op_takes(c->op, MOE4_TAKES_ROUTER))
        MOE4_TRY(put_block(*digests, &c->desc));
    return put_tensors(*digests, c->operands, c->inputs);
}

moe4_status moe4_digest_stages(const moe4_result *result, json_t **digests) {
    *digests = json_object();
    return put_tensors(*digests, result->operands, result->outputs);
}
