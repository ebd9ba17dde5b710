/* The mainloop of promoted sums. A consumer runs a segment's chains and then adds them into its
 * sums, while the other consumer has the tensor cores. */
#pragma once

#include "kernels/formats/segment_decoders.cuh"
#include "kernels/prefill/prefill_pipeline.cuh"

namespace prefill {

/* A tile's chains need registers beside all the sums. */
constexpr int MAX_PROMOTED_ROUTES = 112;

/* Adds the chains of TILES tiles, which share the loads of their routes' scales. */
template <int N, int TILES, class Decoder>
MOE4_DEVICE void promote_tiles(float (*sums)[N / 2], const float (&chains)[TILES][N / 2],
                               const float4 *input_scales, const Decoder *decoders) {
#pragma unroll
    for (int granule = 0; granule < N / GRANULE; granule++) {
        float4 scales = input_scales[granule * GRANULE / 4];
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) {
            float *sum = sums[tile] + 8 * granule;
            const float *chain = chains[tile] + 8 * granule;
            promote(sum, chain, {scales.x, scales.y}, decoders[tile]);
            promote(sum + 4, chain + 4, {scales.z, scales.w}, decoders[tile]);
        }
    }
}

template <class Decoder, int N, int TILES>
MOE4_DEVICE void promoted_mainloop(const Cta &cta, StageCursor &pipeline,
                                   float (&sums)[TILES][N / 2], uint32_t first_tile, int units) {
    constexpr int TOGETHER = N <= 64 ? TILES : 1;
    uint32_t unit_bytes = Decoder::unit_bytes(cta.params.gemms[0].packed);
    uint32_t weights_at = cta.weights_at() + first_tile * unit_bytes;
    uint32_t scales_at = cta.input_scales_at() + threadIdx.x % 4 * sizeof(float4);
    uint32_t inputs_at = uniform(smem_address(cta.memory) + unknown_zero());
    Decoder decoders[TILES];
#pragma unroll 1
    do {
        const uint8_t *stage = cta.memory + pipeline.stage;
        cta.full(pipeline).wait(pipeline.phase);
        fence_async_proxy(); /* so that wgmma sees what cp.async wrote */
#pragma unroll
        for (int first = 0; first < TILES; first += TOGETHER) {
            SegmentOperands a[TOGETHER];
            float chains[TOGETHER][N / 2];
#pragma unroll
            for (int i = 0; i < TOGETHER; i++)
                decoders[first + i].fetch(stage + weights_at + (first + i) * unit_bytes,
                                          unit_bytes);
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) {
                decode_segment(decoders[first + i], cta.control().fold_table, a[i]);
                start_segment(chains[i], a[i], inputs_at + pipeline.stage);
            }
            wgmma_wait<0>();
#pragma unroll
            for (int i = 0; i < TOGETHER; i++)
                fence_operands(chains[i]);
            promote_tiles<N>(sums + first, chains,
                             reinterpret_cast<const float4 *>(stage + scales_at), decoders + first);
#pragma unroll
            for (int i = 0; i < TOGETHER; i++)
                fence_operands(sums[first + i]);
        }
        cta.empty(pipeline).arrive();
        cta.advance(pipeline);
    } while (--units > 0);
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
        apply_row_scales(sums[tile], decoders[tile]);
}

} // namespace prefill
