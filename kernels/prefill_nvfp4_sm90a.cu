/* Each format's prefill kernel has a file of its own, since they are slow to compile. */
#include "kernels/prefill.cuh"

const moe4_kernel moe4_prefill_nvfp4_kernel =
    MOE4_PREFILL_KERNEL("prefill_nvfp4", Prefill<Nvfp4Decoder, 144, 16, 5>);
