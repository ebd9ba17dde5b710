#include "cli/variants/peers.h"

#include "cli/io/json.h"
#include "common/tables/peers.h"

#include <string.h>

static void print_settings(unsigned settings, const char *before, const char *after) {
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++)
        if (settings >> bit & 1)
            printf("%s%s%s", before, moe4_peer_settings[bit].name, after);
}

static void print_title(const moe4_peer_kernel *kernel) {
    const char *separator = "(";
    printf("%s ", kernel->title);
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++)
        if (kernel->formats >> format & 1) {
            printf("%s%s", separator, moe4_formats[format].name);
            separator = ", ";
        }
    puts(" weights)");
}

void moe4_print_peers(void) {
    puts(
        "\nOther projects' kernels, which only the CPU runs. After @ are the releases checked, of\n"
        "which a name needs one only where they differ. Settings in brackets are optional.\n");
    for (int i = 0; i < moe4_peer_row_count; i++) {
        const moe4_peer_row *row = &moe4_peer_rows[i];
        if (i == 0 || row->kernel != row[-1].kernel)
            print_title(row->kernel);
        printf("  %s", row->kernel->name);
        if (row->releases)
            printf("@%s", row->releases);
        print_settings(row->settings, "+", "");
        print_settings(row->optional_settings, "[+", "]");
        putchar('\n');
    }
    putchar('\n');
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++) {
        const moe4_peer_setting_row *setting = &moe4_peer_settings[bit];
        printf("+%-12s %s%s\n", setting->name, setting->meaning,
               setting->is_of_tile ? "; the batch's size chooses the tile" : "");
    }
}

static json_t *releases_json(const char *releases) {
    json_t *list = json_array();
    for (const char *at = releases; at && *at; at += *at == ',') {
        size_t length = strcspn(at, ",");
        list = moe4_json_append(list, json_stringn(at, length));
        at += length;
    }
    return list;
}

static json_t *peer_json(const moe4_peer *peer) {
    const moe4_peer_kernel *kernel = peer->row->kernel;
    json_t *formats = json_array(), *settings = json_array();
    for (int format = 0; format < MOE4_FORMAT_COUNT; format++)
        if (kernel->formats >> format & 1)
            formats = moe4_json_append(formats, json_string(moe4_formats[format].name));
    for (int bit = 0; bit < MOE4_PEER_SETTING_COUNT; bit++)
        if (peer->settings >> bit & 1)
            settings = moe4_json_append(settings, json_string(moe4_peer_settings[bit].name));
    return json_pack("{ss ss ss ss? so so so sb sb}", "name", peer->name, "kernel", kernel->name,
                     "title", kernel->title, "project", kernel->project, "releases",
                     releases_json(peer->row->releases), "settings", settings, "formats", formats,
                     "follows_tile", moe4_peer_follows_tile(peer), "follows_batch",
                     moe4_peer_follows_batch(peer));
}

json_t *moe4_peers_json(void) {
    int count;
    const moe4_peer *peers = moe4_peers(&count);
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        list = moe4_json_append(list, peer_json(&peers[i]));
    return list;
}
