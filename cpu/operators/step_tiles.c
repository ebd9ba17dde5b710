/* The step operators: the matrix instruction on whole tiles. */
#include "cpu/device.h"
#include "cpu/step.h"

#include <string.h>

typedef struct tiles {
    const moe4_step_row *step;
    moe4_dtype dtype;
    const moe4_call *call;
} tiles;

static void run_tile(const void *context, int64_t tile) {
    const tiles *job = context;
    void *const *tensors = job->call->tensors;
    int row_bytes = moe4_instruction_depth(job->dtype) * moe4_dtypes[job->dtype].bits / 8;
    const uint8_t *a = tensors[MOE4_STEP_A];
    const uint8_t *b = tensors[MOE4_STEP_B];
    const float *c = tensors[MOE4_STEP_C];
    float *d = tensors[MOE4_STEP_D];
    for (int64_t row = tile * MOE4_STEP_ROWS; row < (tile + 1) * MOE4_STEP_ROWS; row++)
        for (int64_t column = 0; column < MOE4_STEP_COLUMNS; column++) {
            int64_t at = row * MOE4_STEP_COLUMNS + column;
            uint32_t bits = 0;
            memcpy(&bits, &c[at], sizeof bits);
            bits = moe4_instruction(job->step, job->dtype, a + row * row_bytes,
                                    b + (tile * MOE4_STEP_COLUMNS + column) * row_bytes, bits);
            memcpy(&d[at], &bits, sizeof bits);
        }
}

moe4_status moe4_cpu_step_tiles(moe4_device *device, const moe4_call *call) {
    moe4_dtype dtype = moe4_operators[call->op]->operands[MOE4_STEP_A].dtype;
    tiles job = {moe4_step_for(&moe4_profiles[device->profile], dtype), dtype, call};
    int64_t count = call->dims[MOE4_DIM_TOKENS];
    int64_t products = count * MOE4_STEP_ROWS * MOE4_STEP_COLUMNS * moe4_instruction_depth(dtype);
    moe4_parallel_for(moe4_as_cpu(device)->threads, count, products * MOE4_STEP_PRODUCT_COST,
                      run_tile, &job);
    return MOE4_OK;
}
