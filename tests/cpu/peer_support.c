#include "tests/cpu/peer_support.h"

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
    if (peer->rules.marlin.processors) {
        spec.group_size = 32;
        spec.hidden = rounded_up(spec.hidden, 64);
        spec.intermediate = spec.intermediate > 32 ? spec.intermediate : 64;
    }
    spec.bias &= kernel->takes_biases;
    spec.weights_scale_input &= kernel->takes_weights_on_input;
    moe4_spec_fit(&spec);
    return spec;
}

moe4_case *peer_case(const moe4_peer *peer, moe4_case_spec spec) {
    moe4_case *c = test_alloc(sizeof *c);
    *c = *cpu_case(spec);
    c->desc.variant = peer->name;
    if (peer->rules.marlin.processors && c->desc.gate) {
        moe4_bank *gate = memcpy(test_alloc(sizeof *gate), c->desc.gate, sizeof *gate);
        gate->global_scales = c->desc.up->global_scales;
        c->desc.gate = gate;
    }
    return c;
}
