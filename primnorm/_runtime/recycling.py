"""Memory for results. A large one reuses that of an earlier result, which spares its page faults.

A result's base is a *lease*: a view of a *block* of memory. Every view, buffer and tensor of the
result keeps the lease alive, so the block is idle exactly when the lease has died. No code runs at
that moment, so the pool remembers no more bytes than it may keep idle, in use or not.
"""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from primnorm._runtime import cpu

SMALLEST_RECYCLED = 256 << 10  # bytes; `malloc` itself reuses what is smaller
_MOST_BLOCKS = 64  # which a search goes through
_MOST_WASTE = 4  # a result that lives long holds on to at most so many times its own size
_LARGEST_ROUNDED = 32 << 20

_BYTE = np.dtype(np.uint8)


class _Block(np.ndarray):  # type: ignore[type-arg]
    """Of a type of its own, or NumPy would make it the base of the lease's views."""


# By block, the most recently lent last. Single operations on a dict need no lock.
_pool: dict[int, tuple[_Block, weakref.ref[Any]]] = {}


@functools.cache
def keep_bytes() -> int:
    setting = os.environ.get("PRIMNORM_KEEP_BYTES", "").strip()
    if setting and not setting.isdecimal():
        raise ValueError(f"PRIMNORM_KEEP_BYTES is {setting!r}; it must be a number of bytes")
    return int(setting) if setting else cpu.usable_memory() // 8


def take_memory(size: int) -> NDArray[np.uint8]:
    """At least so many bytes."""
    if size < SMALLEST_RECYCLED or size > keep_bytes():
        return np.empty(size, _BYTE)
    block = _idle_block(size)
    if block is None:
        # Results of nearby sizes can then share it. Pages that are never touched cost nothing.
        rounded = 1 << (size - 1).bit_length() if size < _LARGEST_ROUNDED else size
        _make_room(capacity := min(rounded, keep_bytes()))
        block = _Block(capacity, _BYTE)
    lease: NDArray[np.uint8] = np.ndarray(size, _BYTE, block)
    _pool[id(block)] = block, weakref.ref(lease)
    return lease


def _idle_block(size: int) -> _Block | None:
    """The most recently used, which is the likeliest to be in cache."""
    for key, entry in reversed(_pool.copy().items()):
        if entry[1]() is None and size <= len(entry[0]) <= _MOST_WASTE * size:
            taken = _pool.pop(key, None)
            if taken is entry:
                return entry[0]
    return None  # an entry that another thread had just renewed is forgotten, which is safe


def _make_room(size: int) -> None:
    """Forget the oldest blocks. One that is in use is then freed when its result dies."""
    entries = _pool.copy()
    total = size + sum(len(block) for block, _ in entries.values())
    for key, (block, _) in entries.items():
        if total <= keep_bytes() and len(_pool) < _MOST_BLOCKS:
            break
        _pool.pop(key, None)
        total -= len(block)


def idle_bytes() -> int:
    return sum(len(block) for block, lease in _pool.copy().values() if lease() is None)


def forget_all() -> None:
    _pool.clear()
