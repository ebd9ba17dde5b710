#include "cpu/step.h"

#include "common/numeric/bits.h"
#include "common/tables/dtypes.h"

#include <stdlib.h>

enum { F32_FRACTION_BITS = 23, F32_MIN_EXPONENT = -126, F32_MAX_EXPONENT = 127 };

/* If finite, significand * 2^(exponent - fraction_bits). A product is not normalized: its exponent
 * is the sum of its operands', and its significand may reach 4. */
typedef struct term {
    int64_t significand;
    int exponent;
    int fraction_bits;
    bool negative;
    bool infinite;
    bool nan;
    bool has_cancelled; /* a block's sum that is zero, though its products are not */
} term;

static inline term unpack(uint32_t bits, moe4_dtype_row layout) {
    int top = (1 << (layout.bits - 1 - layout.fraction_bits)) - 1;
    int field = (int)(bits >> layout.fraction_bits) & top;
    uint32_t one = 1u << layout.fraction_bits;
    uint32_t fraction = bits & (one - 1);
    bool is_special = (bits & layout.not_finite) == layout.not_finite;
    return (term){.significand = field ? one | fraction : fraction,
                  .exponent = (field ? field : 1) - top / 2,
                  .fraction_bits = layout.fraction_bits,
                  .negative = bits >> (layout.bits - 1),
                  .infinite = is_special && !fraction,
                  .nan = is_special && fraction};
}

static inline term operand_at(const void *operands, int index, moe4_dtype_row layout) {
    if (layout.bits == 8)
        return unpack(((const uint8_t *)operands)[index], layout);
    return unpack(((const uint16_t *)operands)[index], layout);
}

static term multiply(term a, term b) {
    bool zero_times_infinity = (a.infinite && !b.significand) || (b.infinite && !a.significand);
    return (term){.significand = a.significand * b.significand,
                  .exponent = a.exponent + b.exponent,
                  .fraction_bits = a.fraction_bits + b.fraction_bits,
                  .negative = a.negative != b.negative,
                  .infinite = a.infinite || b.infinite,
                  .nan = a.nan || b.nan || zero_times_infinity};
}

/* The sum's bits if a term is not finite, else 0. */
static uint32_t special_sum(const term *terms, int count) {
    uint32_t sum = 0;
    for (const term *t = terms; t < terms + count; t++) {
        if (!t->nan && !t->infinite)
            continue;
        uint32_t infinity = t->negative ? MOE4_F32_SIGN | MOE4_F32_INF : MOE4_F32_INF;
        if (t->nan || (sum && sum != infinity))
            return MOE4_F32_NAN;
        sum = infinity;
    }
    return sum;
}

/* magnitude * 2^shift, toward zero. A magnitude that is not 0 has room for the shift. */
static int64_t scale_truncated(int64_t magnitude, int shift) {
    if (!magnitude || shift < -62)
        return 0;
    return shift < 0 ? magnitude >> -shift : magnitude << shift;
}

/* sum * 2^unit as an f32, cut toward zero to `fraction_bits`. Overflow gives Inf, and zero or
 * underflow +0. */
static uint32_t pack_truncated(int64_t sum, int unit, int fraction_bits) {
    if (!sum)
        return 0;
    uint32_t sign = sum < 0 ? MOE4_F32_SIGN : 0;
    int64_t magnitude = sum < 0 ? -sum : sum;
    int exponent = unit + 63 - __builtin_clzll((unsigned long long)magnitude);
    if (exponent > F32_MAX_EXPONENT)
        return sign | MOE4_F32_INF;
    if (exponent < F32_MIN_EXPONENT)
        exponent = F32_MIN_EXPONENT;
    int64_t significand = scale_truncated(magnitude, unit - (exponent - fraction_bits))
                          << (F32_FRACTION_BITS - fraction_bits);
    if (!significand)
        return 0;
    /* A normal significand's leading bit adds the last 1 to the exponent field. */
    uint32_t field = (uint32_t)(exponent - F32_MIN_EXPONENT) << F32_FRACTION_BITS;
    return sign | (field + (uint32_t)significand);
}

static inline uint32_t add_terms(const moe4_step_row *step, const term *terms, int count) {
    uint32_t special = special_sum(terms, count);
    if (special)
        return special;

    int largest = step->lowest_exponent;
    for (const term *t = terms; t < terms + count; t++)
        if ((t->significand || t->has_cancelled) && t->exponent > largest)
            largest = t->exponent;

    int unit = largest - step->kept_bits;
    int64_t sum = 0;
    for (const term *t = terms; t < terms + count; t++) {
        int64_t kept = scale_truncated(t->significand, t->exponent - t->fraction_bits - unit);
        sum += t->negative ? -kept : kept;
    }
    return pack_truncated(sum, unit, step->result_bits);
}

uint32_t moe4_step(const moe4_step_row *step, moe4_dtype dtype, const void *a, const void *b,
                   uint32_t c) {
    moe4_dtype_row layout = moe4_dtypes[dtype];
    term terms[MOE4_STEP_E4M3_DEPTH + 1];
    int count = 0;
    terms[count++] = unpack(c, moe4_dtypes[MOE4_F32]);
    for (int i = 0; i < step->products; i++)
        terms[count++] = multiply(operand_at(a, i, layout), operand_at(b, i, layout));
    return add_terms(step, terms, count);
}

/* The exact sum of two blocks' products. Its exponent is that of the scales alone. */
static term multiply_blocks(const moe4_fp4_block *a, const moe4_fp4_block *b) {
    static const int doubled[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    int sum = 0;
    bool has_product = false;
    for (int k = 0; k < MOE4_NVFP4_BLOCK; k++) {
        int product = doubled[moe4_nvfp4_code(a->codes, k)] * doubled[moe4_nvfp4_code(b->codes, k)];
        sum += product;
        has_product |= product != 0;
    }
    moe4_dtype_row layout = moe4_dtypes[MOE4_F8_E4M3];
    term t = multiply(unpack(a->scale, layout), unpack(b->scale, layout));
    t.has_cancelled = has_product && t.significand && !sum;
    t.significand *= abs(sum);
    t.fraction_bits += 2;
    t.negative = sum < 0; /* the scales have no sign */
    return t;
}

uint32_t moe4_fp4_step(const moe4_fp4_block *a, const moe4_fp4_block *b, int blocks, uint32_t c) {
    static const moe4_step_row step = {MOE4_FP4_STEP_BLOCKS, MOE4_FP4_KEPT_BITS, 23, -139};
    term terms[MOE4_FP4_STEP_BLOCKS + 1];
    terms[0] = unpack(c, moe4_dtypes[MOE4_F32]);
    for (int i = 0; i < blocks; i++)
        terms[i + 1] = multiply_blocks(&a[i], &b[i]);
    return add_terms(&step, terms, blocks + 1);
}

uint32_t moe4_instruction(const moe4_step_row *step, moe4_dtype dtype, const void *a, const void *b,
                          uint32_t c) {
    for (int k = 0; k < moe4_instruction_depth(dtype); k += step->products) {
        int offset = k * moe4_dtypes[dtype].bits / 8;
        c = moe4_step(step, dtype, (const uint8_t *)a + offset, (const uint8_t *)b + offset, c);
    }
    return c;
}
