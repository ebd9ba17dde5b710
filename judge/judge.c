/* The judge's public functions, and the order of its steps. */
#include "checkpoint/listing.h"
#include "common/base/check.h"
#include "common/base/float_mode.h"
#include "common/base/sized.h"
#include "common/core/block.h"
#include "common/core/fused_shared.h"
#include "common/core/layer_files.h"
#include "common/numeric/f16.h"
#include "cpu/device.h"
#include "judge/drift.h"
#include "judge/judgement.h"
#include "judge/kernel.h"
#include "judge/scores.h"
#include "judge/token_ids.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const moe4_change NO_CHANGE;

/* ---- Arguments ---- */

static moe4_status check_dtype(const char *name, moe4_dtype dtype) {
    if ((unsigned)dtype > MOE4_F64)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s is %d, but must be bf16, f16, f32 or f64", name,
                         (int)dtype);
    return MOE4_OK;
}

static moe4_status check_args(const moe4_device *cpu, const moe4_judge_args *args) {
    MOE4_TRY(moe4_check_pointer("cpu", cpu));
    if (cpu->table->operators[MOE4_OP_FORWARD] != moe4_cpu_layer)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the judge needs a CPU device");
    MOE4_TRY(moe4_check_range("tokens", args->tokens, 1, MOE4_MAX_TOKENS));
    MOE4_TRY(moe4_check_pointer("x", args->x));
    MOE4_TRY(moe4_check_pointer("y", args->y));
    MOE4_TRY(check_dtype("x_dtype", args->x_dtype));
    MOE4_TRY(check_dtype("y_dtype", args->y_dtype));
    if (args->activation_bits != 0 && args->activation_bits != 4 && args->activation_bits != 8 &&
        args->activation_bits != 16)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "activation_bits is %d, but must be 0, 4, 8 or 16",
                         args->activation_bits);
    if (args->expect)
        MOE4_TRY(moe4_in_context("expect", moe4_check_recipe_name(args->expect)));
    MOE4_TRY(moe4_check_alignment("ids", args->ids, sizeof *args->ids));
    MOE4_TRY(moe4_check_alignment("weights", args->weights, sizeof *args->weights));
    MOE4_TRY(moe4_check_alignment("token_ids", args->token_ids, sizeof *args->token_ids));
    if (args->ids)
        return moe4_check_range("top_k", args->top_k, 1, MOE4_MAX_TOP_K);
    return args->weights ? MOE4_FAIL(MOE4_ERROR_ARGUMENT, "weights are given without ids")
                         : MOE4_OK;
}

/* What the checkpoint has and moe4 could not read must not drop out of the check unnoticed. */
static moe4_status check_whole(const moe4_judge_args *args) {
    if (args->desc->missing_parts && !args->without_shared)
        return MOE4_FAIL(
            MOE4_ERROR_FILE,
            "the block is not whole, so y can be judged only without the shared expert: %s",
            args->desc->missing_parts);
    if (args->desc->router || !args->checkpoint || args->trust_routes)
        return MOE4_OK;
    return moe4_in_context("the routes cannot be checked, and are not trusted",
                           moe4_checkpoint_check_block(args->checkpoint, args->layer));
}

static double value_at(const void *values, moe4_dtype dtype, int64_t index) {
    union {
        uint16_t half;
        float single;
        double wide;
    } value = {0};
    size_t bytes = (size_t)moe4_dtypes[dtype].bits / 8;
    memcpy(&value, (const char *)values + (size_t)index * bytes, bytes);
    if (bytes == sizeof value.half)
        return (double)(dtype == MOE4_BF16 ? moe4_bf16_to_f32 : moe4_f16_to_f32)(value.half);
    return dtype == MOE4_F32 ? (double)value.single : value.wide;
}

static const double *widened(const void *values, moe4_dtype dtype, int64_t count, moe4_pool *pool) {
    double *wide = MOE4_TAKE(pool, double, count);
    for (int64_t i = 0; wide && i < count; i++)
        wide[i] = value_at(values, dtype, i);
    return wide;
}

/* Takes the shared expert's slots out of the routes, if they have any. */
static moe4_status split_routes(const moe4_layer *layer, moe4_pool *pool, moe4_judge_args *args,
                                const float **shared_weights) {
    int32_t experts = moe4_router_dim(layer, MOE4_DIM_EXPERTS);
    int32_t top_k = moe4_router_dim(layer, MOE4_DIM_TOP_K);
    moe4_host_routes routes = {args->tokens, args->top_k, (int32_t *)args->ids, NULL};
    if (!args->ids || !top_k || !moe4_part_of(layer, MOE4_PART_SHARED) ||
        !moe4_has_fused_shared(&routes, experts, top_k))
        return MOE4_OK;
    size_t count = (size_t)(args->tokens * args->top_k);
    routes.ids = MOE4_TAKE(pool, int32_t, (int64_t)count);
    routes.weights = args->weights ? MOE4_TAKE(pool, float, (int64_t)count) : NULL;
    float *weights = MOE4_TAKE(pool, float, args->tokens);
    MOE4_TRY(moe4_pool_check(pool));
    memcpy(routes.ids, args->ids, count * sizeof *routes.ids);
    if (routes.weights)
        memcpy(routes.weights, args->weights, count * sizeof *routes.weights);
    MOE4_TRY(moe4_split_fused_shared(&routes, experts, top_k, weights));
    args->ids = routes.ids;
    args->weights = routes.weights;
    args->top_k = routes.top_k;
    args->cut_ids = NULL; /* they have those slots too */
    *shared_weights = routes.weights && !args->without_shared ? weights : NULL;
    return MOE4_OK;
}

static moe4_status score_routes(moe4_subject *subject, moe4_pool *pool) {
    const moe4_judge_args *args = subject->args;
    if (!moe4_part_of(subject->layer, MOE4_PART_ROUTER))
        return args->weights ? MOE4_OK
                             : MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                                         "the layer has no router, so it needs ids and weights");
    int64_t vocabulary = moe4_vocabulary(subject->layer);
    if (vocabulary && !args->token_ids)
        return args->weights && args->trust_routes
                   ? MOE4_OK
                   : MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                               "token_ids is missing, and this layer looks a token's experts up by "
                               "its id. Give token_ids, or give the routes and trust them");
    MOE4_TRY(moe4_check_token_ids(args->token_ids, vocabulary ? args->tokens : 0, vocabulary));
    if (args->router_x || !subject->layer->block->needs_router_x)
        return moe4_scores_compute(subject, pool, &subject->scores);
    if (!args->weights)
        return moe4_check_routes_on_x(subject->layer);
    return args->trust_routes
               ? MOE4_OK
               : MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                           "router_x is missing, so the routes cannot be held to this model's "
                           "router, which does not read x. Give router_x, or trust the routes");
}

/* `args` must last as long as the subject. */
static moe4_status load_subject(moe4_judge_args *args, const moe4_layer *layer, moe4_pool *pool,
                                moe4_subject *subject) {
    *subject = (moe4_subject){
        .args = args, .layer = layer, .tokens = args->tokens, .width = moe4_block_hidden(layer)};
    int64_t count = subject->tokens * subject->width;
    subject->x = widened(args->x, args->x_dtype, count, pool);
    subject->y = widened(args->y, args->y_dtype, count, pool);
    subject->router_x =
        args->router_x ? widened(args->router_x, args->x_dtype, count, pool) : subject->x;
    subject->drifts = moe4_find_drifts(layer, pool);
    subject->peaks = MOE4_TAKE(pool, moe4_peaks, layer->experts + 1);
    MOE4_TRY(moe4_pool_check(pool));
    MOE4_TRY(split_routes(layer, pool, args, &subject->shared_weights));
    MOE4_TRY(score_routes(subject, pool));
    return moe4_routes_begin(subject, pool);
}

/* ---- The ruling ---- */

static moe4_status find_recipes(const moe4_subject *subject, moe4_judgement *j) {
    const moe4_judge_args *args = subject->args;
    if (args->expect)
        MOE4_TRY(moe4_find_match(subject, *args->desc, args->expect, &j->pool, &j->expected));
    j->found = j->expected;
    return moe4_is_exact(&j->found)
               ? MOE4_OK
               : moe4_find_match(subject, *args->desc, NULL, &j->pool, &j->found);
}

/* Settles a wrong candidate's ties again, so that the routes under suspicion show their true
 * factors. */
static moe4_status sharpen(const moe4_subject *subject, moe4_judgement *j) {
    const moe4_assessment *found = &j->assessment;
    if (!moe4_is_emulated(&found->arithmetic) || !(found->routes_off + found->experts_off) ||
        found->typical_remainder > 2 * MOE4_FARTHEST)
        return MOE4_OK;
    int32_t slots = subject->top_k + 1;
    bool *suspects = MOE4_TAKE(&j->pool, bool, subject->tokens *slots);
    MOE4_TRY(moe4_pool_check(&j->pool));
    for (int64_t i = 0; i < subject->tokens * slots; i++) {
        int32_t expert = moe4_route_expert(subject, i);
        suspects[i] =
            found->tokens[i / slots].is_off || (expert >= 0 && found->experts[expert].is_off);
    }
    moe4_assessment sharp;
    MOE4_TRY(moe4_assess(subject, &(moe4_change){.free_routes = suspects}, found->arithmetic,
                         &j->pool, &sharp));
    j->assessment = sharp.passes ? *found : sharp;
    return MOE4_OK;
}

static moe4_status judge_values(moe4_subject *subject, moe4_judgement *j) {
    moe4_assessment *found = &j->assessment;
    MOE4_TRY(moe4_assess_block(subject, &j->pool, found, &j->error));
    /* The bound of any quantizer is wide enough to hide a fault, so one is looked for anyway. */
    if (moe4_is_exact(&j->found) || (found->passes && found->arithmetic.rule != MOE4_RULE_ANY))
        return MOE4_OK;
    MOE4_TRY(sharpen(subject, j));
    MOE4_TRY(moe4_diagnose(subject, found, &j->diagnosis));
    moe4_arithmetic shown = j->diagnosis.arithmetic;
    if (!j->diagnosis.fault.name || moe4_same_arithmetic(shown, found->arithmetic))
        return MOE4_OK;
    MOE4_TRY(moe4_assess_as(subject, &NO_CHANGE, shown, &j->pool, found));
    return sharpen(subject, j);
}

static moe4_fault fault_of_routes(const moe4_subject *subject, const moe4_route_check *check) {
    if (check->wrong_ids)
        return check->lacking == check->wrong_ids
                   ? moe4_make_fault("dropped_route", NO_CHANGE, "the ids lack routes")
                   : moe4_make_fault("wrong_experts", NO_CHANGE,
                                     "the ids are not the router's, and no near tie explains it");
    if (check->toggled == check->wrong_weights && check->unlike)
        return moe4_normalization_fault(subject);
    return moe4_make_fault("route_weights", NO_CHANGE, "the routing weights are not the router's");
}

static void rule(const moe4_subject *subject, moe4_judgement *j) {
    const moe4_assessment *found = &j->assessment;
    moe4_diagnosis *diagnosis = &j->diagnosis;
    bool values_pass = moe4_is_exact(&j->found) || (found->passes && !diagnosis->fault.name);
    if (!values_pass)
        return;
    diagnosis->error = found->error;
    if (j->route_check.not_finite)
        diagnosis->fault =
            moe4_make_fault("not_finite", NO_CHANGE, "the routing weights hold NaN or Inf");
    else if (j->route_check.source == MOE4_ROUTES_CHECKED && j->route_check.first_wrong >= 0)
        diagnosis->fault = fault_of_routes(subject, &j->route_check);
    else if (found->not_finite && !moe4_is_exact(&j->found))
        diagnosis->fault = moe4_make_fault("not_finite", NO_CHANGE, "y holds NaN or Inf");
    else
        j->ruling = moe4_is_exact(&j->found) ? MOE4_RULING_EXACT : MOE4_RULING_ROUNDING;
}

/* A y that is right only because nothing was asked of the routed experts is no pass. */
static moe4_status require_evidence(const moe4_subject *subject, const moe4_judgement *j) {
    if (j->ruling == MOE4_RULING_WRONG || j->assessment.routes_judged)
        return MOE4_OK;
    if (j->assessment.tokens_judged == 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "no token can be judged: x or the layer make the "
                                              "right y NaN or Inf in each");
    if (j->route_check.skipped < subject->tokens * subject->top_k)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "there is nothing to judge: with this x and these "
                                              "routes, every routed expert gives zeros");
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                     "there is nothing to judge: all %" PRId64 " routes are skipped, since ids "
                     "holds none of the layer's experts, %" PRId32 " to %" PRId32,
                     j->route_check.skipped, subject->layer->first_expert,
                     subject->layer->first_expert + subject->layer->experts - 1);
}

/* Whether the tokens that are off are as far off under the expected recipe, as Marlin's tiny ones
 * are. A fault that fits them is then the kernel's nature, and not why y lacks its bits. */
static bool is_off_as_expected(const moe4_subject *subject, const moe4_judgement *j) {
    static const double OWN_SHARE = 0.01; /* of a token's error */
    const moe4_assessment *found = &j->assessment;
    for (int64_t token = 0, i = 0; token < subject->tokens; token++) {
        double own = 0, error = 0;
        for (; i < (token + 1) * subject->width; i++) {
            own += moe4_square(subject->y[i] - (double)moe4_bf16_to_f32(j->expected.y[i]));
            error += moe4_square(subject->y[i] - found->reference[i]);
        }
        if (found->tokens[token].is_off && !(own <= moe4_square(OWN_SHARE) * error))
            return false;
    }
    return found->tokens_off && !found->not_finite;
}

/* A y that is right is wrong after all without the expected bits, if those are known. */
static moe4_status hold_to_expected(const moe4_subject *subject, moe4_judgement *j) {
    const moe4_bit_match *expected = &j->expected;
    if (!expected->differing)
        return MOE4_OK;
    j->is_off_as_expected = j->ruling == MOE4_RULING_WRONG && is_off_as_expected(subject, j);
    bool is_wrong = j->ruling == MOE4_RULING_WRONG && !j->is_off_as_expected;
    /* Without the batch's scale, the bounds are in doubt too. */
    if (expected->doubt && (!is_wrong || moe4_scales_by_call(expected->of_calls[0])))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "y cannot be held to the bits of %s: %s",
                         subject->args->expect, expected->doubt);
    if (is_wrong)
        return MOE4_OK;
    j->ruling = MOE4_RULING_WRONG;
    j->diagnosis.error = j->assessment.error;
    j->diagnosis.fault = moe4_make_fault(
        "other_bits", NO_CHANGE, "%" PRId64 " %s the bits of %s", expected->differing,
        expected->differing == 1 ? "value lacks" : "values lack", subject->args->expect);
    return MOE4_OK;
}

static moe4_status keep_subject(const moe4_subject *subject, moe4_judgement *j) {
    int32_t slots = subject->top_k + 1;
    j->tokens = subject->tokens;
    j->width = subject->width;
    j->top_k = subject->top_k;
    j->experts = subject->layer->experts;
    j->first_expert = subject->layer->first_expert;
    j->has_shared = moe4_part_of(subject->layer, MOE4_PART_SHARED);
    j->without_shared = subject->args->without_shared;
    j->y = subject->y;
    j->slot_experts = MOE4_TAKE(&j->pool, int32_t, slots * subject->tokens);
    for (int64_t i = 0; j->slot_experts && i < subject->tokens * slots; i++)
        j->slot_experts[i] = moe4_route_expert(subject, i);
    return moe4_pool_check(&j->pool);
}

static moe4_status write_reports(moe4_judgement *j) {
    json_t *json = moe4_judgement_json(j);
    j->json = json ? json_dumps(json, JSON_REAL_PRECISION(6)) : NULL;
    json_decref(json);
    j->text = moe4_judgement_text(j);
    j->pool.failed |= !j->json || !j->text;
    return moe4_pool_check(&j->pool);
}

static moe4_status judge_layer(moe4_judge_args *args, const moe4_layer *layer, moe4_judgement *j) {
    moe4_subject subject;
    MOE4_TRY(load_subject(args, layer, &j->pool, &subject));
    if (args->checkpoint)
        MOE4_TRY(moe4_find_causes(args->checkpoint, args->layer, &j->pool, &j->causes));
    MOE4_TRY(find_recipes(&subject, j));
    if (moe4_is_exact(&j->found) && moe4_bits_of_variant(j->found.of_calls[0]) == 8)
        args->activation_bits = 8; /* which y need not show otherwise */
    MOE4_TRY(judge_values(&subject, j));
    j->route_check = moe4_routes_check(&subject, &j->assessment);
    rule(&subject, j);
    MOE4_TRY(require_evidence(&subject, j));
    MOE4_TRY(hold_to_expected(&subject, j));
    MOE4_TRY(keep_subject(&subject, j));
    return write_reports(j);
}

moe4_status moe4_judge(moe4_device *cpu, const moe4_judge_args *args, moe4_judgement **judgement) {
    moe4_judge_args ours;
    moe4_layer_desc desc;
    moe4_layer *layer = NULL;
    MOE4_TRY(moe4_check_pointer("judgement", judgement));
    *judgement = NULL;
    MOE4_TRY(MOE4_READ_SIZED(moe4_judge_args, any_quantizer, args, &ours));
    MOE4_TRY(check_args(cpu, &ours));
    MOE4_TRY(MOE4_READ_SIZED(moe4_layer_desc, latent_out, ours.desc, &desc));
    desc.size = sizeof desc;
    desc.variant = NULL;
    if (ours.without_shared) /* it is of the whole sum */
        desc.output_norm = NULL;
    ours.desc = &desc;
    MOE4_TRY(check_whole(&ours));
    MOE4_TRY(moe4_layer_create(cpu, &desc, &layer));
    moe4_judgement *made = calloc(1, sizeof *made);
    moe4_float_mode mode = moe4_float_mode_enter();
    moe4_status status = moe4_pool_check(&(moe4_pool){.failed = !made});
    if (made)
        status = judge_layer(&ours, layer, made);
    moe4_float_mode_leave(mode);
    if (status == MOE4_OK)
        status = moe4_check_layer_files(layer);
    moe4_layer_destroy(layer);
    if (status == MOE4_OK)
        *judgement = made;
    else
        moe4_judgement_destroy(made);
    return status;
}

moe4_status moe4_judgement_describe(const moe4_judgement *judgement, moe4_judgement_info *info) {
    MOE4_TRY(moe4_check_pointer("judgement", judgement));
    bool is_exact = judgement->ruling == MOE4_RULING_EXACT;
    const moe4_bit_match *match = is_exact ? &judgement->found : &judgement->expected;
    const char *recipe = match->of_calls ? match->of_calls[0]->recipe->name : "";
    const char *setting = strchr(recipe, '+');
    moe4_judgement_info ours = {.size = sizeof ours,
                                .ruling = judgement->ruling,
                                .activation_bits = moe4_activation_bits(judgement),
                                .error = judgement->error,
                                .recipe = is_exact ? recipe : NULL,
                                .fault = judgement->diagnosis.fault.name,
                                .text = judgement->text,
                                .json = judgement->json,
                                .setting = setting ? setting + 1 : NULL,
                                .differing = judgement->expected.differing,
                                .first_differing =
                                    moe4_next_differing(judgement, &judgement->expected, 0)};
    return MOE4_WRITE_SIZED(moe4_judgement_info, json, info, &ours);
}

void moe4_judgement_destroy(moe4_judgement *judgement) {
    if (!judgement)
        return;
    (void)moe4_pool_release(&judgement->pool, MOE4_OK);
    free(judgement->text);
    free(judgement->json);
    free(judgement);
}
