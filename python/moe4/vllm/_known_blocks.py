"""Which of vLLM's MoE blocks are ones that moe4 computes, router and shared expert included.

A model's code may change or bypass any part of its block, so nothing is inferred from a block's
looks. Each class here was read in the tested releases, with the models that build it.
"""

from dataclasses import dataclass
from typing import Any

from torch import nn

from moe4.vllm._linears import layout_of, storage_of
from moe4.vllm._support import is_tested

_MODELS = "vllm.model_executor.models"
# The class of `mlp`, by that of the decoder layer.
_BLOCKS = {
    f"{_MODELS}.qwen3_moe.Qwen3MoeDecoderLayer": "Qwen3MoeSparseMoeBlock",
    f"{_MODELS}.qwen3_next.Qwen3NextDecoderLayer": "Qwen3NextSparseMoeBlock",
    f"{_MODELS}.qwen3_5.Qwen3_5DecoderLayer": "Qwen3NextSparseMoeBlock",
    "vllm.models.qwen3_5.nvidia.model.Qwen3_5DecoderLayer": "Qwen3NextSparseMoeBlock",
    f"{_MODELS}.deepseek_v2.DeepseekV2DecoderLayer": "DeepseekV2MoE",
    "vllm.models.deepseek_v32.nvidia.model.DeepseekV32DecoderLayer": "DeepseekV2MoE",
    f"{_MODELS}.glm4_moe.Glm4MoeDecoderLayer": "Glm4MoE",
    f"{_MODELS}.glm4_moe_lite.Glm4MoeLiteDecoderLayer": "Glm4MoeLite",
}
# Each is down(silu(gate) * up), times the sigmoid of `expert_gate` if it has one.
_SHARED_EXPERTS = ("Qwen2MoeMLP", "Qwen3MoeMLP", "DeepseekV2MLP", "Glm4MoeMLP")
_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_MAX_TOP_K = 64
# A block's linear layers, as messages name them.
ROUTER, LOGIT = "router", "shared_expert_gate"
GATE_UP, DOWN = "shared gate_up_proj", "shared down_proj"


class LeftToVllmError(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Parts:
    linears: dict[str, nn.Module]
    routing: dict[str, Any]  # the keywords of a `Router`, but for its arrays
    bias: nn.Parameter | None


def _require(is_met: Any, otherwise: str) -> None:
    if not is_met:
        raise LeftToVllmError(otherwise)


def _name(instance: Any) -> str:
    return type(instance).__name__


def _check_runner(runner: Any, config: Any) -> None:
    moe = runner.moe_config
    _require(config.lora_config is None, "LoRA may adapt them")
    is_exchanged = moe.dp_size > 1 or moe.pcp_size > 1 or moe.is_sequence_parallel
    _require(not is_exchanged, "the ranks exchange tokens")
    for part, expected in ((runner, "MoERunner"), (runner.routed_experts, "RoutedExperts")):
        _require(_name(part) == expected, f"the block has a {_name(part)}")
    extras = (runner.routed_input_transform, runner.routed_output_transform)
    _require(all(extra is None for extra in extras), "the block has latent projections")
    is_fused = runner.routed_experts.expert_map_manager.num_fused_shared_experts
    _require(not is_fused and runner.shared_expert_gate is None, "vLLM fuses a shared expert in")


def _routing(runner: Any) -> dict[str, Any]:
    router, experts = runner.router, runner.moe_config.num_experts
    _require(_name(router) in _ROUTERS, f"the router is a {_name(router)}")
    scoring, bias = router.scoring_func, getattr(router, "e_score_correction_bias", None)
    is_known = scoring == "sigmoid" or (scoring == "softmax" and bias is None)
    _require(is_known, f"the router's scoring is {scoring}{'' if bias is None else ' with a bias'}")
    by_token = (getattr(router, name, None) for name in ("_hash_indices_table", "bias_vl"))
    _require(all(table is None for table in by_token), "the router reads token ids")

    # vLLM applies a factor either to the weights or to the experts' sum.
    scale = getattr(router, "routed_scaling_factor", 1.0) * runner.routed_scaling_factor
    _require(scale > 0, f"the scaling factor is {scale}")
    fields = dict(
        top_k=router.top_k, scoring=scoring, normalize=bool(router.renormalize), scale=scale
    )
    groups, kept = getattr(router, "num_expert_group", 1), getattr(router, "topk_group", 1)
    # vLLM routes in another way where the groups are not sound.
    is_sound = 0 < kept <= groups < experts and experts % groups == 0
    is_sound = is_sound and router.top_k <= min(experts // groups * kept, _MAX_TOP_K)
    _require(is_sound, f"the router takes {router.top_k} experts of {kept} groups in {groups}")
    if kept < groups:
        fields |= dict(groups=groups, top_groups=kept, groups_by_best=bias is None)
    return fields


def _shared_linears(block: Any) -> dict[str, nn.Module]:
    wrapper = block.experts.shared_experts
    mlp = getattr(block, "shared_expert", None) or getattr(block, "shared_experts", None)
    _require(mlp is (wrapper and wrapper._layer), "the shared expert runs outside the block")
    if mlp is None:
        return {}
    is_known = _name(mlp) in _SHARED_EXPERTS and _name(mlp.act_fn) == "SiluAndMul"
    _require(is_known and not mlp.down_proj.reduce_results, f"the shared expert is a {_name(mlp)}")

    linears = {GATE_UP: mlp.gate_up_proj, DOWN: mlp.down_proj}
    layouts = [layout_of(linear) for linear in linears.values()]
    stored = " and ".join(dict.fromkeys(map(storage_of, linears.values())))
    is_read = layouts[0] == layouts[1] and layouts[0] and layouts[0].format != "f32"
    _require(is_read, f"moe4 does not read this shared expert from {stored}")
    width = mlp.down_proj.input_size_per_partition
    _require(width % 16 == 0, f"a rank has {width} columns of the shared expert")
    if (logit := getattr(mlp, "expert_gate", None)) is not None:
        layout = layout_of(logit)
        _require(layout and layout.format == "bf16", "the shared expert's gate is not in bf16")
        linears[LOGIT] = logit
    return linears


def parts_of(decoder_layer: nn.Module, block: Any, config: Any) -> Parts:
    """Raises LeftToVllmError unless `Layer.block` computes what vLLM would."""
    _require(is_tested(), "this release's blocks may differ from the tested ones")
    owner = f"{type(decoder_layer).__module__}.{_name(decoder_layer)}"
    _require(
        _BLOCKS.get(owner) == _name(block),
        f"it does not know a {_name(block)} in a {_name(decoder_layer)}",
    )
    runner = block.experts
    _check_runner(runner, config)
    layout = layout_of(block.gate)
    _require(layout and not layout.scales, f"the router is a {storage_of(block.gate)}")
    bias = getattr(runner.router, "e_score_correction_bias", None)
    return Parts({ROUTER: block.gate} | _shared_linears(block), _routing(runner), bias)
