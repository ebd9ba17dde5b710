/* The parts of the case generator. The bytes that they make are pinned by the goldens. */
#ifndef MOE4_GOLDEN_CASES_GENERATORS_H
#define MOE4_GOLDEN_CASES_GENERATORS_H

#include "golden/cases/case.h"
#include "golden/cases/numbers.h"

/* The key of everything that a seed draws for one purpose, such as a tensor's name. */
static inline uint64_t moe4_purpose_key(const moe4_case_spec *spec, const char *purpose) {
    uint64_t key = moe4_random_at(spec->seed, MOE4_GENERATOR_VERSION);
    for (; *purpose; purpose++)
        key = moe4_random_at(key, (uint8_t)*purpose);
    return key;
}

/* Every spec here is a settled one. */

/* ---- Inputs ---- */

/* The whole of the operand at a position of the spec's operator, from its meaning. */
void moe4_generate_input(const moe4_case_spec *spec, int position,
                         const moe4_resolved_operand *operand, void *out);

/* A row of a tensor of values. */
typedef struct moe4_value_row {
    const moe4_case_spec *spec;
    uint64_t key;    /* of the tensor */
    uint64_t number; /* of the row in it */
    int64_t columns;
    bool is_x; /* it meets weights, which may bring it back into range */
} moe4_value_row;

void moe4_generate_activations(const moe4_value_row *at, uint16_t *values);

/* Writes one token's `top_k` ids and weights. */
void moe4_generate_routes(const moe4_case_spec *spec, int64_t token, int32_t *ids,
                          uint32_t *weight_bits);

/* One for each token. Under the kinds with NaN, some are outside the vocabulary. */
void moe4_generate_token_ids(const moe4_case_spec *spec, int64_t vocabulary, int32_t *ids);

/* Each writes `count` values. Sound offsets begin with 0 and end with the number of tokens. */
void moe4_generate_offsets(const moe4_case_spec *spec, int64_t count, int32_t *offsets);
void moe4_generate_permutation(const moe4_case_spec *spec, int64_t count, int32_t *indices);

/* Fills an operand of the tensor-core step c + a * b, in which `role` is 'a', 'b' or 'c'. */
void moe4_generate_elements(moe4_value_kind kind, char role, moe4_dtype dtype, moe4_stream *stream,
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
void moe4_generate_f32_row(const moe4_weight_row *row, uint8_t *weights);

void moe4_generate_mxfp4_row(const moe4_weight_row *row, uint8_t *codes, uint8_t *scales);

/* Changes such a row as little as it takes for all its codes to fold into E4M3. */
void moe4_make_row_foldable(const moe4_weight_row *row, uint8_t *codes, uint8_t *scales);

void moe4_generate_affine_row(const moe4_weight_row *at, int bits, uint8_t *codes, uint8_t *scales,
                              uint8_t *offsets);

/* For a bank of E4M3 codes. Of the rows that share their scales, the last decides them. */
void moe4_generate_e4m3_row(const moe4_weight_row *row, const moe4_bank *bank, uint8_t *codes,
                            uint8_t *scales);

moe4_stream moe4_row_stream(const moe4_weight_row *row);

/* Under MOE4_VALUES_SCALES, whether the row only passes on x, to show the weights of down. */
static inline bool moe4_row_passes_x(const moe4_weight_row *row) {
    return row->part % 2 && row->projection != MOE4_DOWN;
}

enum { MOE4_UNIT_SCALE = 0x70 /* 128, which makes a code of 1 an operand of 1 */ };

/* The bf16 of E2M1 `code` times finite E4M3 `scale`, over 128. */
uint16_t moe4_coded_operand(unsigned code, unsigned scale);

/* Under MOE4_VALUES_EVERY_GATE, how many of x's `columns` count through the values. */
int64_t moe4_counting_columns(const moe4_case_spec *spec, int64_t columns);

/* Which of each four columns hold zeros under MOE4_VALUES_ZERO_TIMES_HUGE. */
enum { MOE4_ZERO_WEIGHT_COLUMN = 1, MOE4_ZERO_INPUT_COLUMN = 3 };

typedef struct moe4_bank_plan {
    const char *purpose;
    moe4_projection projection; /* whose part it plays in the kind of values */
    moe4_format format;
    int64_t rows;
    int64_t columns;
    int64_t distinct_rows; /* the rows repeat after so many; 0: never */
} moe4_bank_plan;

moe4_status moe4_generate_bank(const moe4_case_spec *spec, moe4_bank_plan plan, moe4_arena *arena,
                               const moe4_bank **made);

/* Fills the case's `desc`, from its arena. */
moe4_status moe4_generate_layer(const moe4_case_spec *spec, moe4_case *c);

#endif
