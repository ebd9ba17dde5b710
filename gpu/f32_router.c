/* A router whose weights are f32. The GPU holds their bf16 terms, then its biases, then alpha. */
#include "common/core/bank.h"
#include "gpu/gpu.h"
#include "kernels/router/f32_logits.h"

#include <stdlib.h>

enum { SMALL_WAVES = 4 /* of the small CTAs, which take as long as one of the large */ };

static size_t tile_count(const moe4_bank *bank) {
    int64_t rows =
        moe4_divide_up(bank->rows, MOE4_F32_LOGITS_ROW_MULTIPLE) * MOE4_F32_LOGITS_ROW_MULTIPLE;
    return (size_t)(rows / MOE4_SPLIT_TILE_ROWS * moe4_split_segments((int32_t)bank->columns));
}

size_t moe4_f32_router_bytes(const moe4_layer *layer) {
    const moe4_bank *bank = &layer->banks[MOE4_DOWN];
    return tile_count(bank) * sizeof(moe4_split_tile) + ((size_t)bank->rows + 1) * sizeof(float);
}

/* `tiles` is zeroed, and `weights` has room for a row. */
static moe4_status stage(const moe4_layer *layer, moe4_split_tile *tiles, float *weights) {
    const moe4_bank *bank = &layer->banks[MOE4_DOWN];
    int segments = moe4_split_segments((int32_t)bank->columns);
    size_t row_bytes = (size_t)moe4_bank_weight_row_bytes(bank);
    float *biases = (float *)(tiles + tile_count(bank));
    for (int row = 0; row < bank->rows; row++) {
        const uint8_t *stored = moe4_bank_weight_row(bank, 0, row);
        if (bank->in_gpu_memory)
            MOE4_TRY(moe4_device_download(layer->device, weights, stored, row_bytes));
        else
            memcpy(weights, stored, row_bytes);
        for (int column = 0; column < bank->columns; column++)
            moe4_pack_split_weight(
                &tiles[row / MOE4_SPLIT_TILE_ROWS * segments + column / MOE4_SPLIT_SEGMENT],
                row % MOE4_SPLIT_TILE_ROWS, column % MOE4_SPLIT_SEGMENT, weights[column]);
        biases[row] = bank->biases ? bank->biases[0][row] : -0.0f; /* -0 changes no sum */
    }
    biases[bank->rows] = bank->global_scales[0];
    return moe4_device_upload(layer->device, layer->memory, tiles, layer->device_bytes);
}

moe4_status moe4_upload_f32_router(const moe4_layer *layer) {
    moe4_split_tile *tiles = calloc(1, layer->device_bytes);
    float *weights = malloc((size_t)moe4_bank_weight_row_bytes(&layer->banks[MOE4_DOWN]));
    moe4_status status = MOE4_OK;
    if (tiles && weights)
        status = stage(layer, tiles, weights);
    else
        status = MOE4_FAIL(MOE4_ERROR_MEMORY, "out of host memory for a router's weights");
    free(weights);
    free(tiles);
    return status;
}

static int64_t ctas_of(const moe4_kernel *kernel, const moe4_call *call) {
    return moe4_divide_up(call->dims[MOE4_DIM_TOKENS], kernel->chunk_routes) *
           moe4_divide_up(call->layer->hidden, kernel->cta_rows);
}

static const moe4_kernel *choose_kernel(const moe4_call *call) {
    bool is_small = call->schedule == MOE4_SCHEDULE_AUTO
                        ? ctas_of(&moe4_f32_logits_16_kernel, call) <=
                              SMALL_WAVES * (int64_t)moe4_as_gpu(call->layer->device)->sm_count
                        : call->schedule == MOE4_SCHEDULE_DECODE;
    return is_small ? &moe4_f32_logits_16_kernel : &moe4_f32_logits_64_kernel;
}

moe4_status moe4_launch_f32_logits(const moe4_call *call) {
    const moe4_kernel *kernel = choose_kernel(call);
    const moe4_bank *bank = &call->layer->banks[MOE4_DOWN];
    const moe4_split_tile *tiles = call->layer->memory;
    moe4_f32_logits_params params = {
        .weights = tiles,
        .biases = (const float *)(tiles + tile_count(bank)),
        .x = call->tensors[MOE4_LAYER_X],
        .logits = call->tensors[MOE4_LAYER_Y],
        .tokens = (int32_t)call->dims[MOE4_DIM_TOKENS],
        .rows = (int32_t)bank->rows,
        .columns = (int32_t)bank->columns,
    };
    return moe4_launch(call->layer->device, kernel, ctas_of(kernel, call), &params, call->stream);
}
