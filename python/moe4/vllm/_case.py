"""Saves a token that the audit found wrong, with its experts, for `moe4 diff` and `explain`."""

import json
import math
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from moe4._errors import UnsupportedError
from moe4._weights import Bank, SharedExpert, block_side
from moe4.vllm._mailbox import Token

_BLOCKS = {"nemotron_h": "mixer", "llama4_text": "feed_forward"}
_FP8 = {"num_bits": 8, "type": "float"}
_INPUTS: dict[str, dict[str, Any]] = {
    "group": {"strategy": "group", "group_size": 128, "dynamic": True},
    "power_of_two": {
        "strategy": "group",
        "group_size": 128,
        "dynamic": True,
        "scale_dtype": "torch.uint8",
    },
    "token": {"strategy": "token", "dynamic": True},
    "static": {"strategy": "tensor", "dynamic": False},
}


def _activation(options: dict[str, Any]) -> dict[str, Any] | None:
    """As a config states it, with a model_type if only some have it. None if none does."""
    name, limit = options["activation"], options.get("activation_limit")
    alpha, up_limit = options.get("activation_alpha"), options.get("activation_up_limit")
    if name == "clamped_swiglu" and options.get("activation_offset") in (None, 1):
        return dict(model_type="gpt_oss", swiglu_limit=limit, swiglu_alpha=alpha or 1.702)
    if name == "clamped_swiglu" or alpha not in (None, 1):
        return None
    if name == "clamped_silu":
        return dict(model_type="hy_v4", swiglu_limit=limit)
    if name == "silu_then_clamp":
        return dict(model_type="bailing_hybrid", expert_swiglu_limit_list=[limit])
    if name == "soft_capped_silu":
        caps = dict(activation_situ_beta=limit, activation_situ_linear_beta=up_limit)
        finite = {key: cap for key, cap in caps.items() if cap != math.inf}
        return dict(model_type="kimi_linear", hidden_act="situ") | finite
    return dict.fromkeys(("hidden_act", "mlp_hidden_act"), name.replace("_tanh", "_pytorch_tanh"))


def family_for(banks: Any, options: dict[str, Any], shared: SharedExpert | None) -> dict[str, Any]:
    """The keys of a config under which moe4 reads such experts, whatever their model."""
    gate, up, _ = banks
    stated = _activation(options)
    traits = {
        (stated or {}).get("model_type"): True,
        "nemotron_h": gate is None,
        "llama4_text": options["weights_scale_input"],
        "qwen3_next" if shared and shared.logit else "lara_mini": shared,
    }
    families = [family for family, is_needed in traits.items() if family and is_needed]
    if not stated or len(families) > 1 or (up.biases is not None and families != ["gpt_oss"]):
        raise UnsupportedError("moe4_audit has no checkpoint format in which to save these experts")
    return stated | {"model_type": families[0] if families else "qwen3_moe"}


def _tensor(array: Any) -> torch.Tensor:
    tensor = torch.from_numpy(np.array(array, order="C"))
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def _fp8_weights(banks: list[Any]) -> dict[str, Any]:
    if banks[0].scales is None:
        return _FP8 | {"strategy": "tensor"}
    sides = [
        max(block_side("scales", bank.weights.shape[at], bank.scales.shape[at]) for bank in banks)
        for at in (1, 2)
    ]
    if sides[0] == 1 and all(bank.scales.shape[2] == 1 for bank in banks):
        return _FP8 | {"strategy": "channel"}
    return _FP8 | {"strategy": "block", "block_structure": sides}


def _quantization(banks: list[Any]) -> dict[str, Any]:
    """In the words of a tool that can state it. Only compressed-tensors has every scaling."""
    up = banks[-2]
    if up.format == "bf16":
        return {}
    if up.format == "nvfp4":
        return {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    if up.format == "mxfp8":
        return {"quantization": {"mode": "mxfp8", "bits": 8, "group_size": 32}}
    if up.format == "fp8":
        name, weights = "float-quantized", _fp8_weights(banks)
    elif up.format == "mxfp4":
        name = "mxfp4-pack-quantized"
        weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    else:
        return {"quantization": {"bits": int(up.format[-1]), "group_size": 32}}
    inputs = _FP8 | _INPUTS[up.input_scaling]
    groups = {"experts": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    stated = {"quant_method": "compressed-tensors", "format": name, "config_groups": groups}
    return {"quantization_config": stated}


def _matrix(bank: Bank, expert: int, biased: bool) -> dict[str, torch.Tensor]:
    def part(name: str) -> torch.Tensor:
        return _tensor(getattr(bank, name)[expert])

    weight = part("weights")
    if bank.format == "bf16":
        tensors = {"weight": weight}
    elif bank.format == "nvfp4":
        tensors = {"weight": weight, "weight_scale_2": part("global_scales")}
        tensors["weight_scale"] = part("scales").view(torch.float8_e4m3fn)
    elif bank.format == "mxfp4":
        tensors = {"weight_packed": weight, "weight_scale": part("scales")}
    elif bank.format == "fp8":
        tensors = {"weight": weight.view(torch.float8_e4m3fn)}
        tensors["weight_scale"] = part("global_scales" if bank.scales is None else "scales")
    else:
        tensors = {"weight": weight.view(torch.uint32), "scales": part("scales")}
    if bank.offsets is not None:  # in groups of 32, which every projection can have
        repeats = weight.shape[1] // int(bank.format[-1]) // tensors["scales"].shape[1]
        for name, source in (("scales", "scales"), ("biases", "offsets")):
            tensors[name] = part(source).repeat_interleave(repeats, 1)
    if bank.input_scales is not None:
        tensors["input_scale"] = part("input_scales")
    if biased:
        # Adding -0 changes no sum, not even its sign.
        tensors["bias"] = (
            torch.full((len(weight),), -0.0) if bank.biases is None else part("biases")
        )
    return tensors


def _checkpoint(
    token: Token, banks: Any, shared: SharedExpert | None, options: dict[str, Any]
) -> dict[str, bytes]:
    family = family_for(banks, options, shared)
    block = _BLOCKS.get(family["model_type"], "mlp")
    experts, intermediate, _ = banks[1].weights.shape
    config = {
        **family,
        "first_k_dense_replace": 0,
        "num_hidden_layers": 1,
        "hidden_size": token.x.shape[1],
        "num_experts_per_tok": 1,
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), experts),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), intermediate),
        **_quantization([bank for bank in banks if bank]),
    }
    tensors = {
        f"model.layers.0.{block}.experts.{expert}.{projection}_proj.{name}": tensor
        for projection, bank in zip(("gate", "up", "down"), banks, strict=True)
        for expert in range(experts if bank else 0)
        for name, tensor in _matrix(bank, expert, biased=family["model_type"] == "gpt_oss").items()
    }
    if shared:
        config["shared_expert_intermediate_size"] = shared.up.weights.shape[1]
        if shared.up.format == "fp8":  # which the routed experts need not be
            stated = config.setdefault("quantization_config", {"quant_method": "fp8"})
            stated["weight_block_size"] = _fp8_weights([shared.up])["block_structure"]
        modules = {f"shared_expert.{p}_proj": getattr(shared, p) for p in ("gate", "up", "down")}
        tensors |= {
            f"model.layers.0.{block}.{module}.{name}": tensor
            for module, bank in (modules | {"shared_expert_gate": shared.logit}).items()
            for name, tensor in (_matrix(bank, 0, biased=False) if bank else {}).items()
        }
    return {
        "checkpoint/config.json": json.dumps(config, indent=1).encode(),
        "checkpoint/model.safetensors": save(tensors),
    }


def save_case(
    folder: Path,
    token: Token,
    oracle_y: Any,
    banks: Any,
    shared: SharedExpert | None,
    options: dict[str, Any],
    origin: dict[str, str],
) -> Path:
    """In a new folder that only its owner can read, since x comes from a user's prompt."""
    routed = {name: _tensor(getattr(token, name)) for name in ("x", "ids", "weights")}
    files = _checkpoint(token, banks, shared, options) | {
        "input.safetensors": save(routed, origin),
        "served.safetensors": save({"y": _tensor(token.y)}),
        "oracle.safetensors": save({"y": _tensor(oracle_y)}),
    }
    partial = Path(tempfile.mkdtemp(prefix=time.strftime(".case-%Y%m%d-%H%M%S-"), dir=folder))
    try:
        (partial / "checkpoint").mkdir()
        for name, content in files.items():
            (partial / name).write_bytes(content)
        return partial.rename(partial.with_name(partial.name.removeprefix(".")))
    finally:
        shutil.rmtree(partial, ignore_errors=True)
