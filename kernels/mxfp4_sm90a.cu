#include "kernels/codec_kernels.cuh"

MOE4_CODEC_KERNELS(mxfp4, Mxfp4Decoder, 2);
