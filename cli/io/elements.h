/* The elements of a tensor of any dtype but C64, by their row-major index. */
#ifndef MOE4_CLI_IO_ELEMENTS_H
#define MOE4_CLI_IO_ELEMENTS_H

#include "checkpoint/io/safetensors.h"
#include "cli/support/text.h"
#include "common/numeric/bf16.h"
#include "common/numeric/e4m3.h"
#include "common/numeric/f16.h"
#include "common/numeric/mxfp4.h"

#include <float.h>
#include <math.h>

typedef struct moe4_number_type {
    bool is_float, is_signed;
    int fraction_bits, lowest_exponent; /* of a float's normal numbers */
} moe4_number_type;

_Static_assert(LDBL_MANT_DIG >= 64, "a long double holds every 64-bit integer");

static const moe4_number_type moe4_number_types[MOE4_DTYPE_COUNT] = {
    [MOE4_BF16] = {true, true, 7, -126},       [MOE4_F16] = {true, true, 10, -14},
    [MOE4_F32] = {true, true, 23, -126},       [MOE4_F64] = {true, true, 52, -1022},
    [MOE4_I8] = {.is_signed = true},           [MOE4_I16] = {.is_signed = true},
    [MOE4_I32] = {.is_signed = true},          [MOE4_I64] = {.is_signed = true},
    [MOE4_F8_E4M3] = {true, true, 3, -6},      [MOE4_F8_E5M2] = {true, true, 2, -14},
    [MOE4_F8_E8M0] = {true, false, 0, -127},   [MOE4_F8_E4M3FNUZ] = {true, true, 3, -7},
    [MOE4_F8_E5M2FNUZ] = {true, true, 2, -15}, [MOE4_F6_E2M3] = {true, true, 3, 0},
    [MOE4_F6_E3M2] = {true, true, 2, -2},      [MOE4_F4] = {true, true, 1, 0},
};

/* Elements of less than a byte are one stream, least significant bit first. */
static inline uint64_t moe4_element_bits(const moe4_tensor *tensor, size_t index) {
    const uint8_t *data = tensor->data;
    size_t bits = (size_t)moe4_dtypes[tensor->dtype].bits;
    if (bits >= 8)
        return moe4_little_endian(data + index * (bits / 8), bits / 8);
    size_t shift = index * bits % 8;
    uint64_t window = moe4_little_endian(data + index * bits / 8, shift + bits > 8 ? 2 : 1);
    return window >> shift & ((1u << bits) - 1);
}

static inline float moe4_small_float(moe4_dtype dtype, uint32_t bits, uint32_t sign) {
    const moe4_number_type *type = &moe4_number_types[dtype];
    return moe4_minifloat_to_f32(bits % sign, bits >= sign, type->fraction_bits,
                                 1 - type->lowest_exponent);
}

/* Exact, for 64-bit integers too. */
static inline long double moe4_value_of_bits(moe4_dtype dtype, uint64_t bits) {
    uint64_t sign = UINT64_C(1) << (moe4_dtypes[dtype].bits - 1);
    double wide;
    switch (dtype) {
    case MOE4_BF16:
        return moe4_bf16_to_f32((uint16_t)bits);
    case MOE4_F16:
        return moe4_f16_to_f32((uint16_t)bits);
    case MOE4_F32:
        return moe4_f32_from_bits((uint32_t)bits);
    case MOE4_F64:
        memcpy(&wide, &bits, sizeof wide);
        return wide;
    case MOE4_F8_E4M3:
        return moe4_e4m3_to_f32((uint8_t)bits);
    case MOE4_F8_E5M2:
        return moe4_f16_to_f32((uint16_t)(bits << 8));
    case MOE4_F8_E8M0:
        return moe4_e8m0_to_f32((uint8_t)bits);
    case MOE4_F8_E4M3FNUZ: /* these two have no -0: that byte is their NaN */
    case MOE4_F8_E5M2FNUZ:
        return bits == sign ? NAN : moe4_small_float(dtype, (uint32_t)bits, (uint32_t)sign);
    case MOE4_F6_E2M3:
    case MOE4_F6_E3M2:
    case MOE4_F4:
        return moe4_small_float(dtype, (uint32_t)bits, (uint32_t)sign);
    default:
        if (moe4_number_types[dtype].is_signed && bits >= sign)
            return (long double)(bits - sign) - (long double)sign;
        return (long double)bits;
    }
}

static inline double moe4_element_value(const moe4_tensor *tensor, size_t index) {
    return (double)moe4_value_of_bits(tensor->dtype, moe4_element_bits(tensor, index));
}

/* How many of the dtype's steps lead from finite `a` to finite `b`, which it need not hold. */
double moe4_ulps_between(moe4_dtype dtype, double a, double b);

/* With the digits that tell it from its neighbours. */
moe4_text moe4_format_value(moe4_dtype dtype, uint64_t bits);

/* "0x3f80" */
moe4_text moe4_format_bits(moe4_dtype dtype, uint64_t bits);

static inline int32_t moe4_saturated_element(const moe4_tensor *integers, size_t index) {
    return (int32_t)fmin(fmax(moe4_element_value(integers, index), INT32_MIN), INT32_MAX);
}

#endif
