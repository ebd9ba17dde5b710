"""Gives Qwen3's experts the activations of families whose attention needs kernels of their own.

Each is passed to vLLM's factory of experts as that family's code passes it. The constants are
small, so that they act on random weights.
"""

import functools
import math
from typing import Any, NamedTuple

KEY = "experts_options"  # in config.json


class Activation(NamedTuple):
    vllm: dict[str, Any]
    moe4: dict[str, Any]


_OAI = dict(activation="swigluoai_uninterleave", swiglu_limit=0.75, swiglu_alpha=1.25)
_SIGMOID = dict(activation_limit=0.75, activation_alpha=1.25)
_SITU = dict(activation="situ", activation_situ_beta=0.75)
_CAPPED = dict(activation="soft_capped_silu", activation_limit=0.75)
ACTIVATIONS = {
    "clamp": Activation(  # DeepSeek V4, GLM-5.3-Flash, Hy4
        dict(swiglu_limit=0.75), dict(activation="clamped_silu", activation_limit=0.75)
    ),
    "step": Activation(  # Step, Ling
        dict(activation="swiglustep", swiglu_limit=0.75),
        dict(activation="silu_then_clamp", activation_limit=0.75),
    ),
    "oai": Activation(  # MiniMax M3
        _OAI | dict(swiglu_beta=0.5),
        _SIGMOID | dict(activation="clamped_swiglu", activation_offset=0.5),
    ),
    "oai-no-offset": Activation(_OAI, _SIGMOID | dict(activation="clamped_silu")),
    "gelu": Activation(dict(activation="gelu"), dict(activation="gelu")),
    "situ": Activation(  # Kimi K3, which 0.26.0 lacks
        _SITU | dict(activation_situ_linear_beta=1.5), _CAPPED | dict(activation_up_limit=1.5)
    ),
    "situ-linear": Activation(_SITU, _CAPPED | dict(activation_up_limit=math.inf)),
}


@functools.cache
def let_qwen_read_them() -> None:
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.models import qwen3_moe

    name = "FusedMoEFactory" if hasattr(qwen3_moe, "FusedMoEFactory") else "FusedMoE"
    factory = getattr(qwen3_moe, name)

    def with_options(**given: Any) -> Any:
        config = get_current_vllm_config().model_config.hf_text_config
        return factory(**given | getattr(config, KEY, {}))

    setattr(qwen3_moe, name, with_options)
