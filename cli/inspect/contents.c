/* What a checkpoint holds: formats and sizes. */
#include "cli/inspect/inspect.h"

#include <math.h>
#include <string.h>

/* The matrices of one role that are stored alike. */
typedef struct kind {
    const moe4_matrix *first;
    int count, input_scales;
    double bytes;
} kind;

/* Plain weights are read as bf16 whatever they are stored in. */
static const char *format_name(const moe4_matrix *matrix) {
    static const char *const floats[MOE4_DTYPE_COUNT] = {
        [MOE4_BF16] = "bf16", [MOE4_F16] = "f16", [MOE4_F32] = "f32"};
    const moe4_tensor *weights = matrix->tensors[MOE4_PIECE_WEIGHTS];
    if (matrix->format != MOE4_FORMAT_BF16 || !weights)
        return moe4_formats[matrix->format].name;
    return floats[weights->dtype] ? floats[weights->dtype] : moe4_dtypes[weights->dtype].name;
}

static bool are_alike(const moe4_matrix *a, const moe4_matrix *b) {
    return a->role == b->role && a->layout == b->layout && a->format == b->format &&
           a->scale_columns == b->scale_columns && a->scale_rows == b->scale_rows;
}

static void count_matrix(kind *k, const moe4_matrix *matrix) {
    const moe4_placement *place = &matrix->placement;
    double sharing = place->parts * (place->stack ? place->stack : 1);
    k->count++;
    k->input_scales += matrix->tensors[MOE4_PIECE_INPUT_SCALE] != NULL;
    for (int piece = 0; piece < MOE4_PIECE_COUNT; piece++)
        if (matrix->tensors[piece])
            k->bytes += (double)matrix->tensors[piece]->bytes / sharing;
}

static json_t *kind_json(const kind *k) {
    const moe4_matrix *matrix = k->first;
    bool has_scaling = matrix->role <= MOE4_ROLE_DOWN &&
                       (matrix->format == MOE4_FORMAT_FP8 || matrix->format == MOE4_FORMAT_MXFP4);
    return json_pack("{ss si sI sI ss ss si si si ss? sI}", "role", moe4_role_names[matrix->role],
                     "count", k->count, "rows", (json_int_t)matrix->rows, "columns",
                     (json_int_t)matrix->columns, "format", format_name(matrix), "layout",
                     matrix->layout->name, "group_size", matrix->scale_columns, "group_rows",
                     matrix->scale_rows, "input_scales", k->input_scales, "input_scaling",
                     has_scaling ? moe4_input_scaling_names[matrix->input_scaling] : NULL, "bytes",
                     (json_int_t)llround(k->bytes));
}

static json_t *describe(const moe4_listing *listing, int32_t layer, json_t *variants) {
    json_t *matrices = json_array();
    double bytes = 0;
    for (size_t i = 0; i < listing->count;) {
        kind k = {.first = &listing->matrices[i]};
        if (k.first->role > MOE4_ROLE_DOWN && !listing->has_block)
            break;
        while (i < listing->count && are_alike(k.first, &listing->matrices[i]))
            count_matrix(&k, &listing->matrices[i++]);
        bytes += k.bytes;
        matrices = moe4_json_append(matrices, kind_json(&k));
    }
    return json_pack("{si sI so so so}", "layer", layer, "bytes", (json_int_t)llround(bytes),
                     "matrices", matrices, "block", moe4_block_json(listing), "variants", variants);
}

moe4_status moe4_describe_layer(moe4_checkpoint *checkpoint, int32_t layer, bool is_healthy,
                                json_t *layers) {
    moe4_listing listing;
    moe4_status status = moe4_checkpoint_list(checkpoint, layer, &listing);
    if (status == MOE4_OK &&
        json_array_append_new(
            layers, describe(&listing, layer,
                             moe4_variants_json(checkpoint, layer, &listing, is_healthy))) != 0)
        status = MOE4_FAIL(MOE4_ERROR_MEMORY, "no memory for the report");
    moe4_listing_free(&listing);
    return status;
}

static long long number(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

static const char *text(const json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

static void print_matrices(const json_t *entry) {
    int64_t shape[] = {number(entry, "rows"), number(entry, "columns")};
    long long count = number(entry, "count"), input_scales = number(entry, "input_scales");
    printf("  %-12s %4lld x %-14s %9s  %s", text(entry, "role"), count,
           moe4_format_shape(2, shape).text, moe4_format_bytes((size_t)number(entry, "bytes")).text,
           text(entry, "format"));
    long long columns = number(entry, "group_size"), rows = number(entry, "group_rows");
    const char *scaling = text(entry, "input_scaling");
    bool is_fp8 = strstr(text(entry, "format"), "fp8") != NULL;
    if (rows > 1)
        printf(" in blocks of %lld x %lld", rows, columns);
    else if (is_fp8 && (columns == 0 || columns == shape[1]))
        printf(" by %s", columns ? "row" : "tensor");
    else if (columns > 0)
        printf(" in groups of %lld", columns);
    /* Engines scale the input of FP8 weights at run time where no scale is stored. */
    if (columns > 0 || is_fp8)
        printf(", %s, %s", text(entry, "layout"),
               input_scales == count ? "with input scales"
               : input_scales > 0    ? "some with input scales"
               : is_fp8 || scaling   ? "no input scales"
                                     : "weight-only");
    if (scaling)
        printf(", input scaling %s", scaling);
    putchar('\n');
}

static void print_variants(const json_t *names) {
    printf("  %-12s", "variants");
    for (size_t i = 0; i < json_array_size(names); i++)
        printf("%s %s", i ? "," : "", json_string_value(json_array_get(names, i)));
    puts(json_array_size(names) ? "" : " none");
}

void moe4_print_layers(const json_t *layers) {
    moe4_number_set printed = {{false}};
    for (size_t first = 0; first < json_array_size(layers); first++) {
        const json_t *layer = json_array_get(layers, first);
        const json_t *matrices = json_object_get(layer, "matrices");
        const json_t *variants = json_object_get(layer, "variants");
        const json_t *block = json_object_get(layer, "block");
        if (printed.has[number(layer, "layer")])
            continue;
        moe4_number_set alike = {{false}};
        for (size_t i = first; i < json_array_size(layers); i++) {
            const json_t *other = json_array_get(layers, i);
            if (json_equal(matrices, json_object_get(other, "matrices")) &&
                json_equal(block, json_object_get(other, "block")) &&
                json_equal(variants, json_object_get(other, "variants")))
                alike.has[number(other, "layer")] = printed.has[number(other, "layer")] = true;
        }
        moe4_print_numbers("\n", "Layer", &alike);
        printf(": %s a layer\n", moe4_format_bytes((size_t)number(layer, "bytes")).text);
        for (size_t i = 0; i < json_array_size(matrices); i++)
            print_matrices(json_array_get(matrices, i));
        moe4_print_block(block);
        print_variants(variants);
    }
}

moe4_status moe4_count_files(moe4_checkpoint *checkpoint, moe4_file_totals *totals) {
    moe4_shards *shards = moe4_checkpoint_shards(checkpoint);
    MOE4_TRY(moe4_shards_open_all(shards));
    *totals = (moe4_file_totals){.files = json_object_size(shards->positions)};
    for (size_t file = 0; file < totals->files; file++) {
        size_t count = moe4_safetensors_count(shards->files[file]);
        totals->tensors += count;
        for (size_t i = 0; i < count; i++)
            totals->bytes += moe4_safetensors_at(shards->files[file], i)->bytes;
    }
    return MOE4_OK;
}
