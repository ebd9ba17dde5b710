/* One matrix of a checkpoint: the tensors that hold it, and where it lies in them. */
#ifndef MOE4_CHECKPOINT_MATRIX_H
#define MOE4_CHECKPOINT_MATRIX_H

#include "checkpoint/io/shards.h"
#include "checkpoint/layouts.h"
#include "common/numeric/floats.h"

/* What a matrix does in the block. The first three equal those of moe4_projection. */
typedef enum moe4_matrix_role {
    MOE4_ROLE_GATE,
    MOE4_ROLE_UP,
    MOE4_ROLE_DOWN,
    MOE4_ROLE_SHARED_GATE,
    MOE4_ROLE_SHARED_UP,
    MOE4_ROLE_SHARED_DOWN,
    MOE4_ROLE_SHARED_LOGIT, /* moe4_layer_desc.shared_gate */
    MOE4_ROLE_ROUTER,
    MOE4_ROLE_LATENT_IN,
    MOE4_ROLE_LATENT_OUT,
    MOE4_ROLE_COUNT
} moe4_matrix_role;

extern const char *const moe4_role_names[MOE4_ROLE_COUNT]; /* "gate", "shared_up"... */

/* Where a matrix lies in each of its tensors. */
typedef struct moe4_placement {
    int32_t stack;    /* the experts along a first dimension; 0: there is no such dimension */
    int32_t parts;    /* 2 where gate and up share the tensor, else 1 */
    int32_t part;     /* which of them this is */
    bool interleaved; /* the parts' rows alternate, rather than follow each other */
    bool transposed;  /* stored as [columns, rows] */
    bool bare;        /* as in moe4_arrangement */
} moe4_placement;

typedef struct moe4_tensor_name {
    char text[192];
} moe4_tensor_name;

typedef struct moe4_matrix {
    moe4_matrix_role role;
    int32_t expert; /* 0 in the roles that have one matrix */
    int64_t rows;   /* as the config has them, whatever the tensors say */
    int64_t columns;
    const moe4_layout_row *layout;
    moe4_format format;
    int32_t scale_columns; /* the columns that share a scale; 0: no scales */
    int32_t scale_rows;    /* and the stored rows that do */
    bool by_tensor;        /* what the layout calls its scales is its global scale */
    bool needs_bias, needs_zero_points, needs_order;
    bool is_symmetric;   /* as the config has it, so each zero point must be the middle code */
    bool is_dequantized; /* as a whole, so its groups need not suit a bank */
    moe4_input_scaling input_scaling;
    bool may_be_static; /* which it is if any expert stores an input scale */
    moe4_placement placement;
    moe4_shards *shards;
    moe4_tensor_name module;                      /* "model.layers.3.mlp.experts.7.up_proj" */
    moe4_tensor_name names[MOE4_PIECE_COUNT];     /* "" if the layout has no such tensor */
    const moe4_tensor *tensors[MOE4_PIECE_COUNT]; /* NULL if absent; not checked */
} moe4_matrix;

static inline int64_t moe4_element_bytes(moe4_dtype dtype) {
    return moe4_dtypes[dtype].bits / 8;
}

/* Where one of the matrix's rows is among those of a tensor that gate and up may share. */
static inline int64_t moe4_stored_row(const moe4_matrix *matrix, int64_t row) {
    const moe4_placement *at = &matrix->placement;
    return at->interleaved ? row * at->parts + at->part : at->part * matrix->rows + row;
}

/* The row of the scales' view that serves one of the matrix's rows. */
static inline int64_t moe4_scale_row(const moe4_matrix *matrix, int64_t row) {
    return matrix->scale_rows > 1 ? moe4_stored_row(matrix, row) / matrix->scale_rows : row;
}

/* Whether a tensor of dtype `actual` serves where a layout's row says `wanted`. */
bool moe4_dtype_serves(moe4_dtype actual, moe4_dtype wanted);

/* A matrix's share of a tensor, never transposed: element [r, c] is at data + r * row_stride +
 * c * column_stride, unaligned. Elements are the stored ones, so one may hold several codes. A bias
 * is [rows, 1], an order [columns, 1], and a global or input scale [1, 1]. Where an element
 * serves several rows, the view has those of both gate and up. */
typedef struct moe4_view {
    const uint8_t *data; /* NULL for a piece that the matrix may lack, and lacks */
    moe4_dtype dtype;
    int64_t rows;
    int64_t columns;
    int64_t row_stride;
    int64_t column_stride;
    const moe4_tensor *tensor;
} moe4_view;

/* For a matrix of a listing. It fails, naming the tensor, if the piece is missing or has a wrong
 * dtype or shape, and reads no value. A piece that is not needed may be absent, as may an input
 * scale and MLX's global scale. */
moe4_status moe4_matrix_view(const moe4_matrix *matrix, moe4_piece piece, moe4_view *view);

/* Whether the scales have the shape that the matrix's groups call for, or that of a global scale.
 */
bool moe4_scales_fit(const moe4_matrix *matrix);
bool moe4_scales_are_global(const moe4_matrix *matrix);

/* Scales that are stored as U8 are viewed in their format's dtype. Divisors stay divisors. */
static inline float moe4_view_float(const moe4_view *view, int64_t row, int64_t column) {
    return moe4_float_at(view->data + row * view->row_stride + column * view->column_stride,
                         view->dtype, 0);
}

/* The view itself, or its transpose if that is what walks the storage in order. */
moe4_view moe4_view_as_stored(moe4_view view);

/* A quick look, for the billions of scales of a model: false if each value of the row is surely
 * finite and, with `or_zero`, surely not zero. */
bool moe4_row_is_suspect(const moe4_view *view, int64_t row, bool or_zero);

/* Fails, naming the tensor and the place, on a NaN or Inf. */
moe4_status moe4_check_view_finite(const moe4_view *view);

/* The block's tensors that are no matrix, named as in moe4_router and moe4_layer_desc. */
typedef enum moe4_vector_role {
    MOE4_STORED_SELECTION_BIAS,
    MOE4_STORED_EXPERT_SCALES,
    MOE4_STORED_NORM_SCALES,
    MOE4_STORED_TOKEN_EXPERTS,
    MOE4_STORED_LATENT_IN_NORM, /* from here on they are no part of the router */
    MOE4_STORED_EXPERT_NORM,
    MOE4_STORED_LATENT_OUT_NORM,
    MOE4_STORED_OUTPUT_NORM,
    MOE4_STORED_VECTORS
} moe4_vector_role;

typedef struct moe4_vector {
    const moe4_shards *shards;
    moe4_tensor_name name;     /* "" if the family has none */
    const moe4_tensor *tensor; /* NULL if absent; not checked */
    int64_t length;            /* of a vector of floats, or of each row of a table of ids */
    int64_t ids_below;         /* the number of experts in such a table; else 0 */
} moe4_vector;

/* Views it as [length, 1], or a table as it is, and fails as moe4_matrix_view does. */
moe4_status moe4_vector_view(const moe4_vector *vector, moe4_view *view);

/* Fails, naming the token, on an id that is no expert's. `ids` may be NULL. */
moe4_status moe4_read_table(const moe4_vector *table, const moe4_view *view, int32_t *ids);

#endif
