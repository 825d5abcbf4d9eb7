"""From sums to the mean and variance, and from those to coefficients. All of it is in float64."""

from __future__ import annotations

import math
from typing import NamedTuple

from primnorm._norm.kernels.terms import Sums
from primnorm._norm.kernels.values import Affine, Coefficients
from primnorm._simd.formats import FLOAT32, FLOAT64, Format
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import Vector, constant, fma, maximum, minimum, sqrt, where

_EXPONENT_BITS, _EXPONENT_OF_ONE = 0x7FF << 52, 1023 << 52


class Moments(NamedTuple):
    """The mean is in the units of the stored `x`, and the variance in real ones."""

    mean: Vector
    remainder: Vector  # of the mean, beyond float64's digits
    variance: Vector


class Scaling(NamedTuple):
    unit: Vector
    center: Vector
    slope: Vector  # with the intercept, it takes centered x to x̂
    intercept: Vector
    rstd: Vector  # 1/σ


def zeros(at: Span) -> Vector:
    return constant(0, FLOAT64, at.width)


def averaged(total: Vector, count: Vector) -> Vector:
    return total * (1 / count.astype(FLOAT64))


class Statistic(Record):
    """What is given and wanted of each mean and variance."""

    count: Parameter
    eps: Operand
    arithmetic: Format
    has_unit: bool
    source_scale: Operand | None = None
    given_mean: Operand | None = None
    given_var: Operand | None = None
    mean: Operand | None = None  # where to store them
    var: Operand | None = None

    def moments(self, at: Span, origin: Vector, shift: Vector, variance: Vector) -> Moments:
        """The computed mean is `origin + shift`."""
        scale = None if self.source_scale is None else self.source_scale[at]
        if self.given_var is not None:
            mean = zeros(at) if self.given_mean is None else self.given_mean[at]
            return Moments(mean if scale is None else mean / scale, zeros(at), self.given_var[at])
        mean = origin + shift
        variance = maximum(0, variance if scale is None else variance * scale * scale)
        if self.mean is not None:
            self.mean[at] = mean if scale is None else mean * scale
        if self.var is not None:
            self.var[at] = variance
        # For float32 the rounded mean is plenty, and is what a backward pass will be given.
        remainder = origin - mean + shift if self.arithmetic == FLOAT64 else zeros(at)
        return Moments(mean, remainder, variance)

    def scaling(self, at: Span, moments: Moments) -> Scaling:
        mean, remainder, variance = moments
        rstd = 1 / sqrt(variance + self.eps.scalar)
        per_stored = rstd if self.source_scale is None else rstd * self.source_scale[at]
        limit = _limit(self.arithmetic)
        inverse_unit = constant(1, FLOAT64, at.width)
        if self.has_unit:
            spread, size = _inverse(_power_of_two(per_stored)), _power_of_two(mean)
            inverse_unit = minimum(maximum(maximum(size * (1 / limit), spread), 1 / limit), limit)
        unit = _inverse(inverse_unit)
        center = (-mean * unit).astype(self.arithmetic)
        lost = fma(remainder, unit, mean * unit + center.astype(FLOAT64))
        slope = per_stored * inverse_unit
        slope = where(slope < math.inf, minimum(slope, limit), slope)
        intercept = where((lost == 0) | (abs(mean) == math.inf), 0, -lost * slope)
        return Scaling(unit, center, slope, intercept, rstd)


def _limit(arithmetic: Format) -> float:
    """A little within its range."""
    return 2.0 ** (120 if arithmetic == FLOAT32 else 1000)


def _with_weight_in_unit(scaling: Scaling, weight: Vector, arithmetic: Format) -> Scaling:
    """Moves a power of two from the weight to the unit, which changes no ordinary result.

    Then neither an x̂ that a small weight brings back into range overflows, nor a huge weight.
    """
    least = _inverse(scaling.unit) * (1 / _limit(arithmetic))
    moved = minimum(maximum(_power_of_two(weight), least), 2)
    return scaling._replace(
        unit=scaling.unit * moved,
        center=scaling.center.astype(FLOAT64) * moved,
        slope=scaling.slope * _inverse(moved),
    )


def _power_of_two(value: Vector) -> Vector:
    return (value.bits & _EXPONENT_BITS).view(FLOAT64)


def _inverse(power_of_two: Vector) -> Vector:
    return (2 * _EXPONENT_OF_ONE - power_of_two.bits).view(FLOAT64)


class Standardization(Record):
    """For a backward pass: how each statistic takes centered x to x̂."""

    slope: Operand
    intercept: Operand
    rstd: Operand | None = None

    def of_normalized(self, at: Span, sums: Sums) -> Sums:
        """From the sums of u and of u * centered x to those of u and of u * x̂."""
        return sums[0], fma(sums[1], self.slope[at], sums[0] * self.intercept[at])

    def through_statistics(self, at: Span, sums: Sums, count: Vector, is_centered: bool) -> Sums:
        """The part of dx that flows through the statistics, as a scale and a bias of centered x."""
        assert self.rstd is not None
        factor = -averaged(self.rstd[at], count)
        of_variance = sums[1] * factor
        of_mean = sums[0] * factor if is_centered else zeros(at)
        return of_variance * self.slope[at], fma(of_variance, self.intercept[at], of_mean)


class Tables(Record):
    """Where a scaling goes. The last two are for a backward pass."""

    coefficients: Coefficients
    per_channel: Affine  # which the coefficients are to include
    dy_scale: Operand | None = None
    standardization: Standardization | None = None

    def store_for_statistic(self, at: Span, scaling: Scaling) -> None:
        if (own := self.standardization) is not None and own.rstd is not None:
            own.slope[at], own.intercept[at] = scaling.slope, scaling.intercept
            own.rstd[at] = scaling.rstd

    def store_for_channel(self, at: Span, scaling: Scaling) -> None:
        coefficients, affine = self.coefficients, self.per_channel
        if coefficients.unit is not None:
            if affine.weight is not None and self.standardization is None:
                scaling = _with_weight_in_unit(scaling, affine.weight[at], coefficients.unit.stored)
            coefficients.unit[at] = scaling.unit
        coefficients.center[at] = scaling.center
        coefficients.scale[at] = affine.weighted(at, scaling.slope)
        bias = affine.weighted(at, scaling.intercept)
        coefficients.bias[at] = bias if affine.bias is None else bias + affine.bias[at]
        if self.dy_scale is not None:
            self.dy_scale[at] = affine.weighted(at, scaling.rstd)
