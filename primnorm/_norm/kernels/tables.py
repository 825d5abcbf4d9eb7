"""The tables of coefficients, through which the statistics reach a later pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from primnorm._norm.kernels.moments import (
    Moments,
    Scaling,
    Standardization,
    Statistic,
    with_weight_in_unit,
)
from primnorm._norm.kernels.values import Affine, Centering, Coefficients
from primnorm._simd.control import State, when
from primnorm._simd.formats import MASK
from primnorm._simd.spans import Span, whole
from primnorm._simd.spec import Operand, Record
from primnorm._simd.vector import Vector, constant, index, where

# Takes a state and a step, which gets the kernel's record at each member and returns the next.
OverMembers = Callable[[State, Callable[[Any, State], State]], State]


class Tables(Record):
    """The last three are for a backward pass."""

    coefficients: Coefficients
    per_channel: Affine  # which the coefficients are to include
    centering: Centering | None = None  # see `Upstream`
    dy_scale: Operand | None = None
    standardization: Standardization | None = None

    def fill(
        self, at: Span, statistic: Statistic, moments: Moments, over_members: OverMembers
    ) -> None:
        spares_ordinary = self.coefficients.has_extremes is not None
        if spares_ordinary:
            self._fill_ordinary_or_extreme(at, statistic, moments, over_members)
        if (own := self.standardization) is None:
            return
        scaling = statistic.scaling(at, moments)
        own.slope[at], own.intercept[at] = scaling.slope, scaling.intercept
        own.rstd[at] = scaling.rstd  # type: ignore[index]

        def store(p: Any, _: State) -> State:
            if spares_ordinary:
                p.tables.centering.store(at, scaling.unit, scaling.center)
            else:
                p.tables.store_careful(at, scaling)
            p.tables.dy_scale[at] = p.tables.per_channel.weighted(at, scaling.rstd)
            return ()

        over_members((), store)

    def _fill_ordinary_or_extreme(
        self, at: Span, statistic: Statistic, moments: Moments, over_members: OverMembers
    ) -> None:
        plain = statistic.plain_scaling(at, moments)
        one, nothing = (constant(number, plain.slope.element) for number in (1, -0.0))

        def store_ordinary(p: Any, state: State) -> State:
            scale, bias, is_ordinary = plain.coefficients(at, p.tables.per_channel)
            has_extremes, coefficients = state[0] | at.any(~is_ordinary), p.tables.coefficients
            coefficients.centering.store(at, one, nothing)
            coefficients.scale[at], coefficients.bias[at] = scale, bias
            return (has_extremes,)

        (has_extremes,) = over_members((constant(0, MASK),), store_ordinary)
        with when(has_extremes, likely=False):
            self.coefficients.has_extremes.word[whole(0, 1)] = index(1)  # type: ignore[union-attr]
            scaling = statistic.scaling(at, moments)

            def store_extreme(p: Any, _: State) -> State:
                is_ordinary = plain.coefficients(at, p.tables.per_channel)[-1]
                p.tables.store_careful(at, scaling, unless=is_ordinary)
                return ()

            over_members((), store_extreme)

    def store_careful(self, at: Span, scaling: Scaling, unless: Vector | None = None) -> None:
        """Coefficients that serve any data. The lanes of `unless` keep what they have."""
        coefficients, affine = self.coefficients, self.per_channel
        unit = coefficients.centering.unit
        serves_gradients = coefficients.has_extremes is None
        if unit is not None and affine.weight is not None and not serves_gradients:
            scaling = with_weight_in_unit(scaling, affine.weight[at], unit.stored)
        bias = affine.weighted(at, scaling.intercept)
        for table, value in (
            (unit, scaling.unit),
            (coefficients.centering.center, scaling.center),
            (coefficients.scale, affine.weighted(at, scaling.slope)),
            (coefficients.bias, bias if affine.bias is None else bias + affine.bias[at]),
        ):
            if table is not None:
                value = value.astype(table.stored)
                table[at] = value if unless is None else where(unless, table.reload(at), value)
