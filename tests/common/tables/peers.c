#include "common/tables/peers.h"
#include "tests/cpu/peer_support.h"

TEST(peer_names, each_finds_its_own_variant) {
    for (int i = 0; i < peer_count(); i++) {
        CHECK(peer_named(peer_name(i)) == peer_at(i));
        CHECK(strlen(peer_name(i)) < MOE4_PEER_NAME_SIZE - 1);
    }
}

TEST(peer_names, need_a_release_only_where_releases_differ) {
    const moe4_variant *variant = NULL;
    CHECK_TEXT(peer_named("vllm_triton_bf16")->name, "vllm_triton_bf16@0.26,0.36");
    CHECK_TEXT(peer_named("vllm_triton_bf16@0.36.0")->name, "vllm_triton_bf16@0.26,0.36");
    CHECK_TEXT(peer_named("vllm_triton_fp8_block+swap+f32_scales@0.26")->name,
               "vllm_triton_fp8_block@0.26+f32_scales+swap");
    CHECK_FAILS(moe4_find_any_variant("vllm_deep_gemm+f32_scales", &variant), MOE4_ERROR_ARGUMENT,
                "name vllm_deep_gemm@0.26+f32_scales or vllm_deep_gemm@0.36+f32_scales");
}

TEST(peer_names, a_wrong_one_gets_the_known_ones) {
    static const char *const wrong[] = {"@0.2",     "@0.26.1", "@",        "+",
                                        "+unfused", "+k6",     "+k32+k64", "@0.26,0.1"};
    const moe4_variant *variant = NULL;
    for (size_t i = 0; i < MOE4_COUNT_OF(wrong); i++)
        CHECK_FAILS(
            moe4_find_any_variant(test_format("vllm_triton_fp8_block%s", wrong[i]), &variant),
            MOE4_ERROR_ARGUMENT,
            "has vllm_triton_fp8_block@0.26,0.36[+k64][+k32][+swap][+small_tile], ");
    CHECK_FAILS(moe4_find_any_variant("vllm_triton", &variant), MOE4_ERROR_ARGUMENT,
                "w4a8; on the CPU also vllm_triton_bf16, vllm_triton_fp8_block, ");
    CHECK_FAILS(moe4_check_peer_name("w4a16"), MOE4_ERROR_ARGUMENT, "known: vllm_triton_bf16, ");
    CHECK_FAILS(moe4_check_peer_name("vllm_humming+k32"), MOE4_ERROR_ARGUMENT, "that kernel has");
    CHECK_FAILS(moe4_find_variant("vllm_deep_gemm", &variant), MOE4_ERROR_ARGUMENT,
                "another project's kernel");
}

TEST(peer_names, a_part_admits_every_variant_that_has_it) {
    const moe4_peer *peer = peer_named("vllm_triton_fp8_block@0.26+f32_scales+k64+swap");
    CHECK(moe4_peer_is_among(peer, "vllm_triton_fp8_block"));
    CHECK(moe4_peer_is_among(peer, "vllm_triton_fp8_block@0.26+swap"));
    CHECK(!moe4_peer_is_among(peer, "vllm_triton_fp8_block@0.36"));
    CHECK(!moe4_peer_is_among(peer, "vllm_triton_fp8_block+k32"));
    CHECK(!moe4_peer_is_among(peer, "vllm_triton_fp8"));
    CHECK_OK(moe4_check_peer_name("vllm_triton_fp8_block+swap"));
    CHECK(moe4_peer_follows_tile(peer));
    CHECK(!moe4_peer_follows_tile(peer_named("vllm_deep_gemm")));
}
