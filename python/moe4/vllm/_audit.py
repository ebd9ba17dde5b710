"""Recomputes a sample of the served tokens on the oracle, in a thread of its own."""

import atexit
import functools
import math
import threading
import time
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moe4._device import Device
from moe4._errors import ArgumentError, FileAccessError
from moe4._layer import Layer
from moe4._weights import Router, SharedExpert
from moe4.vllm._case import family_for, save_case
from moe4.vllm._mailbox import Mailbox, Token
from moe4.vllm._support import AUDIT_KEY, RATE_KEY, logger, settings_in
from moe4.vllm._weights import each_array

_DEFAULT_RATE = 2  # tokens a second, on each rank
_MAX_CASES = 8  # a fault tends to repeat, and a case holds whole experts
_LOG_SECONDS = 10
# A graph cannot skip a kernel, so it offers tokens from only one layer in so many.
_GRAPH_STRIDE = 16


def asked_for(settings: Any) -> "Audit | None":
    """By vLLM's --additional-config."""
    ours = settings_in(settings)
    if not ours.keys() & {AUDIT_KEY, RATE_KEY}:
        return None
    folder, rate = ours.get(AUDIT_KEY), ours.get(RATE_KEY, _DEFAULT_RATE)
    if not (folder and isinstance(folder, str)):
        raise ArgumentError(f"{AUDIT_KEY} is {folder!r}, but must name the folder for its cases")
    if type(rate) not in (int, float) or not 0 < rate < math.inf:
        raise ArgumentError(f"{RATE_KEY} is {rate!r}, but must be a positive number")
    return _audit_of(Path(folder).absolute(), rate)


def _on_host(tensor: Tensor) -> Any:
    """As NumPy's, since PyTorch would start a pool of threads beside the engine's."""
    holder = {torch.bfloat16: torch.int16, torch.float8_e4m3fn: torch.uint8}
    array = tensor.view(holder.get(tensor.dtype, tensor.dtype)).to("cpu", copy=True).numpy()
    return array.view(np.uint16) if array.dtype == np.int16 else array


class Probe:
    """One layer's part in the audit. Its weights stay in host memory, as they were loaded."""

    def __init__(self, audit: "Audit", name: str, layer: Layer, options: dict[str, Any]) -> None:
        self.name = name
        self.options: dict[str, Any] = options | {"first_expert": 0}
        profile: Any = layer.device.profile
        self.oracle = Device("cpu", profile=profile, threads=1)
        self._audit, self._layer = audit, layer
        self._mailbox = Mailbox(layer.hidden, pinned=layer.device.is_gpu)
        self._lock = threading.Lock()
        self._banks: list[Any] = []
        self._router: Router | None = None
        self._shared: SharedExpert | None = None
        self._turn = len(audit.probes)

    def set_weights(
        self, banks: Any, router: Router | None = None, shared: SharedExpert | None = None
    ) -> None:
        family_for(banks, self.options, shared)  # raises now, and not at the first difference
        copies = each_array(banks, _on_host)
        if shared:
            parts = (shared.gate, shared.up, shared.down, shared.logit)
            gate, up, down, logit = each_array(parts, lambda tensor: _on_host(tensor[None]))
            shared = replace(shared, gate=gate, up=up, down=down, logit=logit)
        with self._lock:
            if self._layer.device.is_gpu:
                torch.cuda.synchronize()
            self._banks, self._router, self._shared = copies, router, shared
            self._mailbox.request()  # which drops a token that the old weights computed

    def offer(self, x: Tensor, ids: Tensor | None, weights: Tensor | None, y: Tensor) -> None:
        """A block gives no routes: the oracle chooses them itself."""
        is_wanted = self._mailbox.is_waiting
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            self._turn += 1  # each graph takes other layers
            is_wanted = self._turn % min(_GRAPH_STRIDE, len(self._audit.probes)) == 0
        if is_wanted and len(x):
            if ids is None or weights is None:
                ids = weights = x.view(torch.int32)[:, :1]  # fills their place at no cost
            self._mailbox.deliver(x, ids, weights, y)

    def take(self) -> tuple[Token, list[Any], list[int], SharedExpert | None] | None:
        """A token, its experts alone as banks, their ids in the model, and the shared expert."""
        with self._lock:
            if not self._banks or self._mailbox.is_waiting:
                return None
            token, banks = self._mailbox.read(), self._banks
            router, shared = self._router, self._shared
            self._mailbox.request()
        if (token.x & 0x7F80 == 0x7F80).any():
            return None  # an infinity or NaN makes all of y NaN, so agreeing would show nothing
        if router:
            any_expert = each_array(banks, lambda array: array[:1])
            with Layer(*any_expert, router=router, device=self.oracle, **self.options) as oracle:
                chosen, weights = oracle.route(token.x)
            token = token._replace(ids=chosen, weights=weights)
        held = self._layer.expert_ids
        routes = token.ids[0].tolist()
        if not (experts := sorted({route for route in routes if route in held})):
            if not (token.y & 0x7FFF).any():
                return None  # padding, or a token of other ranks
            experts = [held.start]
        ids = [[experts.index(route) if route in held else -1 for route in routes]]
        local = [expert - held.start for expert in experts]
        banks = each_array(banks, lambda array: array.take(local, 0))
        return token._replace(ids=np.array(ids, np.int32)), banks, experts, shared


class Audit:
    def __init__(self, folder: Path, rate: float) -> None:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise FileAccessError(f"{AUDIT_KEY}: {folder}: {error.strerror}") from None
        self.probes: list[weakref.ref[Probe]] = []
        self.checked = self.differing = 0
        self._folder, self._pause = folder, 1 / rate
        self._next = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="moe4-audit", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def probe(self, name: str, layer: Layer, options: dict[str, Any]) -> Probe:
        probe = Probe(self, name, layer, options)
        self.probes.append(weakref.ref(probe))
        return probe

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        logged, due = 0, 0.0
        try:
            while not self._stopping.wait(self._pause):
                self.check_next()
                if self.checked > logged and time.monotonic() >= due:
                    logged, due = self.checked, time.monotonic() + _LOG_SECONDS
                    log = logger.error if self.differing else logger.info
                    log("moe4 audit: %d tokens recomputed, %d differ.", logged, self.differing)
        except Exception:
            logger.exception("moe4 audit: it has stopped, and checks no more tokens.")

    def check_next(self) -> None:
        """The layers take turns."""
        for _ in range(len(self.probes)):
            self._next = (self._next + 1) % len(self.probes)
            if (probe := self.probes[self._next]()) and (taken := probe.take()):
                return self._check(probe, *taken)

    def _check(
        self,
        probe: Probe,
        token: Token,
        banks: list[Any],
        experts: list[int],
        shared: SharedExpert | None,
    ) -> None:
        with Layer(*banks, shared=shared, device=probe.oracle, **probe.options) as oracle:
            y = oracle.block(token.x, token.ids, token.weights)
        channels = np.flatnonzero(y != token.y)
        if len(channels) and self.differing < _MAX_CASES:
            try:
                origin = {"module": probe.name, "experts": str(experts)}
                case = save_case(self._folder, token, y, banks, shared, probe.options, origin)
                advice = (
                    f"In {case}, run `moe4 diff served.safetensors oracle.safetensors` and `moe4 "
                    "explain checkpoint --layer 0 --input input.safetensors --token 0 --channel "
                    f"{channels[0]} --profile {probe.oracle.profile} --variant {oracle.variant}`."
                )
            except OSError as error:
                advice = f"The case could not be saved: {error}"
            message = "moe4 audit: %s differs from the oracle in %d channels of a token. %s"
            logger.error(message, probe.name, len(channels), advice)
        self.differing += bool(len(channels))
        self.checked += 1


_audit_of = functools.cache(Audit)
