#include "common/checkpoint/experts.h"

#include "common/core/error.h"
#include "common/numeric/e4m3.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct loader {
    moe4_shards *shards;
    const moe4_model_config *config;
    const char *prefix;
    const moe4_arrangement *arrangement;
    json_t *known; /* the names that were read or that change no result, as keys */
} loader;

typedef struct tensor_name {
    char text[256];
} tensor_name;

/* A bank while it is filled. */
typedef struct bank_arrays {
    const void **weights;
    const void **scales;
    float *global_scales;
} bank_arrays;

static tensor_name name_of(const loader *l, const moe4_source *source, int32_t expert,
                           const char *suffix) {
    tensor_name name;
    if (l->arrangement->stacked)
        (void)snprintf(name.text, sizeof name.text, "%s%s", l->prefix, source->name);
    else
        (void)snprintf(name.text, sizeof name.text, "%s%d.%s%s", l->prefix, expert, source->name,
                       suffix);
    return name;
}

static moe4_status mark_known(loader *l, tensor_name name) {
    if (json_object_set_new_nocheck(l->known, name.text, json_null()) != 0)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", l->shards->folder);
    return MOE4_OK;
}

static moe4_status take(loader *l, tensor_name name, moe4_dtype dtype, int rank,
                        const int64_t *shape, const moe4_tensor **tensor) {
    MOE4_TRY(moe4_shards_require(l->shards, name.text, tensor));
    MOE4_TRY(moe4_tensor_expect(*tensor, dtype, rank, shape));
    return mark_known(l, name);
}

static bool has_weights(const loader *l, const moe4_source *source, const moe4_layout *layout) {
    return (layout->stacks || !l->arrangement->stacked) &&
           json_object_get(l->shards->weight_map, name_of(l, source, 0, layout->weight).text);
}

/* If no arrangement is there, the first says what is missing. */
static void choose_arrangement(loader *l) {
    const moe4_arrangement *const *choices = l->config->family->arrangements;
    for (int i = 0; i < MOE4_MAX_ALIASES && choices[i]; i++) {
        l->arrangement = choices[i];
        for (const moe4_layout *layout = moe4_layouts; layout->weight; layout++)
            for (int projection = 0; projection < MOE4_PROJECTION_COUNT; projection++)
                if (has_weights(l, &choices[i]->sources[projection], layout))
                    return;
    }
    l->arrangement = choices[0];
}

/* By the first expert's weights. The others must then agree. */
static moe4_status choose_layout(loader *l, const moe4_source *source, const moe4_layout **chosen) {
    const moe4_tensor *weights = NULL;
    for (const moe4_layout *layout = moe4_layouts; layout->weight; layout++) {
        if (!has_weights(l, source, layout))
            continue;
        MOE4_TRY(
            moe4_shards_require(l->shards, name_of(l, source, 0, layout->weight).text, &weights));
        *chosen = layout;
        if (weights->dtype == layout->weight_dtype)
            return MOE4_OK;
    }
    if (!weights)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' is missing", l->shards->folder,
                         name_of(l, source, 0, moe4_layouts->weight).text);
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s: tensor '%s' has dtype %s, expected %s",
                     weights->file, weights->name, moe4_dtypes[weights->dtype].name,
                     l->arrangement->stacked ? "BF16" : "U8 (NVFP4) or BF16");
}

static moe4_status take_weights(loader *l, const moe4_source *source, const moe4_layout *layout,
                                const moe4_bank *bank, int32_t expert, const void **weights) {
    int64_t row_bits = bank->columns * moe4_formats[layout->format].weight_bits;
    const int64_t stacked_shape[] = {bank->experts, bank->rows * source->parts,
                                     row_bits / moe4_dtypes[layout->weight_dtype].bits};
    bool stacked = l->arrangement->stacked;
    const moe4_tensor *tensor;
    MOE4_TRY(take(l, name_of(l, source, expert, layout->weight), layout->weight_dtype,
                  stacked ? 3 : 2, stacked ? stacked_shape : stacked_shape + 1, &tensor));
    int64_t matrices_before = (stacked ? expert : 0) * source->parts + source->part;
    *weights = (const uint8_t *)tensor->data + matrices_before * bank->rows * (row_bits / 8);
    return MOE4_OK;
}

static moe4_status take_scales(loader *l, tensor_name name, const moe4_bank *bank,
                               const void **scales) {
    const int64_t shape[] = {bank->rows, bank->columns / moe4_formats[bank->format].scale_columns};
    const moe4_tensor *tensor;
    MOE4_TRY(take(l, name, MOE4_F8_E4M3, 2, shape, &tensor));
    *scales = tensor->data;
    static const uint8_t e4m3_nans[] = {MOE4_E4M3_NAN, MOE4_E4M3_NAN | MOE4_E4M3_SIGN};
    for (size_t i = 0; i < sizeof e4m3_nans; i++) {
        const uint8_t *found = memchr(tensor->data, e4m3_nans[i], tensor->bytes);
        if (!found)
            continue;
        int64_t at = found - (const uint8_t *)tensor->data;
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' is not finite: NaN at %s", tensor->file,
                         tensor->name,
                         moe4_format_shape(2, (int64_t[]){at / shape[1], at % shape[1]}).text);
    }
    return MOE4_OK;
}

static moe4_status take_global_scale(loader *l, tensor_name name, float *scale) {
    const moe4_tensor *tensor;
    MOE4_TRY(take(l, name, MOE4_F32, 0, NULL, &tensor));
    memcpy(scale, tensor->data, sizeof *scale);
    if (!isfinite(*scale))
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' is not finite: %g", tensor->file,
                         tensor->name, (double)*scale);
    return MOE4_OK;
}

static moe4_status load_matrix(loader *l, const moe4_source *source, const moe4_layout *layout,
                               const moe4_bank *bank, int32_t expert, bank_arrays arrays) {
    MOE4_TRY(take_weights(l, source, layout, bank, expert, &arrays.weights[expert]));
    arrays.global_scales[expert] = 1;
    if (arrays.scales)
        MOE4_TRY(take_scales(l, name_of(l, source, expert, layout->scale), bank,
                             &arrays.scales[expert]));
    if (layout->global_scale)
        MOE4_TRY(take_global_scale(l, name_of(l, source, expert, layout->global_scale),
                                   &arrays.global_scales[expert]));
    for (int i = 0; i < MOE4_MAX_ALIASES && layout->unused[i]; i++)
        MOE4_TRY(mark_known(l, name_of(l, source, expert, layout->unused[i])));
    return MOE4_OK;
}

static moe4_status load_bank(loader *l, moe4_projection projection, moe4_bank *bank) {
    const moe4_model_config *config = l->config;
    const moe4_source *source = &l->arrangement->sources[projection];
    const moe4_layout *layout = NULL;
    MOE4_TRY(choose_layout(l, source, &layout));
    size_t count = (size_t)config->experts;
    bank_arrays arrays = {calloc(count, sizeof *arrays.weights),
                          layout->scale ? calloc(count, sizeof *arrays.scales) : NULL,
                          calloc(count, sizeof *arrays.global_scales)};
    *bank = (moe4_bank){.size = sizeof *bank,
                        .format = layout->format,
                        .experts = (int32_t)config->experts,
                        .rows = projection == MOE4_DOWN ? config->hidden : config->intermediate,
                        .columns = projection == MOE4_DOWN ? config->intermediate : config->hidden,
                        .weights = arrays.weights,
                        .scales = arrays.scales,
                        .global_scales = arrays.global_scales};
    if (!arrays.weights || (layout->scale && !arrays.scales) || !arrays.global_scales)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", l->shards->folder);
    for (int32_t expert = 0; expert < bank->experts; expert++)
        MOE4_TRY(load_matrix(l, source, layout, bank, expert, arrays));
    return MOE4_OK;
}

/* A bias, AWQ's pre_quant_scale or one expert too many would otherwise be dropped in silence. */
static moe4_status refuse_unread(const loader *l) {
    size_t length = strlen(l->prefix);
    const char *name;
    json_t *file;
    json_object_foreach(l->shards->weight_map, name, file) {
        if (strncmp(name, l->prefix, length) != 0 || json_object_get(l->known, name))
            continue;
        long expert = strtol(name + length, NULL, 10);
        if (expert >= l->config->experts)
            return MOE4_FAIL(MOE4_ERROR_FILE,
                             "%s: tensor '%s' contradicts config.json, which has %d experts",
                             l->shards->folder, name, (int)l->config->experts);
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "%s: unsupported tensor '%s'; the result would be wrong without it",
                         l->shards->folder, name);
    }
    return MOE4_OK;
}

static moe4_status load_banks(loader *l, moe4_bank *banks) {
    choose_arrangement(l);
    for (int projection = 0; projection < MOE4_PROJECTION_COUNT; projection++)
        MOE4_TRY(load_bank(l, (moe4_projection)projection, &banks[projection]));
    if (banks[MOE4_GATE].format != banks[MOE4_UP].format)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "%s: '%s*' has gate in %s and up in %s, which must have one format",
                         l->shards->folder, l->prefix, moe4_formats[banks[MOE4_GATE].format].name,
                         moe4_formats[banks[MOE4_UP].format].name);
    return refuse_unread(l);
}

moe4_status moe4_experts_load(moe4_shards *shards, const moe4_model_config *config,
                              const char *prefix, moe4_loaded_experts *experts) {
    *experts = (moe4_loaded_experts){0};
    loader l = {.shards = shards, .config = config, .prefix = prefix, .known = json_object()};
    moe4_status status = load_banks(&l, experts->banks);
    json_decref(l.known);
    if (status != MOE4_OK)
        moe4_experts_free(experts);
    return status;
}

void moe4_experts_free(moe4_loaded_experts *experts) {
    for (int projection = 0; projection < MOE4_PROJECTION_COUNT; projection++) {
        free((void *)experts->banks[projection].weights);
        free((void *)experts->banks[projection].scales);
        free((void *)experts->banks[projection].global_scales);
    }
    *experts = (moe4_loaded_experts){0};
}
