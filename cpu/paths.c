/* The ways in which the CPU computes sums. All give the same bits. */
#include "common/base/error.h"
#include "common/tables/names.h"
#include "cpu/device.h"
#include "cpu/marlin/product.h"

const moe4_cpu_path_row moe4_cpu_paths[MOE4_CPU_PATH_COUNT] = {
    [MOE4_CPU_AUTO] = {.name = "auto"},
    [MOE4_CPU_PLAIN] = {"plain", NULL, moe4_chains_ref, moe4_lanes2_ref, moe4_lanes16_ref,
                        moe4_promoted_ref, MOE4_STEP_PRODUCT_COST, moe4_f16_chains_ref,
                        moe4_fp4_chains_ref},
#ifdef __x86_64__
    [MOE4_CPU_AVX2] = {"avx2", moe4_has_avx2, moe4_chains_avx2, moe4_lanes2_avx2, moe4_lanes16_avx2,
                       moe4_promoted_avx2, 1, moe4_f16_chains_avx2, moe4_fp4_chains_avx2},
    [MOE4_CPU_AVX512] = {"avx512", moe4_has_avx512, moe4_chains_avx512, moe4_lanes2_avx2,
                         moe4_lanes16_avx2, moe4_promoted_avx512, 1, moe4_f16_chains_avx2,
                         moe4_fp4_chains_avx2},
#else
    [MOE4_CPU_AVX2] = {.name = "avx2", .is_available = moe4_has_avx2},
    [MOE4_CPU_AVX512] = {.name = "avx512", .is_available = moe4_has_avx512},
#endif
};

void moe4_cpu_sum(const moe4_cpu_path_row *path, moe4_sum_rule rule,
                  const moe4_profile_row *profile, const moe4_row_block *block,
                  const moe4_inputs *inputs, float (*sums)[MOE4_BLOCK_ROWS]) {
    switch (rule) {
    case MOE4_SUM_CHAIN:
        path->chains(&profile->step16, block, inputs, sums);
        break;
    case MOE4_SUM_LANES_2:
        path->lanes2(NULL, block, inputs, sums);
        break;
    case MOE4_SUM_LANES_16:
        path->lanes16(NULL, block, inputs, sums);
        break;
    case MOE4_SUM_SPLIT_CHAINS:
        moe4_split_chains(path->chains, &profile->step16, block, inputs, sums);
        break;
    case MOE4_SUM_FP4_UNIT:
        path->fp4_chains(NULL, block, inputs, sums);
        break;
    case MOE4_SUM_WARPS:
        moe4_marlin_sums(path->chains, &profile->step16, block, inputs, sums);
        break;
    case MOE4_SUM_PROMOTED:
        path->promoted(inputs->promotion.widens ? &profile->step16 : &profile->step8, block, inputs,
                       sums);
        break;
    }
}

moe4_status moe4_find_cpu_path(const char *name, moe4_cpu_path *path) {
    int row = 0;
    MOE4_TRY(MOE4_FIND_ROW("path", name, moe4_cpu_paths, &row));
    *path = (moe4_cpu_path)row;
    return MOE4_OK;
}

bool moe4_has_cpu_path(moe4_cpu_path path) {
    return !moe4_cpu_paths[path].is_available || moe4_cpu_paths[path].is_available();
}
