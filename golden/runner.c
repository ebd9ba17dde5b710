#include "golden/runner.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    GUARD_BYTES = 512,
    WORKSPACE = MOE4_MAX_OPERANDS, /* the buffer after the operands */
    BUFFER_COUNT,
    /* Up to this size, copying the poison costs less than one more call to the device. */
    SMALL_BYTES = 256 << 10,
    LEAST_ARENA_BYTES = 4 << 20
};

typedef struct buffer {
    const char *name; /* NULL: not part of this run */
    const void *input;
    size_t offset;
    size_t bytes;
} buffer;

/* Where a run's buffers lie in the arena, and in its image in host memory. */
typedef struct layout {
    buffer buffers[BUFFER_COUNT];
    size_t bytes;
    uint8_t poison;
} layout;

static size_t end_of(const buffer *b) {
    return b->offset + b->bytes;
}

/* The offset is a multiple of `alignment` and of no larger power of two. */
static void place(layout *plan, int index, buffer b, size_t alignment) {
    b.offset = (plan->bytes + GUARD_BYTES - 1) / GUARD_BYTES * GUARD_BYTES + alignment;
    plan->buffers[index] = b;
    plan->bytes = end_of(&b) + GUARD_BYTES;
}

static layout lay_out(const moe4_device *device, const moe4_case *c,
                      const moe4_signature *signature, moe4_run_options options,
                      size_t workspace_bytes) {
    layout plan = {.bytes = GUARD_BYTES, .poison = (uint8_t)~options.poison_flip};
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_resolved_operand *operand = &signature->operands[i];
        if (operand->role == MOE4_ROLE_ABSENT ||
            (operand->role == MOE4_ROLE_TAP && !options.taps) ||
            (operand->role == MOE4_ROLE_INPUT && !c->inputs[i]))
            continue;
        place(&plan, i, (buffer){operand->name, c->inputs[i], 0, operand->bytes},
              moe4_operand_alignment(device, operand));
    }
    place(&plan, WORKSPACE, (buffer){"the workspace", NULL, 0, workspace_bytes}, device->alignment);
    return plan;
}

static moe4_status dispatch(moe4_runner *runner, moe4_call *call, void *const *memory) {
    memcpy(call->tensors, memory, sizeof call->tensors);
    call->workspace = memory[WORKSPACE];
    MOE4_TRY(moe4_dispatch(runner->device, call));
    return moe4_device_synchronize(runner->device, runner->stream);
}

/* ---- Separate allocations ---- */

static moe4_status use_exact(moe4_runner *runner, const layout *plan, moe4_call *call,
                             void **memory, uint8_t *image) {
    for (int i = 0; i < BUFFER_COUNT; i++) {
        const buffer *b = &plan->buffers[i];
        MOE4_TRY(moe4_device_alloc(runner->device, b->bytes, &memory[i]));
        if (b->input && b->bytes)
            MOE4_TRY(moe4_device_upload(runner->device, memory[i], b->input, b->bytes));
    }
    MOE4_TRY(dispatch(runner, call, memory));
    for (int i = 0; i < WORKSPACE; i++) {
        const buffer *b = &plan->buffers[i];
        if (b->bytes)
            MOE4_TRY(moe4_device_download(runner->device, image + b->offset, memory[i], b->bytes));
    }
    return MOE4_OK;
}

static moe4_status run_exact(moe4_runner *runner, const layout *plan, moe4_call *call,
                             uint8_t *image) {
    void *memory[BUFFER_COUNT] = {0};
    moe4_status status = use_exact(runner, plan, call, memory, image);
    for (int i = 0; i < BUFFER_COUNT; i++)
        moe4_device_free(runner->device, memory[i]);
    return status;
}

/* ---- The arena ---- */

static void free_arena(moe4_runner *runner) {
    if (runner->arena)
        moe4_device_free(runner->device, runner->arena);
    runner->arena = NULL;
    runner->arena_bytes = 0;
}

static moe4_status reserve_arena(moe4_runner *runner, size_t bytes) {
    if (bytes <= runner->arena_bytes)
        return MOE4_OK;
    free_arena(runner);
    bytes = bytes < LEAST_ARENA_BYTES ? LEAST_ARENA_BYTES : bytes + bytes / 8;
    MOE4_TRY(moe4_device_alloc(runner->device, bytes, &runner->arena));
    runner->arena_bytes = bytes;
    return MOE4_OK;
}

/* A small run takes one copy each way. */
static moe4_status upload_arena(moe4_runner *runner, const layout *plan, uint8_t *image) {
    uint8_t *arena = runner->arena;
    bool small = plan->bytes <= SMALL_BYTES;
    if (small)
        memset(image, plan->poison, plan->bytes);
    else
        MOE4_TRY(moe4_device_fill(runner->device, arena, plan->poison, plan->bytes));

    for (const buffer *b = plan->buffers; b < plan->buffers + WORKSPACE; b++) {
        if (b->input && small)
            memcpy(image + b->offset, b->input, b->bytes);
        else if (b->input && b->bytes)
            MOE4_TRY(moe4_device_upload(runner->device, arena + b->offset, b->input, b->bytes));
    }
    return small ? moe4_device_upload(runner->device, arena, image, plan->bytes) : MOE4_OK;
}

static moe4_status download_arena(moe4_runner *runner, const layout *plan, uint8_t *image) {
    const uint8_t *arena = runner->arena;
    const buffer *workspace = &plan->buffers[WORKSPACE];
    if (workspace->bytes <= SMALL_BYTES)
        return moe4_device_download(runner->device, image, arena, plan->bytes);
    size_t tail = end_of(workspace);
    MOE4_TRY(moe4_device_download(runner->device, image, arena, workspace->offset));
    return moe4_device_download(runner->device, image + tail, arena + tail, plan->bytes - tail);
}

static moe4_status run_guarded(moe4_runner *runner, const layout *plan, moe4_call *call,
                               uint8_t *image) {
    void *memory[BUFFER_COUNT] = {0};
    MOE4_TRY(reserve_arena(runner, plan->bytes));
    for (int i = 0; i < BUFFER_COUNT; i++)
        if (plan->buffers[i].name)
            memory[i] = (uint8_t *)runner->arena + plan->buffers[i].offset;
    MOE4_TRY(upload_arena(runner, plan, image));
    MOE4_TRY(dispatch(runner, call, memory));
    return download_arena(runner, plan, image);
}

/* ---- Looking for damage ---- */

/* The first byte from `begin` on that is not poison, or `end`. */
static size_t find_written(const uint8_t *image, size_t begin, size_t end, uint8_t poison) {
    if (image[begin] == poison && memcmp(image + begin, image + begin + 1, end - begin - 1) == 0)
        return end;
    while (image[begin] == poison)
        begin++;
    return begin;
}

/* A write between two buffers is put down to the nearer. Either may be NULL. */
static bool check_guard(const layout *plan, const buffer *before, const buffer *after,
                        moe4_result *result) {
    size_t begin = before ? end_of(before) : 0, end = after ? after->offset : plan->bytes;
    size_t at = find_written(result->storage, begin, end, plan->poison);
    if (at == end)
        return true;
    if (before && (!after || at - begin < end - at))
        snprintf(result->damage, sizeof result->damage, "a write past the end of %s, at byte +%zu",
                 before->name, at - begin);
    else if (after)
        snprintf(result->damage, sizeof result->damage,
                 "a write before the start of %s, at byte -%zu", after->name, end - at);
    return false;
}

static void find_damage(const layout *plan, bool guarded, moe4_result *result) {
    const uint8_t *image = result->storage;
    const buffer *previous = NULL;
    for (const buffer *b = plan->buffers; b < plan->buffers + BUFFER_COUNT; b++) {
        if (!b->name)
            continue;
        if (guarded && !check_guard(plan, previous, b, result))
            return;
        if (b->input && memcmp(image + b->offset, b->input, b->bytes) != 0) {
            snprintf(result->damage, sizeof result->damage, "the input %s was changed", b->name);
            return;
        }
        previous = b;
    }
    if (guarded)
        check_guard(plan, previous, NULL, result);
}

moe4_status moe4_runner_load(moe4_runner *runner, const moe4_case *c) {
    moe4_layer_destroy(runner->layer);
    return moe4_case_create_layer(c, runner->device, &runner->layer);
}

moe4_status moe4_runner_run(moe4_runner *runner, const moe4_case *c, moe4_run_options options,
                            moe4_result *result) {
    moe4_call call = moe4_case_call(c, runner->layer);
    moe4_signature signature;
    call.schedule = moe4_operators[c->op]->has_schedules ? options.schedule : MOE4_SCHEDULE_AUTO;
    call.stream = runner->stream;
    *result = (moe4_result){.op = c->op};
    MOE4_TRY(moe4_call_workspace_size(runner->device, &call, &call.workspace_bytes));
    MOE4_TRY(moe4_resolve(&call, &signature));
    memcpy(result->dims, c->dims, sizeof c->dims);
    memcpy(result->operands, signature.operands, sizeof signature.operands);

    layout plan = lay_out(runner->device, c, &signature, options, call.workspace_bytes);
    uint8_t *image = result->storage = malloc(plan.bytes);
    if (!image)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "no host memory for %zu bytes of results", plan.bytes);
    bool guarded = runner->memory == MOE4_MEMORY_GUARDED;
    moe4_status status = (guarded ? run_guarded : run_exact)(runner, &plan, &call, image);
    if (status != MOE4_OK) {
        moe4_result_free(result);
        return status;
    }
    find_damage(&plan, guarded, result);
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        if (plan.buffers[i].name && signature.operands[i].role != MOE4_ROLE_INPUT)
            result->outputs[i] = image + plan.buffers[i].offset;
    return MOE4_OK;
}

void moe4_runner_release(moe4_runner *runner) {
    moe4_layer_destroy(runner->layer);
    runner->layer = NULL;
    free_arena(runner);
}

void moe4_result_free(moe4_result *result) {
    free(result->storage);
    *result = (moe4_result){0};
}
