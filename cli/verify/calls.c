/* The layers and calls that `moe4 verify` goes through, whatever it checks on them. */
#include "cli/verify/verify.h"

static moe4_status verify_call(moe4_verifier *v, const moe4_case *c) {
    /* A kind of values such as signed_zeros may aim at nothing but zeros or NaN. */
    v->had_effect |= v->plan->spec.values != MOE4_VALUES_ORDINARY && c->dims[MOE4_DIM_TOKENS];
    return v->check(v, c);
}

static void release_runners(moe4_verifier *v) {
    moe4_runner_release(&v->oracle);
    for (int i = 0; i < v->subject_count; i++)
        moe4_runner_release(&v->subjects[i]);
}

static moe4_status load_layer(moe4_verifier *v, const moe4_case *layer) {
    MOE4_TRY(moe4_runner_load(&v->oracle, layer));
    for (int i = 0; i < v->subject_count; i++)
        MOE4_TRY(moe4_runner_load(&v->subjects[i], layer));
    const moe4_layer *built = v->oracle.layer;
    moe4_text variant = MOE4_TEXT("%s", built->variant->name);
    if (moe4_variant_has_e4m3_inputs(built->variant))
        moe4_append(&variant, ", input scaling %s+%s",
                    moe4_input_scaling_names[built->banks[MOE4_UP].input_scaling],
                    moe4_input_scaling_names[built->banks[MOE4_DOWN].input_scaling]);
    moe4_say(v->plan->text, "\n%s: %d experts, H %" PRId64 ", I %" PRId64 ", %s+%s, %s, %s%s",
             v->layer_name, built->experts, built->hidden, built->intermediate,
             moe4_formats[built->banks[MOE4_UP].format].name,
             moe4_formats[built->banks[MOE4_DOWN].format].name,
             moe4_activation_names[built->activation], variant.text,
             v->plan->input ? "" : MOE4_TEXT(", seed %" PRIu64, v->plan->spec.seed).text);
    return MOE4_OK;
}

static void show_progress(const moe4_verifier *v, double of_layer, int64_t tokens) {
    int32_t layers = v->plan->checkpoint ? v->plan->layer_count : 1;
    moe4_progress((v->layers_done + of_layer) / layers, "%" PRId64 " tokens", tokens);
}

/* For each count of tokens the routed experts, and the whole block if there is a router. */
static moe4_status verify_generated_calls(moe4_verifier *v, const moe4_layer_desc *desc) {
    const moe4_integer_list *tokens = &v->plan->tokens;
    int per_count = desc->router ? 2 : 1, calls = per_count * tokens->count;
    for (int call = 0; call < calls; call++) {
        moe4_case_spec spec = v->plan->spec;
        moe4_case c;
        spec.tokens = tokens->values[call / per_count];
        if (call % per_count) {
            spec.op = MOE4_OP_BLOCK;
            spec.top_k = desc->router->top_k;
        }
        show_progress(v, (double)call / calls, spec.tokens);
        MOE4_TRY(moe4_case_generate_inputs(&spec, desc, &c));
        moe4_status status = verify_call(v, &c);
        moe4_case_free(&c);
        MOE4_TRY(status);
    }
    return MOE4_OK;
}

static moe4_status verify_checkpoint_layer(moe4_verifier *v, int32_t number, moe4_case *layer) {
    const moe4_verify_plan *plan = v->plan;
    const moe4_variant *variant = moe4_spec_variant(&plan->spec);
    snprintf(v->layer_name, sizeof v->layer_name, "%s/layer%d", plan->name, number);
    if (plan->input) {
        MOE4_TRY(moe4_case_from_files(plan->checkpoint, number, variant, plan->input, layer));
        MOE4_TRY(load_layer(v, layer));
        MOE4_TRY(moe4_check_router_input(v->oracle.layer, layer));
        moe4_report_skipped_routes(v->report, plan->text, v->layer_name, layer);
        show_progress(v, 0, plan->input->tokens);
        return verify_call(v, layer);
    }
    *layer = (moe4_case){.op = MOE4_OP_FORWARD, .desc = {.size = sizeof layer->desc}};
    MOE4_TRY(moe4_checkpoint_layer(plan->checkpoint, number, &layer->desc));
    layer->desc.variant = variant->name;
    MOE4_TRY(load_layer(v, layer));
    if (moe4_checkpoint_require_router(plan->checkpoint, number) != MOE4_OK) {
        moe4_say(plan->text, "  Skipped: the whole block: %s", moe4_last_error());
        moe4_report_add(v->report, (moe4_check){MOE4_TEXT("%s/block", v->layer_name).text,
                                                MOE4_SKIPPED, .message = moe4_last_error()});
    }
    return verify_generated_calls(v, &layer->desc);
}

static moe4_status verify_layers(moe4_verifier *v, moe4_case *layer) {
    const moe4_verify_plan *plan = v->plan;
    if (!plan->checkpoint) {
        snprintf(v->layer_name, sizeof v->layer_name, "%s", plan->name);
        MOE4_TRY(moe4_case_generate(&plan->spec, layer));
        MOE4_TRY(load_layer(v, layer));
        return verify_generated_calls(v, &layer->desc);
    }
    for (; v->layers_done < plan->layer_count; v->layers_done++) {
        int32_t number = plan->layers[v->layers_done];
        MOE4_TRY(verify_checkpoint_layer(v, number, layer));
        release_runners(v);
        moe4_case_free(layer);
        moe4_checkpoint_release_layer(plan->checkpoint, number);
    }
    return MOE4_OK;
}

moe4_status moe4_verify_calls(moe4_verifier *v) {
    moe4_case layer = {0};
    moe4_status status = verify_layers(v, &layer);
    if (status == MOE4_OK && !v->had_effect && !v->report->counts[MOE4_FAILED])
        status = moe4_nothing_compared();
    release_runners(v);
    moe4_case_free(&layer);
    return status;
}
