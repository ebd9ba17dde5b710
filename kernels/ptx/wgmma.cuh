/* wgmma and its operands. Only files built for sm_90a may call these. */
#pragma once

#include "kernels/ptx/ptx.cuh"

/* Registers written before this may be read by the wgmma after it. */
MOE4_DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

MOE4_DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
MOE4_DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving the registers' writes or reads across a fence or a wait. */
template <int N>
MOE4_DEVICE void fence_operands(float (&registers)[N]) {
#pragma unroll
    for (float &value : registers)
        asm volatile("" : "+f"(value));
}

template <int N>
MOE4_DEVICE void fence_operands(uint32_t (&registers)[N]) {
#pragma unroll
    for (uint32_t &value : registers)
        asm volatile("" : "+r"(value));
}

/* Each warpgroup of a CTA must call one of these two first, in a branch of its own. */
template <int REGISTERS>
MOE4_DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
MOE4_DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* wgmma's B operand: rows of 128 bytes in shared memory, starting on a multiple of 1024 bytes. They
 * have the 128-byte swizzle, so that 8 rows of one 16-byte piece cover all the banks. */
struct SwizzledRows {
    static constexpr int ROW_BYTES = 128;

    static MOE4_DEVICE uint32_t offset(uint32_t row, uint32_t piece) {
        return row * ROW_BYTES + (piece ^ row % 8) * 16;
    }

    /* The descriptor from byte 32 * step on, of the rows at a shared address below 2^18. */
    static MOE4_DEVICE uint64_t descriptor_at(uint32_t address, int step) {
        constexpr uint64_t swizzle_128 = 1ull << 62, eight_rows = 8ull * ROW_BYTES / 16 << 32;
        return (swizzle_128 | eight_rows | address / 16) + 2 * step;
    }

    static MOE4_DEVICE uint64_t descriptor(const void *rows, int step) {
        return descriptor_at(smem_address(rows) % (1u << 18), step);
    }
};

/* The descriptor of an A operand in core matrices of 8 rows by 16 bytes, without a swizzle. Those
 * of the same rows follow each other, and the next 8 rows are `stride` bytes on. */
MOE4_DEVICE uint64_t core_matrices_at(uint32_t address, uint32_t stride, int step) {
    constexpr uint32_t CORE_BYTES = 128;
    return (static_cast<uint64_t>(stride / 16) << 32 | CORE_BYTES / 16 << 16 | address / 16) +
           2 * CORE_BYTES / 16 * step;
}

/* An asm statement needs its operands spelled out, for each width. */
// clang-format off
#define MOE4_ACC_AT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define MOE4_ACC_8 MOE4_ACC_AT(0)
#define MOE4_ACC_16 MOE4_ACC_8, MOE4_ACC_AT(4)
#define MOE4_ACC_24 MOE4_ACC_16, MOE4_ACC_AT(8)
#define MOE4_ACC_32 MOE4_ACC_24, MOE4_ACC_AT(12)
#define MOE4_ACC_40 MOE4_ACC_32, MOE4_ACC_AT(16)
#define MOE4_ACC_48 MOE4_ACC_40, MOE4_ACC_AT(20)
#define MOE4_ACC_56 MOE4_ACC_48, MOE4_ACC_AT(24)
#define MOE4_ACC_64 MOE4_ACC_56, MOE4_ACC_AT(28)
#define MOE4_ACC_72 MOE4_ACC_64, MOE4_ACC_AT(32)
#define MOE4_ACC_80 MOE4_ACC_72, MOE4_ACC_AT(36)
#define MOE4_ACC_96 MOE4_ACC_80, MOE4_ACC_AT(40), MOE4_ACC_AT(44)
#define MOE4_ACC_112 MOE4_ACC_96, MOE4_ACC_AT(48), MOE4_ACC_AT(52)
#define MOE4_ACC_128 MOE4_ACC_112, MOE4_ACC_AT(56), MOE4_ACC_AT(60)
#define MOE4_ACC_144 MOE4_ACC_128, MOE4_ACC_AT(64), MOE4_ACC_AT(68)
#define MOE4_ACC_160 MOE4_ACC_144, MOE4_ACC_AT(72), MOE4_ACC_AT(76)
#define MOE4_ACC_176 MOE4_ACC_160, MOE4_ACC_AT(80), MOE4_ACC_AT(84)

#define MOE4_LIST_8 "%0, %1, %2, %3"
#define MOE4_LIST_16 MOE4_LIST_8 ", %4, %5, %6, %7"
#define MOE4_LIST_24 MOE4_LIST_16 ", %8, %9, %10, %11"
#define MOE4_LIST_32 MOE4_LIST_24 ", %12, %13, %14, %15"
#define MOE4_LIST_40 MOE4_LIST_32 ", %16, %17, %18, %19"
#define MOE4_LIST_48 MOE4_LIST_40 ", %20, %21, %22, %23"
#define MOE4_LIST_56 MOE4_LIST_48 ", %24, %25, %26, %27"
#define MOE4_LIST_64 MOE4_LIST_56 ", %28, %29, %30, %31"
#define MOE4_LIST_72 MOE4_LIST_64 ", %32, %33, %34, %35"
#define MOE4_LIST_80 MOE4_LIST_72 ", %36, %37, %38, %39"
#define MOE4_LIST_96 MOE4_LIST_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MOE4_LIST_112 MOE4_LIST_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MOE4_LIST_128 MOE4_LIST_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MOE4_LIST_144 MOE4_LIST_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define MOE4_LIST_160 MOE4_LIST_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define MOE4_LIST_176 MOE4_LIST_160 ", %80, %81, %82, %83, %84, %85, %86, %87"

/* d += a * b for 64 rows of a, 16 in each warp, and N rows of b. */
#define MOE4_DEFINE_WGMMA(type, N, inputs)                                                         \
    MOE4_DEVICE void wgmma_##type(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b) {         \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #type "." #type             \
                     " {" MOE4_LIST_##N "}, " inputs ", 1, 1, 1, 0;"                               \
                     : MOE4_ACC_##N                                                                \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                        \
    }

MOE4_DEFINE_WGMMA(f16, 8, "{%4, %5, %6, %7}, %8")
MOE4_DEFINE_WGMMA(bf16, 8, "{%4, %5, %6, %7}, %8")
MOE4_DEFINE_WGMMA(bf16, 16, "{%8, %9, %10, %11}, %12")
MOE4_DEFINE_WGMMA(bf16, 24, "{%12, %13, %14, %15}, %16")
MOE4_DEFINE_WGMMA(bf16, 32, "{%16, %17, %18, %19}, %20")
MOE4_DEFINE_WGMMA(bf16, 40, "{%20, %21, %22, %23}, %24")
MOE4_DEFINE_WGMMA(bf16, 48, "{%24, %25, %26, %27}, %28")
MOE4_DEFINE_WGMMA(bf16, 56, "{%28, %29, %30, %31}, %32")
MOE4_DEFINE_WGMMA(bf16, 64, "{%32, %33, %34, %35}, %36")
MOE4_DEFINE_WGMMA(bf16, 72, "{%36, %37, %38, %39}, %40")
MOE4_DEFINE_WGMMA(bf16, 80, "{%40, %41, %42, %43}, %44")
MOE4_DEFINE_WGMMA(bf16, 96, "{%48, %49, %50, %51}, %52")
MOE4_DEFINE_WGMMA(bf16, 112, "{%56, %57, %58, %59}, %60")
MOE4_DEFINE_WGMMA(bf16, 128, "{%64, %65, %66, %67}, %68")
MOE4_DEFINE_WGMMA(bf16, 144, "{%72, %73, %74, %75}, %76")
MOE4_DEFINE_WGMMA(bf16, 160, "{%80, %81, %82, %83}, %84")
MOE4_DEFINE_WGMMA(bf16, 176, "{%88, %89, %90, %91}, %92")

#define MOE4_WGMMA_E4M3(N, adds, inputs)                                                           \
    "{\n"                                                                                          \
    ".reg .pred adds;\n"                                                                           \
    "setp.ne.u32 adds, %" #adds ", 0;\n"                                                           \
    "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3"                                     \
    " {" MOE4_LIST_##N "}, " inputs ", adds, 1, 1;\n"                                              \
    "}"

/* The same in E4M3, but d = a * b unless it `adds`. a is a fragment, or a descriptor. The numbers are
 * those of the operands after d. */
#define MOE4_DEFINE_WGMMA_E4M3(N, n0, n1, n2, n3, n4, n5)                                          \
    MOE4_DEVICE void wgmma_e4m3(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, int adds) { \
        asm volatile(MOE4_WGMMA_E4M3(N, n0, "{%" #n2 ", %" #n3 ", %" #n4 ", %" #n5 "}, %" #n1)     \
                     : MOE4_ACC_##N                                                                \
                     : "r"(adds), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));             \
    }                                                                                              \
    MOE4_DEVICE void wgmma_e4m3(float (&d)[N / 2], uint64_t a, uint64_t b, int adds) {             \
        asm volatile(MOE4_WGMMA_E4M3(N, n0, "%" #n2 ", %" #n1)                                     \
                     : MOE4_ACC_##N                                                                \
                     : "r"(adds), "l"(b), "l"(a));                                                 \
    }

MOE4_DEFINE_WGMMA_E4M3(8, 4, 5, 6, 7, 8, 9)
MOE4_DEFINE_WGMMA_E4M3(16, 8, 9, 10, 11, 12, 13)
MOE4_DEFINE_WGMMA_E4M3(32, 16, 17, 18, 19, 20, 21)
MOE4_DEFINE_WGMMA_E4M3(48, 24, 25, 26, 27, 28, 29)
MOE4_DEFINE_WGMMA_E4M3(64, 32, 33, 34, 35, 36, 37)
MOE4_DEFINE_WGMMA_E4M3(80, 40, 41, 42, 43, 44, 45)
MOE4_DEFINE_WGMMA_E4M3(96, 48, 49, 50, 51, 52, 53)
MOE4_DEFINE_WGMMA_E4M3(112, 56, 57, 58, 59, 60, 61)
// clang-format on
