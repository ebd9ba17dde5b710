"""Writes what the real tools make of small inputs, for the tests of `moe4 quantize`.

python -m tools.real_quantizers.fixtures tests/data/quantize
"""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from tools.real_quantizers import inputs, quantizers
from tools.real_quantizers.quantizers import Tensors, read_folder, routed

# One for each way in which a checkpoint arranges its experts, or a tool its result.
FAMILIES = ("gemma4_text", "qwen3_next", "mixtral", "granitemoe", "nemotron_h", "gpt_oss", "llama4")
# Besides one layer's experts: the tensors that mlx-lm converts.
CONVERTED = re.compile(r"norm\.weight|conv1d")


def save(tensors: Tensors, path: Path) -> None:
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path)


def write_edges(dtype: torch.dtype, path: Path) -> None:
    """Each kind of matrix for NVFP4. A row's affine codes depend on no other, so they share one."""
    tensors: Tensors = {}

    def add(prefix: str, pieces: Tensors) -> None:
        tensors.update({f"{prefix}.{suffix}": tensor for suffix, tensor in pieces.items()})

    matrices = inputs.edge_matrices(dtype, 7, 128)
    for name, matrix in matrices.items():
        tensors[name] = matrix
        add(f"{name}.modelopt", quantizers.modelopt_matrix(matrix, matrix))
        add(f"{name}.compressed-tensors", quantizers.compressed_tensors_matrix(matrix, matrix))
    rows = dict(halves=7, wide=4, flat=3, ties=1, normal=1, tiny=1, subnormal=1, huge=1)
    tensors["affine"] = torch.cat([matrices[name][:count] for name, count in rows.items()])
    for bits, size in quantizers.AFFINE:
        add(f"affine.mlx-{bits}-{size}", quantizers.mlx_matrix(tensors["affine"], bits, size))
    save(tensors, path)


def write_family(family: str, source: Path, folder: Path) -> None:
    def kept(tensors: Tensors, converted: bool = False) -> Tensors:
        return {
            name: tensor
            for name, tensor in tensors.items()
            if ("layers.1." in name and name in routed(tensors))
            or (converted and CONVERTED.search(name))
        }

    inputs.save_model(family, source)
    converted = family == "qwen3_next"
    (folder / "bf16").mkdir(parents=True, exist_ok=True)
    shutil.copy(source / "config.json", folder / "bf16")
    save(kept(read_folder(source), converted), folder / "bf16/model.safetensors")
    save(kept(quantizers.modelopt_model(family, source)), folder / "modelopt.safetensors")
    save(kept(quantizers.mlx_model(family, source, 4, 32), converted), folder / "mlx.safetensors")
    if family != "gpt_oss":
        tensors = kept(quantizers.compressed_tensors_model(family, source))
        save(tensors, folder / "compressed-tensors.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as work:
        for family in FAMILIES:
            write_family(family, Path(work, family), folder / family)
    for name, dtype in dict(BF16=torch.bfloat16, F16=torch.float16, F32=torch.float32).items():
        write_edges(dtype, folder / f"edges-{name}.safetensors")


if __name__ == "__main__":
    main()
