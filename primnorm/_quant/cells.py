"""Which elements of an array share a scale, or a minimum and a maximum."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from primnorm._family.checked import CheckedCall
from primnorm._plan.arrays import ArrayInfo
from primnorm._plan.sizes import Size, ceil_div
from primnorm._plan.views import Nest, View, all_pieces, dense_strides, map_views, merged, views_in
from primnorm._simd.formats import INT32, INT64, UINT8, Format

T = TypeVar("T")


class UniformPart(NamedTuple):
    """A part of the array whose cells are all alike."""

    nest: Nest  # in memory order
    cells: Nest
    operands: Any


class _Run(NamedTuple):
    """Blocks of one length along an axis."""

    first: Size
    count: Size
    length: Size


class Cells:
    """A cell for each index of the `kept` axes; or if there are `blocks`, for each block."""

    def __init__(self, call: CheckedCall, kept: Sequence[int], blocks: Sequence[int] = ()) -> None:
        """`blocks` has a size for each of `kept`, which are then the axes that are cut."""
        self._builder, self._names, self._sizes = call.builder, call.axes.names, call.axes.sizes
        self._blocks = {self._names[n]: size for n, size in zip(kept, blocks, strict=False)}
        self._kept = self._names if blocks else [self._names[number] for number in kept]
        self._in_memory = list(call.nest)
        self._runs = {axis: self._runs_along(axis) for axis in self._blocks}
        if set(self._in_memory[-1:]) <= set(self._kept) - set(self._blocks):
            call.fix_colours()

    def _runs_along(self, axis: str) -> list[_Run]:
        size, block, size_class = self._sizes[axis], self._blocks[axis], self._builder.size_class
        whole = _Run(0, size // block, block)
        if not size_class(size % block != 0):
            self._sizes[axis] = whole.count * block  # in which form its loops can merge
            return [whole]
        last = _Run(whole.count, 1, size % block)
        return [whole, last] if size_class(size > block) else [last]

    @property
    def shape(self) -> list[Size]:
        """Of an array with a value for each cell."""
        return [ceil_div(self._sizes[axis], self._blocks.get(axis, 1)) for axis in self._kept]

    def data(self, array: ArrayInfo) -> View:
        view = array.view(self._names)
        for axis, block in self._blocks.items():
            view = view.split(axis, _blocks_of(axis), axis, block)
        return view

    def positions(self) -> View:
        """No memory: an element's address is its number within its cell, in C order."""
        within = {
            a: self._blocks.get(a, n) for a, n in self._sizes.items() if a not in self._cell_axes
        }
        return View(0, UINT8, dense_strides(within, 1), access="strided")

    @property
    def key_format(self) -> Format:
        """What holds twice such a number."""
        return INT32 if self._blocks and math.prod(self._blocks.values()) < 1 << 30 else INT64

    def per_cell(self, array: ArrayInfo) -> View:
        return array.view(self._cell_axes)

    @property
    def _cell_axes(self) -> list[str]:
        return [_blocks_of(axis) if axis in self._blocks else axis for axis in self._kept]

    def pieces(self, operands: T) -> Iterator[UniformPart]:
        """One, unless an axis ends in a short block."""
        for runs in all_pieces(list(self._runs.values())):
            chosen, nest = dict(zip(self._runs, runs, strict=True)), dict[str, Size]()
            for axis in self._in_memory:
                if run := chosen.get(axis):
                    nest |= {_blocks_of(axis): run.count, axis: run.length}
                else:
                    nest[axis] = self._sizes[axis]
            starts = {_blocks_of(axis): run.first for axis, run in chosen.items()}
            placed = map_views(operands, lambda view, starts=starts: view.at(starts))  # type: ignore[misc]
            nest = merged(nest, list(views_in(placed)), self._cell_axes.__contains__)
            yield UniformPart(nest, {a: n for a, n in nest.items() if a in self._cell_axes}, placed)


def _blocks_of(axis: str) -> str:
    return f"blocks of {axis}"
