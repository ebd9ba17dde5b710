"""Times an engine on a model of Qwen3-30B-A3B's sizes, or on one with Qwen3.5's MoE blocks.

A job's subject is the back end, `moe4` or one of vLLM's, and then perhaps `-audit`, `-invariant`,
`-fp8`, or `-shared` for the second model. `moe4-experts` leaves the rest of a block to vLLM.
"""

import collections
import faulthandler
import fcntl
import itertools
import math
import random
import statistics
import time
from typing import Any
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

import moe4
from scripts.vllm import models
from scripts.vllm.job import Job, file_name, model_of, wait_for
from scripts.vllm.ranks import routed_experts

BATCHES = [1, 16, 64, 256]
_ROUNDS = 3
_START_SECONDS = 150
_STEPS, _STEPS_BEFORE, _STEPS_AFTER = 48, 8, 4
_request_ids = itertools.count()


def _start(job: Job, cache_bytes: int) -> Any:
    backend, _, mode = job.subject.partition("-")
    settings: dict[str, Any] = {"moe4_block": not mode.startswith("experts")}
    if mode == "audit":
        settings["moe4_audit"] = str(job.folder)
    options = job.engine_options(
        BATCHES,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=1024,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=cache_bytes,
        **{"quantization" if backend == "moe4" else "moe_backend": backend},
        additional_config=settings if backend == "moe4" else {},
    )
    return LLM(str(job.model(model_of(job.name))), **options)


def _prompts(llm: Any, lengths: list[int], seed: int) -> list[Any]:
    draw, tokens = random.Random(seed), range(llm.model_config.get_vocab_size())
    return [{"prompt_token_ids": draw.choices(tokens, k=length)} for length in lengths]


def _sampling(tokens: int, **options: Any) -> Any:
    return SamplingParams(
        max_tokens=tokens, ignore_eos=True, temperature=0, detokenize=False, **options
    )


def _step_microseconds(llm: Any, batch: int, seed: int, steps: int = _STEPS) -> float:
    engine, ends = llm.llm_engine, []
    for prompt in _prompts(llm, [16] * batch, seed):
        tokens = _STEPS_BEFORE + steps + _STEPS_AFTER
        sampling = _sampling(tokens, output_kind=RequestOutputKind.FINAL_ONLY)
        engine.add_request(f"timed-{next(_request_ids)}", prompt, sampling)
    while engine.has_unfinished_requests():
        engine.step()
        ends.append(time.perf_counter())
    return (ends[_STEPS_BEFORE + steps] - ends[_STEPS_BEFORE]) / steps * 1e6


def _graph_microseconds(llm: Any, batch: int, seed: int) -> float:
    """The model's graph, with its launch. A step of many requests can take the host longer."""
    replay, spans = torch.cuda.CUDAGraph.replay, []

    def timed_replay(graph: torch.cuda.CUDAGraph) -> None:
        stream = torch.cuda.current_stream()
        start = stream.record_event(torch.cuda.Event(enable_timing=True))
        replay(graph)
        spans.append((start, stream.record_event(torch.cuda.Event(enable_timing=True))))

    with mock.patch.object(torch.cuda.CUDAGraph, "replay", timed_replay):
        _step_microseconds(llm, batch, seed)
    milliseconds: list[float] = [start.elapsed_time(end) for start, end in spans]
    return statistics.median(milliseconds) * 1e3 if spans else math.nan  # a CPU has no graphs


def _prefill_tokens_a_second(llm: Any, count: int, seed: int) -> float:
    prompts = _prompts(llm, [512] * count, seed)
    start = time.perf_counter()
    llm.generate(prompts, _sampling(1), use_tqdm=False)
    return 512 * count / (time.perf_counter() - start)


def _warm_up(job: Job, llm: Any) -> None:
    for batch in BATCHES:
        _step_microseconds(llm, 1 if job.tiny else batch, seed=0, steps=1)
    _prefill_tokens_a_second(llm, 1 if job.tiny else 16, seed=0)


def _check_invariance(job: Job, llm: Any) -> None:
    def answers(prompts: list[Any]) -> list[Any]:
        outputs = llm.generate(prompts, _sampling(16, logprobs=5), use_tqdm=False)
        return [
            (
                list(answer.token_ids),
                [{t: p.logprob for t, p in s.items()} for s in answer.logprobs],
            )
            for answer in (output.outputs[0] for output in outputs)
        ]

    with job.check("invariance") as result:
        prompts = _prompts(llm, random.Random(0).choices(range(4, 200), k=64), seed=0)
        together = answers(prompts)
        differing = [at for at in (0, 21, 42, 63) if answers([prompts[at]]) != [together[at]]]
        assert not differing, f"prompts {differing} get other answers alone"
        result["text"] = "4 prompts get the same tokens and log-probabilities alone and among 64"


def _check_packing(job: Job) -> None:
    with job.check("packing") as result:
        banks = [
            moe4.Bank(**bank | {key: bank[key].cuda() for key in ("weights", "scales")})
            for bank in models.first_banks(models.MODELS["qwen3-30b"])
        ]
        layer, seconds = moe4.Layer(*banks, device="cuda"), []
        for _ in range(9):
            torch.cuda.synchronize()
            start = time.perf_counter()
            layer.replace(*banks)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        rate = layer.packed.nbytes / statistics.median(seconds) / 1e9
        result["text"] = f"Layer.replace packs {rate:.0f} GB/s"
        assert rate >= 100, result["text"]


def rehearse_job(job: Job) -> None:
    """Compiles the kernels on two layers, so that a large engine holds its memory briefly."""
    llm = _start(job, 256 << 20)
    _warm_up(job, llm)
    if job.subject == "moe4-invariant":
        _check_invariance(job, llm)


def time_job(job: Job) -> None:
    """Engines share the lock while they start, and hold it alone while they are timed."""
    wait_for(job.scratch / "go" / file_name(job.name))
    model = job.model(model_of(job.name))
    with open(job.scratch / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        faulthandler.dump_traceback_later(_START_SECONDS, exit=True)  # the others wait for the lock
        start = time.perf_counter()
        llm = _start(job, max(models.named(model.name, job.tiny).layers, 4) * (64 << 20))
        start_seconds = time.perf_counter() - start
        _warm_up(job, llm)
        faulthandler.cancel_dump_traceback_later()
        if job.subject == "moe4-invariant":
            _check_invariance(job, llm)

        with job.check("speed") as result:
            runs = collections.defaultdict(list)
            for seed in range(1, _ROUNDS + 1):
                fcntl.flock(lock, fcntl.LOCK_UN)
                time.sleep(0.05)  # so that the engines take turns
                fcntl.flock(lock, fcntl.LOCK_EX)
                for batch in BATCHES:
                    runs[str(batch)].append(_step_microseconds(llm, 1 if job.tiny else batch, seed))
                runs["graph"].append(_graph_microseconds(llm, 1 if job.tiny else BATCHES[-1], seed))
                runs["prefill"].append(_prefill_tokens_a_second(llm, 1 if job.tiny else 64, seed))
            result["runs"] = runs
            result["figures"] = {name: statistics.median(run) for name, run in runs.items()} | {
                "start": start_seconds,
                "allocated": torch.cuda.memory_allocated() / 2**20,
                "reserved": torch.cuda.memory_reserved() / 2**20,
            }
        if job.subject.startswith("moe4"):
            with job.check("blocks") as result:
                methods = [module.quant_method for module in llm.apply_model(routed_experts)[0]]
                taken = sum(method.block is not None for method in methods)
                result["text"] = f"moe4 computes {taken} of {len(methods)} whole"
                assert taken == (0 if "experts" in job.subject else len(methods)), result["text"]
        if job.subject == "moe4-audit":
            with job.check("audit") as result:
                audit = llm.apply_model(routed_experts)[0][0].quant_method._audit
                result["text"] = f"{audit.checked} tokens recomputed, {audit.differing} differ"
                assert audit.checked and not audit.differing, result["text"]
        if job.subject == "moe4" and not job.tiny:
            _check_packing(job)
