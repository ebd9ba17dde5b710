/* The input is config.json, a zero byte, and model.safetensors. */
#include "common/core/bank.h"
#include "fuzz/parsers/support.h"

#include <stdlib.h>

static void touch_bank(const moe4_bank *bank) {
    for (int32_t expert = 0; bank && expert < bank->experts; expert++) {
        size_t scale_bytes = bank->scales ? (size_t)moe4_bank_scale_row_bytes(bank) : 0;
        for (int64_t row = 0; row < bank->rows; row++) {
            moe4_fuzz_touch(moe4_bank_weight_row(bank, expert, row),
                            (size_t)moe4_bank_weight_row_bytes(bank));
            if (bank->scales)
                moe4_fuzz_touch(moe4_bank_scale_row(bank, expert, row), scale_bytes);
            if (bank->offsets)
                moe4_fuzz_touch(moe4_bank_offset_row(bank, expert, row), scale_bytes);
        }
        moe4_fuzz_touch(&bank->global_scales[expert], sizeof(float));
        if (bank->biases)
            moe4_fuzz_touch(bank->biases[expert], (size_t)bank->rows * sizeof(float));
    }
}

static void touch_banks(const moe4_layer_desc *desc) {
    const moe4_bank *banks[] = {desc->gate,
                                desc->up,
                                desc->down,
                                desc->shared_gate,
                                desc->latent_in,
                                desc->latent_out,
                                desc->router ? desc->router->logits : NULL};
    for (size_t i = 0; i < sizeof banks / sizeof(const moe4_bank *); i++)
        touch_bank(banks[i]);
}

static void load_every_layer(moe4_checkpoint *checkpoint) {
    moe4_checkpoint_info info = {.size = sizeof info};
    moe4_fuzz_require(moe4_checkpoint_describe(checkpoint, &info) == MOE4_OK, "it is described");
    for (int32_t i = 0; i < info.layer_count; i++) {
        moe4_layer_desc desc = {.size = sizeof desc};
        if (!moe4_fuzz_accepted(moe4_checkpoint_layer(checkpoint, info.layers[i], &desc)))
            continue;
        touch_banks(&desc);
        if (desc.shared)
            touch_banks(desc.shared);
        moe4_checkpoint_release_layer(checkpoint, info.layers[i]);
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
