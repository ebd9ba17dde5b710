/* Quantizing to eight bits. The codes of x are emulated. Those of h cannot be, since rounding moves
 * one in twenty across a boundary, so h gets the noise of the format, whatever its scales. */
#ifndef MOE4_JUDGE_EIGHT_BITS_H
#define MOE4_JUDGE_EIGHT_BITS_H

#include "judge/model.h"

/* At an exact tie the order of a kernel's operations decides the code. */
typedef enum moe4_side {
    MOE4_SIDE_SMALLER = -1,
    MOE4_SIDE_OPEN, /* the value is left between its two codes, with that variance */
    MOE4_SIDE_LARGER,
    MOE4_SIDE_DIVIDED, /* as a division by the scale in f32 has it */
    MOE4_SIDE_LOOSE    /* so too, but any value may take the next code that its variance reaches */
} moe4_side;

/* Quantizes the input of up, which is gate's too, or of a linear's down, in place. Returns the
 * relative variance that the codes in doubt give the whole row. */
double moe4_quantize_x(moe4_expert_view view, moe4_projection projection,
                       const moe4_arithmetic *arithmetic, int side, moe4_noisy row);

/* Adds the noise to the variances, and changes the values that surely saturate or underflow. With
 * `emulates` it gives all of them their codes, of which most are a kernel's too. */
void moe4_quantize_h(moe4_expert_view view, const moe4_arithmetic *arithmetic, bool emulates,
                     moe4_noisy row);

/* The nearest number with E4M3's precision and any exponent. */
double moe4_round_as_e4m3(double value);

#endif
