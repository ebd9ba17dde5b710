/* The PTX instructions that the kernels use, one small wrapper each. wgmma is in wgmma.cuh. Only
 * Hopper's kernels may use mbarriers, TMA, clusters and stmatrix. */
#pragma once

#include <cstdint>

#define MOE4_DEVICE __device__ __forceinline__

constexpr uint32_t ALL_LANES = 0xffffffffu;

MOE4_DEVICE uint32_t smem_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* Tells the compiler that all lanes agree, so that it can keep the value in a uniform register. */
MOE4_DEVICE int uniform(int value) {
    return __shfl_sync(ALL_LANES, value, 0);
}

/* Gives 0, since CTAs have one dimension, but the compiler cannot know that. */
MOE4_DEVICE uint32_t unknown_zero() {
    return threadIdx.y;
}

/* threadIdx.x for rare code: what is worked out from it is not hoisted, and holds no register. */
MOE4_DEVICE uint32_t unhoisted_thread() {
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

/* True in one lane of a whole warp. Told so, the compiler puts no loop round a TMA instruction. */
MOE4_DEVICE bool elect_one() {
    uint32_t elected;
    asm volatile("{\n"
                 ".reg .pred leader;\n"
                 "elect.sync _|leader, 0xffffffff;\n"
                 "selp.u32 %0, 1, 0, leader;\n"
                 "}"
                 : "=r"(elected));
    return elected;
}

MOE4_DEVICE void cluster_sync() {
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

/* ---- Programmatic dependent launch (PDL), which portable kernels do without ---- */

/* The grid dependency wait: returns once the previous kernel has ended and its writes are
 * visible. */
MOE4_DEVICE void pdl_wait() {
#ifndef MOE4_PORTABLE
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Lets the next kernel in the stream start, once every CTA has called this or ended. */
MOE4_DEVICE void pdl_launch_dependents() {
#ifndef MOE4_PORTABLE
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

MOE4_DEVICE void pdl_wait_and_launch_dependents() {
    pdl_wait();
    pdl_launch_dependents();
}

/* ---- mbarriers ---- */

#define MOE4_WAIT_FOR_PHASE(scope, pause)                                                          \
    asm volatile("{\n"                                                                             \
                 ".reg .pred done;\n"                                                              \
                 "AGAIN: mbarrier.try_wait.parity" scope                                           \
                 ".shared::cta.b64 done, [%0], %1;\n" pause "@!done bra AGAIN;\n"                  \
                 "}" ::"r"(smem_address(this)),                                                    \
                 "r"(phase)                                                                        \
                 : "memory")

struct Mbarrier {
    uint64_t state;

    MOE4_DEVICE void init(uint32_t arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(smem_address(this)),
                     "r"(arrivals)
                     : "memory");
    }

    MOE4_DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(smem_address(this))
                     : "memory");
    }

    /* One arrival for the whole warp. It has no branch, which would serialize wgmma around it. */
    MOE4_DEVICE void arrive_warp() {
        __syncwarp();
        asm volatile("{\n"
                     ".reg .pred leader;\n"
                     "setp.ne.u32 leader, %1, 0;\n"
                     "@leader mbarrier.arrive.shared::cta.b64 _, [%0];\n"
                     "}" ::"r"(smem_address(this)),
                     "r"(static_cast<uint32_t>(threadIdx.x % 32 == 0))
                     : "memory");
    }

    /* Arrives, and makes the phase wait for `bytes` from TMA too. */
    MOE4_DEVICE void arrive_expect_tx(uint32_t bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(smem_address(this)),
            "r"(bytes)
            : "memory");
    }

    /* Arrives when this thread's cp_async_16 calls so far have landed. */
    MOE4_DEVICE void cp_async_arrive_noinc() {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(smem_address(this))
            : "memory");
    }

    /* Makes the phase wait for this thread's cp_async_16 calls so far too. */
    MOE4_DEVICE void cp_async_arrive() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(smem_address(this))
                     : "memory");
    }

    /* On a new mbarrier, a wait for phase 1 returns at once. */
    MOE4_DEVICE void wait(uint32_t phase) {
        MOE4_WAIT_FOR_PHASE("", "");
    }

    /* Sleeps between tries, for long waits: a warp that spins takes issue slots from the rest. */
    MOE4_DEVICE void wait_idly(uint32_t phase) {
        MOE4_WAIT_FOR_PHASE("", "@!done nanosleep.u32 100;\n");
    }

    /* Also acquires what other CTAs of the cluster have sent. */
    MOE4_DEVICE void wait_for_cluster(uint32_t phase) {
        MOE4_WAIT_FOR_PHASE(".acquire.cluster", "");
    }
};

/* A stage of a circular pipeline, and the phase of its mbarriers on this lap. */
struct PipelineState {
    uint32_t stage = 0, phase = 0;

    MOE4_DEVICE void advance(uint32_t stages) {
        if (++stage == stages) {
            stage = 0;
            phase ^= 1;
        }
    }
};

/* Orders ordinary accesses to shared memory before those of the async proxy: TMA and wgmma. */
MOE4_DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Orders ordinary accesses to global memory before those of TMA. */
MOE4_DEVICE void fence_async_proxy_global() {
    asm volatile("fence.proxy.async.global;" ::: "memory");
}

/* ---- From global to shared memory: cp.async, and TMA's bulk copies ---- */

/* Copies 16 bytes, or writes 16 zeros and reads nothing. */
MOE4_DEVICE void cp_async_16(void *to, const void *from, bool zeros) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(smem_address(to)), "l"(from),
                 "r"(zeros ? 0 : 16)
                 : "memory");
}

/* So few bytes can only go through L1, so a wait or an acquire must come after their writing. */
MOE4_DEVICE void cp_async_4(void *to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(smem_address(to)), "l"(from)
                 : "memory");
}

/* An L2 cache hint for bytes that are read once, and should not push others out. */
MOE4_DEVICE uint64_t evict_first_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

MOE4_DEVICE uint64_t evict_normal_policy() {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

MOE4_DEVICE void cp_async_16_hinted(void *to, const void *from, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2;" ::"r"(
                     smem_address(to)),
                 "l"(from), "l"(policy)
                 : "memory");
}

MOE4_DEVICE void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
MOE4_DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

MOE4_DEVICE void cp_async_wait_all() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

MOE4_DEVICE void tma_load(void *to, const void *from, uint32_t bytes, Mbarrier &landed,
                          uint64_t policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1], %2, [%3], %4;" ::"r"(smem_address(to)),
                 "l"(from), "r"(bytes), "r"(smem_address(&landed)), "l"(policy)
                 : "memory");
}

/* Prefetches into L2. */
MOE4_DEVICE void tma_prefetch(const void *from, uint32_t bytes, uint64_t policy) {
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
                 "r"(bytes), "l"(policy)
                 : "memory");
}

MOE4_DEVICE void prefetch_line(const void *line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

/* Lets L2 forget a line of 128 bytes without writing it back. What it holds is then undefined. */
MOE4_DEVICE void discard_line(const void *line) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(line) : "memory");
}

/* ---- Between CTAs ---- */

/* Stores to the same address in the cluster's first CTA, through distributed shared memory. */
MOE4_DEVICE void send_to_first_cta(float *to, float value, Mbarrier &landed) {
    asm volatile("{\n"
                 ".reg .u32 to, landed;\n"
                 "mapa.shared::cluster.u32 to, %0, 0;\n"
                 "mapa.shared::cluster.u32 landed, %2, 0;\n"
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [to], %1, [landed];\n"
                 "}" ::"r"(smem_address(to)),
                 "f"(value), "r"(smem_address(&landed))
                 : "memory");
}

MOE4_DEVICE int32_t load_acquire(const int32_t *flag) {
    int32_t value;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

MOE4_DEVICE void increment_release(int32_t *flag) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(flag) : "memory");
}

/* ---- Matrix fragments ---- */

/* Four 8 x 8 matrices of 16-bit values; lane 8 * m + r gives the address of row r of matrix m. */
MOE4_DEVICE void ldmatrix(uint32_t (&to)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(smem_address(row))
                 : "memory");
}

MOE4_DEVICE void ldmatrix_trans(uint32_t (&to)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(smem_address(row))
                 : "memory");
}

MOE4_DEVICE void stmatrix_trans(void *row, const uint32_t (&from)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     smem_address(row)),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
}

MOE4_DEVICE uint32_t movmatrix_trans(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

#define MOE4_DEFINE_MMA(type)                                                                      \
    MOE4_DEVICE void mma_##type(float(&d)[4], const uint32_t(&a)[4], uint32_t b0, uint32_t b1) {   \
        asm("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32 "                       \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                      \
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                       \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                       \
    }

MOE4_DEFINE_MMA(bf16)
MOE4_DEFINE_MMA(f16)

/* ---- Pairs of bf16 ---- */

/* Gives moe4_f32_to_bf16 of both values. */
MOE4_DEVICE uint32_t round_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* (word & mask) | set in one instruction, where the compiler would take two. */
MOE4_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(set));
    return word;
}

/* The bytes of `table` that the four lowest nibbles name. Each must be below 8. */
MOE4_DEVICE uint32_t look_up_bytes(uint2 table, uint32_t nibbles) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(nibbles) : "r"(table.x), "r"(table.y));
    return nibbles;
}

/* Gives moe4_f32_to_e4m3 of the four values. It needs sm_89. */
MOE4_DEVICE uint32_t round_to_e4m3(float4 values) {
    uint32_t codes;
    asm("{\n"
        ".reg .b16 low, high;\n"
        "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "mov.b32 %0, {low, high};\n"
        "}"
        : "=r"(codes)
        : "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w));
    return codes;
}

MOE4_DEVICE float low_of(uint32_t pair) {
    return __uint_as_float(pair << 16);
}

MOE4_DEVICE float high_of(uint32_t pair) {
    return __uint_as_float(pair & 0xffff0000u);
}
