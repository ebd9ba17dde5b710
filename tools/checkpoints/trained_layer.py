"""Compare `moe4 run` on a trained model, straight from the hub's cache, with transformers in f32.

python -m tools.checkpoints.trained_layer build/moe4
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers.utils import cached_file

from tools.real_input.build import LAYER, MODEL, REVISION, run_model

TOKENS = 512
NEAR_TIE = 1e-3


@torch.no_grad()
def main(moe4: str) -> int:
    block, states = run_model(TOKENS)
    x = states.bfloat16()
    logits, _, ids = block.router(x.float())
    expected = block(x.float()[None])[0]
    snapshot = Path(cached_file(MODEL, "config.json", revision=REVISION)).parent
    with tempfile.TemporaryDirectory() as scratch:
        files = ["--input", f"{scratch}/in", "--output", f"{scratch}/out"]
        save_file({"x": x}, files[1])
        options = ["--layer", str(LAYER), "--device", "cpu", "--trace"]
        subprocess.run([moe4, "run", str(snapshot), *files, *options], check=True)
        output = load_file(files[3])
    differ = (output["ids"].sort().values != ids.sort().values).any(1)
    best = logits.topk(ids.shape[1] + 1).values
    clear = differ & (best[:, -2] - best[:, -1] > NEAR_TIE)
    error = float((output["y"].float() - expected).norm() / expected.norm())
    print(f"relative L2 {error:.5f}; {int(differ.sum())} of {TOKENS} tokens have other experts")
    return int(not error < 0.01 or bool(clear.any()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
