#include "common/checkpoint/safetensors.h"

#include "common/checkpoint/output_file.h"
#include "common/core/check.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { WIDEST_ELEMENT = 8 };

/* Data is laid out from the widest elements to the narrowest, which aligns every tensor. */
static int element_bytes(const moe4_tensor *tensor) {
    return (moe4_dtypes[tensor->dtype].bits + 7) / 8;
}

/* Jansson fails alike on text that is not UTF-8 and when memory runs out; only malloc sets errno.
 */
static moe4_status jansson_failure(const char *kind, const char *name) {
    if (errno == ENOMEM)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory");
    return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s '%s' is not UTF-8", kind, name);
}

/* NULL if memory runs out. */
static json_t *shape_json(const moe4_tensor *tensor) {
    json_t *shape = json_array();
    for (int i = 0; i < tensor->rank; i++) {
        if (json_array_append_new(shape, json_integer(tensor->shape[i])) != 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return shape;
}

static moe4_status add_metadata(json_t *header, const moe4_metadata *metadata, size_t count) {
    if (count == 0)
        return MOE4_OK;
    json_object_set_new(header, "__metadata__", json_object());
    json_t *map = json_object_get(header, "__metadata__");
    for (size_t i = 0; i < count; i++)
        if (json_object_set_new(map, metadata[i].key, json_string(metadata[i].value)) != 0)
            return jansson_failure("metadata", metadata[i].key);
    return MOE4_OK;
}

static moe4_status add_tensor(json_t *header, const moe4_tensor *tensor, size_t *offset) {
    size_t bytes;
    if (!moe4_tensor_size(tensor, &bytes))
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "tensor '%s' has the impossible shape %s",
                         tensor->name, moe4_format_shape(tensor->rank, tensor->shape).text);
    if (json_object_get(header, tensor->name) || strcmp(tensor->name, "__metadata__") == 0)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "the tensor name '%s' is taken", tensor->name);
    json_int_t begin = (json_int_t)*offset;
    *offset += bytes;
    json_t *fields = json_pack("{ss so s[II]}", "dtype", moe4_dtypes[tensor->dtype].name, "shape",
                               shape_json(tensor), "data_offsets", begin, (json_int_t)*offset);
    if (json_object_set_new(header, tensor->name, fields) != 0)
        return jansson_failure("the tensor name", tensor->name);
    return MOE4_OK;
}

static moe4_status add_tensors(json_t *header, const moe4_tensor *tensors, size_t count) {
    size_t offset = 0;
    for (int width = WIDEST_ELEMENT; width > 0; width /= 2)
        for (size_t i = 0; i < count; i++)
            if (element_bytes(&tensors[i]) == width)
                MOE4_TRY(add_tensor(header, &tensors[i], &offset));
    return MOE4_OK;
}

static void write_data(FILE *stream, const moe4_tensor *tensors, size_t count) {
    size_t bytes;
    for (int width = WIDEST_ELEMENT; width > 0; width /= 2)
        for (size_t i = 0; i < count && !ferror(stream); i++)
            if (element_bytes(&tensors[i]) == width && moe4_tensor_size(&tensors[i], &bytes) &&
                bytes > 0)
                (void)fwrite(tensors[i].data, 1, bytes, stream);
}

static moe4_status write_file(const char *path, const char *header, const moe4_tensor *tensors,
                              size_t count) {
    size_t length = (strlen(header) + WIDEST_ELEMENT - 1) / WIDEST_ELEMENT * WIDEST_ELEMENT;
    if (length > MOE4_MAX_HEADER_BYTES)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s: header of %zu bytes is past the limit of %d",
                         path, length, MOE4_MAX_HEADER_BYTES);
    moe4_output_file file;
    MOE4_TRY(moe4_output_open(path, &file));
    for (int i = 0; i < 8; i++)
        (void)fputc((int)((uint64_t)length >> 8 * i & 0xff), file.stream);
    (void)fprintf(file.stream, "%-*s", (int)length, header);
    write_data(file.stream, tensors, count);
    return moe4_output_commit(&file);
}

moe4_status moe4_safetensors_write(const char *path, const moe4_tensor *tensors, size_t count,
                                   const moe4_metadata *metadata, size_t metadata_count) {
    errno = 0;
    json_t *header = json_object();
    moe4_status status = add_metadata(header, metadata, metadata_count);
    if (status == MOE4_OK)
        status = add_tensors(header, tensors, count);
    char *text = json_dumps(header, JSON_COMPACT);
    json_decref(header);
    if (status != MOE4_OK)
        status = moe4_in_context(path, status);
    else if (!text)
        status = MOE4_FAIL(MOE4_ERROR_MEMORY, "%s: out of memory", path);
    else
        status = write_file(path, text, tensors, count);
    free(text);
    return status;
}
