"""Builds each rank's model in turn, in one process, through vLLM's own loader."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.model_loader import get_model

import moe4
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


def same_bits(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.view(torch.int16), second.view(torch.int16))


def _part(model: Model, banks: Any, kind: str, ranks: int, rank: int) -> moe4.Layer:
    """The oracle of a rank's share, cut from the weights as they were before any file held them."""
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

    activation: Any = {"gpt_oss": "clamped_swiglu", "gemma4_text": "gelu_tanh"}
    return moe4.Layer(
        *map(part, banks),
        activation=activation.get(model.family, "silu"),
        variant=model.variant,
        first_expert=first if kind == "experts" else 0,
    )


def check_ranks(model: Model, folder: Path, kind: str, counts: tuple[int, ...] = (2, 4, 8)) -> str:
    """`kind` is what the ranks share: "tensors" or "experts"."""
    x, ids, weights = random_call(model)
    whole = (
        moe4.Checkpoint(folder).layer(0, variant=model.variant).forward(x, ids, weights).double()
    )
    # Part and whole each round d and y to bf16, by at most 2^-8 of themselves. Where ranks cut the
    # columns of h that share a scale, they also round h to E4M3 differently, by at most 2^-4.
    layout = LAYOUTS[model.layout]
    is_cut = layout.scaling not in (None, "static") and layout.block != (128, 128)
    bound = 2**-4 if kind == "tensors" and is_cut else 2**-7
    banks = first_banks(model)
    config = configure(folder, enable_expert_parallel=kind == "experts")
    errors = []
    for ranks in counts:
        parts = []
        for rank in range(ranks):
            with loaded(config, ranks, rank) as built:
                parts.append(call(routed_experts(built)[0], x, ids, weights))
            expected = _part(model, banks, kind, ranks, rank).forward(x, ids, weights)
            assert same_bits(parts[-1], expected), f"rank {rank} of {ranks} differs from the oracle"
        errors.append(float((torch.stack(parts).double().sum(0) - whole).norm() / whole.norm()))
        assert errors[-1] < bound, f"the parts of {ranks} ranks are {errors[-1]:.2g} from the whole"
    return f"{sum(counts)} ranks have the oracle's bits; sums within {max(errors):.4f} of the whole"
