/* What a layer can be made of. Tests, goldens, the fuzzer and the benchmark walk these tables. */
#ifndef MOE4_TABLES_VARIANTS_H
#define MOE4_TABLES_VARIANTS_H

#include "common/numeric/activation.h"
#include "common/tables/formats.h"
#include "common/tables/rules.h"

enum {
    MOE4_ACTIVATION_COUNT = MOE4_ACTIVATION_SOFT_CAPPED_SILU + 1,
    MOE4_OPERATOR_ACTIVATION_COUNT = MOE4_ACTIVATION_CLAMPED_SWIGLU + 1, /* those on buffers */
    MOE4_SCHEDULE_COUNT = MOE4_SCHEDULE_PREFILL + 1,
    MOE4_PROFILE_COUNT = MOE4_PROFILE_SM80 + 1,
    MOE4_SCALING_COUNT = MOE4_SCALING_STATIC + 1,
    MOE4_STAGE_COUNT = MOE4_STAGE_DOWN_INPUT + 1,
    MOE4_COMMON_STAGE_COUNT = MOE4_STAGE_D + 1 /* those that every recipe has */
};

/* One accumulation step of a tensor core: c + a[0] * b[0] + ..., as cpu/step.c defines it. */
typedef struct moe4_step_row {
    int products;
    int kept_bits;   /* of each term, below the largest exponent */
    int result_bits; /* of the sum's fraction */
    int lowest_exponent;
} moe4_step_row;

typedef struct moe4_profile_row {
    const char *name;     /* "sm90" */
    moe4_step_row step16; /* for bf16 and f16 operands */
    moe4_step_row step8;  /* for E4M3 ones */
} moe4_profile_row;

/* A recipe fixes the bits, for ever: new arithmetic gets a new name. */
typedef struct moe4_recipe {
    const char *name;
    moe4_projection_recipe gate_up;
    moe4_projection_recipe down;
    const moe4_format_row *only_format; /* NULL: it takes any */
} moe4_recipe;

typedef struct moe4_peer moe4_peer;

typedef struct moe4_variant {
    const char *name;
    const moe4_recipe *recipe;
    moe4_schedule schedule; /* of a call that asks for MOE4_SCHEDULE_AUTO */
    bool fuses_quantizer;   /* the GPU gates and quantizes h in one kernel */
    const char *alias;      /* another name, or NULL */
    const moe4_peer *peer;  /* NULL, unless it is another project's kernel */
} moe4_variant;

#define MOE4_DEFAULT_ACTIVATION_LIMIT 7.0f

/* Whether it quantizes its inputs, and so has the three stages that hold them. */
static inline bool moe4_variant_quantizes_inputs(const moe4_variant *variant) {
    return moe4_traits_of(&variant->recipe->gate_up).quantizes_input ||
           moe4_traits_of(&variant->recipe->down).quantizes_input;
}

static inline bool moe4_variant_takes_format(const moe4_variant *variant, moe4_format format) {
    const moe4_format_row *only = variant->recipe->only_format;
    return !only || only == &moe4_formats[format];
}

extern const moe4_profile_row moe4_profiles[MOE4_PROFILE_COUNT];
extern const char *const moe4_activation_names[MOE4_ACTIVATION_COUNT]; /* "silu", "gelu_tanh" */
extern const char *const moe4_schedule_names[MOE4_SCHEDULE_COUNT];     /* "auto", "decode"... */
extern const char *const moe4_input_scaling_names[MOE4_SCALING_COUNT]; /* "group"... */
extern const moe4_variant moe4_variants[];                             /* the default first */
extern const int moe4_variant_count;
extern const moe4_variant moe4_f32_router_variant;

/* An unknown name fails with a message that lists the known ones. */
moe4_status moe4_find_profile(const char *name, moe4_profile *profile);
moe4_status moe4_find_activation(const char *name, moe4_activation *activation);
moe4_status moe4_find_schedule(const char *name, moe4_schedule *schedule);
/* Finds one of moe4_variants. NULL names the default. */
moe4_status moe4_find_variant(const char *name, const moe4_variant **variant);

#endif
