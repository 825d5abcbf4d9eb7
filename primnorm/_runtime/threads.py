"""The one launcher: runs a phase on one thread or many, whatever the process around it does."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

import numba
import numpy as np
from numba import prange

from primnorm._runtime import cpu
from primnorm._runtime.jit import Compiled, compiler_lock, jit
from primnorm._runtime.native import get_team_size, invoke, set_team_size, store_word, words
from primnorm._runtime.program import BOARD_PITCH, run_share

MAX_THREADS = 4096

Launch = Callable[[int, int, int], int]  # of the arrays' id, a phase, and the number of shares

# True within a task of another scheduler, which already keeps every core busy.
serial = contextvars.ContextVar("serial", default=False)

# Idle OpenMP threads spin for milliseconds by default, and so do OpenBLAS's: between matmuls the
# two pools starve each other. This many spins still bridge back-to-back calls.
_SPIN_COUNT = "2000"

# Where another library started OpenMP first, the spin count is not ours to set. A launch that is
# far slower than the job's best shows the starving, and launches then stay serial for a while.
_STALL_FACTOR, _STALL_SECONDS = 4, 1e-3
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2e-3, 2.0

# Threads that had nothing to do for this long are asleep. Waking them, perhaps on cores that
# another library still spins on, takes so long that only a large job repays it.
_ASLEEP_SECONDS, _WORTH_WAKING = 200e-6, 4 << 20  # bytes moved

_ASSUMED_BYTES_PER_SECOND = 1e9  # for a job that has not been timed yet


def _run_team(worker: int, arrays: int, phase: int, shares: int, team: int, board: int) -> int:
    """A share's result goes beside its count on the board."""
    previous = get_team_size()
    set_team_size(team)
    for share in range(shares):
        store_word(board + BOARD_PITCH * share, 0)
    for share in prange(shares):
        result = invoke(worker, (arrays, phase, numba.intp(share), shares, board))
        store_word(board + BOARD_PITCH * numba.intp(share) + 8, result)
    set_team_size(previous)
    total = 0
    for share in range(shares):
        total += words(board + BOARD_PITCH * share)[1]
    return total


@functools.cache
def worker() -> Compiled:
    """`run_share`, compiled."""
    return jit("run_share", lambda: run_share, 5, nogil=True, no_rewrites=True)


def default_threads() -> int:
    caps = (os.environ.get(name, "") for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"))
    numbers = (cap.partition(",")[0].strip() for cap in caps)
    return min([cpu.usable_cores(), *(int(n) for n in numbers if n.isdecimal() and int(n))])


@contextlib.contextmanager
def _undisturbed_process() -> Iterator[None]:
    """Give a starting threading layer our spin count, and undo what it does to the process."""
    ours = not {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    start_method = multiprocessing.get_start_method(allow_none=True)
    if ours:
        os.environ["GOMP_SPINCOUNT"] = _SPIN_COUNT
    try:
        yield
    finally:
        if ours:
            del os.environ["GOMP_SPINCOUNT"]
        multiprocessing.set_start_method(start_method, force=True)


class Job:
    """Phases to run one after the other, each with the most threads that it has work for."""

    __slots__ = "_phases", "_run_share", "best", "moved", "threads"

    def __init__(self, phases: Sequence[tuple[int, int]], moved: int) -> None:
        self._phases = phases
        self._run_share: Any = worker().call if phases else None
        self.threads = max((most for _, most in phases), default=1)
        self.moved, self.best = moved, moved / _ASSUMED_BYTES_PER_SECOND

    def run(self, arrays: tuple[Any, ...], launch: Launch | None = None, team: int = 1) -> int:
        total = 0
        for phase, most in self._phases:
            if launch is None or most == 1:
                total += self._run_share(id(arrays), phase, 0, 1, 0)
            else:
                total += launch(id(arrays), phase, most if most < team else team)
            if total < 0:
                break
        return total


class Launcher:
    """Runs large jobs in parallel, one at a time. A caller that finds it busy runs serially."""

    def __init__(self) -> None:
        self.threads = default_threads()
        self._reset(cpu.is_forked())

    def _reset(self, forked: bool) -> None:
        self.layer = "not started"
        self._forked = forked
        self._serial_until = float("inf") if forked else 0.0
        self._pause, self._last_end = _SHORTEST_PAUSE, 0.0
        self._busy = threading.Lock()
        self._launch: Launch | None = None

    def set_threads(self, threads: int) -> None:
        """Also lets a forked child, which is serial by default, use threads."""
        self.threads, self._serial_until = threads, 0.0

    def shares(self, most: int) -> int:
        """The threads that a phase with work for `most` would use now."""
        is_serial = serial.get() or self._serial_until > perf_counter()
        return 1 if is_serial else min(most, self.threads)

    def run(self, arrays: tuple[Any, ...], job: Job) -> int:
        """Returns the sum of the kernels' tallies, or the first failure."""
        if self.threads == 1:
            return job.run(arrays)
        start, busy = perf_counter(), self._busy
        if (
            start < self._serial_until
            or (job.moved < _WORTH_WAKING and start > self._last_end + _ASLEEP_SECONDS)
            or serial.get()
            or not busy.acquire(False)
        ):
            result = job.run(arrays)
            self._last_end = perf_counter()
            return result
        try:
            if (launch := self._launch) is None:
                launch, start = self._start(), perf_counter()
            result = job.run(arrays, launch, self.threads)
        finally:
            busy.release()
        self._last_end = end = perf_counter()
        if end - start > _STALL_FACTOR * job.best + _STALL_SECONDS:
            self._serial_until = end + self._pause
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
            job.best *= 1.25  # so that a job that has become slower for good is believed
        elif self._pause > _SHORTEST_PAUSE:
            self._pause *= 0.9
        if end - start < job.best and result >= 0:
            job.best = end - start
        return result

    def _start(self) -> Launch:
        # GNU OpenMP kills or hangs a forked child, and `workqueue` aborts when the user's own
        # `prange` runs at the same time. Python threads stand in for both.
        self.layer = "thread pool"
        with compiler_lock:  # no fork in the middle
            if not self._forked:
                with _undisturbed_process(), contextlib.suppress(ValueError):  # no layer loads
                    numba.get_num_threads()
                    if numba.threading_layer() != "workqueue":
                        self.layer = numba.threading_layer()
            self._launch = _pool_launch() if self.layer == "thread pool" else self._team_launch()
        return self._launch

    def _team_launch(self) -> Launch:
        run_team = jit("run_team", lambda: _run_team, 6, parallel=True).call
        self._board = np.zeros(MAX_THREADS * BOARD_PITCH, np.uint8)
        board, address = self._board.ctypes.data, worker().address
        most = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]

        def launch(arrays: int, phase: int, shares: int) -> Any:
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            team = self.threads if self.threads < most else most
            return run_team(address, arrays, phase, shares, team, board)

        return launch


def _pool_launch() -> Launch:
    pool, run = ThreadPoolExecutor(cpu.installed_cores(), "primnorm"), worker().call

    def launch(arrays: int, phase: int, shares: int) -> int:
        others, mine, counts = [], [0], np.zeros(shares * BOARD_PITCH, np.uint8)
        board = counts.ctypes.data
        try:
            for share in range(1, shares):
                try:
                    others.append(pool.submit(run, arrays, phase, share, shares, board))
                except RuntimeError:  # the interpreter is shutting down
                    mine.append(share)
            total = sum(run(arrays, phase, share, shares, board) for share in mine)
            return int(total + sum(other.result() for other in others))
        finally:
            wait(others)  # even on Ctrl-C: the threads use the caller's arrays

    return launch


launcher = Launcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: launcher._reset(forked=True))
