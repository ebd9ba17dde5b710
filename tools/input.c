#include "tools/input.h"

#include "common/core/error.h"
#include "common/numeric/bf16.h"
#include "common/numeric/f16.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct dtype_set {
    uint32_t members;
    const char *name;
} dtype_set;

#define ONE(dtype) (1u << MOE4_##dtype)
static const dtype_set X_DTYPES = {ONE(BF16) | ONE(F16) | ONE(F32), "BF16, F16 or F32"};
static const dtype_set FLOATS = {ONE(BF16) | ONE(F16) | ONE(F32) | ONE(F64),
                                 "BF16, F16, F32 or F64"};
static const dtype_set INTEGERS = {ONE(I8) | ONE(I16) | ONE(I32) | ONE(I64) | ONE(U8) | ONE(U16) |
                                       ONE(U32) | ONE(U64),
                                   "an integer type"};
static const uint32_t SIGNED_INTEGERS = ONE(I8) | ONE(I16) | ONE(I32) | ONE(I64);

static uint64_t element_bits(const moe4_tensor *tensor, size_t index) {
    size_t width = (size_t)moe4_dtypes[tensor->dtype].bits / 8;
    const uint8_t *element = (const uint8_t *)tensor->data + index * width;
    uint64_t bits = 0;
    for (size_t i = 0; i < width; i++)
        bits |= (uint64_t)element[i] << 8 * i;
    return bits;
}

static float float_at(const moe4_tensor *tensor, size_t index) {
    uint64_t bits = element_bits(tensor, index);
    if (tensor->dtype == MOE4_BF16)
        return moe4_bf16_to_f32((uint16_t)bits);
    if (tensor->dtype == MOE4_F16)
        return moe4_f16_to_f32((uint16_t)bits);
    if (tensor->dtype == MOE4_F32)
        return moe4_f32_from_bits((uint32_t)bits);
    double wide;
    memcpy(&wide, &bits, sizeof wide);
    return (float)wide;
}

static int32_t id_at(const moe4_tensor *tensor, size_t index) {
    uint64_t bits = element_bits(tensor, index);
    uint64_t sign = UINT64_C(1) << (moe4_dtypes[tensor->dtype].bits - 1);
    if (!(SIGNED_INTEGERS >> tensor->dtype & 1) || !(bits & sign))
        return bits > INT32_MAX ? INT32_MAX : (int32_t)bits;
    uint64_t below_minus_one = ~bits & (sign - 1);
    return below_minus_one > INT32_MAX ? INT32_MIN : -1 - (int32_t)below_minus_one;
}

static moe4_status require_matrix(const moe4_safetensors *file, const char *name, dtype_set dtypes,
                                  const char *shape, const moe4_tensor **found) {
    MOE4_TRY(moe4_safetensors_require(file, name, found));
    const moe4_tensor *tensor = *found;
    if (!(dtypes.members >> tensor->dtype & 1))
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' has dtype %s, expected %s", tensor->file,
                         name, moe4_dtypes[tensor->dtype].name, dtypes.name);
    if (tensor->rank != 2)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' has shape %s, expected %s", tensor->file,
                         name, moe4_format_shape(tensor->rank, tensor->shape).text, shape);
    return MOE4_OK;
}

static moe4_status require_x(const moe4_safetensors *file, int64_t hidden, const moe4_tensor **x) {
    MOE4_TRY(require_matrix(file, "x", X_DTYPES, "[tokens, hidden size]", x));
    int64_t tokens = (*x)->shape[0];
    if (tokens > MOE4_MAX_TOKENS)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: tensor 'x' has %" PRId64 " tokens, past the limit of %d", (*x)->file,
                         tokens, MOE4_MAX_TOKENS);
    return moe4_tensor_expect(*x, (*x)->dtype, 2, (int64_t[]){tokens, hidden});
}

static moe4_status require_routes(const moe4_safetensors *file, int64_t tokens,
                                  const moe4_tensor **ids, const moe4_tensor **weights) {
    const char *path = moe4_safetensors_path(file);
    if (!moe4_safetensors_find(file, "ids") && !moe4_safetensors_find(file, "weights"))
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED,
                         "%s: tensors 'ids' and 'weights' are missing; moe4 does not run the "
                         "model's router, so give the routes, each as [tokens, top-k]",
                         path);
    MOE4_TRY(require_matrix(file, "ids", INTEGERS, "[tokens, top-k]", ids));
    MOE4_TRY(require_matrix(file, "weights", FLOATS, "[tokens, top-k]", weights));
    const int64_t shape[] = {tokens, (*ids)->shape[1]};
    if (shape[1] < 1 || shape[1] > MOE4_MAX_TOP_K)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: tensor 'ids' has a top-k of %" PRId64 ", outside the limits 1 to %d",
                         path, shape[1], MOE4_MAX_TOP_K);
    MOE4_TRY(moe4_tensor_expect(*ids, (*ids)->dtype, 2, shape));
    return moe4_tensor_expect(*weights, (*weights)->dtype, 2, shape);
}

moe4_status moe4_input_convert(const moe4_safetensors *file, int64_t hidden, moe4_input *input) {
    *input = (moe4_input){0};
    const moe4_tensor *x, *ids, *weights;
    MOE4_TRY(require_x(file, hidden, &x));
    MOE4_TRY(require_routes(file, x->shape[0], &ids, &weights));

    size_t values = (size_t)(x->shape[0] * hidden), routes = (size_t)(x->shape[0] * ids->shape[1]);
    *input = (moe4_input){.tokens = x->shape[0],
                          .hidden = hidden,
                          .top_k = (int32_t)ids->shape[1],
                          .x = calloc(values + 1, sizeof *input->x),
                          .ids = calloc(routes + 1, sizeof *input->ids),
                          .weights = calloc(routes + 1, sizeof *input->weights)};
    if (!input->x || !input->ids || !input->weights) {
        moe4_input_free(input);
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", x->file);
    }
    if (x->dtype == MOE4_BF16)
        memcpy(input->x, x->data, x->bytes);
    else
        for (size_t i = 0; i < values; i++)
            input->x[i] = moe4_f32_to_bf16(float_at(x, i));
    for (size_t i = 0; i < routes; i++) {
        input->ids[i] = id_at(ids, i);
        input->weights[i] = float_at(weights, i);
    }
    return MOE4_OK;
}

moe4_status moe4_input_read(const char *path, int64_t hidden, moe4_input *input) {
    *input = (moe4_input){0};
    moe4_safetensors *file;
    MOE4_TRY(moe4_safetensors_open(path, &file));
    moe4_status status = moe4_input_convert(file, hidden, input);
    moe4_safetensors_close(file);
    return status;
}

void moe4_input_free(moe4_input *input) {
    free(input->x);
    free(input->ids);
    free(input->weights);
    *input = (moe4_input){0};
}
