"""What each real tool makes of a matrix, and of a model's routed experts."""

import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlx.core as mx
import modelopt.torch.quantization as mtq
import torch
from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model, quantize_model
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import load_file, save_file

from tools.checkpoints.models import Tensors, model_class
from tools.checkpoints.quantizers import NVFP4

# For each module its matrix, and all the weights that share its global scale.
Experts = dict[str, tuple[torch.Tensor, torch.Tensor]]

AFFINE = [(bits, size) for bits in (2, 3, 4, 5, 6, 8) for size in (32, 64, 128)]
ROUTED = re.compile(r"\.(experts|switch_mlp|block_sparse_moe\.(in|out)put_linear)\.")


def read_folder(folder: Path) -> Tensors:
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def routed(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if ROUTED.search(name)}


def load(family: str, folder: Path, **options: Any) -> Any:
    return model_class(family).from_pretrained(folder, dtype=torch.bfloat16, **options)


def to_mlx(tensor: torch.Tensor) -> Any:
    return mx.array(tensor.float().numpy()).astype(getattr(mx, str(tensor.dtype).split(".")[1]))


def from_mlx(array: Any) -> torch.Tensor:
    data = bytearray(memoryview(mx.contiguous(array).view(mx.uint8)))
    dtype = getattr(torch, str(array.dtype).split(".")[-1])
    return torch.frombuffer(data, dtype=dtype).reshape(array.shape)


def modelopt_matrix(matrix: torch.Tensor, sharing: torch.Tensor) -> Tensors:
    shared = NVFP4QTensor.get_weights_scaling_factor_2(sharing)
    codes, scales, shared = NVFP4QTensor.quantize(matrix, 16, weights_scaling_factor_2=shared)
    return dict(weight=codes._quantized_data, weight_scale=scales, weight_scale_2=shared)


def compressed_tensors_matrix(matrix: torch.Tensor, sharing: torch.Tensor) -> Tensors:
    """The library's functions, on the minima and maxima that llm-compressor gives them."""
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    shared = generate_gparam(sharing.min().reshape(1), sharing.max().reshape(1))
    blocks = matrix.unflatten(-1, (-1, 16))
    scales, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, shared)
    state = dict(weight=matrix, weight_scale=scales.to(matrix.dtype), weight_global_scale=shared)
    return NVFP4PackedCompressor.compress(state, scheme)


def mlx_matrix(matrix: torch.Tensor, bits: int, group_size: int) -> Tensors:
    pieces = mx.quantize(to_mlx(matrix), bits=bits, group_size=group_size)
    return dict(zip(("weight", "scales", "biases"), map(from_mlx, pieces), strict=True))


def modelopt_model(family: str, folder: Path) -> Tensors:
    rules = [
        dict(quantizer_name="*", enable=False),
        dict(quantizer_name="*.experts.*weight_quantizer*", cfg=NVFP4, enable=True),
    ]
    model = load(family, folder)
    mtq.quantize(model, dict(algorithm="max", quant_cfg=rules), logits_of)
    with tempfile.TemporaryDirectory() as exported:
        export_hf_checkpoint(model, export_dir=exported)
        return read_folder(Path(exported))


def logits_of(model: Any) -> torch.Tensor:
    with torch.no_grad():
        return model(input_ids=torch.arange(32)[None], use_cache=False).logits[0].float()


def experts_one_by_one(family: str, folder: Path) -> Experts:
    """The experts as transformers holds them, under the names that ModelOpt gives them too."""
    result: Experts = {}
    model = load(family, folder)
    blocks = sorted({ROUTED.split(name)[0] for name in routed(read_folder(folder))})
    stacks = [module for name, module in model.named_modules() if name.endswith(".experts")]
    names = ("w1", "w3", "w2") if family == "mixtral" else ("gate_proj", "up_proj", "down_proj")
    for block, stack in zip(blocks, stacks, strict=True):
        block += ".block_sparse_moe" if family.startswith("granite") else ""
        gated = hasattr(stack, "gate_up_proj")
        firsts, downs = (stack.gate_up_proj if gated else stack.up_proj).data, stack.down_proj.data
        if family == "llama4":
            firsts, downs = firsts.mT.contiguous(), downs.mT.contiguous()
        for expert, (first, down) in enumerate(zip(firsts, downs, strict=True)):
            matrices = [(part, first) for part in first.chunk(1 + gated)] + [(down, down)]
            for name, pair in zip(names[not gated :], matrices, strict=True):
                result[f"{block}.experts.{expert}.{name}"] = pair
    return result


def quantize_each(quantize: Callable[..., Tensors], experts: Experts) -> Tensors:
    return {
        f"{module}.{suffix}": tensor
        for module, pair in experts.items()
        for suffix, tensor in quantize(*pair).items()
    }


def compressed_tensors_model(family: str, folder: Path) -> Tensors:
    return quantize_each(compressed_tensors_matrix, experts_one_by_one(family, folder))


def mlx_parameters(model: Any) -> Tensors:
    return {name: from_mlx(array) for name, array in tree_flatten(model.parameters())}


def load_gpt_oss(folder: Path) -> Any:
    """mlx-lm reads this family's experts only under the names and shapes of its MXFP4 release."""
    tensors = read_folder(folder)
    for name in [name for name in routed(tensors) if name.endswith("_proj")]:
        tensors[f"{name}.weight"] = tensors.pop(name).mT.contiguous()
    with tempfile.TemporaryDirectory() as renamed:
        shutil.copy(folder / "config.json", renamed)
        save_file(tensors, Path(renamed, "model.safetensors"))
        return load_model(Path(renamed))


def mlx_model(family: str, folder: Path, bits: int, group_size: int) -> Tensors:
    """Every parameter of the model, as mlx-lm holds it."""
    model, config = (load_gpt_oss if family == "gpt_oss" else load_model)(folder)
    quantize_model(
        model, config, group_size, bits, quant_predicate=lambda path, _: bool(ROUTED.search(path))
    )
    return mlx_parameters(model)
