/* The decode kernels: a row for each format, a column for each size of chunk. */
#include "kernels/decode.cuh"

const moe4_kernel moe4_decode_kernels[MOE4_FORMAT_COUNT][MOE4_DECODE_SIZES] = {
    {
        MOE4_DECODE_KERNEL("decode_nvfp4_8", Decode<Nvfp4Decoder, 4, 1, 1, 4, 4, 1>),
        MOE4_DECODE_KERNEL("decode_nvfp4_16", Decode<Nvfp4Decoder, 4, 2, 2, 2, 4, 1>),
        MOE4_DECODE_KERNEL("decode_nvfp4_32", Decode<Nvfp4Decoder, 4, 2, 4, 2, 3, 1>),
    },
    {
        MOE4_DECODE_KERNEL("decode_bf16_8", Decode<Bf16Decoder, 4, 1, 1, 2, 3, 1>),
        MOE4_DECODE_KERNEL("decode_bf16_16", Decode<Bf16Decoder, 4, 2, 2, 1, 3, 1>),
        MOE4_DECODE_KERNEL("decode_bf16_32", Decode<Bf16Decoder, 4, 2, 4, 1, 3, 1>),
    },
};
