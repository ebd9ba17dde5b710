"""The tensors outside the MoE blocks of a model that mlx-lm converted, as transformers has them."""

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moe4 import ops
from moe4._errors import FileContentError, UnsupportedError
from moe4.torch._dense import Deferred, Files, plain

# mlx-lm rewrites tensors in each model's own way, at times without a change of name or shape.
TYPES = (
    "afmoe deepseek_v2 deepseek_v3 deepseek_v32 dots1 gemma4 gemma4_text glm4_moe glm4_moe_lite "
    "glm_moe_dsa gpt_oss granitemoe granitemoehybrid kimi_k2 llama4 mellum minimax_m2 mistral4 "
    "mixtral nemotron_h olmoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next"
)
_ADDS_ONE_TO_NORMS = ("qwen3_next", "qwen3_5_moe")  # if it has turned the convolutions too
_NORM = re.compile(r".*(input_layernorm|post_attention_layernorm|model\.norm|[qk]_norm)\.weight")
_SCOPE = "language_model."
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

State = dict[str, Deferred]


def is_conversion(settings: dict[str, Any], names: Files) -> bool:
    has_scheme = isinstance(scheme := settings.get("quantization"), dict) and "bits" in scheme
    return has_scheme or any(".switch_" in name for name in names)


def is_language_model_alone(names: Files) -> bool:
    """mlx-lm keeps no more of a multimodal model."""
    return all(name.startswith(_SCOPE) for name in names)


def state_dict(model_type: str, settings: dict[str, Any], files: Files) -> State:
    if model_type not in TYPES.split():
        raise UnsupportedError(
            f"load_model cannot undo mlx-lm's conversion of model_type {model_type!r}, only of "
            f"{TYPES.replace(' ', ', ')}"
        )
    state = {name: Deferred(partial(plain, files, name)) for name in files}
    for module in (name.removesuffix(".scales") for name in files if name.endswith(".scales")):
        if f"{module}.weight" in files:
            scheme = settings.get("quantization") or {}
            scheme = own if isinstance(own := scheme.get(module), dict) else scheme
            state[f"{module}.weight"] = Deferred(partial(_dequantized, files, module, scheme))
            del state[f"{module}.scales"]
            if scheme.get("mode", "affine") == "affine":
                state.pop(f"{module}.biases", None)

    turned = [name for name in state if _is_turned_convolution(files, name)]
    for name in turned:
        state[name] = Deferred(partial(_transposed, state[name]))
    if turned and model_type in _ADDS_ONE_TO_NORMS:
        state |= {n: Deferred(partial(_less_one, state[n])) for n in state if _NORM.fullmatch(n)}
    for keys in [name for name in state if name.endswith(".embed_q.weight")]:
        if (values := keys.replace("embed_q", "unembed_out")) in state:
            read = partial(_joined_heads, state.pop(keys), state.pop(values))
            state[keys.replace("embed_q", "kv_b_proj")] = Deferred(read)
    scope = _SCOPE if is_language_model_alone(files) else ""
    return {name.removeprefix(scope): tensor for name, tensor in state.items()}


def _is_turned_convolution(files: Files, name: str) -> bool:
    return name.endswith("conv1d.weight") and files[name].get_slice(name).get_shape()[-1] == 1


def _transposed(tensor: Deferred) -> Tensor:
    return tensor.read().mT.contiguous()


def _less_one(tensor: Deferred) -> Tensor:
    return tensor.read() - 1


def _joined_heads(keys: Deferred, values: Deferred) -> Tensor:
    """mlx-lm splits latent attention's kv_b_proj by head, and transposes the keys' half."""
    return torch.cat((keys.read().mT, values.read()), 1).flatten(0, 1)


def _dequantized(files: Files, module: str, scheme: dict[str, Any]) -> Tensor:
    def piece(suffix: str) -> Tensor:
        if (name := f"{module}.{suffix}") not in files:
            raise FileContentError(f"tensor {name!r} is missing")
        tensor: Tensor = files[name].get_tensor(name)
        return tensor.flatten(0, -2).clone()  # MLX does not align its files' tensors

    mode, codes, scales = scheme.get("mode", "affine"), piece("weight"), piece("scales")
    if mode == "affine":
        weights = ops.affine_dequantize(codes, scales, piece("biases"), int(scheme.get("bits", 4)))
    elif mode in ("mxfp4", "mxfp8", "nvfp4"):
        kind = torch.float8_e4m3fn if mode == "nvfp4" else torch.float8_e8m0fnu
        values = codes.view(torch.float8_e4m3fn) if mode == "mxfp8" else _e2m1(codes)
        groups = values.float().unflatten(1, (scales.shape[1], -1))
        weights = (groups * scales.view(kind).float()[..., None]).flatten(1).bfloat16()
    else:
        raise UnsupportedError(f"tensor '{module}.weight' is in MLX's mode {mode!r}")
    shape = files[f"{module}.weight"].get_slice(f"{module}.weight").get_shape()
    return weights.view(*shape[:-1], -1)


def _e2m1(words: Tensor) -> Tensor:
    pairs = words.view(torch.uint8).int()
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device="cpu")
    return values[torch.stack((pairs & 15, pairs >> 4), -1).flatten(1)]
