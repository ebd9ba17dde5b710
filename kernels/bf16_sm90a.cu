#include "kernels/codec_kernels.cuh"

MOE4_CODEC_KERNELS(bf16, Bf16Decoder, 1);
