#include "common/tables/variants.h"

#include "tests/cpu/peer_support.h"

#include <jansson.h>

static void release(void *json) {
    json_decref(json);
}

TEST(variants_command, has_a_line_for_each) {
    test_output output = RUN_MOE4("variants");
    CHECK_EXIT(output, 0);
    for (int i = 0; i < moe4_variant_count; i++)
        CHECK_CONTAINS(output.out, test_format("\n%s ", moe4_variants[i].name));
    CHECK_CONTAINS(output.out, "\nhybrid      * hybrid       auto     nvfp4    "
                               "nvfp4 lanes16  after_sum      bf16  nvfp4 chain    after_sum ");
    CHECK_CONTAINS(output.out, "\ndirect        direct ");
    CHECK_CONTAINS(output.out, "reference is also called selected");
    CHECK_CONTAINS(output.out, "Blackwell's FP4 unit");
    CHECK_EXIT(RUN_MOE4("variants", "w4a4"), MOE4_EXIT_BAD_INPUT);
}

TEST(variants_command, prints_json) {
    test_output output = RUN_MOE4("variants", "--json");
    CHECK_EXIT(output, 0);
    json_t *root = json_loads(output.out, 0, NULL);
    test_defer(release, root);
    json_t *variants = json_object_get(root, "variants");
    CHECK_EQUAL(json_integer_value(json_object_get(root, "version")), 1);
    CHECK_EQUAL(json_array_size(variants), moe4_variant_count);
    CHECK_EQUAL(json_array_size(json_object_get(json_array_get(variants, 0), "formats")),
                MOE4_FORMAT_COUNT);

    char *reference = json_dumps(json_array_get(variants, 2), JSON_COMPACT);
    test_defer(free, reference);
    const char *rules = "{\"input\":\"bf16\",\"sum\":\"lanes2\",\"scale\":\"in_weights\","
                        "\"round\":\"none\"}";
    CHECK_TEXT(reference,
               test_format("{\"name\":\"reference\",\"aliases\":[\"selected\"],"
                           "\"recipe\":\"reference\",\"schedule\":\"auto\",\"formats\":[\"nvfp4\"],"
                           "\"gate_up\":%s,\"down\":%s,\"uses_input_scales\":false,"
                           "\"fuses_quantizer\":false,\"chain_replaces_fp4_unit\":false}",
                           rules, rules));
}

TEST(variants_command, lists_other_projects_kernels) {
    test_output output = RUN_MOE4("variants");
    CHECK_CONTAINS(output.out, "\nDeepGEMM, as vLLM calls it (fp8 weights)\n"
                               "  vllm_deep_gemm@0.26,0.36\n  vllm_deep_gemm@0.26+f32_scales\n");
    CHECK_CONTAINS(output.out, "\n+swap         the operands are swapped; the batch's size");

    json_t *root = json_loads(RUN_MOE4("variants", "--json").out, 0, NULL);
    test_defer(release, root);
    json_t *kernels = json_object_get(root, "kernels");
    CHECK_EQUAL(json_array_size(kernels), peer_count());
    char *third = json_dumps(json_array_get(kernels, 2), JSON_COMPACT);
    test_defer(free, third);
    CHECK_CONTAINS(third, "\"project\":\"vLLM\",\"releases\":[\"0.26\",\"0.36\"],"
                          "\"settings\":[\"k64\"],\"formats\":[\"fp8\"],\"follows_tile\":true");
}
