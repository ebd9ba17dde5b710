"""Record what MLX, torchao and ModelOpt make of small seeded inputs, for the operators' tests."""

import argparse
from itertools import product
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file
from torch import Tensor
from torchao.prototype.mx_formats.utils import to_blocked

TILED_SHAPES = [(1, 1), (128, 5), (130, 8), (257, 3)]
WIDTHS = [2, 3, 4, 5, 6, 8]
GROUP_SIZES = [32, 64, 128]
SCALE_DTYPES = {
    "BF16": (mx.bfloat16, torch.bfloat16),
    "F16": (mx.float16, torch.float16),
    "F32": (mx.float32, torch.float32),
}
AFFINE_ROWS, AFFINE_COLUMNS = 2, 640


def tiles() -> dict[str, Tensor]:
    tensors = {}
    for index, shape in enumerate(TILED_SHAPES):
        plain = torch.randint(1, 127, shape, dtype=torch.uint8)
        tensors[f"tiles.{index}.plain"] = plain
        tensors[f"tiles.{index}.tiled"] = to_blocked(plain)
    return tensors


def nvfp4() -> dict[str, Tensor]:
    x = (torch.randn(130, 80) * torch.randn(130, 1).exp()).bfloat16()
    quantized, scales, factor = NVFP4QTensor.quantize(x, 16)
    return {
        "nvfp4.x": x,
        "nvfp4.input_scale": factor,
        "nvfp4.codes": quantized._quantized_data,
        "nvfp4.tiled": to_blocked(scales.view(torch.uint8)),
    }


def to_torch(array: mx.array, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.array(array.astype(mx.float32))).to(dtype)


def affine(x: mx.array, bits: int, group_size: int, dtype_name: str) -> dict[str, Tensor]:
    mlx_dtype, torch_dtype = SCALE_DTYPES[dtype_name]
    weights = mx.random.normal((AFFINE_ROWS, AFFINE_COLUMNS)).astype(mlx_dtype)
    packed, scales, offsets = mx.quantize(weights, group_size, bits)
    # On the CPU, MLX rounds q * scale before it adds the offset. That changes nothing in f32 with
    # scales of at most 16 significant bits.
    scales, offsets = scales.astype(mx.float32), offsets.astype(mx.float32)
    scales = (scales.view(mx.uint32) >> 8 << 8).view(mx.float32)
    codes = mx.dequantize(packed, mx.ones_like(scales), mx.zeros_like(offsets), group_size, bits)
    values = mx.dequantize(packed, scales, offsets, group_size, bits)
    products = mx.quantized_matmul(x, packed, scales, offsets, True, group_size, bits)
    tensors = {
        "packed": torch.from_numpy(np.array(packed)),
        "scales": to_torch(scales, torch_dtype),
        "offsets": to_torch(offsets, torch_dtype),
        "codes": to_torch(codes, torch.uint8),
        "values": to_torch(values, torch.bfloat16),
        "products": to_torch(products, torch.float32),
    }
    return {f"affine.{bits}.{group_size}.{dtype_name}.{k}": v for k, v in tensors.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a .safetensors file")
    output = parser.parse_args().output
    torch.manual_seed(0)
    mx.random.seed(0)
    x = mx.random.normal((1, AFFINE_COLUMNS)).astype(mx.bfloat16).astype(mx.float32)
    tensors = tiles() | nvfp4() | {"affine.x": to_torch(x, torch.bfloat16)}
    for bits, group_size, dtype_name in product(WIDTHS, GROUP_SIZES, SCALE_DTYPES):
        tensors |= affine(x, bits, group_size, dtype_name)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, output)


if __name__ == "__main__":
    main()
