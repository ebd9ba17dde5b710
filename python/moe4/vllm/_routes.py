"""Shows `moe4.capture` the routes that vLLM chooses inside its experts' module."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class RouteHook:
    """Until it is removed, gives `keep` the ids and weights of each call of a `MoERunner`, and
    the token ids if it routes by them. It also gives what the experts' kernel itself takes and
    returns, whose bits a shared expert or a factor would hide."""

    def __init__(self, runner: Any, keep: Callable[[str, Tensor], None]) -> None:
        self._experts = experts = runner.routed_experts
        modular, monolithic = experts.forward_modular, experts.forward_monolithic

        def report(weights: Tensor, ids: Tensor) -> None:
            keep("ids", ids.int())
            # The runner multiplies its output by this factor, which moe4's routers put in weights.
            keep("weights", weights.float() * runner.routed_scaling_factor)

        def with_routes(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **rest: Any) -> Any:
            report(topk_weights, topk_ids)
            keep("kernel_x", x)
            keep("kernel_weights", topk_weights.float())
            y = modular(x=x, topk_weights=topk_weights, topk_ids=topk_ids, **rest)
            if isinstance(y, Tensor):  # or else the combine is still to come
                keep("kernel_y", y)
            return y

        def with_logits(x: Tensor, router_logits: Tensor, **rest: Any) -> Any:
            """Such a kernel routes inside itself, so vLLM's router is asked for the same logits."""
            input_ids = rest.get("input_ids")
            report(
                *runner.router.select_experts(x, router_logits, torch.int32, input_ids=input_ids)
            )
            return monolithic(x=x, router_logits=router_logits, **rest)

        experts.forward_modular, experts.forward_monolithic = with_routes, with_logits

        self._report = report
        self._watchers = getattr(getattr(experts.quant_method, "block", None), "watchers", [])
        self._watchers.append(report)

        def with_token_ids(module: Any, given: Any, named: dict[str, Any]) -> None:
            if getattr(runner.router, "_hash_indices_table", None) is not None:
                keep("token_ids", named["input_ids"].int())

        self._hook = runner.register_forward_pre_hook(with_token_ids, with_kwargs=True)

    def remove(self) -> None:
        self._hook.remove()
        self._watchers.remove(self._report)
        del self._experts.forward_modular, self._experts.forward_monolithic
