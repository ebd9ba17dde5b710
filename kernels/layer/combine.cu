/* The combine: y = bf16(sum), where sum = fmaf(weight, d, sum) over a token's routes in slot order,
 * and then over the shared expert. */
#include "kernels/builds.cuh"
#include "kernels/layer/combine.cuh"
#include "kernels/layer/combine.h"
#include "kernels/layer/routes.cuh"

namespace {

constexpr int THREADS = 128;
constexpr int LOADS = 8; /* loads of 16 bytes in flight together */

static_assert(MOE4_COMBINE_COLUMNS == PIECE_COLUMNS<MOE4_BF16>, "a thread stores one piece");

using Accumulators = float[MOE4_COMBINE_COLUMNS];

/* Slots past the last repeat the last: with a predicate for each, the loads would wait for each
 * other. */
template <typename Value, int BATCH>
MOE4_DEVICE void load_slots(const Value *values, size_t route, int slots, Value absent,
                            Value (&to)[BATCH]) {
#pragma unroll
    for (int i = 0; i < BATCH; i++)
        to[i] = values ? __ldcg(values + route + min(i, slots - 1)) : absent;
}

/* A thread's piece of the shared term. It is loaded beside the routes', and added after them. */
struct SharedPiece {
    const uint4 *from; /* or NULL */
    float weight;
    uint4 d;
};

MOE4_DEVICE size_t first_row_of(const moe4_combine_params &params, size_t token) {
    return token * (params.top_k + params.shared_is_route);
}

MOE4_DEVICE SharedPiece find_shared(const moe4_combine_params &params, size_t token, size_t run) {
    const moe4_shared_term &term = params.shared;
    if (!term.d)
        return {};
    const uint16_t *row = params.shared_is_route
                              ? static_cast<const uint16_t *>(params.d) +
                                    (first_row_of(params, token) + params.top_k) * params.hidden
                              : term.d + token * params.hidden;
    return {reinterpret_cast<const uint4 *>(row) + run, shared_weight(term, token)};
}

/* `held` has a bit for each of the batch's rows that is not skipped. */
template <moe4_dtype DTYPE, int BATCH>
MOE4_DEVICE void add_batch(const uint4 *rows, uint32_t row_pieces, const float (&weights)[BATCH],
                           uint32_t held, SharedPiece &shared, Accumulators &acc) {
    constexpr int PIECES = LOADS / BATCH;
    pdl_wait();
    uint4 d[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; i++)
        d[i] =
            held >> i / PIECES & 1 ? __ldcg(rows + i / PIECES * row_pieces + i % PIECES) : uint4{};
    if (shared.from)
        shared.d = __ldcg(shared.from);
#pragma unroll
    for (int i = 0; i < LOADS; i++)
        if (held >> i / PIECES & 1)
            accumulate_piece<DTYPE>(acc + i % PIECES * PIECE_COLUMNS<DTYPE>, weights[i / PIECES],
                                    d[i]);
}

/* `run` is the thread's place in the token's row, in runs of MOE4_COMBINE_COLUMNS. */
template <moe4_dtype DTYPE>
MOE4_DEVICE void add_routes(const moe4_combine_params &params, size_t token, size_t run,
                            SharedPiece &shared, Accumulators &acc) {
    constexpr int PIECES = MOE4_COMBINE_COLUMNS / PIECE_COLUMNS<DTYPE>;
    constexpr int BATCH = LOADS / PIECES;
    constexpr uint32_t ALL_HELD = (1u << BATCH) - 1;
    uint32_t row_pieces = params.hidden / PIECE_COLUMNS<DTYPE>;
    const uint4 *column = static_cast<const uint4 *>(params.d) + run * PIECES;
    for (int first = 0; first < params.top_k; first += BATCH) {
        size_t route = token * params.top_k + first;
        int32_t ids[BATCH];
        float weights[BATCH];
        load_slots(params.ids, route, params.top_k - first, params.first_expert, ids);
        load_slots(params.weights, route, params.top_k - first, 1.0f, weights);
        uint32_t held = 0;
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            held |= ((first + i < params.top_k) &
                     (held_expert(ids[i], params.first_expert, params.experts) != SKIPPED))
                    << i;
        const uint4 *rows = column + (first_row_of(params, token) + first) * row_pieces;
        if (held == ALL_HELD) /* with a constant mask it has no branches, and is twice as quick */
            add_batch<DTYPE>(rows, row_pieces, weights, ALL_HELD, shared, acc);
        else
            add_batch<DTYPE>(rows, row_pieces, weights, held, shared, acc);
    }
}

/* Discards d from L2, so that it is never written back to DRAM. Eight lanes have read each line. */
MOE4_DEVICE void discard_routes(const moe4_combine_params &params, size_t token, size_t run) {
    constexpr int LINE_RUNS = MOE4_COMBINE_LINE_COLUMNS / MOE4_COMBINE_COLUMNS;
    const uint16_t *lines =
        static_cast<const uint16_t *>(params.d) + run / LINE_RUNS * MOE4_COMBINE_LINE_COLUMNS;
    __syncwarp();
    for (int slot = run % LINE_RUNS; slot < params.top_k + params.shared_is_route;
         slot += LINE_RUNS)
        discard_line(lines + (first_row_of(params, token) + slot) * params.hidden);
}

__global__ void __launch_bounds__(THREADS, 7)
    combine(const __grid_constant__ moe4_combine_params params) {
    if (!params.follows_gemms)
        pdl_wait();
    pdl_launch_dependents();
    size_t run = static_cast<size_t>(blockIdx.x) * THREADS + threadIdx.x;
    size_t runs_per_row = params.hidden / MOE4_COMBINE_COLUMNS;
    size_t token = run / runs_per_row;
    if (token >= params.tokens)
        return;

    Accumulators acc = {};
    SharedPiece shared = find_shared(params, token, run % runs_per_row);
    if (params.d_is_f32)
        add_routes<MOE4_F32>(params, token, run % runs_per_row, shared, acc);
    else
        add_routes<MOE4_BF16>(params, token, run % runs_per_row, shared, acc);
    if (shared.from)
        accumulate_piece<MOE4_BF16>(acc, shared.weight, shared.d);
    reinterpret_cast<uint4 *>(params.y)[run] = round_piece<MOE4_BF16>(acc);
    if (!PORTABLE && params.discards_d)
        discard_routes(params, token, run % runs_per_row);
}

} // namespace

MOE4_KERNEL(moe4_combine_kernel, "combine", combine, THREADS, 0, 0, 0);
