#include "fuzz/sample.h"

#include <assert.h>
#include <pthread.h>

enum { MAX_CALLS = 256 };

static moe4_sample_call calls[MAX_CALLS];
static int call_count;

/* Tails of rows and of columns, and ids that the layer lacks. */
static const moe4_case_spec ragged = {.group_size = 32,
                                      .experts = 3,
                                      .hidden = 80,
                                      .intermediate = 48,
                                      .tokens = 3,
                                      .top_k = 2,
                                      .routes = MOE4_ROUTES_SKIPPED};

static void add(moe4_case_spec spec, moe4_schedule schedule, bool taps) {
    assert(call_count < MAX_CALLS);
    spec.seed = (uint64_t)call_count;
    moe4_spec_fit(&spec);
    calls[call_count++] = (moe4_sample_call){{.spec = spec, .schedule = schedule}, taps};
}

/* Adds a call for each GEMM kernel of the format's codec, which the schedule and the routes choose.
 * An affine codec serves three widths with one kind of scales, so the widths take turns at those.
 */
static void add_format(moe4_format format) {
    static const struct {
        int32_t tokens, top_k;
        moe4_schedule schedule;
    } batches[] = {{3, 2, MOE4_SCHEDULE_DECODE},
                   {8, 21, MOE4_SCHEDULE_DECODE},
                   {36, 2, MOE4_SCHEDULE_DECODE},
                   {12, 2, MOE4_SCHEDULE_PREFILL},
                   {1, 5, MOE4_SCHEDULE_DECODE}};
    moe4_case_spec spec = ragged;
    spec.gate_up_format = spec.down_format = format;
    spec.scale_dtype = (moe4_dtype)(format % MOE4_SCALE_DTYPE_COUNT);
    spec.experts = 2;
    for (size_t i = 0; i < sizeof batches / sizeof *batches; i++) {
        int turn = (int)i + call_count / 5;
        spec.tokens = batches[i].tokens;
        spec.top_k = batches[i].top_k;
        moe4_spec_set_activation(&spec, (moe4_activation)(turn % MOE4_ACTIVATION_COUNT));
        spec.gate = spec.activation == MOE4_ACTIVATION_RELU2 ? MOE4_GATE_NONE : MOE4_GATE_LIKE_UP;
        spec.bias = turn % 3 == 0;
        spec.fp8_scales = (moe4_fp8_scale_kind)(turn % MOE4_FP8_SCALE_KIND_COUNT);
        add(spec, batches[i].schedule, turn % 2 && spec.tokens > 1);
    }
}

/* What the kernels do only on larger calls. */
static void add_loops(void) {
    moe4_case_spec long_chain = ragged, many_routes = ragged, chunks = ragged;
    moe4_case_spec tiled_h = ragged, several_turns = ragged, cluster = ragged;
    long_chain.op = chunks.op = MOE4_OP_LINEAR; /* a single launch */
    long_chain.intermediate = 2064;             /* every ring of shared memory wraps */
    add(long_chain, MOE4_SCHEDULE_DECODE, false);
    add(long_chain, MOE4_SCHEDULE_PREFILL, false);
    chunks.tokens = 300;
    add(chunks, MOE4_SCHEDULE_PREFILL, false);
    tiled_h.hidden = 64; /* so d is discarded too */
    tiled_h.intermediate = 192;
    tiled_h.tokens = tiled_h.experts = 100; /* a CTA gathers for one job and not for the next */
    tiled_h.routes = MOE4_ROUTES_UNIFORM;
    add(tiled_h, MOE4_SCHEDULE_PREFILL, false);
    /* More units than a stream kernel's ring holds, and more tiles than it has warps. */
    several_turns.hidden = 1552;
    several_turns.intermediate = 16;
    several_turns.experts = 100;
    several_turns.tokens = 16;
    several_turns.routes = MOE4_ROUTES_UNIFORM;
    add(several_turns, MOE4_SCHEDULE_DECODE, false);
    cluster.op = MOE4_OP_ROUTE;
    cluster.block.format = MOE4_FORMAT_BF16;
    cluster.experts = 40;
    add(cluster, MOE4_SCHEDULE_AUTO, false);
    many_routes.hidden = many_routes.intermediate = 16;
    many_routes.tokens = 2100; /* several CTAs sort them */
    add(many_routes, MOE4_SCHEDULE_DECODE, false);
}

/* Each input scaling in the kernels for a few routes and in prefill, on two segments. Then rows so
 * long that the rings of shared memory wrap, and more routes than a chunk has. */
static void add_e4m3_variant(moe4_case_spec plain) {
    for (int turn = 0; turn < 2 * MOE4_SCALING_COUNT; turn++) {
        moe4_case_spec spec = plain;
        spec.hidden = spec.intermediate = 144;
        spec.input_scaling = spec.down_scaling = (moe4_input_scaling)(turn / 2);
        spec.fp8_scales = (moe4_fp8_scale_kind)(turn % MOE4_FP8_SCALE_KIND_COUNT);
        spec.gate = turn % 3 == 2 ? MOE4_GATE_NONE : MOE4_GATE_LIKE_UP;
        spec.bias = turn % 3 == 1;
        if (spec.gate != MOE4_GATE_NONE)
            moe4_spec_set_activation(&spec,
                                     (moe4_activation)(MOE4_ACTIVATION_COUNT - 1 - turn / 2));
        spec.weights_scale_input = turn == 3 || turn == 4;
        add(spec, turn % 2 ? MOE4_SCHEDULE_PREFILL : MOE4_SCHEDULE_DECODE, turn % 3 == 0);
    }
    moe4_case_spec long_rows = plain, chunks = plain;
    long_rows.hidden = 2080;
    add(long_rows, MOE4_SCHEDULE_DECODE, false);
    add(long_rows, MOE4_SCHEDULE_PREFILL, false);
    chunks.tokens = 150;
    chunks.routes = MOE4_ROUTES_ONE_EXPERT;
    add(chunks, MOE4_SCHEDULE_DECODE, false);
}

static void add_variants(void) {
    for (int variant = 1; variant < moe4_variant_count; variant++) {
        moe4_case_spec spec = ragged;
        moe4_spec_set_variant(&spec, &moe4_variants[variant]);
        if (moe4_spec_has_e4m3_inputs(&spec)) {
            add_e4m3_variant(spec);
            continue;
        }
        spec.input_scales = variant % 2 ? MOE4_INPUT_SCALES_DISTINCT : MOE4_INPUT_SCALES_EQUAL;
        spec.weights_scale_input = variant % 3 == 0;
        add(spec, MOE4_SCHEDULE_DECODE, variant % 4 < 2);
    }
}

/* Each dtype, and without a layer each schedule, gets a call: it may have a kernel of its own. */
static void add_operator(moe4_op op) {
    const moe4_operator *row = moe4_operators[op];
    const moe4_setting_rule *dtypes = &row->settings[MOE4_SETTING_DTYPE];
    moe4_case_spec spec = ragged;
    spec.op = op;
    spec.optional_inputs = moe4_op_optional_inputs(op);
    spec.block = (moe4_block_spec){MOE4_ROUTER_RMS_SOFTMAX, MOE4_SHARED_GATED, MOE4_FORMAT_BF16,
                                   .latent = true};
    for (int i = 0; i < (dtypes->name ? dtypes->count : 1); i++) {
        spec.settings[MOE4_SETTING_DTYPE] = dtypes->values[i];
        spec.routes = i % 2 ? MOE4_ROUTES_UNIFORM : MOE4_ROUTES_SKIPPED;
        add(spec, row->has_schedules ? MOE4_SCHEDULE_DECODE : MOE4_SCHEDULE_AUTO,
            !row->takes_layer);
        spec.routes = i % 2 ? MOE4_ROUTES_SKIPPED : MOE4_ROUTES_UNIFORM;
        if (row->has_schedules && !row->takes_layer)
            add(spec, MOE4_SCHEDULE_PREFILL, true);
    }
}

/* Prefill's two warpgroups take a panel each, and then share the tiles of an odd last one. A tap
 * decides how h is stored. */
static void add_shared_panels(void) {
    moe4_case_spec spec = ragged;
    spec.intermediate = 192;
    spec.tokens = 60;
    spec.routes = MOE4_ROUTES_UNIFORM;
    add(spec, MOE4_SCHEDULE_PREFILL, false);
    add(spec, MOE4_SCHEDULE_PREFILL, true);
}

/* Runs both of the f32 router's kernels, over more segments than a round has. */
static void add_f32_router(void) {
    moe4_case_spec spec = ragged;
    spec.op = MOE4_OP_ROUTE;
    spec.block.format = MOE4_FORMAT_F32;
    spec.hidden = 1072;
    spec.tokens = 11;
    add(spec, MOE4_SCHEDULE_PREFILL, true);
    spec.hidden = 8336;
    add(spec, MOE4_SCHEDULE_DECODE, true);
}

/* Runs each kernel for a bf16 router, over more columns than its pipeline holds. On an H100 the
 * tokens choose the middle two. */
static void add_linears(void) {
    static const struct {
        int32_t tokens, hidden;
        moe4_schedule schedule;
    } batches[] = {{9, 1872, MOE4_SCHEDULE_DECODE},
                   {130, 2128, MOE4_SCHEDULE_AUTO},
                   {290, 1104, MOE4_SCHEDULE_AUTO},
                   {70, 592, MOE4_SCHEDULE_PREFILL}};
    moe4_case_spec spec = ragged;
    spec.op = MOE4_OP_ROUTE;
    spec.block = (moe4_block_spec){MOE4_ROUTER_SIGMOID_GROUPED, .format = MOE4_FORMAT_BF16};
    spec.first_expert = 197;
    for (size_t i = 0; i < sizeof batches / sizeof *batches; i++) {
        spec.tokens = batches[i].tokens;
        spec.hidden = batches[i].hidden;
        add(spec, batches[i].schedule, true);
    }
}

/* A shared expert as one more route in each schedule, and one in bf16 beside the router. */
static void add_shared_routes(void) {
    moe4_case_spec spec = ragged;
    spec.op = MOE4_OP_BLOCK;
    spec.block = (moe4_block_spec){.shared = MOE4_SHARED_ALIKE_GATED, .format = MOE4_FORMAT_BF16};
    spec.bias = true;
    add(spec, MOE4_SCHEDULE_DECODE, false);
    add(spec, MOE4_SCHEDULE_PREFILL, false);
    spec.block.shared = MOE4_SHARED_GATED;
    spec.gate_up_format = spec.down_format = MOE4_FORMAT_BF16;
    add(spec, MOE4_SCHEDULE_AUTO, false);
    spec.tokens = 1;
    add(spec, MOE4_SCHEDULE_AUTO, false);
}

/* The table of tokens, in each of the router's kernels and with ids that it lacks, and each norm.
 */
static void add_table_and_norms(void) {
    moe4_case_spec spec = ragged;
    spec.op = MOE4_OP_ROUTE;
    spec.values = MOE4_VALUES_SPECIALS;
    spec.block = (moe4_block_spec){MOE4_ROUTER_TOKEN_TABLE, .format = MOE4_FORMAT_BF16};
    for (spec.tokens = 8; spec.tokens <= 16; spec.tokens += 8)
        add(spec, MOE4_SCHEDULE_AUTO, false);
    spec = ragged;
    spec.op = MOE4_OP_BLOCK;
    spec.first_expert = 2;
    spec.block = (moe4_block_spec){MOE4_ROUTER_SIGMOID_LOGIT_BIASED, MOE4_SHARED_PLAIN,
                                   MOE4_FORMAT_BF16, .latent = true, .norms = MOE4_EVERY_NORM};
    add(spec, MOE4_SCHEDULE_AUTO, false);
}

static void list_calls(void) {
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++)
        add_format((moe4_format)format);
    add_loops();
    add_variants();
    for (moe4_op op = MOE4_OP_FORWARD + 1; op < MOE4_OP_COUNT; op++)
        add_operator(op);
    add_shared_panels();
    add_f32_router();
    add_linears();
    add_shared_routes();
    add_table_and_norms();
}

const moe4_sample_call *moe4_fuzz_sample(int index) {
    static pthread_once_t listed = PTHREAD_ONCE_INIT;
    (void)pthread_once(&listed, list_calls);
    return index < call_count ? &calls[index] : NULL;
}
