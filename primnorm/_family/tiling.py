"""Tiles with halos: a tile of a windowed result, and the inputs that its windows hold."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

from primnorm._family.windows import Windows
from primnorm._plan.sizes import Size, ceil_div, clamp, maximum, minimum, where
from primnorm._plan.tiles import Tile
from primnorm._plan.views import Nest, map_views

T = TypeVar("T")


class InputBox(NamedTuple):
    """Inputs of a tile that lie together. Where padding wraps around, a tile has several boxes."""

    exists: Size
    sizes: Nest
    # From the start of the tile: in the input, and in scratch.
    source_starts: Nest
    target_starts: Nest

    def source(self, operands: T) -> T:
        return map_views(operands, lambda view: view.at(self.source_starts))

    def target(self, operands: T) -> T:
        return map_views(operands, lambda view: view.at(self.target_starts))


class HaloTile:
    """The current tile of `outputs`, and that of the real `inputs` which those need.

    Along a `wrapping` axis, the inputs may start before the array or end after it.
    """

    def __init__(
        self, windows: Mapping[str, Windows], outputs: Tile, unwrapped: Collection[str] = ()
    ) -> None:
        """Along the `unwrapped` axes, kernels find the inputs at the array's far end themselves."""
        self.windows, self.outputs = windows, outputs
        self.wrapping = [
            axis
            for axis, each in windows.items()
            if each.mode == "wrap" and axis in outputs.starts and axis not in unwrapped
        ]
        self.inputs = inputs = Tile(
            dict(outputs.sizes), dict(outputs.largest), dict(outputs.starts)
        )
        for axis, each in windows.items():
            if each.is_identity:
                continue
            if axis in outputs.starts:
                inputs.starts[axis], inputs.sizes[axis] = self.real_range(axis, each)
                inputs.largest[axis] = each.most_inputs(outputs.largest[axis])
            else:
                inputs.sizes[axis] = inputs.largest[axis] = each.inputs

    def keep_part(self, axis: str, number: Size, count: Size) -> None:
        """Of so many equal parts of the inputs along an axis."""
        inputs = self.inputs
        start, stop = (inputs.sizes[axis] * side // count for side in (number, number + 1))
        inputs.starts[axis] = inputs.start(axis) + start
        inputs.sizes[axis] = stop - start
        inputs.largest[axis] = ceil_div(inputs.largest[axis], count)

    def after(self, done: Collection[str]) -> Tile:
        """The tile between two passes: outputs along the axes that are `done`, else inputs."""
        sides = {axis: self.outputs if axis in done else self.inputs for axis in self.outputs.sizes}
        return Tile(
            {axis: side.sizes[axis] for axis, side in sides.items()},
            {axis: side.largest[axis] for axis, side in sides.items()},
        )

    def reach(self, axis: str, windows: Windows) -> tuple[Size, Size]:
        """The range of the tile's windows, padding included."""
        start = self.outputs.start(axis)
        return windows.reach(start, start + self.outputs.sizes[axis])

    def real_range(self, axis: str, windows: Windows) -> tuple[Size, Size]:
        """The start and length of the real inputs that the tile's windows hold; never empty."""
        if axis not in self.outputs.starts:
            return 0, windows.inputs
        low, high = self.reach(axis, windows)
        if windows.mode and axis in self.wrapping:
            is_whole = high - low >= windows.inputs
            return where(is_whole, 0, low), minimum(high - low, windows.inputs)
        if windows.mode in ("reflect", "symmetric"):  # and those that its padding mirrors
            low, high = minimum(low, 2 * windows.inputs - 1 - high), maximum(high, 1 - low)
        low = clamp(low, 0, windows.inputs - 1)
        return low, maximum(minimum(high, windows.inputs) - low, 1)

    def before_wrap(self, axis: str) -> tuple[Size, Size]:
        """The first inputs of a wrapping axis: their distance from the tile's start, and count."""
        low, length = self.inputs.starts[axis], self.windows[axis].inputs
        return low % length - low, minimum(self.inputs.sizes[axis], length - low % length)

    def boxes(self, wrapping: Sequence[str]) -> list[InputBox]:
        """The inputs, cut where they wrap around along these axes."""
        boxes = [InputBox(True, {}, {}, {})]
        for axis in wrapping:
            shift, count = self.before_wrap(axis)
            low, size = self.inputs.starts[axis], self.inputs.sizes[axis]
            halves = (True, count, shift, 0), (count < size, size - count, -low, count)
            boxes = [
                InputBox(
                    box.exists & exists,
                    {**box.sizes, axis: length},
                    {**box.source_starts, axis: source},
                    {**box.target_starts, axis: target},
                )
                for box in boxes
                for exists, length, source, target in halves
            ]
        return boxes
