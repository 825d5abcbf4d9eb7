"""How many threads a call may use, whose threads they are, and how they start."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

from primnorm._runtime import cpu, numba_layer, openmp, os_threads, threadpools, workers
from primnorm._runtime.interrupts import is_own_thread, uninterrupted
from primnorm._runtime.jit import Compiled, compiler_lock, jit, runtime_code
from primnorm._runtime.native import permanent_records

MAX_THREADS = 4096
NOT_STARTED, PYTHON_THREADS, OPENMP_THREADS = "not started", "python", "omp"

# True within a task of another scheduler, which already keeps every core busy, and counts memory.
serial = contextvars.ContextVar("serial", default=False)

# From `Launcher.lend`, within a call from a host that has threads of its own.
lent_team = contextvars.ContextVar[Any]("lent_team", default=None)


def default_threads() -> int:
    caps = (os.environ.get(name, "") for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"))
    numbers = (cap.partition(",")[0].strip() for cap in caps)
    return min([cpu.usable_cores(), *(int(n) for n in numbers if n.isdecimal() and int(n))])


def threading_choice() -> str:
    choice = os.environ.get("PRIMNORM_THREADING", "").strip().lower() or "numba"
    if choice not in ("numba", PYTHON_THREADS):
        raise ValueError(f"PRIMNORM_THREADING is {choice!r}; it must be numba or python")
    return choice


class Launcher:
    """Owns the workers. They start when a call first has work for them."""

    def __init__(self) -> None:
        self._team = permanent_records(workers.Team, 1)
        self._seats = permanent_records(workers.Seat, MAX_THREADS, workers.SEAT_BYTES)
        self.address: int = self._team.ctypes.data
        self._team.seats = self._seats.ctypes.data
        self._reset(cpu.is_forked())

    def _reset(self, is_forked: bool) -> None:
        self.layer, self.is_forked = NOT_STARTED, is_forked
        self._seats[: self._size] = 0
        self._team.members = 1
        self.set_threads(1 if is_forked else default_threads())  # a child is one of many

    @property
    def _size(self) -> int:
        return int(self._team.members[0])

    @property
    def threads(self) -> int:
        """The most that a call uses."""
        return int(self._team.allowed[0])

    def set_threads(self, threads: int) -> None:
        self._team.allowed = min(max(threads, 1), MAX_THREADS)

    def shares(self, most: int) -> int:
        """The threads that a phase with work for `most` would use now."""
        return 1 if serial.get() else min(most, self.threads)

    @property
    def shares_by_workers(self) -> int:
        return int(self._seats.shares_done.sum())

    @contextlib.contextmanager
    def waiting_for_all(self) -> Iterator[None]:
        """For tests: have every worker do its own share, however late it comes."""
        before, self._team.waits_for_all = self._team.waits_for_all.item(), 1
        try:
            yield
        finally:
            self._team.waits_for_all = before

    def lend(self, threads: int, runtime: ctypes.CDLL | None) -> Any:
        """A value for `lent_team`: at most so many threads, of this OpenMP `runtime` if any."""
        functions = [0, 0, 0]
        if runtime is not None:
            own = runtime.GOMP_parallel, runtime.omp_get_thread_num
            functions = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in own]
            functions.append(
                runtime_code(workers.work_on_lent_thread).address("work_on_lent_thread")
            )
        return np.array(workers.LentTeam(threads, *functions), np.int64)

    def grow(self, size: int) -> None:
        """Start workers until the team has this size; or if they cannot start, allow no more."""
        uninterrupted(functools.partial(self._grow, size))

    def _grow(self, size: int) -> None:
        with compiler_lock:  # one thread at a time, and no fork in the middle
            self._team.longest_poll = 0 if openmp.forbids_polling() else workers.LONGEST_POLL
            while self._size < size and os_threads.can_start(1):
                count = min(size - self._size, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
                started = self._may_use_openmp(count) and self._start_numba_threads(count)
                if not (started := started or self._start_python_thread()):
                    break
                self._team.members += started
            if self._size < size:
                self.set_threads(self._size)
            if not self.is_forked:
                numba_layer.survive_forks()

    def _may_use_openmp(self, count: int) -> bool:
        if threading_choice() == PYTHON_THREADS or self.layer == PYTHON_THREADS or self.is_forked:
            return False
        # GNU's runtime ends the process if a thread cannot start.
        if cpu.has_address_space_limit() or not os_threads.can_start(count):
            return False
        # Starting it resets the OpenMP count of the thread that does so: that must be our own.
        return self.layer == OPENMP_THREADS or (
            is_own_thread() and not openmp.has_another_user() and numba_layer.start_openmp()
        )

    def _server(self, count: int) -> Compiled:
        """`serve`, with the locks that the next seats sleep on."""
        for seat in self._seats[self._size : self._size + count]:
            seat.lock = seat.lock or _held_lock()
        return runtime_code(workers.serve, workers.wait_for_invitation)

    def _start_python_thread(self) -> int:
        if self.layer == NOT_STARTED:
            self.layer = PYTHON_THREADS
        serve, share = self._server(1).without_gil(workers.serve), self._size

        def work() -> None:
            cpu.unpin_this_thread()
            serve(self.address, share, 0)

        return os_threads.start(work)

    def _start_numba_threads(self, count: int) -> int:
        """A keeper thread runs a crew of workers in one `prange`. Returns how many that are.

        GNU's runtime counts a team's threads until the one that began it ends, and if there are
        more than cores it makes every team slow to wake. So once its crew is idle a keeper ends,
        and a new one waits for the next call.
        """
        server, first, seats = self._server(count), self._size, self._seats
        serve = server.without_gil(workers.serve)
        wait = server.without_gil(workers.wait_for_invitation)
        parallel = jit("serve_all", lambda: workers.serve_on_numba_threads, parallel=True)
        # In Numba's convention, it first gets the places for its result and its exception.
        serve_all = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 6)(parallel.address())
        unused = (ctypes.c_int64 * 2)()

        def keep(is_successor: bool) -> None:
            while True:
                seats.is_dismissed[first : first + count] = 0
                if is_successor:
                    wait(self.address, first)
                cpu.unpin_this_thread()
                if is_successor and (
                    cpu.has_address_space_limit() or not os_threads.can_start(count)
                ):
                    serve(self.address, first, count)  # the other seats stay empty
                else:
                    numba_layer.set_team_size(count)
                    serve_all(unused, unused, server.address("serve"), self.address, first, count)
                if os_threads.start(keep, is_successor := True):
                    return

        self.layer = OPENMP_THREADS
        return count * os_threads.start(keep, False)


def _held_lock() -> int:
    """One of CPython's plain locks, which native code can sleep on without the GIL."""
    api = ctypes.pythonapi
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", api))()
    if not lock:
        raise MemoryError("no memory for a worker's lock")
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    acquire(("PyThread_acquire_lock", api))(lock, 0)
    return int(lock)


launcher = Launcher()
threadpools.register(lambda: launcher.threads, launcher.set_threads)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: launcher._reset(is_forked=True))
