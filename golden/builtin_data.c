/* The files of golden/data, compiled in, so that the command has them wherever it runs. */
#include "golden/set.h"

#define EMBED(name, directive)                                                                     \
    __asm__(".pushsection .rodata\n" #name "_start:\n" directive "\n" #name "_end:\n"              \
            ".byte 0\n.popsection\n");                                                             \
    extern const char name##_start[] __attribute__((visibility("hidden")));                        \
    extern const char name##_end[] __attribute__((visibility("hidden")))

/* The command that records them must build without them. */
#if __has_include("golden/data/goldens.json")
EMBED(moe4_builtin_index, ".incbin \"golden/data/" MOE4_GOLDEN_INDEX "\"");
#else
EMBED(moe4_builtin_index, "");
#endif

#if __has_include("golden/data/tensors.safetensors")
EMBED(moe4_builtin_tensors, ".incbin \"golden/data/" MOE4_GOLDEN_TENSORS "\"");
#else
EMBED(moe4_builtin_tensors, "");
#endif

moe4_status moe4_golden_set_builtin(moe4_golden_set *set) {
    size_t index_bytes = (uintptr_t)moe4_builtin_index_end - (uintptr_t)moe4_builtin_index_start;
    size_t tensor_bytes =
        (uintptr_t)moe4_builtin_tensors_end - (uintptr_t)moe4_builtin_tensors_start;
    *set = (moe4_golden_set){0};
    if (index_bytes == 0)
        return MOE4_FAIL(MOE4_ERROR_FILE, "golden/data/" MOE4_GOLDEN_INDEX
                                          " was missing or empty when this moe4 was built");
    return moe4_golden_set_parse("golden/data", moe4_builtin_index_start, index_bytes,
                                 tensor_bytes ? moe4_builtin_tensors_start : NULL, tensor_bytes,
                                 set);
}
