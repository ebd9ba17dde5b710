/* The table of functions that the CPU and GPU sides each fill. */
#ifndef MOE4_CORE_DEVICE_H
#define MOE4_CORE_DEVICE_H

#include "common/moe4.h"
#include "common/tables/operators.h"

/* The call has passed every check and has something to write. Its empty tensors are NULL. */
typedef moe4_status moe4_operator_fn(moe4_device *device, const moe4_call *call);

/* The call has at least one token, and only its layer, sizes and settings. */
typedef size_t moe4_workspace_fn(const moe4_call *call);

typedef struct moe4_device_table {
    moe4_operator_fn *operators[MOE4_OP_COUNT];
    /* Runs an operator with the device current on this thread. NULL: it is simply called. */
    moe4_status (*run_as_current)(moe4_operator_fn *run, moe4_device *device,
                                  const moe4_call *call);
    moe4_workspace_fn *own_workspace_sizes[MOE4_OP_COUNT];
    moe4_workspace_fn *workspace_size; /* of the other operators; NULL: they need none */
    /* Runs as many of a block's next steps as the device can run together, which may be none, and
     * says how many. NULL: it never can. */
    moe4_status (*run_together)(moe4_device *device, const moe4_call *steps, int count, int *taken);
    /* Whether a forward of `layer` can take `shared` as its `shared_expert`. NULL: it never can. */
    bool (*runs_as_route)(const moe4_layer *layer, const moe4_layer *shared);
    /* Sets gate_with_up and device_bytes, or refuses the layer. NULL: it takes no memory. */
    moe4_status (*measure_layer)(moe4_layer *layer);
    moe4_status (*prepare_layer)(moe4_layer *layer); /* NULL: the banks are read in place */
    void (*release_layer)(moe4_layer *layer);        /* also follows a failed prepare_layer */
    moe4_status (*alloc)(moe4_device *device, size_t bytes, void **memory);
    void (*free)(moe4_device *device, void *memory);
    moe4_status (*upload)(moe4_device *device, void *to, const void *from, size_t bytes);
    moe4_status (*download)(moe4_device *device, void *to, const void *from, size_t bytes);
    moe4_status (*copy)(moe4_device *device, void *to, const void *from, size_t bytes);
    moe4_status (*fill)(moe4_device *device, void *to, uint8_t byte, size_t bytes);
    moe4_status (*synchronize)(moe4_device *device, void *stream);
    void (*close)(moe4_device *device);
} moe4_device_table;

/* The first member of each side's own struct. */
struct moe4_device {
    const moe4_device_table *table;
    char name[256];
    char toolkit[32];
    bool is_gpu;
    moe4_profile profile;
    size_t alignment; /* of wide tensors and the workspace */
};

/* Checks the call and runs it. */
moe4_status moe4_dispatch(moe4_device *device, const moe4_call *call);

/* Looks only at the call's operator, layer, sizes and settings. */
moe4_status moe4_call_workspace_size(const moe4_device *device, const moe4_call *call,
                                     size_t *bytes);

size_t moe4_operand_alignment(const moe4_device *device, const moe4_resolved_operand *operand);

/* The fill is complete when this returns, as the copies are. */
moe4_status moe4_device_fill(moe4_device *device, void *to, uint8_t byte, size_t bytes);

#endif
