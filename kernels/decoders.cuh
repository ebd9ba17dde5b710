/* A storage format is a decoder: from a packed unit in shared memory to the A operands of its four
 * steps. `fetch` runs well ahead of `decode`, to hide the latency of shared memory. */
#pragma once

#include "kernels/packing.h"
#include "kernels/ptx.cuh"

#include <cuda_bf16.h>

struct Nvfp4Decoder {
    using Unit = moe4_nvfp4_unit;

    uint4 codes;
    uint2 scales;

    MOE4_DEVICE void fetch(const Unit &unit) {
        codes = *reinterpret_cast<const uint4 *>(unit.codes[threadIdx.x % 32]);
        scales = *reinterpret_cast<const uint2 *>(unit.scales[threadIdx.x % 32 / 4]);
    }

    MOE4_DEVICE void decode(int step, uint32_t (&a)[4]) const {
        const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
        __nv_bfloat162 both = as_bf16(moe4_unpack_scales(step < 2 ? scales.x : scales.y, step));
#pragma unroll
        for (int pair = 0; pair < 4; pair++) {
            __nv_bfloat162 scale = pair % 2 ? __high2bfloat162(both) : __low2bfloat162(both);
            __nv_bfloat162 exact = __hmul2(as_bf16(moe4_unpack_codes(words[step], pair)), scale);
            a[pair] = reinterpret_cast<const uint32_t &>(exact);
        }
    }

    static MOE4_DEVICE __nv_bfloat162 as_bf16(uint32_t pair) {
        return reinterpret_cast<const __nv_bfloat162 &>(pair);
    }
};

struct Bf16Decoder {
    using Unit = moe4_bf16_unit;

    const Unit *unit;

    MOE4_DEVICE void fetch(const Unit &from) {
        unit = &from;
    }

    MOE4_DEVICE void decode(int step, uint32_t (&a)[4]) const {
        uint4 pairs = *reinterpret_cast<const uint4 *>(unit->pairs[step][threadIdx.x % 32]);
        a[0] = pairs.x, a[1] = pairs.y, a[2] = pairs.z, a[3] = pairs.w;
    }
};
