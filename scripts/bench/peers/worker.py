"""A process for each contender and shape, so that a fault on the GPU stops no other.

They import and compile side by side, and are then timed in turn.
"""

import contextlib
import gc
import multiprocessing
import os
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Semaphore
from typing import Any

import torch

from .contenders import Contender
from .work import Batches, Shape, Work

RESULT_SECONDS = 40
LARGE_D_BYTES = 400e6


class Stopped(Exception):
    pass


def room_for_large_batches() -> Semaphore:
    """All workers rehearse at once, and the GPU's memory holds only a few of these."""
    return multiprocessing.get_context("fork").Semaphore(3)


def _rehearse(kind: type[Contender], work: Work, token_counts: list[int], room: Semaphore) -> None:
    contender = kind(work)
    contender.compile(token_counts)
    for tokens in token_counts:
        is_large = 2 * tokens * work.shape.top_k * work.shape.hidden > LARGE_D_BYTES
        with room if is_large else contextlib.nullcontext():
            contender.measure(Batches(work, tokens))
            torch.cuda.empty_cache()


def _serve(
    pipe: Connection,
    kind: type[Contender],
    shape: Shape,
    token_counts: list[int],
    device: str,
    room: Semaphore,
) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    kind.load()
    torch.zeros(1, device=device)
    if kind.compiles:
        with contextlib.suppress(Exception):  # its turn meets the error again, after what works
            _rehearse(kind, Work(shape, device, copies=1), token_counts, room)
        gc.collect()
        torch.cuda.empty_cache()
    pipe.send("ready")
    pipe.recv()
    work = Work(shape, device)
    contender = kind(work)
    pipe.send(contender.version)
    for tokens in token_counts:
        batches = Batches(work, tokens)
        times = contender.measure(batches)
        pipe.send((tokens, times, batches.sample(batches.y).view(torch.int16).numpy()))


def _main(inherited: Connection, pipe: Connection, *arguments: Any) -> None:
    inherited.close()  # so that it ends when its parent does
    try:
        _serve(pipe, *arguments)
    except Exception as error:
        if not isinstance(error, ModuleNotFoundError):
            traceback.print_exc(limit=-4)
        pipe.send(Stopped(f"{type(error).__name__}: {error}".strip()))
    os._exit(0)  # the libraries' own shutdown takes seconds


class Worker:
    """It forks, so it must be made before this process opens the GPU."""

    def __init__(
        self,
        kind: type[Contender],
        shape: Shape,
        token_counts: list[int],
        device: str,
        room: Semaphore,
    ) -> None:
        self.kind, self._count = kind, len(token_counts)
        self._failure: Stopped | None = None
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        arguments = (self._pipe, theirs, kind, shape, token_counts, device, room)
        self._process = context.Process(target=_main, args=arguments)
        self._process.start()
        theirs.close()

    def _receive(self, seconds: float) -> Any:
        try:
            if not self._pipe.poll(max(seconds, 0)):
                raise Stopped("the time limit")
            message = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join()
            raise Stopped(f"the end of its process, with {self._process.exitcode}") from None
        if isinstance(message, Stopped):
            raise message
        return message

    def wait_until_ready(self, deadline: float) -> None:
        try:
            self._receive(deadline - time.monotonic())
        except Stopped as failure:
            self._failure = failure
            self.end()

    def begin_turn(self) -> str:
        """The contender's version."""
        if self._failure:
            raise self._failure
        self._pipe.send("go")
        return str(self._receive(RESULT_SECONDS))

    def results(self) -> Iterator[tuple[int, dict[str, float], torch.Tensor]]:
        """The tokens, the times, and a sample of y."""
        for _ in range(self._count):
            tokens, times, bits = self._receive(RESULT_SECONDS)
            yield tokens, times, torch.from_numpy(bits).view(torch.bfloat16)

    def end(self) -> None:
        self._process.kill()
        self._process.join()
