#include "cli/judge/candidate.h"

#include "checkpoint/listing.h"
#include "cli/io/checkpoint_cases.h"
#include "cli/io/elements.h"
#include "cli/support/options.h"
#include "common/base/check.h"
#include "common/core/fused_shared.h"
#include "common/internal.h"

#include <inttypes.h>

static const char *const VERSION_KEYS[] = {"moe4_capture_version", "moe4_output_version"};

/* ---- Tensors ---- */

static moe4_shape_text shape_of(const moe4_tensor *tensor) {
    return moe4_format_shape(tensor->rank, tensor->shape);
}

static int64_t count_of(const moe4_tensor *tensor) {
    return (int64_t)(tensor->bytes * 8 / (size_t)moe4_dtypes[tensor->dtype].bits);
}

static int64_t width_of(const moe4_tensor *tensor) {
    return tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
}

static moe4_status refuse_dtype(const moe4_tensor *tensor, const char *expected) {
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' has dtype %s, expected %s", tensor->file,
                     tensor->name, moe4_dtypes[tensor->dtype].name, expected);
}

/* NumPy has bf16 only as its bits, which is how the Python package returns it. */
static moe4_dtype float_type(const moe4_tensor *tensor) {
    return tensor->dtype == MOE4_U16 ? MOE4_BF16 : tensor->dtype;
}

static double float_at(const moe4_tensor *tensor, int64_t index) {
    return (double)moe4_value_of_bits(float_type(tensor), moe4_element_bits(tensor, (size_t)index));
}

static moe4_status check_floats(const moe4_tensor *tensor) {
    return float_type(tensor) <= MOE4_F64
               ? MOE4_OK
               : refuse_dtype(tensor, "BF16, F16, F32, F64, or U16 with the bits of bf16");
}

/* Leading axes are all tokens. */
static moe4_status check_like_x(const moe4_tensor *tensor, const moe4_tensor *x) {
    MOE4_TRY(check_floats(tensor));
    if (width_of(tensor) == width_of(x) && count_of(tensor) == count_of(x))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' has shape %s, but x in %s has %s",
                     tensor->file, tensor->name, shape_of(tensor).text, x->file, shape_of(x).text);
}

/* With `takes_any`, the only tensor of a file serves whatever its name. */
static moe4_status require(const moe4_tensor_file *file, const char *name, bool takes_any,
                           const char *advice, const moe4_tensor **tensor) {
    if (file->count == 0)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: it holds no tensor", file->path);
    bool is_only = takes_any && file->count == 1;
    *tensor = is_only ? file->tensors : moe4_tensor_file_find(file, name);
    if (is_only || *tensor)
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' is missing (the file has %s); %s",
                     file->path, name, moe4_tensor_file_names(file).text, advice);
}

static const double *widened(const moe4_tensor *tensor, moe4_pool *pool) {
    double *values = MOE4_TAKE(pool, double, count_of(tensor));
    for (int64_t i = 0; values && i < count_of(tensor); i++)
        values[i] = float_at(tensor, i);
    return values;
}

/* ---- Routes ---- */

static bool is_integer(const moe4_tensor *tensor) {
    moe4_dtype dtype = tensor->dtype;
    return !moe4_number_types[dtype].is_float && dtype != MOE4_C64 && dtype != MOE4_BOOL;
}

static const int32_t *narrowed(const moe4_tensor *integers, moe4_pool *pool) {
    int32_t *values = MOE4_TAKE(pool, int32_t, count_of(integers));
    for (size_t i = 0; values && i < (size_t)count_of(integers); i++)
        values[i] = moe4_saturated_element(integers, i);
    return values;
}

/* With one route a token, the last axis may be left out. */
static moe4_status measure_routes(const moe4_tensor *ids, int64_t tokens, int32_t *top_k) {
    if (!is_integer(ids))
        return refuse_dtype(ids, "an integer type");
    int64_t width = count_of(ids) == tokens ? 1 : width_of(ids);
    if (width < 1 || width > MOE4_MAX_TOP_K || count_of(ids) != tokens * width)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: tensor 'ids' has shape %s, expected [%" PRId64
                         ", k] with k from 1 to %d",
                         ids->file, shape_of(ids).text, tokens, MOE4_MAX_TOP_K);
    *top_k = (int32_t)width;
    return MOE4_OK;
}

static moe4_status check_weights(const moe4_tensor *weights, const moe4_tensor *ids,
                                 int32_t top_k) {
    if (!moe4_number_types[float_type(weights)].is_float)
        return refuse_dtype(weights, "a float type");
    if (count_of(weights) == count_of(ids) && (top_k == 1 || width_of(weights) == top_k))
        return MOE4_OK;
    return MOE4_FAIL(MOE4_ERROR_FILE, "%s: tensor '%s' has shape %s, but ids has %s", weights->file,
                     weights->name, shape_of(weights).text, shape_of(ids).text);
}

/* `weights` may be NULL. */
static moe4_status take_routes(const moe4_tensor *ids, const moe4_tensor *weights,
                               moe4_candidate *c) {
    MOE4_TRY(measure_routes(ids, c->args.tokens, &c->args.top_k));
    if (weights)
        MOE4_TRY(check_weights(weights, ids, c->args.top_k));
    c->args.ids = narrowed(ids, &c->pool);
    float *weight_values = weights ? MOE4_TAKE(&c->pool, float, count_of(ids)) : NULL;
    MOE4_TRY(moe4_pool_check(&c->pool));
    for (int64_t i = 0; weight_values && i < count_of(ids); i++)
        weight_values[i] = (float)float_at(weights, i);
    c->args.weights = weight_values;
    return MOE4_OK;
}

static moe4_status read_routes(const moe4_tensor_file *file, moe4_candidate *c) {
    const moe4_tensor *ids = moe4_tensor_file_find(file, "ids");
    const moe4_tensor *weights = moe4_tensor_file_find(file, "weights");
    if (!ids)
        return weights ? require(file, "ids", false, "weights need their ids", &ids) : MOE4_OK;
    return take_routes(ids, weights, c);
}

/* Only a layer that routes by them reads them. */
static moe4_status read_token_ids(const moe4_tensor_file *file, moe4_candidate *c) {
    const moe4_tensor *ids = moe4_tensor_file_find(file, "token_ids");
    if (!ids || !c->desc.router || !c->desc.router->token_experts)
        return MOE4_OK;
    if (!is_integer(ids))
        return refuse_dtype(ids, "an integer type");
    if (count_of(ids) != c->args.tokens)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: tensor 'token_ids' has shape %s, but x has %" PRId64 " tokens",
                         ids->file, shape_of(ids).text, c->args.tokens);
    c->args.token_ids = narrowed(ids, &c->pool);
    return moe4_pool_check(&c->pool);
}

/* ---- What the files say of themselves ---- */

static moe4_status open_file(const char *path, moe4_tensor_file *file) {
    MOE4_TRY(moe4_tensor_file_open(path, file));
    for (size_t i = 0; i < MOE4_COUNT_OF(VERSION_KEYS); i++) {
        const char *version = moe4_tensor_file_metadata(file, VERSION_KEYS[i]);
        if (version && strcmp(version, "1") != 0)
            return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s: its %s is %s, and this moe4 reads 1",
                             path, VERSION_KEYS[i], version);
    }
    return MOE4_OK;
}

static moe4_status find_layer(const moe4_judge_request *request, moe4_candidate *c) {
    const char *stated = moe4_tensor_file_metadata(&c->output, "layer");
    int64_t layer = request->layer;
    if (layer < 0 && !stated)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s does not say which layer it is of: give --layer",
                         c->output.path);
    if (layer < 0)
        MOE4_TRY(moe4_in_context(c->output.path,
                                 moe4_parse_integer("its layer", stated, 0, INT32_MAX, &layer)));
    c->args.layer = (int32_t)layer;
    return moe4_checkpoint_layer(c->args.checkpoint, c->args.layer, &c->desc);
}

static moe4_status find_profile(const moe4_judge_request *request, moe4_candidate *c) {
    const char *stated = moe4_tensor_file_metadata(&c->output, "profile");
    if (request->profile)
        return moe4_find_profile(request->profile, &c->profile);
    return stated ? moe4_in_context(c->output.path, moe4_find_profile(stated, &c->profile))
                  : MOE4_OK;
}

/* The last call may have had more tokens than the file. */
static moe4_status read_cut_ids(int64_t cut, moe4_candidate *c) {
    const moe4_tensor *ids = moe4_tensor_file_find(&c->output, "cut_ids");
    if (!ids || !c->args.ids || cut < 0)
        return MOE4_OK;
    if (!is_integer(ids))
        return refuse_dtype(ids, "an integer type");
    if (count_of(ids) != cut * c->args.top_k)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: tensor 'cut_ids' has shape %s, expected [%" PRId64 ", %d]", ids->file,
                         shape_of(ids).text, cut, c->args.top_k);
    c->args.cut_ids = narrowed(ids, &c->pool);
    return moe4_pool_check(&c->pool);
}

static moe4_status read_calls(moe4_candidate *c) {
    const char *stated = moe4_tensor_file_metadata(&c->output, "call_tokens");
    if (!stated)
        return MOE4_OK;
    int64_t length = (int64_t)strlen(stated), total = 0;
    char *rest = MOE4_TAKE(&c->pool, char, length + 1);
    int64_t *sizes = MOE4_TAKE(&c->pool, int64_t, length + 1);
    MOE4_TRY(moe4_pool_check(&c->pool));
    memcpy(rest, stated, (size_t)length);
    for (c->args.call_tokens = sizes; rest; c->args.calls++) {
        MOE4_TRY(moe4_in_context(c->output.path,
                                 moe4_parse_integer("each of its call_tokens", strsep(&rest, ","),
                                                    1, MOE4_MAX_TOKENS, sizes)));
        total += *sizes++;
    }
    return read_cut_ids(total - c->args.tokens, c);
}

/* Routes in IN are an input, as they are to `moe4 run`. A capture's are the candidate's own work.
 */
static void choose_defaults(const moe4_judge_request *request, bool routes_are_input,
                            bool has_fused_shared, moe4_candidate *c) {
    const char *computed = moe4_tensor_file_metadata(&c->output, "computed");
    bool is_routed_only = computed ? strcmp(computed, "routed experts") == 0 : routes_are_input;
    c->args.without_shared =
        request->without_shared || (is_routed_only && !request->with_shared && !has_fused_shared);
    c->args.trust_routes = request->trust_routes || (routes_are_input && !request->check_routes);
}

/* ---- The whole ---- */

static void keep_routed_experts(moe4_layer_desc *desc) {
    desc->router = NULL;
    desc->shared = NULL;
    desc->missing_parts = NULL;
    desc->shared_gate = NULL;
    moe4_drop_latent_parts(desc);
}

/* Behind latent projections, x may have the routed experts' own width. */
static moe4_status fit_width(const moe4_tensor *x, moe4_checkpoint_info model,
                             bool has_fused_shared, moe4_candidate *c) {
    moe4_layer_desc *desc = &c->desc;
    if (width_of(x) != model.hidden && width_of(x) == desc->up->columns && c->args.weights &&
        !has_fused_shared) {
        keep_routed_experts(desc);
        return MOE4_OK;
    }
    if (width_of(x) != model.hidden)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: tensor '%s' has shape %s, but the model's hidden size is %" PRId64,
                         x->file, x->name, shape_of(x).text, model.hidden);
    if (!c->args.weights || has_fused_shared ||
        (model.hidden != desc->up->columns && !desc->latent_in))
        return moe4_checkpoint_require_router(c->args.checkpoint, c->args.layer);
    return MOE4_OK;
}

/* That tensor comes with its own x and weights, which take the place of the block's. */
static bool asks_for_kernel(const moe4_judge_request *request) {
    return request->tensor && strcmp(request->tensor, "kernel_y") == 0;
}

static moe4_status read_values(const moe4_judge_request *request, const moe4_tensor_file *input,
                               const moe4_tensor **x, moe4_candidate *c) {
    bool is_apart = input != &c->output;
    const moe4_tensor *router_x = moe4_tensor_file_find(input, "router_x");
    const moe4_tensor *y;
    MOE4_TRY(require(input, "x", is_apart && !input->safetensors,
                     is_apart ? "the tokens must be named x" : "give the tokens with --input", x));
    MOE4_TRY(require(&c->output,
                     request->tensor && !asks_for_kernel(request) ? request->tensor : "y",
                     is_apart && !request->tensor, "name the output with --tensor", &y));
    MOE4_TRY(check_floats(*x));
    if (count_of(*x) == 0)
        return MOE4_FAIL(MOE4_ERROR_FILE, "%s: x has shape %s, so there is nothing to judge",
                         input->path, shape_of(*x).text);
    MOE4_TRY(check_like_x(y, *x));
    if (router_x)
        MOE4_TRY(check_like_x(router_x, *x));
    c->tensor = *y->name ? y->name : "y"; /* that of a .npy has no name */
    c->args.tokens = count_of(*x) / width_of(*x);
    c->args.x = widened(*x, &c->pool);
    c->args.router_x = router_x ? widened(router_x, &c->pool) : NULL;
    c->args.x_dtype = MOE4_F64;
    c->args.y = y->data;
    c->args.y_dtype = float_type(y);
    return moe4_pool_check(&c->pool);
}

moe4_status moe4_candidate_read(const moe4_judge_request *request, moe4_checkpoint *checkpoint,
                                moe4_candidate *c) {
    *c = (moe4_candidate){.args = {.size = sizeof c->args,
                                   .desc = &c->desc,
                                   .checkpoint = checkpoint,
                                   .activation_bits = (int32_t)request->activation_bits,
                                   .any_quantizer = request->any_quantizer,
                                   .expect = request->expect},
                          .desc.size = sizeof c->desc};
    MOE4_TRY(open_file(request->candidate, &c->output));
    const moe4_tensor_file *input = &c->output;
    if (request->input && !moe4_is_same_file(request->input, request->candidate)) {
        MOE4_TRY(open_file(request->input, &c->input));
        input = &c->input;
    }
    const moe4_tensor *x;
    MOE4_TRY(read_values(request, input, &x, c));
    bool is_capture = moe4_tensor_file_metadata(input, VERSION_KEYS[0]) != NULL;
    if (input != &c->output && !is_capture)
        MOE4_TRY(read_routes(input, c));
    bool routes_are_input = c->args.ids != NULL;
    if (!c->args.ids)
        MOE4_TRY(read_routes(&c->output, c));
    MOE4_TRY(read_calls(c));
    MOE4_TRY(find_profile(request, c));
    MOE4_TRY(find_layer(request, c));
    MOE4_TRY(read_token_ids(input, c));
    moe4_checkpoint_info model = {.size = sizeof model};
    MOE4_TRY(moe4_describe_with_layer(checkpoint, &c->desc, &model));
    moe4_host_routes routes = {c->args.tokens, c->args.top_k, (int32_t *)c->args.ids, NULL};
    bool has_fused_shared = moe4_checkpoint_config(checkpoint)->shared_width && model.top_k &&
                            moe4_has_fused_shared(&routes, model.experts, model.top_k);
    choose_defaults(request, routes_are_input, has_fused_shared, c);
    if (request->check_routes)
        MOE4_TRY(moe4_checkpoint_require_router(checkpoint, c->args.layer));
    MOE4_TRY(fit_width(x, model, has_fused_shared, c));
    return asks_for_kernel(request) ? moe4_candidate_narrow_to_kernel(c) : MOE4_OK;
}

/* ---- The experts' kernel alone ---- */

/* One that pads x is no kernel of the checkpoint's experts. */
bool moe4_candidate_has_kernel(const moe4_judge_request *request, const moe4_candidate *c) {
    const moe4_tensor *y = moe4_tensor_file_find(&c->output, "kernel_y");
    return y && !request->tensor && c->args.ids && width_of(y) == c->desc.up->columns;
}

moe4_status moe4_candidate_narrow_to_kernel(moe4_candidate *c) {
    const moe4_tensor *x, *y, *weights, *ids;
    MOE4_TRY(require(&c->output, "kernel_y", false, "leave out --tensor", &y));
    MOE4_TRY(require(&c->output, "kernel_x", false, "kernel_y needs it", &x));
    MOE4_TRY(require(&c->output, "kernel_weights", false, "kernel_y needs it", &weights));
    MOE4_TRY(require(&c->output, "ids", false, "kernel_y needs it", &ids));
    MOE4_TRY(check_floats(x));
    MOE4_TRY(check_like_x(y, x));
    int64_t width = c->desc.up->columns;
    if (width_of(y) != width || count_of(y) != c->args.tokens * width)
        return MOE4_FAIL(MOE4_ERROR_FILE,
                         "%s: tensor 'kernel_y' has shape %s, expected [%" PRId64 ", %" PRId64 "]",
                         y->file, shape_of(y).text, c->args.tokens, width);
    MOE4_TRY(take_routes(ids, weights, c));
    keep_routed_experts(&c->desc);
    c->desc.output_norm = NULL;
    c->tensor = y->name;
    c->args.x = widened(x, &c->pool);
    c->args.router_x = NULL;
    c->args.y = y->data;
    c->args.y_dtype = float_type(y);
    c->args.trust_routes = 1;
    return moe4_pool_check(&c->pool);
}

void moe4_candidate_free(moe4_candidate *c) {
    moe4_tensor_file_close(&c->output);
    moe4_tensor_file_close(&c->input);
    (void)moe4_pool_release(&c->pool, MOE4_OK);
}
