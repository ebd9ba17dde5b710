"""moe4, and the layer that is built around a peer's two grouped products."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch

import moe4

from ..timing import Call, microseconds
from . import glue
from .work import Batches, Nvfp4, Shape, Work

Product: TypeAlias = Callable[[torch.Tensor], torch.Tensor]
Times: TypeAlias = dict[str, float]


class Contender:
    label: str
    version: str
    includes = "everything from x, ids and weights to y"
    formats: tuple[str, ...] = ("nvfp4", "fp8", "mxfp4")
    quantizes = True  # its inputs, where the shape's variant does
    compiles = True  # its kernels, when they are first called
    is_exact = False

    def __init__(self, work: Work) -> None:
        self.shape, self.copies = work.shape, work.copies

    @classmethod
    def load(cls) -> None:
        """The slow imports."""

    @classmethod
    def variant(cls, shape: Shape) -> str:
        return shape.variant if cls.quantizes else "w4a16"

    def compile(self, token_counts: list[int]) -> None:
        """For one that can compile its kernels side by side."""

    def measure(self, batches: Batches) -> Times:
        """Leaves the output of the timed calls in `batches.y`."""
        raise NotImplementedError


class Moe4(Contender):
    label, version = "moe4", moe4.__version__
    compiles, is_exact = False, True

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        variant = self.variant(work.shape)
        self._layers = [work.moe4_layer(work.device, variant) for _ in range(self.copies)]

    def measure(self, batches: Batches) -> Times:
        inputs = zip(batches.x, batches.ids, batches.weights, strict=True)
        calls = [
            partial(self._layers[call % self.copies].forward, *tensors, out=batches.y[call])
            for call, tensors in enumerate(inputs)
        ]
        return {"microseconds": microseconds(calls, batches.y)}


class Moe4OnBf16(Moe4):
    label = "moe4, bf16 activations"
    formats, quantizes = ("fp8", "mxfp4"), False


@dataclass(frozen=True)
class Plan:
    """A call's two products, on routes that are already sorted."""

    gate_up: Product
    down: Product
    tokens: torch.Tensor | None = None  # of each sorted row; None: the product gathers for itself
    positions: torch.Tensor | None = None  # each route's row; None: in the routes' order


def sort_routes(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each row's token, each route's row, and where each expert's rows end."""
    order = ids.flatten().argsort(stable=True)
    ends = ids.flatten().bincount(minlength=experts).cumsum(0)
    return (order // ids.shape[1]).int(), order.argsort().int(), ends.int()


class Peer(Contender):
    """Sorting the routes is left out of its time, which favours it."""

    def plan(self, copy: int, ids: torch.Tensor) -> Plan:
        raise NotImplementedError

    def _rows(self, plan: Plan, x: torch.Tensor) -> torch.Tensor:
        return x if plan.tokens is None else glue.gather(x, plan.tokens)

    def _h(self, plan: Plan, rows: torch.Tensor) -> torch.Tensor:
        return glue.activate(plan.gate_up(rows), self.shape.activation)

    def _layer(self, plan: Plan, x: torch.Tensor, weights: torch.Tensor, y: torch.Tensor) -> None:
        d = plan.down(self._h(plan, self._rows(plan, x)))
        glue.combine(d, plan.positions, weights, y)

    def _products(self, plan: Plan, x: torch.Tensor) -> Call:
        rows = self._rows(plan, x)
        h = self._h(plan, rows)
        return lambda: (plan.gate_up(rows), plan.down(h))

    def measure(self, batches: Batches) -> Times:
        plans = [self.plan(call % self.copies, ids) for call, ids in enumerate(batches.ids)]
        arguments = zip(plans, batches.x, batches.weights, batches.y, strict=True)
        time = microseconds([partial(self._layer, *call) for call in arguments], batches.y)
        products = [self._products(*call) for call in zip(plans, batches.x, strict=True)]
        return {"microseconds": time, "products_microseconds": microseconds(products)}


class PyTorch(Peer):
    label = "PyTorch _grouped_mm, bf16"
    includes = "gather, two products, activation and combine; not the sorting of routes"
    formats = ("nvfp4",)

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self.version = str(torch.__version__)
        assert isinstance(work.gate_up, Nvfp4) and isinstance(work.down, Nvfp4)
        weights = (work.gate_up.to_bf16(), work.down.to_bf16())
        self._weights = [[matrices.clone().mT for matrices in weights] for _ in range(self.copies)]

    def plan(self, copy: int, ids: torch.Tensor) -> Plan:
        tokens, positions, ends = sort_routes(ids, self.shape.experts)
        weights = self._weights[copy]
        gate_up, down = (partial(torch._grouped_mm, mat2=w, offs=ends) for w in weights)
        return Plan(gate_up, down, tokens, positions)
