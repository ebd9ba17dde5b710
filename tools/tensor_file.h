/* Every tensor of a safetensors, .npz or .npy file. */
#ifndef MOE4_TOOLS_TENSOR_FILE_H
#define MOE4_TOOLS_TENSOR_FILE_H

#include "common/checkpoint/mapped_file.h"
#include "common/checkpoint/safetensors.h"

/* In the metadata of what moe4 run writes. A file of another version is refused. */
#define MOE4_OUTPUT_VERSION_KEY "moe4_output_version"
#define MOE4_OUTPUT_VERSION "1"

typedef struct moe4_tensor_file {
    const char *path;
    size_t count;
    moe4_tensor *tensors; /* in the order of their names; that of a .npy is "" */
    moe4_mapped_file mapped;
    moe4_safetensors *safetensors; /* NULL for NumPy's formats */
} moe4_tensor_file;

/* `path` is borrowed. Close the file after a failure too. Strings and Python objects in a .npz are
 * left out, with a note on standard error. */
moe4_status moe4_tensor_file_open(const char *path, moe4_tensor_file *file);

/* The same from memory, which is borrowed too. */
moe4_status moe4_tensor_file_parse(const char *path, const void *data, size_t bytes,
                                   moe4_tensor_file *file);

/* Harmless on a zeroed file. */
void moe4_tensor_file_close(moe4_tensor_file *file);

/* Each gives NULL for what is absent. */
const moe4_tensor *moe4_tensor_file_find(const moe4_tensor_file *file, const char *name);
const char *moe4_tensor_file_metadata(const moe4_tensor_file *file, const char *key);

/* Whether both paths lead to one file that exists. */
bool moe4_is_same_file(const char *path, const char *other);

/* Whether the file is a config or the weights of the checkpoint in `folder`. */
bool moe4_is_model_file(const char *folder, const char *file);

#endif
