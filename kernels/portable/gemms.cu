/* The GEMMs on every GPU from sm_80 on: the decode schedule, at every batch size. Stages are half
 * of Hopper's, so that several CTAs share an SM that has 100 KB. */
#define MOE4_PORTABLE

#include "kernels/decode/decode.cuh"

// clang-format off
#define GEMMS(codec, name, Decoder, packer)                                                        \
    {MOE4_DECODE_KERNEL("portable_" #name "_decode_8",                                             \
                        Decode<Decoder, 1, 1, UNITS_PER_KB<Decoder>, 4>),                          \
     MOE4_DECODE_KERNEL("portable_" #name "_decode_32", Decode<Decoder, 2, 4, 1, 3>)},
// clang-format on

const moe4_kernel moe4_portable_gemms[MOE4_BF16_CODEC_COUNT][MOE4_PORTABLE_KINDS] = {
    MOE4_BF16_CODECS(GEMMS)};
