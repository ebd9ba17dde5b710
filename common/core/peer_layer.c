#include "common/core/peer_layer.h"

#include "common/base/check.h"
#include "common/base/parallel.h"
#include "common/core/bank.h"
#include "common/core/device.h"
#include "common/numeric/e4m3_quantize.h"

#include <inttypes.h>
#include <string.h>

/* clang-format off */
#define AS(curve, roundings) {MOE4_CURVE_##curve, roundings, false}
#define FUSED(curve, roundings) {MOE4_CURVE_##curve, roundings, true}
#define ONCE MOE4_ROUNDS_H
#define TWICE (MOE4_ROUNDS_CURVE | MOE4_ROUNDS_H)

/* With a gate. The fused code falls back on vLLM's own. */
static const moe4_peer_activation gated[MOE4_CODE_COUNT][MOE4_ACTIVATION_COUNT] = {
    [MOE4_CODE_VLLM] = {
        [MOE4_ACTIVATION_SILU] = AS(SILU, TWICE),
        [MOE4_ACTIVATION_GELU] = AS(GELU, TWICE),
        [MOE4_ACTIVATION_GELU_TANH] = AS(GELU_TANH, TWICE),
        [MOE4_ACTIVATION_CLAMPED_SILU] = AS(SILU, TWICE),
        [MOE4_ACTIVATION_CLAMPED_SWIGLU] = AS(DIVISOR, ONCE),
        [MOE4_ACTIVATION_SILU_THEN_CLAMP] = AS(TRITON_SILU_BY_SIGMOID, ONCE)},
    [MOE4_CODE_VLLM_FUSED] = {[MOE4_ACTIVATION_SILU] = FUSED(SILU_BY_SIGMOID, 0)},
    [MOE4_CODE_DEEP_GEMM] = {
        [MOE4_ACTIVATION_SILU] = FUSED(TRITON_SILU, TWICE),
        [MOE4_ACTIVATION_CLAMPED_SILU] = FUSED(TRITON_SILU, TWICE),
        [MOE4_ACTIVATION_SILU_THEN_CLAMP] = AS(TRITON_SILU_BY_SIGMOID, ONCE)},
    [MOE4_CODE_HUMMING] = {
        [MOE4_ACTIVATION_SILU] = AS(HUMMING_SILU, ONCE),
        [MOE4_ACTIVATION_GELU] = AS(GELU, ONCE),
        [MOE4_ACTIVATION_GELU_TANH] = AS(HUMMING_GELU_TANH, ONCE),
        [MOE4_ACTIVATION_CLAMPED_SILU] = AS(HUMMING_SILU, ONCE),
        [MOE4_ACTIVATION_CLAMPED_SWIGLU] = AS(HUMMING_SILU, ONCE),
        [MOE4_ACTIVATION_SILU_THEN_CLAMP] = AS(HUMMING_SILU, ONCE)},
    [MOE4_CODE_TORCH] = {
        [MOE4_ACTIVATION_SILU] = AS(SILU, TWICE),
        [MOE4_ACTIVATION_GELU] = AS(GELU, TWICE),
        [MOE4_ACTIVATION_GELU_TANH] = AS(GELU_TANH, TWICE),
        [MOE4_ACTIVATION_CLAMPED_SILU] = AS(SILU, TWICE),
        [MOE4_ACTIVATION_CLAMPED_SWIGLU] = AS(TORCH_SWIGLU, TWICE | MOE4_ROUNDS_U)},
};

static const moe4_peer_activation ungated[MOE4_ACTIVATION_COUNT] = {
    [MOE4_ACTIVATION_RELU2] = AS(RELU2, ONCE)};

/* Where one release computes an activation otherwise than its kernel's recipe does. */
static const struct departure {
    const char *kernels; /* how their names begin */
    const char *release;
    moe4_activation activation;
    float unless_limit; /* 0: at any limit */
    const char *reason;
} departures[] = {
    {"vllm_triton", "0.26", MOE4_ACTIVATION_CLAMPED_SILU, 0, "leaves it to torch.compile"},
    {"vllm_triton", "0.36", MOE4_ACTIVATION_GELU, 0, "has another erff"},
    {"vllm_", "0.26", MOE4_ACTIVATION_SILU_THEN_CLAMP, 7, "clamps at 7, whatever the limit"},
    {"vllm_humming", "0.36", MOE4_ACTIVATION_SILU_THEN_CLAMP, 7, "clamps at 7, whatever the limit"},
};
/* clang-format on */

moe4_peer_activation moe4_peer_activation_of(const moe4_layer *layer) {
    moe4_activation_code code = layer->variant->peer->rules.activation;
    if (!layer->has_gate)
        return ungated[layer->activation];
    moe4_peer_activation own = gated[code][layer->activation];
    return own.curve || code != MOE4_CODE_VLLM_FUSED ? own
                                                     : gated[MOE4_CODE_VLLM][layer->activation];
}

moe4_status moe4_check_peer_release(const moe4_layer *layer, const char *name) {
    float limit = moe4_constants_of(layer->activation, layer->constants).limit;
    for (size_t i = 0; i < sizeof departures / sizeof *departures; i++) {
        const struct departure *row = &departures[i];
        if (layer->activation == row->activation &&
            (row->unless_limit == 0 || limit != row->unless_limit) &&
            strncmp(name, row->kernels, strlen(row->kernels)) == 0 &&
            moe4_names_only_release(name, row->release))
            return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                             "variant %.200s does not predict activation %s: release %s %s", name,
                             moe4_activation_names[layer->activation], row->release, row->reason);
    }
    return MOE4_OK;
}

/* The approximate units are recorded for the usual slopes alone, and at bf16 inputs. */
static moe4_status check_activation(const moe4_layer *layer) {
    const char *name = moe4_activation_names[layer->activation];
    if (!moe4_peer_activation_of(layer).curve)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "variant %s does not predict activation %s%s",
                         layer->variant->name, name, layer->has_gate ? "" : " without a gate");
    moe4_constants ours = moe4_constants_of(layer->activation, layer->constants);
    moe4_constants usual =
        moe4_constants_of(layer->activation, (moe4_constants){.limit = layer->constants.limit});
    const char *unusual = ours.alpha != usual.alpha         ? "activation_alpha"
                          : ours.offset != usual.offset     ? "activation_offset"
                          : ours.up_limit != usual.up_limit ? "activation_up_limit"
                                                            : NULL;
    if (unusual)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "variant %s predicts activation %s only with the default %s",
                         layer->variant->name, name, unusual);
    if (moe4_activation_needs_gate(layer->activation) && moe4_f32_bits(ours.limit) & UINT16_MAX)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "activation_limit is %.9g, but variant %s needs one that bf16 holds",
                         (double)ours.limit, layer->variant->name);
    return moe4_check_peer_release(layer, layer->variant->name);
}

static bool has_shape(const moe4_bank *bank, moe4_scale_shape shape) {
    int columns = moe4_bank_scale_columns(bank);
    switch (shape) {
    case MOE4_SCALES_ANY:
        break;
    case MOE4_SCALES_BY_BLOCK:
        return moe4_min(columns, bank->columns) == moe4_min(MOE4_SEGMENT_COLUMNS, bank->columns) &&
               moe4_min(bank->group_rows, bank->rows) == moe4_min(MOE4_SEGMENT_COLUMNS, bank->rows);
    case MOE4_SCALES_BY_CHANNEL:
        return columns >= bank->columns && bank->group_rows <= 1;
    case MOE4_SCALES_BY_TENSOR:
        return !bank->scales;
    }
    return true;
}

static moe4_status check_format(const moe4_bank *bank, const moe4_variant *variant) {
    static const char *const shapes[] = {[MOE4_SCALES_BY_BLOCK] = "block of 128 by 128",
                                         [MOE4_SCALES_BY_CHANNEL] = "row",
                                         [MOE4_SCALES_BY_TENSOR] = "matrix"};
    const moe4_peer_kernel *kernel = variant->peer->row->kernel;
    if (!(kernel->formats >> bank->format & 1)) {
        moe4_set_error("format is %s, but variant %s takes only", moe4_formats[bank->format].name,
                       variant->name);
        for (unsigned left = kernel->formats; left; left &= left - 1)
            moe4_set_error("%s%s %s", moe4_last_error(), left == kernel->formats ? "" : ",",
                           moe4_formats[__builtin_ctz(left)].name);
        return MOE4_ERROR_UNSUPPORTED;
    }
    if (!has_shape(bank, kernel->scales))
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "variant %s takes only weights with one scale for each %s", variant->name,
                         shapes[kernel->scales]);
    return MOE4_OK;
}

static bool has_zero_points(const moe4_bank *bank) {
    for (int32_t expert = 0; expert < bank->experts; expert++)
        for (int64_t row = 0; row < bank->rows; row++) {
            const uint8_t *scales = moe4_bank_scale_row(bank, expert, row);
            const uint8_t *offsets = moe4_bank_offset_row(bank, expert, row);
            for (int64_t group = 0; group < bank->columns / bank->group_size; group++)
                if (moe4_float_at(offsets, bank->scale_dtype, group) !=
                    -8 * moe4_float_at(scales, bank->scale_dtype, group))
                    return true;
        }
    return false;
}

/* Each of these has a kernel of its own, whose registers decide its grid. None was recorded. */
static moe4_status check_marlins_integers(const moe4_bank *bank, const char *variant) {
    const char *other = bank->columns == bank->group_size ? "a row has one scale"
                        : bank->group_size == 64          ? "group_size is 64"
                        : has_zero_points(bank)           ? "a zero point is not 8"
                                                          : NULL;
    if (other)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s, which variant %s does not predict", other,
                         variant);
    return MOE4_OK;
}

/* Where gate's global scales are not up's, vLLM takes gate's for both. That is a fault for the
 * judge to name, and no result to pass. */
static moe4_status check_global_scales(const moe4_layer *layer, moe4_projection projection,
                                       int32_t expert) {
    const moe4_bank *bank = &layer->banks[projection], *up = &layer->banks[MOE4_UP];
    float scale = bank->global_scales ? bank->global_scales[expert] : 1;
    if (bank->format != MOE4_FORMAT_NVFP4 && scale != 1)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "expert %" PRId32
                         ": the global scale is not 1, but variant %s has one only in nvfp4",
                         expert, layer->variant->name);
    if (projection == MOE4_GATE && scale != (up->global_scales ? up->global_scales[expert] : 1))
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "expert %" PRId32
                         ": the global scale is not that of up, but variant %s has one for both",
                         expert, layer->variant->name);
    return MOE4_OK;
}

/* Humming was recorded on these alone. */
static moe4_status check_hummings_integers(const moe4_bank *bank, const char *variant) {
    if (bank->group_size == 32 && bank->scale_dtype == MOE4_BF16 && !has_zero_points(bank))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                     "variant %s predicts affine4 only in groups of 32, with bf16 scales and "
                     "zero points of 8",
                     variant);
}

/* Of Marlin and Humming, whose weights vLLM loads alike. */
static moe4_status check_four_bits(const moe4_layer *layer, moe4_projection projection) {
    const moe4_bank *bank = &layer->banks[projection], *up = &layer->banks[MOE4_UP];
    const char *variant = layer->variant->name;
    bool is_marlin = layer->variant->peer->rules.marlin.processors;
    if (bank->format != up->format || bank->group_size != up->group_size)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "variant %s needs the format and group_size of up",
                         variant);
    if (is_marlin && projection != MOE4_DOWN && bank->columns % 64)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "columns is %" PRId64 ", but variant %s needs a multiple of 64",
                         bank->columns, variant);
    if (bank->biases && bank->format != MOE4_FORMAT_MXFP4)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "variant %s takes biases only in mxfp4", variant);
    for (int32_t expert = 0; expert < bank->experts; expert++)
        MOE4_TRY(check_global_scales(layer, projection, expert));
    if (bank->format != MOE4_FORMAT_AFFINE4)
        return MOE4_OK;
    return is_marlin ? check_marlins_integers(bank, variant)
                     : check_hummings_integers(bank, variant);
}

static moe4_status check_bank(const moe4_layer *layer, moe4_projection projection) {
    const moe4_bank *bank = &layer->banks[projection];
    const moe4_variant *variant = layer->variant;
    const moe4_peer_kernel *kernel = variant->peer->row->kernel;
    MOE4_TRY(check_format(bank, variant));
    if (kernel->width_multiple && bank->columns % kernel->width_multiple)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "columns is %" PRId64 ", but variant %s needs a multiple of %d",
                         bank->columns, variant->name, kernel->width_multiple);
    if (bank->biases && !kernel->takes_biases)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "variant %s takes no biases", variant->name);
    if (kernel->loads_four_bits)
        MOE4_TRY(check_four_bits(layer, projection));
    if (moe4_layer_uses_input_scales(layer, projection))
        return moe4_bank_check_input_scales(bank, variant->name);
    return MOE4_OK;
}

moe4_status moe4_check_peer_layer(const moe4_layer *layer) {
    const moe4_variant *variant = layer->variant;
    if (layer->device->is_gpu)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "variant %s is for the CPU alone: it predicts the bits of %s",
                         variant->name, variant->peer->row->kernel->title);
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        if (moe4_layer_has(layer, p))
            MOE4_TRY(moe4_in_context(moe4_projection_names[p], check_bank(layer, p)));
    if (layer->weights_scale_input && !variant->peer->row->kernel->takes_weights_on_input)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "variant %s does not predict weights_scale_input",
                         variant->name);
    return moe4_peer_rules_of(variant) ? check_activation(layer) : MOE4_OK;
}

moe4_status moe4_layer_as_peer(const moe4_layer *layer, const moe4_peer *peer, moe4_layer *view) {
    *view = *layer;
    view->variant = &peer->variant;
    return moe4_check_peer_layer(view);
}
