/* A block's norms. Once its rms is known, a norm is a factor for each channel, so a token's y stays
 * the sum of its routes' parts. */
#ifndef MOE4_JUDGE_NORMS_H
#define MOE4_JUDGE_NORMS_H

#include "judge/model.h"

/* What the norm divides this row by. */
double moe4_norm_rms(const moe4_norm *norm, const double *row, int64_t columns);

/* Writes `from` times the norm's scales over `rms`, with the norm's own roundings. */
void moe4_noisy_norm(const moe4_norm *norm, double rms, moe4_noisy from, moe4_noisy to,
                     int64_t columns);

#endif
