/* What the tests of routing and of the block share. What is returned lasts until the test ends. */
#ifndef MOE4_TESTS_COMMON_CORE_BLOCK_SUPPORT_H
#define MOE4_TESTS_COMMON_CORE_BLOCK_SUPPORT_H

#include "common/core/block.h"
#include "golden/cases/random.h"
#include "tests/common/core/fixture.h"
#include "tests/layer/harness.h"

/* Row 0 is the CPU, and row 1 the GPU. */
moe4_device *device_at(int row);
const char *device_name(int row);
#define TEST_ON_BOTH(suite, name) TEST_ROWS(suite, name, 2, device_name)

/* From -`reach` to `reach`. */
float draw_uniform(moe4_stream *stream, float reach);
float *draw_floats(moe4_stream *stream, int64_t count, float middle, float reach);
uint16_t *draw_bf16(moe4_stream *stream, int64_t count, float reach);

enum { WIDTH = 96, LATENT = 48, ROUTED = 12, BATCH = 19, VOCABULARY = 23 };

typedef enum block_kind {
    BLOCK_SOFTMAX,     /* as in OLMoE */
    BLOCK_GATED,       /* Qwen3-Next: normalized, and a shared expert with a gate */
    BLOCK_TOP_SOFTMAX, /* gpt-oss: a bias in the logits */
    BLOCK_GROUPED,     /* DeepSeek-V3 */
    BLOCK_LATENT,      /* Nemotron */
    BLOCK_LATENT_ALONE,
    BLOCK_SCALES_INPUT,  /* Llama 4 */
    BLOCK_NORM,          /* Gemma 4 */
    BLOCK_BEST_GROUPS,   /* DeepSeek-V2's groups, with ERNIE's bias on a softmax */
    BLOCK_CAPPED,        /* Laguna's cap, Kolibri's bias and LFM2's epsilon */
    BLOCK_SOFTPLUS,      /* DeepSeek-V4, and A.X-K1's norm of the sum */
    BLOCK_TABLE,         /* DeepSeek-V4's first layers */
    BLOCK_ALL_NORMS,     /* Kimi K3's and Muse Spark's */
    BLOCK_NORMED_ROUTES, /* with no latent projections, and weights on the input */
    BLOCK_KINDS
} block_kind;

const char *block_kind_name(int kind);

/* In bf16, with random weights. */
typedef struct test_block {
    moe4_layer_desc desc, shared;
    moe4_router router;
    moe4_norm norms[MOE4_NORM_COUNT];
    moe4_stream stream;
    int32_t token_ids[BATCH];
    const uint16_t *x, *router_x; /* [BATCH, WIDTH]; the second only with a norm */
} test_block;

test_block *test_block_new(block_kind kind);
moe4_bank *test_block_bank(test_block *block, int32_t experts, int64_t rows, int64_t columns);

/* A call of moe4_layer_block on `tokens` from `first`, with y and the workspace poisoned. */
moe4_forward_args test_block_call(const test_block *block, const moe4_layer *layer, int64_t first,
                                  int64_t tokens);

/* Gives the call every tap that `op` has, and returns their sizes. */
moe4_signature test_block_tap(moe4_op op, const moe4_layer *layer, moe4_forward_args *args);

#endif
