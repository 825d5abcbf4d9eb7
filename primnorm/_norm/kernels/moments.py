"""From sums to the mean and variance, and from those to coefficients.

All of it is in float64, except for the coefficients of ordinary cells.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from primnorm._norm.kernels import units
from primnorm._norm.kernels.terms import Sums
from primnorm._norm.kernels.values import Affine
from primnorm._simd.formats import FLOAT32, FLOAT64, Format
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Parameter, Record
from primnorm._simd.vector import Vector, constant, fma, maximum, minimum, sqrt, where

# In deviations. Without centering, such a mean adds at most 1e-6 of the weight to a float32 error.
_LARGEST_ORDINARY_MEAN = 8


class Moments(NamedTuple):
    """The mean is in the units of the stored `x`, and the variance in real ones."""

    mean: Vector
    remainder: Vector  # of the mean, beyond float64's digits
    variance: Vector
    # If that may have left float64's range: a unit, and the variance of the stored `x` times it.
    rescaled: tuple[Vector, Vector] | None = None


class Scaling(NamedTuple):
    unit: Vector
    center: Vector
    slope: Vector  # with the intercept, it takes centered x to x̂
    intercept: Vector
    rstd: Vector  # 1/σ


class PlainScaling(NamedTuple):
    """x̂ is `(x - mean) * slope`, in the arithmetic's type."""

    mean: Vector
    slope: Vector
    is_ordinary: Vector

    def coefficients(self, at: Span, affine: Affine) -> tuple[Vector, Vector, Vector]:
        """A scale and a bias for x as it is, and the lanes for which they will do."""
        element, scale, is_ordinary = self.slope.element, self.slope, self.is_ordinary
        if affine.weight is None:
            is_ordinary &= _is_normal(scale)
        else:
            weight = affine.weight[at]
            scale *= weight.astype(element)
            is_ordinary &= _is_normal(minimum(abs(weight.astype(element)), abs(scale))) | (
                weight == 0
            )
        bias = fma(-self.mean, scale, 0 if affine.bias is None else affine.bias[at].astype(element))
        is_ordinary &= abs(bias) < _limit(element)  # so the scale is finite too
        return scale, bias, is_ordinary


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

    def moments(
        self, at: Span, origin: Vector, shift: Vector, variance: Vector, unit: Vector | None = None
    ) -> Moments:
        """The computed mean is `origin + shift`. With a `unit`, the last two are in that."""
        scale = None if self.source_scale is None else self.source_scale[at]
        if self.given_var is not None:
            mean = zeros(at) if self.given_mean is None else self.given_mean[at]
            return Moments(mean if scale is None else mean / scale, zeros(at), self.given_var[at])
        variance, rescaled = maximum(0, variance), None
        if unit is None and scale is not None and self.arithmetic == FLOAT64:
            unit = constant(1, FLOAT64, at.width)
        if unit is None:
            mean = origin + shift
            # For float32 the rounded mean is plenty, and is what a backward pass will be given.
            remainder = origin - mean + shift if self.arithmetic == FLOAT64 else zeros(at)
        else:
            (mean, remainder), rescaled = units.moved(origin, shift, unit), (unit, variance)
            variance = variance * units.inverse(unit) * units.inverse(unit)
        variance = variance if scale is None else variance * scale * scale
        if self.mean is not None:
            self.mean[at] = mean if scale is None else mean * scale
        if self.var is not None:
            self.var[at] = variance
        return Moments(mean, remainder, variance, rescaled)

    def plain_scaling(self, at: Span, moments: Moments) -> PlainScaling:
        mean, variance, eps = (
            value.astype(self.arithmetic)
            for value in (moments.mean, moments.variance, self.eps.scalar)
        )
        slope, real_mean = 1 / sqrt(variance + eps), mean
        factors = [variance + eps]
        if self.source_scale is not None:
            scale = self.source_scale[at].astype(self.arithmetic)
            slope, real_mean = slope * scale, mean * scale
            factors += [scale, slope]
        # Constant data has to give exactly the bias, so without a spread only a mean of 0 will do.
        is_near = real_mean * real_mean < variance * _LARGEST_ORDINARY_MEAN**2
        has_all_digits = _is_normal(functools.reduce(minimum, factors))
        return PlainScaling(mean, slope, has_all_digits & (is_near | (moments.mean == 0)))

    def scaling(self, at: Span, moments: Moments) -> Scaling:
        mean, remainder, variance, rescaled = moments
        scale = 1 if self.source_scale is None else self.source_scale[at]
        rstd = 1 / sqrt(variance + self.eps.scalar)
        # The slope for x as it is stored, as a product that may itself be out of range.
        per_unit, sums_unit = rstd * scale, constant(1, FLOAT64)
        if rescaled is not None:
            is_lost = (variance == math.inf) | (variance + self.eps.scalar < units.SMALLEST_SQUARE)
            floor = sqrt(self.eps.scalar) / scale * rescaled[0]
            per_unit = where(is_lost, 1 / sqrt(fma(floor, floor, rescaled[1])), per_unit)
            sums_unit = where(is_lost, rescaled[0], sums_unit)
            rstd = where(is_lost, per_unit * sums_unit / scale, rstd)
        per_stored = per_unit * sums_unit
        limit = _limit(self.arithmetic)
        inverse_unit = constant(1, FLOAT64, at.width)
        if self.has_unit:
            spread, size = units.inverse(units.power_of_two(per_stored)), units.power_of_two(mean)
            inverse_unit = minimum(maximum(maximum(size * (1 / limit), spread), 1 / limit), limit)
        unit = units.inverse(inverse_unit)
        center = (-mean * unit).astype(self.arithmetic)
        lost = fma(remainder, unit, mean * unit + center.astype(FLOAT64))
        slope = per_unit * (sums_unit * inverse_unit)
        slope = where(slope < math.inf, minimum(slope, limit), slope)
        intercept = where((lost == 0) | (abs(mean) == math.inf), 0, -lost * slope)
        return Scaling(unit, center, slope, intercept, rstd)


def _limit(arithmetic: Format) -> float:
    """A little within its range."""
    return 2.0 ** (120 if arithmetic == FLOAT32 else 1000)


def _is_normal(value: Vector) -> Vector:
    """Of what is not negative: whether it is well above the subnormals."""
    return value > 1 / _limit(value.element)  # type: ignore[no-any-return]


def without_centering(
    unit: Vector, center: Vector, scale: Vector, bias: Vector, slope: Vector, arithmetic: Format
) -> tuple[Vector, ...]:
    """Equivalent coefficients that leave x as it is in the ordinary lanes; and then those lanes."""
    plain = 1, -0.0, scale * unit, fma(center, scale, bias)
    limit, size = _limit(arithmetic), abs(plain[2])
    is_near = abs(center * slope) < _LARGEST_ORDINARY_MEAN
    fits = ((size > 1 / limit) | (scale == 0)) & (maximum(size, abs(plain[3])) < limit)
    careful = unit, center, scale, bias
    return *(
        where(is_near & fits, *pair) for pair in zip(plain, careful, strict=True)
    ), is_near & fits


def with_weight_in_unit(scaling: Scaling, weight: Vector, arithmetic: Format) -> Scaling:
    """Moves a power of two from the weight to the unit, which changes no ordinary result.

    Then neither an x̂ that a small weight brings back into range overflows, nor a huge weight.
    """
    least = units.inverse(scaling.unit) * (1 / _limit(arithmetic))
    moved = minimum(maximum(units.power_of_two(weight), least), 2)
    return scaling._replace(
        unit=scaling.unit * moved,
        center=scaling.center.astype(FLOAT64) * moved,
        slope=scaling.slope * units.inverse(moved),
    )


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
