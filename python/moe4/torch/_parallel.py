"""Expert parallelism on torch.distributed."""

import torch
import torch.distributed as dist
from torch import Tensor

from moe4 import ops
from moe4._checkpoint import Checkpoint
from moe4._device import DeviceLike
from moe4._errors import ArgumentError, UnsupportedError
from moe4.torch._block import Block
from moe4.torch._custom_ops import dense

_MAX_TOKENS = 2**20  # of one call


class ParallelBlock(Block):
    """A block whose routed experts are spread over the ranks of `group`, or of the default group.

    Every rank calls it in step, with tokens of its own, or none. Their bits are the same at any
    world size. A call waits for the device, so no CUDA graph can hold it.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        number: int,
        *,
        group: "dist.ProcessGroup | None" = None,
        device: DeviceLike = "cpu",
        variant: str = "w4a16",
    ) -> None:
        rank, ranks, experts = dist.get_rank(group), dist.get_world_size(group), checkpoint.experts
        if rank < 0:
            raise ArgumentError("this process is not in group")
        if ranks > experts:
            raise ArgumentError(f"group has {ranks} ranks, but the layer only {experts} experts")
        bounds = [each * experts // ranks for each in range(ranks + 1)]
        own = range(bounds[rank], bounds[rank + 1])
        layer = checkpoint.layer(number, device=device, variant=variant, experts=own)
        if {"latent_x", "normed_d", "unnormed_y"} & set(layer.stages):
            raise UnsupportedError(
                f"layer {number} has latent projections or norms, which expert parallelism lacks"
            )
        if layer.router_experts not in (0, experts):
            raise UnsupportedError(
                f"layer {number} has {layer.router_experts} experts, but expert parallelism needs "
                f"the {experts} of the model's first block"
            )
        super().__init__(layer)
        self._group, self._ranks, self._experts = group, ranks, experts
        self._bounds = torch.tensor(bounds, dtype=torch.int32, device=str(layer.device))
        self._shared_stages = [s for s in ("shared_d", "shared_logit") if s in layer.stages]

    @torch.compiler.disable
    def _run(
        self,
        x: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
        router_x: Tensor | None,
        token_ids: Tensor | None,
    ) -> Tensor:
        x = dense(x)
        # Before any exchange, the library checks the arguments as it does for one process.
        ids, weights = (None if t is None else t.contiguous() for t in (ids, weights))
        self.layer._begin_block(
            x, ids, weights, None if router_x is None else dense(router_x), "auto", token_ids
        )
        if ids is None or weights is None:
            ids, weights, _ = self.route(x, router_x=router_x, token_ids=token_ids)
        d = self._visit_experts(x, ids, weights)
        factors = torch.ones_like(weights) if self.layer.weights_scale_input else weights
        if self._shared_stages:
            shared_d, shared_weight = self._shared_term(x)
            if 0 < (slot := self.layer.top_k) < ids.shape[1]:
                is_fused = ids[:, slot, None] == self._experts
                shared_weight = torch.where(is_fused, weights[:, slot, None], shared_weight)
            d = torch.cat((d, shared_d[:, None]), 1)
            factors = torch.cat((factors, shared_weight), 1)
            ids = torch.cat((ids, ids.new_zeros(len(x), 1)), 1)
        return ops.combine(d, ids, factors, self._experts)

    def _visit_experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """d [T, k, H]: each route travels to its expert's rank, and its result back to its slot."""
        # An id out of range gets the rank after the last, and stays here.
        owners = (torch.bucketize(ids.view(-1), self._bounds, right=True) - 1) % (self._ranks + 1)
        sending = torch.bincount(owners, minlength=self._ranks + 1)[:-1]
        receiving = torch.empty_like(sending)
        dist.all_to_all_single(receiving, sending, group=self._group)
        sent, received = torch.stack((sending, receiving)).tolist()

        routes = owners.argsort(stable=True)[: sum(sent)]
        rows = self._exchange(x[routes // ids.shape[1]], sent, received)
        labels = torch.stack((ids.view(-1), weights.view(-1).view(torch.int32)), 1)
        labels = self._exchange(labels[routes], sent, received)
        row_ids = labels[:, :1].contiguous()
        row_weights = labels[:, 1:].contiguous().view(torch.float32)

        results = torch.empty_like(rows)
        for first in range(0, len(rows), _MAX_TOKENS):
            part = slice(first, first + _MAX_TOKENS)
            self.layer.experts(
                rows[part], row_ids[part], row_weights[part], out=results[part, None]
            )

        d = x.new_zeros(ids.numel(), x.shape[1])
        d[routes] = self._exchange(results, received, sent)
        return d.view(*ids.shape, x.shape[1])

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows, received, sent, group=self._group)
        return arrived

    def _shared_term(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The shared expert's output and weight, which a block's combine adds as a last slot."""
        skipped = x.new_full((len(x), 1), -1, dtype=torch.int32)
        ones = x.new_ones((len(x), 1), dtype=torch.float32)
        stages = self.layer.trace(x, skipped, ones, stages=self._shared_stages)
        if "shared_logit" not in stages:
            return stages["shared_d"], ones
        # For the bits of moe4's own sigmoid.
        _, weight = ops.top_k(stages["shared_logit"][:, None], 1, scoring="sigmoid")
        return stages["shared_d"], weight
