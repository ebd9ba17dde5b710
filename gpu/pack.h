/* From banks to the packing of kernels/formats/packing.h. */
#ifndef MOE4_GPU_PACK_H
#define MOE4_GPU_PACK_H

#include "common/internal.h"
#include "kernels/kernels.h"

/* The projections whose rows fill the first and the last 8 rows of a tile: gate and up, or one
 * projection twice. */
typedef struct moe4_pack_source {
    const moe4_layer *layer;
    moe4_projection halves[2];
} moe4_pack_source;

moe4_codec moe4_projection_codec(const moe4_layer *layer, moe4_projection projection);

/* Gate and up share their tiles, and so one pass over the input, where they are stored alike and
 * read the same input. In promoted sums they always do. */
bool moe4_packs_gate_with_up(const moe4_layer *layer);

/* Gives only the sizes. The pointers are NULL. */
moe4_packed moe4_packed_sizes(moe4_pack_source source);

size_t moe4_panel_bytes(moe4_pack_source source);

/* Of the result's `packed`, only the sizes are set. */
moe4_pack_params moe4_pack_params_of(moe4_pack_source source, int32_t expert);

/* Packs one panel on the host. */
void moe4_pack_panel(moe4_pack_source source, int32_t expert, int32_t panel, void *to);

/* Packs all the panels from banks in the GPU's memory. A scale that is not finite is refused. */
moe4_status moe4_pack_on_gpu(moe4_pack_source source, const moe4_packed *packed);
moe4_status moe4_check_gpu_memory(const moe4_device *gpu, const char *name, const void *memory);

/* These cover all the experts, in the layouts of moe4_packed. Without a bias it takes 0 bytes. */
size_t moe4_alpha_bytes(moe4_pack_source source);
size_t moe4_bias_bytes(moe4_pack_source source);
void moe4_pack_alphas(moe4_pack_source source, float *to);
void moe4_pack_biases(moe4_pack_source source, float *to);

#endif
