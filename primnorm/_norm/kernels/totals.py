"""The small passes between a norm's large ones, which add up partial sums."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from primnorm._family.reduction.kernels.totals import Totals
from primnorm._fusion.elementwise import Elementwise
from primnorm._norm.kernels import units
from primnorm._norm.kernels.moments import (
    Standardization,
    Statistic,
    averaged,
    without_centering,
    zeros,
)
from primnorm._norm.kernels.tables import Tables
from primnorm._norm.kernels.terms import PartialSums, Sums
from primnorm._norm.kernels.values import Affine, Centering, Coefficients
from primnorm._simd.control import State, when
from primnorm._simd.formats import FLOAT64
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import EXACT, Operand, Parameter
from primnorm._simd.vector import Vector, constant, fma, index, minimum, sqrt

_LARGEST_GIVEN_MEAN = 2.0**30  # in deviations


class Statistics(Totals):
    """Merge partial moments, or take given ones; store them, and the coefficients."""

    partials: PartialSums | None
    has_sums_by_member: bool
    statistic: Statistic
    tables: Tables | None

    @property
    def fastmath(self) -> frozenset[str]:
        return EXACT  # given its forward's statistics, a backward pass must get its coefficients

    def compute(self, at: Span) -> None:
        moments = self.statistic.moments(at, *self._merged(at))
        if self.tables is not None:
            self.tables.fill(at, self.statistic, moments, self.over_members)

    def _merged(self, at: Span) -> tuple[Vector, ...]:
        """A value near the mean, the mean's distance from it, the variance, and any unit of those.

        Working relative to that value keeps the digits of a small spread.
        """
        if (partials := self.partials) is None:
            return zeros(at), zeros(at), zeros(at)
        origin = zeros(at) if partials.pivot is None else partials.pivot[at]
        unit = None if partials.unit is None else self._common_unit(at, origin)

        def mean_of(term: Callable[[Any], Vector]) -> Vector:
            (total,) = self.added_up(
                (zeros(at),), lambda p: (term(p.partials),), self.has_sums_by_member
            )
            return averaged(total, self.statistic.count)

        def converted(chunk: Any, value: Vector) -> Vector:
            """From the chunk's unit to the common one."""
            return value if unit is None else value * (unit * units.inverse(chunk.unit[at]))

        def offset(chunk: Any) -> Vector:
            pivot: Vector = chunk.pivot[at]
            return pivot - origin if unit is None else units.distance(pivot, origin, unit)

        def products(chunk: Any) -> Vector:
            return converted(chunk, converted(chunk, chunk.products[at]))

        def deviations(chunk: Any) -> Vector:
            return fma(offset(chunk), chunk.count[at], converted(chunk, chunk.total[at]))

        def squares(chunk: Any) -> Vector:
            distance, total = offset(chunk) - shift, converted(chunk, chunk.total[at])
            return fma(distance, fma(distance, chunk.count[at], 2 * total), products(chunk))

        shift = zeros(at) if partials.pivot is None else mean_of(deviations)
        variance = mean_of(products if partials.pivot is None else squares)
        return (origin, shift, variance) if unit is None else (origin, shift, variance, unit)

    def _common_unit(self, at: Span, origin: Vector) -> Vector:
        """The least that any chunk needs, for its own terms or for its pivot's distance."""

        def needed(p: Statistics) -> State:
            chunk: Any = p.partials
            offset = zeros(at) if chunk.pivot is None else chunk.pivot[at] - origin
            return (minimum(chunk.unit[at], units.unit_for(offset * offset)),)

        start = (constant(math.inf, FLOAT64, at.width),)
        return self.added_up(start, needed, self.has_sums_by_member, minimum)[0]  # type: ignore[no-any-return]


class CheckStatistics(Elementwise):
    """Asks for a retry where a forward's float64 statistics say too little for its backward."""

    mean: Operand | None
    var: Operand
    eps: Operand
    retry: Operand

    def compute(self, at: Span) -> None:
        spread = self.var[at] + self.eps[at]
        is_lost = (spread < units.SMALLEST_SQUARE) | (spread == math.inf)
        if self.mean is not None:  # whose own rounding then shows in x̂
            is_lost |= abs(self.mean[at]) > sqrt(spread) * _LARGEST_GIVEN_MEAN
        with when(at.any(is_lost), likely=False):
            self.retry[whole(0, 1)] = index(1)


class _GradientTotals(Totals):
    partials: PartialSums
    standardization: Standardization | None  # unless the products are with x̂ already
    per_channel: Affine = Affine()

    def totals(self, at: Span) -> Sums:
        """The sums of u and of u * x̂."""

        def term(p: _GradientTotals) -> Sums:
            sums: Sums = p.partials.total[at], p.partials.products[at]
            if p.standardization is not None:
                sums = p.standardization.of_normalized(at, sums)
            return p.per_channel.weighted(at, sums[0]), p.per_channel.weighted(at, sums[1])

        return self.added_up((zeros(at), zeros(at)), term)  # type: ignore[no-any-return]


class GradientCoefficients(_GradientTotals):
    """The coefficients of the part of dx that flows through the statistics."""

    count: Parameter
    is_centered: bool
    centering: Centering  # that the sums had
    through: Coefficients

    def compute(self, at: Span) -> None:
        assert self.standardization is not None
        scale, bias = self.standardization.through_statistics(
            at, self.totals(at), self.count, self.is_centered
        )

        slope = self.standardization.slope[at]

        def store(p: Any, _: State) -> State:
            unit, center = p.centering.unit, p.centering.center[at]
            careful = (zeros(at) + 1 if unit is None else unit[at]), center, scale, bias
            *values, is_ordinary = without_centering(*careful, slope, p.through.scale.stored)
            p.through.centering.store(at, *values[:2])
            p.through.scale[at], p.through.bias[at] = values[2:]
            with when(at.any(~is_ordinary), likely=False):
                p.through.has_extremes.word[whole(0, 1)] = index(1)
            return ()

        self.over_members((), store)


class ParameterGradients(_GradientTotals):
    """Here the last level is over parameters, and the members are whatever shares one."""

    dbias: Operand
    dweight: Operand

    def compute(self, at: Span) -> None:
        self.dbias[at], self.dweight[at] = self.totals(at)
