/* The definition of each format. It is never tuned. */
#include "common/tables/formats.h"

#include "common/base/error.h"
#include "common/numeric/affine.h"
#include "common/numeric/mxfp4.h"
#include "common/numeric/nvfp4.h"
#include "common/tables/names.h"

enum { RUN = MOE4_RUN_COLUMNS };

static void dequantize_e2m1(const moe4_stored_run *run, double *weights) {
    static const double values[] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
    for (int k = 0; k < RUN; k += 2) {
        weights[k] = values[run->codes[k / 2] % 16] * (double)run->scale;
        weights[k + 1] = values[run->codes[k / 2] / 16] * (double)run->scale;
    }
}

/* Exact in bf16: NVFP4's have at most 6 significant bits, and MXFP4's are Inf from 2^128 up. */
static void e2m1_operands(const moe4_stored_run *run, uint16_t *operands) {
    float scale = run->scale / run->format->alpha_factor;
    for (int k = 0; k < RUN; k++)
        operands[k] = moe4_f32_to_bf16(moe4_e2m1_to_f32(moe4_nvfp4_code(run->codes, k)) * scale);
}

static void dequantize_bf16(const moe4_stored_run *run, double *weights) {
    for (int k = 0; k < RUN; k++)
        weights[k] = (double)moe4_float_at(run->codes, MOE4_BF16, k);
}

static void bf16_operands(const moe4_stored_run *run, uint16_t *operands) {
    memcpy(operands, run->codes, RUN * sizeof *operands);
}

static void dequantize_f32(const moe4_stored_run *run, double *weights) {
    for (int k = 0; k < RUN; k++)
        weights[k] = (double)moe4_float_at(run->codes, MOE4_F32, k);
}

static void dequantize_affine(const moe4_stored_run *run, double *weights) {
    for (int k = 0; k < RUN; k++)
        weights[k] =
            moe4_affine_code(run->codes, run->format->weight_bits, k) * (double)run->scale +
            (double)run->offset;
}

static void affine_operands(const moe4_stored_run *run, uint16_t *operands) {
    for (int k = 0; k < RUN; k++)
        operands[k] = moe4_affine_operand(moe4_affine_code(run->codes, run->format->weight_bits, k),
                                          run->scale_dtype, run->scale, run->offset);
}

static void dequantize_e4m3(const moe4_stored_run *run, double *weights) {
    for (int k = 0; k < RUN; k++)
        weights[k] = (double)moe4_e4m3_to_f32(run->codes[k]) * (double)run->scale;
}

/* As a checkpoint is dequantized to bf16: the product is in f32. */
static void e4m3_operands(const moe4_stored_run *run, uint16_t *operands) {
    for (int k = 0; k < RUN; k++)
        operands[k] = moe4_f32_to_bf16(moe4_e4m3_to_f32(run->codes[k]) * run->scale);
}

/* clang-format off */
#define AFFINE(bits) \
    {"affine" #bits, bits, {0}, true, true, false, 1, dequantize_affine, affine_operands}

const moe4_format_row moe4_formats[MOE4_FORMAT_F32 + 1] = {
    [MOE4_FORMAT_NVFP4] = {"nvfp4", 4, {MOE4_NVFP4_BLOCK, MOE4_F8_E4M3}, false, false, false,
                           MOE4_NVFP4_ALPHA_FACTOR, dequantize_e2m1, e2m1_operands},
    [MOE4_FORMAT_BF16] = {"bf16", 16, {0}, false, false, false,
                          1, dequantize_bf16, bf16_operands},
    [MOE4_FORMAT_MXFP4] = {"mxfp4", 4, {MOE4_MXFP4_BLOCK, MOE4_F8_E8M0}, false, false, false,
                           1, dequantize_e2m1, e2m1_operands},
    [MOE4_FORMAT_AFFINE2] = AFFINE(2),
    [MOE4_FORMAT_AFFINE3] = AFFINE(3),
    [MOE4_FORMAT_AFFINE4] = AFFINE(4),
    [MOE4_FORMAT_AFFINE5] = AFFINE(5),
    [MOE4_FORMAT_AFFINE6] = AFFINE(6),
    [MOE4_FORMAT_AFFINE8] = AFFINE(8),
    [MOE4_FORMAT_FP8] = {"fp8", 8, {0}, true, false, true, 1, dequantize_e4m3, e4m3_operands},
    [MOE4_FORMAT_MXFP8] = {"mxfp8", 8, {MOE4_MXFP4_BLOCK, MOE4_F8_E8M0}, false, false, true,
                           1, dequantize_e4m3, e4m3_operands},
    [MOE4_FORMAT_F32] = {"f32", 32, {0}, false, false, false, 1, dequantize_f32, NULL},
};
/* clang-format on */

moe4_status moe4_find_format(const char *name, moe4_format *format) {
    int row = 0;
    MOE4_TRY(
        moe4_find_row("format", name, moe4_formats, sizeof *moe4_formats, MOE4_FORMAT_COUNT, &row));
    *format = (moe4_format)row;
    return MOE4_OK;
}
