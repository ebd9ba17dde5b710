"""Writes cpu/peers/unit_digits.c from a recording of the GPU's approximate functions.

    python -m scripts.units units.safetensors

The recording has an f32 tensor for each function, with its result at every bf16 input. Of each
result the table keeps the last hexadecimal digit; cpu/peers/units.h says why that is enough.
"""

import argparse
import json
import struct
from pathlib import Path

UNITS = ("exp", "exp_1702", "fast_sigmoid", "fast_sigmoid_1702", "erf", "tanh", "tanh_humming")
FIELDS = range(127 - 27, 127 + 7)
FRACTIONS = 128
INPUTS = 1 << 16
TABLE = Path(__file__).resolve().parents[1] / "cpu" / "peers" / "unit_digits.c"


def read_bits(path: Path, name: str) -> tuple[int, ...]:
    data = path.read_bytes()
    (size,) = struct.unpack_from("<Q", data)
    entry = json.loads(data[8 : 8 + size]).get(name)
    if entry is None or (entry["dtype"], entry["shape"]) != ("F32", [INPUTS]):
        raise SystemExit(f"{path}: it needs a tensor '{name}' of {INPUTS} f32 values")
    return struct.unpack_from(f"<{INPUTS}I", data, 8 + size + entry["data_offsets"][0])


def binade(bits: tuple[int, ...], sign: int, field: int) -> str:
    """The digits of one sign and exponent, as a C string on two lines."""
    first = (sign << 8 | field) * FRACTIONS
    digits = "".join(f"{value % 16:x}" for value in bits[first : first + FRACTIONS])
    if not digits.strip("0"):
        return "    ZEROS"
    return f'    ("{digits[: FRACTIONS // 2]}"\n     "{digits[FRACTIONS // 2 :]}")'


def source(path: Path) -> str:
    lines = [
        "/* Written by scripts/units.py from a recording on an H200. */",
        '#include "cpu/peers/units.h"',
        "",
        "/* clang-format off */",
        f'#define ZEROS ("{"0" * (FRACTIONS // 2)}" \\\n               "{"0" * (FRACTIONS // 2)}")',
        "",
        "const char *const moe4_unit_digits[MOE4_UNIT_COUNT][2 * MOE4_UNIT_FIELDS] = {",
    ]
    for name in UNITS:
        bits = read_bits(path, name)
        rows = [binade(bits, sign, field) + "," for sign in (0, 1) for field in FIELDS]
        lines += [f"[MOE4_UNIT_{name.upper()}] = {{", *rows, "},"]
    inverses = binade(read_bits(path, "reciprocal_of_scale"), 0, 127)
    lines += ["};", "", "const char *const moe4_inverse_digits =", inverses + ";"]
    return "\n".join([*lines, "/* clang-format on */", ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording", type=Path)
    parser.add_argument("--output", type=Path, default=TABLE)
    arguments = parser.parse_args()
    unfinished = arguments.output.with_suffix(".unfinished")
    unfinished.write_text(source(arguments.recording))
    unfinished.replace(arguments.output)


if __name__ == "__main__":
    main()
