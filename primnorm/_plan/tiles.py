"""Cuts a loop nest into tiles, all of which one index counts through."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from primnorm._plan import tuning
from primnorm._plan.sizes import (
    INVOCATION,
    TILE,
    Size,
    ceil_div,
    even_tile,
    is_fixed,
    minimum,
    round_up,
    same,
    where,
)
from primnorm._plan.views import Nest, View, map_views, volume

T = TypeVar("T")


class Loops:
    """Nested loops outside a kernel, as the digits of one index. The first added is the fastest."""

    def __init__(self, index: Size) -> None:
        self._rest, self.total = index, 1

    @classmethod
    def over_tiles(cls) -> Loops:
        """Of a phase. Threads share them."""
        return cls(TILE)

    @classmethod
    def over_invocations(cls) -> Loops:
        """Of one stage's kernel, within a tile."""
        return cls(INVOCATION)

    def add(self, count: Size) -> Size:
        """Returns the new loop's index."""
        if same(count, 1):
            return 0
        whole, self._rest = self._rest, self._rest // count
        self.total *= count
        return self._rest * -count + whole


@dataclass(frozen=True)
class Tile:
    """The current tile of a nest. Only axes that are cut have a start, a number and a count."""

    sizes: dict[str, Size]
    largest: dict[str, Size]  # the sizes of a whole tile
    starts: dict[str, Size] = field(default_factory=dict)
    numbers: dict[str, Size] = field(default_factory=dict)
    counts: dict[str, Size] = field(default_factory=dict)

    def start(self, axis: str) -> Size:
        return self.starts.get(axis, 0)

    def to_next(self, view: View) -> Size:
        """The bytes from this tile to the next, which lies along the axis that was cut first."""
        axis = next(iter(self.starts), None)
        return view.stride(axis) * self.largest[axis] if axis else 0

    def of(self, operands: T) -> T:
        """A view, or all views in a record, at this tile."""
        return map_views(operands, lambda view: view.at(self.starts))

    def of_arrays(self, operands: T) -> T:
        """`of`, but for scratch, which holds just this tile."""
        return map_views(operands, lambda view: view if view.is_scratch else view.at(self.starts))

    def in_order(self, axes: Sequence[str]) -> Tile:
        sizes, largest = ({a: each[a] for a in axes} for each in (self.sizes, self.largest))
        return Tile(sizes, largest, self.starts, self.numbers, self.counts)


def uncut(nest: Nest) -> Tile:
    return Tile(dict(nest), dict(nest))


def cut(nest: Nest, tile_sizes: Mapping[str, Size], loops: Loops) -> Tile:
    """Tiles follow each other in the nest's order. Axes without a tile size stay whole."""
    tile = uncut(nest)
    for axis, size in reversed(list(nest.items())):
        step = tile_sizes.get(axis, size)
        if same(step, size) or (is_fixed(step) and is_fixed(size) and step >= size):
            continue
        tile.counts[axis] = ceil_div(size, step)
        tile.numbers[axis] = loops.add(tile.counts[axis])
        tile.starts[axis] = start = tile.numbers[axis] * step
        tile.largest[axis] = 1 if same(step, 1) else minimum(step, size)
        tile.sizes[axis] = 1 if same(step, 1) else minimum(step, size - start)
    return tile


def settled(nest: Nest, tile_sizes: Mapping[str, Size]) -> dict[str, Size]:
    """Guard which axes stay whole and which go one by one, so that their loops can merge or go."""
    return {
        axis: 1 if size == 1 else size for axis, size in tile_sizes.items() if size < nest[axis]
    }


def balanced(
    nest: Nest, tile_sizes: Mapping[str, Size], threads: Size, multiples: Mapping[str, int]
) -> dict[str, Size]:
    """Tiles of like sizes, and if they are few, as many for each thread.

    Only the axes in `multiples` shrink, the first by preference, and each to a multiple of its own.
    """
    sizes = dict(tile_sizes)
    if same(threads, 1):
        return sizes
    counts = {axis: ceil_div(nest[axis], size) for axis, size in sizes.items()}
    for axis, multiple in multiples.items():
        total = volume(counts)
        is_uneven = (total % threads > 0) & (total < tuning.MANY_TILES * threads)
        count = round_up(counts[axis], where(is_uneven, threads, 1))
        sizes[axis] = minimum(round_up(ceil_div(nest[axis], count), multiple), sizes[axis])
        counts[axis] = ceil_div(nest[axis], sizes[axis])
    return sizes


def tile_sizes_for(nest: Nest, elements: Size, multiple: int = 1) -> dict[str, Size]:
    """Cut from the outside in, to tiles of about so many elements.

    Tiles of the innermost axis are a `multiple`, which keeps partial vectors to the row's end. If
    that axis is short and fixed it stays whole, since a kernel may be compiled for its length.
    """
    axes, tiles = list(nest), {}
    for position, axis in enumerate(axes):
        tiles[axis] = even_tile(nest[axis], elements // volume(nest, axes[position + 1 :]))
    if axes and multiple > 1:
        row = axes[-1]
        is_short = is_fixed(nest[row]) and nest[row] <= tuning.LONGEST_KNOWN_ROW
        tiles[row] = nest[row] if is_short else round_up(tiles[row], multiple)
    return tiles
