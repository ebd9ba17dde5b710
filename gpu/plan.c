#include "gpu/plan.h"

#include "gpu/codecs.h"
#include "gpu/gpu.h"
#include "kernels/packing.h"

enum {
    NARROW_ROUTES = 16,
    NARROW_ROUTES_WITHOUT_IDS = 64, /* one expert has few blocks to spread */
    AUTO_DECODE_ROUTES = 64,
    LARGE_MATRIX_WEIGHTS = 1 << 22,
    LARGE_NARROW_ROUTES = 32,
    LARGE_PREFILL_TOKENS = 8,
    LEAST_PREFILL_ROUTES = 64,
    ONE_BLOCK_ROUTES = 4096, /* up to here, one block buckets sooner than two kernels do */
    BUCKET_BLOCK_ROUTES = 2048,
    MAX_BUCKET_BLOCKS = 128,
    MAX_HISTOGRAM_COUNTS = 1 << 17
};

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t route_count(const int64_t *dims) {
    return dims[MOE4_DIM_TOKENS] * dims[MOE4_DIM_TOP_K];
}

static bool has_ids(const moe4_call *call) {
    return call->op == MOE4_OP_FORWARD || call->op == MOE4_OP_EXPERTS;
}

/* Their chains are so long that a deep ring counts for more than a quick start. */
static bool has_large_experts(const moe4_call *call) {
    return has_ids(call) && call->layer->hidden * call->layer->intermediate >= LARGE_MATRIX_WEIGHTS;
}

/* Decode wins only while saving the bucketing kernel counts for more than prefill's deeper ring. */
static bool takes_prefill(const moe4_call *call) {
    if (moe4_is_portable(call->layer->device) || call->op == MOE4_OP_LINEAR_F32)
        return false;
    if (call->schedule != MOE4_SCHEDULE_AUTO)
        return call->schedule == MOE4_SCHEDULE_PREFILL;
    return route_count(call->dims) > AUTO_DECODE_ROUTES ||
           (has_large_experts(call) && call->dims[MOE4_DIM_TOKENS] >= LARGE_PREFILL_TOKENS);
}

static moe4_product_kernel choose_decode(const moe4_call *call) {
    int64_t routes = route_count(call->dims);
    if (routes <= (!has_ids(call)            ? NARROW_ROUTES_WITHOUT_IDS
                   : has_large_experts(call) ? LARGE_NARROW_ROUTES
                                             : NARROW_ROUTES))
        return MOE4_DECODE_NARROW;
    bool few_each = call->dims[MOE4_DIM_TOKENS] <= 8 || routes <= 4 * call->dims[MOE4_DIM_EXPERTS];
    return few_each ? MOE4_DECODE_8 : MOE4_DECODE_32;
}

static bool fits_the_logits_kernel(const moe4_call *call) {
    const moe4_bank *bank = &call->layer->banks[MOE4_DOWN];
    if (call->op != MOE4_OP_LINEAR_F32 || moe4_is_portable(call->layer->device) ||
        moe4_bank_codec(bank) != MOE4_CODEC_BF16)
        return false;
    int64_t tokens = call->dims[MOE4_DIM_TOKENS];
    int64_t row_bytes = moe4_divide_up(bank->columns, MOE4_UNIT_COLUMNS) * MOE4_UNIT_COLUMNS *
                        (int64_t)sizeof(uint16_t);
    return tokens <= moe4_logits_kernel.chunk_routes &&
           MOE4_TILE_ROWS * row_bytes + tokens * (row_bytes + 16) <=
               moe4_logits_kernel.shared_bytes;
}

static const moe4_kernel *chain_kernel(const moe4_layer *layer, moe4_projection projection,
                                       moe4_product_kernel kind) {
    moe4_codec codec = moe4_bank_codec(&layer->banks[projection]);
    if (!moe4_is_portable(layer->device))
        return moe4_product_kernel_of(codec, kind);
    return &moe4_portable_products[codec]
                                  [kind == MOE4_DECODE_32 ? MOE4_PORTABLE_32 : MOE4_PORTABLE_8];
}

/* Room for an expert with half as many routes again as the mean, and no more: what chunks do not
 * take of shared memory deepens the prefill kernel's ring. */
static int64_t wanted_chunk_routes(int64_t mean) {
    int64_t wanted = moe4_divide_up(mean + mean / 2, MOE4_PREFILL_GRANULE) * MOE4_PREFILL_GRANULE;
    return wanted < LEAST_PREFILL_ROUTES ? LEAST_PREFILL_ROUTES : wanted;
}

moe4_plan moe4_plan_call(const moe4_call *call) {
    moe4_product_kernel kind = takes_prefill(call) ? MOE4_PREFILL : choose_decode(call);
    int64_t routes = route_count(call->dims), mean = routes / call->dims[MOE4_DIM_EXPERTS];
    int64_t chunk_routes = wanted_chunk_routes(mean);
    moe4_plan plan = {.prefill = kind == MOE4_PREFILL};
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++) {
        moe4_sum_rule sum = moe4_layer_recipe(call->layer, p)->sum;
        if (!moe4_layer_has(call->layer, p))
            continue;
        if (sum != MOE4_SUM_CHAIN) {
            plan.kernels[p] = sum == MOE4_SUM_LANES_2 ? &moe4_lanes2_kernel : &moe4_lanes16_kernel;
            continue;
        }
        plan.kernels[p] =
            fits_the_logits_kernel(call) ? &moe4_logits_kernel : chain_kernel(call->layer, p, kind);
        plan.bucketed = plan.prefill || (has_ids(call) && routes > MOE4_UNBUCKETED_ROUTES);
        chunk_routes = least(chunk_routes, plan.kernels[p]->chunk_routes);
    }
    plan.chunk_routes = (int32_t)chunk_routes;
    plan.chunk_granule = plan.prefill ? MOE4_PREFILL_GRANULE : MOE4_DECODE_GRANULE;
    plan.weights_read_once = mean < chunk_routes;
    return plan;
}

moe4_scratch moe4_scratch_of(const moe4_layer *layer) {
    const moe4_gpu_weights *weights = layer->packed;
    if (layer->is_linear)
        return (moe4_scratch){0};
    bool d_is_f32 = moe4_layer_recipe(layer, MOE4_DOWN)->round == MOE4_ROUND_NONE;
    size_t h = (size_t)layer->intermediate * sizeof(uint16_t);
    return (moe4_scratch){
        .g = weights->first == MOE4_GATE ? h : 0,
        .h = h,
        .d = (size_t)layer->hidden * (d_is_f32 ? sizeof(float) : sizeof(uint16_t)),
    };
}

int32_t moe4_max_chunks(const int64_t *dims, int32_t chunk_routes) {
    int64_t routes = route_count(dims), used_experts = least(routes, dims[MOE4_DIM_EXPERTS]);
    /* An expert's first route opens a chunk, and so does each chunk_routes more. */
    return (int32_t)(used_experts + (routes - used_experts) / chunk_routes);
}

int32_t moe4_bucket_blocks(const int64_t *dims) {
    if (route_count(dims) <= ONE_BLOCK_ROUTES)
        return 1;
    int64_t most = least(MAX_BUCKET_BLOCKS, MAX_HISTOGRAM_COUNTS / dims[MOE4_DIM_EXPERTS]);
    return (int32_t)least(moe4_divide_up(route_count(dims), BUCKET_BLOCK_ROUTES), most);
}

moe4_workspace_layout moe4_lay_out_workspace(const int64_t *dims, moe4_scratch scratch) {
    size_t routes = (size_t)route_count(dims);
    moe4_workspace_layout layout = {0};
    if (routes == 0)
        return layout;
    size_t histogram_counts = (size_t)moe4_bucket_blocks(dims) * (size_t)dims[MOE4_DIM_EXPERTS];
    layout.counters = moe4_reserve(&layout.bytes, sizeof(moe4_counters));
    layout.histograms = moe4_reserve(&layout.bytes, histogram_counts * sizeof(int32_t));
    layout.chunks = moe4_reserve(&layout.bytes, (size_t)moe4_max_chunks(dims, MOE4_DECODE_GRANULE) *
                                                    sizeof(moe4_chunk));
    layout.order = moe4_reserve(&layout.bytes, routes * sizeof(int32_t));
    layout.g = moe4_reserve(&layout.bytes, routes * scratch.g);
    layout.h = moe4_reserve(&layout.bytes, routes * scratch.h);
    layout.d = moe4_reserve(&layout.bytes, routes * scratch.d);
    layout.bytes += MOE4_WORKSPACE_ALIGNMENT;
    return layout;
}
