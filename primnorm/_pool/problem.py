"""A checked call of a pool, as the planners get it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from primnorm._family.windows import Windows
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size
from primnorm._plan.views import Nest, View, views_in
from primnorm._pool.reducers import Reducer
from primnorm._simd.formats import INT32, INT64, Format

ArgmaxKind = Literal["indices", "taps"]  # it counts in the input's plane, or in the window

_LARGEST_INT32_ARGMAX = 1 << 29  # passes also count through padding, and mark it with 2**30


class Numbering(NamedTuple):
    """How an argmax is counted."""

    format: Format
    units: Mapping[str, Size]  # for each axis that counts
    is_in_input: bool
    positions: Size


@dataclass(frozen=True, kw_only=True)
class PoolProblem:
    """For a backward pass, the source is dy and the epilogue's `y` is dx."""

    order: tuple[str, ...]  # of the axes in memory
    others: Nest  # the axes that are not pooled
    windows: Mapping[str, Windows]  # in the array's order
    reducer: Reducer
    arithmetic: Format
    source: Source
    epilogue: Epilogue | None
    divisor: int | None = None
    argmax_kind: ArgmaxKind | None = None
    argmax: View | None = None  # where it goes; or for a backward pass, where it is
    forward_input: View | None = None  # for a backward pass that has to find it
    has_positive_scale: bool = True  # of the source, if it has one
    min_count: int = 0
    ddof: int = 0
    mean: View | None = None  # where a variance's goes
    is_careful: bool = False  # a plan for ordinary data has had its doubts

    @property
    def views(self) -> list[View]:
        return list(
            views_in((self.source, self.epilogue, self.argmax, self.forward_input, self.mean))
        )

    def numbering(self, builder: Builder) -> Numbering | None:
        if self.argmax_kind is None:
            return None
        is_in_input, units, positions = self.argmax_kind == "indices", {}, 1
        for axis, each in reversed(list(self.windows.items())):
            units[axis] = positions
            positions = positions * (each.inputs if is_in_input else each.taps)
        padding = sum(units[a] * each.taps * each.dilation for a, each in self.windows.items())
        is_huge = builder.size_class(positions + padding >= _LARGEST_INT32_ARGMAX)
        return Numbering(INT64 if is_huge else INT32, units, is_in_input, positions)
