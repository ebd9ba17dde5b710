/* What a model's config says about its quantization. Its tensors say the rest. */
#ifndef MOE4_CHECKPOINT_QUANTIZATION_H
#define MOE4_CHECKPOINT_QUANTIZATION_H

#include "checkpoint/matrix.h"
#include "checkpoint/stated_schemes.h"

typedef struct moe4_quantization {
    const json_t *mlx;   /* MLX's settings, borrowed from the config; NULL: none */
    uint64_t of_methods; /* the bit of each layout whose method the config names */
    uint64_t named;      /* and of each whose scheme it names, for what may be in a block */
    moe4_stated block;   /* the schemes that may be a block's */
    moe4_stated model;   /* all schemes */
    char unknown[512];   /* why only plain tensors can be read, or "" */
    char unapplied[32];  /* a setting that changes what weights outside the blocks mean, or "" */
} moe4_quantization;

static inline uint64_t moe4_layout_bit(const moe4_layout_row *layout) {
    return UINT64_C(1) << (layout - moe4_layouts);
}

/* Each refuses a setting that would change a block, and leaves the file's name to the caller. */
moe4_status moe4_quantization_from_config(const json_t *root, moe4_quantization *quantization);
moe4_status moe4_quantization_from_modelopts_file(json_t *root, moe4_quantization *quantization);
moe4_status moe4_quantization_from_gptqs_file(json_t *root, moe4_quantization *quantization);

/* False, with the matrix as it was, if no affine format has so many bits. */
bool moe4_set_affine_width(moe4_matrix *matrix, double bits);

/* Sets the layout, and the format and scale_columns that follow from it. */
void moe4_set_layout(moe4_matrix *matrix, const moe4_layout_row *layout);

/* Sets the layout, format and scale_columns of a module that MLX has packed. Either tensor may be
 * NULL. */
moe4_status moe4_quantization_of_mlx(const moe4_quantization *quantization,
                                     const moe4_tensor *weights, const moe4_tensor *scales,
                                     moe4_matrix *matrix);

#endif
