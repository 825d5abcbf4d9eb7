"""The variance of a window, in one of two ways.

As a rule its partial is the sum and the sum of squares, in float64 or as exact integers. For sums
too long or too large for that, it is the mean and the squared deviations, merged as Chan does.
"""

from __future__ import annotations

import math

from primnorm._simd.control import choose, unspeculated
from primnorm._simd.formats import FLOAT64
from primnorm._simd.shuffles import pieces, tree
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import Vector, any_true, maximum, minimum, where

# Below this share of the mean square, a difference of sums is their rounding. That holds for sums
# of up to `LONGEST_CHAIN` additions in a row.
_NOISE, LONGEST_CHAIN = 2.0**-44, 160

Partial = tuple[Vector, ...]


def merged(left: Partial, right: Partial) -> Partial:
    """Each is a mean, its squared deviations and a count."""
    count, step = left[2] + right[2], right[0] - left[0]
    share = right[2] / maximum(count, 1)
    return left[0] + step * share, left[1] + right[1] + step * (step * (left[2] * share)), count


class Spread(Record):
    ddof: Parameter
    taps: Parameter  # of a whole window
    mean: Operand | None = None  # to store too

    def of_sums(self, total: Vector, squares: Vector, count: Vector) -> tuple[Vector, Vector]:
        """The variance; and a term that is infinite if something has overflowed."""
        first, scaled = total.astype(FLOAT64), squares.astype(FLOAT64) * count
        excess = scaled - first * first
        if total.is_float:
            excess = where(excess <= scaled * _NOISE, 0, excess)
        return excess * self._reciprocal(count), scaled

    def _reciprocal(self, count: Vector) -> Vector:
        """Most windows are whole, and share one division."""

        def of(count: Vector) -> Vector:
            return 1 / (count * self._freedom(count))  # type: ignore[no-any-return]

        whole = of(self.taps.astype(FLOAT64))
        if not count.lanes:
            return of(count)
        is_partial = any_true(tree(minimum, pieces(count)) < self.taps)
        return choose(
            ~is_partial, lambda: whole.tile(count.lanes), lambda: unspeculated(lambda: of(count))
        )  # type: ignore[no-any-return]

    def of_deviations(self, deviations: Vector, count: Vector) -> Vector:
        return deviations / self._freedom(count)  # type: ignore[no-any-return]

    def _freedom(self, count: Vector) -> Vector:
        return where(count > self.ddof, count - self.ddof, math.nan)
