/* Quantizing to four bits, of values that are themselves a little uncertain. */
#ifndef MOE4_JUDGE_QUANTIZER_H
#define MOE4_JUDGE_QUANTIZER_H

#include "judge/model.h"

enum { MOE4_WIDEST_BLOCK = 32, MOE4_MOST_UNITS = 6, MOE4_MOST_TIES = 16 };

typedef struct moe4_quantizer {
    moe4_block_rule rule;
    int block; /* its values; the last one of a row may have only 16 */
    float scale, least_scale;
    double scale_variance; /* relative */
} moe4_quantizer;

/* The expert's own input scale, or the largest. Engines take 1 where none can be used. */
float moe4_stored_scale(moe4_expert_view view, moe4_projection projection,
                        moe4_scale_source source);

/* The larger of `peak` and that of the other rows that share its scale. */
moe4_peak moe4_scaling_peak(moe4_expert_view view, moe4_projection projection,
                            const moe4_arithmetic *arithmetic, moe4_peak peak);

/* For one row, whose largest magnitude is `peak`. */
moe4_quantizer moe4_quantizer_of(moe4_expert_view view, moe4_projection projection,
                                 const moe4_arithmetic *arithmetic, moe4_peak peak);

/* The unit times the nearest code. */
double moe4_quantized(double value, double unit);

/* The units that a block may get if its values move by `reach` deviations, its own first. Returns
 * how many. */
int moe4_block_units(const moe4_quantizer *quantizer, moe4_noisy block, int count, double reach,
                     double units[MOE4_MOST_UNITS]);

/* Quantizes an exact row in place. At an exact tie the order of a kernel's operations decides. The
 * small ties become variances. The large ones are counted, and fall the other way where `flips` has
 * their bit. */
int moe4_quantize_exact(const moe4_quantizer *quantizer, moe4_noisy row, int64_t columns,
                        uint32_t flips);

/* Adds the noise of any 4-bit quantizer to the variances. */
void moe4_add_quantizer_noise(moe4_noisy row, int64_t columns);

#endif
