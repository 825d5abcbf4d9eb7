"""Windows that average their elements. Those of integers are summed and divided exactly."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

from primnorm._family.windowed import WindowedCall
from primnorm._family.windows import Windows
from primnorm._fusion.epilogue import Epilogue
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, is_fixed, same, where
from primnorm._pool.kernels import means
from primnorm._pool.kernels.reducer import Partial, first_pass_only, last_pass_only, planner_only
from primnorm._pool.kinds.base import Kind
from primnorm._pool.kinds.counting import count_format, refuse_rounding, unless_too_few
from primnorm._pool.kinds.summing import Summing
from primnorm._pool.problem import PoolProblem
from primnorm._pool.tables import TileTables
from primnorm._simd.control import may_have_overflowed
from primnorm._simd.convert import half_to_the, regained
from primnorm._simd.formats import (
    FLOAT32,
    FLOAT64,
    INT16,
    INT32,
    INT64,
    INT128,
    UINT8,
    UINT16,
    UINT64,
    Format,
)
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, maximum

# How often huge floats are halved, so that the sum of a short or of any window stays finite.
_FEW_HALVINGS, _MANY_HALVINGS = 6, {FLOAT32: 20, FLOAT64: 48}
_EXACT_FLOAT32_QUOTIENT, _EXACT_FLOAT64_QUOTIENT = 1 << 22, 1 << 52  # sums with a bit to spare
_LARGEST_UINT16_SUM = 256 * 255  # of bytes, with room to round its mean

# How a sum is divided. The last four give integers: see `kernels.means`.
Division = Literal["by size", "by power of two", "by count", "short", "nearest", "small", "exact"]


class Average(Summing):
    commutes_with_scaling = True

    divisor: Size = planner_only()  # in place of a window's size
    sums_in_floats: bool = planner_only(False)  # even integers
    division: Division = last_pass_only("by size")
    short_divisor: int | None = last_pass_only()  # for a "short" division, which compiles it in
    narrowed_to: Format | None = last_pass_only()  # it holds every mean, so none is clamped
    # In a careful plan: how often elements are halved, and results doubled.
    halvings: Parameter = first_pass_only()
    doublings: Parameter = last_pass_only()
    # A sum of codes has the zero point once for each real element: the product of these tables.
    real_counts: tuple[Operand, ...] = last_pass_only(())
    windows: Mapping[str, Windows] | None = planner_only()

    def make_results(self, call: WindowedCall, dtype: Any) -> list[ArrayInfo]:
        call.make_result(dtype, call.result_shape)
        refuse_rounding(call, self.min_count)
        return []

    def epilogue(self, call: WindowedCall) -> Epilogue:
        return call.epilogue(averages=True)

    def with_arithmetic(self, builder: Builder, problem: PoolProblem) -> tuple[Kind, PoolProblem]:
        kind = replace(self._with_divisor(problem), windows=problem.axes.windows)
        if problem.elements.is_float or kind.counts or self.sums_in_floats:
            return kind._summing_floats(builder, problem), problem
        return kind._summing_integers(builder, problem), problem

    def _with_divisor(self, problem: PoolProblem) -> Self:
        if self.divisor is not None:
            counts = self.skips_nan and self.min_count > 0
            fewest = self.min_count if counts else None
            return replace(self, size=self.divisor, counts=counts, fewest=fewest)
        if self.skips_nan:  # a window without elements gives 0 / 0, which is NaN anyway
            fewest = self.min_count if self.min_count > 1 else None
            return replace(self, division="by count", counts=True, fewest=fewest)
        return self.sized_by(problem.axes.windows)

    def _dividing_in(self, element: Format) -> Self:
        is_fixed_size = self.size is not None and is_fixed(self.size) and not self.uneven
        if is_fixed_size and self.size.bit_count() == 1:
            return replace(self, size_format=element, division="by power of two")
        return replace(self, size_format=element)

    def _summing_floats(self, builder: Builder, problem: PoolProblem) -> Self:
        """A sum may overflow where its mean does not. The careful plan then halves its terms."""
        x, taps = problem.elements, problem.axes.taps
        accumulator = self.float_accumulator(
            builder, problem, count_format(problem, self.min_count)
        )
        kind = replace(self._dividing_in(accumulator), accumulator=accumulator)
        if not x.has_wide_range or x.in_registers != accumulator or same(taps, 1):
            return kind
        if not problem.is_careful:
            return replace(kind, retry=builder.retry_flag())
        halvings = where(taps <= 2**_FEW_HALVINGS, _FEW_HALVINGS, _MANY_HALVINGS[accumulator])
        return replace(kind, halvings=halvings, doublings=halvings)

    def _summing_integers(self, builder: Builder, problem: PoolProblem) -> Self:
        """In the narrowest types in which both the sums and their quotients are exact."""
        x, taps, epilogue = problem.elements, problem.axes.taps, problem.delivery.epilogue
        assert epilogue
        gives_integers = not (epilogue.has_arithmetic or self.scale or epilogue.y.stored.is_float)
        kind = replace(self, accumulator=_integer_accumulator(builder, x, taps, gives_integers))
        if kind.accumulator == INT128:
            return replace(kind, division="exact", size_format=INT64)
        if kind.accumulator == FLOAT64:
            return kind._dividing_in(FLOAT64)
        if gives_integers and self.divisor is None and x.bits <= 16:
            keeps_type = x.is_integer and epilogue.y.stored == x
            return replace(kind._rounding(x), narrowed_to=x.in_registers if keeps_type else None)
        has_small_sums = not is_fixed(taps) or _stays_below(_EXACT_FLOAT32_QUOTIENT, x, taps)
        has_small_size = not is_fixed(self.size) or self.size < _EXACT_FLOAT32_QUOTIENT
        return kind._dividing_in(
            problem.arithmetic if has_small_sums and has_small_size else FLOAT64
        )

    def _rounding(self, x: Format) -> Self:
        """With the quickest division that rounds a mean of small integers rightly."""
        if self.uneven or not is_fixed(self.size):
            return replace(self, division="small", size_format=INT32)
        if self.accumulator.bits == 16:
            short = INT16 if x.limits[0] else UINT16
            return replace(self, division="short", short_divisor=self.size, size_format=short)
        # With an odd divisor, a quotient is at least 1 / (2 * divisor) from a tie.
        is_far_from_ties = self.size % 2 and _stays_below(_EXACT_FLOAT32_QUOTIENT, x, self.size)
        return replace(self, division="nearest" if is_far_from_ties else "small", size_format=INT32)

    def with_tables(self, tables: TileTables) -> Self:
        kind = Summing.with_tables(self, tables)
        if not (self.zero_point and self.windows):
            return kind
        counts = (
            tables.of(axis, each).real_count(self.size_format)
            for axis, each in self.windows.items()
            if not each.is_identity
        )
        return replace(kind, real_counts=tuple(counts))

    def for_parts(self) -> Self:
        """Only the thread that has overflowed can tell."""
        return replace(Summing.for_parts(self), retry=self.retry)

    @property
    def finishes_in_floats(self) -> bool:
        return self.division != "short"

    # In kernels.

    def terms(self, value: Vector) -> Partial:
        if self.halvings is None:
            return (value,)
        return (value * half_to_the(self.halvings, value.element),)

    def difference(self, gained: Vector, lost: Vector) -> Partial:
        return (gained - lost,)

    def finish(self, at: Span, partial: Partial) -> Partial:
        total = unless_too_few(partial[0], partial[-1], self.fewest)
        if not self.size_format.is_float:
            mean = self._rounded_mean(at, total)
            return (mean if self.narrowed_to is None else mean.astype(self.narrowed_to),)
        total = total.astype(element := self.size_format)
        if self.zero_point is not None:
            counts = [count[at] for count in self.real_counts]
            total -= tree(operator.mul, [self.zero_point[at].astype(element), *counts])
        if self.division == "by power of two":
            mean = total * (1 / self.size.astype(element))
        elif self.division == "by count":
            mean = total / partial[-1]
        else:
            mean = total / self.window_size(at, element)
        if self.doublings is not None:
            mean = regained(mean, 1 / half_to_the(self.doublings, element))
        return (mean if self.scale is None else mean * self.scale[at].astype(element),)

    def _rounded_mean(self, at: Span, total: Vector) -> Vector:
        if self.division == "exact":
            size = self.window_size(at, INT64).tile(total.lanes).astype(UINT64)
            # A lane beyond the row's end may have a size of 0, which would trap.
            return means.exact_quotient(total, maximum(size, 1))
        total = total.astype(self.size_format)
        if self.short_divisor:
            return means.short_quotient(total, self.short_divisor)
        if self.division == "nearest":
            return means.nearest(total, self.size)
        return means.small_quotient(total, self.window_size(at, INT32))

    def is_unsound(self, registers: list[Vector]) -> Vector:
        return ~(abs(tree(operator.add, registers)) < math.inf)  # a sum keeps what is not finite

    def confirms_retry(self) -> Vector:
        """NaN in the data is common, and no reason to pool again."""
        return may_have_overflowed()


def _stays_below(limit: int, x: Format, taps: Size) -> Size:
    """Whether any sum of so many integers does. Their product may not fit 64 bits."""
    most_taps = (limit - 1) // max(map(abs, x.limits))
    return most_taps > 0 and taps <= most_taps


def _integer_accumulator(builder: Builder, x: Format, taps: Size, gives_integers: bool) -> Format:
    if is_fixed(taps) and _stays_below(INT16.limits[1] + 1, x, taps):
        return INT16
    if is_fixed(taps) and x == UINT8 and _stays_below(_LARGEST_UINT16_SUM + 1, x, taps):
        return UINT16
    int32_limit = INT32.limits[1] if is_fixed(taps) else _EXACT_FLOAT32_QUOTIENT
    if builder.size_class(_stays_below(int32_limit, x, taps)):
        return INT32
    if not gives_integers or builder.size_class(_stays_below(_EXACT_FLOAT64_QUOTIENT, x, taps)):
        return FLOAT64
    return INT128
