"""Cuts a resize into tiles."""

from __future__ import annotations

import math

from primnorm._family.tiling import HaloTile
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import (
    Size,
    ceil_div,
    clamp,
    even_tile,
    is_fixed,
    maximum,
    minimum,
    round_up,
    where,
)
from primnorm._plan.tiles import Loops, balanced, cut
from primnorm._resize.passes import ResizePass
from primnorm._resize.problem import ResizeProblem
from primnorm.dispatch import Target


class Tiling:
    """Windows that are too long for a table are taken in *parts*: tiles with the same outputs."""

    def __init__(
        self, builder: Builder, problem: ResizeProblem, passes: list[ResizePass], has_parts: bool
    ) -> None:
        windows = {axis: problem.windows[axis] for each in passes for axis in each.axes}
        sizes = _Extents(builder.target, problem, passes).tile_sizes()
        self.has_parts, parts, loops = has_parts, dict.fromkeys(windows, 1), Loops.over_tiles()
        for axis, each in windows.items() if has_parts else ():
            is_long = each.taps > tuning.MOST_RESIZE_TAPS
            sizes[axis] = where(is_long, tuning.LONG_RESIZE_TILE, sizes[axis])
            count = ceil_div(each.most_inputs(sizes[axis]), tuning.MOST_RESIZE_TAPS)
            parts[axis] = where(is_long, count, 1)
        if has_parts:  # few tiles have outputs of their own, so the other axes are cut further
            threads = tuning.busy_threads(builder.target, problem.work)
            others = {axis: 1 for axis in [*problem.outer_axes, problem.row] if axis not in windows}
            sizes = balanced(problem.outputs, sizes, threads, others)
        numbers = {axis: loops.add(count) for axis, count in parts.items()}
        self.is_first_part = sum(numbers.values()) == 0
        self.is_last_part = sum(numbers.values()) == sum(parts.values()) - len(parts)
        # The row's tables are the largest, so tiles that share them follow each other.
        nest = {problem.row: problem.outputs[problem.row], **problem.outputs}
        outputs = cut(nest, sizes, loops).in_order(list(problem.outputs))
        self.tile = HaloTile(windows, outputs)
        self.count, self.chunks = loops.total, loops.total // math.prod(parts.values())
        self.keys: dict[str, Size] = {}  # which tell apart the tiles that differ along an axis
        for axis, count in parts.items():
            self.tile.keep_part(axis, numbers[axis], count)
            self.keys[axis] = outputs.numbers.get(axis, 0) * count + numbers[axis]


class _Extents:
    """An axis's *extent* is the most of its elements that the scratch between two passes holds."""

    def __init__(self, target: Target, problem: ResizeProblem, passes: list[ResizePass]) -> None:
        self.target, self.problem = target, problem
        self.resized = {axis for each in passes for axis in each.axes}
        # Scratch holds these only at the smaller of their two sizes.
        self.shrunk_first = () if passes[0].grows else passes[0].axes
        self.grown_last = passes[-1].axes if passes[-1].grows else ()
        self.is_one_pass = passes[0].picture is not None and not passes[-1].grows
        has_lanes = any(each.is_along for each in passes)
        self.lanes = tuning.lanes(target, problem.working.size) if has_lanes else 1

    def tile_sizes(self) -> dict[str, Size]:
        """Of the result. Rows are as long as scratch allows, since memory is slow at short ones."""
        problem, size = self.problem, self.problem.working.size
        row, outer = problem.row, problem.outer_axes
        extents = {axis: minimum(self._least(axis), self._whole(axis)) for axis in outer}
        for axis in outer[-1:]:  # room for a row in each lane, from whichever axes those come
            extents[axis] = round_up(self._least(axis), self.lanes)
        room = tuning.resize_tile_bytes(self.target) // size // math.prod(extents.values())
        for axis in reversed(problem.channel_axes):
            extents[axis] = self._channels(problem.inputs[axis], room // self._least(row))
            room //= extents[axis]
        extents[row] = clamp(room, 1, self._whole(row))
        elements = tuning.tile_bytes(self.target, problem.work) // size
        if self.is_one_pass:  # but for delivering its results, which should still be in L1
            elements = minimum(elements, self.target.l1 // (3 * size))
        elements = maximum(elements, math.prod(extents.values()))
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

    def _counts_outputs(self, axis: str) -> bool:
        return axis not in self.resized or axis in self.shrunk_first

    def _whole(self, axis: str) -> Size:
        inputs, outputs = self.problem.inputs[axis], self.problem.outputs[axis]
        if self._counts_outputs(axis):
            return outputs
        return inputs if axis in self.grown_last else maximum(inputs, outputs)

    def _least(self, axis: str) -> Size:
        """Neighbouring tiles both work on the inputs that their windows share."""
        least: Size = tuning.SHORTEST_TILE_RUN if axis == self.problem.crossing else 1
        if self._counts_outputs(axis):
            return least
        shared = minimum(self.problem.windows[axis].taps - 1, tuning.MOST_SHARED_TAPS)
        return maximum(least, tuning.TILE_OVERLAPS * shared)

    def _outputs(self, axis: str, extent: Size) -> Size:
        if self._counts_outputs(axis):
            return extent
        windows = self.problem.windows[axis]
        tile = where(extent >= windows.inputs, windows.outputs, windows.most_outputs(extent))
        if axis not in self.grown_last:
            return even_tile(windows.outputs, minimum(tile, extent))
        # A result that lies across the source's order goes through scratch too.
        return minimum(tile, extent * (2 if self.problem.crossing else tuning.LARGEST_TILE_GROWTH))
