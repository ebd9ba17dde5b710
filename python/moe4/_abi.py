"""moe4.h in ctypes, read from the header that the library was built with."""

import ctypes
import re
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).resolve().parent
_IN_WHEEL = _PACKAGE / "_native" / "moe4.h"
_HEADER = _IN_WHEEL if _IN_WHEEL.exists() else _PACKAGE.parents[1] / "common" / "moe4.h"
_TEXT = re.sub(r"/\*.*?\*/", "", _HEADER.read_text(), flags=re.DOTALL)


def _bodies(keyword: str) -> dict[str, str]:
    return dict(re.findall(rf"typedef {keyword} moe4_(\w+) {{(.*?)}}", _TEXT, re.DOTALL))


_LIMITS = {name: int(value) for name, value in re.findall(r"#define MOE4_MAX_(\w+) (\d+)", _TEXT)}
_ENUMS = _bodies("enum")


def _values(enum: str, prefix: str) -> dict[str, int]:
    found = re.findall(rf"MOE4_{prefix}(\w+) = (\d+)", _ENUMS[enum])
    return {name.lower(): int(value) for name, value in found}


MAX_EXPERTS, MAX_STAGES = _LIMITS["EXPERTS"], _LIMITS["STAGES"]
FORMAT_VALUES = _values("format", "FORMAT_")

# The names of each enum's values, in their order.
FORMATS = tuple(name for name in FORMAT_VALUES if name != "f32")  # those of experts
PROFILES = tuple(_values("profile", "PROFILE_"))
CPU_PATHS = tuple(_values("cpu_path", "CPU_"))
DTYPES = tuple(_values("dtype", ""))[:4]  # bf16, f16, f32 and f64
SCALE_DTYPES = {name.removeprefix("f8_"): value for name, value in _values("dtype", "").items()}
WEIGHTS_DTYPES = tuple(_values("weights_dtype", "WEIGHTS_"))
ACTIVATIONS = tuple(_values("activation", "ACTIVATION_"))
GEMM_ACTIVATIONS = tuple(_values("gemm_activation", "GEMM_"))
INPUT_SCALINGS = tuple(_values("input_scaling", "SCALING_"))
SCORINGS = tuple(_values("scoring", "SCORING_"))
RULINGS = tuple(_values("ruling", "RULING_"))
SCHEDULES = tuple(_values("schedule", "SCHEDULE_"))
STAGES = tuple(_values("stage", "STAGE_"))

Taps = ctypes.c_void_p * MAX_STAGES

_TYPES: dict[str, Any] = {
    "void": None,
    "int32_t": ctypes.c_int32,
    "int64_t": ctypes.c_int64,
    "size_t": ctypes.c_size_t,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "const char *": ctypes.c_char_p,
    "void *[MOE4_MAX_STAGES]": Taps,
} | {f"moe4_{enum}": ctypes.c_int32 for enum in _ENUMS}


def _parse(declaration: str) -> tuple[str, Any]:
    """The name and the type in a declaration such as `const void *x`."""
    before, name, extent = re.split(r"(\w+)(?=\[|$)", " ".join(declaration.split()))
    kind = before.strip() + extent
    return name, _TYPES.get(kind, ctypes.c_void_p) if kind.endswith("*") else _TYPES[kind]


def _define(name: str, body: str) -> type[ctypes.Structure]:
    fields = [_parse(field) for field in body.split(";")[:-1]]
    return type(f"moe4_{name}", (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})


STRUCTS = {name: _define(name, body) for name, body in _bodies("struct").items()}
_FUNCTIONS = {
    name: (head, parameters)
    for head, name, parameters in re.findall(r"\nMOE4_API (.*?moe4_(\w+))\(([^)]*)\);", _TEXT)
}


def declare(library: ctypes.CDLL, name: str) -> Any:
    """moe4_NAME, with its types."""
    head, parameters = _FUNCTIONS[name]
    function = library[f"moe4_{name}"]
    function.restype = _parse(head)[1]
    function.argtypes = [_parse(each)[1] for each in parameters.split(",") if each != "void"]
    return function
