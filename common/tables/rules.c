#include "common/tables/rules.h"

moe4_rule_traits moe4_traits_of(const moe4_projection_recipe *recipe) {
    moe4_rule_traits traits = {0};
    /* clang-format off */
    switch (recipe->input) {
    case MOE4_INPUT_BF16: traits.input_name = "bf16"; break;
    case MOE4_INPUT_NVFP4: traits.input_name = "nvfp4", traits.quantizes_input = traits.input_scale_in_alpha = true; break;
    case MOE4_INPUT_E4M3: traits.input_name = "e4m3", traits.quantizes_input = traits.has_segments = true; break;
    }
    switch (recipe->sum) {
    case MOE4_SUM_CHAIN: traits.sum_name = "chain"; break;
    case MOE4_SUM_LANES_2: traits.sum_name = "lanes2"; break;
    case MOE4_SUM_LANES_16: traits.sum_name = "lanes16"; break;
    case MOE4_SUM_SPLIT_CHAINS: traits.sum_name = "split_chains"; break;
    case MOE4_SUM_FP4_UNIT: traits.sum_name = "fp4_unit"; break;
    case MOE4_SUM_WARPS: traits.sum_name = "warps"; break;
    case MOE4_SUM_PROMOTED: traits.sum_name = "promoted"; break;
    }
    switch (recipe->scale) {
    case MOE4_SCALE_AFTER_SUM: traits.scale_name = "after_sum"; break;
    case MOE4_SCALE_AFTER_ROUNDING: traits.scale_name = "after_rounding", traits.rounds_sum = true; break;
    case MOE4_SCALE_IN_WEIGHTS: traits.scale_name = "in_weights", traits.alpha_in_weights = true; break;
    }
    switch (recipe->round) {
    case MOE4_ROUND_BF16: traits.round_name = "bf16", traits.rounds_result = true; break;
    case MOE4_ROUND_NONE: traits.round_name = "none"; break;
    }
    /* clang-format on */
    return traits;
}
