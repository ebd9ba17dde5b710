/* Plain bf16 weights take so much of the ring that it has only three slots. */
#include "kernels/prefill.cuh"

const moe4_kernel moe4_prefill_bf16_kernel =
    MOE4_PREFILL_KERNEL("prefill_bf16", Prefill<Bf16Decoder, 128, 16, 3>);
