"""A worker extension that keeps every MoE call of an engine, those of replayed graphs included.

Importing it changes vLLM's `RoutedExperts` and the plugin's `Block`, so that graphs are captured
with the copying in them.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models.utils import extract_layer_index

from moe4.vllm._block import Block
from scripts.vllm import activations, models

_ROWS = 1024


class _Log:
    def __init__(self, call: tuple[Tensor, ...]) -> None:
        self.tensors = [tensor.new_zeros(_ROWS, tensor.shape[1]) for tensor in call]
        self.rows = call[0].new_zeros((), dtype=torch.int64)
        self.rows_seen_by_python = 0

    def append(self, call: tuple[Tensor, ...]) -> None:
        tokens = len(call[0])
        at = (self.rows + torch.arange(tokens, device=self.rows.device)) % _ROWS
        for log, tensor in zip(self.tensors, call, strict=True):
            log.index_copy_(0, at, tensor)
        self.rows += tokens
        self.rows_seen_by_python += tokens


_logs: dict[str, _Log] = {}
_forward, _block = RoutedExperts.forward_modular, Block.__call__


def _record(name: str, *call: Tensor) -> Tensor:
    if name not in _logs:
        _logs[name] = _Log(call)
    _logs[name].append(call)
    return call[-1]


def _recording(self: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **rest: Any) -> Tensor:
    y = _forward(self, x, topk_weights, topk_ids, **rest)
    return _record(self.layer_name, x, topk_ids, topk_weights.float(), y)


def _recording_block(self: Block, x: Tensor, *unused: Any) -> Tensor:
    return _record(self._name, x, _block(self, x))


RoutedExperts.forward_modular = _recording
Block.__call__ = _recording_block  # type: ignore[method-assign]
activations.let_qwen_read_them()


class Recorder:
    @torch.inference_mode()
    def forget_calls(self) -> None:
        for log in _logs.values():
            log.rows.zero_()
            log.rows_seen_by_python = 0

    @torch.inference_mode()
    def compare_calls(self, folder: str, size: str) -> dict[str, int]:
        """With the oracle. `size` is "tiny" or "full"."""
        model = models.named(Path(folder).name, size == "tiny")
        counts = dict(layers=len(_logs), blocks=0, rows=0, replayed=0, differing=0)
        for name, log in _logs.items():
            rows = int(log.rows)
            assert rows <= _ROWS, f"{rows} rows have overrun the log"
            x, *routes, y = (tensor[:rows].cpu() for tensor in log.tensors)
            oracle = models.oracle(model, folder, extract_layer_index(name))
            expected = oracle.forward(x, *routes) if routes else oracle.block(x)
            counts["blocks"] += not routes
            counts["rows"] += rows
            counts["replayed"] += rows - log.rows_seen_by_python
            counts["differing"] += int(
                (y.view(torch.int16) != expected.view(torch.int16)).any(1).sum()
            )
        return counts
