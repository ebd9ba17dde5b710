/* Launches the kernels of one call of a layer, as its plan says. The GPU must be current. */
#ifndef MOE4_GPU_LAUNCHER_H
#define MOE4_GPU_LAUNCHER_H

#include "gpu/gpu.h"
#include "gpu/plan.h"

typedef struct moe4_launcher {
    const moe4_call *call;
    moe4_launch_plan plan;
    moe4_routes routes;
    int32_t *histograms;
    bool routes_are_final;       /* there are no ids, or a kernel already launched waits for them */
    moe4_combine_params combine; /* the caller sets this before down, whose kernel may run it */
} moe4_launcher;

moe4_launcher moe4_launcher_for(const moe4_call *call, uint8_t *workspace,
                                const moe4_workspace_layout *layout);

/* Call this first. It does nothing if the plan has no buckets. */
moe4_status moe4_launch_buckets(const moe4_launcher *launcher);

/* The launcher fills in the routes of `params`. */
moe4_status moe4_launch_prepare(moe4_launcher *launcher, moe4_prepare_params params);

/* The launcher also works out the rows, and their warps. */
moe4_status moe4_launch_quantize(moe4_launcher *launcher, moe4_quantize_e4m3_params params);

/* Call this at most once for each projection. */
moe4_status moe4_launch_gemm(moe4_launcher *launcher, moe4_projection projection,
                             const moe4_gemm *gemm);

/* Launches two GEMMs of which down reads what up writes, as one kernel if the plan allows. */
moe4_status moe4_launch_up_and_down(moe4_launcher *launcher, const moe4_gemm *up,
                                    const moe4_gemm *down);

#endif
