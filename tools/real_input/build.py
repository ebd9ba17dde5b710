"""Build a real input: a trained MoE layer, quantized by ModelOpt, and its tokens from real text.

The output folder gets:

    checkpoint/            the experts in NVFP4, under Qwen3-MoE's names
    input.safetensors      x, ids and weights
    reference.safetensors  ModelOpt's dequantized weights, and y from PyTorch in float64 on them
"""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import modelopt
import torch
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
REVISION = "0da7a48b0276d500ce5922fd2b33944091fc6c09"
TEXT = Path(__file__).resolve().parents[2] / "LICENSE"
LAYER = 12
BLOCK = 16
LARGEST_NVFP4 = 6 * 448


@dataclass(frozen=True)
class Sizes:
    """How much of the trained layer is kept: the first so many of each."""

    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int


FULL = Sizes(tokens=512, experts=32, top_k=8, hidden=1024, intermediate=512)
TINY = Sizes(tokens=32, experts=4, top_k=2, hidden=128, intermediate=32)

Tensors = dict[str, Tensor]


def run_model(tokens: int) -> tuple[torch.nn.Module, Tensor]:
    """Return the layer's MoE block and the hidden states that enter it."""
    words = " ".join(TEXT.read_text(encoding="utf-8").split())
    ids = AutoTokenizer.from_pretrained(MODEL, revision=REVISION)(words, return_tensors="pt")
    model = AutoModel.from_pretrained(MODEL, revision=REVISION, dtype=torch.float32)
    model.layers = model.layers[: LAYER + 1]
    block = model.layers[LAYER].block_sparse_moe
    seen: list[Tensor] = []
    block.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0]))
    model(ids.input_ids[:, :tokens], use_cache=False)
    return block, seen[0]


def route(router: Tensor, states: Tensor, sizes: Sizes) -> Tensors:
    """Route as Granite does, among the experts that are kept."""
    logits, ids = (states @ router[: sizes.experts].T).topk(sizes.top_k)
    return {
        "x": states[:, : sizes.hidden].to(torch.bfloat16).contiguous(),
        "ids": ids.to(torch.int32),
        "weights": logits.softmax(dim=-1),
    }


def cut_expert(gate_up: Tensor, down: Tensor, sizes: Sizes) -> Tensors:
    gate, up = gate_up.chunk(2)
    matrices = {
        "gate_proj": gate[: sizes.intermediate, : sizes.hidden],
        "up_proj": up[: sizes.intermediate, : sizes.hidden],
        "down_proj": down[: sizes.hidden, : sizes.intermediate],
    }
    # The model was published in bf16, so this loses nothing.
    return {name: matrix.to(torch.bfloat16).contiguous() for name, matrix in matrices.items()}


def quantize(name: str, matrix: Tensor, inputs: Tensor, checkpoint: Tensors) -> Tensor:
    """Add ModelOpt's tensors for a matrix to the checkpoint, and return it dequantized."""
    codes, scale, global_scale = NVFP4QTensor.quantize(matrix, BLOCK)
    checkpoint[f"{name}.weight"] = codes._quantized_data
    checkpoint[f"{name}.weight_scale"] = scale
    checkpoint[f"{name}.weight_scale_2"] = global_scale
    checkpoint[f"{name}.input_scale"] = inputs.abs().max().float() / LARGEST_NVFP4
    dequantized: Tensor = codes.dequantize(
        torch.float32, scale=scale, double_scale=global_scale, block_sizes={-1: BLOCK}
    )
    return dequantized


def quantize_layer(experts: Tensors, call: Tensors, sizes: Sizes) -> tuple[Tensors, Tensors]:
    """Return the tensors of the checkpoint and those of the reference."""
    checkpoint: Tensors = {}
    reference: Tensors = {}

    def project(name: str, matrix: Tensor, inputs: Tensor) -> Tensor:
        reference[name] = quantize(name, matrix, inputs, checkpoint)
        return inputs @ reference[name].double().T

    x = call["x"].double()
    y = torch.zeros_like(x)
    for expert in range(sizes.experts):
        matrices = cut_expert(experts["gate_up_proj"][expert], experts["down_proj"][expert], sizes)
        prefix = f"model.layers.{LAYER}.mlp.experts.{expert}"
        # Every token goes through every expert, so that each input_scale is calibrated.
        g = project(f"{prefix}.gate_proj", matrices["gate_proj"], x)
        u = project(f"{prefix}.up_proj", matrices["up_proj"], x)
        d = project(f"{prefix}.down_proj", matrices["down_proj"], torch.nn.functional.silu(g) * u)
        y += d * (call["weights"].double() * (call["ids"] == expert)).sum(dim=-1, keepdim=True)
    reference["y"] = y
    return checkpoint, reference


def config(sizes: Sizes) -> dict[str, object]:
    return {
        "model_type": "qwen3_moe",
        "hidden_act": "silu",
        "hidden_size": sizes.hidden,
        "moe_intermediate_size": sizes.intermediate,
        "num_experts": sizes.experts,
        "num_experts_per_tok": sizes.top_k,
        "quantization_config": {
            "quant_method": "modelopt",
            "quant_algo": "NVFP4",
            "producer": {"name": "modelopt", "version": modelopt.__version__},
        },
    }


def build(folder: Path, sizes: Sizes) -> None:
    block, states = run_model(sizes.tokens)
    call = route(block.get_parameter("router.weight"), states, sizes)
    experts = dict(block.get_submodule("experts").named_parameters())
    checkpoint, reference = quantize_layer(experts, call, sizes)

    credit = {"source": f"{MODEL}, layer {LAYER}, by IBM", "license": "Apache-2.0"}
    (folder / "checkpoint").mkdir(parents=True, exist_ok=True)
    (folder / "checkpoint/config.json").write_text(json.dumps(config(sizes), indent=2) + "\n")
    save_file(checkpoint, folder / "checkpoint/model.safetensors", credit)
    save_file(call, folder / "input.safetensors", credit)
    save_file(reference, folder / "reference.safetensors", credit)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("--tiny", action="store_true", help="cut the layer down for the tests")
    arguments = parser.parse_args()
    with torch.no_grad():
        build(arguments.folder, TINY if arguments.tiny else FULL)


if __name__ == "__main__":
    main()
