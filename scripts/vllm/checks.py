"""The jobs that check the plugin on small models."""

import gc
import json
import os
import random
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from scripts.vllm.job import Job
from scripts.vllm.models import COMPARED, MODELS, for_moe4, named

_GRAPHS = [1, 4]
_STOCK = {"0.36.0/stock/gpt-oss": "humming"}  # its default needs the Triton that it pins
_TOKENS = random.Random(0).sample(range(3, 1024), 48)
# One is longer than any graph, and the three together leave a row of padding in theirs.
_PROMPTS = [" ".join(f"w{token}" for token in _TOKENS[:length]) for length in (40, 3, 2)]


def _moe4(*arguments: object, status: int = 0) -> str:
    command = [sys.executable, "-m", "moe4", *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(*command, f"\n{done.stdout}")
    assert done.returncode == status, f"moe4 {arguments[0]}: {done.stdout.strip()[-200:]}"
    return done.stdout


def _size(job: Job) -> str:
    """vLLM's server passes only strings to a worker."""
    return "tiny" if job.tiny else "full"


def _has_graphs(options: dict[str, Any]) -> bool:
    return "compilation_config" in options


def _same_as_oracle(counts: dict[str, int], has_graphs: bool) -> str:
    text = "{rows} rows of {layers} layers, {blocks} blocks, {replayed} from graphs: ".format(
        **counts
    )
    text += f"{counts['differing']} differ"
    assert counts["rows"] and not counts["differing"], text
    assert counts["replayed"] or not has_graphs, text
    return text


class _Server:
    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self._port = unused.getsockname()[1]
        command = ["-m", "vllm.entrypoints.cli.main", "serve", str(model), "--quantization", "moe4"]
        command += ["--host", "127.0.0.1", "--port", str(self._port), "--no-enable-prefix-caching"]
        command += ["--worker-extension-cls", "scripts.vllm.recorder.Recorder"]
        for name, value in options.items():
            command.append(f"--{name.replace('_', '-')}")
            if value is not True:
                command.append(value if isinstance(value, str) else json.dumps(value))
        print("python", *command)
        settings = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        self.process = subprocess.Popen([sys.executable, *command], env=os.environ | settings)
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, path: str, **body: Any) -> Any:
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}{path}",
            json.dumps(body).encode() if body else None,
            {"Content-Type": "application/json"},
        )
        try:
            with self._opener.open(request) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise RuntimeError(f"{path}: {error.code} {error.read().decode()}") from None

    def wait(self) -> None:
        while self.process.poll() is None:
            try:
                return self.ask("/health")
            except OSError:
                time.sleep(0.3)
        raise RuntimeError(f"vllm serve exited with {self.process.returncode}")

    def call(self, method: str, **named: str) -> Any:
        return self.ask("/collective_rpc", method=method, kwargs=named)

    def complete(self, prompt: Any, **options: Any) -> list[Any]:
        settings = dict(max_tokens=6, temperature=0, ignore_eos=True) | options
        return self.ask("/v1/completions", prompt=prompt, **settings)["choices"]

    def log_probabilities(self) -> list[float]:
        (choice,) = self.complete(_TOKENS, max_tokens=1, prompt_logprobs=1)
        pairs = zip(_TOKENS[1:], choice["prompt_logprobs"][1:], strict=True)
        return [entry[str(token)]["logprob"] for token, entry in pairs]

    def compare_calls(self, model: Path, job: Job) -> dict[str, int]:
        self.call("forget_calls")
        self.complete(_PROMPTS)
        self.complete(_PROMPTS[1])
        return self.call("compare_calls", folder=str(model), size=_size(job))["results"][0]


def serve_job(job: Job) -> None:
    model, options = job.model(job.subject), job.engine_options(_GRAPHS)
    server = _Server(model, options)
    try:
        server.wait()
        with job.check("completion") as result:
            result["text"] = server.complete(_PROMPTS[1])[0]["text"]
            assert len(result["text"].split()) >= 4, result["text"]
        with job.check("bits") as result:
            result["text"] = _same_as_oracle(server.compare_calls(model, job), _has_graphs(options))
        if job.subject in COMPARED:
            with job.check("logits") as result:
                result["logits"] = server.log_probabilities()
        with job.check("reload") as result:
            updated = job.model(f"{job.subject}-updated")
            server.call("reload_weights", weights_path=str(updated))
            result["logits"] = server.log_probabilities()
            result["text"] = _same_as_oracle(
                server.compare_calls(updated, job), _has_graphs(options)
            )
    finally:
        server.process.terminate()


def _engine(job: Job, model: str, graphs: list[int], **options: Any) -> Any:
    from vllm import LLM

    settings = job.engine_options(graphs, enable_prefix_caching=False, **options)
    return LLM(str(job.model(model)), **settings)


def _generate(llm: Any, prompts: Any, **options: Any) -> Any:
    from vllm import SamplingParams

    sampling = SamplingParams(**dict(max_tokens=6, temperature=0, ignore_eos=True) | options)
    return llm.generate(prompts, sampling, use_tqdm=False)


def _log_probabilities(llm: Any) -> list[float]:
    (output,) = _generate(llm, [_TOKENS], max_tokens=1, prompt_logprobs=1)
    pairs = zip(_TOKENS[1:], output.prompt_logprobs[1:], strict=True)
    return [entry[token].logprob for token, entry in pairs]


def _recorded_engine(job: Job, **options: Any) -> Any:
    options |= dict(quantization="moe4", worker_extension_cls="scripts.vllm.recorder.Recorder")
    return _engine(job, job.subject, _GRAPHS, **options)


def _compare_calls(job: Job, llm: Any, model: str, blocks: int | None = None) -> str:
    llm.collective_rpc("forget_calls")
    _generate(llm, _PROMPTS)
    (counts,) = llm.collective_rpc("compare_calls", args=(str(job.model(model)), _size(job)))
    assert blocks in (None, counts["blocks"]), f"moe4 has taken {counts['blocks']} blocks"
    return _same_as_oracle(counts, _has_graphs(job.engine_options(_GRAPHS)))


def block_job(job: Job) -> None:
    """Whole blocks under torch.compile, even where the other jobs go without it."""
    from safetensors.torch import load_file

    llm = _recorded_engine(replace(job, uncompiled=False))
    updated, layers = f"{job.subject}-updated", MODELS[job.subject].layers
    with job.check("bits") as result:
        result["text"] = _compare_calls(job, llm, job.subject, layers)
    with job.check("logits") as result:
        result["logits"] = _log_probabilities(llm)
    with job.check("reload") as result:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(job.model(updated))})
        result["logits"] = _log_probabilities(llm)
        result["text"] = _compare_calls(job, llm, updated, layers)
    with job.check("reload with all the experts first") as result:
        shards = sorted(job.model(job.subject).glob("*.safetensors"))
        weights = [pair for shard in shards for pair in load_file(shard).items()]
        weights.sort(key=lambda pair: ".experts." not in pair[0])
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
        result["text"] = _compare_calls(job, llm, job.subject, layers)


def stock_job(job: Job) -> None:
    """vLLM's own back end gives the logits to compare with, and runs the manual's capture."""
    from safetensors import safe_open

    import moe4

    llm = _engine(job, job.subject, [], moe_backend=_STOCK.get(job.name, "auto"))
    with job.check("logits") as result:
        result["logits"] = _log_probabilities(llm)
    with job.check("capture") as result:
        (recording,) = llm.apply_model(lambda model: moe4.capture(model, job.folder))
        with recording:
            _generate(llm, _PROMPTS[0], max_tokens=16)
        with safe_open(job.folder / "layer_0.safetensors", "pt") as captured:
            assert {"ids", "weights"} <= set(captured.keys()), "the capture has no routes"
        verdict = _moe4("judge", for_moe4(job.model(job.subject)), "--candidate", job.folder)
        result["text"] = verdict.strip().splitlines()[-1]


def ranks_job(job: Job) -> None:
    from scripts.vllm.ranks import check_ranks

    gc.freeze()  # vLLM collects garbage twice for each model that it loads
    name = f"{job.subject}-updated"
    for kind in ("tensors", "experts"):
        with job.check(kind) as result:
            result["text"] = check_ranks(named(name, job.tiny), job.model(name), kind)


def sleep_job(job: Job) -> None:
    """Reinforcement learning lends the engine's memory to the trainer, and then reloads."""
    llm = _recorded_engine(job, enable_sleep_mode=True)
    for level, name in ((1, job.subject), (2, f"{job.subject}-updated")):
        with job.check(f"level {level}") as result:
            try:
                llm.sleep(level)
            except AssertionError as error:
                # vLLM measures what it freed on the whole GPU, where other engines allocate.
                if "Memory usage increased" not in str(error):
                    raise
                llm.collective_rpc("wake_up")
            llm.wake_up()
            if level == 2:
                llm.collective_rpc("reload_weights", kwargs={"weights_path": str(job.model(name))})
            result["text"] = _compare_calls(job, llm, name)


def audit_job(job: Job) -> None:
    import torch

    from scripts.vllm.ranks import routed_experts

    cases = job.folder / "cases"
    settings = {"moe4_audit": str(cases), "moe4_audit_rate": 100}
    llm = _engine(job, job.subject, _GRAPHS, quantization="moe4", additional_config=settings)
    (modules,) = llm.apply_model(routed_experts)
    methods = [module.quant_method for module in modules]
    audit = methods[0]._audit

    def serve_until(is_done: Callable[[], Any]) -> None:
        for _ in range(60):
            _generate(llm, _PROMPTS[1:], max_tokens=32)
            if is_done():
                return
        raise AssertionError(f"{audit.checked} tokens recomputed, {audit.differing} differ")

    def clean_run() -> str:
        goal = audit.checked + 20
        serve_until(lambda: audit.checked >= goal)
        text = f"{audit.checked} tokens recomputed, {audit.differing} differ"
        assert not audit.differing and not any(cases.iterdir()), text
        return text

    with job.check("clean") as result:
        result["text"] = clean_run()
    with job.check("clean after a reload") as result:
        updated = job.model(f"{job.subject}-updated")
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(updated)})
        result["text"] = clean_run()
    if methods[0].layer.packed is None:
        return  # on the CPU
    with job.check("planted fault") as result, torch.inference_mode():
        # From here on only graphs deliver tokens. The fault clears one bit in every 64 KiB: setting
        # one could make a scale infinite, and the next layer's x NaN.
        for method in methods:
            method.probe.offer = lambda *call: None
            method.layer.packed[:: 2**16 + 1] &= 0xFE
        serve_until(lambda: audit.differing)
        case = next(cases.glob("case-*"))
        _moe4("diff", case / "served.safetensors", case / "oracle.safetensors", status=1)
        variant = MODELS[job.subject].variant
        element = ("--layer", 0, "--token", 0, "--channel", 0, "--variant", variant)
        _moe4("explain", case / "checkpoint", "--input", case / "input.safetensors", *element)
        result["text"] = "caught in a graph; diff and explain open the case"
