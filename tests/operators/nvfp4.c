#include "common/numeric/bf16.h"
#include "kernels/operators/matrix.h"
#include "tests/operators/buffers.h"

#include <math.h>

/* On a device, and poisoned until an operator fills it. */
typedef struct quantized {
    void *codes, *scales;
    size_t code_bytes, scale_bytes;
} quantized;

static quantized make_room(moe4_device *device, int64_t rows, int64_t columns) {
    quantized q = {.code_bytes = (size_t)(rows * columns / 2)};
    CHECK_OK(moe4_nvfp4_tiled_scales_size(rows, columns, &q.scale_bytes));
    q.codes = to_device(device, NULL, q.code_bytes);
    q.scales = to_device(device, NULL, q.scale_bytes);
    return q;
}

static quantized quantize(moe4_device *device, int64_t rows, int64_t columns, const void *x,
                          float input_scale) {
    quantized q = make_room(device, rows, columns);
    const void *on_device = to_device(device, x, (size_t)(rows * columns) * sizeof(uint16_t));
    moe4_nvfp4_quantize_args args = {sizeof args, rows,    columns,  input_scale,
                                     on_device,   q.codes, q.scales, NULL};
    CHECK_OK(moe4_nvfp4_quantize(device, &args));
    return q;
}

static void check_alike(moe4_device *device, quantized a, quantized b) {
    CHECK_ON_DEVICE(device, a.codes, from_device(device, b.codes, b.code_bytes), b.code_bytes);
    CHECK_ON_DEVICE(device, a.scales, from_device(device, b.scales, b.scale_bytes), b.scale_bytes);
}

TEST_ON_BOTH(nvfp4, quantizes_known_blocks) {
    static const struct {
        float input_scale, x[16];
        uint8_t scale, codes[8];
    } blocks[] = {
        /* Every tie, and a negative that rounds to zero. */
        {1,
         {0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5, 6, -0.25f, -0.0f, -5, 0.5f},
         0x38,
         {0x20, 0x42, 0x64, 0x76, 0x88, 0x1e}},
        {0.5f, {6, -3, 1}, 0x40, {0xd7, 0x02}},
        {1, {0}, 0x38, {0}},
        {1, {1e6f, -1e6f, 448}, 0x7e, {0xf7, 0x02}},
        {1, {0x1.8p-7f, 0x1p-9f}, 0x01, {0x27}},
        {1, {0x1.8p-8f, -1e-9f}, 0x00, {0xf7, 0x77, 0x77, 0x77, 0x77, 0x77, 0x77, 0x77}},
        {1, {1, -1, NAN}, 0x7f, {0x77, 0x77, 0x77, 0x77, 0x77, 0x77, 0x77, 0x77}},
        {1, {1, -1, -INFINITY}, 0x7f, {0x77, 0x77, 0x77, 0x77, 0x77, 0x77, 0x77, 0x77}},
    };
    for (size_t i = 0; i < sizeof blocks / sizeof *blocks; i++) {
        const uint8_t tile[MOE4_SCALE_TILE_BYTES] = {blocks[i].scale};
        quantized q = quantize(device, 1, 16, bf16_of(blocks[i].x, 16), blocks[i].input_scale);
        CHECK_EQUAL(q.scale_bytes, sizeof tile);
        CHECK_ON_DEVICE(device, q.scales, tile, sizeof tile);
        CHECK_ON_DEVICE(device, q.codes, blocks[i].codes, 8);
    }
}

TEST_ON_BOTH(nvfp4, quantizes_as_modelopt_does) {
    const moe4_safetensors *file = open_references();
    const moe4_tensor *x = reference_named(file, "nvfp4", "x");
    float input_scale = 0;
    memcpy(&input_scale, reference_named(file, "nvfp4", "input_scale")->data, sizeof input_scale);
    quantized q = quantize(device, x->shape[0], x->shape[1], x->data, input_scale);
    CHECK_ON_DEVICE(device, q.scales, reference_named(file, "nvfp4", "tiled")->data, q.scale_bytes);
    CHECK_ON_DEVICE(device, q.codes, reference_named(file, "nvfp4", "codes")->data, q.code_bytes);
}

TEST_ON_BOTH(nvfp4, dequantizes_known_blocks) {
    const uint8_t codes[24] = {0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe, 0x17};
    const uint8_t scales[] = {0x40, 0x81, 0xff};
    const float first[] = {0,  3,  6,   9,   12,  18,  24,         36,         -0.0f, -3,
                           -6, -9, -12, -18, -24, -36, -0x1.2p-5f, -0x1.8p-9f, -0.0f};
    moe4_nvfp4_dequantize_args args = {.size = sizeof args,
                                       .rows = 3,
                                       .columns = 16,
                                       .global_scale = 3,
                                       .codes = to_device(device, codes, sizeof codes),
                                       .scales = to_device(device, scales, sizeof scales),
                                       .values = to_device(device, NULL, 96)};
    CHECK_OK(moe4_nvfp4_dequantize(device, &args));
    const uint16_t *values = from_device(device, args.values, 96);
    CHECK_BYTES(values, bf16_of(first, 19), 38);
    for (int i = 32; i < 48; i++)
        CHECK_EQUAL(values[i], MOE4_BF16_NAN);
}

/* Among the shapes is 128 x 80, whose last scales overrun tiles that are counted rounding down. */
TEST_ON_BOTH(nvfp4, tiles_scales_as_torchao_does_and_back) {
    const moe4_safetensors *file = open_references();
    for (int i = 0; i < 4; i++) {
        const moe4_tensor *plain = reference_named(file, test_format("tiles.%d", i), "plain");
        const moe4_tensor *tiled = reference_named(file, test_format("tiles.%d", i), "tiled");
        int64_t rows = plain->shape[0], columns = plain->shape[1] * 16;
        quantized q = make_room(device, rows, columns);
        const uint8_t *codes = random_bytes(1, q.code_bytes);
        moe4_nvfp4_weight_args args = {sizeof args,
                                       rows,
                                       columns,
                                       to_device(device, codes, q.code_bytes),
                                       tensor_on(device, plain),
                                       q.codes,
                                       q.scales,
                                       NULL};
        CHECK_OK(moe4_nvfp4_prepare_weight(device, &args));
        CHECK_EQUAL(q.scale_bytes, tiled->bytes);
        CHECK_ON_DEVICE(device, q.scales, tiled->data, tiled->bytes);

        args.codes = q.codes;
        args.scales = q.scales;
        args.out_codes = to_device(device, NULL, q.code_bytes);
        args.out_scales = to_device(device, NULL, plain->bytes);
        CHECK_OK(moe4_nvfp4_restore_weight(device, &args));
        CHECK_ON_DEVICE(device, args.out_codes, codes, q.code_bytes);
        CHECK_ON_DEVICE(device, args.out_scales, plain->data, plain->bytes);
    }
}

TEST(nvfp4, each_warp_takes_one_whole_sector_of_the_tiles) {
    enum { ACROSS = 3, BYTES = 2 * ACROSS * MOE4_SCALE_TILE_BYTES };
    bool taken[BYTES] = {0};
    for (uint32_t thread = 0; thread < BYTES; thread++) {
        moe4_scale_place place = moe4_scale_place_of(thread / 32, thread % 32, ACROSS);
        CHECK_EQUAL(place.offset, moe4_tiled_scale_offset(place.row, place.block, ACROSS * 4 - 1));
        CHECK_EQUAL(place.offset, moe4_scale_place_of(thread / 32, 0, ACROSS).offset + thread % 32);
        CHECK(place.offset < BYTES && place.offset % 32 == thread % 32 && !taken[place.offset]);
        taken[place.offset] = true;
    }
    moe4_scale_place last = moe4_scale_place_of((1u << 27) - 1, 31, MOE4_MAX_WIDTH / 64);
    CHECK(last.row == MOE4_MAX_TOKENS - 1 && last.offset == (1ULL << 32) - 1);
}

TEST_ON_BOTH(nvfp4, gates_known_values) {
    const float g[16] = {1, -2, 20, NAN}, u[16] = {2, 3, -9, 1};
    static const float h[MOE4_OPERATOR_ACTIVATION_COUNT][16] = {
        [MOE4_ACTIVATION_SILU] = {1.4621172f, -0.7152175f, -180, NAN},
        [MOE4_ACTIVATION_GELU_TANH] = {1.6823840f, -0.1362069f, -180, NAN},
        [MOE4_ACTIVATION_RELU2] = {2, 0, -3600, NAN},
        [MOE4_ACTIVATION_CLAMPED_SWIGLU] = {2.5373873f, -0.2573655f, -41.999719f, NAN},
    };
    moe4_gated_activation_args args = {.size = sizeof args,
                                       .rows = 1,
                                       .columns = 16,
                                       .g = to_device(device, bf16_of(g, 16), 32),
                                       .u = to_device(device, bf16_of(u, 16), 32),
                                       .h = to_device(device, NULL, 32)};
    for (int activation = 0; activation < MOE4_OPERATOR_ACTIVATION_COUNT; activation++) {
        args.activation = (moe4_activation)activation;
        CHECK_OK(moe4_gated_activation(device, &args));
        CHECK_ON_DEVICE(device, args.h, bf16_of(h[activation], 16), 32);
    }
    args.activation_limit = 16;
    CHECK_OK(moe4_gated_activation(device, &args));
    CHECK_EQUAL(((uint16_t *)from_device(device, args.h, 32))[2], moe4_f32_to_bf16(-128));
}

enum { ROWS = 131, COLUMNS = 592, COUNT = ROWS * COLUMNS, BYTES = COUNT * 2 };

TEST_ON_BOTH(nvfp4, gating_and_quantizing_at_once_is_one_after_the_other) {
    const void *g = to_device(device, random_bf16(1, COUNT), BYTES);
    const void *u = to_device(device, random_bf16(2, COUNT), BYTES);
    void *h = to_device(device, NULL, BYTES);
    for (moe4_activation activation = 0; activation < (int)MOE4_OPERATOR_ACTIVATION_COUNT;
         activation++) {
        quantized q = make_room(device, ROWS, COLUMNS);
        moe4_gated_activation_args alone = {sizeof alone, ROWS, COLUMNS, activation, 3, g, u, h,
                                            NULL};
        moe4_nvfp4_gated_quantize_args fused = {
            sizeof fused, ROWS, COLUMNS, activation, 3, 0.03f, g, u, q.codes, q.scales, NULL};
        CHECK_OK(moe4_gated_activation(device, &alone));
        CHECK_OK(moe4_nvfp4_gated_quantize(device, &fused));
        check_alike(device, q,
                    quantize(device, ROWS, COLUMNS, from_device(device, h, BYTES), 0.03f));
    }
}

static quantized normalize(moe4_device *device, const uint16_t *x, const uint16_t *weight,
                           float epsilon, const float **inverse_rms) {
    quantized q = make_room(device, ROWS, COLUMNS);
    moe4_nvfp4_norm_quantize_args args = {
        .size = sizeof args,
        .rows = ROWS,
        .columns = COLUMNS,
        .epsilon = epsilon,
        .input_scale = 0.01f,
        .x = to_device(device, x, BYTES),
        .weight = to_device(device, weight, COLUMNS * sizeof *weight),
        .inverse_rms = to_device(device, NULL, ROWS * sizeof(float)),
        .codes = q.codes,
        .scales = q.scales};
    CHECK_OK(moe4_nvfp4_norm_quantize(device, &args));
    *inverse_rms = from_device(device, args.inverse_rms, ROWS * sizeof(float));
    return q;
}

TEST_ON_BOTH(nvfp4, the_norm_is_that_of_float64) {
    const uint16_t *x = random_bf16(1, COUNT), *weight = random_bf16(2, COLUMNS);
    const float *inverse_rms = NULL;
    uint16_t *normalized = test_alloc(BYTES);
    quantized q = normalize(device, x, weight, 0.5f, &inverse_rms);
    for (int row = 0; row < ROWS; row++) {
        double squares = 0;
        for (int i = row * COLUMNS; i < (row + 1) * COLUMNS; i++) {
            float value = moe4_bf16_to_f32(x[i]);
            squares += (double)value * value;
            normalized[i] =
                moe4_f32_to_bf16(value * inverse_rms[row] * moe4_bf16_to_f32(weight[i % COLUMNS]));
        }
        /* 13 roundings before the root, which halves them, and 2 from it on. */
        CHECK(fabs(inverse_rms[row] * sqrt(squares / COLUMNS + 0.5) - 1) <= 9 * 0x1p-24);
    }
    check_alike(device, q, quantize(device, ROWS, COLUMNS, normalized, 0.01f));
}

TEST_ON_BOTH(nvfp4, the_norm_keeps_a_fault_in_its_row) {
    uint16_t *x = random_bf16(1, COUNT);
    const float *inverse_rms = NULL;
    x[COLUMNS - 1] = 0xffc1;
    quantized q = normalize(device, x, random_bf16(2, COLUMNS), 0, &inverse_rms);
    const uint8_t *scales = from_device(device, q.scales, q.scale_bytes);
    CHECK_EQUAL(moe4_f32_bits(inverse_rms[0]), MOE4_F32_NAN);
    for (int row = 0; row < ROWS; row++)
        CHECK_EQUAL(scales[moe4_tiled_scale_offset(row, 0, COLUMNS / 16)] == 0x7f, row == 0);
}
