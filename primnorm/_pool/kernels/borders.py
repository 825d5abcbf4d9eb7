"""Padding that repeats real elements, as `np.pad` makes it, without a padded copy."""

from __future__ import annotations

from typing import Any

from primnorm._simd.control import choose, loop, repeat, unspeculated
from primnorm._simd.formats import UINT64
from primnorm._simd.pointer import Pointer
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import Parameter, Record
from primnorm._simd.vector import Vector, clamp, maximum, where


class Border(Record):
    """The ends of one axis. Positions count from the tile's first input."""

    mode: str
    origin: Parameter  # of the tile, on that axis
    length: Parameter

    def holds(self, position: Vector) -> Vector:
        return (position + self.origin).astype(UINT64) < self.length.astype(UINT64)  # type: ignore[no-any-return]

    def source(self, position: Vector) -> Vector:
        """The real position that one stands for."""
        return choose(  # type: ignore[no-any-return]
            self.holds(position),
            lambda: position,
            lambda: unspeculated(lambda: self._folded(position + self.origin) - self.origin),
        )

    def _folded(self, outside: Vector) -> Vector:
        """The division is only for padding that is longer than the axis."""
        n, is_before = self.length, outside < 0
        if self.mode == "edge":
            return clamp(outside, 0, n - 1)
        skipped = int(self.mode == "reflect")
        period = n if self.mode == "wrap" else maximum(2 * (n - skipped), 1)
        distance = where(is_before, -1 - outside, outside - n) + skipped
        inwards = choose(
            distance < period, lambda: distance, lambda: distance - distance // period * period
        )
        if self.mode == "wrap":
            return where(is_before, n - 1 - inwards, inwards)
        inwards = where(inwards < n, inwards, period - 1 + skipped - inwards)
        return where(is_before, inwards, n - 1 - inwards)


class Margins(Record):
    """The padding of a row in scratch, which has a vector of room beyond each end of that."""

    border: Border  # with an origin of 0
    start: Parameter  # of the first window
    end: Parameter  # of the last

    def fill(self, first_row: Pointer, rows: Any = 1, pitch: Any = 0) -> None:
        border, start, end = self.border, self.start, self.end
        width, channels = first_row.spec.row.width, first_row.spec.row.channels
        length, skipped = border.length, int(border.mode == "reflect")
        pixels = reversed(range(width)) if border.mode != "wrap" else range(width)
        order = [pixel * channels + channel for pixel in pixels for channel in range(channels)]

        def copy(target: Span, source: Span) -> None:
            with loop(rows) as number:
                row = first_row + number * pitch
                value = row.reload(source)
                row[target] = value.shuffle(order) if source.width > 1 else value

        def source_of(distance: Vector, is_before: bool) -> Span:
            if border.mode == "edge":
                return whole(0 if is_before else length - 1, 1)
            if is_before != (border.mode == "wrap"):
                return whole(distance + skipped, width)
            return whole(length - skipped - distance - width, width)

        def by_vectors() -> None:
            repeat(0, -start, width, lambda i: copy(whole(-i - width, width), source_of(i, True)))
            repeat(
                0,
                end - length,
                width,
                lambda i: copy(whole(length + i, width), source_of(i, False)),
            )

        def by_pixels() -> None:
            for low, high in (start, 0), (length, end):
                repeat(low, high, 1, lambda i: copy(whole(i, 1), whole(border.source(i), 1)))

        if border.mode == "edge":
            by_vectors()
        else:
            choose(maximum(-start, end - length) <= length - skipped, by_vectors, by_pixels)
