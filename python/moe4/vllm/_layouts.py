"""What a stock method's parameters hold, and which variant the checkpoint asks for."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, cast

from moe4._weights import Format, InputScaling
from moe4.vllm._support import refuse

Packing: TypeAlias = Literal["compressed", "gptq", "awq"]


@dataclass(frozen=True)
class Layout:
    """Parameters are named after `w13_` or `w2_`."""

    format: Format
    group: int = 0  # the columns that share a block scale; 0 for a whole row
    group_rows: int = 1  # and the rows
    weights: str = "weight"
    scales: str | None = "weight_scale"
    global_scales: str | None = None
    divides: bool = False  # by its global scales
    packing: Packing | None = None  # of integers
    zero_points: str | None = None
    input_scaling: InputScaling | None = None  # of activations in FP8

    @property
    def variant(self) -> str:
        return {"fp8": "w8a8", "mxfp4": "w4a8"}[self.format] if self.input_scaling else "w4a16"

    @property
    def bits(self) -> int:
        """Of integers."""
        return int(self.format.removeprefix("affine"))

    @property
    def block(self) -> int:
        """A rank's share of the intermediate size is a multiple of this."""
        return max(self.group, self.group_rows, 32 if self.packing else 1)


def compressed_scheme(module: Any) -> tuple[Any, Any]:
    """The arguments of weights and inputs that a config of compressed-tensors has for it."""
    config, down = module.quant_config, module.ckpt_down_proj_name
    if hasattr(config, "get_scheme_dict"):
        config._add_fused_moe_to_target_scheme_map()
        for name in (f"0.{down}", "0.down_proj", down):
            if scheme := config.get_scheme_dict(module, f"{module.layer_name}.{name}"):
                return scheme.get("weights"), scheme.get("input_activations")
    return None, None


def _compressed_scaling(inputs: Any) -> InputScaling | None:
    """A dynamic scale of the whole tensor would depend on the batch, so each token has its own."""
    if inputs is None or (inputs.type, inputs.num_bits) != ("float", 8):
        return None
    if not inputs.group_size or inputs.group_size < 0:
        return "token" if inputs.dynamic else "static"
    is_mx = inputs.group_size == 32 or str(inputs.scale_dtype).endswith(("uint8", "e8m0fnu"))
    return "power_of_two" if is_mx else "group"


def _group_scaling(config: Any) -> InputScaling:
    stated = config.model_config.model_arch_config.quantization_config or {}
    return "power_of_two" if stated.get("scale_fmt") == "ue8m0" else "group"


def _by_tensor(scaling: InputScaling | None) -> Layout:
    return Layout("fp8", scales=None, global_scales="weight_scale", input_scaling=scaling)


def _by_block(module: Any, sides: list[int], scales: str, scaling: InputScaling | None) -> Layout:
    rows, columns = sides
    if rows & (rows - 1) or columns & (columns - 1) or columns < 32:
        raise refuse(module, f"FP8 blocks of {rows} by {columns}")
    return Layout("fp8", columns, rows, scales=scales, input_scaling=scaling)


def _fp8(stock: Any, module: Any, config: Any) -> Layout:
    if not stock.block_quant:
        return _by_tensor("static" if stock.quant_config.activation_scheme == "static" else "token")
    algorithm_of = getattr(module.quant_config, "_resolve_quant_algo", lambda name: None)
    is_weight_only = algorithm_of(module.layer_name) == "FP8_PB_WO"  # in ModelOpt's mixed configs
    scaling = None if is_weight_only else _group_scaling(config)
    return _by_block(module, stock.weight_block_size, "weight_scale_inv", scaling)


def _modelopt_fp8(stock: Any, module: Any, config: Any) -> Layout:
    if (algorithm := stock.quant_config.quant_method) != "FP8":
        raise refuse(module, f"ModelOpt's {algorithm}, whose experts vLLM cannot load")
    return _by_tensor("static")


def _compressed_fp8(stock: Any, module: Any, config: Any) -> Layout:
    scaling = _compressed_scaling(compressed_scheme(module)[1])
    if stock.block_quant:
        return _by_block(module, stock.weight_block_size, "weight_scale", scaling)
    is_by_row = stock.weight_quant.strategy == "channel"
    return Layout("fp8", input_scaling=scaling) if is_by_row else _by_tensor(scaling)


def _mxfp4(stock: Any, module: Any, config: Any) -> Layout:
    """DeepSeek V4 and MiMo store it under a config of FP8."""
    is_fp8 = getattr(module.quant_config, "activation_scheme", None) == "dynamic"
    return Layout("mxfp4", 32, input_scaling=_group_scaling(config) if is_fp8 else None)


def _packed_mxfp4(stock: Any, module: Any, config: Any) -> Layout:
    scaling = _compressed_scaling(compressed_scheme(module)[1])
    if scaling == "static":
        raise refuse(module, "MXFP4 with static input scales, which vLLM does not load")
    return Layout("mxfp4", 32, weights="weight_packed", input_scaling=scaling)


def _integers(module: Any, packing: Packing, bits: int, group: int | None) -> Layout:
    group = max(group or 0, 0)
    if bits not in (2, 3, 4, 5, 6, 8) or group % 32:
        raise refuse(module, f"integers of {bits} bits in groups of {group or 'a row'}")
    names = ("weight_packed", "weight_scale") if packing == "compressed" else ("qweight", "scales")
    return Layout(cast(Format, f"affine{bits}"), group, 1, *names, packing=packing)


def _compressed_integers(stock: Any, module: Any, config: Any) -> Layout:
    weights = stock.weight_quant
    if getattr(weights, "actorder", None) in ("group", "dynamic"):
        raise refuse(module, "actorder group, whose groups are not consecutive columns")
    layout = _integers(module, "compressed", weights.num_bits, weights.group_size)
    return layout if weights.symmetric else replace(layout, zero_points="weight_zero_point")


def _gptq(stock: Any, module: Any, config: Any) -> Layout:
    """vLLM takes only the symmetric kind."""
    stated = stock.quant_config
    if stated.desc_act:
        raise refuse(module, "desc_act, whose groups are not consecutive columns")
    return _integers(module, "gptq", stated.weight_bits, stated.group_size)


def _awq(stock: Any, module: Any, config: Any) -> Layout:
    layout = _integers(module, "awq", 4, stock.quant_config.group_size)
    return replace(layout, zero_points="qzeros")


# By the class of the method that vLLM would have used.
_LAYOUTS: dict[str, Layout | Callable[[Any, Any, Any], Layout]] = {
    "UnquantizedFusedMoEMethod": Layout("bf16", scales=None),
    "ModelOptNvFp4FusedMoE": Layout("nvfp4", 16, global_scales="weight_scale_2"),
    "CompressedTensorsW4A4Nvfp4MoEMethod": Layout(
        "nvfp4", 16, weights="weight_packed", global_scales="weight_global_scale", divides=True
    ),
    "GptOssMxfp4MoEMethod": Layout("mxfp4", 32),
    "Mxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": _packed_mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _packed_mxfp4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _packed_mxfp4,
    "Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _modelopt_fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "ModelOptMxFp8FusedMoE": Layout("mxfp8", 32),
    "CompressedTensorsW8A8Mxfp8MoEMethod": Layout("mxfp8", 32),
    "CompressedTensorsWNA16MoEMethod": _compressed_integers,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_integers,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
}


def layout_of(stock: Any, module: Any, config: Any) -> Layout:
    if (name := type(stock).__name__) not in _LAYOUTS:
        raise refuse(module, f"the format of {name}")
    entry = _LAYOUTS[name]
    return entry if isinstance(entry, Layout) else entry(stock, module, config)
