"""Windows with a weight for each tap, one axis at a time.

Taps are summed in short runs, and the runs added up, which keeps a float32 sum's error small.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primnorm._pool.kernels.along import PoolSliding
from primnorm._pool.kernels.base import PoolKernel
from primnorm._pool.kernels.borders import Border
from primnorm._pool.kernels.reducer import Partial
from primnorm._simd.control import State, carry, loop, repeat, when
from primnorm._simd.formats import INT64
from primnorm._simd.pointer import Pointer
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, clamp, fma, index, minimum, where

RUN = 32  # taps


def _weight(weights: Pointer, tap: Any) -> Vector:
    return (weights + index(tap) * weights.stored.size).scalar  # type: ignore[no-any-return]


def _added(sums: Partial, partial: Partial, weight: Vector) -> Partial:
    return tuple(fma(part, weight, own) for part, own in zip(partial, sums, strict=True))


def _in_runs(
    start: Any, stop: Vector, sums: State, zeros: State, add: Callable[[Vector, State], State]
) -> State:
    """The first run goes on from `sums`, so that short windows have only the one loop."""

    def add_run(first: Vector, totals: State) -> State:
        run = carry(first, minimum(first + RUN, stop), 1, zeros, add)
        return tuple(map(Vector.__add__, totals, run))

    sums = carry(start, minimum(stop, index(RUN)), 1, sums, add)
    return carry(RUN, stop, RUN, sums, add_run)


class WeighAlong(PoolSliding):
    weights: Operand

    def _windows(self, at: Span) -> Partial:
        def add(tap: Vector, sums: State) -> State:
            source = whole(at.start + self.start + tap, at.width)
            return _added(sums, self.take(lambda x: x[source], 0), _weight(self.weights, tap))

        zeros = self.identity(at.width)
        if not self.unrolled_taps:
            return _in_runs(0, self.taps, zeros, zeros, add)
        sums = zeros
        for tap in range(self.unrolled_taps):
            sums = add(index(tap), sums)
        return sums


class WeighAcross(PoolKernel):
    """Its levels are (planes, two spatial levels, outputs along its axis, length).

    It finds some rows of outputs at once, so each input is loaded and converted once for all.
    """

    levels = 5

    weights: Operand
    rows_at_once: int  # no more than `taps`
    taps: Parameter
    start: Parameter  # of the first window, which is negative in the padding
    extent: Parameter  # the real inputs
    border: Border | None
    offsets: Operand  # scratch for those of the rows of all windows

    def run(self) -> None:
        planes, depth, height, rows, _ = self.sizes
        repeat(0, rows + self.taps + self.rows_at_once, 1, self._find_row)
        with loop(planes) as plane, loop(depth) as d, loop(height) as h:
            here = self[plane, d, h]

            def down_a_strip(at: Span, _: State) -> State:
                repeat(0, rows, self.rows_at_once, lambda top: here._weigh(at, top))
                return ()

            here.over_row((), down_a_strip)

    def _find_row(self, number: Vector) -> None:
        """A row beyond the last window stands for that one's last, and its outputs are dropped."""
        position = self.start + minimum(number, self.sizes[3] + self.taps - 2)
        real = self.border.source(position) if self.border else clamp(position, 0, self.extent - 1)
        (self.offsets + number * INT64.size)[whole(0, 1)] = real * self.x.stride(3)

    def _row(self, at: Span, number: Vector) -> Partial:
        offset = (self.offsets + number * INT64.size).reload(whole(0, 1)).lane(0)
        partial = self.take(lambda x: (x + offset)[at], 0)
        if self.border:
            return partial
        is_real = (self.start + number >= 0) & (self.start + number < self.extent)
        return tuple(where(is_real, part, 0) for part in partial)

    def _weigh(self, at: Span, top: Vector) -> None:
        count, parts, weights = self.rows_at_once, len(self.reducer.identity), self.weights

        def add(row: Any, state: State, outputs: range = range(count)) -> State:
            """A weight of 0 for the other outputs would spread a NaN to them."""
            partial, sums = self._row(at, top + row), list(state)
            for n in outputs:
                own = slice(n * parts, (n + 1) * parts)
                sums[own] = _added(state[own], partial, _weight(weights, row - n))
            return tuple(sums)

        state = zeros = self.identity(at.width) * count
        for row in range(count - 1):
            state = add(row, state, range(row + 1))
        state = _in_runs(count - 1, self.taps, state, zeros, add)
        for beyond in range(count - 1):
            state = add(self.taps + beyond, state, range(beyond + 1, count))
        for n in range(count):
            with when(top + n < self.sizes[3], likely=True):
                self[*self.indices, top + n].deliver(at, state[n * parts : (n + 1) * parts])
