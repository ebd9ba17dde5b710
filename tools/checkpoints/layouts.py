"""Write FOLDER/NAME/ for each layout: a block that the real tool quantized, that tool's values of
each matrix as [experts, rows, columns], and transformers' output in f32 on those values.

python -m tools.checkpoints.layouts tests/data/layouts [NAME...]
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tools.checkpoints import quantizers
from tools.checkpoints.models import (
    Settings,
    Tensors,
    block_of,
    build,
    layer_of,
    router_of,
    write_expected,
)
from tools.checkpoints.quantizers import FP8, NVFP4

Writer = Callable[[Any, Path, Path], Tensors]

NARROW = (3, 2, 48, 32)
GROUPS_OF_32 = (3, 2, 64, 32)
SQUARE = (2, 1, 64, 64)
WIDE = (2, 1, 128, 32)
LATENT: Settings = {"moe_latent_size": 32}
F16: Settings = {"dtype": torch.float16}
F32: Settings = {"dtype": torch.float32}


def modelopt(formats: dict[str, Settings]) -> Writer:
    return partial(quantizers.modelopt, formats=formats)


def compressed(scheme: str) -> Writer:
    return partial(quantizers.compressed_tensors, scheme=scheme)


def mlx(
    mode: str, bits: int, group: int, global_scale: bool = False, **overrides: Settings | bool
) -> Writer:
    settings = {"mode": mode, "bits": bits, "group_size": group, "global_scale": global_scale}
    return partial(quantizers.mlx, settings=settings, overrides=overrides)


def affine(bits: int, group: int) -> Settings:
    return {"bits": bits, "group_size": group}


W4A4 = modelopt({"*.experts.*weight_quantizer*": NVFP4, "*.experts.*input_quantizer*": NVFP4})
W4A16 = modelopt({"*.experts.*weight_quantizer*": NVFP4})
MIXED = modelopt(
    {
        "*.experts.*weight_quantizer*": NVFP4,
        "*.experts.*input_quantizer*": NVFP4,
        "*shared_experts*weight_quantizer": FP8,
        "*shared_experts*input_quantizer": FP8,
    }
)
OVERRIDDEN = mlx("affine", 3, 32, up_proj=affine(5, 128), gate=affine(6, 64), down_proj=False)

LAYOUTS: dict[str, tuple[Writer, str, tuple[int, int, int, int], Settings]] = {
    "modelopt": (W4A4, "gemma4_text", NARROW, {}),
    "modelopt_granite": (W4A16, "granitemoe", (3, 2, 48, 16), {}),
    "modelopt_llama4": (W4A4, "llama4_text", (3, 1, 32, 16), {}),
    "modelopt_gpt_oss": (W4A16, "gpt_oss", (3, 2, 32, 32), {}),
    "modelopt_mixed": (MIXED, "nemotron_h", NARROW, LATENT),
    "compressed_nvfp4": (compressed("NVFP4"), "glm4_moe", NARROW, {}),
    "compressed_nvfp4a16": (compressed("NVFP4A16"), "mixtral", NARROW, {}),
    "mlx_affine4": (mlx("affine", 4, 64), "gemma4_text", SQUARE, {}),
    "mlx_affine2_f32": (mlx("affine", 2, 32), "nemotron_h", GROUPS_OF_32, F32),
    "mlx_affine8_f16": (mlx("affine", 8, 32), "qwen3_next", GROUPS_OF_32, F16),
    "mlx_overrides": (OVERRIDDEN, "olmoe", WIDE, {}),
    "mlx_nvfp4": (mlx("nvfp4", 4, 16), "granitemoe", SQUARE, {}),
    "mlx_nvfp4_global": (mlx("nvfp4", 4, 16, global_scale=True), "llama4", (3, 1, 32, 16), {}),
    "mlx_mxfp4": (mlx("mxfp4", 4, 32), "gpt_oss", GROUPS_OF_32, {}),
    "gpt_oss": (quantizers.gpt_oss, "gpt_oss", SQUARE, {}),
    "plain_f16": (quantizers.plain, "qwen3_moe", (3, 2, 48, 16), F16),
    "plain_f32": (quantizers.plain, "llama4_text", (3, 1, 32, 16), F32),
}


def expert_matrices(experts: Any) -> Tensors:
    """Views of the routed experts' parameters, as [experts, rows, columns]."""
    if not hasattr(experts, "gate_up_proj"):
        return {"up": experts.up_proj, "down": experts.down_proj}
    both, down, kind = experts.gate_up_proj, experts.down_proj, type(experts).__name__
    if kind.startswith("GptOss"):
        return {"gate": both.mT[:, ::2], "up": both.mT[:, 1::2], "down": down.mT}
    if kind.startswith("Llama4"):
        both, down = both.mT, down.mT
    return dict(zip(("gate", "up", "down"), (*both.chunk(2, 1), down), strict=True))


def matrices_of(block: Any) -> Tensors:
    """Views of every matrix of a block, under the names of moe4's roles."""
    router: Any = router_of(block)
    shared = getattr(block, "shared_expert", None) or getattr(block, "shared_experts", None)
    linears = {
        "router": getattr(router, "proj", router),
        "shared_logit": getattr(block, "shared_expert_gate", None),
        "latent_in": getattr(block, "fc1_latent_proj", None),
        "latent_out": getattr(block, "fc2_latent_proj", None),
        **{f"shared_{p}": getattr(shared, f"{p}_proj", None) for p in ("gate", "up", "down")},
    }
    dense = {role: m.weight[None] for role, m in linears.items() if m and hasattr(m, "weight")}
    return expert_matrices(block.experts) | dense


def readings(values: Tensors) -> Iterator[Tensor]:
    """Every way in which a tensor might hold a matrix."""
    for tensor in (tensor.float() for tensor in values.values() if tensor.dim() >= 2):
        for slab in tensor.reshape(-1, *tensor.shape[-2:]):
            for matrix in (slab, slab.T):
                yield from (matrix, *matrix.chunk(2), matrix[::2], matrix[1::2])


def nearest(original: Tensor, values: Tensors) -> Tensor:
    """By value, not by name, so that this shares no belief about names with moe4's reader."""
    candidates = (matrix for matrix in readings(values) if matrix.shape == original.shape)
    found = min(candidates, key=lambda matrix: float((matrix - original).norm()))
    if (found - original).norm() > 0.5 * original.norm():
        raise ValueError("the tool wrote nothing like this matrix")
    return found


@torch.no_grad()
def write_layout(name: str, folder: Path) -> None:
    write, model_type, sizes, changes = LAYOUTS[name]
    model = build(model_type, sizes, **changes)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        values = write(model, Path(saved), folder)
    matrices = matrices_of(block_of(layer_of(model).float()))
    for stack in matrices.values():
        stack.copy_(torch.stack([nearest(matrix, values) for matrix in stack]))
    write_expected(model, folder, {role: m.contiguous().clone() for role, m in matrices.items()})


if __name__ == "__main__":
    for layout in sys.argv[2:] or LAYOUTS:
        write_layout(layout, Path(sys.argv[1]) / layout)
