/* The portable twins of every kernel but the experts' tensor-core GEMMs and those on wgmma. They
 * are one translation unit, since CUDA's headers take longer to read than most take to compile. */
#define MOE4_PORTABLE

/* Whatever the files below include must come first, outside their namespaces. */
#include "common/numeric/activation.h"
#include "common/numeric/affine.h"
#include "common/numeric/bf16.h"
#include "common/numeric/lanes.h"
#include "common/numeric/nvfp4_fast.h"
#include "common/numeric/rms_norm.h"
#include "common/operators/affine.h"
#include "kernels/builds.cuh"
#include "kernels/formats/packers.h"
#include "kernels/layer/combine.cuh"
#include "kernels/layer/combine.h"
#include "kernels/layer/counting_sort.cuh"
#include "kernels/layer/epilogue.cuh"
#include "kernels/layer/routes.cuh"
#include "kernels/operators/dense.h"
#include "kernels/operators/grouped_gemm_tiles.cuh"
#include "kernels/operators/matrix.h"
#include "kernels/ptx/ptx.cuh"
#include "kernels/ptx/wgmma.cuh"
#include "kernels/router/f32_logits.h"
#include "kernels/router/route.h"

#include <cuda_fp16.h>

namespace affine_operators_file {
#include "kernels/operators/affine_operators.cu"
}
namespace bucket_file {
#include "kernels/layer/bucket.cu"
}
namespace bucket_lists_file {
#include "kernels/operators/bucket_lists.cu"
}
namespace combine_file {
#include "kernels/layer/combine.cu"
}
namespace f32_logits_file {
#include "kernels/router/f32_logits.cu"
}
namespace grouped_gemm_file {
#include "kernels/operators/grouped_gemm.cu"
}
namespace lanes_file {
#include "kernels/layer/lanes.cu"
}
namespace nvfp4_operators_file {
#include "kernels/operators/nvfp4_operators.cu"
}
namespace pack_file {
#include "kernels/formats/pack.cu"
}
namespace permute_file {
#include "kernels/operators/permute.cu"
}
namespace prepare_file {
#include "kernels/layer/prepare.cu"
}
namespace read_file {
#include "kernels/operators/read.cu"
}
namespace router_norm_file {
#include "kernels/router/router_norm.cu"
}
namespace step_file {
#include "kernels/operators/step_sm90a.cu"
}
namespace top_k_file {
#include "kernels/router/top_k.cu"
}
