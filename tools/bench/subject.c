#include "tools/bench/subject.h"

#include "common/core/bank.h"
#include "golden/accuracy.h"
#include "tools/bench/shapes.h"

static double stored_matrix_bytes(const moe4_bank *bank) {
    int64_t lists = moe4_formats[bank->format].is_affine ? 2 : 1; /* scales, and offsets */
    return (double)(bank->rows *
                    (moe4_bank_weight_row_bytes(bank) + lists * moe4_bank_scale_row_bytes(bank)));
}

double moe4_stored_expert_bytes(const moe4_subject *subject) {
    const moe4_layer_desc *desc = &subject->weights.desc;
    return stored_matrix_bytes(desc->gate) + stored_matrix_bytes(desc->up) +
           stored_matrix_bytes(desc->down);
}

static double mean_token_bytes(const moe4_subject *subject) {
    const moe4_case_spec *spec = &subject->spec;
    return moe4_stored_expert_bytes(subject) * spec->top_k * spec->experts /
           moe4_model_experts(spec);
}

/* Two are enough where one token's weights sweep the whole of L2. */
static int copies_needed(const moe4_subject *subject) {
    return mean_token_bytes(subject) > 128e6 ? 2 : MOE4_BENCH_COPIES;
}

static moe4_status generate_inputs(const moe4_subject *subject, moe4_op op, int64_t first_token,
                                   int64_t tokens, moe4_case *inputs) {
    moe4_case_spec spec = subject->spec;
    spec.op = op;
    spec.first_token = first_token;
    spec.tokens = tokens;
    return moe4_case_generate_inputs(&spec, &subject->weights.desc, inputs);
}

moe4_status moe4_subject_open(moe4_subject *subject, moe4_device *gpu, const moe4_case_spec *spec) {
    enum { NOISE_TOKENS = 1024 };
    subject->gpu = gpu;
    subject->spec = *spec;
    MOE4_TRY(moe4_case_generate(spec, &subject->weights));
    MOE4_TRY(moe4_cpu_open(NULL, &subject->oracle.device));
    MOE4_TRY(moe4_runner_load(&subject->oracle, &subject->weights));
    subject->copy_count = copies_needed(subject);
    for (int copy = 0; copy < subject->copy_count; copy++)
        MOE4_TRY(moe4_layer_create(gpu, &subject->weights.desc, &subject->copies[copy]));
    return generate_inputs(subject, MOE4_OP_FORWARD, MOE4_BENCH_WITNESSES, NOISE_TOKENS,
                           &subject->noise);
}

static void free_witnesses(moe4_subject *subject) {
    moe4_result_free(&subject->expected);
    moe4_case_free(&subject->witnesses);
}

void moe4_subject_close(moe4_subject *subject) {
    for (int copy = 0; copy < subject->copy_count; copy++)
        moe4_layer_destroy(subject->copies[copy]);
    free_witnesses(subject);
    moe4_case_free(&subject->noise);
    moe4_runner_release(&subject->oracle);
    moe4_device_close(subject->oracle.device);
    moe4_case_free(&subject->weights);
}

moe4_status moe4_subject_set_routes(moe4_subject *subject, moe4_bench_routes routes) {
    moe4_case *witnesses = &subject->witnesses;
    free_witnesses(subject);
    subject->routes = routes;
    MOE4_TRY(generate_inputs(subject, subject->spec.op, 0, MOE4_BENCH_WITNESSES, witnesses));
    if (!moe4_subject_has_router(subject))
        moe4_draw_bench_routes(&subject->spec, routes, 0, MOE4_BENCH_WITNESSES,
                               witnesses->inputs[MOE4_LAYER_IDS],
                               witnesses->inputs[MOE4_LAYER_WEIGHTS]);
    return moe4_runner_run(&subject->oracle, witnesses, (moe4_run_options){0}, &subject->expected);
}

moe4_status moe4_subject_error(moe4_subject *subject, double *error) {
    enum { TOKENS = 4 };
    moe4_case inputs = {0};
    moe4_result result = {0};
    moe4_accuracy accuracy = {0};
    moe4_status status = generate_inputs(subject, MOE4_OP_FORWARD, 0, TOKENS, &inputs);
    if (status == MOE4_OK)
        status = moe4_runner_run(&subject->oracle, &inputs, (moe4_run_options){0}, &result);
    if (status == MOE4_OK)
        status = moe4_measure_accuracy(subject->oracle.layer, &inputs, &result, &accuracy);
    *error = accuracy.errors[MOE4_LAYER_Y];
    moe4_result_free(&result);
    moe4_case_free(&inputs);
    return status;
}

moe4_status moe4_subject_read_time(moe4_subject *subject, double bytes, double *microseconds) {
    double *sizes = subject->read_bytes, *times = subject->read_us;
    if (sizes[0] == 0) {
        sizes[0] = mean_token_bytes(subject);
        sizes[1] = moe4_stored_expert_bytes(subject) * subject->spec.experts;
        for (int i = 0; i < 2; i++)
            MOE4_TRY(moe4_gpu_time_read(subject->gpu, (size_t)sizes[i], &times[i]));
    }
    double slope = sizes[1] > sizes[0] ? (times[1] - times[0]) / (sizes[1] - sizes[0]) : 0;
    *microseconds = times[0] + slope * (bytes - sizes[0]);
    return MOE4_OK;
}
