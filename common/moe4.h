/* moe4: quantized mixture-of-experts layers whose GPU output a CPU predicts bit for bit.
 *
 * Sizes: T tokens, k routes a token, E experts, H hidden size, I intermediate size. Route
 * t * k + slot is one token's visit to one expert. Tensors are row-major and contiguous.
 *
 * A struct begins with its own size, so that it can grow. Zero it, set `size` to its sizeof, and
 * fill what you need: zero is every field's default. In your copy of a struct that the library
 * made, such as a checkpoint's bank, set `size` to the smaller of its value and its sizeof. */
#ifndef MOE4_H
#define MOE4_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define MOE4_API __attribute__((visibility("default")))
#else
#define MOE4_API
#endif

#define MOE4_VERSION "0.1.0"

#define MOE4_MAX_WIDTH 65536 /* H and I */
#define MOE4_MAX_EXPERTS 4096
#define MOE4_MAX_TOP_K 64
#define MOE4_MAX_TOKENS 1048576
#define MOE4_MAX_VOCABULARY 16777216

/* ---- Status ---- */

typedef enum moe4_status {
    MOE4_OK = 0,
    MOE4_ERROR_ARGUMENT = 1,    /* an argument is wrong, or past a limit */
    MOE4_ERROR_IO = 2,          /* a file cannot be opened, read or written */
    MOE4_ERROR_FILE = 3,        /* a file's content is damaged or contradicts itself */
    MOE4_ERROR_UNSUPPORTED = 4, /* well formed, but not something that moe4 computes */
    MOE4_ERROR_MEMORY = 5,      /* out of host or device memory */
    MOE4_ERROR_NO_GPU = 6,      /* no usable GPU, or a build without CUDA */
    MOE4_ERROR_GPU = 7          /* a CUDA call failed */
} moe4_status;

/* The message of this thread's last failure, valid until its next one. Never NULL. */
MOE4_API const char *moe4_last_error(void);

/* The library's MOE4_VERSION, which may be later than the header's. */
MOE4_API const char *moe4_version(void);

/* The element types of safetensors. Each argument says which of them it takes. */
typedef enum moe4_dtype {
    MOE4_BF16 = 0,
    MOE4_F16 = 1,
    MOE4_F32 = 2,
    MOE4_F64 = 3,
    MOE4_C64 = 4,
    MOE4_I8 = 5,
    MOE4_I16 = 6,
    MOE4_I32 = 7,
    MOE4_I64 = 8,
    MOE4_U8 = 9,
    MOE4_U16 = 10,
    MOE4_U32 = 11,
    MOE4_U64 = 12,
    MOE4_BOOL = 13,
    MOE4_F8_E4M3 = 14,
    MOE4_F8_E5M2 = 15,
    MOE4_F8_E8M0 = 16,
    MOE4_F8_E4M3FNUZ = 17,
    MOE4_F8_E5M2FNUZ = 18,
    MOE4_F6_E2M3 = 19,
    MOE4_F6_E3M2 = 20,
    MOE4_F4 = 21
} moe4_dtype;

/* ---- Devices ---- */

/* Whose tensor core the CPU device predicts. */
typedef enum moe4_profile {
    MOE4_PROFILE_SM90 = 0,
    MOE4_PROFILE_SM100 = 1,
    MOE4_PROFILE_SM80 = 2
} moe4_profile;

/* Which code the CPU device runs. All give the same bits. */
typedef enum moe4_cpu_path {
    MOE4_CPU_AUTO = 0,  /* the fastest that this processor has */
    MOE4_CPU_PLAIN = 1, /* the definition */
    MOE4_CPU_AVX2 = 2,
    MOE4_CPU_AVX512 = 3
} moe4_cpu_path;

typedef struct moe4_cpu_options {
    size_t size;
    moe4_profile profile;
    moe4_cpu_path path;
    int64_t threads; /* 0: OMP_NUM_THREADS, or else one for each processor that may be used */
} moe4_cpu_options;

typedef struct moe4_device moe4_device;

typedef struct moe4_device_info {
    size_t size;
    const char *name;    /* "NVIDIA H100 80GB HBM3", "CPU (avx2)"; lives as long as the device */
    const char *toolkit; /* "CUDA 13.0"; "" on the CPU */
    int32_t is_gpu;
    moe4_profile profile;
} moe4_device_info;

/* The oracle. `options` may be NULL. */
MOE4_API moe4_status moe4_cpu_open(const moe4_cpu_options *options, moe4_device **device);

/* `index` is CUDA's device number. No call changes the thread's current CUDA device. */
MOE4_API moe4_status moe4_gpu_open(int32_t index, moe4_device **device);

/* Destroy the device's layers first. NULL is harmless, as in every close, destroy and free. */
MOE4_API void moe4_device_close(moe4_device *device);

MOE4_API moe4_status moe4_device_describe(const moe4_device *device, moe4_device_info *info);

/* For callers without an allocator of their own: any memory of the device serves in a call.
 * Zero bytes give NULL. The copies return when they are complete, and wait only for the default
 * stream: synchronize your own before them. */
MOE4_API moe4_status moe4_device_alloc(moe4_device *device, size_t bytes, void **memory);
MOE4_API void moe4_device_free(moe4_device *device, void *memory);
MOE4_API moe4_status moe4_device_upload(moe4_device *device, void *to, const void *from,
                                        size_t bytes);
MOE4_API moe4_status moe4_device_download(moe4_device *device, void *to, const void *from,
                                          size_t bytes);

/* Waits for the work on `stream`, a cudaStream_t or NULL. The CPU device ignores streams. */
MOE4_API moe4_status moe4_device_synchronize(moe4_device *device, void *stream);

/* ---- Banks and layers ---- */

typedef enum moe4_format {
    /* Two E2M1 codes a byte, the even column low, and an E4M3 scale for each 16 columns. */
    MOE4_FORMAT_NVFP4 = 0,
    MOE4_FORMAT_BF16 = 1,
    /* The same codes, and an E8M0 scale for each 32 columns. */
    MOE4_FORMAT_MXFP4 = 2,
    /* q * scale + offset. A row is one stream of unsigned q, least significant bit first. */
    MOE4_FORMAT_AFFINE2 = 3,
    MOE4_FORMAT_AFFINE3 = 4,
    MOE4_FORMAT_AFFINE4 = 5,
    MOE4_FORMAT_AFFINE5 = 6,
    MOE4_FORMAT_AFFINE6 = 7,
    MOE4_FORMAT_AFFINE8 = 8,
    /* An E4M3 code a byte, never NaN. Without `scales` it has only the global ones. Else a block of
     * group_rows by group_size weights shares a scale, and the last blocks need not be full. */
    MOE4_FORMAT_FP8 = 9,
    /* The same codes, and an E8M0 scale for each 32 columns. */
    MOE4_FORMAT_MXFP8 = 10,
    /* Only for a router's logits, where a rounded weight would choose other experts. */
    MOE4_FORMAT_F32 = 32
} moe4_format;

/* Which of a projection's inputs share a scale in "w8a8" and "w4a8", whose activations are E4M3.
 * Gate and up read one quantized input, which takes the larger of their static scales. */
typedef enum moe4_input_scaling {
    MOE4_SCALING_GROUP = 0,        /* each 128 columns of a token */
    MOE4_SCALING_POWER_OF_TWO = 1, /* the same, with scales rounded up to powers of two */
    MOE4_SCALING_TOKEN = 2,        /* all the columns of a token */
    MOE4_SCALING_STATIC = 3        /* all of an expert's: its entry of `input_scales` */
} moe4_input_scaling;

/* One projection of all the experts of a layer, borrowed from host memory. Each array has one
 * entry an expert. What `weights`, `scales` and `offsets` point to needs no alignment. */
typedef struct moe4_bank {
    size_t size;
    moe4_format format;
    int32_t experts;
    int64_t rows;               /* outputs: I for gate and up, H for down */
    int64_t columns;            /* inputs */
    const void *const *weights; /* [rows, columns] in the format's storage */
    const void *const *scales;  /* row-major, not tiled */
    int64_t weight_stride;      /* bytes from row to row; 0: contiguous */
    int64_t scale_stride;
    const float *global_scales; /* factors, ModelOpt's weight_scale_2; NULL: all 1 */
    const float *const *biases; /* f32 [rows]; NULL: none */
    const float *input_scales;  /* factors, for NVFP4 inputs and MOE4_SCALING_STATIC */
    const void *const *offsets; /* affine: laid out like the scales */
    /* The columns of a scale. Affine: 32, 64 or 128. FP8: a power of two from 32; 0: all. */
    int32_t group_size;
    moe4_dtype scale_dtype;               /* affine and FP8: bf16, f16 or f32; FP8 also E8M0 */
    const char *const *input_scale_names; /* of their tensors, for messages; NULL: none */
    /* If not 0, the entries of `weights`, `scales` and `offsets` point into the GPU's memory, where
     * they are then packed. Work that writes them must have ended. */
    int32_t in_gpu_memory;
    int32_t group_rows;               /* FP8: the rows of a scale, a power of two; 0: 1 */
    moe4_input_scaling input_scaling; /* gate's must be up's */
    int32_t reserved;
} moe4_bank;

/* h = act(g) * u, or act(u) in a layer without a gate. */
typedef enum moe4_activation {
    MOE4_ACTIVATION_SILU = 0,
    MOE4_ACTIVATION_GELU_TANH = 1,
    MOE4_ACTIVATION_RELU2 = 2, /* max(x, 0)^2 */
    /* gpt-oss's, which needs a gate: h = (u + 1) * g * sigmoid(1.702 g), with g at most the limit
     * and u within it. */
    MOE4_ACTIVATION_CLAMPED_SWIGLU = 3,
    /* The operators on buffers take only the four above. */
    MOE4_ACTIVATION_GELU = 4, /* the exact one, x/2 * (1 + erf(x / sqrt(2))) */
    /* These need a gate too. L is the limit, and U the limit of u. */
    MOE4_ACTIVATION_CLAMPED_SILU = 5,    /* silu(min(g, L)) * clamp(u, -U, U) */
    MOE4_ACTIVATION_SILU_THEN_CLAMP = 6, /* min(silu(g), L) * clamp(u, -U, U) */
    MOE4_ACTIVATION_SOFT_CAPPED_SILU = 7 /* L tanh(g / L) * sigmoid(g) * U tanh(u / U) */
} moe4_activation;

/* What a router makes of its logits. */
typedef enum moe4_scoring {
    MOE4_SCORING_SOFTMAX = 0,     /* over all the experts */
    MOE4_SCORING_TOP_SOFTMAX = 1, /* over the chosen ones */
    MOE4_SCORING_SIGMOID = 2,
    MOE4_SCORING_SQRT_SOFTPLUS = 3 /* sqrt(log(1 + e^logit)) */
} moe4_scoring;

/* Chooses the `top_k` highest scores; of equal ones the lower id wins. */
typedef struct moe4_router {
    size_t size;
    const moe4_bank *logits;     /* one matrix, with a row for each expert of the model */
    const float *selection_bias; /* [rows], added to the scores for the choice alone; NULL: none */
    const float *expert_scales;  /* [rows], a last factor of the weights; NULL: none */
    const float *norm_scales;    /* [H]: the router sees rms_norm(x) * these / sqrt(H); NULL: x */
    float norm_epsilon;
    moe4_scoring scoring;
    int32_t top_k;
    int32_t normalize;  /* if not 0, the weights are divided by their sum */
    int32_t groups;     /* of consecutive experts, each scored by its best two; 0: no groups */
    int32_t top_groups; /* the choice is among this many of them */
    float scale;        /* a factor of all the weights; 0: 1 */
    /* If not 0, the model's router does not read x, so a call that routes must give router_x. */
    int32_t needs_router_x;
    int32_t groups_by_best; /* if not 0, a group is scored by its best expert alone */
    int32_t bias_on_logits; /* if not 0, selection_bias is added to the logits, not the scores */
    float logit_cap;        /* c: each logit first becomes c * tanh(logit / c); 0: none */
    /* Added to the sum that `normalize` divides by. 0, and in a softmax: 1e-20. */
    float sum_epsilon;
    /* [vocabulary, top_k]: if not NULL, a token's experts are the row of its token id, and only the
     * weights come from the logits. It takes no selection_bias or groups. A row may repeat an id.
     */
    const int32_t *token_experts;
    int64_t vocabulary;
} moe4_router;

/* An RMS norm of each row of a tensor: x / sqrt(mean(x^2) + epsilon) * scales. */
typedef struct moe4_norm {
    size_t size;
    const float *scales; /* one for each column; the factor itself, not 1 less; NULL: all 1 */
    float epsilon;
    int32_t scales_first; /* if not 0, it is the norm of x * scales, with no factor after it */
} moe4_norm;

typedef struct moe4_layer_desc {
    size_t size;
    const moe4_bank *gate; /* may be NULL; the three may differ in format */
    const moe4_bank *up;
    const moe4_bank *down;
    const char *variant; /* NULL: "w4a16" */
    moe4_activation activation;
    int32_t first_expert; /* the id of the banks' first expert; ids that they lack are skipped */
    /* Of the activations that need a gate. INFINITY: none. 0: 7 in gpt-oss's, and else none. */
    float activation_limit;
    int32_t weights_scale_input; /* if not 0, a route's weight multiplies x instead of d */
    /* The rest of a model's MoE block, for moe4_layer_block. Each may be NULL, and each bank holds
     * one matrix. */
    const moe4_router *router;
    const struct moe4_layer_desc *shared; /* one expert that sees every token, added last */
    const moe4_bank *shared_gate; /* one row; the sigmoid of its logit weights that expert */
    const moe4_bank *latent_in;   /* before the routed experts, which are then narrower than x */
    const moe4_bank *latent_out;  /* after their combine */
    /* Where the GPU keeps the packed gate, up and down: moe4_layer_memory_size bytes, aligned to
     * 128, that outlive the layer and overlap no bank. They hold no addresses. NULL: moe4 allocates
     * them. */
    void *memory;
    size_t memory_bytes;
    /* If not NULL, why the model's shared expert or latent projections are not here. Calls of the
     * whole block then fail with this text. */
    const char *missing_parts;
    /* More constants of the activations that need a gate. The others refuse them. */
    float activation_up_limit; /* U; 0: the same as activation_limit */
    float activation_alpha;    /* the sigmoid is of alpha * g; 0: 1.702 in gpt-oss's, and else 1 */
    float activation_offset;   /* only in gpt-oss's, in place of the 1 that is added to u; 0: 1 */
    int32_t reserved;
    /* The block's norms, in the order in which they run. Each may be NULL. */
    const moe4_norm *latent_in_norm;  /* after latent_in */
    const moe4_norm *expert_norm;     /* of each route's d, before its weight */
    const moe4_norm *latent_out_norm; /* before latent_out */
    const moe4_norm *output_norm;     /* of the block's sum, with the shared expert in it */
} moe4_layer_desc;

/* Only moe4_layer_replace changes a layer, so threads and streams may share it. */
typedef struct moe4_layer moe4_layer;

typedef struct moe4_layer_info {
    size_t size;
    int32_t experts;
    int32_t first_expert;
    int64_t hidden;
    int64_t intermediate;
    const char *variant;
    size_t device_bytes;    /* what the layer holds of the GPU's memory; 0 on the CPU */
    int64_t block_hidden;   /* the width of a block's x and y: `hidden`, unless that is latent */
    int32_t router_experts; /* these two are the router's; 0 without one */
    int32_t top_k;
    int64_t vocabulary; /* of the router's token_experts; if not 0, routing needs token_ids */
} moe4_layer_info;

/* The GPU takes a packed copy of the weights. The CPU reads them in place, so what the entries of
 * `weights`, `scales`, `offsets` and `biases` point to must outlive its layer, unchanged; the
 * structs and the arrays of entries need not. A scale or an offset that is not finite is refused;
 * an input scale only where it is used. "w8a8" takes FP8 whose scales span 128 columns or more, and
 * "w4a8" MXFP4 whose weights E4M3 can hold; of GPUs, only Hopper computes them. */
MOE4_API moe4_status moe4_layer_create(moe4_device *device, const moe4_layer_desc *desc,
                                       moe4_layer **layer);
/* The bytes that `desc.memory` needs; 0 on the CPU. */
MOE4_API moe4_status moe4_layer_memory_size(moe4_device *device, const moe4_layer_desc *desc,
                                            size_t *bytes);
/* Gives the layer the values of `desc`, which is otherwise as it was built from. Graphs that
 * captured its calls stay valid. No call may be in flight, and for a moment it takes as much memory
 * again. After a refusal the layer is unchanged. `desc.memory` is not used. */
MOE4_API moe4_status moe4_layer_replace(moe4_layer *layer, const moe4_layer_desc *desc);
/* Do not call this while a stream is being captured, or before the layer's graphs are destroyed. */
MOE4_API void moe4_layer_destroy(moe4_layer *layer);
MOE4_API moe4_status moe4_layer_describe(const moe4_layer *layer, moe4_layer_info *info);

/* ---- Running a layer ---- */

/* How the GPU orders its work. No schedule changes a bit, and each takes every size: with over
 * 128 GiB of h or d, prefill runs as decode. */
typedef enum moe4_schedule {
    MOE4_SCHEDULE_AUTO = 0,
    MOE4_SCHEDULE_DECODE = 1, /* mma.sync: for few routes an expert */
    MOE4_SCHEDULE_PREFILL = 2 /* wgmma: for many */
} moe4_schedule;

/* What a call can be tapped for, as bf16 in route order. A skipped route's row is +0. */
typedef enum moe4_stage {
    MOE4_STAGE_G = 0, /* [T, k, I], the gate projection */
    MOE4_STAGE_U = 1, /* [T, k, I], the up projection */
    MOE4_STAGE_H = 2, /* [T, k, I], act(g) * u */
    MOE4_STAGE_D = 3, /* [T, k, H], the down projection */
    /* Only in recipes that quantize a projection's input: its codes times their scales. */
    MOE4_STAGE_GATE_INPUT = 4, /* [T, k, H] */
    MOE4_STAGE_UP_INPUT = 5,   /* [T, k, H] */
    MOE4_STAGE_DOWN_INPUT = 6, /* [T, k, I] */
    /* Only in a block that has the part. W is its width, and R the router's experts. */
    MOE4_STAGE_ROUTER_INPUT = 7,  /* [T, W], after the router's norm */
    MOE4_STAGE_LOGITS = 8,        /* f32 [T, R] */
    MOE4_STAGE_IDS = 9,           /* int32 [T, k] */
    MOE4_STAGE_WEIGHTS = 10,      /* f32 [T, k] */
    MOE4_STAGE_SHARED_LOGIT = 11, /* f32 [T], of the shared expert's gate */
    MOE4_STAGE_SHARED_D = 12,     /* [T, W], the shared expert's output before its weight */
    MOE4_STAGE_LATENT_X = 13,     /* [T, H], the routed experts' input */
    MOE4_STAGE_LATENT_Y = 14,     /* [T, H], their combine */
    MOE4_STAGE_UNNORMED_X = 15,   /* [T, H], what latent_in_norm makes latent_x of */
    MOE4_STAGE_NORMED_D = 16,     /* [T, k, H], d after expert_norm */
    MOE4_STAGE_NORMED_Y = 17,     /* [T, H], latent_y after latent_out_norm */
    MOE4_STAGE_UNNORMED_Y = 18    /* [T, W], what output_norm makes y of */
} moe4_stage;

#define MOE4_MAX_STAGES 32

/* Buffers are the caller's, in the device's memory, and no output may overlap another buffer. On
 * the GPU the bf16 ones and the workspace are aligned to 16 bytes. With no tokens, all may be NULL.
 */
typedef struct moe4_forward_args {
    size_t size;
    int64_t tokens;
    int32_t top_k;
    moe4_schedule schedule;
    const void *x;        /* bf16 [T, H] */
    const int32_t *ids;   /* [T, k]; an id that the layer does not hold is skipped */
    const float *weights; /* [T, k] */
    void *y;              /* bf16 [T, H] */
    void *workspace;      /* needs no clearing; one for each call in flight */
    size_t workspace_bytes;
    void *stream;                /* a cudaStream_t, or NULL for the default stream */
    void *taps[MOE4_MAX_STAGES]; /* indexed by moe4_stage; NULL: not wanted */
    const void *router_x;        /* what a router that runs sees in place of x; NULL: x */
    /* [T], read only by a router with token_experts. One outside its vocabulary gives that token
     * the experts 0 to k - 1, with weights of NaN. */
    const int32_t *token_ids;
} moe4_forward_args;

/* Enough for every function below, every schedule and any smaller call. The largest over layers
 * serves them all. A `top_k` of 0 is the router's. */
MOE4_API moe4_status moe4_layer_workspace_size(const moe4_layer *layer, int64_t tokens,
                                               int32_t top_k, size_t *bytes);

/* The routed experts, then their combine, and no other part of a block: with latent projections,
 * x and y have the experts' own width. On the GPU this and the calls below only enqueue work: they
 * do not allocate, synchronize or read back, so a CUDA graph can capture them. */
MOE4_API moe4_status moe4_layer_forward(const moe4_layer *layer, const moe4_forward_args *args);

/* The routed experts without their combine. The result is taps[MOE4_STAGE_D]. `y` is not used, and
 * `weights` only in a layer with weights_scale_input, whose combine then takes weights of 1. */
MOE4_API moe4_status moe4_layer_experts(const moe4_layer *layer, const moe4_forward_args *args);

/* The router alone, on `router_x` or else `x`. Its results are taps[MOE4_STAGE_IDS] and
 * taps[MOE4_STAGE_WEIGHTS]; `ids`, `weights` and `y` are not used. `top_k` is the router's, or 0.
 */
MOE4_API moe4_status moe4_layer_route(const moe4_layer *layer, const moe4_forward_args *args);

/* The whole block, from x to y, both of the width `block_hidden`. With `ids` and `weights` NULL the
 * router chooses, and `top_k` is the router's, or 0. Given, they take the router's place.
 * Where the slot after the router's top-k has the id after its last expert, as SGLang fuses a
 * shared expert in, that slot's weight is the shared expert's. */
MOE4_API moe4_status moe4_layer_block(const moe4_layer *layer, const moe4_forward_args *args);

typedef struct moe4_combine_args {
    size_t size;
    int64_t tokens;
    int64_t hidden; /* a multiple of 16 */
    int32_t top_k;
    int32_t experts;      /* the model's, not one layer's range: other ids are skipped */
    const void *d;        /* bf16 [T, k, H] */
    const int32_t *ids;   /* [T, k] */
    const float *weights; /* [T, k] */
    void *y;              /* bf16 [T, H] */
    void *stream;
} moe4_combine_args;

/* The combine alone: y = bf16(sum), with sum = fmaf(weight, d, sum) in slot order. */
MOE4_API moe4_status moe4_combine(moe4_device *device, const moe4_combine_args *args);

/* The options are those of moe4_router. Tensors need only their element's alignment. */
typedef struct moe4_top_k_args {
    size_t size;
    int64_t tokens;
    int32_t experts;
    int32_t top_k;    /* from 1 to `experts`, and at most MOE4_MAX_TOP_K */
    moe4_dtype dtype; /* of the logits: f32, f16 or bf16 */
    moe4_scoring scoring;
    int32_t normalize;
    int32_t groups;
    int32_t top_groups;
    float scale;
    const void *logits;          /* [T, E] */
    const float *selection_bias; /* [E] in the device's memory, or NULL */
    const float *expert_scales;  /* likewise */
    int32_t *ids;                /* [T, k], in descending score */
    float *weights;              /* [T, k] */
    void *stream;
    int32_t groups_by_best;
    int32_t bias_on_logits;
    float logit_cap;
    float sum_epsilon;
} moe4_top_k_args;

/* Top-k routing. A NaN ranks highest, and makes all its token's weights NaN. */
MOE4_API moe4_status moe4_top_k(moe4_device *device, const moe4_top_k_args *args);

/* ---- Dense operators ----
 *
 * Values are in `dtype`: bf16, f16 or f32. A width is any number from 1. On the GPU, values and
 * workspaces are aligned to 16 bytes, and calls only enqueue work. Ids, offsets and indices are
 * never read on the host, and may hold anything. */

/* A stable sort of the A = T * k routes by expert. An id below 0 or from E up is skipped. */
typedef struct moe4_prepare_buckets_args {
    size_t size;
    int64_t tokens;
    int32_t top_k;
    int32_t experts;
    const int32_t *ids; /* [T, k] */
    int32_t *counts;    /* [E], the routes of each expert */
    int32_t *offsets;   /* [E], the sum of the counts before; one short of a grouped GEMM's */
    int32_t *order;     /* [A], from row to route; -1 after the last expert's rows */
    int32_t *positions; /* [A], from route to row; -1 if it is skipped */
    int32_t *indices;   /* [E], 0 to E - 1 */
    void *workspace;
    size_t workspace_bytes;
    void *stream;
} moe4_prepare_buckets_args;

/* Copies each token to one row for each of its routes, in the order of the buckets. */
typedef struct moe4_permute_args {
    size_t size;
    int64_t tokens;
    int64_t hidden;
    int32_t top_k;
    int32_t experts;
    const void *x;         /* [T, H] */
    const int32_t *ids;    /* [T, k] */
    void *rows;            /* [A, H]; +0 from offsets[E] on */
    int32_t *offsets;      /* [E + 1]; the last counts the routes that are not skipped */
    int32_t *sort_indices; /* [A], from row to route; -1 from offsets[E] on */
    void *workspace;
    size_t workspace_bytes;
    void *stream;
    moe4_dtype dtype;
    int32_t reserved;
} moe4_permute_args;

/* The default, f32, is the type in which routers give their weights. */
typedef enum moe4_weights_dtype {
    MOE4_WEIGHTS_F32 = 0,
    MOE4_WEIGHTS_BF16 = 1,
    MOE4_WEIGHTS_F16 = 2
} moe4_weights_dtype;

/* y = round(sum), with sum = fmaf(weight, row, sum) over a token's routes in slot order. */
typedef struct moe4_weighted_reduce_args {
    size_t size;
    int64_t tokens;
    int64_t hidden;
    const void *rows;         /* [A, H] */
    const int32_t *positions; /* [A]; a route whose entry is no row is skipped; NULL: row = route */
    const void *weights;      /* [T, k] */
    void *y;                  /* [T, H] */
    void *stream;
    int32_t top_k;
    moe4_dtype dtype;
    moe4_weights_dtype weights_dtype;
    int32_t reserved;
} moe4_weighted_reduce_args;

/* The weighted reduce, in which a route reads the last row that names it, or else is skipped. */
typedef struct moe4_unpermute_args {
    size_t size;
    int64_t tokens;
    int64_t hidden;
    const void *rows;            /* [A, H] */
    const int32_t *sort_indices; /* [A] */
    const void *weights;         /* [T, k] */
    void *y;                     /* [T, H] */
    void *workspace;
    size_t workspace_bytes;
    void *stream;
    int32_t top_k;
    moe4_dtype dtype;
    moe4_weights_dtype weights_dtype;
    int32_t reserved;
} moe4_unpermute_args;

typedef enum moe4_gemm_activation {
    MOE4_GEMM_IDENTITY = 0,
    MOE4_GEMM_SILU = 1,
    MOE4_GEMM_GELU_TANH = 2
} moe4_gemm_activation;

/* y = round(act(x * w[e])) for the rows from offsets[e] to before offsets[e + 1]. An offset counts
 * as the largest up to it, held within 0 to M. Rows of no expert are +0. */
typedef struct moe4_grouped_gemm_args {
    size_t size;
    int64_t rows; /* M, at most MOE4_MAX_TOKENS * MOE4_MAX_TOP_K */
    int64_t in_features;
    int64_t out_features;
    const void *x;          /* [M, in] */
    const void *w;          /* [E, in, out] */
    const int32_t *offsets; /* [E + 1] */
    void *y;                /* [M, out] */
    void *stream;
    int32_t experts;
    moe4_dtype dtype;
    moe4_gemm_activation activation;
    moe4_schedule schedule; /* all but decode take wgmma if in and out are multiples of 8 */
} moe4_grouped_gemm_args;

MOE4_API moe4_status moe4_prepare_buckets(moe4_device *device,
                                          const moe4_prepare_buckets_args *args);
MOE4_API moe4_status moe4_permute(moe4_device *device, const moe4_permute_args *args);
MOE4_API moe4_status moe4_weighted_reduce(moe4_device *device,
                                          const moe4_weighted_reduce_args *args);
MOE4_API moe4_status moe4_unpermute(moe4_device *device, const moe4_unpermute_args *args);
MOE4_API moe4_status moe4_grouped_gemm(moe4_device *device, const moe4_grouped_gemm_args *args);

/* These read only the sizes and dtypes of `args`. The result, which may be 0, serves fewer tokens
 * too. */
MOE4_API moe4_status moe4_prepare_buckets_workspace_size(const moe4_device *device,
                                                         const moe4_prepare_buckets_args *args,
                                                         size_t *bytes);
MOE4_API moe4_status moe4_permute_workspace_size(const moe4_device *device,
                                                 const moe4_permute_args *args, size_t *bytes);
MOE4_API moe4_status moe4_unpermute_workspace_size(const moe4_device *device,
                                                   const moe4_unpermute_args *args, size_t *bytes);

/* ---- NVFP4 on buffers ---- */

/* Here and for the affine operators, a matrix has up to MOE4_MAX_TOKENS rows and MOE4_MAX_WIDTH
 * columns. Buffers are in the device's memory, and no output may overlap another buffer. On the GPU
 * a call only enqueues work, and bf16 values, codes and packed words are aligned to 16 bytes.
 *
 * NVFP4 columns are a multiple of 16. `codes` is bytes [rows, columns / 2]. Scales are E4M3: plain,
 * [rows, columns / 16], or in tiles of 128 x 4 whose padding is written as zeros. An input or
 * global scale is a positive, normal float, and has no default. */

MOE4_API moe4_status moe4_nvfp4_tiled_scales_size(int64_t rows, int64_t columns, size_t *bytes);

typedef struct moe4_nvfp4_dequantize_args {
    size_t size;
    int64_t rows;
    int64_t columns;
    float global_scale;
    const void *codes;
    const void *scales; /* plain */
    void *values;       /* bf16 [rows, columns]: (code * scale) * global_scale */
    void *stream;
} moe4_nvfp4_dequantize_args;

MOE4_API moe4_status moe4_nvfp4_dequantize(moe4_device *device,
                                           const moe4_nvfp4_dequantize_args *args);

typedef struct moe4_nvfp4_weight_args {
    size_t size;
    int64_t rows;
    int64_t columns;
    const void *codes;
    const void *scales;
    void *out_codes; /* a copy */
    void *out_scales;
    void *stream;
} moe4_nvfp4_weight_args;

/* From plain scales to tiled ones, and back. */
MOE4_API moe4_status moe4_nvfp4_prepare_weight(moe4_device *device,
                                               const moe4_nvfp4_weight_args *args);
MOE4_API moe4_status moe4_nvfp4_restore_weight(moe4_device *device,
                                               const moe4_nvfp4_weight_args *args);

typedef struct moe4_nvfp4_quantize_args {
    size_t size;
    int64_t rows;
    int64_t columns;
    float input_scale; /* x is about code * scale * input_scale */
    const void *x;     /* bf16 [rows, columns] */
    void *codes;
    void *scales; /* tiled; NaN for a block that holds a NaN or an Inf */
    void *stream;
} moe4_nvfp4_quantize_args;

MOE4_API moe4_status moe4_nvfp4_quantize(moe4_device *device, const moe4_nvfp4_quantize_args *args);

typedef struct moe4_gated_activation_args {
    size_t size;
    int64_t rows;
    int64_t columns;
    moe4_activation activation;
    float activation_limit; /* as a layer's */
    const void *g;          /* bf16 [rows, columns], as are u and h */
    const void *u;
    void *h;
    void *stream;
} moe4_gated_activation_args;

MOE4_API moe4_status moe4_gated_activation(moe4_device *device,
                                           const moe4_gated_activation_args *args);

typedef struct moe4_nvfp4_gated_quantize_args {
    size_t size;
    int64_t rows;
    int64_t columns;
    moe4_activation activation;
    float activation_limit;
    float input_scale;
    const void *g;
    const void *u;
    void *codes;
    void *scales; /* tiled */
    void *stream;
} moe4_nvfp4_gated_quantize_args;

/* The bits of moe4_gated_activation and then moe4_nvfp4_quantize. */
MOE4_API moe4_status moe4_nvfp4_gated_quantize(moe4_device *device,
                                               const moe4_nvfp4_gated_quantize_args *args);

typedef struct moe4_nvfp4_norm_quantize_args {
    size_t size;
    int64_t rows;
    int64_t columns;
    float epsilon;
    float input_scale;
    const void *x;      /* bf16 [rows, columns] */
    const void *weight; /* bf16 [columns] */
    float *inverse_rms; /* [rows]: 1 / sqrt(mean(x^2) + epsilon) */
    void *codes;
    void *scales; /* tiled */
    void *stream;
} moe4_nvfp4_norm_quantize_args;

/* Quantizes bf16((x * inverse_rms) * weight). */
MOE4_API moe4_status moe4_nvfp4_norm_quantize(moe4_device *device,
                                              const moe4_nvfp4_norm_quantize_args *args);

/* ---- Affine weights on buffers ---- */

/* The layout is MLX's. `bits` is 2, 3, 4, 5, 6 or 8, and a packed row is columns * bits / 32 words.
 * Columns are a multiple of 32, and of `group_size`, which is 32, 64 or 128. A row has
 * columns / group_size scales and as many offsets, in `scale_dtype`: bf16, f16 or f32. */

typedef struct moe4_affine_pack_args {
    size_t size;
    int64_t rows;
    int64_t columns;
    int32_t bits;
    const uint8_t *codes; /* [rows, columns]; only the low `bits` of each count */
    uint32_t *packed;
    void *stream;
} moe4_affine_pack_args;

MOE4_API moe4_status moe4_affine_pack(moe4_device *device, const moe4_affine_pack_args *args);

typedef struct moe4_affine_unpack_args {
    size_t size;
    int64_t rows;
    int64_t columns;
    int32_t bits;
    const uint32_t *packed;
    uint8_t *codes; /* [rows, columns] */
    void *stream;
} moe4_affine_unpack_args;

MOE4_API moe4_status moe4_affine_unpack(moe4_device *device, const moe4_affine_unpack_args *args);

typedef struct moe4_affine_dequantize_args {
    size_t size;
    int64_t rows;
    int64_t columns;
    int32_t bits;
    int32_t group_size;
    moe4_dtype scale_dtype;
    const uint32_t *packed;
    const void *scales;
    const void *offsets;
    void *values; /* bf16 [rows, columns]: q * scale + offset, as a layer multiplies it */
    void *stream;
} moe4_affine_dequantize_args;

MOE4_API moe4_status moe4_affine_dequantize(moe4_device *device,
                                            const moe4_affine_dequantize_args *args);

typedef struct moe4_affine_pair_args {
    size_t size;
    int64_t tokens;
    int64_t hidden;
    int64_t intermediate; /* from 1 */
    int32_t top_k;        /* at most `experts` */
    int32_t experts;
    int32_t bits;
    int32_t group_size;
    moe4_dtype scale_dtype;
    moe4_activation activation;
    float activation_limit;
    const void *x;               /* bf16 [T, H] */
    const int32_t *ids;          /* [T, k]; one below 0 or from `experts` up gives zeros */
    const uint32_t *gate_packed; /* each of the six has E * I rows, for H columns */
    const void *gate_scales;
    const void *gate_offsets;
    const uint32_t *up_packed;
    const void *up_scales;
    const void *up_offsets;
    void *g; /* bf16 [T, k, I], as are u and h */
    void *u;
    void *h; /* NULL: not wanted */
    void *stream;
} moe4_affine_pair_args;

/* The gate and up projections of each route, summed by lanes with the weights in f32. */
MOE4_API moe4_status moe4_affine_pair(moe4_device *device, const moe4_affine_pair_args *args);

/* ---- Checkpoints ---- */

typedef struct moe4_checkpoint moe4_checkpoint;

typedef struct moe4_checkpoint_info {
    size_t size;
    const char *model_type; /* these live as long as the checkpoint */
    const int32_t *layers;  /* the numbers of the layers that have experts, ascending */
    int32_t layer_count;
    int32_t experts;
    int64_t hidden;
    int64_t intermediate;
    int32_t top_k; /* 0 if the config does not say */
    int32_t reserved;
} moe4_checkpoint_info;

/* `folder` holds config.json and one or more .safetensors files, which are mapped, not read. */
MOE4_API moe4_status moe4_checkpoint_open(const char *folder, moe4_checkpoint **checkpoint);

/* A model_type that moe4 does not know is refused, since its block may differ in any way. `like`
 * names a known one, as which it is then read. NULL: the config's own. */
MOE4_API moe4_status moe4_checkpoint_open_like(const char *folder, const char *like,
                                               moe4_checkpoint **checkpoint);
MOE4_API void moe4_checkpoint_close(moe4_checkpoint *checkpoint);
MOE4_API moe4_status moe4_checkpoint_describe(const moe4_checkpoint *checkpoint,
                                              moe4_checkpoint_info *info);

/* Sets `layer` to the one whose MoE block a tensor of this name belongs to, or else to -1. moe4
 * reads or refuses each such tensor, and leaves all others to the rest of the model. */
MOE4_API moe4_status moe4_checkpoint_block_of(const moe4_checkpoint *checkpoint, const char *tensor,
                                              int32_t *layer);

/* Fills `desc`, whose `size` the caller has set, with the layer's whole block. What it points to
 * lives until the layer is released or the checkpoint closed. If the router cannot be read it has
 * none, and if another part cannot, only the routed experts. One thread at a time may call these
 * three functions on a checkpoint. */
MOE4_API moe4_status moe4_checkpoint_layer(moe4_checkpoint *checkpoint, int32_t layer,
                                           moe4_layer_desc *desc);

/* Fails, with the cause, if that `desc` has no router: a setting of the router is unsupported, or a
 * tensor of the block is missing or wrong. */
MOE4_API moe4_status moe4_checkpoint_require_router(moe4_checkpoint *checkpoint, int32_t layer);

/* Gives back the memory that reading the layer took. Destroy its CPU layers first. It can be asked
 * for again, and one that was not read is harmless. */
MOE4_API void moe4_checkpoint_release_layer(moe4_checkpoint *checkpoint, int32_t layer);

/* For the linear layers outside the blocks. If `tensor` holds part of a quantized one's weights,
 * sets `shape` to its rows and columns and, unless `weights` is NULL, writes it there in bf16.
 * Else, and for MLX's, `shape` is 0 by 0. As with layers, one thread at a time may call it. */
MOE4_API moe4_status moe4_checkpoint_dequantize(moe4_checkpoint *checkpoint, const char *tensor,
                                                int64_t *shape, void *weights);

/* ---- Judging someone else's output ---- */

typedef enum moe4_ruling {
    MOE4_RULING_WRONG = 0,
    MOE4_RULING_ROUNDING = 1, /* within the roundings that a correct kernel may make */
    MOE4_RULING_EXACT = 2     /* the bits of a recipe: one of moe4's, or another project's kernel */
} moe4_ruling;

/* Tensors are in host memory. W is the block's width. A dtype is bf16, f16, f32 or f64. */
typedef struct moe4_judge_args {
    size_t size;
    const moe4_layer_desc *desc; /* its variant is not read */
    moe4_checkpoint *checkpoint; /* if not NULL, the report tells the health of its `layer` */
    int64_t tokens;              /* from 1 */
    const void *x;               /* [T, W] */
    const void *router_x;        /* like x, and what the router sees in its place; NULL: x */
    const void *y;               /* [T, W], the candidate */
    const int32_t *ids;          /* [T, k]; NULL: the router's, or at a near tie those that fit y */
    const float *weights;        /* [T, k]; NULL: the router's, for those ids */
    int32_t top_k;               /* of `ids` */
    int32_t layer;
    moe4_dtype x_dtype;
    moe4_dtype y_dtype;
    int32_t activation_bits;  /* of the candidate's kernel, 16, 8 or 4; 0: whichever y shows */
    int32_t without_shared;   /* if not 0, y leaves out the shared expert */
    int32_t trust_routes;     /* if not 0, routes that are not the router's are no fault */
    int32_t any_quantizer;    /* if not 0, 4 bits pass by the wide bound of any quantizer's noise */
    const int32_t *token_ids; /* [T], for a router with token_experts, unless routes are trusted */
    const char *expect;       /* a recipe, without whose bits y is wrong; NULL: any correct y */
    /* The tokens of each of the kernel's calls, whose bits may follow their size and routes. NULL:
     * it had one. The last may have had more tokens than x has, and their ids may then be given. */
    const int64_t *call_tokens;
    int64_t calls;
    const int32_t *cut_ids; /* [the calls' tokens - T, k]; may be NULL */
} moe4_judge_args;

/* A judgement borrows nothing from the arguments. */
typedef struct moe4_judgement moe4_judgement;

/* The strings live as long as the judgement. */
typedef struct moe4_judgement_info {
    size_t size;
    moe4_ruling ruling;
    int32_t activation_bits; /* with which y was judged */
    double error;            /* relative L2, of y's finite values against float64 */
    const char *recipe;      /* the first that gives these bits; NULL unless exact */
    const char *fault;       /* "gate_up_swapped"; NULL unless wrong, and if none fits */
    const char *text;        /* the report, for people */
    const char *json;        /* and for programs */
    const char *setting;     /* of `recipe`, or of `expect`; NULL if its bits depend on none */
    int64_t differing;       /* the values of y that are not those of `expect` */
    int64_t first_differing; /* an index into y; -1 if there is none */
} moe4_judgement_info;

/* `cpu` is a CPU device, whose profile decides what is exact. A wrong y is no failure. */
MOE4_API moe4_status moe4_judge(moe4_device *cpu, const moe4_judge_args *args,
                                moe4_judgement **judgement);
MOE4_API moe4_status moe4_judgement_describe(const moe4_judgement *judgement,
                                             moe4_judgement_info *info);
MOE4_API void moe4_judgement_destroy(moe4_judgement *judgement);

#ifdef __cplusplus
}
#endif

#endif
