/* moe4 variants: each variant's recipe and schedule. */
#include "common/tables/variants.h"

#include "cli/commands.h"
#include "cli/io/json.h"
#include "cli/support/options.h"
#include "cli/variants/peers.h"

static bool is_fp4_chain(const moe4_projection_recipe *recipe) {
    return recipe->input == MOE4_INPUT_NVFP4 && recipe->sum == MOE4_SUM_CHAIN;
}

static bool replaces_fp4_unit(const moe4_variant *variant) {
    return is_fp4_chain(&variant->recipe->gate_up) || is_fp4_chain(&variant->recipe->down);
}

static void print_projection(const moe4_projection_recipe *recipe) {
    moe4_rule_traits traits = moe4_traits_of(recipe);
    printf("  %-5s %-8s %-14s %s", traits.input_name, traits.sum_name, traits.scale_name,
           traits.round_name);
}

static void print_table(void) {
    printf("%-13s %-12s %-8s %-7s  %-34s  %s\n", "variant", "recipe", "schedule", "weights",
           "gate, up: input sum scale round", "down: input sum scale round");
    for (const moe4_variant *v = moe4_variants; v < moe4_variants + moe4_variant_count; v++) {
        printf("%-11s %c %-12s %-8s %-7s", v->name, replaces_fp4_unit(v) ? '*' : ' ',
               v->recipe->name, moe4_schedule_names[v->schedule],
               v->recipe->only_format ? v->recipe->only_format->name : "any");
        print_projection(&v->recipe->gate_up);
        print_projection(&v->recipe->down);
        putchar('\n');
    }
    printf("\n%s is the default. Variants with one recipe give the same bits.\n",
           moe4_variants[0].name);
    for (const moe4_variant *v = moe4_variants; v < moe4_variants + moe4_variant_count; v++) {
        if (v->alias)
            printf("%s is also called %s.\n", v->name, v->alias);
        if (v->fuses_quantizer)
            printf("%s gates and quantizes h in one kernel.\n", v->name);
    }
    puts("* A chain of bf16 tensor-core steps stands in for Blackwell's FP4 unit, whose own bits\n"
         "  the kernels named blackwell_* have.");
}

static json_t *projection_json(const moe4_projection_recipe *recipe) {
    moe4_rule_traits traits = moe4_traits_of(recipe);
    return json_pack("{ss ss ss ss}", "input", traits.input_name, "sum", traits.sum_name, "scale",
                     traits.scale_name, "round", traits.round_name);
}

static json_t *variant_json(const moe4_variant *variant) {
    const moe4_recipe *recipe = variant->recipe;
    json_t *formats = json_array();
    for (moe4_format format = 0; format < (moe4_format)MOE4_FORMAT_COUNT; format++)
        if (moe4_variant_takes_format(variant, format))
            formats = moe4_json_append(formats, json_string(moe4_formats[format].name));
    return json_pack("{ss s[s*] ss ss so so so sb sb sb}", "name", variant->name, "aliases",
                     variant->alias, "recipe", recipe->name, "schedule",
                     moe4_schedule_names[variant->schedule], "formats", formats, "gate_up",
                     projection_json(&recipe->gate_up), "down", projection_json(&recipe->down),
                     "uses_input_scales", moe4_variant_quantizes_inputs(variant), "fuses_quantizer",
                     variant->fuses_quantizer, "chain_replaces_fp4_unit",
                     replaces_fp4_unit(variant));
}

static moe4_status print_json(void) {
    json_t *variants = json_array();
    for (int row = 0; row < moe4_variant_count; row++)
        variants = moe4_json_append(variants, variant_json(&moe4_variants[row]));
    json_t *keys = json_pack("{ss so so}", "default", moe4_variants[0].name, "variants", variants,
                             "kernels", moe4_peers_json());
    return moe4_print_results(stdout, "variants", MOE4_FEW_DIGITS, keys);
}

int moe4_variants_command(int argc, char **argv) {
    bool json = false;
    const moe4_option options[] = {{"json", NULL, "print JSON instead of a table", .flag = &json}};
    const moe4_syntax syntax = {
        .name = "variants",
        .usage = "[OPTIONS]",
        .about = "Lists the names that --variant takes. A variant is a recipe, which fixes the\n"
                 "bits, and a schedule, which only orders the GPU's work.",
        .examples = "moe4 variants --json",
        MOE4_OPTIONS(options)};
    moe4_parsed parsed;
    if (!moe4_parse_options(&syntax, argc, argv, &parsed))
        return parsed.exit_code;
    if (json)
        return moe4_exit_code(print_json());
    print_table();
    moe4_print_peers();
    return MOE4_EXIT_OK;
}
