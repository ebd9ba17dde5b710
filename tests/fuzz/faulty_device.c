#include "tests/fuzz/faulty_device.h"

#include "tests/support/test.h"

#include <stdatomic.h>

typedef struct faulty_device {
    moe4_device base;
    moe4_device_table table;
    moe4_device *cpu;
    fault_fn *fault;
    atomic_int calls;
} faulty_device;

/* The CPU takes a layer's device for one of its own. */
static moe4_status run_on_cpu(moe4_device *cpu, moe4_call call) {
    moe4_layer layer;
    if (call.layer) {
        layer = *call.layer;
        layer.device = cpu;
        call.layer = &layer;
    }
    return cpu->table->operators[call.op](cpu, &call);
}

static moe4_status run_operator(moe4_device *device, const moe4_call *call) {
    faulty_device *faulty = (faulty_device *)device;
    if (moe4_operators[call->op]->layer_kind == MOE4_TAKES_ROUTER) /* its steps come back here */
        return faulty->cpu->table->operators[call->op](device, call);
    if (call->op != MOE4_OP_FORWARD || !faulty->fault)
        return run_on_cpu(faulty->cpu, *call);

    faulty_call c = {call, faulty->calls++, .y = call->tensors[MOE4_LAYER_Y]};
    c.y_count = (size_t)(call->dims[MOE4_DIM_TOKENS] * call->layer->hidden);
    c.y_last = c.y[c.y_count - 1];
    MOE4_TRY(run_on_cpu(faulty->cpu, *call));
    return faulty->fault(&c);
}

moe4_device *test_faulty_device(fault_fn *fault) {
    faulty_device *faulty = test_alloc(sizeof *faulty);
    faulty->cpu = test_cpu();
    faulty->fault = fault;
    faulty->table = *faulty->cpu->table;
    for (int op = 0; op < MOE4_OP_COUNT; op++)
        faulty->table.operators[op] = run_operator;
    faulty->base = *faulty->cpu;
    faulty->base.table = &faulty->table;
    snprintf(faulty->base.name, sizeof faulty->base.name, "a stand-in");
    return &faulty->base;
}

static moe4_status refuse_step(moe4_device *device, const moe4_call *call) {
    return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s lacks %s", device->name,
                     moe4_operators[call->op]->name);
}

static moe4_status refuse_e4m3_inputs(moe4_layer *layer) {
    if (moe4_layer_traits(layer, MOE4_DOWN).has_segments)
        return MOE4_FAIL(MOE4_ERROR_UNSUPPORTED, "%s lacks %s", layer->device->name,
                         layer->variant->name);
    return MOE4_OK;
}

moe4_device *test_device_without_fp8(void) {
    faulty_device *faulty = (faulty_device *)test_faulty_device(NULL);
    faulty->table.operators[MOE4_OP_STEP_E4M3] = refuse_step;
    faulty->table.measure_layer = refuse_e4m3_inputs;
    return &faulty->base;
}

moe4_status flip_if(const faulty_call *c, bool condition) {
    c->y[0] ^= condition;
    return MOE4_OK;
}

moe4_status fault_from_a_size(const faulty_call *c) {
    return flip_if(c, c->call->dims[MOE4_DIM_TOKENS] >= 3 && c->call->layer->hidden >= 48);
}

moe4_status fault_error(const faulty_call *c) {
    return MOE4_FAIL(MOE4_ERROR_GPU, "an illegal address in call %d", c->number);
}
