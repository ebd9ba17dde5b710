/* The widths, groups and input scalings that a config's schemes have, at any depth. Which scheme a
 * module has is left to its tensors, since the config says that in Python's regular expressions. */
#ifndef MOE4_CHECKPOINT_STATED_SCHEMES_H
#define MOE4_CHECKPOINT_STATED_SCHEMES_H

#include "common/moe4.h"

#include <jansson.h>
#include <stdbool.h>

enum { MOE4_WHOLE = INT32_MAX, MOE4_MAX_STATED_BLOCKS = 16 };

/* The weights that share a scale. Either side may be MOE4_WHOLE. */
typedef struct moe4_stated_block {
    int32_t rows, columns;
} moe4_stated_block;

/* Which schemes of integers have a property. Both bits are set if only some have it. */
enum { MOE4_ALL = 1, MOE4_NONE = 2 };

/* A scheme of integers. One that is nested in another inherits what it does not state. */
typedef struct moe4_integer_scheme {
    int32_t bits;
    bool symmetric, asymmetric; /* neither, if the config does not say */
    bool reordered;
} moe4_integer_scheme;

/* The weights that a scheme of E4M3 activations goes with. The first three are FP8. */
typedef enum moe4_weight_kind {
    MOE4_WEIGHTS_BY_TENSOR,
    MOE4_WEIGHTS_BY_ROW,
    MOE4_WEIGHTS_BY_BLOCK,
    MOE4_WEIGHTS_MXFP4,
    MOE4_WEIGHT_KINDS
} moe4_weight_kind;

/* Starts zeroed. */
typedef struct moe4_stated {
    moe4_stated_block blocks[MOE4_MAX_STATED_BLOCKS];
    int count;
    bool by_tensor;  /* a matrix may have one scale */
    unsigned widths; /* the bit 1 << n for integers of n bits */
    struct {
        int symmetric, asymmetric, reordered;
    } of_width[9];
    unsigned scalings[MOE4_WEIGHT_KINDS]; /* the bit 1 << s for each moe4_input_scaling s */
} moe4_stated;

/* Overrides `integers` with what one object of the settings states. False if that is nothing. */
bool moe4_read_integer_scheme(const json_t *scheme, moe4_integer_scheme *integers);

/* Adds what that object states, without those in it. `integers` may be NULL. */
moe4_status moe4_state_scheme(const json_t *scheme, const moe4_integer_scheme *integers,
                              moe4_stated *stated);

/* Whether the settings under this key surely concern no module of a MoE block. */
bool moe4_is_outside_blocks(const char *key, const json_t *settings);

#endif
