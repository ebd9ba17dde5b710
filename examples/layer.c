/* Runs one token through a checkpoint's first MoE layer: on the GPU if there is one, else on the
 * oracle. Both print the same bits.
 *
 *     cc layer.c $(pkg-config --cflags --libs moe4) -o layer && ./layer CHECKPOINT */
#include <moe4.h>
#include <stdio.h>
#include <stdlib.h>

static void check(moe4_status status) {
    if (status != MOE4_OK) {
        fprintf(stderr, "%s\n", moe4_last_error());
        exit(1);
    }
}

/* Memory of the device, with a copy of `data` unless that is NULL. */
static void *buffer(moe4_device *device, const void *data, size_t bytes) {
    void *memory;
    check(moe4_device_alloc(device, bytes, &memory));
    if (data)
        check(moe4_device_upload(device, memory, data, bytes));
    return memory;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "Usage: %s CHECKPOINT\n", argv[0]);
        return 2;
    }
    moe4_device *device;
    if (moe4_gpu_open(0, &device) != MOE4_OK)
        check(moe4_cpu_open(NULL, &device));

    moe4_checkpoint *checkpoint;
    moe4_checkpoint_info info = {.size = sizeof info};
    moe4_layer_desc desc = {.size = sizeof desc};
    moe4_layer *layer;
    check(moe4_checkpoint_open(argv[1], &checkpoint));
    check(moe4_checkpoint_describe(checkpoint, &info));
    check(moe4_checkpoint_layer(checkpoint, info.layers[0], &desc));
    check(moe4_layer_create(device, &desc, &layer));

    static uint16_t row[MOE4_MAX_WIDTH]; /* bf16 */
    size_t row_bytes = (size_t)desc.up->columns * sizeof *row;
    for (int64_t i = 0; i < desc.up->columns; i++)
        row[i] = 0x3f80; /* 1.0 */
    int32_t ids[] = {0, 1};
    float weights[] = {0.75f, 0.25f};

    moe4_forward_args args = {.size = sizeof args, .tokens = 1, .top_k = 2};
    check(moe4_layer_workspace_size(layer, args.tokens, args.top_k, &args.workspace_bytes));
    args.workspace = buffer(device, NULL, args.workspace_bytes);
    args.x = buffer(device, row, row_bytes);
    args.ids = buffer(device, ids, sizeof ids);
    args.weights = buffer(device, weights, sizeof weights);
    args.y = buffer(device, NULL, row_bytes);

    check(moe4_layer_forward(layer, &args));
    check(moe4_device_synchronize(device, args.stream));
    check(moe4_device_download(device, row, args.y, row_bytes));
    printf("y[0] = 0x%04x\n", row[0]);

    const void *buffers[] = {args.workspace, args.x, args.ids, args.weights, args.y};
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++)
        moe4_device_free(device, (void *)buffers[i]);
    moe4_layer_destroy(layer);
    moe4_checkpoint_close(checkpoint);
    moe4_device_close(device);
}
