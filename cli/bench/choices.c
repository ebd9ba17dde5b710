/* From the options' lists to the shapes, layers, routes and token counts that are timed. */
#include "cli/bench/layers.h"
#include "common/tables/names.h"

#include <assert.h>

typedef moe4_status find_fn(const char *name, int *row);

/* Sets a bit for each of the `rows` that a list with commas names, or for each if it is "all". */
static moe4_status parse_names(const char *list, int rows, find_fn *find, uint64_t *chosen) {
    *chosen = strcmp(list, "all") == 0 ? (UINT64_C(1) << rows) - 1 : 0;
    for (bool more = *chosen == 0; more;) {
        int length = (int)strcspn(list, ","), row = 0;
        MOE4_TRY(find(MOE4_TEXT("%.*s", length, list).text, &row));
        *chosen |= UINT64_C(1) << row;
        more = list[length] == ',';
        list += length + 1;
    }
    return MOE4_OK;
}

static const moe4_shape large_shapes[] = {
    {"qwen3.5", {.experts = 256, .hidden = 2048, .intermediate = 512, .top_k = 8}},
    {"tp8", /* one of eight tensor-parallel slices of DeepSeek-V3 */
     {.experts = 256, .hidden = 7168, .intermediate = 256, .top_k = 8}},
    {"mixtral", {.experts = 8, .hidden = 4096, .intermediate = 14336, .top_k = 2}},
    {"deepseek", /* one of eight ranks of DeepSeek-V3 */
     {.experts = 32, .first_expert = 224, .hidden = 7168, .intermediate = 2048, .top_k = 8}},
    {"gpt-oss-20b",
     {.gate_up_format = MOE4_FORMAT_MXFP4,
      .down_format = MOE4_FORMAT_MXFP4,
      .activation = MOE4_ACTIVATION_CLAMPED_SWIGLU,
      .bias = true,
      .experts = 32,
      .hidden = 2880,
      .intermediate = 2880,
      .top_k = 4}},
};

static moe4_shape_list known_shapes(void) {
    moe4_shape_list known = {0};
    assert(moe4_shape_count + (int)MOE4_COUNT_OF(large_shapes) <= MOE4_MAX_BENCH_SHAPES);
    for (int i = 0; i < moe4_shape_count; i++)
        known.shapes[known.count++] = moe4_shapes[i];
    for (size_t i = 0; i < MOE4_COUNT_OF(large_shapes); i++)
        known.shapes[known.count++] = large_shapes[i];
    return known;
}

static moe4_status find_shape(const char *name, int *row) {
    moe4_shape_list known = known_shapes();
    return moe4_find_row("shape", name, known.shapes, sizeof known.shapes[0], (size_t)known.count,
                         row);
}

moe4_status moe4_choose_shapes(const char *names, moe4_shape_list *chosen) {
    moe4_shape_list known = known_shapes();
    bool models_only = strcmp(names, "all") == 0;
    uint64_t rows = 0;
    MOE4_TRY(parse_names(names, known.count, find_shape, &rows));
    chosen->count = 0;
    for (int row = 0; row < known.count; row++)
        if (rows >> row & 1 && !(models_only && known.shapes[row].spec.fixture))
            chosen->shapes[chosen->count++] = known.shapes[row];
    return MOE4_OK;
}

static moe4_status find_format(const char *name, int *row) {
    moe4_format format = MOE4_FORMAT_NVFP4;
    MOE4_TRY(moe4_find_format(name, &format));
    *row = (int)format;
    return MOE4_OK;
}

static moe4_status find_variant(const char *name, int *row) {
    const moe4_variant *variant = NULL;
    MOE4_TRY(moe4_find_variant(name, &variant));
    *row = (int)(variant - moe4_variants);
    return MOE4_OK;
}

static moe4_status add_contender(moe4_layer_bench *bench, moe4_contender contender) {
    if (bench->contender_count == MOE4_MAX_CONTENDERS)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the options name more than %d layers",
                         MOE4_MAX_CONTENDERS);
    bench->contenders[bench->contender_count++] = contender;
    return MOE4_OK;
}

static moe4_status add_contenders(moe4_layer_bench *bench, moe4_format format, int64_t group_size,
                                  uint64_t variants) {
    for (int row = 0; row < moe4_variant_count; row++)
        if (variants >> row & 1 && moe4_variant_takes_format(&moe4_variants[row], format))
            MOE4_TRY(add_contender(bench, (moe4_contender){format, (int32_t)group_size,
                                                           .variant = &moe4_variants[row]}));
    return MOE4_OK;
}

/* The bits of the variants with E4M3 inputs. */
static uint64_t e4m3_variants(void) {
    uint64_t rows = 0;
    for (int row = 0; row < moe4_variant_count; row++)
        rows |= (uint64_t)moe4_variant_has_e4m3_inputs(&moe4_variants[row]) << row;
    return rows;
}

moe4_status moe4_choose_contenders(moe4_layer_bench *bench, const char *formats,
                                   const moe4_integer_list *group_sizes, const char *variants) {
    const char *names = formats ? formats : moe4_formats[bench->shape_format].name;
    uint64_t chosen_formats = 0, chosen_variants = 0, in_any_format = formats ? 0 : e4m3_variants();
    bench->contender_count = 0;
    MOE4_TRY(parse_names(names, MOE4_FORMAT_COUNT, find_format, &chosen_formats));
    MOE4_TRY(parse_names(variants, moe4_variant_count, find_variant, &chosen_variants));
    for (int i = 0; i < group_sizes->count; i++) {
        int64_t size = group_sizes->values[i];
        if (size != 32 && size != 64 && size != 128)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "--group-size is %" PRId64 ", but must be 32, 64 or 128", size);
    }
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++) {
        bool is_affine = moe4_formats[format].is_affine;
        uint64_t rows =
            chosen_variants & (chosen_formats >> format & 1 ? UINT64_MAX : in_any_format);
        for (int i = 0; i < (is_affine ? group_sizes->count : 1); i++)
            MOE4_TRY(add_contenders(bench, (moe4_format)format,
                                    is_affine ? group_sizes->values[i] : 0, rows));
    }
    if (bench->contender_count > 0)
        return MOE4_OK;
    const moe4_variant *first = &moe4_variants[__builtin_ctzll(chosen_variants)];
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "--variant %s needs --format %s, not %s", first->name,
                     first->recipe->only_format->name, names);
}

static moe4_status find_activation(const char *name, int *row) {
    moe4_activation activation = MOE4_ACTIVATION_SILU;
    MOE4_TRY(moe4_find_activation(name, &activation));
    *row = (int)activation;
    return MOE4_OK;
}

moe4_status moe4_choose_activations(moe4_layer_bench *bench, const char *names) {
    moe4_layer_bench before = *bench;
    uint64_t chosen = 0;
    MOE4_TRY(parse_names(names, MOE4_ACTIVATION_COUNT, find_activation, &chosen));
    bench->contender_count = 0;
    for (int i = 0; i < before.contender_count * MOE4_ACTIVATION_COUNT; i++) {
        moe4_contender contender = before.contenders[i / MOE4_ACTIVATION_COUNT];
        contender.has_activation = true;
        contender.activation = (moe4_activation)(i % MOE4_ACTIVATION_COUNT);
        if (chosen >> contender.activation & 1)
            MOE4_TRY(add_contender(bench, contender));
    }
    return MOE4_OK;
}

static moe4_status choose_router(const moe4_block_options *options, moe4_block_spec *parts) {
    static const struct {
        const char *name;
        moe4_format format;
    } formats[] = {{"bf16", MOE4_FORMAT_BF16}, {"f32", MOE4_FORMAT_F32}};
    int kind = MOE4_ROUTER_SOFTMAX_NORMALIZED, row = 0;
    if (options->router_kind)
        MOE4_TRY(
            MOE4_FIND_ROW("kind of router", options->router_kind, moe4_router_kind_names, &kind));
    if (options->router_format)
        MOE4_TRY(MOE4_FIND_ROW("format of a router", options->router_format, formats, &row));
    parts->router = (moe4_router_kind)kind;
    parts->format = formats[row].format;
    return MOE4_OK;
}

moe4_status moe4_choose_block(const moe4_block_options *options, moe4_bench_block *block) {
    *block = (moe4_bench_block){.shared_intermediate = options->shared_intermediate};
    MOE4_TRY(choose_router(options, &block->parts));
    if (options->shared && strcmp(options->shared, "none") == 0)
        return options->shared_gate || options->shared_intermediate
                   ? MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                               "--shared-gate and --shared-intermediate need a shared expert, "
                               "which --router and --shared none leave out")
                   : MOE4_OK;
    block->parts.shared = options->shared_gate ? MOE4_SHARED_GATED : MOE4_SHARED_PLAIN;
    block->has_shared_format = options->shared != NULL;
    return options->shared ? moe4_find_format(options->shared, &block->shared_format) : MOE4_OK;
}

static moe4_status find_routes(const char *name, int *row) {
    return MOE4_FIND_ROW("kind of routes", name, moe4_bench_routes_names, row);
}

moe4_status moe4_choose_routes(const char *names, uint64_t *kinds) {
    return parse_names(names, MOE4_BENCH_ROUTES_COUNT, find_routes, kinds);
}

static void add_if_larger(moe4_integer_list *list, int64_t value) {
    if (value > list->values[list->count - 1])
        list->values[list->count++] = value;
}

moe4_integer_list moe4_sweep_tokens(void) {
    enum { MOST = 8192 };
    moe4_integer_list tokens = {1, {1}};
    for (int64_t power = 1; power < MOST; power *= 2) {
        add_if_larger(&tokens, power + 1);
        add_if_larger(&tokens, power + power / 2);
        add_if_larger(&tokens, 2 * power);
    }
    return tokens;
}
