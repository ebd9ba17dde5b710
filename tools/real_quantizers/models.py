"""A tiny model of each family, and matrices that aim at the quantizers' edges."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

Settings = dict[str, Any]

# H is neither I nor 2I, so a transposed matrix has the wrong shape.
COMMON: Settings = dict(
    vocab_size=32, hidden_size=96, intermediate_size=32, num_hidden_layers=2, head_dim=32,
    num_attention_heads=3, num_key_value_heads=3, pad_token_id=0, bos_token_id=1, eos_token_id=2,
    tie_word_embeddings=False, num_experts_per_tok=2,
)  # fmt: skip
QWEN: Settings = dict(num_experts=3, moe_intermediate_size=32, mlp_only_layers=[0])
QWEN_HYBRID: Settings = dict(
    num_experts=3, moe_intermediate_size=32, shared_expert_intermediate_size=32,
    layer_types=["linear_attention", "full_attention"], full_attention_interval=2,
    linear_key_head_dim=32, linear_value_head_dim=32,
    linear_num_key_heads=1, linear_num_value_heads=1,
)  # fmt: skip
GROUPED: Settings = dict(n_routed_experts=3, moe_intermediate_size=32, n_group=1, topk_group=1)
LOCAL: Settings = dict(num_local_experts=3)
MAMBA: Settings = dict(mamba_n_heads=6, mamba_d_head=32, mamba_d_state=32, mamba_chunk_size=16)
FAMILIES: dict[str, Settings] = {
    "gemma4_text": dict(
        QWEN, top_k_experts=2, enable_moe_block=True, global_head_dim=32,
        hidden_size_per_layer_input=0, layer_types=["sliding_attention", "full_attention"],
    ),
    "qwen3_moe": QWEN,
    "qwen3_next": QWEN_HYBRID,
    "qwen3_5_moe": QWEN_HYBRID,
    "mixtral": LOCAL,
    "olmoe": dict(num_experts=3),
    "granitemoe": LOCAL,
    "granitemoehybrid": dict(
        LOCAL, **MAMBA, layer_types=["mamba", "attention"], shared_intermediate_size=32
    ),
    "deepseek_v3": dict(
        GROUPED, first_k_dense_replace=1, kv_lora_rank=32, q_lora_rank=32,
        qk_rope_head_dim=32, qk_nope_head_dim=32, v_head_dim=32,
    ),
    "glm4_moe": dict(GROUPED, first_k_dense_replace=1),
    "nemotron_h": dict(
        GROUPED, layers_block_type=["attention", "moe"], moe_shared_expert_intermediate_size=32
    ),
    "gpt_oss": LOCAL,
    "llama4": dict(LOCAL, intermediate_size_mlp=32, num_experts_per_tok=1),
}  # fmt: skip
VISION: dict[str, Settings] = {
    "qwen3_5_moe": dict(depth=1, hidden_size=32, intermediate_size=32, num_heads=1),
    "llama4": dict(
        num_hidden_layers=1, hidden_size=32, intermediate_size=32, num_attention_heads=1,
        vision_output_dim=32, projector_input_dim=32, projector_output_dim=32,
    ),
}  # fmt: skip


def model_class(family: str) -> Any:
    if family in VISION:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def save_model(family: str, folder: Path) -> None:
    settings = COMMON | FAMILIES[family]
    if family in VISION:
        settings = dict(text_config=settings, vision_config=VISION[family])
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = model_class(family).from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if ".experts." in name:
            parameter.data.normal_(std=0.1)
        elif "norm" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")
    add_older_keys(family, folder / "config.json")


def add_older_keys(family: str, path: Path) -> None:
    """mlx-lm reads the keys of published configs, some of which transformers no longer writes."""
    config = json.loads(path.read_text())
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or {}
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if family in ("glm4_moe", "llama4"):
        text["rope_scaling"] = None
    if family == "qwen3_moe":
        text["num_experts"] = text.pop("num_local_experts")
    for key in FAMILIES[family].keys() & {"layer_types", "global_head_dim"}:
        text[key] = FAMILIES[family][key]
    path.write_text(json.dumps(config, indent=2) + "\n")


def edge_matrices(dtype: torch.dtype, rows: int, columns: int) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    limits = torch.finfo(dtype)
    normal = torch.randn(rows, columns, dtype=torch.float64)
    unit = normal / normal.abs().max()

    def by_group(values: torch.Tensor, size: int) -> torch.Tensor:
        return values.repeat_interleave(size, dim=1)

    # Blocks far below the largest, blocks of zeros, and zeros of both signs among other values.
    wide = normal * 2.0 ** by_group(torch.randint(-26, 1, (rows, columns // 16)), 16)
    wide[0], wide[1], wide[2, :16], wide[3, ::3], wide[3, 1::3] = 0.0, -0.0, 0.0, -0.0, 0.0
    # A largest value of 2688 / 1024 makes every scale exact, and so quarters are ties.
    ties = torch.randint(-24, 25, (rows, columns)) / 4.0
    ties[:, ::16] = 6
    ties = ties * 2.0 ** by_group(torch.randint(-12, -2, (rows, columns // 16)), 16)
    ties[0, 0] = 2688 / 1024
    # Ranges of 2^b - 1 whole steps, with values half way between.
    steps = 2.0 ** (torch.arange(rows)[:, None] % 7 + 2) - 1
    halves = torch.floor(torch.rand(rows, columns) * steps * 2) / 2
    halves[:, ::32], halves[:, 1::32] = 0, steps
    # Groups that are constant, or nearly so, and lie on one side of zero.
    level = by_group(normal[:, : columns // 128], 128) * 10.0 ** (torch.arange(rows)[:, None] % 4)
    flat = level * (1 + 0.01 * normal * (torch.arange(rows)[:, None] % 3))
    flat[0], flat[1] = limits.max / 4, limits.tiny
    matrices = dict(
        normal=normal * 0.02, small=unit * 0.03, wide=wide, ties=ties, halves=halves - 1, flat=flat,
        tiny=unit * limits.tiny * 64, subnormal=unit * limits.tiny / 2, huge=unit * limits.max / 2,
    )  # fmt: skip
    return {name: matrix.to(dtype) for name, matrix in matrices.items()}
