/* The peers' variants, which are made of their rows once, and their names. */
#include "common/tables/peers.h"

#include "common/base/error.h"

#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { MOST_PEERS = 160 };

static moe4_peer peers[MOST_PEERS];
static int peer_count;

static void extend_name(moe4_peer *peer, const char *mark, const char *text) {
    size_t length = strlen(peer->name);
    (void)snprintf(peer->name + length, sizeof peer->name - length, "%s%s", mark, text);
}

static void add_peer(const moe4_peer_row *row, unsigned settings) {
    assert(peer_count < MOST_PEERS);
    moe4_peer *peer = &peers[peer_count++];
    peer->variant = (moe4_variant){.name = peer->name, .recipe = &peer->recipe, .peer = peer};
    peer->recipe = (moe4_recipe){peer->name, row->kernel->gate_up, row->kernel->down, NULL};
    peer->row = row;
    peer->settings = settings;
    if (row->rules)
        peer->rules = *row->rules;
    extend_name(peer, "", row->kernel->name);
    if (row->releases)
        extend_name(peer, "@", row->releases);
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++) {
        if (!(settings >> bit & 1))
            continue;
        extend_name(peer, "+", moe4_peer_settings[bit].name);
        if (moe4_peer_settings[bit].change)
            moe4_peer_settings[bit].change(&peer->rules);
    }
}

static bool go_together(unsigned settings) {
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++)
        if (settings >> bit & 1 && settings & moe4_peer_settings[bit].excludes)
            return false;
    return true;
}

static void add_all_peers(void) {
    for (const moe4_peer_row *row = moe4_peer_rows; row < moe4_peer_rows + moe4_peer_row_count;
         row++)
        for (unsigned chosen = 0; chosen <= row->optional_settings; chosen++)
            if (!(chosen & ~row->optional_settings) && go_together(chosen))
                add_peer(row, row->settings | chosen);
}

const moe4_peer *moe4_peers(int *count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, add_all_peers);
    *count = peer_count;
    return peers;
}

bool moe4_peer_follows_tile(const moe4_peer *peer) {
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++)
        if (peer->row->optional_settings >> bit & 1 && moe4_peer_settings[bit].is_of_tile)
            return true;
    return false;
}

bool moe4_peer_follows_batch(const moe4_peer *peer) {
    return peer->rules.quantizer.span == MOE4_SPAN_CALL || peer->rules.marlin.processors;
}

/* ---- Names ---- */

/* A part of a name, which ends where the next begins. */
static size_t word_length(const char *word) {
    return strcspn(word, "@,+");
}

static bool same_word(const char *a, const char *b) {
    return word_length(a) == word_length(b) && strncmp(a, b, word_length(a)) == 0;
}

/* "0.26.0" is "0.26" too. */
static bool same_release(const char *listed, const char *asked) {
    size_t length = word_length(listed);
    return same_word(listed, asked) ||
           (strncmp(listed, asked, length) == 0 && same_word(asked + length, ".0"));
}

static bool has_release(const moe4_peer_row *row, const char *asked) {
    for (const char *listed = row->releases; listed; listed = strchr(listed, ',')) {
        listed += *listed == ',';
        if (same_release(listed, asked))
            return true;
    }
    return false;
}

bool moe4_names_only_release(const char *name, const char *release) {
    const char *mark = strpbrk(name, "@,");
    for (const char *at = mark; at; at = strpbrk(at + 1, "@,"))
        if (!same_release(release, at + 1))
            return false;
    return mark != NULL;
}

/* 0 if it is none. */
static unsigned bit_of_setting(const char *word) {
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++)
        if (same_word(moe4_peer_settings[bit].name, word))
            return 1u << bit;
    return 0;
}

/* Sets `named` to the settings in a name that admits the peer. */
static bool admits(const char *name, const moe4_peer *peer, unsigned *named) {
    *named = 0;
    if (!same_word(name, peer->name))
        return false;
    for (const char *mark = name + word_length(name); *mark; mark += 1 + word_length(mark + 1)) {
        unsigned bit = *mark == '+' ? bit_of_setting(mark + 1) : 0;
        if (*mark == '+' ? !(peer->settings & bit) : !has_release(peer->row, mark + 1))
            return false;
        *named |= bit;
    }
    return true;
}

bool moe4_peer_is_among(const moe4_peer *peer, const char *name) {
    unsigned named;
    return admits(name, peer, &named);
}

static void list_settings(unsigned settings, const char *before, const char *after) {
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++)
        if (settings >> bit & 1)
            moe4_set_error("%s%s%s%s", moe4_last_error(), before, moe4_peer_settings[bit].name,
                           after);
}

static moe4_status refuse_name(const char *name) {
    const char *separator = " ";
    moe4_set_error("no recipe is called '%.200s'; that kernel has", name);
    for (int i = 0; i < moe4_peer_row_count; i++) {
        const moe4_peer_row *row = &moe4_peer_rows[i];
        if (!same_word(name, row->kernel->name))
            continue;
        moe4_set_error("%s%s%s%s%s", moe4_last_error(), separator, row->kernel->name,
                       row->releases ? "@" : "", row->releases ? row->releases : "");
        list_settings(row->settings, "+", "");
        list_settings(row->optional_settings, "[+", "]");
        separator = ", ";
    }
    return MOE4_ERROR_ARGUMENT;
}

/* Adds the kernels' names to the last error. */
static moe4_status list_kernels(void) {
    for (int row = 0; row < moe4_peer_row_count; row++)
        if (row == 0 || moe4_peer_rows[row].kernel != moe4_peer_rows[row - 1].kernel)
            moe4_set_error("%s%s %s", moe4_last_error(), row ? "," : "",
                           moe4_peer_rows[row].kernel->name);
    return MOE4_ERROR_ARGUMENT;
}

moe4_status moe4_check_peer_name(const char *name) {
    if (!moe4_names_peer(name)) {
        moe4_set_error("unknown kernel '%.200s'; known:", name);
        return list_kernels();
    }
    int count;
    const moe4_peer *all = moe4_peers(&count);
    for (const moe4_peer *peer = all; peer < all + count; peer++)
        if (moe4_peer_is_among(peer, name))
            return MOE4_OK;
    return refuse_name(name);
}

static moe4_status find_peer(const char *name, const moe4_variant **variant) {
    int count;
    const moe4_peer *all = moe4_peers(&count), *found = NULL;
    for (const moe4_peer *peer = all; peer < all + count; peer++) {
        unsigned named;
        if (!admits(name, peer, &named) || named != peer->settings)
            continue;
        if (found)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT,
                             "the bits of '%.200s' differ between releases: name %s or %s", name,
                             found->name, peer->name);
        found = peer;
    }
    if (!found)
        return refuse_name(name);
    *variant = &found->variant;
    return MOE4_OK;
}

moe4_status moe4_find_any_variant(const char *name, const moe4_variant **variant) {
    if (name && moe4_names_peer(name))
        return find_peer(name, variant);
    if (moe4_find_variant(name, variant) == MOE4_OK)
        return MOE4_OK;
    moe4_set_error("%s; on the CPU also", moe4_last_error());
    return list_kernels();
}
