/* What the replays of the stages share. */
#ifndef MOE4_CLI_EXPLAIN_REPLAY_H
#define MOE4_CLI_EXPLAIN_REPLAY_H

#include "cli/explain/explanation.h"
#include "cpu/peers/peer.h"

typedef struct moe4_replay {
    const moe4_layer *layer;
    const moe4_input *token;
    const moe4_block_outputs *trace;
    moe4_explanation *explanation;
    const moe4_peer_call *peer; /* NULL, unless the routed experts have a peer's rules */
    int64_t first_route;        /* the token's, in that call */
} moe4_replay;

/* A d for each route, and what the longest path from y to x adds. */
enum { MOE4_MOST_PARTS = MOE4_MAX_TOP_K + 20 };

moe4_part *moe4_add_part(const moe4_replay *replay, const char *stage, int slot, int64_t channel);
void moe4_add_operand(moe4_part *part, const char *name, float value);

/* Rounds `value` to `dtype`, which is f32, bf16, E4M3 or E2M1, and returns the result. */
float moe4_add_operation(moe4_part *part, moe4_dtype dtype, float value, double exact,
                         const char *format, ...) MOE4_PRINTF(5);

/* Fails unless the two have the same bits, or are both NaN. */
moe4_status moe4_check_replay(const moe4_replay *replay, const moe4_part *part, float replayed,
                              float oracle);

/* The same for the part's last operation, and element `index` of a stage of that dtype. */
moe4_status moe4_check_part(const moe4_replay *replay, const moe4_part *part, const void *stage,
                            int64_t index);

/* ---- One row of one matrix, times an input ---- */

/* What a peer's rules take of a route. */
typedef struct moe4_peer_route {
    const moe4_peer_call *call; /* NULL: moe4's own rules apply, and the rest is not read */
    int32_t route;
    const float *weight;
    const uint16_t *g, *u;
    moe4_peer_factors factors; /* of the row, once its weights are open */
} moe4_peer_route;

typedef struct moe4_projected_row {
    const moe4_layer *layer;
    moe4_projection projection;
    int32_t expert; /* counted from the layer's first */
    int64_t row;
    const uint16_t *source;
    const float *route_weight; /* NULL, unless it multiplies the source */
    moe4_peer_route peer;
} moe4_projected_row;

/* Gives the part its sum and its scaling, whose f32 result is `value`. */
moe4_status moe4_replay_projection(const moe4_replay *replay, const moe4_projected_row *row,
                                   moe4_part *part, float *value);

/* Fills in the inputs of a product for each column, and the operands of the recipe's sum: bf16
 * `inputs`, or else `segments`. */
void moe4_read_inputs(const moe4_projected_row *row, moe4_product *products, uint16_t *inputs,
                      moe4_segment *segments);

/* Gives the part the quantization of the input in `row->row`, which is a column here. */
void moe4_replay_quantization(const moe4_projected_row *row, moe4_part *part);

/* ---- Another project's kernel ---- */

/* `trace` is of all the input's tokens. Close the call even after a failure. */
moe4_status moe4_open_peer_call(const moe4_layer *layer, const moe4_input *input,
                                const moe4_block_outputs *trace, moe4_peer_call *call);

/* It adds what it hears to the part. */
moe4_listener moe4_listener_of(moe4_part *part);

void moe4_read_peer_inputs(const moe4_projected_row *row, uint16_t *inputs, moe4_segment *segments);
void moe4_replay_peer_quantization(const moe4_projected_row *row, moe4_part *part);
float moe4_finish_peer_sum(const moe4_projected_row *row, moe4_part *part, moe4_tracked sum);

/* ---- The stages within one expert: a routed one, or the shared one ---- */

typedef struct moe4_expert_visit {
    const moe4_layer *layer;
    const moe4_block_outputs *trace; /* of that layer */
    int slot;                        /* MOE4_NO_INDEX: the shared expert */
    const uint16_t *x;
    int64_t followed; /* becomes the column of x that the largest terms lead to */
} moe4_expert_visit;

/* Adds the part of g, u or d alone. `value` is what the next stage takes. */
moe4_status moe4_replay_output(const moe4_replay *replay, const moe4_expert_visit *visit,
                               moe4_projection projection, int64_t channel, float *value,
                               const moe4_part **added);

/* Adds the parts behind one column of a projection's input. */
moe4_status moe4_follow_input(const moe4_replay *replay, moe4_expert_visit *visit,
                              moe4_projection projection, int64_t column);

/* Any of the expert's stages, and what is behind its largest term. */
moe4_status moe4_replay_expert(const moe4_replay *replay, moe4_expert_visit *visit,
                               moe4_stage stage, int64_t channel);

/* ---- The stages of the MoE block ---- */

void moe4_replay_routes(const moe4_replay *replay);

/* Adds the part of one element, and those behind its largest term, back to x. `operand` is the
 * position of the stage in the trace. */
moe4_status moe4_replay_stage(const moe4_replay *replay, int operand, int slot, int64_t channel);

#endif
