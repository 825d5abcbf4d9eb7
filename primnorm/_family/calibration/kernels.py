"""The ranges of cells, and the scales and zero points that cover them."""

from __future__ import annotations

import math
from typing import Any

from primnorm._family.reduction.kernels.folds import Fold, FoldTotals
from primnorm._simd.control import State
from primnorm._simd.convert import decode, encode, rounded_to
from primnorm._simd.formats import FLOAT8_E8M0FNU, Format
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Record
from primnorm._simd.vector import Vector, clamp, constant, maximum, minimum, where


class Extremes(Fold):
    """The lowest and the highest value."""

    x: Operand
    skips_nan: bool

    def terms(self, at: Span) -> State:
        x = self.x[at]
        return (minimum(x, math.inf), maximum(x, -math.inf)) if self.skips_nan else (x, x)


class StoreExtrema(FoldTotals):
    low: Operand
    high: Operand

    def compute(self, at: Span) -> None:
        low, high = self.results(at)
        if high.is_float:  # the two are out of order if one is NaN, or if all values were skipped
            low, high = (where(low <= high, each, math.nan) for each in (low, high))
        self.low[at], self.high[at] = low, high


class FiniteRange(Fold):
    """The largest finite magnitude; or with two accumulators, the lowest and highest value.

    What is not finite counts as 0, which every range includes anyway.
    """

    source: Any  # a record with `load`

    def terms(self, at: Span) -> State:
        value = self.source.load(at).astype(self.accumulators[0].element)
        is_finite = abs(value) < math.inf
        if len(self.accumulators) == 1:
            return (where(is_finite, abs(value), 0),)
        return (where(is_finite, value, 0),) * 2


class FirstLargest(Fold):
    """Twice the position of the first value of a cell's largest magnitude, plus its sign bit."""

    x: Operand
    largest: Operand
    positions: Operand  # only its addresses count

    def terms(self, at: Span) -> State:
        x, (keys,) = self.x[at], self.accumulators
        key = self.positions.addresses(at, keys.element) * 2 + (x < 0).astype(keys.element)
        return (where(abs(x) == self.largest[at], key, keys.identity - 1),)


class ScaleRule(Record):
    """How scales are found, and where they go. It is symmetric if there is no zero point."""

    target: Format
    scale: Operand
    zero_point: Operand | None = None
    scale_format: Format | None = None


class FindScales(FoldTotals):
    rule: ScaleRule

    def compute(self, at: Span) -> None:
        rule, (qmin, qmax) = self.rule, self.rule.target.limits
        if rule.zero_point is None:
            (largest,) = self.results(at)
            if rule.scale_format == FLOAT8_E8M0FNU:
                rule.scale[at] = _shared_exponent(largest, qmax)
            elif qmax > largest.element.limits[1]:
                rule.scale[at] = constant(1, largest.element)
            else:
                # A scale that has been rounded down may take the lowest value one step further.
                steps = qmax if rule.scale_format is None else -qmin
                rule.scale[at] = _capped(rule, _rounded(rule, largest / qmax, largest > 0), steps)
            return
        low, high = self.results(at)
        low, high, steps = minimum(low, 0), maximum(high, 0), qmax - qmin
        scale = where(high - low < math.inf, (high - low) / steps, high / steps - low / steps)
        scale = _rounded(rule, scale, high > low)
        zero_point = decode(encode(qmin - low / scale, rule.target), rule.target)
        origin = zero_point.astype(scale.element)
        rule.scale[at] = _capped(rule, scale, maximum(qmax - origin, origin - qmin))
        rule.zero_point[at] = zero_point


class FindSignedScales(FoldTotals):
    """After `FirstLargest`: that value becomes the type's lowest."""

    largest: Operand
    rule: ScaleRule

    def compute(self, at: Span) -> None:
        rule, (key,), largest = self.rule, self.results(at), self.largest[at]
        steps = -rule.target.limits[0]
        scale = _capped(rule, _rounded(rule, largest / steps, largest > 0), steps)
        rule.scale[at] = where(((key & 1) == 0) & (largest > 0), -scale, scale)


def _rounded(rule: ScaleRule, scale: Vector, has_range: Vector) -> Vector:
    """Never 0: the least that there is, or 1 if all values are 0."""
    least = scale.element.least_positive
    if rule.scale_format is not None:
        scale = rounded_to(scale, rule.scale_format)
        least = max(least, rule.scale_format.least_positive)
    return where(scale == 0, where(has_range, constant(least, scale.element), 1), scale)


def _capped(rule: ScaleRule, scale: Vector, steps: Any) -> Vector:
    """So that a value so many steps from the zero point is finite when it is read back."""
    element = scale.element
    lost_bits = max(0, element.mantissa - (rule.scale_format or element).mantissa)
    cap = constant(element.limits[1], element, scale.lanes) / steps
    return where(scale * steps < math.inf, scale, (cap.bits - 1 & -1 << lost_bits).view(element))


def _shared_exponent(largest: Vector, qmax: float) -> Vector:
    """The scale of an OCP Microscaling block."""
    power_of_two = (largest.bits & -1 << largest.element.mantissa).view(largest.element)
    return clamp(power_of_two * 2.0 ** (1 - math.frexp(qmax)[1]), *FLOAT8_E8M0FNU.limits)
