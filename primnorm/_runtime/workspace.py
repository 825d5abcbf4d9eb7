"""Working memory, which each thread keeps from call to call: new pages would have to fault in.

A *slot* holds the address of an idle block, or 0. A block starts with its size.
"""

from __future__ import annotations

from primnorm._runtime.native import exchange, free, load_atomically, malloc, thread_identity, words

MOST_KEPT = 16 << 20  # bytes in one slot
SLOT_PITCH = 64  # bytes, so that no two share a cache line
CALLER_SLOTS = 31  # which calling threads share by their identity. Those of workers follow
_HEADER = 8


def callers_slot(slots: int) -> int:
    return slots + thread_identity() % CALLER_SLOTS * SLOT_PITCH  # type: ignore[no-any-return]


def workers_slot(slots: int, share: int) -> int:
    return slots + (CALLER_SLOTS + share) * SLOT_PITCH


def take(slot: int, size: int) -> int:
    """The address of at least so many bytes; or 0."""
    block = exchange(slot, 0)
    if not block or words(block)[0] < size:
        free(block)
        block = malloc(size + _HEADER)
        if not block:
            return 0
        words(block)[0] = size
    return block + _HEADER  # type: ignore[no-any-return]


def give_back(slot: int, memory: int) -> None:
    block = memory - _HEADER
    free(block if words(block)[0] > MOST_KEPT else exchange(slot, block))


def free_idle(slots: int, count: int) -> None:
    for number in range(count):
        if load_atomically(slots + number * SLOT_PITCH):
            free(exchange(slots + number * SLOT_PITCH, 0))
