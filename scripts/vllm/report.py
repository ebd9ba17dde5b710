"""Compares what the jobs of on_gpu.py reported, and prints the table."""

import statistics
from collections.abc import Iterator
from typing import Any

Result = dict[str, Any]

# What moe4 must gain over the fastest of vLLM's back ends, by batch.
_TARGETS = {"1": 1.2, "16": 1.15, "64": 1.1, "256": 1.15, "prefill": 1.25}
_AHEAD = dict.fromkeys(_TARGETS, 1.0)
_STOCKS = ("marlin", "humming", "triton", "deep_gemm")
_COLUMNS = [*_TARGETS, "graph", "start", "allocated", "reserved"]


def _distance(first: Result, second: Result) -> float:
    """The median, since a rounding can change a token's experts at a near tie."""
    pairs = zip(first["logits"], second["logits"], strict=True)
    return statistics.median(abs(a - b) for a, b in pairs)


def _logits(results: list[Result]) -> Iterator[Result]:
    """Rounding must be a tenth of what other experts do, which the reload has shown."""
    found = {(r["job"], r["check"]): r for r in results if "logits" in r}
    for (job, check), served in found.items():
        release, kind, model = job.split("/")
        if kind == "stock" or check != "logits":
            continue
        # Either release's back end will do, if this one's does not run.
        stocks = [r for (name, _), r in found.items() if name.endswith(f"/stock/{model}")]
        stocks.sort(key=lambda stock: not stock["job"].startswith(release))
        verdict = served | {"passed": False, "text": "there is nothing to compare with"}
        if stocks and (other := found.get((job, "reload"))):
            near, far = _distance(served, stocks[0]), _distance(other, stocks[0])
            text = f"{near:.4f} from {stocks[0]['job']}; other experts are {far:.2f} from it"
            verdict |= {"passed": near <= far / 10, "text": text}
        yield verdict


def _gains(ours: Result, theirs: Result) -> dict[str, float]:
    ratios = {name: theirs[name] / ours[name] for name in _TARGETS}
    return ratios | {"prefill": 1 / ratios["prefill"]}


def _speeds(figures: dict[str, Result]) -> Iterator[Result]:
    for job, ours in figures.items():
        folder, _, subject = job.rpartition("/")

        def verdict(check: str, passed: bool, text: str, job: str = job) -> Result:
            return {"job": job, "check": check, "passed": passed, "text": text}

        def listed(gains: dict[str, float]) -> str:
            return ", ".join(f"{name}: {gain:.3f}x" for name, gain in gains.items())

        suffix = next(filter(subject.endswith, ("-fp8", "-shared")), "")
        targets = _AHEAD if suffix else _TARGETS
        names = (f"{folder}/{backend}{suffix}" for backend in _STOCKS)
        stocks = [figures[name] for name in names if name in figures]
        if subject == f"moe4{suffix}" and stocks:
            gains = {name: min(_gains(ours, s)[name] for s in stocks) for name in _TARGETS}
            is_met = all(gains[name] >= target for name, target in targets.items())
            yield verdict("over the fastest", is_met, listed(gains))
            for name in ("start", "reserved")[suffix == "-fp8" :]:  # FP8 has two waves
                ratio = ours[name] / min(stock[name] for stock in stocks)
                yield verdict(name, ratio <= 1.05, f"{ratio:.3f} of the best stock back end's")
        if subject == f"moe4{suffix}" and (alone := figures.get(f"{folder}/moe4-experts{suffix}")):
            gains = _gains(ours, alone)
            yield verdict("over its experts alone", min(gains.values()) >= 1, listed(gains))
        if subject == "moe4-audit" and (plain := figures.get(f"{folder}/moe4")):
            gains = _gains(ours, plain)
            cost = 1 - statistics.geometric_mean(gains.values())
            yield verdict("cost", cost <= 0.01, f"{cost:.2%} in the mean; {listed(gains)}")


def report(results: list[Result]) -> tuple[str, bool]:
    figures = {result["job"]: result["figures"] for result in results if "figures" in result}
    compared = [*_logits(results), *_speeds(figures)]
    shown = [r for r in results if r["text"] or not r["passed"]] + compared
    lines = []
    for result in sorted(shown, key=lambda result: (not result["passed"], result["job"])):
        line = " ".join("{job} {check}: {text}".format(**result).split())
        lines.append(f"ok     {line[:110]}" if result["passed"] else f"FAILED {line[:300]}")
    if figures:
        lines.append("Decode steps in µs by batch, prefill in tokens/s, start in s, memory in MiB.")
        lines.append("`graph` is the time of the model's CUDA graph at the largest batch.")
        lines.append(" " * 32 + "".join(f"{name:>10}" for name in _COLUMNS))
        for job, row in figures.items():
            lines.append(f"{job:32}" + "".join(f"{row[name]:10,.0f}" for name in _COLUMNS))
    failed = sum(not result["passed"] for result in shown)
    lines.append(f"{len(shown) - failed} passed, {failed} failed")
    return "\n".join(lines), bool(shown) and not failed
