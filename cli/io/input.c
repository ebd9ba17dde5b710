#include "cli/io/input.h"

#include "checkpoint/io/output_file.h"
#include "cli/io/elements.h"
#include "cli/io/tensor_file.h"
#include "judge/token_ids.h"

#include <stdlib.h>

/* An input's tensors are an array in this order, in which an absent one is NULL. */
enum { X, ROUTER_X, IDS, WEIGHTS, TENSOR_COUNT };
static const char *const NAMES[TENSOR_COUNT] = {"x", "router_x", "ids", "weights"};

typedef struct dtype_set {
    uint32_t members;
    const char *name;
} dtype_set;

#define ONE(dtype) (1u << MOE4_##dtype)
#define WIDE_FLOATS (ONE(BF16) | ONE(F16) | ONE(F32) | ONE(F64))
#define SIGNED_INTEGERS (ONE(I8) | ONE(I16) | ONE(I32) | ONE(I64))
static const dtype_set X_DTYPES = {WIDE_FLOATS | ONE(U16),
                                   "BF16, F16, F32, F64, or U16 with the bits of bf16"};
static const dtype_set FLOATS = {WIDE_FLOATS | ONE(F8_E4M3) | ONE(F8_E5M2) | ONE(F8_E8M0) |
                                     ONE(F8_E4M3FNUZ) | ONE(F8_E5M2FNUZ),
                                 "a float type of 8 bits or more"};
static const dtype_set INTEGERS = {SIGNED_INTEGERS | ONE(U8) | ONE(U16) | ONE(U32) | ONE(U64),
                                   "an integer type"};

/* ---- Shapes ---- */

static moe4_status check_tensor(const moe4_tensor *tensor, dtype_set dtypes, const char *shapes) {
    if (!(dtypes.members >> tensor->dtype & 1))
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' has dtype %s, expected %s", tensor->file,
                         tensor->name, moe4_dtypes[tensor->dtype].name, dtypes.name);
    if (tensor->rank < 1 || tensor->rank > 3)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' has shape %s, expected %s", tensor->file,
                         tensor->name, moe4_format_shape(tensor->rank, tensor->shape).text, shapes);
    return MOE4_OK;
}

/* A row for each token: in x's leading shape, or with batch and sequence flattened in either. */
static moe4_status check_rows(const moe4_tensor *tensor, const moe4_input *input, int64_t width) {
    if (tensor->rank - 1 != input->leading_rank && moe4_rows_of(tensor) == input->tokens &&
        tensor->shape[tensor->rank - 1] == width)
        return MOE4_OK;
    int64_t shape[3] = {input->leading[0], input->leading[1]};
    shape[input->leading_rank] = width;
    return moe4_tensor_expect(tensor, tensor->dtype, input->leading_rank + 1, shape);
}

static moe4_status measure_x(const moe4_tensor *x, int64_t hidden, moe4_input *input) {
    MOE4_TRY(check_tensor(x, X_DTYPES, "[H], [T, H] or [B, S, H]"));
    input->leading_rank = x->rank - 1;
    memcpy(input->leading, x->shape, (size_t)input->leading_rank * sizeof *x->shape);
    input->tokens = moe4_rows_of(x);
    input->hidden = hidden ? hidden : x->shape[x->rank - 1];
    if (input->tokens > MOE4_MAX_TOKENS)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: tensor 'x' has %" PRId64 " tokens, past the limit of %d", x->file,
                         input->tokens, MOE4_MAX_TOKENS);
    return check_rows(x, input, input->hidden);
}

/* With one route a token, as argmax gives them, the last dimension may be left out. */
static void add_route_dimension(moe4_tensor *tensor, const moe4_input *input) {
    bool flat = tensor->rank == 1 && tensor->shape[0] == input->tokens;
    bool batched = tensor->rank == 2 && input->leading_rank == 2 &&
                   memcmp(tensor->shape, input->leading, sizeof input->leading) == 0;
    if (flat || batched)
        tensor->shape[tensor->rank++] = 1;
}

static moe4_status measure_routes(moe4_tensor ids, moe4_tensor weights, moe4_input *input) {
    static const char shapes[] = "[k], [T, k] or [B, S, k]";
    MOE4_TRY(check_tensor(&ids, INTEGERS, shapes));
    MOE4_TRY(check_tensor(&weights, FLOATS, shapes));
    add_route_dimension(&ids, input);
    add_route_dimension(&weights, input);
    int64_t top_k = ids.shape[ids.rank - 1];
    if (top_k < 1 || top_k > MOE4_MAX_TOP_K)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                         "%s: tensor 'ids' has a top-k of %" PRId64 ", outside the limits 1 to %d",
                         ids.file, top_k, MOE4_MAX_TOP_K);
    input->top_k = (int32_t)top_k;
    MOE4_TRY(check_rows(&ids, input, top_k));
    return check_rows(&weights, input, top_k);
}

/* ---- Copies ---- */

/* Rounds once: an inexact f32 on the way is made odd, so that it cannot pass for a tie. */
static uint16_t to_bf16(double value) {
    float narrow = (float)value;
    uint32_t bits = moe4_f32_bits(narrow);
    if (isfinite(narrow) && (double)narrow != value && bits % 2 == 0)
        bits = fabs((double)narrow) < fabs(value) ? bits + 1 : bits - 1;
    return moe4_f32_to_bf16(moe4_f32_from_bits(bits));
}

static moe4_status copy_tokens(const moe4_tensor *x, const moe4_input *input, uint16_t **copy) {
    size_t values = (size_t)(input->tokens * input->hidden);
    *copy = calloc(values + 1, sizeof **copy);
    if (!*copy)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", x->file);
    if (x->dtype == MOE4_BF16 || x->dtype == MOE4_U16)
        memcpy(*copy, x->data, x->bytes);
    else
        for (size_t i = 0; i < values; i++)
            (*copy)[i] = to_bf16(moe4_element_value(x, i));
    return MOE4_OK;
}

static moe4_status copy_routes(const moe4_tensor *ids, const moe4_tensor *weights,
                               moe4_input *input) {
    size_t routes = (size_t)(input->tokens * input->top_k);
    input->ids = calloc(routes + 1, sizeof *input->ids);
    input->weights = calloc(routes + 1, sizeof *input->weights);
    if (!input->ids || !input->weights)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", ids->file);
    for (size_t i = 0; i < routes; i++) {
        input->ids[i] = moe4_saturated_element(ids, i);
        input->weights[i] = (float)moe4_element_value(weights, i);
    }
    return MOE4_OK;
}

/* ---- Token ids ---- */

static moe4_status copy_token_ids(moe4_tensor_file *file, moe4_input *input) {
    const moe4_tensor *ids = moe4_tensor_file_find(file, "token_ids");
    if (!ids)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor 'token_ids' is missing", file->path);
    MOE4_TRY(moe4_tensor_file_describe(file, ids));
    moe4_tensor column = *ids;
    if (column.rank < 3)
        column.shape[column.rank++] = 1;
    MOE4_TRY(check_tensor(&column, INTEGERS, "[T] or [B, S]"));
    if (ids->rank > 2 || moe4_rows_of(&column) != input->tokens)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: tensor 'token_ids' has shape %s, but x has %" PRId64 " tokens",
                         file->path, moe4_format_shape(ids->rank, ids->shape).text, input->tokens);
    MOE4_TRY(moe4_tensor_file_load(file, ids));
    input->token_ids = calloc((size_t)input->tokens + 1, sizeof *input->token_ids);
    if (!input->token_ids)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", file->path);
    for (int64_t i = 0; i < input->tokens; i++)
        input->token_ids[i] = moe4_saturated_element(ids, (size_t)i);
    return MOE4_OK;
}

moe4_status moe4_input_require_token_ids(const moe4_input *input, int64_t vocabulary) {
    const char *note = input->token_ids_note.text;
    if (vocabulary && !input->token_ids)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s, and this layer looks a token's experts up by its id",
                         note);
    return vocabulary ? moe4_in_context(
                            note, moe4_check_token_ids(input->token_ids, input->tokens, vocabulary))
                      : MOE4_OK;
}

/* ---- Files ---- */

static moe4_status require(const moe4_tensor_file *file, const moe4_tensor *const *tensors,
                           int which) {
    if (tensors[which])
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' is missing; the file has %s%s", file->path,
                     NAMES[which], moe4_tensor_file_names(file).text,
                     which == X ? ", but the tokens must be named x" : "");
}

/* From the headers alone, so that nothing is inflated only to be refused. */
static moe4_status measure(const moe4_tensor_file *file, const moe4_tensor *const *tensors,
                           int64_t hidden, moe4_input *input) {
    MOE4_TRY(require(file, tensors, X));
    MOE4_TRY(measure_x(tensors[X], hidden, input));
    if (tensors[ROUTER_X]) {
        MOE4_TRY(check_tensor(tensors[ROUTER_X], X_DTYPES, "that of x"));
        return check_rows(tensors[ROUTER_X], input, input->hidden);
    }
    if (!tensors[IDS] && !tensors[WEIGHTS])
        return MOE4_OK;
    MOE4_TRY(require(file, tensors, IDS));
    MOE4_TRY(require(file, tensors, WEIGHTS));
    return measure_routes(*tensors[IDS], *tensors[WEIGHTS], input);
}

static moe4_status convert(moe4_tensor_file *file, int64_t hidden, int64_t routed_hidden,
                           moe4_input *input) {
    const moe4_tensor *tensors[TENSOR_COUNT];
    for (int i = 0; i < TENSOR_COUNT; i++)
        tensors[i] = moe4_tensor_file_find(file, NAMES[i]);
    bool routed = tensors[IDS] || tensors[WEIGHTS];
    if (routed)
        tensors[ROUTER_X] = NULL;
    for (int i = 0; i < TENSOR_COUNT; i++)
        MOE4_TRY(moe4_tensor_file_describe(file, tensors[i]));
    MOE4_TRY(measure(file, tensors, routed ? routed_hidden : hidden, input));
    for (int i = 0; i < TENSOR_COUNT; i++)
        MOE4_TRY(moe4_tensor_file_load(file, tensors[i]));
    if (routed)
        MOE4_TRY(copy_routes(tensors[IDS], tensors[WEIGHTS], input));
    if (tensors[ROUTER_X])
        MOE4_TRY(copy_tokens(tensors[ROUTER_X], input, &input->router_x));
    bool has_token_ids = copy_token_ids(file, input) == MOE4_OK;
    input->token_ids_note = MOE4_TEXT("%s", has_token_ids ? file->path : moe4_last_error());
    return copy_tokens(tensors[X], input, &input->x);
}

moe4_status moe4_input_parse(const char *name, const void *data, size_t bytes, int64_t hidden,
                             int64_t routed_hidden, moe4_input *input) {
    *input = (moe4_input){0};
    moe4_tensor_file file;
    moe4_status status = moe4_tensor_file_list(name, data, bytes, NAMES[X], &file);
    if (status == MOE4_OK)
        status = convert(&file, hidden, routed_hidden, input);
    if (status != MOE4_OK)
        moe4_input_free(input);
    moe4_tensor_file_close(&file);
    return status;
}

moe4_status moe4_input_read(const char *path, int64_t hidden, int64_t routed_hidden,
                            moe4_input *input) {
    *input = (moe4_input){0};
    moe4_mapped_file file;
    MOE4_TRY(moe4_map_file(path, &file));
    moe4_output_note_input(path);
    moe4_status status =
        moe4_input_parse(path, file.data, file.bytes, hidden, routed_hidden, input);
    moe4_unmap_file(&file);
    return status;
}

void moe4_input_free(moe4_input *input) {
    free(input->x);
    free(input->router_x);
    free(input->ids);
    free(input->token_ids);
    free(input->weights);
    free(input->shared_weights);
    *input = (moe4_input){0};
}
