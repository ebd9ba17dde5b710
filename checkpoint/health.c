#include "checkpoint/health.h"

#include "checkpoint/codes.h"
#include "common/base/error.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

const char *const moe4_finding_names[MOE4_FINDING_KIND_COUNT] = {
    "missing", "wrong_shape", "unexpected", "not_finite", "zero_scale", "uncalibrated"};

/* Where the findings go, and what they are about. */
typedef struct subject {
    moe4_findings *findings;
    moe4_finding about; /* its tensor is borrowed */
    const moe4_tensor *tensor;
} subject;

/* The finding's message is the thread's last error, so that the loader's own words serve. */
static moe4_status add(const subject *s, moe4_finding_kind kind, int64_t count) {
    moe4_findings *all = s->findings;
    if (all->count == all->capacity) {
        moe4_finding *items = realloc(all->items, (2 * all->count + 8) * sizeof *items);
        if (!items)
            return MOE4_FAIL(MOE4_ERROR_MEMORY, "no memory for the findings");
        *all = (moe4_findings){items, all->count, 2 * all->count + 8, all->texts};
    }
    moe4_finding *finding = &all->items[all->count++];
    *finding = s->about;
    finding->kind = kind;
    finding->count = count;
    finding->tensor = moe4_arena_copy(&all->texts, s->about.tensor, strlen(s->about.tensor) + 1);
    finding->message =
        moe4_arena_copy(&all->texts, moe4_last_error(), strlen(moe4_last_error()) + 1);
    return all->texts.failed ? MOE4_ERROR_MEMORY : MOE4_OK;
}

static moe4_status add_unreadable(const subject *s) {
    return add(s, s->tensor ? MOE4_FINDING_WRONG_SHAPE : MOE4_FINDING_MISSING, 1);
}

static bool has_suspect_row(moe4_view view) {
    for (int64_t row = 0; row < view.rows; row++)
        if (moe4_row_is_suspect(&view, row, false))
            return true;
    return false;
}

/* A group of zeros may have any scale, and some tools give it zero. */
static bool has_only_zero_codes(const moe4_matrix *matrix, int64_t block, int64_t group) {
    moe4_codes codes;
    if (moe4_view_codes(matrix, &codes) != MOE4_OK)
        return false;
    int64_t first = group * matrix->scale_columns, end = first + matrix->scale_columns;
    bool is_tall = matrix->scale_rows > 1;
    for (int64_t row = is_tall ? 0 : block; row < (is_tall ? matrix->rows : block + 1); row++)
        if (moe4_scale_row(matrix, row) == block)
            for (int64_t column = first; column < end && column < matrix->columns; column++)
                if (moe4_code_value(&codes, row, column) != 0)
                    return false;
    return true;
}

typedef struct tally {
    int64_t count, row, column; /* how many values are bad, and where the first is */
    float value;
} tally;

static void count_value(tally *t, int64_t row, int64_t column, float value) {
    if (t->count++ == 0)
        *t = (tally){1, row, column, value};
}

static moe4_status add_tally(const subject *s, moe4_finding_kind kind, const moe4_view *view,
                             tally t) {
    if (t.count == 0)
        return MOE4_OK;
    const char *fault = kind == MOE4_FINDING_ZERO_SCALE ? "zero" : isnan(t.value) ? "NaN" : "Inf";
    if (view->rows * view->columns == 1)
        moe4_set_error("%s: tensor '%s' is %s", s->tensor->file, s->tensor->name, fault);
    else
        moe4_set_error("%s: tensor '%s' has %s in row %" PRId64 ", column %" PRId64 " (%" PRId64
                       " of %" PRId64 " values are bad)",
                       s->tensor->file, s->tensor->name, fault, t.row, t.column, t.count,
                       view->rows * view->columns);
    return add(s, kind, t.count);
}

/* `matrix` is needed only for scales. */
static moe4_status check_values(const subject *s, const moe4_view *view, const moe4_matrix *matrix,
                                moe4_piece piece) {
    tally not_finite = {0}, zero = {0}, any_zero = {0};
    bool is_scale = piece == MOE4_PIECE_SCALES || piece == MOE4_PIECE_GLOBAL_SCALE;
    for (int64_t row = 0; row < view->rows; row++) {
        if (!moe4_row_is_suspect(view, row, is_scale))
            continue;
        for (int64_t column = 0; column < view->columns; column++) {
            float value = moe4_view_float(view, row, column);
            if (!isfinite(value))
                count_value(&not_finite, row, column, value);
            if (value != 0 || !is_scale)
                continue;
            count_value(&any_zero, row, column, value);
            if (piece == MOE4_PIECE_SCALES && !has_only_zero_codes(matrix, row, column))
                count_value(&zero, row, column, value);
        }
    }
    /* Nothing but zeros is a fault whatever the codes are: an unfinished download looks so. */
    if (any_zero.count == view->rows * view->columns)
        zero = any_zero;
    MOE4_TRY(add_tally(s, MOE4_FINDING_NOT_FINITE, view, not_finite));
    return add_tally(s, MOE4_FINDING_ZERO_SCALE, view, zero);
}

static moe4_status check_input_scale(const subject *s, const moe4_view *view,
                                     const moe4_matrix *matrix, bool calibrated) {
    if (!view->data) {
        if (!calibrated || !s->about.tensor[0])
            return MOE4_OK;
        moe4_set_error("%s: tensor '%s' is missing, though other experts are calibrated",
                       matrix->shards->folder, s->about.tensor);
        return add(s, MOE4_FINDING_UNCALIBRATED, 1);
    }
    float scale = moe4_view_float(view, 0, 0);
    if (scale > 0 && isfinite(scale))
        return MOE4_OK;
    moe4_set_error("%s: tensor '%s' is %g, which no calibration gives", s->tensor->file,
                   s->tensor->name, (double)scale);
    return add(s, MOE4_FINDING_UNCALIBRATED, 1);
}

static moe4_status check_divisor(const subject *s, const moe4_view *view) {
    float divisor = moe4_view_float(view, 0, 0);
    if (divisor == 0 || !isinf(1 / divisor))
        return MOE4_OK;
    moe4_set_error("%s: tensor '%s' is a divisor of %g, so the scale is not finite",
                   s->tensor->file, s->tensor->name, (double)divisor);
    return add(s, MOE4_FINDING_NOT_FINITE, 1);
}

static moe4_status check_piece(subject s, const moe4_matrix *matrix, moe4_piece piece,
                               bool calibrated) {
    const moe4_placement *place = &matrix->placement;
    s.tensor = matrix->tensors[piece];
    s.about.tensor = matrix->names[piece].text;
    s.about.role = moe4_role_names[matrix->role];
    s.about.expert = matrix->role <= MOE4_ROLE_DOWN ? matrix->expert : -1;
    moe4_view view;
    if (moe4_matrix_view(matrix, piece, &view) != MOE4_OK) {
        /* Once for a tensor that several matrices share. */
        if (place->part > 0 || (place->stack && matrix->expert > 0))
            return MOE4_OK;
        s.about.expert = place->stack ? -1 : s.about.expert;
        return add_unreadable(&s);
    }
    if (piece == MOE4_PIECE_INPUT_SCALE)
        return check_input_scale(&s, &view, matrix, calibrated);
    if (piece == MOE4_PIECE_ZERO_POINTS || piece == MOE4_PIECE_ORDER)
        return moe4_check_groups(matrix, piece) == MOE4_OK ? MOE4_OK
                                                           : add(&s, MOE4_FINDING_UNEXPECTED, 1);
    if (piece == MOE4_PIECE_GLOBAL_SCALE && matrix->layout->reciprocal)
        MOE4_TRY(check_divisor(&s, &view));
    /* Codes that are packed into integers have no NaN or Inf. */
    if (piece == MOE4_PIECE_WEIGHTS &&
        (!moe4_dtypes[view.dtype].not_finite || !has_suspect_row(moe4_view_as_stored(view))))
        return MOE4_OK;
    return check_values(&s, &view, matrix, piece);
}

static moe4_status check_vector(subject s, const moe4_vector *vector) {
    s.tensor = vector->tensor;
    s.about.tensor = vector->name.text;
    s.about.role = moe4_role_names[MOE4_ROLE_ROUTER];
    moe4_view view;
    if (moe4_vector_view(vector, &view) != MOE4_OK)
        return add_unreadable(&s);
    if (vector->ids_below)
        return moe4_read_table(vector, &view, NULL) == MOE4_OK
                   ? MOE4_OK
                   : add(&s, MOE4_FINDING_UNEXPECTED, 1);
    return check_values(&s, &view, NULL, MOE4_PIECE_BIAS);
}

/* A layer with no input scale at all is weight-only, which is no fault. */
static bool has_calibrated_experts(const moe4_listing *listing) {
    for (size_t i = 0; i < listing->count && listing->matrices[i].role <= MOE4_ROLE_DOWN; i++)
        if (listing->matrices[i].tensors[MOE4_PIECE_INPUT_SCALE])
            return true;
    return false;
}

/* The finding is put down to the router, whose settings most of them are. */
static moe4_status check_settings(subject s, const moe4_model_config *config,
                                  const moe4_matrix *router) {
    s.about.tensor = router->names[MOE4_PIECE_WEIGHTS].text;
    s.about.role = moe4_role_names[MOE4_ROLE_ROUTER];
    if (moe4_check_router_settings(config) == MOE4_OK && moe4_check_shared_width(config) == MOE4_OK)
        return MOE4_OK;
    return add(&s, MOE4_FINDING_WRONG_SHAPE, 1);
}

static moe4_status check_listing(subject s, const moe4_model_config *config,
                                 const moe4_listing *listing) {
    bool calibrated = has_calibrated_experts(listing);
    for (size_t i = 0; i < listing->count; i++) {
        const moe4_matrix *matrix = &listing->matrices[i];
        bool routed = matrix->role <= MOE4_ROLE_DOWN;
        for (moe4_piece piece = 0; piece < MOE4_PIECE_COUNT && (routed || listing->has_block);
             piece++)
            MOE4_TRY(check_piece(s, matrix, piece, routed && calibrated));
        if (matrix->role == MOE4_ROLE_ROUTER && listing->has_block)
            MOE4_TRY(check_settings(s, config, matrix));
    }
    for (int i = 0; i < MOE4_STORED_VECTORS && listing->has_block; i++)
        MOE4_TRY(check_vector(s, &listing->vectors[i]));
    for (size_t i = 0; i < listing->unread_count; i++) {
        s.about.tensor = listing->unread[i];
        (void)moe4_refuse_unread(config, listing->unread[i]);
        MOE4_TRY(add(&s, MOE4_FINDING_UNEXPECTED, 1));
    }
    return MOE4_OK;
}

moe4_status moe4_check_health(moe4_checkpoint *checkpoint, int32_t layer, moe4_findings *findings) {
    const moe4_model_config *config = moe4_checkpoint_config(checkpoint);
    moe4_tensor_name block = moe4_checkpoint_block_name(checkpoint, layer);
    subject s = {findings, .about = {.layer = layer, .expert = -1, .tensor = block.text}};
    moe4_listing listing;
    moe4_status status = moe4_checkpoint_list(checkpoint, layer, &listing);
    if (status == MOE4_OK)
        status = check_listing(s, &listing.config, &listing);
    else if (status == MOE4_ERROR_ARGUMENT && moe4_config_has_experts(config, layer))
        status = add(&s, MOE4_FINDING_MISSING, 1);
    moe4_listing_free(&listing);
    return status;
}

void moe4_findings_free(moe4_findings *findings) {
    moe4_arena_free(&findings->texts);
    free(findings->items);
    *findings = (moe4_findings){0};
}
