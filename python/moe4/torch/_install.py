"""Puts a Block into a transformers model that is still on the meta device.

The model's experts stay, and run through transformers' hook. Its router's stand-in routes on moe4,
and the hook's one call computes all the rest, so y has the bits of the library's whole block.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from moe4.torch._block import Block
from moe4.torch._sites import Site

IMPLEMENTATION = "moe4"

# The blocks that give their layer a pair, and what its second half is.
_SECOND_RESULTS = {
    "GptOssMLP": "weights",
    "Llama4TextMoe": "logits",
    "OpenAIPrivacyFilterMLP": "weights",
}


def _run_experts(experts: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    return experts.moe4(x, ids, weights)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, _run_experts)


class _Router(nn.Module):
    """`results` names what it gives, in their order."""

    def __init__(self, block: Block, results: list[str]) -> None:
        nn.Module.__init__(self)
        self.route, self.results = block.route, results

    def forward(self, router_x: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, ...]:
        ids, weights, logits = self.route(router_x, router_x=router_x, token_ids=token_ids)
        values = {"ids": ids, "weights": weights, "logits": logits}
        return tuple(logits.softmax(-1) if n == "scores" else values[n] for n in self.results)


class _Absorbed(nn.Module):
    """For a shared expert outside the block. It gives -0, whose addition changes no bit."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("zero", torch.empty((), dtype=torch.bfloat16), persistent=False)

    def forward(self, x: Tensor) -> Any:
        return self.zero


class _WholeBlock(nn.Module):
    """Replaces the model's block, which would apply its own factors and norms a second time."""

    def __init__(self, site: Site, router_name: str, router: nn.Module, experts: nn.Module) -> None:
        nn.Module.__init__(self)
        self.experts, self.router_name = experts, router_name
        self.add_module(router_name, router)
        self.is_hash = getattr(site.block, "is_hash", False)  # DeepSeek-V4's name for it
        self.second_result = _SECOND_RESULTS.get(type(site.block).__name__)

    def forward(self, x: Tensor, input_ids: Tensor | None = None) -> Any:
        router, rows = getattr(self, self.router_name), x.flatten(0, -2)
        results = router(rows, input_ids if self.is_hash else None)
        routes = dict(zip(router.results, results, strict=True))
        y = self.experts(rows, routes["ids"], routes["weights"]).view(x.shape)
        return (y, routes[self.second_result]) if self.second_result else y


@functools.cache
def _in_place_of(original: type, ours: type) -> type:
    """transformers records routers' logits by their class, so a stand-in must have it too."""
    return type(f"Moe4{original.__name__}", (ours, original), {"extra_repr": lambda self: ""})


def _logits_index(model: nn.Module) -> int:
    """Where among a router's results transformers looks, which differs between its releases."""
    for module in model.modules():
        if recorder := (getattr(module, "_can_record_outputs", None) or {}).get("router_logits"):
            return getattr(recorder[0] if isinstance(recorder, list) else recorder, "index", 1)
    return 0


def _hooked(experts: Any, block: Block) -> Any:
    if not hasattr(experts, "has_gate"):  # which the hook's decorator sets: Llama 4 has none
        return block
    for name, _ in [*experts.named_parameters(recurse=False), *experts.named_children()]:
        delattr(experts, name)
    experts.moe4 = block
    return experts


def install(model: nn.Module, site: Site, block: Block) -> None:
    name = "router" if hasattr(site.block, "router") else "gate"
    results = ["weights", "ids"]
    if site.block is site.layer:
        results.insert(0, "scores")
    else:
        results.insert(_logits_index(model), "logits")
    router = _in_place_of(getattr(site.block, name).__class__, _Router)(block, results)
    experts = _hooked(site.experts, block)
    _keep_from_initializing(experts, router)
    if site.block is site.layer:
        setattr(site.layer, name, router)
        return
    whole = _in_place_of(site.block.__class__, _WholeBlock)(site, name, router, experts)
    _keep_from_initializing(whole)
    model.set_submodule(site.name, whole)
    if getattr(site.layer, "shared_mlp", None) is not None:
        site.layer.shared_mlp = _Absorbed()


def _keep_from_initializing(*modules: Any) -> None:
    """transformers would look for the parameters that are gone."""
    for module in modules:
        module._is_hf_initialized = True


def restore_constants(model: nn.Module) -> None:
    """Loading leaves every buffer that is not in the checkpoint without values."""
    for module in model.modules():
        if isinstance(module, _Absorbed):
            module.get_buffer("zero").fill_(-0.0)
