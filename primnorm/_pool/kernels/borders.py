"""Padding that repeats real elements, as `np.pad` makes it, without a padded copy."""

from __future__ import annotations

from primnorm._simd.control import choose, repeat, unspeculated
from primnorm._simd.formats import UINT64
from primnorm._simd.pointer import Pointer
from primnorm._simd.spans import whole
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

    def fill(self, row: Pointer) -> None:
        border, start, end, (width, _, channels, *_) = (
            self.border,
            self.start,
            self.end,
            row.spec.row,
        )
        length, skipped = border.length, int(border.mode == "reflect")

        def mirrored(first: Vector) -> Vector:
            picks = [
                pixel * channels + c for pixel in reversed(range(width)) for c in range(channels)
            ]
            return row.reload(whole(first, width)).shuffle(picks)

        def padding(distance: Vector, is_before: bool) -> Vector:
            if border.mode == "edge":
                return row.reload(whole(0 if is_before else length - 1, 1))
            reads_start = is_before != (border.mode == "wrap")
            first = distance + skipped if reads_start else length - skipped - distance - width
            return row.reload(whole(first, width)) if border.mode == "wrap" else mirrored(first)

        def by_vectors() -> None:
            def before(i: Vector) -> None:
                row[whole(-i - width, width)] = padding(i, is_before=True)

            def after(i: Vector) -> None:
                row[whole(length + i, width)] = padding(i, is_before=False)

            repeat(0, -start, width, before)
            repeat(0, end - length, width, after)

        def by_pixels() -> None:
            def copy(position: Vector) -> None:
                row[whole(position, 1)] = row.reload(whole(border.source(position), 1))

            repeat(start, 0, 1, copy)
            repeat(length, end, 1, copy)

        if border.mode == "edge":
            by_vectors()
        else:
            choose(maximum(-start, end - length) <= length - skipped, by_vectors, by_pixels)
