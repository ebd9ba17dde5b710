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

static void add_expert(XXH3_state_t *state, const moe4_bank *bank, int32_t expert) {
    const moe4_format_row *format = &moe4_formats[bank->format];
    float global_scale = bank->global_scales ? bank->global_scales[expert] : 1.0f;
    add_rows(state, bank->weights[expert], bank->rows, bank->columns * format->weight_bits / 8,
             bank->weight_stride);
    if (format->scale_columns)
        add_rows(state, bank->scales[expert], bank->rows, bank->columns / format->scale_columns,
                 bank->scale_stride);
    XXH3_128bits_update(state, &global_scale, sizeof global_scale);
    if (bank->biases)
        XXH3_128bits_update(state, bank->biases[expert], (size_t)bank->rows * sizeof(float));
}

static moe4_status put_bank(json_t *digests, const char *name, const moe4_bank *given) {
    moe4_bank bank;
    MOE4_TRY(moe4_bank_read(given, &bank));
    XXH3_state_t *state = XXH3_createState();
    if (!state)
        return no_memory();
    XXH3_128bits_reset(state);
    for (int32_t expert = 0; expert < bank.experts; expert++)
        add_expert(state, &bank, expert);
    moe4_digest digest = to_text(XXH3_128bits_digest(state));
    XXH3_freeState(state);
    return put(digests, name, digest);
}

static moe4_status put_layer(json_t *digests, const moe4_layer_desc *desc) {
    char text[MOE4_SPEC_NAME_SIZE];
    snprintf(text, sizeof text, "%d %d %" PRId64 " %" PRId64 " %s %s %s", desc->down->experts,
             desc->first_expert, desc->down->rows, desc->down->columns,
             moe4_formats[desc->up->format].name, moe4_formats[desc->down->format].name,
             moe4_activation_names[desc->activation]);
    MOE4_TRY(put(digests, "layer", moe4_digest_bytes(text, strlen(text))));
    MOE4_TRY(put_bank(digests, "gate", desc->gate));
    MOE4_TRY(put_bank(digests, "up", desc->up));
    return put_bank(digests, "down", desc->down);
}

static moe4_status put_tensors(json_t *digests, moe4_op op, const int64_t *dims,
                               void *const *tensors) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_operand *operand = &moe4_operators[op]->operands[i];
        if (tensors[i])
            MOE4_TRY(put(digests, operand->name,
                         moe4_digest_bytes(tensors[i], moe4_operand_bytes(operand, dims))));
    }
    return MOE4_OK;
}

static moe4_status keep_if_whole(moe4_status status, json_t **digests) {
    if (status != MOE4_OK) {
        json_decref(*digests);
        *digests = NULL;
    }
    return status;
}

moe4_status moe4_digest_inputs(const moe4_case *c, json_t **digests) {
    *digests = json_object();
    moe4_status status =
        moe4_operators[c->op]->takes_layer ? put_layer(*digests, &c->desc) : MOE4_OK;
    if (status == MOE4_OK)
        status = put_tensors(*digests, c->op, c->dims, c->inputs);
    return keep_if_whole(status, digests);
}

moe4_status moe4_digest_stages(const moe4_result *result, json_t **digests) {
    *digests = json_object();
    return keep_if_whole(put_tensors(*digests, result->op, result->dims, result->outputs), digests);
}
