#include "common/checkpoint/quantization.h"

#include "common/checkpoint/json_file.h"
#include "common/core/check.h"
#include "common/numeric/nvfp4.h"

#include <string.h>

#define UNSUPPORTED(...) MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "unsupported quantization: " __VA_ARGS__)

static bool says(const json_t *value, const char *text) {
    return strcmp(moe4_json_string_of(value), text) == 0;
}

/* Leaves `number` as it is if the key is absent. */
static moe4_status read_number(const json_t *settings, const char *key, double *number) {
    const json_t *value = moe4_json_member(settings, key);
    if (value && !json_is_real(value))
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s is not a number", key);
    if (value)
        *number = json_real_value(value);
    return MOE4_OK;
}

/* ---- MLX ---- */

static moe4_status read_mlx_affine(const json_t *settings, moe4_matrix *matrix) {
    static const struct {
        double bits;
        moe4_format format;
    } widths[] = {{2, MOE4_FORMAT_AFFINE2}, {3, MOE4_FORMAT_AFFINE3}, {4, MOE4_FORMAT_AFFINE4},
                  {5, MOE4_FORMAT_AFFINE5}, {6, MOE4_FORMAT_AFFINE6}, {8, MOE4_FORMAT_AFFINE8}};
    double bits = 4, group = 64;
    MOE4_TRY(read_number(settings, "bits", &bits));
    MOE4_TRY(read_number(settings, "group_size", &group));
    if (group != 32 && group != 64 && group != 128)
        return UNSUPPORTED("group_size is %g, and MLX's affine groups are 32, 64 and 128", group);
    matrix->layout = MOE4_LAYOUT_MLX_AFFINE;
    matrix->scale_columns = (int32_t)group;
    for (size_t i = 0; i < sizeof widths / sizeof *widths; i++) {
        matrix->format = widths[i].format;
        if (widths[i].bits == bits)
            return MOE4_OK;
    }
    return UNSUPPORTED("bits is %g, and MLX's affine widths are 2, 3, 4, 5, 6 and 8", bits);
}

static moe4_status read_mlx(const json_t *settings, moe4_matrix *matrix) {
    const json_t *mode = moe4_json_member(settings, "mode");
    if (!mode || says(mode, "affine"))
        return read_mlx_affine(settings, matrix);
    if (!says(mode, "nvfp4") && !says(mode, "mxfp4"))
        return UNSUPPORTED("MLX's mode is '%s', and moe4 reads affine, nvfp4 and mxfp4",
                           moe4_json_string_of(mode));
    matrix->layout = says(mode, "nvfp4") ? MOE4_LAYOUT_MLX_NVFP4 : MOE4_LAYOUT_MLX_MXFP4;
    matrix->format = moe4_layout_rows[matrix->layout].format;
    matrix->scale_columns = moe4_layout_rows[matrix->layout].scale_columns;
    return MOE4_OK;
}

moe4_status moe4_quantization_of_mlx(const moe4_quantization *quantization, moe4_matrix *matrix) {
    if (!quantization->mlx)
        return UNSUPPORTED("'%s' is packed in U32, but config.json has no MLX `quantization`",
                           matrix->module.text);
    /* An override inherits nothing, not even the mode. */
    const json_t *own = json_object_get(quantization->mlx, matrix->module.text);
    return moe4_in_context(matrix->module.text,
                           read_mlx(json_is_object(own) ? own : quantization->mlx, matrix));
}

/* ---- The others. Tensors are checked too, so settings that are absent hide nothing. ---- */

static moe4_status read_modelopt(const json_t *settings, moe4_quantization *quantization) {
    const json_t *algorithm = moe4_json_member(settings, "quant_algo");
    bool mixed = says(algorithm, "MIXED_PRECISION");
    quantization->mixed |= mixed;
    if (algorithm && !mixed && !says(algorithm, "NVFP4") && !says(algorithm, "W4A16_NVFP4"))
        return UNSUPPORTED(
            "quant_algo is '%s', and moe4 reads NVFP4, W4A16_NVFP4 and MIXED_PRECISION",
            moe4_json_string_of(algorithm));
    double group = MOE4_NVFP4_BLOCK;
    MOE4_TRY(read_number(settings, "group_size", &group));
    if (group != MOE4_NVFP4_BLOCK)
        return UNSUPPORTED("group_size is %g, and NVFP4's is %d", group, MOE4_NVFP4_BLOCK);
    return MOE4_OK;
}

static moe4_status check_compressed_tensors(const json_t *settings) {
    const json_t *format = moe4_json_member(settings, "format");
    if (format && !says(format, "nvfp4-pack-quantized") && !says(format, "mixed-precision"))
        return UNSUPPORTED("compressed-tensors' format is '%s', and moe4 reads "
                           "nvfp4-pack-quantized",
                           moe4_json_string_of(format));
    if (json_object_size(moe4_json_member(settings, "transform_config")) > 0)
        return UNSUPPORTED("moe4 does not apply the rotations of transform_config");
    return MOE4_OK;
}

moe4_status moe4_quantization_from_config(const json_t *root, moe4_quantization *quantization) {
    const json_t *own = moe4_json_setting(root, "quantization");
    const json_t *settings = moe4_json_setting(root, "quantization_config");
    const json_t *method = moe4_json_member(settings, "quant_method");
    if (moe4_json_member(own, "bits"))
        quantization->mlx = own;
    else if (!method && moe4_json_member(settings, "bits"))
        quantization->mlx = settings;
    if (quantization->mlx)
        return read_mlx(quantization->mlx, &(moe4_matrix){0});
    if (!method || strncmp(moe4_json_string_of(method), "modelopt", strlen("modelopt")) == 0)
        return read_modelopt(settings, quantization);
    if (says(method, "compressed-tensors"))
        return check_compressed_tensors(settings);
    if (says(method, "mxfp4"))
        return MOE4_OK;
    return UNSUPPORTED(
        "quant_method is '%s', and moe4 reads modelopt, compressed-tensors, mxfp4 and MLX's",
        moe4_json_string_of(method));
}

moe4_status moe4_quantization_from_modelopt(const json_t *root, moe4_quantization *quantization) {
    return read_modelopt(moe4_json_member(root, "quantization"), quantization);
}
