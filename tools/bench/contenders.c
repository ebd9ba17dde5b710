/* From the lists of formats, group sizes and variants to the layers that are timed. */
#include "tools/bench/layers.h"
#include "tools/bench/name_list.h"

#include <inttypes.h>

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

static moe4_status add_contenders(moe4_layer_bench *bench, moe4_format format, int64_t group_size,
                                  uint64_t variants) {
    for (int row = 0; row < moe4_variant_count; row++) {
        if (!(variants >> row & 1) || !moe4_variant_takes_format(&moe4_variants[row], format))
            continue;
        if (bench->contender_count == MOE4_MAX_CONTENDERS)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the options name more than %d layers",
                             MOE4_MAX_CONTENDERS);
        bench->contenders[bench->contender_count++] =
            (moe4_contender){format, (int32_t)group_size, &moe4_variants[row]};
    }
    return MOE4_OK;
}

moe4_status moe4_choose_contenders(moe4_layer_bench *bench, const char *formats,
                                   const moe4_integer_list *group_sizes, const char *variants) {
    uint64_t chosen_formats = 0, chosen_variants = 0;
    bench->contender_count = 0;
    MOE4_TRY(moe4_parse_name_list(formats, MOE4_FORMAT_COUNT, find_format, &chosen_formats));
    MOE4_TRY(moe4_parse_name_list(variants, moe4_variant_count, find_variant, &chosen_variants));
    for (int i = 0; i < group_sizes->count; i++) {
        int64_t size = group_sizes->values[i];
        if (size != 32 && size != 64 && size != 128)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "--group-size is %" PRId64 ", but must be 32, 64 or 128", size);
    }
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++) {
        bool is_affine = moe4_formats[format].is_affine;
        int sizes = !(chosen_formats >> format & 1) ? 0 : is_affine ? group_sizes->count : 1;
        for (int i = 0; i < sizes; i++)
            MOE4_TRY(add_contenders(bench, (moe4_format)format,
                                    is_affine ? group_sizes->values[i] : 0, chosen_variants));
    }
    if (bench->contender_count == 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "--variant %s needs --format nvfp4, not %s", variants,
                         formats);
    return MOE4_OK;
}
