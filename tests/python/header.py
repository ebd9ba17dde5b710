"""What the compiler makes of moe4.h. After adding to the API:

python3 tests/python/header.py > tests/python/abi.txt
"""

import functools
import re
import subprocess
import tempfile
from pathlib import Path

COMMON = Path(__file__).resolve().parents[2] / "common"
TEXT = re.sub(r"/\*.*?\*/", "", (COMMON / "moe4.h").read_text(), flags=re.S)


def _bodies(keyword):
    return dict(re.findall(rf"typedef {keyword} (\w+) {{(.*?)}}", TEXT, re.S))


def _split(declaration):
    """'const void *x[2]' gives ('x', 'const void *[2]')."""
    kind, name, extent = re.fullmatch(
        r"(.*?)(\w+)(\[\w+\])?", " ".join(declaration.split())
    ).groups()
    return name, kind.strip() + (extent or "")


FIELDS = {
    struct: dict(map(_split, body.split(";")[:-1])) for struct, body in _bodies("struct").items()
}
ENUMS = {enum: re.findall(r"(\w+) *=", body) for enum, body in _bodies("enum").items()}
LIMITS = re.findall(r"#define (MOE4_MAX_\w+)", TEXT)
FUNCTIONS = {
    name: (result.strip(), [_split(each)[1] for each in parameters.split(",") if each != "void"])
    for result, name, parameters in re.findall(r"^MOE4_API (.*?)(\w+)\(([^)]*)\);", TEXT, re.M)
}


@functools.cache
def _values():
    expressions = [*LIMITS, *(name for names in ENUMS.values() for name in names)]
    for struct, fields in FIELDS.items():
        expressions += [f"sizeof({struct})", *(f"offsetof({struct}, {name})" for name in fields)]
    prints = "".join(f'printf("%lld\\n", (long long){each});' for each in expressions)
    source = f"#include <moe4.h>\n#include <stdio.h>\nint main(void) {{ {prints} }}"
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/values"
        command = ["cc", f"-I{COMMON}", "-x", "c", "-", "-o", program]
        subprocess.run(command, input=source, text=True, check=True)
        lines = subprocess.check_output(program).split()
    return dict(zip(expressions, map(int, lines), strict=True))


def value(expression):
    return _values()[expression]


def listing():
    lines = ["# The interface of libmoe4.so.0. Lines are only added; a struct's size may grow."]
    for name, (result, parameters) in sorted(FUNCTIONS.items()):
        lines.append(f"function {name}({', '.join(parameters)}): {result}")
    for struct, fields in sorted(FIELDS.items()):
        lines.append(f"struct {struct}: {value(f'sizeof({struct})')} bytes")
        for name, kind in fields.items():
            lines.append(f"  {value(f'offsetof({struct}, {name})'):3} {name}: {kind}")
    for enum, names in sorted(ENUMS.items()):
        lines += [f"enum {enum}", *(f"  {value(name):3} {name}" for name in names)]
    return "\n".join([*lines, *(f"limit {name}: {value(name)}" for name in LIMITS), ""])


if __name__ == "__main__":
    print(listing(), end="")
