"""The order in which a resize takes its axes, and the tiles that suit it."""

from __future__ import annotations

import math
from typing import NamedTuple

from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, clamp, even_tile, is_fixed, maximum, minimum, round_up, where
from primnorm._plan.views import volume
from primnorm._resize.problem import ResizeProblem


class Pass(NamedTuple):
    axis: str | None  # a pass without one only converts
    is_along: bool = False
    grows: bool = False


def inner_axes(problem: ResizeProblem) -> tuple[str, list[str]]:
    """The innermost of the axes to resize, and the channels' axes within that."""
    order = list(problem.inputs)
    row = max(problem.windows, key=order.index)
    return row, order[order.index(row) + 1 :]


def choose_passes(builder: Builder, problem: ResizeProblem, is_mirrored: bool) -> list[Pass]:
    """Axes shrink from the outside in, and grow from the inside out, so rows are few in between.

    With few channels, the first pass always ends in scratch and the last starts there. So pictures
    of all sizes share their kernels.
    """
    row, channels = inner_axes(problem)
    is_along = builder.size_class(volume(problem.inputs, channels) < tuning.FEWEST_RESIZED_CHANNELS)
    shrinking, along, growing = list[Pass](), list[Pass](), list[Pass]()
    for axis in (axis for axis in problem.inputs if axis in problem.windows):
        windows = problem.windows[axis]
        if axis == row and is_along:
            if is_mirrored or builder.size_class(windows.changes):
                along.append(Pass(axis, is_along=True))
        elif builder.size_class(windows.outputs > windows.inputs):
            growing.insert(0, Pass(axis, grows=True))
        elif builder.size_class(windows.changes):
            shrinking.append(Pass(axis))
    if not is_along:
        return [*shrinking, *growing] or [Pass(None)]
    return [*(shrinking or [Pass(None)]), *along, *(growing or [Pass(None)])]


def tile_sizes(
    builder: Builder, problem: ResizeProblem, passes: list[Pass], moved: Size
) -> dict[str, Size]:
    """Of the result. Rows are as long as scratch allows, since memory is slow at short ones."""
    return _Tiling(builder, problem, passes).sizes(moved)


class _Tiling:
    """It gives each axis an *extent*: its most elements in the scratch between two passes."""

    def __init__(self, builder: Builder, problem: ResizeProblem, passes: list[Pass]) -> None:
        self.target, self.problem = builder.target, problem
        self.passes = {each.axis: each for each in passes if each.axis}
        first, last = passes[0], passes[-1]
        # Scratch never holds these at the larger of their two sizes.
        self.narrow = {None if first.grows else first.axis, last.axis if last.grows else None}
        has_lanes = any(each.is_along for each in passes)
        self.lanes = tuning.lanes(self.target, problem.working.size) if has_lanes else 1

    def sizes(self, moved: Size) -> dict[str, Size]:
        problem, size = self.problem, self.problem.working.size
        (row, channels), order = inner_axes(problem), list(problem.inputs)
        outer = order[: order.index(row)]
        extents = {axis: minimum(self._least(axis), self._whole(axis)) for axis in outer}
        for axis in outer[-1:]:  # room for a row in each lane, from whichever axes those come
            extents[axis] = round_up(self._least(axis), self.lanes)
        room = tuning.resize_tile_bytes(self.target) // size // math.prod(extents.values())
        for axis in reversed(channels):
            extents[axis] = self._channels(problem.inputs[axis], room // self._least(row))
            room //= extents[axis]
        extents[row] = clamp(room, 1, self._whole(row))
        elements = maximum(
            tuning.tile_bytes(self.target, moved) // size, math.prod(extents.values())
        )
        for axis in reversed(outer):
            factor = elements // math.prod(extents.values())
            extents[axis] = minimum(extents[axis] * factor, self._whole(axis))
        return {axis: self._outputs(axis, extent) for axis, extent in extents.items()}

    def _channels(self, count: Size, room: Size) -> Size:
        """All of them, if a model fixes that they fit: then pixels join into one row."""
        if self.lanes > 1 or (is_fixed(count) and count <= tuning.LONGEST_KNOWN_ROW):
            return count
        tile = even_tile(count, maximum(room, tuning.FEWEST_TILE_CHANNELS))
        return minimum(round_up(tile, tuning.FEWEST_TILE_CHANNELS), count)

    def _whole(self, axis: str) -> Size:
        sizes = self.problem.inputs[axis], self.problem.outputs[axis]
        return minimum(*sizes) if axis in self.narrow else maximum(*sizes)

    def _least(self, axis: str) -> Size:
        """Neighbouring tiles both work on the inputs that their windows share."""
        least: Size = tuning.SHORTEST_TILE_RUN if axis == self.problem.crossing else 1
        if axis not in self.passes or (axis in self.narrow and not self.passes[axis].grows):
            return least
        shared = minimum(self.problem.windows[axis].taps - 1, tuning.MOST_SHARED_TAPS)
        return maximum(least, tuning.TILE_OVERLAPS * shared)

    def _outputs(self, axis: str, extent: Size) -> Size:
        outputs = self.problem.outputs[axis]
        if axis not in self.passes or (axis in self.narrow and not self.passes[axis].grows):
            return extent
        windows = self.problem.windows[axis]
        tile = where(extent >= windows.inputs, outputs, windows.most_outputs(extent))
        if axis not in self.narrow:
            return even_tile(outputs, minimum(tile, extent))
        # A result that lies across the source's order goes through scratch too.
        return minimum(tile, extent * (2 if self.problem.crossing else tuning.LARGEST_TILE_GROWTH))
