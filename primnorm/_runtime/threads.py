"""The one launcher: runs a phase on one thread or many, whatever the process around it does."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from time import perf_counter
from typing import Any

import numba
import numpy as np
from numba import prange

from primnorm._runtime import cpu
from primnorm._runtime.jit import Compiled, compiler_lock, jit
from primnorm._runtime.native import get_team_size, invoke, set_team_size, store_word, words
from primnorm._runtime.program import run_share

MAX_THREADS = 4096

# True within a task of another scheduler, which already keeps every core busy.
serial = contextvars.ContextVar("serial", default=False)

# Idle OpenMP threads spin for milliseconds by default, and so do OpenBLAS's: between matmuls the
# two pools starve each other. This many spins still bridge back-to-back calls.
_SPIN_COUNT = "1000"

# Where another library started OpenMP first, the spin count is not ours to set. A launch that is
# far slower than the phase's best shows the starving, and launches then stay serial for a while.
_STALL_FACTOR, _STALL_SECONDS = 4, 1e-3
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2e-3, 2.0


def _run_team(worker: int, arrays: int, phase: int, shares: int, team: int, results: int) -> int:
    previous = get_team_size()
    set_team_size(team)
    for share in prange(shares):
        result = invoke(worker, (arrays, phase, numba.intp(share), shares))
        store_word(results + 8 * numba.intp(share), result)
    set_team_size(previous)
    total = 0
    for share in range(shares):
        total += words(results)[share]
    return total


@functools.cache
def worker() -> Compiled:
    """`run_share`, compiled."""
    return jit("run_share", lambda: run_share, 4, nogil=True)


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


class Launcher:
    """Runs large phases in parallel, one at a time. A caller that finds it busy runs serially."""

    def __init__(self) -> None:
        self.threads = default_threads()
        self._reset(cpu.is_forked())

    def _reset(self, forked: bool) -> None:
        self.layer = "not started"
        self._forked = forked
        self._serial_until = float("inf") if forked else 0.0
        self._pause = _SHORTEST_PAUSE
        self._busy = threading.Lock()
        self._launch: Callable[[int, int, int], int] | None = None

    def set_threads(self, threads: int) -> None:
        """Also lets a forked child, which is serial by default, use threads."""
        self.threads, self._serial_until = threads, 0.0

    def shares(self, most: int) -> int:
        """The threads that a phase with work for `most` would use now."""
        is_serial = serial.get() or self._serial_until > perf_counter()
        return 1 if is_serial else min(most, self.threads)

    def run(self, arrays: tuple[Any, ...], phase: int, most: int, best: list[float]) -> int:
        """Run a phase with work for `most` threads. `best[0]` tracks its shortest time."""
        shares, busy = self.shares(most), self._busy
        if shares == 1 or not busy.acquire(blocking=False):
            return int(worker().call(id(arrays), phase, 0, 1))
        try:
            launch = self._launch or self._start()
            start = perf_counter()
            result = launch(id(arrays), phase, shares)
            end = perf_counter()
        finally:
            busy.release()
        if end - start > _STALL_FACTOR * best[0] + _STALL_SECONDS:
            self._serial_until = end + self._pause
            self._pause = min(4 * self._pause, _LONGEST_PAUSE)
            best[0] *= 1.25  # so that a phase that has become slower for good is believed
        else:
            self._pause = max(0.9 * self._pause, _SHORTEST_PAUSE)
            if result >= 0:
                best[0] = min(best[0], end - start)
        return result

    def _start(self) -> Callable[[int, int, int], int]:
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

    def _team_launch(self) -> Callable[[int, int, int], int]:
        run_team = jit("run_team", lambda: _run_team, 6, parallel=True).call
        self._results = np.zeros(MAX_THREADS, np.int64)
        results, address = self._results.ctypes.data, worker().address
        most = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]

        def launch(arrays: int, phase: int, shares: int) -> Any:
            # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
            return run_team(address, arrays, phase, shares, min(self.threads, most), results)

        return launch


def _pool_launch() -> Callable[[int, int, int], int]:
    pool, run = ThreadPoolExecutor(cpu.installed_cores(), "primnorm"), worker().call

    def launch(arrays: int, phase: int, shares: int) -> int:
        others, mine = [], [0]
        try:
            for share in range(1, shares):
                try:
                    others.append(pool.submit(run, arrays, phase, share, shares))
                except RuntimeError:  # the interpreter is shutting down
                    mine.append(share)
            total = sum(run(arrays, phase, share, shares) for share in mine)
            return int(total + sum(other.result() for other in others))
        finally:
            wait(others)  # even on Ctrl-C: the threads use the caller's arrays

    return launch


launcher = Launcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: launcher._reset(forked=True))
