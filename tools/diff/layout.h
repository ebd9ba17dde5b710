/* What a tensor's axes mean. A stage of a layer is known by its name, whoever wrote the file. */
#ifndef MOE4_DIFF_LAYOUT_H
#define MOE4_DIFF_LAYOUT_H

#include "common/checkpoint/safetensors.h"

/* A stage's place in the order of computing. Every other name comes after all of them. */
int moe4_stage_order(const char *name);
bool moe4_is_stage(const char *name);

/* Any tensor as [rows, slots, columns]. Only a stage that each route has gets more than one slot.
 */
typedef struct moe4_layout {
    int64_t rows, slots, columns;
    const char *row_name, *column_name; /* "token" and "channel"; of other tensors "row"... */
    bool has_slots;
    bool has_columns; /* false where a token or a route has one value */
    int64_t top_k;    /* of `ids`; 0 where the routes are unknown, or do not affect the stage */
    int32_t experts;  /* the highest id, plus one */
    const moe4_tensor *ids;
} moe4_layout;

/* `ids` may be NULL, and is ignored unless it fits the tensor. */
moe4_layout moe4_layout_of(const char *name, const moe4_tensor *tensor, const moe4_tensor *ids);

/* Of route token * top_k + slot; -1 if no layer can have that id. */
int32_t moe4_layout_expert(const moe4_layout *layout, int64_t route);

/* The routes that reach a line, which is row * slots + slot: its own, or all of its token's. */
static inline int64_t moe4_routes_of_a_line(const moe4_layout *layout) {
    return layout->top_k / layout->slots;
}

typedef struct moe4_place_text {
    char text[128];
} moe4_place_text;

/* "token 3, slot 1 (expert 7), channel 20" */
moe4_place_text moe4_layout_place(const moe4_layout *layout, int64_t index);

#endif
