/* The kernels of the operators on NVFP4 and affine buffers. */
#ifndef MOE4_KERNELS_OPERATORS_MATRIX_H
#define MOE4_KERNELS_OPERATORS_MATRIX_H

#include "common/numeric/scale_tiles.h"
#include "kernels/kernels.h"

enum {
    MOE4_MATRIX_THREADS = 256,
    MOE4_PIECE = 8,            /* values in 16 bytes of bf16; a thread takes whole pieces */
    MOE4_DEQUANTIZE_PIECES = 4 /* pieces in flight in a thread of nvfp4_dequantize */
};

/* ---- Kernels with a thread for each byte of the tiled scales ---- */

typedef struct moe4_scale_place {
    uint32_t row, block; /* either may lie in the padding */
    size_t offset;       /* in the tiles */
} moe4_scale_place;

/* A warp takes one 32-byte sector of a tile, which is 4 block scales of 8 rows. Successive warps
 * take the same sector of the next tiles across, so that they read on along those rows. */
MOE4_INLINE moe4_scale_place moe4_scale_place_of(uint32_t warp, uint32_t lane,
                                                 uint32_t tiles_across) {
    const uint32_t sectors = MOE4_SCALE_TILE_BYTES / 32;
    uint32_t across = warp % tiles_across, strip = warp / tiles_across;
    uint32_t down = strip / sectors, byte = strip % sectors * 32 + lane;
    moe4_scale_place place = {down * MOE4_SCALE_TILE_ROWS + byte / 16 + byte / 4 % 4 * 32,
                              across * MOE4_SCALE_TILE_BLOCKS + byte % 4,
                              ((size_t)down * tiles_across + across) * MOE4_SCALE_TILE_BYTES +
                                  byte};
    return place;
}

typedef struct moe4_tiled_matrix {
    uint32_t rows, blocks, tiles_across;
} moe4_tiled_matrix;

typedef struct moe4_quantize_params {
    moe4_tiled_matrix matrix;
    const void *x;      /* or g */
    const void *factor; /* u, or the norm's weight */
    float *inverse_rms;
    void *codes;
    uint8_t *scales;
    float input_scale, epsilon;
    moe4_gating gating;
} moe4_quantize_params;

MOE4_EXTERN const moe4_kernel moe4_nvfp4_quantize_kernel, moe4_nvfp4_gated_quantize_kernel;
MOE4_EXTERN const moe4_kernel moe4_nvfp4_norm_quantize_kernel;
/* It has a CTA for each row, and runs before the norm's kernel. */
MOE4_EXTERN const moe4_kernel moe4_inverse_rms_kernel;

typedef struct moe4_retile_params {
    moe4_tiled_matrix matrix;
    const void *codes;
    const uint8_t *scales;
    void *out_codes;
    uint8_t *out_scales;
    bool to_tiles;
} moe4_retile_params;

MOE4_EXTERN const moe4_kernel moe4_nvfp4_retile_kernel;

/* ---- Kernels that take a tensor as a flat run of pieces ---- */

typedef struct moe4_dequantize_params {
    size_t pieces;
    const uint32_t *codes;
    const uint8_t *scales;
    void *values;
    float global_scale;
} moe4_dequantize_params;

MOE4_EXTERN const moe4_kernel moe4_nvfp4_dequantize_kernel;

typedef struct moe4_gated_params {
    size_t pieces;
    const void *g, *u;
    void *h;
    moe4_gating gating;
} moe4_gated_params;

MOE4_EXTERN const moe4_kernel moe4_gated_activation_kernel;

typedef struct moe4_affine_pack_params {
    size_t pieces;
    const void *from;
    void *to;
    int32_t bits;
    bool unpacks;
} moe4_affine_pack_params;

MOE4_EXTERN const moe4_kernel moe4_affine_pack_kernel;

typedef struct moe4_affine_matrix {
    const uint32_t *packed;
    const void *scales, *offsets;
    int32_t bits;
    int32_t group_shift; /* log2 of the group size */
    moe4_dtype dtype;
} moe4_affine_matrix;

typedef struct moe4_affine_dequantize_params {
    size_t pieces;
    moe4_affine_matrix matrix;
    void *values;
} moe4_affine_dequantize_params;

MOE4_EXTERN const moe4_kernel moe4_affine_dequantize_kernel;

/* ---- The affine pair: a warp for each output, on a grid of any size ---- */

typedef struct moe4_affine_pair_params {
    size_t outputs;
    int32_t top_k, experts, rows, columns;
    const uint16_t *x;
    const int32_t *ids;
    moe4_affine_matrix gate, up;
    uint16_t *g, *u, *h; /* h may be NULL */
    moe4_gating gating;
} moe4_affine_pair_params;

MOE4_EXTERN const moe4_kernel moe4_affine_pair_kernel;

#endif
