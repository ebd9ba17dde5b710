/* An IN file: the tokens of one call and their routes. */
#ifndef MOE4_TOOLS_INPUT_H
#define MOE4_TOOLS_INPUT_H

#include "common/checkpoint/safetensors.h"

/* Aligned host copies, in the types of moe4_forward_args. */
typedef struct moe4_input {
    int64_t tokens;
    int64_t hidden;
    int32_t top_k;
    uint16_t *x;    /* bf16 [T, H] */
    int32_t *ids;   /* [T, k]; an id that int32 cannot hold is saturated, so it stays skipped */
    float *weights; /* [T, k] */
} moe4_input;

/* `hidden` is the layer's H, which x must have. After a failure `input` is zeroed. */
moe4_status moe4_input_read(const char *path, int64_t hidden, moe4_input *input);

/* The same for a file that is open. */
moe4_status moe4_input_convert(const moe4_safetensors *file, int64_t hidden, moe4_input *input);

/* Harmless on a zeroed input. */
void moe4_input_free(moe4_input *input);

#endif
