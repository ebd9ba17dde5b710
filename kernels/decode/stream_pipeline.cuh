/* What the warps of a stream CTA share: the chunks, their jobs, and the pipeline. */
#pragma once

#include "kernels/decode/stream_prefetch.cuh"
#include "kernels/decode/stream_scheduler.cuh"
#include "kernels/formats/segment_decoders.cuh"

namespace stream {

/* Under PDL an SM holds a CTA of the first GEMM beside one of the second, so that neither waits for
 * its launch. It must not hold two of a kind, which would take twice as long as the rest: so the
 * first has over half of its shared memory, and the second over half of its registers. */
struct First {
    static constexpr bool IS_FIRST = true;
    static constexpr int TILES = 8, PRODUCERS = 1, INPUT_PRODUCERS = 1, UNITS = 2,
                         SMEM_BYTES = 114 << 10, REGISTERS = 56;
};

constexpr int SMEM_BYTES_BESIDE_FIRST = 112 << 10;

struct Second {
    static constexpr bool IS_FIRST = false;
    static constexpr int TILES = 12, PRODUCERS = 2, INPUT_PRODUCERS = 2, UNITS = 1,
                         SMEM_BYTES = 108 << 10, REGISTERS = 72;
};

/* In promoted sums the producers are one warpgroup, and the consumers two. */
struct PromotedFirst {
    static constexpr bool IS_FIRST = true;
    static constexpr int TILES = 8, PRODUCERS = 1, INPUT_PRODUCERS = 3, UNITS = 1,
                         SMEM_BYTES = 114 << 10, REGISTERS = 80;
};

struct PromotedSecond : PromotedFirst {
    static constexpr bool IS_FIRST = false;
    static constexpr int SMEM_BYTES = SMEM_BYTES_BESIDE_FIRST, REGISTERS = 88;
};

/* There is a consumer warp for each tile of a job. PRODUCERS load the weights. */
template <class Kind>
constexpr int THREADS = 32 * (Kind::TILES + Kind::PRODUCERS + Kind::INPUT_PRODUCERS);

/* A unit of a tile, and the B fragments that it multiplies. */
template <class Decoder>
struct Operands {
    Decoder decoder;
    uint32_t b[MOE4_UNIT_STEPS / 2][4];

    /* `inputs` is this lane's row for ldmatrix, at the unit's first column. */
    MOE4_DEVICE Operands(const uint8_t *unit, uint32_t unit_bytes, const uint4 *inputs) {
        decoder.fetch(unit, unit_bytes);
#pragma unroll
        for (int half = 0; half < 2; half++)
            ldmatrix(b[half], inputs + 4 * half + threadIdx.x % 32 / 8);
    }

    MOE4_DEVICE void multiply(float (&acc)[4]) const {
#pragma unroll
        for (int step = 0; step < MOE4_UNIT_STEPS; step++) {
            uint32_t a[4];
            decoder.decode(step, a);
            Decoder::Step::mma(acc, a, b[step / 2][step % 2 * 2], b[step / 2][step % 2 * 2 + 1]);
        }
    }
};

/* `SCALE` is the codec's number of units that make about 1 KB. */
template <class DecoderType, class KindType, int SCALE>
struct Pipeline {
    using Decoder = DecoderType;
    using Kind = KindType;
    static constexpr int UNITS = Kind::UNITS * SCALE;                /* of a stage */
    static constexpr int ROW_PIECES = UNITS * MOE4_UNIT_COLUMNS / 8; /* of 16 bytes, in a stage */

    struct Bf16Stage {
        uint8_t weights[UNITS][Kind::TILES * Decoder::MAX_UNIT_BYTES];
        uint4 inputs[ROUTES][ROW_PIECES + 1]; /* the padding spreads rows over the banks */
    };

    struct alignas(1024) E4m3Stage {
        uint8_t inputs[ROUTES * SwizzledRows::ROW_BYTES];
        uint8_t weights[UNITS][Kind::TILES * Decoder::MAX_UNIT_BYTES];
        float input_scales[ROUTES];
    };

    using Stage = std::conditional_t<PROMOTES<Decoder>, E4m3Stage, Bf16Stage>;

    static constexpr int TABLE_BYTES = 3328; /* room for the members after the stages */
    static constexpr int STAGES = (Kind::SMEM_BYTES - TABLE_BYTES) / sizeof(Stage);

    union {
        Stage stages[STAGES];
        RouteSet routes_of_expert[MOE4_MAX_EXPERTS]; /* until the chunks are found */
    };
    Mbarrier full[STAGES], empty[STAGES];
    Chunks chunks;
    L2Prefetch l2_prefetch;
    Job first_jobs[ALL_ROUTES + 1]; /* for each number of chunks, worked out before the PDL wait */
    FoldTable fold_table;

    /* The whole CTA calls this before the PDL wait. It does all the work that needs no ids. */
    MOE4_DEVICE void prepare(const moe4_stream_params &params) {
        int thread = threadIdx.x,
            /* A warp that has no job to work out sets up the mbarriers. */
            stage = thread - (ALL_ROUTES + 32);
        if (thread <= params.routes.count)
            first_jobs[thread] = job_of_turn(0, thread, params.gemm.packed.rows, Kind::TILES);
        if (stage >= 0 && stage < STAGES) {
            full[stage].init(Kind::PRODUCERS * (1 + 32));
            empty[stage].init(32 * Kind::TILES);
            fence_async_proxy();
        }
        if (thread == THREADS<Kind> - 1)
            l2_prefetch.prepare(params, Decoder::unit_bytes(params.gemm.packed), Kind::IS_FIRST);
        if constexpr (PROMOTES<Decoder>)
            if (Decoder::FOLDS)
                fold_table.fill();
        if (!params.one_token)
#pragma unroll 1
            for (int expert = thread; expert < params.routes.experts; expert += THREADS<Kind>)
                routes_of_expert[expert] = {};
        __syncthreads();
    }

    /* For a consumer warp that has no part in a job. */
    MOE4_DEVICE void sit_out(PipelineState &state, int units) {
        pdl_wait(); /* unlike an mbarrier's wait, it takes no issue slots */
#pragma unroll 1
        for (int left = units; left > 0; left -= UNITS, state.advance(STAGES)) {
            full[state.stage].wait(state.phase);
            empty[state.stage].arrive();
        }
    }

    /* Calls work(job) in the whole warp for each of the CTA's jobs. Lanes work out 32 at once. */
    template <class Work>
    MOE4_DEVICE void for_each_job(const moe4_packed &packed, const Work &work) const {
        Job job = first_jobs[chunks.count], coming = {};
        if (job.tiles() == 0)
            return;
#pragma unroll 1
        for (int turn = 0;; turn++) {
            work(job);
            if (job.is_last())
                return;
            if (turn % 32 == 0)
                coming = job_of_turn(turn + 1 + threadIdx.x % 32, chunks.count, packed.rows,
                                     Kind::TILES);
            job.bits = __shfl_sync(ALL_LANES, coming.bits, turn % 32);
        }
    }
};

} // namespace stream
