"""Humming (humming-kernels) on the same bytes, with the kernels of its own heuristics."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch

from .contenders import Peer, Plan, Product, sort_routes
from .work import FP8_BLOCK, Matrices, Work

# By format: its weight_config, its input_config, and its name for the blocks' scales. With MXFP4 it
# is given a scale for each token, which spares it the promotions that moe4 makes.
SCHEMAS: dict[str, tuple[dict[str, Any], dict[str, Any], str]] = {
    "nvfp4": ({"quant_method": "modelopt", "quant_algo": "nvfp4"}, {}, "weight_scale"),
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]},
        {"dtype": "float8e4m3", "group_size": FP8_BLOCK},
        "weight_scale_inv",
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, {"dtype": "float8e4m3", "group_size": 0}, "weight_scale"),
}


def load_layer(matrices: Matrices) -> Any:
    from humming.layer import HummingLayer

    weight_config, input_config, scales = SCHEMAS[matrices.format]
    layer = HummingLayer(
        shape_n=matrices.rows,
        shape_k=matrices.columns,
        weight_config=dict(weight_config),
        input_config=dict(input_config),
        num_experts=matrices.experts,
        pad_n_to_multiple=256,  # these two as in vLLM
        pad_k_to_multiple=128,
        torch_dtype=torch.bfloat16,
    ).to_empty(device=matrices.codes.device)
    layer.locks.zero_()
    state = {"weight": matrices.codes, scales: matrices.scales, "locks": layer.locks}
    if matrices.global_scales is not None:
        state["weight_scale_2"] = matrices.global_scales
    layer.load_state_dict(state)
    layer.transform()
    return layer


class Humming(Peer):
    layout: str

    def __init__(self, work: Work) -> None:
        import humming

        super().__init__(work)
        self.version = humming.__version__
        self._layers = [
            (load_layer(work.gate_up), load_layer(work.down)) for _ in range(self.copies)
        ]
        self._compute = json.dumps({"gemm_type": self.layout})

    def _tuning(self, layer: Any, routes: int) -> dict[str, Any]:
        from humming.tune import get_heuristics_config

        return get_heuristics_config(layer.humming_config, routes, gemm_type=self.layout)

    def compile(self, token_counts: list[int]) -> None:
        from humming.kernel.humming import HummingKernel

        route_counts = [tokens * self.shape.top_k for tokens in token_counts]
        configs = {
            (layer.humming_config.to_str(), self._compute, json.dumps(self._tuning(layer, routes)))
            for layer in self._layers[0]
            for routes in route_counts
        }
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda config: HummingKernel.prepare_kernels(*config), configs))

    def _product(self, layer: Any, routes: int, **routing: object) -> Product:
        tuning = json.dumps(self._tuning(layer, routes))
        return partial(layer, compute_config=self._compute, tuning_config=tuning, **routing)


class HummingIndexed(Humming):
    label = "Humming indexed"
    includes = "two products, which gather, activation and combine; not the sorting of routes"
    layout = "indexed"

    def _indexed(self, layer: Any, ids: torch.Tensor, top_k: int) -> Product:
        from humming.testing.data import generate_moe_tensors

        block_rows = self._tuning(layer, ids.numel())["block_shape"][0]
        *_, routes, experts, rows = generate_moe_tensors(
            ids, self.shape.experts, self.layout, block_rows
        )
        return self._product(
            layer,
            ids.numel(),
            sorted_ids=routes,
            expert_ids=experts,
            num_tokens_padded=rows,
            top_k=top_k,
        )

    def plan(self, copy: int, ids: torch.Tensor) -> Plan:
        gate_up, down = self._layers[copy]
        return Plan(self._indexed(gate_up, ids, self.shape.top_k), self._indexed(down, ids, 1))


class HummingGrouped(Humming):
    label = "Humming grouped"
    includes = "gather, two products, activation and combine; not the sorting of routes"
    layout = "grouped_contiguous"

    def plan(self, copy: int, ids: torch.Tensor) -> Plan:
        tokens, positions, ends = sort_routes(ids, self.shape.experts)
        offsets = torch.nn.functional.pad(ends, (1, 0)).long()
        gate_up, down = (
            self._product(layer, ids.numel(), expert_layout=offsets) for layer in self._layers[copy]
        )
        return Plan(gate_up, down, tokens, positions)
