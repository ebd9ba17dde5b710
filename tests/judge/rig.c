#include "tests/judge/rig.h"

#include "common/numeric/bf16.h"
#include "golden/cases/random.h"
#include "tests/cpu/support.h"
#include "tests/layer/harness.h"

#include <math.h>

/* Near enough to a unit Gaussian. */
static float draw_normal(moe4_stream *stream) {
    int sum = 0;
    for (int i = 0; i < 3; i++)
        sum += moe4_draw_between(stream, -1000, 1000);
    return (float)sum / 1000;
}

static void fill_bank(rig_bank *b, int32_t experts, moe4_projection projection,
                      moe4_stream *stream) {
    int64_t columns = projection == MOE4_DOWN ? RIG_INTERMEDIATE : RIG_HIDDEN;
    b->bank = (moe4_bank){.size = sizeof b->bank,
                          .experts = experts,
                          .rows = RIG_HIDDEN + RIG_INTERMEDIATE - columns,
                          .columns = columns,
                          .weights = b->code_entries,
                          .scales = b->scale_entries,
                          .global_scales = b->global_scales,
                          .input_scales = b->input_scales};
    for (int32_t e = 0; e < experts; e++) {
        for (size_t i = 0; i < sizeof b->codes[e]; i++)
            b->codes[e][i] = (uint8_t)moe4_draw(stream);
        for (size_t i = 0; i < sizeof b->scales[e]; i++)
            b->scales[e][i] = (uint8_t)moe4_draw_between(stream, 0x68, 0x78); /* 64 to 256 */
        b->code_entries[e] = b->codes[e];
        b->scale_entries[e] = b->scales[e];
        b->global_scales[e] =
            (float)moe4_draw_between(stream, 70, 140) / 44000 / sqrtf((float)columns);
        b->input_scales[e] = (projection == MOE4_DOWN ? 0.02f : 0.002f) * (1 + 0.17f * (float)e);
    }
}

static moe4_layer_desc experts_of(rig_bank *banks, int32_t experts, moe4_stream *stream) {
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        fill_bank(&banks[p], experts, p, stream);
    return (moe4_layer_desc){.size = sizeof(moe4_layer_desc),
                             .gate = &banks[MOE4_GATE].bank,
                             .up = &banks[MOE4_UP].bank,
                             .down = &banks[MOE4_DOWN].bank};
}

rig *rig_new(void) {
    rig *r = test_alloc(sizeof *r);
    moe4_stream stream = {0};
    r->desc = experts_of(r->routed, RIG_EXPERTS, &stream);
    r->shared = experts_of(r->of_shared, 1, &stream);
    for (int e = 0; e < RIG_EXPERTS; e++)
        for (int i = 0; i < RIG_HIDDEN; i++)
            r->router_weights[e][i] = moe4_f32_to_bf16(draw_normal(&stream) / 16);
    for (int i = 0; i < RIG_VALUES; i++)
        r->x[i] = moe4_f32_to_bf16(draw_normal(&stream));
    r->router_entry = r->router_weights;
    r->logits = (moe4_bank){.size = sizeof r->logits,
                            .format = MOE4_FORMAT_BF16,
                            .experts = 1,
                            .rows = RIG_EXPERTS,
                            .columns = RIG_HIDDEN,
                            .weights = &r->router_entry};
    r->router = (moe4_router){
        .size = sizeof r->router, .logits = &r->logits, .top_k = RIG_TOP_K, .normalize = 1};
    r->desc.router = &r->router;
    return r;
}

static moe4_forward_args call_of(const rig *r, const moe4_layer *layer) {
    moe4_forward_args args = {
        .size = sizeof args, .tokens = RIG_TOKENS, .top_k = RIG_TOP_K, .x = r->x};
    CHECK_OK(moe4_layer_workspace_size(layer, RIG_TOKENS, RIG_TOP_K, &args.workspace_bytes));
    args.workspace = test_alloc(args.workspace_bytes);
    return args;
}

void rig_route(rig *r) {
    const moe4_layer *layer = build_layer(test_cpu(), &r->desc);
    moe4_forward_args args = call_of(r, layer);
    args.taps[MOE4_STAGE_IDS] = r->ids;
    args.taps[MOE4_STAGE_WEIGHTS] = r->weights;
    CHECK_OK(moe4_layer_route(layer, &args));
}

void rig_run_on_routes(rig *r) {
    const moe4_layer *layer = build_layer(test_cpu(), &r->desc);
    moe4_forward_args args = call_of(r, layer);
    uint16_t *y = test_alloc(RIG_VALUES * sizeof *y);
    args.ids = r->ids;
    args.weights = r->weights;
    args.y = y;
    CHECK_OK(moe4_layer_block(layer, &args));
    for (int i = 0; i < RIG_VALUES; i++)
        r->y[i] = moe4_bf16_to_f32(y[i]);
}

rig *rig_run(rig *r) {
    rig_route(r);
    rig_run_on_routes(r);
    return r;
}

moe4_judge_args rig_args(const rig *truth, const rig *candidate) {
    return (moe4_judge_args){.size = sizeof(moe4_judge_args),
                             .desc = &truth->desc,
                             .tokens = RIG_TOKENS,
                             .x = truth->x,
                             .y = candidate->y,
                             .y_dtype = MOE4_F32};
}

moe4_judge_args rig_args_with_routes(const rig *truth, const rig *candidate) {
    moe4_judge_args args = rig_args(truth, candidate);
    args.ids = candidate->ids;
    args.weights = candidate->weights;
    args.top_k = RIG_TOP_K;
    return args;
}

moe4_judge_args case_args(const moe4_case *c, double **y) {
    batch in = batch_of(c);
    const moe4_layer *layer = build_layer(test_cpu(), &c->desc);
    moe4_forward_args call = prepare_call(target_at(0), layer, in);
    *y = cpu_widened(forward(layer, &call), (size_t)(in.tokens * c->desc.up->columns));
    return (moe4_judge_args){.size = sizeof(moe4_judge_args),
                             .desc = &c->desc,
                             .tokens = in.tokens,
                             .x = in.x,
                             .y = *y,
                             .y_dtype = MOE4_F64,
                             .ids = in.ids,
                             .weights = in.weights,
                             .top_k = in.top_k};
}

static void destroy_judgement(void *judgement) {
    moe4_judgement_destroy(judgement);
}

moe4_judgement_info test_judge(moe4_judge_args args) {
    moe4_judgement *judgement;
    CHECK_OK(moe4_judge(test_cpu(), &args, &judgement));
    test_defer(destroy_judgement, judgement);
    moe4_judgement_info info = {.size = sizeof info};
    CHECK_OK(moe4_judgement_describe(judgement, &info));
    return info;
}

void test_check_ruling(const char *file, int line, moe4_judgement_info info, moe4_ruling ruling,
                       const char *fault) {
    if (info.ruling != ruling || strcmp(info.fault ? info.fault : "", fault ? fault : "") != 0)
        test_fail(file, line, "expected ruling %d and fault %s, but got\n%s", (int)ruling,
                  fault ? fault : "none", info.text);
    test_pass();
}
