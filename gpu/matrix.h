/* The operators on NVFP4 and affine buffers. */
#ifndef MOE4_GPU_MATRIX_H
#define MOE4_GPU_MATRIX_H

#include "gpu/gpu.h"
#include "kernels/matrix.h"

moe4_operator_fn moe4_gpu_nvfp4_dequantize;
moe4_operator_fn moe4_gpu_nvfp4_weight;   /* preparing and restoring */
moe4_operator_fn moe4_gpu_nvfp4_quantize; /* plain, gated and normalized */
moe4_operator_fn moe4_gpu_gated_activation;

moe4_operator_fn moe4_gpu_affine_pack; /* and unpacking */
moe4_operator_fn moe4_gpu_affine_dequantize;
moe4_operator_fn moe4_gpu_affine_pair;

#endif
