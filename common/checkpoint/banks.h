/* Banks from a checkpoint's matrices. They point into its files wherever the storage allows. */
#ifndef MOE4_CHECKPOINT_BANKS_H
#define MOE4_CHECKPOINT_BANKS_H

#include "common/checkpoint/matrix.h"

/* Allocations that are freed together. NULL is an empty pool. */
typedef struct moe4_pool moe4_pool;
void moe4_pool_free(moe4_pool **pool);

/* Of `count` matrices in one role. A weight's scale that is not finite is refused by its tensor's
 * name. The bank borrows from the pool, the matrices and their tensors. */
moe4_status moe4_load_bank(const moe4_matrix *matrices, int32_t count, moe4_pool **pool,
                           moe4_bank *bank);

/* NULL if the family has no such vector. */
moe4_status moe4_load_vector(const moe4_vector *vector, moe4_pool **pool, const float **values);

#endif
