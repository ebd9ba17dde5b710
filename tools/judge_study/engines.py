"""Correct ways to compute a layer, in PyTorch. They share no code with moe4."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from layers import (
    LARGEST_CODE,
    LARGEST_SCALE,
    Experts,
    Problem,
    Projection,
    activate,
    decode,
    encode,
)
from torch import Tensor

SPLITS = 4

# Rows sorted by expert, weights [E, out, in] and each expert's number of rows.
Product = Callable[[Tensor, Tensor, Tensor], Tensor]


def loop(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    parts = rows.split(counts.tolist())
    return torch.cat([part @ matrix.T for part, matrix in zip(parts, weights, strict=True)])


def grouped_mm(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch._grouped_mm(rows.contiguous(), weights.mT, offs=counts.cumsum(0).int())


def split_k(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Each partial product is rounded, and so is each sum of them, as by atomic adds."""
    pieces = rows.unflatten(1, (SPLITS, -1)).transpose(0, 1).split(counts.tolist(), 1)
    matrices = weights.unflatten(2, (SPLITS, -1)).permute(0, 2, 3, 1)
    first, *others = torch.cat([a @ b for a, b in zip(pieces, matrices, strict=True)], 1)
    return sum(others, first)


@dataclass(frozen=True)
class Kernel:
    dtype: torch.dtype = torch.bfloat16  # of the router, the weights and every stage
    product: Product = loop
    ranks: int = 1  # each has its share of the intermediate columns
    input_scales: Literal["own", "largest", "dynamic"] | None = None  # with them it is W4A4
    device: str = "cpu"

    def route(self, problem: Problem, normalize: bool = True) -> tuple[Tensor, Tensor]:
        x, router = (t.to(self.device, self.dtype) for t in (problem.x, problem.router))
        logits = (x @ router.T).float().cpu()
        bias = problem.selection_bias
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        ids = (scores if bias is None else scores + bias).topk(problem.top_k).indices
        weights = scores.gather(1, ids)
        return ids, (weights / weights.sum(1, keepdim=True) if normalize else weights).to(
            self.dtype
        )

    def block(self, problem: Problem, ids: Tensor, weights: Tensor) -> Tensor:
        x, ids, weights = problem.x.to(self.device, self.dtype), *self._here(ids, weights)
        y = self._experts(problem.routed, x, ids, weights)
        if problem.shared:
            only = torch.zeros_like(ids[:, :1]), torch.ones_like(weights[:, :1])
            y += replace(self, input_scales=None)._experts(problem.shared, x, *only)
        return y.cpu()

    def _here(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self.device) for tensor in tensors]

    def _experts(self, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        order = ids.flatten().argsort(stable=True)
        counts = ids.flatten().bincount(minlength=len(experts.up.codes))
        rows = x[order // ids.shape[1]]
        g, u = (self._project(part, rows, counts) for part in (experts.gate, experts.up))
        h = activate(experts.activation, g) * u
        y = torch.zeros_like(x)
        width = h.shape[1] // self.ranks
        for rank in range(self.ranks):
            d = self._project(experts.down, h, counts, slice(rank * width, (rank + 1) * width))
            first, *others = (
                d[order.argsort()].unflatten(0, ids.shape) * weights[..., None]
            ).unbind(1)
            y += sum(others, first)
        return y

    def _project(
        self, matrix: Projection, rows: Tensor, counts: Tensor, columns: slice = slice(None)
    ) -> Tensor:
        if not self.input_scales:
            weights = matrix.weights()[..., columns].to(self.device, self.dtype)
            return self.product(rows[:, columns], weights, counts)
        scales = {
            "own": matrix.input_scales.repeat_interleave(counts)[:, None],
            "largest": matrix.input_scales.max(),
            "dynamic": rows.float().abs().max() / (LARGEST_CODE * LARGEST_SCALE),
        }[self.input_scales]
        codes, block_scales = encode(rows, scales)
        inputs = decode(codes, block_scales.float() * scales)
        return self.product(inputs, matrix.weights(), counts).to(self.dtype)


CPU_KERNELS = {
    "f32": Kernel(torch.float32),
    "bf16": Kernel(),
    "f16": Kernel(torch.float16),
    "two tensor-parallel halves": Kernel(ranks=2),
    "torch._grouped_mm": Kernel(product=grouped_mm),
    "split-K": Kernel(product=split_k),
    "W4A4, each expert's input scale": Kernel(input_scales="own"),
    "W4A4, the largest input scale": Kernel(input_scales="largest"),
    "W4A4, the batch's own scale": Kernel(input_scales="dynamic"),
}

GPU_KERNELS = {
    name: replace(CPU_KERNELS[name], device="cuda") for name in ("torch._grouped_mm", "split-K")
}
