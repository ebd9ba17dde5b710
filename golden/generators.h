/* The parts of the case generator. The bytes that they make are pinned by the goldens. */
#ifndef MOE4_GOLDEN_GENERATORS_H
#define MOE4_GOLDEN_GENERATORS_H

#include "golden/case.h"
#include "golden/numbers.h"

/* Below this many bytes, starting threads costs more than it saves. */
enum { MOE4_PARALLEL_BYTES = 1 << 20 };

/* The key of everything that a seed draws for one purpose, such as a tensor's name. */
static inline uint64_t moe4_purpose_key(const moe4_case_spec *spec, const char *purpose) {
    uint64_t key = moe4_random_at(spec->seed, MOE4_GENERATOR_VERSION);
    for (; *purpose; purpose++)
        key = moe4_random_at(key, (uint8_t)*purpose);
    return key;
}

/* ---- Inputs, one token at a time ---- */

/* `hidden` values: a token's x, or the d of one of its routes. */
void moe4_generate_activations(const moe4_case_spec *spec, int64_t token, int32_t slot,
                               uint16_t *values);

/* `top_k` of each. */
void moe4_generate_routes(const moe4_case_spec *spec, int64_t token, int32_t *ids,
                          uint32_t *weight_bits);

/* Any other operand. Those named a, b and c are a tile of the tensor-core step. */
void moe4_generate_elements(const moe4_case_spec *spec, const moe4_operand *operand, int64_t token,
                            size_t count, void *elements);

/* ---- Weights ---- */

typedef struct moe4_weight_row {
    const moe4_case_spec *spec;
    moe4_projection projection;
    uint64_t key;  /* of this projection of this expert */
    uint32_t part; /* the expert's number plus a seeded offset, which gives it its part in a kind */
    int64_t row;
    int64_t rows;
    int64_t columns;
} moe4_weight_row;

/* In every format an ordinary operand is about 4, so that one choice of alpha serves them all. */
void moe4_generate_nvfp4_row(const moe4_weight_row *row, uint8_t *codes, uint8_t *scales);
void moe4_generate_bf16_row(const moe4_weight_row *row, uint8_t *weights);

/* The bf16 of E2M1 `code` times finite E4M3 `scale`, over 128. */
uint16_t moe4_coded_operand(unsigned code, unsigned scale);

/* Under MOE4_VALUES_EVERY_GATE, how many columns of x count through the values. */
int64_t moe4_counting_columns(const moe4_case_spec *spec);

/* Under MOE4_VALUES_ZERO_TIMES_HUGE, in each four columns. */
enum { MOE4_ZERO_WEIGHT_COLUMN = 1, MOE4_ZERO_INPUT_COLUMN = 3 };

/* Fills the case's `banks` and `desc`. */
moe4_status moe4_generate_layer(const moe4_case_spec *spec, moe4_case *c);
void moe4_case_banks_free(moe4_case_banks *banks);

#endif
