"""Pooling along the axis that the vectors lie on, for rows of pixels with few channels.

The levels are (planes, two spatial levels, outputs of a row).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primnorm._pool.kernels.base import PoolKernel
from primnorm._pool.kernels.borders import Margins
from primnorm._pool.kernels.reducer import Partial
from primnorm._simd.control import carry, loop, repeat, when
from primnorm._simd.formats import INT32, INT64
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import every, split
from primnorm._simd.spans import Span, over_unrolled, span, unrolled_part, whole
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, index, iota, maximum, minimum, natural, where

_ROW = 3  # the level of the vectors

RowLoad = Callable[[Pointer, Any], Vector]  # from a row, so many pixels after the windows' starts


class RowByRow(PoolKernel):
    levels = 4

    margins: Margins | None = None  # if padding repeats elements

    def begin_rows(self) -> None:
        """Before the rows of one plane and depth."""
        if (margins := self.margins) is not None:
            for row in self.sources:
                margins.fill(row.moved(_ROW, -self.first_pixel), self.sizes[2], row.stride(2))

    @property
    def first_pixel(self) -> Any:
        """The position at which `x` is, counted from the row's first real pixel."""
        return 0

    def pool_row(self) -> None:
        raise NotImplementedError

    def run(self) -> None:
        planes, depth, height, _ = self.sizes
        with loop(planes) as plane, loop(depth) as d:
            self[plane, d].begin_rows()
            repeat(0, height, 1, lambda h: self[plane, d, h].pool_row())


class PoolCopy(RowByRow):
    """Windows of one element. It brings rows into scratch, or only delivers them."""

    def pool_row(self) -> None:
        prefetch = self.lookahead.along_row()

        def element(at: Span) -> Partial:
            prefetch(at)
            return self.take(lambda x: x[at], 0)

        self.deliver_row(element)


class PoolSliding(RowByRow):
    """Regular windows with a small stride: pool at every position, and keep every stride-th.

    The source is scratch, with room around each row for padding, which this kernel fills.
    """

    counts_padding = True

    stride: int
    unrolled_taps: int | None
    taps: Parameter
    dilation: Parameter
    position_step: Parameter  # what each tap adds to a position
    start: Parameter  # of the first window, which is negative in the padding
    extent: Parameter  # the real pixels of a row

    def begin_rows(self) -> None:
        """All rows' padding first: a load right after a store that it straddles is slow."""
        if self.margins is not None:
            RowByRow.begin_rows(self)
            return
        _, _, height, length = self.sizes
        width, start = self.spec.row.width, self.start
        end = start + (length - 1) * self.stride + (self.taps - 1) * self.dilation + 1
        with when((start < 0) | (end > self.extent)), loop(height) as h:
            row = self[*self.indices, h]
            repeat(0, -start, width, lambda i: row._pad(whole(-i - width, width)))
            repeat(self.extent, end, width, lambda i: row._pad(whole(i, width)))

    def _pad(self, at: Span) -> None:
        for target, value in zip(self.sources, self.identity(at.width), strict=True):
            target[at] = value

    def pool_row(self) -> None:
        self.deliver_row(self._windows)

    def _windows(self, at: Span) -> Partial:
        def tap(number: Vector | int) -> Partial:
            source = whole(
                at.start * self.stride + self.start + self.dilation * number, at.width * self.stride
            )
            return self.take(lambda x: x[source], self.position_step * number)

        partial = self.combine(*map(tap, range(self.unrolled_taps or 1)))
        if not self.unrolled_taps:
            partial = carry(1, self.taps, 1, partial, lambda k, own: self.combine(own, tap(k)))
        return tuple(every(each, self.stride, 0, self.spec.row.channels) for each in partial)


class PoolRadix(PoolSliding):
    """Long undilated windows, built up from sparse ones.

    Take every d-th tap of a window. Four such partials, a quarter of d apart, and up to three more
    taps, give every d/4-th tap. So each sweep over a row that is in cache quarters d, down to 1.
    """

    sparsest: Parameter  # the first d is 4 to this power, which is at least 1
    gathers: bool  # the last sweep's loads, since the stride is too large to take apart vectors
    work: tuple[Operand, ...]  # a row for each part of a partial, with the margins of `x`

    def pool_row(self) -> None:
        self._sweep(self.sparsest, self._first_partial)
        with loop(self.sparsest - 1) as done:
            self._sweep(self.sparsest - 1 - done, self._next_partial)
        self.deliver_row(self._windows)

    def _sweep(self, power: Vector, partial_at: Callable[[RowLoad, Vector], Partial]) -> None:
        """In place, since a partial needs only those at and after its own position."""
        width = self.spec.row.unrolled_width

        def step(start: Vector) -> None:
            partial = partial_at(lambda row, offset: row[whole(start + offset, width)], power)
            for row, part in zip(self.work, partial, strict=True):
                row[whole(start, width)] = part

        last = self.start + (self.sizes[-1] - 1) * self.stride
        aligned = self.start & -self.spec.row.width
        repeat(aligned, last + (1 << 2 * power), width, step)

    def _first_partial(self, load: RowLoad, power: Vector) -> Partial:
        return self._with_taps(self._tap(load, 0), load, power, 1)

    def _next_partial(self, load: RowLoad, power: Vector) -> Partial:
        def quarter(offset: Vector) -> Partial:
            partial = tuple(load(row, offset) for row in self.work)
            return self.reducer.shifted(partial, self.position_step * offset)

        partial = self.combine(*(quarter(k << 2 * power) for k in range(4)))
        return self._with_taps(partial, load, power, self.taps >> 2 * power & ~3)

    def _with_taps(self, partial: Partial, load: RowLoad, power: Vector, first: Any) -> Partial:
        def add(k: Vector, partial: Partial) -> Partial:
            return self.combine(partial, self._tap(load, k << 2 * power))

        return carry(first, self.taps >> 2 * power, 1, partial, add)

    def _tap(self, load: RowLoad, offset: Any) -> Partial:
        return self.take(lambda x: load(x, offset), self.position_step * offset)

    def _windows(self, at: Span) -> Partial:
        channels, stride = self.spec.row.channels, self.stride
        if self.gathers:
            lanes = at.width * channels
            pixel = iota(INT64, lanes, channels)
            channel = iota(INT64, lanes) - pixel * channels
            elements = minimum(pixel + at.start, self.sizes[-1] - 1) * (stride * channels) + channel
            return self._next_partial(
                lambda x, k: x.moved(_ROW, self.start + k).gather(elements), index(0)
            )
        partial = self._next_partial(
            lambda x, k: x[whole(self.start + at.start * stride + k, at.width * stride)], index(0)
        )
        return tuple(every(part, stride, 0, channels) for part in partial)


class _TabledRow(RowByRow):
    first: Operand  # where each window's real elements start
    count: Operand
    position_step: Parameter  # what each tap adds to a position

    @property
    def first_pixel(self) -> Any:
        """With margins, its tables are those of a padded row."""
        return 0 if self.margins is None else self.margins.start


class PoolGathered(_TabledRow):
    """Any short windows: each lane has its own."""

    taps: Parameter
    dilation: Parameter

    def pool_row(self) -> None:
        def windows(at: Span) -> Partial:
            return carry(
                0,
                self.taps,
                1,
                self.identity(at.width),
                lambda k, own: self.combine(own, self._tap(at, k)),
            )

        self.deliver_row(windows)

    def _tap(self, at: Span, tap: Vector) -> Partial:
        """A lane whose window is shorter takes its last element again, and a sum then drops it."""
        channels = self.spec.row.channels
        first, count = at.keep(self.first[at]), at.keep(self.count[at])
        own_tap = maximum(minimum(count - 1, tap), 0)
        channel = iota(INT32, first.lanes) - iota(INT32, first.lanes, channels) * channels
        elements = (first + own_tap * self.dilation) * channels + channel.astype(first.element)
        position: Vector | int = 0
        if numbers := self.reducer.position_format:
            position = own_tap.astype(numbers) * self.position_step
        taken = self.take(lambda x: x.gather(elements, channels), position)
        if self.reducer.is_idempotent:
            return taken
        return tuple(map(where, [count > tap] * len(taken), taken, self.identity(at.width)))


class PoolRuns(_TabledRow):
    """Long undilated windows, as in global pooling: vectors within each, folded at its end."""

    def pool_row(self) -> None:
        repeat(0, self.sizes[-1], 1, lambda w: self.deliver(whole(w, 1), self._window(w)))

    def _window(self, w: Vector) -> Partial:
        row, entry = self.spec.row, self[0, 0, 0, w]
        first, count = entry.first.scalar, natural(entry.count.scalar)

        def add(at: Span, partial: Partial) -> Partial:
            self.lookahead.fetch(at, first * self.x.pixel)
            position: Vector | int = 0
            if numbers := self.reducer.position_format:
                position = (
                    iota(numbers, partial[0].lanes, row.channels) + at.start
                ) * self.position_step
            taken = self.take(lambda x: x.moved(_ROW, first)[at], position)
            return self.combine(partial, tuple(map(at.keep, taken, self.identity(at.width))))

        unrolled = unrolled_part(row, count)
        many = over_unrolled(row, 0, unrolled, self.identity(row.unrolled_width), add)
        few = carry(
            unrolled,
            count,
            row.width,
            self._folded(many, row.width),
            lambda i, own: add(span(i, count, row.width), own),
        )
        return self._folded(few, 1)

    def _folded(self, partial: Partial, width: int) -> Partial:
        def merged(partial: Partial, lanes: int) -> Partial:
            return self.combine(*zip(*(split(part, lanes) for part in partial), strict=True))

        lanes = width * self.spec.row.channels
        while partial[0].lanes % (2 * lanes) == 0:
            partial = merged(partial, partial[0].lanes // 2)
        return merged(partial, lanes)
