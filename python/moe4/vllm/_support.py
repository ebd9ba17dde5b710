"""Which of vLLM's activations and options moe4 computes. Anything else stops the start."""

import math
import os
from typing import Any

import torch
import vllm
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from moe4._errors import ArgumentError, UnsupportedError
from moe4._weights import CONSTANTS

TESTED = ("0.26.0", "0.36.0")
BLOCK_KEY, AUDIT_KEY, RATE_KEY = _KEYS = ("moe4_block", "moe4_audit", "moe4_audit_rate")

logger = init_logger("vllm.moe4")  # vLLM prints only the loggers under its own

_ACTIVATIONS = {
    "silu": "silu",
    "silu_no_mul": "silu",
    "gelu": "gelu",
    "gelu_no_mul": "gelu",
    "gelu_tanh": "gelu_tanh",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
    "swigluoai": "clamped_swiglu",
    "swigluoai_uninterleave": "clamped_swiglu",
    "swiglustep": "silu_then_clamp",
    "situ": "soft_capped_silu",
}


def refuse(module: Any, what: str) -> UnsupportedError:
    return UnsupportedError(f"{module.layer_name}: --quantization moe4 does not support {what}")


def settings_in(additional_config: Any) -> dict[str, Any]:
    keys = additional_config if isinstance(additional_config, dict) else ()
    ours = {key: additional_config[key] for key in keys if key.startswith("moe4")}
    if unknown := ours.keys() - set(_KEYS):
        known = ", ".join(_KEYS)
        raise ArgumentError(f"--additional-config has {min(unknown)}; moe4 knows {known}")
    return ours


def wants_blocks(additional_config: Any) -> bool:
    if type(wanted := settings_in(additional_config).get(BLOCK_KEY, True)) is not bool:
        raise ArgumentError(f"{BLOCK_KEY} is {wanted!r}, but must be true or false")
    return wanted


def is_tested() -> bool:
    return vllm.__version__.partition("+")[0] in TESTED


def warn_if_untested() -> None:
    if not is_tested():
        message = "moe4 is tested with vLLM %s, but this is %s."
        logger.warning_once(message, " and ".join(TESTED), vllm.__version__)


def check_options(module: Any, config: Any) -> None:
    moe, offload = module.moe_config, config.offload_config
    parallel = moe.moe_parallel_config
    exchange = parallel.all2all_backend
    refused = {
        f"{moe.in_dtype} activations: pass --dtype bfloat16": moe.in_dtype != torch.bfloat16,
        f"--moe-backend {moe.moe_backend}, which it replaces": moe.moe_backend != "auto",
        "LoRA on the routed experts": moe.is_lora_enabled,
        "--enable-eplb": parallel.enable_eplb,
        "--enable-elastic-ep": config.parallel_config.enable_elastic_ep,
        f"--all2all-backend {exchange}: pass allgather_reducescatter": (
            parallel.use_all2all_kernels and exchange != "allgather_reducescatter"
        ),
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "VLLM_RELOAD_MODE=direct": os.environ.get("VLLM_RELOAD_MODE") == "direct",
        "a transform_config": getattr(module.quant_config, "transform_config", None),
        f"the experts of a {type(moe).__name__}": type(moe) is not FusedMoEConfig,
    }
    for what, is_used in refused.items():
        if is_used:
            raise refuse(module, what)


def _activation(module: Any, config: Any) -> dict[str, Any]:
    """Where an activation has no use for a constant, vLLM's back ends disagree on its meaning."""
    moe = module.moe_config
    name = moe.activation.value
    if name not in _ACTIVATIONS:
        raise refuse(module, f"the activation {name}")

    limit, alpha, beta = moe.swiglu_limit, moe.swiglu_alpha, moe.swiglu_beta
    if name == "swigluoai":
        # vLLM passes none of gpt-oss's constants on, and takes the published model's.
        stated = config.model_config.hf_text_config
        limit = limit or getattr(stated, "swiglu_limit", None) or 7.0
        alpha = alpha or getattr(stated, "swiglu_alpha", 1.702)
        beta = 1.0 if beta is None else beta
    ours, alpha, beta = _ACTIVATIONS[name], 1 if alpha is None else alpha, beta or 0
    if ours == "clamped_swiglu" and limit:
        # Without the offset it is the clamped SiLU.
        form = dict(activation=ours if beta else "clamped_silu", activation_offset=beta or None)
        return form | dict(activation_limit=limit, activation_alpha=alpha)
    if (alpha, beta) == (1, 0):
        if name == "swiglustep":
            return dict(activation=ours, activation_limit=limit or 7.0)
        if name == "silu" and limit:
            return dict(activation="clamped_silu", activation_limit=limit)
        if name == "situ" and moe.activation_situ_beta and not limit:
            up_limit = max(moe.activation_situ_linear_beta or 0, 0) or math.inf
            caps = dict(activation_limit=moe.activation_situ_beta, activation_up_limit=up_limit)
            return dict(activation=ours) | caps
        if ours not in CONSTANTS and not limit:
            return dict(activation=ours)
    constants = f"swiglu_limit {limit}, swiglu_alpha {alpha} and swiglu_beta {beta}"
    if name == "situ":
        constants = f"activation_situ_beta {moe.activation_situ_beta}, {constants}"
    raise refuse(module, f"the activation {name} with {constants}")


def layer_options(module: Any, config: Any) -> dict[str, Any]:
    """The keywords of `moe4.Layer` that decide its bits."""
    first = 0
    if (places := module.expert_map_manager.expert_map) is not None:
        held = (places >= 0).nonzero().flatten().tolist()
        if not held or held != list(range(held[0], held[0] + len(held))):
            raise refuse(module, f"a rank whose experts are not one or more in a row: {held}")
        first = held[0]
    return _activation(module, config) | dict(
        first_expert=first, weights_scale_input=module.apply_router_weight_on_input
    )
