/* The 16-bit grouped GEMM on wgmma, for tensors whose rows are multiples of 16 bytes.
 *
 * It computes the transpose of y, so that the instruction's free dimension, 16 to 144, follows the
 * rows that an expert has. W is then operand A, read transposed, and x operand B. One warp fills a
 * ring through tensor maps, whose zeros past the edges pad both operands along K. Each of two
 * warpgroups multiplies two panels of 64 columns, and turns its sums round in shared memory.
 *
 * A box of x may run into the next expert's rows, and a panel past the last column is not loaded.
 * Neither reaches a sum that is stored. */
#include "kernels/gemm_tiles.cuh"
#include "kernels/wgmma.cuh"

namespace {

constexpr int THREADS = 384, LOADER_REGISTERS = 40, MULTIPLIER_REGISTERS = 232;
constexpr int ROWS = 144, COLUMNS = 256, DEPTH = MOE4_GEMM_W_BOX_ROWS, SLOTS = 4;
constexpr int PANEL_COLUMNS = MOE4_GEMM_BOX_COLUMNS, BOX_ROWS = MOE4_GEMM_X_BOX_ROWS;
constexpr int PANELS = COLUMNS / PANEL_COLUMNS, PART_PANELS = PANELS / 2; /* of a warpgroup */
constexpr int ROW_BYTES = SwizzledRows::ROW_BYTES;
constexpr int STAGED_ROWS = 48, STAGED_PIECES = PART_PANELS * PANEL_COLUMNS / 8;

using Walk = TileWalk<ROWS, COLUMNS>;
using Sums = float[PART_PANELS][ROWS / 2];

struct Slot {
    uint8_t w[PANELS][DEPTH * ROW_BYTES];
    uint8_t x[ROWS / BOX_ROWS][BOX_ROWS * ROW_BYTES];
};

struct Shared {
    Slot slots[SLOTS];
    uint4 staged[2][STAGED_ROWS][STAGED_PIECES + 1]; /* the odd stride spreads the banks */
    Barrier full[SLOTS], empty[SLOTS];
};

static_assert(DEPTH * 2 == ROW_BYTES && PANEL_COLUMNS * 2 == ROW_BYTES,
              "a box is one swizzle wide");
static_assert(sizeof(Slot::w[0]) % 1024 == 0 && sizeof(Slot::x[0]) % 1024 == 0, "swizzles align");
static_assert(ROWS % BOX_ROWS == 0 && ROWS % STAGED_ROWS == 0, "whole boxes and passes");
static_assert(sizeof(Shared) <= 227 * 1024, "a block's shared memory");
static_assert((LOADER_REGISTERS + 2 * MULTIPLIER_REGISTERS) * 128 <= 65536, "an SM's registers");

/* ---- PTX ---- */

MOE4_DEVICE void copy_box(void *to, const CUtensorMap &map, int column, int row, int matrix,
                          Barrier &landed) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(to)),
                 "l"(&map), "r"(column), "r"(row), "r"(matrix), "r"(shared_address(&landed))
                 : "memory");
}

MOE4_DEVICE void sync_warpgroup(int part) {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + part) : "memory");
}

/* Names rows 16 * step and on of a panel. Both strides are the distance from 8 rows to the next 8:
 * the one from panel to panel is never used, since operand A is a single panel wide. */
MOE4_DEVICE uint64_t transposed_descriptor(const uint8_t *panel, int step) {
    constexpr uint64_t leading_stride = 8ull * ROW_BYTES / 16 << 16;
    return leading_stride | SwizzledRows::descriptor(panel + 16 * step * ROW_BYTES, 0);
}

/* The first N / 2 of d += transposed a * N rows of b. */
template <moe4_dtype DTYPE, int N>
MOE4_DEVICE void wgmma_transposed(float (&d)[ROWS / 2], uint64_t a, uint64_t b) {
    // clang-format off
#define MOE4_ISSUE(type, width, inputs)                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." #type "." #type             \
                 " {" MOE4_LIST_##width "}, " inputs ", 1, 1, 1, 1, 0;"                            \
                 : MOE4_SUMS_##width : "l"(a), "l"(b))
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

/* ---- The loader ---- */

MOE4_DEVICE void fill_slot(const moe4_mapped_gemm_params &params, const Tile &tile, int k,
                           Slot &slot, Barrier &full) {
    int columns = min(params.gemm.columns - tile.first_column, COLUMNS);
    int panels = (columns + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
    int boxes = (tile.rows + BOX_ROWS - 1) / BOX_ROWS;
    full.arrive_expecting(panels * sizeof slot.w[0] + boxes * sizeof slot.x[0]);
#pragma unroll 1
    for (int panel = 0; panel < panels; panel++)
        copy_box(slot.w[panel], params.w, tile.first_column + panel * PANEL_COLUMNS, k, tile.expert,
                 full);
#pragma unroll 1
    for (int box = 0; box < boxes; box++)
        copy_box(slot.x[box], params.x, k, tile.first_row + box * BOX_ROWS, 0, full);
}

MOE4_DEVICE void load_tiles(const moe4_mapped_gemm_params &params, Shared &shared) {
    Walk walk(params.gemm);
    RingCursor ring;
    for (Tile tile; walk.next(tile);)
        for (int k = 0; k < tile.depth; k += DEPTH, ring.advance(SLOTS)) {
            if (threadIdx.x == 0) {
                shared.empty[ring.slot].wait(ring.parity ^ 1);
                fill_slot(params, tile, k, shared.slots[ring.slot], shared.full[ring.slot]);
            }
            __syncwarp();
        }
}

/* ---- The multipliers ---- */

template <moe4_dtype DTYPE>
struct Multiplier {
    const moe4_gemm_params &params;
    Shared &shared;
    int part;
    RingCursor ring = {};

    /* Nothing is in flight from one turn to the next: the other warpgroup fills the gap. */
    template <int N>
    MOE4_DEVICE void run_chains(Sums &sums, int turns) {
#pragma unroll 1
        do {
            const Slot &slot = shared.slots[uniform(ring.slot)];
            shared.full[ring.slot].wait(ring.parity);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < DEPTH / 16; step++)
#pragma unroll
                for (int panel = 0; panel < PART_PANELS; panel++)
                    wgmma_transposed<DTYPE, N>(
                        sums[panel],
                        transposed_descriptor(slot.w[part * PART_PANELS + panel], step),
                        SwizzledRows::descriptor(slot.x, step));
            wgmma_commit();
            wgmma_wait<0>();
            shared.empty[ring.slot].arrive_warp();
            ring.advance(SLOTS);
        } while (--turns > 0);
        pin(sums[0]);
        pin(sums[1]);
    }

    /* Picks the narrowest instruction, of LOW to HIGH granules, that holds `rows`. */
    template <int LOW, int HIGH>
    MOE4_DEVICE void run_narrowest(Sums &sums, int turns, int rows) {
        constexpr int MIDDLE = (LOW + HIGH) / 2;
        if constexpr (LOW == HIGH)
            run_chains<LOW * Walk::GRANULE>(sums, turns);
        else if (rows <= MIDDLE * Walk::GRANULE)
            run_narrowest<LOW, MIDDLE>(sums, turns, rows);
        else
            run_narrowest<MIDDLE + 1, HIGH>(sums, turns, rows);
    }

    MOE4_DEVICE void let_slots_pass(int turns) {
        for (; turns > 0; turns--, ring.advance(SLOTS)) {
            shared.full[ring.slot].wait(ring.parity);
            shared.empty[ring.slot].arrive_warp();
        }
    }

    /* A lane has, for each 8 rows of y, two rows in each of two columns that are 8 apart. */
    template <moe4_gemm_activation ACTIVATION>
    MOE4_DEVICE void stage(const Sums &sums, int first_row) {
        uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        uint32_t piece = lane / 16 * (PANEL_COLUMNS / 8) + 2 * warp + lane / 8 % 2;
#pragma unroll
        for (int row = 0; row < STAGED_ROWS; row += 8) {
            uint32_t pairs[2 * PART_PANELS];
#pragma unroll
            for (int i = 0; i < 2 * PART_PANELS; i++) {
                const float *pair = &sums[i / 2][(first_row + row) / 2 + 2 * (i % 2)];
                pairs[i] = round_pair_to<DTYPE>(moe4_gemm_activate(ACTIVATION, pair[0]),
                                                moe4_gemm_activate(ACTIVATION, pair[1]));
            }
            store_matrices_transposed(&shared.staged[part][row + lane % 8][piece], pairs);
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
                    shared.staged[part][row + i][piece];
    }

    MOE4_DEVICE void store(const Sums &sums, const Tile &tile, int first_column) {
#pragma unroll
        for (int row = 0; row < ROWS; row += STAGED_ROWS) {
            if (row >= tile.rows)
                break;
            sync_warpgroup(part); /* the last pass has been read */
            if (params.activation == MOE4_GEMM_IDENTITY)
                stage<MOE4_GEMM_IDENTITY>(sums, row);
            else if (params.activation == MOE4_GEMM_SILU)
                stage<MOE4_GEMM_SILU>(sums, row);
            else
                stage<MOE4_GEMM_GELU_TANH>(sums, row);
            sync_warpgroup(part);
            store_staged(tile.first_row + row, tile.rows - row, first_column);
        }
    }

    MOE4_DEVICE void multiply_tiles() {
        Walk walk(params);
        for (Tile tile; walk.next(tile);) {
            int turns = uniform((tile.depth + DEPTH - 1) / DEPTH);
            int first_column = uniform(tile.first_column + part * PART_PANELS * PANEL_COLUMNS);
            if (first_column >= params.columns) {
                let_slots_pass(turns);
                continue;
            }
            Sums sums = {};
            pin(sums[0]);
            pin(sums[1]);
            if (turns > 0)
                run_narrowest<1, ROWS / Walk::GRANULE>(sums, turns, uniform(tile.rows));
            store(sums, tile, first_column);
        }
    }
};

template <moe4_dtype DTYPE>
__global__ void __launch_bounds__(THREADS, 1)
    gemm(const __grid_constant__ moe4_mapped_gemm_params params) {
    extern __shared__ __align__(1024) uint8_t memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    if (threadIdx.x == 0) {
        for (int slot = 0; slot < SLOTS; slot++) {
            shared.full[slot].init(1);
            shared.empty[slot].init(2 * 4); /* the multipliers' warps */
        }
        fence_async_proxy();
    }
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    int warpgroup = uniform(threadIdx.x / 128);
    if (warpgroup == 0) {
        shrink_registers_to<LOADER_REGISTERS>();
        if (uniform(threadIdx.x / 32) == 0)
            load_tiles(params, shared);
    } else {
        grow_registers_to<MULTIPLIER_REGISTERS>();
        Multiplier<DTYPE>{params.gemm, shared, warpgroup - 1}.multiply_tiles();
    }
}

} // namespace

const moe4_kernel moe4_gemm_wgmma_bf16_kernel = {
    "gemm_wgmma_bf16", (const void *)gemm<MOE4_BF16>, THREADS, sizeof(Shared), ROWS, COLUMNS};
const moe4_kernel moe4_gemm_wgmma_f16_kernel = {
    "gemm_wgmma_f16", (const void *)gemm<MOE4_F16>, THREADS, sizeof(Shared), ROWS, COLUMNS};
