"""The driver of the planted faults, on a project whose program is a shell script."""

# mypy: allow-untyped-defs

import contextlib
import io
import math
import tempfile
import unittest
from pathlib import Path

from fuzz.mutants import results, tolerance
from fuzz.mutants.copies import make_copies
from fuzz.mutants.hunt import MOE4, Check, Hunt
from fuzz.mutants.patches import MutantError, read_patches

MAKEFILE = "build/moe4: cpu/moe4.sh\n\tsh -n $< && mkdir -p build && install $< $@\n"
CHECKS = [Check("cheap", MOE4, "cheap", 3), Check("dear", MOE4, "dear", 60)]


class Driver(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name)
        (self.root / "fuzz/mutants").mkdir(parents=True)
        (self.root / "cpu").mkdir()
        (self.root / "Makefile").write_text(MAKEFILE)
        self.write_program("true")

    def write_program(self, body):
        (self.root / "cpu/moe4.sh").write_text(f"#!/bin/sh\n{body}\n")

    def plant(self, name, line, old="true"):
        diff = f"--- a/cpu/moe4.sh\n+++ b/cpu/moe4.sh\n@@ -2 +2 @@\n-{old}\n+{line}\n"
        (self.root / f"fuzz/mutants/{name}.patch").write_text(f"A fault.\n\n{diff}")

    def hunt(self):
        copies = make_copies(self.root, self.root / "work", "cpu", read_patches(self.root, []), 1)
        chase = Hunt(*copies, jobs=2)
        with contextlib.redirect_stdout(io.StringIO()):
            for check in CHECKS:
                chase.run(check)
        return chase.results

    def test_names_the_first_check_that_fails(self):
        self.plant("both", "echo FAIL here; echo more; exit 1")
        self.plant("late", '[ "$1" != dear ]')
        self.plant("crash", "kill -TERM $$")
        self.plant("hang", "sleep 60")
        self.plant("survivor", ":")
        self.assertEqual(
            {name: (r.caught_by, r.evidence) for name, r in self.hunt().items()},
            {
                "both": ("cheap", "FAIL here"),
                "late": ("dear", ""),
                "crash": ("cheap", "ended by SIGTERM"),
                "hang": ("cheap", "still running after 3 s"),
                "survivor": (None, None),
            },
        )
        self.assertEqual((self.root / "cpu/moe4.sh").read_text(), "#!/bin/sh\ntrue\n")

    def test_a_broken_experiment_is_no_catch(self):
        for line, old, message in [
            ("false", "gone", "no longer applies"),
            ("if", "true", "does not build"),
            ("exit 3", "true", "exits with 3"),
        ]:
            self.plant("fault", line, old)
            with self.assertRaisesRegex(MutantError, message):
                self.hunt()

    def test_the_unmutated_copy_must_pass(self):
        self.write_program("false")
        self.plant("fault", "exit 1", old="false")
        with self.assertRaisesRegex(MutantError, "unmutated copy fails cheap"):
            self.hunt()

    def test_the_table_drops_the_result_of_a_changed_patch(self):
        self.plant("kept", "false")
        self.plant("changed", "false")
        results.write_results(self.root / "results.json", self.hunt())
        self.plant("changed", "exit 1")
        patches = read_patches(self.root, [])
        kept = results.current(patches, results.read_results(self.root / "results.json"))
        table = results.markdown(patches, kept)
        self.assertIn("| `kept` | A fault. | cheap |", table)
        self.assertIn("| `changed` | A fault. | not run |", table)

    def test_errors_are_relative_to_the_element_or_the_rms(self):
        expected = [0.0, 0.0, 0.0, 4.0]
        self.assertEqual(tolerance.largest_error(expected, [0.5, 0.0, 0.0, 4.0]), 0.25)
        self.assertEqual(tolerance.largest_error(expected, [0.0, 0.0, 0.0, 4.5]), 0.125)
        self.assertIsNone(tolerance.largest_error(expected, [0.0, math.nan, 0.0, 4.0]))
        verdicts = [results.Result("", "", error=e).within_tolerance for e in (0.12, 0.125, None)]
        self.assertEqual(verdicts, [True, False, False])
