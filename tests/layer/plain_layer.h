/* Layers simple enough to work out by hand. */
#ifndef MOE4_TESTS_LAYER_PLAIN_LAYER_H
#define MOE4_TESTS_LAYER_PLAIN_LAYER_H

#include "tests/layer/harness.h"

enum { PLAIN_MOST_EXPERTS = 3, BASE_WIDTH = 64 };

typedef struct plain_bank {
    moe4_bank bank;
    uint8_t *codes[PLAIN_MOST_EXPERTS];
    uint8_t *scales[PLAIN_MOST_EXPERTS];
    float globals[PLAIN_MOST_EXPERTS];
} plain_bank;

typedef struct plain_layer {
    moe4_layer_desc desc;
    plain_bank gate, up, down;
} plain_layer;

/* NVFP4 with SiLU. Every code and block scale is 1, and the global scales are 1/2, 1/2 and 2^-16.
 * So at BASE_WIDTH, x = 1 gives g = u = 32, h = 1024 and d = 1. */
plain_layer *make_plain_layer(int32_t experts, int64_t hidden, int64_t intermediate);

/* That, with two experts of BASE_WIDTH. */
plain_layer *base_layer(void);

void fill_expert(plain_bank *bank, int expert, uint8_t code_pair, uint8_t scale);

/* `count` times the same bf16. */
uint16_t *repeated(float value, int64_t count);

/* Row r is `width` times expected[r], bit for bit. */
void check_rows(const uint16_t *rows, int64_t count, int64_t width, const float *expected);

/* x = 1 with weight 1, and token t routed to ids[t] alone, gives rows of expected[t]. */
void check_ones(target on, const moe4_layer_desc *desc, int64_t tokens, const int32_t *ids,
                const float *expected);
void check_one_token(target on, const moe4_layer_desc *desc, int32_t id, float expected);

#endif
