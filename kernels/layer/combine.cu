/* The combine: y = bf16(sum), where sum = fmaf(weight, d, sum) over a token's routes in slot order,
 * and then over the shared expert. */
#include "kernels/builds.cuh"
#include "kernels/layer/combine.cuh"
#include "kernels/layer/combine.h"
#include "kernels/layer/routes.cuh"

namespace {

constexpr int WARPS = 4, THREADS = 32 * WARPS;
constexpr int LOADS = 8; /* loads of 16 bytes in flight together */
constexpr int RUN_COLUMNS = MOE4_COMBINE_WARP_COLUMNS / 32; /* of a thread */

static_assert(RUN_COLUMNS == PIECE_COLUMNS<MOE4_BF16>, "a thread stores one piece");

using Accumulators = float[RUN_COLUMNS];

/* A thread's piece of the shared term. It is loaded beside the routes', and added after them. */
struct SharedPiece {
    const uint4 *from; /* or NULL */
    float weight;
    uint4 d;
};

MOE4_DEVICE size_t first_row_of(const moe4_combine_params &params, size_t token) {
    return token * (params.top_k + params.shared_is_route);
}

MOE4_DEVICE SharedPiece find_shared(const moe4_combine_params &params, size_t token, uint32_t run) {
    const moe4_shared_term &term = params.shared;
    if (!term.d)
        return {};
    const uint16_t *row = params.shared_is_route
                              ? static_cast<const uint16_t *>(params.d) +
                                    (first_row_of(params, token) + params.top_k) * params.hidden
                              : term.d + token * params.hidden;
    return {reinterpret_cast<const uint4 *>(row) + run, shared_weight(term, token)};
}

/* Lane i has the weight of the batch's row i, and `held` has bit i unless that row is skipped. */
template <moe4_dtype DTYPE>
MOE4_DEVICE void add_batch(const uint4 *rows, uint32_t row_pieces, float weight, uint32_t held,
                           SharedPiece &shared, Accumulators &acc) {
    constexpr int PIECES = RUN_COLUMNS / PIECE_COLUMNS<DTYPE>;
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
            accumulate_piece<DTYPE>(acc + i % PIECES * PIECE_COLUMNS<DTYPE>,
                                    __shfl_sync(ALL_LANES, weight, i / PIECES), d[i]);
}

/* `run` is the thread's place in the token's row, in runs of RUN_COLUMNS. */
template <moe4_dtype DTYPE>
MOE4_DEVICE void add_routes(const moe4_combine_params &params, size_t token, uint32_t run,
                            SharedPiece &shared, Accumulators &acc) {
    constexpr int PIECES = RUN_COLUMNS / PIECE_COLUMNS<DTYPE>, BATCH = LOADS / PIECES;
    constexpr uint32_t ALL_HELD = (1u << BATCH) - 1;
    uint32_t row_pieces = static_cast<uint32_t>(params.hidden) / PIECE_COLUMNS<DTYPE>;
    const uint4 *column = static_cast<const uint4 *>(params.d) + run * PIECES;
#pragma unroll 1
    for (int first = 0; first < params.top_k; first += BATCH) {
        int slot = first + threadIdx.x % BATCH;
        size_t route = token * params.top_k + min(slot, params.top_k - 1);
        int32_t id = params.ids ? __ldcg(params.ids + route) : params.first_expert;
        float weight = params.weights ? __ldcg(params.weights + route) : 1.0f;
        bool is_held = held_expert(id, params.first_expert, params.experts) != SKIPPED;
        uint32_t held = __ballot_sync(ALL_LANES, is_held && slot < params.top_k) & ALL_HELD;
        const uint4 *rows = column + (first_row_of(params, token) + first) * row_pieces;
        if (held == ALL_HELD) /* with a constant mask it has no branches, and is twice as quick */
            add_batch<DTYPE>(rows, row_pieces, weight, ALL_HELD, shared, acc);
        else
            add_batch<DTYPE>(rows, row_pieces, weight, held, shared, acc);
    }
}

/* Discards d from L2, so that it is never written back to DRAM. Eight lanes have read each line. */
MOE4_DEVICE void discard_routes(const moe4_combine_params &params, size_t token, uint32_t run) {
    constexpr int LINE_RUNS = MOE4_COMBINE_LINE_COLUMNS / RUN_COLUMNS;
    const uint16_t *lines =
        static_cast<const uint16_t *>(params.d) + run / LINE_RUNS * MOE4_COMBINE_LINE_COLUMNS;
#pragma unroll 1
    for (int slot = run % LINE_RUNS; slot < params.top_k + params.shared_is_route;
         slot += LINE_RUNS)
        discard_line(lines + (first_row_of(params, token) + slot) * params.hidden);
}

__global__ void __launch_bounds__(THREADS, 7)
    combine(const __grid_constant__ moe4_combine_params params) {
    if (!params.follows_gemms)
        pdl_wait();
    pdl_launch_dependents();
    uint32_t row_runs = static_cast<uint32_t>(params.hidden) / RUN_COLUMNS;
    uint32_t row_warps = (row_runs + 31) / 32, warp = blockIdx.x * WARPS + threadIdx.x / 32;
    uint32_t token = warp / row_warps, first_run = warp % row_warps * 32;
    if (token >= params.tokens)
        return;

    /* Lanes past the row's end repeat its last run, since the whole warp shuffles. */
    bool is_in_row = first_run + threadIdx.x % 32 < row_runs;
    uint32_t run = min(first_run + threadIdx.x % 32, row_runs - 1);
    Accumulators acc = {};
    SharedPiece shared = find_shared(params, token, run);
    if (params.d_is_f32)
        add_routes<MOE4_F32>(params, token, run, shared, acc);
    else
        add_routes<MOE4_BF16>(params, token, run, shared, acc);
    if (shared.from)
        accumulate_piece<MOE4_BF16>(acc, shared.weight, shared.d);
    __syncwarp(); /* every lane has read its d before any is discarded */
    if (!is_in_row)
        return;
    reinterpret_cast<uint4 *>(params.y)[size_t{token} * row_runs + run] =
        round_piece<MOE4_BF16>(acc);
    if (!PORTABLE && params.discards_d)
        discard_routes(params, token, run);
}

} // namespace

MOE4_KERNEL(moe4_combine_kernel, "combine", combine, THREADS, 0, 0, 0);
