#include "cli/bench/series.h"

#include "golden/fp8_support.h"

/* The times of the last series with SiLU, which those after it differ from only in activation. */
typedef struct baseline {
    double microseconds[MOE4_BENCH_ROUTES_COUNT][MOE4_MAX_LIST];
} baseline;

static moe4_status time_calls(const moe4_series *s, moe4_bench_result *r) {
    moe4_workload work = {.burst = s->bench->burst};
    moe4_status status = moe4_workload_open(&work, &s->timed, r->tokens);
    for (moe4_timed_call call = 0; call < MOE4_TIMED_CALL_COUNT && status == MOE4_OK; call++) {
        moe4_timing timing = {0};
        if (moe4_timed_layer_takes(&s->timed, call))
            status = moe4_workload_time(&work, s->bench->schedule, call, &timing);
        r->microseconds[call] = timing.microseconds;
        r->compared += timing.compared;
        r->differing += timing.differing;
    }
    r->load = work.load;
    r->workspace_bytes = work.workspace_bytes;
    moe4_workload_close(&work);
    return status;
}

static moe4_status measure(moe4_series *s, moe4_bench_result *r) {
    const moe4_layer_bench *bench = s->bench;
    const moe4_case_spec *spec = &s->timed.spec;
    MOE4_TRY(time_calls(s, r));
    double matrices = s->timed.desc.gate ? 3 : 2;
    double flop = 2 * matrices * (double)(spec->hidden * spec->intermediate) * r->load.routes;
    double bytes = moe4_stored_expert_bytes(&s->timed) * r->load.experts;
    r->terabytes_a_second = bytes / r->microseconds[MOE4_TIMED_EXPERTS] / 1e6;
    r->teraflops = flop / r->microseconds[MOE4_TIMED_EXPERTS] / 1e6;
    if (!moe4_bench_has_one_layer(bench) || !bench->device->is_gpu)
        return MOE4_OK;
    double teraflops =
        bench->dense_teraflops * (moe4_variant_has_e4m3_inputs(s->contender->variant) ? 2 : 1);
    r->multiply_us = teraflops > 0 ? flop / teraflops / 1e6 : 0;
    return moe4_timed_layer_read_time(&s->timed, bytes, &r->read_us);
}

static moe4_status run_token_counts(moe4_series *s, double *silu) {
    const moe4_layer_bench *bench = s->bench;
    moe4_bench_result *results = s->results[s->timed.routes];
    for (int i = 0; i < bench->tokens.count; i++) {
        moe4_bench_result *r = &results[i];
        r->tokens = bench->tokens.values[i];
        moe4_progress((double)i / bench->tokens.count, "%s, %s, %" PRId64 " tokens", s->shape->name,
                      s->name.text, r->tokens);
        MOE4_TRY(measure(s, r));
        moe4_progress_clear();
        if (s->contender->has_activation && s->contender->activation == MOE4_ACTIVATION_SILU)
            silu[i] = r->microseconds[MOE4_TIMED_EXPERTS];
        else if (silu[i] > 0)
            r->over_silu = r->microseconds[MOE4_TIMED_EXPERTS] / silu[i];
    }
    const moe4_bench_result *uniform = s->results[MOE4_BENCH_UNIFORM];
    moe4_compare_results(results, results == uniform ? NULL : uniform, bench->tokens.count);
    moe4_show_series(s);
    return MOE4_OK;
}

moe4_case_spec moe4_contender_spec(const moe4_layer_bench *bench, const moe4_shape *shape,
                                   const moe4_contender *contender) {
    moe4_case_spec spec = shape->spec;
    moe4_spec_set_variant(&spec, contender->variant);
    spec.gate_up_format = spec.down_format = contender->format;
    spec.group_size = contender->group_size;
    spec.fp8_scales = bench->fp8_scales;
    if (contender->has_activation)
        moe4_spec_set_activation(&spec, contender->activation);
    spec.input_scaling = spec.down_scaling = bench->input_scaling;
    if (moe4_spec_has_e4m3_inputs(&spec))
        spec.input_scales = MOE4_INPUT_SCALES_COMMON;
    return spec;
}

static moe4_text name_of(const moe4_case_spec *spec) {
    moe4_text name = MOE4_TEXT("%s", moe4_formats[spec->down_format].name);
    if (spec->group_size)
        moe4_append(&name, ",g%d", spec->group_size);
    if (spec->down_format == MOE4_FORMAT_FP8 && spec->fp8_scales != MOE4_FP8_BLOCKS)
        moe4_append(&name, ",%s", moe4_fp8_scale_kind_names[spec->fp8_scales]);
    moe4_append(&name, "/%s", spec->variant->name);
    if (moe4_spec_has_e4m3_inputs(spec) && spec->input_scaling != MOE4_SCALING_GROUP)
        moe4_append(&name, ",%s", moe4_input_scaling_names[spec->input_scaling]);
    return name;
}

static moe4_status open_layer(moe4_series *s, const moe4_case_spec *spec) {
    const moe4_layer_bench *bench = s->bench;
    if (!bench->model)
        MOE4_TRY(moe4_bench_weights_generate(&s->generated, spec,
                                             bench->whole_block ? &bench->block : NULL));
    moe4_layer_desc desc = bench->model ? *bench->model : s->generated.desc;
    desc.variant = spec->variant->name;
    return moe4_timed_layer_open(&s->timed, bench->device, &desc, spec->top_k, bench->whole_block);
}

static moe4_status run_series(moe4_series *s, const moe4_case_spec *spec, baseline *silu) {
    const moe4_layer_bench *bench = s->bench;
    MOE4_TRY(open_layer(s, spec));
    if (!moe4_bench_has_one_layer(bench))
        MOE4_TRY(moe4_timed_layer_error(&s->timed, &s->error));
    for (moe4_bench_routes routes = 0; routes < MOE4_BENCH_ROUTES_COUNT; routes++) {
        if (!(bench->routes >> routes & 1))
            continue;
        MOE4_TRY(moe4_timed_layer_set_routes(&s->timed, routes));
        MOE4_TRY(run_token_counts(s, silu->microseconds[routes]));
    }
    return MOE4_OK;
}

static bool has_whole_groups(const moe4_case_spec *spec, int32_t group_size) {
    return !group_size || (spec->hidden % group_size == 0 && spec->intermediate % group_size == 0);
}

moe4_status moe4_bench_shape(const moe4_layer_bench *bench, const moe4_shape *shape) {
    baseline silu = {0};
    if (bench->table)
        moe4_print_bench_shape(bench, shape);
    for (int i = 0; i < bench->contender_count; i++) {
        moe4_series s = {.bench = bench, .shape = shape, .contender = &bench->contenders[i]};
        const moe4_case_spec spec = moe4_contender_spec(bench, shape, s.contender);
        s.name = name_of(&spec);
        if (s.contender->has_activation)
            moe4_append(&s.name, "/%s", moe4_activation_names[spec.activation]);
        if (moe4_spec_needs_fp8(&spec) && moe4_device_lacks_fp8(bench->device)) {
            moe4_note("%s is left out: " MOE4_LACKS_FP8, s.name.text);
            continue;
        }
        if (!bench->model && !has_whole_groups(&shape->spec, s.contender->group_size)) {
            moe4_note("%s is left out: %s's widths are not whole groups", s.name.text, shape->name);
            continue;
        }
        moe4_status status = run_series(&s, &spec, &silu);
        moe4_timed_layer_close(&s.timed);
        moe4_bench_weights_free(&s.generated);
        MOE4_TRY(status);
    }
    return MOE4_OK;
}
