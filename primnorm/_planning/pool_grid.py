"""A pool's axes in their roles, cut into tiles that all of its passes share."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from primnorm._planning.nest import Ints, Nest, View, Walk, even_tile, memory_order, round_up
from primnorm._planning.plan import Builder
from primnorm._planning.target import WORTH_SPECIALIZING
from primnorm._planning.windows import Tiles, Windows
from primnorm._runtime.dtypes import Format

_FEWEST_CHANNELS, _SHORTEST_ROW = 64, 256  # in a tile


@dataclass(frozen=True)
class Axes:
    """Slowest first: `planes` are pooled one by one, and a `channel` lies inside the pixels."""

    planes: dict[str, int]
    windows: dict[str, Windows]
    channel: dict[str, int]  # one axis or none

    @classmethod
    def arrange(
        cls,
        sizes: Mapping[str, int],
        windows: Mapping[str, Windows],
        source: View,
        views: Collection[View],
    ) -> Axes:
        """By their order in `source`, merged where all `views` allow."""
        lengths = {axis: each.inputs for axis, each in windows.items()}
        order = list(memory_order({**sizes, **lengths}, source))
        long = [
            axis
            for axis in order
            if axis in windows and max(lengths[axis], windows[axis].outputs) > 1
        ]
        inside = order[order.index(long[-1]) + 1 :] if long else order
        planes, channels = (
            Nest({a: sizes[a] for a in order if a in sizes and (a in inside) == side}).merged(views)
            for side in (False, True)
        )
        inner = list(channels.sizes.items())
        spatial = {axis: windows[axis] for axis in (*(a for a in windows if a not in long), *long)}
        return cls({**planes.sizes, **dict(inner[:-1])}, spatial, dict(inner[-1:]))

    @property
    def channels(self) -> int:
        return math.prod(self.channel.values())

    @property
    def row(self) -> str:
        return list(self.windows)[-1]

    @property
    def volume(self) -> int:
        """Elements of the input or the output, whichever has more."""
        sides = [(each.inputs, each.outputs) for each in self.windows.values()]
        spatial = max(map(math.prod, zip(*sides, strict=True)))
        return math.prod(self.planes.values()) * spatial * self.channels

    @property
    def is_small(self) -> bool:
        """Whether general kernels will do. Unusual windows are too many to compile early."""
        pooled = [each for each in self.windows.values() if not each.is_identity]
        is_usual = all(each.is_usual and each.taps == pooled[0].taps for each in pooled)
        return self.volume < WORTH_SPECIALIZING * (1 if is_usual else 16)

    def tile_sizes(self, elements: int) -> dict[str, int]:
        """Tiles that take in about so many elements, unless windows overlap too much for that."""
        tiles = dict.fromkeys(self.planes, 1)
        taken = math.prod(each.ratio for each in self.windows.values())
        for axis, size in self.channel.items():
            tile = even_tile(size, max(elements // taken, _FEWEST_CHANNELS))
            tiles[axis] = min(size, round_up(tile, _FEWEST_CHANNELS))
            taken *= tiles[axis]
        for axis, each in reversed(self.windows.items()):
            is_row = axis == self.row and self.channels < _FEWEST_CHANNELS
            least = max(4 * each.overlap, _SHORTEST_ROW // each.ratio if is_row else 1)
            tile = even_tile(each.outputs, max(elements // taken, least))
            tiles[axis] = min(each.outputs, round_up(tile, 64 if is_row and tile > 64 else 1))
            taken *= tiles[axis]
        for axis in list(self.planes)[-1:]:
            tiles[axis] = even_tile(self.planes[axis], elements // taken)
        return tiles


@dataclass(frozen=True)
class Grid:
    builder: Builder
    axes: Axes
    tile_sizes: Mapping[str, int]  # of the planes and the channel
    tiles: Mapping[str, Tiles]

    @classmethod
    def of(cls, builder: Builder, axes: Axes, tile_sizes: Mapping[str, int]) -> Grid:
        tiles = {axis: Tiles.of_size(each, tile_sizes[axis]) for axis, each in axes.windows.items()}
        return cls(builder, axes, tile_sizes, tiles)

    @property
    def blocks(self) -> int:
        return math.prod(walk.tiles for walk in self.nest(()).walks)

    def nest(self, pooled: Collection[str]) -> Nest:
        """The tiles after these axes have been pooled, and before the others have."""
        sizes, walks = {}, list[Walk]()
        others = self.axes.planes | self.axes.channel
        for axis in (*self.axes.planes, *self.tiles, *self.axes.channel):
            if axis in others:
                sizes[axis] = others[axis]
                walks += Nest(others).cut(axis, self.tile_sizes[axis]).walks
                continue
            tiles = self.tiles[axis]
            starts, lengths = tiles.outputs if axis in pooled else tiles.inputs
            sizes[axis] = int(lengths.max())
            if len(starts) > 1:
                walks.append(Walk(axis, axis, len(starts), sizes[axis], starts, lengths))
        return Nest(sizes, tuple(walks))

    def source(self, view: View) -> View:
        return view.pinned(self.nest(()).walks)

    def result(self, view: View) -> View:
        return view.pinned(self.nest(self.tiles).walks)

    def scratch(
        self, pooled: Collection[str], stored: Format, margins: tuple[int, int] = (0, 0)
    ) -> View:
        """One tile, with `margins` of pixels around each row.

        Kernels fill it in address order, so a partial vector may spill into what comes later.
        """
        nest, row = self.nest(pooled), self.axes.row
        extents = {axis: nest.extent(axis) for axis in nest.axes}
        extents[row] += sum(margins)
        view = self.builder.table(extents, stored, shared=False).within(nest.walks)
        return view.but(offset=view.offset + margins[0] * view.stride(row), slack="write")

    def table(
        self, axis: str, values: Ints, entries: Ints, stored: Format, period: int = 1
    ) -> View:
        """A value for each output along an axis, repeated for each of `period` channels."""
        names = [axis, *self.axes.channel][: 1 + (period > 1)]
        repeated = np.repeat(values[:, None], period, 1) if period > 1 else values
        view = self.builder.constant(repeated, stored, names).within(self.nest(()).walks)
        return view.but(jumps={**view.jumps, axis: entries * view.stride(axis)})

    def per_tile(self, axis: str, values: Ints, stored: Format) -> View:
        view = self.table(axis, values, np.arange(len(values)), stored)
        return view.but(strides={})

    def levels(self, nest: Nest, spatial: list[str], count: int) -> list[str | None]:
        """A box's level for the planes, and `count` more that end with these axes."""
        planes = nest.pick([axis for axis in self.axes.planes if axis in nest.sizes], 1)
        return [*planes, *[None] * (count - len(spatial)), *spatial]
