#include "gpu/plan.h"

#include "gpu/gpu.h"

enum {
    NARROW_ROUTES = 16,
    AUTO_DECODE_ROUTES = 64,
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

/* Decode wins only while saving the bucketing kernel counts for more than prefill's deeper ring. */
static moe4_product_kernel choose_kernel(const moe4_call *call) {
    int64_t routes = route_count(call->dims);
    if (call->schedule == MOE4_SCHEDULE_PREFILL ||
        (call->schedule == MOE4_SCHEDULE_AUTO && routes > AUTO_DECODE_ROUTES))
        return MOE4_PREFILL;
    if (routes <= NARROW_ROUTES)
        return MOE4_DECODE_NARROW;
    bool few_each = call->dims[MOE4_DIM_TOKENS] <= 8 || routes <= 4 * call->dims[MOE4_DIM_EXPERTS];
    return few_each ? MOE4_DECODE_8 : MOE4_DECODE_32;
}

moe4_plan moe4_plan_call(const moe4_call *call) {
    moe4_product_kernel kind = choose_kernel(call);
    int64_t routes = route_count(call->dims), mean = routes / call->dims[MOE4_DIM_EXPERTS];
    moe4_plan plan = {
        .schedule = kind == MOE4_PREFILL ? MOE4_SCHEDULE_PREFILL : MOE4_SCHEDULE_DECODE,
        .bucketed = kind == MOE4_PREFILL || routes > MOE4_UNBUCKETED_ROUTES,
        .kernels = {moe4_product_kernel_of(call->layer->banks[MOE4_UP].format, kind),
                    moe4_product_kernel_of(call->layer->banks[MOE4_DOWN].format, kind)},
        .chunk_granule = kind == MOE4_PREFILL ? MOE4_PREFILL_GRANULE : MOE4_DECODE_GRANULE,
    };
    /* Room for an expert with half as many routes again as the mean, and no more: what chunks do
     * not take of shared memory deepens the ring. */
    int64_t wanted = moe4_divide_up(mean + mean / 2, MOE4_PREFILL_GRANULE) * MOE4_PREFILL_GRANULE;
    int64_t most = least(plan.kernels[0]->chunk_routes, plan.kernels[1]->chunk_routes);
    plan.chunk_routes =
        (int32_t)least(wanted < LEAST_PREFILL_ROUTES ? LEAST_PREFILL_ROUTES : wanted, most);
    plan.weights_read_once = mean < plan.chunk_routes;
    return plan;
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

moe4_workspace_layout moe4_lay_out_workspace(const int64_t *dims) {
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
    layout.h = moe4_reserve(&layout.bytes,
                            routes * (size_t)dims[MOE4_DIM_INTERMEDIATE] * sizeof(uint16_t));
    layout.d =
        moe4_reserve(&layout.bytes, routes * (size_t)dims[MOE4_DIM_HIDDEN] * sizeof(uint16_t));
    layout.bytes += MOE4_WORKSPACE_ALIGNMENT;
    return layout;
}
