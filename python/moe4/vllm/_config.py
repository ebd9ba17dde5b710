"""What `--quantization moe4` selects: the checkpoint's own config, but for its MoE blocks.

Every process of vLLM imports this file, so it uses only vLLM's documented hooks. The code that
knows vLLM's insides is imported once moe4 has been asked for.
"""

import functools
from typing import Any

import torch
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

_OWN_METHOD = "moe4_replaces"


class _TakesExperts(QuantizationConfig):
    """Models branch on their config's class and name, so this is mixed in, and keeps both."""

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from moe4.vllm._method import choose

        return choose(layer, functools.partial(super().get_quant_method, layer, prefix))

    def get_cache_scale_mapper(self) -> Any:
        """This is a config's only call between the building of a model and the reading of its
        weights, and so the moment to see whether moe4 has been passed over."""
        from moe4.vllm._method import check_model

        check_model()
        return super().get_cache_scale_mapper()

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the config by pickle, which cannot name a class that was made here."""
        return _blank, (type(self).__bases__[1],), self.__dict__


@functools.cache
def _taking_experts(own: type) -> type:
    return type(own.__name__, (_TakesExperts, own), {})


def _blank(own: type) -> Any:
    return object.__new__(_taking_experts(own))


class _Unquantized(QuantizationConfig):
    def get_name(self) -> str:
        return "moe4"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        own = get_quantization_config(config[_OWN_METHOD]).from_config(config)
        own.__class__ = _taking_experts(own.__class__)
        return own

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None


class Config(_TakesExperts, _Unquantized):
    """vLLM makes an instance for a bf16 checkpoint, and calls `from_config` for any other."""

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != "moe4":
            return None
        # The checkpoint's own method can depend on the model's type, which from_config is not told.
        claims = (
            get_quantization_config(name).override_quantization_method(
                hf_quant_cfg, None, hf_config=hf_config
            )
            for name in QUANTIZATION_METHODS
        )
        own = next(filter(None, claims), hf_quant_cfg["quant_method"])
        for holder in (hf_config, getattr(hf_config, "text_config", None)):
            for key in ("quantization_config", "compression_config"):
                if stored := getattr(holder, key, None):
                    stored[_OWN_METHOD] = own
        return "moe4"
