/* NumPy's .npy and .npz files, as tensors. Messages leave the file's name to the caller. */
#ifndef MOE4_TOOLS_NUMPY_FILE_H
#define MOE4_TOOLS_NUMPY_FILE_H

#include "common/checkpoint/safetensors.h"

/* The dtype that a refused array is left with if it holds strings or Python objects. */
#define MOE4_NPY_NO_NUMBERS ((moe4_dtype)MOE4_DTYPE_COUNT)

/* Each goes by the first bytes. */
bool moe4_is_npy(const void *data, size_t bytes);
bool moe4_is_npz(const void *data, size_t bytes);

/* Sets the tensor's dtype, shape and data, which is a row-major, little-endian copy that the
 * caller frees. After a failure the data is NULL. */
moe4_status moe4_npy_read(const void *data, size_t bytes, moe4_tensor *tensor);

/* The same for the array called `tensor->name`. If there is none, the data is NULL. */
moe4_status moe4_npz_read(const void *data, size_t bytes, moe4_tensor *tensor);

#endif
