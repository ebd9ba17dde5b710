"""Builds each rank's model in turn, in one process, through vLLM's own loader."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model

import moe4
from scripts.vllm import models
from scripts.vllm.layouts import LAYOUTS
from scripts.vllm.models import Model, first_banks


def configure(folder: Path, **options: Any) -> Any:
    settings = dict(quantization="moe4", enforce_eager=True, max_model_len=256)
    if torch.cuda.is_available():
        settings["attention_backend"] = "TRITON_ATTN"
    return EngineArgs(str(folder), **settings | options).create_engine_config()


@functools.cache
def _join_world_of_one() -> Any:
    store = tempfile.TemporaryDirectory()
    distributed.init_distributed_environment(1, 0, f"file://{store.name}/store", 0, "gloo")
    distributed.initialize_model_parallel()
    return store


@contextlib.contextmanager
def alone(config: Any, ranks: int = 1, rank: int = 0) -> Iterator[None]:
    """Loading sends nothing between ranks, so the groups need only claim their size."""
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    with set_current_vllm_config(config), contextlib.ExitStack() as claims:
        _join_world_of_one()
        # vLLM leaves the model's dtype as the default if loading raises.
        claims.callback(torch.set_default_dtype, torch.get_default_dtype())
        for group in (distributed.get_tp_group(), distributed.get_ep_group()):
            claims.enter_context(mock.patch.multiple(group, world_size=ranks, rank_in_group=rank))
        yield


@contextlib.contextmanager
def loaded(config: Any, ranks: int = 1, rank: int = 0) -> Iterator[torch.nn.Module]:
    with alone(config, ranks, rank):
        yield get_model(vllm_config=config)


def routed_experts(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, RoutedExperts)]


def random_call(model: Model, tokens: int = 9) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(tokens, model.hidden, generator=generator).bfloat16()
    weights, ids = torch.rand(tokens, model.experts, generator=generator).topk(model.top_k)
    return x, ids.int(), weights


def call(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    device = str(module.quant_method.layer.device)
    return module.forward_modular(x.to(device), weights.to(device), ids.to(device)).cpu()


def call_block(block: Any, config: Any, x: Tensor) -> Tensor:
    """One of the model's own MoE blocks, up to the sum over the ranks."""
    device = str(block.experts.routed_experts.quant_method.layer.device)
    no_sum = mock.patch.object(distributed.get_tp_group(), "all_reduce", lambda part: part)
    with set_forward_context(None, config), torch.no_grad(), no_sum:
        return block(x.to(device)).cpu()


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.int16), second.view(torch.int16))


def _share(model: Model, banks: Any, kind: str, ranks: int, rank: int) -> list[moe4.Bank]:
    """A rank's, cut from the weights as they were before any file held them."""
    layout = LAYOUTS[model.layout]
    rows, columns = layout.block or (1, 1)
    is_integer = "affine" in layout.format
    block = max(rows, columns, 32 if is_integer else 1)
    share = -(-model.intermediate // block // ranks) * block
    start, end = (min(at * share, model.intermediate) for at in (rank, rank + 1))
    unit = max(block, 16)
    width = max(-(-(end - start) // unit), 1) * unit
    first, last = (at * model.experts // ranks for at in (rank, rank + 1))

    def cut(tensor: Tensor, key: str, is_down: bool) -> Tensor:
        if kind == "experts":
            return tensor[first:last]
        if tensor.ndim == 1 or (key == "scales" and is_down and not (columns or is_integer)):
            return tensor
        if key == "biases" and is_down:
            return tensor if rank == 0 else torch.zeros_like(tensor)
        tensor = tensor.transpose(1, 2) if is_down else tensor
        is_block = key == "scales" and rows > 1
        side = block if is_block else model.intermediate // tensor.shape[1]
        kept = tensor[:, start // side : -(-end // side)][:, : end - start]  # or nothing
        padded = tensor.new_zeros(len(tensor), width // side, *tensor.shape[2:])
        padded[:, : kept.shape[1]] = kept
        return padded.transpose(1, 2).contiguous() if is_down else padded

    def part(bank: dict[str, Any]) -> moe4.Bank:
        stacks = {key: value for key, value in bank.items() if isinstance(value, Tensor)}
        return moe4.Bank(**bank | {k: cut(v, k, bank is banks[2]) for k, v in stacks.items()})

    return list(map(part, banks))


def _rest_of_block(model: Model, ranks: int, rank: int) -> dict[str, Any]:
    """The ranks share a shared expert's columns, however they share the routed ones."""
    if not model.shared:
        return {"router": models.router(model, 0)}
    banks = [bank for bank, _ in models.shared_banks(model, 0).values()]
    gate, up, down = _share(replace(model, layout=model.shared), banks, "tensors", ranks, rank)
    shared = moe4.SharedExpert(gate, up, down, logit=models.shared_logit(model, 0))
    return {"router": models.router(model, 0), "shared": shared}


def _part(model: Model, banks: Any, kind: str, ranks: int, rank: int, **rest: Any) -> moe4.Layer:
    activation: Any = {"gpt_oss": "clamped_swiglu", "gemma4_text": "gelu_tanh"}
    return moe4.Layer(
        *_share(model, banks, kind, ranks, rank),
        activation=activation.get(model.family, "silu"),
        variant=model.variant,
        first_expert=rank * model.experts // ranks if kind == "experts" else 0,
        **rest,
    )


def check_ranks(model: Model, folder: Path, kind: str, counts: tuple[int, ...] = (2, 4, 8)) -> str:
    """`kind` is what the ranks share: "tensors" or "experts"."""
    x, ids, weights = random_call(model)
    whole = models.oracle(model, folder, 0)
    # Part and whole each round d and y to bf16, by at most 2^-8 of themselves. Where ranks cut the
    # columns of h that share a scale, they also round h to E4M3 differently, by at most 2^-4.
    layout = LAYOUTS[model.layout]
    is_cut = layout.scaling not in (None, "static") and layout.block != (128, 128)
    bound = 2**-4 if kind == "tensors" and is_cut else 2**-7
    banks = first_banks(model)
    config = configure(folder, enable_expert_parallel=kind == "experts")
    errors, blocks = [], 0

    def check_sum(parts: list[Tensor], total: Tensor) -> None:
        difference = torch.stack(parts).double().sum(0) - total
        errors.append(float(difference.norm() / total.double().norm()))
        assert errors[-1] < bound, f"{len(parts)} ranks' parts are {errors[-1]:.2g} from the whole"

    for ranks in counts:
        parts, of_blocks = [], []
        for rank in range(ranks):
            with loaded(config, ranks, rank) as built:
                module, rest = routed_experts(built)[0], {}
                parts.append(call(module, x, ids, weights))
                if module.quant_method.block:
                    of_blocks.append(call_block(built.model.layers[0].mlp, config, x))
                    rest = _rest_of_block(model, ranks, rank)
            oracle = _part(model, banks, kind, ranks, rank, **rest)
            is_same = same_bits(parts[-1], oracle.forward(x, ids, weights))
            is_same = is_same and (not rest or same_bits(of_blocks[-1], oracle.block(x)))
            assert is_same, f"rank {rank} of {ranks} differs from the oracle"
        check_sum(parts, whole.forward(x, ids, weights))
        if of_blocks:
            check_sum(of_blocks, whole.block(x))
        blocks += len(of_blocks)
    return (
        f"{sum(counts)} ranks have the oracle's bits, {blocks} as blocks; sums within "
        f"{max(errors):.4f}"
    )
