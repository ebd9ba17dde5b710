/* The parts of another project's kernel, which its own arithmetic tells of. */
#include "cli/explain/replay.h"

static void hear_operand(void *part, const char *name, float value) {
    moe4_add_operand(part, name, value);
}

static void hear_operation(void *part, moe4_dtype dtype, float value, double exact,
                           const char *formula) {
    moe4_add_operation(part, dtype, value, exact, "%s", formula);
}

moe4_listener moe4_listener_of(moe4_part *part) {
    return (moe4_listener){hear_operand, hear_operation, part};
}

/* `room` is for the weighted x. */
static moe4_peer_input input_of(const moe4_projected_row *row, uint16_t *room) {
    for (int64_t k = 0; k < row->layer->banks[row->projection].columns; k++)
        room[k] = row->route_weight ? moe4_peer_weigh_input(*row->route_weight, row->source[k])
                                    : row->source[k];
    return (moe4_peer_input){row->projection, room, row->peer.g, row->peer.u};
}

void moe4_read_peer_inputs(const moe4_projected_row *row, uint16_t *inputs,
                           moe4_segment *segments) {
    moe4_peer_input input = input_of(row, inputs);
    if (moe4_layer_traits(row->layer, row->projection).has_segments)
        moe4_peer_quantize(row->peer.call, &input, segments);
}

void moe4_replay_peer_quantization(const moe4_projected_row *row, moe4_part *part) {
    uint16_t room[MOE4_MAX_WIDTH];
    moe4_peer_input input = input_of(row, room);
    moe4_listener listener = moe4_listener_of(part);
    if (row->route_weight) {
        moe4_add_operand(part, "x", moe4_bf16_to_f32(row->source[row->row]));
        moe4_add_operand(part, "weight", *row->route_weight);
        moe4_add_operation(part, MOE4_BF16, moe4_bf16_to_f32(room[row->row]),
                           (double)*row->route_weight * moe4_bf16_to_f32(row->source[row->row]),
                           "source = bf16(bf16(weight) * x)");
    }
    moe4_tracked shown = moe4_peer_quantize_column(row->peer.call, &input, row->row, &listener);
    moe4_add_operation(part, MOE4_BF16, shown.value, shown.exact, "%s = bf16(code * scale)",
                       part->stage);
}

float moe4_finish_peer_sum(const moe4_projected_row *row, moe4_part *part, moe4_tracked sum) {
    moe4_peer_factors factors = row->peer.factors;
    moe4_listener listener = moe4_listener_of(part);
    factors.input_scale = part->sum.products->input_scale;
    if (moe4_peer_weighs(row->peer.call, row->projection))
        factors.weight = row->peer.weight;
    else if (row->route_weight)
        moe4_add_operand(part, "weight", *row->route_weight);
    return moe4_peer_finish(row->peer.call, &factors, sum, &listener).value;
}

moe4_status moe4_open_peer_call(const moe4_layer *layer, const moe4_input *input,
                                const moe4_block_outputs *trace, moe4_peer_call *call) {
    void *const *stages = trace->tensors;
    bool has_router = stages[MOE4_BLOCK_LOGITS] != NULL;
    moe4_forward_args args = {.size = sizeof args,
                              .tokens = input->tokens,
                              .top_k = (int32_t)trace->signature.dims[MOE4_DIM_TOP_K],
                              .x = stages[MOE4_BLOCK_LATENT_X] ? stages[MOE4_BLOCK_LATENT_X]
                                                               : input->x,
                              .ids = has_router ? stages[MOE4_BLOCK_IDS] : input->ids,
                              .weights = has_router ? stages[MOE4_BLOCK_WEIGHTS] : input->weights};
    MOE4_TRY(moe4_peer_call_open(layer, &args, call));
    if (call->rules->quantizer.span == MOE4_SPAN_CALL)
        call->of_h = moe4_largest_magnitude(stages[MOE4_BLOCK_G + MOE4_STAGE_H],
                                            args.tokens * args.top_k * layer->intermediate);
    return MOE4_OK;
}
