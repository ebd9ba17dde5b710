#include "checkpoint/stated_schemes.h"

#include "checkpoint/io/json_file.h"
#include "checkpoint/layouts.h"
#include "common/base/error.h"

#include <string.h>

static bool says(const json_t *scheme, const char *key, const char *values) {
    return moe4_matches(moe4_json_string_of(moe4_json_member(scheme, key)), values);
}

/* 0 for what is no size. Tools write -1 for a whole row. */
static int32_t size_of(const json_t *value) {
    double size = moe4_json_number_of(value);
    if (size == -1 || size >= MOE4_WHOLE)
        return MOE4_WHOLE;
    return size >= 1 && size == (int32_t)size ? (int32_t)size : 0;
}

static moe4_stated_block block_of(const json_t *scheme) {
    const json_t *sides = moe4_json_member(scheme, "weight_block_size");
    int32_t group = size_of(moe4_json_member(scheme, "group_size"));
    sides = sides ? sides : moe4_json_member(scheme, "block_structure");
    if (sides)
        return (moe4_stated_block){size_of(json_array_get(sides, 0)),
                                   size_of(json_array_get(sides, 1))};
    if (says(scheme, "quant_algo", MOE4_MODELOPT_BLOCKS))
        return (moe4_stated_block){group ? group : 128, group ? group : 128};
    if (says(scheme, "strategy", "channel") || says(scheme, "quant_algo", "FP8_PER_CHANNEL*"))
        return (moe4_stated_block){1, MOE4_WHOLE};
    return (moe4_stated_block){1, group};
}

static const json_t *either_member(const json_t *scheme, const char *key, const char *other) {
    const json_t *value = moe4_json_member(scheme, key);
    return value ? value : moe4_json_member(scheme, other);
}

bool moe4_read_integer_scheme(const json_t *scheme, moe4_integer_scheme *integers) {
    const json_t *width = either_member(scheme, "bits", "num_bits");
    const json_t *symmetry = either_member(scheme, "sym", "symmetric");
    const json_t *order = either_member(scheme, "desc_act", "actorder");
    if (width)
        integers->bits = says(scheme, "type", "float") ? 0 : size_of(width);
    if (symmetry) {
        integers->symmetric = json_is_true(symmetry);
        integers->asymmetric = json_is_false(symmetry);
    }
    if (order)
        integers->reordered = json_is_true(order) || says(scheme, "actorder", "group dynamic");
    return (width || symmetry || order) && integers->bits && integers->bits <= 8;
}

/* ---- Activations. A dynamic scale for the whole tensor would depend on other tokens, so it
 * becomes one for each token. ---- */

static void state_modelopts_scaling(const json_t *scheme, unsigned *scalings) {
    static const struct {
        const char *algorithm;
        moe4_weight_kind weights;
        moe4_input_scaling scaling;
    } ROWS[] = {{"FP8", MOE4_WEIGHTS_BY_TENSOR, MOE4_SCALING_STATIC},
                {"FP8_PER_CHANNEL*", MOE4_WEIGHTS_BY_ROW, MOE4_SCALING_TOKEN},
                {"W4A8_MXFP4_FP8", MOE4_WEIGHTS_MXFP4, MOE4_SCALING_STATIC}};
    for (size_t i = 0; i < sizeof ROWS / sizeof *ROWS; i++)
        if (says(scheme, "quant_algo", ROWS[i].algorithm))
            scalings[ROWS[i].weights] |= 1u << ROWS[i].scaling;
}

static void state_fp8s_scaling(const json_t *scheme, unsigned *scalings) {
    bool is_static = says(scheme, "activation_scheme", "static");
    moe4_input_scaling of_groups =
        says(scheme, "scale_fmt", "ue8m0") ? MOE4_SCALING_POWER_OF_TWO : MOE4_SCALING_GROUP;
    for (moe4_weight_kind kind = 0; kind < MOE4_WEIGHT_KINDS; kind++) {
        moe4_input_scaling dynamic =
            kind == MOE4_WEIGHTS_BY_TENSOR ? MOE4_SCALING_TOKEN : of_groups;
        scalings[kind] |= 1u << (is_static ? MOE4_SCALING_STATIC : dynamic);
    }
}

static moe4_weight_kind kind_of(const json_t *weights) {
    if (size_of(moe4_json_member(weights, "num_bits")) != 8)
        return MOE4_WEIGHTS_MXFP4;
    if (says(weights, "strategy", "channel"))
        return MOE4_WEIGHTS_BY_ROW;
    return block_of(weights).columns ? MOE4_WEIGHTS_BY_BLOCK : MOE4_WEIGHTS_BY_TENSOR;
}

/* Of one of compressed-tensors' config_groups. ModelOpt writes them too, and tells MXFP8 only by
 * its groups of 32. */
static void state_groups_scaling(const json_t *scheme, unsigned *scalings) {
    const json_t *weights = moe4_json_member(scheme, "weights");
    const json_t *inputs = moe4_json_member(scheme, "input_activations");
    if (!says(weights, "type", "float") || !says(inputs, "type", "float") ||
        size_of(moe4_json_member(inputs, "num_bits")) != 8)
        return;
    int32_t group = size_of(moe4_json_member(inputs, "group_size"));
    bool is_mx = group == 32 || says(inputs, "scale_dtype", "*uint8 *e8m0fnu");
    moe4_input_scaling scaling = is_mx ? MOE4_SCALING_POWER_OF_TWO : MOE4_SCALING_GROUP;
    if (group == 0 || group == MOE4_WHOLE)
        scaling = json_is_true(moe4_json_member(inputs, "dynamic")) ? MOE4_SCALING_TOKEN
                                                                    : MOE4_SCALING_STATIC;
    scalings[kind_of(weights)] |= 1u << scaling;
}

moe4_status moe4_state_scheme(const json_t *scheme, const moe4_integer_scheme *integers,
                              moe4_stated *stated) {
    if (integers) {
        stated->widths |= 1u << integers->bits;
        stated->of_width[integers->bits].symmetric |= integers->symmetric ? MOE4_ALL : MOE4_NONE;
        stated->of_width[integers->bits].asymmetric |= integers->asymmetric ? MOE4_ALL : MOE4_NONE;
        stated->of_width[integers->bits].reordered |= integers->reordered ? MOE4_ALL : MOE4_NONE;
    }
    state_modelopts_scaling(scheme, stated->scalings);
    state_groups_scaling(scheme, stated->scalings);
    if (says(scheme, "quant_method", "fp8"))
        state_fp8s_scaling(scheme, stated->scalings);
    stated->by_tensor |=
        says(scheme, "strategy", "tensor") ||
        says(scheme, "quant_algo", "FP8 MIXED_PRECISION *NVFP4*") ||
        (says(scheme, "quant_method", "fp8") && !moe4_json_member(scheme, "weight_block_size"));
    moe4_stated_block block = block_of(scheme);
    for (int i = 0; i < stated->count; i++)
        if (stated->blocks[i].rows == block.rows && stated->blocks[i].columns == block.columns)
            return MOE4_OK;
    if (!block.rows || !block.columns)
        return MOE4_OK;
    if (stated->count == MOE4_MAX_STATED_BLOCKS)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "the sizes of groups are past the limit of %d",
                         MOE4_MAX_STATED_BLOCKS);
    stated->blocks[stated->count++] = block;
    return MOE4_OK;
}

/* Whether every name that a regular expression, a glob or a name matches has a word that no block's
 * has. A word in brackets may be left out, and so does not count. */
static bool names_other_modules(const char *pattern) {
    static const char *const WORDS[] = {"attn",    "attention", "q_proj",        "k_proj",
                                        "v_proj",  "o_proj",    "in_proj",       "out_proj",
                                        "lm_head", "embed",     ".mlp.up_proj",  ".mlp.gate_proj",
                                        "vision",  "visual",    ".mlp.down_proj"};
    bool found = false;
    int depth = 0;
    for (const char *at = pattern; *at; at++) {
        depth += (*at == '(' || *at == '[') - (*at == ')' || *at == ']');
        if (depth <= 0 && *at == '|')
            return false;
        for (size_t i = 0; depth == 0 && i < sizeof WORDS / sizeof *WORDS; i++)
            found |= strncmp(at, WORDS[i], strlen(WORDS[i])) == 0;
    }
    return found;
}

bool moe4_is_outside_blocks(const char *key, const json_t *settings) {
    const json_t *targets = moe4_json_member(settings, "targets");
    for (size_t i = 0; i < json_array_size(targets); i++)
        if (!names_other_modules(moe4_json_string_of(json_array_get(targets, i))))
            return false;
    return targets ? json_array_size(targets) > 0 : names_other_modules(key);
}
