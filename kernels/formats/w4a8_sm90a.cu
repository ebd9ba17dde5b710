#include "kernels/formats/codec_kernels.cuh"

MOE4_E4M3_CODEC_KERNELS(w4a8);
