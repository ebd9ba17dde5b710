/* A seeded case as plain data: the same spec gives the same bytes on every machine. */
#ifndef MOE4_GOLDEN_CASES_SPEC_H
#define MOE4_GOLDEN_CASES_SPEC_H

#include "common/core/block.h"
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

/* The input scales of the recipes that quantize their inputs. */
typedef enum moe4_input_scale_kind {
    MOE4_INPUT_SCALES_EQUAL,    /* as calibration gives them, and one for gate and up */
    MOE4_INPUT_SCALES_DISTINCT, /* the same, but gate has its own */
    MOE4_INPUT_SCALES_POWERS,   /* of two, so that codes and block scales tie */
    MOE4_INPUT_SCALES_SATURATING,
    MOE4_INPUT_SCALES_VANISHING, /* block scales are subnormal or 0 */
    MOE4_INPUT_SCALES_COMMON,    /* as calibration gives them, and one for all experts */
    MOE4_INPUT_SCALE_KIND_COUNT
} moe4_input_scale_kind;

/* What shares a scale in an FP8 bank. */
typedef enum moe4_fp8_scale_kind {
    MOE4_FP8_BLOCKS, /* squares of the group's size */
    MOE4_FP8_E8M0_BLOCKS,
    MOE4_FP8_GROUPS, /* of one row */
    MOE4_FP8_ROWS,
    MOE4_FP8_TENSOR,
    MOE4_FP8_SCALE_KIND_COUNT
} moe4_fp8_scale_kind;

typedef enum moe4_gate_kind {
    MOE4_GATE_LIKE_UP,
    MOE4_GATE_OWN_FORMAT,
    MOE4_GATE_NONE,
    MOE4_GATE_KIND_COUNT
} moe4_gate_kind;

typedef enum moe4_router_kind {
    MOE4_ROUTER_SOFTMAX,             /* OLMoE */
    MOE4_ROUTER_SOFTMAX_NORMALIZED,  /* Mixtral, Qwen */
    MOE4_ROUTER_TOP_SOFTMAX,         /* gpt-oss, Granite */
    MOE4_ROUTER_SIGMOID,             /* Llama 4 */
    MOE4_ROUTER_SIGMOID_BIASED,      /* GLM, Nemotron */
    MOE4_ROUTER_SIGMOID_GROUPED,     /* DeepSeek */
    MOE4_ROUTER_RMS_SOFTMAX,         /* Gemma 4 */
    MOE4_ROUTER_SQRT_SOFTPLUS,       /* DeepSeek V4 */
    MOE4_ROUTER_TOKEN_TABLE,         /* its first layers */
    MOE4_ROUTER_SOFTMAX_BIASED,      /* ERNIE */
    MOE4_ROUTER_SOFTMAX_BEST_GROUPS, /* DeepSeek V2 */
    MOE4_ROUTER_SOFTMAX_CAPPED,
    MOE4_ROUTER_SIGMOID_LOGIT_BIASED, /* with a cap, and an epsilon that shows */
    MOE4_ROUTER_KIND_COUNT
} moe4_router_kind;

typedef enum moe4_shared_kind {
    MOE4_SHARED_NONE,
    MOE4_SHARED_PLAIN,
    MOE4_SHARED_GATED,
    MOE4_SHARED_ALIKE, /* these two are as wide as the routed experts, and the others wider */
    MOE4_SHARED_ALIKE_GATED,
    MOE4_SHARED_KIND_COUNT
} moe4_shared_kind;

extern const char *const moe4_route_kind_names[MOE4_ROUTE_KIND_COUNT];
extern const char *const moe4_value_kind_names[MOE4_VALUE_KIND_COUNT];
extern const char *const moe4_input_scale_kind_names[MOE4_INPUT_SCALE_KIND_COUNT];
extern const char *const moe4_fp8_scale_kind_names[MOE4_FP8_SCALE_KIND_COUNT];
extern const char *const moe4_router_kind_names[MOE4_ROUTER_KIND_COUNT];
extern const char *const moe4_shared_kind_names[MOE4_SHARED_KIND_COUNT];

/* An unknown name fails with a message that lists the known ones. */
moe4_status moe4_find_route_kind(const char *name, moe4_route_kind *kind);
moe4_status moe4_find_value_kind(const char *name, moe4_value_kind *kind);
moe4_status moe4_find_fp8_scale_kind(const char *name, moe4_fp8_scale_kind *kind);
moe4_status moe4_find_input_scaling(const char *name, moe4_input_scaling *scaling);

/* What the cases give a bank that chooses its scales. */
enum { MOE4_GROUP_SIZE_COUNT = 3, MOE4_SCALE_DTYPE_COUNT = MOE4_F32 + 1 };
extern const int32_t moe4_group_sizes[MOE4_GROUP_SIZE_COUNT];
extern const char *const moe4_scale_dtype_names[MOE4_SCALE_DTYPE_COUNT]; /* "bf16"... */

typedef struct moe4_dim_row {
    const char *name; /* "top_k" */
    char letter;
} moe4_dim_row;

extern const moe4_dim_row moe4_dim_rows[MOE4_DIM_COUNT];

enum { MOE4_EVERY_NORM = (1 << MOE4_NORM_COUNT) - 1 };

/* The router has a row for each id up to the layer's last, and more if top_k or its groups need
 * them. The shared expert has the routed ones' formats. */
typedef struct moe4_block_spec {
    moe4_router_kind router;
    moe4_shared_kind shared;
    /* The format of the router, the shared expert's gate and the latent projections. Beside an f32
     * router the others are bf16. */
    moe4_format format;
    bool latent; /* x and y are then wider than `hidden` */
    /* The bit 1 << moe4_block_norm of each; the latent ones count only with `latent`. The seed
     * decides whether a norm has scales, and on which side. */
    unsigned norms;
} moe4_block_spec;

/* Zero is the default of all but the sizes. Every operator takes every kind, and ignores the fields
 * that it has no use for. */
typedef struct moe4_case_spec {
    moe4_op op;
    const moe4_variant *variant; /* NULL: the default */
    moe4_format gate_up_format;
    moe4_format down_format; /* also the format of a linear */
    moe4_gate_kind gate;
    moe4_format gate_format; /* with MOE4_GATE_OWN_FORMAT */
    /* These two are for affine and FP8 banks. 0: 64, but 128 with E4M3 inputs. */
    int32_t group_size;
    moe4_dtype scale_dtype;
    moe4_fp8_scale_kind fp8_scales;
    bool mixes_fp8_scales; /* only up has those: the seed chooses gate's and down's */
    /* These two are for the recipes with E4M3 inputs: gate's and up's, and down's. */
    moe4_input_scaling input_scaling;
    moe4_input_scaling down_scaling;
    moe4_input_scale_kind input_scales;
    moe4_activation activation;
    moe4_constants constants;
    bool bias;
    bool strided; /* the same weights, at odd addresses and with gaps between rows */
    bool weights_scale_input;
    /* Inputs that no seed changes: value i of a row is (i mod 31) / 16 - 0.9375, and route i goes
     * to expert i with the weight 0.125. */
    bool fixture;
    moe4_block_spec block;
    double settings[MOE4_SETTING_COUNT]; /* a 0 that the operator refuses stands for its first */
    uint32_t optional_inputs;            /* the bit 1 << position of each that is given */
    int32_t experts;
    int32_t first_expert;
    int64_t hidden;
    int64_t intermediate;
    int64_t tokens;
    int64_t first_token; /* a token's data depends on its number, never on `tokens` */
    int32_t top_k;
    moe4_route_kind routes; /* also of offsets and permutations: the last two kinds are unsound */
    moe4_value_kind values;
    uint64_t seed;
} moe4_case_spec;

static inline bool moe4_variant_has_e4m3_inputs(const moe4_variant *variant) {
    return moe4_traits_of(&variant->recipe->gate_up).has_segments;
}

const moe4_variant *moe4_spec_variant(const moe4_case_spec *spec);

/* Also sets the format that a recipe with E4M3 inputs takes, with f32 scales. */
void moe4_spec_set_variant(moe4_case_spec *spec, const moe4_variant *variant);

/* With constants that ordinary values pass, where the activation has none of its own. */
void moe4_spec_set_activation(moe4_case_spec *spec, moe4_activation activation);

/* Whether the case's layer has such a recipe. */
bool moe4_spec_has_e4m3_inputs(const moe4_case_spec *spec);
bool moe4_spec_reads_input_scales(const moe4_case_spec *spec);

moe4_format moe4_spec_format(const moe4_case_spec *spec, moe4_projection projection);
int32_t moe4_spec_group_size(const moe4_case_spec *spec);
bool moe4_spec_has_format(const moe4_case_spec *spec, moe4_format format);

/* Whether any bank takes the spec's group size and dtype of scales. */
bool moe4_spec_chooses_scales(const moe4_case_spec *spec);

/* Whether the operator has the setting, and if that is an option, the spec turns it on. */
static inline bool moe4_spec_uses_setting(const moe4_case_spec *spec, moe4_setting setting) {
    const moe4_setting_rule *rule = &moe4_operators[spec->op]->settings[setting];
    return rule->name && !(rule->is_option && spec->settings[setting] == 0);
}

int64_t moe4_spec_dim(const moe4_case_spec *spec, moe4_dim dim);
void moe4_spec_set_dim(moe4_case_spec *spec, moe4_dim dim, int64_t size);

/* The operator's rule for a size, narrowed by the spec's settings, formats and experts. */
moe4_size_rule moe4_spec_limits(const moe4_case_spec *spec, moe4_dim dim);

/* Raises each size to the next that its rule allows, or lowers it to the most. */
void moe4_spec_fit(moe4_case_spec *spec);

/* The spec with the default in each field that it does not use, and 1 for such experts and top_k.
 */
moe4_case_spec moe4_spec_settled(const moe4_case_spec *spec);

/* The spec's sizes, with 0 for those not in use. Fails, by name, for one past its limits. */
moe4_status moe4_spec_dims(const moe4_case_spec *spec, int64_t dims[MOE4_DIM_COUNT]);

bool moe4_op_has_input(moe4_op op, moe4_meaning meaning);

/* Whether an operator has ids, offsets or a permutation among its inputs, and so uses `routes`. */
bool moe4_op_takes_routes(moe4_op op);

/* Whether a size is one of the operator's or of its layer, and can vary. */
bool moe4_op_takes_dim(moe4_op op, moe4_dim dim);

static inline bool moe4_op_takes(moe4_op op, moe4_layer_kind kind) {
    return moe4_operators[op]->takes_layer && moe4_operators[op]->layer_kind == kind;
}

static inline bool moe4_op_is_step(moe4_op op) {
    return op == MOE4_OP_STEP_BF16 || op == MOE4_OP_STEP_F16 || op == MOE4_OP_STEP_E4M3;
}

/* Whether some tokens of a call can be run alone, and must give their part of every output. */
bool moe4_op_separates_tokens(moe4_op op);

/* -1 if the operator has no operand of that name. */
int moe4_operand_position(moe4_op op, const char *name);

/* Has the bit 1 << position for each optional input. */
uint32_t moe4_op_optional_inputs(moe4_op op);

/* One line without spaces that names the fields in use, such as
 * "forward/w4a16/nvfp4+nvfp4/silu/T5,k2,E4,H64,I32/uniform/ordinary/seed1". */
enum { MOE4_SPEC_NAME_SIZE = 448 };
void moe4_spec_name(const moe4_case_spec *spec, char name[MOE4_SPEC_NAME_SIZE]);

/* Adds "bf16" for a dtype, or else such as "bits4", to a name. */
void moe4_append_setting(char name[MOE4_SPEC_NAME_SIZE], moe4_op op, moe4_setting setting,
                         double value);
void moe4_append_to_name(char name[MOE4_SPEC_NAME_SIZE], const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* An object with the generator's version and the fields in use; NULL if memory runs out. */
json_t *moe4_spec_to_json(const moe4_case_spec *spec);
moe4_status moe4_spec_from_json(const json_t *object, moe4_case_spec *spec);

/* The layers of well-known models, in NVFP4. The default comes first. */
typedef struct moe4_shape {
    const char *name;    /* "gemma4", "qwen3", "fixture" */
    moe4_case_spec spec; /* a forward call of no tokens */
} moe4_shape;

extern const moe4_shape moe4_shapes[];
extern const int moe4_shape_count;

moe4_status moe4_find_shape(const char *name, const moe4_shape **shape);

#endif
