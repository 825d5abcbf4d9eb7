"""Windows that give their median or their mode. Their partial is only ever one element's key."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from primnorm._family.windowed import WindowedCall
from primnorm._fusion.epilogue import Epilogue
from primnorm._plan import tuning
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import maximum, minimum, round_up
from primnorm._plan.views import Nest
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.along import PoolCopy
from primnorm._pool.kernels.ranking import Ranked, SearchWindows, SortWindows
from primnorm._pool.kernels.reducer import Load, Partial, last_pass_only
from primnorm._pool.kinds.base import Kind
from primnorm._pool.kinds.counting import refuse_rounding, unless_too_few
from primnorm._pool.passes import Pass
from primnorm._pool.problem import PoolProblem
from primnorm._simd.formats import FLOAT32, FLOAT64, Format, unsigned
from primnorm._simd.pointer import Pointer
from primnorm._simd.spans import Span
from primnorm._simd.spec import Parameter
from primnorm._simd.vector import Vector, constant, where


class _RankingKind(Kind):
    has_any_shape = False
    is_mode: ClassVar[bool]

    element: Format = FLOAT32  # that the keys stand for. They are of the `accumulator`'s type
    has_presence: bool = False  # whether a window may lack elements
    fewest: Parameter = last_pass_only()  # elements that give a number
    rounds_mean: bool = last_pass_only(False)  # of two integers

    def make_results(self, call: WindowedCall, dtype: Any) -> list[ArrayInfo]:
        if call.taps > tuning.MOST_RANKED_TAPS:
            raise ValueError(
                f"the kernel may have at most {tuning.MOST_RANKED_TAPS} elements; got {call.taps}"
            )
        is_fractional = bool(call.fusion.src or call.fusion.post_ops or self.min_count > 1)
        call.make_result(dtype, call.result_shape, is_fractional=is_fractional)
        refuse_rounding(call, self.min_count)
        return []

    def epilogue(self, call: WindowedCall) -> Epilogue:
        return call.epilogue(picks=True)

    def with_arithmetic(self, builder: Builder, problem: PoolProblem) -> tuple[Kind, PoolProblem]:
        element, epilogue = problem.elements.in_registers, problem.delivery.epilogue
        assert epilogue
        windows: list[Any] = list(problem.axes.windows.values())
        is_padded = any(not (w.mode or w.is_unpadded) or w.may_overhang for w in windows)
        kind = replace(
            self,
            element=element,
            accumulator=unsigned(element.bits),
            has_presence=is_padded or (self.skips_nan and element.is_float),
            fewest=self.min_count if self.min_count > 1 else None,
            rounds_mean=not (epilogue.has_arithmetic or epilogue.y.stored.is_float),
        )
        return kind, problem

    def passes(self, builder: Builder, problem: PoolProblem) -> list[Pass]:
        axes = problem.axes
        pooled = tuple(axis for axis, each in axes.windows.items() if not each.is_identity)
        most = (
            tuning.MOST_SORTED_MODE_TAPS
            if self.is_mode
            else tuning.most_sorted_taps(self.element.size)
        )
        kernel = SortWindows if axes.taps <= most else SearchWindows
        return [Pass(PoolCopy), Pass(kernel, pooled or (axes.row,))]

    def tile_sizes(self, axes: Axes, passes: Sequence[Pass], sizes: Nest) -> Nest:
        if len(axes.windows) != 2:
            return sizes
        column, windows = next(iter(axes.windows.items()))
        rows = round_up(maximum(sizes[column], tuning.FEWEST_RANKED_ROWS), tuning.sorted_rows(1))
        return {**sizes, column: minimum(rows, windows.outputs)}

    def most_unroll(self, loops_over_taps: bool) -> int | None:
        return None

    # In kernels.

    @property
    def identity(self) -> tuple[float, ...]:
        return (self.accumulator.limits[1], 0)[: 1 + self.has_presence]

    @property
    def _sign(self) -> int:
        return 0 if self.element.kind == "unsigned" else 1 << self.element.bits - 1

    def of_element(self, x: Pointer, load: Load) -> Partial:
        value, highest = load(x.but(loaded=self.element)), self.accumulator.limits[1]
        key, presence = value.view(self.accumulator), constant(1, self.accumulator, value.lanes)
        if value.is_float:  # a negative one counts down
            flips = (value.bits >> value.element.bits - 1).view(key.element) | self._sign
            key = where(value == value, key ^ flips, highest)
            presence = where(value == value, presence, 0) if self.skips_nan else presence
        else:
            key ^= self._sign
        return (key, presence)[: 1 + self.has_presence]

    def _value(self, key: Vector) -> Vector:
        if not self.element.is_float:
            return (key ^ self._sign).view(self.element)
        return where(key.bits < 0, key ^ self._sign, ~key).view(self.element)

    def finish(self, at: Span, partial: Partial) -> Partial:
        ranked = Ranked(*partial)
        value = self._value(ranked.lower)
        if ranked.upper is not ranked.lower:
            value = self._mean(ranked.lower, ranked.upper)
        if self.element.is_float:  # the highest key is a NaN, as that of a missing element is
            value = where(ranked.top == self.accumulator.limits[1], math.nan, value)
        if self.fewest is None:
            return (value,)
        value = value if value.is_float else value.astype(FLOAT64)
        return (unless_too_few(value, ranked.present.astype(FLOAT64), self.fewest),)

    def _mean(self, lower: Vector, upper: Vector) -> Vector:
        if self.rounds_mean and not self.element.is_float:
            below = lower + (upper - lower >> 1)
            return self._value(below + ((lower ^ upper) & below & 1))  # a tie goes to even
        a, b = (self._value(key).astype(FLOAT64) for key in (lower, upper))
        mean = (a + b) * 0.5
        return where(abs(mean) < math.inf, mean, a * 0.5 + b * 0.5)


class Median(_RankingKind):
    is_mode = False


class Mode(_RankingKind):
    is_mode = True

    def make_results(self, call: WindowedCall, dtype: Any) -> list[ArrayInfo]:
        if call.x.format.is_float:
            raise TypeError(f"x must hold integers or bools for a mode; got dtype {call.x.dtype}")
        return _RankingKind.make_results(self, call, dtype)
