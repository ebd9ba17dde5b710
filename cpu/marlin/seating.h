/* The orders in which atomics may leave the routes of each expert, as far as any sum can tell.
 *
 * An expert's row blocks that both products cut alike are one *bench*, with a seat for each route
 * that they hold. An order is then a seating of the routes, and every seating is an order. */
#ifndef MOE4_CPU_MARLIN_SEATING_H
#define MOE4_CPU_MARLIN_SEATING_H

#include "cpu/marlin/product.h"

typedef struct moe4_bench {
    int32_t row_block; /* any of its own */
    int32_t free_seats;
    int64_t last_search;
} moe4_bench;

/* What a route would give on one of its expert's benches. */
typedef struct moe4_seat_option {
    uint16_t outcome; /* the first of those benches on which it gives the same d */
    bool is_allowed;
} moe4_seat_option;

enum { MOE4_UNSEATED = -1 };

typedef struct moe4_seated_route {
    moe4_bench *benches; /* its expert's */
    int bench_count;     /* 0 if it is skipped */
    int bench;
    moe4_seat_option *options;
    struct moe4_seated_route *next; /* of its expert's, in a ring */
} moe4_seated_route;

/* One that is zeroed, or that a failure left, may be freed. */
typedef struct moe4_seating {
    int64_t route_count, searches;
    moe4_seated_route *routes;
    moe4_bench *benches;
    moe4_seat_option *options;
} moe4_seating;

/* Seats the routes as the batch has them, and allows every option. */
moe4_status moe4_seating_create(const moe4_layer *layer, const moe4_marlin_batch *batch,
                                const moe4_marlin_product *products, const int32_t *ids,
                                moe4_seating *seating);
void moe4_seating_free(moe4_seating *seating);

/* Gives as many routes as possible a seat that is allowed them. False if some are left without. */
bool moe4_seating_match(moe4_seating *seating);

/* Gives those any free seat, and sets the row block of each route that is not skipped. */
void moe4_seating_finish(moe4_seating *seating, int32_t *row_blocks);

#endif
