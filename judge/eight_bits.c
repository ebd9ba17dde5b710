#include "judge/eight_bits.h"

#include "common/base/parallel.h"
#include "judge/quantizer.h"

/* The relative variance of a rounding to E4M3, over all the places in a binade: 2.65% squared. */
static const double E4M3_VARIANCE = 1 / (8 * 8 * 12 * 8 / 3.0 * 0.6931471805599453);

/* Room for values that are not spread evenly, and for the 13 bits of Hopper's FP8 sums. */
static const double UNEVEN = 1.2;

/* How far h may lie from the reference, in deviations. */
static const double REACH = 4;

/* In units. The codes are evenly spaced up to `even`. */
typedef struct grid {
    double top, even, step;
} grid;

static grid grid_of(moe4_block_rule rule) {
    return rule == MOE4_RULE_INT8 ? (grid){127, 127, 1} : (grid){448, 0x1p-5, 0x1p-9};
}

double moe4_round_as_e4m3(double value) {
    uint32_t bits = moe4_f32_bits((float)value);
    return (double)moe4_f32_from_bits((bits + 0x7ffff + (bits >> 20 & 1)) & ~UINT32_C(0xfffff));
}

static double quantized(moe4_block_rule rule, double value, double unit) {
    if (!isfinite(value) || !(unit > 0))
        return value == 0 ? 0 : (double)NAN;
    grid codes = grid_of(rule);
    bool in_bf16 = rule == MOE4_RULE_E4M3_IN_BF16;
    unit = in_bf16 ? moe4_nearest_bf16(unit) : unit;
    double ratio = in_bf16 ? moe4_nearest_bf16(value / unit) : value / unit;
    ratio = fabs(ratio) < codes.top ? ratio : copysign(codes.top, ratio);
    ratio = (double)(float)ratio;
    return unit * (fabs(ratio) <= codes.even ? rint(ratio / codes.step) * codes.step
                                             : moe4_round_as_e4m3(ratio));
}

static bool is_static(const moe4_arithmetic *arithmetic) {
    return arithmetic->source == MOE4_SCALE_OWN || arithmetic->source == MOE4_SCALE_LARGEST;
}

/* The value of the code 1 in a group, and in `deviation` how well that is known, relatively. Gate
 * and up read one input. */
static double unit_of(moe4_expert_view view, moe4_projection projection,
                      const moe4_arithmetic *arithmetic, moe4_peak own, double *deviation) {
    *deviation = 0;
    if (is_static(arithmetic)) {
        float scale = moe4_stored_scale(view, projection, arithmetic->source);
        if (projection == MOE4_UP && view.layer->has_gate)
            scale = fmaxf(scale, moe4_stored_scale(view, MOE4_GATE, arithmetic->source));
        return (double)scale;
    }
    moe4_peak peak = moe4_scaling_peak(view, projection, arithmetic, own);
    *deviation = peak.magnitude > 0 ? sqrt(peak.variance) / peak.magnitude : 0;
    double unit = peak.magnitude / grid_of(arithmetic->rule).top;
    return arithmetic->rule == MOE4_RULE_E4M3_POWER_OF_TWO ? exp2(ceil(log2(unit))) : unit;
}

/* Of the code of a value that may move by `deviation`, and across a boundary then by a step. */
static double variance_of_code(moe4_block_rule rule, double value, double unit, double deviation) {
    double step = grid_of(rule).step * unit;
    if (rule != MOE4_RULE_INT8)
        step = fmax(step, sqrt(12 * E4M3_VARIANCE) * fabs(value));
    return deviation * deviation + step * fmin(deviation, step / 6);
}

double moe4_quantize_x(moe4_expert_view view, moe4_projection projection,
                       const moe4_arithmetic *arithmetic, int side, moe4_noisy row) {
    int64_t columns = view.layer->banks[projection].columns,
            group = arithmetic->group ? arithmetic->group : columns;
    moe4_block_rule rule = arithmetic->rule;
    bool has_ties = side < MOE4_SIDE_DIVIDED && (rule == MOE4_RULE_E4M3 || rule == MOE4_RULE_INT8);
    double energy = moe4_energy(row.values, columns), along = 0, unit = 0, deviation = 0;
    for (int64_t i = 0; i < columns; i++) {
        if (i % group == 0)
            unit = unit_of(view, projection, arithmetic,
                           moe4_peak_of(moe4_noisy_at(row, i), moe4_min(group, columns - i)),
                           &deviation);
        double value = row.values[i];
        double low = has_ties ? quantized(rule, value * (1 - MOE4_DIVISION_ERROR), unit)
                              : quantized(rule, value, (double)(float)unit);
        double high = has_ties ? quantized(rule, value * (1 + MOE4_DIVISION_ERROR), unit) : low;
        row.values[i] = (low + high + side * (high - low)) / 2;
        row.variances[i] =
            side == MOE4_SIDE_LOOSE
                ? variance_of_code(rule, value, unit,
                                   sqrt(row.variances[i] + moe4_square(deviation * value)))
                : moe4_square(high - low) / 4;
        along += row.variances[i] * value * value;
    }
    return energy > 0 ? along / energy / energy : 0;
}

void moe4_quantize_h(moe4_expert_view view, const moe4_arithmetic *arithmetic, bool emulates,
                     moe4_noisy row) {
    int64_t columns = view.layer->intermediate;
    int64_t group = arithmetic->group ? arithmetic->group : columns;
    moe4_block_rule rule = arithmetic->rule;
    grid codes = grid_of(rule);
    /* A kernel that splits h among ranks has finer scales than these. */
    bool is_own = arithmetic->source == MOE4_SCALE_GROUP || arithmetic->source == MOE4_SCALE_TOKEN;
    double unit = 0, deviation = 0;
    for (int64_t i = 0; i < columns; i++) {
        if (i % group == 0)
            unit = unit_of(view, MOE4_DOWN, arithmetic,
                           moe4_peak_of(moe4_noisy_at(row, i), moe4_min(group, columns - i)),
                           &deviation);
        double value = row.values[i], size = fabs(value), step = codes.step * unit;
        double reach = REACH * (sqrt(row.variances[i]) + deviation * size);
        bool is_even = size <= codes.even * unit;
        bool saturates = is_static(arithmetic) && size > codes.top * unit;
        if (emulates) {
            row.values[i] = quantized(rule, value, unit);
        } else if (!is_own && (is_even || saturates)) {
            double low = quantized(rule, value - reach, unit);
            bool is_sure = low == quantized(rule, value + reach, unit);
            row.values[i] = is_sure || saturates ? quantized(rule, value, unit) : value;
            row.variances[i] = is_sure ? moe4_square(deviation * low)
                                       : row.variances[i] + (is_even ? step * step / 4 : 0);
        } else {
            row.variances[i] +=
                UNEVEN * (is_even || rule == MOE4_RULE_INT8 ? fmin(step * step / 12, size * size)
                                                            : E4M3_VARIANCE * size * size);
        }
    }
}
