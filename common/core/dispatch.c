/* The checks that every call passes before a device sees it. */
#include "common/base/check.h"
#include "common/core/device.h"
#include "common/core/layer.h"
#include "common/core/layer_files.h"

#include <string.h>

typedef struct buffer {
    const char *name;
    uintptr_t start;
    size_t bytes;
    bool is_written;
} buffer;

/* Gives `sized` the call's operator, layers and checked sizes and settings, and nothing else. */
static moe4_status resolve_sizes(const moe4_device *device, const moe4_call *call, moe4_call *sized,
                                 moe4_signature *signature) {
    MOE4_TRY(moe4_check_pointer("device", device));
    MOE4_TRY(moe4_check_pointer("call", call));
    MOE4_TRY(moe4_check_range("op", call->op, 0, MOE4_OP_COUNT - 1));
    *sized = (moe4_call){.op = call->op, .shared_expert = call->shared_expert};
    if (moe4_operators[call->op]->takes_layer) {
        MOE4_TRY(moe4_check_pointer("layer", call->layer));
        if (call->layer->device != device)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "layer belongs to another device");
        sized->layer = call->layer;
    }
    MOE4_TRY(moe4_resolve(call, signature));
    memcpy(sized->dims, signature->dims, sizeof sized->dims);
    memcpy(sized->settings, call->settings, sizeof sized->settings);
    return MOE4_OK;
}

static size_t workspace_needed(const moe4_device *device, const moe4_call *sized) {
    moe4_workspace_fn *size = device->table->own_workspace_sizes[sized->op];
    size = size ? size : device->table->workspace_size;
    return size && sized->dims[MOE4_DIM_TOKENS] != 0 ? size(sized) : 0;
}

static bool writes_anything(const moe4_signature *signature) {
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (signature->operands[i].role != MOE4_ROLE_INPUT && signature->operands[i].bytes)
            return true;
    return false;
}

size_t moe4_operand_alignment(const moe4_device *device, const moe4_resolved_operand *operand) {
    size_t element = ((size_t)moe4_dtypes[operand->dtype].bits + 7) / 8;
    return operand->is_wide && device->alignment > element ? device->alignment : element;
}

static moe4_status check_tensor(const moe4_device *device, const moe4_resolved_operand *operand,
                                const void *tensor) {
    if (!operand->is_optional)
        MOE4_TRY(moe4_check_pointer(operand->name, tensor));
    return moe4_check_alignment(operand->name, tensor, moe4_operand_alignment(device, operand));
}

static moe4_status check_workspace(const moe4_device *device, const moe4_call *call,
                                   size_t needed) {
    MOE4_TRY(moe4_check_pointer("workspace", call->workspace));
    if (call->workspace_bytes < needed)
        return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "workspace_bytes is %zu, but this call needs %zu",
                         call->workspace_bytes, needed);
    return moe4_check_alignment("workspace", call->workspace, device->alignment);
}

static moe4_status check_overlaps(const buffer *buffers, int count) {
    for (const buffer *a = buffers; a < buffers + count; a++)
        for (const buffer *b = buffers; b < a; b++)
            if ((a->is_written || b->is_written) &&
                (a->start - b->start < b->bytes || b->start - a->start < a->bytes))
                return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s overlaps %s", a->name, b->name);
    return MOE4_OK;
}

/* Adds the call's checked tensors and workspace to `resolved`, which has its sizes. */
static moe4_status resolve_buffers(const moe4_device *device, const moe4_call *call,
                                   const moe4_signature *signature, moe4_call *resolved) {
    buffer buffers[MOE4_MAX_OPERANDS + 1];
    int count = 0;
    size_t needed = workspace_needed(device, resolved);
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_resolved_operand *operand = &signature->operands[i];
        if (operand->role == MOE4_ROLE_ABSENT && call->tensors[i] &&
            moe4_operators[call->op]->operands[i].role == MOE4_ROLE_TAP)
            return MOE4_FAIL(MOE4_ERROR_ARGUMENT, "%s is tapped, but this layer has no such stage",
                             operand->name);
        if (operand->bytes == 0)
            continue;
        MOE4_TRY(check_tensor(device, operand, call->tensors[i]));
        resolved->tensors[i] = call->tensors[i];
        if (call->tensors[i])
            buffers[count++] = (buffer){operand->name, (uintptr_t)call->tensors[i], operand->bytes,
                                        operand->role != MOE4_ROLE_INPUT};
    }
    if (needed) {
        MOE4_TRY(check_workspace(device, call, needed));
        resolved->workspace = call->workspace;
        resolved->workspace_bytes = call->workspace_bytes;
        buffers[count++] = (buffer){"workspace", (uintptr_t)call->workspace, needed, true};
    }
    return check_overlaps(buffers, count);
}

moe4_status moe4_dispatch(moe4_device *device, const moe4_call *call) {
    moe4_call resolved;
    moe4_signature signature;
    MOE4_TRY(resolve_sizes(device, call, &resolved, &signature));
    MOE4_TRY(moe4_check_range("schedule", call->schedule, 0, MOE4_SCHEDULE_COUNT - 1));
    moe4_operator_fn *run = device->table->operators[call->op];
    if (!run)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s has no operator %s", device->name,
                         moe4_operators[call->op]->name);
    if (!writes_anything(&signature))
        return MOE4_OK;
    MOE4_TRY(resolve_buffers(device, call, &signature, &resolved));
    resolved.shared.weights = call->shared.weights;
    resolved.stream = call->stream;
    resolved.schedule = call->schedule;
    if (resolved.layer && call->schedule == MOE4_SCHEDULE_AUTO)
        resolved.schedule = resolved.layer->variant->schedule;
    if (device->table->run_as_current)
        return device->table->run_as_current(run, device, &resolved);
    if (!resolved.layer || device->is_gpu)
        return run(device, &resolved);
    MOE4_TRY(moe4_check_layer_files(resolved.layer));
    MOE4_TRY(run(device, &resolved));
    return moe4_check_layer_files(resolved.layer);
}

moe4_status moe4_call_workspace_size(const moe4_device *device, const moe4_call *call,
                                     size_t *bytes) {
    moe4_call sized;
    moe4_signature signature;
    MOE4_TRY(moe4_check_pointer("bytes", bytes));
    *bytes = 0;
    MOE4_TRY(resolve_sizes(device, call, &sized, &signature));
    *bytes = workspace_needed(device, &sized);
    return MOE4_OK;
}
