/* A judgement, for programs. docs/reference.md lists the keys. */
#include "common/tables/peers.h"
#include "judge/judgement.h"

#include <math.h>

enum { VERSION = 1, MOST_ELEMENTS = 1000 };

const char *const moe4_ruling_names[MOE4_RULING_COUNT] = {[MOE4_RULING_WRONG] = "wrong",
                                                          [MOE4_RULING_ROUNDING] = "rounding",
                                                          [MOE4_RULING_EXACT] = "exact"};

static const char *const RULES[MOE4_RULE_COUNT] = {
    NULL,  "nvfp4", "nvfp4_in_bf16", "four_over_six",    "mxfp4_down", "mxfp4_up", "mxfp4_nearest",
    "any", "fp8",   "fp8_in_bf16",   "fp8_power_of_two", "int8"};
static const char *const SCALES[MOE4_SCALE_COUNT] = {NULL,     "own",   "largest", "batch",
                                                     "expert", "token", "group"};
static const char *const SOURCES[MOE4_ROUTE_SOURCE_COUNT] = {"router", "checked", "trusted",
                                                             "no_router"};

static json_t *number(double value) {
    return isfinite(value) ? json_real(value) : json_null();
}

/* NULL once memory has run out. */
static json_t *append(json_t *list, json_t *entry) {
    if (json_array_append_new(list, entry) == 0)
        return list;
    json_decref(list);
    return NULL;
}

static json_t *expert_id(const moe4_judgement *j, int32_t expert) {
    return expert == j->experts ? json_string("shared") : json_integer(j->first_expert + expert);
}

static json_t *recipes(const moe4_bit_match *match) {
    json_t *list = json_array();
    for (int i = 0; i < match->exact_count; i++)
        list = append(list, json_string(match->exact[i]->recipe->name));
    return list;
}

static json_t *kernel(const moe4_bit_match *match) {
    const moe4_peer *peer = moe4_is_exact(match) ? match->of_calls[0]->peer : NULL;
    if (!peer)
        return json_null();
    json_t *settings = json_array(), *tiles = json_array();
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++)
        if (peer->settings >> bit & 1)
            settings = append(settings, json_string(moe4_peer_settings[bit].name));
    for (int64_t call = 0; call < match->call_count; call = moe4_end_of_tile(match, call))
        tiles = append(
            tiles,
            json_pack("{sI sI ss}", "first", (json_int_t)match->calls[call].first, "last",
                      (json_int_t)moe4_last_token_before(match, moe4_end_of_tile(match, call)),
                      "recipe", match->of_calls[call]->name));
    return json_pack("{ss ss ss? so sb sb so}", "name", peer->row->kernel->name, "title",
                     peer->row->kernel->title, "releases", peer->row->releases, "settings",
                     settings, "follows_tile", moe4_peer_follows_tile(peer), "follows_batch",
                     moe4_peer_follows_batch(peer), "tokens", tiles);
}

static json_t *expected(const moe4_judgement *j) {
    const moe4_bit_match *match = &j->expected;
    if (!match->of_calls)
        return json_null();
    json_t *elements = json_array();
    int64_t i = moe4_next_differing(j, match, 0);
    for (int listed = 0; i >= 0 && listed < MOST_ELEMENTS;
         listed++, i = moe4_next_differing(j, match, i + 1))
        elements =
            append(elements, json_pack("{sI sI so so}", "token", (json_int_t)(i / j->width),
                                       "channel", (json_int_t)(i % j->width), "y", number(j->y[i]),
                                       "expected", number((double)moe4_bf16_to_f32(match->y[i]))));
    return json_pack("{ss sI so}", "recipe", match->of_calls[0]->recipe->name, "differing",
                     (json_int_t)match->differing, "elements", elements);
}

static json_t *fault(const moe4_fault *found, double error) {
    if (!found->name)
        return json_null();
    return json_pack("{ss ss so}", "name", found->name, "text", found->text, "error_left",
                     number(error));
}

static json_t *tokens(const moe4_judgement *j) {
    json_t *list = json_array();
    for (const moe4_token_result *t = j->assessment.tokens; t < j->assessment.tokens + j->tokens;
         t++)
        list = append(list, t->is_judged ? json_pack("{so so so sb}", "error", number(t->error),
                                                     "bound", number(t->bound), "factor",
                                                     number(t->factor), "off", t->is_off)
                                         : json_null());
    return list;
}

static json_t *experts(const moe4_judgement *j) {
    json_t *list = json_array();
    for (int32_t e = 0; e <= j->experts; e++) {
        const moe4_factor *expert = &j->assessment.experts[e];
        if (expert->limit > 0)
            list = append(list, json_pack("{so so so sb}", "expert", expert_id(j, e), "factor",
                                          number(expert->factor), "limit", number(expert->limit),
                                          "off", expert->is_off));
    }
    return list;
}

static json_t *routes_off(const moe4_judgement *j) {
    json_t *list = json_array();
    for (int64_t i = 0; i < j->tokens * (j->top_k + 1); i++) {
        const moe4_factor *route = &j->assessment.routes[i];
        if (route->is_off)
            list =
                append(list, json_pack("{sI so so so}", "token", (json_int_t)(i / (j->top_k + 1)),
                                       "expert", expert_id(j, j->slot_experts[i]), "factor",
                                       number(route->factor), "limit", number(route->limit)));
    }
    return list;
}

static json_t *channels_off(const moe4_judgement *j) {
    json_t *list = json_array();
    for (int64_t i = 0; i < j->width; i++)
        if (j->assessment.channel_is_off[i])
            list = append(list, json_integer(i));
    return list;
}

static json_t *routing(const moe4_route_check *check) {
    return json_pack("{ss sI sI sI sI so}", "source", SOURCES[check->source], "skipped",
                     (json_int_t)check->skipped, "near_ties", (json_int_t)check->near_ties,
                     "wrong_ids", (json_int_t)check->wrong_ids, "wrong_weights",
                     (json_int_t)check->wrong_weights, "first_wrong",
                     check->first_wrong < 0 ? json_null() : json_integer(check->first_wrong));
}

static const char *input_scales(moe4_arithmetic arithmetic) {
    if (arithmetic.source == MOE4_SCALE_OWN || arithmetic.source == MOE4_SCALE_LARGEST)
        return SCALES[arithmetic.source];
    return arithmetic.rule == MOE4_RULE_16_BIT ? NULL : "other";
}

static json_t *quantizer(const moe4_assessment *found) {
    if (found->arithmetic.rule == MOE4_RULE_16_BIT)
        return json_null();
    int group = found->arithmetic.group;
    return json_pack("{ss ss? so sb so}", "name", RULES[found->arithmetic.rule], "scales",
                     SCALES[found->arithmetic.source], "group",
                     group ? json_integer(group) : json_null(), "requantized_weights",
                     found->arithmetic.requantizes, "error", number(found->error));
}

static json_t *findings(const moe4_causes *causes) {
    json_t *list = json_array();
    for (int64_t i = 0; i < causes->count; i++) {
        const moe4_cause *cause = &causes->items[i];
        list = append(list, json_pack("{ss so ss}", "kind", cause->kind, "expert",
                                      cause->expert < 0 ? json_null() : json_integer(cause->expert),
                                      "message", cause->message));
    }
    return list;
}

json_t *moe4_judgement_json(const moe4_judgement *j) {
    const moe4_assessment *found = &j->assessment;
    const moe4_diagnosis *diagnosis = &j->diagnosis;
    return json_pack(
        "{si ss so so so so so so si ss? so ss? so s{so so so} sI sb so so so so so so}", "version",
        VERSION, "verdict", moe4_ruling_names[j->ruling], "recipes", recipes(&j->found), "kernel",
        kernel(&j->found), "expected", expected(j), "fault",
        fault(&diagnosis->fault, diagnosis->error), "closest",
        diagnosis->fault.name ? json_null() : fault(&diagnosis->closest, diagnosis->closest_error),
        "error", number(j->error), "activation_bits", moe4_activation_bits(j), "input_scales",
        input_scales(found->arithmetic), "quantizer", quantizer(found), "dense_quantizer",
        found->dense ? RULES[found->dense->rule] : NULL, "bound_used", number(found->usage),
        "smallest_visible", "token", number(found->token_limit), "expert",
        number(found->expert_limit), "channel", number(found->channel_limit), "not_finite",
        (json_int_t)found->not_finite, "shared_expert", j->has_shared && !j->without_shared,
        "routing", routing(&j->route_check), "findings", findings(&j->causes), "experts",
        experts(j), "routes_off", routes_off(j), "channels_off", channels_off(j), "tokens",
        tokens(j));
}
