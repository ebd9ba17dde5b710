#include "judge/quantizer.h"

#include "common/base/parallel.h"
#include "common/numeric/nvfp4.h"

#include <math.h>

enum { LARGEST_CODE = 6, LARGEST_SCALE = 448, FOUR_OVER_SIX_SCALE = 256 };

/* Shares of its row's norm: from which a tie is large, and from which y shows it beyond doubt. */
static const double LARGE_TIE = 0.007, CLEAR_TIE = 0.025;

/* The chance that a kernel's tie does not fall as in the emulation. */
static const double TIE_CHANCE = 0.25;

/* Room for quantizers that are coarser than NVFP4's. */
static const double OTHER_QUANTIZERS = 1.5;

static bool is_mx(moe4_block_rule rule) {
    return rule >= MOE4_RULE_MX_DOWN && rule <= MOE4_RULE_MX_NEAREST;
}

float moe4_stored_scale(moe4_expert_view view, moe4_projection projection,
                        moe4_scale_source source) {
    const moe4_bank *bank = &view.layer->banks[projection];
    int32_t own = moe4_source_of(view, projection);
    float scale = 0;
    for (int32_t e = 0; bank->input_scales && e < bank->experts; e++)
        if ((e == own || source == MOE4_SCALE_LARGEST) && isfinite(bank->input_scales[e]))
            scale = fmaxf(scale, bank->input_scales[e]);
    return scale > 0 ? scale : 1;
}

moe4_peak moe4_scaling_peak(moe4_expert_view view, moe4_projection projection,
                            const moe4_arithmetic *arithmetic, moe4_peak peak) {
    int of = projection == MOE4_DOWN ? MOE4_PEAK_H + arithmetic->weighs_h : MOE4_PEAK_X;
    for (int32_t e = 0; moe4_needs_peaks(arithmetic) && e < view.layer->experts; e++)
        if (e == view.expert || arithmetic->source == MOE4_SCALE_BATCH)
            peak = moe4_higher_peak(peak, view.peaks[e].of[of]);
    return peak;
}

moe4_quantizer moe4_quantizer_of(moe4_expert_view view, moe4_projection projection,
                                 const moe4_arithmetic *arithmetic, moe4_peak peak) {
    moe4_block_rule rule = arithmetic->rule;
    moe4_scale_source source = arithmetic->source;
    moe4_quantizer quantizer = {rule, is_mx(rule) ? MOE4_WIDEST_BLOCK : MOE4_NVFP4_BLOCK, 1,
                                arithmetic->least_scale, 0};
    if (source == MOE4_SCALE_OWN || source == MOE4_SCALE_LARGEST)
        quantizer.scale = moe4_stored_scale(view, projection, source);
    if (source < MOE4_SCALE_BATCH)
        return quantizer;
    peak = moe4_scaling_peak(view, projection, arithmetic, peak);
    float top = rule == MOE4_RULE_FOUR_OVER_SIX ? FOUR_OVER_SIX_SCALE : LARGEST_SCALE;
    quantizer.scale = (float)peak.magnitude / (LARGEST_CODE * top);
    quantizer.scale_variance = peak.magnitude > 0 ? peak.variance / moe4_square(peak.magnitude) : 0;
    return quantizer;
}

/* Settling ties spends its time here, so the code comes from comparisons, with no branch to miss.
 * A tie goes to the even code. */
double moe4_quantized(double value, double unit) {
    if (!isfinite(value))
        return (double)NAN;
    float size = fabsf((float)(value / unit));
    int halves = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                 2 * (size > 2.5f) + 2 * (size >= 3.5f) + 4 * (size > 5);
    return unit > 0 ? copysign(0.5 * halves, value) * unit : 0;
}

/* The unit under which `largest` comes near the code `top`. */
static double unit_of(const moe4_quantizer *quantizer, double largest, double top) {
    if (!(largest > 0 && quantizer->scale > 0))
        return 0;
    double ideal = largest / top;
    switch (quantizer->rule) {
    case MOE4_RULE_MX_DOWN:
        return exp2(floor(log2(largest / 4)));
    case MOE4_RULE_MX_UP:
        return exp2(ceil(log2(ideal)));
    case MOE4_RULE_MX_NEAREST:
        return exp2(floor(log2(largest / 3.5)));
    default:
        break;
    }
    uint8_t block_scale = moe4_f32_to_e4m3((float)(ideal / (double)quantizer->scale));
    return (double)(fmaxf(moe4_e4m3_to_f32(block_scale), quantizer->least_scale) *
                    quantizer->scale);
}

static int add_unit(double *units, int count, double unit) {
    for (int i = 0; i < count; i++)
        if (units[i] == unit)
            return count;
    units[count] = unit;
    return count + 1;
}

/* Adds the better of the two, and at a near tie the other as well. */
static int add_four_or_six(moe4_noisy block, double reach, double four, double six, double *units,
                           int count) {
    double advantage = 0;
    double variance = 0;
    for (int i = 0; i < MOE4_NVFP4_BLOCK; i++) {
        double value = block.values[i];
        double by_four = moe4_quantized(value, four);
        double by_six = moe4_quantized(value, six);
        advantage += moe4_square(by_six - value) - moe4_square(by_four - value);
        variance += 4 * moe4_square(by_six - by_four) * block.variances[i];
    }
    count = add_unit(units, count, advantage > 0 ? four : six);
    return fabs(advantage) <= reach * sqrt(variance)
               ? add_unit(units, count, advantage > 0 ? six : four)
               : count;
}

int moe4_block_units(const moe4_quantizer *quantizer, moe4_noisy block, int count, double reach,
                     double units[MOE4_MOST_UNITS]) {
    static const int sides[] = {0, -1, 1};
    int found = 0;
    double rounding = 0;
    for (int side = 0; side < (reach > 0 ? 3 : 1); side++) {
        double largest = 0;
        for (int i = 0; i < count; i++)
            largest = fmax(largest,
                           fabs(block.values[i]) + sides[side] * reach * sqrt(block.variances[i]));
        if (side == 0 && quantizer->rule == MOE4_RULE_NVFP4_IN_BF16)
            rounding = LARGEST_CODE * moe4_nearest_bf16(largest / LARGEST_CODE) - largest;
        largest += rounding;
        double six = unit_of(quantizer, largest, LARGEST_CODE);
        found =
            quantizer->rule == MOE4_RULE_FOUR_OVER_SIX
                ? add_four_or_six(block, reach, unit_of(quantizer, largest, 4), six, units, found)
                : add_unit(units, found, six);
    }
    return found;
}

typedef struct ties {
    double energy; /* of the row */
    uint32_t flips;
    int count;
} ties;

/* Whether a tie between these two units for some values, or between two codes for one, is flipped.
 * `moves` are the differences that it would make. */
static bool is_flipped(ties *found, const double *moves, int count, double *variances) {
    double energy = 0;
    for (int i = 0; i < count; i++)
        energy += moe4_square(moves[i]);
    double share = energy / found->energy;
    for (int i = 0; i < count && share > 0; i++)
        variances[i] +=
            TIE_CHANCE * fmin(1, moe4_square(CLEAR_TIE) / share) * moe4_square(moves[i]);
    return share > moe4_square(LARGE_TIE) && found->count < MOE4_MOST_TIES &&
           found->flips >> found->count++ & 1;
}

static void quantize_block(const moe4_quantizer *quantizer, moe4_noisy block, int count,
                           ties *found) {
    double error = is_mx(quantizer->rule) ? 0 : MOE4_DIVISION_ERROR;
    double units[MOE4_MOST_UNITS];
    double moves[MOE4_WIDEST_BLOCK] = {0};
    for (int i = 0; i < count; i++)
        block.variances[i] = moe4_square(error * block.values[i]);
    bool has_tie = moe4_block_units(quantizer, block, count, 1, units) > 1;
    for (int i = 0; i < count && has_tie; i++)
        moves[i] =
            moe4_quantized(block.values[i], units[1]) - moe4_quantized(block.values[i], units[0]);
    double unit = units[has_tie && is_flipped(found, moves, count, block.variances)];
    for (int i = 0; i < count; i++) {
        double low = moe4_quantized(block.values[i] * (1 - error), unit);
        double high = moe4_quantized(block.values[i] * (1 + error), unit);
        block.values[i] = low == high ? low : moe4_quantized(block.values[i], unit);
        double move = low + high - 2 * block.values[i];
        if (move != 0 && is_flipped(found, &move, 1, &block.variances[i]))
            block.values[i] += move;
    }
}

int moe4_quantize_exact(const moe4_quantizer *quantizer, moe4_noisy row, int64_t columns,
                        uint32_t flips) {
    ties found = {moe4_energy(row.values, columns), flips, 0};
    for (int64_t column = 0; column < columns; column += quantizer->block)
        quantize_block(quantizer, moe4_noisy_at(row, column),
                       (int)moe4_min(quantizer->block, columns - column), &found);
    return found.count;
}

void moe4_add_quantizer_noise(moe4_noisy row, int64_t columns) {
    for (int64_t first = 0; first < columns; first += MOE4_NVFP4_BLOCK) {
        moe4_noisy block = moe4_noisy_at(row, first);
        double unit = moe4_peak_of(block, MOE4_NVFP4_BLOCK).magnitude / LARGEST_CODE;
        for (int i = 0; i < MOE4_NVFP4_BLOCK; i++) {
            double magnitude = fabs(block.values[i]);
            double step = magnitude < 2 * unit ? unit / 2 : magnitude < 4 * unit ? unit : 2 * unit;
            block.variances[i] += OTHER_QUANTIZERS * fmin(step * step / 12, magnitude * magnitude);
        }
    }
}
