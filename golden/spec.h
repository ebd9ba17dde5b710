/* A seeded case as plain data: the same spec gives the same bytes on every machine. */
#ifndef MOE4_GOLDEN_SPEC_H
#define MOE4_GOLDEN_SPEC_H

#include "common/internal.h"

#include <jansson.h>

/* What a released generator makes of a spec never changes. New kinds may be appended. */
enum { MOE4_GENERATOR_VERSION = 1 };

typedef enum moe4_route_kind {
    MOE4_ROUTES_UNIFORM,    /* distinct within a token while there are experts enough */
    MOE4_ROUTES_SKEWED,     /* a few experts take most routes */
    MOE4_ROUTES_EMPTY,      /* most experts take none */
    MOE4_ROUTES_ONE_EXPERT, /* one takes all */
    MOE4_ROUTES_SKIPPED,    /* with ids that the layer lacks, some weighted by NaN or Inf */
    MOE4_ROUTES_REPEATED,   /* a token names an expert more than once */
    MOE4_ROUTE_KIND_COUNT
} moe4_route_kind;

typedef enum moe4_value_kind {
    MOE4_VALUES_ORDINARY,
    MOE4_VALUES_SCALES, /* every finite scale byte with every code */
    MOE4_VALUES_TIES,
    MOE4_VALUES_CANCELLATION,
    MOE4_VALUES_SUBNORMAL_INPUTS,
    MOE4_VALUES_UNDERFLOW,
    MOE4_VALUES_OVERFLOW,
    MOE4_VALUES_SPECIALS, /* NaN and Inf */
    MOE4_VALUES_SIGNED_ZEROS,
    MOE4_VALUES_ANY_BITS,
    MOE4_VALUES_EVERY_GATE, /* g counts through the bf16 values */
    MOE4_VALUES_WIDE,       /* exponents far apart, so that a step truncates its terms */
    MOE4_VALUES_ZERO_TIMES_HUGE,
    MOE4_VALUE_KIND_COUNT
} moe4_value_kind;

extern const char *const moe4_route_kind_names[MOE4_ROUTE_KIND_COUNT];
extern const char *const moe4_value_kind_names[MOE4_VALUE_KIND_COUNT];

/* An unknown name fails with a message that lists the known ones. */
moe4_status moe4_find_route_kind(const char *name, moe4_route_kind *kind);
moe4_status moe4_find_value_kind(const char *name, moe4_value_kind *kind);

typedef struct moe4_dim_row {
    const char *name; /* "top_k" */
    char letter;
    int64_t least;
    int64_t most;
    int64_t step;
} moe4_dim_row;

extern const moe4_dim_row moe4_dim_rows[MOE4_DIM_COUNT];

moe4_status moe4_check_dim(moe4_dim dim, int64_t size);

/* Zero is the default of all but the sizes. Every operator takes every kind, and ignores the fields
 * that it has no use for. */
typedef struct moe4_case_spec {
    moe4_op op;
    const moe4_variant *variant; /* NULL: the default */
    moe4_format gate_up_format;
    moe4_format down_format;
    int32_t group_size; /* of affine formats */
    moe4_activation activation;
    bool bias;
    bool strided; /* the same weights, at odd addresses and with gaps between rows */
    int32_t experts;
    int32_t first_expert;
    int64_t hidden;
    int64_t intermediate;
    int64_t tokens;
    int64_t first_token; /* a token's data depends on its number, never on `tokens` */
    int32_t top_k;
    moe4_route_kind routes;
    moe4_value_kind values;
    uint64_t seed;
} moe4_case_spec;

const moe4_variant *moe4_spec_variant(const moe4_case_spec *spec);
int64_t moe4_spec_dim(const moe4_case_spec *spec, moe4_dim dim);

/* Whether an operator has ids among its inputs, and so a use for `routes`. */
bool moe4_op_takes_routes(moe4_op op);

/* Whether a size is one of the operator's or of its layer. */
bool moe4_op_takes_dim(moe4_op op, moe4_dim dim);

/* The spec's sizes, with 0 for those not in use. Fails, by name, for one past its limits. */
moe4_status moe4_spec_dims(const moe4_case_spec *spec, int64_t dims[MOE4_DIM_COUNT]);

/* One line without spaces that names the fields in use, such as
 * "forward/w4a16/nvfp4+nvfp4/silu/T5,k2,E4,H64,I32/uniform/ordinary/seed1". */
enum { MOE4_SPEC_NAME_SIZE = 256 };
void moe4_spec_name(const moe4_case_spec *spec, char name[MOE4_SPEC_NAME_SIZE]);

/* An object with the generator's version and the fields in use; NULL if memory runs out. */
json_t *moe4_spec_to_json(const moe4_case_spec *spec);
moe4_status moe4_spec_from_json(const json_t *object, moe4_case_spec *spec);

/* The layers of well-known models, in NVFP4. The default comes first. */
typedef struct moe4_shape {
    const char *name;    /* "gemma4", "qwen3" */
    moe4_case_spec spec; /* a forward call of no tokens */
} moe4_shape;

extern const moe4_shape moe4_shapes[];
extern const int moe4_shape_count;

moe4_status moe4_find_shape(const char *name, const moe4_shape **shape);

#endif
