/* What the warps of a stream block share: the chunks, their jobs, and the ring. */
#pragma once

#include "kernels/stream_head_start.cuh"
#include "kernels/stream_jobs.cuh"

namespace stream {

/* A multiprocessor holds a block of the first product beside one of the second, so that neither
 * waits for its launch. It must not hold two of a kind, which would take twice as long as the rest:
 * so the first has over half of its shared memory, and the second over half of its registers. */
struct First {
    static constexpr int TILES = 8, LOADERS = 1, UNITS = 2, SHARED_BYTES = 116 << 10,
                         REGISTERS = 56;
};

struct Second {
    static constexpr int TILES = 12, LOADERS = 2, UNITS = 1, SHARED_BYTES = 108 << 10,
                         REGISTERS = 72;
};

/* A warp for each tile of a job, and LOADERS each for the weights and for the inputs. */
template <class Kind>
constexpr int THREADS = 32 * (Kind::TILES + 2 * Kind::LOADERS);

/* `SCALE` is the codec's number of units that make about 1 KB. */
template <class DecoderType, class KindType, int SCALE>
struct Ring {
    using Decoder = DecoderType;
    using Kind = KindType;
    static constexpr int UNITS = Kind::UNITS * SCALE;                /* of a stage */
    static constexpr int ROW_PIECES = UNITS * MOE4_UNIT_COLUMNS / 8; /* of 16 bytes, in a stage */

    struct Stage {
        uint8_t weights[UNITS][Kind::TILES * Decoder::MAX_UNIT_BYTES];
        uint4 inputs[ROUTES][ROW_PIECES + 1]; /* the padding spreads rows over the banks */
    };

    static constexpr int TABLE_BYTES = 3072; /* room for the members after the stages */
    static constexpr int STAGES = (Kind::SHARED_BYTES - TABLE_BYTES) / sizeof(Stage);

    union {
        Stage stages[STAGES];
        RouteSet routes_of_expert[MOE4_MAX_EXPERTS]; /* until the chunks are found */
    };
    Barrier full[STAGES], empty[STAGES];
    Chunks chunks;
    HeadStart head_start;
    Job first_jobs[ALL_ROUTES + 1]; /* for each number of chunks, from before the ids exist */

    /* The whole block calls this. It does all that needs no ids. */
    MOE4_DEVICE void prepare(const moe4_stream_params &params) {
        int thread = threadIdx.x,
            slot = thread - 2 * ALL_ROUTES; /* in a warp that has no job to work out */
        if (thread <= params.routes.count)
            first_jobs[thread] = job_of_turn(0, thread, params.product.packed.rows, Kind::TILES);
        if (slot >= 0 && slot < STAGES) {
            full[slot].init(Kind::LOADERS * (1 + 32));
            empty[slot].init(32 * Kind::TILES);
            fence_async_proxy();
        }
        if (thread == THREADS<Kind> - 1)
            head_start.prepare(params, Decoder::unit_bytes(params.product.packed));
        if (!params.one_token)
#pragma unroll 1
            for (int expert = thread; expert < params.routes.experts; expert += THREADS<Kind>)
                routes_of_expert[expert] = {};
        __syncthreads();
    }

    /* Calls work(job) in the whole warp for each of the block's. Lanes work out 32 at once. */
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
