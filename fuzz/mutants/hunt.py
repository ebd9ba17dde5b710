"""Runs the checks on the mutants, cheapest first, until each mutant is caught."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from fuzz.mutants import tolerance
from fuzz.mutants.copies import SANITIZED, Copy
from fuzz.mutants.patches import MutantError
from fuzz.mutants.results import Result

MOE4 = "build/moe4"
TESTS = "build/moe4-tests"
EXIT_FINDING = 1
TELLING_LINE = re.compile(r"^Drawn|ERROR: |runtime error|^=+ (Error|Race|Invalid|Uninit)")


@dataclass(frozen=True)
class Check:
    name: str
    program: str
    arguments: str
    seconds: int  # a mutant that takes longer is caught, as it would be by CI's own limit
    launcher: str = ""


def under_sanitizer(tool: str, tests: str) -> Check:
    launcher = f"compute-sanitizer --tool {tool} --error-exitcode {EXIT_FINDING}"
    return Check(tool, TESTS, tests, 60, launcher)


BY_LINES = "stdbuf -oL"  # so that the first failure is seen when it happens

# Processes take turns on a GPU, so there each check is a quick part of the GPU check's own.
GPU_GOLDENS = "forward/w4a16/nvfp4+nvfp4/silu/T1"
GPU_TESTS = (
    "--gpu-tests field_faults/ layer_weights/ top_k/ chained_calls/ gpu_sample/calls"
    " gpu_sample/the_packing_kernel f32_router/has_the_definitions_bits"
    " keeps_a_negative_zero --except every_run_sums --except gpu_portable"
)

CHECKS = {
    "cpu": [
        Check("goldens", MOE4, "golden check --device cpu", 600, BY_LINES),
        Check("fuzz", MOE4, "fuzz --device cpu --cases 1000 --no-shrink", 300),
        Check("tests", TESTS, "--except gate/ --except mutants/", 1200),
        Check("sanitizer", f"{SANITIZED}/moe4", "fuzz --device cpu --sample", 300),
    ],
    "gpu": [
        Check("goldens", MOE4, f"golden check --device gpu --only {GPU_GOLDENS}", 30, BY_LINES),
        Check("fuzz", MOE4, "fuzz --device gpu --cases 4000 --jobs 4 --no-shrink", 45),
        Check("tests", TESTS, GPU_TESTS, 60),
        under_sanitizer("racecheck", "gpu_buckets/"),
        under_sanitizer("memcheck", "gpu_sample/"),
        under_sanitizer("initcheck", "gpu_sample/"),
    ],
}


def environment_of(copy: Copy) -> dict[str, str]:
    needs_gpu = str(int(copy.device == "gpu"))
    defaults = {"MOE4_SHARED": str(Path.cwd().parent / "shared")}
    return {**defaults, **os.environ, "MOE4_ROOT": str(copy.root), "REQUIRE_GPU": needs_gpu}


def end_group(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def failure_of(check: Check, program: Path, copy: Copy) -> str | None:
    """None if the check passes, or else what it said first."""
    command = [*check.launcher.split(), str(program), *check.arguments.split()]
    start = time.monotonic()
    lines: list[str] = []
    with subprocess.Popen(
        command,
        cwd=copy.folder,
        env=environment_of(copy),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        timer = threading.Timer(check.seconds, end_group, [process])
        timer.start()
        try:
            for line in process.stdout or ():
                lines.append(line.strip())
                if line.startswith("FAIL"):
                    return lines[-1]  # the rest would only cost time
            code = process.wait()
        finally:
            timer.cancel()
            if process.poll() is None:
                end_group(process)
    if code == 0:
        return None
    if time.monotonic() - start >= check.seconds:
        return f"still running after {check.seconds} s"
    if code < 0:
        return f"ended by {signal.Signals(-code).name}"
    if code != EXIT_FINDING:
        raise MutantError(f"{copy.name}: {check.name} exits with {code}:\n" + "\n".join(lines[-9:]))
    return next((line for line in lines if TELLING_LINE.search(line)), "".join(lines[-1:]))


class Hunt:
    def __init__(self, original: Copy, mutants: list[Copy], jobs: int) -> None:
        self.original = original
        self.jobs = jobs
        self.mutants = mutants
        self.results = {m.name: Result(m.name, m.patch.digest) for m in mutants if m.patch}

    def measure_errors(self, folder: Path) -> None:
        tolerance.write_layer(folder)

        def outputs(copy: Copy) -> list[float] | None:
            moe4 = copy.program(MOE4, self.original)
            return tolerance.run_layer(moe4, folder, copy.name, copy.device, environment_of(copy))

        expected = outputs(self.original)
        if expected is None:
            raise MutantError(f"the unmutated copy cannot run the layer in {folder}")
        with ThreadPoolExecutor(self.jobs) as pool:
            for mutant, actual in zip(self.mutants, pool.map(outputs, self.mutants), strict=True):
                self.results[mutant.name].error = tolerance.largest_error(expected, actual)

    def run(self, check: Check) -> None:
        alive = [mutant for mutant in self.mutants if not self.results[mutant.name].caught_by]
        if not alive:
            return

        def failure(copy: Copy) -> str | None:
            return failure_of(check, copy.program(check.program, self.original), copy)

        start = time.monotonic()
        self.original.program(check.program, self.original)
        with ThreadPoolExecutor(self.jobs) as pool:
            reasons = pool.map(failure, [self.original, *alive])
            if (reason := next(reasons)) is not None:
                pool.shutdown(cancel_futures=True)
                raise MutantError(f"the unmutated copy fails {check.name}: {reason}")
            print(f"{check.name}: the unmutated copy passes ({time.monotonic() - start:.0f} s)")
            for mutant, reason in zip(alive, reasons, strict=True):
                if reason is not None:
                    result = self.results[mutant.name]
                    result.caught_by, result.evidence = check.name, reason
                    print(f"  caught {mutant.name}: {reason}")
