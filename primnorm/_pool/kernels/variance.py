"""The variance of a window, in one of two ways.

As a rule its partial is the sum and the sum of squares, in float64 or as exact integers. Those
cancel if the mean dwarfs the spread. The careful partial is a *pivot*, which is one of the window's
own elements, the sums of the distances from it and of their squares, and a count.
"""

from __future__ import annotations

import math

from primnorm import dispatch
from primnorm._simd.control import choose, unspeculated
from primnorm._simd.convert import float64_parts
from primnorm._simd.formats import FLOAT64, Format
from primnorm._simd.shuffles import pieces, tree
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import (
    Vector,
    any_true,
    constant,
    fma,
    intrinsic,
    maximum,
    minimum,
    where,
)
from primnorm.dispatch import Capability

LONGEST_CHAIN = 160  # of additions in a row, for plain sums
# Each addition in a chain may put three roundings of the squares into the variance. The deviation
# is promised to 1e-5, and so the variance to twice that.
_LEAST_SHARE_PER_ADDITION = 3 * 2.0**-53 / 1.9e-5

Partial = tuple[Vector, ...]


def are_sums_exact(stored: Format, taps: int) -> bool:
    """Whether plain sums lose nothing where they cancel, which is where values are close."""
    digits = stored.mantissa + 1 if stored.is_float else stored.code_bits
    terms = taps if dispatch.has(Capability.FMA) else taps * taps
    return terms << 2 * digits < 1 << FLOAT64.mantissa + 1


def about_itself(value: Vector, is_present: Vector | None, factor: Vector | None) -> Partial:
    """The careful partial of one element, times a `factor`. What is not finite goes to the sums."""
    if value.element.is_long_integer:
        pivot, distance = float64_parts(value)
        return pivot, distance, distance * distance, constant(1, FLOAT64, value.lanes)
    value = value if factor is None else value * factor
    pivot, one = where(abs(value) < math.inf, value, 0), constant(1, FLOAT64, value.lanes)
    if is_present is None:
        return pivot, value - pivot, value - value, one
    value = where(is_present, value, 0)
    return pivot, value - pivot, value - value, where(is_present, one, 0)


def merged(left: Partial, right: Partial) -> Partial:
    """Two careful partials, about the first pivot that is an element."""
    pivot = where(left[3] > 0, left[0], right[0])
    step = right[0] - pivot
    moved = fma(right[3], step, right[1])
    squares = fma(step, right[1] + moved, left[2] + right[2])
    return pivot, left[1] + moved, squares, left[3] + right[3]


class Spread(Record):
    ddof: Parameter
    taps: Parameter  # of a whole window
    depth: Parameter = None  # the most additions in a row, if plain sums may be inexact
    halvings: Parameter = None  # of the elements, in a careful partial
    mean: Operand | None = None  # to store too

    def of_sums(self, total: Vector, squares: Vector, count: Vector) -> tuple[Vector, Vector]:
        """The variance; and a term that is negative if the sums have overflowed or cancelled."""
        first, second = total.astype(FLOAT64), squares.astype(FLOAT64)
        square = first * first
        if self.depth is None and total.is_float and dispatch.has(Capability.FMA):
            lost = intrinsic("fma", first, first, -square)
            excess = intrinsic("fma", second, count, -square) - lost
        else:
            excess = second * count - square
        if self.depth is None:
            return excess * self._reciprocal(count), excess
        share = (self.depth + 1).astype(FLOAT64) * _LEAST_SHARE_PER_ADDITION
        margin = where(count > 1, excess - second * (count * share), 0)
        excess = where(count > 1, excess, first - first)  # one element has no spread
        return excess * self._reciprocal(count), where(second * count == math.inf, -1, margin)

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

    def about_pivot(self, partial: Partial) -> tuple[Vector, Vector]:
        """The variance and the mean."""
        pivot, distances, squares, count = partial
        reciprocal = self._reciprocal(count)
        shift = distances / count
        deviations = maximum(0, squares - distances * shift)
        # Squares that have overflowed may have given inf - inf.
        deviations = where((abs(shift) < math.inf) & ~(squares < math.inf), math.inf, deviations)
        variance, mean = deviations * (count * reciprocal), pivot + shift
        if self.halvings is None:
            return variance, mean
        gain = (constant(1, self.halvings.element) << self.halvings).astype(FLOAT64)
        return variance * gain * gain, mean * gain

    def _freedom(self, count: Vector) -> Vector:
        return where(count > self.ddof, count - self.ddof, math.nan)
