/* The layer that is timed, and what all its token counts share. */
#include "cli/bench/workload.h"

#include "cli/support/cli.h"
#include "common/core/bank.h"
#include "golden/accuracy.h"

static double stored_matrix_bytes(const moe4_bank *bank) {
    if (!bank)
        return 0;
    int64_t lists = moe4_formats[bank->format].is_affine ? 2 : 1; /* scales, and offsets */
    return (double)(bank->rows * moe4_bank_weight_row_bytes(bank) +
                    lists * moe4_bank_scale_rows(bank) * moe4_bank_scale_row_bytes(bank));
}

double moe4_stored_expert_bytes(const moe4_timed_layer *timed) {
    const moe4_layer_desc *desc = &timed->desc;
    return stored_matrix_bytes(desc->gate) + stored_matrix_bytes(desc->up) +
           stored_matrix_bytes(desc->down);
}

static double mean_token_bytes(const moe4_timed_layer *timed) {
    const moe4_case_spec *spec = &timed->spec;
    return moe4_stored_expert_bytes(timed) * spec->top_k * spec->experts / moe4_model_experts(spec);
}

/* Two are enough where one token's weights sweep the whole of L2. */
static int copies_needed(const moe4_timed_layer *timed) {
    return mean_token_bytes(timed) > 128e6 ? 2 : MOE4_BENCH_COPIES;
}

static moe4_status generate_inputs(const moe4_timed_layer *timed, moe4_op op, int64_t first_token,
                                   int64_t tokens, moe4_case *inputs) {
    moe4_case_spec spec = timed->spec;
    spec.op = op;
    spec.first_token = first_token;
    spec.tokens = tokens;
    return moe4_case_generate_inputs(&spec, &timed->desc, inputs);
}

moe4_case_spec moe4_sizes_of(const moe4_layer_desc *desc, int32_t top_k) {
    return (moe4_case_spec){.experts = desc->down->experts,
                            .first_expert = desc->first_expert,
                            .hidden = desc->down->rows,
                            .intermediate = desc->down->columns,
                            .top_k = top_k};
}

static void drop_block(moe4_layer_desc *desc) {
    desc->router = NULL;
    desc->shared = NULL;
    desc->shared_gate = desc->latent_in = desc->latent_out = NULL;
    desc->latent_in_norm = desc->expert_norm = desc->latent_out_norm = desc->output_norm = NULL;
}

static moe4_status create_copies(moe4_timed_layer *timed) {
    const double sweeps_l2 = 100e6;
    timed->copy_count = copies_needed(timed);
    MOE4_TRY(moe4_stage_weights(&timed->staged, timed->gpu, &timed->desc));
    for (int copy = 0; copy < timed->copy_count; copy++)
        MOE4_TRY(moe4_layer_create(timed->gpu, &timed->staged.desc, &timed->copies[copy]));
    if (!timed->gpu->is_gpu) /* the CPU reads the weights in place */
        return MOE4_OK;
    moe4_staged_weights_free(&timed->staged);
    if ((double)timed->copies[0]->device_bytes * timed->copy_count < sweeps_l2)
        moe4_note(
            "this layer is so small that L2 may serve its weights, and it may beat its floor");
    return MOE4_OK;
}

moe4_status moe4_timed_layer_open(moe4_timed_layer *timed, moe4_device *gpu,
                                  const moe4_layer_desc *desc, int32_t top_k, bool whole_block) {
    enum { NOISE_TOKENS = 1024 };
    timed->gpu = gpu;
    timed->desc = *desc;
    timed->spec = moe4_sizes_of(desc, top_k);
    if (!whole_block)
        drop_block(&timed->desc);
    MOE4_TRY(moe4_cpu_open(NULL, &timed->oracle.device));
    MOE4_TRY(generate_inputs(timed, whole_block ? MOE4_OP_BLOCK : MOE4_OP_FORWARD,
                             MOE4_BENCH_WITNESSES, NOISE_TOKENS, &timed->noise));
    MOE4_TRY(moe4_runner_load(&timed->oracle, &timed->noise));
    return create_copies(timed);
}

static void free_witnesses(moe4_witnesses *witnesses) {
    moe4_result_free(&witnesses->expected);
    moe4_case_free(&witnesses->inputs);
}

void moe4_timed_layer_close(moe4_timed_layer *timed) {
    for (int copy = 0; copy < timed->copy_count; copy++)
        moe4_layer_destroy(timed->copies[copy]);
    moe4_staged_weights_free(&timed->staged);
    free_witnesses(&timed->of_experts);
    free_witnesses(&timed->of_block);
    moe4_runner_release(&timed->oracle);
    moe4_case_free(&timed->noise);
    moe4_device_close(timed->oracle.device);
}

/* The experts' witnesses take the routes that the oracle's router gives the block's. */
static moe4_status route_witnesses(moe4_timed_layer *timed) {
    moe4_witnesses *block = &timed->of_block;
    moe4_case *experts = &timed->of_experts.inputs;
    MOE4_TRY(generate_inputs(timed, MOE4_OP_BLOCK, 0, MOE4_BENCH_WITNESSES, &block->inputs));
    MOE4_TRY(moe4_runner_run(&timed->oracle, &block->inputs, (moe4_run_options){.taps = true},
                             &block->expected));
    memcpy(experts->inputs[MOE4_LAYER_IDS], block->expected.outputs[MOE4_BLOCK_IDS],
           experts->operands[MOE4_LAYER_IDS].bytes);
    memcpy(experts->inputs[MOE4_LAYER_WEIGHTS], block->expected.outputs[MOE4_BLOCK_WEIGHTS],
           experts->operands[MOE4_LAYER_WEIGHTS].bytes);
    return MOE4_OK;
}

moe4_status moe4_timed_layer_set_routes(moe4_timed_layer *timed, moe4_bench_routes routes) {
    moe4_witnesses *experts = &timed->of_experts;
    free_witnesses(experts);
    free_witnesses(&timed->of_block);
    timed->routes = routes;
    MOE4_TRY(generate_inputs(timed, MOE4_OP_FORWARD, 0, MOE4_BENCH_WITNESSES, &experts->inputs));
    if (timed->desc.router)
        MOE4_TRY(route_witnesses(timed));
    else
        moe4_draw_bench_routes(&timed->spec, routes, 0, MOE4_BENCH_WITNESSES,
                               experts->inputs.inputs[MOE4_LAYER_IDS],
                               experts->inputs.inputs[MOE4_LAYER_WEIGHTS]);
    return moe4_runner_run(&timed->oracle, &experts->inputs, (moe4_run_options){0},
                           &experts->expected);
}

moe4_status moe4_timed_layer_error(moe4_timed_layer *timed, double *error) {
    enum { TOKENS = 4 };
    moe4_case inputs = {0};
    moe4_result result = {0};
    moe4_accuracy accuracy = {0};
    moe4_status status = generate_inputs(timed, MOE4_OP_FORWARD, 0, TOKENS, &inputs);
    if (status == MOE4_OK)
        status = moe4_runner_run(&timed->oracle, &inputs, (moe4_run_options){0}, &result);
    if (status == MOE4_OK)
        status = moe4_measure_accuracy(timed->oracle.layer, &inputs, &result, &accuracy);
    *error = accuracy.errors[MOE4_LAYER_Y];
    moe4_result_free(&result);
    moe4_case_free(&inputs);
    return status;
}

moe4_status moe4_timed_layer_read_time(moe4_timed_layer *timed, double bytes,
                                       double *microseconds) {
    double *sizes = timed->read_bytes, *times = timed->read_us;
    if (sizes[0] == 0) {
        sizes[0] = mean_token_bytes(timed);
        sizes[1] = moe4_stored_expert_bytes(timed) * timed->spec.experts;
        for (int i = 0; i < 2; i++)
            MOE4_TRY(moe4_gpu_time_read(timed->gpu, (size_t)sizes[i], &times[i]));
    }
    double slope = sizes[1] > sizes[0] ? (times[1] - times[0]) / (sizes[1] - sizes[0]) : 0;
    *microseconds = times[0] + slope * (bytes - sizes[0]);
    return MOE4_OK;
}
