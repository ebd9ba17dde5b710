/* The products on every GPU from sm_80 on: the decode schedule, at every batch size. Stages are
 * half of Hopper's, so that several blocks share a multiprocessor that has 100 KB. */
#define MOE4_PORTABLE

#include "kernels/decode.cuh"

// clang-format off
#define PRODUCTS(name, Decoder, units)                                                             \
    {MOE4_DECODE_KERNEL("portable_" name "_decode_8", Decode<Decoder, 1, 1, units, 4>),            \
     MOE4_DECODE_KERNEL("portable_" name "_decode_32", Decode<Decoder, 2, 4, 1, 3>)}

/* In the order of moe4_codec. */
const moe4_kernel moe4_portable_products[MOE4_CODEC_COUNT][MOE4_PORTABLE_PRODUCTS] = {
    PRODUCTS("nvfp4", Nvfp4Decoder, 2),
    PRODUCTS("bf16", Bf16Decoder, 1),
    PRODUCTS("mxfp4", Mxfp4Decoder, 2),
    PRODUCTS("affine4", AffineDecoder<4>, 2),
    PRODUCTS("affine8", AffineDecoder<8>, 1),
    PRODUCTS("affine4_f32", AffineF32Decoder<4>, 2),
    PRODUCTS("affine8_f32", AffineF32Decoder<8>, 1),
};
// clang-format on
