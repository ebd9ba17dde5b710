#include "judge/faults.h"

#include "common/core/bank.h"
#include "common/core/block.h"
#include "judge/misread_scales.h"
#include "judge/scores.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

enum {
    GATE = 1 << MOE4_GATE,
    UP = 1 << MOE4_UP,
    DOWN = 1 << MOE4_DOWN,
    LEAST_TILE = 8,
    LARGEST_TILE = 256
};

static const struct {
    unsigned projections;
    const char *name, *ungated_name;
} PLACES[MOE4_PLACE_COUNT] = {{GATE | UP | DOWN, "every projection", "every projection"},
                              {GATE | UP, "gate and up", "up"},
                              {DOWN, "down", "down"},
                              {UP, "up", NULL},
                              {GATE, "gate", NULL}};

/* The rows that gate and up take in turn: gpt-oss's layout, and one by tiles. */
static const int INTERLEAVED_RUNS[] = {1, 64};

static const char REVERSE[] = "; or the reverse, which is the same here";

static const int RANK_COUNTS[] = {2, 3, 4, 6, 8, 16};

typedef bool bank_test(const moe4_bank *bank);

static bool has_nibbles(const moe4_bank *bank) {
    return moe4_formats[bank->format].weight_bits == 4;
}

static bool has_global_scales(const moe4_bank *bank) {
    for (int32_t expert = 0; expert < bank->experts; expert++)
        if (bank->global_scales[expert] != 1)
            return true;
    return false;
}

static const struct {
    const char *name, *text;
    moe4_change_kind kind;
    bank_test *applies;
} WEIGHT_FAULTS[] = {
    {"nibbles_swapped", "the two codes of each byte are swapped", MOE4_CHANGE_SWAP_NIBBLES,
     has_nibbles},
    {"reciprocal_global_scale", "the global scale is replaced by its reciprocal",
     MOE4_CHANGE_INVERT_GLOBAL, has_global_scales},
    {"missing_global_scale", "the global scale is left out", MOE4_CHANGE_OMIT_GLOBAL,
     has_global_scales},
    {"shared_global_scale", "all experts take the first one's global scale",
     MOE4_CHANGE_GLOBAL_OF_FIRST, has_global_scales},
    {"scales_read_tiled", "block scales that lie in rows are read as 128 x 4 tiles",
     MOE4_CHANGE_READ_TILED, moe4_is_fp4},
    {"scales_read_untiled", "block scales that lie in 128 x 4 tiles are read as rows",
     MOE4_CHANGE_READ_UNTILED, moe4_is_fp4},
};

moe4_fault moe4_make_fault(const char *name, moe4_change change, const char *format, ...) {
    moe4_fault fault = {.name = name, .change = change};
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(fault.text, sizeof fault.text, format, arguments);
    va_end(arguments);
    return fault;
}

static bool all_pass(const moe4_layer *layer, unsigned projections, bank_test *test) {
    for (moe4_projection p = 0; p < MOE4_PROJECTION_COUNT; p++)
        if (projections >> p & 1 && moe4_layer_has(layer, p) && !test(&layer->banks[p]))
            return false;
    return true;
}

static const char *place_name(const moe4_layer *layer, int place) {
    return layer->has_gate ? PLACES[place].name : PLACES[place].ungated_name;
}

moe4_place moe4_place_in(const moe4_layer *layer, int index) {
    return (moe4_place){PLACES[index].projections, place_name(layer, index)};
}

static moe4_change change_in(moe4_change_kind kind, unsigned projections, int value) {
    return (moe4_change){.kind = kind, .projections = projections, .value = value};
}

/* It takes the layer's constants. Without a limit, the later clamped forms are SiLU. */
static bool could_be_mistaken_for(const moe4_layer *layer, moe4_activation other) {
    if (other == layer->activation || !moe4_activation_needs_gate(other))
        return other != layer->activation;
    return layer->has_gate &&
           (other == MOE4_ACTIVATION_CLAMPED_SWIGLU || layer->constants.limit != 0);
}

/* Each of these returns the end of what it has added. */

/* They come before the other activations, of which one may be the same. */
static moe4_fault *add_dropped_clamps(const moe4_layer *layer, moe4_fault *next) {
    static const char name[] = "dropped_clamp";
    moe4_constants constants = moe4_constants_of(layer->activation, layer->constants);
    bool has_limits = moe4_activation_needs_gate(layer->activation);
    bool of_g = has_limits && isfinite(constants.limit);
    bool of_u = has_limits && isfinite(constants.up_limit);
    if (of_g && of_u)
        *next++ = moe4_make_fault(name, change_in(MOE4_CHANGE_DROP_CLAMP, GATE | UP, 0),
                                  "the activation lacks its limits, %g on gate and %g on up",
                                  (double)constants.limit, (double)constants.up_limit);
    if (of_g)
        *next++ = moe4_make_fault(name, change_in(MOE4_CHANGE_DROP_CLAMP, GATE, 0),
                                  "the activation lacks its limit of %g on gate",
                                  (double)constants.limit);
    if (of_u)
        *next++ = moe4_make_fault(name, change_in(MOE4_CHANGE_DROP_CLAMP, UP, 0),
                                  "the activation lacks its limit of %g on up",
                                  (double)constants.up_limit);
    return next;
}

static moe4_fault *add_interleavings(const moe4_layer *layer, moe4_fault *next) {
    static const char name[] = "gate_up_interleaved";
    for (size_t i = 0; i < sizeof INTERLEAVED_RUNS / sizeof *INTERLEAVED_RUNS; i++) {
        int run = INTERLEAVED_RUNS[i];
        char runs[32] = "";
        if (run > 1)
            (void)snprintf(runs, sizeof runs, " in runs of %d rows", run);
        if (layer->intermediate % run || layer->intermediate == run)
            continue;
        *next++ = moe4_make_fault(name, change_in(MOE4_CHANGE_INTERLEAVE, 0, run),
                                  "gate and up lie in two halves, but are read as interleaved%s%s",
                                  runs, layer->intermediate == 2 * run ? REVERSE : "");
        if (layer->intermediate != 2 * run)
            *next++ =
                moe4_make_fault(name, change_in(MOE4_CHANGE_INTERLEAVE, 0, -run),
                                "gate and up are interleaved%s, but read as two halves", runs);
    }
    return next;
}

static moe4_fault *add_gating_faults(const moe4_layer *layer, moe4_fault *next) {
    for (moe4_activation a = 0; a < (moe4_activation)MOE4_ACTIVATION_COUNT; a++)
        if (could_be_mistaken_for(layer, a))
            *next++ =
                moe4_make_fault("wrong_activation", change_in(MOE4_CHANGE_ACTIVATION, 0, (int)a),
                                "the activation is %s, but the model's is %s",
                                moe4_activation_names[a], moe4_activation_names[layer->activation]);
    if (!layer->has_gate)
        return next;
    *next++ = moe4_make_fault("gate_up_swapped", change_in(MOE4_CHANGE_SWAP_GATE_UP, 0, 0),
                              "gate and up are swapped");
    next = add_interleavings(layer, next);
    if (!all_pass(layer, GATE | UP, has_global_scales))
        return next;
    static const char shared[] = "shared_global_scale";
    *next++ = moe4_make_fault(shared, change_in(MOE4_CHANGE_GLOBAL_OF_OTHER, UP, 0),
                              "up takes gate's global scale");
    *next++ = moe4_make_fault(shared, change_in(MOE4_CHANGE_GLOBAL_OF_OTHER, GATE, 0),
                              "gate takes up's global scale");
    *next++ = moe4_make_fault(shared, change_in(MOE4_CHANGE_GLOBAL_OF_LARGER, GATE | UP, 0),
                              "gate and up take the larger of their global scales");
    return next;
}

/* With 16 blocks a row, tiling twice changes nothing. */
static bool tiling_undoes_itself(const moe4_bank *bank) {
    return moe4_bank_scale_row_bytes(bank) == 16;
}

static const char *caveat(const moe4_layer *layer, moe4_change_kind kind, int place) {
    bool is_ambiguous = (kind == MOE4_CHANGE_READ_TILED || kind == MOE4_CHANGE_READ_UNTILED) &&
                        all_pass(layer, PLACES[place].projections, tiling_undoes_itself);
    return is_ambiguous ? REVERSE : "";
}

static moe4_fault *add_weight_faults(const moe4_layer *layer, moe4_fault *next) {
    for (size_t row = 0; row < sizeof WEIGHT_FAULTS / sizeof *WEIGHT_FAULTS; row++)
        for (int place = 0; place < MOE4_KERNEL_PLACES; place++)
            if (all_pass(layer, PLACES[place].projections, WEIGHT_FAULTS[row].applies))
                *next++ = moe4_make_fault(
                    WEIGHT_FAULTS[row].name,
                    change_in(WEIGHT_FAULTS[row].kind, PLACES[place].projections, 0), "%s, in %s%s",
                    WEIGHT_FAULTS[row].text, place_name(layer, place),
                    caveat(layer, WEIGHT_FAULTS[row].kind, place));
    return next;
}

static bool has_scales_in_both_ways(const moe4_bank *bank) {
    return moe4_bank_scale_rows(bank) > 1 && moe4_scales_across(bank) > 1;
}

static bool can_fuse_scales(const moe4_layer *layer) {
    const moe4_bank *gate = &layer->banks[MOE4_GATE], *up = &layer->banks[MOE4_UP];
    return layer->has_gate && gate->format == up->format && gate->group_rows == up->group_rows &&
           moe4_bank_scale_columns(gate) == moe4_bank_scale_columns(up) &&
           moe4_scales_across(up) > 1;
}

/* Scales of one row or column are their own transpose, so a place must have others in each kernel.
 */
static moe4_fault *add_transposed_scales(const moe4_layer *layer, moe4_fault *next) {
    for (int place = 0; place < MOE4_KERNEL_PLACES; place++)
        for (int way = 0; way <= (MOE4_STORED_BY_COLUMN | MOE4_GATE_ABOVE_UP); way++) {
            unsigned projections = PLACES[place].projections;
            bool is_fused = way & MOE4_GATE_ABOVE_UP;
            if ((is_fused && !(projections & UP && can_fuse_scales(layer))) ||
                !all_pass(layer, is_fused ? projections & DOWN : projections,
                          has_scales_in_both_ways))
                continue;
            *next++ = moe4_make_fault(
                "scales_transposed", change_in(MOE4_CHANGE_TRANSPOSE_SCALES, projections, way),
                "block scales that lie in %s, in %s%s",
                way & MOE4_STORED_BY_COLUMN ? "columns are read as rows"
                                            : "rows are read as columns",
                place_name(layer, place), is_fused ? "; gate's and up's as one matrix" : "");
        }
    return next;
}

static moe4_fault *add_repeated_biases(const moe4_layer *layer, moe4_fault *next) {
    if (!layer->banks[MOE4_DOWN].biases)
        return next;
    for (size_t i = 0; i < sizeof RANK_COUNTS / sizeof *RANK_COUNTS; i++)
        *next++ = moe4_make_fault("bias_on_every_rank",
                                  change_in(MOE4_CHANGE_REPEAT_BIAS, DOWN, RANK_COUNTS[i]),
                                  "down's bias is added %d times, as if by each of %d ranks",
                                  RANK_COUNTS[i], RANK_COUNTS[i]);
    return next;
}

static moe4_fault *add_dropped_tails(const moe4_layer *layer, moe4_fault *next) {
    for (int tile = LEAST_TILE; tile <= LARGEST_TILE; tile *= 2) {
        int64_t of_x = layer->hidden - moe4_before_last_tile(layer->hidden, tile);
        int64_t of_h = layer->intermediate - moe4_before_last_tile(layer->intermediate, tile);
        /* A tail of half a tile or less was a smaller tile's too. */
        bool x_is_new = tile == LEAST_TILE || of_x > tile / 2;
        bool h_is_new = tile == LEAST_TILE || of_h > tile / 2;
        if (of_x < layer->hidden && x_is_new)
            *next++ = moe4_make_fault(
                "dropped_tail", change_in(MOE4_CHANGE_DROP_TAIL, GATE | UP, tile),
                "the sums of %s leave out the last %" PRId64 " of %" PRId64 " columns",
                place_name(layer, 1), of_x, layer->hidden);
        if (of_h < layer->intermediate && h_is_new)
            *next++ = moe4_make_fault("dropped_tail", change_in(MOE4_CHANGE_DROP_TAIL, DOWN, tile),
                                      "the sums of down leave out the last %" PRId64 " of %" PRId64
                                      " columns",
                                      of_h, layer->intermediate);
        if (of_x < layer->hidden && of_h < layer->intermediate && (x_is_new || h_is_new))
            *next++ = moe4_make_fault(
                "dropped_tail", change_in(MOE4_CHANGE_DROP_TAIL, GATE | UP | DOWN, tile),
                "every sum leaves out its last tile of up to %d columns", tile);
    }
    return next;
}

moe4_fault moe4_normalization_fault(const moe4_subject *subject) {
    moe4_change change = change_in(MOE4_CHANGE_TOGGLE_NORMALIZE, 0, 0);
    if (moe4_scores_normalize(subject->scores))
        return moe4_make_fault("weights_not_renormalized", change,
                               "the routing weights are not divided by their sum");
    return moe4_make_fault("weights_renormalized", change,
                           "the routing weights are divided by their sum, but the model's are not");
}

static moe4_fault *add_block_faults(const moe4_subject *subject, moe4_fault *next) {
    const moe4_layer *layer = subject->layer;
    if (!subject->args->weights)
        *next++ = moe4_normalization_fault(subject);
    *next++ = moe4_make_fault("weights_on_wrong_side", change_in(MOE4_CHANGE_MOVE_WEIGHTS, 0, 0),
                              "the routing weights multiply the experts' %s",
                              layer->weights_scale_input ? "outputs, not their inputs"
                                                         : "inputs, not their outputs");
    if (moe4_part_of(layer, MOE4_PART_SHARED))
        *next++ = moe4_make_fault("shared_expert", change_in(MOE4_CHANGE_TOGGLE_SHARED, 0, 0), "%s",
                                  subject->args->without_shared
                                      ? "y includes the shared expert, but was said not to"
                                      : "y lacks the shared expert");
    return next;
}

int moe4_list_faults(const moe4_subject *subject, moe4_fault faults[MOE4_MOST_FAULTS]) {
    moe4_fault *next = add_dropped_clamps(subject->layer, faults);
    next = add_gating_faults(subject->layer, next);
    next = add_weight_faults(subject->layer, next);
    next = add_transposed_scales(subject->layer, next);
    next = add_repeated_biases(subject->layer, next);
    next = add_dropped_tails(subject->layer, next);
    return (int)(add_block_faults(subject, next) - faults);
}
