#include "common/numeric/affine.h"

#include "golden/cases/random.h"
#include "tests/operators/buffers.h"

#include <mpfr.h>

TEST_ON_BOTH(affine, packs_codes_across_words_and_drops_their_high_bits) {
    const uint8_t codes[32] = {1, 2, 3, 4, 5, 6, 0xff, [10] = 5, [21] = 7, [31] = 4};
    const uint32_t packed[] = {0x401f58d1, 0x80000001, 0x80000003};
    moe4_affine_pack_args args = {sizeof args,
                                  1,
                                  32,
                                  3,
                                  to_device(device, codes, sizeof codes),
                                  to_device(device, NULL, sizeof packed),
                                  NULL};
    CHECK_OK(moe4_affine_pack(device, &args));
    CHECK_ON_DEVICE(device, args.packed, packed, sizeof packed);
}

static uint16_t fma_by_mpfr(uint32_t q, float scale, float offset) {
    MPFR_DECL_INIT(exact, 320);
    MPFR_DECL_INIT(rounded, 8);
    mpfr_set_flt(exact, scale, MPFR_RNDN);
    mpfr_mul_ui(exact, exact, q, MPFR_RNDN);
    mpfr_add_d(exact, exact, offset, MPFR_RNDN);
    mpfr_set(rounded, exact, MPFR_RNDN); /* a subnormal sum is exact, since both terms are bf16's */
    return moe4_f32_to_bf16(mpfr_get_flt(rounded, MPFR_RNDN));
}

TEST(affine, an_operand_is_rounded_once_whatever_the_exponents) {
    moe4_stream stream = moe4_stream_at(1, 0);
    int twice_differs = 0;
    for (int i = 0; i < 1 << 20; i++) {
        uint32_t q = moe4_draw_below(&stream, i % 2 ? 256 : 16);
        uint16_t scale_bits = (uint16_t)moe4_draw(&stream);
        int apart = i % 4 < 2 ? moe4_draw_between(&stream, -30 * 128, 20 * 128)
                              : (uint16_t)moe4_draw(&stream);
        float scale = moe4_bf16_to_f32(scale_bits);
        float offset = moe4_bf16_to_f32((uint16_t)(scale_bits + apart + (i & 4) * 0x2000));
        uint16_t expected = fma_by_mpfr(q, scale, offset);
        if (moe4_affine_operand(q, MOE4_BF16, scale, offset) != expected)
            FAIL("%u * %a + %a is not 0x%04x", q, (double)scale, (double)offset, expected);
        twice_differs += moe4_affine_operand(q, MOE4_F32, scale, offset) != expected;
    }
    CHECK(twice_differs > 1000);
}

/* 3 * 1.0078125 is a tie, which an offset far below f32's last bit must break. */
TEST_ON_BOTH(affine, dequantizes_bf16_groups_with_one_rounding) {
    const uint32_t packed[12] = {3, [4] = 3, [8] = 3};
    const uint16_t scales[] = {0x3f81, 0x3f81, 0x3f81}, offsets[] = {0, 0x8001, 0x0001};
    moe4_affine_dequantize_args args = {.size = sizeof args,
                                        .rows = 3,
                                        .columns = 32,
                                        .bits = 4,
                                        .group_size = 32,
                                        .packed = to_device(device, packed, sizeof packed),
                                        .scales = to_device(device, scales, sizeof scales),
                                        .offsets = to_device(device, offsets, sizeof offsets),
                                        .values = to_device(device, NULL, 192)};
    CHECK_OK(moe4_affine_dequantize(device, &args));
    const uint16_t *values = from_device(device, args.values, 192);
    CHECK_EQUAL(values[0], 0x4042);
    CHECK_EQUAL(values[32], 0x4041);
    CHECK_EQUAL(values[33], 0x8001);
    CHECK_EQUAL(values[64], 0x4042);
}

/* One matrix as MLX quantized it, on a device. */
typedef struct mlx_case {
    const moe4_tensor *x, *packed, *codes, *values, *products;
    moe4_affine_dequantize_args matrix;
} mlx_case;

static void for_each_mlx_case(moe4_device *device, void (*check)(moe4_device *, mlx_case *)) {
    const moe4_safetensors *file = open_references();
    const int widths[] = {2, 3, 4, 5, 6, 8};
    for (int i = 0; i < 6 * 3 * 3; i++) {
        int bits = widths[i / 9], group_size = 32 << i / 3 % 3;
        moe4_dtype dtype = (moe4_dtype)(i % 3);
        const char *name =
            test_format("affine.%d.%d.%s", bits, group_size, moe4_dtypes[dtype].name);
        mlx_case c = {.x = reference_named(file, "affine", "x"),
                      .packed = reference_named(file, name, "packed"),
                      .codes = reference_named(file, name, "codes"),
                      .values = reference_named(file, name, "values"),
                      .products = reference_named(file, name, "products")};
        c.matrix = (moe4_affine_dequantize_args){
            .size = sizeof c.matrix,
            .rows = c.codes->shape[0],
            .columns = c.codes->shape[1],
            .bits = bits,
            .group_size = group_size,
            .scale_dtype = dtype,
            .packed = tensor_on(device, c.packed),
            .scales = tensor_on(device, reference_named(file, name, "scales")),
            .offsets = tensor_on(device, reference_named(file, name, "offsets"))};
        check(device, &c);
    }
}

static void check_storage(moe4_device *device, mlx_case *c) {
    moe4_affine_dequantize_args *m = &c->matrix;
    moe4_affine_unpack_args unpack = {sizeof unpack, m->rows,
                                      m->columns,    m->bits,
                                      m->packed,     to_device(device, NULL, c->codes->bytes),
                                      NULL};
    moe4_affine_pack_args pack = {sizeof pack,  m->rows,
                                  m->columns,   m->bits,
                                  unpack.codes, to_device(device, NULL, c->packed->bytes),
                                  NULL};
    m->values = to_device(device, NULL, c->values->bytes);
    CHECK_OK(moe4_affine_unpack(device, &unpack));
    CHECK_OK(moe4_affine_pack(device, &pack));
    CHECK_OK(moe4_affine_dequantize(device, m));
    CHECK_ON_DEVICE(device, unpack.codes, c->codes->data, c->codes->bytes);
    CHECK_ON_DEVICE(device, pack.packed, c->packed->data, c->packed->bytes);
    CHECK_ON_DEVICE(device, m->values, c->values->data, c->values->bytes);
}

TEST_ON_BOTH(affine, packs_unpacks_and_dequantizes_as_mlx_does) {
    for_each_mlx_case(device, check_storage);
}

static moe4_affine_pair_args pair_of(const moe4_affine_dequantize_args *m) {
    return (moe4_affine_pair_args){.size = sizeof(moe4_affine_pair_args),
                                   .tokens = 1,
                                   .hidden = m->columns,
                                   .intermediate = 1,
                                   .top_k = (int32_t)m->rows,
                                   .experts = (int32_t)m->rows,
                                   .bits = m->bits,
                                   .group_size = m->group_size,
                                   .scale_dtype = m->scale_dtype,
                                   .gate_packed = m->packed,
                                   .gate_scales = m->scales,
                                   .gate_offsets = m->offsets,
                                   .up_packed = m->packed,
                                   .up_scales = m->scales,
                                   .up_offsets = m->offsets};
}

/* Each of the two rows is an expert. No product is near enough to a tie for the order to show. */
static void check_products(moe4_device *device, mlx_case *c) {
    const int32_t ids[] = {1, 0};
    moe4_affine_pair_args args = pair_of(&c->matrix);
    args.x = tensor_on(device, c->x);
    args.ids = to_device(device, ids, sizeof ids);
    args.g = to_device(device, NULL, 4);
    args.u = to_device(device, NULL, 4);
    CHECK_OK(moe4_affine_pair(device, &args));
    uint16_t expected[2];
    for (int slot = 0; slot < 2; slot++)
        expected[slot] = moe4_f32_to_bf16(moe4_float_at(c->products->data, MOE4_F32, ids[slot]));
    CHECK_ON_DEVICE(device, args.g, expected, sizeof expected);
    CHECK_ON_DEVICE(device, args.u, expected, sizeof expected);
}

TEST_ON_BOTH(affine, multiplies_as_mlx_does) {
    for_each_mlx_case(device, check_products);
}

/* One expert whose gate weights are all 1, and whose up weights are all -2. */
static moe4_affine_pair_args constant_pair(moe4_device *device, int bits, const float x[128]) {
    const float zero = 0, one = 1, minus_two = -2;
    moe4_affine_dequantize_args matrix = {.rows = 1,
                                          .columns = 128,
                                          .bits = bits,
                                          .group_size = 128,
                                          .scale_dtype = MOE4_F32,
                                          .packed = to_device(device, NULL, (size_t)bits * 16),
                                          .scales = to_device(device, &zero, 4),
                                          .offsets = to_device(device, &one, 4)};
    moe4_affine_pair_args args = pair_of(&matrix);
    args.up_offsets = to_device(device, &minus_two, 4);
    args.x = to_device(device, bf16_of(x, 128), 256);
    args.g = to_device(device, NULL, 2);
    args.u = to_device(device, NULL, 2);
    args.h = to_device(device, NULL, 2);
    return args;
}

static void check_pair(moe4_device *device, moe4_affine_pair_args args, int32_t id, float g,
                       float u, float h) {
    args.ids = to_device(device, &id, sizeof id);
    CHECK_OK(moe4_affine_pair(device, &args));
    CHECK_ON_DEVICE(device, args.g, bf16_of(&g, 1), 2);
    CHECK_ON_DEVICE(device, args.u, bf16_of(&u, 1), 2);
    CHECK_ON_DEVICE(device, args.h, bf16_of(&h, 1), 2);
}

/* A small term is lost if it meets 2^30 before the two large ones have cancelled. */
TEST_ON_BOTH(affine, each_width_sums_in_its_own_runs) {
    const float x[128] = {[0] = 0x1p30f, [1] = 1, [8] = 2, [16] = 4, [32] = -0x1p30f};
    const float sums[] = {[2] = 7, [3] = 7, [4] = 4, [5] = 7, [6] = 7, [8] = 6};
    for (int bits = 2; bits <= 8; bits += bits == 6 ? 2 : 1) {
        moe4_affine_pair_args args = constant_pair(device, bits, x);
        args.activation = MOE4_ACTIVATION_RELU2;
        float g = sums[bits];
        check_pair(device, args, 0, g, -2 * g, -2 * g * g * g);
    }
}

TEST_ON_BOTH(affine, a_skipped_id_gives_zeros_and_a_nan_stays_one) {
    const float x[128] = {[77] = -NAN};
    const int32_t skipped[] = {-1, 1, INT32_MIN, INT32_MAX};
    moe4_affine_pair_args args = constant_pair(device, 4, x);
    for (int activation = 0; activation < MOE4_OPERATOR_ACTIVATION_COUNT; activation++) {
        args.activation = (moe4_activation)activation;
        check_pair(device, args, 0, NAN, NAN, NAN);
        check_pair(device, args, skipped[activation % 4], 0, 0, 0);
    }
}
