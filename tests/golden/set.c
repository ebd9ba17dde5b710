/* A set that is damaged in any way is refused. These sets are made on the CPU, in a folder that
 * lasts for one test. */
#include "tests/golden/support.h"

#include <stdlib.h>

typedef struct files {
    const char *folder, *index_path, *tensors_path;
    char *index, *tensors;
    size_t index_bytes, tensor_bytes;
} files;

static files record(void) {
    files f = {.folder = test_folder()};
    CHECK_EQUAL(test_record_goldens(test_cpu(), f.folder, "combine/T5,k2,E4,H32/uniform/s")
                    ->counts[MOE4_PASSED],
                4);
    f.index_path = test_format("%s/" MOE4_GOLDEN_INDEX, f.folder);
    f.tensors_path = test_format("%s/" MOE4_GOLDEN_TENSORS, f.folder);
    f.index = test_read_file(f.index_path, &f.index_bytes);
    f.tensors = test_read_file(f.tensors_path, &f.tensor_bytes);
    return f;
}

static moe4_status load(const files *f) {
    moe4_golden_set set;
    moe4_status status = moe4_golden_set_load(f->folder, &set);
    moe4_golden_set_free(&set);
    return status;
}

/* As a careful forger would, with a count and a digest that fit. */
static moe4_status load_resealed(const files *f, json_t *root) {
    json_t *entries = json_object_get(root, "goldens");
    moe4_digest digest;
    CHECK_OK(moe4_golden_set_digest(entries, &digest));
    json_object_set_new(root, "digest", json_string(digest.text));
    json_object_set_new(root, "count", json_integer((json_int_t)json_array_size(entries)));
    CHECK_EQUAL(json_dump_file(root, f->index_path, 0), 0);
    return load(f);
}

TEST(golden_set, digests_are_xxh3_128_as_xxhsum_prints_it) {
    CHECK_TEXT(moe4_digest_bytes("", 0).text, "99aa06d3014798d86001c324468d497f");
}

TEST(golden_set, a_missing_or_empty_file_is_refused) {
    files f = record();
    CHECK_OK(load(&f));
    test_write_file(f.tensors_path, "", 0);
    CHECK_FAILS(load(&f), MOE4_ERROR_FILE, "tensors.safetensors");
    CHECK_EQUAL(remove(f.tensors_path), 0);
    CHECK_FAILS(load(&f), MOE4_ERROR_FILE, "scales/seed1/d is missing");
    json_t *root = test_parse_json(f.index);
    json_array_clear(json_object_get(root, "goldens"));
    CHECK_FAILS(load_resealed(&f, root), MOE4_ERROR_FILE, "goldens.json: the set is empty");
    test_write_file(f.index_path, "", 0);
    CHECK_FAILS(load(&f), MOE4_ERROR_FILE, "goldens.json: the file is empty");
    CHECK_EQUAL(remove(f.index_path), 0);
    CHECK_FAILS(load(&f), MOE4_ERROR_IO, "goldens.json");
}

TEST(golden_set, a_removed_golden_is_noticed) {
    files f = record();
    json_t *root = test_parse_json(f.index);
    json_array_remove(json_object_get(root, "goldens"), 1);
    json_dump_file(root, f.index_path, 0);
    CHECK_FAILS(load(&f), MOE4_ERROR_FILE, "it has 3 goldens, but 4 were recorded");
    json_object_set_new(root, "count", json_integer(3));
    json_dump_file(root, f.index_path, 0);
    CHECK_FAILS(load(&f), MOE4_ERROR_FILE, "do not match the set's digest");
}

TEST(golden_set, a_flipped_bit_anywhere_in_the_index_is_noticed) {
    files f = record();
    for (size_t at = 0; at < f.index_bytes; at++) {
        moe4_golden_set set;
        f.index[at] ^= 1;
        moe4_status status =
            moe4_golden_set_parse("set", f.index, f.index_bytes, f.tensors, f.tensor_bytes, &set);
        moe4_golden_set_free(&set);
        CHECK_THAT(status != MOE4_OK, "byte %zu", at);
        f.index[at] ^= 1;
    }
}

TEST(golden_set, damaged_tensors_are_noticed) {
    files f = record();
    f.tensors[f.tensor_bytes - 1] ^= 1;
    test_write_file(f.tensors_path, f.tensors, f.tensor_bytes);
    CHECK_FAILS(load(&f), MOE4_ERROR_FILE, "does not match its digest");
    test_write_file(f.tensors_path, f.tensors, f.tensor_bytes - 1);
    CHECK_FAILS(load(&f), MOE4_ERROR_FILE, "tensors.safetensors");
}

TEST(golden_set, layout_and_unknown_keys_do_not_matter) {
    files f = record();
    json_t *root = test_parse_json(f.index);
    json_dump_file(root, f.index_path, JSON_INDENT(4) | JSON_SORT_KEYS);
    CHECK_OK(load(&f));
    json_object_set_new(json_array_get(json_object_get(root, "goldens"), 0), "note", json_true());
    CHECK_OK(load_resealed(&f, root));
    json_object_set_new(root, "version", json_integer(2));
    CHECK_FAILS(load_resealed(&f, root), MOE4_ERROR_UNSUPPORTED, "version is 2");
}

TEST(golden_set, a_malformed_golden_is_refused_by_name) {
    static const char *const cases[][2] = {
        {"{\"stages\": {}}", "scales/seed1: it has no stages"},
        {"{\"inputs\": {\"d\": \"00\"}}", "the digest of d is malformed"},
        {"{\"profile\": \"sm1\"}", "unknown profile 'sm1'"},
        {"{\"files\": {}}", "either a case or files"},
        {"{\"name\": 3}", "without a name"},
        {"{\"name\": \"combine/T5,k2,E4,H32/uniform/specials/seed1\"}", "two goldens are named"},
    };
    files f = record();
    for (size_t i = 0; i < MOE4_COUNT_OF(cases); i++) {
        json_t *root = test_parse_json(f.index);
        json_object_update(json_array_get(json_object_get(root, "goldens"), 0),
                           test_parse_json(cases[i][0]));
        CHECK_FAILS(load_resealed(&f, root), MOE4_ERROR_FILE, cases[i][1]);
    }
}
