/* Layouts: the tensors in which a quantization tool stores one matrix. */
#ifndef MOE4_CHECKPOINT_LAYOUTS_H
#define MOE4_CHECKPOINT_LAYOUTS_H

#include "common/tables/formats.h"

/* The tensors that a matrix can have. */
typedef enum moe4_piece {
    MOE4_PIECE_WEIGHTS,
    MOE4_PIECE_SCALES,
    MOE4_PIECE_OFFSETS,
    MOE4_PIECE_GLOBAL_SCALE,
    MOE4_PIECE_INPUT_SCALE,
    MOE4_PIECE_BIAS,
    MOE4_PIECE_ZERO_POINTS, /* packed like codes, but across the rows */
    MOE4_PIECE_ORDER,       /* each column's group */
    MOE4_PIECE_UNUSED,      /* changes no weight */
    MOE4_PIECE_COUNT
} moe4_piece;

/* A quantization tool, as a model's config names it. */
typedef struct moe4_quant_method {
    const char *name;           /* its quant_method; MLX writes none */
    const char *scheme_keys[2]; /* the settings that choose among its layouts, if any do */
    const char *mixed;          /* their value where each module has a scheme of its own */
} moe4_quant_method;

/* How codes lie in the elements of the weights. */
typedef enum moe4_packing {
    MOE4_PACKED_ALONG,    /* a row is a stream of bits */
    MOE4_PACKED_ACROSS,   /* an element has 4 bits of each of several rows, in two's complement */
    MOE4_PACKED_SHUFFLED, /* a word has the unsigned codes of rows 0, 2, 4, 6, 1, 3, 5 and 7 */
} moe4_packing;

/* The dtype of the scales, and the columns that share one, are the format's if it has any. */
typedef struct moe4_layout_row {
    const char *name;
    const moe4_quant_method *method; /* NULL: not quantized */
    const char *schemes;     /* the values of a scheme key that mean it, with spaces between */
    moe4_format format;      /* affine: each matrix has its own width and groups */
    moe4_dtype weight_dtype; /* BF16 stands for BF16, F16 or F32 */
    /* Each has its spellings, with spaces between. NULL: it has no such tensor. */
    const char *suffixes[MOE4_PIECE_COUNT];
    moe4_packing packing;
    bool needs_method; /* its tensors alone do not select it: the config must name its tool */
    bool reciprocal;   /* the global scale and the input scale are divisors */
    bool amax;         /* the global scale may be absent, and is stored times 6 * 448 */
    bool blocked;      /* the weights' last dimension is split into [groups, 16 bytes] */
    bool like_gptq;    /* transposed, always with zero points, and perhaps with a bias */
    bool less_one;     /* a zero point z is stored as z - 1 */
} moe4_layout_row;

/* Whether a weight is (q - z) * scale. Without zero points, z is the middle of q's range. */
static inline bool moe4_has_integers(const moe4_layout_row *layout) {
    return moe4_formats[layout->format].is_affine && !layout->suffixes[MOE4_PIECE_OFFSETS];
}

/* Whether the config and the tensors' shapes, and not the format, give the groups of the scales. */
static inline bool moe4_has_stated_groups(const moe4_layout_row *layout) {
    return moe4_has_integers(layout) || layout->format == MOE4_FORMAT_FP8;
}

/* ModelOpt's schemes of FP8 in square blocks. */
#define MOE4_MODELOPT_BLOCKS "FP8_PB_WO FP8_BLOCK_SCALES fp8_pb_wo fp8_pb_real"

extern const moe4_quant_method moe4_modelopt_method, moe4_mlx_method;

/* Ends with the plain layout, which alone has no method. */
extern const moe4_layout_row moe4_layouts[];

/* The method's first layout that has the scheme, or with NULL its first of all; else NULL. */
const moe4_layout_row *moe4_find_layout(const char *method, const char *scheme);

#endif
