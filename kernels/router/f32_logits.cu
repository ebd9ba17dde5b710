/* The logits of a router in f32, by the sum of common/numeric/split.h. Each segment of K is a chain
 * of its own, so the warps of a CTA take different segments, and load their operands straight into
 * registers. The weights are the MMA's B operand, whose 8 rows give a small router the most CTAs.
 */
#include "kernels/builds.cuh"
#include "kernels/ptx/ptx.cuh"
#include "kernels/router/f32_logits.h"

namespace {

constexpr int STEPS = MOE4_SPLIT_SEGMENT / MOE4_TILE_DEPTH;

/* A lane's A fragments of GROUPS groups of 16 tokens, by one segment. */
template <int GROUPS>
struct Inputs {
    uint32_t a[GROUPS][STEPS][4];

    /* A lane loads four columns of a step. On sm_80 each half of a step is a sum of its own, so it
     * then trades two with a lane that has the other half. Columns past K are zeros. */
    MOE4_DEVICE Inputs(const moe4_f32_logits_params &params, int first_token, int segment) {
        int lane = threadIdx.x % 32, column = segment * MOE4_SPLIT_SEGMENT + lane % 4 * 4;
        bool has_second_half = lane & 2;
        uint2 loaded[2 * GROUPS][STEPS];
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++) {
            size_t token = min(first_token + 8 * i + lane / 4, params.tokens - 1);
            auto from = reinterpret_cast<const uint2 *>(params.x + token * params.columns + column);
#pragma unroll
            for (int step = 0; step < STEPS; step++)
                loaded[i][step] = column + step * MOE4_TILE_DEPTH < params.columns
                                      ? __ldcg(from + 4 * step)
                                      : uint2{};
        }
#pragma unroll
        for (int i = 0; i < 2 * GROUPS; i++)
#pragma unroll
            for (int step = 0; step < STEPS; step++) {
                uint2 own = loaded[i][step];
                uint32_t traded = __shfl_xor_sync(ALL_LANES, has_second_half ? own.x : own.y, 2);
                a[i / 2][step][i % 2] = has_second_half ? traded : own.x;
                a[i / 2][step][i % 2 + 2] = has_second_half ? own.y : traded;
            }
    }
};

/* A CTA takes TILES tiles of rows and GROUPS groups of tokens. In a round each of its warps runs
 * the chains of PASSES segments, and then all add them up. */
template <int TILES, int GROUPS, int WARPS, int PASSES>
struct Cta {
    static constexpr int THREADS = 32 * WARPS, TOKENS = 16 * GROUPS;
    static constexpr int ROWS = TILES * MOE4_SPLIT_TILE_ROWS, LOGITS = ROWS * TOKENS;
    static constexpr int ROUND = WARPS * PASSES, SUMS = (LOGITS + THREADS - 1) / THREADS;
    static_assert(MOE4_F32_LOGITS_ROW_MULTIPLE % ROWS == 0, "the padding covers a CTA's rows");

    struct SharedStorage {
        alignas(16) float chains[ROUND][LOGITS]; /* [tile][group][lane][4] */
    };

    const moe4_f32_logits_params &params;
    SharedStorage &smem;
    int segments, first_tile, first_token;
    uint4 weights[MOE4_SPLIT_TERMS][STEPS / 2]; /* of the next tile to be multiplied */
    float sums[SUMS] = {};

    MOE4_DEVICE Cta(const moe4_f32_logits_params &params, SharedStorage &smem)
        : params(params), smem(smem), segments(moe4_split_segments(params.columns)) {
        int ctas_down = (params.rows + ROWS - 1) / ROWS;
        first_tile = blockIdx.x % ctas_down * TILES;
        first_token = blockIdx.x / ctas_down * TOKENS;
    }

    MOE4_DEVICE void load_weights(int tile, int segment, int term) {
        const moe4_split_tile &from =
            params.weights[(first_tile + tile) * segments + min(segment, segments - 1)];
#pragma unroll
        for (int i = 0; i < STEPS / 2; i++)
            weights[term][i] =
                __ldg(reinterpret_cast<const uint4 *>(from.terms[term][i][threadIdx.x % 32]));
    }

    /* Weights are constant, so this needs no PDL wait. The CTAs of the first tokens bring them into
     * L2 for all, or each segment would wait for DRAM. */
    MOE4_DEVICE void prefetch_weights() {
#pragma unroll
        for (int term = 0; term < MOE4_SPLIT_TERMS; term++)
            load_weights(0, threadIdx.x / 32, term);
        auto own = reinterpret_cast<const uint8_t *>(params.weights + first_tile * segments);
        uint32_t bytes = first_token == 0 ? TILES * segments * sizeof(moe4_split_tile) : 0;
#pragma unroll 1
        for (uint32_t at = threadIdx.x * 128; at < bytes; at += THREADS * 128)
            prefetch_line(own + at);
    }

    /* As soon as a term is multiplied, the next tile's is loaded in its place. */
    MOE4_DEVICE void run_chains(int segment) {
        Inputs<GROUPS> inputs(params, first_token, segment);
        float4 *to = reinterpret_cast<float4 *>(smem.chains[segment % ROUND]) + threadIdx.x % 32;
#pragma unroll 1
        for (int tile = 0; tile < TILES; tile++) {
            float chains[GROUPS][4] = {};
#pragma unroll
            for (int term = 0; term < MOE4_SPLIT_TERMS; term++) {
#pragma unroll
                for (int step = 0; step < STEPS; step++) {
                    uint4 b = weights[term][step / 2];
#pragma unroll
                    for (int group = 0; group < GROUPS; group++)
                        mma_bf16(chains[group], inputs.a[group][step], step % 2 ? b.z : b.x,
                                 step % 2 ? b.w : b.y);
                }
                load_weights((tile + 1) % TILES, segment + (tile + 1) / TILES * WARPS, term);
            }
#pragma unroll
            for (int group = 0; group < GROUPS; group++)
                memcpy(&to[(tile * GROUPS + group) * 32], chains[group], sizeof(float4));
        }
    }

    MOE4_DEVICE void add_chains(int count) {
#pragma unroll 8
        for (int segment = 0; segment < count; segment++)
#pragma unroll
            for (int i = 0; i < SUMS; i++)
                sums[i] += smem.chains[segment][i * THREADS + threadIdx.x];
    }

    MOE4_DEVICE void store() const {
#pragma unroll
        for (int i = 0; i < SUMS; i++) {
            int at = i * THREADS + threadIdx.x, lane = at / 4 % 32, fragment = at / 128;
            int token = first_token + fragment % GROUPS * 16 + at % 4 / 2 * 8 + lane / 4;
            int row =
                (first_tile + fragment / GROUPS) * MOE4_SPLIT_TILE_ROWS + lane % 4 * 2 + at % 2;
            if (token < params.tokens && row < params.rows)
                params.logits[static_cast<size_t>(token) * params.rows + row] =
                    fmaf(sums[i], __ldg(params.biases + params.rows), __ldg(params.biases + row));
        }
    }

    MOE4_DEVICE void run() {
#pragma unroll 1
        for (int first = 0; first < segments; first += ROUND) {
            int end = min(first + ROUND, segments);
#pragma unroll 1
            for (int segment = first + uniform(threadIdx.x / 32); segment < end; segment += WARPS)
                run_chains(segment);
            __syncthreads(); /* the chains are stored */
            if (threadIdx.x < LOGITS)
                add_chains(end - first);
            __syncthreads(); /* and free for the next round */
        }
        if (threadIdx.x < LOGITS)
            store();
    }
};

template <class Kind>
__global__ void __launch_bounds__(Kind::THREADS, 1)
    f32_logits(const __grid_constant__ moe4_f32_logits_params params) {
    extern __shared__ __align__(16) uint8_t f32_logits_memory[];
    pdl_launch_dependents();
    Kind cta(params, *reinterpret_cast<typename Kind::SharedStorage *>(f32_logits_memory));
    cta.prefetch_weights();
    pdl_wait();
    cta.run();
}

using Small = Cta<1, 1, 16, 4>;
using Large = Cta<4, 4, 8, 1>;

} // namespace

MOE4_KERNEL(moe4_f32_logits_16_kernel, "f32_logits_16", f32_logits<Small>, Small::THREADS,
            sizeof(Small::SharedStorage), Small::TOKENS, Small::ROWS);
MOE4_KERNEL(moe4_f32_logits_64_kernel, "f32_logits_64", f32_logits<Large>, Large::THREADS,
            sizeof(Large::SharedStorage), Large::TOKENS, Large::ROWS);
