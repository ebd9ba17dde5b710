/* The input is config.json, a zero byte, and model.safetensors. */
#include "common/tables/variants.h"
#include "fuzz/parsers/support.h"

#include <stdlib.h>

static void touch_bank(const moe4_bank *bank) {
    const moe4_format_row *format = &moe4_formats[bank->format];
    size_t weights = (size_t)(bank->rows * bank->columns);
    for (int32_t expert = 0; expert < bank->experts; expert++) {
        moe4_fuzz_touch(bank->weights[expert], weights * (size_t)format->weight_bits / 8);
        moe4_fuzz_touch(&bank->global_scales[expert], sizeof(float));
        if (format->scale_columns)
            moe4_fuzz_touch(bank->scales[expert], weights / (size_t)format->scale_columns);
    }
}

static void load_every_layer(moe4_checkpoint *checkpoint) {
    moe4_checkpoint_info info = {.size = sizeof info};
    moe4_fuzz_require(moe4_checkpoint_describe(checkpoint, &info) == MOE4_OK, "it is described");
    for (int32_t i = 0; i < info.layer_count; i++) {
        moe4_layer_desc desc = {.size = sizeof desc};
        if (!moe4_fuzz_accepted(moe4_checkpoint_layer(checkpoint, info.layers[i], &desc)))
            continue;
        touch_bank(desc.gate);
        touch_bank(desc.up);
        touch_bank(desc.down);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    moe4_fuzz_bytes rest = {data, size};
    moe4_fuzz_write("config.json", moe4_fuzz_split(&rest));
    moe4_fuzz_bytes model = moe4_fuzz_frame(rest);
    moe4_fuzz_write("model.safetensors", model);
    free((void *)model.data);
    moe4_checkpoint *checkpoint;
    if (moe4_fuzz_accepted(moe4_checkpoint_open(moe4_fuzz_folder(), &checkpoint)))
        load_every_layer(checkpoint);
    moe4_checkpoint_close(checkpoint);
    return 0;
}
