"""Tabulates the GPU's approximate functions at every bf16, for scripts/units.py.

python -m scripts.kernels.units FOLDER RELEASE
"""

import sys
from pathlib import Path

import torch
import triton
import triton.language as tl
from safetensors.torch import save_file
from torch import Tensor

_BLOCK = 1024


@triton.jit
def _map(inputs: tl.tensor, outputs: tl.tensor, WHAT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(inputs + at)
    if WHAT == "sigmoid":  # noqa: SIM108
        result = tl.sigmoid(g)
    else:
        result = 1.0 / (g * (1.0 / 448.0))
    tl.store(outputs + at, result)


def _triton(what: str, inputs: Tensor) -> Tensor:
    outputs = torch.empty_like(inputs)
    _map[(len(inputs) // _BLOCK,)](inputs, outputs, what, _BLOCK)
    return outputs


def _tables() -> dict[str, Tensor]:
    g = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16).cuda().float()

    def tanh_of_fused(a: Tensor, b: Tensor) -> Tensor:
        return torch.tanh((a.double() * b.double() + g.double()).float() * 0.7978845608028654)

    return {
        "exp": torch.exp(-g),
        "exp_1702": torch.exp(-g * 1.702),
        "erf": torch.erf(g * 0.7071067811865476),
        "tanh": tanh_of_fused(g * g * g, torch.full_like(g, 0.044715)),
        "tanh_humming": tanh_of_fused(0.044715 * g * g, g),
        "fast_sigmoid": _triton("sigmoid", g),
        "fast_sigmoid_1702": _triton("sigmoid", g * 1.702),
        "reciprocal_of_scale": _triton("reciprocal", g),
    }


def main() -> None:
    folder, release = Path(sys.argv[1]), sys.argv[2]
    device = torch.cuda.get_device_properties(0)
    facts = {
        "device": device.name,
        "multiprocessors": device.multi_processor_count,
        "shared_memory": device.shared_memory_per_block_optin,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    tables = {name: table.cpu() for name, table in _tables().items()}
    save_file(
        tables, folder / f"units.{release}.safetensors", {k: str(v) for k, v in facts.items()}
    )


if __name__ == "__main__":
    main()
