/* What the benchmark times: calls of a layer in a CUDA graph. The calls differ in their
 * tokens and routes and take turns among copies of the weights, so that L2 serves none of them. */
#ifndef MOE4_CLI_BENCH_WORKLOAD_H
#define MOE4_CLI_BENCH_WORKLOAD_H

#include "cli/bench/timing.h"
#include "cli/bench/weights.h"
#include "golden/runner.h"

/* ---- The experts that the tokens choose ---- */

/* What a token chooses from. A layer that holds a part of them holds the last ones. */
static inline int32_t moe4_model_experts(const moe4_case_spec *spec) {
    return spec->first_expert + spec->experts;
}

typedef enum moe4_bench_routes {
    MOE4_BENCH_UNIFORM,
    MOE4_BENCH_SKEWED,
    MOE4_BENCH_ROUTES_COUNT
} moe4_bench_routes;

extern const char *const moe4_bench_routes_names[MOE4_BENCH_ROUTES_COUNT];

/* Each token takes top_k distinct experts of the model. `key` seeds the draws, but not which
 * experts are popular. */
void moe4_draw_bench_routes(const moe4_case_spec *spec, moe4_bench_routes kind, uint64_t key,
                            int64_t tokens, int32_t *ids, float *weights);

/* The experts used and the routes that the layer holds, as means over the calls. */
typedef struct moe4_load {
    double experts, routes;
} moe4_load;

moe4_load moe4_mean_load(const moe4_case_spec *spec, const int32_t *ids, int64_t calls,
                         int64_t tokens);

/* ---- The layer that is timed, and what all its token counts share ---- */

enum { MOE4_BENCH_COPIES = 4, MOE4_BENCH_WITNESSES = 64 };

typedef enum moe4_timed_call {
    MOE4_TIMED_EXPERTS,     /* the routed ones and their combine */
    MOE4_TIMED_WITH_SHARED, /* the block on given routes */
    MOE4_TIMED_BLOCK,
    MOE4_TIMED_CALL_COUNT
} moe4_timed_call;

/* Tokens that are planted in every batch. Their y does not depend on the batch, so the oracle
 * computes it once. */
typedef struct moe4_witnesses {
    moe4_case inputs;
    moe4_result expected;
} moe4_witnesses;

/* It starts zeroed, and may be closed after a failure. */
typedef struct moe4_timed_layer {
    moe4_device *gpu;
    moe4_layer_desc desc; /* it has a router only if the block is timed */
    moe4_case_spec spec;  /* its sizes and top_k */
    moe4_runner oracle;
    moe4_staged_weights staged;
    moe4_layer *copies[MOE4_BENCH_COPIES];
    int copy_count;
    moe4_case noise; /* its x fills the batches */
    moe4_bench_routes routes;
    moe4_witnesses of_experts, of_block;
    double read_bytes[2], read_us[2]; /* one token's experts, and all; 0 until they are timed */
} moe4_timed_layer;

static inline bool moe4_timed_layer_takes(const moe4_timed_layer *timed, moe4_timed_call call) {
    return call == MOE4_TIMED_EXPERTS ||
           (timed->desc.router && (call == MOE4_TIMED_BLOCK || timed->desc.shared));
}

/* The sizes of a layer's routed experts, as a forward call of no tokens. */
moe4_case_spec moe4_sizes_of(const moe4_layer_desc *desc, int32_t top_k);

/* What `desc` points to must outlive the timed layer. For the `whole_block` it needs a router. */
moe4_status moe4_timed_layer_open(moe4_timed_layer *timed, moe4_device *gpu,
                                  const moe4_layer_desc *desc, int32_t top_k, bool whole_block);
void moe4_timed_layer_close(moe4_timed_layer *timed);

/* Draws the witnesses and predicts their y. A router chooses its own routes. */
moe4_status moe4_timed_layer_set_routes(moe4_timed_layer *timed, moe4_bench_routes routes);

/* One expert's weights and scales, as a checkpoint stores them. */
double moe4_stored_expert_bytes(const moe4_timed_layer *timed);

/* The relative L2 error of y against float64, on a few tokens. It is the oracle's, whose bits are
 * the GPU's and do not depend on the batch. */
moe4_status moe4_timed_layer_error(moe4_timed_layer *timed, double *error);

/* The time to read `bytes`, on the line through two measured times. Only on a GPU. */
moe4_status moe4_timed_layer_read_time(moe4_timed_layer *timed, double bytes, double *microseconds);

/* ---- The calls of one token count ---- */

/* It starts zeroed, and may be closed after a failure. */
typedef struct moe4_workload {
    const moe4_timed_layer *timed;
    int64_t tokens; /* of each call */
    int64_t calls;
    moe4_load load;
    uint16_t *x, *y; /* on the GPU, like the next four: all the calls' tokens, one after another */
    int32_t *ids, *token_ids; /* the second only for a router that reads them */
    float *weights;
    void *workspace;
    size_t workspace_bytes;
    int64_t witness_places[MOE4_BENCH_WITNESSES];
    bool burst; /* how it is timed */
} moe4_workload;

/* With a router, the routes are those that it chooses. */
moe4_status moe4_workload_open(moe4_workload *work, const moe4_timed_layer *timed, int64_t tokens);

moe4_status moe4_workload_time(const moe4_workload *work, moe4_schedule schedule,
                               moe4_timed_call call, moe4_timing *timing);
void moe4_workload_close(moe4_workload *work);

#endif
