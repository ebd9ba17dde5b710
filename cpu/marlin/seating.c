#include "cpu/marlin/seating.h"

#include "common/base/error.h"
#include "cpu/batch.h"

#include <stdlib.h>

static bool are_cut_alike(const moe4_marlin_product *products, int32_t a, int32_t b) {
    for (const moe4_marlin_product *p = products; p < products + MOE4_MARLIN_PRODUCTS; p++)
        for (int64_t tile = 0; tile < p->rows / p->tile.rows; tile++)
            if (moe4_marlin_first_cut(p, a, tile) != moe4_marlin_first_cut(p, b, tile))
                return false;
    return true;
}

/* What each expert's routes share. */
typedef struct expert_seats {
    int bench_count;
    moe4_seated_route *last;
} expert_seats;

static int find_bench(const moe4_marlin_product *products, int32_t row_block, moe4_bench *benches,
                      int *count) {
    for (int bench = 0; bench < *count; bench++)
        if (are_cut_alike(products, benches[bench].row_block, row_block))
            return bench;
    benches[*count].row_block = row_block;
    return (*count)++;
}

static void join_ring(moe4_seated_route *route, expert_seats *expert) {
    route->next = route;
    if (expert->last) {
        route->next = expert->last->next;
        expert->last->next = route;
    }
    expert->last = route;
}

/* Returns the number of options. */
static size_t seat_routes(const moe4_layer *layer, const moe4_marlin_batch *batch,
                          const moe4_marlin_product *products, const int32_t *ids,
                          expert_seats *experts, moe4_seating *seating) {
    for (int64_t i = 0; i < batch->routes; i++) {
        if (!moe4_holds_id(layer->first_expert, layer->experts, ids[i]))
            continue;
        int32_t expert = ids[i] - layer->first_expert;
        moe4_seated_route *route = &seating->routes[i];
        route->benches = seating->benches + batch->starts[expert];
        route->bench =
            find_bench(products, batch->blocks[i], route->benches, &experts[expert].bench_count);
        join_ring(route, &experts[expert]);
    }
    size_t options = 0;
    for (int64_t i = 0; i < batch->routes; i++)
        if (seating->routes[i].benches) {
            seating->routes[i].bench_count = experts[ids[i] - layer->first_expert].bench_count;
            options += (size_t)seating->routes[i].bench_count;
        }
    return options;
}

moe4_status moe4_seating_create(const moe4_layer *layer, const moe4_marlin_batch *batch,
                                const moe4_marlin_product *products, const int32_t *ids,
                                moe4_seating *seating) {
    *seating = (moe4_seating){
        .route_count = batch->routes,
        .routes = calloc((size_t)batch->routes, sizeof *seating->routes),
        .benches = calloc((size_t)batch->starts[layer->experts] + 1, sizeof *seating->benches)};
    expert_seats *experts = calloc((size_t)layer->experts, sizeof *experts);
    if (seating->routes && seating->benches && experts)
        seating->options = calloc(seat_routes(layer, batch, products, ids, experts, seating) + 1,
                                  sizeof *seating->options);
    free(experts);
    if (!seating->routes || !seating->options)
        return MOE4_FAIL(MOE4_ERROR_MEMORY, "out of memory for the orders of Marlin's routes");
    moe4_seat_option *option = seating->options;
    for (int64_t i = 0; i < batch->routes; i++) {
        seating->routes[i].options = option;
        for (int bench = 0; bench < seating->routes[i].bench_count; bench++)
            *option++ = (moe4_seat_option){(uint16_t)bench, true};
    }
    return MOE4_OK;
}

void moe4_seating_free(moe4_seating *seating) {
    free(seating->routes);
    free(seating->benches);
    free(seating->options);
    *seating = (moe4_seating){0};
}

static bool take_free_seat(moe4_seated_route *route, bool must_be_allowed) {
    for (int bench = 0; bench < route->bench_count; bench++)
        if (route->benches[bench].free_seats &&
            (route->options[bench].is_allowed || !must_be_allowed)) {
            route->benches[bench].free_seats--;
            route->bench = bench;
            return true;
        }
    return false;
}

/* An augmenting path: the route takes a free seat, or that of one which can move on in its turn.
 * A search visits each bench once. */
// NOLINTNEXTLINE(misc-no-recursion)
static bool move(moe4_seated_route *route, int64_t search) {
    if (take_free_seat(route, true))
        return true;
    for (int bench = 0; bench < route->bench_count; bench++) {
        if (!route->options[bench].is_allowed || route->benches[bench].last_search == search)
            continue;
        route->benches[bench].last_search = search;
        for (moe4_seated_route *other = route->next; other != route; other = other->next)
            if (other->bench == bench && move(other, search)) {
                route->bench = bench;
                return true;
            }
    }
    return false;
}

bool moe4_seating_match(moe4_seating *seating) {
    moe4_seated_route *end = seating->routes + seating->route_count;
    for (moe4_seated_route *route = seating->routes; route < end; route++)
        if (route->bench_count && route->bench != MOE4_UNSEATED &&
            !route->options[route->bench].is_allowed) {
            route->benches[route->bench].free_seats++;
            route->bench = MOE4_UNSEATED;
        }
    bool all_are_seated = true;
    for (moe4_seated_route *route = seating->routes; route < end; route++)
        if (route->bench == MOE4_UNSEATED && !move(route, ++seating->searches))
            all_are_seated = false;
    return all_are_seated;
}

void moe4_seating_finish(moe4_seating *seating, int32_t *row_blocks) {
    for (int64_t i = 0; i < seating->route_count; i++) {
        moe4_seated_route *route = &seating->routes[i];
        if (route->bench == MOE4_UNSEATED)
            take_free_seat(route, false);
        if (route->bench_count)
            row_blocks[i] = route->benches[route->bench].row_block;
    }
}
