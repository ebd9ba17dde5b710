"""Gives a block's router and shared expert to the layer of its routed experts.

vLLM loads each of them as a module of its own, in the checkpoint's order, and moe4 packs them
together. So each part waits here for the others.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from moe4._errors import UnsupportedError
from moe4._weights import Bank, Router, SharedExpert
from moe4.vllm._known_blocks import DOWN, GATE_UP, LOGIT, ROUTER, LeftToVllmError, Parts, parts_of
from moe4.vllm._linears import Taken
from moe4.vllm._support import BLOCK_KEY
from moe4.vllm._weights import Banks, aligned, each_array, refuse_to_load

_EXPERTS, _BIAS = "experts", "bias"
_taken_names: set[str] = set()


class Block:
    """It stands in for the `_forward_impl` of vLLM's runner, which torch.compile never enters."""

    _last_to_wait: "Callable[[], Block | None]" = lambda: None  # its experts are on the GPU

    def __init__(self, runner: Any, parts: Parts) -> None:
        self.watchers: list[Callable[[Tensor, Tensor], None]] = []  # of weights and ids
        self._name = runner.layer_name.removesuffix(".experts")
        self._method, self._router = runner.routed_experts.quant_method, runner.router
        self._parts, self._needed = parts, {_EXPERTS, *parts.linears}
        self._arrived: dict[str, Any] = {}
        self._bias: Tensor | None = None
        self._router_format: str | None = None
        for key, linear in parts.linears.items():
            name = getattr(linear, "prefix", f"{self._name}.gate")
            deliver = functools.partial(self._receive, key)
            linear.quant_method = Taken(linear, name, 1 + (key == GATE_UP), deliver)
        if parts.bias is not None:
            parts.bias.weight_loader = self._load_bias

    def __call__(self, x: Tensor, *unused: Any) -> Tensor:
        layer, x = self._method.layer, aligned(x)
        if self.watchers or self._router.capture_fn:  # as under --enable-return-routed-experts
            stages = layer.trace(x, stages=("ids", "weights"))
            for watcher in self.watchers:
                watcher(stages["weights"], stages["ids"])
            if self._router.capture_fn:
                self._router.capture_fn(stages["ids"])
            y = stages["y"]
        else:
            y = layer.block(x)
        if self._method.probe:
            self._method.probe.offer(x, None, None, y)
        return y

    def receive_experts(self, banks: Banks) -> None:
        self._receive(_EXPERTS, banks)
        if self._method.layer is None:
            missing = self._missing()
            raise UnsupportedError(f"{self._name}: vLLM has not given moe4 its {missing}")
        if self._arrived:
            # Some checkpoints have all the experts first, and the GPU cannot hold them twice.
            other, Block._last_to_wait = Block._last_to_wait(), weakref.ref(self)
            if other and other is not self and _EXPERTS in other._arrived:
                other._arrived[_EXPERTS] = each_array(other._arrived[_EXPERTS], Tensor.cpu)

    def end_reload(self) -> str | None:
        """A reload may leave out the bias, or the whole block. Gives what else it has left out."""
        if self._needed <= self._arrived.keys():
            self._pack()
        lack = f"{self._name}'s {self._missing()}" if self._arrived else None
        self._arrived = {}
        return lack

    def _missing(self) -> str:
        return ", ".join(sorted(self._needed - self._arrived.keys()))

    def _load_bias(self, parameter: Tensor, loaded: Tensor) -> None:
        """vLLM's reload writes this parameter in place, and tells no method."""
        if self._method.layer is None:
            default_weight_loader(parameter, loaded)
        elif self._arrived or self._parts.linears[ROUTER].weight.is_meta:
            self._receive(_BIAS, loaded.detach().to("cpu", torch.float32, copy=True))
        else:
            refuse_to_load()

    def _receive(self, key: str, value: Any) -> None:
        self._arrived[key] = value
        awaits_bias = self._bias is not None and _BIAS not in self._arrived
        if self._needed <= self._arrived.keys() and not awaits_bias:
            self._pack()

    def _logits(self, bank: Bank) -> Bank:
        """vLLM widens some routers to f32. Like a checkpoint's, one that bf16 holds is read as
        bf16. Graphs hold the first load's kernel, so a reload keeps that format."""
        values = torch.as_tensor(bank.weights)
        narrow = values.to(torch.bfloat16)
        fits = bank.format == "bf16" or torch.equal(narrow.float(), values)
        self._router_format = self._router_format or ("bf16" if fits else "f32")
        if self._router_format == "f32":
            return bank
        if not fits:
            raise UnsupportedError(
                f"{self._name}'s router began in bf16, which does not hold this reload's values. "
                f"Start from such values, or with --additional-config '{{\"{BLOCK_KEY}\": false}}'"
            )
        return Bank("bf16", narrow)

    def _pack(self) -> None:
        arrived, self._arrived = self._arrived, {}
        if self._bias is None and (stored := self._parts.bias) is not None:
            self._bias = stored.data.to("cpu", torch.float32, copy=True)
            stored.data = stored.data.new_empty(0)  # a write to it would change nothing
        bias, shared = arrived.get(_BIAS, self._bias), None
        router = Router(self._logits(*arrived[ROUTER]), selection_bias=bias, **self._parts.routing)
        if DOWN in arrived:
            (logit,) = arrived.get(LOGIT, [None])
            shared = SharedExpert(*arrived[GATE_UP], *arrived[DOWN], logit=logit)
        self._method.pack(arrived[_EXPERTS], router=router, shared=shared)
        self._bias = bias


@functools.cache
def _without_logits(own: type) -> type:
    """GLM's block would compute the logits before it calls the runner."""

    def forward(self: Any, hidden_states: Tensor) -> Any:
        return self.experts(hidden_states=hidden_states, router_logits=hidden_states)

    return type(own.__name__, (own,), {"forward": forward})


def _take(block: Any, parts: Parts) -> Block:
    runner = block.experts
    runner._forward_impl = taken = Block(runner, parts)
    runner._shared_experts, runner.routed_scaling_factor = None, 1.0
    runner._forward_entry = runner._select_forward()
    if runner.gate is None:
        own: type = type(block)
        block.__class__ = _without_logits(own)
    _taken_names.add(runner.layer_name)
    return taken


def _on_new_child(parent: nn.Module, name: str, child: Any) -> None:
    """The moment at which a block is whole, and has loaded nothing."""
    runner = getattr(child, "_modules", {}).get("experts")
    method = getattr(getattr(runner, "routed_experts", None), "quant_method", None)
    if getattr(method, "seeks_block", False):
        assert method
        method.seeks_block = False
        try:
            method.block = _take(child, parts_of(parent, child, get_current_vllm_config()))
        except LeftToVllmError as cause:
            method.why_no_block = str(cause)


@functools.cache
def watch_for_blocks() -> None:
    """vLLM shows a quantization method neither its block nor the end of a reload."""
    register_module_module_registration_hook(_on_new_child)
    finalize = layerwise.finalize_layerwise_processing

    @functools.wraps(finalize)
    def finalize_with_blocks(model: nn.Module, *rest: Any, **named: Any) -> None:
        finalize(model, *rest, **named)
        calls = (vars(module).get("_forward_impl") for module in model.modules())
        lacks = [call.end_reload() for call in calls if isinstance(call, Block)]
        if lack := next(filter(None, lacks), None):
            raise UnsupportedError(
                f"moe4 packs a block as one, but this reload lacks {lack}. Send all of a block, "
                f"or start with --additional-config '{{\"{BLOCK_KEY}\": false}}'"
            )

    layerwise.finalize_layerwise_processing = finalize_with_blocks
    # Code that was compiled around vLLM's own block would add the shared expert and the factor
    # again. This puts the blocks into the key of its cache.
    envs.environment_variables["MOE4_BLOCKS"] = lambda: " ".join(sorted(_taken_names))
