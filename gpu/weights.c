/* Puts a layer's weights on the GPU. Those in host memory are packed on the host, a batch of panels
 * at a time. */
#include "common/base/parallel.h"
#include "gpu/gpu.h"
#include "gpu/pack.h"
#include "gpu/plan.h"

#include <stdlib.h>

enum { STAGING_BYTES = 32 << 20 /* no less than the largest panel */ };

/* A GEMM's part of the allocation: its panels, then its floats, which go up in one copy. */
typedef struct gemm_layout {
    size_t panels_at, floats_at;
    size_t biases, input_scales, float_bytes; /* from floats_at, where the alphas are */
} gemm_layout;

static moe4_pack_source source_of(const moe4_layer *layer, moe4_projection projection) {
    bool with_gate = projection == MOE4_UP && layer->gate_with_up;
    return (moe4_pack_source){layer, {with_gate ? MOE4_GATE : projection, projection}};
}

static size_t all_panels(moe4_pack_source source) {
    return (size_t)source.layer->experts * (size_t)moe4_packed_sizes(source).panels;
}

static size_t input_scale_bytes(moe4_pack_source source) {
    bool uses_them = moe4_layer_uses_input_scales(source.layer, source.halves[0]);
    return uses_them ? (size_t)source.layer->experts * sizeof(float) : 0;
}

static gemm_layout lay_out(moe4_pack_source source, size_t *total) {
    gemm_layout layout = {0};
    (void)moe4_reserve(&layout.float_bytes, moe4_alpha_bytes(source));
    layout.biases = moe4_reserve(&layout.float_bytes, moe4_bias_bytes(source));
    layout.input_scales = moe4_reserve(&layout.float_bytes, input_scale_bytes(source));
    layout.panels_at = moe4_reserve(total, all_panels(source) * moe4_panel_bytes(source));
    layout.floats_at = moe4_reserve(total, layout.float_bytes);
    return layout;
}

static moe4_status out_of_staging(size_t bytes) {
    return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of host memory: %zu bytes to pack weights", bytes);
}

typedef struct panel_batch {
    moe4_pack_source source;
    size_t first;
    uint8_t *staging;
} panel_batch;

static void pack_panel(const void *context, int64_t index) {
    const panel_batch *batch = context;
    size_t panel = batch->first + (size_t)index;
    size_t per_expert = (size_t)moe4_packed_sizes(batch->source).panels;
    moe4_pack_panel(batch->source, (int32_t)(panel / per_expert), (int32_t)(panel % per_expert),
                    batch->staging + (size_t)index * moe4_panel_bytes(batch->source));
}

static moe4_status upload_panels(moe4_pack_source source, uint8_t *to) {
    size_t panel_bytes = moe4_panel_bytes(source), panels = all_panels(source);
    size_t batch = STAGING_BYTES / panel_bytes < panels ? STAGING_BYTES / panel_bytes : panels;
    uint8_t *staging = malloc(batch * panel_bytes);
    moe4_status status = staging ? MOE4_OK : out_of_staging(batch * panel_bytes);
    for (size_t first = 0; first < panels && status == MOE4_OK; first += batch) {
        size_t count = panels - first < batch ? panels - first : batch;
        moe4_parallel_for(0, (int64_t)count, (int64_t)(count * panel_bytes), pack_panel,
                          &(panel_batch){source, first, staging});
        status = moe4_device_upload(source.layer->device, to + first * panel_bytes, staging,
                                    count * panel_bytes);
    }
    free(staging);
    return status;
}

static moe4_status upload_floats(moe4_pack_source source, gemm_layout layout, uint8_t *to) {
    uint8_t *staging = calloc(1, layout.float_bytes);
    if (!staging)
        return out_of_staging(layout.float_bytes);
    moe4_pack_alphas(source, (float *)staging);
    if (moe4_bias_bytes(source))
        moe4_pack_biases(source, (float *)(staging + layout.biases));
    float *input_scales = (float *)(staging + layout.input_scales);
    for (int32_t expert = 0; input_scale_bytes(source) && expert < source.layer->experts; expert++)
        input_scales[expert] = moe4_layer_input_scale(source.layer, source.halves[0], expert);
    moe4_status status = moe4_device_upload(source.layer->device, to, staging, layout.float_bytes);
    free(staging);
    return status;
}

static moe4_status upload_gemm(moe4_layer *layer, moe4_projection projection, gemm_layout layout) {
    moe4_gpu_weights *weights = layer->packed;
    moe4_pack_source source = source_of(layer, projection);
    uint8_t *floats = (uint8_t *)layer->memory + layout.floats_at;
    moe4_packed *packed = &weights->gemms[projection];
    *packed = moe4_packed_sizes(source);
    packed->weights = (uint8_t *)layer->memory + layout.panels_at;
    packed->alphas = (float *)floats;
    if (moe4_bias_bytes(source))
        packed->biases = (float *)(floats + layout.biases);
    if (input_scale_bytes(source))
        weights->input_scales[projection] = (float *)(floats + layout.input_scales);
    MOE4_TRY(layer->banks[projection].in_gpu_memory ? moe4_pack_on_gpu(source, packed)
                                                    : upload_panels(source, packed->weights));
    return upload_floats(source, layout, floats);
}

static moe4_projection first_gemm(const moe4_layer *layer) {
    if (layer->is_linear)
        return MOE4_DOWN;
    return layer->has_gate && !layer->gate_with_up ? MOE4_GATE : MOE4_UP;
}

moe4_status moe4_gpu_measure_layer(moe4_layer *layer) {
    if (layer->variant == &moe4_f32_router_variant) {
        layer->device_bytes = moe4_f32_router_bytes(layer);
        return MOE4_OK;
    }
    MOE4_TRY(moe4_check_gpu_computes(layer->variant->recipe));
    if (moe4_promotes(layer))
        MOE4_TRY(moe4_check_has_fp8_kernels(layer->device, "recipe", layer->variant->recipe->name));
    layer->gate_with_up = moe4_packs_gate_with_up(layer);
    for (moe4_projection p = first_gemm(layer); p < MOE4_PROJECTION_COUNT; p++)
        (void)lay_out(source_of(layer, p), &layer->device_bytes);
    return MOE4_OK;
}

moe4_status moe4_gpu_prepare_layer(moe4_layer *layer) {
    moe4_gpu_weights *weights = layer->packed = calloc(1, sizeof *weights);
    if (!weights)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of host memory for the layer");
    if (!layer->owns_memory)
        MOE4_TRY(moe4_check_gpu_memory(layer->device, "memory", layer->memory));
    if (layer->variant == &moe4_f32_router_variant)
        return moe4_upload_f32_router(layer);
    size_t laid_out = 0;
    weights->first = first_gemm(layer);
    for (moe4_projection p = weights->first; p < MOE4_PROJECTION_COUNT; p++)
        MOE4_TRY(upload_gemm(layer, p, lay_out(source_of(layer, p), &laid_out)));
    return MOE4_OK;
}

void moe4_gpu_release_layer(moe4_layer *layer) {
    free(layer->packed);
}
