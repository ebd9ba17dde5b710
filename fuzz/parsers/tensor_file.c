/* The input is a file for `moe4 diff` or `moe4 judge`, which read every tensor that it has. */
#include "tools/tensor_file.h"
#include "fuzz/parsers/support.h"
#include "tools/cli/cli.h"

#include <stdlib.h>

/* The notes on arrays that are left out would bury libFuzzer's own lines. */
void moe4_note(const char *format, ...) {
    (void)format;
}

static void check_tensors(const moe4_tensor_file *file) {
    for (size_t i = 0; i < file->count; i++) {
        const moe4_tensor *tensor = &file->tensors[i];
        moe4_fuzz_touch(tensor->data, tensor->bytes);
        moe4_fuzz_require(moe4_tensor_file_find(file, tensor->name) == tensor, "a name is found");
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    moe4_fuzz_bytes framed = moe4_fuzz_frame((moe4_fuzz_bytes){data, size});
    moe4_tensor_file file;
    if (moe4_fuzz_accepted(moe4_tensor_file_parse("file", framed.data, framed.size, &file)))
        check_tensors(&file);
    moe4_tensor_file_close(&file);
    free((void *)framed.data);
    return 0;
}
