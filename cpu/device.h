/* The CPU device, and the operators that fill its table. */
#ifndef MOE4_CPU_DEVICE_H
#define MOE4_CPU_DEVICE_H

#include "common/base/parallel.h"
#include "common/core/device.h"
#include "cpu/sums.h"

/* One way to compute the sums of every rule. */
typedef struct moe4_cpu_path_row {
    const char *name;
    bool (*is_available)(void); /* NULL: always */
    moe4_sums_fn *chains, *lanes2, *lanes16, *promoted;
    int product_cost; /* roughly, in units of the work that moe4_parallel_for is told of */
    moe4_f16_chains_fn *f16_chains;
    moe4_sums_fn *fp4_chains;
} moe4_cpu_path_row;

enum { MOE4_CPU_PATH_COUNT = MOE4_CPU_AVX512 + 1 };

/* From the slowest to the fastest, after auto, which is only a name. */
extern const moe4_cpu_path_row moe4_cpu_paths[MOE4_CPU_PATH_COUNT];

void moe4_cpu_sum(const moe4_cpu_path_row *path, moe4_sum_rule rule,
                  const moe4_profile_row *profile, const moe4_row_block *block,
                  const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]);

moe4_status moe4_find_cpu_path(const char *name, moe4_cpu_path *path);
bool moe4_has_cpu_path(moe4_cpu_path path);

typedef struct moe4_cpu_device {
    moe4_device device;
    const moe4_cpu_path_row *path;
    int threads; /* 0: moe4_thread_count's default */
} moe4_cpu_device;

static inline const moe4_cpu_device *moe4_as_cpu(const moe4_device *device) {
    return (const moe4_cpu_device *)device;
}

moe4_operator_fn moe4_cpu_layer;  /* forward, experts and mlp */
moe4_operator_fn moe4_cpu_linear; /* both types */
moe4_operator_fn moe4_cpu_combine;
moe4_operator_fn moe4_cpu_top_k, moe4_cpu_router_norm;
moe4_operator_fn moe4_cpu_block; /* route, block and block_with_routes */
moe4_operator_fn moe4_cpu_prepare_buckets, moe4_cpu_permute, moe4_cpu_unpermute;
moe4_operator_fn moe4_cpu_weighted_reduce; /* plain and bucketed */
moe4_operator_fn moe4_cpu_grouped_gemm;
moe4_operator_fn moe4_cpu_step_tiles; /* every type */
moe4_operator_fn moe4_cpu_nvfp4_dequantize;
moe4_operator_fn moe4_cpu_nvfp4_weight;   /* preparing and restoring */
moe4_operator_fn moe4_cpu_nvfp4_quantize; /* plain, gated and normalized */
moe4_operator_fn moe4_cpu_gated_activation;

moe4_operator_fn moe4_cpu_affine_pack;
moe4_operator_fn moe4_cpu_affine_unpack;
moe4_operator_fn moe4_cpu_affine_dequantize;
moe4_operator_fn moe4_cpu_affine_pair;

/* Runs a task for each row of the call's matrix. The context of `run` is the call. */
static inline moe4_status moe4_cpu_each_row(const moe4_device *device, const moe4_call *call,
                                            moe4_task_fn *run) {
    int64_t rows = call->dims[MOE4_DIM_TOKENS];
    moe4_parallel_for(moe4_as_cpu(device)->threads, rows,
                      rows * call->dims[MOE4_DIM_HIDDEN] * MOE4_SCALAR_COST, run, call);
    return MOE4_OK;
}

#endif
