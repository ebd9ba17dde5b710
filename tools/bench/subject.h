/* The layer that is timed, and what all its token counts share. */
#ifndef MOE4_BENCH_SUBJECT_H
#define MOE4_BENCH_SUBJECT_H

#include "golden/runner.h"
#include "tools/bench/routes.h"

enum { MOE4_BENCH_COPIES = 4, MOE4_BENCH_WITNESSES = 64 };

/* It starts zeroed, and may be closed after a failure. */
typedef struct moe4_subject {
    moe4_device *gpu;
    moe4_case_spec spec; /* of a forward call, or of a block if the layer has a router */
    moe4_case weights;
    moe4_runner oracle;
    moe4_layer *copies[MOE4_BENCH_COPIES];
    int copy_count;
    moe4_case noise; /* its x fills the batches */
    moe4_bench_routes routes;
    /* Tokens that are planted in every batch. Their y does not depend on the batch, so the oracle
     * computes it once. */
    moe4_case witnesses;
    moe4_result expected;
    double read_bytes[2], read_us[2]; /* one token's experts, and all; 0 until they are timed */
} moe4_subject;

static inline bool moe4_subject_has_router(const moe4_subject *subject) {
    return subject->spec.op == MOE4_OP_BLOCK;
}

moe4_status moe4_subject_open(moe4_subject *subject, moe4_device *gpu, const moe4_case_spec *spec);
void moe4_subject_close(moe4_subject *subject);

/* Draws the witnesses and predicts their y. A router chooses its own routes. */
moe4_status moe4_subject_set_routes(moe4_subject *subject, moe4_bench_routes routes);

/* One expert's weights and scales, as a checkpoint stores them. */
double moe4_stored_expert_bytes(const moe4_subject *subject);

/* The relative L2 error of y against float64, on a few tokens. It is the oracle's, whose bits are
 * the GPU's and do not depend on the batch. */
moe4_status moe4_subject_error(moe4_subject *subject, double *error);

/* The time to read `bytes`, on the line through two measured times. Only on a GPU. */
moe4_status moe4_subject_read_time(moe4_subject *subject, double bytes, double *microseconds);

#endif
