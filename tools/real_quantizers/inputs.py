"""What the tools quantize: whole tiny models, and matrices that aim at the quantizers' edges."""

import json
from pathlib import Path

import torch

from tools.checkpoints.models import build, family_settings

FAMILIES = (
    "gemma4 gemma4_text qwen3_moe qwen3_next qwen3_5_moe mixtral olmoe granitemoe "
    "granitemoehybrid deepseek_v3 glm4_moe nemotron_h gpt_oss llama4"
)
# H is neither I nor 2I, so a transposed matrix has the wrong shape.
EXPERTS, TOP_K, HIDDEN, WIDTH = 3, 1, 96, 32


def save_model(family: str, folder: Path) -> None:
    model = build(family, (EXPERTS, TOP_K, HIDDEN, WIDTH), tie_word_embeddings=family == "gemma4")
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    # Qwen3.5 is published with stacked experts, and mlx-lm reads no others.
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")
    # mlx-lm needs the keys of published configs, some of which transformers renames or drops.
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or {}
    text |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    text |= family_settings(family, EXPERTS, WIDTH, TOP_K)
    if family == "gemma4":
        config["vocab_size"] = text["vocab_size"]
    if family in ("glm4_moe", "llama4"):
        text["rope_scaling"] = None
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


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
