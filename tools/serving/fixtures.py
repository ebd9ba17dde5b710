"""Write FOLDER/NAME/: a tiny whole model that the real tool quantized, attention too, with that
tool's values of the first layer's attention, and transformers' logits in f32 on its values.

python -m tools.serving.fixtures tests/data/models [NAME...]
"""

import copy
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from tools.checkpoints.models import Settings, Tensors, build
from tools.checkpoints.quantizers import (
    FP8,
    NVFP4,
    calibrate,
    compressed_matrix,
    linears_of,
    modelopt_matrix,
)

SIZES = (4, 2, 64, 32)
PROMPTS = (64, 8)
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def modelopt(model: Any, folder: Path, attention: Settings) -> Tensors:
    formats = {"*layers*": NVFP4, "*self_attn*": attention}
    rules: list[Settings] = [{"quantizer_name": "*", "enable": False}]
    for scope, format_ in formats.items():
        for kind in ("weight", "input"):
            rules.append({"quantizer_name": f"{scope}{kind}_quantizer*", "cfg": format_})
    rules.append({"quantizer_name": "*[kv]_bmm_quantizer", "cfg": FP8})
    rules.append({"quantizer_name": "*router*", "enable": False})
    config = {"algorithm": "max", "quant_cfg": rules}
    mtq.quantize(model, config, lambda calibrated: calibrated(torch.arange(32)[None]))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / "model.safetensors")
    return {name: modelopt_matrix(tensors, name) for name in tensors if name.endswith(".weight")}


def experts_as_linears(model: nn.Module) -> None:
    """As llm-compressor does before it quantizes."""
    for name, experts in list(model.named_modules()):
        if name.endswith(".experts"):
            stacks = (*experts.gate_up_proj.chunk(2, 1), experts.down_proj)
            matrices = {
                f"{expert}.{projection}.weight": matrix
                for projection, stack in zip(PROJECTIONS, stacks, strict=True)
                for expert, matrix in enumerate(stack)
            }
            model.set_submodule(name, linears_of(matrices))


def compressed_tensors(model: Any, folder: Path, attention: str) -> Tensors:
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    experts_as_linears(model)
    groups = {
        "attention": ct.preset_name_to_scheme(attention, ["re:.*self_attn.*proj$"]),
        "mlp": ct.preset_name_to_scheme("NVFP4", ["re:.*(gate|up|down)_proj$"]),
    }
    cache = ct.QuantizationArgs(num_bits=8, type="float", strategy="tensor")
    ct.apply_quantization_config(
        model, ct.QuantizationConfig(config_groups=groups, kv_cache_scheme=cache)
    )
    linears: dict[str, Any] = {}
    for name, module in model.named_modules():
        if hasattr(module, "k_scale"):
            module.k_scale.fill_(0.02)
            module.v_scale.fill_(0.03)
        elif hasattr(module, "weight_global_scale"):
            calibrate(linears.setdefault(name, module))
        elif hasattr(module, "weight_scale"):
            low, high = linears.setdefault(name, module).weight.aminmax(dim=1, keepdim=True)
            scale, _ = calculate_qparams(low, high, module.quantization_scheme.weights)
            module.weight_scale.copy_(scale)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(str(folder))
    tensors = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return {f"{name}.weight": compressed_values(linear) for name, linear in linears.items()}


def compressed_values(linear: Any) -> Tensor:
    if hasattr(linear, "weight_packed"):
        return compressed_matrix(linear)
    arguments = linear.quantization_scheme.weights
    return ct.dequantize(linear.weight, linear.weight_scale.float(), args=arguments)


MODELS: dict[str, tuple[str, Callable[[Any, Path], Tensors]]] = {
    "qwen3_moe_modelopt": ("qwen3_moe", partial(modelopt, attention=NVFP4)),
    "qwen3_moe_compressed": ("qwen3_moe", partial(compressed_tensors, attention="FP8_DYNAMIC")),
    "gemma4_modelopt": ("gemma4_text", partial(modelopt, attention=FP8)),
    "gemma4_compressed": ("gemma4", partial(compressed_tensors, attention="NVFP4")),
}


def assign(model: nn.Module, values: Tensors) -> None:
    for name, parameter in model.named_parameters():
        scope, _, stack = name.rpartition(".")
        if scope.endswith(".experts"):
            parts = PROJECTIONS[:2] if stack == "gate_up_proj" else PROJECTIONS[2:]
            for expert, matrix in enumerate(parameter):
                matrix.copy_(torch.cat([values[f"{scope}.{expert}.{p}.weight"] for p in parts]))
        elif name in values:
            parameter.copy_(values[name])


@torch.no_grad()
def write_model(name: str, folder: Path) -> None:
    model_type, quantize = MODELS[name]
    model = build(model_type, SIZES, mlp_only_layers=[])
    for path, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.normal_(0, (0.4 if "self_attn" in path else 1) / parameter.shape[-1] ** 0.5)
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        values = quantize(type(model).from_pretrained(saved), folder / "checkpoint")
    assign(model.float(), values)

    # The prompt that rounding disturbs least has no token near a tie of a router.
    prompts = torch.randint(3, 32, PROMPTS)
    logits = model(prompts).logits
    rounded = copy.deepcopy(model).bfloat16()(prompts).logits
    best = ((rounded - logits).norm(dim=2) / logits.norm(dim=2)).amax(1).argmin()
    expected = {key: values[key].bfloat16() for key in values if ".0.self_attn.o_proj" in key}
    expected |= {"input_ids": prompts[best].clone(), "logits": logits[best].clone()}
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    for model_name in sys.argv[2:] or MODELS:
        write_model(model_name, Path(sys.argv[1]) / model_name)
