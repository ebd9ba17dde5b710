/* For moe4's own tools and tests. It promises nothing: any release may change any of it. */
#ifndef MOE4_INTERNAL_H
#define MOE4_INTERNAL_H

#include "common/base/error.h"
#include "common/core/device.h"
#include "common/core/layer.h"
#include "common/core/peer_layer.h"
#include "common/moe4.h"
#include "common/tables/operators.h"
#include "common/tables/variants.h"

/* ---- From the CPU side ---- */

/* A CPU layer in float64 on its dequantized weights, with no rounding and whatever its recipe. It
 * reads the sizes, x, ids and weights of `args`. `stages` are g, u, h and d; each may be NULL, as
 * may `stages` itself. */
moe4_status moe4_reference_forward(const moe4_layer *layer, const moe4_forward_args *args,
                                   double *const *stages, double *y);

/* The float64 reference of a linear, or of a layer of one expert that takes every token: `y` is its
 * d. */
moe4_status moe4_reference_dense(const moe4_layer *layer, int64_t tokens, const void *x, double *y);

/* moe4_reference_forward, or for a linear moe4_reference_dense, on an `x` in float64. */
moe4_status moe4_reference_wide(const moe4_layer *layer, const moe4_forward_args *args,
                                const double *x, double *y);

/* The y of moe4_layer_block, with the ids and weights of `args` in the router's place. */
moe4_status moe4_reference_block(const moe4_layer *layer, const moe4_forward_args *args, double *y);

typedef struct moe4_probe {
    size_t compared;                      /* sums, against the oracle of each profile */
    size_t differing[MOE4_PROFILE_COUNT]; /* the device follows a profile that has none */
    moe4_profile nearest;                 /* of those with the fewest, the device's own first */
} moe4_probe;

/* Finds which profile a device's tensor core follows, by running 16-bit instructions on it. It
 * allocates and waits, so it cannot run during a graph's capture. */
moe4_status moe4_probe_profile(moe4_device *device, moe4_probe *probe);

/* The same for its FP8 step. A device without one gives MOE4_ERROR_UNSUPPORTED. */
moe4_status moe4_probe_fp8_profile(moe4_device *device, moe4_probe *probe);

/* Profiles with the same arithmetic give the same bits, and no probe tells them apart. */
bool moe4_profiles_agree(moe4_profile a, moe4_profile b);

/* ---- From the GPU side, so that harnesses hold no CUDA ---- */

/* Opens even an H100 with the kernels of the other GPUs, as moe4_gpu_open does if the environment
 * has MOE4_PORTABLE=1. */
moe4_status moe4_gpu_open_portable(int32_t index, moe4_device **device);

typedef struct moe4_graph moe4_graph;
typedef moe4_status moe4_enqueue_fn(void *context, void *stream);

/* Captures what `enqueue` puts on the stream that it is given. */
moe4_status moe4_graph_capture(moe4_device *gpu, moe4_enqueue_fn *enqueue, void *context,
                               moe4_graph **graph);
/* Replays the graph and waits for it. `microseconds` may be NULL. */
moe4_status moe4_graph_replay(moe4_graph *graph, double *microseconds);
void moe4_graph_destroy(moe4_graph *graph);
/* Captures a graph, and gives the median time of 41 replays, or of as few as 3 if they are slow. A
 * `burst` starts after a rest, and calls 50 ms slow, since the power limit then lowers the clock.
 */
moe4_status moe4_graph_time(moe4_device *gpu, moe4_enqueue_fn *enqueue, void *context, bool burst,
                            double *microseconds);

/* Every kernel of the build, and how often this process has launched it. */
int moe4_kernel_count(void);
const char *moe4_kernel_name(int kernel);
bool moe4_kernel_is_portable(int kernel);
uint64_t moe4_kernel_launches(int kernel);

/* The two ceilings of a benchmark: the time that a kernel takes only to read `bytes` that are not
 * in L2, and the rate of cuBLAS on a large bf16 GEMM (unsupported if it is not installed). */
moe4_status moe4_gpu_time_read(moe4_device *gpu, size_t bytes, double *microseconds);
moe4_status moe4_gpu_time_dense(moe4_device *gpu, bool burst, double *teraflops);
/* The rate of a large cudaMemcpyAsync within the GPU, counting bytes read and bytes written. */
moe4_status moe4_gpu_time_copy(moe4_device *gpu, double *terabytes_a_second);

#endif
