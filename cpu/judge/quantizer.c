/* What quantizing to NVFP4 does to values that are themselves a little uncertain. */
#include "common/numeric/nvfp4.h"
#include "cpu/judge/model.h"

#include <math.h>

enum { BLOCK = MOE4_NVFP4_BLOCK, LARGEST_CODE = 6, LARGEST_SCALE = 448 };

/* A value this many deviations from a boundary may cross it, and that counts this much. Each is
 * more than the chance of it. */
static const struct { double deviations, weight; } CROSSINGS[] = {{1, 1}, {2.5, 0.2}};

/* Of a value in f32: kernels divide, or multiply by a reciprocal, so ties go either way. */
static const double LEAST_DEVIATION = 0x1p-20;

/* Room for quantizers that are coarser than NVFP4's. */
static const double OTHER_QUANTIZERS = 1.5;

static double largest_magnitude(const double *values, int64_t count) {
    double largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(values[i]));
    return largest;
}

/* Where the checkpoint has none that can be used, a kernel has to take it from the values. */
static double input_scale(const moe4_bank *bank, int32_t expert, moe4_arithmetic arithmetic,
                          const double *row) {
    float scale = 0;
    for (int32_t e = 0; bank->input_scales && e < bank->experts; e++)
        if ((e == expert || arithmetic == MOE4_ARITHMETIC_LARGEST_SCALES) &&
            isfinite(bank->input_scales[e]))
            scale = fmaxf(scale, bank->input_scales[e]);
    return scale > 0 ? (double)scale
                     : largest_magnitude(row, bank->columns) / (LARGEST_CODE * LARGEST_SCALE);
}

/* What the code 1 stands for in a block. */
static double unit_of(double largest, double scale) {
    float ideal = (float)(largest / (LARGEST_CODE * scale));
    return largest > 0 ? (double)moe4_e4m3_to_f32(moe4_f32_to_e4m3(ideal)) * scale : 0;
}

static double quantized(double value, double unit) {
    return unit > 0 ? (double)moe4_e2m1_to_f32(moe4_f32_to_e2m1((float)(value / unit))) * unit : 0;
}

/* Raises each variance to the largest move of its result, when the values and so the block's scale
 * move by `reach`. */
static void allow_crossings(const double *values, const double *reach, double scale, double weight,
                            moe4_noisy block) {
    for (int side = -1; side <= 1; side += 2) {
        double largest = 0;
        for (int i = 0; i < BLOCK; i++)
            largest = fmax(largest, fabs(values[i]) + side * reach[i]);
        double unit = unit_of(largest, scale);
        for (int i = 0; i < BLOCK; i++) {
            double move = fmax(fabs(quantized(values[i] - reach[i], unit) - block.values[i]),
                               fabs(quantized(values[i] + reach[i], unit) - block.values[i]));
            block.variances[i] = fmax(block.variances[i], weight * move * move);
        }
    }
}

static void emulate_block(moe4_noisy block, double scale, bool values_only) {
    double values[BLOCK];
    double deviations[BLOCK];
    double unit = unit_of(largest_magnitude(block.values, BLOCK), scale);
    for (int i = 0; i < BLOCK; i++) {
        values[i] = block.values[i];
        deviations[i] = sqrt(block.variances[i]) + LEAST_DEVIATION * fabs(values[i]);
        block.values[i] = isfinite(values[i]) ? quantized(values[i], unit) : (double)NAN;
        block.variances[i] = 0;
    }
    for (size_t c = 0; !values_only && c < sizeof CROSSINGS / sizeof *CROSSINGS; c++) {
        double reach[BLOCK];
        for (int i = 0; i < BLOCK; i++)
            reach[i] = CROSSINGS[c].deviations * deviations[i];
        allow_crossings(values, reach, scale, CROSSINGS[c].weight, block);
    }
}

static void add_block_noise(moe4_noisy block) {
    double unit = largest_magnitude(block.values, BLOCK) / LARGEST_CODE;
    for (int i = 0; i < BLOCK; i++) {
        double magnitude = fabs(block.values[i]);
        double step = magnitude < 2 * unit ? unit / 2 : magnitude < 4 * unit ? unit : 2 * unit;
        block.variances[i] += OTHER_QUANTIZERS * fmin(step * step / 12, magnitude * magnitude);
    }
}

void moe4_noisy_quantize(moe4_expert_view view, moe4_projection projection,
                         moe4_arithmetic arithmetic, moe4_noisy row) {
    if (arithmetic == MOE4_ARITHMETIC_16_BIT)
        return;
    const moe4_bank *bank = &view.layer->banks[projection];
    double scale = input_scale(bank, view.expert, arithmetic, row.values);
    for (int64_t column = 0; column < bank->columns; column += BLOCK)
        if (arithmetic == MOE4_ARITHMETIC_OTHER_SCALES)
            add_block_noise(moe4_noisy_at(row, column));
        else
            emulate_block(moe4_noisy_at(row, column), scale, view.change->values_only);
}
