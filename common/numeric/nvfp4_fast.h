/* NVFP4 as kernels compute it: the bits of nvfp4_quantize.h, in registers and with no division for
 * each value. The CPU compiles it too, to test it on every input. */
#ifndef MOE4_NUMERIC_NVFP4_FAST_H
#define MOE4_NUMERIC_NVFP4_FAST_H

#include "common/numeric/nvfp4_quantize.h"

#include <math.h>

#ifdef __CUDA_ARCH__
#define MOE4_UNROLL _Pragma("unroll")
#else
#define MOE4_UNROLL
#endif

/* Divisors and values within this factor of 1 keep the quotient's steps clear of f32's ends. */
#define MOE4_NVFP4_FAST_RANGE 0x1p60f

/* Column i is bits 4i to 4i + 3 of the two words, as in memory. */
typedef struct moe4_nvfp4_block {
    uint32_t codes[2];
    uint8_t scale;
} moe4_nvfp4_block;

/* x / d, correctly rounded, for a bf16 x and `reciprocal` = 1 / d. */
MOE4_INLINE float moe4_divide_by_reciprocal(float x, float d, float reciprocal) {
    float guess = x * reciprocal;
    return fmaf(fmaf(-guess, d, x), reciprocal, guess);
}

/* Its low four bits are the E2M1 code of a finite magnitude. Adding 2^22 times the binade leaves
 * the count of the format's steps in the last bits, rounded to even. Each binade from 2 up adds 2
 * to the code, and the constant's last two steps cancel the exponent's bias. */
MOE4_INLINE uint32_t moe4_e2m1_in_low_bits(float magnitude) {
    float bounded = fminf(magnitude, 6.0f);
    uint32_t binade = moe4_f32_bits(fmaxf(bounded, 1.0f)) & MOE4_F32_INF;
    return moe4_f32_bits(fmaf(moe4_f32_from_bits(binade), 0x1.000004p22f, bounded)) +
           (binade >> 22);
}

/* The codes of four pairs of bf16. */
MOE4_INLINE uint32_t moe4_nvfp4_fast_codes(const uint32_t *pairs, float d, float reciprocal) {
    uint32_t codes = 0, signs = 0;
    MOE4_UNROLL
    for (int i = 0; i < 8; i++) {
        uint32_t pair = pairs[i / 2];
        float x = moe4_f32_from_bits(i % 2 ? pair & 0xffff0000u : pair << 16);
        float quotient = moe4_divide_by_reciprocal(fabsf(x), d, reciprocal);
        codes = codes >> 4 | moe4_e2m1_in_low_bits(quotient) << 28;
        signs = signs >> 4 | (moe4_f32_bits(x) & MOE4_F32_SIGN);
    }
    return codes | signs;
}

MOE4_INLINE uint32_t moe4_nvfp4_divided_codes(const uint32_t *pairs, uint8_t scale,
                                              float input_scale) {
    uint32_t codes = 0;
    MOE4_UNROLL
    for (int i = 0; i < 8; i++) {
        uint16_t x = (uint16_t)(pairs[i / 2] >> i % 2 * 16);
        codes |= (uint32_t)moe4_nvfp4_quantize_value(x, scale, input_scale) << 4 * i;
    }
    return codes;
}

MOE4_INLINE uint16_t moe4_largest_magnitude(const uint32_t *pairs) {
    uint32_t largest = 0;
    MOE4_UNROLL
    for (int i = 0; i < MOE4_NVFP4_BLOCK / 2; i++) {
        uint32_t both = pairs[i] & 0x7fff7fffu;
#ifdef __CUDA_ARCH__
        largest = __vmaxu2(largest, both);
#else
        largest = both > largest ? both : largest;
        largest = both << 16 > largest ? both << 16 : largest;
        largest &= 0xffff0000u;
#endif
    }
    uint16_t low = (uint16_t)largest, high = (uint16_t)(largest >> 16);
    return low > high ? low : high;
}

/* Rounds to E4M3, and returns the value of the byte. From sm_89 on, each is an instruction. */
MOE4_INLINE float moe4_round_scale(float ideal, uint8_t *scale) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    uint16_t twice;
    float value;
    asm("{\n"
        ".reg .b32 halves;\n"
        ".reg .f16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 %0, %2, %2;\n"
        "cvt.rn.f16x2.e4m3x2 halves, %0;\n"
        "mov.b32 {low, high}, halves;\n"
        "cvt.f32.f16 %1, low;\n"
        "}"
        : "=h"(twice), "=f"(value)
        : "f"(ideal));
    *scale = (uint8_t)twice;
    return value;
#else
    *scale = moe4_f32_to_e4m3(ideal);
    return moe4_e4m3_to_f32(*scale);
#endif
}

/* moe4_nvfp4_quantize_block of eight pairs of bf16, the even column low. */
MOE4_INLINE moe4_nvfp4_block moe4_nvfp4_quantize_pairs(const uint32_t *pairs, float input_scale) {
    moe4_nvfp4_block block;
    uint16_t largest = moe4_largest_magnitude(pairs);
    float ideal = moe4_nvfp4_ideal_scale(largest, input_scale);
    float d = moe4_round_scale(ideal, &block.scale) * input_scale;
    if (d >= 1.0f / MOE4_NVFP4_FAST_RANGE && d <= MOE4_NVFP4_FAST_RANGE &&
        moe4_bf16_to_f32(largest) <= MOE4_NVFP4_FAST_RANGE) {
        float reciprocal = 1.0f / d;
        block.codes[0] = moe4_nvfp4_fast_codes(pairs, d, reciprocal);
        block.codes[1] = moe4_nvfp4_fast_codes(pairs + 4, d, reciprocal);
    } else {
        block.codes[0] = moe4_nvfp4_divided_codes(pairs, block.scale, input_scale);
        block.codes[1] = moe4_nvfp4_divided_codes(pairs + 4, block.scale, input_scale);
    }
    return block;
}

/* moe4_e2m1_to_f32 of a word's code `index`. At the foot of f32's exponent, a code's bits spell
 * 2^-126 of its value. */
MOE4_INLINE float moe4_nvfp4_value_in_word(uint32_t codes, int index) {
    uint32_t top = codes << (28 - 4 * index);
    return moe4_f32_from_bits((top & MOE4_F32_SIGN) | (top >> 6 & 0x01c00000u)) * 0x1p126f;
}

#endif
