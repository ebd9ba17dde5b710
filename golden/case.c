#include "golden/case.h"

#include "golden/generators.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

size_t moe4_elements_per_token(const moe4_operand *operand, const int64_t *dims) {
    if (operand->rank == 0 || operand->shape[0].fixed || operand->shape[0].dim != MOE4_DIM_TOKENS)
        return 0;
    int64_t one_token[MOE4_DIM_COUNT];
    memcpy(one_token, dims, sizeof one_token);
    one_token[MOE4_DIM_TOKENS] = 1;
    return moe4_operand_elements(operand, one_token);
}

static size_t bytes_per_token(const moe4_operand *operand, const int64_t *dims) {
    return moe4_elements_per_token(operand, dims) * (size_t)moe4_dtypes[operand->dtype].bits / 8;
}

static moe4_status allocate_inputs(moe4_case *c) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_operand *operand = &moe4_operators[c->op]->operands[i];
        if (moe4_operand_role(operand, NULL) != MOE4_ROLE_INPUT)
            continue;
        size_t bytes = moe4_operand_bytes(operand, c->dims);
        c->inputs[i] = malloc(bytes ? bytes : 1);
        if (!c->inputs[i]) {
            moe4_case_free(c);
            return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for the %zu bytes of %s", bytes,
                             operand->name);
        }
    }
    return MOE4_OK;
}

/* An operand's name says what it holds, so a new operator's inputs need no code of their own. */
static void generate_token(const moe4_case_spec *spec, const moe4_operand *operand, int64_t token,
                           size_t count, void *out) {
    bool is_ids = strcmp(operand->name, "ids") == 0;
    moe4_extent last = operand->shape[operand->rank - 1];

    if (is_ids || strcmp(operand->name, "weights") == 0) {
        int32_t ids[MOE4_MAX_TOP_K];
        uint32_t weights[MOE4_MAX_TOP_K];
        moe4_generate_routes(spec, token, ids, weights);
        memcpy(out, is_ids ? (void *)ids : (void *)weights, count * sizeof *ids);
    } else if (operand->dtype == MOE4_BF16 && !last.fixed && last.dim == MOE4_DIM_HIDDEN) {
        for (int32_t slot = 0; slot < (int64_t)count / spec->hidden; slot++)
            moe4_generate_activations(spec, token, slot, (uint16_t *)out + slot * spec->hidden);
    } else {
        moe4_generate_elements(spec, operand, token, count, out);
    }
}

static void generate_input(const moe4_case_spec *spec, const moe4_operand *operand,
                           const int64_t *dims, uint8_t *out) {
    size_t count = moe4_elements_per_token(operand, dims), bytes = bytes_per_token(operand, dims);
    if (count == 0) {
        moe4_generate_elements(spec, operand, 0, moe4_operand_elements(operand, dims), out);
        return;
    }
#pragma omp parallel for if ((size_t)spec->tokens * bytes > MOE4_PARALLEL_BYTES)
    for (int64_t t = 0; t < spec->tokens; t++)
        generate_token(spec, operand, spec->first_token + t, count, out + (size_t)t * bytes);
}

static moe4_status generate_inputs(const moe4_case_spec *spec, moe4_case *out) {
    *out = (moe4_case){.op = spec->op};
    MOE4_TRY(moe4_spec_dims(spec, out->dims));
    MOE4_TRY(allocate_inputs(out));
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (out->inputs[i])
            generate_input(spec, &moe4_operators[out->op]->operands[i], out->dims, out->inputs[i]);
    return MOE4_OK;
}

moe4_status moe4_case_generate(const moe4_case_spec *spec, moe4_case *out) {
    MOE4_TRY(generate_inputs(spec, out));
    if (!moe4_operators[spec->op]->takes_layer)
        return MOE4_OK;
    moe4_status status = moe4_generate_layer(spec, out);
    if (status != MOE4_OK)
        moe4_case_free(out);
    return status;
}

static moe4_case_spec with_layer_sizes(moe4_case_spec spec, const moe4_layer_desc *desc) {
    spec.experts = desc->down->experts;
    spec.first_expert = desc->first_expert;
    spec.hidden = desc->down->rows;
    spec.intermediate = desc->down->columns;
    return spec;
}

moe4_status moe4_case_generate_inputs(const moe4_case_spec *spec, const moe4_layer_desc *desc,
                                      moe4_case *out) {
    moe4_case_spec sized = with_layer_sizes(*spec, desc);
    MOE4_TRY(generate_inputs(&sized, out));
    out->desc = *desc;
    return MOE4_OK;
}

moe4_status moe4_case_from_inputs(const moe4_layer_desc *desc, int64_t tokens, int32_t top_k,
                                  const void *x, const int32_t *ids, const float *weights,
                                  moe4_case *out) {
    const void *given[MOE4_MAX_OPERANDS] = {
        [MOE4_LAYER_X] = x, [MOE4_LAYER_IDS] = ids, [MOE4_LAYER_WEIGHTS] = weights};
    moe4_case_spec sizes = with_layer_sizes(
        (moe4_case_spec){.op = MOE4_OP_FORWARD, .tokens = tokens, .top_k = top_k}, desc);

    *out = (moe4_case){.op = MOE4_OP_FORWARD, .desc = *desc};
    MOE4_TRY(moe4_spec_dims(&sizes, out->dims));
    MOE4_TRY(allocate_inputs(out));
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (out->inputs[i] && given[i])
            memcpy(out->inputs[i], given[i],
                   moe4_operand_bytes(&moe4_operators[out->op]->operands[i], out->dims));
    return MOE4_OK;
}

moe4_status moe4_case_select(const moe4_case *from, const int64_t *tokens, int64_t count,
                             moe4_case *out) {
    *out = (moe4_case){.op = from->op, .desc = from->desc};
    for (int64_t t = 0; t < count; t++)
        if (tokens[t] < 0 || tokens[t] >= from->dims[MOE4_DIM_TOKENS])
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the case has no token %" PRId64, tokens[t]);
    memcpy(out->dims, from->dims, sizeof out->dims);
    out->dims[MOE4_DIM_TOKENS] = count;
    MOE4_TRY(allocate_inputs(out));

    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        if (!out->inputs[i])
            continue;
        const moe4_operand *operand = &moe4_operators[out->op]->operands[i];
        size_t bytes = bytes_per_token(operand, out->dims);
        if (bytes == 0)
            memcpy(out->inputs[i], from->inputs[i], moe4_operand_bytes(operand, out->dims));
        for (int64_t t = 0; t < count; t++)
            memcpy((uint8_t *)out->inputs[i] + (size_t)t * bytes,
                   (const uint8_t *)from->inputs[i] + (size_t)tokens[t] * bytes, bytes);
    }
    return MOE4_OK;
}

void moe4_case_free(moe4_case *c) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        free(c->inputs[i]);
    moe4_case_banks_free(c->banks);
    *c = (moe4_case){0};
}

int64_t moe4_sample_tokens(int64_t tokens, int64_t most, int64_t *sample) {
    if (tokens <= most) {
        for (int64_t t = 0; t < tokens; t++)
            sample[t] = t;
        return tokens;
    }
    /* A place that varies within each span, so that the sample meets every position in a tile. */
    moe4_stream stream = moe4_stream_at(0, (uint64_t)tokens);
    int64_t spans = most - 2;
    sample[0] = 0;
    for (int64_t span = 0; span < spans; span++) {
        int64_t begin = span * (tokens - 2) / spans, end = (span + 1) * (tokens - 2) / spans;
        sample[1 + span] = 1 + begin + moe4_draw_below(&stream, (uint32_t)(end - begin));
    }
    sample[most - 1] = tokens - 1;
    return most;
}
