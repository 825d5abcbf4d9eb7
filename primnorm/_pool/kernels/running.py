"""Long windows over two axes, for sums of integers. These are exact, so they may subtract.

A row of column sums slides down the picture: it gains the row that enters the windows, and loses
the one that leaves. A window is the difference of two prefix sums of that row, which may wrap.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

from primnorm._pool.kernels.along import RowByRow
from primnorm._pool.kernels.base import Partial
from primnorm._simd.control import State, carry, repeat
from primnorm._simd.formats import UINT64
from primnorm._simd.memory import as_number
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import every, tree
from primnorm._simd.spans import Span, span, whole
from primnorm._simd.spec import KernelSpec, Operand, Parameter, Record, RowShape
from primnorm._simd.vector import Vector, constant, where

_HEIGHT = 2  # its level
_LOADED_NEIGHBOURS = 4  # pixels of a prefix sum that come by loads; the others take shuffles


class RunningAxis(Record):
    stride: int
    taps: Parameter
    start: Parameter  # of the first window, which is negative in the padding
    extent: Parameter  # the real pixels


class PoolRunning(RowByRow):
    down: RunningAxis
    along: RunningAxis
    # Rows of scratch, with room for the padding and for a vector more at each end.
    columns: Operand
    prefixes: Operand
    zeros: Operand  # stands for a row of padding

    @property
    def _end(self) -> Any:
        """Of the last window of a row."""
        return self.along.start + (self.sizes[-1] - 1) * self.along.stride + self.along.taps

    def begin_rows(self) -> None:
        width = self.spec.row.width

        def clear(start: Vector) -> None:
            for row in (self.columns, self.prefixes, self.zeros):
                row[whole(start, width)] = constant(0, self.x.loaded)

        repeat((self.along.start & -width) - width, self._end, width, clear)

    def pool_row(self) -> None:
        down, h = self.down, self.indices[_HEIGHT]
        stop = down.start + h * down.stride + down.taps
        repeat(where(h == 0, 0, stop - down.stride), stop, 1, self._slide_onto)
        self._sum_prefixes()
        self.deliver_row(self._windows)

    def _slide_onto(self, number: Vector) -> None:
        """Channels make no difference here, so vectors are whole registers."""
        row = self.spec.row
        lanes, length = _register(row), self.along.extent * row.channels
        flat: Any = self[self.indices[:_HEIGHT]]
        flat = replace(flat, spec=KernelSpec(self.spec.kernel, RowShape(lanes, lanes)))
        entering, leaving = flat._row(number), flat._row(number - self.down.taps)

        def update(at: Span) -> None:
            target = whole(at.start, at.width)
            flat.columns[target] = flat.columns.reload(target) + at.keep(entering[at] - leaving[at])

        unrolled = length & -4 * lanes
        repeat(0, unrolled, 4 * lanes, lambda i: update(whole(i, 4 * lanes)))
        repeat(unrolled, length, lanes, lambda i: update(span(i, length, lanes)))

    def _row(self, number: Vector) -> Pointer:
        is_real = number.astype(UINT64) < self.down.extent.astype(UINT64)
        to_zeros = as_number(self.zeros.address) - as_number(self.x.address)
        return self.x + where(is_real, number * self.x.stride(_HEIGHT), to_zeros)  # type: ignore[no-any-return]

    def _sum_prefixes(self) -> None:
        """Each is that of a vector earlier, plus the columns between, summed by doubling."""
        row = self.spec.row
        width, loaded = row.width, min(row.width, _LOADED_NEIGHBOURS)
        distances = [loaded << level for level in range((width // loaded).bit_length() - 1)]

        def advance(start: Vector, before: State) -> State:
            loads = [self.columns.reload(whole(start - back, width)) for back in range(loaded)]
            sums = [tree(operator.add, loads)]
            for distance, earlier in zip(distances, before, strict=False):
                sums.append(sums[-1] + _delayed(earlier, sums[-1], distance * row.channels))
            sums[-1] += before[-1]
            self.prefixes[whole(start, width)] = sums[-1]
            return tuple(sums)

        def step(start: Vector, state: State) -> State:
            for offset in range(0, row.unrolled_width, width):
                state = advance(start + offset, state)
            return state

        carry(0, self._end, row.unrolled_width, self.identity(width) * (1 + len(distances)), step)

    def _windows(self, at: Span) -> Partial:
        along = self.along
        before = along.start + at.start * along.stride - 1
        first, last = (
            self.prefixes.reload(whole(start, at.width * along.stride))
            for start in (before, before + along.taps)
        )
        return (every(last - first, along.stride, 0, self.spec.row.channels),)


def _register(row: RowShape) -> int:
    """The lanes of one."""
    lanes = row.width * row.channels
    return lanes & -lanes


def _delayed(earlier: Vector, vector: Vector, lanes: int) -> Vector:
    return earlier.shuffle(range(vector.lanes - lanes, 2 * vector.lanes - lanes), vector)
