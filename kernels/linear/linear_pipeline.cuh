/* The pipeline of a linear CTA, and its warps: one loads weights by TMA, one copies inputs, and the
 * consumers run the chains on mma.sync. */
#pragma once

#include "kernels/decode/fragments.cuh"
#include "kernels/formats/decoders.cuh"
#include "kernels/linear/linear.h"

namespace linear {

constexpr uint32_t UNIT_BYTES = sizeof(moe4_bf16_unit), PANEL_BYTES = MOE4_PANEL_TILES * UNIT_BYTES;

/* What a CTA computes. */
struct Job {
    const moe4_gemm &gemm;
    int first_tile, first_token, tokens;
    int chunk, chunks; /* of tokens, which all read these weights */
};

/* The consumers are a square of SIDE by SIDE warps, each with as many tiles as groups of 8 tokens.
 */
template <int SIDE, int WARP_TILES, int UNITS, int STAGES>
struct Pipeline {
    static constexpr int CONSUMERS = SIDE * SIDE, TILES = SIDE * WARP_TILES, TOKENS = 8 * TILES;
    static constexpr int ROW_PIECES = UNITS * MOE4_UNIT_COLUMNS / 8; /* of 16 bytes, in a stage */
    /* Operands are fetched this many steps ahead, as far as registers allow. */
    static constexpr int STEPS = WARP_TILES < 4 ? 4 : 2, FETCHES = UNITS * MOE4_UNIT_STEPS / STEPS;

    struct Stage {
        moe4_bf16_unit weights[UNITS][TILES];
        uint4 inputs[TOKENS][ROW_PIECES + 1]; /* the padding spreads rows over the banks */
    };

    Stage stages[STAGES];
    Mbarrier full[STAGES], empty[STAGES];

    /* The whole CTA calls this, and synchronizes afterwards. */
    MOE4_DEVICE void init() {
        if (threadIdx.x >= STAGES)
            return;
        full[threadIdx.x].init(1 + 32);
        empty[threadIdx.x].init(32 * CONSUMERS);
        fence_async_proxy();
    }

    /* Weights are constant, so this has no PDL wait. Those that the pipeline cannot hold meanwhile
     * are prefetched into L2, by each chunk's CTA in turn. */
    MOE4_DEVICE void produce_weights(const Job &job) {
        const moe4_packed &packed = job.gemm.packed;
        const uint8_t *from =
            panel_start(packed, 0, job.first_tile / MOE4_PANEL_TILES, PANEL_BYTES) +
            job.first_tile % MOE4_PANEL_TILES * UNIT_BYTES;
        uint64_t policy = job.chunks == 1 ? evict_first_policy() : evict_normal_policy();
        PipelineState state;
        if (!elect_one())
            return;
#pragma unroll 1
        for (int first = 0; first < packed.units; first += UNITS, state.advance(STAGES)) {
            if (first == STAGES * UNITS)
#pragma unroll 1
                for (int unit = first + job.chunk; unit < packed.units; unit += job.chunks)
                    tma_prefetch(from + unit * PANEL_BYTES, TILES * UNIT_BYTES, policy);
            int units = min(packed.units - first, UNITS);
            empty[state.stage].wait(state.phase ^ 1);
            full[state.stage].arrive_expect_tx(units * TILES * UNIT_BYTES);
#pragma unroll 1
            for (int unit = 0; unit < units; unit++)
                tma_load(stages[state.stage].weights[unit], from + (first + unit) * PANEL_BYTES,
                         TILES * UNIT_BYTES, full[state.stage], policy);
        }
    }

    /* Columns past K are zero-filled, like the weights there. Rows past the tokens are left as they
     * are: they reach only their own accumulators, which are never stored. */
    MOE4_DEVICE void produce_inputs(const Job &job) {
        constexpr int ROWS_AT_ONCE = 32 / ROW_PIECES;
        int columns = job.gemm.packed.columns;
        int piece = threadIdx.x % ROW_PIECES, first_row = threadIdx.x % 32 / ROW_PIECES;
        const uint16_t *rows =
            job.gemm.in + static_cast<size_t>(job.first_token + first_row) * columns;
        PipelineState state;
        pdl_wait();
#pragma unroll 1
        for (int unit = 0; unit < job.gemm.packed.units; unit += UNITS, state.advance(STAGES)) {
            int column = unit * MOE4_UNIT_COLUMNS + 8 * piece;
            bool padding = column >= columns;
            const uint16_t *from = rows + (padding ? 0 : column);
            empty[state.stage].wait(state.phase ^ 1);
#pragma unroll
            for (int row = 0; row < TOKENS; row += ROWS_AT_ONCE)
                if (first_row + row < job.tokens)
                    cp_async_16(&stages[state.stage].inputs[first_row + row][piece],
                                from + row * columns, padding);
            full[state.stage].cp_async_arrive_noinc();
        }
        cp_async_wait_all();
    }

    static MOE4_DEVICE int warp_tile() {
        return threadIdx.x / 32 % SIDE * WARP_TILES;
    }

    static MOE4_DEVICE int warp_token() {
        return threadIdx.x / 32 / SIDE % SIDE * WARP_TILES * 8;
    }

    using Accumulators = float[WARP_TILES][WARP_TILES][4]; /* [tile][group] */

    struct Operands {
        uint32_t a[STEPS][WARP_TILES][4], b[STEPS / 2][WARP_TILES][4];

        MOE4_DEVICE Operands(const Stage &stage, int fetch) {
            uint32_t lane = threadIdx.x % 32;
#pragma unroll
            for (int i = 0; i < STEPS; i++)
#pragma unroll
                for (int own = 0; own < WARP_TILES; own++) {
                    int step = fetch * STEPS + i;
                    Bf16Decoder decoder;
                    decoder.fetch(&stage.weights[step / MOE4_UNIT_STEPS][warp_tile() + own],
                                  UNIT_BYTES);
                    decoder.decode(step % MOE4_UNIT_STEPS, a[i][own]);
                    if (i % 2 == 0)
                        ldmatrix(
                            b[i / 2][own],
                            &stage.inputs[warp_token() + 8 * own + lane % 8][2 * step + lane / 8]);
                }
        }

        MOE4_DEVICE void multiply(Accumulators &acc) const {
#pragma unroll
            for (int i = 0; i < STEPS; i++)
#pragma unroll
                for (int tile = 0; tile < WARP_TILES; tile++)
#pragma unroll
                    for (int group = 0; group < WARP_TILES; group++)
                        mma_bf16(acc[tile][group], a[i][tile], b[i / 2][group][i % 2 * 2],
                                 b[i / 2][group][i % 2 * 2 + 1]);
        }
    };

    /* A warp is alone on its warp scheduler, with no other to hide its latency. So it fetches the
     * next operands while it multiplies, from stage to stage too. */
    MOE4_DEVICE void run_chains(Accumulators &acc, int units) {
        int left = units * MOE4_UNIT_STEPS / STEPS;
        PipelineState state;
        full[0].wait(0);
        Operands next(stages[0], 0);
#pragma unroll 1
        for (; left > FETCHES; left -= FETCHES) {
            int stage = state.stage;
            state.advance(STAGES);
#pragma unroll
            for (int fetch = 1; fetch <= FETCHES; fetch++) {
                Operands now = next;
                if (fetch == FETCHES)
                    full[state.stage].wait(state.phase);
                next = Operands(stages[fetch < FETCHES ? stage : state.stage], fetch % FETCHES);
                now.multiply(acc);
            }
            empty[stage].arrive();
        }
#pragma unroll
        for (int fetch = 1; fetch <= FETCHES; fetch++) {
            Operands now = next;
            if (fetch < FETCHES)
                next = Operands(stages[state.stage], fetch); /* not used if it is past K */
            now.multiply(acc);
            if (fetch == left)
                break;
        }
    }

    /* Calls finish(tile, token, scaling, acc) with each of this warp's fragments. The tile counts
     * through the matrix, and the token through the job. */
    template <class Finish>
    MOE4_DEVICE void consume(const Job &job, const Finish &finish) {
        TileScaling scaling;
        scaling.load(job.gemm.packed, 0, job.first_tile + warp_tile());
        Accumulators acc = {};
        pdl_wait();
        run_chains(acc, job.gemm.packed.units);
#pragma unroll
        for (int own = 0; own < WARP_TILES; own++) {
            int tile = job.first_tile + warp_tile() + own;
            if (own > 0 && job.gemm.packed.biases)
                scaling.load(job.gemm.packed, 0, tile);
#pragma unroll
            for (int group = 0; group < WARP_TILES; group++)
                finish(tile, warp_token() + 8 * group, scaling, acc[own][group]);
        }
    }
};

} // namespace linear
