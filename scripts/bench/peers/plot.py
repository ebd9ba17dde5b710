"""Draw the JSON of run.py as an SVG: for each shape, the time of a layer against its tokens."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

VERSION = 1
MODELS = {
    "gemma4": "Gemma-4-26B-A4B",
    "qwen3": "Qwen3-30B-A3B",
    "qwen3.5": "Qwen3.5-35B-A3B",
    "tp8": "DeepSeek-V3 on 1 of 8 GPUs",
}
FORMATS = {"nvfp4": "NVFP4", "fp8": "FP8 W8A8", "mxfp4": "MXFP4 W4A8"}
STYLES: dict[str, dict[str, Any]] = {
    "moe4": {"color": "#0072b2", "marker": "o", "linewidth": 2.5, "zorder": 3},
    "moe4_w4a16": {"color": "#56b4e9", "marker": "o"},
    "pytorch": {"color": "#d55e00", "marker": "s"},
    "humming_indexed": {"color": "#009e73", "marker": "^"},
    "humming_grouped": {"color": "#cc79a7", "marker": "v"},
    "marlin": {"color": "#e69f00", "marker": "D"},
    "triton": {"color": "#882255", "marker": "P"},
    "deepgemm": {"color": "#000000", "marker": "X"},
    "floor": {"color": "#555555", "linestyle": "--"},
}
SETTINGS: Any = {"svg.fonttype": "none", "svg.hashsalt": "moe4", "text.parse_math": False}


def draw_shape(axes: Any, data: dict[str, Any], name: str) -> None:
    """The time of a wrong output is left out."""
    results = [result for result in data["results"] if result["shape"] == name and result["ok"]]
    for contender, style in STYLES.items():
        points = [(r["tokens"], r["microseconds"]) for r in results if r["contender"] == contender]
        if points:
            label = data["contenders"][contender]["label"]
            axes.plot(*zip(*sorted(points), strict=True), label=label, markersize=4, **style)
    shape = data["shapes"][name]
    stored_as = shape.get("format", "nvfp4")
    model = name.removesuffix(f"-{stored_as}")
    title = "{}, {}\n{experts} experts, top-{top_k}, H {hidden}, I {intermediate}"
    axes.set_title(title.format(MODELS.get(model, model), FORMATS[stored_as], **shape), fontsize=9)
    axes.set(xscale="log", yscale="log", xlabel="Tokens")
    axes.set_xticks(sorted({result["tokens"] for result in results}))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:.0f}")
    axes.minorticks_off()
    axes.tick_params(labelsize=8)
    axes.grid(color="#e5e5e5")
    axes.spines[["top", "right"]].set_visible(False)


def draw(data: dict[str, Any]) -> Figure:
    count = len(data["shapes"])
    columns = count if count <= 3 else 2
    rows = -(-count // columns)
    figure = Figure(figsize=(5 * max(columns, 2), 0.7 + 3.5 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
    lines: dict[str, Any] = {}
    for axes, name in zip(panels.flat[:count], data["shapes"], strict=True):
        draw_shape(axes, data, name)
        lines |= {line.get_label(): line for line in axes.lines}
    for axes in panels.flat[count:]:
        axes.remove()
    for axes in panels[:, 0]:
        axes.set_ylabel("Microseconds a layer (lower is better)")
    remark = "The times of Humming and PyTorch leave out sorting the routes."
    figure.suptitle(f"{data['device']}. {remark}", fontsize=10)
    figure.legend(
        handles=lines.values(), loc="outside lower center", ncols=5, frameon=False, fontsize=9
    )
    return figure


def read_results(path: Path) -> dict[str, Any]:
    data = json.loads(path.read_text())
    if data["version"] != VERSION:
        raise ValueError(f"its version is {data['version']}, but this script reads {VERSION}")
    if not any(result["ok"] for result in data["results"]):
        raise ValueError("it holds no result")
    return data


def join(data: dict[str, Any], later: dict[str, Any]) -> None:
    """Where both have a contender on a shape, the later times replace the earlier ones."""
    if later["device"] != data["device"]:
        raise ValueError(f"it is from {later['device']}, and the first from {data['device']}")
    timed = {(r["contender"], r["shape"]) for r in later["results"]}
    data["results"] = [r for r in data["results"] if (r["contender"], r["shape"]) not in timed]
    data["results"] += later["results"]
    for table in ("shapes", "contenders"):
        data[table] |= later[table]


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="the JSON files to read")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    options = parser.parse_args(arguments)
    unfinished = options.out.with_name(options.out.name + ".tmp")
    if options.out.suffix == ".json":
        parser.error(f"the last argument is the SVG file to write, not {options.out}")
    path, *others = options.results
    try:
        data = read_results(path)
        for path in others:
            join(data, read_results(path))
        with matplotlib.rc_context(SETTINGS):
            figure = draw(data)
            figure.savefig(unfinished, format="svg", metadata={"Date": None, "Creator": None})
        unfinished.replace(options.out)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        print(f"cannot plot {path}: {cause}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
