"""Memory for results. A large one reuses that of an earlier result, which spares its page faults.

A result's base is a *lease*: a view of a *block* of memory. Every view, buffer and tensor of the
result keeps the lease alive, so the block is idle exactly when the lease has died. No code runs at
that moment, so the pool remembers no more bytes than it may keep idle, in use or not. A block that
the pool has forgotten is freed with its result, like any array.

The last few leases are also kept in `recent`. Native code lends one again, without coming here, if
it has the right size and nothing else refers to it.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
import sysconfig
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primnorm._runtime import cpu, os_threads
from primnorm._runtime.threads import serial

SMALLEST_RECYCLED = 256 << 10  # bytes; `malloc` itself reuses what is smaller
SWEEP_SECONDS = 4  # a block is forgotten at the second sweep after it was last lent
_MOST_BLOCKS = 64  # which a search goes through
# Without the GIL, two threads could both count the references to a lease, and then take it.
_MOST_RECENT = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 4
_LARGEST_ROOMY = 32 << 20  # bytes of a result whose block may be rounded up to a power of two
_SLACK = 1.125  # a block that is no larger than this beside its result counts as a fit

# A block may serve a much smaller result only where the pages beyond that can be handed back.
_CAN_DISCARD = sys.platform == "linux"
_MOST_WASTE = 4

_BYTE = np.dtype(np.uint8)


class _Block(np.ndarray):  # type: ignore[type-arg]
    """Of a type of its own, or NumPy would make it the base of the lease's views."""

    touched = 0  # bytes from its start that may take up memory


_Entry = tuple[_Block, weakref.ref[Any]]

# By block, the most recently lent last. Single operations on a dict need no lock, and none could be
# held here: a finalizer or a signal handler may call at any moment.
_pool: dict[int, _Entry] = {}
recent: list[NDArray[np.uint8]] = []
_sweeper: dict[str, object] = {}  # has an item while one runs


@functools.cache
def keep_bytes() -> int:
    setting = os.environ.get("PRIMNORM_KEEP_BYTES", "").strip()
    if setting and not setting.isdecimal():
        raise ValueError(f"PRIMNORM_KEEP_BYTES is {setting!r}; it must be a number of bytes")
    return int(setting) if setting else cpu.usable_memory() // 8


def take_memory(size: int) -> NDArray[np.uint8]:
    """At least so many bytes."""
    if size < SMALLEST_RECYCLED or size > keep_bytes() or serial.get():
        return np.empty(size, _BYTE)
    block = _idle_block(size)
    if block is None and recent:
        recent.clear()
        block = _idle_block(size)
    if block is None:
        # Results of nearby sizes can then share it. It is roomier where they are seen to die.
        is_roomy = _CAN_DISCARD and size < _LARGEST_ROOMY and idle_bytes()
        step = 1 << size.bit_length() - (0 if is_roomy else 4)
        _make_room(capacity := min(size + -size % step, keep_bytes()))
        block = _Block(capacity, _BYTE)
    if size > block.touched:
        block.touched = size
    lease: NDArray[np.uint8] = np.ndarray(size, _BYTE, block)
    recent.append(lease)
    if len(recent) > _MOST_RECENT:
        del recent[:1]
    _pool[id(block)] = block, weakref.ref(lease)
    if not _sweeper and _become_sweeper() and not os_threads.start(_sweep):
        _reset()  # nobody would hand the memory back
    return lease


def _idle_block(size: int) -> _Block | None:
    """The most recently used, which is the likeliest to be in cache; but first one that has held
    about this size, since a larger one would be trimmed, and its own size then fault again."""
    idle = [
        (k, e) for k, e in reversed(_pool.copy().items()) if e[1]() is None and _suits(e[0], size)
    ]
    idle.sort(key=lambda item: not size <= item[1][0].touched <= _SLACK * size)
    for key, entry in idle:
        if _pool.pop(key, None) is entry:
            return entry[0]
    return None  # an entry that another thread had just renewed is forgotten, which is safe


def _suits(block: _Block, size: int) -> bool:
    is_tight = _CAN_DISCARD or block.touched <= _SLACK * size
    return is_tight and size <= len(block) <= _MOST_WASTE * size


def _make_room(size: int) -> None:
    """Before the process grows: trim the results that it keeps, and forget the oldest blocks."""
    entries = _pool.copy()
    total = size + sum(len(block) for block, _ in entries.values())
    for key, (block, lease) in entries.items():
        if total > keep_bytes() or len(_pool) >= _MOST_BLOCKS:
            _forget(key)
            total -= len(block)
        elif (in_use := lease()) is not None:  # while we hold it, nobody can take the block
            _trim(block, len(in_use))


def _forget(key: int) -> None:
    if entry := _pool.pop(key, None):
        in_use = entry[1]()
        _trim(entry[0], 0 if in_use is None else len(in_use))  # `free` may keep the pages


def _trim(block: _Block, size: int) -> None:
    """Hand the pages beyond so many bytes back to the system."""
    if _CAN_DISCARD and block.touched > _SLACK * size:
        start, stop = block.ctypes.data + size, block.ctypes.data + len(block)
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        _c_library().madvise(
            ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED
        )
        block.touched = size


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _become_sweeper() -> bool:
    claim = object()
    return _sweeper.setdefault("claim", claim) is claim


def _sweep() -> None:
    """A thread that ends when the pool is empty, so that an idle process uses no CPU."""
    while True:
        leases = {key: entry[1] for key, entry in _pool.copy().items()}
        recent.clear()  # so that a block which is still in demand gets a new lease
        os_threads.sleep(SWEEP_SECONDS)
        for key, lease in leases.items():
            if _pool.get(key, (None, None))[1] is lease:
                _forget(key)
        if not _pool:
            _sweeper.clear()
            if not _pool or not _become_sweeper():  # a block may have come at this very moment
                return


def idle_bytes() -> int:
    recent.clear()
    return sum(len(block) for block, lease in _pool.copy().values() if lease() is None)


def forget_all() -> None:
    recent.clear()
    for key in _pool.copy():
        _forget(key)


def _reset() -> None:
    forget_all()
    _sweeper.clear()


if hasattr(os, "register_at_fork"):  # a child has no sweeper
    os.register_at_fork(after_in_child=_reset)
