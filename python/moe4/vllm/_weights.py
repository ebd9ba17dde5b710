"""Reads the parameters that vLLM has loaded as moe4's banks."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from moe4._errors import FileContentError, UnsupportedError
from moe4._weights import Bank
from moe4.vllm import _integers
from moe4.vllm._layouts import Layout

Banks: TypeAlias = tuple[Bank | None, Bank, Bank]  # gate, up and down

_E8M0_NAN = 255
_WHOLE = "whole"  # a shard id


class _CopiedParameter(torch.nn.Parameter):
    """gpt-oss copies bf16 experts straight into their parameters. In a reload those are on the
    meta device, where only what goes through their loader is kept."""

    def copy_(self, source: Tensor) -> Tensor:
        self.weight_loader(self, source, "", _WHOLE, None)
        return self


def each_array(banks: Any, change: Callable[[Any], Any]) -> list[Any]:
    def changed(bank: Bank) -> Bank:
        names = ("weights", "scales", "offsets", "global_scales", "input_scales", "biases")
        arrays = {name: getattr(bank, name) for name in names}
        return dataclasses.replace(
            bank, **{name: change(array) for name, array in arrays.items() if array is not None}
        )

    return [bank and changed(bank) for bank in banks]


def aligned(x: Tensor) -> Tensor:
    is_fit = x.is_contiguous() and x.data_ptr() % 16 == 0
    return x if is_fit else x.clone(memory_format=torch.contiguous_format)


def refuse_to_load(*arguments: Any, **named: Any) -> None:
    raise UnsupportedError(
        "moe4 has packed these weights, so load_weights alone cannot change them: call vLLM's "
        "reload_weights, or its weight transfer"
    )


def free_parameters(module: torch.nn.Module, names: list[str]) -> None:
    for name in names:
        nothing = torch.empty(0, device=getattr(module, name).device)
        emptied = torch.nn.Parameter(nothing, requires_grad=False)
        emptied.weight_loader = refuse_to_load
        setattr(module, name, emptied)


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    """With zeros. vLLM's reload counts the elements that `copy_` writes, so this uses none."""
    missing = list(tensor.shape)
    missing[axis] = size - missing[axis]
    return torch.cat([tensor, tensor.new_zeros(missing)], axis) if missing[axis] else tensor


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _stack(module: torch.nn.Module, name: str) -> Tensor:
    """A view of the parameter with its outputs before its inputs."""
    parameter = getattr(module, name)
    stack = parameter.data.view(torch.uint8) if parameter.element_size() == 1 else parameter.data
    return stack.mT if getattr(parameter, "is_transposed", False) and stack.ndim == 3 else stack


def _load_number(module: Any, param: Tensor, numbers: Tensor, shard: Any, expert: Any) -> bool:
    """The first, into the expert's place for that shard."""
    if (local := module._map_global_expert_id_to_local_expert_id(expert)) >= 0:
        param.data[local, int(shard == "w3")].copy_(numbers.flatten()[0])
    return bool(local >= 0)


class Shard:
    """One rank's share of the intermediate size, in the parameters of a `RoutedExperts`.

    vLLM gives each rank an equal share, even where that cuts through a scale's block, as with
    Gemma 4 on 8 ranks. Shares are then whole blocks, and the last ranks get fewer.
    """

    def __init__(self, layout: Layout, moe: Any, interleaved: bool) -> None:
        self.layout, self._gated, self._interleaved = layout, moe.is_act_and_mul, interleaved
        self._ranks, self._has_bias = moe.tp_size, moe.has_bias
        self._scale_dtype: torch.dtype | None = None  # of integers, in the checkpoint
        self.allocated = moe.intermediate_size_per_partition
        self._loaded = self._equal = moe.intermediate_size_per_partition_unpadded
        if self._equal % layout.block:
            self.allocated = _round_up(self._equal, layout.block)
            left = self._equal * moe.tp_size - self.allocated * moe.tp_rank
            self._loaded = min(max(left, 0), self.allocated)

    def loader(self, stock: Any) -> Callable[..., Any]:
        """vLLM's loader cuts a tensor evenly, so this one first pads it to whole blocks a rank."""
        unbound = stock.__func__

        @functools.wraps(unbound)
        def load(
            module: torch.nn.Module,
            param: Tensor,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str | None,
            expert_id: int | None,
            return_success: bool = False,
        ) -> Any:
            if shard_id == _WHOLE:
                return param.data.copy_(loaded_weight)
            piece = weight_name.rpartition(".")[2]
            # Gate and up would write the same numbers, and a reload that counts them ends early.
            is_static = self.layout.input_scaling == "static" and piece.endswith("input_scale")
            if is_static or piece == "w13_weight_shape":
                return _load_number(module, param, loaded_weight, shard_id, expert_id)
            if "bias" in piece and not self._has_bias and loaded_weight.any():
                raise UnsupportedError(f"{weight_name} is not zero, but the model has no biases")
            if self.layout.packing and "scale" in piece:
                seen = self._scale_dtype or loaded_weight.dtype
                self._scale_dtype = torch.promote_types(seen, loaded_weight.dtype)
            # gpt-oss has other shard ids, and cuts between blocks itself.
            is_matrix = shard_id in ("w1", "w2", "w3") and loaded_weight.ndim >= 2
            if is_matrix and self._equal % self.layout.block:
                loaded_weight = self._whole_blocks(loaded_weight, piece, shard_id == "w2")
            where = (weight_name, shard_id, expert_id)
            return unbound(module, param, loaded_weight, *where, return_success)

        # As a method it does not keep the module alive through vLLM's records for reloading.
        return types.MethodType(load, stock.__self__)

    def _whole_blocks(self, tensor: Tensor, piece: str, is_down: bool) -> Tensor:
        layout = self.layout
        axis = -1 if is_down != (layout.packing in ("gptq", "awq")) else -2
        side = layout.group if is_down else layout.group_rows
        if side == 1 or not ("scale" in piece or "zero" in piece):
            return _padded(tensor, axis, tensor.shape[axis] * self.allocated // self._equal)
        return _padded(tensor, axis, self.allocated * self._ranks // side) if side else tensor

    def prepare(self, module: torch.nn.Module, sources: list[str]) -> None:
        if self.layout.input_scaling == "static":
            for stem, parts in (("w13", 1 + self._gated), ("w2", 1)):
                scales = getattr(module, f"{stem}_input_scale")
                scales.data = scales.data.new_empty(len(scales), parts)
        # vLLM would leave an expert that the checkpoint lacks as it found the memory.
        for _, witness in self._witnesses(module):
            witness.fill_(torch.nan if witness.is_floating_point() else _E8M0_NAN)
        if self._interleaved and self.layout.format == "bf16":
            for name in sources:
                getattr(module, name).__class__ = _CopiedParameter

    def banks(self, module: torch.nn.Module) -> Banks:
        for name, witness in self._witnesses(module):
            is_nan = witness.isnan() if witness.is_floating_point() else witness == _E8M0_NAN
            if len(missing := is_nan.nonzero()):
                raise FileContentError(
                    f"{name} of this rank's expert {int(missing[0, 0])} is NaN, or missing from "
                    "the checkpoint"
                )
        first, second = self._stacks(module, "w13"), self._stacks(module, "w2")
        gate = self._bank(module, "w13", 0, first) if self._gated else None
        up = self._bank(module, "w13", int(self._gated), first)
        return gate, up, self._bank(module, "w2", 0, second)

    def _witnesses(self, module: torch.nn.Module) -> list[tuple[str, Tensor]]:
        """A number of each matrix, by expert. MXFP4 needs none, since vLLM starts it from zeros."""
        layout, found = self.layout, []
        for stem, part in (("w13", 0), ("w13", int(self._gated)), ("w2", 0)):
            if layout.global_scales:
                name = f"{stem}_{layout.global_scales}"
                found.append((name, self._scalars(getattr(module, name).data, part)))
            elif layout.format != "mxfp4":
                name = f"{stem}_{layout.scales or layout.weights}"
                rows = self._rows(_stack(module, name), stem, part, layout.group_rows)
                found.append((name, rows[:, 0, 0]))
            if layout.input_scaling == "static":
                found.append((f"{stem}_input_scale", _stack(module, f"{stem}_input_scale")))
        return found

    def _scalars(self, pairs: Tensor, part: int) -> Tensor:
        """Alternating rows come from one tensor of the checkpoint, with one global scale."""
        return pairs.view(len(pairs), -1)[:, 0 if self._interleaved else part]

    def _rows(self, stack: Tensor, stem: str, part: int, side: int = 1) -> Tensor:
        """Each row of `stack` stands for `side` of the matrix."""
        if stem == "w2":
            return stack
        return stack[:, part::2] if self._interleaved else stack[:, part * self.allocated // side :]

    def _stacks(self, module: torch.nn.Module, stem: str) -> dict[str, Tensor]:
        """Those with a row for each output, or for each block of outputs."""
        layout = self.layout
        names = {"weights": layout.weights, "scales": layout.scales, "zeros": layout.zero_points}
        names["biases"] = "bias" if self._has_bias else None
        stacks = {key: _stack(module, f"{stem}_{name}") for key, name in names.items() if name}
        if layout.packing == "awq":
            stacks["weights"] = _integers.awq_rows(stacks["weights"].mT)
        if layout.zero_points:
            is_awq = layout.packing == "awq"
            stacks["zeros"] = _integers.zero_points(stacks["zeros"].mT, layout.bits, is_awq)
        return stacks

    def _bank(self, module: torch.nn.Module, stem: str, part: int, stacks: dict[str, Any]) -> Bank:
        layout = self.layout
        width = _round_up(max(self._loaded, 1), max(layout.block, 16))

        def share(key: str) -> Any:
            """What lies past the loaded share is never read, since a reload leaves it undefined."""
            if (stack := stacks.get(key)) is None:
                return None
            if stem == "w13":
                side = layout.group_rows if key == "scales" else 1
                rows = self._rows(stack, stem, part, side)
                return _padded(rows[:, : -(-self._loaded // side)], 1, width // side)
            if key == "biases" or (key != "weights" and not layout.group):
                return stack
            entries = stack.shape[2]
            loaded = stack[..., : -(-self._loaded * entries // self.allocated)]
            return _padded(loaded, 2, width * entries // self.allocated)

        weights, scales, biases = map(share, ("weights", "scales", "biases"))
        fields: dict[str, Any] = {"input_scaling": layout.input_scaling or "group"}
        if layout.packing:
            scales = scales.to(self._scale_dtype or torch.bfloat16)
            columns = weights.shape[2] * 32 // layout.bits
            scales, fields["offsets"] = _integers.scales_and_offsets(
                scales, share("zeros"), layout.bits, layout.group, columns
            )
        if layout.global_scales:
            stored = getattr(module, f"{stem}_{layout.global_scales}").data.cpu()
            fields["global_scales"] = self._scalars(1 / stored if layout.divides else stored, part)
        if layout.input_scaling == "static":  # as in vLLM, the largest serves every expert
            stored = getattr(module, f"{stem}_input_scale").data.cpu()
            if len(unsound := (~((stored > 0) & stored.isfinite())).nonzero()):
                raise FileContentError(
                    f"{stem}_input_scale of this rank's expert {int(unsound[0, 0])} is not "
                    "positive and finite"
                )
            fields["input_scales"] = stored.max().repeat(len(weights))
        if biases is not None:
            fields["biases"] = biases.cpu().float()
        return Bank(layout.format, weights, scales, **fields)
