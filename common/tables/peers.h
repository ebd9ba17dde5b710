/* Other projects' kernels, as variants that only the oracle runs. They are not in moe4_variants, so
 * nothing that walks that table for a GPU meets them. docs/kernels.md gives their arithmetic.
 *
 * A name is KERNEL@RELEASES+SETTING..., such as "vllm_triton_fp8_block@0.26+f32_scales+swap". */
#ifndef MOE4_TABLES_PEERS_H
#define MOE4_TABLES_PEERS_H

#include "common/tables/variants.h"

/* ---- Rules ---- */

/* The inputs that share a scale. */
typedef enum moe4_quantizer_span {
    MOE4_SPAN_NONE, /* the inputs stay bf16 */
    MOE4_SPAN_SEGMENT,
    MOE4_SPAN_TOKEN,
    MOE4_SPAN_CALL,
    MOE4_SPAN_STATIC /* the largest input scale of any expert */
} moe4_quantizer_span;

typedef enum moe4_division {
    MOE4_DIVIDE,              /* a / b */
    MOE4_MULTIPLY_BY_INVERSE, /* a * (1 / b) */
    MOE4_DIVIDE_APPROXIMATELY /* the same, with the inverse from the GPU's approximate unit */
} moe4_division;

/* scale = max(max(largest, least_largest) / 448, least_scale), and code = e4m3(input / scale). */
typedef struct moe4_input_quantizer {
    moe4_quantizer_span span;
    float least_largest, least_scale;
    moe4_division of_scale, of_code;
    bool rounds_scale_up; /* to a power of two */
} moe4_input_quantizer;

/* How a chain's sum p joins the total, with the scales sx of the input and sw of the weights. */
typedef enum moe4_promotion_order {
    MOE4_PROMOTE_BY_PRODUCT,   /* fmaf(p, sx * sw, total) */
    MOE4_PROMOTE_INPUT_FIRST,  /* fmaf(p * sx, sw, total) */
    MOE4_PROMOTE_WEIGHT_FIRST, /* fmaf(p * sw, sx, total) */
    MOE4_PROMOTE_NEVER         /* one chain of all the columns, without the scales */
} moe4_promotion_order;

/* Zeroed, it is moe4's own. */
typedef struct moe4_promotion {
    moe4_promotion_order order;
    int halvings; /* of a segment, which give a chain's length */
    bool widens;  /* to f16: the 16-bit step takes columns in moe4_widened_column's order */
} moe4_promotion;

/* What the kernel's loader makes of the weights. */
typedef enum moe4_weight_rule {
    MOE4_WEIGHTS_AS_STORED,
    MOE4_WEIGHTS_POWER_OF_TWO, /* each block is quantized again, to a scale that is one */
    MOE4_WEIGHTS_ONE_SCALE     /* gate and up are quantized again, to the larger of their scales */
} moe4_weight_rule;

/* The FP8 scales that a kernel takes. */
typedef enum moe4_scale_shape {
    MOE4_SCALES_ANY,
    MOE4_SCALES_BY_BLOCK,
    MOE4_SCALES_BY_CHANNEL,
    MOE4_SCALES_BY_TENSOR
} moe4_scale_shape;

/* From a sum to a bf16. A bias is a bf16. */
typedef enum moe4_epilogue_rule {
    MOE4_EPILOGUE_ROUNDS_ONCE, /* bf16((sum * scales + bias) * down's routing weight) */
    MOE4_EPILOGUE_BIAS_LAST,   /* bf16(bf16(sum * scales) + bias) */
    MOE4_EPILOGUE_MARLIN /* the same, but down's scales go last, in bf16(routing weight * scales) */
} moe4_epilogue_rule;

/* Whose code computes h. */
typedef enum moe4_activation_code {
    MOE4_CODE_VLLM,
    MOE4_CODE_VLLM_FUSED, /* its SiLU goes into the quantizer in f32 */
    MOE4_CODE_DEEP_GEMM,  /* vLLM's Triton kernel between DeepGEMM's products */
    MOE4_CODE_HUMMING,
    MOE4_CODE_TORCH,
    MOE4_CODE_COUNT
} moe4_activation_code;

typedef enum moe4_combine_rule {
    MOE4_COMBINE_ADDS,       /* sum += d, which has its weight from the epilogue */
    MOE4_COMBINE_FUSES,      /* sum = fmaf(weight, d, sum) */
    MOE4_COMBINE_TORCH_BF16, /* PyTorch's sum of bf16(bf16(weight) * d) */
    MOE4_COMBINE_TORCH_F32   /* PyTorch's sum of weight * d */
} moe4_combine_rule;

/* The GPU for which Marlin chooses its tile and grid. */
typedef struct moe4_marlin_rules {
    int processors; /* its SMs; 0 in any other kernel */
} moe4_marlin_rules;

/* What a moe4_recipe does not say. */
typedef struct moe4_peer_rules {
    moe4_weight_rule weights;
    moe4_input_quantizer quantizer;
    moe4_input_quantizer quantizer_of_h;  /* takes its place for h, if it has a span */
    moe4_input_quantizer fused_quantizer; /* likewise, where the activation's code has one */
    moe4_promotion promotion;
    moe4_epilogue_rule epilogue;
    moe4_activation_code activation;
    moe4_combine_rule combine;
    moe4_marlin_rules marlin;
} moe4_peer_rules;

/* ---- Settings ---- */

typedef enum moe4_peer_setting {
    MOE4_PEER_F32_SCALES,
    MOE4_PEER_UNFUSED,
    MOE4_PEER_DYNAMIC,
    MOE4_PEER_F32_WEIGHTS,
    MOE4_PEER_K64,
    MOE4_PEER_K32,
    MOE4_PEER_SWAP,
    MOE4_PEER_SMALL_TILE,
    MOE4_PEER_SETTING_COUNT
} moe4_peer_setting;

#define MOE4_PEER_BIT(setting) (1u << MOE4_PEER_##setting)

typedef struct moe4_peer_setting_row {
    const char *name;
    const char *meaning;
    bool is_of_tile;                        /* which the kernel chooses by the batch's size */
    unsigned excludes;                      /* the bits of earlier settings */
    void (*change)(moe4_peer_rules *rules); /* NULL: it has rows of its own */
} moe4_peer_setting_row;

extern const moe4_peer_setting_row moe4_peer_settings[MOE4_PEER_SETTING_COUNT];

/* ---- Kernels ---- */

typedef struct moe4_peer_kernel {
    const char *name;
    const char *title;   /* "vLLM's Triton fused MoE" */
    const char *project; /* whose releases the rows name */
    moe4_projection_recipe gate_up, down;
    unsigned formats; /* a bit for each moe4_format */
    moe4_scale_shape scales;
    int width_multiple; /* of H and I; 0: any */
    bool takes_biases, takes_weights_on_input;
    const char *other_mode; /* advice, if by default it runs in a mode that is not predicted */
    bool loads_four_bits;   /* by vLLM's loader, with one global scale for gate and up */
} moe4_peer_kernel;

/* A kernel in the releases that give the same bits. It stands for a variant for each set of its
 * optional settings. */
typedef struct moe4_peer_row {
    const moe4_peer_kernel *kernel;
    const char *releases; /* on which it was checked, with commas between; NULL: it has none */
    unsigned settings, optional_settings;
    const moe4_peer_rules *rules; /* NULL: the rest is as in moe4's own variants */
} moe4_peer_row;

extern const moe4_peer_row moe4_peer_rows[];
extern const int moe4_peer_row_count;

enum { MOE4_PEER_NAME_SIZE = 96 };

struct moe4_peer {
    moe4_variant variant;
    moe4_recipe recipe;
    const moe4_peer_row *row;
    unsigned settings;
    moe4_peer_rules rules;
    char name[MOE4_PEER_NAME_SIZE];
};

/* Every variant of every row, in the rows' order, and of each row the plainest first. */
const moe4_peer *moe4_peers(int *count);

/* NULL for a variant that moe4's own rules compute. */
static inline const moe4_peer_rules *moe4_peer_rules_of(const moe4_variant *variant) {
    return variant->peer && variant->peer->row->rules ? &variant->peer->rules : NULL;
}

/* Whether another tile, and so perhaps another size of batch, gives other bits. */
bool moe4_peer_follows_tile(const moe4_peer *peer);

/* Whether a token's bits depend on the other tokens of its call, whatever the settings. */
bool moe4_peer_follows_batch(const moe4_peer *peer);

/* Whether `name` admits the peer: it names its kernel, and any of its releases and settings. */
bool moe4_peer_is_among(const moe4_peer *peer, const char *name);

/* Whether the name gives this release, and no other. */
bool moe4_names_only_release(const char *name, const char *release);

/* Whether the name begins with that of a kernel. */
bool moe4_names_peer(const char *name);

/* Fails unless the name admits some peer, and says what is known in its place. */
moe4_status moe4_check_peer_name(const char *name);

/* moe4_find_variant, or the peer with just the settings named. The name needs a release only where
 * the releases differ. */
moe4_status moe4_find_any_variant(const char *name, const moe4_variant **variant);

#endif
