"""Builds a layer as vLLM or transformers does, and shows the products of each call."""

import contextlib
import functools
import importlib
import inspect
import json
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from scripts.kernels.cases import Case, Kernel
from scripts.kernels.layers import Array, Bank, Layer
from scripts.vllm import layouts, models
from scripts.vllm.job import inspect_models_in_process

DEVICE = "cuda"
_PREFIX = "model.layers.0.mlp.experts"
_MOE = "vllm.model_executor.layers.fused_moe"


@dataclass
class Seen:
    """Of one call. A stage has a row for each token or for each route."""

    stages: dict[str, Tensor] = field(default_factory=dict)
    order: dict[str, Tensor] = field(default_factory=dict)  # of the routes, in the kernel's blocks
    tiles: list[Any] = field(default_factory=list)
    rows: Tensor | None = None  # each route's, if the products see them sorted

    def product(self, inputs: Tensor, scales: Tensor | None, outputs: Tensor, tile: Any) -> None:
        names = ("h", "h_scales", "d") if self.tiles else ("x", "x_scales", "gate_up")
        for name, tensor in zip(names, (inputs, scales, outputs), strict=True):
            if tensor is not None:
                tensor = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
                self.stages[name] = tensor.clone() if self.rows is None else tensor[self.rows]
        self.tiles.append(tile)

    def blocks(self, tensors: list[Tensor], rows: int) -> None:
        """Those of the first product."""
        routes, experts, length = tensors
        self.order.setdefault("sorted_ids", routes[: int(length)].clone())
        self.order.setdefault("expert_ids", experts[: int(length) // rows].clone())


def _after(owner: Any, name: str, look: Callable[..., None]) -> Any:
    """Patches a function, so that `look` gets its result and its arguments by name."""
    function = getattr(owner, name)

    def watched(*given: Any, **named: Any) -> Any:
        result = function(*given, **named)
        bound = inspect.signature(function).bind(*given, **named).arguments
        look(result, **bound.pop("kwargs", {}), **bound)
        return result

    return mock.patch.object(owner, name, watched)


def tensor(array: Array) -> Tensor:
    holders = {np.dtype(np.uint16): torch.bfloat16, np.dtype(np.uint32): torch.int32}
    result = torch.from_numpy(array)
    return result.view(holders.get(array.dtype, result.dtype))


def _fuse(layer: Layer, gate: Bank | None, up: Bank, name: str) -> Tensor:
    halves = [tensor(bank[name]).to(DEVICE) for bank in (gate, up) if bank]
    return torch.stack(halves, 2).flatten(1, 2) if "oss" in layer.traits else torch.cat(halves, 1)


def _checkpoint_tensors(layer: Layer, bank: Bank) -> dict[str, Tensor]:
    """A projection's, stacked."""
    parts = {name: tensor(v).to(DEVICE) for name, v in bank.items() if isinstance(v, np.ndarray)}
    weights, scales, layout = parts["weights"], parts.get("scales"), layer.format.layout
    if layout == "bf16":
        return {"weight": weights}
    if layer.format.name == "fp8":
        name = "weight_scale_inv" if layout == "fp8_block" else "weight_scale"
        stored = {"weight": weights.view(torch.float8_e4m3fn)}
        stored[name] = parts["global_scales"] if scales is None else scales
        return stored | ({"input_scale": parts["input_scales"]} if "static" in layout else {})
    assert scales is not None
    if layout == "modelopt":
        overall = parts["global_scales"]
        stored = dict(weight=weights, weight_scale=scales.view(torch.float8_e4m3fn))
        return stored | dict(weight_scale_2=overall, input_scale=torch.ones_like(overall))
    zeros = (-parts["offsets"].float() / scales.float()).round().to(torch.uint8)
    octets = weights.view(torch.uint8)
    codes = torch.stack([octets & 15, octets >> 4], -1).flatten(-2)
    stored = layouts.stored_integers(layouts.LAYOUTS[layout], codes, scales, zeros)
    return {name: stack for name, stack in stored.items() if name != "g_idx"}  # as models skip it


class Vllm:
    """The routed experts of a model of one layer."""

    def __init__(self, kernel: Kernel, layer: Layer) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.layers import fused_moe
        from vllm.utils.torch_utils import set_default_torch_dtype

        self._backend, self._layer = kernel.backend, layer
        self._is_function = kernel.is_function
        self._config = self._configure()
        options = dict(layer.activation.vllm, has_bias="biased" in layer.traits)
        if "relu2" in layer.traits:
            has_none = hasattr(fused_moe, "FusedMoEFactory")
            options["ckpt_names"] = ("up_proj", "down_proj", None if has_none else "")
        factory = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
        with set_current_vllm_config(self._config), set_default_torch_dtype(torch.bfloat16):
            _start_vllm()
            with torch.device(DEVICE):
                quantization = self._config.quant_config
                runner = factory(*layer.shape, quant_config=quantization, prefix=_PREFIX, **options)
            self._module = module = runner.routed_experts
            self._load()
            module.quant_method.process_weights_after_loading(module)
        experts = module.quant_method.moe_kernel.fused_experts
        self._experts = experts
        self.facts: dict[str, Any] = dict(
            method=type(module.quant_method).__name__, experts=type(experts).__name__
        )
        config = module.quant_method.moe_quant_config
        self.facts |= dict(inputs_as=config.quant_dtype, clamp=config.gemm1_clamp_limit)
        self.facts["padded"] = [module.hidden_size, module.intermediate_size_per_partition]

    def _configure(self) -> Any:
        from vllm.engine.arg_utils import EngineArgs

        layer = self._layer
        experts, top_k, hidden, intermediate = layer.shape
        family, layout = "qwen3_moe", layer.format.layout
        if layout == "mxfp4" and "oss" in layer.traits:
            family = "gpt_oss"
        elif layout == "mxfp4":  # gpt-oss's layout brings its clamp along
            layout = "compressed_mxfp4" if self._backend == "marlin" else "fp8_mxfp4"
        model = models.Model(family, layout, hidden, intermediate, experts, top_k)
        self._folder = tempfile.TemporaryDirectory()
        Path(self._folder.name, "config.json").write_text(json.dumps(models.config(model)))
        inspect_models_in_process()
        return EngineArgs(
            self._folder.name,
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=256,
            max_num_batched_tokens=8192,
            moe_backend=self._backend,
            attention_backend="TRITON_ATTN",
        ).create_engine_config()

    def _load(self) -> None:
        layer, module = self._layer, self._module
        gate, up, down = layer.banks()
        # Models copy these themselves, past the loader of each expert.
        whole = {"biases": "bias"} if "biased" in layer.traits else {}
        if layer.format.name == "mxfp4" or (layer.format.name == "bf16" and "oss" in layer.traits):
            whole |= {"weights": "weight"} | ({"scales": "weight_scale"} if "scales" in up else {})
        for ours, theirs in whole.items():
            first, second = _fuse(layer, gate, up, ours), tensor(down[ours]).to(DEVICE)
            halves = 1 if "oss" in layer.traits else 2
            for name, source, parts in (("w13", first, halves), ("w2", second, 1)):
                packed: Any = getattr(module, f"{name}_{theirs}_packed", None)
                target = getattr(module, f"{name}_{theirs}", packed).data.zero_()
                for room, part in zip(target.chunk(parts, 1), source.chunk(parts, 1), strict=True):
                    room[tuple(map(slice, part.shape))] = part
        if "weights" in whole:
            return
        projections = {"gate": gate, "up": up, "down": down}
        stacks = {
            f"{projection}_proj.{name}": stack
            for projection, bank in projections.items()
            if bank
            for name, stack in _checkpoint_tensors(layer, bank).items()
        }
        if "oss" in layer.traits:
            for name in [name for name in stacks if name.startswith("gate")]:
                if stacks[name].ndim == 3:
                    pair = name, name.replace("gate", "up")
                    mixed = torch.stack([stacks[half] for half in pair], 2).flatten(1, 2)
                    stacks.update(zip(pair, mixed.chunk(2, 1), strict=True))
        tensors = (
            (f"{expert}.{name}", part)
            for name, stack in stacks.items()
            for expert, part in enumerate(stack)
        )
        list(module.load_weights(tensors))

    def processed(self) -> dict[str, Tensor]:
        """FP8 weights and scales, which vLLM may have rounded again."""
        if self._layer.format.name != "fp8" or self._backend == "humming":
            return {}
        module, config = self._module, self._module.quant_method.moe_quant_config
        scales = {name: getattr(config, f"{name}_scale") for name in ("w1", "w2", "a1", "a2")}
        named = {f"{name}_scales": s for name, s in scales.items() if s is not None}
        return named | {"w1": module.w13_weight, "w2": module.w2_weight}

    def _watch_triton(self, case: Case, seen: Seen) -> Iterator[Any]:
        from vllm.model_executor.layers.fused_moe.experts import triton_moe

        def look(_: None, **given: Any) -> None:
            seen.product(given["A"], given["A_scale"], given["C"], dict(given["config"]))

        owner = importlib.import_module(f"{_MOE}.fused_moe") if self._is_function else triton_moe
        yield _after(owner, "invoke_fused_moe_triton_kernel", look)
        if case.tile:
            names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps")
            tile = dict(zip(names, case.tile, strict=True), GROUP_SIZE_M=1, SPLIT_K=1, num_stages=3)
            yield mock.patch(f"{_MOE}._config", tile)

    def _watch_deep_gemm(self, case: Case, seen: Seen) -> Iterator[Any]:
        from vllm.model_executor.layers.fused_moe.experts import deep_gemm_moe

        def look_at_order(result: Any, **_: Any) -> None:
            seen.rows = result[3].flatten().long()

        def look(_: None, args: Any, **rest: Any) -> None:
            (codes, scales), _weights, outputs = args[:3]
            seen.product(codes, scales, outputs, "")

        yield _after(deep_gemm_moe, "deepgemm_moe_permute", look_at_order)
        yield _after(deep_gemm_moe, "m_grouped_fp8_gemm_nt_contiguous", look)
        if hasattr(self._experts, "fallback_experts"):
            # Without powers of two, vLLM would leave small batches and layers to Triton.
            yield mock.patch.object(self._experts, "fallback_experts", self._experts.experts)

    def _watch_marlin(self, case: Case, seen: Seen) -> Iterator[Any]:
        from vllm import _custom_ops as ops

        def look(result: Tensor, **given: Any) -> None:
            block = given["moe_block_size"]
            sizes = dict(rows=block, n=given["size_n"], k=given["size_k"])
            seen.product(given["input"], None, result, sizes)
            names = ("sorted_token_ids", "expert_ids", "num_tokens_past_padded")
            seen.blocks([given[name] for name in names], block)

        if case.tile:
            tile = dict(thread_k=case.tile[0], thread_n=case.tile[1], blocks_per_sm=1)
            forced = functools.partial(ops.moe_wna16_marlin_gemm, **tile)
            yield mock.patch.object(ops, "moe_wna16_marlin_gemm", forced)
        yield _after(ops, "moe_wna16_marlin_gemm", look)

    def _watch_humming(self, case: Case, seen: Seen) -> Iterator[Any]:
        routes = case.tokens * self._layer.shape.top_k

        def look(_: Tensor, **given: Any) -> None:
            table = json.loads(given["tuning_config"])
            tile = next(tile for low, high, tile in table if low < routes <= high)
            seen.product(given["inputs"], given["input_scale"], given["outputs"], tile)
            names = ("sorted_ids", "expert_ids", "num_tokens_padded")
            if case.kernel == "humming":
                seen.blocks([given[name] for name in names], tile["block_shape"][0])

        for name in ("w13", "w2"):
            # Humming compiles every row of the table that it is given.
            table = getattr(self._experts, f"{name}_tuning_config")
            used = [(0, 1 << 30, row[2]) for row in table if row[0] < routes <= row[1]]
            yield mock.patch.object(self._experts, f"{name}_tuning_config_str", json.dumps(used))
        if hasattr(self._experts, "humming_forward"):
            yield _after(self._experts, "humming_forward", look)
        else:
            from vllm.utils.humming import HummingMethod

            yield _after(HummingMethod, "forward_layer", look)

    def tables(self) -> dict[str, Any]:
        names = ("w13_tuning_config", "w2_tuning_config")
        return {name: getattr(self._experts, name) for name in names if self._backend == "humming"}

    def call(self, case: Case, seen: Seen, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        from vllm.config import set_current_vllm_config
        from vllm.forward_context import set_forward_context

        hidden = x.shape[1]
        padded = torch.nn.functional.pad(x, (0, self._module.hidden_size - hidden)).clone()
        with contextlib.ExitStack() as stack:
            stack.enter_context(set_current_vllm_config(self._config))
            stack.enter_context(set_forward_context(None, self._config, num_tokens=len(x)))
            for patch in getattr(self, f"_watch_{self._backend}")(case, seen):
                stack.enter_context(patch)
            forward = self._function if self._is_function else self._module.forward_modular
            y: Tensor = forward(padded, weights, ids)
        return y[:, :hidden].clone()

    def _function(self, x: Tensor, weights: Tensor, ids: Tensor) -> Any:
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        module, config = self._module, self._module.quant_method.moe_quant_config
        return fused_experts(
            x, module.w13_weight, module.w2_weight, weights, ids, quant_config=config
        )

    def activate(self, gate_up: Tensor) -> Tensor:
        activation = self._module.activation
        width = gate_up.shape[1] // (2 if activation.is_gated else 1)
        h = gate_up.new_empty(len(gate_up), width)
        if hasattr(self._experts, "process_input"):
            h = self._experts.process_input("w2", gate_up, h, activation=activation)[0]
        elif hasattr(self._experts, "apply_activation"):
            self._experts.apply_activation(activation=activation, output=h, input=gate_up)
        else:
            self._experts.activation(activation, h, gate_up)
        return h


@functools.cache
def _start_vllm() -> Any:
    from vllm import distributed
    from vllm.utils.torch_utils import current_stream
    from vllm.v1.worker.workspace import init_workspace_manager

    current_stream()  # its first call changes streams, which must not happen within a layer
    store = tempfile.TemporaryDirectory()
    distributed.init_distributed_environment(1, 0, f"file://{store.name}/store", 0, "gloo")
    distributed.initialize_model_parallel()
    init_workspace_manager(torch.device(DEVICE, 0))
    return store


class Transformers:
    """The experts of Qwen3, or of the family that has the layer's activation."""

    def __init__(self, kernel: Kernel, layer: Layer) -> None:
        from transformers import activations
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
        from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

        self._kernel, self._module = kernel, torch.nn.Module()
        module: Any = self._module
        gate, up, down = layer.banks()
        options, is_oss = layer.activation.moe4, "oss" in layer.traits
        family = Qwen3MoeExperts
        if is_oss:
            family, module.alpha, module.limit = GptOssExperts, 1.702, 7.0
        elif "clamp" in layer.traits:
            family, module.limit = DeepseekV4Experts, options["activation_limit"]
        name = {"gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "relu2": "relu2"}
        module.act_fn = activations.ACT2FN[name.get(options["activation"], "silu")]
        module._apply_gate = functools.partial(family._apply_gate, module)
        module.num_experts, module.is_transposed = layer.shape.experts, is_oss
        module.has_gate, module.has_bias = gate is not None, "biased" in layer.traits
        first = "gate_up_proj" if gate else "up_proj"
        for ours, suffix in (("weights", ""), ("biases", "_bias")):
            if ours in up:
                pair = {first: _fuse(layer, gate, up, ours), "down_proj": tensor(down[ours])}
                for theirs, stack in pair.items():
                    stack = stack.mT if is_oss and not suffix else stack
                    setattr(module, theirs + suffix, stack.to(DEVICE, torch.bfloat16).contiguous())
        self.facts = dict(experts=family.__name__)

    def processed(self) -> dict[str, Tensor]:
        return {}

    def tables(self) -> dict[str, Any]:
        return {}

    def call(self, case: Case, seen: Seen, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        from transformers.integrations import moe

        ids = ids.long()
        seen.rows = ids.flatten().sort().indices.argsort()
        weights = weights.bfloat16() if self._kernel.rounds_weights else weights
        with _after(moe, "_grouped_linear", lambda y, **g: seen.product(g["input"], None, y, "")):
            y: Tensor = moe.grouped_mm_experts_forward(self._module, x, ids, weights)
        return y

    def activate(self, gate_up: Tensor) -> Tensor:
        module: Any = self._module
        h: Tensor = module._apply_gate(gate_up) if module.has_gate else module.act_fn(gate_up)
        return h
