/* A bf16 router's logits for a few tokens, and their routes. The logits are a few long chains,
 * which nothing can shorten. So a block takes a single tile, and has all its weights in shared
 * memory before x exists. The blocks then send their logits to the first, which has a warp for each
 * token. */
#include "kernels/decoders.cuh"
#include "kernels/fragments.cuh"
#include "kernels/top_k.cuh"

namespace {

constexpr int TOKENS = MOE4_LOGITS_TOKENS, EXPERTS = MOE4_LOGITS_ROUTED_EXPERTS;
constexpr int THREADS = 32 * (1 + TOKENS), SHARED_BYTES = 212 << 10;
/* Of 16 bytes, in a unit. */
constexpr int WEIGHT_PIECES = sizeof(moe4_bf16_unit) / 16, INPUT_PIECES = MOE4_UNIT_COLUMNS / 8;

/* By one warp. */
MOE4_DEVICE void copy_weights(uint4 *to, const moe4_packed &packed, int tile, Barrier &landed) {
    constexpr uint32_t UNIT_BYTES = sizeof(moe4_bf16_unit),
                       PANEL_BYTES = MOE4_PANEL_TILES * UNIT_BYTES;
    const uint8_t *from = panel_start(packed, 0, tile / MOE4_PANEL_TILES, PANEL_BYTES) +
                          tile % MOE4_PANEL_TILES * UNIT_BYTES;
    if (!is_elected())
        return;
    landed.init(1);
    fence_async_proxy();
    landed.arrive_expecting(packed.units * UNIT_BYTES);
#pragma unroll 1
    for (int unit = 0; unit < packed.units; unit++)
        copy_bulk(to + unit * WEIGHT_PIECES, from + unit * PANEL_BYTES, UNIT_BYTES, landed,
                  evict_first_policy());
}

/* Columns past K are zeros, like the weights there. */
MOE4_DEVICE void copy_input(uint4 *to, const moe4_product &product, int token) {
    const uint16_t *row = product.in + token * product.packed.columns;
#pragma unroll 1
    for (int piece = threadIdx.x; piece < product.packed.units * INPUT_PIECES; piece += THREADS) {
        bool padding = 8 * piece >= product.packed.columns;
        copy_16(to + piece, row + (padding ? 0 : 8 * piece), padding);
    }
}

struct Operands {
    uint32_t a[MOE4_UNIT_STEPS][4], b[MOE4_UNIT_STEPS / 2][4];

    MOE4_DEVICE Operands(const uint4 *weights, const uint4 *input, int unit) {
        Bf16Decoder decoder;
        decoder.fetch(weights + unit * WEIGHT_PIECES, sizeof(moe4_bf16_unit));
#pragma unroll
        for (int half = 0; half < 2; half++)
            load_matrices(b[half], input + unit * INPUT_PIECES + 4 * half + threadIdx.x / 8);
#pragma unroll
        for (int step = 0; step < MOE4_UNIT_STEPS; step++)
            decoder.decode(step, a[step]);
    }
};

/* Lane l gives the input of the instruction's column l % 8. */
MOE4_DEVICE void run_chain(float (&sums)[4], const uint4 *weights, const uint4 *input, int units) {
    Operands next(weights, input, 0);
#pragma unroll 4
    for (int unit = 0; unit < units; unit++) {
        Operands now = next;
        next = Operands(weights, input, unit + 1); /* the last is past K, and not used */
#pragma unroll
        for (int step = 0; step < MOE4_UNIT_STEPS; step++)
            mma_bf16(sums, now.a[step], now.b[step / 2][step % 2 * 2],
                     now.b[step / 2][step % 2 * 2 + 1]);
    }
}

struct Shared {
    Barrier has_weights, has_logits;
    float logits[TOKENS][EXPERTS];
    uint32_t keys[TOKENS][EXPERTS], group_keys[TOKENS][EXPERTS / 2];
};

/* The first warp's work. */
MOE4_DEVICE void compute_logits(const moe4_logits_params &params, const TileScaling &scaling,
                                const uint4 *weights, const uint4 *inputs, int row_pieces,
                                Shared &shared) {
    const moe4_product &product = params.product;
    int lane = threadIdx.x;
    float sums[4] = {};
    shared.has_weights.wait(0);
    run_chain(sums, weights, inputs + min(lane % 8, params.tokens - 1) * row_pieces,
              product.packed.units);
    for_each_scaled_sum(
        params.tokens, blockIdx.x, scaling, sums, [&](int token, int expert, float logit) {
            if (params.routing.ids)
                send_to_first_block(&shared.logits[token][expert], logit, shared.has_logits);
            if (expert < product.packed.rows)
                store_unrounded(product, {token, expert}, logit);
        });
}

/* The whole cluster calls this before a block may send. */
MOE4_DEVICE void expect_logits(const moe4_logits_params &params, Barrier &has_logits) {
    if (threadIdx.x == 0 && blockIdx.x == 0) {
        has_logits.init(1);
        has_logits.arrive_expecting(params.tokens * gridDim.x * MOE4_TILE_ROWS * sizeof(float));
    }
    synchronize_cluster();
}

/* The other warps' work. */
MOE4_DEVICE void route(const moe4_logits_params &params, Shared &shared) {
    int token = uniform(threadIdx.x / 32) - 1;
    if (blockIdx.x > 0 || token >= params.tokens)
        return;
    shared.has_logits.wait_for_cluster(0);
    routing::Token<true> own = {params.routing, shared.logits[token], shared.keys[token],
                                shared.group_keys[token]};
    own.route(token);
}

__global__ void __launch_bounds__(THREADS, 2)
    logits(const __grid_constant__ moe4_logits_params params) {
    extern __shared__ __align__(128) uint4 weights[];
    __shared__ Shared shared;
    const moe4_product &product = params.product;
    uint4 *inputs = weights + product.packed.units * WEIGHT_PIECES;
    /* The padding spreads rows over the banks. */
    int row_pieces = product.packed.units * INPUT_PIECES + 1;
    let_next_kernel_start();
    if (params.routing.ids)
        expect_logits(params, shared.has_logits);
    if (threadIdx.x < 32)
        copy_weights(weights, product.packed, blockIdx.x, shared.has_weights);
    TileScaling scaling;
    scaling.load(product.packed, 0, blockIdx.x);
    wait_for_previous_kernel();
#pragma unroll 1
    for (int token = 0; token < params.tokens; token++)
        copy_input(inputs + token * row_pieces, product, token);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    if (threadIdx.x < 32)
        compute_logits(params, scaling, weights, inputs, row_pieces, shared);
    else if (params.routing.ids)
        route(params, shared);
}

} // namespace

const moe4_kernel moe4_logits_kernel = {"logits", (const void *)logits, THREADS, SHARED_BYTES, 0,
                                        0};
