/* Every kernel that a decoder gives. A codec's file is one use of a macro below. */
#pragma once

#include "kernels/decode/decode.cuh"
#include "kernels/decode/stream.cuh"
#include "kernels/decode/token_down.cuh"
#include "kernels/prefill/prefill.cuh"

// clang-format off
#define MOE4_STREAM_KERNEL(name, Decoder, Kind, units)                                             \
    {name, (const void *)stream::stream_gemm<stream::Pipeline<Decoder, Kind, units>>,              \
     stream::THREADS<Kind>, Kind::SMEM_BYTES, stream::ROUTES, MOE4_TILE_ROWS}

#define MOE4_PREFILL_KERNEL(name, Decoder)                                                         \
    {name, (const void *)prefill::prefill_gemms<Decoder>, prefill::THREADS, prefill::SMEM_BYTES,   \
     prefill::Consumer<Decoder>::max_routes(), prefill::CONSUMERS * MOE4_PANEL_ROWS}

#define MOE4_NAME_DECODER(codec, name, Decoder, packer) using name##_decoder = Decoder;
MOE4_CODECS(MOE4_NAME_DECODER)

#define MOE4_CODEC_KERNELS(name) MOE4_KERNELS_OF(name, name##_decoder, UNITS_PER_KB<name##_decoder>)
#define MOE4_KERNELS_OF(name, Decoder, units)                                                      \
    const moe4_kernel moe4_##name##_kernels[] = {                                                  \
        MOE4_STREAM_KERNEL(#name "_stream_first", Decoder, stream::First, units),                  \
        MOE4_STREAM_KERNEL(#name "_stream_second", Decoder, stream::Second, units),                \
        MOE4_PREFILL_KERNEL(#name "_prefill", Decoder),                                            \
        MOE4_DECODE_KERNEL(#name "_decode_8", Decode<Decoder, 2, 1, 2 * (units), 2>),              \
        MOE4_DECODE_KERNEL(#name "_decode_32", Decode<Decoder, 2, 4, units, 3>),                   \
        {#name "_token_down", (const void *)token_down::down_and_combine<Decoder>,                 \
         token_down::THREADS, token_down::SMEM_BYTES, MOE4_TOKEN_DOWN_ROUTES, MOE4_TILE_ROWS},     \
    }

#define MOE4_E4M3_CODEC_KERNELS(name)                                                              \
    const moe4_kernel moe4_##name##_kernels[] = {                                                  \
        MOE4_STREAM_KERNEL(#name "_stream_first", name##_decoder, stream::PromotedFirst, 1),       \
        MOE4_STREAM_KERNEL(#name "_stream_second", name##_decoder, stream::PromotedSecond, 1),     \
        MOE4_PREFILL_KERNEL(#name "_prefill", name##_decoder),                                     \
    }
// clang-format on
