"""The kernels of vLLM 0.26.0. Each is a whole call of vLLM's, which sorts the routes too."""

import os
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..timing import microseconds
from .contenders import Contender, Times
from .work import FP8_BLOCK, Batches, Work

Experts: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]  # y, from x, ids and weights

SETTINGS = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_DEEP_GEMM_E8M0": "0",  # the scales are not powers of two
}


class Vllm(Contender):
    @classmethod
    def load(cls) -> None:
        os.environ.update(SETTINGS)
        import vllm.model_executor.layers.fused_moe  # noqa: F401

    def __init__(self, work: Work) -> None:
        import vllm
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.model_executor.layers.fused_moe.activation import MoEActivation

        super().__init__(work)
        self.version = f"vLLM {vllm.__version__}"
        self.activation = MoEActivation.from_str(work.shape.activation)
        self._configured = partial(set_current_vllm_config, VllmConfig())
        with self._configured():
            self._experts = [self.build(work) for _ in range(self.copies)]

    def build(self, work: Work) -> Experts:
        """On a new copy of the weights."""
        raise NotImplementedError

    def measure(self, batches: Batches) -> Times:
        outputs = {}  # in the end, the tensors that the graph writes

        def run(call: int) -> None:
            experts = self._experts[call % self.copies]
            outputs[call] = experts(batches.x[call], batches.ids[call], batches.weights[call])

        with self._configured():
            time = microseconds([partial(run, call) for call in range(batches.calls)])
        batches.y.copy_(torch.stack(list(outputs.values())))
        return {"microseconds": time}


def repack_for_marlin(layer: Any, work: Work) -> dict[str, Any]:
    """The keywords of `fused_marlin_moe` that hold weights."""
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, marlin_utils_fp8

    first, second = work.gate_up, work.down
    tensors = (first.codes, second.codes, first.scales, second.scales)
    if work.shape.format == "nvfp4":
        names = ["w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2"]
        triples = (t for m in (first, second) for t in (m.codes, m.scales, m.global_scales))
        repacked = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(layer, *triples, True)
        return dict(zip(names, repacked, strict=True))
    if work.shape.format == "fp8":
        repacked = marlin_utils_fp8.prepare_fp8_moe_layer_for_marlin(layer, *tensors)
    else:
        repacked = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(layer, *tensors, None, None)
    return dict(zip(["w1", "w2", "w1_scale", "w2_scale"], repacked[:4], strict=True))


class Marlin(Vllm):
    label = "Marlin, bf16 activations"
    quantizes = False

    def build(self, work: Work) -> Experts:
        from vllm import _custom_ops
        from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
        from vllm.model_executor.layers.quantization.utils import marlin_utils
        from vllm.scalar_type import scalar_types

        def combine(d: Tensor, y: Tensor, *unused: object) -> Tensor:
            """As vLLM's MarlinExperts does. The default is PyTorch's slower sum."""
            _custom_ops.moe_sum(d, y)
            return y

        layer = SimpleNamespace(
            num_experts=self.shape.experts,
            hidden_size=self.shape.hidden,
            intermediate_size_per_partition=self.shape.intermediate,
            params_dtype=torch.bfloat16,
            orig_dtype=torch.bfloat16,
            weight_block_size=[FP8_BLOCK, FP8_BLOCK],
            w13_weight=work.gate_up.codes,
        )
        is_fp8 = self.shape.format == "fp8"
        experts = partial(
            fused_marlin_moe,
            **repack_for_marlin(layer, work),
            bias1=None,
            bias2=None,
            quant_type_id=(scalar_types.float8_e4m3fn if is_fp8 else scalar_types.float4_e2m1f).id,
            activation=self.activation,
            workspace=marlin_utils.marlin_make_workspace_new(work.down.codes.device, 4),
            moe_sum=combine,
        )
        return lambda x, ids, weights: experts(x, topk_ids=ids, topk_weights=weights)


def copy_fp8(work: Work) -> tuple[Tensor, Tensor, Any]:
    """The two stacks of codes, and the config that holds their scales."""
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config

    config = fp8_w8a8_moe_quant_config(
        w1_scale=work.gate_up.scales.clone(),
        w2_scale=work.down.scales.clone(),
        block_shape=[FP8_BLOCK, FP8_BLOCK],
    )
    return work.gate_up.codes.clone(), work.down.codes.clone(), config


class Triton(Vllm):
    label = "vLLM's Triton kernels"
    formats = ("fp8",)

    def build(self, work: Work) -> Experts:
        from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

        first, second, config = copy_fp8(work)
        experts = partial(fused_experts, activation=self.activation, quant_config=config)
        return lambda x, ids, weights: experts(x, first, second, weights, ids)


class DeepGemm(Vllm):
    label = "DeepGEMM"
    formats = ("fp8",)

    def build(self, work: Work) -> Experts:
        from vllm.model_executor.layers.fused_moe import all2all_utils, config, modular_kernel
        from vllm.model_executor.layers.fused_moe.experts.deep_gemm_moe import DeepGemmExperts
        from vllm.v1.worker import workspace

        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(work.down.codes.device)
        shape, activation = self.shape, self.activation
        first, second, scales = copy_fp8(work)
        moe = config.FusedMoEConfig(
            num_experts=shape.experts,
            experts_per_token=shape.top_k,
            hidden_dim=shape.hidden,
            intermediate_size=shape.intermediate,
            num_local_experts=shape.experts,
            num_logical_experts=shape.experts,
            activation=activation,
            device=work.device,
            routing_method=config.RoutingMethodType.TopK,
            moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
            in_dtype=torch.bfloat16,
        )
        exchange = all2all_utils.maybe_make_prepare_finalize(
            moe=moe, quant_config=scales, allow_new_interface=True, use_monolithic=False
        )
        kernel = modular_kernel.FusedMoEKernel(exchange, DeepGemmExperts(moe, scales))
        return lambda x, ids, weights: kernel.apply(
            x, first, second, weights, ids, activation, shape.experts, None, False
        )
