/* A bf16 router's logits for a few tokens. They are a few long chains, which nothing can shorten.
 * So a block takes a single tile, and has all its weights in shared memory before x exists. */
#include "kernels/decoders.cuh"
#include "kernels/epilogue.cuh"

namespace {

constexpr int THREADS = 256, SHARED_BYTES = 144 << 10, MOST_TOKENS = 8;
/* Of 16 bytes, in a unit. */
constexpr int WEIGHT_PIECES = sizeof(moe4_bf16_unit) / 16, INPUT_PIECES = MOE4_UNIT_COLUMNS / 8;

MOE4_DEVICE void copy_weights(uint4 *to, const moe4_packed &packed, int tile) {
    constexpr int PANEL_PIECES = MOE4_PANEL_TILES * WEIGHT_PIECES;
    const uint8_t *panel = panel_start(packed, 0, tile / MOE4_PANEL_TILES, 16 * PANEL_PIECES);
    const uint4 *from =
        reinterpret_cast<const uint4 *>(panel) + tile % MOE4_PANEL_TILES * WEIGHT_PIECES;
    for (int piece = threadIdx.x; piece < packed.units * WEIGHT_PIECES; piece += THREADS)
        copy_16_hinted(to + piece,
                       from + piece / WEIGHT_PIECES * PANEL_PIECES + piece % WEIGHT_PIECES,
                       evict_first_policy());
}

/* Columns past K are zeros, like the weights there. */
MOE4_DEVICE void copy_input(uint4 *to, const moe4_product &product, int token) {
    const uint16_t *row = product.in + token * product.packed.columns;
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

/* The first warp's work. Lane l gives the input of the instruction's column l % 8. */
MOE4_DEVICE void run_chain(float (&sums)[4], const uint4 *weights, const uint4 *input, int units) {
    Operands next(weights, input, 0);
#pragma unroll 2
    for (int unit = 0; unit < units; unit++) {
        Operands now = next;
        next = Operands(weights, input, min(unit + 1, units - 1));
#pragma unroll
        for (int step = 0; step < MOE4_UNIT_STEPS; step++)
            mma_bf16(sums, now.a[step], now.b[step / 2][step % 2 * 2],
                     now.b[step / 2][step % 2 * 2 + 1]);
    }
}

__global__ void __launch_bounds__(THREADS, 1)
    logits(const __grid_constant__ moe4_decode_params params) {
    extern __shared__ __align__(128) uint4 weights[];
    const moe4_product &product = params.product;
    int tokens = params.routes.count, tile = blockIdx.x, units = product.packed.units;
    uint4 *inputs = weights + units * WEIGHT_PIECES;
    int row_pieces = units * INPUT_PIECES + 1; /* the padding spreads rows over the banks */
    let_next_kernel_start();
    copy_weights(weights, product.packed, tile);
    TileScaling scaling;
    scaling.load(product.packed, 0, tile);

    wait_for_previous_kernel();
    for (int token = 0; token < tokens; token++)
        copy_input(inputs + token * row_pieces, product, token);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    int lane = threadIdx.x;
    if (lane >= 32)
        return;
    float sums[4] = {};
    run_chain(sums, weights, inputs + min(lane % 8, tokens - 1) * row_pieces, units);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int token = lane % 4 * 2 + i % 2, column = MOE4_TILE_ROWS * tile + lane / 4 + i / 2 * 8;
        if (token < tokens && column < product.packed.rows)
            store_unrounded(product, token, column, scaling.scale(sums[i], i / 2));
    }
}

} // namespace

const moe4_kernel moe4_logits_kernel = {"logits",     (const void *)logits, THREADS,
                                        SHARED_BYTES, MOST_TOKENS,          MOE4_TILE_ROWS};
