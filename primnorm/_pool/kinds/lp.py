"""Windows that take the p-norm of their elements."""

from __future__ import annotations

import math
import operator
import sys
from dataclasses import replace
from typing import Any

from primnorm._family.windowed import WindowedCall
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._pool.kernels.reducer import Partial
from primnorm._pool.kinds.base import Kind
from primnorm._pool.kinds.counting import count_format, refuse_rounding, unless_too_few
from primnorm._pool.kinds.summing import Summing
from primnorm._pool.problem import PoolProblem
from primnorm._simd.formats import FLOAT64
from primnorm._simd.functions import exp, log, log1p_of_fraction
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span
from primnorm._simd.vector import Vector, either_is_nan, maximum, minimum, sqrt, where

_LARGEST_MULTIPLIED_POWER = 16
_SOUND_EXPONENTS = 960  # of two, either way: within float64's, with room for a sum


class LpNorm(Summing):
    """Powers are taken in float64, where those of any float32 are in range up to the sixth."""

    p: float
    # If powers may leave that range: a quick plan looks for that, and a careful one avoids it.
    shows_underflow: bool = False
    combines_ratios: bool = False

    def make_results(self, call: WindowedCall, dtype: Any) -> list[ArrayInfo]:
        call.make_result(dtype, call.result_shape)
        refuse_rounding(call, self.min_count)
        if self.p != 1:
            call.arithmetic = FLOAT64
        return []

    def with_arithmetic(self, builder: Builder, problem: PoolProblem) -> tuple[Kind, PoolProblem]:
        accumulator = self.float_accumulator(
            builder, problem, count_format(problem, self.min_count)
        )
        fewest = max(self.min_count, 1) if self.skips_nan else None
        kind = replace(self, accumulator=accumulator, counts=self.skips_nan, fewest=fewest)
        x = problem.elements
        exponent = max(math.log2(x.limits[1]), -math.log2(x.least_positive))
        if self.p <= 1 or self.p * exponent <= _SOUND_EXPONENTS:
            return kind, problem
        if problem.is_careful:
            return replace(kind, combines_ratios=True), problem
        return replace(kind, shows_underflow=True, retry=builder.retry_flag()), problem

    # In kernels.

    def terms(self, value: Vector) -> Partial:
        size = abs(value)
        if self.combines_ratios:
            return (size,)
        if self.p.is_integer() and self.p <= _LARGEST_MULTIPLIED_POWER:
            power = tree(operator.mul, [size] * int(self.p))
        else:
            power = exp(log(size) * self.p)
        if self.shows_underflow:  # then only 0 has a power of 0
            power += minimum(size, sys.float_info.min)
        return (power,)

    def combine(self, left: Partial, right: Partial) -> Partial:
        """Two norms combine as in `hypot`, where only their ratio is raised to the power."""
        if not self.combines_ratios:
            return Summing.combine(self, left, right)
        large, small = maximum(left[0], right[0]), minimum(left[0], right[0])
        ratio = where(small < large, small / large, 1)
        growth = exp(log1p_of_fraction(exp(log(ratio) * self.p)) / self.p)
        norm = where(either_is_nan(left[0], right[0]), math.nan, large * growth)
        return norm, *Summing.combine(self, left[1:], right[1:])

    def finish(self, at: Span, partial: Partial) -> Partial:
        total = unless_too_few(partial[0], partial[-1], self.fewest)
        if self.combines_ratios or self.p == 1:
            return (total,)
        return (sqrt(total) if self.p == 2 else exp(log(total) / self.p),)

    def is_unsound(self, registers: list[Vector]) -> Vector:
        least = 2.0**-_SOUND_EXPONENTS
        return tree(operator.or_, [(r > 0) & (r < least) | (r == math.inf) for r in registers])  # type: ignore[no-any-return]
