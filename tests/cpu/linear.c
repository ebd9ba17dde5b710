/* The operators that take no routes. */
#include "common/numeric/bf16.h"
#include "tests/common/core/fixture.h"
#include "tests/cpu/naive.h"

#include <math.h>

enum { WIDTH = 96, MOST_ROWS = 96, COUNT = 3 };

static const moe4_case_spec one_expert = {.experts = 1,
                                          .hidden = WIDTH,
                                          .intermediate = MOST_ROWS,
                                          .tokens = COUNT,
                                          .top_k = 1,
                                          .routes = MOE4_ROUTES_ONE_EXPERT};

static void destroy_layer(void *layer) {
    moe4_layer_destroy(layer);
}

static const moe4_layer *first_rows(const moe4_bank *of, int64_t rows) {
    moe4_bank bank = *of;
    moe4_layer *layer = NULL;
    bank.rows = rows;
    CHECK_OK(moe4_linear_create(test_cpu(), &bank, &layer));
    test_defer(destroy_layer, layer);
    return layer;
}

static moe4_status run(moe4_op op, const moe4_layer *layer, const moe4_case *c, void *out) {
    moe4_call call = {.op = op,
                      .layer = layer,
                      .dims = {[MOE4_DIM_TOKENS] = COUNT, [MOE4_DIM_TOP_K] = 1},
                      .tensors = {[MOE4_LAYER_X] = c->inputs[MOE4_LAYER_X]}};
    call.tensors[op == MOE4_OP_MLP ? MOE4_LAYER_D : MOE4_LAYER_Y] = out;
    return moe4_dispatch(test_cpu(), &call);
}

static void check_linear(const moe4_case *c, int64_t rows) {
    const moe4_layer *layer = first_rows(c->desc.up, rows);
    const uint16_t *x = c->inputs[MOE4_LAYER_X];
    float *wide = test_alloc((size_t)(COUNT * rows) * sizeof *wide);
    uint16_t *narrow = test_alloc((size_t)(COUNT * rows) * sizeof *narrow);
    CHECK_OK(run(MOE4_OP_LINEAR_F32, layer, c, wide));
    if (rows % 16 == 0)
        CHECK_OK(run(MOE4_OP_LINEAR, layer, c, narrow));
    for (int64_t i = 0; i < COUNT * rows; i++) {
        float expected = naive_linear(MOE4_PROFILE_SM90, &layer->banks[MOE4_DOWN], i % rows,
                                      x + i / rows * WIDTH);
        CHECK_EQUAL(moe4_f32_bits(wide[i]),
                    isnan(expected) ? MOE4_F32_NAN : moe4_f32_bits(expected));
        CHECK(rows % 16 || narrow[i] == moe4_f32_to_bf16(expected));
    }
}

TEST_ROWS(linear, is_one_chain_for_any_rows, MOE4_FORMAT_COUNT, cpu_format_name) {
    const int64_t rows[] = {1, 15, 17, 80, 83};
    for (size_t i = 0; i < MOE4_COUNT_OF(rows); i++) {
        moe4_case_spec spec = one_expert;
        spec.bias = i % 2;
        spec.seed = i;
        const moe4_case *c = cpu_case_in(spec, (moe4_format[]){0, (moe4_format)row, 0});
        ((uint16_t *)c->inputs[MOE4_LAYER_X])[WIDTH] = i % 2 ? 0xffc1 : 0x7f80;
        check_linear(c, rows[i]);
    }
}

TEST(linear, is_close_to_float64) {
    const moe4_case *c = cpu_case(one_expert);
    const moe4_layer *layer = first_rows(c->desc.up, MOST_ROWS);
    const void *x = c->inputs[MOE4_LAYER_X];
    uint16_t y[COUNT * MOST_ROWS];
    double exact[COUNT * MOST_ROWS];
    double again[COUNT * MOST_ROWS];
    CHECK_OK(run(MOE4_OP_LINEAR, layer, c, y));
    CHECK_OK(moe4_reference_dense(layer, COUNT, x, exact));
    CHECK(cpu_relative_error(y, exact, COUNT * MOST_ROWS) < 0x1p-8);
    CHECK_OK(moe4_reference_wide(layer, &(moe4_forward_args){.tokens = COUNT},
                                 cpu_widened(x, COUNT * WIDTH), again));
    CHECK_BYTES(again, exact, sizeof exact);
    CHECK_OK(moe4_reference_dense(layer, 0, NULL, NULL));
    REFUSED(moe4_reference_dense(layer, COUNT, x, NULL), "y is NULL");
}

TEST_ROWS(mlp, is_the_d_of_its_one_expert, moe4_variant_count, cpu_variant_name) {
    moe4_case *c = cpu_variant_case(one_expert, cpu_variant_name(row));
    const moe4_layer *layer = cpu_layer(test_cpu(), c);
    moe4_forward_args routed = cpu_forward(test_cpu(), c);
    uint16_t d[COUNT * WIDTH];
    CHECK_OK(run(MOE4_OP_MLP, layer, c, d));
    CHECK_BYTES(d, routed.taps[MOE4_STAGE_D], sizeof d);

    double exact[3][COUNT * WIDTH];
    double *stages[MOE4_STAGE_COUNT] = {[MOE4_STAGE_D] = exact[0]};
    CHECK_OK(moe4_reference_forward(layer, &routed, stages, exact[2]));
    CHECK_OK(moe4_reference_dense(layer, COUNT, routed.x, exact[1]));
    CHECK_BYTES(exact[1], exact[0], sizeof exact[0]);
}

TEST(linear, and_experts_refuse_each_others_operators) {
    const moe4_case *c = cpu_case(one_expert);
    float y[COUNT * WIDTH];
    REFUSED(run(MOE4_OP_LINEAR, first_rows(c->desc.up, 17), c, y), "rows is 17");
    REFUSED(run(MOE4_OP_LINEAR, cpu_layer(test_cpu(), c), c, y), "layer holds experts");
    REFUSED(run(MOE4_OP_MLP, first_rows(c->desc.up, 16), c, y), "layer holds one matrix");
    REFUSED(run(MOE4_OP_FORWARD, first_rows(c->desc.up, 16), c, y), "layer holds one matrix");
}
