"""The method of a `RoutedExperts`: vLLM loads the weights and chooses routes, and moe4 computes."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from moe4._errors import Error, UnsupportedError
from moe4._layer import Layer
from moe4.vllm import _audit
from moe4.vllm._layouts import layout_of
from moe4.vllm._stock import stock_method
from moe4.vllm._support import check_options, layer_options, logger, refuse, warn_if_untested
from moe4.vllm._weights import Shard


def choose(module: nn.Module, ask_config: Callable[[], Any]) -> Any:
    if not isinstance(module, RoutedExperts):
        return ask_config()
    config = get_current_vllm_config()
    warn_if_untested()
    check_options(module, config)
    stock = stock_method(module, ask_config)
    if hasattr(envs, "VLLM_RELOAD_MODE"):
        # The other mode reloads into the checkpoint's parameters, which packing has freed.
        os.environ["VLLM_RELOAD_MODE"] = "layerwise"
    return _named(type(stock).__name__)(stock, module, config)


def check_model() -> None:
    """A model may compute its experts itself, or build them without the config."""
    if (config := get_current_vllm_config_or_none()) is None:
        return  # a reload
    built = config.compilation_config.static_forward_context.values()
    modules = [runner.routed_experts for runner in built if hasattr(runner, "routed_experts")]
    if not modules and config.parallel_config.pipeline_parallel_size == 1:
        raise UnsupportedError(
            f"{config.model_config.model}: --quantization moe4 finds no RoutedExperts in this model"
        )
    for module in modules:
        if not isinstance(module.quant_method, Method):
            raise refuse(module, f"experts that vLLM gives to {type(module.quant_method).__name__}")


@functools.cache
def _named(name: str) -> type:
    """vLLM's loaders branch on the name of the method's class."""
    return type(name, (Method,), {})


def _refuse_to_load(*arguments: Any, **named: Any) -> None:
    raise UnsupportedError(
        "moe4 has packed these experts, so load_weights alone cannot change them: call vLLM's "
        "reload_weights, or its weight transfer"
    )


class Method(FusedMoEMethodBase):
    topk_indices_dtype = torch.int32

    def __init__(self, stock: Any, module: Any, config: Any) -> None:
        super().__init__(stock.moe)
        self._stock = stock
        self.weight_dtype = getattr(stock, "weight_dtype", "")  # which gpt-oss's loader reads
        self.uses_weight_scale_2_pattern = stock.uses_weight_scale_2_pattern
        layout = layout_of(stock, module, config)
        self._options: dict[str, Any] = layer_options(module, config) | {"variant": layout.variant}
        interleaved = self.moe.activation.value == "swigluoai"
        if interleaved and layout.group_rows > 1:
            raise refuse(module, "blocks of scales over alternating rows of gate and up")
        self._shard = Shard(layout, self.moe, interleaved)
        self._audit = _audit.asked_for(config.additional_config)
        self._probe: _audit.Probe | None = None
        self.layer: Layer | None = None

    def maybe_roundup_sizes(self, hidden_size: int, *rest: Any) -> tuple[int, int]:
        return hidden_size, self._shard.allocated

    def create_weights(self, layer: Any, weight_loader: Any, **sizes: Any) -> None:
        others = set(layer._parameters)
        if self._shard.layout.packing:
            sizes["params_dtype"] = torch.float32  # bf16 would round the scales of GPTQ and AWQ
        self._stock.create_weights(layer, weight_loader=self._shard.loader(weight_loader), **sizes)
        self._sources = [name for name in layer._parameters if name not in others]
        if self.moe.has_bias and "w13_bias" not in self._sources:
            raise refuse(layer, f"biases that {type(self._stock).__name__} does not load")
        self._shard.prepare(layer, self._sources)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload puts new parameters in the checkpoint's layout here, and calls this again."""
        if not (device := self._device_of_sources(layer)):
            return
        is_first = self.layer is None
        self._pack(layer, device)
        for name in self._sources:
            emptied = nn.Parameter(torch.empty(0, device=device), requires_grad=False)
            emptied.weight_loader = _refuse_to_load
            setattr(layer, name, emptied)
        assert self.layer is not None
        if self.layer.packed is not None:
            layer.moe4_packed = nn.Parameter(self.layer.packed, requires_grad=False)
            if is_first:
                # The freed blocks are too small for the next layer, so the cache would double.
                torch.cuda.empty_cache()

    def _device_of_sources(self, module: Any) -> torch.device | None:
        """None once they are packed."""
        source = getattr(module, self._sources[0])
        return source.device if source.numel() else None

    def _pack(self, module: Any, device: torch.device) -> None:
        try:
            banks = self._shard.banks(module)
            if self.layer is None:
                self.layer = self._create(banks, device)
            else:
                self.layer.replace(*banks)
            if self._audit:
                self._probe = self._probe or self._audit.probe(
                    module.layer_name, self.layer, self._options
                )
                self._probe.set_weights(banks)
        except Error as error:
            raise type(error)(f"{module.layer_name}: {error}") from None
        recipe = (self._shard.layout.format, self.layer.variant)
        logger.info_once("moe4 computes the routed experts, in %s under %s.", *recipe)

    def _create(self, banks: Any, device: torch.device) -> Layer:
        """Like vLLM on a GPU without FP8, it keeps the activations in bf16 where it must."""
        try:
            return Layer(*banks, device=device, **self._options)
        except UnsupportedError as error:
            if self._options["variant"] == "w4a16":
                raise
            cause = str(error)
        self._options["variant"] = "w4a16"
        layer = Layer(*banks, device=device, **self._options)
        logger.warning_once("moe4 keeps these experts' activations in bf16, since %s", cause)
        return layer

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any = None,
        shared_experts_input: Tensor | None = None,
    ) -> Tensor:
        """vLLM's runner calls the shared experts, and hides this call from torch.compile. The
        workspace is the call's own, so other streams and graphs never share it."""
        assert self.layer is not None
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        ids, weights = topk_ids.int().contiguous(), topk_weights.float().contiguous()
        y = self.layer.forward(x, ids, weights)
        if self._probe:
            self._probe.offer(x, ids, weights, y)
        return y
