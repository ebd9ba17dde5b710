"""Saves four trained experts, and hidden states of real text, for the layers named `trained`.

python scripts/kernels/trained.py FILE.npz
"""

import sys
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import load_file

_LAYER, _EXPERTS = 12, 4


def main() -> None:
    sys.path[0] = str(Path(__file__).resolve().parents[1] / "judge_study")
    import granite

    if not granite.CACHE.exists():
        granite.capture_states()
    with safe_open(hf_hub_download(granite.MODEL, "model.safetensors"), "pt") as file:
        gate_up, down = (
            file.get_tensor(f"model.layers.{_LAYER}.block_sparse_moe.{name}.weight")[:_EXPERTS]
            for name in ("input_linear", "output_linear")
        )
    gate, up = gate_up.chunk(2, 1)
    tensors = dict(gate=gate, up=up, down=down, x=load_file(granite.CACHE)[str(_LAYER)])
    bits = {
        name: tensor.contiguous().view(torch.uint16).numpy() for name, tensor in tensors.items()
    }
    np.savez(sys.argv[1], **bits)


if __name__ == "__main__":
    main()
