/* An explanation for a terminal. */
#include "cli/explain/explanation.h"

enum { LABEL_WIDTH = 50 };

/* So that no NaN is printed with a sign. */
static double shown(double value) {
    return isnan(value) ? NAN : value;
}

static void print_routes(const moe4_explanation *explanation) {
    printf("\nroutes%s\n  %4s  %6s  %16s", explanation->has_router ? "" : ", as given", "slot",
           "expert", "weight");
    if (explanation->has_router)
        printf("  %16s  %16s", "exact", "logit");
    putchar('\n');
    for (int slot = 0; slot < explanation->top_k; slot++) {
        const moe4_explained_route *route = &explanation->routes[slot];
        printf("  %4d  %6" PRId32 "  %16.9g", slot, route->expert, shown(route->weight));
        if (explanation->has_router)
            printf("  %16.10g  %16.9g", shown(route->exact_weight), shown(route->logit));
        puts(route->is_skipped ? "  skipped: the layer does not hold it" : "");
    }
    if (explanation->runner_up.expert != MOE4_NO_INDEX)
        printf("  %4s  %6" PRId32 "  %34s  %16.9g\n", "-", explanation->runner_up.expert,
               "the highest logit not chosen", shown(explanation->runner_up.logit));
}

/* With how far the value is from the exact one, in its own ulps. */
static void print_row(const char *label, moe4_dtype dtype, uint32_t bits, double exact) {
    double value = (double)moe4_value_of_bits(dtype, bits);
    printf("  %-*s %16s %10s %17.10g", LABEL_WIDTH, label, moe4_format_value(dtype, bits).text,
           moe4_format_bits(dtype, bits).text, shown(exact));
    if (value == exact)
        printf(" %8s", "0");
    else if (isfinite(value) && isfinite(exact))
        printf(" %+8.3g", copysign(moe4_ulps_between(dtype, value, exact), value - exact));
    putchar('\n');
}

static void print_codes(const moe4_sum *sum, const moe4_sum_step *step, bool of_inputs) {
    const moe4_product *first = sum->products + step->taken.first_column;
    const moe4_format_row *format = &moe4_formats[sum->format];
    bool are_bytes = of_inputs ? sum->traits.has_segments : format->weight_bits > 4;
    printf(!of_inputs  ? "      weight codes "
           : are_bytes ? "\n      input codes  "
                       : "; input codes ");
    for (const moe4_product *product = first; product < first + step->taken.columns; product++) {
        unsigned code = (unsigned)(of_inputs ? product->input_code : product->weight_code);
        if (are_bytes)
            printf("%s%02x", product == first ? "" : " ", code);
        else
            printf("%x", code);
    }
    printf(", scale %.9g", shown(of_inputs ? first->input_scale : first->weight_scale));
    if (format->is_affine)
        printf(", offset %.9g", shown(first->weight_offset));
}

static void print_product(const moe4_sum *sum, int64_t column, const char *note) {
    const moe4_product *product = &sum->products[column];
    printf("      column %" PRId64 ": weight %.9g * input %.9g = %.10g", column,
           shown(product->weight), shown(product->input),
           shown((double)product->weight * product->input));
    if (product->exact_weight != product->weight && !isnan(product->weight))
        printf("; the weight is rounded from %.10g", product->exact_weight);
    if (product->input_code != MOE4_NO_INDEX)
        printf("; the input is quantized from %.9g", shown(product->source));
    puts(note);
}

static bool has_largest(const moe4_sum *sum, const moe4_sum_step *step) {
    return sum->largest >= step->taken.first_column &&
           sum->largest < step->taken.first_column + step->taken.columns;
}

static moe4_text label_of(const moe4_sum *sum, int64_t number) {
    moe4_rounding step = sum->steps[number].taken;
    int64_t segment = step.first_column / moe4_chain_columns(sum->promotion);
    moe4_text label = MOE4_TEXT("step %" PRId64 ": ", number);
    if (sum->traits.has_segments && step.columns == 0) {
        moe4_append(&label, "sum += chain %" PRId64 " * factor", segment);
        return label;
    }
    if (sum->rule == MOE4_SUM_WARPS && step.columns == 0) {
        moe4_append(&label, "%s",
                    step.lane == MOE4_MARLIN_TOTAL ? "sum += segment" : "segment += warp");
        return label;
    }
    if (sum->traits.has_segments)
        moe4_append(&label, "chain %" PRId64 " += ", segment);
    else if (sum->rule == MOE4_SUM_WARPS)
        moe4_append(&label, "warp %d += ", step.term);
    else if (step.lane != MOE4_NO_INDEX)
        moe4_append(&label, "lane %d += ", step.lane);
    if (step.columns == 0)
        moe4_append(&label, "lane %d", step.added_lane);
    else if (step.columns == 1)
        moe4_append(&label, "column %" PRId64, step.first_column);
    else
        moe4_append(&label, "columns %" PRId64 "-%" PRId64, step.first_column,
                    step.first_column + step.columns - 1);
    if (sum->rule == MOE4_SUM_SPLIT_CHAINS && step.columns)
        moe4_append(&label, ", term %d", step.term);
    return label;
}

static void print_factor(const moe4_sum *sum, const moe4_product *product) {
    printf("      factor = input scale %.9g", shown(product->input_scale));
    if (sum->row_scale == 0)
        printf(" * weight scale %.9g", shown(product->weight_scale));
    if (sum->promotion.order != MOE4_PROMOTE_BY_PRODUCT)
        printf("; the chain is first multiplied by the %s scale, in f32",
               sum->promotion.order == MOE4_PROMOTE_INPUT_FIRST ? "input" : "weight");
    putchar('\n');
}

static void print_step(const moe4_sum *sum, int64_t number, bool rounds_most, moe4_detail detail) {
    const moe4_sum_step *step = &sum->steps[number];
    moe4_text label = label_of(sum, number);
    moe4_append(&label, "%s", rounds_most ? " (rounds most)" : "");
    print_row(label.text, MOE4_F32, moe4_f32_bits(step->taken.value), step->exact);
    if (sum->traits.has_segments && step->taken.columns == 0)
        print_factor(sum, &sum->products[step->taken.first_column]);
    if (step->taken.columns && sum->products->weight_code != MOE4_NO_INDEX) {
        print_codes(sum, step, false);
        if (sum->products->input_code != MOE4_NO_INDEX)
            print_codes(sum, step, true);
        putchar('\n');
    }
    for (int64_t k = step->taken.first_column; k < step->taken.first_column + step->taken.columns;
         k++)
        if (detail == MOE4_ALL_PRODUCTS || k == sum->largest)
            print_product(sum, k, k == sum->largest ? " (the largest)" : "");
}

/* Returns the number of steps that it left out. */
static int64_t print_sum(const moe4_sum *sum, moe4_detail detail) {
    int64_t roughest = MOE4_NO_INDEX, hidden = 0;
    double most = 0;
    for (int64_t i = 0; i < sum->step_count; i++) {
        const moe4_rounding *taken = &sum->steps[i].taken;
        double factor = taken->columns ? sum->products[taken->first_column].factor : 1;
        if (fabs(sum->steps[i].rounding * factor) > most) {
            most = fabs(sum->steps[i].rounding * factor);
            roughest = i;
        }
    }
    bool in_gap = false;
    for (int64_t i = 0; i < sum->step_count; i++) {
        bool is_shown = detail != MOE4_SOME_STEPS || sum->step_count <= 4 || i == 0 ||
                        i == sum->step_count - 1 || i == roughest ||
                        has_largest(sum, &sum->steps[i]);
        if (is_shown)
            print_step(sum, i, i == roughest, detail);
        else if (!in_gap)
            puts("  ...");
        in_gap = !is_shown;
        hidden += !is_shown;
    }
    return hidden;
}

static const char *describe_rule(moe4_sum_rule rule) {
    switch (rule) {
    case MOE4_SUM_CHAIN:
        break;
    case MOE4_SUM_LANES_2:
        return "lanes of 2";
    case MOE4_SUM_LANES_16:
        return "lanes of 16";
    case MOE4_SUM_SPLIT_CHAINS:
        return "split chains";
    case MOE4_SUM_FP4_UNIT:
        return "a chain of FP4 steps";
    case MOE4_SUM_WARPS:
        return "warps' chains";
    case MOE4_SUM_PROMOTED:
        return "promoted chains";
    }
    return "a chain";
}

static void print_title(const moe4_part *part) {
    printf("\n%s", part->stage);
    if (part->slot != MOE4_NO_INDEX)
        printf(", slot %d (expert %d)", part->slot, part->expert);
    if (part->channel != MOE4_NO_INDEX)
        printf(", %s %" PRId64, strcmp(part->stage, "logits") ? "channel" : "expert",
               part->channel);
    if (part->sum.columns)
        printf(": %s over %" PRId64 " %s weights, in %" PRId64 " step%s",
               part->sum.promotion.order == MOE4_PROMOTE_NEVER ? "a chain"
                                                               : describe_rule(part->sum.rule),
               part->sum.columns, moe4_formats[part->sum.format].name, part->sum.step_count,
               moe4_plural(part->sum.step_count));
    double factor = moe4_formats[part->sum.format].alpha_factor;
    if (part->sum.columns && part->sum.traits.alpha_in_weights)
        printf("\n  a weight is code * (scale * global_scale)");
    else if (part->sum.row_scale != 0)
        printf("\n  a weight is code * scale / row_scale, and an input is its code");
    else if (part->sum.traits.has_segments)
        printf("\n  a weight and an input are their codes");
    else if (part->sum.marlin.repacking.drop)
        printf("\n  a weight is code * scale * 2^%d",
               -ilogb(factor) - part->sum.marlin.repacking.drop);
    else if (part->sum.columns && factor != 1)
        printf("\n  a weight is code * scale / %g", factor);
    if (part->sum.rule == MOE4_SUM_WARPS)
        printf("\n  the route is in row block %" PRId32
               "; %d CTAs take tiles of %d columns by %d rows",
               part->sum.row_block, part->sum.marlin.grid, part->sum.marlin.tile.columns,
               part->sum.marlin.tile.rows);
    if (part->is_requantized)
        printf("\n  the weights are those that the kernel's loader quantized again");
    if (part->sum.promotion.widens)
        printf("\n  each step is two of f16: the first two columns of each four, then the others");
    for (int i = 0; i < part->operand_count; i++)
        printf("%s%s = %.9g", i ? ", " : "\n  with ", part->operands[i].name,
               shown(part->operands[i].value));
    printf("\n  %-*s %16s %10s %17s %8s\n", LABEL_WIDTH, "", "value", "bits", "exact", "ulps");
}

void moe4_explanation_print(const moe4_explanation *explanation, moe4_detail detail) {
    int64_t hidden = 0;
    print_routes(explanation);
    for (int i = 0; i < explanation->part_count; i++) {
        const moe4_part *part = &explanation->parts[i];
        const moe4_operation *end = part->operations + part->operation_count;
        print_title(part);
        hidden += print_sum(&part->sum, detail);
        for (const moe4_operation *operation = part->operations; operation < end; operation++)
            print_row(operation->formula, operation->dtype, operation->bits, operation->exact);
        if (part->has_reference)
            print_row("beside the whole layer in float64", end[-1].dtype, end[-1].bits,
                      part->reference);
    }
    printf("\nEach part has the oracle's bits.");
    if (hidden)
        printf(" --steps shows the other %" PRId64 " steps, and --products every column.", hidden);
    putchar('\n');
}
