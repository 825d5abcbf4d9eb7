"""The ranges of cells, and the scales and zero points that cover them."""

from __future__ import annotations

import math
from typing import Any

from primnorm._family.reduction.kernels.folds import Fold, FoldTotals
from primnorm._simd.control import State, when
from primnorm._simd.convert import decode, encode, rounded_to
from primnorm._simd.formats import FLOAT8_E8M0FNU, Format
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import Operand, Record
from primnorm._simd.vector import Vector, clamp, constant, index, maximum, minimum, where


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

    An infinity counts as 0, which every range includes anyway. So does a NaN if it `skips_nan`;
    otherwise it counts as infinite, which a plain maximum keeps.
    """

    source: Any  # a record with `load`
    skips_nan: bool

    def terms(self, at: Span) -> State:
        value = self.source.load(at).astype(self.accumulators[0].element)
        counted = abs(value) if len(self.accumulators) == 1 else value
        if self.skips_nan:
            counted = where(abs(value) < math.inf, counted, 0)
        else:
            counted = where(abs(value) == math.inf, 0, minimum(counted, math.inf))
        return (counted,) * len(self.accumulators)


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
    skips_nan: bool = False
    read_back_as: Format | None = None  # a type of less range than the scale's
    is_too_large: Operand | None = None  # a flag to set if a scale is, for its format

    def store(self, at: Span, scale: Vector, highest: Vector) -> None:
        """`highest` is from `FiniteRange`."""
        self.scale[at] = where(highest < math.inf, scale, math.nan)

    def check(self, at: Span, scale: Vector) -> None:
        """Saturating would clip all large values. Rounding down to the limit is like any other."""
        if self.is_too_large is None or self.scale_format is None:
            return
        limit = self.scale_format.limits[1] * (1 + 2.0 ** -(self.scale_format.mantissa + 2))
        with when(at.any((scale > limit) & (scale < math.inf)), likely=False):
            self.is_too_large[whole(0, 1)] = index(1)


class FindScales(FoldTotals):
    rule: ScaleRule

    def compute(self, at: Span) -> None:
        rule, (qmin, qmax) = self.rule, self.rule.target.limits
        if rule.zero_point is None:
            (largest,) = self.results(at)
            if rule.scale_format == FLOAT8_E8M0FNU:
                scale = _shared_exponent(rule, at, largest)
            elif qmax > largest.element.limits[1]:
                scale = constant(1, largest.element)
            else:
                # A scale that has been rounded down may take the lowest value one step further.
                steps = qmax if rule.scale_format is None else -qmin
                scale = _capped(rule, _rounded(rule, at, largest / qmax, largest, qmax), steps)
            rule.store(at, scale, largest)
            return
        low, high = self.results(at)
        low, high, steps = minimum(low, 0), maximum(high, 0), qmax - qmin
        scale = where(high - low < math.inf, (high - low) / steps, high / steps - low / steps)
        scale = _rounded(rule, at, scale, high - low, steps)
        zero_point = decode(encode(qmin - low / scale, rule.target), rule.target)
        origin = zero_point.astype(scale.element)
        rule.store(at, _capped(rule, scale, maximum(qmax - origin, origin - qmin)), high)
        rule.zero_point[at] = where(high < math.inf, zero_point, 0)


class FindSignedScales(FoldTotals):
    """After `FirstLargest`: that value becomes the type's lowest."""

    largest: Operand
    rule: ScaleRule

    def compute(self, at: Span) -> None:
        rule, (key,), largest = self.rule, self.results(at), self.largest[at]
        steps = -rule.target.limits[0]
        scale = _capped(rule, _rounded(rule, at, largest / steps, largest, steps), steps)
        rule.store(at, where(((key & 1) == 0) & (largest > 0), -scale, scale), largest)


def _rounded(rule: ScaleRule, at: Span, scale: Vector, extent: Vector, steps: float) -> Vector:
    """A scale with which so many steps cover the `extent`, in its format; 1 if that is 0.

    A subnormal one is rounded up, since it has too few digits for the nearest to be near.
    """
    rule.check(at, scale)
    formats = scale.element, rule.scale_format or scale.element
    least = max(each.least_positive for each in formats)
    least_normal = max(each.least_positive * 2**each.mantissa for each in formats)
    if rule.scale_format is not None:
        scale = rounded_to(scale, rule.scale_format)
    is_short = (scale < least_normal) & (scale * steps < extent)
    return where(extent > 0, where(is_short, scale + least, scale), 1)


def _capped(rule: ScaleRule, scale: Vector, steps: Any) -> Vector:
    """So that a value so many steps from the zero point is finite when it is read back."""
    element = scale.element
    lost_bits = max(0, element.mantissa - (rule.scale_format or element).mantissa)
    read_back_as = rule.read_back_as or element
    cap = constant(read_back_as.limits[1], element, scale.lanes) / steps
    is_finite = decode(encode(scale * steps, read_back_as), read_back_as) < math.inf
    return where(is_finite, scale, (cap.bits - 1 & -1 << lost_bits).view(element))


def _shared_exponent(rule: ScaleRule, at: Span, largest: Vector) -> Vector:
    """The scale of an OCP Microscaling block."""
    power_of_two = (largest.bits & -1 << largest.element.mantissa).view(largest.element)
    scale = power_of_two * 2.0 ** (1 - math.frexp(rule.target.limits[1])[1])
    rule.check(at, scale)
    return clamp(scale, *FLOAT8_E8M0FNU.limits)
