/* Positions in the tensors of the dense operators' calls. */
#ifndef MOE4_OPERATORS_DENSE_H
#define MOE4_OPERATORS_DENSE_H

enum {
    MOE4_BUCKETS_IDS,
    MOE4_BUCKETS_COUNTS,
    MOE4_BUCKETS_OFFSETS,
    MOE4_BUCKETS_ORDER,
    MOE4_BUCKETS_POSITIONS,
    MOE4_BUCKETS_INDICES
};

enum {
    MOE4_PERMUTE_X,
    MOE4_PERMUTE_IDS,
    MOE4_PERMUTE_OFFSETS,
    MOE4_PERMUTE_SORT_INDICES,
    MOE4_PERMUTE_ROWS
};

/* The map is absent in weighted_reduce, positions in bucketed_reduce, sort indices in unpermute. */
enum { MOE4_REDUCE_ROWS, MOE4_REDUCE_MAP, MOE4_REDUCE_WEIGHTS, MOE4_REDUCE_Y };

/* The rows are the call's tokens, `in` its hidden size and `out` its intermediate size. */
enum { MOE4_GEMM_X, MOE4_GEMM_W, MOE4_GEMM_OFFSETS, MOE4_GEMM_Y };

#endif
