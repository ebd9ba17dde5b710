"""Copies of the project, with a fault or without, and the programs built from them."""

import filecmp
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from fuzz.mutants.patches import MutantError, Patch

SOURCES = (  # noqa: SIM905
    "Makefile make checkpoint cli common cpu docs fuzz golden gpu judge kernels scripts tests"
).split()
SANITIZED = "build/sanitized"
SANITIZER_FLAGS = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"


def list_sources(root: Path) -> set[Path]:
    paths = [path for name in SOURCES for path in (root / name, *(root / name).rglob("*"))]
    return {p.relative_to(root) for p in paths if p.is_file() and "__pycache__" not in p.parts}


def mirror_sources(root: Path, tree: Path) -> None:
    """Touches only what differs, so that make rebuilds only that."""
    wanted = list_sources(root)
    for stale in list_sources(tree) - wanted:
        (tree / stale).unlink()
    for path in wanted:
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        if not (tree / path).exists():
            shutil.copy2(root / path, tree / path)
        elif not filecmp.cmp(root / path, tree / path, shallow=False):
            shutil.copy(root / path, tree / path)


@dataclass
class Copy:
    """Programs lie under `folder`, where they were built or unpacked, and read files in `root`."""

    folder: Path
    root: Path
    device: str
    patch: Patch | None = None
    build_jobs: int = 0  # 0: the programs are there already
    last_built: str = ""

    @property
    def name(self) -> str:
        return self.patch.name if self.patch else "unmutated"

    def program(self, relative: str, original: "Copy") -> Path:
        """Builds it if need be. A mutant starts from the objects of the unmutated `original`."""
        if self.build_jobs and relative != self.last_built:
            if self.patch:
                self._take_objects(original, self.patch)
            self._make(relative)
            self.last_built = relative
        return self.folder / relative

    def _take_objects(self, original: "Copy", patch: Patch) -> None:
        """Afresh each time, since the original may have built more by now."""
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(original.folder, self.folder)
        patch.apply(self.folder)

    def _kept_objects(self, patch: Patch) -> list[str]:
        """Those of the other codecs and of the portable kernels, which take long to build."""
        sources = [path.relative_to(self.folder) for path in self.folder.glob("kernels/**/*.cu")]
        codecs = {
            source.stem.removesuffix("_sm90a"): source
            for source in sources
            if "_CODEC_KERNELS(" in (self.folder / source).read_text(encoding="utf-8")
        }
        if codecs.pop(patch.codec, None) is None:
            raise MutantError(f"{patch.path}: kernels/ has no codec {patch.codec}")
        kept = [*codecs.values(), *(source for source in sources if "portable" in source.parts)]
        return [f"build/cuda/{source.with_suffix('.o')}" for source in kept]

    def _make(self, target: str) -> None:
        sanitized = target.startswith(SANITIZED)
        command = [
            "make",
            f"-j{self.build_jobs}",
            target,
            "LDFLAGS=" if sanitized else "LDFLAGS=-s",
        ]
        command += [f"CUDA={int(self.device == 'gpu')}", "KERNEL_BUILD=build/cuda"]
        command += [f"BUILD={SANITIZED if sanitized else 'build'}"]
        command += [f"CFLAGS={SANITIZER_FLAGS if sanitized else '-O2'}"]
        if self.patch and self.device == "gpu":
            # A fault may spill registers. Allowing that must not rebuild what it did not touch.
            command += ["CUDA_WARNINGS=", "CUDA_TUNING=-lineinfo", "command_changed="]
            command += [f"--assume-old={path}" for path in self._kept_objects(self.patch)]
        if not sanitized:
            command.append("build/moe4")  # the tests run it too
        environment = {k: v for k, v in os.environ.items() if k not in ("MAKEFLAGS", "MFLAGS")}
        done = subprocess.run(
            command, cwd=self.folder, env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode != 0:
            raise MutantError(f"{self.name} does not build:\n{done.stderr[-3000:]}")


def make_copies(
    root: Path, work: Path, device: str, patches: list[Patch], jobs: int
) -> tuple[Copy, list[Copy]]:
    """The unmutated copy is kept from run to run. Nothing is built yet."""
    tree = work / device / "unmutated"
    kernels = root / "build" / "cuda"
    if device == "gpu" and not tree.exists() and kernels.is_dir():
        shutil.copytree(kernels, tree / "build" / "cuda")
    mirror_sources(root, tree)
    for patch in patches:
        patch.apply(tree, dry_run=True)
    mutants = [Copy(tree.with_name(p.name), tree.with_name(p.name), device, p, 1) for p in patches]
    return Copy(tree, tree, device, None, jobs), mutants
