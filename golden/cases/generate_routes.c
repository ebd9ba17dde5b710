/* The ids and weights of a token's routes, and the offsets and permutations that sort them. */
#include "golden/cases/generators.h"

#define F32 MOE4_LAYOUT_F32

static bool is_among(const uint32_t *picks, uint32_t count, uint32_t pick) {
    for (uint32_t i = 0; i < count; i++)
        if (picks[i] == pick)
            return true;
    return false;
}

/* Numbers below `pool`, none of which comes again before all have come. */
static void pick_distinct(moe4_stream *stream, uint32_t pool, bool skewed, uint32_t count,
                          uint32_t *picks) {
    for (uint32_t slot = 0; slot < count; slot++) {
        uint32_t taken = slot % pool, pick = moe4_draw_below(stream, pool);
        for (int round = 0; skewed && round < 3; round++)
            pick = moe4_draw_below(stream, pick + 1);
        while (is_among(picks + slot - taken, taken, pick))
            pick = skewed ? (pick + 1) % pool : moe4_draw_below(stream, pool);
        picks[slot] = pick;
    }
}

/* Counted from the layer's first expert. */
static void pick_experts(const moe4_case_spec *spec, moe4_stream *stream, uint32_t *picks) {
    uint32_t experts = (uint32_t)spec->experts, count = (uint32_t)spec->top_k;
    uint32_t favourite = (uint32_t)(moe4_purpose_key(spec, "favourite") % experts);
    uint32_t spacing = spec->routes == MOE4_ROUTES_EMPTY ? 4 : 1;
    uint32_t pool = spec->routes == MOE4_ROUTES_ONE_EXPERT ? 1 : (experts + spacing - 1) / spacing;

    pick_distinct(stream, pool, spec->routes == MOE4_ROUTES_SKEWED, count, picks);
    for (uint32_t slot = 0; slot < count; slot++) {
        picks[slot] = (favourite + picks[slot] * spacing) % experts;
        if (spec->routes == MOE4_ROUTES_REPEATED && slot > 0 && moe4_one_in(stream, 2))
            picks[slot] = picks[moe4_draw_below(stream, slot)];
    }
}

/* The last two look like `held` to code that drops an id's high bits. */
static int32_t absent_id(moe4_stream *stream, int32_t first, int32_t experts, int32_t held) {
    const int64_t ids[] = {-1,        (int64_t)first - 1,      (int64_t)first + experts, INT32_MIN,
                           INT32_MAX, (int64_t)held + 0x10000, (int64_t)held + INT32_MIN};
    int64_t id = ids[moe4_draw_below(stream, sizeof ids / sizeof *ids)];
    return id > INT32_MAX ? -1 : (int32_t)id;
}

static uint32_t route_weight(const moe4_case_spec *spec, moe4_stream *stream) {
    int share = -moe4_floor_log2((uint32_t)spec->top_k);
    uint32_t ordinary = moe4_draw_positive(stream, F32, share - 2, share);
    uint32_t sign = moe4_draw_zero(stream, F32);
    bool rare = moe4_one_in(stream, 4);

    switch (spec->values) {
    case MOE4_VALUES_TIES:
        return moe4_pack_number(F32, moe4_draw_between(stream, 1, 3), -1);
    case MOE4_VALUES_CANCELLATION:
        return sign | (rare ? ordinary : moe4_pack_number(F32, 1, 25));
    case MOE4_VALUES_SUBNORMAL_INPUTS:
        return rare ? moe4_draw_number(stream, F32, -135, -124) : ordinary;
    case MOE4_VALUES_OVERFLOW:
        return moe4_draw_number(stream, F32, -2, 2);
    case MOE4_VALUES_SPECIALS:
        return moe4_one_in(stream, 8u << -share) ? moe4_draw_special(stream, F32) : ordinary;
    case MOE4_VALUES_SIGNED_ZEROS:
        return sign | (rare ? ordinary : 0);
    case MOE4_VALUES_ANY_BITS:
        return rare ? moe4_draw_any_bits(stream, F32) : sign | ordinary;
    case MOE4_VALUES_WIDE:
        return moe4_draw_number(stream, F32, -14, 14);
    default:
        return ordinary;
    }
}

void moe4_generate_routes(const moe4_case_spec *spec, int64_t token, int32_t *ids,
                          uint32_t *weight_bits) {
    moe4_stream stream = moe4_stream_at(moe4_purpose_key(spec, "ids"), (uint64_t)token);
    moe4_stream weights = moe4_stream_at(moe4_purpose_key(spec, "weights"), (uint64_t)token);
    int32_t first = spec->first_expert;
    uint32_t picks[MOE4_MAX_TOP_K];

    if (spec->fixture) {
        for (int32_t slot = 0; slot < spec->top_k; slot++) {
            ids[slot] = first + slot % spec->experts;
            weight_bits[slot] = moe4_pack_number(F32, 1, -3);
        }
        return;
    }
    pick_experts(spec, &stream, picks);
    bool skips_all = moe4_one_in(&stream, 8);
    for (int32_t slot = 0; slot < spec->top_k; slot++) {
        ids[slot] = first + (int32_t)picks[slot];
        weight_bits[slot] = route_weight(spec, &weights);
        if (spec->routes == MOE4_ROUTES_SKIPPED && (skips_all || moe4_one_in(&stream, 3))) {
            ids[slot] = absent_id(&stream, first, spec->experts, ids[slot]);
            if (moe4_one_in(&stream, 2))
                weight_bits[slot] = moe4_draw_special(&stream, F32);
        }
    }
}

/* Unsound ones are out of range under MOE4_ROUTES_SKIPPED, and in range but out of order, with rows
 * that no expert or several take, under MOE4_ROUTES_REPEATED. */
void moe4_generate_offsets(const moe4_case_spec *spec, int64_t count, int32_t *offsets) {
    moe4_stream stream = moe4_stream_at(moe4_purpose_key(spec, "offsets"), 0);
    moe4_case_spec one_route = *spec;
    one_route.top_k = 1;
    memset(offsets, 0, (size_t)count * sizeof *offsets);
    for (int64_t token = 0; token < spec->tokens; token++) {
        uint32_t expert = (uint32_t)(token % spec->experts);
        if (!spec->fixture)
            pick_experts(&one_route, &stream, &expert);
        if (expert + 1 < count)
            offsets[expert + 1]++;
    }
    for (int64_t i = 1; i < count; i++)
        offsets[i] += offsets[i - 1];

    int32_t rows = (int32_t)spec->tokens + 1;
    for (int64_t i = 0; i < count; i++) {
        if (spec->routes == MOE4_ROUTES_SKIPPED && moe4_one_in(&stream, 3))
            offsets[i] = absent_id(&stream, 0, rows, offsets[i]);
        if (spec->routes == MOE4_ROUTES_REPEATED && moe4_one_in(&stream, 3))
            offsets[i] = (int32_t)moe4_draw_below(&stream, (uint32_t)rows);
    }
}

void moe4_generate_permutation(const moe4_case_spec *spec, int64_t count, int32_t *indices) {
    moe4_stream stream = moe4_stream_at(moe4_purpose_key(spec, "permutation"), 0);
    bool in_order = spec->fixture || spec->routes == MOE4_ROUTES_ONE_EXPERT;
    for (int32_t i = 0; i < count; i++) {
        uint32_t other = in_order ? (uint32_t)i : moe4_draw_below(&stream, (uint32_t)i + 1);
        indices[i] = i;
        indices[i] = indices[other];
        indices[other] = i;
    }
    for (int64_t i = 0; i < count; i++) {
        if (spec->routes == MOE4_ROUTES_SKIPPED && moe4_one_in(&stream, 3))
            indices[i] = absent_id(&stream, 0, (int32_t)count, indices[i]);
        if (spec->routes == MOE4_ROUTES_REPEATED && moe4_one_in(&stream, 3))
            indices[i] = (int32_t)moe4_draw_below(&stream, (uint32_t)count);
    }
}

void moe4_generate_token_ids(const moe4_case_spec *spec, int64_t vocabulary, int32_t *ids) {
    const int32_t outside[] = {-1, (int32_t)vocabulary, INT32_MAX, INT32_MIN};
    bool has_strays = spec->values == MOE4_VALUES_SPECIALS || spec->values == MOE4_VALUES_ANY_BITS;
    uint64_t key = moe4_purpose_key(spec, "token_ids");
    for (int64_t token = 0; token < spec->tokens; token++) {
        moe4_stream stream = moe4_stream_at(key, (uint64_t)(spec->first_token + token));
        ids[token] = (int32_t)moe4_draw_below(&stream, (uint32_t)vocabulary);
        if (has_strays && moe4_one_in(&stream, 4))
            ids[token] = outside[moe4_draw_below(&stream, 4)];
    }
}
