"""Resizes a row of pixels with few channels, and the axis before it, if windows have few taps.

It reads the array itself, and only the rows that have a weight. For each vector of results it sums
those rows, a register at a time, and shuffles out of that what each tap of each lane takes.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from primnorm._resize.kernels.across import Start, Taps
from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import State, carry, choose, loop, update_if
from primnorm._simd.integers import permuted
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span, span, whole
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, constant, fma, minimum, where

RowLoad = Callable[[Span], Vector]


class ResizePicture(InlineKernel):
    """Its levels are (planes, rows, blocks of results). A block is one vector."""

    levels = 3

    x: Operand  # at the lowest element of a row
    length: Parameter  # from there to beyond the highest
    y: Operand  # scratch, whose rows are padded to whole vectors
    taps: int  # the most along either axis
    rows: Start
    row_taps: Taps | None  # without, each result is its one tap
    # From `WeightTable`, for each block: the range of its elements, and its first taps within that.
    starts: Operand
    ends: Operand
    places: Operand
    tap_step: Parameter  # elements from one tap to the next
    weights: Operand | None

    def run(self) -> None:
        with loop(self.sizes[0]) as plane, loop(self.sizes[1]) as row:
            _resize_row(self[plane, row])


def _resize_row(p: ResizePicture) -> None:
    """Most rows have all their taps, and those of an axis that does not shrink have one."""
    x, taps = p.x.but(access="dense") + p.rows.offset, p.row_taps
    if taps is None:
        _along_row(p, lambda at: x[at])
        return
    count, last = taps.count.scalar, taps.count.scalar - 1
    weights = [(taps.weights + minimum(last, k) * taps.pitch).scalar for k in range(p.taps)]
    is_whole = tree(operator.and_, [count == p.taps, *(weight != 0 for weight in weights)])

    def unrolled(count: int, at: Span) -> Vector:
        total = x[at] * weights[0]
        for k in range(1, count):
            total = fma((x + k * p.rows.stride)[at], weights[k], total)
        return total  # type: ignore[no-any-return]

    def others() -> None:
        single, looping = partial(unrolled, 1), partial(_sum_of_rows, p, x)
        choose(count == 1, lambda: _along_row(p, single), lambda: _along_row(p, looping), False)

    choose(is_whole, lambda: _along_row(p, partial(unrolled, p.taps)), others, likely=False)


def _sum_of_rows(p: ResizePicture, x: Pointer, at: Span) -> Vector:
    taps = p.row_taps
    assert taps is not None

    def add(tap: Vector, state: State) -> State:
        weight, row = (taps.weights + tap * taps.pitch).scalar, x + tap * p.rows.stride
        return update_if(weight != 0, state, lambda own: (fma(row[at], weight, own[0]),))

    return carry(0, taps.count.scalar, 1, (constant(taps.empty_sum, x.loaded, at.width),), add)[0]


def _along_row(p: ResizePicture, load: RowLoad) -> None:
    with loop(p.sizes[2]) as block:
        _resize_block(p, load, block)


def _resize_block(p: ResizePicture, load: RowLoad, block: Vector) -> None:
    lanes = p.spec.row.width
    at, entry = whole(block * lanes, lanes), block * p.starts.stored.size
    start, end = ((table + entry).scalar for table in (p.starts, p.ends))
    places = [p.places[at] + p.tap_step * k for k in range(p.taps)]

    def register(start: Vector) -> Vector:
        is_whole, rest = start <= p.length - lanes, span(start, p.length, lanes)
        return choose(is_whole, lambda: load(whole(start, lanes)), lambda: load(rest))  # type: ignore[no-any-return]

    def take(offset: Vector, taken: State) -> State:
        elements = register(start + offset)
        return tuple(
            where(place >= offset, permuted(elements, place), earlier)
            for place, earlier in zip(places, taken, strict=True)
        )

    first = register(start)
    taken = carry(lanes, end - start, lanes, tuple(permuted(first, n) for n in places), take)
    p.y[at] = taken[0] if p.weights is None else _weighted(p, block, taken)


def _weighted(p: ResizePicture, block: Vector, taken: State) -> Vector:
    assert p.weights is not None and p.row_taps is not None
    lanes = p.spec.row.width
    total = constant(p.row_taps.empty_sum, p.x.loaded, lanes)
    for number, elements in enumerate(taken):
        weight = p.weights[whole((block * p.taps + number) * lanes, lanes)]
        added = fma(elements, weight, total)
        total = where(weight != 0, added, total) if p.x.stored.is_float else added
    return total
