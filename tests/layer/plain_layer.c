#include "tests/layer/plain_layer.h"

#include "common/numeric/bf16.h"

void fill_expert(plain_bank *bank, int expert, uint8_t code_pair, uint8_t scale) {
    size_t weights = (size_t)(bank->bank.rows * bank->bank.columns);
    memset(bank->codes[expert], code_pair, weights / 2);
    memset(bank->scales[expert], scale, weights / 16);
}

static void make_bank(plain_bank *made, int32_t experts, int64_t rows, int64_t columns,
                      float global) {
    made->bank = (moe4_bank){.size = sizeof made->bank,
                             .format = MOE4_FORMAT_NVFP4,
                             .experts = experts,
                             .rows = rows,
                             .columns = columns,
                             .weights = (const void *const *)made->codes,
                             .scales = (const void *const *)made->scales,
                             .global_scales = made->globals};
    for (int expert = 0; expert < experts; expert++) {
        made->codes[expert] = test_alloc((size_t)(rows * columns / 2));
        made->scales[expert] = test_alloc((size_t)(rows * columns / 16));
        made->globals[expert] = global;
        fill_expert(made, expert, 0x22, 0x38);
    }
}

plain_layer *make_plain_layer(int32_t experts, int64_t hidden, int64_t intermediate) {
    plain_layer *made = test_alloc(sizeof *made);
    make_bank(&made->gate, experts, intermediate, hidden, 0.5F);
    make_bank(&made->up, experts, intermediate, hidden, 0.5F);
    make_bank(&made->down, experts, hidden, intermediate, 0x1p-16F);
    made->desc = (moe4_layer_desc){.size = sizeof made->desc,
                                   .gate = &made->gate.bank,
                                   .up = &made->up.bank,
                                   .down = &made->down.bank};
    return made;
}

plain_layer *base_layer(void) {
    return make_plain_layer(2, BASE_WIDTH, BASE_WIDTH);
}

uint16_t *repeated(float value, int64_t count) {
    uint16_t *values = test_alloc((size_t)count * sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = moe4_f32_to_bf16(value);
    return values;
}

void check_rows(const uint16_t *rows, int64_t count, int64_t width, const float *expected) {
    for (int64_t i = 0; i < count * width; i++)
        CHECK_THAT(rows[i] == moe4_f32_to_bf16(expected[i / width]),
                   "row %d, column %d is %g (0x%04x), not %g", (int)(i / width), (int)(i % width),
                   moe4_bf16_to_f32(rows[i]), rows[i], expected[i / width]);
}

void check_ones(target on, const moe4_layer_desc *desc, int64_t tokens, const int32_t *ids,
                const float *expected) {
    const moe4_layer *layer = build_layer(on.device, desc);
    float *weights = test_alloc((size_t)tokens * sizeof *weights);
    for (int64_t token = 0; token < tokens; token++)
        weights[token] = 1;
    batch in = {tokens, 1, repeated(1, tokens * layer->hidden), ids, weights};
    moe4_forward_args args = prepare_call(on, layer, in);
    check_rows(forward(layer, &args), tokens, layer->hidden, expected);
}

void check_one_token(target on, const moe4_layer_desc *desc, int32_t id, float expected) {
    check_ones(on, desc, 1, &id, &expected);
}
