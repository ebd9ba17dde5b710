#include "gpu/plan.h"

#include "common/base/check.h"
#include "common/base/parallel.h"
#include "gpu/gpu.h"
#include "gpu/pack.h"
#include "kernels/decode/token_down.h"
#include "kernels/formats/segment_packing.h"

#include <string.h>

enum {
    AUTO_DECODE_ROUTES = 64,
    LARGE_MATRIX_WEIGHTS = 1 << 22,
    LEAST_PREFILL_ROUTES = 112, /* up to here, 4-bit weights have the deepest pipeline anyway */
    BUCKET_CTA_ROUTES = 2048,
    MAX_BUCKET_CTAS = 128,
    MAX_HISTOGRAM_COUNTS = 1 << 17
};

/* The combinations of rules that the experts' kernels compute. Any other recipe is for the oracle
 * alone. */
static const moe4_projection_recipe computed[] = {
    {MOE4_INPUT_BF16, MOE4_SUM_CHAIN, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16},
    {MOE4_INPUT_NVFP4, MOE4_SUM_CHAIN, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16},
    {MOE4_INPUT_NVFP4, MOE4_SUM_CHAIN, MOE4_SCALE_AFTER_ROUNDING, MOE4_ROUND_BF16},
    {MOE4_INPUT_BF16, MOE4_SUM_LANES_2, MOE4_SCALE_IN_WEIGHTS, MOE4_ROUND_NONE},
    {MOE4_INPUT_NVFP4, MOE4_SUM_LANES_16, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16},
    {MOE4_INPUT_E4M3, MOE4_SUM_PROMOTED, MOE4_SCALE_AFTER_SUM, MOE4_ROUND_BF16},
};

static moe4_status check_computed(const moe4_recipe *recipe, const moe4_projection_recipe *rules) {
    for (size_t i = 0; i < sizeof computed / sizeof *computed; i++)
        if (memcmp(rules, &computed[i], sizeof *rules) == 0)
            return MOE4_OK;
    moe4_rule_traits names = moe4_traits_of(rules);
    return MOE4_FAIL(
        MOE4_ERROR_UNSUPPORTED,
        "recipe %s is for the CPU alone: no GPU kernel has input %s, sum %s, scale %s and round %s",
        recipe->name, names.input_name, names.sum_name, names.scale_name, names.round_name);
}

moe4_status moe4_check_gpu_computes(const moe4_recipe *recipe) {
    MOE4_TRY(check_computed(recipe, &recipe->gate_up));
    return check_computed(recipe, &recipe->down);
}

static int64_t route_count(const int64_t *dims) {
    return dims[MOE4_DIM_TOKENS] * dims[MOE4_DIM_TOP_K];
}

static bool has_ids(const moe4_call *call) {
    return call->op == MOE4_OP_FORWARD || call->op == MOE4_OP_EXPERTS;
}

/* A large expert's mainloop is so long that a deep pipeline counts for more than a quick start. */
static bool has_large_experts(const moe4_call *call) {
    return has_ids(call) && call->layer->hidden * call->layer->intermediate >= LARGE_MATRIX_WEIGHTS;
}

/* With few routes an expert, one chunk of 8 nearly always holds them all. */
static bool has_few_routes_each(const int64_t *dims) {
    return dims[MOE4_DIM_TOKENS] <= 8 || route_count(dims) <= 4 * dims[MOE4_DIM_EXPERTS];
}

/* Whether the stream kernels suit the call. Without ids all the chunks read the same weights at the
 * same time, so L2 serves all but one. */
static bool can_stream(const moe4_call *call) {
    if (!has_ids(call))
        return route_count(call->dims) <= AUTO_DECODE_ROUTES;
    return route_count(call->dims) <= MOE4_UNBUCKETED_ROUTES && has_few_routes_each(call->dims);
}

_Static_assert(MOE4_WIDTH_MULTIPLE % MOE4_SECTOR_COLUMNS == 0, "rows are whole sectors");

/* Prefill counts a tensor's sectors in 32 bits, which reach 128 GiB. */
static bool has_countable_sectors(const moe4_call *call) {
    int64_t hidden = call->layer->hidden, intermediate = call->layer->intermediate;
    int64_t widest = hidden > intermediate ? hidden : intermediate;
    return route_count(call->dims) * (widest / MOE4_SECTOR_COLUMNS) <= INT64_C(1) << 32;
}

moe4_status moe4_check_call_size(const moe4_call *call) {
    if (!moe4_promotes(call->layer) || has_countable_sectors(call))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                     "tokens: h or d would take over 128 GiB, which is the limit of recipe %s",
                     call->layer->variant->recipe->name);
}

/* Decode beats prefill only while it saves the bucketing kernel. Promoted sums have no decode
 * kernels but the stream ones. */
static bool takes_prefill(const moe4_call *call, bool streamable) {
    if (moe4_is_portable(call->layer->device) || call->op == MOE4_OP_LINEAR_F32 ||
        !has_countable_sectors(call))
        return false;
    if (moe4_promotes(call->layer) && route_count(call->dims) > MOE4_UNBUCKETED_ROUTES)
        return true;
    if (call->schedule != MOE4_SCHEDULE_AUTO)
        return call->schedule == MOE4_SCHEDULE_PREFILL;
    return !streamable && (route_count(call->dims) > AUTO_DECODE_ROUTES || has_large_experts(call));
}

static const moe4_kernel *chain_kernel(const moe4_call *call, const moe4_launch_plan *plan,
                                       bool few, moe4_projection projection) {
    moe4_codec codec = moe4_projection_codec(call->layer, projection);
    if (moe4_is_portable(call->layer->device))
        return &moe4_portable_gemms[codec][few ? MOE4_PORTABLE_8 : MOE4_PORTABLE_32];
    if (plan->streams)
        return moe4_gemm_kernel_of(codec, projection == MOE4_DOWN ? MOE4_STREAM_SECOND
                                                                  : MOE4_STREAM_FIRST);
    return moe4_gemm_kernel_of(codec, plan->prefill ? MOE4_PREFILL
                                      : few         ? MOE4_DECODE_8
                                                    : MOE4_DECODE_32);
}

/* Without ids all chunks read the same weights, so smaller ones cost little and fill more SMs. */
static int64_t dense_chunk_routes(const moe4_call *call) {
    const moe4_layer *layer = call->layer;
    int64_t rows = layer->is_linear ? layer->hidden : (1 + layer->has_gate) * layer->intermediate;
    int64_t tiles = route_count(call->dims) * moe4_divide_up(rows, 2L * MOE4_PANEL_ROWS);
    int64_t granules =
        moe4_divide_up(tiles, (int64_t)moe4_as_gpu(layer->device)->sm_count * MOE4_PREFILL_GRANULE);
    return granules * MOE4_PREFILL_GRANULE;
}

/* A chunk has room for more routes than the mean, but not many more: shared memory that the largest
 * chunk leaves deepens prefill's pipeline. A large expert costs more to read and decode a second
 * time, and so gets more room. */
static int64_t wanted_chunk_routes(const moe4_call *call, int64_t mean) {
    if (!has_ids(call))
        return dense_chunk_routes(call);
    int64_t room = has_large_experts(call) ? 5 * mean / 2 : 3 * mean / 2;
    int64_t wanted = moe4_divide_up(room, MOE4_PREFILL_GRANULE) * MOE4_PREFILL_GRANULE;
    return wanted < LEAST_PREFILL_ROUTES ? LEAST_PREFILL_ROUTES : wanted;
}

/* A lone token's down runs the combine too if its weights fit the SMs, with one CTA on each. */
static void fuse_combine(const moe4_call *call, moe4_launch_plan *plan) {
    const moe4_layer *layer = call->layer;
    if (call->op != MOE4_OP_FORWARD || call->dims[MOE4_DIM_TOKENS] != 1 || !plan->streams ||
        call->tensors[MOE4_LAYER_D] || moe4_layer_recipe(layer, MOE4_DOWN)->sum != MOE4_SUM_CHAIN)
        return;
    moe4_packed down = moe4_packed_sizes((moe4_pack_source){layer, {MOE4_DOWN, MOE4_DOWN}});
    const moe4_kernel *kernel = moe4_gemm_kernel_of(down.codec, MOE4_TOKEN_DOWN);
    int64_t routes = route_count(call->dims);
    int32_t tiles = 1;
    while (tiles * MOE4_TILE_ROWS * moe4_as_gpu(layer->device)->sm_count < down.rows)
        tiles *= 2;
    if (routes > kernel->chunk_routes || tiles > MOE4_PANEL_TILES ||
        moe4_token_down_bytes(&down, tiles, (int32_t)routes) > kernel->smem_bytes)
        return;
    plan->kernels[MOE4_DOWN] = kernel;
    plan->combined_tiles = tiles;
}

moe4_launch_plan moe4_plan_call(const moe4_call *call) {
    int64_t routes = route_count(call->dims), mean = routes / call->dims[MOE4_DIM_EXPERTS];
    int64_t chunk_routes = wanted_chunk_routes(call, mean);
    bool streamable = can_stream(call), few = streamable || has_few_routes_each(call->dims);
    moe4_launch_plan plan = {.prefill = takes_prefill(call, streamable)};
    plan.streams = !plan.prefill && !moe4_is_portable(call->layer->device) &&
                   (streamable || moe4_promotes(call->layer));
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        if (!moe4_layer_has(call->layer, p))
            continue;
        switch (moe4_layer_recipe(call->layer, p)->sum) {
        case MOE4_SUM_CHAIN:
        case MOE4_SUM_PROMOTED:
            plan.kernels[p] = chain_kernel(call, &plan, few, p);
            plan.bucketed = plan.prefill || (has_ids(call) && routes > MOE4_UNBUCKETED_ROUTES);
            chunk_routes = moe4_min(chunk_routes, plan.kernels[p]->chunk_routes);
            break;
        case MOE4_SUM_LANES_2:
            plan.kernels[p] = &moe4_lanes2_kernel;
            break;
        case MOE4_SUM_LANES_16:
            plan.kernels[p] = &moe4_lanes16_kernel;
            break;
        case MOE4_SUM_WARPS:
        case MOE4_SUM_FP4_UNIT:     /* only the oracle has these */
        case MOE4_SUM_SPLIT_CHAINS: /* only a router has it: see f32_router.c */
            break;
        }
    }
    plan.chunk_routes = (int32_t)chunk_routes;
    plan.chunk_granule = plan.prefill ? MOE4_PREFILL_GRANULE : MOE4_DECODE_GRANULE;
    plan.weights_read_once = mean < chunk_routes;
    plan.most_experts_used = mean >= 2;
    fuse_combine(call, &plan);
    return plan;
}

bool moe4_fuses_up_and_down(const moe4_layer *layer, const moe4_launch_plan *plan) {
    const moe4_packed *gemms = ((const moe4_gpu_weights *)layer->packed)->gemms;
    return plan->prefill && moe4_takes_tensor_cores(layer, MOE4_UP) &&
           plan->kernels[MOE4_UP] == plan->kernels[MOE4_DOWN] &&
           gemms[MOE4_UP].unit_bytes == gemms[MOE4_DOWN].unit_bytes;
}

static bool are_packed_alike(const moe4_packed *a, const moe4_packed *b) {
    return a->codec == b->codec && a->unit_bytes == b->unit_bytes && a->rows == b->rows &&
           a->columns == b->columns && !a->biases == !b->biases;
}

static bool have_one_gating(const moe4_gating *a, const moe4_gating *b) {
    return a->activation == b->activation && a->slope == b->slope && a->limit == b->limit &&
           a->up_limit == b->up_limit && a->late_limit == b->late_limit && a->offset == b->offset &&
           a->inverse == b->inverse && a->up_inverse == b->up_inverse;
}

/* The kernels take one recipe, one shape and one activation, and the shared expert's own weights,
 * alphas and biases. It has no input scales there, nor an x of its own. */
bool moe4_gpu_runs_as_route(const moe4_layer *layer, const moe4_layer *shared) {
    const moe4_gpu_weights *ours = layer->packed, *its = shared->packed;
    if (layer->variant->recipe != shared->variant->recipe || layer->has_gate != shared->has_gate ||
        !have_one_gating(&layer->gating, &shared->gating) || layer->weights_scale_input ||
        layer->experts == MOE4_MAX_EXPERTS || ours->first != MOE4_UP || its->first != MOE4_UP)
        return false;
    for (moe4_projection p = MOE4_UP; p < MOE4_PROJECTION_COUNT; p++)
        if (!moe4_takes_tensor_cores(layer, p) || moe4_layer_uses_input_scales(layer, p) ||
            (moe4_promotes(layer) &&
             layer->banks[p].input_scaling != shared->banks[p].input_scaling) ||
            !are_packed_alike(&ours->gemms[p], &its->gemms[p]))
            return false;
    return true;
}

moe4_call moe4_with_shared_route(const moe4_call *call) {
    moe4_call widened = *call;
    widened.dims[MOE4_DIM_TOP_K] += call->shared_expert != NULL;
    widened.dims[MOE4_DIM_EXPERTS] += call->shared_expert != NULL;
    return widened;
}

moe4_scratch moe4_scratch_of(const moe4_layer *layer) {
    const moe4_gpu_weights *weights = layer->packed;
    if (layer->is_linear)
        return (moe4_scratch){0};
    bool d_is_f32 = !moe4_layer_traits(layer, MOE4_DOWN).rounds_result;
    size_t h = (size_t)layer->intermediate * sizeof(uint16_t);
    bool promotes = moe4_promotes(layer);
    return (moe4_scratch){
        .x_segments = promotes ? (size_t)weights->gemms[MOE4_UP].units : 0,
        .h_segments = promotes ? (size_t)weights->gemms[MOE4_DOWN].units : 0,
        .x_by_route = moe4_quantizes_x_by_route(layer),
        .g = weights->first == MOE4_GATE ? h : 0,
        .h = h,
        .d = (size_t)layer->hidden * (d_is_f32 ? sizeof(float) : sizeof(uint16_t)),
    };
}

int32_t moe4_max_chunks(const int64_t *dims, int32_t chunk_routes) {
    int64_t routes = route_count(dims), used_experts = moe4_min(routes, dims[MOE4_DIM_EXPERTS]);
    /* An expert's first route opens a chunk, and so does each chunk_routes more. */
    return (int32_t)(used_experts + (routes - used_experts) / chunk_routes);
}

int32_t moe4_bucket_ctas(const int64_t *dims) {
    if (route_count(dims) <= MOE4_BUCKET_BATCH_ROUTES)
        return 1;
    int64_t most = moe4_min(MAX_BUCKET_CTAS, MAX_HISTOGRAM_COUNTS / dims[MOE4_DIM_EXPERTS]);
    return (int32_t)moe4_min(moe4_divide_up(route_count(dims), BUCKET_CTA_ROUTES), most);
}

moe4_workspace_layout moe4_lay_out_scratch(const int64_t *dims, moe4_scratch scratch) {
    size_t routes = (size_t)route_count(dims);
    moe4_workspace_layout layout = {0};
    if (routes == 0)
        return layout;
    size_t histogram_counts = (size_t)moe4_bucket_ctas(dims) * (size_t)dims[MOE4_DIM_EXPERTS];
    layout.counters = moe4_reserve(&layout.bytes, sizeof(moe4_counters));
    layout.histograms = moe4_reserve(&layout.bytes, histogram_counts * sizeof(int32_t));
    layout.chunks = moe4_reserve(&layout.bytes, (size_t)moe4_max_chunks(dims, MOE4_DECODE_GRANULE) *
                                                    sizeof(moe4_chunk));
    layout.order = moe4_reserve(&layout.bytes, routes * sizeof(int32_t));
    layout.g = moe4_reserve(&layout.bytes, routes * scratch.g);
    layout.h = moe4_reserve(&layout.bytes, routes * scratch.h);
    layout.d = moe4_reserve(&layout.bytes, routes * scratch.d);
    size_t x_segments =
        (scratch.x_by_route ? routes : (size_t)dims[MOE4_DIM_TOKENS]) * scratch.x_segments;
    layout.x_codes = moe4_reserve(&layout.bytes, x_segments * MOE4_SEGMENT_COLUMNS);
    layout.x_scales = moe4_reserve(&layout.bytes, x_segments * sizeof(float));
    layout.h_codes =
        moe4_reserve(&layout.bytes, routes * scratch.h_segments * MOE4_SEGMENT_COLUMNS);
    layout.h_scales = moe4_reserve(&layout.bytes, routes * scratch.h_segments * sizeof(float));
    layout.bytes += MOE4_WORKSPACE_ALIGNMENT;
    return layout;
}

moe4_workspace_layout moe4_lay_out_workspace(const moe4_call *call) {
    return moe4_lay_out_scratch(call->dims, moe4_scratch_of(call->layer));
}
