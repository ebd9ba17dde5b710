#include "cli/bench/series.h"

void moe4_compare_results(moe4_bench_result *results, const moe4_bench_result *uniform, int count) {
    for (int i = 0; i < count; i++) {
        moe4_bench_result *r = &results[i];
        if (uniform && moe4_floor_us(&uniform[i]) > 0)
            r->over_uniform = moe4_over_floor(r, MOE4_TIMED_EXPERTS) /
                              moe4_over_floor(&uniform[i], MOE4_TIMED_EXPERTS);
        for (const moe4_bench_result *other = results; other < results + count; other++)
            for (int call = 0; call < MOE4_TIMED_CALL_COUNT; call++)
                if (other->tokens > r->tokens && other->microseconds[call] > 0)
                    r->over_larger[call] = fmax(r->over_larger[call],
                                                r->microseconds[call] / other->microseconds[call]);
    }
}

static const char *routes_name(const moe4_series *s) {
    return s->bench->whole_block ? "router" : moe4_bench_routes_names[s->timed.routes];
}

/* "sigmoid router in f32, gated shared expert in bf16 of I 512" */
static moe4_text describe_block(const moe4_layer_desc *desc) {
    static const char *const scorings[] = {"softmax", "top softmax", "sigmoid", "sqrt softplus"};
    const moe4_router *router = desc->router;
    moe4_format format = router->logits->format;
    moe4_text text = MOE4_TEXT("%s%s%s router in %s", router->selection_bias ? "biased " : "",
                               router->groups ? "grouped " : "", scorings[router->scoring],
                               format == MOE4_FORMAT_F32 ? "f32" : moe4_formats[format].name);
    if (desc->shared)
        moe4_append(&text, ", %sshared expert in %s of I %" PRId64,
                    desc->shared_gate ? "gated " : "",
                    moe4_formats[desc->shared->down->format].name, desc->shared->down->columns);
    if (desc->latent_in)
        moe4_append(&text, ", latent projections");
    return text;
}

/* ---- The report ---- */

static json_t *positive_or_null(double value) {
    return value > 0 ? json_real(value) : json_null();
}

static json_t *figures_of(const moe4_series *s, const moe4_bench_result *r) {
    const struct {
        const char *key;
        double value;
    } figures[] = {
        {"floor_microseconds", moe4_floor_us(r)},
        {"read_microseconds", r->read_us},
        {"shared_microseconds", r->microseconds[MOE4_TIMED_WITH_SHARED]},
        {"block_microseconds", r->microseconds[MOE4_TIMED_BLOCK]},
        {"error", s->error},
        {"over_floor", moe4_over_floor(r, MOE4_TIMED_EXPERTS)},
        {"block_over_floor", moe4_over_floor(r, MOE4_TIMED_BLOCK)},
        {"over_silu", r->over_silu},
        {"over_uniform", r->over_uniform},
        {"over_larger", r->over_larger[MOE4_TIMED_EXPERTS]},
        {"block_over_larger", r->over_larger[MOE4_TIMED_BLOCK]},
    };
    json_t *object = json_object();
    for (size_t i = 0; i < MOE4_COUNT_OF(figures); i++)
        s->bench->report->incomplete |=
            json_object_set_new(object, figures[i].key, positive_or_null(figures[i].value)) != 0;
    return object;
}

static void add_to_report(const moe4_series *s, const moe4_bench_result *r) {
    const moe4_case_spec *sizes = &s->timed.spec;
    moe4_text name =
        MOE4_TEXT("%s/%s/%s/T%" PRId64, s->shape->name, s->name.text, routes_name(s), r->tokens);
    json_t *details = json_pack(
        "{ss si si sI sI ss si ss ss so ss sI sf sf sI sI}", "shape", s->shape->name, "experts",
        sizes->experts, "top_k", sizes->top_k, "hidden", (json_int_t)sizes->hidden, "intermediate",
        (json_int_t)sizes->intermediate, "format", moe4_formats[s->contender->format].name,
        "group_size", s->contender->group_size, "variant", s->contender->variant->name,
        "activation", moe4_activation_names[s->timed.desc.activation], "block",
        s->bench->whole_block ? json_string(describe_block(&s->timed.desc).text) : json_null(),
        "routes", routes_name(s), "tokens", (json_int_t)r->tokens, "experts_used", r->load.experts,
        "routes_held", r->load.routes, "weight_bytes", (json_int_t)s->timed.copies[0]->device_bytes,
        "workspace_bytes", (json_int_t)r->workspace_bytes);
    s->bench->report->incomplete |= json_object_update_new(details, figures_of(s, r)) != 0;
    const moe4_timing timing = {r->microseconds[MOE4_TIMED_EXPERTS], r->compared, r->differing};
    moe4_report_timing(s->bench->report, name.text, &timing, details);
}

/* ---- Tables ---- */

static int name_width(const moe4_layer_bench *bench) {
    return bench->contenders[0].has_activation ? 32 : 22;
}

void moe4_print_bench_shape(const moe4_layer_bench *bench, const moe4_shape *shape) {
    const moe4_case_spec *spec = &shape->spec;
    fprintf(bench->table, "\n%s: %d of %d experts, top-%d, H %" PRId64 ", I %" PRId64 "\n",
            shape->name, spec->experts, moe4_model_experts(spec), spec->top_k, spec->hidden,
            spec->intermediate);
    if (moe4_bench_has_one_layer(bench))
        return;
    fprintf(bench->table, "%-*s", name_width(bench) + 8, "time in us, by tokens");
    for (int i = 0; i < bench->tokens.count; i++)
        fprintf(bench->table, " %9" PRId64, bench->tokens.values[i]);
    fprintf(bench->table, " %13s  %s\n", "float64 error", "y against the oracle");
}

static void print_comparison(const char *what, const moe4_bench_result *results,
                             const double *ratios, int count, FILE *table) {
    const double most = 1.1;
    int worst = 0;
    for (int i = 1; i < count; i++)
        worst = ratios[i] > ratios[worst] ? i : worst;
    if (ratios[worst] == 0)
        return;
    fprintf(table, "%s: at most %.3f (T%" PRId64 "); over %g:", what, ratios[worst],
            results[worst].tokens, most);
    for (int i = 0; i < count; i++)
        if (ratios[i] > most)
            fprintf(table, " T%" PRId64 " (%.3f)", results[i].tokens, ratios[i]);
    fputs(ratios[worst] > most ? "\n" : " none\n", table);
}

void moe4_print_comparisons(const moe4_bench_result *results, int count, FILE *table) {
    static const char *const names[] = {"a batch's time over a larger one's",
                                        "the block's time over a larger batch's",
                                        "x floor over that of uniform routes"};
    double ratios[MOE4_COUNT_OF(names)][MOE4_MAX_LIST] = {{0}};
    for (int i = 0; i < count; i++) {
        ratios[0][i] = results[i].over_larger[MOE4_TIMED_EXPERTS];
        ratios[1][i] = results[i].over_larger[MOE4_TIMED_BLOCK];
        ratios[2][i] = results[i].over_uniform;
    }
    for (size_t kind = 0; kind < MOE4_COUNT_OF(names); kind++)
        print_comparison(names[kind], results, ratios[kind], count, table);
}

static void print_row(const moe4_series *s, const moe4_bench_result *r, FILE *table) {
    const double *times = r->microseconds;
    bool has_shared = moe4_timed_layer_takes(&s->timed, MOE4_TIMED_WITH_SHARED);
    fprintf(table, "%7" PRId64 " %9.1f %9.1f %9.1f %7.2f %5.2f %7.1f", r->tokens,
            r->load.routes / s->timed.spec.experts, times[MOE4_TIMED_EXPERTS], moe4_floor_us(r),
            moe4_over_floor(r, MOE4_TIMED_EXPERTS), r->terabytes_a_second, r->teraflops);
    if (has_shared)
        fprintf(table, " %11.1f", times[MOE4_TIMED_WITH_SHARED]);
    if (s->bench->whole_block)
        fprintf(table, " %9.1f %11.1f", times[MOE4_TIMED_BLOCK],
                times[MOE4_TIMED_BLOCK] -
                    times[has_shared ? MOE4_TIMED_WITH_SHARED : MOE4_TIMED_EXPERTS]);
    else
        fprintf(table, " %13.2f", (double)r->workspace_bytes / 1e6);
    fprintf(table, "  %zu of %zu differ\n", r->differing, r->compared);
}

static void print_alone(const moe4_series *s, const moe4_bench_result *results, FILE *table) {
    double stored = moe4_stored_expert_bytes(&s->timed) * s->timed.spec.experts;
    double held = (double)s->timed.copies[0]->device_bytes;
    fprintf(table, "%s, routes: %s; %.1f MB on the device, %.4f times the stored size\n",
            s->name.text, routes_name(s), held / 1e6, held / stored);
    if (s->bench->whole_block)
        fprintf(table, "block: %s\n", describe_block(&s->timed.desc).text);
    fprintf(
        table,
        " tokens an expert  time, us floor, us x floor  TB/s TFLOP/s %s%s  y against the oracle\n",
        moe4_timed_layer_takes(&s->timed, MOE4_TIMED_WITH_SHARED) ? "with shared " : "",
        s->bench->whole_block ? "block, us router adds" : "workspace, MB");
    for (int i = 0; i < s->bench->tokens.count; i++)
        print_row(s, &results[i], table);
    moe4_print_comparisons(results, s->bench->tokens.count, table);
}

static void print_beside_others(const moe4_series *s, const moe4_bench_result *results,
                                FILE *table) {
    size_t compared = 0, differing = 0;
    fprintf(table, "%-*s %-7s", name_width(s->bench), s->name.text, routes_name(s));
    for (const moe4_bench_result *r = results; r < results + s->bench->tokens.count; r++) {
        fprintf(table, " %9.1f", r->microseconds[MOE4_TIMED_EXPERTS]);
        compared += r->compared;
        differing += r->differing;
    }
    fprintf(table, " %13.2e  %zu of %zu differ\n", s->error, differing, compared);
    if (results[0].over_silu == 0)
        return;
    fprintf(table, "%-*s", name_width(s->bench) + 8, "  over silu");
    for (int i = 0; i < s->bench->tokens.count; i++)
        fprintf(table, " %9.3f", results[i].over_silu);
    fputc('\n', table);
}

void moe4_show_series(const moe4_series *s) {
    const moe4_layer_bench *bench = s->bench;
    const moe4_bench_result *results = s->results[s->timed.routes];
    for (int i = 0; i < bench->tokens.count; i++)
        add_to_report(s, &results[i]);
    if (!bench->table)
        return;
    (moe4_bench_has_one_layer(bench) ? print_alone : print_beside_others)(s, results, bench->table);
    fflush(bench->table);
}
