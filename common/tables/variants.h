/* What a layer can be made of. Tests, goldens, the fuzzer and the benchmark walk these tables. */
#ifndef MOE4_TABLES_VARIANTS_H
#define MOE4_TABLES_VARIANTS_H

#include "common/moe4.h"

enum {
    MOE4_FORMAT_COUNT = MOE4_FORMAT_BF16 + 1,
    MOE4_ACTIVATION_COUNT = MOE4_ACTIVATION_GELU_TANH + 1,
    MOE4_SCHEDULE_COUNT = MOE4_SCHEDULE_PREFILL + 1,
    MOE4_PROFILE_COUNT = MOE4_PROFILE_SM80 + 1,
    MOE4_STAGE_COUNT = MOE4_STAGE_D + 1
};

typedef struct moe4_format_row {
    const char *name;  /* "nvfp4", "bf16" */
    int weight_bits;   /* of one stored weight */
    int scale_columns; /* that share a scale byte; 0: no scales */
    /* Operands are the weights divided by this power of two, and alpha is the global scale times
     * it, in f32: 128 for NVFP4, 1 for bf16. */
    float alpha_factor;
} moe4_format_row;

/* One step of a tensor core. */
typedef struct moe4_profile_row {
    const char *name; /* "sm90" */
    int products;
    int kept_bits; /* fraction bits kept below the largest exponent */
    int lowest_exponent;
} moe4_profile_row;

typedef enum moe4_input_rule { MOE4_INPUT_BF16 } moe4_input_rule;
typedef enum moe4_sum_rule { MOE4_SUM_CHAIN } moe4_sum_rule;
typedef enum moe4_scale_rule { MOE4_SCALE_AFTER_SUM } moe4_scale_rule;
typedef enum moe4_round_rule { MOE4_ROUND_BF16 } moe4_round_rule;

enum { MOE4_SUM_RULE_COUNT = MOE4_SUM_CHAIN + 1 };

typedef struct moe4_projection_recipe {
    moe4_input_rule input;
    moe4_sum_rule sum;
    moe4_scale_rule scale;
    moe4_round_rule round;
} moe4_projection_recipe;

/* A recipe fixes the bits, for ever: new arithmetic gets a new name. */
typedef struct moe4_recipe {
    const char *name;
    moe4_projection_recipe gate_up;
    moe4_projection_recipe down;
} moe4_recipe;

typedef struct moe4_variant {
    const char *name;
    const moe4_recipe *recipe;
    moe4_schedule schedule; /* of a call that asks for MOE4_SCHEDULE_AUTO */
} moe4_variant;

extern const moe4_format_row moe4_formats[MOE4_FORMAT_COUNT];
extern const moe4_profile_row moe4_profiles[MOE4_PROFILE_COUNT];
extern const char *const moe4_activation_names[MOE4_ACTIVATION_COUNT]; /* "silu", "gelu_tanh" */
extern const char *const moe4_schedule_names[MOE4_SCHEDULE_COUNT];     /* "auto", "decode"... */
extern const moe4_variant moe4_variants[];                             /* the default first */
extern const int moe4_variant_count;

/* An unknown name fails with a message that lists the known ones. */
moe4_status moe4_find_format(const char *name, moe4_format *format);
moe4_status moe4_find_profile(const char *name, moe4_profile *profile);
moe4_status moe4_find_activation(const char *name, moe4_activation *activation);
moe4_status moe4_find_schedule(const char *name, moe4_schedule *schedule);
moe4_status moe4_find_variant(const char *name, const moe4_variant **variant);

#endif
