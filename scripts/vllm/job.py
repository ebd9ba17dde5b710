"""One process of on_gpu.py: what it is given, and how it reports.

python -m scripts.vllm.job SCRATCH NAME [--tiny] [--uncompiled]
"""

import contextlib
import importlib
import importlib.metadata
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# By a subject's last word: the timed model, and its rehearsal's.
_TIMED = {
    "fp8": ("qwen3-30b-fp8", "qwen3-30b-fp8-short"),
    "shared": ("qwen3-shared-large", "qwen3-shared"),
}


def file_name(job: str) -> str:
    return job.replace("/", "_")


def model_of(job: str) -> str:
    _, kind, subject = job.split("/")
    if kind not in ("time", "rehearse"):
        return subject
    large, short = _TIMED.get(subject.rpartition("-")[2], ("qwen3-30b", "qwen3-modelopt"))
    return large if kind == "time" else short


def wait_for(path: Path) -> Path:
    """The driver ends a job that waits too long."""
    while not path.exists():
        time.sleep(0.1)
    return path


def inspect_models_in_process() -> None:
    """vLLM would import itself again in a subprocess, to inspect the model."""
    registry: Any = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda function: function()


@dataclass(frozen=True)
class Job:
    scratch: Path
    name: str  # RELEASE/KIND/SUBJECT
    tiny: bool
    uncompiled: bool

    @property
    def subject(self) -> str:
        return self.name.split("/")[2]

    @property
    def folder(self) -> Path:
        return self.scratch / "work" / file_name(self.name)

    def model(self, name: str) -> Path:
        return wait_for(self.scratch / "models" / name)

    @contextlib.contextmanager
    def check(self, name: str) -> Iterator[dict[str, Any]]:
        """It fails alone. What the caller puts in the result goes to the driver."""
        result: dict[str, Any] = {"job": self.name, "check": name, "passed": True, "text": ""}
        try:
            yield result
        except Exception as error:
            traceback.print_exc()
            result |= {"passed": False, "text": f"{type(error).__name__}: {error}"}
        with open(self.scratch / "logs" / f"{file_name(self.name)}.jsonl", "a") as results:
            print(json.dumps(result), file=results)

    def engine_options(self, graphs: list[int], **options: Any) -> dict[str, Any]:
        """For an engine that shares the GPU with others. It is eager without `graphs`."""
        import torch
        from vllm.config import KernelConfig

        settings: dict[str, Any] = dict(
            max_model_len=256,
            max_num_seqs=8,
            max_num_batched_tokens=256,
            kv_cache_memory_bytes=64 << 20,
            gpu_memory_utilization=0.01,
        )
        if torch.cuda.is_available():
            settings["attention_backend"] = "TRITON_ATTN"
        if hasattr(KernelConfig, "enable_jit_warmup"):
            settings["kernel_config"] = {"enable_jit_warmup": False}  # it compiles unused kernels
        if not (graphs and torch.cuda.is_available()):
            return settings | options | {"enforce_eager": True}
        compilation: dict[str, Any] = {"cudagraph_capture_sizes": graphs}
        # vLLM compiles only with the PyTorch that it pins.
        pin = f"torch=={torch.__version__.partition('+')[0]}"
        if self.uncompiled or pin not in (importlib.metadata.requires("vllm") or ()):
            compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
        return settings | options | {"compilation_config": compilation}


def main() -> None:
    job = Job(Path(sys.argv[1]), sys.argv[2], "--tiny" in sys.argv, "--uncompiled" in sys.argv)
    job.folder.mkdir(parents=True)
    kind = job.name.split("/")[1]
    module = "benchmark" if kind in ("rehearse", "time") else "checks"
    if module == "checks":
        os.nice(10)  # the timed engines wait for their rehearsals
    with job.check("ran"):
        if kind != "serve":
            inspect_models_in_process()
        getattr(importlib.import_module(f"scripts.vllm.{module}"), f"{kind}_job")(job)
    sys.stdout.flush()
    os._exit(0)  # an engine's own shutdown takes seconds


if __name__ == "__main__":
    main()
