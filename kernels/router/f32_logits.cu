/* The logits of a router in f32, by the sum of common/numeric/split.h. Each segment of K is a chain
 * of its own, so with few tokens the warps of a CTA can split K. With many they split the rows. */
#include "common/numeric/split.h"
#include "kernels/builds.cuh"
#include "kernels/ptx/ptx.cuh"
#include "kernels/router/route.h"

namespace {

constexpr int STEPS = MOE4_SPLIT_SEGMENT / MOE4_TILE_DEPTH;

/* A warp's A fragments of one tile of rows by one segment. */
struct Weights {
    uint32_t terms[MOE4_SPLIT_TERMS][STEPS][4];

    MOE4_DEVICE Weights(const moe4_f32_logits_params &params, int tile, int segment) {
        int lane = threadIdx.x % 32;
        size_t stride = moe4_f32_logits_padded_columns(params.columns);
        const float *first = params.weights + (tile * MOE4_TILE_ROWS + lane / 4) * stride +
                             segment * MOE4_SPLIT_SEGMENT + lane % 4 * 2;
#pragma unroll
        for (int step = 0; step < STEPS; step++)
#pragma unroll
            for (int pair = 0; pair < 4; pair++) {
                float2 both = __ldg(reinterpret_cast<const float2 *>(
                    first + pair % 2 * 8 * stride + step * MOE4_TILE_DEPTH + pair / 2 * 8));
#pragma unroll
                for (int term = 0; term < MOE4_SPLIT_TERMS; term++)
                    terms[term][step][pair] = moe4_split_term(both.x, term) |
                                              uint32_t{moe4_split_term(both.y, term)} << 16;
            }
    }

    /* `input` is this lane's row for ldmatrix, at the segment's first column. */
    MOE4_DEVICE void multiply(const uint4 *input, float (&chain)[4]) const {
        uint32_t b[STEPS / 2][4];
#pragma unroll
        for (int i = 0; i < STEPS / 2; i++)
            ldmatrix(b[i], input + 4 * i + threadIdx.x % 32 / 8);
#pragma unroll
        for (int term = 0; term < MOE4_SPLIT_TERMS; term++)
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                mma_bf16(chain, terms[term][step], b[step / 2][step % 2 * 2],
                         b[step / 2][step % 2 * 2 + 1]);
    }
};

/* A CTA takes TILES tiles of rows and GROUPS groups of 8 tokens, and SEGMENTS segments a round. */
template <int TILES, int SEGMENTS, int GROUPS>
struct Cta {
    static constexpr int THREADS = 32 * TILES * SEGMENTS, TOKENS = 8 * GROUPS;
    /* The groups whose chains overlap in a warp. More would run out of registers. */
    static constexpr int TOGETHER = SEGMENTS == 1 ? 2 : 1;
    static constexpr int ROWS = TILES * MOE4_TILE_ROWS;
    static constexpr int SEGMENT_PIECES = MOE4_SPLIT_SEGMENT / 8; /* a piece is 16 bytes */
    static constexpr int ROW_PIECES = SEGMENTS * SEGMENT_PIECES;
    static_assert(MOE4_F32_LOGITS_ROW_MULTIPLE % ROWS == 0, "the padding covers a CTA's rows");
    static_assert(TILES == 1 || SEGMENTS == 1, "one warp adds the chains of all the segments");

    struct SharedStorage {
        uint4 inputs[TOKENS][ROW_PIECES + 1]; /* the padding spreads rows over the banks */
        float4 chains[SEGMENTS][GROUPS][32];
    };

    const moe4_f32_logits_params &params;
    SharedStorage &smem;
    int tile, first_token, tokens;
    float acc[GROUPS][4] = {};

    MOE4_DEVICE Cta(const moe4_f32_logits_params &params, SharedStorage &smem)
        : params(params), smem(smem) {
        int ctas_down = (params.rows + ROWS - 1) / ROWS;
        tile = blockIdx.x % ctas_down * TILES + threadIdx.x / 32 / SEGMENTS;
        first_token = blockIdx.x / ctas_down * TOKENS;
        tokens = min(TOKENS, params.tokens - first_token);
    }

    /* Or each round would wait for DRAM. The CTAs of the first tokens do it for all. */
    MOE4_DEVICE void prefetch_weights() const {
        constexpr int LINE_WEIGHTS = 32;
        size_t stride = moe4_f32_logits_padded_columns(params.columns);
        const float *weights = params.weights + tile / TILES * ROWS * stride;
        for (size_t at = threadIdx.x * LINE_WEIGHTS; first_token == 0 && at < ROWS * stride;
             at += THREADS * LINE_WEIGHTS)
            prefetch_line(weights + at);
    }

    /* Columns past K and the tokens that fill the last groups are zeros. */
    MOE4_DEVICE void copy_inputs(int first_segment) {
        int rows = (tokens + 8 * TOGETHER - 1) / (8 * TOGETHER) * (8 * TOGETHER);
        for (int i = threadIdx.x; i < rows * ROW_PIECES; i += THREADS) {
            int token = i / ROW_PIECES, piece = i % ROW_PIECES;
            int column = first_segment * MOE4_SPLIT_SEGMENT + 8 * piece;
            bool padding = column >= params.columns || token >= tokens;
            size_t at = static_cast<size_t>(first_token + token) * params.columns + column;
            cp_async_16(&smem.inputs[token][piece], params.x + (padding ? 0 : at), padding);
        }
    }

    MOE4_DEVICE void add(int group, float4 chain) {
        acc[group][0] += chain.x, acc[group][1] += chain.y;
        acc[group][2] += chain.z, acc[group][3] += chain.w;
    }

    MOE4_DEVICE void run_chain(const Weights &weights, int group, int segment) {
        int lane = threadIdx.x % 32;
        float chain[4] = {};
        weights.multiply(&smem.inputs[8 * group + lane % 8][segment * SEGMENT_PIECES], chain);
        if (SEGMENTS == 1)
            add(group, {chain[0], chain[1], chain[2], chain[3]});
        else
            smem.chains[segment][group][lane] = {chain[0], chain[1], chain[2], chain[3]};
    }

    /* `segments` is how many are left of K. A warp past them repeats the last, and is not added. */
    MOE4_DEVICE void run_round(int first_segment, int segments) {
        int lane = threadIdx.x % 32, own = threadIdx.x / 32 % SEGMENTS;
        copy_inputs(first_segment);
        Weights weights(params, tile, first_segment + min(own, segments - 1));
        cp_async_wait_all();
        __syncthreads(); /* the inputs have landed */
#pragma unroll
        for (int first = 0; first < GROUPS; first += TOGETHER)
            if (8 * first < tokens)
#pragma unroll
                for (int group = first; group < first + TOGETHER; group++)
                    run_chain(weights, group, own);
        __syncthreads(); /* the chains are stored, and the inputs free for the next round */
        if (SEGMENTS > 1 && own == 0)
            for (int segment = 0; segment < min(segments, SEGMENTS); segment++)
#pragma unroll
                for (int group = 0; group < GROUPS; group++)
                    if (8 * group < tokens)
                        add(group, smem.chains[segment][group][lane]);
    }

    MOE4_DEVICE void store() {
#pragma unroll
        for (int group = 0; group < GROUPS; group++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                int token = 8 * group + threadIdx.x % 4 * 2 + i % 2;
                int row = tile * MOE4_TILE_ROWS + threadIdx.x % 32 / 4 + i / 2 * 8;
                if (token < tokens && row < params.rows)
                    params.logits[static_cast<size_t>(first_token + token) * params.rows + row] =
                        fmaf(acc[group][i], __ldg(params.biases + params.rows),
                             __ldg(params.biases + row));
            }
    }

    MOE4_DEVICE void run() {
        int segments = (params.columns + MOE4_SPLIT_SEGMENT - 1) / MOE4_SPLIT_SEGMENT;
#pragma unroll 1
        for (int segment = 0; segment < segments; segment += SEGMENTS)
            run_round(segment, segments - segment);
        if (threadIdx.x / 32 % SEGMENTS == 0)
            store();
    }
};

template <class Kind>
__global__ void __launch_bounds__(Kind::THREADS, 256 / Kind::THREADS)
    f32_logits(const __grid_constant__ moe4_f32_logits_params params) {
    extern __shared__ __align__(16) uint8_t f32_logits_memory[];
    pdl_launch_dependents();
    Kind cta(params, *reinterpret_cast<typename Kind::SharedStorage *>(f32_logits_memory));
    cta.prefetch_weights();
    pdl_wait();
    cta.run();
}

using SplitK = Cta<1, 8, 4>;
using SplitRows = Cta<4, 1, 8>;

} // namespace

MOE4_KERNEL(moe4_f32_logits_split_k_kernel, "f32_logits_split_k", f32_logits<SplitK>,
            SplitK::THREADS, sizeof(SplitK::SharedStorage), SplitK::TOKENS, SplitK::ROWS);
MOE4_KERNEL(moe4_f32_logits_kernel, "f32_logits", f32_logits<SplitRows>, SplitRows::THREADS,
            sizeof(SplitRows::SharedStorage), SplitRows::TOKENS, SplitRows::ROWS);
