/* Blackwell's FP4 unit: its step against a GPU's, and its chains on each path. */
#include "cpu/step.h"
#include "golden/cases/numbers.h"
#include "tests/cpu/support.h"

#include <math.h>

enum { BLOCKS = MOE4_FP4_STEP_BLOCKS, BYTES = MOE4_NVFP4_BLOCK / 2 };

static void close_file(void *file) {
    moe4_safetensors_close(file);
}

static const uint8_t *bytes_of(const moe4_safetensors *file, const char *name, size_t bytes) {
    const moe4_tensor *tensor;
    CHECK_OK(moe4_safetensors_require(file, name, &tensor));
    CHECK_EQUAL(tensor->bytes, bytes);
    return tensor->data;
}

static const moe4_fp4_block *blocks_of(const moe4_safetensors *file, const char *name,
                                       size_t count) {
    const uint8_t *codes = bytes_of(file, name, count * BYTES);
    const uint8_t *scales = bytes_of(file, test_format("%s_scales", name), count);
    moe4_fp4_block *blocks = test_alloc(count * sizeof *blocks);
    for (size_t i = 0; i < count; i++) {
        memcpy(blocks[i].codes, codes + i * BYTES, BYTES);
        blocks[i].scale = scales[i];
    }
    return blocks;
}

TEST(fp4_unit, reproduces_an_rtx_5070_ti) {
    const size_t tiles = 512, rows = 16, columns = 8, depth = 32, outputs = tiles * rows * columns;
    moe4_safetensors *file;
    CHECK_OK(moe4_safetensors_open(test_shared_path("vectors/rtx5070ti_nvfp4.safetensors"), &file));
    test_defer(close_file, file);
    const moe4_fp4_block *a = blocks_of(file, "a", tiles * rows * depth);
    const moe4_fp4_block *b = blocks_of(file, "b", tiles * columns * depth);
    const uint8_t *c = bytes_of(file, "c", outputs * 4), *d = bytes_of(file, "d", outputs * 4);
    for (size_t i = 0; i < outputs; i++) {
        size_t line = i / columns, column = line / rows * columns + i % columns;
        uint32_t chain = (uint32_t)moe4_little_endian(c + 4 * i, 4);
        uint32_t recorded = (uint32_t)moe4_little_endian(d + 4 * i, 4);
        for (size_t k = 0; k < depth; k += BLOCKS)
            chain = moe4_fp4_step(a + line * depth + k, b + column * depth + k, BLOCKS, chain);
        CHECK_THAT(chain == recorded, "output %zu is 0x%08x, not 0x%08x", i, chain, recorded);
    }
}

/* Under scales of 256 the unit is 2^-19, and the second block's 2^-20 is cut off. */
TEST(fp4_unit, a_block_that_cancels_keeps_its_exponent_and_one_of_zeros_has_none) {
    const moe4_fp4_block ones[] = {{{0x22}, 0x78}, {{0x01}, 0x01}};
    const moe4_fp4_block cancelling[] = {{{0xa2}, 0x78}, {{0x01}, 0x01}};
    const moe4_fp4_block elsewhere[] = {{{0, 0x22}, 0x78}, {{0x01}, 0x01}};
    const moe4_fp4_block unscaled[] = {{{0x22}, 0}, {{0x01}, 0x81}};
    CHECK_EQUAL(moe4_fp4_step(ones, cancelling, 2, 0), 0);
    CHECK_EQUAL(moe4_fp4_step(ones, elsewhere, 2, 0), moe4_f32_bits(0x1p-20f));
    CHECK_EQUAL(moe4_fp4_step(ones, unscaled, 2, 0), moe4_f32_bits(0x1p-20f));
}

/* Sparse codes of one size cancel often, and scales from both ends show what a step then keeps. */
static moe4_fp4_block draw_block(moe4_stream *stream, bool is_sparse) {
    static const uint8_t ends[] = {0, 0x01, 0x03, 0x09, 0x78, 0x7e, 0xfe};
    moe4_fp4_block block = {.scale = (uint8_t)moe4_draw_below(stream, MOE4_E4M3_NAN)};
    for (int i = 0; i < (is_sparse ? 1 : BYTES); i++)
        block.codes[i] = (uint8_t)(moe4_draw(stream) & (is_sparse ? 0x99 : 0xff));
    if (is_sparse)
        block.scale = ends[moe4_draw_below(stream, sizeof ends)];
    return block;
}

TEST(fp4_unit, vector_chains_are_the_plain_ones) {
    enum { ROWS = 48, MOST = 13, INPUTS = 5 };
    const moe4_cpu_path_row *path = cpu_setup_path(0);
    moe4_stream stream = moe4_stream_at(18, 0);
    for (int round = 0; round < 20 * MOST; round++) {
        uint8_t codes[ROWS][MOST][BYTES], scales[ROWS][MOST];
        moe4_fp4_block blocks[INPUTS][MOST];
        moe4_inputs inputs = {.count = INPUTS};
        for (int k = 0; k < MOST; k++) {
            for (int r = 0; r < ROWS; r++) {
                moe4_fp4_block drawn = draw_block(&stream, round % 2);
                memcpy(codes[r][k], drawn.codes, BYTES);
                scales[r][k] = drawn.scale;
            }
            for (int i = 0; i < INPUTS; i++) {
                blocks[i][k] = draw_block(&stream, round % 2);
                inputs.blocks[i] = blocks[i];
            }
        }
        blocks[0][round % 7].scale = MOE4_E4M3_NAN;
        moe4_bank bank = {.format = MOE4_FORMAT_NVFP4,
                          .columns = (round % MOST + 1L) * MOE4_NVFP4_BLOCK,
                          .weights = (const void *[]){codes},
                          .scales = (const void *[]){scales},
                          .weight_stride = sizeof codes[0],
                          .scale_stride = sizeof scales[0]};
        moe4_row_block block = {.bank = &bank, .rows = ROWS};
        float plain[INPUTS][MOE4_BLOCK_ROWS], vector[INPUTS][MOE4_BLOCK_ROWS];
        moe4_fp4_chains_ref(NULL, &block, &inputs, plain);
        path->fp4_chains(NULL, &block, &inputs, vector);
        for (int i = 0; i < INPUTS; i++)
            for (int r = 0; r < ROWS; r++)
                CHECK_THAT(isnan(plain[i][r])
                               ? isnan(vector[i][r])
                               : moe4_f32_bits(plain[i][r]) == moe4_f32_bits(vector[i][r]),
                           "round %d, [%d, %d]: %a, not %a", round, i, r, (double)vector[i][r],
                           (double)plain[i][r]);
    }
}
