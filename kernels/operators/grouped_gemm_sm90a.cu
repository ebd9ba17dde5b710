/* The 16-bit grouped GEMM on TMA and wgmma, for tensors whose rows are multiples of 16 bytes. It is
 * persistent and warp-specialized.
 *
 * It computes the transpose of y, so that wgmma's N, 16 to 144, follows the rows that an expert
 * has. W is then operand A, read transposed, and x operand B. One producer warp fills the pipeline
 * by TMA, whose zeros out of bounds pad both operands along K. Each of two consumer warpgroups
 * multiplies two panels of 64 columns, and its epilogue transposes them through shared memory.
 *
 * A box of x may run into the next expert's rows, and a panel past the last column is not loaded.
 * Neither reaches an accumulator that is stored. */
#include "kernels/operators/grouped_gemm_tiles.cuh"
#include "kernels/ptx/wgmma.cuh"

namespace {

constexpr int THREADS = 384, PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
constexpr int ROWS = 144, COLUMNS = 256, DEPTH = MOE4_GEMM_W_BOX_ROWS, STAGES = 4;
constexpr int PANEL_COLUMNS = MOE4_GEMM_BOX_COLUMNS, BOX_ROWS = MOE4_GEMM_X_BOX_ROWS;
constexpr int PANELS = COLUMNS / PANEL_COLUMNS, CONSUMER_PANELS = PANELS / 2; /* each consumer's */
constexpr int ROW_BYTES = SwizzledRows::ROW_BYTES;
constexpr int STAGED_ROWS = 48, STAGED_PIECES = CONSUMER_PANELS * PANEL_COLUMNS / 8;

using Walk = TileWalk<ROWS, COLUMNS>;
using Accumulators = float[CONSUMER_PANELS][ROWS / 2];

struct Stage {
    uint8_t w[PANELS][DEPTH * ROW_BYTES];
    uint8_t x[ROWS / BOX_ROWS][BOX_ROWS * ROW_BYTES];
};

struct SharedStorage {
    Stage stages[STAGES];
    uint4 staged[2][STAGED_ROWS][STAGED_PIECES + 1]; /* the odd stride spreads the banks */
    Mbarrier full[STAGES], empty[STAGES];
};

static_assert(DEPTH * 2 == ROW_BYTES && PANEL_COLUMNS * 2 == ROW_BYTES,
              "a box is one swizzle wide");
static_assert(sizeof(Stage::w[0]) % 1024 == 0 && sizeof(Stage::x[0]) % 1024 == 0, "swizzles align");
static_assert(ROWS % BOX_ROWS == 0 && ROWS % STAGED_ROWS == 0, "whole boxes and passes");
static_assert(sizeof(SharedStorage) <= 227 * 1024, "a CTA's shared memory");
static_assert((PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS) * 128 <= 65536, "an SM's registers");

/* ---- PTX ---- */

MOE4_DEVICE void tma_load_box(void *to, const CUtensorMap &map, int column, int row, int matrix,
                              Mbarrier &landed) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(smem_address(to)),
                 "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(smem_address(&landed))
                 : "memory");
}

MOE4_DEVICE void sync_warpgroup(int consumer) {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + consumer) : "memory");
}

/* The wgmma descriptor of a panel from row 16 * step on. Both strides are the distance from 8 rows
 * to the next 8: the one from panel to panel is never used, since operand A is one panel wide. */
MOE4_DEVICE uint64_t transposed_descriptor(const uint8_t *panel, int step) {
    constexpr uint64_t leading_stride = 8ull * ROW_BYTES / 16 << 16;
    return leading_stride | SwizzledRows::descriptor(panel + 16 * step * ROW_BYTES, 0);
}

/* Adds transposed a * N rows of b to the first N / 2 accumulators of d. */
template <moe4_dtype DTYPE, int N>
MOE4_DEVICE void wgmma_transposed(float (&d)[ROWS / 2], uint64_t a, uint64_t b) {
    // clang-format off
#define MOE4_ISSUE(type, width, inputs)                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." #type "." #type             \
                 " {" MOE4_LIST_##width "}, " inputs ", 1, 1, 1, 1, 0;"                            \
                 : MOE4_ACC_##width : "l"(a), "l"(b))
#define MOE4_WIDTH(width, inputs)                                                                  \
    if constexpr (N == width && DTYPE == MOE4_BF16) MOE4_ISSUE(bf16, width, inputs);               \
    if constexpr (N == width && DTYPE == MOE4_F16) MOE4_ISSUE(f16, width, inputs)
    MOE4_WIDTH(16, "%8, %9");
    MOE4_WIDTH(32, "%16, %17");
    MOE4_WIDTH(48, "%24, %25");
    MOE4_WIDTH(64, "%32, %33");
    MOE4_WIDTH(80, "%40, %41");
    MOE4_WIDTH(96, "%48, %49");
    MOE4_WIDTH(112, "%56, %57");
    MOE4_WIDTH(128, "%64, %65");
    MOE4_WIDTH(144, "%72, %73");
    // clang-format on
}

/* ---- The producer ---- */

MOE4_DEVICE void fill_stage(const moe4_tma_gemm_params &params, const Tile &tile, int k,
                            Stage &stage, Mbarrier &full) {
    int columns = min(params.gemm.columns - tile.first_column, COLUMNS);
    int panels = (columns + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
    int boxes = (tile.rows + BOX_ROWS - 1) / BOX_ROWS;
    full.arrive_expect_tx(panels * sizeof stage.w[0] + boxes * sizeof stage.x[0]);
#pragma unroll 1
    for (int panel = 0; panel < panels; panel++)
        tma_load_box(stage.w[panel], params.w, tile.first_column + panel * PANEL_COLUMNS, k,
                     tile.expert, full);
#pragma unroll 1
    for (int box = 0; box < boxes; box++)
        tma_load_box(stage.x[box], params.x, k, tile.first_row + box * BOX_ROWS, 0, full);
}

MOE4_DEVICE void produce_tiles(const moe4_tma_gemm_params &params, SharedStorage &smem) {
    Walk walk(params.gemm);
    PipelineState pipeline;
    for (Tile tile; walk.next(tile);)
        for (int k = 0; k < tile.depth; k += DEPTH, pipeline.advance(STAGES)) {
            if (threadIdx.x == 0) {
                smem.empty[pipeline.stage].wait(pipeline.phase ^ 1);
                fill_stage(params, tile, k, smem.stages[pipeline.stage], smem.full[pipeline.stage]);
            }
            __syncwarp();
        }
}

/* ---- The consumers ---- */

template <moe4_dtype DTYPE>
struct Consumer {
    const moe4_grouped_gemm_params &params;
    SharedStorage &smem;
    int consumer;
    PipelineState pipeline = {};

    /* No wgmma is in flight from one k-tile to the next: the other consumer fills the gap. */
    template <int N>
    MOE4_DEVICE void mainloop(Accumulators &acc, int k_tiles) {
#pragma unroll 1
        do {
            const Stage &stage = smem.stages[uniform(pipeline.stage)];
            smem.full[pipeline.stage].wait(pipeline.phase);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < DEPTH / 16; step++)
#pragma unroll
                for (int panel = 0; panel < CONSUMER_PANELS; panel++)
                    wgmma_transposed<DTYPE, N>(
                        acc[panel],
                        transposed_descriptor(stage.w[consumer * CONSUMER_PANELS + panel], step),
                        SwizzledRows::descriptor(stage.x, step));
            wgmma_commit();
            wgmma_wait<0>();
            smem.empty[pipeline.stage].arrive_warp();
            pipeline.advance(STAGES);
        } while (--k_tiles > 0);
        fence_operands(acc[0]);
        fence_operands(acc[1]);
    }

    /* Runs the mainloop of the narrowest wgmma, of LOW to HIGH granules, that holds `rows`. */
    template <int LOW, int HIGH>
    MOE4_DEVICE void run_narrowest(Accumulators &acc, int k_tiles, int rows) {
        constexpr int MIDDLE = (LOW + HIGH) / 2;
        if constexpr (LOW == HIGH)
            mainloop<LOW * Walk::GRANULE>(acc, k_tiles);
        else if (rows <= MIDDLE * Walk::GRANULE)
            run_narrowest<LOW, MIDDLE>(acc, k_tiles, rows);
        else
            run_narrowest<MIDDLE + 1, HIGH>(acc, k_tiles, rows);
    }

    MOE4_DEVICE void skip_stages(int k_tiles) {
        for (; k_tiles > 0; k_tiles--, pipeline.advance(STAGES)) {
            smem.full[pipeline.stage].wait(pipeline.phase);
            smem.empty[pipeline.stage].arrive_warp();
        }
    }

    /* A lane has, for each 8 rows of y, two rows in each of two columns that are 8 apart. */
    template <moe4_gemm_activation ACTIVATION>
    MOE4_DEVICE void stage_output(const Accumulators &acc, int first_row) {
        uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        uint32_t piece = lane / 16 * (PANEL_COLUMNS / 8) + 2 * warp + lane / 8 % 2;
#pragma unroll
        for (int row = 0; row < STAGED_ROWS; row += 8) {
            uint32_t pairs[2 * CONSUMER_PANELS];
#pragma unroll
            for (int i = 0; i < 2 * CONSUMER_PANELS; i++) {
                const float *pair = &acc[i / 2][(first_row + row) / 2 + 2 * (i % 2)];
                pairs[i] = round_pair_to<DTYPE>(moe4_gemm_activate(ACTIVATION, pair[0]),
                                                moe4_gemm_activate(ACTIVATION, pair[1]));
            }
            stmatrix_trans(&smem.staged[consumer][row + lane % 8][piece], pairs);
        }
    }

    MOE4_DEVICE void store_staged(int first_row, int rows, int first_column) {
        constexpr int ROWS_AT_ONCE = 128 / STAGED_PIECES;
        int piece = threadIdx.x % STAGED_PIECES, row = threadIdx.x % 128 / STAGED_PIECES;
        int column = first_column + 8 * piece;
        uint16_t *to = static_cast<uint16_t *>(params.y) +
                       static_cast<size_t>(first_row + row) * params.columns + column;
#pragma unroll
        for (int i = 0; i < STAGED_ROWS; i += ROWS_AT_ONCE)
            if (row + i < rows && column < params.columns)
                *reinterpret_cast<uint4 *>(to + i * params.columns) =
                    smem.staged[consumer][row + i][piece];
    }

    MOE4_DEVICE void store(const Accumulators &acc, const Tile &tile, int first_column) {
#pragma unroll
        for (int row = 0; row < ROWS; row += STAGED_ROWS) {
            if (row >= tile.rows)
                break;
            sync_warpgroup(consumer); /* the last pass has been read */
            if (params.activation == MOE4_GEMM_IDENTITY)
                stage_output<MOE4_GEMM_IDENTITY>(acc, row);
            else if (params.activation == MOE4_GEMM_SILU)
                stage_output<MOE4_GEMM_SILU>(acc, row);
            else
                stage_output<MOE4_GEMM_GELU_TANH>(acc, row);
            sync_warpgroup(consumer);
            store_staged(tile.first_row + row, tile.rows - row, first_column);
        }
    }

    MOE4_DEVICE void consume_tiles() {
        Walk walk(params);
        for (Tile tile; walk.next(tile);) {
            int k_tiles = uniform((tile.depth + DEPTH - 1) / DEPTH);
            int first_column =
                uniform(tile.first_column + consumer * CONSUMER_PANELS * PANEL_COLUMNS);
            if (first_column >= params.columns) {
                skip_stages(k_tiles);
                continue;
            }
            Accumulators acc = {};
            fence_operands(acc[0]);
            fence_operands(acc[1]);
            if (k_tiles > 0)
                run_narrowest<1, ROWS / Walk::GRANULE>(acc, k_tiles, uniform(tile.rows));
            store(acc, tile, first_column);
        }
    }
};

template <moe4_dtype DTYPE>
__global__ void __launch_bounds__(THREADS, 1)
    grouped_gemm(const __grid_constant__ moe4_tma_gemm_params params) {
    extern __shared__ __align__(1024) uint8_t memory[];
    SharedStorage &smem = *reinterpret_cast<SharedStorage *>(memory);
    if (threadIdx.x == 0) {
        for (int stage = 0; stage < STAGES; stage++) {
            smem.full[stage].init(1);
            smem.empty[stage].init(2 * 4); /* the consumers' warps */
        }
        fence_async_proxy();
    }
    __syncthreads();
    pdl_wait_and_launch_dependents();

    int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        setmaxnreg_dec<PRODUCER_REGISTERS>();
        if (uniform(threadIdx.x / 32) == 0)
            produce_tiles(params, smem);
    } else {
        setmaxnreg_inc<CONSUMER_REGISTERS>();
        Consumer<DTYPE>{params.gemm, smem, warpgroup - 1}.consume_tiles();
    }
}

} // namespace

const moe4_kernel moe4_gemm_wgmma_bf16_kernel = {"gemm_wgmma_bf16",
                                                 (const void *)grouped_gemm<MOE4_BF16>,
                                                 THREADS,
                                                 sizeof(SharedStorage),
                                                 ROWS,
                                                 COLUMNS};
const moe4_kernel moe4_gemm_wgmma_f16_kernel = {
    "gemm_wgmma_f16", (const void *)grouped_gemm<MOE4_F16>, THREADS, sizeof(SharedStorage), ROWS,
    COLUMNS};
