/* Quantizes rows to E4M3, for the prefill kernel to gather, or for a tap. */
#include "kernels/builds.cuh"
#include "kernels/layer/routes.cuh"
#include "kernels/layer/segment.cuh"

namespace {

constexpr int THREADS = 256;
static_assert(MOE4_QUANTIZE_WARP_SEGMENTS * SEGMENT_LANES == 32);

/* The codes of moe4_segment_value. */
MOE4_DEVICE uint4 values_of(uint2 codes, float scale) {
    auto pair = [&](uint32_t both) {
        return round_pair(moe4_e4m3_to_f32(both) * scale, moe4_e4m3_to_f32(both >> 8) * scale);
    };
    return {pair(codes.x), pair(codes.x >> 16), pair(codes.y), pair(codes.y >> 16)};
}

MOE4_DEVICE void quantize_run(const moe4_quantize_e4m3_params &params, size_t row, int run) {
    const moe4_e4m3_rows &to = params.to;
    int expert = params.by_route ? expert_of_route(params.routes, row, params.rows) : 0;
    if (expert == SKIPPED)
        return;
    const uint16_t *in =
        params.in +
        static_cast<size_t>(static_cast<uint32_t>(row) / params.rows_per_input) * params.columns;
    int segments = (params.columns + MOE4_SEGMENT_COLUMNS - 1) / MOE4_SEGMENT_COLUMNS;
    int own = threadIdx.x % 32 / SEGMENT_LANES;
    float static_scale = to.static_scales ? __ldg(to.static_scales + expert) : 0;
    uint32_t of_row = 0;
    if (to.scaling == MOE4_SCALING_TOKEN)
        of_row = largest_of_lanes<32>(
            magnitudes_in_row(in, params.columns, own, MOE4_QUANTIZE_WARP_SEGMENTS));
    for (int first = run * MOE4_QUANTIZE_WARP_SEGMENTS; first < segments;
         first += params.row_warps * MOE4_QUANTIZE_WARP_SEGMENTS) {
        int segment = first + own, column = segment * MOE4_SEGMENT_COLUMNS;
        int left = params.columns - column;
        SegmentShare share = SegmentShare::load(in + column, left);
        float scale = moe4_segment_scale(
            to.scaling, max(of_row, largest_of_lanes(share.magnitudes())), static_scale);
        if (left <= 0)
            continue;
        size_t place = row * segments + segment;
        if (to.scales && threadIdx.x % SEGMENT_LANES == 0)
            to.scales[place] = scale;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int at = SegmentShare::first_column(half);
            uint2 codes = share.codes(half, 1.0f / scale, left);
            if (to.codes)
                *reinterpret_cast<uint2 *>(to.codes + place * MOE4_SEGMENT_COLUMNS + at) = codes;
            if (params.tap && at < left)
                *reinterpret_cast<uint4 *>(params.tap + row * params.columns + column + at) =
                    values_of(codes, scale);
        }
    }
}

__global__ void __launch_bounds__(THREADS)
    quantize_e4m3(const __grid_constant__ moe4_quantize_e4m3_params params) {
    if (!params.input_is_final)
        pdl_wait();
    pdl_launch_dependents();
    size_t warp = static_cast<size_t>(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    if (size_t row = warp / params.row_warps; row < params.rows)
        quantize_run(params, row, warp - row * params.row_warps);
    if (blockIdx.x == 0)
        pdl_wait(); /* or this kernel could end before the previous one */
}

} // namespace

const moe4_kernel moe4_quantize_e4m3_kernel = {
    "quantize_e4m3", (const void *)quantize_e4m3, THREADS, 0, 0, 0};
