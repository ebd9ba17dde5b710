/* Top-k routing of one token, by a warp. Lane l has the keys of experts l, l + 32 and so on. */
#pragma once

#include "common/numeric/bf16.h"
#include "common/numeric/lanes.h"
#include "kernels/ptx/ptx.cuh"
#include "kernels/router/route.h"

#include <cuda_fp16.h>

namespace routing {

constexpr int LANE_SLOTS = MOE4_MAX_TOP_K / 32;
constexpr int LANE_COLUMNS = 4;
constexpr int COLUMNS = 32 * LANE_COLUMNS;

static_assert(MOE4_MAX_EXPERTS <= 32 * COLUMNS, "a warp reads a column at once");

MOE4_DEVICE int lane() {
    return threadIdx.x % 32;
}

MOE4_DEVICE uint32_t warp_max(uint32_t key) {
    return __reduce_max_sync(ALL_LANES, key);
}

struct Entry {
    uint32_t key, index;
};

/* The best entry of the whole warp: the highest key, and of those the lowest index. */
template <int COUNT>
MOE4_DEVICE Entry best_of(const Entry (&entries)[COUNT]) {
    uint32_t key = MOE4_KEY_NONE, index = UINT32_MAX;
    for (const Entry &entry : entries)
        key = max(key, entry.key);
    key = warp_max(key);
    for (const Entry &entry : entries)
        index = min(index, entry.key == key ? entry.index : UINT32_MAX);
    return {key, __reduce_min_sync(ALL_LANES, index)};
}

/* Hands out keys from the best down, and leaves MOE4_KEY_NONE in their place. They form a table of
 * COLUMNS columns, and the best of each column waits in a register, so a table of one row is never
 * read again. */
class Ranking {
  public:
    MOE4_DEVICE Ranking(uint32_t *keys, int count) : keys(keys), count(count) {
        __syncwarp(); /* all keys are written */
#pragma unroll
        for (int i = 0; i < LANE_COLUMNS; i++)
            heads[i] = at(32 * i + lane());
#pragma unroll 1
        for (int row = COLUMNS; row < count; row += COLUMNS) {
#pragma unroll
            for (int i = 0; i < LANE_COLUMNS; i++) {
                Entry entry = at(row + 32 * i + lane());
                heads[i] = entry.key > heads[i].key ? entry : heads[i];
            }
        }
        __syncwarp(); /* from here on, lane r alone touches row r */
    }

    /* A key above MOE4_KEY_NONE must be left to take. */
    MOE4_DEVICE Entry take() {
        Entry best = best_of(heads);
        uint32_t own = lane() * COLUMNS + best.index % COLUMNS;
        if (own == best.index)
            keys[own] = MOE4_KEY_NONE;
        Entry next = {MOE4_KEY_NONE, best.index};
        if (count > COLUMNS)
            next = best_of<1>({at(own)});
        for (Entry &head : heads)
            head = head.index == best.index ? next : head;
        return best;
    }

  private:
    MOE4_DEVICE Entry at(uint32_t index) const {
        return {index < static_cast<uint32_t>(count) ? keys[index] : MOE4_KEY_NONE, index};
    }

    uint32_t *keys;
    int count;
    Entry heads[LANE_COLUMNS];
};

/* Global loads bypass L1, which may be stale in a kernel that PDL started early. */
template <bool IN_SMEM, typename Value>
MOE4_DEVICE Value load(const Value *from) {
    if constexpr (IN_SMEM)
        return *from;
    else
        return __ldcg(from);
}

/* values[i] = array[first + 32 i]. Those past the end repeat the last, so that no load has a
 * predicate to wait for. */
template <bool IN_SMEM, typename Value>
MOE4_DEVICE void load_row(const Value *array, int first, int count, Value (&values)[LANE_COLUMNS]) {
#pragma unroll
    for (int i = 0; i < LANE_COLUMNS; i++)
        values[i] = load<IN_SMEM>(array + min(first + 32 * i, count - 1));
}

MOE4_DEVICE float widen(moe4_dtype dtype, uint16_t bits) {
    return dtype == MOE4_BF16 ? moe4_bf16_to_f32(bits) : __half2float(__ushort_as_half(bits));
}

/* With SMEM_LOGITS, the logits are f32 in shared memory. */
template <bool SMEM_LOGITS>
struct Token {
    const moe4_routing &params;
    const void *logits;          /* the token's */
    uint32_t *keys, *group_keys; /* room for as many as there are experts, and groups */
    uint32_t highest_key = MOE4_KEY_NONE;
    moe4_softmax softmax = {};

    MOE4_DEVICE bool has_f32_logits() const {
        return SMEM_LOGITS || params.dtype == MOE4_F32;
    }

    MOE4_DEVICE float logit(int expert) const {
        if (has_f32_logits())
            return load<SMEM_LOGITS>(static_cast<const float *>(logits) + expert);
        return widen(params.dtype, __ldcg(static_cast<const uint16_t *>(logits) + expert));
    }

    /* Sets each expert's key to that of value(expert, array[expert]). */
    template <bool IN_SMEM, typename Stored, typename Value>
    MOE4_DEVICE void set_keys(const Stored *array, Value value) {
        int experts = params.rule.experts;
        uint32_t highest = MOE4_KEY_NONE;
#pragma unroll 1
        for (int row = 0; row < experts; row += COLUMNS) {
            Stored stored[LANE_COLUMNS];
            load_row<IN_SMEM>(array, row + lane(), experts, stored);
#pragma unroll
            for (int i = 0; i < LANE_COLUMNS; i++) {
                int expert = row + 32 * i + lane();
                if (expert < experts) {
                    uint32_t key = moe4_key_of(value(expert, stored[i]));
                    keys[expert] = key;
                    highest = max(highest, key);
                }
            }
        }
        highest_key = warp_max(highest);
    }

    MOE4_DEVICE void load_logits() {
        if (has_f32_logits())
            set_keys<SMEM_LOGITS>(static_cast<const float *>(logits),
                                  [](int, float logit) { return logit; });
        else
            set_keys<false>(static_cast<const uint16_t *>(logits),
                            [&](int, uint16_t bits) { return widen(params.dtype, bits); });
    }

    MOE4_DEVICE void cap_logits() {
        uint32_t highest = MOE4_KEY_NONE;
#pragma unroll 1
        for (int expert = lane(); expert < params.rule.experts; expert += 32) {
            keys[expert] =
                moe4_key_of(moe4_cap_logit(moe4_key_value(keys[expert]), params.rule.logit_cap));
            highest = max(highest, keys[expert]);
        }
        highest_key = warp_max(highest);
    }

    MOE4_DEVICE void find_softmax() {
        float sum = 0.0f;
        softmax.highest = moe4_key_value(highest_key);
#pragma unroll 1
        for (int expert = lane(); expert < params.rule.experts; expert += 32)
            sum += moe4_exp(moe4_key_value(keys[expert]) - softmax.highest);
        softmax.total = moe4_warp_tree(sum);
    }

    MOE4_DEVICE void add_bias() {
        set_keys<false>(params.selection_bias, [&](int expert, float bias) {
            return moe4_biased(&params.rule, softmax, moe4_key_value(keys[expert]), bias);
        });
    }

    MOE4_DEVICE void keep_top_groups() {
        const moe4_routing_rule &rule = params.rule;
        int size = rule.experts / rule.groups;
        /* Each group has a power of two of lanes, as many as the warp can give it. */
        int log2_lanes = max(__clz(rule.groups - 1) - __clz(31), 0), lanes = 1 << log2_lanes;
        __syncwarp(); /* all keys are written */
#pragma unroll 1
        for (int first = 0; first < rule.groups; first += 32) {
            int group = first + (lane() >> log2_lanes), own = lane() & (lanes - 1);
            uint32_t best = MOE4_KEY_NONE, second = MOE4_KEY_NONE;
            for (int i = own; i < size && group < rule.groups; i += lanes) {
                second = max(second, min(best, keys[group * size + i]));
                best = max(best, keys[group * size + i]);
            }
#pragma unroll 1
            for (int apart = 1; apart < lanes; apart *= 2) {
                uint32_t other = __shfl_xor_sync(ALL_LANES, best, apart);
                second =
                    max(max(second, __shfl_xor_sync(ALL_LANES, second, apart)), min(best, other));
                best = max(best, other);
            }
            if (own == 0 && group < rule.groups)
                group_keys[group] = moe4_group_key(&rule, softmax, best, second);
        }
        Ranking ranking(group_keys, rule.groups);
#pragma unroll 1
        for (int kept = 0; kept < rule.top_groups; kept++)
            ranking.take();
        __syncwarp(); /* the kept groups are marked */
#pragma unroll 1
        for (int group = lane() >> log2_lanes; group < rule.groups; group += 32)
            if (group_keys[group] != MOE4_KEY_NONE)
                for (int i = lane() & (lanes - 1); i < size; i += lanes)
                    keys[group * size + i] = MOE4_KEY_NONE;
    }

    /* Slot 32 i + lane goes to chosen[i]. A slot past the last holds expert 0 and no key. */
    MOE4_DEVICE void choose(Entry (&chosen)[LANE_SLOTS]) {
        Ranking ranking(keys, params.rule.experts);
#pragma unroll 1
        for (int slot = 0; slot < params.rule.top_k; slot++) {
            Entry best = ranking.take();
#pragma unroll
            for (int i = 0; i < LANE_SLOTS; i++)
                chosen[i] = slot == 32 * i + lane() ? best : chosen[i];
        }
    }

    /* Fills `chosen` likewise, from the table. Its rule has no bias, so keys are the logits'. */
    MOE4_DEVICE void look_up(Entry (&chosen)[LANE_SLOTS], size_t index) {
        const int32_t *row = moe4_table_row(&params, __ldcg(params.table.token_ids + index));
        highest_key = row ? highest_key : MOE4_KEY_NAN;
        __syncwarp(); /* all keys are written */
#pragma unroll
        for (int i = 0; i < LANE_SLOTS; i++) {
            int slot = 32 * i + lane();
            if (slot < params.rule.top_k) {
                uint32_t expert = row ? __ldcg(row + slot) : slot;
                chosen[i] = {keys[expert], expert};
            }
        }
    }

    /* Does what `choose` does in a third of the time, for few keys and a slot for each lane. A lane
     * sorts a run of RUN experts, so of equal keys the lowest lane's is the best. */
    template <int RUN>
    MOE4_DEVICE Entry choose_among_few() {
        Entry own[RUN];
        __syncwarp(); /* all keys are written */
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            uint32_t expert = RUN * lane() + i;
            own[i] = {expert < params.rule.experts ? keys[expert] : MOE4_KEY_NONE, expert};
#pragma unroll
            for (int j = i; j > 0; j--) {
                Entry earlier = own[j - 1], later = own[j];
                own[j - 1] = later.key > earlier.key ? later : earlier;
                own[j] = later.key > earlier.key ? earlier : later;
            }
        }
        __syncwarp(); /* from here on, `keys` has each slot's expert */
        uint32_t key = MOE4_KEY_NONE, lower_lanes = (1u << lane()) - 1;
#pragma unroll 1
        for (int slot = 0; slot < params.rule.top_k; slot++) {
            uint32_t best = warp_max(own[0].key);
            bool wins = (own[0].key == best) &
                        !(__ballot_sync(ALL_LANES, own[0].key == best) & lower_lanes);
            if (wins)
                keys[slot] = own[0].index;
#pragma unroll
            for (int i = 0; i < RUN; i++)
                own[i] = !wins ? own[i] : i + 1 < RUN ? own[i + 1] : Entry{};
            key = slot == lane() ? best : key;
        }
        __syncwarp();
        return {key, lane() < params.rule.top_k ? keys[lane()] : 0};
    }

    template <int SLOTS>
    MOE4_DEVICE void weigh(const Entry (&chosen)[SLOTS], size_t index) const {
        const moe4_routing_rule &rule = params.rule;
        float own[SLOTS], scales[SLOTS], terms[SLOTS] = {};
        uint32_t highest = MOE4_KEY_NONE;
#pragma unroll
        for (int i = 0; i < SLOTS; i++) {
            own[i] = rule.has_bias ? moe4_capped_logit(&rule, logit(chosen[i].index))
                                   : moe4_key_value(chosen[i].key);
            scales[i] =
                params.expert_scales ? __ldcg(params.expert_scales + chosen[i].index) : 1.0f;
            if (32 * i + lane() < rule.top_k)
                highest = max(highest, moe4_key_of(own[i]));
        }
        float highest_logit = moe4_key_value(warp_max(highest));
        float sum = 0.0f;
#pragma unroll
        for (int i = 0; i < SLOTS; i++) {
            if (32 * i + lane() < rule.top_k)
                terms[i] = moe4_slot_term(&rule, softmax, highest_logit, own[i]);
            sum += terms[i];
        }
        float total = moe4_warp_tree(sum);
        bool is_nan = moe4_token_is_nan(softmax, highest_key);
#pragma unroll
        for (int i = 0; i < SLOTS; i++) {
            size_t route = index * rule.top_k + 32 * i + lane();
            if (32 * i + lane() < rule.top_k) {
                params.ids[route] = static_cast<int32_t>(chosen[i].index);
                params.weights[route] = moe4_slot_weight(&rule, is_nan, terms[i], total, scales[i]);
            }
        }
    }

    /* Writes the ids and weights of token `index`. */
    MOE4_DEVICE void route(size_t index) {
        load_logits();
        if (params.rule.logit_cap != 0.0f)
            cap_logits();
        if (moe4_needs_softmax(&params.rule))
            find_softmax();
        if (params.rule.has_bias)
            add_bias();
        if (params.rule.groups)
            keep_top_groups();
        if (!params.table.experts && params.rule.experts <= 2 * COLUMNS && params.rule.top_k <= 32)
            return weigh<1>({params.rule.experts <= COLUMNS ? choose_among_few<LANE_COLUMNS>()
                                                            : choose_among_few<2 * LANE_COLUMNS>()},
                            index);
        Entry chosen[LANE_SLOTS] = {};
        if (params.table.experts)
            look_up(chosen, index);
        else
            choose(chosen);
        weigh(chosen, index);
    }
};

} // namespace routing
