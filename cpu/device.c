#include "cpu/device.h"

#include "common/base/check.h"
#include "common/base/sized.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static moe4_status allocate(moe4_device *device, size_t bytes, void **memory) {
    (void)device;
    *memory = bytes <= PTRDIFF_MAX ? malloc(bytes) : NULL;
    return *memory ? MOE4_OK : MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for %zu bytes", bytes);
}

static void release(moe4_device *device, void *memory) {
    (void)device;
    free(memory);
}

static moe4_status copy(moe4_device *device, void *to, const void *from, size_t bytes) {
    (void)device;
    memmove(to, from, bytes);
    return MOE4_OK;
}

static moe4_status fill(moe4_device *device, void *to, uint8_t byte, size_t bytes) {
    (void)device;
    memset(to, byte, bytes);
    return MOE4_OK;
}

/* Every call is complete when it returns. */
static moe4_status synchronize(moe4_device *device, void *stream) {
    (void)device;
    (void)stream;
    return MOE4_OK;
}

static void close_device(moe4_device *device) {
    free(device);
}

static const moe4_device_table table = {
    .operators = {[MOE4_OP_FORWARD] = moe4_cpu_layer,
                  [MOE4_OP_EXPERTS] = moe4_cpu_layer,
                  [MOE4_OP_MLP] = moe4_cpu_layer,
                  [MOE4_OP_LINEAR] = moe4_cpu_linear,
                  [MOE4_OP_LINEAR_F32] = moe4_cpu_linear,
                  [MOE4_OP_COMBINE] = moe4_cpu_combine,
                  [MOE4_OP_TOP_K] = moe4_cpu_top_k,
                  [MOE4_OP_ROUTER_NORM] = moe4_cpu_router_norm,
                  [MOE4_OP_ROUTE] = moe4_cpu_block,
                  [MOE4_OP_BLOCK] = moe4_cpu_block,
                  [MOE4_OP_BLOCK_WITH_ROUTES] = moe4_cpu_block,
                  [MOE4_OP_PREPARE_BUCKETS] = moe4_cpu_prepare_buckets,
                  [MOE4_OP_PERMUTE] = moe4_cpu_permute,
                  [MOE4_OP_WEIGHTED_REDUCE] = moe4_cpu_weighted_reduce,
                  [MOE4_OP_BUCKETED_REDUCE] = moe4_cpu_weighted_reduce,
                  [MOE4_OP_UNPERMUTE] = moe4_cpu_unpermute,
                  [MOE4_OP_GROUPED_GEMM] = moe4_cpu_grouped_gemm,
                  [MOE4_OP_NVFP4_DEQUANTIZE] = moe4_cpu_nvfp4_dequantize,
                  [MOE4_OP_NVFP4_PREPARE_WEIGHT] = moe4_cpu_nvfp4_weight,
                  [MOE4_OP_NVFP4_RESTORE_WEIGHT] = moe4_cpu_nvfp4_weight,
                  [MOE4_OP_NVFP4_QUANTIZE] = moe4_cpu_nvfp4_quantize,
                  [MOE4_OP_NVFP4_GATED_QUANTIZE] = moe4_cpu_nvfp4_quantize,
                  [MOE4_OP_NVFP4_NORM_QUANTIZE] = moe4_cpu_nvfp4_quantize,
                  [MOE4_OP_GATED_ACTIVATION] = moe4_cpu_gated_activation,
                  [MOE4_OP_AFFINE_PACK] = moe4_cpu_affine_pack,
                  [MOE4_OP_AFFINE_UNPACK] = moe4_cpu_affine_unpack,
                  [MOE4_OP_AFFINE_DEQUANTIZE] = moe4_cpu_affine_dequantize,
                  [MOE4_OP_AFFINE_PAIR] = moe4_cpu_affine_pair,
                  [MOE4_OP_STEP_BF16] = moe4_cpu_step_tiles,
                  [MOE4_OP_STEP_F16] = moe4_cpu_step_tiles,
                  [MOE4_OP_STEP_E4M3] = moe4_cpu_step_tiles},
    .alloc = allocate,
    .free = release,
    .upload = copy,
    .download = copy,
    .copy = copy,
    .fill = fill,
    .synchronize = synchronize,
    .close = close_device,
};

static moe4_status choose_path(moe4_cpu_path wanted, const moe4_cpu_path_row **path) {
    MOE4_TRY(moe4_check_range("path", wanted, 0, MOE4_CPU_PATH_COUNT - 1));
    moe4_cpu_path chosen = wanted == MOE4_CPU_AUTO ? MOE4_CPU_PATH_COUNT - 1 : wanted;
    while (wanted == MOE4_CPU_AUTO && !moe4_has_cpu_path(chosen))
        chosen--;
    *path = &moe4_cpu_paths[chosen];
    if (!moe4_has_cpu_path(chosen))
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "this processor lacks %s", (*path)->name);
    return MOE4_OK;
}

moe4_status moe4_cpu_open(const moe4_cpu_options *options, moe4_device **device) {
    moe4_cpu_options chosen = {0};
    const moe4_cpu_path_row *path = NULL;
    MOE4_TRY(moe4_check_pointer("device", device));
    *device = NULL;
    if (options)
        MOE4_TRY(MOE4_READ_SIZED(moe4_cpu_options, threads, options, &chosen));
    MOE4_TRY(moe4_check_range("profile", chosen.profile, 0, MOE4_PROFILE_COUNT - 1));
    MOE4_TRY(moe4_check_range("threads", chosen.threads, 0, MOE4_MAX_THREADS));
    MOE4_TRY(choose_path(chosen.path, &path));

    moe4_cpu_device *cpu = malloc(sizeof *cpu);
    if (!cpu)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the CPU device");
    *cpu = (moe4_cpu_device){.device = {.table = &table, .profile = chosen.profile, .alignment = 1},
                             .path = path,
                             .threads = (int)chosen.threads};
    (void)snprintf(cpu->device.name, sizeof cpu->device.name, "CPU (%s)", path->name);
    *device = &cpu->device;
    return MOE4_OK;
}
