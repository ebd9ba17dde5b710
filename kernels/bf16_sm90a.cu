#include "kernels/format_kernels.cuh"

MOE4_FORMAT_KERNELS(bf16, Bf16Decoder, 1);
