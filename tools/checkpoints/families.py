"""Write FOLDER/NAME/ for each family: a block that transformers saved, and its output in f32.

python -m tools.checkpoints.families tests/data/families [NAME...]
"""

import sys
import tempfile
from pathlib import Path

import torch

from tools.checkpoints.models import Settings, build, keep_block, write_expected

SIZES = (8, 3, 48, 16)
FEW = (4, 2, 48, 16)
GROUPED: Settings = {"n_group": 4, "topk_group": 2, "n_shared_experts": 2}

# The widths of gpt-oss and Llama 4 are those at which no shape shows a transposition.
FAMILIES: dict[str, tuple[str, tuple[int, int, int, int], Settings]] = {
    "gemma4": ("gemma4", SIZES, {"rms_norm_eps": 0.5}),
    "qwen3_moe": ("qwen3_moe", SIZES, {"norm_topk_prob": True}),
    "qwen3_next": ("qwen3_next", SIZES, {"norm_topk_prob": False}),
    "qwen3_5_moe": ("qwen3_5_moe", SIZES, {}),
    "mixtral": ("mixtral", SIZES, {}),
    "olmoe": ("olmoe", SIZES, {}),
    "granitemoe": ("granitemoe", SIZES, {}),
    "granitemoeshared": ("granitemoeshared", FEW, {}),
    "granitemoehybrid": ("granitemoehybrid", FEW, {}),
    "deepseek_v3": ("deepseek_v3", (12, 3, 48, 16), GROUPED),
    "glm4_moe": ("glm4_moe", SIZES, {"routed_scaling_factor": 1.5, "norm_topk_prob": False}),
    "nemotron_h": ("nemotron_h", SIZES, {"routed_scaling_factor": 2.5}),
    "nemotron_h_latent": ("nemotron_h", SIZES, {"moe_latent_size": 32, "mlp_bias": True}),
    "gpt_oss": ("gpt_oss", (8, 3, 32, 32), {"swiglu_limit": 1.5}),
    "llama4": ("llama4", (8, 2, 32, 16), {}),
    # Under the names that transformers has in memory, which it saves when asked to.
    "mixtral_in_memory": ("mixtral", FEW, {}),
    "granitemoe_in_memory": ("granitemoe", FEW, {}),
    "nemotron_h_in_memory": ("nemotron_h", FEW, {}),
}


@torch.no_grad()
def write_family(name: str, folder: Path) -> None:
    model_type, sizes, changes = FAMILIES[name]
    model = build(model_type, sizes, **changes)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved, save_original_format=not name.endswith("in_memory"))
        keep_block(Path(saved), folder)
    write_expected(model, folder, {})


if __name__ == "__main__":
    for family in sys.argv[2:] or FAMILIES:
        write_family(family, Path(sys.argv[1]) / family)
