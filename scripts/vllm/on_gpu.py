"""Checks and times the vLLM plugin on one GPU of 80 GB, with engines side by side.

    python -m scripts.vllm.on_gpu 0.26.0=FOLDER 0.36.0=FOLDER [--only '*/serve/*' ...]

Each FOLDER holds that release as `pip install --target` leaves it. moe4 is installed, or on
PYTHONPATH. `0.26.0=FOLDER --only '*fp8*' '*int4*'` runs the FP8 and integer models alone.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scripts.vllm.job import file_name, model_of
from scripts.vllm.patterns import is_chosen
from scripts.vllm.report import report

_MODELS = ("qwen3-modelopt", "qwen3-compressed", "gemma4", "gpt-oss", "glm4-bf16", "qwen3-fp8")
_LAYOUTS = ("fp8-static", "fp8-channel", "mxfp4-fp8", "mxfp8", "int4", "int4-gptq", "int4-awq")
_CHECKS = [
    *(f"{kind}/{model}" for kind in ("serve", "stock") for model in _MODELS),
    *(f"ranks/{model}" for model in _MODELS[1:]),  # Gemma 4 has ModelOpt's layout too
    *(f"serve/qwen3-{layout}" for layout in _LAYOUTS),
    *(f"serve/activation-{name}" for name in ("clamp", "step", "oai", "gelu", "situ")),
    *(f"block/{model}" for model in ("qwen3-shared", "glm4-bf16", "qwen3-modelopt")),
    "stock/qwen3-shared",
    *(f"{kind}/qwen3-shared-compressed" for kind in ("ranks", "audit", "sleep")),
    "ranks/qwen3-int4-awq",
    "audit/qwen3-compressed",
    "audit/qwen3-fp8",
    "sleep/qwen3-compressed",
    "rehearse/moe4-invariant",
]
_LACKING = ("0.26.0/serve/activation-situ",)
# The GPU's memory holds three engines of 48 layers. Those that are compared share a wave, if they
# can.
_WAVES = [
    ["0.26.0/time/moe4", "0.26.0/time/marlin", "0.26.0/time/humming"],
    [f"0.26.0/time/{backend}-shared" for backend in ("moe4", "moe4-experts", "marlin", "humming")],
    ["0.36.0/time/moe4", "0.36.0/time/humming", "0.36.0/time/moe4-audit"],
    ["0.36.0/time/moe4-invariant", "0.36.0/time/humming-invariant"],
    ["0.26.0/time/moe4-fp8", "0.26.0/time/triton-fp8", "0.26.0/time/deep_gemm-fp8"],
    ["0.26.0/time/humming-fp8", "0.26.0/time/marlin-fp8"],
]
SETTINGS = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_DEEP_GEMM_WARMUP": "skip",  # it compiles for every size of batch
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "2",
    "OMP_WAIT_POLICY": "passive",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
}


def _rehearsal(job: str) -> str:
    return job.replace("/time/", "/rehearse/").replace("-experts", "").removesuffix("-audit")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("releases", nargs="+", metavar="RELEASE=FOLDER")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns of jobs' names")
    parser.add_argument("--skip", nargs="+", default=[], help="likewise")
    parser.add_argument("--list", action="store_true", help="print the jobs' names, and run none")
    parser.add_argument("--limit", type=float, default=600, help="seconds for everything")
    parser.add_argument("--wave-limit", type=float, default=240, help="seconds for each wave")
    parser.add_argument("--jobs", type=int, default=32, help="how many checks run at once")
    parser.add_argument("--out", type=Path, default=Path("build/vllm-gpu"), help="for the logs")
    parser.add_argument("--scratch", type=Path, help="keeps the models for the next run")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the scripts")
    parser.add_argument("--uncompiled", action="store_true", help="graphs without torch.compile")
    return parser.parse_args()


def _announce_plugin(folder: Path) -> None:
    """vLLM finds a plugin by its entry point, which only an installed package has."""
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: moe4\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("[vllm.general_plugins]\nmoe4 = moe4.vllm:register\n")


class _Driver:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._start = time.monotonic()
        self._arguments, self._scratch = arguments, scratch
        pairs = (release.split("=", 1) for release in arguments.releases)
        self._paths = {release: Path(folder).absolute() for release, folder in pairs}
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        for stale in ("logs", "work", "go", "root"):
            shutil.rmtree(scratch / stale, ignore_errors=True)
            (scratch / stale).mkdir(parents=True)
        # In the project's folder, `coverage` and `kernels` would pass for Python packages.
        (scratch / "root" / "scripts").mkdir()
        (scratch / "root" / "scripts" / "__init__.py").touch()
        (scratch / "root" / "scripts" / "vllm").symlink_to(Path(__file__).resolve().parent)
        if not importlib.metadata.entry_points(group="vllm.general_plugins", name="moe4"):
            _announce_plugin(scratch / "root" / "moe4-0.dist-info")

    def chosen(self, jobs: list[str]) -> list[str]:
        only, skip = self._arguments.only, [*self._arguments.skip, *_LACKING]
        present = (job for job in jobs if job.partition("/")[0] in self._paths)
        return [job for job in present if is_chosen(job, only, skip)]

    def waves(self) -> list[list[str]]:
        """The first holds the checks, the slowest first, and the large engines' rehearsals."""
        checks = [f"{release}/{job}" for job in _CHECKS for release in self._paths]
        rehearsals = [_rehearsal(job) for wave in _WAVES for job in wave]
        first = self.chosen(list(dict.fromkeys(rehearsals + checks)))
        timed = [wave for wave in map(self.chosen, _WAVES) if wave]
        order = ("rehearse", "block", "serve", "audit", "sleep", "stock", "ranks")
        return [sorted(first, key=lambda job: order.index(job.split("/")[1])), *timed]

    def _launch(self, name: str, module: str, *arguments: object) -> None:
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        path = [self._paths.get(name.partition("/")[0]), *map(os.path.abspath, inherited)]
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "VLLM_BATCH_INVARIANT": str(int(name.endswith("-invariant"))),
            "VLLM_CACHE_ROOT": str(self._scratch / "cache" / name.partition("/")[0]),
            # gpt-oss's chat format would download its vocabulary.
            "TIKTOKEN_ENCODINGS_BASE": str(self._scratch),
        }
        flags = [f"--{flag}" for flag in ("tiny", "uncompiled") if getattr(self._arguments, flag)]
        command = [sys.executable, "-m", f"scripts.vllm.{module}", *map(str, arguments)]
        with open(self._scratch / "logs" / f"{file_name(name)}.log", "w") as log:
            self._running[name] = subprocess.Popen(
                command + flags,
                env=os.environ | SETTINGS | settings,
                cwd=self._scratch / "root",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def _end(self, name: str) -> None:
        """With the processes that it started. One that is still running prints where it is."""
        process = self._running.pop(name)
        with contextlib.suppress(ProcessLookupError):
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGABRT)
                time.sleep(0.1)
            os.killpg(process.pid, signal.SIGKILL)
        with open(self._scratch / "logs" / "times.log", "a") as log:
            print(f"{time.monotonic() - self._start:4.0f} s: {name}, {process.wait()}", file=log)

    def _run_wave(self, jobs: list[str], later: list[str]) -> None:
        """As each job ends, one of `later` imports vLLM. It takes no memory of the GPU yet."""
        limits = self._arguments
        deadline = min(self._start + limits.limit, time.monotonic() + limits.wave_limit)
        waiting, active = list(jobs), list[str]()
        while (waiting or active) and time.monotonic() < deadline:
            while waiting and len(active) < limits.jobs:
                active.append(job := waiting.pop(0))
                if job not in self._running:
                    self._launch(job, "job", self._scratch, job)
                (self._scratch / "go" / file_name(job)).touch()
            time.sleep(0.2)
            for name, process in list(self._running.items()):
                if name.startswith("models/") and process.poll():
                    raise SystemExit(
                        (self._scratch / "logs" / f"{file_name(name)}.log").read_text()
                    )
                if name in active and process.poll() is not None:
                    self._end(name)
                    active.remove(name)
                    if idle := [job for job in later if job not in self._running]:
                        self._launch(idle[0], "job", self._scratch, idle[0])
        for name in active:
            self._end(name)
        print(f"{time.monotonic() - self._start:.0f} s: {len(jobs)} jobs have ended", flush=True)

    def run(self) -> list[dict[str, object]]:
        waves = self.waves()
        jobs = [job for wave in waves for job in wave]
        batches = {model_of(job): [model_of(job)] for job in jobs}
        for job in jobs:
            if job.split("/")[1] not in ("rehearse", "time"):
                batches[model_of(job)] = [model_of(job), f"{model_of(job)}-updated"]
        try:
            for partial in (self._scratch / "models").glob(".*"):
                shutil.rmtree(partial)
            for batch in batches.values():
                if missing := [n for n in batch if not (self._scratch / "models" / n).exists()]:
                    self._launch(f"models/{batch[0]}", "models", self._scratch / "models", *missing)
            self._run_wave(waves[0], [job for wave in waves[1:] for job in wave])
            failed = [job for job in waves[0] if not self._has_run(job)]
            timed = [[job for job in wave if _rehearsal(job) not in failed] for wave in waves[1:]]
            for job in (job for wave in timed for job in wave if job not in self._running):
                self._launch(job, "job", self._scratch, job)
            for wave in filter(None, timed):
                self._run_wave(wave, [])
        finally:
            for name in list(self._running):
                self._end(name)
        return [result for job in jobs for result in self._results(job)]

    def _has_run(self, job: str) -> bool:
        return all(result["passed"] for result in self._results(job) if result["check"] == "ran")

    def _results(self, job: str) -> list[dict[str, object]]:
        path = self._scratch / "logs" / f"{file_name(job)}.jsonl"
        results = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
        if not any(result["check"] == "ran" for result in results):
            text = "it crashed or ran out of time, or its rehearsal did"
            results.append({"job": job, "check": "ran", "passed": False, "text": text})
        return results


def main() -> int:
    arguments = _arguments()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = (arguments.scratch or Path(temporary)).absolute()
        driver = _Driver(arguments, scratch)
        if arguments.list:
            print(*(job for wave in driver.waves() for job in wave), sep="\n")
            return 0
        table, passed = report(driver.run())
        arguments.out.mkdir(parents=True, exist_ok=True)
        shutil.make_archive(str(arguments.out / "logs"), "gztar", scratch, "logs")
    (arguments.out / "results.txt").write_text(f"{table}\n")
    print(table)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
