#include "kernels/format_kernels.cuh"

MOE4_FORMAT_KERNELS(nvfp4, Nvfp4Decoder, 2);
