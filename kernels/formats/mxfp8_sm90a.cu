#include "kernels/formats/codec_kernels.cuh"

MOE4_CODEC_KERNELS(mxfp8);
