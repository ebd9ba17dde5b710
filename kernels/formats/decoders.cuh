/* A decoder dequantizes a packed unit from shared memory into the A fragments of its four steps, in
 * registers. `fetch` runs well ahead of `decode`, to hide the latency of shared memory. */
#pragma once

#include "kernels/formats/packing.h"
#include "kernels/kernels.h"
#include "kernels/ptx/steps.cuh"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

MOE4_DEVICE __nv_bfloat162 as_bf16(uint32_t pair) {
    return reinterpret_cast<const __nv_bfloat162 &>(pair);
}

MOE4_DEVICE uint32_t as_bits(__nv_bfloat162 pair) {
    return reinterpret_cast<const uint32_t &>(pair);
}

/* `both_rows` has a value for row r and one for r + 8. Gives that of the pair's row, twice. */
MOE4_DEVICE __nv_bfloat162 of_row(uint32_t both_rows, int pair) {
    return pair % 2 ? __high2bfloat162(as_bf16(both_rows)) : __low2bfloat162(as_bf16(both_rows));
}

MOE4_DEVICE uint32_t word_of(uint4 words, int i) {
    return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w;
}

constexpr uint32_t pair_of_powers(int exponent) {
    return 0x00800080u * (127 + exponent);
}

/* How many units of a tile make about 1 KB, or else 1. Pipeline stages are sized by it. */
template <class Decoder>
constexpr int UNITS_PER_KB = Decoder::MAX_UNIT_BYTES < 1024 ? 2 : 1;

template <class Unit>
struct FixedUnit {
    using Step = Bf16Step;
    static constexpr int MAX_UNIT_BYTES = sizeof(Unit);

    static MOE4_DEVICE int unit_bytes(const moe4_packed &) {
        return sizeof(Unit);
    }
};

template <class Unit>
struct Fp4Unit : FixedUnit<Unit> {
    uint4 codes;
    uint2 scales;

    MOE4_DEVICE void fetch(const void *from, int) {
        const Unit &unit = *static_cast<const Unit *>(from);
        codes = *reinterpret_cast<const uint4 *>(unit.codes[threadIdx.x % 32]);
        scales = *reinterpret_cast<const uint2 *>(unit.scales[threadIdx.x % 32 / 4]);
    }
};

struct Nvfp4Decoder : Fp4Unit<moe4_nvfp4_unit> {
    MOE4_DEVICE void decode(int step, uint32_t (&a)[4]) const {
        uint32_t both_rows = moe4_unpack_scales(step < 2 ? scales.x : scales.y, step);
#pragma unroll
        for (int pair = 0; pair < 4; pair++)
            a[pair] = as_bits(__hmul2(as_bf16(moe4_unpack_codes(word_of(codes, step), pair)),
                                      of_row(both_rows, pair)));
    }
};

/* E8M0 leaves no room to fold the codes' 2^-126 into the scale. */
struct Mxfp4Decoder : Fp4Unit<moe4_mxfp4_unit> {
    static constexpr uint32_t TO_CODE = pair_of_powers(126);

    MOE4_DEVICE void decode(int step, uint32_t (&a)[4]) const {
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            __nv_bfloat162 code =
                __hmul2(as_bf16(moe4_unpack_codes(word_of(codes, step), pair)), as_bf16(TO_CODE));
            a[pair] = as_bits(__hmul2(code, of_row(step < 2 ? scales.x : scales.y, pair)));
        }
    }
};

struct Bf16Decoder : FixedUnit<moe4_bf16_unit> {
    const moe4_bf16_unit *unit;

    MOE4_DEVICE void fetch(const void *from, int) {
        unit = static_cast<const moe4_bf16_unit *>(from);
    }

    MOE4_DEVICE void decode(int step, uint32_t (&a)[4]) const {
        uint4 pairs = *reinterpret_cast<const uint4 *>(unit->pairs[step][threadIdx.x % 32]);
        a[0] = pairs.x, a[1] = pairs.y, a[2] = pairs.z, a[3] = pairs.w;
    }
};

/* `Entry` is a vector as large as a group's entry. */
template <int BITS, class Entry>
struct AffineUnit {
    using Step = Bf16Step;
    static constexpr int CODE_BYTES = MOE4_TILE_ROWS * MOE4_UNIT_COLUMNS * BITS / 8;
    static constexpr int GROUP_BYTES = 8 * sizeof(Entry);
    static constexpr int MAX_UNIT_BYTES = CODE_BYTES + 2 * GROUP_BYTES;
    static constexpr uint32_t MASK = (1u << BITS) - 1;

    uint4 codes[BITS / 4];
    Entry groups[2]; /* of steps 0 and 1, and of 2 and 3: the same one unless the unit has two */

    static MOE4_DEVICE int unit_bytes(const moe4_packed &packed) {
        return packed.unit_bytes;
    }

    MOE4_DEVICE void fetch(const void *from, int bytes) {
        const uint8_t *unit = static_cast<const uint8_t *>(from);
#pragma unroll
        for (int i = 0; i < BITS / 4; i++)
            codes[i] = reinterpret_cast<const uint4 *>(unit)[32 * i + threadIdx.x % 32];
        groups[0] = reinterpret_cast<const Entry *>(unit + CODE_BYTES)[threadIdx.x % 32 / 4];
        groups[1] =
            reinterpret_cast<const Entry *>(unit + bytes - GROUP_BYTES)[threadIdx.x % 32 / 4];
    }

    /* Puts the pair's codes at the bottom of the two halves. Other codes' bits lie above them. */
    MOE4_DEVICE uint32_t shifted_codes(int step, int pair) const {
        int word = moe4_affine_word(BITS, step, pair);
        return word_of(codes[word / 4], word % 4) >> moe4_affine_shift(BITS, pair);
    }
};

template <int BITS>
struct AffineDecoder : AffineUnit<BITS, uint2> {
    static_assert(sizeof(uint2) == sizeof(moe4_bf16_group));
    static constexpr uint32_t P6 = pair_of_powers(6), P7 = pair_of_powers(7),
                              P127 = pair_of_powers(127);

    /* Small codes fit in the mantissa of 128. A whole byte, read as a bf16, is q * 2^-133. */
    static MOE4_DEVICE __nv_bfloat162 exact_codes(uint32_t shifted) {
        constexpr uint32_t mask = AffineDecoder::MASK * 0x00010001u;
        if (BITS < 8)
            return __hsub2(as_bf16(mask_and_set(shifted, mask, P7)), as_bf16(P7));
        return __hmul2(__hmul2(as_bf16(shifted & mask), as_bf16(P127)), as_bf16(P6));
    }

    MOE4_DEVICE void decode(int step, uint32_t (&a)[4]) const {
        uint2 group = this->groups[step / 2];
#pragma unroll
        for (int pair = 0; pair < 4; pair++)
            a[pair] = as_bits(__hfma2(exact_codes(this->shifted_codes(step, pair)),
                                      of_row(group.x, pair), of_row(group.y, pair)));
    }
};

template <int BITS>
struct AffineF32Decoder : AffineUnit<BITS, float4> {
    static_assert(sizeof(float4) == sizeof(moe4_f32_group));

    static MOE4_DEVICE float exact_code(uint32_t shifted) {
        const float bias = 0x1p23f; /* whose last bit is worth 1 */
        return __uint_as_float(
                   mask_and_set(shifted, AffineF32Decoder::MASK, __float_as_uint(bias))) -
               bias;
    }

    MOE4_DEVICE void decode(int step, uint32_t (&a)[4]) const {
        float4 group = this->groups[step / 2];
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            uint32_t both = this->shifted_codes(step, pair);
            float scale = pair % 2 ? group.y : group.x, offset = pair % 2 ? group.w : group.z;
            a[pair] = round_pair(fmaf(exact_code(both), scale, offset),
                                 fmaf(exact_code(both >> 16), scale, offset));
        }
    }
};

/* Each half of the word is two finite E4M3 codes. Gives the values of one half's. */
MOE4_DEVICE float2 e4m3_pair(uint32_t word, int half) {
    uint32_t pair;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(word >> 16 * half)));
    return __half22float2(reinterpret_cast<const __half2 &>(pair));
#else
    /* With its exponent one bit lower, a code is the f16 of its value over 256. */
    uint32_t spread = __byte_perm(word, 0, half ? 0x3424 : 0x1404);
    pair = (spread & 0x80008000u) | (spread >> 1 & 0x3f803f80u);
    return __half22float2(reinterpret_cast<const __half2 &>(pair) * __float2half2_rn(256));
#endif
}

struct E4m3Unit {
    uint4 codes[MOE4_UNIT_STEPS / 2];
    float2 scales[MOE4_UNIT_STEPS / 2]; /* of rows r and r + 8 */

    MOE4_DEVICE void fetch_codes(const void *from) {
#pragma unroll
        for (int i = 0; i < MOE4_UNIT_STEPS / 2; i++)
            codes[i] = static_cast<const uint4 *>(from)[32 * i + threadIdx.x % 32];
    }

    MOE4_DEVICE void decode(int step, uint32_t (&a)[4]) const {
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            float2 values = e4m3_pair(word_of(codes[step / 2], step % 2 * 2 + pair / 2), pair % 2);
            float scale = pair % 2 ? scales[step / 2].y : scales[step / 2].x;
            a[pair] = round_pair(values.x * scale, values.y * scale);
        }
    }
};

struct Fp8Decoder : E4m3Unit {
    using Step = Bf16Step;
    static constexpr int MAX_UNIT_BYTES = MOE4_FP8_GROUPS_BYTES;

    static MOE4_DEVICE int unit_bytes(const moe4_packed &packed) {
        return packed.unit_bytes;
    }

    MOE4_DEVICE void fetch(const void *from, int bytes) {
        fetch_codes(from);
#pragma unroll
        for (int step = 0; step < MOE4_UNIT_STEPS; step += 2)
            scales[step / 2] = *reinterpret_cast<const float2 *>(
                static_cast<const uint8_t *>(from) +
                moe4_fp8_entry_at(bytes, threadIdx.x % 32 / 4, step));
    }
};

struct Mxfp8Decoder : E4m3Unit, FixedUnit<moe4_mxfp8_unit> {
    /* The least scale is the one subnormal among them. */
    static MOE4_DEVICE float scale_of(uint32_t bytes, int which) {
        return __uint_as_float(max((bytes >> 8 * which & 0xff) << 23, 1u << 22));
    }

    MOE4_DEVICE void fetch(const void *from, int) {
        fetch_codes(from);
        const moe4_mxfp8_unit &unit = *static_cast<const moe4_mxfp8_unit *>(from);
        uint32_t bytes = *reinterpret_cast<const uint32_t *>(unit.scales[threadIdx.x % 32 / 4]);
#pragma unroll
        for (int i = 0; i < MOE4_UNIT_STEPS / 2; i++)
            scales[i] = {scale_of(bytes, 2 * i), scale_of(bytes, 2 * i + 1)};
    }
};
