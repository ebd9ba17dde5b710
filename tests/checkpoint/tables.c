/* A row of families or of layouts that lacks a piece fails here, by name. */
#include "checkpoint/config.h"
#include "checkpoint/quantize/contents.h"
#include "tests/support/test.h"

TEST(families, have_every_piece) {
    for (const moe4_family *f = moe4_families; f->name; f++) {
        const char *type = f->model_types[0];
        CHECK_THAT(moe4_find_family(type) == f, "%s has no model type of its own", f->name);
        CHECK_THAT(f->blocks[0] && f->arrangements[0], "%s lacks a block or an arrangement", type);
        CHECK_THAT(f->intermediate_key, "%s lacks a config key", type);
        CHECK_THAT(f->router.names[0], "%s lacks its router's name", type);
        CHECK_THAT(f->shared.arrangements[0] || !(f->shared.width.key || f->shared.count.key),
                   "%s lacks its shared expert's arrangement", type);
        for (int i = 1; i < MOE4_MAX_ALIASES && f->model_types[i]; i++)
            CHECK_THAT(moe4_find_family(f->model_types[i]) == f, "%s is in two rows",
                       f->model_types[i]);
        CHECK_THAT(!f->latent_width.key || f->latent_names[1], "%s lacks latent_names", type);
        for (int i = 0; i < MOE4_MAX_CHOICES && f->arrangements[i]; i++)
            CHECK_THAT(f->gateless || f->arrangements[i]->sources[MOE4_GATE],
                       "%s has an arrangement without a gate", type);
    }
}

TEST(layouts, have_the_tensors_of_their_format) {
    const moe4_layout_row *layout = moe4_layouts;
    for (; layout->method; layout++) {
        const moe4_format_row *format = &moe4_formats[layout->format];
        const char *const *suffixes = layout->suffixes;
        CHECK_THAT(suffixes[MOE4_PIECE_WEIGHTS] && suffixes[MOE4_PIECE_BIAS],
                   "%s lacks the suffix of its weights or of its bias", layout->name);
        CHECK_THAT(!suffixes[MOE4_PIECE_SCALES] ==
                           !(format->scales.columns || format->chooses_scales) &&
                       (format->is_affine ||
                        !(suffixes[MOE4_PIECE_OFFSETS] || suffixes[MOE4_PIECE_ZERO_POINTS])),
                   "%s does not have the scales and offsets of %s", layout->name, format->name);
        CHECK_THAT(!layout->schemes == !layout->method->scheme_keys[0], "%s lacks its schemes",
                   layout->name);
    }
    CHECK_TEXT(layout->name, "plain");
}

TEST(patterns, match_whole_names) {
    CHECK(moe4_matches("b", "a b c") && moe4_matches("c", "a b c"));
    CHECK(!moe4_matches("ab", "a b") && !moe4_matches("a", "ab") && !moe4_matches("a b", "a b"));
    CHECK(!moe4_matches("", "a") && !moe4_matches("a", NULL) && moe4_matches("", "*"));
    CHECK(moe4_matches("a.bin.model.bin", "*model*.bin") && !moe4_matches("x.pth", "*.pt"));
    CHECK(moe4_matches("a/.git/x", ".* */.*") && !moe4_matches("a/b.c", ".* */.*"));
    CHECK(moe4_is_weight_file("onnx/model.onnx_data") && !moe4_is_weight_file("model/a.bin"));
}
