/* Packs one expert whose weights are in the GPU's memory, and checks that they are finite. */
#include "kernels/builds.cuh"
#include "kernels/formats/packers.h"
#include "kernels/ptx/ptx.cuh"

namespace {

constexpr int THREADS = MOE4_PANEL_TILES * 8 * MOE4_PACK_CTA_UNITS;

MOE4_DEVICE void report(const moe4_pack_params &params, int half, moe4_stored_part part,
                        int64_t row, int64_t column) {
    moe4_bad_value bad = {static_cast<uint16_t>(column), static_cast<uint16_t>(row),
                          static_cast<uint16_t>(params.expert), static_cast<uint8_t>(part),
                          static_cast<uint8_t>(half)};
    unsigned long long key;
    memcpy(&key, &bad, sizeof key);
    atomicMin(reinterpret_cast<unsigned long long *>(params.first_bad), key);
}

MOE4_DEVICE void check_scales(const moe4_pack_params &params, const moe4_unit_row &at, int half,
                              moe4_stored_part part) {
    const moe4_stored_matrix &matrix = *at.matrix;
    const uint8_t *entries = part == MOE4_STORED_OFFSETS ? matrix.offsets : matrix.scales;
    for (int step = 0; entries && step < at.steps; step++)
        if (!isfinite(moe4_load_scale(&at, entries, matrix.scale_dtype, step)))
            report(params, half, part, at.row >> matrix.log2_scale_rows,
                   (at.first_column + step * MOE4_TILE_DEPTH) >> matrix.log2_scale_columns);
}

/* Adding 1 to a code's magnitude carries into the sign's place only from that of NaN. */
MOE4_DEVICE void check_codes(const moe4_pack_params &params, const moe4_unit_row &at, int half) {
    constexpr uint64_t ONES = 0x0101010101010101u;
    for (int first = 0; at.matrix->is_e4m3 && first < at.steps * MOE4_TILE_DEPTH; first += 8) {
        uint64_t codes =
            moe4_load_codes(&at, 8, first / MOE4_TILE_DEPTH, first % MOE4_TILE_DEPTH, 8);
        if (uint64_t nans = ((codes & MOE4_E4M3_NAN * ONES) + ONES) & MOE4_E4M3_SIGN * ONES)
            report(params, half, MOE4_STORED_CODES, at.row,
                   at.first_column + first + (__ffsll(static_cast<long long>(nans)) - 1) / 8);
    }
}

MOE4_DEVICE void check_folds(const moe4_pack_params &params, const moe4_unit_row &at, int half) {
    for (int run = 0; params.packed.codec == MOE4_CODEC_W4A8 && run < at.steps; run++) {
        int drop = moe4_load_drop(&at, run / 2);
        for (int i = 0; drop > MOE4_FOLD_ANY_CODE && i < MOE4_TILE_DEPTH; i++)
            if (!moe4_code_folds_exactly(
                    moe4_load_codes(&at, 4, run, 0, MOE4_TILE_DEPTH) >> 4 * i & 0xf, drop))
                report(params, half, MOE4_STORED_FOLDED, at.row,
                       at.first_column + run * MOE4_TILE_DEPTH + i);
    }
}

/* Neighbouring threads take neighbouring units of a row, so that a warp reads whole lines. */
__global__ void __launch_bounds__(THREADS) pack(const __grid_constant__ moe4_pack_params params) {
    pdl_launch_dependents(); /* the next kernel packs another expert */
    const moe4_packed &packed = params.packed;
    int panel = blockIdx.x % packed.panels, r = threadIdx.x / MOE4_PACK_CTA_UNITS % 8;
    int tile = panel * MOE4_PANEL_TILES + threadIdx.x / (8 * MOE4_PACK_CTA_UNITS);
    int unit = blockIdx.x / packed.panels * MOE4_PACK_CTA_UNITS + threadIdx.x % MOE4_PACK_CTA_UNITS;
    size_t panel_bytes = static_cast<size_t>(packed.units) * MOE4_PANEL_TILES * packed.unit_bytes;
    if (unit < packed.units) {
        moe4_unit_row rows[] = {moe4_find_row(&params, tile, r, 0),
                                moe4_find_row(&params, tile, r, 1)};
        moe4_pack_unit_rows(&params, rows, tile, r, unit,
                            packed.weights +
                                (static_cast<size_t>(params.expert) * packed.panels + panel) *
                                    panel_bytes);
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            moe4_unit_row at = half ? rows[1] : rows[0];
            check_scales(params, at, half, MOE4_STORED_SCALES);
            check_scales(params, at, half, MOE4_STORED_OFFSETS);
            check_codes(params, at, half);
            check_folds(params, at, half);
        }
    }
    pdl_wait(); /* or this kernel could end before the previous one */
}

} // namespace

MOE4_KERNEL(moe4_pack_kernel, "pack", pack, THREADS, 0, 0, 0);
