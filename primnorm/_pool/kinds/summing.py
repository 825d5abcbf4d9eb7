"""What the kinds of window share that add up some term of each element."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from primnorm._family.windows import Windows
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, is_fixed
from primnorm._pool.kernels.reducer import Load, Partial, last_pass_only, planner_only
from primnorm._pool.kinds.base import Kind
from primnorm._pool.kinds.counting import presence
from primnorm._pool.passes import longest_chain
from primnorm._pool.problem import PoolProblem
from primnorm._pool.tables import TileTables
from primnorm._simd.formats import FLOAT32, FLOAT64, INT16, INT32, UINT16, Format
from primnorm._simd.pointer import Pointer
from primnorm._simd.shuffles import tree
from primnorm._simd.spans import Span
from primnorm._simd.spec import Operand, Parameter
from primnorm._simd.vector import Vector, where


class Summing(Kind):
    """Its partial is a sum for each of its `terms`, and then perhaps a count of the elements."""

    counts: bool = False
    fewest: Parameter = last_pass_only()  # elements that give a number
    # The size of a window: a number, times a table for each of the `uneven` axes.
    size: Parameter = last_pass_only()
    size_tables: tuple[Operand, ...] = last_pass_only(())
    size_format: Format = last_pass_only(FLOAT64)
    uneven: Mapping[str, Windows] | None = planner_only()

    def sized_by(self, windows: Mapping[str, Windows]) -> Self:
        """With the `size` of these windows."""
        sizes = {axis: each.uniform_divisor() for axis, each in windows.items()}
        uneven = {axis: windows[axis] for axis, size in sizes.items() if size is None}
        even = math.prod(size for size in sizes.values() if size is not None)
        return replace(self, size=even, uneven=uneven)

    def with_tables(self, tables: TileTables) -> Self:
        if not (self.is_last and self.uneven):
            return self
        own = (tables.of(*each).divisor(self.size_format) for each in self.uneven.items())
        return replace(self, size_tables=tuple(own))

    def float_accumulator(self, builder: Builder, problem: PoolProblem, least: Format) -> Format:
        """float32 will do if no sum goes through many additions."""
        if least == FLOAT64:
            return FLOAT64
        is_deep = self.longest_chain(builder, problem, FLOAT32) > tuning.FLOAT32_DEPTH
        return FLOAT64 if builder.size_class(is_deep) else least

    def longest_chain(
        self, builder: Builder, problem: PoolProblem, accumulator: Format, unroll: int | None = None
    ) -> Size:
        """The most additions that one value would go through, which bounds a sum's error."""
        axes, passes = problem.axes, replace(self, accumulator=accumulator).passes(builder, problem)
        channels = axes.channels if is_fixed(axes.channels) else 1
        row = tuning.row_shape(builder.target, accumulator.size, channels, unroll)
        return longest_chain(axes, passes, row)

    @property
    def needs_short_chains(self) -> bool:
        return self.accumulator == FLOAT32

    @property
    def finishes_in_floats(self) -> bool:
        return True

    # In kernels.

    def terms(self, value: Vector) -> Partial:
        """Those of 0 must be 0, since padding adds nothing."""
        return (value,)

    @property
    def identity(self) -> tuple[float, ...]:
        return (0,) * (1 + self.counts)

    @property
    def may_subtract(self) -> bool:
        return self.accumulator in (INT16, UINT16, INT32)

    def of_element(self, x: Pointer, load: Load) -> Partial:
        value = load(x)
        terms = self.terms(where(value == value, value, 0) if self.skips_nan else value)
        return (*terms, presence(value)) if self.counts else terms

    def combine(self, left: Partial, right: Partial) -> Partial:
        return tuple(map(operator.add, left, right))

    def window_size(self, at: Span, element: Format) -> Vector:
        """A scalar, if all windows are alike."""
        factors = [table[at] for table in self.size_tables]
        return tree(operator.mul, [self.size.astype(element), *factors])  # type: ignore[no-any-return]
