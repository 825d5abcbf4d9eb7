"""Works out the windows of one tile along one axis, into the tables that pool kernels read.

It computes in float64, which holds these integers exactly and divides them in vectors.
"""

from __future__ import annotations

from typing import NamedTuple

from primnorm._simd.bridge import InlineKernel
from primnorm._simd.control import repeat
from primnorm._simd.convert import floor_divide
from primnorm._simd.formats import FLOAT64
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import EXACT, Operand, Parameter, Record
from primnorm._simd.vector import Vector, index, iota, maximum, minimum, where

_RUN = 32  # entries of whole windows that are stored at once: whole vectors in every variant


class Transposition(Record):
    """For the windows that hold an element: what the forward pool's were."""

    origin: Parameter  # the tile's first element, from the start of its first window
    common: Parameter  # the greatest divisor of the stride and the dilation
    inverse: Parameter  # of `stride / common`, modulo `dilation / common`


class _Window(NamedTuple):
    first: Vector  # real element
    real_count: Vector
    skipped: Vector  # taps before the first
    padded_count: Vector


class WindowTable(InlineKernel):
    """Its one level is over the entries. All positions count from the tile's start."""

    levels = 1

    # As in `windows.Bounds`.
    rate: Parameter
    start: Parameter
    stop: Parameter
    denominator: Parameter
    dilation: Parameter
    length: Parameter  # of the real elements
    padded_length: Parameter
    repeats: Parameter  # of each entry, for a pixel's channels
    transposition: Transposition | None
    whole_size: Parameter = None  # for sliding windows, if all columns are of their sizes
    # The columns.
    first: Operand | None = None
    count: Operand | None = None
    divisor: Operand | None = None
    counts_padding: Parameter = False
    real_count: Operand | None = None  # `count` again, in the divisor's type
    position: Operand | None = None  # a weighted sum of `first` and the skipped taps
    first_weight: Parameter = 0
    skipped_weight: Parameter = 0

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # it rounds by adding and subtracting

    def run(self) -> None:
        _fill(self)


def _remainder(dividend: Vector, divisor: Vector) -> Vector:
    return dividend - floor_divide(dividend, divisor) * divisor


def _window(p: WindowTable, output: Vector) -> _Window:
    start, stop = (
        floor_divide(output * p.rate + side, p.denominator) for side in (p.start, p.stop)
    )

    def taps_within(distance: Vector) -> Vector:
        return maximum(floor_divide(distance + (p.dilation - 1), p.dilation), 0)

    skipped = taps_within(-start)
    if (forward := p.transposition) is None:
        first = start + skipped * p.dilation
        count = taps_within(minimum(stop, p.length) - first)
        return _Window(first, count, skipped, taps_within(minimum(stop, p.padded_length) - start))
    # Window w holds position e if w * stride ≡ e, modulo the dilation.
    element, low = output + forward.origin, maximum(start, 0)
    residue = _remainder(floor_divide(element, forward.common), p.dilation) * forward.inverse
    first = low + _remainder(residue - low, p.dilation)
    count = where(
        _remainder(element, forward.common) == 0, taps_within(minimum(stop, p.length) - first), 0
    )
    return _Window(first, count, skipped, count)


def _fill(p: WindowTable) -> None:
    """If only sizes are asked for, whole windows have theirs without a calculation."""
    width, entries = p.spec.row.width, p.sizes[0]
    start = count = index(0)
    if p.whole_size is not None:
        first = maximum(p.rate - 1 - p.start, 0) // p.rate
        end = maximum(p.length - p.stop + p.rate, 0) // p.rate
        start = first * p.repeats + (width - 1) & -width
        count = maximum(minimum(end * p.repeats, entries) - start, 0) & -_RUN

        def fill_run(i: Vector) -> None:
            for table in (p.divisor, p.real_count):
                if table is not None:
                    table.store_raw(whole(i, _RUN), p.whole_size.astype(table.stored).tile(_RUN))

        repeat(start, start + count, _RUN, fill_run)

    def tabulate(i: Vector) -> None:
        _tabulate(p, whole(where(i < start, i, i + count), width))

    repeat(0, entries - count, width, tabulate)


def _tabulate(p: WindowTable, at: Span) -> None:
    window = _window(p, floor_divide(iota(FLOAT64, at.width) + at.start, p.repeats))
    columns = (
        (p.first, where(window.real_count > 0, window.first, 0)),
        (p.count, window.real_count),
        (p.divisor, where(p.counts_padding != 0, window.padded_count, window.real_count)),
        (p.real_count, window.real_count),
        (p.position, window.first * p.first_weight + window.skipped * p.skipped_weight),
    )
    for table, values in columns:
        if table is not None:  # whose entries beyond the tile's are never read
            table.store_raw(at, values.astype(table.stored))
