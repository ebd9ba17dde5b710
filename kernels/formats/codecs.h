/* A codec is how the GPU holds weights. Several formats may share one. */
#ifndef MOE4_KERNELS_FORMATS_CODECS_H
#define MOE4_KERNELS_FORMATS_CODECS_H

/* Each codec's enumerator, name, decoder and packer. Every table of codecs is made from these
 * lists. The first has the codecs whose operands are bf16. */
#define MOE4_BF16_CODECS(X)                                                                        \
    X(NVFP4, nvfp4, Nvfp4Decoder, moe4_pack_nvfp4)                                                 \
    X(BF16, bf16, Bf16Decoder, moe4_pack_bf16)                                                     \
    X(MXFP4, mxfp4, Mxfp4Decoder, moe4_pack_mxfp4)                                                 \
    X(AFFINE4, affine4, AffineDecoder<4>, moe4_pack_affine4)                                       \
    X(AFFINE8, affine8, AffineDecoder<8>, moe4_pack_affine8)                                       \
    X(AFFINE4_F32, affine4_f32, AffineF32Decoder<4>, moe4_pack_affine4)                            \
    X(AFFINE8_F32, affine8_f32, AffineF32Decoder<8>, moe4_pack_affine8)                            \
    X(FP8, fp8, Fp8Decoder, moe4_pack_fp8)                                                         \
    X(MXFP8, mxfp8, Mxfp8Decoder, moe4_pack_mxfp8)

/* Those whose operands are E4M3, for promoted sums. Only Hopper has kernels for them. */
#define MOE4_E4M3_CODECS(X)                                                                        \
    X(W8A8, w8a8, W8a8Decoder, moe4_pack_w8a8)                                                     \
    X(W4A8, w4a8, W4a8Decoder, moe4_pack_w4a8)

#define MOE4_CODECS(X) MOE4_BF16_CODECS(X) MOE4_E4M3_CODECS(X)

#define MOE4_CODEC_ENUMERATOR(codec, name, decoder, packer) MOE4_CODEC_##codec,
typedef enum moe4_codec { MOE4_CODECS(MOE4_CODEC_ENUMERATOR) MOE4_CODEC_COUNT } moe4_codec;

enum { MOE4_BF16_CODEC_COUNT = MOE4_CODEC_W8A8 };

#endif
