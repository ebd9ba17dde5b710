#include "tools/bench/workload.h"

#include "common/core/bank.h"
#include "golden/accuracy.h"

moe4_status moe4_bench_layers_open(moe4_bench_layers *layers, moe4_device *gpu,
                                   const moe4_case_spec *spec) {
    layers->gpu = gpu;
    layers->spec = *spec;
    MOE4_TRY(moe4_case_generate(spec, &layers->weights));
    MOE4_TRY(moe4_cpu_open(NULL, &layers->oracle.device));
    MOE4_TRY(moe4_runner_load(&layers->oracle, &layers->weights));
    for (int copy = 0; copy < MOE4_BENCH_COPIES; copy++)
        MOE4_TRY(moe4_layer_create(gpu, &layers->weights.desc, &layers->copies[copy]));
    return MOE4_OK;
}

void moe4_bench_layers_close(moe4_bench_layers *layers) {
    for (int copy = 0; copy < MOE4_BENCH_COPIES; copy++)
        moe4_layer_destroy(layers->copies[copy]);
    moe4_runner_release(&layers->oracle);
    moe4_device_close(layers->oracle.device);
    moe4_case_free(&layers->weights);
}

static size_t stored_matrix_bytes(const moe4_bank *bank) {
    int64_t lists = moe4_formats[bank->format].is_affine ? 2 : 1; /* scales, and offsets */
    return (size_t)(bank->rows *
                    (moe4_bank_weight_row_bytes(bank) + lists * moe4_bank_scale_row_bytes(bank)));
}

size_t moe4_stored_expert_bytes(const moe4_bench_layers *layers) {
    const moe4_layer_desc *desc = &layers->weights.desc;
    return stored_matrix_bytes(desc->gate) + stored_matrix_bytes(desc->up) +
           stored_matrix_bytes(desc->down);
}

moe4_status moe4_bench_error(moe4_bench_layers *layers, double *error) {
    enum { TOKENS = 4 };
    moe4_case_spec spec = layers->spec;
    spec.tokens = TOKENS;
    moe4_case inputs = {0};
    moe4_result result = {0};
    moe4_accuracy accuracy = {0};
    moe4_status status = moe4_case_generate_inputs(&spec, &layers->weights.desc, &inputs);
    if (status == MOE4_OK)
        status = moe4_runner_run(&layers->oracle, &inputs, (moe4_run_options){0}, &result);
    if (status == MOE4_OK)
        status = moe4_measure_accuracy(layers->oracle.layer, &inputs, &result, &accuracy);
    *error = accuracy.errors[MOE4_LAYER_Y];
    moe4_result_free(&result);
    moe4_case_free(&inputs);
    return status;
}

/* Short calls need many to a graph, or its launch would show in their time. */
static int64_t calls_in_graph(int64_t tokens) {
    int64_t turns = tokens <= 4 ? 16 : tokens <= 64 ? 4 : tokens <= 1024 ? 2 : 1;
    return turns * MOE4_BENCH_COPIES;
}

static double mean_experts_touched(const moe4_workload *work, const int32_t *ids) {
    int64_t routes = work->tokens * work->layers->spec.top_k, touched = 0;
    for (int64_t call = 0; call < work->calls; call++) {
        bool seen[MOE4_MAX_EXPERTS] = {0};
        for (int64_t route = call * routes; route < (call + 1) * routes; route++) {
            touched += !seen[ids[route]];
            seen[ids[route]] = true;
        }
    }
    return (double)touched / (double)work->calls;
}

static moe4_status predict(moe4_workload *work, moe4_runner *oracle, const moe4_case *inputs) {
    moe4_case sample = {0};
    work->checked_count =
        moe4_sample_tokens(work->calls * work->tokens, MOE4_BENCH_CHECKED_TOKENS, work->checked);
    moe4_status status = moe4_case_select(inputs, work->checked, work->checked_count, &sample);
    if (status == MOE4_OK)
        status = moe4_runner_run(oracle, &sample, (moe4_run_options){0}, &work->expected);
    moe4_case_free(&sample);
    return status;
}

static moe4_status upload(moe4_workload *work, const moe4_case *inputs) {
    moe4_device *gpu = work->layers->gpu;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++) {
        const moe4_resolved_operand *operand = &inputs->operands[i];
        work->token_bytes[i] = operand->token_bytes;
        if (!operand->is_optional)
            MOE4_TRY(moe4_device_alloc(gpu, operand->bytes, &work->tensors[i]));
        if (!operand->is_optional && operand->role == MOE4_ROLE_INPUT)
            MOE4_TRY(moe4_device_upload(gpu, work->tensors[i], inputs->inputs[i], operand->bytes));
    }
    MOE4_TRY(moe4_layer_workspace_size(work->layers->copies[0], work->tokens,
                                       work->layers->spec.top_k, &work->workspace_bytes));
    return moe4_device_alloc(gpu, work->workspace_bytes, &work->workspace);
}

moe4_status moe4_workload_open(moe4_workload *work, moe4_bench_layers *layers, int64_t tokens) {
    work->layers = layers;
    work->tokens = tokens;
    work->calls = calls_in_graph(tokens);
    moe4_case_spec spec = layers->spec;
    spec.tokens = work->calls * tokens;
    moe4_case inputs = {0};
    moe4_status status = moe4_case_generate_inputs(&spec, &layers->weights.desc, &inputs);
    if (status == MOE4_OK) {
        work->touched_bytes = mean_experts_touched(work, inputs.inputs[MOE4_LAYER_IDS]) *
                              (double)moe4_stored_expert_bytes(layers);
        status = predict(work, &layers->oracle, &inputs);
    }
    if (status == MOE4_OK)
        status = upload(work, &inputs);
    moe4_case_free(&inputs);
    return status;
}

void moe4_workload_close(moe4_workload *work) {
    if (!work->layers)
        return;
    for (int i = 0; i < MOE4_MAX_OPERANDS; i++)
        moe4_device_free(work->layers->gpu, work->tensors[i]);
    moe4_device_free(work->layers->gpu, work->workspace);
    moe4_result_free(&work->expected);
}

/* Where a token's part of a tensor starts. */
static void *token_at(const moe4_workload *work, int tensor, int64_t token) {
    return (uint8_t *)work->tensors[tensor] + (size_t)token * work->token_bytes[tensor];
}

typedef struct graph_calls {
    const moe4_workload *work;
    moe4_schedule schedule;
} graph_calls;

static moe4_status enqueue_calls(void *context, void *stream) {
    const graph_calls *calls = context;
    const moe4_workload *work = calls->work;
    for (int64_t call = 0; call < work->calls; call++) {
        moe4_forward_args args = {
            .size = sizeof args,
            .tokens = work->tokens,
            .top_k = work->layers->spec.top_k,
            .schedule = calls->schedule,
            .x = token_at(work, MOE4_LAYER_X, call * work->tokens),
            .ids = token_at(work, MOE4_LAYER_IDS, call * work->tokens),
            .weights = token_at(work, MOE4_LAYER_WEIGHTS, call * work->tokens),
            .y = token_at(work, MOE4_LAYER_Y, call * work->tokens),
            .workspace = work->workspace,
            .workspace_bytes = work->workspace_bytes,
            .stream = stream,
        };
        MOE4_TRY(moe4_layer_forward(work->layers->copies[call % MOE4_BENCH_COPIES], &args));
    }
    return MOE4_OK;
}

static moe4_status check_outputs(const moe4_workload *work, moe4_timing *timing) {
    size_t hidden = (size_t)work->layers->spec.hidden;
    const uint16_t *expected = work->expected.outputs[MOE4_LAYER_Y];
    for (int64_t i = 0; i < work->checked_count; i++, expected += hidden)
        MOE4_TRY(moe4_check_timed_values(work->layers->gpu,
                                         token_at(work, MOE4_LAYER_Y, work->checked[i]), expected,
                                         hidden, sizeof *expected, timing));
    return MOE4_OK;
}

moe4_status moe4_workload_time(const moe4_workload *work, moe4_schedule schedule,
                               moe4_timing *timing) {
    const uint8_t poison = 0xff;
    moe4_device *gpu = work->layers->gpu;
    size_t y_bytes =
        (size_t)(work->calls * work->tokens * work->layers->spec.hidden) * sizeof(uint16_t);
    graph_calls calls = {work, schedule};
    *timing = (moe4_timing){0};
    MOE4_TRY(moe4_device_fill(gpu, work->tensors[MOE4_LAYER_Y], poison, y_bytes));
    MOE4_TRY(moe4_device_fill(gpu, work->workspace, poison, work->workspace_bytes));
    MOE4_TRY(moe4_time_calls(gpu, enqueue_calls, &calls, work->calls, timing));
    return check_outputs(work, timing);
}
