#include "cli/bench/weights.h"

#include "common/core/bank.h"

moe4_case_spec moe4_shared_spec(const moe4_case_spec *routed, const moe4_bench_block *block) {
    moe4_case_spec spec = *routed;
    spec.seed++;
    spec.experts = spec.top_k = 1;
    spec.first_expert = 0;
    if (block->shared_intermediate)
        spec.intermediate = block->shared_intermediate;
    if (block->has_shared_format)
        spec.gate_up_format = spec.down_format = block->shared_format;
    if (!moe4_variant_takes_format(moe4_spec_variant(&spec), spec.down_format))
        spec.variant = NULL;
    return spec;
}

/* A trained bias evens the loads out. The generator's outweighs the scores, and would send most
 * tokens to the same few experts. */
static moe4_status weaken_selection_bias(moe4_bench_weights *weights) {
    moe4_router *router = &weights->router;
    if (!router->selection_bias)
        return MOE4_OK;
    float *bias = moe4_arena_alloc(&weights->routed.arena, router->logits->rows, sizeof *bias);
    for (int64_t row = 0; bias && row < router->logits->rows; row++)
        bias[row] = router->selection_bias[row] * 0x1p-12f;
    router->selection_bias = bias;
    return bias ? MOE4_OK : MOE4_ERROR_MEMORY;
}

moe4_status moe4_bench_weights_generate(moe4_bench_weights *weights, const moe4_case_spec *spec,
                                        const moe4_bench_block *block) {
    moe4_case_spec whole = *spec;
    if (block) {
        whole.op = MOE4_OP_BLOCK;
        whole.block = block->parts;
    }
    MOE4_TRY(moe4_case_generate(&whole, &weights->routed));
    weights->desc = weights->routed.desc;
    if (!block)
        return MOE4_OK;
    weights->router = *weights->desc.router;
    weights->desc.router = &weights->router;
    if (weights->desc.shared) { /* the generator's own has no choice of width or format */
        const moe4_case_spec shared = moe4_shared_spec(spec, block);
        MOE4_TRY(moe4_case_generate(&shared, &weights->shared));
        weights->desc.shared = &weights->shared.desc;
    }
    return weaken_selection_bias(weights);
}

void moe4_bench_weights_free(moe4_bench_weights *weights) {
    moe4_case_free(&weights->routed);
    moe4_case_free(&weights->shared);
}

/* Copies the `bytes` of each entry to the device, and points the entries there. */
static moe4_status stage_array(moe4_staged_weights *staged, int32_t experts, int64_t bytes,
                               const void *const **entries, void **memory) {
    if (!*entries)
        return MOE4_OK;
    const void **moved = moe4_arena_alloc(&staged->entries, experts, sizeof *moved);
    if (!moved)
        return MOE4_ERROR_MEMORY;
    MOE4_TRY(moe4_device_alloc(staged->device, (size_t)(experts * bytes), memory));
    for (int32_t expert = 0; expert < experts; expert++) {
        void *to = (uint8_t *)*memory + expert * bytes;
        MOE4_TRY(moe4_device_upload(staged->device, to, (*entries)[expert], (size_t)bytes));
        moved[expert] = to;
    }
    *entries = moved;
    return MOE4_OK;
}

static moe4_status stage_bank(moe4_staged_weights *staged, moe4_bank *bank, void **memory) {
    int64_t weight_bytes =
        (bank->rows - 1) * bank->weight_stride + moe4_bank_weight_row_bytes(bank);
    int64_t scale_bytes =
        (moe4_bank_scale_rows(bank) - 1) * bank->scale_stride + moe4_bank_scale_row_bytes(bank);
    bank->in_gpu_memory = staged->device->is_gpu;
    MOE4_TRY(stage_array(staged, bank->experts, weight_bytes, &bank->weights, &memory[0]));
    MOE4_TRY(stage_array(staged, bank->experts, scale_bytes, &bank->scales, &memory[1]));
    return stage_array(staged, bank->experts, scale_bytes, &bank->offsets, &memory[2]);
}

moe4_status moe4_stage_weights(moe4_staged_weights *staged, moe4_device *device,
                               const moe4_layer_desc *desc) {
    staged->device = device;
    staged->desc = *desc;
    const moe4_bank **banks[] = {&staged->desc.gate, &staged->desc.up, &staged->desc.down};
    for (moe4_projection p = desc->gate ? MOE4_GATE : MOE4_UP; p < MOE4_PROJECTION_COUNT; p++) {
        MOE4_TRY(moe4_bank_read(*banks[p], &staged->banks[p]));
        MOE4_TRY(stage_bank(staged, &staged->banks[p], staged->memory[p]));
        *banks[p] = &staged->banks[p];
    }
    return MOE4_OK;
}

void moe4_staged_weights_free(moe4_staged_weights *staged) {
    for (int p = 0; p < MOE4_PROJECTION_COUNT && staged->device; p++)
        for (int array = 0; array < 3; array++)
            moe4_device_free(staged->device, staged->memory[p][array]);
    moe4_arena_free(&staged->entries);
    *staged = (moe4_staged_weights){0};
}
