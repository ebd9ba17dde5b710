"""Writes random checkpoints, named as the publishers' are, that both vLLM and moe4 read.

python -m scripts.vllm.models FOLDER NAME... [--tiny]
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

import moe4
from scripts.vllm.activations import ACTIVATIONS, KEY
from scripts.vllm.layouts import LAYOUTS, Drawn, Random, draw, quantization_config


@dataclass(frozen=True)
class Model:
    family: str
    layout: str  # one of LAYOUTS
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    layers: int = 2
    heads: int = 16
    key_heads: int = 8
    vocabulary: int = 1024
    # The smaller it is, the more the logits depend on the experts.
    embedding_size: float = 0.05
    # Only the MoE blocks depend on it. From 1 on, up has other global scales than gate.
    update: int = 0
    activation: str = ""  # one of ACTIVATIONS, in place of Qwen3's
    shared: str = ""  # the layout of a shared expert as wide as the others: bf16 or `layout`

    @property
    def variant(self) -> str:
        return LAYOUTS[self.layout].variant

    def tiny(self) -> "Model":
        """Like the published sizes, its intermediate size has blocks that 8 ranks cannot share."""
        sizes = dict(hidden=128, intermediate=352, experts=8, top_k=3, heads=8, vocabulary=1024)
        if "affine" in LAYOUTS[self.layout].format:
            sizes["intermediate"] = 384  # vLLM takes only whole groups
        return replace(self, layers=2, **sizes)  # type: ignore[arg-type]


_QWEN = Model("qwen3_moe", "modelopt", 2048, 768, 128, 8, heads=32, key_heads=4)
# Qwen3.5's block, with Qwen3's attention, which needs no kernels of its own.
_SHARED = replace(_QWEN, intermediate=512, experts=256, shared="modelopt")
# The experts have the sizes of Qwen3-30B-A3B, Gemma 4 26B-A4B, gpt-oss, GLM-4.5-Air and
# Qwen3.5-35B-A3B.
COMPARED = {  # with a stock back end
    "qwen3-modelopt": _QWEN,
    "qwen3-compressed": replace(_QWEN, layout="compressed", experts=32),
    "gemma4": Model("gemma4_text", "modelopt", 2816, 704, 16, 8),
    "gpt-oss": Model("gpt_oss", "mxfp4", 2880, 2880, 8, 4),
    "glm4-bf16": Model("glm4_moe", "bf16", 4096, 1408, 8, 2, shared="bf16"),
    "qwen3-fp8": replace(_QWEN, layout="fp8_block", experts=32),
    "qwen3-shared": _SHARED,
}
_OTHER_LAYOUTS = {
    "qwen3-fp8-static": "modelopt_fp8",
    "qwen3-fp8-channel": "compressed_fp8_channel",
    "qwen3-mxfp4-fp8": "compressed_mxfp4_fp8",
    "qwen3-mxfp8": "compressed_mxfp8",
    "qwen3-int4": "compressed_int4",
    "qwen3-int4-gptq": "gptq",
    "qwen3-int4-awq": "awq",
}
_OTHER_ACTIVATIONS = {  # each in a layout that its family is released in
    "clamp": "compressed_mxfp4_fp8",
    "step": "fp8_block",
    "oai": "modelopt",
    "gelu": "bf16",
    "situ": "compressed_mxfp4",
}
CHECKED = {
    **COMPARED,
    "qwen3-shared-compressed": replace(
        _SHARED, layout="compressed", shared="compressed", experts=32
    ),
    **{name: replace(_QWEN, layout=layout, experts=16) for name, layout in _OTHER_LAYOUTS.items()},
    **{
        f"activation-{name}": replace(_QWEN, layout=layout, experts=16, activation=name)
        for name, layout in _OTHER_ACTIVATIONS.items()
    },
}
_LARGE = replace(_QWEN, layers=48, vocabulary=151936, embedding_size=1)
_SMALL = replace(_QWEN, hidden=1024, experts=16, top_k=4, heads=8)
MODELS = {
    **CHECKED,
    "small-bf16": replace(_SMALL, layout="bf16"),
    "small-fp8": replace(_SMALL, layout="fp8_block"),
    "small-nvfp4": _SMALL,
    "small-shared": replace(_SMALL, family="glm4_moe", layout="bf16", shared="bf16"),
    **{f"{name}-updated": replace(model, update=1) for name, model in CHECKED.items()},
    "qwen3-30b": _LARGE,
    # With half of its layers, the GPU holds three engines.
    "qwen3-30b-fp8": replace(_LARGE, layout="fp8_block", layers=24),
    "qwen3-shared-large": replace(_SHARED, layers=24, vocabulary=151936, embedding_size=1),
    "qwen3-30b-fp8-short": replace(_QWEN, layout="fp8_block"),
}

_SLIDING_THEN_FULL = ["sliding_attention", "full_attention"]
_FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": dict(
        architectures=["Qwen3MoeForCausalLM"],
        head_dim=128,
        hidden_act="silu",
        norm_topk_prob=True,
        rope_theta=1e6,
    ),
    "gemma4_text": dict(
        architectures=["Gemma4ForCausalLM"],
        head_dim=256,
        global_head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        enable_moe_block=True,
        hidden_size_per_layer_input=0,
        layer_types=_SLIDING_THEN_FULL,
    ),
    "gpt_oss": dict(
        architectures=["GptOssForCausalLM"],
        head_dim=64,
        hidden_act="silu",
        swiglu_limit=7.0,
        layer_types=_SLIDING_THEN_FULL,
    ),
    "glm4_moe": dict(
        architectures=["Glm4MoeForCausalLM"],
        head_dim=128,
        hidden_act="silu",
        first_k_dense_replace=0,
        n_shared_experts=1,
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        num_nextn_predict_layers=0,
    ),
}
_COUNT_KEYS = {
    "qwen3_moe": ("num_experts", "num_experts_per_tok"),
    "gemma4_text": ("num_experts", "top_k_experts"),
    "gpt_oss": ("num_local_experts", "num_experts_per_tok"),
    "glm4_moe": ("n_routed_experts", "num_experts_per_tok"),
}
_SHARED_NAMES = {"qwen3_moe": "shared_expert", "glm4_moe": "shared_experts"}
_AS_QWEN3_NEXT = "as_qwen3_next"


def config(model: Model) -> dict[str, Any]:
    stated = _FAMILIES[model.family] | dict(
        model_type=model.family,
        dtype="bfloat16",
        hidden_size=model.hidden,
        intermediate_size=model.intermediate,
        moe_intermediate_size=model.intermediate,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.key_heads,
        vocab_size=model.vocabulary,
        max_position_embeddings=131072 if model.family == "gpt_oss" else 8192,
        rms_norm_eps=1e-6,
        tie_word_embeddings=False,
        bos_token_id=1,
        eos_token_id=2,
        pad_token_id=0,
    )
    stated |= zip(_COUNT_KEYS[model.family], (model.experts, model.top_k), strict=True)
    if model.shared and model.family == "qwen3_moe":
        stated["shared_expert_intermediate_size"] = model.intermediate
    in_bf16 = _SHARED_NAMES[model.family] if model.shared == "bf16" else ""
    if quantization := quantization_config(LAYOUTS[model.layout], model.layers, in_bf16):
        stated["quantization_config"] = quantization
    if model.activation:
        stated[KEY] = ACTIVATIONS[model.activation].vllm
    return stated


def _bank(model: Model, random: Random, projection: str) -> Drawn:
    sizes = (model.intermediate, model.hidden)
    shape = (model.experts, *(reversed(sizes) if projection == "down" else sizes))
    bank, stored = draw(LAYOUTS[model.layout], random, shape, projection, model.update)
    if model.family == "gpt_oss":
        bank["biases"] = random.normal(0.2, *shape[:2]).float()
    return bank, stored


def _experts(model: Model, drawn: dict[str, Drawn]) -> dict[str, Tensor]:
    tensors = {}
    if model.family == "gpt_oss":
        gate, up, down = (bank for bank, _ in drawn.values())
        keys = [key for key in gate if isinstance(gate[key], Tensor)]
        fused = {key: torch.stack([gate[key], up[key]], 2).flatten(1, 2) for key in keys}
        for name, bank in (("gate_up_proj", fused), ("down_proj", down)):
            tensors[f"{name}_bias"] = bank["biases"].bfloat16()
            if model.layout == "bf16":
                tensors[name] = bank["weights"].mT.contiguous()
            else:
                tensors[f"{name}_blocks"] = bank["weights"].unflatten(2, (-1, 16))
                tensors[f"{name}_scales"] = bank["scales"]
        return tensors
    return {
        f"{expert}.{projection}_proj.{name}": tensor.clone(memory_format=torch.contiguous_format)
        for projection, (_, stacks) in drawn.items()
        for name, stack in stacks.items()
        for expert, tensor in enumerate(stack)
    }


def shared_banks(model: Model, layer: int) -> dict[str, Drawn]:
    random = Random(1000 * (1 + model.update) + 500 + layer)
    alone = replace(model, layout=model.shared, experts=1)
    return {name: _bank(alone, random, name) for name in ("gate", "up", "down")}


def _rest_of_block(model: Model, layer: int) -> dict[str, Tensor]:
    """Of Qwen3 and GLM: the router and the shared expert."""
    random = Random(1000 * (1 + model.update) + 750 + layer)
    tensors = {"mlp.gate.weight": random.linear(model.experts, model.hidden)}
    if model.family == "glm4_moe":
        tensors["mlp.gate.e_score_correction_bias"] = random.normal(0.05, model.experts).float()
    if model.shared:
        drawn = _experts(model, shared_banks(model, layer))
        tensors |= {f"mlp.{_SHARED_NAMES[model.family]}{name[1:]}": t for name, t in drawn.items()}
    if model.shared and model.family == "qwen3_moe":
        tensors["mlp.shared_expert_gate.weight"] = random.linear(1, model.hidden)
    return tensors


def router(model: Model, layer: int) -> moe4.Router:
    tensors, stated = _rest_of_block(model, layer), _FAMILIES[model.family]
    bias = tensors.get("mlp.gate.e_score_correction_bias")
    return moe4.Router(
        tensors["mlp.gate.weight"],
        model.top_k,
        scoring="softmax" if bias is None else "sigmoid",
        normalize=True,
        scale=stated.get("routed_scaling_factor", 1),
        selection_bias=bias,
    )


def shared_logit(model: Model, layer: int) -> moe4.Bank | None:
    weights = _rest_of_block(model, layer).get("mlp.shared_expert_gate.weight")
    return None if weights is None else moe4.Bank("bf16", weights)


def _dense(model: Model, random: Random, layer: int) -> dict[str, Tensor]:
    """A layer's tensors, but for its routed experts."""
    hidden, experts, head = model.hidden, model.experts, _FAMILIES[model.family]["head_dim"]
    queries, keys = model.heads * head, model.key_heads * head
    shapes = dict(q=(queries, hidden), k=(keys, hidden), v=(keys, hidden), o=(hidden, queries))
    tensors = {f"self_attn.{n}_proj.weight": random.linear(*s) / 4 for n, s in shapes.items()}
    norms = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
    logits = random.linear(experts, hidden)

    def mlp(prefix: str) -> dict[str, Tensor]:
        inward = (model.intermediate, hidden)
        sizes = dict(gate=inward, up=inward, down=inward[::-1])
        return {f"{prefix}.{name}_proj.weight": random.linear(*s) for name, s in sizes.items()}

    if model.family in ("qwen3_moe", "gemma4_text"):
        norms |= {"self_attn.q_norm": head, "self_attn.k_norm": head}
    if model.family in _SHARED_NAMES:
        tensors |= _rest_of_block(model, layer)
    if model.family == "gpt_oss":
        tensors |= {
            f"self_attn.{n}_proj.bias": random.normal(0.01, s[0]) for n, s in shapes.items()
        }
        tensors["self_attn.sinks"] = random.normal(1, model.heads)
        tensors |= {"mlp.router.weight": logits, "mlp.router.bias": random.normal(0.1, experts)}
    if model.family == "gemma4_text":
        tensors |= mlp("mlp") | {
            "router.proj.weight": logits,
            "router.scale": torch.full((hidden,), hidden**0.5).bfloat16(),
            "router.per_expert_scale": 1 + random.normal(0.1, experts),
            "layer_scalar": torch.ones(1).bfloat16(),
        }
        ends = ("pre_{}", "pre_{}_2", "post_{}", "post_{}_1", "post_{}_2")
        norms |= {end.format("feedforward_layernorm"): hidden for end in ends}
    tensors |= {f"{name}.weight": torch.ones(size).bfloat16() for name, size in norms.items()}
    if model.family == "gemma4_text":
        # Gemma does not scale its scores, and a sharp attention would magnify every rounding.
        tensors["self_attn.q_norm.weight"] /= head**0.5
    return tensors


def first_banks(model: Model) -> list[dict[str, Any]]:
    """Layer 0's gate, up and down again, as the keywords of a `moe4.Bank`."""
    return [bank for bank, _ in _banks(model, 0).values()]


def _banks(model: Model, layer: int) -> dict[str, Drawn]:
    random = Random(1000 * (1 + model.update) + layer)
    return {name: _bank(model, random, name) for name in ("gate", "up", "down")}


def for_moe4(folder: str | Path) -> Path:
    """Only vLLM gives Qwen3 a shared expert, so moe4 reads such a model under another type."""
    other = Path(folder, _AS_QWEN3_NEXT)
    return other if other.exists() else Path(folder)


def oracle(model: Model, folder: str | Path, layer: int) -> moe4.Layer:
    """By moe4's own loader, unless the model has an activation that its family lacks."""
    if not model.activation:
        return moe4.Checkpoint(for_moe4(folder)).layer(layer, variant=model.variant)
    gate, up, down = (moe4.Bank(**bank) for bank, _ in _banks(model, layer).values())
    options = ACTIVATIONS[model.activation].moe4
    return moe4.Layer(gate, up, down, router=router(model, layer), variant=model.variant, **options)


def write(model: Model, folder: Path) -> Path:
    """The folder appears once it is whole."""
    partial = folder.with_name(f".{folder.name}")
    partial.mkdir(parents=True)
    random, files = Random(0), dict[str, str]()

    def add_shard(tensors: dict[str, Tensor]) -> None:
        number = len(set(files.values())) + 1
        name = f"model-{number:05}-of-{model.layers + 1:05}.safetensors"
        save_file(tensors, partial / name, {"format": "pt"})
        files.update(dict.fromkeys(tensors, name))

    table = (model.vocabulary, model.hidden)
    add_shard(
        {
            "model.embed_tokens.weight": random.normal(model.embedding_size, *table),
            "model.norm.weight": torch.ones(model.hidden).bfloat16(),
            "lm_head.weight": random.linear(*table),
        }
    )
    scope = "experts" if model.family == "gemma4_text" else "mlp.experts"
    for layer in range(model.layers):
        experts = _experts(model, _banks(model, layer))
        tensors = {f"{scope}.{name}": tensor for name, tensor in experts.items()}
        tensors |= _dense(model, random, layer)
        add_shard({f"model.layers.{layer}.{name}": tensor for name, tensor in tensors.items()})

    words = {f"w{token}": token for token in range(model.vocabulary)}
    documents = {
        "config.json": config(model),
        "model.safetensors.index.json": {"metadata": {}, "weight_map": files},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"},
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
        },
    }
    for name, document in documents.items():
        (partial / name).write_text(json.dumps(document))
    if model.shared and model.family == "qwen3_moe":
        (other := partial / _AS_QWEN3_NEXT).mkdir()
        for name in {*files.values(), "model.safetensors.index.json"}:
            (other / name).symlink_to(Path("..", name))
        stated = config(model) | dict(model_type="qwen3_next", architectures=[])
        (other / "config.json").write_text(json.dumps(stated))
    return partial.rename(folder)


def named(name: str, tiny: bool) -> Model:
    return MODELS[name].tiny() if tiny else MODELS[name]


if __name__ == "__main__":
    for name in (argument for argument in sys.argv[2:] if not argument.startswith("--")):
        write(named(name, "--tiny" in sys.argv), Path(sys.argv[1], name))
