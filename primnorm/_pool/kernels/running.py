"""Long windows over two axes, for sums of integers. These are exact, so they may subtract.

A row of column sums slides down the picture: it gains the row that enters the windows, and loses
the one that leaves. A window is the difference of two prefix sums of that row, which may wrap.
"""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

from primnorm._pool.kernels.along import RowByRow
from primnorm._pool.kernels.borders import Border
from primnorm._pool.kernels.reducer import Partial
from primnorm._simd.control import State, carry, loop, repeat
from primnorm._simd.formats import UINT64
from primnorm._simd.memory import as_number
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import every, tree
from primnorm._simd.spans import Span, span, whole
from primnorm._simd.spec import KernelSpec, Operand, Parameter, Record, RowShape
from primnorm._simd.vector import Vector, constant, index, maximum, minimum, where

_HEIGHT = 2  # its level
_LOADED_NEIGHBOURS = 4  # pixels of a prefix sum that come by loads; the others take shuffles


class RunningAxis(Record):
    stride: int
    taps: Parameter
    start: Parameter  # of the first window, which is negative in the padding
    extent: Parameter  # the real pixels


class WrappedRow(Record):
    """A row that wraps around: the pixels after the `first` lie at the start of the input's."""

    shift: Parameter  # in pixels, to where the first do
    first: Parameter
    start: Parameter  # of the input's row


class PoolRunning(RowByRow):
    down: RunningAxis
    along: RunningAxis
    border: Border | None = None  # of `down`, if padding repeats rows
    wrapped: WrappedRow | None = None
    # Rows of scratch, with room for the padding and for a vector more at each end.
    columns: tuple[Operand, ...]  # one for each part of a partial
    prefixes: tuple[Operand, ...]
    zeros: Operand  # stands for a row of padding

    @property
    def _start(self) -> Any:
        """Of the prefix sums. What lies before that is 0."""
        return minimum(self.along.start, 0) & -self.spec.row.width

    @property
    def _end(self) -> Any:
        """Of the last window of a row."""
        return self.along.start + (self.sizes[-1] - 1) * self.along.stride + self.along.taps

    def begin_rows(self) -> None:
        width = self.spec.row.width

        def clear(start: Vector) -> None:
            for row in (*self.columns, *self.prefixes, self.zeros):
                row[whole(start, width)] = constant(0, self.x.loaded)

        repeat(self._start - width, maximum(self._end, self.along.extent), width, clear)

    def pool_row(self) -> None:
        down, h = self.down, self.indices[_HEIGHT]
        stop = down.start + h * down.stride + down.taps
        first = 0 if self.border is None else down.start
        repeat(where(h == 0, first, stop - down.stride), stop, 1, self._slide_onto)
        for columns, prefixes in zip(self.columns, self.prefixes, strict=True):
            if self.margins is not None:
                self.margins.fill(columns)
            self._sum_prefixes(columns, prefixes)
        self.deliver_row(self._windows)

    def _slide_onto(self, number: Vector) -> None:
        extent, wrapped = self.along.extent, self.wrapped
        if wrapped is None:
            self._slide_part(number, index(0), index(0), extent)
            return
        with loop(1 + index(wrapped.first < extent)) as part:
            source, target = where(part == 0, wrapped.shift, wrapped.start), part * wrapped.first
            length = where(part == 0, wrapped.first, extent - wrapped.first)
            self._slide_part(number, source, target, length)

    def _slide_part(self, number: Vector, source: Vector, target: Vector, pixels: Vector) -> None:
        """Channels make no difference here, so vectors are whole registers."""
        row = self.spec.row
        lanes, length = _register(row), pixels * row.channels
        flat: Any = self[self.indices[:_HEIGHT]]
        flat = replace(flat, spec=KernelSpec(self.spec.kernel, RowShape(lanes, lanes)))
        shift = source * self.x.pixel
        entering, leaving = (flat._to_row(n, shift) for n in (number, number - self.down.taps))

        def update(at: Span) -> None:
            place = whole(at.start + target * row.channels, at.width)
            changes = self.reducer.difference((flat.x + entering)[at], (flat.x + leaving)[at])
            for columns, change in zip(flat.columns, changes, strict=True):
                columns[place] = columns.reload(place) + at.keep(change)

        def step(start: Vector) -> None:
            flat.lookahead.fetch(at := whole(start, 4 * lanes), entering)
            update(at)

        unrolled = length & -4 * lanes
        repeat(0, unrolled, 4 * lanes, step)
        repeat(unrolled, length, lanes, lambda i: update(span(i, length, lanes)))

    def _to_row(self, number: Vector, shift: Vector) -> Vector:
        """In bytes from `x`."""
        if self.border is None:
            is_real = number.astype(UINT64) < self.down.extent.astype(UINT64)
        else:
            is_real, number = number >= self.down.start, self.border.source(number)
        to_zeros = as_number(self.zeros.address) - as_number(self.x.address)
        return where(is_real, number * self.x.stride(_HEIGHT) + shift, to_zeros)

    def _sum_prefixes(self, columns: Pointer, prefixes: Pointer) -> None:
        """Each is that of a vector earlier, plus the columns between, summed by doubling."""
        row = self.spec.row
        width, loaded = row.width, min(row.width, _LOADED_NEIGHBOURS)
        distances = [loaded << level for level in range((width // loaded).bit_length() - 1)]

        def advance(start: Vector, before: State) -> State:
            loads = [columns.reload(whole(start - back, width)) for back in range(loaded)]
            sums = [tree(operator.add, loads)]
            for distance, earlier in zip(distances, before, strict=False):
                sums.append(sums[-1] + _delayed(earlier, sums[-1], distance * row.channels))
            sums[-1] += before[-1]
            prefixes[whole(start, width)] = sums[-1]
            return tuple(sums)

        def step(start: Vector, state: State) -> State:
            for offset in range(0, row.unrolled_width, width):
                state = advance(start + offset, state)
            return state

        nothing = self.identity(width)[:1] * (1 + len(distances))
        carry(
            0 if self.margins is None else self._start, self._end, row.unrolled_width, nothing, step
        )

    def _windows(self, at: Span) -> Partial:
        along = self.along
        before = along.start + at.start * along.stride - 1
        first, last = (whole(i, at.width * along.stride) for i in (before, before + along.taps))
        sums = (each.reload(last) - each.reload(first) for each in self.prefixes)
        return tuple(every(each, along.stride, 0, self.spec.row.channels) for each in sums)


def _register(row: RowShape) -> int:
    """The lanes of one."""
    lanes = row.width * row.channels
    return lanes & -lanes


def _delayed(earlier: Vector, vector: Vector, lanes: int) -> Vector:
    return earlier.shuffle(range(vector.lanes - lanes, 2 * vector.lanes - lanes), vector)
