/* Launches the kernels of one call of a layer, as its plan says. The GPU must be current. */
#ifndef MOE4_GPU_LAUNCHER_H
#define MOE4_GPU_LAUNCHER_H

#include "gpu/gpu.h"
#include "gpu/plan.h"

typedef struct moe4_launcher {
    const moe4_call *call;
    moe4_plan plan;
    moe4_routes routes;
    int32_t *histograms;
    bool routes_are_final; /* there are none to read, or a kernel is launched that waits for them */
} moe4_launcher;

moe4_launcher moe4_launcher_for(const moe4_call *call, uint8_t *workspace,
                                const moe4_workspace_layout *layout);

/* First, whether the plan has buckets or not. */
moe4_status moe4_launch_buckets(const moe4_launcher *launcher);

/* The launcher supplies the routes. */
moe4_status moe4_launch_prepare(moe4_launcher *launcher, moe4_prepare_params params);

/* Once at most for each projection. */
moe4_status moe4_launch_product(moe4_launcher *launcher, moe4_projection projection,
                                const moe4_product *product);

/* Where down reads what up writes. It takes one launch if it can. */
moe4_status moe4_launch_up_and_down(moe4_launcher *launcher, const moe4_product *up,
                                    const moe4_product *down);

#endif
