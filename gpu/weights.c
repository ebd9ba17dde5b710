/* Puts a layer's weights on the GPU: packed on the host, a few panels at a time. */
#include "gpu/gpu.h"
#include "gpu/pack.h"

#include <stdlib.h>

enum {
    STAGING_BYTES = 32 << 20,     /* no less than the largest panel */
    PARALLEL_FROM_BYTES = 4 << 20 /* below this, threads cost more than they save */
};

typedef struct product_offsets {
    size_t weights, alphas, biases;
} product_offsets;

static size_t all_panels(moe4_pack_source source) {
    return (size_t)source.banks[0]->experts * (size_t)moe4_packed_sizes(source).panels;
}

static moe4_status allocate_staging(size_t bytes, void **staging) {
    *staging = malloc(bytes);
    return *staging ? MOE4_OK
                    : MOE4_FAIL(MOE4_ERROR_MEMORY, "out of host memory: %zu bytes to pack weights",
                                bytes);
}

static moe4_status upload_panels(moe4_device *device, moe4_pack_source source,
                                 const moe4_packed *packed) {
    size_t panel_bytes = moe4_panel_bytes(source), panels = all_panels(source);
    size_t batch = STAGING_BYTES / panel_bytes < panels ? STAGING_BYTES / panel_bytes : panels;
    size_t per_expert = (size_t)packed->panels;
    void *staging = NULL;
    moe4_status status = allocate_staging(batch * panel_bytes, &staging);
    for (size_t first = 0; first < panels && status == MOE4_OK; first += batch) {
        size_t count = panels - first < batch ? panels - first : batch;
#pragma omp parallel for schedule(dynamic) if (count * panel_bytes >= PARALLEL_FROM_BYTES)
        for (size_t i = 0; i < count; i++)
            moe4_pack_panel(source, (int32_t)((first + i) / per_expert),
                            (int32_t)((first + i) % per_expert),
                            (uint8_t *)staging + i * panel_bytes);
        status = moe4_device_upload(device, packed->weights + first * panel_bytes, staging,
                                    count * panel_bytes);
    }
    free(staging);
    return status;
}

static moe4_status upload_floats(moe4_device *device, moe4_pack_source source,
                                 void (*pack)(moe4_pack_source, float *), float *to, size_t bytes) {
    void *staging = NULL;
    MOE4_TRY(allocate_staging(bytes, &staging));
    pack(source, staging);
    moe4_status status = moe4_device_upload(device, to, staging, bytes);
    free(staging);
    return status;
}

static moe4_status upload_product(moe4_device *device, moe4_pack_source source, uint8_t *memory,
                                  product_offsets offsets, moe4_packed *packed) {
    *packed = moe4_packed_sizes(source);
    packed->weights = memory + offsets.weights;
    packed->alphas = (float *)(memory + offsets.alphas);
    MOE4_TRY(upload_panels(device, source, packed));
    MOE4_TRY(
        upload_floats(device, source, moe4_pack_alphas, packed->alphas, moe4_alpha_bytes(source)));
    if (moe4_bias_bytes(source) == 0)
        return MOE4_OK;
    packed->biases = (float *)(memory + offsets.biases);
    return upload_floats(device, source, moe4_pack_biases, packed->biases, moe4_bias_bytes(source));
}

moe4_status moe4_gpu_prepare_layer(moe4_layer *layer) {
    moe4_gpu_weights *weights = calloc(1, sizeof *weights);
    if (!weights)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of host memory for the layer");
    layer->packed = weights;

    product_offsets offsets[MOE4_PRODUCT_COUNT];
    for (moe4_product_index product = 0; product < MOE4_PRODUCT_COUNT; product++) {
        moe4_pack_source source = moe4_product_source(layer, product);
        offsets[product].weights =
            moe4_reserve(&layer->device_bytes, all_panels(source) * moe4_panel_bytes(source));
        offsets[product].alphas = moe4_reserve(&layer->device_bytes, moe4_alpha_bytes(source));
        offsets[product].biases = moe4_reserve(&layer->device_bytes, moe4_bias_bytes(source));
    }
    MOE4_TRY(moe4_device_alloc(layer->device, layer->device_bytes, &weights->memory));
    for (moe4_product_index product = 0; product < MOE4_PRODUCT_COUNT; product++)
        MOE4_TRY(upload_product(layer->device, moe4_product_source(layer, product), weights->memory,
                                offsets[product], &weights->products[product]));
    return MOE4_OK;
}

void moe4_gpu_release_layer(moe4_layer *layer) {
    moe4_gpu_weights *weights = layer->packed;
    if (weights)
        moe4_device_free(layer->device, weights->memory);
    free(weights);
}
