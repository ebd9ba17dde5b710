#include "tests/cpu/peer_support.h"

#include "common/core/bank.h"

#include <math.h>

int peer_count(void) {
    int count;
    moe4_peers(&count);
    return count;
}

const moe4_peer *peer_at(int row) {
    int count;
    return &moe4_peers(&count)[row];
}

const char *peer_name(int row) {
    return peer_at(row)->name;
}

const moe4_peer *peer_named(const char *name) {
    const moe4_variant *variant = NULL;
    CHECK_OK(moe4_find_any_variant(name, &variant));
    return variant->peer;
}

static int64_t rounded_up(int64_t width, int multiple) {
    return multiple ? (width + multiple - 1) / multiple * multiple : width;
}

moe4_case_spec peer_spec(const moe4_peer *peer, moe4_case_spec spec) {
    static const moe4_fp8_scale_kind scales[] = {[MOE4_SCALES_BY_BLOCK] = MOE4_FP8_BLOCKS,
                                                 [MOE4_SCALES_BY_CHANNEL] = MOE4_FP8_ROWS,
                                                 [MOE4_SCALES_BY_TENSOR] = MOE4_FP8_TENSOR};
    const moe4_peer_kernel *kernel = peer->row->kernel;
    unsigned formats = kernel->formats;
    for (uint64_t left = spec.seed % (uint64_t)__builtin_popcount(formats); left; left--)
        formats &= formats - 1;
    spec.gate_up_format = spec.down_format = (moe4_format)__builtin_ctz(formats);
    if (kernel->gate_up.input != MOE4_INPUT_BF16) { /* which gives it input scales */
        bool is_fp8 = kernel->gate_up.input == MOE4_INPUT_E4M3;
        CHECK_OK(moe4_find_variant(is_fp8 ? "w8a8" : "w4a4", &spec.variant));
        spec.input_scaling = spec.down_scaling = MOE4_SCALING_STATIC;
        spec.scale_dtype = MOE4_F32;
        spec.fp8_scales = scales[kernel->scales];
    }
    spec.hidden = rounded_up(spec.hidden, kernel->width_multiple);
    spec.intermediate = rounded_up(spec.intermediate, kernel->width_multiple);
    if (kernel->loads_four_bits) {
        spec.group_size = 32;
        if (!peer->rules.marlin.processors)
            spec.scale_dtype = MOE4_BF16;
        spec.hidden = rounded_up(spec.hidden, 64);
        spec.intermediate = spec.intermediate > 32 ? spec.intermediate : 64;
        spec.bias &= spec.gate_up_format == MOE4_FORMAT_MXFP4;
    }
    spec.bias &= kernel->takes_biases;
    spec.weights_scale_input &= kernel->takes_weights_on_input;
    moe4_spec_fit(&spec);
    return spec;
}

static void store_float(const uint8_t *elements, moe4_dtype dtype, int64_t index, float value) {
    uint16_t narrow = dtype == MOE4_F16 ? moe4_f32_to_f16(value) : moe4_f32_to_bf16(value);
    size_t bytes = dtype == MOE4_F32 ? sizeof value : sizeof narrow;
    memcpy((uint8_t *)elements + (size_t)index * bytes,
           dtype == MOE4_F32 ? (void *)&value : (void *)&narrow, bytes);
}

/* The scales shrink to what f16 holds eight times. */
static void set_zero_points_to_8(const moe4_bank *callers) {
    moe4_bank bank;
    CHECK_OK(moe4_bank_read(callers, &bank));
    for (int64_t i = 0; i < bank.experts * bank.rows; i++) {
        int32_t expert = (int32_t)(i / bank.rows);
        const uint8_t *scales = moe4_bank_scale_row(&bank, expert, i % bank.rows);
        const uint8_t *offsets = moe4_bank_offset_row(&bank, expert, i % bank.rows);
        for (int64_t group = 0; group < bank.columns / bank.group_size; group++) {
            float scale = fmodf(moe4_float_at(scales, bank.scale_dtype, group), 0x1p12f);
            store_float(scales, bank.scale_dtype, group, scale);
            store_float(offsets, bank.scale_dtype, group, -8 * scale);
        }
    }
}

static const moe4_bank *for_vllm(const moe4_bank *drawn, const float *global_scales) {
    if (!drawn)
        return NULL;
    moe4_bank *bank = memcpy(test_alloc(sizeof *bank), drawn, sizeof *bank);
    bank->global_scales = bank->format == MOE4_FORMAT_NVFP4 ? global_scales : NULL;
    if (bank->offsets)
        set_zero_points_to_8(bank);
    return bank;
}

moe4_case *peer_case(const moe4_peer *peer, moe4_case_spec spec) {
    moe4_case *c = test_alloc(sizeof *c);
    *c = *cpu_case(spec);
    c->desc.variant = peer->name;
    if (peer->row->kernel->loads_four_bits) {
        c->desc.gate = for_vllm(c->desc.gate, c->desc.up->global_scales);
        c->desc.up = for_vllm(c->desc.up, c->desc.up->global_scales);
        c->desc.down = for_vllm(c->desc.down, c->desc.down->global_scales);
    }
    return c;
}
