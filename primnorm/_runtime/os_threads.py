"""Threads of the operating system, whatever the host has done to `threading`.

gevent and eventlet turn its threads into greenlets, on which a worker would never yield. And the
stack size that a host has chosen may be too small for LLVM.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

_WORKER_STACK = 1 << 20  # bytes


def _unpatched_thread_module() -> Any:
    """A new instance of the built-in module, which nobody has had a chance to patch."""
    spec = importlib.machinery.BuiltinImporter.find_spec("_thread")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_thread = _unpatched_thread_module()
_stack_size_lock = _thread.RLock()  # the size is a setting of the whole interpreter
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stack_size_lock._at_fork_reinit)


def has_greenlets() -> bool:
    """Whether `threading` makes greenlets, which all run on their creator's thread."""
    return bool(threading.get_ident() != _thread.get_ident())


@contextlib.contextmanager
def stacks_of_at_least(size: int) -> Iterator[None]:
    """For the threads that start within."""
    with _stack_size_lock:
        before = _thread.stack_size(size)
        try:
            _thread.stack_size(max(size, before))
            yield
        finally:
            _thread.stack_size(before)


def start(function: Callable[..., Any], *arguments: Any) -> bool:
    """Start a thread that does not keep the process alive. False if none can start."""
    if sys.is_finalizing():
        return False
    try:
        with stacks_of_at_least(_WORKER_STACK):
            _thread.start_new_thread(function, arguments)
    except (RuntimeError, MemoryError):
        return False
    return True


def can_start(count: int) -> bool:
    """Whether so many more threads can exist at once."""
    gate, ends = _held_lock(), list[Any]()

    def probe(end: Any) -> None:
        with gate:
            end.release()

    while len(ends) < count and start(probe, end := _held_lock()):
        ends.append(end)
    gate.release()
    for end in ends:
        end.acquire()
    return len(ends) == count


def sleep(seconds: float) -> None:
    """`time.sleep` may have been patched too."""
    _held_lock().acquire(timeout=seconds)


def _held_lock() -> Any:
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock
