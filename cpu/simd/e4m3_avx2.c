#include "cpu/sums.h"

#ifdef __x86_64__
#include "cpu/simd/e4m3_avx2.h"

#include <math.h>
#include <pthread.h>

enum { ROWS = MOE4_AVX2_ROWS, HALF = MOE4_STEP_E4M3_DEPTH / 2, CACHE_LINE = 64 };

static moe4_e4m3_tables tables;

static uint32_t rank_of(int magnitude) {
    if (magnitude == 0 || magnitude == MOE4_E4M3_NAN)
        return magnitude ? UINT8_MAX : 0;
    return (uint32_t)(MOE4_RANK_BIAS + (magnitude < 8 ? 1 : magnitude / 8));
}

static void fill_tables(void) {
    for (int code = 0; code <= UINT8_MAX; code++) {
        tables.magnitudes[code] = fabsf(moe4_e4m3_to_f32((uint8_t)code));
        tables.ranks[code] = rank_of(code % MOE4_E4M3_SIGN) * 0x01010101u;
    }
    for (int drop = 0; drop <= MOE4_FOLD_ONLY_ZERO; drop++)
        for (uint8_t code = 0; code < 16; code++)
            tables.folded[drop][code] = moe4_fold_code(code, drop);
}

const moe4_e4m3_tables *moe4_get_e4m3_tables(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_tables);
    return &tables;
}

/* A block reads more rows at once than the processor's own prefetcher follows. */
static void prefetch_after(const uint8_t *codes) {
    __builtin_prefetch((const void *)((uintptr_t)codes + CACHE_LINE));
}

MOE4_AVX2_INLINE __m256i load_stored(const moe4_weight_row *row, int64_t column) {
    const uint8_t *codes = row->codes + column;
    prefetch_after(codes);
    if (column + HALF == row->bank->columns)
        return _mm256_set_m128i(_mm_setzero_si128(), _mm_loadu_si128((const void *)codes));
    return _mm256_loadu_si256((const void *)codes);
}

MOE4_AVX2_INLINE __m256i load_folded(const moe4_weight_row *row, int64_t column,
                                     const moe4_e4m3_tables *known) {
    const uint8_t *codes = row->codes + column / 2;
    const uint8_t *table = known->folded[moe4_weight_drop(row, column)];
    prefetch_after(codes);
    __m256i pairs = _mm256_cvtepu8_epi16(_mm_loadu_si128((const void *)codes));
    __m256i nibbles = _mm256_and_si256(_mm256_or_si256(pairs, _mm256_slli_epi16(pairs, 4)),
                                       _mm256_set1_epi8(0xf));
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)),
                               nibbles);
}

/* Four perfect shuffles transpose the 16 x 16 matrix of bytes in each half. */
MOE4_AVX2_INLINE void transpose_halves(__m256i *rows) {
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        __m256i before[ROWS];
#pragma GCC unroll 16
        for (int i = 0; i < ROWS; i++)
            before[i] = rows[i];
#pragma GCC unroll 16
        for (int i = 0; i < ROWS; i++)
            rows[i] = i % 2 ? _mm256_unpackhi_epi8(before[i / 2], before[i / 2 + ROWS / 2])
                            : _mm256_unpacklo_epi8(before[i / 2], before[i / 2 + ROWS / 2]);
    }
}

MOE4_AVX2 void moe4_e4m3_columns_avx2(const moe4_weight_row *rows, int count, int64_t column,
                                      uint8_t *to, int64_t stride) {
    const moe4_e4m3_tables *known = moe4_get_e4m3_tables();
    __m256i codes[ROWS];
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; i++)
        codes[i] = i >= count          ? _mm256_setzero_si256()
                   : rows[i].is_folded ? load_folded(&rows[i], column, known)
                                       : load_stored(&rows[i], column);
    transpose_halves(codes);
#pragma GCC unroll 16
    for (int k = 0; k < HALF; k++)
        _mm256_storeu2_m128i((void *)(to + (k + HALF) * stride), (void *)(to + k * stride),
                             codes[k]);
}
#endif
