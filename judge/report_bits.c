/* What a judgement says of a candidate's bits, for people. */
#include "common/tables/peers.h"
#include "judge/report_text.h"

#include <inttypes.h>

enum { MOST_CALLS = 4, MOST_ALIKE = 3 };

int64_t moe4_next_differing(const moe4_judgement *j, const moe4_bit_match *match, int64_t index) {
    for (; match->differing && index < j->tokens * j->width; index++)
        if (!moe4_have_same_bits(j->y[index], match->y[index]))
            return index;
    return -1;
}

const char *moe4_other_mode(const moe4_judgement *j) {
    const moe4_bit_match *asked = j->expected.of_calls ? &j->expected : &j->found;
    bool may_explain = j->assessment.passes && moe4_activation_bits(j) == 16;
    return may_explain && j->found.other_mode ? asked->other_mode : NULL;
}

static bool is_of_a_call(const moe4_bit_match *match, const moe4_variant *variant) {
    for (int64_t call = 0; call < match->call_count; call++)
        if (match->of_calls[call] == variant)
            return true;
    return false;
}

void moe4_print_exact(const moe4_bit_match *match, FILE *out) {
    const moe4_peer *peer = match->of_calls[0]->peer;
    if (!peer) {
        for (int i = 0; i < match->exact_count && !match->exact[i]->peer; i++)
            fprintf(out, "%s%s", i ? ", and of " : "the bits of recipe ",
                    match->exact[i]->recipe->name);
        return;
    }
    fprintf(out, "the bits of %s (%s)", peer->name, peer->row->kernel->title);
    if (moe4_peer_follows_tile(peer) || moe4_peer_follows_batch(peer))
        fprintf(out, ", which depend on the %s", moe4_peer_follows_batch(peer) ? "batch" : "tile");
}

static void print_setting(const moe4_bit_match *match, FILE *out) {
    const moe4_peer *peer = match->of_calls[0]->peer;
    const char *name = "Setting";
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++)
        if (peer->settings >> bit & 1) {
            moe4_print_label(out, name);
            fprintf(out, "%s: %s\n", moe4_peer_settings[bit].name, moe4_peer_settings[bit].meaning);
            name = "";
        }
    int64_t call = moe4_end_of_tile(match, 0);
    for (int shown = 0; call < match->call_count && shown <= MOST_CALLS; shown++) {
        int64_t end = moe4_end_of_tile(match, call);
        moe4_print_label(out, shown ? "" : "Other tiles");
        if (shown < MOST_CALLS)
            fprintf(out, "tokens %" PRId64 "-%" PRId64 ": %s\n", match->calls[call].first,
                    moe4_last_token_before(match, end), match->of_calls[call]->name);
        else
            fputs("and more\n", out);
        call = end;
    }
    if (moe4_peer_follows_tile(peer)) {
        moe4_print_label(out, "Tile");
        fputs("the kernel chooses it by the size of a batch, and another gives other bits\n", out);
    }
    if (moe4_peer_follows_batch(peer)) {
        moe4_print_label(out, "Batch");
        fputs(moe4_has_atomics(&peer->variant)
                  ? "a token's bits follow the routes of all, and an order that atomics decide\n"
                  : "a token's bits follow a scale that all the tokens of its call decide\n",
              out);
    }
}

/* Those that the summary and the setting have not named. */
static void print_alike(const moe4_bit_match *match, FILE *out) {
    int count = 0;
    for (int i = 0; i < match->exact_count; i++) {
        if (!match->exact[i]->peer || is_of_a_call(match, match->exact[i]))
            continue;
        if (!count)
            moe4_print_label(out, "Same bits");
        if (count++ < MOST_ALIKE)
            fprintf(out, "%s%s", count > 1 ? "; " : "", match->exact[i]->name);
    }
    if (count > MOST_ALIKE)
        fprintf(out, "; and %d more", count - MOST_ALIKE);
    if (count)
        fputc('\n', out);
}

static void print_value(double value, FILE *out) {
    uint16_t bits = moe4_f32_to_bf16((float)value);
    if (moe4_have_same_bits(value, bits))
        fprintf(out, "%.5g (0x%04x)", value, bits);
    else
        fprintf(out, "%.9g (no bf16)", value);
}

static bool token_differs(const moe4_judgement *j, int64_t token) {
    for (int64_t i = token * j->width; i < (token + 1) * j->width; i++)
        if (!moe4_have_same_bits(j->y[i], j->expected.y[i]))
            return true;
    return false;
}

static void print_differences(const moe4_judgement *j, FILE *out) {
    const moe4_bit_match *match = &j->expected;
    moe4_print_label(out, "Expected");
    fprintf(out, "%s; %" PRId64 " of %" PRId64 " values differ%s\n",
            match->of_calls[0]->recipe->name, match->differing, j->tokens * j->width,
            match->differing == 1 ? "s" : "");
    int64_t i = moe4_next_differing(j, match, 0);
    for (int64_t shown = 0;
         i >= 0 && moe4_begin_entry(out, "Elements", shown, match->differing, MOE4_MOST_LINES);
         shown++, i = moe4_next_differing(j, match, i + 1)) {
        fprintf(out, "y[%" PRId64 ", %" PRId64 "] is ", i / j->width, i % j->width);
        print_value(j->y[i], out);
        fputs(", not ", out);
        print_value((double)moe4_bf16_to_f32(match->y[i]), out);
        fputc('\n', out);
    }
    if (match->differing > MOE4_MOST_LINES)
        moe4_print_set(j, out, "", "tokens", token_differs, j->tokens);
}

void moe4_print_bits(const moe4_judgement *j, FILE *out) {
    const moe4_bit_match *found = &j->found;
    if (j->expected.differing)
        print_differences(j, out);
    if (j->ruling == MOE4_RULING_EXACT) {
        if (found->of_calls[0]->peer)
            print_setting(found, out);
        print_alike(found, out);
    } else if (j->expected.differing && moe4_is_exact(found)) {
        moe4_print_label(out, "Found");
        moe4_print_exact(found, out);
        fputc('\n', out);
    }
}

void moe4_print_near_miss(const moe4_judgement *j, FILE *out) {
    const moe4_bit_match *found = &j->found;
    if (j->expected.of_calls || !found->differing || found->differing > j->tokens * j->width / 2)
        return;
    moe4_print_label(out, "Nearly");
    fprintf(out, "the bits of %s, but for %" PRId64 " of %" PRId64 " values%s%s\n",
            found->of_calls[0]->recipe->name, found->differing, j->tokens * j->width,
            found->doubt ? ": " : "", found->doubt ? found->doubt : "");
}
