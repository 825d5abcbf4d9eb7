"""Long windows at every position of a row, at a cost that does not grow with them.

It is the scheme of `scan.py`, within vectors. The row is cut into segments a little shorter than a
window. Each window is a suffix of its segment, a few elements that the segment's windows share,
and a prefix of what follows those. Nothing is ever subtracted.
"""

from __future__ import annotations

from collections.abc import Callable

from primnorm._pool.kernels.along import RowByRow
from primnorm._pool.kernels.reducer import Partial
from primnorm._simd.control import State, carry, repeat, update_if
from primnorm._simd.formats import INT32, INT64
from primnorm._simd.memory import kept_constant
from primnorm._simd.spans import span, whole
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, clamp, iota, minimum, where


class PoolPrefixes(RowByRow):
    counts_padding = True

    taps: Parameter  # more than a vector has
    start: Parameter  # of the first window, which is negative in the padding
    extent: Parameter  # the real pixels of a row
    run_length: Parameter  # pixels that are summed on their own, so that rounding errors stay small
    suffixes: tuple[Operand, ...]  # scratch for a segment, for each part of a partial

    @property
    def segment(self) -> Vector:
        return (self.taps - 1) // self.spec.row.width * self.spec.row.width  # type: ignore[no-any-return]

    def pool_row(self) -> None:
        repeat(0, self.sizes[-1], self.segment, self._pool_segment)

    def _pool_segment(self, first: Vector) -> None:
        width, origin, length = self.spec.row.width, self.start + first, self.sizes[-1]

        def store_suffixes(done: Vector, later: Partial) -> tuple[Partial, Partial]:
            place = self.segment - width - done
            own = self._running(self._vector(origin + place), is_backward=True)
            for target, part in zip(
                self.suffixes, suffixes := self.combine(own, later), strict=True
            ):
                target[whole(place, width)] = part
            return self._spread(own, 0), self._spread(suffixes, 0)

        def deliver(place: Vector, earlier: Partial) -> tuple[Partial, Partial]:
            position = origin + self.taps - 1 + place
            self.lookahead.fetch(whole(position + self.segment, width))
            own = self._running(self._vector(position), is_backward=False)
            suffixes = tuple(each.reload(whole(place, width)) for each in self.suffixes)
            prefixes = self.combine(earlier, own)
            self.deliver(span(first + place, length, width), self.combine(suffixes, prefixes))
            return self._spread(own, width - 1), self._spread(prefixes, width - 1)

        nothing, middle = self.identity(width), self._vector(origin + self.segment)
        is_shared = (
            iota(INT32, middle[0].lanes, self.spec.row.channels) < self.taps - 1 - self.segment
        )
        middle = tuple(where(is_shared, *parts) for parts in zip(middle, nothing, strict=True))
        self._with_totals(
            self.segment, self._spread(self._running(middle, True), 0), store_suffixes
        )
        self._with_totals(minimum(self.segment, length - first), nothing, deliver)

    def _with_totals(
        self,
        count: Vector,
        total: Partial,
        step: Callable[[Vector, Partial], tuple[Partial, Partial]],
    ) -> None:
        """A `step` gets the total so far. It returns its own, and both."""
        width = self.spec.row.width
        if self.run_length is None:
            carry(0, count, width, total, lambda i, own: step(i, own)[1])
            return

        def run(start: Vector, before: Partial) -> Partial:
            def add(i: Vector, own: Partial) -> Partial:
                return self.combine(own, step(i, self.combine(before, own))[0])

            stop = minimum(start + self.run_length, count)
            return self.combine(before, carry(start, stop, width, self.identity(width), add))

        carry(0, count, self.run_length, total, run)

    def _vector(self, position: Vector) -> Partial:
        """The partials of single pixels. With margins, the padding has been filled in."""
        width, channels = self.spec.row.width, self.spec.row.channels

        def inside(_: State) -> Partial:
            return self.take(lambda x: x[whole(position, width)], 0)

        def across_an_end(nothing: Partial) -> Partial:
            pixel = iota(INT64, width * channels, channels)
            channel, pixel = iota(INT64, width * channels) - pixel * channels, pixel + position
            real = clamp(pixel, 0, self.extent - 1)
            taken = self.take(lambda x: x.gather(real * channels + channel, channels), 0)
            return tuple(where(real == pixel, *parts) for parts in zip(taken, nothing, strict=True))

        if self.margins is not None:
            return inside(())
        is_inside = (position >= 0) & (position + width <= self.extent)
        is_partly = ~is_inside & (position + width > 0) & (position < self.extent)
        return update_if(
            is_partly, update_if(is_inside, self.identity(width), inside), across_an_end
        )

    def _running(self, partial: Partial, is_backward: bool) -> Partial:
        """Each pixel of a vector combined with all before it, or with all after it."""
        width, lanes = self.spec.row.width, partial[0].lanes
        # If LLVM sees zeros here, it picks an instruction that waits for its last result on a Zen.
        nothing = tuple(map(kept_constant, self.reducer.identity, partial))
        for step in range((width - 1).bit_length()):
            distance = self.spec.row.channels << step
            places = (lane + distance if is_backward else lane - distance for lane in range(lanes))
            picks = [place % (2 * lanes) for place in places]
            moved = tuple(a.shuffle(picks, b) for a, b in zip(partial, nothing, strict=True))
            partial = self.combine(partial, moved) if is_backward else self.combine(moved, partial)
        return partial

    def _spread(self, partial: Partial, pixel: int) -> Partial:
        """One pixel in every place."""
        channels = self.spec.row.channels
        return tuple(each.part(pixel * channels, channels).tile(each.lanes) for each in partial)
