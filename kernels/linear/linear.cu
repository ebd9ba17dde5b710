/* A block's dense bf16 matrices, several in one launch. A router has few rows, and its logits are
 * long chains that nothing can shorten. So CTAs are as small as fills the GPU, down to one tile by
 * 8 tokens, and fill their pipelines with weights before x exists.
 *
 * The smallest also route. The CTAs of a cluster send their logits through distributed shared
 * memory to the first, which has a warp for each token. */
#include "kernels/linear/linear_pipeline.cuh"
#include "kernels/router/top_k.cuh"

namespace linear {
namespace {

/* The first leaves room on its SM for a stream kernel's CTA. */
using Smallest = Pipeline<1, 1, 4, 7>;
using Small = Pipeline<2, 1, 4, 8>;
using Large = Pipeline<2, 2, 2, 8>;
using Largest = Pipeline<2, 4, 1, 8>;

constexpr int PRODUCERS = 2;
/* With more, the CTAs of top-k would crowd onto the few SMs that this kernel leaves free. */
constexpr int EARLY_LAUNCH_TOKENS = 64;

struct Router {
    static constexpr int TOKENS = Smallest::TOKENS, EXPERTS = MOE4_LINEAR_ROUTED_EXPERTS;

    Mbarrier has_logits;
    float logits[TOKENS][EXPERTS];
    alignas(16) uint32_t keys[TOKENS][EXPERTS];
    uint32_t group_keys[TOKENS][EXPERTS / 2];

    /* The cluster must synchronize between `has_logits.init(1)` and this, or any CTA's sending. */
    MOE4_DEVICE void route(const moe4_routing &routing, const Job &job, int tiles, int token) {
        if (token == 0 && elect_one())
            has_logits.arrive_expect_tx(job.tokens * tiles * MOE4_TILE_ROWS * sizeof(float));
        has_logits.wait_for_cluster(0);
        routing::Token<true>{routing, logits[token], keys[token], group_keys[token]}.route(
            job.first_token + token);
    }
};

template <class Pipeline>
struct SharedStorage {
    static constexpr int ROUTING_WARPS = 0, REGISTERS = 192;
    Pipeline pipeline;
};

template <>
struct SharedStorage<Smallest> {
    static constexpr int ROUTING_WARPS = Router::TOKENS, REGISTERS = 72;
    Smallest pipeline;
    Router router;
};

template <class Pipeline>
constexpr int THREADS = 32 *
                        (Pipeline::CONSUMERS + PRODUCERS + SharedStorage<Pipeline>::ROUTING_WARPS);

/* In place of a list of routes. */
struct Tokens {
    int first;

    MOE4_DEVICE int operator[](int row) const {
        return first + row;
    }
};

template <class Pipeline>
__global__ void __maxnreg__(SharedStorage<Pipeline>::REGISTERS)
    linear_gemms(const __grid_constant__ moe4_linear_params params) {
    constexpr bool CAN_ROUTE = SharedStorage<Pipeline>::ROUTING_WARPS > 0;
    extern __shared__ __align__(128) uint8_t linear_memory[];
    auto &smem = *reinterpret_cast<SharedStorage<Pipeline> *>(linear_memory);
    int chunk = blockIdx.x / params.chunk_ctas, cta = blockIdx.x % params.chunk_ctas;
    if (params.tokens <= EARLY_LAUNCH_TOKENS)
        pdl_launch_dependents();
    if (cta >= params.ends[MOE4_LINEAR_GEMMS - 1])
        return;
    int which = (cta >= params.ends[0]) + (cta >= params.ends[1]);
    int first_token = chunk * Pipeline::TOKENS;
    Job job = {params.gemms[which],
               (cta - (which ? params.ends[which - 1] : 0)) * Pipeline::TILES,
               first_token,
               min(params.tokens - first_token, Pipeline::TOKENS),
               chunk,
               static_cast<int>(gridDim.x) / params.chunk_ctas};
    bool routes = CAN_ROUTE && which == 0 && params.routing.ids;
    smem.pipeline.init();
    if constexpr (CAN_ROUTE)
        if (routes && cta == 0 && threadIdx.x == 32)
            smem.router.has_logits.init(1);
    if (routes)
        cluster_sync();
    else
        __syncthreads();

    int warp = uniform(threadIdx.x / 32) - Pipeline::CONSUMERS;
    if (warp < 0) {
        smem.pipeline.consume(
            job, [&](int tile, int token, const TileScaling &scaling,
                     float(&acc)[4]) __attribute__((always_inline)) {
                if constexpr (CAN_ROUTE)
                    if (routes)
                        for_each_scaled_acc(job.tokens, tile, scaling, acc,
                                            [&](int row, int expert, float logit) {
                                                send_to_first_cta(&smem.router.logits[row][expert],
                                                                  logit, smem.router.has_logits);
                                            });
                store_fragment<CalledPair>(job.gemm, Tokens{job.first_token + token},
                                           job.tokens - token, tile, scaling, acc);
            });
    } else if (warp == 0) {
        smem.pipeline.produce_weights(job);
    } else if (warp == 1) {
        smem.pipeline.produce_inputs(job);
    } else if constexpr (CAN_ROUTE) {
        if (routes && cta == 0 && warp - PRODUCERS < job.tokens)
            smem.router.route(params.routing, job, params.ends[0], warp - PRODUCERS);
    }
}

static_assert(sizeof(SharedStorage<Smallest>) <= 108 << 10);

} // namespace
} // namespace linear

#define LINEAR_KERNEL(name, Pipeline)                                                              \
    {                                                                                              \
        name, (const void *)linear::linear_gemms<Pipeline>, linear::THREADS<Pipeline>,             \
            sizeof(linear::SharedStorage<Pipeline>), Pipeline::TOKENS,                             \
            Pipeline::TILES *MOE4_TILE_ROWS                                                        \
    }

const moe4_kernel moe4_linear_kernels[] = {
    LINEAR_KERNEL("linear_8", linear::Smallest), LINEAR_KERNEL("linear_16", linear::Small),
    LINEAR_KERNEL("linear_32", linear::Large), LINEAR_KERNEL("linear_64", linear::Largest)};
