/* The input is goldens.json, a zero byte, and tensors.safetensors. */
#include "fuzz/parsers/support.h"
#include "golden/set.h"

#include <stdlib.h>
#include <string.h>

static moe4_status parse(const void *index, size_t bytes, moe4_fuzz_bytes tensors) {
    moe4_golden_set set;
    moe4_status status =
        moe4_golden_set_parse("set", index, bytes, tensors.data, tensors.size, &set);
    for (size_t i = 0; status == MOE4_OK && i < set.count; i++) {
        const moe4_golden *golden = &set.goldens[i];
        moe4_fuzz_require(moe4_golden_find(&set, golden->source.name) == golden, "a name is found");
        const moe4_tensor *y = moe4_golden_tensor(&set, golden, "y");
        if (y)
            moe4_fuzz_touch(y->data, y->bytes);
    }
    moe4_golden_set_free(&set);
    return status;
}

/* The index with its digest put right, without which no mutation would reach the entries. */
static char *reseal(moe4_fuzz_bytes index) {
    json_t *root = json_loadb((const char *)index.data, index.size, 0, NULL);
    moe4_digest digest;
    if (moe4_golden_set_digest(json_object_get(root, "goldens"), &digest) == MOE4_OK)
        json_object_set_new(root, "digest", json_string(digest.text));
    char *text = json_dumps(root, JSON_COMPACT);
    json_decref(root);
    return text;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    moe4_fuzz_bytes rest = {data, size}, index = moe4_fuzz_split(&rest);
    moe4_fuzz_bytes tensors = moe4_fuzz_frame(rest);
    moe4_status status = parse(index.data, index.size, tensors);
    char *sealed = reseal(index);
    moe4_fuzz_accepted(sealed ? parse(sealed, strlen(sealed), tensors) : status);
    free(sealed);
    free((void *)tensors.data);
    return 0;
}
