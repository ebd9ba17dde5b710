/* Tiles for the tensor-core step, in classes that each stress one of its rules. */
#include "golden/generators.h"

typedef struct element {
    moe4_stream *stream;
    moe4_float_layout layout;
    char role;       /* 'a', 'b' or 'c' */
    uint32_t choice; /* from 0 to 63 */
    uint32_t zero;   /* with a random sign */
} element;

static uint32_t number(element e, int low, int high) {
    return moe4_draw_number(e.stream, e.layout, low, high);
}

static uint32_t ordinary(element e) {
    return e.role == 'c' ? number(e, -3, 4) : number(e, -4, 1);
}

static uint32_t coded(element e) {
    if (e.role != 'a' || e.layout.exponent_bits != MOE4_LAYOUT_BF16.exponent_bits)
        return ordinary(e);
    return moe4_coded_operand(e.choice % 16, moe4_draw_below(e.stream, 0x7f));
}

/* Powers of two, whose products fall on either side of the last bit that a step keeps. */
static uint32_t powers_of_two(element e) {
    int exponent = moe4_draw_between(e.stream, -14, -11);
    return e.zero | moe4_pack_number(e.layout, 1, e.role == 'c' || e.choice < 4 ? 0 : exponent);
}

static uint32_t cancelling(element e) {
    return e.choice < 8 ? number(e, -14, -6) : e.zero | moe4_pack_number(e.layout, 1, 0);
}

static uint32_t subnormal_inputs(element e) {
    int top = moe4_top_exponent(e.layout);
    if (e.role == 'c')
        return e.choice < 16 ? e.zero : number(e, -20, 0);
    return e.role == 'a' ? number(e, -top - 6, -top + 2) : number(e, top - 9, top);
}

static uint32_t underflowing(element e) {
    if (e.role == 'c')
        return e.choice < 32 ? e.zero : number(e, -150, -120);
    if (e.choice < 24)
        return e.zero;
    return moe4_top_exponent(e.layout) < 64 ? number(e, -24, -14) : number(e, -82, -64);
}

static uint32_t overflowing(element e) {
    return e.role == 'c' ? number(e, 120, 127) : number(e, 58, 64);
}

static uint32_t special(element e) {
    if (e.choice == 0)
        return moe4_draw_special(e.stream, e.layout);
    return e.choice < 8 ? e.zero : number(e, -4, 4);
}

static uint32_t signed_zero(element e) {
    if (e.role == 'b')
        return moe4_draw_positive(e.stream, e.layout, -2, 2);
    return e.choice == 0 ? 0 : moe4_sign_bit(e.layout);
}

static uint32_t any_bits(element e) {
    return moe4_draw_any_bits(e.stream, e.layout);
}

static uint32_t any_times_sparse(element e) {
    if (e.role == 'a')
        return moe4_draw_finite(e.stream, e.layout);
    return e.role == 'b' && e.choice < 6 ? number(e, -1, 0) : e.zero;
}

static uint32_t wide(element e) {
    return number(e, -14, 14);
}

static uint32_t zero_times_huge(element e) {
    int top = moe4_top_exponent(e.layout);
    if (e.role == 'c')
        return e.choice < 32 ? e.zero : number(e, -130, -20);
    if (e.role == 'a')
        return e.choice < 48 ? e.zero : number(e, -top, -top + 9);
    return e.choice < 8 ? number(e, top - 9, top) : number(e, -9, 0);
}

static uint32_t (*const classes[MOE4_VALUE_KIND_COUNT])(element) = {
    [MOE4_VALUES_ORDINARY] = ordinary,
    [MOE4_VALUES_SCALES] = coded,
    [MOE4_VALUES_TIES] = powers_of_two,
    [MOE4_VALUES_CANCELLATION] = cancelling,
    [MOE4_VALUES_SUBNORMAL_INPUTS] = subnormal_inputs,
    [MOE4_VALUES_UNDERFLOW] = underflowing,
    [MOE4_VALUES_OVERFLOW] = overflowing,
    [MOE4_VALUES_SPECIALS] = special,
    [MOE4_VALUES_SIGNED_ZEROS] = signed_zero,
    [MOE4_VALUES_ANY_BITS] = any_bits,
    [MOE4_VALUES_EVERY_GATE] = any_times_sparse,
    [MOE4_VALUES_WIDE] = wide,
    [MOE4_VALUES_ZERO_TIMES_HUGE] = zero_times_huge,
};

void moe4_generate_elements(moe4_value_kind kind, char role, moe4_dtype dtype, moe4_stream *stream,
                            size_t count, void *elements) {
    element e = {.stream = stream, .layout = moe4_layout_of(dtype), .role = role};
    for (size_t i = 0; i < count; i++) {
        e.choice = moe4_draw_below(stream, 64);
        e.zero = moe4_draw_zero(stream, e.layout);
        moe4_store_number(e.layout, elements, i, classes[kind](e));
    }
}
