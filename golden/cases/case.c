#include "golden/cases/case.h"

#include "golden/cases/generators.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

moe4_status moe4_case_create_layer(const moe4_case *c, moe4_device *device, moe4_layer **layer) {
    *layer = NULL;
    if (moe4_op_takes(c->op, MOE4_TAKES_LINEAR))
        return moe4_linear_create(device, c->desc.down, layer);
    return moe4_operators[c->op]->takes_layer ? moe4_layer_create(device, &c->desc, layer)
                                              : MOE4_OK;
}

moe4_call moe4_case_call(const moe4_case *c, const moe4_layer *layer) {
    moe4_call call = {.op = c->op, .layer = moe4_operators[c->op]->takes_layer ? layer : NULL};
    memcpy(call.dims, c->dims, sizeof call.dims);
    memcpy(call.settings, c->settings, sizeof call.settings);
    return call;
}

static moe4_status resolve_on(moe4_case *c, const moe4_layer *layer) {
    moe4_call call = moe4_case_call(c, layer);
    moe4_signature signature;
    MOE4_TRY(moe4_resolve(&call, &signature));
    memcpy(c->dims, signature.dims, sizeof c->dims);
    memcpy(c->operands, signature.operands, sizeof c->operands);
    return MOE4_OK;
}

/* Operands depend on the layer, which the CPU builds without copying its weights. */
static moe4_status resolve_operands(moe4_case *c) {
    if (!moe4_operators[c->op]->takes_layer)
        return resolve_on(c, NULL);
    moe4_device *cpu;
    moe4_layer *layer;
    MOE4_TRY(moe4_cpu_open(NULL, &cpu));
    moe4_status status = moe4_case_create_layer(c, cpu, &layer);
    if (status == MOE4_OK)
        status = resolve_on(c, layer);
    moe4_layer_destroy(layer);
    moe4_device_close(cpu);
    return status;
}

/* `given` has the bit 1 << position of each optional input that is wanted. */
static moe4_status allocate_inputs(moe4_case *c, uint32_t given) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_resolved_operand *operand = &c->operands[i];
        if (operand->role != MOE4_ROLE_INPUT || (operand->is_optional && !(given >> i & 1)))
            continue;
        c->inputs[i] = malloc(operand->bytes ? operand->bytes : 1);
        if (!c->inputs[i])
            return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for the %zu bytes of %s",
                             operand->bytes, operand->name);
    }
    return MOE4_OK;
}

static uint32_t given_inputs(const void *const *inputs) {
    uint32_t given = 0;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        given |= inputs[i] ? 1u << i : 0;
    return given;
}

static moe4_status keep_if_whole(moe4_status status, moe4_case *c) {
    if (status != MOE4_OK)
        moe4_case_free(c);
    return status;
}

/* With no `desc`, the layer is generated too. */
static moe4_status generate(const moe4_case_spec *given, const moe4_layer_desc *desc,
                            moe4_case *out) {
    const moe4_case_spec spec = moe4_spec_settled(given);
    *out = (moe4_case){.op = spec.op};
    memcpy(out->settings, spec.settings, sizeof out->settings);
    MOE4_TRY(moe4_spec_dims(&spec, out->dims));
    if (desc)
        out->desc = *desc;
    else if (moe4_operators[spec.op]->takes_layer)
        MOE4_TRY(moe4_generate_layer(&spec, out));
    MOE4_TRY(resolve_operands(out));
    MOE4_TRY(allocate_inputs(out, spec.optional_inputs));
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        if (!out->inputs[i] || !out->operands[i].bytes)
            continue;
        if (i == MOE4_BLOCK_TOKEN_IDS && moe4_op_takes(spec.op, MOE4_TAKES_ROUTER))
            moe4_generate_token_ids(&spec, out->desc.router->vocabulary, out->inputs[i]);
        else
            moe4_generate_input(&spec, i, &out->operands[i], out->inputs[i]);
    }
    return MOE4_OK;
}

moe4_status moe4_case_generate(const moe4_case_spec *spec, moe4_case *out) {
    return keep_if_whole(generate(spec, NULL, out), out);
}

moe4_status moe4_case_generate_inputs(const moe4_case_spec *spec, const moe4_layer_desc *desc,
                                      moe4_case *out) {
    moe4_case_spec sized = *spec;
    sized.experts = desc->down->experts;
    sized.first_expert = desc->first_expert;
    sized.hidden = desc->down->rows;
    sized.intermediate = desc->down->columns;
    return keep_if_whole(generate(&sized, desc, out), out);
}

static moe4_status copy_inputs(const void *const *inputs, moe4_case *out) {
    MOE4_TRY(resolve_operands(out));
    MOE4_TRY(allocate_inputs(out, given_inputs(inputs)));
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (out->inputs[i] && inputs[i])
            memcpy(out->inputs[i], inputs[i], out->operands[i].bytes);
    return MOE4_OK;
}

moe4_status moe4_case_from_tensors(moe4_op op, const moe4_layer_desc *desc, int64_t tokens,
                                   int32_t top_k, const void *const *inputs, moe4_case *out) {
    *out = (moe4_case){
        .op = op, .dims = {[MOE4_DIM_TOKENS] = tokens, [MOE4_DIM_TOP_K] = top_k}, .desc = *desc};
    return keep_if_whole(copy_inputs(inputs, out), out);
}

moe4_status moe4_case_from_inputs(const moe4_layer_desc *desc, int64_t tokens, int32_t top_k,
                                  const void *x, const int32_t *ids, const float *weights,
                                  moe4_case *out) {
    const void *inputs[MOE4_MAX_OPERANDS] = {
        [MOE4_LAYER_X] = x, [MOE4_LAYER_IDS] = ids, [MOE4_LAYER_WEIGHTS] = weights};
    return moe4_case_from_tensors(MOE4_OP_FORWARD, desc, tokens, top_k, inputs, out);
}

static moe4_status select_tokens(const moe4_case *from, const int64_t *tokens, int64_t count,
                                 moe4_case *out) {
    for (int64_t t = 0; t < count; t++)
        if (tokens[t] < 0 || tokens[t] >= from->dims[MOE4_DIM_TOKENS])
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the case has no token %" PRId64, tokens[t]);
    out->dims[MOE4_DIM_TOKENS] = count;
    for (moe4_resolved_operand *o = out->operands; o < out->operands + MOE4_MAX_OPERANDS; o++) {
        if (o->token_bytes) {
            o->shape[0] = count;
            o->elements = (size_t)count * o->token_elements;
            o->bytes = (size_t)count * o->token_bytes;
        }
    }
    MOE4_TRY(allocate_inputs(out, given_inputs((const void *const *)from->inputs)));

    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        size_t bytes = out->operands[i].token_bytes;
        if (!out->inputs[i] || !from->inputs[i])
            continue;
        if (bytes == 0)
            memcpy(out->inputs[i], from->inputs[i], out->operands[i].bytes);
        for (int64_t t = 0; t < count; t++)
            memcpy((uint8_t *)out->inputs[i] + (size_t)t * bytes,
                   (const uint8_t *)from->inputs[i] + (size_t)tokens[t] * bytes, bytes);
    }
    return MOE4_OK;
}

moe4_status moe4_case_select(const moe4_case *from, const int64_t *tokens, int64_t count,
                             moe4_case *out) {
    *out = *from;
    out->arena = (moe4_arena){0};
    memset((void *)out->inputs, 0, sizeof out->inputs);
    return keep_if_whole(select_tokens(from, tokens, count, out), out);
}

void moe4_case_free(moe4_case *c) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        free(c->inputs[i]);
    moe4_arena_free(&c->arena);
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
