"""Means and variances of the elements that are not NaN, from sums in float64."""

from __future__ import annotations

import math

from primnorm._family.reduction.kernels.folds import Accumulator, Fold, FoldTotals
from primnorm._fusion.epilogue import Source
from primnorm._norm.kernels import units
from primnorm._simd.control import State, when
from primnorm._simd.formats import FLOAT64
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import Operand, Record
from primnorm._simd.vector import clamp, constant, index, maximum, minimum, where

SUMS = (Accumulator("sum", FLOAT64),) * 3
SURVEY = *SUMS[:2], Accumulator("min", FLOAT64), Accumulator("max", FLOAT64)

_SHRINKING = 2.0**-64  # so that no sum of finite values overflows


class Frame(Record):
    """What distances are measured from, and in: see `units`."""

    origin: Operand
    unit: Operand


class Survey(Fold):
    """The count, the shrunk sum, the lowest and the highest of the finite values."""

    source: Source

    def terms(self, at: Span) -> State:
        x = self.source.load(at)
        is_finite = abs(x) < math.inf
        sums = (where(is_finite, term, 0) for term in (constant(1, FLOAT64), x * _SHRINKING))
        return *sums, where(is_finite, x, math.inf), where(is_finite, x, -math.inf)


class FindFrame(FoldTotals):
    frame: Frame

    def compute(self, at: Span) -> None:
        count, total, low, high = self.results(at)
        # Within the range, it is exact for constant data.
        mean = clamp(total / count / _SHRINKING, low, high)
        self.frame.origin[at] = where(count > 0, mean, 0)
        self.frame.unit[at] = minimum(1, units.unit_for((high - low) * (high - low)))


class PresentSums(Fold):
    """The count, and the sums of the distances from 0 or an origin, and of their squares."""

    source: Source
    frame: Frame | None

    def terms(self, at: Span) -> State:
        distance = x = self.source.load(at)
        if (frame := self.frame) is not None:
            distance = units.distance(x, frame.origin[at], frame.unit[at])
            rest = self.source.rest(at)
            distance = distance if rest is None else distance + rest
        distance = where(x == x, distance, 0)
        return where(x == x, constant(1, FLOAT64), 0), distance, distance * distance


class PresentMoments(FoldTotals):
    frame: Frame | None
    mean: Operand
    var: Operand
    count: Operand
    # Without a frame: how many variances the square of a mean may be, and what to set otherwise.
    most_cancellation: float
    retry: Operand | None

    def compute(self, at: Span) -> None:
        count, distances, squares = self.results(at)
        mean = distances / count
        variance = maximum(0, squares / count - mean * mean)
        if self.frame is not None:
            unit = self.frame.unit[at]
            mean = units.moved(self.frame.origin[at], mean, unit)[0]
            variance = variance * units.inverse(unit) * units.inverse(unit)
        self.mean[at], self.var[at], self.count[at] = mean, variance, count
        if self.retry is not None:
            has_cancelled = mean * mean > variance * self.most_cancellation
            with when(at.any(has_cancelled | (squares == math.inf)), likely=False):
                self.retry[whole(0, 1)] = index(1)
