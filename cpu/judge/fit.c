#include "cpu/judge/fit.h"

#include <math.h>
#include <string.h>

enum { REWEIGHTINGS = 6 };

/* A remainder past this many deviations sets its channel's variance itself. */
static const double WILD = 4;

/* About as many deviations as a gain is allowed. */
static const double TAIL = 6;

/* Keeps the equations solvable when parts are empty or depend on one another. */
static const double RIDGE = 1e-9;

typedef double matrix[MOE4_MOST_SLOTS][MOE4_MOST_SLOTS];

/* In place, by Gauss-Jordan, which needs no pivoting on a positive definite matrix. */
static void invert(matrix a, int32_t size) {
    for (int32_t pivot = 0; pivot < size; pivot++) {
        double inverse = 1 / a[pivot][pivot];
        a[pivot][pivot] = 1;
        for (int32_t j = 0; j < size; j++)
            a[pivot][j] *= inverse;
        for (int32_t i = 0; i < size; i++) {
            if (i == pivot)
                continue;
            double factor = a[i][pivot];
            a[i][pivot] = 0;
            for (int32_t j = 0; j < size; j++)
                a[i][j] -= factor * a[pivot][j];
        }
    }
}

static double weight_of(const moe4_fit *fit, int64_t channel) {
    double wild = fit->remainder[channel] / WILD;
    return 1 / fmax(fit->variances[channel], wild * wild);
}

static void gather(const moe4_fit *fit, matrix normal, double *moments) {
    for (int64_t channel = 0; channel < fit->width; channel++) {
        const double *parts = fit->parts + channel;
        double weight = weight_of(fit, channel);
        for (int32_t i = 0; i < fit->slots; i++) {
            double weighted = weight * parts[i * fit->width];
            moments[i] += weighted * fit->residual[channel];
            for (int32_t j = 0; j < fit->slots; j++)
                normal[i][j] += weighted * parts[j * fit->width];
        }
    }
}

static void solve(moe4_fit *fit) {
    matrix normal = {{0}};
    double moments[MOE4_MOST_SLOTS] = {0};
    gather(fit, normal, moments);
    double moment = 0;
    double energy = 0;
    for (int32_t i = 0; i < fit->slots - 1; i++) {
        moment += moments[i];
        for (int32_t j = 0; j < fit->slots - 1; j++)
            energy += normal[i][j];
    }
    fit->common_gain = energy > 0 ? moment / energy : 0;
    for (int32_t i = 0; i < fit->slots; i++)
        normal[i][i] = normal[i][i] > 0 ? normal[i][i] * (1 + RIDGE) : RIDGE;
    invert(normal, fit->slots);
    memcpy(fit->remainder, fit->residual, (size_t)fit->width * sizeof *fit->remainder);
    for (int32_t i = 0; i < fit->slots; i++) {
        fit->gains[i] = 0;
        for (int32_t j = 0; j < fit->slots; j++)
            fit->gains[i] += normal[i][j] * moments[j];
        fit->gain_variances[i] = normal[i][i];
        for (int64_t channel = 0; channel < fit->width; channel++)
            fit->remainder[channel] -= fit->gains[i] * fit->parts[i * fit->width + channel];
    }
}

/* The share of its variances that the token shows. Few channels tell it badly, so a small share is
 * widened as Student's distribution widens a Gaussian's tail. */
static double noise_level(const moe4_fit *fit) {
    double misfit = 0;
    double freedom = -fit->slots;
    for (int64_t channel = 0; channel < fit->width; channel++) {
        misfit += fit->remainder[channel] * weight_of(fit, channel) * fit->remainder[channel];
        freedom += fit->remainder[channel] != 0;
    }
    double widened = freedom > 0 ? misfit * expm1(TAIL * TAIL / freedom) / (TAIL * TAIL) : 1;
    return fmax(misfit / (double)fit->width, fmin(widened, 1));
}

void moe4_fit_routes(moe4_fit *fit) {
    memset(fit->remainder, 0, (size_t)fit->width * sizeof *fit->remainder);
    for (int round = 0; round < REWEIGHTINGS; round++)
        solve(fit);
    double level = noise_level(fit);
    for (int32_t i = 0; i < fit->slots; i++)
        fit->gain_variances[i] *= level;
}
