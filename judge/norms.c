#include "judge/norms.h"

/* Of the quotient and of its product with the scale. */
static const double NORM_VARIANCE = 2 * MOE4_ROUNDING;

double moe4_norm_rms(const moe4_norm *norm, const double *row, int64_t columns) {
    double squares = 0;
    for (int64_t i = 0; i < columns; i++)
        squares += moe4_square(norm->scales_first ? row[i] * (double)norm->scales[i] : row[i]);
    return sqrt(squares / (double)columns + (double)norm->epsilon);
}

void moe4_noisy_norm(const moe4_norm *norm, double rms, moe4_noisy from, moe4_noisy to,
                     int64_t columns) {
    for (int64_t i = 0; i < columns; i++) {
        double factor = (double)norm->scales[i] / rms;
        to.values[i] = factor * from.values[i];
        to.variances[i] =
            factor * factor * from.variances[i] + NORM_VARIANCE * moe4_square(to.values[i]);
    }
}
