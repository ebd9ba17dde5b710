"""The method of a `RoutedExperts`: vLLM loads the weights, and moe4 computes with them."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from moe4._errors import Error, UnsupportedError
from moe4._layer import Layer
from moe4.vllm import _audit
from moe4.vllm._block import Block, watch_for_blocks
from moe4.vllm._layouts import layout_of
from moe4.vllm._stock import stock_method
from moe4.vllm._support import (
    BLOCK_KEY,
    check_options,
    layer_options,
    logger,
    refuse,
    wants_blocks,
    warn_if_untested,
)
from moe4.vllm._weights import Shard, aligned, free_parameters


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
    if wants_blocks(config.additional_config):
        watch_for_blocks()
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
        self._name = module.layer_name
        self._device = torch.device("cpu")  # until its weights show which
        self.probe: _audit.Probe | None = None
        self.layer: Layer | None = None
        self.block: Block | None = None
        self.seeks_block = wants_blocks(config.additional_config)
        self.why_no_block = "it finds no block" if self.seeks_block else f"{BLOCK_KEY} is false"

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
        self._device, is_first = device, self.layer is None
        with self._named_in_errors():
            banks = self._shard.banks(layer)
        if self.block:
            self.block.receive_experts(banks)
        else:
            self.pack(banks)
        del banks
        free_parameters(layer, self._sources)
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

    @contextlib.contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise type(error)(f"{self._name}: {error}") from None

    def pack(self, banks: Any, **parts: Any) -> None:
        """`parts` are the rest of the block, as `Layer` names them."""
        with self._named_in_errors():
            if self.layer is None:
                self.layer = self._create(banks, parts)
            else:
                self.layer.replace(*banks, **parts)
            if self._audit:
                self.probe = self.probe or self._audit.probe(self._name, self.layer, self._options)
                self.probe.set_weights(banks, **parts)
        recipe = (self._shard.layout.format, self.layer.variant)
        logger.info_once("moe4 computes the routed experts, in %s under %s.", *recipe)
        if self.block:
            others = "router and the shared expert" if parts["shared"] else "router"
            logger.info_once("moe4 computes the %s too.", others)
        else:
            message = "moe4 leaves the router and any shared expert to vLLM, since %s."
            logger.info_once(message, self.why_no_block)

    def _create(self, banks: Any, parts: dict[str, Any]) -> Layer:
        """Like vLLM on a GPU without FP8, it keeps the activations in bf16 where it must."""
        try:
            return Layer(*banks, device=self._device, **self._options | parts)
        except UnsupportedError as error:
            if self._options["variant"] == "w4a16":
                raise
            cause = str(error)
        self._options["variant"] = "w4a16"
        layer = Layer(*banks, device=self._device, **self._options | parts)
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
        x, ids, weights = aligned(x), topk_ids.int().contiguous(), topk_weights.float().contiguous()
        y = self.layer.forward(x, ids, weights)
        if self.probe:
            self.probe.offer(x, ids, weights, y)
        return y
