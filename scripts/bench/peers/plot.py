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
TITLES = {
    "gemma4": "Gemma-4-26B-A4B, NVFP4",
    "qwen3": "Qwen3-30B-A3B, NVFP4",
    "qwen3-fp8": "Qwen3-30B-A3B, FP8 W8A8",
    "qwen3-mxfp4": "Qwen3-30B-A3B, MXFP4 W4A8",
}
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
    title = "{}: {experts} experts, top-{top_k}, H {hidden}, I {intermediate}"
    axes.set_title(title.format(TITLES.get(name, name), **data["shapes"][name]), fontsize=9)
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
    columns = 2 if len(data["shapes"]) == 4 else len(data["shapes"])
    rows = len(data["shapes"]) // columns
    figure = Figure(figsize=(5 * max(columns, 2), 0.7 + 3.5 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False)
    lines: dict[str, Any] = {}
    for axes, name in zip(panels.flat, data["shapes"], strict=True):
        draw_shape(axes, data, name)
        lines |= {line.get_label(): line for line in axes.lines}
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


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file to read")
    parser.add_argument("out", type=Path, help="the SVG file to write")
    options = parser.parse_args(arguments)
    unfinished = options.out.with_name(options.out.name + ".tmp")
    try:
        with matplotlib.rc_context(SETTINGS):
            figure = draw(read_results(options.results))
            figure.savefig(unfinished, format="svg", metadata={"Date": None, "Creator": None})
        unfinished.replace(options.out)
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        print(f"cannot plot {options.results}: {cause}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
