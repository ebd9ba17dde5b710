/* One token's down and combine. A CTA takes a few tiles of y and has a warp for each route, so d
 * never leaves its shared memory. All its weights land there while the first GEMM still runs. */
#pragma once

#include "kernels/decode/stream_pipeline.cuh"
#include "kernels/decode/token_down.h"
#include "kernels/layer/combine.cuh"

namespace token_down {

constexpr int THREADS = 32 * MOE4_TOKEN_DOWN_ROUTES;
constexpr int SMEM_BYTES = stream::SMEM_BYTES_BESIDE_FIRST;
constexpr int TILE_PIECES = MOE4_TILE_ROWS / 8,
              UNIT_PIECES = MOE4_UNIT_COLUMNS / 8; /* of 16 bytes */

struct Header {
    Mbarrier has_weights;
    float weight;
    bool is_held;
};

static_assert(sizeof(Header) == MOE4_TOKEN_DOWN_HEADER_BYTES);

struct Route {
    const moe4_token_down_params &params;
    const moe4_packed &packed;
    int slot;
    Header &header;
    uint4 *d, *h;
    uint8_t *weights; /* [units][tiles] */

    MOE4_DEVICE Route(const moe4_token_down_params &params, uint8_t *memory, int slot)
        : params(params), packed(params.gemm.packed), slot(slot),
          header(*reinterpret_cast<Header *>(
              memory + slot * moe4_token_down_route_bytes(&packed, params.tiles))),
          d(reinterpret_cast<uint4 *>(&header + 1)), h(d + params.tiles * TILE_PIECES),
          weights(reinterpret_cast<uint8_t *>(h + packed.units * UNIT_PIECES)) {}

    MOE4_DEVICE int first_tile() const {
        return blockIdx.x * params.tiles;
    }

    MOE4_DEVICE void load_weights(int expert) const {
        uint32_t panel_bytes = MOE4_PANEL_TILES * packed.unit_bytes;
        uint32_t run_bytes = params.tiles * packed.unit_bytes;
        const uint8_t *from =
            panel_start(packed, expert, first_tile() / MOE4_PANEL_TILES, panel_bytes) +
            first_tile() % MOE4_PANEL_TILES * packed.unit_bytes;
        if (!elect_one())
            return;
        header.has_weights.arrive_expect_tx(packed.units * run_bytes);
#pragma unroll 1
        for (int unit = 0; unit < packed.units; unit++)
            tma_load(weights + unit * run_bytes, from + unit * panel_bytes, run_bytes,
                     header.has_weights, evict_first_policy());
    }

    MOE4_DEVICE float combine_weight() const {
        const moe4_combine_params &combine = params.combine;
        return slot == combine.top_k ? shared_weight(combine.shared, 0)
               : combine.weights     ? __ldcg(combine.weights + slot)
                                     : 1.0f;
    }

    /* Columns past K are zero-filled, like the weights there. */
    MOE4_DEVICE void load_h() const {
        const uint16_t *row = params.gemm.in + slot * packed.columns;
#pragma unroll 1
        for (int piece = threadIdx.x % 32; piece < packed.units * UNIT_PIECES; piece += 32) {
            bool padding = 8 * piece >= packed.columns;
            cp_async_16(h + piece, row + (padding ? 0 : 8 * piece), padding);
        }
        cp_async_wait_all();
        __syncwarp();
    }

    /* All eight columns of the B operand are h. */
    template <class Decoder>
    MOE4_DEVICE stream::Operands<Decoder> fetch(int tile, int unit) const {
        uint32_t unit_bytes = Decoder::unit_bytes(packed);
        return {weights + (unit * params.tiles + tile) * unit_bytes, unit_bytes,
                h + unit * UNIT_PIECES};
    }

    template <class Decoder>
    MOE4_DEVICE void run_chain(int tile, const TileScaling &scaling) const {
        float acc[4] = {};
        auto next = fetch<Decoder>(tile, 0);
#pragma unroll 2
        for (int unit = 1; unit <= packed.units; unit++) {
            auto now = next;
            next = fetch<Decoder>(tile, min(unit, packed.units - 1));
            now.multiply(acc);
        }
        if (params.gemm.rounds_acc)
            round_in_place(acc);
        if (threadIdx.x % 4 == 0)
#pragma unroll
            for (int half = 0; half < 2; half++)
                reinterpret_cast<uint16_t *>(d + tile * TILE_PIECES + half)[threadIdx.x % 32 / 4] =
                    static_cast<uint16_t>(scaling.apply(acc, half));
    }

    template <class Decoder>
    MOE4_DEVICE void multiply() const {
        int expert = uniform(expert_of_route(params.routes, slot, params.routes.count));
        if (expert != SKIPPED)
            load_weights(expert);
        if (threadIdx.x % 32 == 0)
            header.weight = combine_weight(), header.is_held = expert != SKIPPED;
        if (expert == SKIPPED)
            return;
        TileScaling scaling;
        scaling.load(packed, expert, first_tile());
        pdl_wait();
        load_h();
        header.has_weights.wait(0);
#pragma unroll 1
        for (int tile = 0; tile < params.tiles; tile++) {
            if (tile > 0 && packed.biases)
                scaling.load(packed, expert, first_tile() + tile);
            run_chain<Decoder>(tile, scaling);
        }
    }
};

/* A thread takes one piece of y. */
struct Combiner {
    const moe4_token_down_params &params;
    int piece; /* of the row, or -1 */
    bool adds_shared_d;
    float weight_of_shared;
    uint4 shared_d;

    MOE4_DEVICE explicit Combiner(const moe4_token_down_params &params) : params(params) {
        const moe4_combine_params &combine = params.combine;
        int own = THREADS - 1 - threadIdx.x, pieces = params.tiles * TILE_PIECES;
        piece = blockIdx.x * pieces + own;
        piece = own < pieces && 8 * piece < combine.hidden ? piece : -1;
        adds_shared_d = piece >= 0 && combine.shared.d && !combine.shared_is_route;
        if (!adds_shared_d)
            return;
        weight_of_shared = shared_weight(combine.shared, 0);
        shared_d = __ldcg(reinterpret_cast<const uint4 *>(combine.shared.d) + piece);
    }

    MOE4_DEVICE void store(uint8_t *memory) const {
        float acc[8] = {};
#pragma unroll 4
        for (int slot = 0; slot < params.routes.count; slot++) {
            Route route(params, memory, slot);
            if (route.header.is_held)
                accumulate_piece<MOE4_BF16>(acc, route.header.weight,
                                            route.d[THREADS - 1 - threadIdx.x]);
        }
        if (adds_shared_d)
            accumulate_piece<MOE4_BF16>(acc, weight_of_shared, shared_d);
        reinterpret_cast<uint4 *>(params.combine.y)[piece] = round_piece<MOE4_BF16>(acc);
    }
};

template <class Decoder>
__global__ void __maxnreg__(stream::Second::REGISTERS)
    down_and_combine(const __grid_constant__ moe4_token_down_params params) {
    extern __shared__ __align__(1024) uint8_t memory[];
    int slot = uniform(threadIdx.x / 32);
    pdl_launch_dependents();
    if (threadIdx.x < params.routes.count) {
        Route(params, memory, threadIdx.x).header.has_weights.init(1);
        fence_async_proxy();
    }
    __syncthreads();
    Combiner combiner(params);
    if (slot < params.routes.count)
        Route(params, memory, slot).multiply<Decoder>();
    pdl_wait();
    __syncthreads(); /* every d is stored */
    if (combiner.piece >= 0)
        combiner.store(memory);
}

} // namespace token_down
