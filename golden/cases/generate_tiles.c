/* Tiles for the tensor-core step, in classes that each stress one of its rules. */
#include "golden/cases/generators.h"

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

static uint32_t element_of(moe4_value_kind kind, element e) {
    int top = moe4_top_exponent(e.layout), exponent;
    switch (kind) {
    case MOE4_VALUES_SCALES:
        if (e.role == 'a' && e.layout.exponent_bits == MOE4_LAYOUT_BF16.exponent_bits)
            return moe4_coded_operand(e.choice % 16, moe4_draw_below(e.stream, 0x7f));
        break;
    case MOE4_VALUES_TIES: /* products fall on either side of the last bit that a step keeps */
        exponent = moe4_draw_between(e.stream, -14, -11);
        return e.zero | moe4_pack_number(e.layout, 1, e.role == 'c' || e.choice < 4 ? 0 : exponent);
    case MOE4_VALUES_CANCELLATION:
        return e.choice < 8 ? number(e, -14, -6) : e.zero | moe4_pack_number(e.layout, 1, 0);
    case MOE4_VALUES_SUBNORMAL_INPUTS:
        if (e.role == 'c')
            return e.choice < 16 ? e.zero : number(e, -20, 0);
        return e.role == 'a' ? number(e, -top - 6, -top + 2) : number(e, top - 9, top);
    case MOE4_VALUES_UNDERFLOW:
        if (e.choice < (e.role == 'c' ? 32 : 24))
            return e.zero;
        if (e.role == 'c')
            return number(e, -150, -120);
        return top < 64 ? number(e, -24, -14) : number(e, -82, -64);
    case MOE4_VALUES_OVERFLOW:
        return e.role == 'c' ? number(e, 120, 127) : number(e, 58, 64);
    case MOE4_VALUES_SPECIALS:
        if (e.choice == 0)
            return moe4_draw_special(e.stream, e.layout);
        return e.choice < 8 ? e.zero : number(e, -4, 4);
    case MOE4_VALUES_SIGNED_ZEROS:
        if (e.role == 'b')
            return moe4_draw_positive(e.stream, e.layout, -2, 2);
        return e.choice == 0 ? 0 : moe4_sign_bit(e.layout);
    case MOE4_VALUES_ANY_BITS:
        return moe4_draw_any_bits(e.stream, e.layout);
    case MOE4_VALUES_EVERY_GATE: /* any finite a, times a sparse b */
        if (e.role == 'a')
            return moe4_draw_finite(e.stream, e.layout);
        return e.role == 'b' && e.choice < 6 ? number(e, -1, 0) : e.zero;
    case MOE4_VALUES_WIDE:
        return number(e, -14, 14);
    case MOE4_VALUES_ZERO_TIMES_HUGE:
        if (e.role == 'c')
            return e.choice < 32 ? e.zero : number(e, -130, -20);
        if (e.role == 'a')
            return e.choice < 48 ? e.zero : number(e, -top, -top + 9);
        return e.choice < 8 ? number(e, top - 9, top) : number(e, -9, 0);
    case MOE4_VALUES_ORDINARY:
    case MOE4_VALUE_KIND_COUNT:
        break;
    }
    return e.role == 'c' ? number(e, -3, 4) : number(e, -4, 1);
}

enum { E4M3_ONE = 0x38, E4M3_LARGEST = 0x7e, E4M3_SIGN = 0x80 };

/* Any sign, and a magnitude between two codes. */
static uint32_t code(element e, int low, int high) {
    return e.zero | (uint32_t)moe4_draw_between(e.stream, low, high);
}

/* The same classes for a and b in E4M3, whose range is too small for the exponents above. */
static uint32_t e4m3_element_of(moe4_value_kind kind, element e) {
    switch (kind) {
    case MOE4_VALUES_TIES: /* from 2^-8 to 2^-5 */
        return e.zero | (e.choice < 4 ? E4M3_ONE : 2u << moe4_draw_below(e.stream, 4));
    case MOE4_VALUES_CANCELLATION:
        return e.choice < 8 ? code(e, 1, 0x0f) : e.zero | E4M3_ONE;
    case MOE4_VALUES_SUBNORMAL_INPUTS:
        return e.role == 'a' ? code(e, 1, 0x0f) : code(e, E4M3_ONE, E4M3_LARGEST);
    case MOE4_VALUES_UNDERFLOW: /* so that c often meets only zeros */
        return e.choice < 56 ? e.zero : code(e, 1, 7);
    case MOE4_VALUES_OVERFLOW:
        return code(e, 0x70, E4M3_LARGEST);
    case MOE4_VALUES_SPECIALS:
        if (e.choice == 0 && moe4_one_in(e.stream, 4))
            return e.zero | (E4M3_LARGEST + 1);
        return e.choice < 8 ? e.zero : code(e, 0x18, 0x5f);
    case MOE4_VALUES_SIGNED_ZEROS:
        if (e.role == 'b')
            return code(e, 0x28, 0x4f) % E4M3_SIGN;
        return e.choice == 0 ? 0 : E4M3_SIGN;
    case MOE4_VALUES_ANY_BITS:
        return code(e, 0, E4M3_LARGEST + 1);
    case MOE4_VALUES_EVERY_GATE:
        return e.role == 'a' || e.choice < 3 ? code(e, 0, E4M3_LARGEST) : e.zero;
    case MOE4_VALUES_SCALES: /* one sign, so that the sum outgrows its terms */
        return code(e, 0x60, E4M3_LARGEST) % E4M3_SIGN;
    case MOE4_VALUES_WIDE:
        return code(e, 0, E4M3_LARGEST);
    case MOE4_VALUES_ZERO_TIMES_HUGE:
        if (e.role == 'a')
            return e.choice < 48 ? e.zero : code(e, 1, 0x0f);
        return e.choice < 8 ? code(e, 0x70, E4M3_LARGEST) : code(e, 1, E4M3_ONE);
    case MOE4_VALUES_ORDINARY:
    case MOE4_VALUE_KIND_COUNT:
        break;
    }
    return code(e, 0x18, 0x47);
}

void moe4_generate_elements(moe4_value_kind kind, char role, moe4_dtype dtype, moe4_stream *stream,
                            size_t count, void *elements) {
    element e = {.stream = stream, .layout = moe4_float_layout_of(dtype), .role = role};
    for (size_t i = 0; i < count; i++) {
        e.choice = moe4_draw_below(stream, 64);
        e.zero = moe4_draw_zero(stream, e.layout);
        if (dtype == MOE4_F8_E4M3) {
            e.zero = e.zero ? E4M3_SIGN : 0;
            ((uint8_t *)elements)[i] = (uint8_t)e4m3_element_of(kind, e);
        } else {
            moe4_store_number(e.layout, elements, (int64_t)i, element_of(kind, e));
        }
    }
}
