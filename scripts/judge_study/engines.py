"""Correct ways to compute a layer, in PyTorch. They share no code with moe4."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import eight_bits
import quantizers
import torch
from eight_bits import TOP, fp8
from layers import Experts, Problem, activate
from quantizers import Quantizer, largest, measured, mxfp4, nvfp4, own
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


def never_promoted(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """As Hopper's FP8 unit: a step cuts 32 products and the sum 13 bits below the largest."""
    results = []
    for part, matrix in zip(rows.split(counts.tolist()), weights, strict=True):
        sums = torch.zeros(len(part), len(matrix), 1)
        for left, right in zip(part.split(32, 1), matrix.split(32, 1), strict=True):
            terms = torch.cat([sums, left[:, None] * right], 2)
            steps = (terms.abs().amax(2, keepdim=True).frexp().exponent - 14.0).exp2()
            sums = (terms / steps).trunc().sum(2, keepdim=True) * steps
        results.append(sums[..., 0])
    return torch.cat(results)


@dataclass(frozen=True)
class Kernel:
    dtype: torch.dtype = torch.bfloat16  # of the router, the weights and every stage
    product: Product = loop
    ranks: int = 1  # each has its share of the intermediate columns
    biased_ranks: int = 1  # those that add down's bias; more are a fault
    quantizer: Quantizer | None = None
    shared_quantizer: Quantizer | None = None
    requantizes: bool = False  # FP8 weights, to scales that are powers of two
    simulates: bool = False  # it rounds the quantized operands to `dtype`, and multiplies those
    weighs_h: bool = False  # the routing weight is applied before down
    sum_dtype: torch.dtype | None = None  # of the combine, if it is not `dtype`
    device: str = "cpu"

    def route(self, problem: Problem, normalize: bool = True) -> tuple[Tensor, Tensor]:
        x, router = (t.to(self.device, self.dtype) for t in (problem.x, problem.router))
        logits = (x @ router.T).float().cpu()
        bias = problem.selection_bias
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        ids = (scores if bias is None else scores + bias).topk(problem.top_k).indices
        weights = scores.gather(1, ids)
        weights = weights / weights.sum(1, keepdim=True) if normalize else weights
        return ids, weights.to(self.dtype)

    def block(self, problem: Problem, ids: Tensor, weights: Tensor) -> Tensor:
        x, ids, weights = problem.x.to(self.device, self.dtype), *self._here(ids, weights)
        y = self._experts(problem.routed, x, ids, weights)
        if problem.shared:
            only = torch.zeros_like(ids[:, :1]), torch.ones_like(weights[:, :1])
            y += replace(self, quantizer=self.shared_quantizer, requantizes=False)._experts(
                problem.shared, x, *only
            )
        return y.cpu()

    def _here(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self.device) for tensor in tensors]

    def _experts(self, experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        order = ids.flatten().argsort(stable=True)
        counts = ids.flatten().bincount(minlength=len(experts.up.weights))
        rows = x[order // ids.shape[1]]
        g, u = (self._project(part, rows, counts) for part in (experts.gate, experts.up))
        if experts.limit:
            g, u = g.clamp(max=experts.limit), u.clamp(-experts.limit, experts.limit)
        h = activate(experts.activation, g) * u
        if self.weighs_h:
            h, weights = h * weights.flatten()[order, None], torch.ones_like(weights)
        y = torch.zeros_like(x)
        width = h.shape[1] // self.ranks
        for rank in range(self.ranks):
            d = self._project(experts.down, h, counts, slice(rank * width, (rank + 1) * width))
            d = d[order.argsort()].unflatten(0, ids.shape)
            if experts.down_bias is not None and rank < self.biased_ranks:
                d = d + experts.down_bias.to(self.device, self.dtype)[ids]
            d = d.to(self.sum_dtype or self.dtype)
            first, *others = (d * weights[..., None]).unbind(1)
            y += sum(others, first)
        return y

    def _project(
        self, matrix: Any, rows: Tensor, counts: Tensor, columns: slice = slice(None)
    ) -> Tensor:
        dtype = self.dtype if self.simulates or not self.quantizer else torch.float32
        if self.quantizer:
            rows = self.quantizer(rows, matrix, counts)
        weights = eight_bits.requantized(matrix) if self.requantizes else matrix.weights
        weights = weights[..., columns].to(self.device, dtype)
        return self.product(rows[:, columns].to(dtype), weights, counts).to(self.dtype)


@dataclass(frozen=True)
class Transformers(Kernel):
    """Granite's own block, which has neither sigmoids nor a shared expert."""

    implementation: str = "eager"

    def block(self, problem: Problem, ids: Tensor, weights: Tensor) -> Tensor:
        from transformers.models.granitemoe import modeling_granitemoe as granite

        gate, up, down = problem.routed.gate, problem.routed.up, problem.routed.down
        config = granite.GraniteMoeConfig(experts_implementation=self.implementation)
        config.num_local_experts, config.intermediate_size, config.hidden_size = up.weights.shape
        config.num_experts_per_tok = problem.top_k
        with torch.device("meta"):
            module = granite.GraniteMoeMoE(config)
        tensors = {
            "router.weight": problem.router,
            "experts.gate_up_proj": torch.cat([gate.weights, up.weights], 1),
            "experts.down_proj": down.weights,
        }
        module.load_state_dict({name: t.to(self.dtype) for name, t in tensors.items()}, assign=True)
        with torch.no_grad():
            return module(problem.x[None].to(self.dtype))[0]

    def route(self, problem: Problem, normalize: bool = True) -> tuple[Tensor, Tensor]:
        logits = torch.nn.functional.linear(problem.x.to(self.dtype), problem.router.to(self.dtype))
        best = logits.float().topk(problem.top_k)
        return best.indices, best.values.softmax(1).to(self.dtype)


CPU_KERNELS = {
    "f32": Kernel(torch.float32),
    "bf16, with its top-k sum": Kernel(),
    "bf16, top-k sum in f32": Kernel(sum_dtype=torch.float32),
    "f16": Kernel(torch.float16),
    "weight before down": Kernel(weighs_h=True),
    "two tensor-parallel halves": Kernel(ranks=2),
    "torch._grouped_mm": Kernel(product=grouped_mm),
    "split-K": Kernel(product=split_k),
    "W4A4, own scale": Kernel(quantizer=nvfp4(own)),
    "W4A4, own scale, f32": Kernel(torch.float32, quantizer=nvfp4(own)),
    "W4A4, own scale, reciprocals": Kernel(quantizer=quantizers.by_reciprocals),
    "W4A4, weight before down": Kernel(quantizer=nvfp4(own), weighs_h=True),
    "W4A4, largest scale": Kernel(quantizer=nvfp4(largest)),
    "W4A4, batch's scale": Kernel(quantizer=nvfp4(measured("batch"))),
    "W4A4, batch's, as torchao": Kernel(quantizer=nvfp4(measured("batch"), least_scale=2**-6)),
    "W4A4, scale of an expert's rows": Kernel(quantizer=nvfp4(measured("expert"))),
    "W4A4, token's scale": Kernel(quantizer=nvfp4(measured("token"))),
    "W4A4, four-over-six, own": Kernel(quantizer=nvfp4(own, (6, 4))),
    "W4A4, four-over-six, batch's": Kernel(quantizer=nvfp4(measured("batch", 256), (6, 4))),
    "W4A4, MXFP4, scale rounded down": Kernel(quantizer=mxfp4(lambda a: a.log2().floor() - 2)),
    "W4A4, MXFP4, scale rounded up": Kernel(quantizer=mxfp4(lambda a: (a / 6).log2().ceil())),
    "W4A4, llm-compressor": Kernel(quantizer=quantizers.llm_compressor, simulates=True),
}

EIGHT_BIT_KERNELS = {
    "FP8, groups, as Triton": Kernel(quantizer=fp8(128), sum_dtype=torch.float32),
    "FP8, groups, reciprocals": Kernel(quantizer=fp8(128, multiplies=True)),
    "FP8, groups, h in f32": Kernel(torch.float32, quantizer=fp8(128)),
    "FP8, groups of 64, shared too": Kernel(quantizer=fp8(64), shared_quantizer=fp8(64)),
    "FP8, groups, weight before down": Kernel(quantizer=fp8(128), weighs_h=True),
    "FP8, powers of two": Kernel(quantizer=fp8(128, rounds_up=True), shared_quantizer=fp8(128)),
    "FP8, as DeepGEMM in vLLM": Kernel(quantizer=fp8(128, rounds_up=True), requantizes=True),
    "FP8, MXFP8": Kernel(quantizer=fp8(32, rounds_up=True)),
    "FP8, token's, two halves": Kernel(quantizer=fp8(measured("token", TOP)), ranks=2),
    "FP8, token's, never promoted": Kernel(
        quantizer=fp8(measured("token", TOP)), product=never_promoted
    ),
    "FP8, own scale": Kernel(quantizer=fp8(own), shared_quantizer=fp8(own)),
    "FP8, largest scale": Kernel(quantizer=fp8(largest, multiplies=True)),
    "FP8, batch's scale": Kernel(quantizer=fp8(measured("batch", TOP))),
    "FP8, scale of an expert's rows": Kernel(quantizer=fp8(measured("expert", TOP))),
    "FP8, llm-compressor, token's": Kernel(
        quantizer=eight_bits.llm_compressor("FP8_DYNAMIC"), simulates=True
    ),
    "FP8, llm-compressor, own": Kernel(quantizer=eight_bits.llm_compressor("FP8"), simulates=True),
    "INT8, token's scale": Kernel(quantizer=eight_bits.int8(None)),
    "INT8, groups": Kernel(quantizer=eight_bits.int8(128)),
}

GRANITE_KERNELS = CPU_KERNELS | {
    f"transformers, {name}": Transformers(implementation=name) for name in ("eager", "grouped_mm")
}

GPU_KERNELS = {
    name: replace(CPU_KERNELS[name], device="cuda") for name in ("torch._grouped_mm", "split-K")
}
