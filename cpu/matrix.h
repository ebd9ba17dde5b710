/* The operators on NVFP4 and affine buffers. */
#ifndef MOE4_CPU_MATRIX_H
#define MOE4_CPU_MATRIX_H

#include "cpu/device.h"
#include "cpu/parallel.h"

moe4_operator_fn moe4_cpu_nvfp4_dequantize;
moe4_operator_fn moe4_cpu_nvfp4_weight;   /* preparing and restoring */
moe4_operator_fn moe4_cpu_nvfp4_quantize; /* plain, gated and normalized */
moe4_operator_fn moe4_cpu_gated_activation;

moe4_operator_fn moe4_cpu_affine_pack;
moe4_operator_fn moe4_cpu_affine_unpack;
moe4_operator_fn moe4_cpu_affine_dequantize;
moe4_operator_fn moe4_cpu_affine_pair;

/* The context of `run` is the call. */
static inline moe4_status moe4_cpu_each_row(const moe4_device *device, const moe4_call *call,
                                            moe4_task_fn *run) {
    int64_t rows = call->dims[MOE4_DIM_TOKENS];
    moe4_parallel_for(moe4_as_cpu(device)->threads, rows,
                      rows * call->dims[MOE4_DIM_HIDDEN] * MOE4_SCALAR_COST, run, call);
    return MOE4_OK;
}

#endif
