"""The GPU's mutants, built here, as a folder that runs on another machine."""

import lzma
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.mutants.copies import Copy, list_sources
from fuzz.mutants.hunt import MOE4, TESTS
from fuzz.mutants.patches import Patch

ARCHIVE = "mutants.tar.xz"
# The programs hardly differ, so a window that holds several makes all but the first nearly free.
COMPRESSION = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 64 << 20}]


def write_bundle(folder: Path, original: Copy, mutants: list[Copy], jobs: int) -> None:
    original.program(TESTS, original)
    with ThreadPoolExecutor(jobs) as pool:
        for mutant in pool.map(lambda m: m.program(TESTS, original) and m, mutants):
            print(f"built {mutant.name}")

    folder.mkdir(parents=True, exist_ok=True)
    unfinished = folder / f".{ARCHIVE}"
    with (
        lzma.open(unfinished, "wb", filters=COMPRESSION) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as archive,
    ):
        for path in sorted(list_sources(original.root)):
            archive.add(original.root / path, str(path))
        for copy in (original, *mutants):
            for program in (MOE4, TESTS):
                archive.add(copy.folder / program, f"programs/{copy.name}/{program}")
    unfinished.replace(folder / ARCHIVE)
    shutil.copy(Path(__file__).with_name("run-bundle.sh"), folder / "run.sh")


def unpacked_copies(root: Path, patches: list[Patch]) -> tuple[Copy, list[Copy]]:
    programs = root / "programs"
    mutants = [Copy(programs / p.name, root, "gpu", p) for p in patches]
    return Copy(programs / "unmutated", root, "gpu"), [m for m in mutants if m.folder.is_dir()]
