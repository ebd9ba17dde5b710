"""A layer's calls as torch.library operators, which the compiler keeps whole.

An operator cannot take an object, so it takes the layer's number in this process. Its results'
shapes follow from its other arguments, since compiled graphs are cached across processes.
"""

import itertools
import weakref

import torch
from torch import Tensor

from moe4._errors import ArgumentError
from moe4._layer import Layer

_ALIGNMENT = 16
_layers: weakref.WeakValueDictionary[int, Layer] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(layer: Layer) -> int:
    number = next(_numbers)
    _layers[number] = layer
    return number


def _layer(number: int) -> Layer:
    if (layer := _layers.get(number)) is None:
        raise ArgumentError(f"layer {number} is gone: keep its Block while a graph uses it")
    return layer


def dense(tensor: Tensor) -> Tensor:
    """Makes it contiguous and aligned, since the compiler chooses a view's strides and offset."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _block(
    layer: int,
    x: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    router_x: Tensor | None,
    token_ids: Tensor | None = None,
) -> Tensor:
    return _layer(layer).block(
        dense(x),
        None if ids is None else ids.contiguous(),
        None if weights is None else weights.contiguous(),
        router_x=None if router_x is None else dense(router_x),
        token_ids=None if token_ids is None else token_ids.contiguous(),
    )


def _block_shape(layer: int, x: Tensor, *routing: Tensor | None) -> Tensor:
    return x.new_empty(x.shape)


def _route(
    layer: int,
    x: Tensor,
    top_k: int,
    experts: int,
    router_x: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    logits = x.new_empty(x.shape[0], experts, dtype=torch.float32)
    router_x = None if router_x is None else dense(router_x)
    token_ids = None if token_ids is None else token_ids.contiguous()
    routes = _layer(layer).route(
        dense(x), router_x=router_x, token_ids=token_ids, out_logits=logits
    )
    return *routes, logits


def _route_shape(
    layer: int,
    x: Tensor,
    top_k: int,
    experts: int,
    router_x: Tensor | None = None,
    token_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        x.new_empty((x.shape[0], top_k), dtype=torch.int32),
        x.new_empty((x.shape[0], top_k), dtype=torch.float32),
        x.new_empty((x.shape[0], experts), dtype=torch.float32),
    )


# torch.library.custom_op would add its own Python wrappers to every call.
_library = torch.library.Library("moe4", "DEF")
_library.define(
    "block(int layer, Tensor x, Tensor? ids, Tensor? weights, Tensor? router_x,"
    " Tensor? token_ids=None) -> Tensor"
)
_library.define(
    "route(int layer, Tensor x, int top_k, int experts, Tensor? router_x=None,"
    " Tensor? token_ids=None) -> (Tensor, Tensor, Tensor)"
)
for _key in ("CPU", "CUDA"):
    _library.impl("block", _block, _key)
    _library.impl("route", _route, _key)
torch.library.register_fake("moe4::block", _block_shape, lib=_library)
torch.library.register_fake("moe4::route", _route_shape, lib=_library)

block = torch.ops.moe4.block.default
route = torch.ops.moe4.route.default
