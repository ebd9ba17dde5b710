/* Whole checkpoints, against what the real tools made of the same ones. */
#include "common/health/health.h"
#include "tests/common/quantize/support.h"

static const char *const FAMILIES[] = {"gemma4_text", "qwen3_next", "mixtral", "granitemoe",
                                       "nemotron_h",  "gpt_oss",    "llama4"};

static const char *row_name(int row) {
    static char name[64];
    (void)snprintf(name, sizeof name, "%s/%s", FAMILIES[row / MOE4_TOOL_COUNT],
                   moe4_tool_names[row % MOE4_TOOL_COUNT]);
    return name;
}

static void check_loads(const char *folder) {
    moe4_checkpoint *checkpoint;
    CHECK_OK(moe4_checkpoint_open(folder, &checkpoint));
    moe4_findings findings = {0};
    CHECK_OK(moe4_check_health(checkpoint, 1, &findings));
    CHECK_THAT(findings.count == 0, "%s", findings.items[0].message);
    moe4_layer_desc desc = {.size = sizeof desc};
    CHECK_OK(moe4_checkpoint_layer(checkpoint, 1, &desc));
    CHECK(desc.down->format != MOE4_FORMAT_BF16);
    moe4_checkpoint_close(checkpoint);
}

TEST_ROWS(quantize, writes_the_tools_tensors, MOE4_COUNT_OF(FAMILIES) * MOE4_TOOL_COUNT, row_name) {
    const char *family = FAMILIES[row / MOE4_TOOL_COUNT];
    const char *folder = test_project_path(test_format("tests/data/quantize/%s", family));
    moe4_tool tool = (moe4_tool)(row % MOE4_TOOL_COUNT);
    test_job *job = test_job_new(moe4_tool_names[tool]);
    job->request.input = test_format("%s/bf16", folder);
    job->request.quantizer.group_size = tool == MOE4_TOOL_MLX ? 32 : 16;
    if (tool == MOE4_TOOL_COMPRESSED_TENSORS && strcmp(family, "gpt_oss") == 0) {
        CHECK_FAILS(test_job_run(job), MOE4_ERROR_UNSUPPORTED,
                    "no compressed-tensors layout for model_type 'gpt_oss'");
        return;
    }
    CHECK_OK(test_job_run(job));

    const moe4_safetensors *theirs =
        test_open_tensors(test_format("%s/%s.safetensors", folder, moe4_tool_names[tool]));
    moe4_shards *ours = test_open_shards(job->request.output);
    CHECK(moe4_safetensors_count(theirs) >= 6);
    for (size_t i = 0; i < moe4_safetensors_count(theirs); i++) {
        const moe4_tensor *expected = moe4_safetensors_at(theirs, i), *actual;
        const char *name = expected->name;
        CHECK_OK(moe4_shards_require(ours, name, &actual));
        test_check_same_tensor(actual, expected);
    }
    check_loads(job->request.output);
}
