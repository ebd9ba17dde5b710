/* Packs weights that are already in the GPU's memory, with a launch for each expert. */
#include "common/core/bank.h"
#include "gpu/gpu.h"
#include "gpu/pack.h"

#include <inttypes.h>
#include <string.h>

/* A kernel that followed a pointer to other memory would end the caller's CUDA context. */
static moe4_status check_is_on_gpu(const moe4_device *gpu, const char *name, const void *entry) {
    struct cudaPointerAttributes found;
    if (!entry)
        return MOE4_OK;
    MOE4_TRY(moe4_cuda_status(cudaPointerGetAttributes(&found, entry), name));
    bool is_ours =
        found.type == cudaMemoryTypeDevice && found.device == moe4_as_gpu(gpu)->contexts.device;
    if (!is_ours && found.type != cudaMemoryTypeManaged)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s is not in this GPU's memory", name);
    return MOE4_OK;
}

moe4_status moe4_check_gpu_memory(const moe4_device *gpu, const char *name, const void *memory) {
    CUcontext previous = NULL;
    MOE4_TRY(moe4_gpu_enter(gpu, &previous));
    return moe4_gpu_leave(gpu, previous, check_is_on_gpu(gpu, name, memory));
}

static moe4_status in_expert(moe4_projection projection, int32_t expert, moe4_status status) {
    if (status == MOE4_OK)
        return MOE4_OK;
    return MOE4_FAIL(status, "%s: expert %" PRId32 ": %s", moe4_projection_names[projection],
                     expert, moe4_last_error());
}

static moe4_status check_entries(const moe4_device *gpu, const moe4_stored_matrix *matrix) {
    MOE4_TRY(check_is_on_gpu(gpu, "its entry of weights", matrix->weights));
    MOE4_TRY(check_is_on_gpu(gpu, "its entry of scales", matrix->scales));
    return check_is_on_gpu(gpu, "its entry of offsets", matrix->offsets);
}

static moe4_status launch_experts(moe4_pack_source source, const moe4_packed *packed,
                                  moe4_bad_value *first_bad) {
    const moe4_device *gpu = source.layer->device;
    int64_t ctas = packed->panels * moe4_divide_up(packed->units, MOE4_PACK_CTA_UNITS);
    for (int32_t expert = 0; expert < source.layer->experts; expert++) {
        moe4_pack_params params = moe4_pack_params_of(source, expert);
        params.packed = *packed;
        params.first_bad = first_bad;
        for (int half = !params.gated; half < 2; half++)
            MOE4_TRY(
                in_expert(source.halves[half], expert, check_entries(gpu, &params.halves[half])));
        MOE4_TRY(moe4_launch(gpu, &moe4_pack_kernel, ctas, &params, moe4_copy_stream(gpu)));
    }
    return MOE4_OK;
}

moe4_status moe4_pack_on_gpu(moe4_pack_source source, const moe4_packed *packed) {
    moe4_device *gpu = source.layer->device;
    CUcontext previous = NULL;
    /* The alphas are uploaded later, so their place can hold the verdict until then. */
    moe4_bad_value *first_bad = (moe4_bad_value *)packed->alphas, bad;
    MOE4_TRY(moe4_device_fill(gpu, first_bad, UINT8_MAX, sizeof bad));
    MOE4_TRY(moe4_gpu_enter(gpu, &previous));
    moe4_status launched = moe4_gpu_leave(gpu, previous, launch_experts(source, packed, first_bad));
    /* Even after a failure, this waits for the kernels that still write the layer's memory. */
    MOE4_TRY(moe4_device_download(gpu, &bad, first_bad, sizeof bad));
    if (launched != MOE4_OK || bad.half == UINT8_MAX)
        return launched;
    moe4_projection projection = source.halves[bad.half];
    return in_expert(projection, bad.expert,
                     moe4_refuse_value(&source.layer->banks[projection], (moe4_stored_part)bad.part,
                                       bad.row, bad.column));
}
