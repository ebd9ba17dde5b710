#include "checkpoint/quantization.h"

#include "checkpoint/io/json_file.h"
#include "common/base/check.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define UNSUPPORTED(...) MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "unsupported quantization: " __VA_ARGS__)

enum { MLX_GROUP = 64 }; /* its default */

/* Leaves `number` as it is if the key is absent. */
static moe4_status read_number(const json_t *settings, const char *key, double *number) {
    const json_t *value = moe4_json_member(settings, key);
    if (value && !json_is_real(value))
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s is not a number", key);
    if (value)
        *number = json_real_value(value);
    return MOE4_OK;
}

/* For messages: the method's schemes, or with NULL the methods but MLX, as "a, b, c". */
static moe4_path known_names(const moe4_quant_method *method) {
    moe4_path list = {""};
    char *end = list.text;
    for (const moe4_layout_row *layout = moe4_layouts; layout->method; layout++) {
        const char *name = layout->method->name;
        if (method ? layout->method != method
                   : layout->method == &moe4_mlx_method || moe4_find_layout(name, NULL) != layout)
            continue;
        end = stpcpy(end, end > list.text ? ", " : "");
        for (const char *at = method ? layout->schemes : name; *at; at++)
            end = stpcpy(end, *at == ' ' ? ", " : (char[]){*at, '\0'});
    }
    return list;
}

/* Leaves `layout` as it is if the settings name no scheme, or a mix of them. */
static moe4_status read_scheme(const moe4_quant_method *method, const json_t *settings,
                               const moe4_layout_row **layout) {
    const char *named = NULL;
    for (int i = 0; i < 2 && method->scheme_keys[i]; i++) {
        const char *key = method->scheme_keys[i];
        const json_t *value = moe4_json_member(settings, key);
        const char *scheme = moe4_json_string_of(value);
        if (!value || moe4_matches(scheme, method->mixed))
            continue;
        const moe4_layout_row *found = moe4_find_layout(method->name, scheme);
        if (!found)
            return UNSUPPORTED("%s is '%s', and of %s moe4 reads %s", key, scheme, method->name,
                               known_names(method).text);
        if (named && found != *layout)
            return UNSUPPORTED("%s is '%s', but %s is '%s'", key, scheme, method->scheme_keys[0],
                               named);
        *layout = found;
        named = scheme;
    }
    return MOE4_OK;
}

bool moe4_set_affine_width(moe4_matrix *matrix, double bits) {
    for (moe4_format format = 0; format < (int)MOE4_FORMAT_COUNT; format++) {
        if (moe4_formats[format].is_affine && moe4_formats[format].weight_bits == bits) {
            matrix->format = format;
            return true;
        }
    }
    return false;
}

void moe4_set_layout(moe4_matrix *matrix, const moe4_layout_row *layout) {
    matrix->layout = layout;
    matrix->format = layout->format;
    const moe4_format_row *format = &moe4_formats[layout->format];
    matrix->scale_rows = 1;
    matrix->scale_columns = format->is_affine ? MLX_GROUP : format->scales.columns;
}

/* ---- MLX ---- */

static moe4_status set_mlx_affine(double bits, double group, moe4_matrix *matrix) {
    if (group != 32 && group != 64 && group != 128)
        return UNSUPPORTED("group_size is %g, and MLX's affine groups are 32, 64 and 128", group);
    matrix->scale_columns = (int32_t)group;
    if (moe4_set_affine_width(matrix, bits))
        return MOE4_OK;
    return UNSUPPORTED("bits is %g, and MLX's affine widths are 2, 3, 4, 5, 6 and 8", bits);
}

static moe4_status read_mlx(const json_t *settings, moe4_matrix *matrix) {
    const moe4_layout_row *layout = moe4_find_layout(moe4_mlx_method.name, NULL);
    double bits = 4, group = MLX_GROUP;
    MOE4_TRY(read_number(settings, "bits", &bits));
    MOE4_TRY(read_number(settings, "group_size", &group));
    MOE4_TRY(read_scheme(&moe4_mlx_method, settings, &layout));
    moe4_set_layout(matrix, layout);
    return moe4_formats[layout->format].is_affine ? set_mlx_affine(bits, group, matrix) : MOE4_OK;
}

/* As mlx-lm does for a module that the config does not name. False if no layout has such shapes. */
static bool infer_mlx(const moe4_tensor *weights, const moe4_tensor *scales, moe4_matrix *matrix) {
    if (!weights || !scales || weights->rank == 0 || scales->rank == 0)
        return false;
    double columns = (double)matrix->columns;
    double bits = (double)weights->shape[weights->rank - 1] * 32 / columns;
    double group = columns / fmax(1, (double)scales->shape[scales->rank - 1]);
    for (const moe4_layout_row *layout = moe4_layouts; layout->method; layout++) {
        const moe4_format_row *format = &moe4_formats[layout->format];
        if (layout->method != &moe4_mlx_method ||
            format->is_affine == (moe4_dtypes[scales->dtype].bits == 8))
            continue;
        moe4_set_layout(matrix, layout);
        if (format->is_affine ? set_mlx_affine(bits, group, matrix) == MOE4_OK
                              : bits == format->weight_bits && group == matrix->scale_columns)
            return true;
    }
    return false;
}

moe4_status moe4_quantization_of_mlx(const moe4_quantization *quantization,
                                     const moe4_tensor *weights, const moe4_tensor *scales,
                                     moe4_matrix *matrix) {
    if (!quantization->mlx)
        return UNSUPPORTED("'%s' is packed in U32, but config.json has no MLX `quantization`",
                           matrix->module.text);
    /* An override inherits nothing, not even the mode. */
    const json_t *own = json_object_get(quantization->mlx, matrix->module.text);
    if (!own && infer_mlx(weights, scales, matrix))
        return MOE4_OK;
    return moe4_in_context(matrix->module.text,
                           read_mlx(json_is_object(own) ? own : quantization->mlx, matrix));
}

/* ---- The others. Tensors are checked too, so settings that are absent hide nothing. ---- */

/* Settings that name no scheme mean the method's first layout. */
static moe4_status name_layout(const moe4_quant_method *method, const json_t *settings,
                               moe4_quantization *quantization) {
    if (moe4_matches(moe4_json_string_of(moe4_json_member(settings, method->scheme_keys[0])),
                     method->mixed))
        return MOE4_OK;
    const moe4_layout_row *layout = moe4_find_layout(method->name, NULL);
    MOE4_TRY(read_scheme(method, settings, &layout));
    quantization->named |= moe4_layout_bit(layout);
    double own = moe4_formats[layout->format].scales.columns, group = own;
    if (method == &moe4_modelopt_method)
        MOE4_TRY(read_number(settings, "group_size", &group));
    if (own != 0 && group != own)
        return UNSUPPORTED("group_size is %g, and %.*s's is %g", group,
                           (int)strcspn(layout->schemes, " "), layout->schemes, own);
    return MOE4_OK;
}

/* Tools nest their schemes under a group, a module or "quantization". */
static moe4_status read_nested(const moe4_quant_method *method, const json_t *settings, int depth,
                               bool in_block, moe4_integer_scheme integers,
                               moe4_quantization *quantization) {
    static const char UNAPPLIED[] = "transform_config moe_sparsity_config weight_scale_encoding "
                                    "output_activations pre_quant_scale rotation adapter "
                                    "is_marlin_format";
    const moe4_layout_row *layout = NULL;
    if (in_block && method && method->mixed && read_scheme(method, settings, &layout) == MOE4_OK &&
        layout)
        quantization->named |= moe4_layout_bit(layout);
    const moe4_integer_scheme *own =
        moe4_read_integer_scheme(settings, &integers) ? &integers : NULL;
    MOE4_TRY(moe4_state_scheme(settings, own, &quantization->model));
    if (in_block)
        MOE4_TRY(moe4_state_scheme(settings, own, &quantization->block));
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)settings, key, value) {
        bool is_unset = json_is_null(value) || json_is_false(value) ||
                        (json_is_object(value) && json_object_size(value) == 0);
        if (in_block && !is_unset && moe4_matches(key, UNAPPLIED))
            return UNSUPPORTED("%s is set, which moe4 does not apply", key);
        /* Activations stay in bf16 there, and a pre_quant_scale is a tensor that nothing reads. */
        if (!is_unset && moe4_matches(key, UNAPPLIED) && !moe4_matches(key, "output_* pre_quant_*"))
            (void)snprintf(quantization->unapplied, sizeof quantization->unapplied, "%s", key);
        if (depth > 0 && json_is_object(value) && !moe4_matches(key, "*_activations kv_cache*"))
            MOE4_TRY(read_nested(method, value, depth - 1,
                                 in_block && !moe4_is_outside_blocks(key, value), integers,
                                 quantization));
    }
    return MOE4_OK;
}

static moe4_status read_method(const json_t *settings, const moe4_quant_method **method,
                               moe4_quantization *quantization) {
    const json_t *stated = moe4_json_member(settings, "quant_method");
    if (!stated && moe4_json_member(settings, "bits")) {
        quantization->mlx = quantization->mlx ? quantization->mlx : settings;
        return read_mlx(settings, &(moe4_matrix){0});
    }
    const char *name = moe4_json_string_of(stated);
    const moe4_layout_row *layout =
        moe4_find_layout(!stated || moe4_matches(name, "modelopt*") ? "modelopt" : name, NULL);
    if (!layout || layout->method == &moe4_mlx_method)
        return UNSUPPORTED("quant_method is '%s', and moe4 reads %s and MLX's", name,
                           known_names(NULL).text);
    *method = layout->method;
    for (const moe4_layout_row *each = moe4_layouts; each->method; each++)
        quantization->of_methods |= each->method == *method ? moe4_layout_bit(each) : 0;
    const json_t *inner = moe4_json_member(settings, "quantization");
    if (inner)
        MOE4_TRY(name_layout(*method, inner, quantization));
    if (inner && !moe4_json_member(settings, (*method)->scheme_keys[0]))
        return MOE4_OK;
    return name_layout(*method, settings, quantization);
}

/* A scheme that moe4 does not know may be that of other modules, so its refusal is kept. */
static moe4_status keep_unknown(const char *file, moe4_status status,
                                moe4_quantization *quantization) {
    if (status != MOE4_ERROR_UNSUPPORTED)
        return status;
    (void)snprintf(quantization->unknown, sizeof quantization->unknown, "%s: %s", file,
                   moe4_last_error());
    return MOE4_OK;
}

static moe4_status read_settings(const char *file, const json_t *settings,
                                 moe4_quantization *quantization) {
    /* These leave a module of floats as it is. Others, such as BitNet, quantize it as it runs. */
    static const char STORE_CODES[] =
        "aqlm auto-round bitsandbytes eetq fbgemm_fp8 hqq quark w4afp8";
    const moe4_quant_method *method = NULL;
    if (!settings)
        return MOE4_OK;
    moe4_status status = read_method(settings, &method, quantization);
    if (method || !moe4_json_member(settings, "quant_method") ||
        moe4_matches(moe4_json_string_of(moe4_json_member(settings, "quant_method")), STORE_CODES))
        status = keep_unknown(file, status, quantization);
    MOE4_TRY(status);
    uint64_t both = moe4_layout_bit(moe4_find_layout("gptq", "gptq")) |
                    moe4_layout_bit(moe4_find_layout("gptq", "gptq_v2"));
    if ((quantization->named & both) == both)
        return UNSUPPORTED("the model's settings name both gptq and gptq_v2, whose zero points "
                           "differ by 1; give each the same checkpoint_format");
    return read_nested(method, settings, 3, true, (moe4_integer_scheme){0}, quantization);
}

moe4_status moe4_quantization_from_modelopts_file(json_t *root, moe4_quantization *quantization) {
    const json_t *mlx = quantization->mlx; /* nothing may be borrowed from `root` */
    moe4_status status = read_settings("hf_quant_config.json", root, quantization);
    quantization->mlx = mlx;
    return status;
}

moe4_status moe4_quantization_from_gptqs_file(json_t *root, moe4_quantization *quantization) {
    if (!moe4_json_member(root, "quant_method") &&
        json_object_set_new(root, "quant_method", json_string("gptq")) != 0)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory");
    return read_settings("quantize_config.json", root, quantization);
}

/* Engines differ in which of these places they read first, so all count. Beside MLX's own settings
 * the others are those of the model that it converted. */
moe4_status moe4_quantization_from_config(const json_t *root, moe4_quantization *quantization) {
    static const char FILE_NAME[] = "config.json";
    const json_t *own = moe4_json_setting(root, "quantization");
    if (moe4_json_member(own, "bits")) {
        quantization->mlx = own;
        return keep_unknown(FILE_NAME, read_mlx(own, &(moe4_matrix){0}), quantization);
    }
    const json_t *inner = moe4_json_member(root, "text_config");
    MOE4_TRY(
        read_settings(FILE_NAME, moe4_json_member(inner, "quantization_config"), quantization));
    MOE4_TRY(read_settings(FILE_NAME, moe4_json_member(root, "quantization_config"), quantization));
    return read_settings(FILE_NAME, moe4_json_setting(root, "compression_config"), quantization);
}
