"""Loads a checkpoint as a transformers model whose MoE blocks run on moe4."""

import collections
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe4._checkpoint import Checkpoint
from moe4._device import DeviceLike, as_device
from moe4._errors import FileContentError, UnsupportedError
from moe4.torch import _dense, _mlx
from moe4.torch._block import Block
from moe4.torch._install import IMPLEMENTATION, install, restore_constants
from moe4.torch._parallel import ParallelBlock
from moe4.torch._sites import find_sites

_NAMES_SHOWN = 8
_BUILT_AS = {"kimi_k2": "deepseek_v3"}  # its architecture, under a type that transformers lacks
_REPEATED_SCOPE = re.compile(r"(language_model\.){2,}")  # as some releases of transformers save it


def load_model(
    folder: str | os.PathLike[str],
    *,
    like: str | None = None,
    device: DeviceLike = "cpu",
    variant: str = "w4a16",
    group: "dist.ProcessGroup | None" = None,
    attn_implementation: str | None = None,
) -> Any:
    """A transformers model in bf16, for inference, whose experts stay as the checkpoint has them.

    Quantized linears outside the MoE blocks are dequantized, and what mlx-lm converted there is
    converted back. A tensor that is missing, or that nothing reads, is an error. With a `group` its
    ranks share the routed experts, as in `ParallelBlock`, and each holds the rest of the model.
    `like` is that of `Checkpoint`.
    """
    place = as_device(device)
    with Checkpoint(folder, like=like) as checkpoint:
        settings = _read_json(checkpoint.folder / "config.json")
        config = _make_config(checkpoint, dict(settings), like)
        checkpoint.download()
        # Later layers predict further tokens, and transformers leaves them out.
        layers = [n for n in checkpoint.layers if n < config.get_text_config().num_hidden_layers]
        files = _dense.open_files(checkpoint.folder)
        is_from_mlx = _mlx.is_conversion(settings, files)
        files = {n: file for n, file in files.items() if checkpoint.block_of(n) not in layers}
        if is_from_mlx:
            state = _mlx.state_dict(checkpoint.model_type, settings, files)
            config = config.get_text_config() if _mlx.is_language_model_alone(files) else config
        else:
            state = _dense.state_dict(checkpoint, files)

        def load_block(number: int) -> Block:
            if group is None:
                return Block(checkpoint.layer(number, device=place, variant=variant))
            return ParallelBlock(checkpoint, number, group=group, device=place, variant=variant)

        shapes: dict[str, Any] = {}  # under a quantizer, transformers 5.17 compares none

        def prepare(model: Any) -> None:
            sites = find_sites(model)
            if sorted(sites) != layers:
                raise FileContentError(
                    f"{folder}: the config calls for experts in the layers {sorted(sites)}, but "
                    f"the tensors have them in {layers}"
                )
            for number, site in sites.items():
                block = load_block(number)
                if not block.layer.top_k:
                    checkpoint.layer(number, experts=range(1), require_router=True)  # says why
                install(model, site, block)
            shapes.update((name, tensor.shape) for name, tensor in model.state_dict().items())

        model, report = _model_class(config).from_pretrained(
            None,
            config=config,
            state_dict=_without_repeated_scopes(folder, state),
            dtype=torch.bfloat16,
            quantization_config=_Settings(prepare, is_parallel=group is not None),
            generation_config=_read_generation_config(checkpoint),
            attn_implementation=attn_implementation,
            experts_implementation=IMPLEMENTATION,
            ignore_mismatched_sizes=True,  # to refuse them by name, below
            output_loading_info=True,
        )
    unread = (name for name in report["unexpected_keys"] if not _dense.is_padding(files, name))
    _refuse(folder, "nothing reads", unread)
    _refuse(folder, "the checkpoint lacks", report["missing_keys"])
    misfits = {name for name, tensor in model.state_dict().items() if tensor.shape != shapes[name]}
    misfits.update(name for name, *_ in report["mismatched_keys"])
    _refuse(folder, "the config contradicts the shape of", misfits)
    restore_constants(model)
    model.name_or_path = model.config.name_or_path = os.fspath(folder)
    for tensor in (*model.parameters(), *model.buffers()):
        # Even on the CPU a copy, since safetensors gives views of the files, which may change.
        tensor.data = tensor.data.to(str(place), copy=True)
    return model.requires_grad_(False)


def _without_repeated_scopes(folder: object, state: dict[str, Any]) -> dict[str, Any]:
    names = {name: _REPEATED_SCOPE.sub(r"\1", name) for name in state}
    twice = collections.Counter(names.values())
    _refuse(folder, "two tensors stand for", (name for name, count in twice.items() if count > 1))
    return {names[name]: tensor for name, tensor in state.items()}


def _make_config(checkpoint: Checkpoint, settings: dict[str, Any], like: str | None) -> Any:
    """The config without its quantization, which would bring in another quantizer. A model that
    transformers does not know either is built as the one that it is like."""
    own = settings.pop("model_type", None)
    model_type = own if own in transformers.CONFIG_MAPPING else like or _BUILT_AS.get(own)
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"{checkpoint.folder}: transformers {transformers.__version__} has no model_type "
            f"{model_type or own!r}"
        )
    config = transformers.CONFIG_MAPPING[model_type].from_dict(settings)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    return config


def _read_generation_config(checkpoint: Checkpoint) -> Any:
    path = checkpoint.folder / "generation_config.json"
    return transformers.GenerationConfig.from_dict(_read_json(path)) if path.exists() else None


def _read_json(path: Path) -> Any:
    """transformers' own reader refuses a BOM. It writes infinity as {"__float__": "Infinity"}."""
    try:
        return json.loads(
            path.read_bytes(),
            object_hook=lambda o: float(o["__float__"]) if "__float__" in o else o,
        )
    except ValueError as error:
        raise FileContentError(f"{path}: not valid JSON: {error}") from None


def _model_class(config: Any) -> Any:
    """The class has the model's vision and audio parts, if the config has room for them."""
    mappings = [transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    if config.get_text_config() is config:
        mappings.insert(0, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
    for classes in mappings:
        if type(config) in classes:
            return classes[type(config)]
    raise UnsupportedError(
        f"transformers has no model of model_type {config.model_type!r} that generates text"
    )


def _refuse(folder: object, fault: str, tensors: Iterable[str]) -> None:
    if names := sorted(tensors):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        raise FileContentError(
            f"{folder}: {fault} {', '.join(map(repr, names[:_NAMES_SHOWN]))}{more}"
        )


@register_quantization_config(IMPLEMENTATION)
class _Settings(QuantizationConfigMixin):
    def __init__(self, prepare: Callable[[Any], None], is_parallel: bool) -> None:
        self.quant_method = IMPLEMENTATION
        self.prepare, self.is_parallel = prepare, is_parallel

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method}


@register_quantizer(IMPLEMENTATION)
class _Quantizer(HfQuantizer):
    """transformers' one way to change a model after it is built and before it has memory. It also
    keeps `save_pretrained` from writing a model without experts."""

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self.quantization_config.prepare(model)
        del self.quantization_config.prepare  # which holds the checkpoint's files

    def is_serializable(self, *options: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return not self.quantization_config.is_parallel
