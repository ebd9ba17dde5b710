#include "gpu/plan.h"

#include "gpu/gpu.h"

enum {
    SMALLEST_CHUNK_ROUTES = 8,
    ONE_BLOCK_ROUTES = 4096, /* up to here, one block buckets sooner than two kernels do */
    BUCKET_BLOCK_ROUTES = 2048,
    MAX_BUCKET_BLOCKS = 128,
    MAX_HISTOGRAM_COUNTS = 1 << 17
};

static const moe4_kernel *const prefill_kernels[MOE4_FORMAT_COUNT] = {
    [MOE4_FORMAT_NVFP4] = &moe4_prefill_nvfp4_kernel,
    [MOE4_FORMAT_BF16] = &moe4_prefill_bf16_kernel,
};

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t route_count(const int64_t *dims) {
    return dims[MOE4_DIM_TOKENS] * dims[MOE4_DIM_TOP_K];
}

static moe4_decode_size decode_size(const int64_t *dims) {
    int64_t routes = route_count(dims), experts = dims[MOE4_DIM_EXPERTS];
    if (dims[MOE4_DIM_TOKENS] <= 8)
        return MOE4_DECODE_8;
    return routes <= 8 * experts ? MOE4_DECODE_16 : MOE4_DECODE_32;
}

moe4_plan moe4_plan_call(const moe4_call *call) {
    int64_t routes = route_count(call->dims);
    moe4_plan plan = {.schedule = call->schedule};
    if (plan.schedule == MOE4_SCHEDULE_AUTO)
        plan.schedule = routes <= 20 * call->dims[MOE4_DIM_EXPERTS] ? MOE4_SCHEDULE_DECODE
                                                                    : MOE4_SCHEDULE_PREFILL;
    plan.bucketed = plan.schedule == MOE4_SCHEDULE_PREFILL || routes > MOE4_UNBUCKETED_ROUTES;
    for (moe4_product_index product = 0; product < MOE4_PRODUCT_COUNT; product++) {
        moe4_format format =
            call->layer->banks[product == MOE4_PRODUCT_DOWN ? MOE4_DOWN : MOE4_UP].format;
        plan.kernels[product] = plan.schedule == MOE4_SCHEDULE_PREFILL
                                    ? prefill_kernels[format]
                                    : &moe4_decode_kernels[format][decode_size(call->dims)];
    }
    plan.chunk_routes =
        (int32_t)least(plan.kernels[0]->chunk_routes, plan.kernels[1]->chunk_routes);
    plan.chunk_granule = plan.kernels[0]->chunk_granule;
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
    layout.chunks = moe4_reserve(
        &layout.bytes, (size_t)moe4_max_chunks(dims, SMALLEST_CHUNK_ROUTES) * sizeof(moe4_chunk));
    layout.order = moe4_reserve(&layout.bytes, routes * sizeof(int32_t));
    layout.h = moe4_reserve(&layout.bytes,
                            routes * (size_t)dims[MOE4_DIM_INTERMEDIATE] * sizeof(uint16_t));
    layout.d =
        moe4_reserve(&layout.bytes, routes * (size_t)dims[MOE4_DIM_HIDDEN] * sizeof(uint16_t));
    layout.bytes += MOE4_WORKSPACE_ALIGNMENT;
    return layout;
}
