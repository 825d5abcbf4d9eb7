"""The bound on the memory that all operations' programs take."""

from __future__ import annotations

import os
import threading
import weakref

from primnorm._call.linking import Program
from primnorm._call.operation import Operation
from primnorm._plan import tuning


class ProgramCache:
    """Bounds the bytes of all operations' programs, by dropping those used least recently."""

    def __init__(self) -> None:
        self._operations: weakref.WeakKeyDictionary[Operation, None] = weakref.WeakKeyDictionary()
        self._added_bytes = 0  # at least those of the programs that there are
        self._renew_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def _live_operations(self) -> list[Operation]:
        """From a snapshot: a finalizer or a signal handler may add one at any moment."""
        return [each for reference in self._operations.keyrefs() if (each := reference())]

    def programs(self) -> list[Program]:
        return [program for operation in self._live_operations() for program in operation.programs]

    def add(self, operation: Operation, program: Program) -> None:
        with self._lock:
            if self._added_bytes + program.total_bytes > tuning.PROGRAM_CACHE_BYTES:
                self.shrink_to(tuning.PROGRAM_CACHE_BYTES * 3 // 4)
            operation.programs = program, *operation.programs
            self._operations[operation] = None
            self._added_bytes += program.total_bytes

    def shrink_to(self, size: int) -> None:
        with self._lock:
            kept, self._added_bytes = set(), 0
            for program in sorted(self.programs(), key=lambda program: -program.last_used):
                if self._added_bytes + program.total_bytes > size:
                    break
                kept.add(id(program))
                self._added_bytes += program.total_bytes
            for operation in self._live_operations():
                operation.programs = tuple(each for each in operation.programs if id(each) in kept)


program_cache = ProgramCache()
