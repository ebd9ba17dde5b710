"""A layer as a module."""

import torch
from torch import Tensor, nn

from moe4._errors import ArgumentError, UnsupportedError
from moe4._layer import Layer
from moe4.torch import _custom_ops


class Block(nn.Module):
    """A layer's whole MoE block, for inference, on the current stream. It works under
    `torch.compile` and in CUDA graphs. It has no parameters, and stays on the layer's device."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = layer
        self._number = _custom_ops.register(layer)
        self._router_sizes = (layer.top_k, layer.router_experts)

    def forward(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        router_x: Tensor | None = None,
        token_ids: Tensor | None = None,
    ) -> Tensor:
        """y from x, both bf16 [..., H]. Integer `ids` and float `weights`, each [..., k], take the
        router's place. `router_x` is what the router sees in place of x. A router with a table
        needs `token_ids`, [...]."""
        if ids is not None and ids.dtype is not torch.int32:
            ids = _to_int32("ids", ids)
        y = self._run(
            _rows("x", x),
            None if ids is None else _rows("ids", ids),
            None if weights is None else _rows("weights", weights).float(),
            None if router_x is None else _rows("router_x", router_x),
            _flat(token_ids),
        )
        return y if x.dim() == 2 else y.view(x.shape)

    def route(
        self, x: Tensor, *, router_x: Tensor | None = None, token_ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The router's ids, int32 [T, k], weights, f32 [T, k], and logits, f32 [T, experts], for
        `router_x` or else x."""
        router_x = None if router_x is None else _rows("router_x", router_x)
        return _custom_ops.route(
            self._number, _rows("x", x), *self._router_sizes, router_x, _flat(token_ids)
        )

    def extra_repr(self) -> str:
        return repr(self.layer)

    def _run(
        self,
        x: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
        router_x: Tensor | None,
        token_ids: Tensor | None,
    ) -> Tensor:
        return _custom_ops.block(self._number, x, ids, weights, router_x, token_ids)


def _rows(name: str, tensor: Tensor) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            f"{name} requires a gradient, but moe4 has no backward pass: use torch.no_grad()"
        )
    return tensor.flatten(0, -2) if tensor.dim() > 1 else tensor[None]


def _flat(token_ids: Tensor | None) -> Tensor | None:
    return None if token_ids is None else _to_int32("token_ids", token_ids).flatten()


def _to_int32(name: str, ids: Tensor) -> Tensor:
    """Saturates, so that no id out of range becomes an expert's."""
    if ids.is_floating_point() or ids.dtype is torch.bool:
        raise ArgumentError(f"{name} has dtype {ids.dtype}, but must hold integers")
    return ids.long().clamp(-1, 2**31 - 1).int()
