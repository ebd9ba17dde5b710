/* The element types of tensors: those of safetensors, under its names. */
#ifndef MOE4_TABLES_DTYPES_H
#define MOE4_TABLES_DTYPES_H

typedef enum moe4_dtype {
    MOE4_BF16,
    MOE4_F16,
    MOE4_F32,
    MOE4_F64,
    MOE4_C64,
    MOE4_I8,
    MOE4_I16,
    MOE4_I32,
    MOE4_I64,
    MOE4_U8,
    MOE4_U16,
    MOE4_U32,
    MOE4_U64,
    MOE4_BOOL,
    MOE4_F8_E4M3,
    MOE4_F8_E5M2,
    MOE4_F8_E8M0,
    MOE4_F8_E4M3FNUZ,
    MOE4_F8_E5M2FNUZ,
    MOE4_F6_E2M3,
    MOE4_F6_E3M2,
    MOE4_F4,
    MOE4_DTYPE_COUNT
} moe4_dtype;

typedef struct moe4_dtype_row {
    const char *name; /* "BF16" */
    int bits;
} moe4_dtype_row;

extern const moe4_dtype_row moe4_dtypes[MOE4_DTYPE_COUNT];

#endif
