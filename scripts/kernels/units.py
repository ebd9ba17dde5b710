"""Tabulates the GPU's approximate units, and the activations that are built on them.

python -m scripts.kernels.units FOLDER RELEASE
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from safetensors.torch import save_file
from torch import Tensor

_BLOCK = 1024
_FAST_SILU = """{{ .reg .f32 t; mul.f32 t, $1, {factor}; mul.f32 t, t, 0f3FB8AA3B;
    ex2.approx.ftz.f32 t, t; add.f32 t, t, 0f3F800000; div.approx.f32 $0, $1, t; }}"""
_MINUS_1, _MINUS_1_702 = "0fBF800000", "0fBFD9DB23"


@triton.jit
def _map(
    inputs: tl.tensor, outputs: tl.tensor, alpha: tl.tensor, WHAT: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(inputs + at)
    if WHAT == "silu":
        result = g / (1.0 + tl.exp(-g * alpha))
    elif WHAT == "sigmoid":
        result = tl.sigmoid(g)
    elif WHAT == "reciprocal":
        result = 1.0 / (g * (1.0 / 448.0))
    elif WHAT == "power":
        result = tl.math.exp2(tl.ceil(tl.log2(g * (1.0 / 448.0))))
    elif WHAT == "log2":
        result = tl.log2(g)
    else:
        result = tl.inline_asm_elementwise(WHAT, "=f,f", [g], tl.float32, True, 1)
    tl.store(outputs + at, result)


def _triton(what: str, inputs: Tensor, alpha: float = 1.0) -> Tensor:
    outputs = torch.empty_like(inputs)
    _map[(len(inputs) // _BLOCK,)](inputs, outputs, alpha, what, _BLOCK)
    return outputs


def _floats(bits: Any) -> Tensor:
    return torch.from_numpy(np.asarray(bits, np.uint32).view(np.float32)).cuda()


def _deviations(instruction: str, exact: Callable[[Any], Any], inputs: Tensor) -> Tensor:
    """The result's bits, less those of the exact one rounded to f32."""
    nearest = exact(inputs.cpu().numpy().astype(np.float64)).astype(np.float32)
    found = _triton(f"{instruction}.f32 $0, $1;", inputs).cpu()
    steps = found.view(torch.int32) - torch.from_numpy(nearest).view(torch.int32)
    return steps.to(torch.int8) if steps.abs().max() < 128 else steps


def _tables() -> dict[str, Callable[[], Tensor]]:
    narrow = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16).cuda()
    g = narrow.float()
    binade = _floats(0x3F800000 + np.arange(1 << 23))
    scattered = _floats(0x30000000 + 293 * np.arange(1 << 20))  # from 2^-31 to 48
    near_powers = _floats((np.arange(64, 160)[:, None] << 23) + np.arange(-32, 96)).flatten()

    def tanh_of_fused(a: Tensor, b: Tensor) -> Tensor:
        return torch.tanh((a.double() * b.double() + g.double()).float() * 0.7978845608028654)

    def vllm(name: str, inputs: Tensor) -> Tensor:
        import vllm._custom_ops  # noqa: F401

        outputs = torch.empty_like(inputs).view(-1, 256)
        gate_up = torch.cat([inputs.view(-1, 256), torch.ones_like(outputs)], 1)
        getattr(torch.ops._C, f"{name}_and_mul")(outputs, gate_up)
        return outputs.flatten()

    tables: dict[str, Callable[[], Tensor]] = {
        "exp": lambda: torch.exp(-g),
        "exp_1702": lambda: torch.exp(-g * 1.702),
        "erf": lambda: torch.erf(g * 0.7071067811865476),
        "tanh": lambda: tanh_of_fused(g * g * g, torch.full_like(g, 0.044715)),
        "tanh_humming": lambda: tanh_of_fused(0.044715 * g * g, g),
        "triton_silu": lambda: _triton("silu", g),
        "triton_silu_1702": lambda: _triton("silu", g, 1.702),
        "fast_sigmoid": lambda: _triton("sigmoid", g),
        "fast_sigmoid_1702": lambda: _triton("sigmoid", g * 1.702),
        "fast_silu": lambda: _triton(_FAST_SILU.format(factor=_MINUS_1), g),
        "fast_silu_1702": lambda: _triton(_FAST_SILU.format(factor=_MINUS_1_702), g),
        "reciprocal_of_scale": lambda: _triton("reciprocal", g),
        "triton_power_of_two": lambda: _triton("power", g),
        "triton_log2_near_powers": lambda: _triton("log2", near_powers),
        "log2_near_powers": lambda: torch.log2(near_powers),
        "gelu": lambda: F.gelu(g),
        "gelu_tanh": lambda: F.gelu(g, approximate="tanh"),
        "torch_silu": lambda: F.silu(narrow),
        "torch_gelu": lambda: F.gelu(narrow),
        "torch_gelu_tanh": lambda: F.gelu(narrow, approximate="tanh"),
        "torch_sigmoid": lambda: torch.sigmoid(narrow),
        "ex2_steps": lambda: _deviations("ex2.approx.ftz", np.exp2, binade),
        "ex2_negative_steps": lambda: _deviations("ex2.approx.ftz", np.exp2, -binade),
        "ex2_scattered_steps": lambda: _deviations("ex2.approx.ftz", np.exp2, scattered),
        "ex2_scattered_negative_steps": lambda: _deviations("ex2.approx.ftz", np.exp2, -scattered),
        "rcp_steps": lambda: _deviations("rcp.approx.ftz", np.reciprocal, binade),
    }
    for name in ("silu", "gelu", "gelu_tanh"):
        tables[f"vllm_{name}"] = lambda name=name: vllm(name, narrow)  # type: ignore[misc]
        tables[f"vllm_{name}_f32"] = lambda name=name: vllm(name, g)  # type: ignore[misc]
    return tables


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
    tables = {}
    for name, compute in _tables().items():
        if name.startswith("vllm") or "--activations" not in sys.argv:
            try:
                tables[name] = compute().cpu()
            except Exception as error:
                print(f"FAILED units.{name}: {type(error).__name__}: {error}")
    save_file(
        tables, folder / f"units.{release}.safetensors", {k: str(v) for k, v in facts.items()}
    )


if __name__ == "__main__":
    main()
