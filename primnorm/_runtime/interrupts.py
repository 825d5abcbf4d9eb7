"""Keeps Ctrl-C, and any other signal handler's exception, out of Numba.

Numba fills its tables lazily, and one that is left half full breaks every later compile.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from numba.core.compiler_lock import global_compiler_lock

from primnorm._runtime import os_threads

T = TypeVar("T")

THREAD_NAME = "primnorm"
_COMPILER_STACK = 8 << 20  # bytes


def is_own_thread() -> bool:
    return threading.current_thread().name == THREAD_NAME


def uninterrupted(function: Callable[[], T]) -> T:
    """Call on a thread of our own. An interrupt ends the wait, and the function still finishes."""
    # That thread would wait for ever for a lock that we hold, or for an interpreter that has ended.
    would_hang = global_compiler_lock.is_locked() or sys.is_finalizing()
    if would_hang or is_own_thread() or os_threads.has_greenlets():
        return function()
    results: list[T] = []
    errors: list[BaseException] = []
    is_running = threading.Lock()
    is_running.acquire()

    def run() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)
        finally:
            is_running.release()

    has_started = False
    # It raises if no thread can start.
    with contextlib.suppress(RuntimeError), os_threads.stacks_of_at_least(_COMPILER_STACK):
        threading.Thread(target=run, name=THREAD_NAME, daemon=False).start()
        has_started = True
    if not has_started:
        return function()
    is_running.acquire()
    if errors:
        raise errors.pop()
    return results[0]
