/* One token's down and combine. A CTA takes a few tiles of y for all the routes, so d never leaves
 * its shared memory. All its weights land there while the first GEMM still runs. */
#pragma once

#include "kernels/decode/stream_pipeline.cuh"
#include "kernels/decode/token_down.h"
#include "kernels/layer/combine.cuh"

namespace token_down {

constexpr int ROUTES = MOE4_TOKEN_DOWN_ROUTES, WARPS = ROUTES, THREADS = 32 * WARPS;
constexpr int SMEM_BYTES = stream::SMEM_BYTES_BESIDE_FIRST;
constexpr int UNIT_PIECES = MOE4_UNIT_COLUMNS / 8; /* of 16 bytes */

/* A term that is left out has this d and a weight of 0. Adding -0 changes no sum. */
constexpr uint16_t NEGATIVE_ZERO = 0x8000;

struct Header {
    Mbarrier filled[ROUTES]; /* with the route's weights and h */
    float2 alphas[ROUTES];
    float combine_weights[ROUTES];
    int32_t experts[ROUTES];
};

static_assert(sizeof(Header) == MOE4_TOKEN_DOWN_HEADER_BYTES);

struct alignas(16) Column {
    uint16_t d[ROUTES];
};

struct Cta {
    const moe4_token_down_params &params;
    const moe4_packed &packed;
    uint8_t *memory;

    MOE4_DEVICE Header &header() const {
        return *reinterpret_cast<Header *>(memory);
    }

    MOE4_DEVICE Column *columns() const {
        return reinterpret_cast<Column *>(memory + sizeof(Header));
    }

    MOE4_DEVICE uint4 *h_of(int slot) const {
        return reinterpret_cast<uint4 *>(memory +
                                         moe4_token_down_bytes(&packed, params.tiles, slot));
    }

    /* They run [unit][tile]. */
    MOE4_DEVICE uint8_t *weights_of(int slot) const {
        return reinterpret_cast<uint8_t *>(h_of(slot) + packed.units * UNIT_PIECES);
    }

    MOE4_DEVICE uint32_t h_bytes() const {
        return packed.columns * sizeof(uint16_t);
    }

    MOE4_DEVICE int first_tile() const {
        return blockIdx.x * params.tiles;
    }

    MOE4_DEVICE void load_weights(int slot, int expert) const {
        uint32_t panel_bytes = MOE4_PANEL_TILES * packed.unit_bytes;
        uint32_t run_bytes = params.tiles * packed.unit_bytes;
        const uint8_t *from =
            panel_start(packed, expert, first_tile() / MOE4_PANEL_TILES, panel_bytes) +
            first_tile() % MOE4_PANEL_TILES * packed.unit_bytes;
        Mbarrier &landed = header().filled[slot];
        if (elect_one()) {
            landed.init(1);
            fence_async_proxy();
            landed.arrive_expect_tx(packed.units * run_bytes + h_bytes());
#pragma unroll 1
            for (int unit = 0; unit < packed.units; unit++)
                tma_load(weights_of(slot) + unit * run_bytes, from + unit * panel_bytes, run_bytes,
                         landed, evict_first_policy());
        }
        __syncwarp();
    }

    MOE4_DEVICE float combine_weight(int slot) const {
        const moe4_combine_params &combine = params.combine;
        return slot == combine.top_k ? shared_weight(combine.shared, 0)
               : combine.weights     ? __ldcg(combine.weights + slot)
                                     : 1.0f;
    }

    /* Each warp calls this for its own slot, which may be past the routes. It needs no h. */
    MOE4_DEVICE void prepare_route(int slot) const {
        int lane = threadIdx.x % 32;
        int expert = uniform(expert_of_route(params.routes, slot, params.routes.count));
        if (lane == 0)
            header().experts[slot] = expert, header().combine_weights[slot] = 0;
        if (expert == SKIPPED) {
#pragma unroll 1
            for (int column = lane; column < params.tiles * MOE4_TILE_ROWS; column += 32)
                columns()[column].d[slot] = NEGATIVE_ZERO;
            return;
        }
        load_weights(slot, expert);
        float2 alphas = alphas_of(packed, expert);
        float weight = combine_weight(slot);
        if (lane == 0)
            header().alphas[slot] = alphas, header().combine_weights[slot] = weight;
        /* Columns past K are zeros, like the weights there. */
        if (int piece = packed.columns / 8 + lane; piece < packed.units * UNIT_PIECES)
            h_of(slot)[piece] = {};
    }

    MOE4_DEVICE void load_h(int slot) const {
        if (header().experts[slot] != SKIPPED && elect_one())
            tma_load(h_of(slot), params.gemm.in + slot * packed.columns, h_bytes(),
                     header().filled[slot], evict_normal_policy());
        __syncwarp();
    }

    /* All eight columns of the B operand are h. */
    template <class Decoder>
    MOE4_DEVICE void run_chain(int slot, int tile, int expert) const {
        uint32_t unit_bytes = Decoder::unit_bytes(packed);
        const uint8_t *weights = weights_of(slot) + tile * unit_bytes;
        const uint4 *h = h_of(slot);
        auto scaling = TileScaling::without_biases(header().alphas[slot]);
        if (packed.biases)
            scaling.load(packed, expert, first_tile() + tile);
        float acc[4] = {};
        header().filled[slot].wait(0);
        stream::Operands<Decoder> next(weights, unit_bytes, h);
#pragma unroll 2
        for (int unit = 1; unit < packed.units; unit++) {
            auto now = next;
            weights += params.tiles * unit_bytes, h += UNIT_PIECES;
            next = {weights, unit_bytes, h};
            now.multiply(acc);
        }
        next.multiply(acc);
        if (params.gemm.rounds_acc)
            round_in_place(acc);
        if (threadIdx.x % 4 == 0)
#pragma unroll
            for (int half = 0; half < 2; half++)
                columns()[tile * MOE4_TILE_ROWS + 8 * half + threadIdx.x % 32 / 4].d[slot] =
                    static_cast<uint16_t>(scaling.apply(acc, half));
    }

    /* The chains are dealt to all the warps, since decoding keeps a warp scheduler busy. */
    template <class Decoder>
    MOE4_DEVICE void multiply(int warp) const {
        int log2_tiles = __ffs(params.tiles) - 1;
#pragma unroll 1
        for (int chain = warp; chain < params.routes.count << log2_tiles; chain += WARPS) {
            int slot = chain >> log2_tiles, expert = header().experts[slot];
            if (expert != SKIPPED)
                run_chain<Decoder>(slot, chain & (params.tiles - 1), expert);
        }
    }
};

/* A thread takes one column of y. The last warps do, which seldom have a route to load. */
struct Combiner {
    int column;            /* of the CTA's */
    uint16_t *y = nullptr; /* where it goes, if the thread has one */
    float weight_of_shared = 0;
    uint16_t shared_d = NEGATIVE_ZERO; /* of a shared expert that is not a route */

    MOE4_DEVICE explicit Combiner(const moe4_token_down_params &params)
        : column(THREADS - 1 - threadIdx.x) {
        const moe4_combine_params &combine = params.combine;
        int columns = params.tiles * MOE4_TILE_ROWS, place = blockIdx.x * columns + column;
        if (column >= columns || place >= combine.hidden)
            return;
        y = combine.y + place;
        if (!combine.shared.d || combine.shared_is_route)
            return;
        weight_of_shared = shared_weight(combine.shared, 0);
        shared_d = __ldcg(combine.shared.d + place);
    }

    MOE4_DEVICE void store(const Cta &cta) const {
        Column terms = cta.columns()[column];
        float sum = 0;
#pragma unroll
        for (int slot = 0; slot < ROUTES; slot++)
            sum = fmaf(cta.header().combine_weights[slot], low_of(terms.d[slot]), sum);
        *y = static_cast<uint16_t>(round_pair(fmaf(weight_of_shared, low_of(shared_d), sum), 0));
    }
};

template <class Decoder>
__global__ void __maxnreg__(stream::Second::REGISTERS)
    down_and_combine(const __grid_constant__ moe4_token_down_params params) {
    extern __shared__ __align__(1024) uint8_t memory[];
    Cta cta = {params, params.gemm.packed, memory};
    int warp = uniform(threadIdx.x / 32);
    pdl_launch_dependents();
    Combiner combiner(params);
    cta.prepare_route(warp);
    __syncthreads();
    pdl_wait();
    cta.load_h(warp);
    cta.multiply<Decoder>(warp);
    __syncthreads(); /* every d is stored */
    if (combiner.y)
        combiner.store(cta);
}

} // namespace token_down
