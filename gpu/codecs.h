/* How each format's rows become packed units. */
#ifndef MOE4_GPU_CODECS_H
#define MOE4_GPU_CODECS_H

#include "common/moe4.h"
#include "kernels/kernels.h"

/* A row of a bank, and where it goes: it is row r + 8 * half of a tile. */
typedef struct moe4_row_place {
    const moe4_bank *bank;
    int32_t expert;
    int64_t row;
    int r, half;
    uint8_t *first_unit; /* the tile's, which start as zeros */
} moe4_row_place;

moe4_codec moe4_bank_codec(const moe4_bank *bank);
int32_t moe4_unit_bytes(const moe4_bank *bank);
void moe4_pack_row(const moe4_row_place *place);

#endif
