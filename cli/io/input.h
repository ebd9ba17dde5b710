/* An IN file: the tokens of one call, and perhaps their routes. It is a safetensors file, a .npz,
 * or a .npy of x alone. */
#ifndef MOE4_CLI_IO_INPUT_H
#define MOE4_CLI_IO_INPUT_H

#include "checkpoint/io/safetensors.h"
#include "cli/support/text.h"

/* Aligned host copies, in the types of moe4_forward_args. */
typedef struct moe4_input {
    int64_t tokens;
    int64_t hidden;
    int leading_rank; /* x's shape without H: [], [T] or [B, S] */
    int64_t leading[2];
    int32_t top_k;      /* 0 without routes */
    uint16_t *x;        /* bf16 [T, H] */
    uint16_t *router_x; /* like x; NULL if there is none, or if there are routes */
    int32_t *ids;       /* [T, k]; NULL without routes. One past int32 saturates, so is skipped */
    float *weights;     /* [T, k]; NULL without routes */
    float *shared_weights;    /* [T], of a shared expert that the routes had fused in; or NULL */
    int32_t *token_ids;       /* [T]; NULL if the file has none that fit */
    moe4_text token_ids_note; /* the file's name if it has, and else why not */
} moe4_input;

/* x must have the width `hidden`, or with routes `routed_hidden`, which is another behind a latent
 * projection; 0 allows any. After a failure `input` is zeroed. */
moe4_status moe4_input_read(const char *path, int64_t hidden, int64_t routed_hidden,
                            moe4_input *input);

/* The same for a file's bytes. `name` stands for it in messages. */
moe4_status moe4_input_parse(const char *name, const void *data, size_t bytes, int64_t hidden,
                             int64_t routed_hidden, moe4_input *input);

/* Fails unless the input has the token ids that a router with this vocabulary needs. Only this
 * complains of them, since other layers ignore the tensor. */
moe4_status moe4_input_require_token_ids(const moe4_input *input, int64_t vocabulary);

/* Harmless on a zeroed input. */
void moe4_input_free(moe4_input *input);

#endif
