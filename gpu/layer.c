/* A layer on the GPU: which kernels a recipe takes, and the buffers between them.
 *
 * Every stage can be kept in route order, so a tap simply takes the place of its scratch. */
#include "gpu/launcher.h"

/* One call of a layer, and where its scratch lies. */
typedef struct layer_run {
    const moe4_call *call; /* with its shared expert counted in */
    const moe4_layer *layer;
    const moe4_gpu_weights *weights;
    moe4_launcher launcher;
    void *g, *h, *d;
    moe4_e4m3_rows quantized_x, quantized_h;
} layer_run;

static void *tap_or(const layer_run *run, int tensor, void *scratch) {
    return run->call->tensors[tensor] ? run->call->tensors[tensor] : scratch;
}

/* To NVFP4, which the GEMM then reads as bf16. */
static bool quantizes(const layer_run *run, moe4_projection projection) {
    return moe4_layer_recipe(run->layer, projection)->input == MOE4_INPUT_NVFP4;
}

static moe4_packed packed_of(const layer_run *run, moe4_projection projection) {
    moe4_packed packed = run->weights->gemms[projection];
    if (!run->call->shared_expert)
        return packed;
    const moe4_gpu_weights *shared = run->call->shared_expert->packed;
    packed.shared_weights = shared->gemms[projection].weights;
    packed.shared_alphas = shared->gemms[projection].alphas;
    packed.shared_biases = shared->gemms[projection].biases;
    return packed;
}

static moe4_gemm gemm_of(const layer_run *run, moe4_projection projection, const void *in) {
    return (moe4_gemm){
        .packed = packed_of(run, projection),
        .in = in,
        .routes_per_input = 1,
        .rounds_acc = moe4_layer_traits(run->layer, projection).rounds_sum,
        .gating = run->layer->gating,
        .quantized_in = projection == MOE4_DOWN ? run->quantized_h : run->quantized_x,
    };
}

/* No kernel writes a skipped route's row, and the caller is promised zeros there. */
static moe4_status clear_taps(const layer_run *run) {
    const int64_t hidden = run->layer->hidden, intermediate = run->layer->intermediate;
    const struct {
        int tensor;
        int64_t width;
    } taps[] = {
        {MOE4_LAYER_G, intermediate},          {MOE4_LAYER_U, intermediate},
        {MOE4_LAYER_H, intermediate},          {MOE4_LAYER_D, hidden},
        {MOE4_LAYER_GATE_INPUT, hidden},       {MOE4_LAYER_UP_INPUT, hidden},
        {MOE4_LAYER_DOWN_INPUT, intermediate},
    };
    for (size_t i = 0; i < sizeof taps / sizeof taps[0]; i++) {
        void *tap = run->call->tensors[taps[i].tensor];
        size_t bytes = (size_t)(run->launcher.routes.count * taps[i].width) * sizeof(uint16_t);
        bool all_written = taps[i].tensor == MOE4_LAYER_D && !run->launcher.routes.ids;
        if (tap && !all_written)
            MOE4_TRY(moe4_cuda_status(cudaMemsetAsync(tap, 0, bytes, run->call->stream),
                                      "clearing a tap"));
    }
    return MOE4_OK;
}

/* Writes each route's own x to `to`: weighted, quantized for the projection, or both. */
static moe4_status prepare_x(layer_run *run, moe4_projection projection, void *to) {
    bool weighted = run->layer->weights_scale_input;
    return moe4_launch_prepare(
        &run->launcher, (moe4_prepare_params){
                            .columns = (int32_t)run->layer->hidden,
                            .in = run->call->tensors[MOE4_LAYER_X],
                            .routes_per_input = (int32_t)run->call->dims[MOE4_DIM_TOP_K],
                            .weights = weighted ? run->call->tensors[MOE4_LAYER_WEIGHTS] : NULL,
                            .out = quantizes(run, projection) ? NULL : to,
                            .input_scales = run->weights->input_scales[projection],
                            .quantized = quantizes(run, projection) ? to : NULL,
                        });
}

/* Describes gate's or up's GEMM, after launching what makes its input. That input may lie where d
 * will: a route's d is written only after the route's h. */
static moe4_status start_from_x(layer_run *run, moe4_projection projection, moe4_gemm *gemm) {
    if (!quantizes(run, projection) && !run->layer->weights_scale_input) {
        *gemm = gemm_of(run, projection, run->call->tensors[MOE4_LAYER_X]);
        gemm->routes_per_input = (int32_t)run->call->dims[MOE4_DIM_TOP_K];
        return MOE4_OK;
    }
    int tap = projection == MOE4_GATE ? MOE4_LAYER_GATE_INPUT : MOE4_LAYER_UP_INPUT;
    void *input = quantizes(run, projection) ? tap_or(run, tap, run->d) : run->d;
    *gemm = gemm_of(run, projection, input);
    return prepare_x(run, projection, input);
}

/* Makes down's input from h, or from u and `gate`. */
static moe4_status prepare_h(layer_run *run, const void *in, const void *gate) {
    return moe4_launch_prepare(&run->launcher,
                               (moe4_prepare_params){
                                   .columns = (int32_t)run->layer->intermediate,
                                   .in = in,
                                   .routes_per_input = 1,
                                   .gate = gate,
                                   .gating = run->layer->gating,
                                   .out = gate ? tap_or(run, MOE4_LAYER_H, run->h) : NULL,
                                   .input_scales = run->weights->input_scales[MOE4_DOWN],
                                   .quantized = quantizes(run, MOE4_DOWN)
                                                    ? tap_or(run, MOE4_LAYER_DOWN_INPUT, run->h)
                                                    : NULL,
                               });
}

/* Launches gate and up as separate GEMMs, and then the activation. */
static moe4_status run_gate_then_up(layer_run *run) {
    moe4_gemm gate, up;
    MOE4_TRY(start_from_x(run, MOE4_GATE, &gate));
    gate.out = tap_or(run, MOE4_LAYER_G, run->g);
    MOE4_TRY(moe4_launch_gemm(&run->launcher, MOE4_GATE, &gate));
    MOE4_TRY(start_from_x(run, MOE4_UP, &up));
    up.out = tap_or(run, MOE4_LAYER_U, run->h);
    MOE4_TRY(moe4_launch_gemm(&run->launcher, MOE4_UP, &up));
    return prepare_h(run, up.out, gate.out);
}

static moe4_gemm describe_down(const layer_run *run) {
    moe4_gemm down = gemm_of(
        run, MOE4_DOWN,
        tap_or(run, quantizes(run, MOE4_DOWN) ? MOE4_LAYER_DOWN_INPUT : MOE4_LAYER_H, run->h));
    down.out = tap_or(run, MOE4_LAYER_D, run->d);
    if (!moe4_layer_traits(run->layer, MOE4_DOWN).rounds_result) {
        down.epilogue = MOE4_EPILOGUE_F32;
        down.out = run->call->tensors[MOE4_LAYER_D];
        down.out_f32 = run->d;
    }
    return down;
}

/* Describes the GEMM that makes h, from up alone or from gate and up packed together. */
static moe4_status start_up_to_h(layer_run *run, moe4_gemm *up) {
    MOE4_TRY(start_from_x(run, MOE4_UP, up));
    up->epilogue = run->layer->has_gate ? MOE4_EPILOGUE_GATED : MOE4_EPILOGUE_ACTIVATED;
    up->out = tap_or(run, MOE4_LAYER_H, run->h);
    up->g = run->call->tensors[MOE4_LAYER_G];
    up->u = run->call->tensors[MOE4_LAYER_U];
    return MOE4_OK;
}

static moe4_quantize_e4m3_params quantizing_input_of(const moe4_gemm *gemm) {
    return (moe4_quantize_e4m3_params){.by_route = true,
                                       .columns = gemm->packed.columns,
                                       .in = gemm->in,
                                       .rows_per_input = gemm->routes_per_input,
                                       .to = gemm->quantized_in};
}

/* No promoted sum reads its input from a tap, so each tap is a launch of its own. */
static moe4_status tap_e4m3_input(layer_run *run, const moe4_gemm *gemm, int tensor) {
    moe4_quantize_e4m3_params params = quantizing_input_of(gemm);
    params.to.codes = NULL, params.to.scales = NULL;
    params.tap = run->call->tensors[tensor];
    return params.tap ? moe4_launch_quantize(&run->launcher, params) : MOE4_OK;
}

/* Prefill gathers rows that are already in E4M3. */
static moe4_status quantize_x(layer_run *run, moe4_gemm *up) {
    moe4_quantize_e4m3_params params = quantizing_input_of(up);
    params.by_route = moe4_quantizes_x_by_route(run->layer);
    if (params.by_route)
        up->routes_per_input = 1;
    else
        params.rows_per_input = 1;
    return moe4_launch_quantize(&run->launcher, params);
}

/* Whether prefill's epilogue can quantize h, which then never exists in bf16. */
static bool fuses_quantizing_h(const layer_run *run, const moe4_gemm *up) {
    bool is_tapped =
        up->g || up->u || up->out != run->h || run->call->tensors[MOE4_LAYER_DOWN_INPUT];
    return moe4_fuses_up_and_down(run->layer, &run->launcher.plan) && run->layer->has_gate &&
           run->quantized_h.scaling != MOE4_SCALING_TOKEN && !is_tapped;
}

static moe4_status run_promoted_experts(layer_run *run, const moe4_gemm *down) {
    bool prefill = run->launcher.plan.prefill;
    moe4_gemm up;
    MOE4_TRY(start_up_to_h(run, &up));
    if (run->layer->has_gate)
        MOE4_TRY(tap_e4m3_input(run, &up, MOE4_LAYER_GATE_INPUT));
    MOE4_TRY(tap_e4m3_input(run, &up, MOE4_LAYER_UP_INPUT));
    if (prefill)
        MOE4_TRY(quantize_x(run, &up));
    if (fuses_quantizing_h(run, &up))
        return moe4_launch_up_and_down(&run->launcher, &up, down);
    MOE4_TRY(moe4_launch_gemm(&run->launcher, MOE4_UP, &up));
    MOE4_TRY(tap_e4m3_input(run, down, MOE4_LAYER_DOWN_INPUT));
    if (prefill)
        MOE4_TRY(moe4_launch_quantize(&run->launcher, quantizing_input_of(down)));
    return moe4_launch_gemm(&run->launcher, MOE4_DOWN, down);
}

static moe4_status run_experts(layer_run *run, const moe4_gemm *down) {
    if (moe4_promotes(run->layer))
        return run_promoted_experts(run, down);
    if (run->weights->first == MOE4_GATE) {
        MOE4_TRY(run_gate_then_up(run));
        return moe4_launch_gemm(&run->launcher, MOE4_DOWN, down);
    }
    void *gate_input = run->call->tensors[MOE4_LAYER_GATE_INPUT];
    if (gate_input && run->layer->has_gate)
        MOE4_TRY(prepare_x(run, MOE4_UP, gate_input)); /* gate has up's input scale */
    moe4_gemm up;
    MOE4_TRY(start_up_to_h(run, &up));
    if (!quantizes(run, MOE4_DOWN))
        return moe4_launch_up_and_down(&run->launcher, &up, down);
    MOE4_TRY(moe4_launch_gemm(&run->launcher, MOE4_UP, &up));
    MOE4_TRY(prepare_h(run, up.out, NULL));
    return moe4_launch_gemm(&run->launcher, MOE4_DOWN, down);
}

static moe4_combine_params describe_combine(const layer_run *run, const moe4_call *call,
                                            const moe4_gemm *down) {
    return moe4_combine_of(
        call,
        (moe4_combine_params){
            .d = down->out_f32 ? (const void *)down->out_f32 : down->out,
            .d_is_f32 = down->out_f32 != NULL,
            .ids = run->launcher.routes.ids,
            .weights = run->layer->weights_scale_input ? NULL : call->tensors[MOE4_LAYER_WEIGHTS],
            .y = call->tensors[MOE4_LAYER_Y],
            .first_expert = run->layer->first_expert,
            .discards_d = run->launcher.plan.prefill && !down->out_f32 && down->out == run->d &&
                          run->layer->hidden % MOE4_COMBINE_LINE_COLUMNS == 0,
            .follows_gemms = true,
        });
}

static moe4_status run_linear(layer_run *run) {
    moe4_gemm gemm = gemm_of(run, MOE4_DOWN, run->call->tensors[MOE4_LAYER_X]);
    if (run->call->op == MOE4_OP_LINEAR_F32) {
        gemm.epilogue = MOE4_EPILOGUE_F32;
        gemm.out_f32 = run->call->tensors[MOE4_LAYER_Y];
    } else {
        gemm.out = run->call->tensors[MOE4_LAYER_Y];
    }
    MOE4_TRY(moe4_launch_buckets(&run->launcher));
    return moe4_launch_gemm(&run->launcher, MOE4_DOWN, &gemm);
}

static moe4_e4m3_rows e4m3_rows_of(const layer_run *run, moe4_projection projection, uint8_t *codes,
                                   uint8_t *scales) {
    return (moe4_e4m3_rows){codes, (float *)scales, run->weights->input_scales[projection],
                            run->layer->banks[projection].input_scaling};
}

moe4_status moe4_gpu_layer(moe4_device *device, const moe4_call *call) {
    moe4_call widened = moe4_with_shared_route(call);
    MOE4_TRY(moe4_check_call_size(&widened));
    moe4_workspace_layout layout = moe4_lay_out_workspace(&widened);
    uint8_t *workspace = moe4_aligned_workspace(call);
    layer_run run = {
        .call = &widened,
        .layer = call->layer,
        .weights = call->layer->packed,
        .launcher = moe4_launcher_for(&widened, workspace, &layout),
        .g = workspace + layout.g,
        .h = workspace + layout.h,
        .d = workspace + layout.d,
    };
    if (call->layer->is_linear)
        return run_linear(&run);
    if (moe4_promotes(call->layer)) {
        run.quantized_x =
            e4m3_rows_of(&run, MOE4_UP, workspace + layout.x_codes, workspace + layout.x_scales);
        run.quantized_h =
            e4m3_rows_of(&run, MOE4_DOWN, workspace + layout.h_codes, workspace + layout.h_scales);
    }
    moe4_gemm down = describe_down(&run);
    run.launcher.combine = describe_combine(&run, call, &down);
    MOE4_TRY(clear_taps(&run));
    MOE4_TRY(moe4_launch_buckets(&run.launcher));
    MOE4_TRY(run_experts(&run, &down));
    if (call->op != MOE4_OP_FORWARD || run.launcher.plan.combined_tiles)
        return MOE4_OK;
    return moe4_launch_combine(device, run.launcher.combine, call->stream);
}
