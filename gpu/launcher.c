#include "gpu/launcher.h"

#include "common/base/parallel.h"
#include "kernels/decode/token_down.h"
#include "kernels/formats/segment_packing.h"

enum { LONG_TILE_COLUMNS = 512, RUN_COLUMNS = 1024, LEAST_SM_JOBS = 8 };

/* One token's down starts to load sooner than a stream kernel does, and asks for all at once. */
enum { LEAD_STAGES = 8, TOKEN_DOWN_LEAD_STAGES = 4 };

_Static_assert(sizeof((moe4_counters){0}).tickets == MOE4_PROJECTION_COUNT * sizeof(uint32_t),
               "each projection may be a launch of its own");

moe4_launcher moe4_launcher_for(const moe4_call *call, uint8_t *workspace,
                                const moe4_workspace_layout *layout) {
    moe4_launcher launcher = {.call = call, .plan = moe4_plan_call(call)};
    launcher.routes = (moe4_routes){
        .ids = call->tensors[MOE4_LAYER_IDS],
        .count = (int32_t)(call->dims[MOE4_DIM_TOKENS] * call->dims[MOE4_DIM_TOP_K]),
        .first_expert = call->layer->first_expert,
        .experts = (int32_t)call->dims[MOE4_DIM_EXPERTS],
        .slots_with_shared = call->shared_expert ? (int32_t)call->dims[MOE4_DIM_TOP_K] : 0,
    };
    launcher.routes_are_final = !launcher.routes.ids && !launcher.plan.bucketed;
    if (launcher.plan.bucketed) {
        launcher.routes.order = (int32_t *)(workspace + layout->order);
        launcher.routes.chunks = (moe4_chunk *)(workspace + layout->chunks);
        launcher.routes.counters = (moe4_counters *)(workspace + layout->counters);
        launcher.routes.max_chunks = moe4_max_chunks(call->dims, launcher.plan.chunk_routes);
        launcher.histograms = (int32_t *)(workspace + layout->histograms);
    }
    return launcher;
}

moe4_status moe4_launch_buckets(const moe4_launcher *launcher) {
    if (!launcher->plan.bucketed)
        return MOE4_OK;
    const moe4_device *gpu = launcher->call->layer->device;
    int32_t ctas = moe4_bucket_ctas(launcher->call->dims);
    moe4_bucket_params params = {
        .routes = launcher->routes,
        .chunk_routes = launcher->plan.chunk_routes,
        .chunk_granule = launcher->plan.chunk_granule,
        .cta_routes = (int32_t)moe4_divide_up(launcher->routes.count, ctas),
        .histograms = ctas > 1 ? launcher->histograms : NULL,
    };
    if (params.histograms)
        MOE4_TRY(moe4_launch(gpu, &moe4_histogram_kernel, ctas, &params, launcher->call->stream));
    return moe4_launch(gpu, &moe4_bucket_kernel, ctas, &params, launcher->call->stream);
}

static moe4_status launch(moe4_launcher *launcher, const moe4_kernel *kernel, int64_t ctas,
                          void *params) {
    launcher->routes_are_final = true;
    return moe4_launch(launcher->call->layer->device, kernel, ctas, params, launcher->call->stream);
}

moe4_status moe4_launch_prepare(moe4_launcher *launcher, moe4_prepare_params params) {
    params.routes = launcher->routes;
    params.routes_are_final = launcher->routes_are_final;
    int64_t threads = (int64_t)params.routes.count * (params.columns / MOE4_PREPARED_COLUMNS);
    return launch(launcher, &moe4_prepare_kernel,
                  moe4_divide_up(threads, moe4_prepare_kernel.threads), &params);
}

moe4_status moe4_launch_quantize(moe4_launcher *launcher, moe4_quantize_e4m3_params params) {
    const int warp_columns = MOE4_QUANTIZE_WARP_SEGMENTS * MOE4_SEGMENT_COLUMNS;
    bool by_row = params.to.scaling == MOE4_SCALING_TOKEN;
    params.routes = launcher->routes;
    params.rows =
        params.by_route ? params.routes.count : (int32_t)launcher->call->dims[MOE4_DIM_TOKENS];
    params.row_warps = by_row ? 1 : (int32_t)moe4_divide_up(params.columns, warp_columns);
    /* Right after the bucketing, which has waited for x, the two can run side by side. */
    params.input_is_final = launcher->plan.bucketed && !launcher->routes_are_final;
    int64_t threads = (int64_t)params.rows * params.row_warps * 32;
    return launch(launcher, &moe4_quantize_e4m3_kernel,
                  moe4_divide_up(threads, moe4_quantize_e4m3_kernel.threads), &params);
}

static int64_t work_tiles(const moe4_launcher *launcher, const moe4_kernel *kernel,
                          const moe4_gemm *gemm) {
    const moe4_routes *routes = &launcher->routes;
    int64_t chunks = routes->chunks ? routes->max_chunks
                     : routes->ids  ? routes->count
                                    : moe4_divide_up(routes->count, kernel->chunk_routes);
    return chunks * moe4_divide_up(gemm->packed.rows, kernel->cta_rows);
}

static moe4_status launch_persistent(moe4_launcher *launcher, const moe4_kernel *kernel,
                                     int64_t most_jobs, void *params) {
    int64_t sm_count = moe4_as_gpu(launcher->call->layer->device)->sm_count;
    return launch(launcher, kernel, most_jobs < sm_count ? most_jobs : sm_count, params);
}

/* Prefill may keep h in the layout of its pipeline only if it is not tapped: taps are in route
 * order. */
static bool can_tile_h(const moe4_launcher *launcher, const moe4_gemm *up) {
    return !up->quantized_in.codes && up->epilogue == MOE4_EPILOGUE_GATED &&
           up->packed.rows % MOE4_PANEL_ROWS == 0 && !up->g && !up->u &&
           !launcher->call->tensors[MOE4_LAYER_H];
}

/* Looking up a job takes longer than a work tile of few columns does, so it is then a run of
 * several, as long as each SM has a few jobs. */
static int64_t tiles_in_job(const moe4_launcher *launcher, const moe4_kernel *kernel,
                            const moe4_gemm *gemm) {
    int64_t sm_count = moe4_as_gpu(launcher->call->layer->device)->sm_count;
    if (gemm->packed.columns >= LONG_TILE_COLUMNS)
        return 1;
    int64_t tiles = moe4_min(RUN_COLUMNS / gemm->packed.columns,
                             work_tiles(launcher, kernel, gemm) / (LEAST_SM_JOBS * sm_count));
    return tiles > 1 ? tiles : 1;
}

/* Launches one GEMM, or two of which the second reads the first's output. `second` may be NULL. */
static moe4_status launch_prefill(moe4_launcher *launcher, moe4_projection projection,
                                  const moe4_gemm *first, const moe4_gemm *second) {
    const moe4_kernel *kernel = launcher->plan.kernels[projection];
    moe4_prefill_params params = {
        .routes = launcher->routes,
        .gemms = {*first, *(second ? second : first)},
        .gemm_count = second ? 2 : 1,
        .tickets = &launcher->routes.counters->tickets[projection],
        .weights_read_once = launcher->plan.weights_read_once,
        .most_experts_used = launcher->plan.most_experts_used,
        .tiles_h = second && can_tile_h(launcher, first),
    };
    int64_t jobs = 0;
    for (int i = 0; i < params.gemm_count; i++) {
        const moe4_gemm *gemm = &params.gemms[i];
        int64_t rows = kernel->cta_rows * tiles_in_job(launcher, kernel, gemm);
        params.job_panels[i] = (uint32_t)(rows / MOE4_PANEL_ROWS);
        params.chunk_jobs[i] = (uint32_t)moe4_divide_up(gemm->packed.rows, rows);
        jobs += (int64_t)params.routes.max_chunks * params.chunk_jobs[i];
    }
    return launch_persistent(launcher, kernel, jobs, &params);
}

static moe4_status launch_stream(moe4_launcher *launcher, const moe4_kernel *kernel,
                                 const moe4_gemm *gemm) {
    moe4_stream_params params = {
        .routes = launcher->routes,
        .gemm = *gemm,
        .routes_are_final = launcher->routes_are_final,
        .one_token = launcher->call->dims[MOE4_DIM_TOKENS] == 1,
        .lead_stages = launcher->plan.combined_tiles ? TOKEN_DOWN_LEAD_STAGES : LEAD_STAGES,
    };
    return launch_persistent(launcher, kernel, work_tiles(launcher, kernel, gemm), &params);
}

static moe4_status launch_token_down(moe4_launcher *launcher, const moe4_gemm *down) {
    moe4_token_down_params params = {launcher->routes, *down, launcher->combine,
                                     launcher->plan.combined_tiles};
    return launch(launcher, launcher->plan.kernels[MOE4_DOWN],
                  moe4_divide_up(down->packed.rows, (int64_t)params.tiles * MOE4_TILE_ROWS),
                  &params);
}

moe4_status moe4_launch_gemm(moe4_launcher *launcher, moe4_projection projection,
                             const moe4_gemm *gemm) {
    const moe4_kernel *kernel = launcher->plan.kernels[projection];
    moe4_decode_params params = {launcher->routes, *gemm, launcher->routes_are_final};
    if (!moe4_takes_tensor_cores(launcher->call->layer, projection)) {
        int64_t tiles = (int64_t)launcher->routes.count * (gemm->packed.rows / kernel->cta_rows);
        return launch(launcher, kernel, tiles < INT32_MAX ? tiles : INT32_MAX, &params);
    }
    if (projection == MOE4_DOWN && launcher->plan.combined_tiles)
        return launch_token_down(launcher, gemm);
    if (launcher->plan.prefill)
        return launch_prefill(launcher, projection, gemm, NULL);
    if (launcher->plan.streams)
        return launch_stream(launcher, kernel, gemm);
    return launch(launcher, kernel, work_tiles(launcher, kernel, gemm), &params);
}

moe4_status moe4_launch_up_and_down(moe4_launcher *launcher, const moe4_gemm *up,
                                    const moe4_gemm *down) {
    if (moe4_fuses_up_and_down(launcher->call->layer, &launcher->plan))
        return launch_prefill(launcher, MOE4_UP, up, down);
    MOE4_TRY(moe4_launch_gemm(launcher, MOE4_UP, up));
    return moe4_launch_gemm(launcher, MOE4_DOWN, down);
}
