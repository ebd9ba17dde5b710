"""Records other projects' kernels on an H100 or H200, many processes side by side.

    python -m scripts.kernels.record FOLDER 0.26.0=SITE 0.36.0=SITE [--trained FILE.npz]

Each SITE holds that release of vLLM as `pip install --target` leaves it, and may be a search path.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from scripts.kernels.cases import CASES, KERNELS, LACKING, Case
from scripts.vllm.on_gpu import SETTINGS
from scripts.vllm.patterns import is_chosen, matches

_CAPTURED = ("small-bf16", "small-fp8", "small-nvfp4", "small-shared")
# Compiling takes most of the time. These kernels share their layers among so many processes.
_PROCESSES = {"triton": 3, "humming_invariant": 3, "humming": 2}
_STARTS = 3  # a process that crashes is started again, without the layer that it had taken


@dataclass
class _Job:
    name: str
    release: str
    arguments: list[object]
    settings: dict[str, str] = field(default_factory=dict)
    starts: int = 1


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the records; layers that it has are kept")
    parser.add_argument("releases", nargs="+", metavar="RELEASE=SITE")
    parser.add_argument("--trained", type=Path, help="as trained.py writes it")
    names = "patterns of KERNEL.LAYER.TOKENS.TILE.RELEASE, capture.MODEL.RELEASE or units.RELEASE"
    parser.add_argument("--only", nargs="+", default=["*"], help=names)
    parser.add_argument("--skip", nargs="+", default=[], help="likewise")
    parser.add_argument("--limit", type=float, default=600, help="seconds for everything")
    return parser.parse_args()


class _Driver:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self._arguments, self._scratch = arguments, scratch
        self._folder = arguments.folder.absolute()
        self._sites = dict(release.split("=", 1) for release in arguments.releases)
        self.expected: list[Path] = []
        (scratch / "taken").mkdir()
        for part in ("records", "layers", "ptx", "logs", "captures"):
            (self._folder / part).mkdir(parents=True, exist_ok=True)
        # In the project's folder, `coverage` and `kernels` would pass for Python packages.
        (scratch / "scripts").mkdir()
        (scratch / "scripts" / "__init__.py").touch()
        for part in ("kernels", "vllm"):
            (scratch / "scripts" / part).symlink_to(Path(__file__).resolve().parents[1] / part)

    def _wants(self, name: str, result: Path) -> bool:
        if not is_chosen(name, self._arguments.only, self._arguments.skip):
            return False
        self.expected.append(result)
        return not result.exists()

    def _cases(self, release: str, is_first: bool) -> list[Case]:
        return [
            case
            for case in CASES
            if (self._arguments.trained or not case.layer.startswith("trained"))
            and not matches(f"{case.kernel}.{case.layer}", LACKING.get(release, ()))
            and (is_first or KERNELS[case.kernel].backend != "transformers")
            and self._wants(name := f"{case.name}.{release}", self._folder / f"records/{name}.npz")
        ]

    def _workers(self, release: str, is_first: bool) -> list[_Job]:
        cases, trained = self._cases(release, is_first), self._arguments.trained
        plan = dict(folder=self._folder, trained=trained and trained.absolute())
        path = self._scratch / f"{release}.json"
        path.write_text(json.dumps(plan | {"cases": [case.name for case in cases]}, default=str))
        groups: dict[tuple[str, bool], dict[str, None]] = {}
        for case in sorted(cases, key=lambda case: case.layer.startswith("trained")):
            # The driver compiles Marlin's integer kernels apart from the others, for a minute.
            is_apart = case.kernel == "marlin" and "int4" in case.layer
            groups.setdefault((case.kernel, is_apart), {})[case.layer] = None
        return [
            _Job(
                f"{kernel}{'-int4' * is_apart}-{number}.{release}",
                release,
                ["kernels.worker", path, release, kernel, *layers],
                KERNELS[kernel].settings,
                _STARTS,
            )
            for (kernel, is_apart), layers in groups.items()
            for number in range(min(_PROCESSES.get(kernel, 1), len(layers)))
        ]

    def jobs(self) -> list[_Job]:
        jobs, models = [], self._folder / "models"
        for number, release in enumerate(self._sites):
            jobs += self._workers(release, number == 0)
            name = f"units.{release}"
            if number == 0 and self._wants(name, self._folder / f"{name}.safetensors"):
                jobs.append(_Job(name, release, ["kernels.units", self._folder, release]))
            for model in _CAPTURED:
                name = f"{model}.{release}"
                if self._wants(f"capture.{name}", self._folder / "captures" / f"{name}.json"):
                    command = ["kernels.capture", self._folder, release, models / model]
                    jobs.append(_Job(f"capture.{name}", release, command))
        missing = [model for model in _CAPTURED if not (models / model).exists()]
        if missing and any(job.name.startswith("capture") for job in jobs):
            on_cpu = {"CUDA_VISIBLE_DEVICES": ""}  # so that another machine can draw them again
            jobs.insert(0, _Job("models", "", ["vllm.models", models, *missing], on_cpu))
        return jobs

    def _start(self, job: _Job) -> "subprocess.Popen[bytes]":
        paths = f"{self._sites.get(job.release, '')}:{os.environ.get('PYTHONPATH', '')}".split(":")
        settings = {
            "PYTHONPATH": ":".join(os.path.abspath(path) for path in paths if path),
            "VLLM_CACHE_ROOT": str(self._folder / "cache" / job.release),
            "OMP_NUM_THREADS": "1",
            "HUMMING_DISABLE_PARALLEL_BUILD": "0" if job.name.startswith("capture") else "1",
        }
        module, *arguments = map(str, job.arguments)
        job.starts -= 1
        with open(self._folder / "logs" / f"{job.name}.log", "a") as log:
            return subprocess.Popen(
                [sys.executable, "-m", f"scripts.{module}", *arguments],
                env=os.environ | SETTINGS | settings | job.settings,
                cwd=self._scratch,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def run(self) -> None:
        start = time.monotonic()
        running = {self._start(job): job for job in self.jobs()}
        try:
            while running and time.monotonic() - start < self._arguments.limit:
                time.sleep(0.2)
                for process in [process for process in running if process.poll() is not None]:
                    job = running.pop(process)
                    seconds = time.monotonic() - start
                    print(
                        f"{seconds:.0f} s: {job.name} ended with {process.returncode}", flush=True
                    )
                    if process.returncode and job.starts:
                        running[self._start(job)] = job
        finally:
            for ending in (signal.SIGABRT, signal.SIGKILL):  # the first prints where each one is
                for process in running:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, ending)
                time.sleep(0.3)
            if running:
                print("ran out of time:", *(job.name for job in running.values()))


def main() -> int:
    arguments = _arguments()
    with tempfile.TemporaryDirectory() as scratch:
        driver = _Driver(arguments, Path(scratch))
        driver.run()
    missing = sum(not path.exists() for path in driver.expected)
    print(f"{missing} of {len(driver.expected)} records are missing; see {arguments.folder}/logs")
    return int(missing > 0)


if __name__ == "__main__":
    sys.exit(main())
