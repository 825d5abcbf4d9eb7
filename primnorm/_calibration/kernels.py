"""The ranges of cells, and the scales and zero points that cover them."""

from __future__ import annotations

import math
from typing import Any

from primnorm._reduction.kernels.folds import Fold, FoldTotals
from primnorm._simd.control import State
from primnorm._simd.convert import decode, encode, rounded_to
from primnorm._simd.formats import FLOAT8_E8M0FNU, Format
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Record
from primnorm._simd.vector import Vector, clamp, maximum, minimum, where


class Extremes(Fold):
    """The lowest and the highest value."""

    x: Operand

    def terms(self, at: Span) -> State:
        return (self.x[at],) * 2


class StoreExtrema(FoldTotals):
    low: Operand
    high: Operand

    def compute(self, at: Span) -> None:
        low, high = self.results(at)
        self.low[at], self.high[at] = where(high != high, high, low), high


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
            else:
                is_in_range = qmax <= largest.element.limits[1]
                rule.scale[at] = _usable(rule, largest / (qmax if is_in_range else math.inf))
            return
        low, high = self.results(at)
        low, high, steps = minimum(low, 0), maximum(high, 0), qmax - qmin
        scale = where(high - low < math.inf, (high - low) / steps, high / steps - low / steps)
        rule.scale[at] = scale = _usable(rule, scale)
        rule.zero_point[at] = decode(encode(qmin - low / scale, rule.target), rule.target)


def _usable(rule: ScaleRule, scale: Vector) -> Vector:
    if rule.scale_format is not None:
        scale = rounded_to(scale, rule.scale_format)
    return where(scale == 0, 1, scale)


def _shared_exponent(largest: Vector, qmax: float) -> Vector:
    """The scale of an OCP Microscaling block."""
    power_of_two = (largest.bits & -1 << largest.element.mantissa).view(largest.element)
    return clamp(power_of_two * 2.0 ** (1 - math.frexp(qmax)[1]), *FLOAT8_E8M0FNU.limits)
