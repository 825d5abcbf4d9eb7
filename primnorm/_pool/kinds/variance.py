"""Windows that take the variance of their elements, and can tell their mean too.

As a rule a partial is the sum and the sum of squares, in float64 or as exact integers. Those cancel
if the mean dwarfs the spread, and a careful plan then sums the distances from an element.
"""

from __future__ import annotations

import math
import operator
from dataclasses import replace
from typing import Any

from primnorm import dispatch
from primnorm._family.windowed import WindowedCall
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._pool.kernels.reducer import Load, Partial, first_pass_only, last_pass_only
from primnorm._pool.kinds.base import Kind
from primnorm._pool.kinds.counting import presence, unless_too_few
from primnorm._pool.kinds.summing import Summing
from primnorm._pool.problem import PoolProblem
from primnorm._simd.control import choose, unspeculated
from primnorm._simd.convert import float64_parts, half_to_the
from primnorm._simd.formats import FLOAT64, INT32, UINT8, Format
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import pieces, tree
from primnorm._simd.spans import Span
from primnorm._simd.spec import Parameter
from primnorm._simd.vector import (
    Vector,
    any_true,
    constant,
    fma,
    intrinsic,
    maximum,
    where,
)
from primnorm.dispatch import Capability

_LONGEST_CHAIN = 160  # of additions in a row, for plain sums
# Each addition in a chain may put three roundings of the squares into the variance. The deviation
# is promised to 1e-5, and so the variance to twice that.
_LEAST_SHARE_PER_ADDITION = 3 * 2.0**-53 / 1.9e-5


class Variance(Summing):
    ddof: Parameter = last_pass_only()
    returns_mean: bool = last_pass_only(False)
    taps: Parameter = last_pass_only()  # of a whole window
    chain: Parameter = last_pass_only()  # the most additions in a row, if the sums may be inexact

    def make_results(self, call: WindowedCall, dtype: Any) -> list[ArrayInfo]:
        call.make_result(dtype, call.result_shape)
        is_plain = call.y.format.is_float and not call.fusion.dst
        mean_dtype = call.dtype if is_plain else call.arithmetic.dtype
        # A post-op may bring back into range a variance that float32 cannot hold.
        if call.x.format.has_wide_range or call.fusion.src:
            call.arithmetic = FLOAT64
        if not self.returns_mean:
            return []
        return [call.builder.allocate(call.y.shape, mean_dtype, call.order)]

    @property
    def has_second_result(self) -> bool:
        return self.returns_mean

    @property
    def retries_ordinary_data(self) -> bool:
        return True

    def with_arithmetic(self, builder: Builder, problem: PoolProblem) -> tuple[Kind, PoolProblem]:
        x, taps = problem.elements, problem.axes.taps
        fewest = self.min_count if self.min_count > 1 else None
        kind = replace(self, accumulator=FLOAT64, counts=self.skips_nan, fewest=fewest, taps=taps)
        sums = kind if self.skips_nan else kind.sized_by(problem.axes.windows)
        has_bytes = x.bits == 8 and not (x.is_float or self.skips_nan)
        if has_bytes and taps * UINT8.limits[1] ** 2 <= INT32.limits[1]:
            return replace(sums, accumulator=INT32), problem
        chain = self.longest_chain(builder, problem, FLOAT64, unroll=2)
        if problem.is_careful or builder.size_class(chain > _LONGEST_CHAIN):
            # Halved so often, no sum overflows before the variance does.
            halvings = taps.bit_length() + 1 if x.native == FLOAT64 else None
            return _AboutPivot(**vars(kind), halvings=halvings, doublings=halvings), problem
        if _are_sums_exact(x, taps):
            return sums, problem
        return replace(sums, chain=chain, retry=builder.retry_flag()), problem

    @property
    def needs_short_chains(self) -> bool:
        return self.accumulator.is_float

    def most_unroll(self, loops_over_taps: bool) -> int | None:
        """Its vectors have few lanes, and a kernel that loops over taps needs many."""
        return None if loops_over_taps and len(self.formats) == 2 else 2

    # In kernels.

    @property
    def identity(self) -> tuple[float, ...]:
        return (0,) * (2 + self.counts)

    def terms(self, value: Vector) -> Partial:
        return value, value * value

    def difference(self, gained: Vector, lost: Vector) -> Partial:
        return gained - lost, (gained - lost) * (gained + lost)

    def finish(self, at: Span, partial: Partial) -> Partial:
        results = self.variance_and_mean(at, partial)
        return tuple(unless_too_few(each, partial[-1], self.fewest) for each in results)

    def variance_and_mean(self, at: Span, partial: Partial) -> Partial:
        total, count = partial[0].astype(FLOAT64), self._count(at, partial)
        excess = self._excess(partial, count)
        if self.chain is not None:
            excess = where(count > 1, excess, total - total)  # one element has no spread
        return excess * self._reciprocal(count), total / count

    def evidence(self, at: Span, partial: Partial) -> Vector:
        """Negative if the sums have overflowed or cancelled. NaN in the data gives NaN."""
        squares, count = partial[1], self._count(at, partial)
        share = (self.chain + 1).astype(FLOAT64) * _LEAST_SHARE_PER_ADDITION
        margin = where(count > 1, self._excess(partial, count) - squares * (count * share), 0)
        return where(squares * count == math.inf, -1, margin)

    def is_unsound(self, registers: list[Vector]) -> Vector:
        return tree(operator.or_, [each < 0 for each in registers])  # type: ignore[no-any-return]

    def _count(self, at: Span, partial: Partial) -> Vector:
        return partial[-1] if self.counts else self.window_size(at, FLOAT64)

    def _excess(self, partial: Partial, count: Vector) -> Vector:
        """The variance times the count's square."""
        total, squares = (each.astype(FLOAT64) for each in partial[:2])
        square = total * total
        if self.chain is None and partial[0].is_float and dispatch.has(Capability.FMA):
            lost = intrinsic("fma", total, total, -square)
            return intrinsic("fma", squares, count, -square) - lost  # type: ignore[no-any-return]
        return squares * count - square  # type: ignore[no-any-return]

    def _reciprocal(self, count: Vector) -> Vector:
        """Of `count * (count - ddof)`. Most windows are whole, and share one division."""

        def of(count: Vector) -> Vector:
            return 1 / (count * where(count > self.ddof, count - self.ddof, math.nan))  # type: ignore[no-any-return]

        of_whole = of(self.taps.astype(FLOAT64))
        if not count.lanes:
            return of(count)
        # Lanes beyond the row may hold NaN, which would hide the others from a minimum.
        are_whole = ~any_true(tree(operator.or_, [each < self.taps for each in pieces(count)]))
        return choose(  # type: ignore[no-any-return]
            are_whole, lambda: of_whole.tile(count.lanes), lambda: unspeculated(lambda: of(count))
        )


class _AboutPivot(Variance):
    """Its partial is a *pivot*, which is one of the window's own elements; the sums of the
    distances from that, and of their squares; and a count."""

    halvings: Parameter = first_pass_only()
    doublings: Parameter = last_pass_only()

    @property
    def identity(self) -> tuple[float, ...]:
        return 0, 0, 0, 0

    def of_element(self, x: Pointer, load: Load) -> Partial:
        """What is not finite cannot be a pivot, and goes to the sums."""
        if x.stored.is_long_integer:
            pivot, distance = float64_parts(load(x.but(loaded=x.stored.native)))
            return pivot, distance, distance * distance, constant(1, FLOAT64, pivot.lanes)
        value = load(x)
        if self.halvings is not None:
            value *= half_to_the(self.halvings, FLOAT64)
        pivot, count = where(abs(value) < math.inf, value, 0), constant(1, FLOAT64, value.lanes)
        if self.skips_nan:
            value, count = where(value == value, value, 0), presence(value)
        return pivot, value - pivot, value - value, count

    def combine(self, left: Partial, right: Partial) -> Partial:
        """About the first pivot that is an element."""
        pivot = where(left[3] > 0, left[0], right[0])
        step = right[0] - pivot
        moved = fma(right[3], step, right[1])
        squares = fma(step, right[1] + moved, left[2] + right[2])
        return pivot, left[1] + moved, squares, left[3] + right[3]

    def variance_and_mean(self, at: Span, partial: Partial) -> Partial:
        pivot, distances, squares, count = partial
        reciprocal, shift = self._reciprocal(count), distances / count
        deviations = maximum(0, squares - distances * shift)
        # Squares that have overflowed may have given inf - inf.
        deviations = where((abs(shift) < math.inf) & ~(squares < math.inf), math.inf, deviations)
        variance, mean = deviations * (count * reciprocal), pivot + shift
        if self.doublings is None:
            return variance, mean
        gain = (constant(1, self.doublings.element) << self.doublings).astype(FLOAT64)
        return variance * gain * gain, mean * gain


def _are_sums_exact(stored: Format, taps: int) -> bool:
    """Whether plain sums lose nothing where they cancel, which is where values are close."""
    digits = stored.mantissa + 1 if stored.is_float else stored.code_bits
    terms = taps if dispatch.has(Capability.FMA) else taps * taps
    return terms << 2 * digits < 1 << FLOAT64.mantissa + 1
