/* Quantizing to eight bits. The codes of x are emulated. Those of h cannot be, since rounding moves
 * one in twenty across a boundary, so h gets the noise of the format, whatever its scales. */
#ifndef MOE4_JUDGE_EIGHT_BITS_H
#define MOE4_JUDGE_EIGHT_BITS_H

#include "judge/model.h"

/* Quantizes the input of gate or up in place. At an exact tie the order of a kernel's operations
 * decides, so such a value is left between its two codes with that variance, unless `side` is -1 or
 * 1 for the smaller or the larger. Returns the relative variance that ties give the whole row. */
double moe4_quantize_x(moe4_expert_view view, const moe4_arithmetic *arithmetic, int side,
                       moe4_noisy row);

/* Adds the noise to the variances, and changes the values that surely saturate or underflow. */
void moe4_quantize_h(moe4_expert_view view, const moe4_arithmetic *arithmetic, moe4_noisy row);

/* The nearest number with E4M3's precision and any exponent. */
double moe4_round_as_e4m3(double value);

#endif
