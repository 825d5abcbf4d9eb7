"""A process of one's own for each library, suspended whenever it is not being asked.

Libraries that share a process share an OpenMP runtime, and their idle threads spin against
whichever one is being timed.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar
from unittest import mock

from bench import timing
from bench.race import contenders
from bench.race.job import Job
from bench.race.onednn import Array
from bench.race.workload import Workload

T = TypeVar("T")


class WorkerError(RuntimeError):
    """A call in a worker raised, or ended the process."""


class Outcome(NamedTuple):
    """What a job's first run gave."""

    sample: Array | None
    impl: str


class Worker:
    """A fresh interpreter that holds one job at a time. Use it in a `with` statement."""

    def __init__(self, contender: str = "primnorm") -> None:
        self.contender = contender
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Call an importable function there. NotImplementedError passes through."""
        self._signal(signal.SIGCONT)
        try:
            self._pipe.send((function, args))
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            message = f"the process ended with code {self._process.exitcode}"
            self._start()  # so that one crash does not cost the remaining workloads
            raise WorkerError(message) from None
        self._signal(signal.SIGSTOP)
        if isinstance(answer, Exception):
            raise answer
        result: T = answer
        return result

    def load(self, make_job: Callable[..., Job], *args: object) -> Outcome:
        """Replace the job with `make_job(*args)`, and run it once."""
        return self.call(_load, make_job, *args)

    def enter(self, line: str) -> Outcome:
        """Load this contender's way of doing a workload."""
        return self.load(contenders.prepare, self.contender, Workload(line))

    def turn(self, gap: float = 0.0) -> float:
        """Time the job for one turn: seconds per call. `gap` is the pause between calls."""
        return self.call(_turn, gap)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        # conda-forge's oneDNN needs its own libstdc++, and NumPy would load the system's first.
        runtime = Path(os.environ.get("ONEDNN_LIB", "")).parent / "libstdc++.so.6"
        preload = self.contender == "onednn" and runtime.exists()
        with mock.patch.dict(os.environ, {"LD_PRELOAD": str(runtime)} if preload else {}):
            self._process.start()
        theirs.close()

    def _signal(self, number: int) -> None:
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, number)


@contextmanager
def field(names: Iterable[str]) -> Iterator[dict[str, Worker]]:
    """A worker for each named contender."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(Worker(name)) for name in names}


# The rest runs in the worker's process.

_held: list[Job] = []


def _serve(pipe: Connection) -> None:
    while True:
        function, args = pipe.recv()
        answer: Any
        try:
            answer = function(*args)
        except NotImplementedError as error:
            answer = NotImplementedError(str(error))
        except Exception as error:  # not every library's errors can be pickled
            answer = WorkerError(f"{type(error).__name__}: {error}")
            answer.add_note(traceback.format_exc())
        pipe.send(answer)


def _load(make_job: Callable[..., Job], *args: object) -> Outcome:
    _held.clear()  # free the last job's arrays first
    job = make_job(*args)
    _held.append(job)
    return Outcome(job.sample(), job.impl)


def _turn(gap: float) -> float:
    return timing.time_turn(_held[0].run, gap)
