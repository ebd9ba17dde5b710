"""Captures a small model in stock vLLM, with its default back end, as the manual does.

python -m scripts.kernels.capture FOLDER RELEASE MODEL_FOLDER
"""

import hashlib
import json
import os
import sys
from functools import partial
from pathlib import Path

from vllm import LLM, SamplingParams

import moe4
from scripts.vllm.job import Job, inspect_models_in_process, wait_for
from scripts.vllm.ranks import routed_experts

_PROMPT = " ".join(f"w{3 + 7 * number}" for number in range(40))


def main() -> None:
    folder, release, model = Path(sys.argv[1]), sys.argv[2], wait_for(Path(sys.argv[3]))
    captured = folder / "captures" / f"{model.name}.{release}"
    options = Job(folder, "", False, True).engine_options([], enable_prefix_caching=False)
    inspect_models_in_process()
    llm = LLM(str(model), **options)
    # The second capture ends within the prompt's call.
    for path, tokens in ((captured, 64), (f"{captured}.cut", 24)):
        (recording,) = llm.apply_model(partial(moe4.capture, folder=path, max_tokens=tokens))
        with recording:
            llm.generate(_PROMPT, SamplingParams(max_tokens=16, temperature=0, ignore_eos=True))
    (modules,) = llm.apply_model(routed_experts)
    experts = type(modules[0].quant_method.moe_kernel.fused_experts).__name__
    shards = sorted(model.glob("*.safetensors"))
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in shards}
    captured.with_name(f"{captured.name}.json").write_text(
        json.dumps({"experts": experts} | digests)
    )
    print(f"done {captured.name}: {experts}", flush=True)
    os._exit(0)  # an engine's own shutdown takes seconds


if __name__ == "__main__":
    main()
