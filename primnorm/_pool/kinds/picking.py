"""Windows that pick their largest or smallest element, exactly, and can tell where it was."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from primnorm._family.geometry import taps_format
from primnorm._family.windowed import WindowedCall
from primnorm._family.windows import Parts, Windows
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size
from primnorm._plan.views import View
from primnorm._pool.kernels.reducer import (
    Load,
    Partial,
    first_pass_only,
    last_pass_only,
    planner_only,
)
from primnorm._pool.kinds.base import Kind
from primnorm._pool.kinds.counting import count_format, presence, refuse_rounding, unless_too_few
from primnorm._pool.problem import PoolProblem
from primnorm._pool.tables import TileTables
from primnorm._simd.formats import INT32, INT64, Format, signed
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, as_bits, constant, either_is_nan, maximum, minimum, where

Argmax = Literal["indices", "taps"]  # it counts in the input's plane, or in the window

_LARGEST_INT32_ARGMAX = 1 << 29  # passes also count through padding, and mark it with 2**30
_MOST_TAPS = 1 << 32


class Pick(Kind):
    """Its partial is the best element so far, and then its position or a count, if either is due.

    NaN wins, unless it is skipped. Of equal elements, the first does.
    """

    commutes_with_scaling = True

    is_largest: bool
    argmax: Argmax | None = planner_only()
    positions: Size = planner_only()  # that an argmax can have
    counts: bool = False
    fewest: Parameter = last_pass_only()  # elements that give a number
    # What the last pass adds to a position: a table for each axis, and a number for the tile.
    position_tables: tuple[Operand, ...] = last_pass_only(())
    position_offset: Parameter = last_pass_only()
    # Small floats are compared as integer keys. These are subtracted, and added again.
    key_shift: int | None = first_pass_only()
    result_key_shift: int | None = last_pass_only()

    def make_results(self, call: WindowedCall, dtype: Any) -> list[ArrayInfo]:
        is_fractional = bool(call.fusion.src or call.fusion.post_ops or self.min_count > 1)
        call.make_result(dtype, call.result_shape, is_fractional=is_fractional)
        refuse_rounding(call, self.min_count)
        if self.argmax is None:
            return []
        if self.argmax == "taps" and call.taps > _MOST_TAPS:
            raise ValueError(f"return_taps needs a kernel of at most 2**32 taps; got {call.taps}")
        stored = INT64 if self.argmax == "indices" else taps_format(call.taps)
        return [call.builder.allocate(call.y.shape, stored.dtype, call.order)]

    @property
    def has_second_result(self) -> bool:
        return self.argmax is not None

    def epilogue(self, call: WindowedCall) -> Epilogue:
        return call.epilogue(picks=True)

    def for_windows(self, builder: Builder, windows: Mapping[str, Windows]) -> Self:
        if self.argmax is None:
            return self
        units, positions = {}, 1
        for axis, each in reversed(list(windows.items())):
            units[axis] = positions
            positions = positions * (each.inputs if self.argmax == "indices" else each.taps)
        padding = sum(units[axis] * each.taps * each.dilation for axis, each in windows.items())
        is_huge = builder.size_class(positions + padding >= _LARGEST_INT32_ARGMAX)
        stored = INT64 if is_huge else INT32
        return replace(self, position_format=stored, position_units=units, positions=positions)

    def with_arithmetic(self, builder: Builder, problem: PoolProblem) -> tuple[Kind, PoolProblem]:
        if self.min_count > 1:
            accumulator = count_format(problem, self.min_count)
            counting = replace(self, accumulator=accumulator, counts=True, fewest=self.min_count)
            return counting, problem
        if self._can_compare_keys(problem):
            return self._with_keys(problem)
        return replace(self, accumulator=problem.elements.in_registers), problem

    def _can_compare_keys(self, problem: PoolProblem) -> bool:
        """Whether it only moves small floats, which then need not be widened."""
        x, epilogue = problem.elements, problem.delivery.epilogue
        if not epilogue or epilogue.has_arithmetic or self.argmax or self.scale:
            return False
        if problem.source.steps:
            return False
        return x.is_float and x.bits < 32 and x == x.native == epilogue.y.stored

    def _with_keys(self, problem: PoolProblem) -> tuple[Kind, PoolProblem]:
        """Shifted by the number of NaNs of one sign, keys wrap around: all NaNs lie at one end."""
        x, epilogue = problem.source.x, problem.delivery.epilogue
        assert epilogue
        key, are_nans_on_top = signed(x.stored.bits), self.is_largest != self.skips_nan
        shift = x.stored.nans if are_nans_on_top else -x.stored.nans
        x, y = (view.but(stored=key, loaded=None) for view in (x, epilogue.y))
        delivery = replace(problem.delivery, epilogue=replace(epilogue, y=y))
        kind = replace(self, accumulator=key, key_shift=shift, result_key_shift=shift)
        return kind, replace(problem, source=Source(x=x), delivery=delivery)

    def position_step(self, axis: str, windows: Windows) -> Size:
        unit = (self.position_units or {}).get(axis, 0)
        return unit * windows.dilation if self.argmax == "indices" else unit

    def with_tables(self, tables: TileTables) -> Self:
        if not (units := self.position_units):
            return self
        starts = [self._start(tables, a, units[a]) for a in units if a in tables.tile.windows]
        return replace(
            self,
            position_tables=tuple(table for table, _ in starts if table),
            position_offset=sum(offset for _, offset in starts),
        )

    def _start(self, tables: TileTables, axis: str, unit: Size) -> tuple[View | None, Size]:
        """The position from which a pass has counted, as a table and a part for the whole tile."""
        assert self.position_format
        tile, windows = tables.tile, tables.tile.windows[axis]
        low, counts_padding = tile.inputs.start(axis), axis in tables.counted_from_padding
        if isinstance(windows, Parts):
            window = (
                0 if self.argmax == "indices" else windows.window_start(tile.outputs.start(axis))
            )
            return None, (low - window) * unit
        if self.argmax == "indices":
            per_skipped_tap = -windows.dilation * unit if counts_padding else 0
            return tables.of(axis).position(self.position_format, unit, per_skipped_tap), low * unit
        if counts_padding or windows.is_identity:
            return None, 0
        return tables.of(axis).position(self.position_format, 0, unit), 0

    # In kernels.

    @property
    def formats(self) -> tuple[Format, ...]:
        if self.position_format:
            return self.accumulator, self.position_format
        return (self.accumulator,) * (1 + self.counts)

    @property
    def identity(self) -> tuple[float, ...]:
        low, high = (-math.inf, math.inf) if self.accumulator.is_float else self.accumulator.limits
        worst = low if self.is_largest else high
        if self.skips_nan and self.accumulator.is_float:
            worst = math.nan
        if self.position_format:
            return worst, self.position_format.limits[1] // 2
        return (worst, 0) if self.counts else (worst,)

    @property
    def is_idempotent(self) -> bool:
        return not self.counts

    @property
    def rounds(self) -> bool:
        return False

    @property
    def may_lose_nan(self) -> bool:
        return self.accumulator.is_float and not (self.position_format or self.skips_nan)

    def of_element(self, x: Pointer, load: Load) -> Partial:
        value = load(x)
        if self.key_shift:
            value = _in_order(value) - self.key_shift
        if self.position_format:
            return value, constant(0, self.position_format, value.lanes)
        return (value, presence(value)) if self.counts else (value,)

    def shifted(self, partial: Partial, distance: Any) -> Partial:
        return (partial[0], partial[1] + distance) if self.position_format else partial

    def combine(self, left: Partial, right: Partial) -> Partial:
        a, b = left[0], right[0]
        if self.position_format:
            wins = (b > a if self.is_largest else b < a) | (b == a) & (right[1] < left[1])
            if b.is_float:
                wins |= b != b
            return where(wins, b, a), where(wins, right[1], left[1])
        best = maximum(a, b) if self.is_largest else minimum(a, b)  # `b`, if either is NaN
        if self.skips_nan and b.is_float:
            best = where(b != b, a, best)
        return (best, left[1] + right[1]) if self.counts else (best,)

    def combine_all(self, partials: Sequence[Partial]) -> Partial:
        combined = tree(self.combine, partials)
        if not self.may_lose_nan or len(partials) == 1:
            return combined
        # One comparison tests two values, and all ones are a NaN.
        (best,), values = combined, [value for (value,) in partials]
        pairs = (either_is_nan(values[i - 1], values[i]) for i in range(0, len(values), 2))
        ones = tree(operator.or_, [as_bits(pair, best.element) for pair in pairs])
        return ((best.bits | ones).view(best.element),)

    def hand_on(self, at: Span, partial: Partial) -> Partial:
        if self.position_offset is None:
            return partial
        starts = [table[at] for table in self.position_tables]
        return partial[0], tree(operator.add, [partial[1], *starts]) + self.position_offset

    def finish(self, at: Span, partial: Partial) -> Partial:
        value, *others = self.hand_on(at, partial)
        if self.result_key_shift:
            value = _in_order(value + self.result_key_shift)
        value = unless_too_few(value, partial[-1], self.fewest)
        if self.scale is not None:
            value = value.astype(self.scale.loaded)
            if self.zero_point is not None:
                value -= self.zero_point[at].astype(value.element)
            value *= self.scale[at]
        return value, *others


def _in_order(bits: Vector) -> Vector:
    """From a float's bits to an integer that sorts like it, or back."""
    return bits ^ where(bits < 0, constant(bits.element.limits[1], bits.element), 0)
