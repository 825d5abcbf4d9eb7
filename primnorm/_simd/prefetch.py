"""Prefetching: what a kernel fetches into cache while it works."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from primnorm._simd import memory
from primnorm._simd.control import State, update_if, when
from primnorm._simd.formats import INT64, UINT64
from primnorm._simd.pointer import Pointer, argument
from primnorm._simd.spans import Span
from primnorm._simd.spec import CACHE_LINE, LONGEST_PREFETCH, Operand, Record
from primnorm._simd.vector import Vector, index, maximum, minimum

Prefetcher = Callable[[Span], None]


class Lookahead(Record):
    """Memory that is needed later. A kernel goes through it in step with its own operands.

    The planner says where it lies, and for which sizes it is fetched. No fetch leaves its array.
    """

    operands: tuple[Operand, ...] = ()

    @property
    def is_on(self) -> Vector:
        return functools.reduce(operator.or_, [each.is_prefetched for each in self.operands])

    def fetch(self, at: Span, offset: Any = 0) -> None:
        """These lanes, `offset` bytes further on."""
        for each in filter(_can_prefetch, self.operands):
            with when(each.is_prefetched):
                start = _within_array(each, at.start * each.pixel + offset, reach=0)
                _fetch_lines(start, at.width * each.pixel)

    def along_row(self, rows_later: int = 0, part: int = 0, parts: int = 1) -> Prefetcher:
        """A cheaper `fetch` for a loop over this row. It may fetch one part of a later row."""
        length = self.sizes[-1]

        def along(pointer: Pointer) -> Walk:
            def offset(i: Vector) -> Any:
                size = pointer.pixel
                return i * (size // parts) if size % parts == 0 else i * size // parts

            return Walk(pointer.moved(1, rows_later) + offset(length) * part, offset)

        return prefetcher([along(pointer) for pointer in self.operands], length, parts)


class Walk(NamedTuple):
    """What a loop prefetches of an operand, in bytes."""

    start: Pointer
    offset: Callable[[Vector], Vector]  # from there, for the loop's index. It must not fall


def prefetcher(walks: Sequence[Walk], stop: Vector, parts: int = 1) -> Prefetcher:
    """For a loop from 0 to `stop`. Each turn fetches as much as its span has, or 1 in `parts`.

    Whether it is on, and that it stays within its array, is settled here and not at each turn.
    """
    if not (walks := [walk for walk in walks if _can_prefetch(walk.start)]):
        return lambda _: None

    def bounded(_: State) -> State:
        return tuple(_within_array(walk.start, 0, walk.offset(stop)) for walk in walks)

    is_on = functools.reduce(operator.or_, [walk.start.is_prefetched for walk in walks])
    starts = update_if(is_on, (index(0),) * len(walks), bounded)

    def prefetch(at: Span) -> None:
        with when(starts[0] != 0, likely=False):  # memory hides a jump, and a cache does not
            turn = memory.opaque(at.start, is_pinned=True)  # or the loop would step an address
            for walk, start in zip(walks, starts, strict=True):
                _fetch_lines(start + walk.offset(turn), at.width * walk.start.pixel // parts)

    return prefetch


def _can_prefetch(pointer: Pointer) -> bool:
    operand = pointer.operand
    return operand.prefetch_range is not None and operand.access in ("dense", "any")


def _within_array(pointer: Pointer, ahead: Any, reach: Any) -> Vector:
    """The address so far ahead; or an earlier one, from which `reach` bytes can be fetched."""
    first, room = (argument((pointer.operand.prefetch_range or 0) + word) for word in range(2))
    offset = (memory.as_number(pointer.address) + ahead - first).view(UINT64)
    return first + minimum(offset, maximum(room - reach, 0).view(UINT64)).view(INT64)  # type: ignore[no-any-return]


def _fetch_lines(start: Vector, size: int) -> None:
    for line in range(0, min(size, LONGEST_PREFETCH), CACHE_LINE):
        memory.prefetch(memory.as_address(start + line))
