/* An input from its meaning, dtype and shape, so that a new operator needs no code here. */
#include "common/base/parallel.h"
#include "golden/cases/generators.h"

#define F16 MOE4_LAYOUT_F16
#define F32 MOE4_LAYOUT_F32

/* A tensor, taken as rows of its last extent. */
typedef struct tensor {
    const moe4_case_spec *spec;
    const moe4_resolved_operand *operand;
    uint8_t *out;
    uint64_t key;
    int64_t columns;
    int64_t token_rows; /* 0 unless its first extent is the tokens */
    bool in_product;    /* the operator has a matrix */
} tensor;

/* f16 keeps the middle of the range, and gives its own ends for those of f32. */
static uint32_t to_f16(uint32_t bits) {
    uint32_t sign = bits >> 31 ? moe4_sign_bit(F16) : 0, fraction = bits & 0x7fffffu;
    int field = (int)(bits >> 23 & 0xff), exponent = field - 127;
    if (field == 0xff)
        return sign | moe4_infinity(F16) | fraction >> 13 | (fraction != 0);
    if (field == 0)
        return sign | fraction >> 13;
    if (exponent > 15)
        exponent = exponent > 120 ? exponent - 112 : 8 + exponent % 8;
    else if (exponent < -24)
        exponent = exponent < -120 ? exponent + 112 : -17 + exponent % 8;
    return sign | moe4_pack_number(F16, (int32_t)(fraction | 1u << 23), exponent - 23);
}

static void store_f32_as(moe4_dtype dtype, void *out, int64_t index, uint32_t bits) {
    if (dtype != MOE4_F32)
        bits = dtype == MOE4_F16 ? to_f16(bits) : bits >> 16;
    moe4_store_number(moe4_float_layout_of(dtype), out, index, bits);
}

/* Converts a row from bf16, in place. Kinds that need no exact values get the further bits at
 * random. */
static void restate(const tensor *t, moe4_stream *stream, uint8_t *row) {
    moe4_value_kind kind = t->spec->values;
    bool exact =
        kind == MOE4_VALUES_TIES || kind == MOE4_VALUES_CANCELLATION || kind == MOE4_VALUES_SCALES;
    for (int64_t column = t->columns - 1; column >= 0; column--) {
        uint16_t narrow;
        memcpy(&narrow, row + 2 * column, sizeof narrow);
        uint32_t magnitude = narrow & 0x7fffu, bits = (uint32_t)narrow << 16;
        if (!exact && magnitude != 0 && magnitude != moe4_infinity(MOE4_LAYOUT_BF16))
            bits |= (uint16_t)moe4_draw(stream);
        store_f32_as(t->operand->dtype, row, column, bits);
    }
}

static void fill_values(const tensor *t, uint64_t number, void *row) {
    bool is_x = moe4_operators[t->spec->op]->takes_layer || !t->token_rows ||
                moe4_op_has_input(t->spec->op, MOE4_MEANS_CODES);
    /* Only routes with equal rows can cancel in a sum over them. */
    if (t->spec->values == MOE4_VALUES_CANCELLATION && t->token_rows)
        number -= number % (uint64_t)t->token_rows;
    moe4_generate_activations(&(moe4_value_row){t->spec, t->key, number, t->columns, is_x}, row);
    moe4_stream stream = moe4_stream_at(~t->key, number);
    if (t->operand->dtype != MOE4_BF16)
        restate(t, &stream, row);
}

static void fill_ramp(const tensor *t, void *row) {
    for (int64_t column = 0; column < t->columns; column++)
        store_f32_as(t->operand->dtype, row, column,
                     moe4_pack_number(F32, (int32_t)(column % 31) - 15, -4));
}

/* Ties are among a few values, and the kind of scales masks most experts, or all, with -Inf. */
static void fill_logits(const tensor *t, uint64_t number, void *row) {
    moe4_stream stream = moe4_stream_at(t->key, number);
    bool masks = t->spec->values == MOE4_VALUES_SCALES;
    uint32_t kept = moe4_draw_below(&stream, 4);
    for (int64_t column = 0; column < t->columns; column++) {
        uint32_t bits = moe4_pack_number(F32, moe4_draw_between(&stream, -3, 3), -1);
        if (masks && moe4_draw_below(&stream, 8) >= kept)
            bits = moe4_infinity(F32) | moe4_sign_bit(F32);
        store_f32_as(t->operand->dtype, row, column, bits);
    }
}

/* One NaN in a row of the matrix hides a column of the result for all of an expert's rows. */
static void fill_factors(const tensor *t, uint64_t number, void *row) {
    moe4_stream stream = moe4_stream_at(t->key, number);
    moe4_value_kind kind = t->spec->values;
    bool is_matrix = t->operand->meaning == MOE4_MEANS_MATRIX;
    uint32_t odds = is_matrix ? 2 * (uint32_t)t->operand->shape[t->operand->rank - 2] : 4;
    if ((kind == MOE4_VALUES_SPECIALS || kind == MOE4_VALUES_ANY_BITS) &&
        !moe4_one_in(&stream, odds))
        kind = MOE4_VALUES_WIDE;
    moe4_generate_elements(kind, is_matrix ? 'a' : 'b', t->operand->dtype, &stream,
                           (size_t)t->columns, row);
}

static void fill_bytes(const tensor *t, uint64_t number, uint8_t *row, size_t bytes) {
    moe4_stream stream = moe4_stream_at(t->key, number);
    bool are_usual_scales =
        t->operand->meaning == MOE4_MEANS_SCALE_BYTES && t->spec->values == MOE4_VALUES_ORDINARY;
    for (size_t i = 0; i < bytes; i += sizeof(uint64_t)) {
        uint64_t eight = moe4_draw(&stream);
        if (are_usual_scales)
            eight = (eight & 0x3f3f3f3f3f3f3f3fu) + 0x2020202020202020u;
        memcpy(row + i, &eight, bytes - i < sizeof eight ? bytes - i : sizeof eight);
    }
}

static void fill_routes(const tensor *t, uint64_t token, void *row) {
    int32_t ids[MOE4_MAX_TOP_K];
    uint32_t weights[MOE4_MAX_TOP_K];
    moe4_generate_routes(t->spec, (int64_t)token, ids, weights);
    if (t->operand->meaning == MOE4_MEANS_IDS)
        memcpy(row, ids, (size_t)t->spec->top_k * sizeof *ids);
    else
        for (int32_t slot = 0; slot < t->spec->top_k; slot++)
            store_f32_as(t->operand->dtype, row, slot, weights[slot]);
}

static void fill_row(const void *context, int64_t index) {
    const tensor *t = context;
    uint64_t number = (uint64_t)t->spec->first_token * (uint64_t)t->token_rows + (uint64_t)index;
    size_t bytes = t->operand->bytes / (t->operand->elements / (size_t)t->columns);
    void *row = t->out + (size_t)index * bytes;
    moe4_meaning meaning = t->operand->meaning;
    moe4_value_kind kind = t->spec->values;
    bool is_activation = meaning == MOE4_MEANS_VALUES || meaning == MOE4_MEANS_LOGITS;
    if (meaning == MOE4_MEANS_IDS || meaning == MOE4_MEANS_ROUTING_WEIGHTS)
        fill_routes(t, number, row);
    else if (t->operand->dtype > MOE4_F32)
        fill_bytes(t, number, row, bytes);
    else if (t->spec->fixture && is_activation)
        fill_ramp(t, row);
    else if (t->in_product)
        fill_factors(t, number, row);
    else if (meaning == MOE4_MEANS_LOGITS &&
             (kind == MOE4_VALUES_TIES || kind == MOE4_VALUES_SCALES))
        fill_logits(t, number, row);
    else
        fill_values(t, number, row);
}

static void fill_tile(const void *context, int64_t token) {
    const tensor *t = context;
    const moe4_resolved_operand *operand = t->operand;
    moe4_stream stream = moe4_stream_at(moe4_purpose_key(t->spec, operand->name),
                                        (uint64_t)(t->spec->first_token + token));
    moe4_generate_elements(t->spec->values, operand->name[0], operand->dtype, &stream,
                           operand->token_elements, t->out + (size_t)token * operand->token_bytes);
}

void moe4_generate_input(const moe4_case_spec *spec, int position,
                         const moe4_resolved_operand *operand, void *out) {
    bool one_a_token = operand->token_elements && operand->rank == 1;
    tensor t = {.spec = spec,
                .operand = operand,
                .out = out,
                .key = moe4_purpose_key(spec, position == 0 ? "activations" : operand->name),
                .columns = one_a_token ? 1 : operand->shape[operand->rank - 1],
                .in_product = moe4_op_has_input(spec->op, MOE4_MEANS_MATRIX)};
    t.token_rows = (int64_t)operand->token_elements / t.columns;

    if (moe4_op_is_step(spec->op))
        moe4_parallel_for(0, spec->tokens, (int64_t)operand->bytes, fill_tile, &t);
    else if (operand->meaning == MOE4_MEANS_OFFSETS)
        moe4_generate_offsets(spec, (int64_t)operand->elements, out);
    else if (operand->meaning == MOE4_MEANS_PERMUTATION)
        moe4_generate_permutation(spec, (int64_t)operand->elements, out);
    else
        moe4_parallel_for(0, (int64_t)operand->elements / t.columns, (int64_t)operand->bytes,
                          fill_row, &t);
}
