"""What the pools' operation and planner ask of a kind of window."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

from primnorm._family.windowed import WindowedCall
from primnorm._family.windows import Windows
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size
from primnorm._plan.views import Nest
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.reducer import Reducer, last_pass_only, planner_only
from primnorm._pool.passes import Pass, choose_passes
from primnorm._pool.problem import PoolProblem
from primnorm._pool.tables import TileTables
from primnorm._simd.spec import Operand


class Kind(Reducer):
    """A public function makes one from its options. Planning makes ever more complete copies.

    The methods here are called in the order in which they stand, and all have defaults. A new kind
    needs only `identity` and `combine` of `Reducer`, and perhaps `of_element` and `finish`.
    """

    # Whether scaling its elements by a positive number scales its result by the same.
    commutes_with_scaling: ClassVar[bool] = False
    # Whether all taps count alike, so that the planner may cut a window up, or join its axes.
    has_any_shape: ClassVar[bool] = True

    skips_nan: bool = False
    min_count: int = planner_only(0)  # with fewer elements a window gives NaN
    # What one element along each axis adds to a position, if it has a `position_format`.
    position_units: Mapping[str, Size] | None = planner_only()
    # Those of the source, if it `takes_codes`.
    scale: Operand | None = last_pass_only()
    zero_point: Operand | None = last_pass_only()

    def __eq__(self, other: object) -> bool:
        """Calls with equal options share an operation."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    # Checking a call.

    def make_results(self, call: WindowedCall, dtype: Any) -> list[ArrayInfo]:
        """Make the call's result, and return any further ones. It may widen the arithmetic."""
        call.make_result(dtype, call.result_shape)
        return []

    @property
    def has_second_result(self) -> bool:
        return False

    def epilogue(self, call: WindowedCall) -> Epilogue:
        return call.epilogue()

    @property
    def retries_ordinary_data(self) -> bool:
        """Whether data as plain as a constant needs its careful plan, so `prepare` compiles it."""
        return False

    # Planning it.

    def for_windows(self, builder: Builder, windows: Mapping[str, Windows]) -> Self:
        """A copy with its `position_units`, if it has any. The axes are in the array's order."""
        return self

    @property
    def skips_more_than_nan(self) -> bool:
        """Whether `skips_nan` matters for integers too."""
        return self.min_count > 1

    def takes_codes(self, source: Source) -> bool:
        """Whether it can pool quantized values as they are, and dequantize in `finish`."""
        if source.x.stored.is_float:
            return self.commutes_with_scaling and source.zero_point is None
        return self.commutes_with_scaling and not self.skips_nan

    def with_arithmetic(self, builder: Builder, problem: PoolProblem) -> tuple[Kind, PoolProblem]:
        """A copy with its accumulator. It may also change the types that arrays are seen as."""
        return replace(self, accumulator=problem.arithmetic), problem

    def passes(self, builder: Builder, problem: PoolProblem) -> list[Pass]:
        return choose_passes(builder, problem.axes, self, problem.has_dense_rows)

    def tile_sizes(self, axes: Axes, passes: Sequence[Pass], sizes: Nest) -> Nest:
        """Those that the planner has chosen, or others that suit its kernels better."""
        return sizes

    def position_step(self, axis: str, windows: Windows) -> Size:
        """What one tap along an axis adds to a position."""
        return (self.position_units or {}).get(axis, 0)

    def with_tables(self, tables: TileTables) -> Self:
        """A copy for the last pass over a tile, with what it needs to know of each window."""
        return self

    @property
    def needs_short_chains(self) -> bool:
        """Whether combining all taps of a long window in one chain would lose too much."""
        return False

    def most_unroll(self, loops_over_taps: bool) -> int | None:
        """A limit to the unrolling of loops, if its partials would not fit the registers."""
        return 2 if len(self.formats) > 1 else None

    @property
    def finishes_in_floats(self) -> bool:
        """Whether `finish` widens small integers, which takes more registers."""
        return self.scale is not None

    def for_parts(self) -> Self:
        """For the first of two phases, which leaves a partial for each part of a long window."""
        return replace(self._without("last"), is_last=False)

    def for_joining(self) -> Self:
        """For the second phase. The positions in its partials are final."""
        return replace(self._without("first"), is_first=False, position_units=None)

    def in_pass(self, is_first: bool, is_last: bool) -> Self:
        """As a kernel gets it. Without the fields of other passes, more calls share that kernel."""
        kind = self._without("planner")
        if not is_first:
            kind = replace(kind._without("first"), is_first=False)
        if not is_last:
            kind = replace(kind._without("last"), is_last=False)
        return kind

    def _without(self, role: str) -> Self:
        own = (each for each in fields(self) if each.metadata.get("for") == role)
        defaults: dict[str, Any] = {each.name: each.default for each in own}
        return replace(self, **defaults)
