"""How many threads a call may use, whose threads they are, and how they start."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np

from primnorm._runtime import cpu, workers
from primnorm._runtime.executor import CLAIMS_PITCH
from primnorm._runtime.interrupts import THREAD_NAME, is_own_thread, uninterrupted
from primnorm._runtime.jit import NATIVE, Compiled, compiler_lock, jit
from primnorm._runtime.native import permanent_records

MAX_THREADS = 4096
NOT_STARTED, PYTHON_THREADS = "not started", "python"

# True within a task of another scheduler, which already keeps every core busy.
serial = contextvars.ContextVar("serial", default=False)

# From `Launcher.lend`, within a call from a host that has threads of its own.
lent_team = contextvars.ContextVar[Any]("lent_team", default=None)

_IS_MACOS = sys.platform == "darwin"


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
    """Owns the workers. They start when a call first has work for them, and never end."""

    def __init__(self) -> None:
        self.threads = default_threads()
        self._team = permanent_records(workers.Team, 1)
        self._seats = permanent_records(workers.Seat, MAX_THREADS, workers.SEAT_BYTES)
        self._counts = permanent_records(workers.Seat, MAX_THREADS + 2, CLAIMS_PITCH)
        self.address: int = self._team.ctypes.data
        self._team.seats = self._seats.ctypes.data
        self._team.tally = self._counts.ctypes.data
        self._team.shares_by_workers = self._counts[1:].ctypes.data
        self._team.claims = self._counts[2:].ctypes.data
        self._reset(cpu.is_forked())

    def _reset(self, is_forked: bool) -> None:
        self.layer, self.is_forked = NOT_STARTED, is_forked
        self._seats[: self._size] = self._counts[0] = 0, 0
        self._team.is_busy, self._team.members = 0, 1
        self._team.allowed = 1 if is_forked else self.threads

    @property
    def _size(self) -> int:
        return int(self._team.members[0])

    def set_threads(self, threads: int) -> None:
        """Also lets a forked child, which is serial by default, use threads."""
        self.threads = self._team.allowed = threads

    def shares(self, most: int) -> int:
        """The threads that a phase with work for `most` would use now."""
        return 1 if serial.get() else min(most, int(self._team.allowed[0]))

    @property
    def shares_by_workers(self) -> int:
        return int(self._counts.state[1])

    @contextlib.contextmanager
    def waiting_for_all(self) -> Iterator[None]:
        """For tests: have every worker do its own share, however late it comes."""
        before, self._team.waits_for_all = self._team.waits_for_all.item(), 1
        try:
            yield
        finally:
            self._team.waits_for_all = before

    def lend(self, threads: int, openmp: ctypes.CDLL | None) -> Any:
        """A value for `lent_team`: at most so many threads, which are OpenMP's if it is given."""
        functions = [0, 0, 0]
        if openmp is not None:
            options = NATIVE | {"no_cfunc_wrapper": False}
            work = jit("work_on_lent_thread", lambda: workers.work_on_lent_thread, 1, **options)
            own = openmp.GOMP_parallel, openmp.omp_get_thread_num
            functions = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in own]
            functions.append(work.library.get_pointer_to_function(f"cfunc.{work.symbol}"))
        return np.array(workers.LentTeam(threads, *functions), np.int64)

    def grow(self, size: int) -> None:
        """Start workers until the team has this size; or if they cannot start, allow no more."""
        uninterrupted(functools.partial(self._grow, size))

    def _grow(self, size: int) -> None:
        with compiler_lock:  # one thread at a time, and no fork in the middle
            prefers_numba = threading_choice() == "numba" and not self.is_forked
            while self._size < size and _can_start_threads(1):
                started = prefers_numba and self._start_numba_threads(size - self._size)
                if not (started := started or self._start_python_thread()):
                    break
                self._team.members += started
            if self._size < size:
                self._team.allowed = self._size

    def _server(self, count: int) -> Compiled:
        """`serve`, with the locks that the next seats sleep on."""
        for seat in self._seats[self._size : self._size + count]:
            seat.lock = seat.lock or _held_lock()
        return jit("serve", lambda: workers.serve, 2, nogil=True, no_rewrites=True)

    def _start_python_thread(self) -> int:
        if self.layer == NOT_STARTED:
            self.layer = PYTHON_THREADS
        return _start_thread(self._server(1).call, self.address, self._size)

    def _start_numba_threads(self, count: int) -> int:
        """A keeper thread enters one endless `prange`. Returns how many workers that made."""
        count = min(count, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        if self.layer == PYTHON_THREADS or not (_may_start_openmp(count) and _start_openmp()):
            return 0
        options = {"parallel": True, "nogil": True}
        serve_all = jit("serve_all", lambda: workers.serve_on_numba_threads, 4, **options).call
        arguments = self._server(count).address, self.address, self._size, count

        def keep() -> None:
            numba.set_num_threads(count)  # of this thread alone
            serve_all(*arguments)

        self.layer = "omp"
        return count * _start_thread(keep)


def _may_start_openmp(count: int) -> bool:
    """GNU's runtime ends the process if a thread cannot start, and two runtimes crash macOS."""
    if _IS_MACOS:
        import threadpoolctl

        if threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers:
            return False
    # Starting it resets the OpenMP count of the thread that does so, which must not be the user's.
    return is_own_thread() and not cpu.has_address_space_limit() and _can_start_threads(count)


def _start_openmp() -> bool:
    """Whether Numba's layer is OpenMP. Endless workers would hog another's only team."""
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        numba.get_num_threads()
    except ValueError:  # no layer loads
        return False
    finally:
        multiprocessing.set_start_method(start_method, force=True)  # which starting has fixed
    return bool(numba.threading_layer() == "omp")


def _start_thread(function: Callable[..., Any], *arguments: Any) -> bool:
    try:
        threading.Thread(target=function, args=arguments, name=THREAD_NAME, daemon=True).start()
    except (RuntimeError, MemoryError):
        return False
    return True


def _can_start_threads(count: int) -> bool:
    """Whether so many can exist at once."""
    if sys.is_finalizing():
        return False
    gate, probes = threading.Event(), list[threading.Thread]()
    with contextlib.suppress(RuntimeError, MemoryError):
        while len(probes) < count:
            (probe := threading.Thread(target=gate.wait, name=THREAD_NAME)).start()
            probes.append(probe)
    gate.set()
    for probe in probes:
        probe.join()
    return len(probes) == count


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
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: launcher._reset(is_forked=True))
