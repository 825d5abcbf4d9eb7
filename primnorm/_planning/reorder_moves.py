"""The stages that move one piece of a reorder: a loop nest with one stride on each side.

A piece whose innermost loop is contiguous on both sides is converted run by run. Any other is
transposed in tiles of about the size of L1, and converted on its way into or out of the tile,
whichever leaves the narrower elements to transpose.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from primnorm._planning.arrays import ArrayInfo
from primnorm._planning.nest import Nest, View, even_tile, memory_order, round_up
from primnorm._planning.pieces import Digits
from primnorm._planning.plan import Builder
from primnorm._planning.stage import Stage
from primnorm._planning.transposition import (
    ALL_REAL,
    LONGEST_GROUP,
    Fetch,
    Real,
    contiguous_axis,
    convert_stage,
    copy_stage,
    transposition_stage,
)
from primnorm._runtime.frame import CACHE_LINE, SMALLEST_STREAMED, Access

_ALIASING = 1024  # rows a multiple of this many bytes apart fight over a few sets of the cache
_SHORT_ROW, _STREAMED_ROW = 1024, 256  # bytes that a streaming tile reads, and writes, in a row

Views = dict[str, View]


@dataclass
class Reorder:
    """A checked call, over named dimensions."""

    sizes: dict[str, int]
    padded: dict[str, int]  # the sizes that the result has room for
    views: Views  # x, y and the arithmetic's operands; their strides are not used
    digits: dict[str, Mapping[str, Digits]]  # of the views that vary, by dimension
    is_pure: bool  # bits move unchanged
    permutes: bool  # whether other shapes may need a transposition
    saturate: bool = False
    is_aligned: bool = False  # the result is known to start a cache line


class Mover:
    def __init__(self, builder: Builder, reorder: Reorder) -> None:
        self.builder, self.reorder, self.target = builder, reorder, builder.target
        x, y = (reorder.views[name].stored.size for name in "xy")
        read, written = math.prod(reorder.sizes.values()), math.prod(reorder.padded.values())
        self.stream = self.target.is_beyond_cache(read * x + written * y)
        self.stream &= "beta" not in reorder.views
        self.narrows = y < x and "beta" not in reorder.views

    def convert(
        self,
        views: Views,
        nest: Nest,
        is_block: bool = True,
        stream: bool = False,
        fetch: Fetch | None = None,
    ) -> Stage:
        """Accesses are decided at run time, so that one kernel serves all shapes and strides."""
        if self.reorder.is_pure:
            return copy_stage(self.target, views["x"], views["y"], nest, is_block, stream, fetch)
        accesses: dict[str, Access] = dict.fromkeys(self.reorder.digits, "any")
        views = {
            name: view.but(access=accesses.get(name, "uniform")) for name, view in views.items()
        }
        return convert_stage(
            self.target, views, nest, is_block, stream, self.reorder.saturate, fetch
        )

    def move(self, nest: Nest, views: Views) -> list[Stage]:
        self.builder.reuse_scratch()
        x, y = views["x"], views["y"]
        source = Nest(memory_order(nest.sizes, x))
        if source.axes == nest.axes:
            nest, views = self._with_long_runs(nest, views)
            return [self.convert(views, nest, bool(nest.walks), self.stream)]
        if self._streams_lines(nest, source, x, y):
            return [self._streamed(nest, source, x, y)]
        tiled, inner = self._tiled(nest, source, x, y), nest.axes[-1]
        # A short run that both sides share moves as one element of a transposition.
        run = nest.sizes[inner] * (y if self.narrows else x).stored.size
        has_runs = inner == source.axes[-1] and run >= LONGEST_GROUP
        if has_runs or not contiguous_axis(nest, x, x.stored.size, []):
            return [self.convert(views, tiled, True, self.stream)]
        # A tile's stages hand it on through scratch, so no other piece may come between them.
        tiles = math.prod(walk.tiles for walk in tiled.walks)
        stages = self._transposed(tiled, source.axes, views)
        return [replace(stage, grain=stage.tasks // tiles) for stage in stages]

    def move_padded(self, nest: Nest, views: Views, real: Real) -> Stage | None:
        """Transpose blocks that end in padding whole, if they suit that."""
        x, y, lanes = views["x"], views["y"], real[0]
        source = Nest(memory_order(nest.sizes, x))
        is_crossed = nest.axes[-1] == lanes != source.axes[-1]
        if not (is_crossed and x.stride(source.axes[-1]) == y.stride(lanes) == y.stored.size):
            return None
        tiled = self._tiled(nest, source, x, y)
        if tiled.is_walked(lanes) or nest.sizes[lanes] * y.stored.size > _STREAMED_ROW:
            return None
        if self._streams_lines(nest, source, x, y):
            return self._streamed(nest, source, x, y, real)
        return transposition_stage(self.builder, x, y, tiled, real=real)

    def _transposed(self, nest: Nest, source_order: list[str], views: Views) -> list[Stage]:
        x, y, stages = views["x"], views["y"], []
        source = Nest({axis: nest.sizes[axis] for axis in source_order}, nest.walks)

        def tile_of(order: Nest, like: View) -> View:
            extents = {axis: order.extent(axis) for axis in order.axes}
            if extents[inner := order.axes[-1]] * like.stored.size % 512 == 0:
                extents[inner] += 64 // like.stored.size  # so that rows use all sets of the cache
            tile = self.builder.table(extents, like.stored, shared=False).within(nest.walks)
            return tile.but(loaded=like.loaded)

        converts_first = self.narrows
        if not self.reorder.is_pure and x.stored.size == y.stored.size and "beta" not in views:
            converts_first = _run_length(source, views, "y") > _run_length(nest, views, "x")
        if converts_first:
            stages.append(self.convert({**views, "y": (x := tile_of(source, y))}, source))
        elif x.stored.size < 4 and _aliases(x, nest.axes[-1], nest):
            stages.append(
                copy_stage(self.target, views["x"], x := tile_of(source, x), source, True)
            )
        is_finished = converts_first or self.reorder.is_pure
        is_direct = is_finished and y.stride(nest.axes[-1]) == y.stored.size
        if is_direct and not self.stream and not _aliases(y, source.axes[-1], nest):
            return [*stages, transposition_stage(self.builder, x, y, nest)]
        first, second = Fetch(views["x"], 0) if self.stream else None, Fetch(views["x"], 1)
        tile = tile_of(nest, x)
        stages.append(transposition_stage(self.builder, x, tile, nest, fetch=first))
        if is_finished:
            return [*stages, copy_stage(self.target, tile, y, nest, True, self.stream, second)]
        return [*stages, self.convert({**views, "x": tile}, nest, True, self.stream, second)]

    def _streams_lines(self, nest: Nest, source: Nest, x: View, y: View) -> bool:
        """Whether a transposition does best to stream straight to whole lines of the target.

        One side's rows must be short, or too many pages of memory are open at once.
        """
        size, rows, columns = y.stored.size, nest.axes[-1], source.axes[-1]
        is_plain = self.stream and self.reorder.is_pure and size >= SMALLEST_STREAMED
        is_crossed = columns != rows and x.stride(columns) == y.stride(rows) == size
        read, written = nest.sizes[columns] * size, nest.sizes[rows] * size
        is_narrow = CACHE_LINE <= read <= _SHORT_ROW or written <= _STREAMED_ROW < read
        has_lines = math.gcd(y.offset, written, *map(y.stride, nest.axes[:-1])) % CACHE_LINE == 0
        return is_plain and is_crossed and is_narrow and has_lines and self.reorder.is_aligned

    def _streamed(self, nest: Nest, source: Nest, x: View, y: View, real: Real = ALL_REAL) -> Stage:
        """Long rows of the source are read a few at a time, which the hardware prefetches.

        Short ones lie close together. Then the kernel fetches a tile while it writes the last.
        """
        size, rows, columns = y.stored.size, nest.axes[-1], source.axes[-1]
        length = round_up(even_tile(nest.sizes[columns], self.target.l1 // (2 * size)), 16)
        tiles = {rows: _STREAMED_ROW // size, columns: length}
        fetch = Fetch(x) if nest.sizes[columns] * size <= _SHORT_ROW else None
        for axis in (*(axis for axis in source.axes if axis not in tiles), *tiles):
            nest = nest.cut(axis, tiles.get(axis, 1), "block")
        return transposition_stage(self.builder, x, y, nest, True, fetch, real)

    def _tiled(self, nest: Nest, source: Nest, x: View, y: View) -> Nest:
        """Tiles that are contiguous for as long as they can be on both sides.

        A transposition beyond the cache reads long pieces, and streams out a few lines each.
        """
        itemsize = max(x.stored.size, y.stored.size)
        is_cramped = not self.stream and _aliases(y, source.axes[-1], nest)
        budget = self.target.l1 // 2 if is_cramped else 2 * self.target.l1
        is_lopsided = self.stream and source.axes[-1] != nest.axes[-1]
        read, written = 16, max(32, 256 // y.stored.size) if is_lopsided else 16
        while True:
            tiles = _tiles_of_runs(source, read)
            tiles = {a: max(tiles[a], tile) for a, tile in _tiles_of_runs(nest, written).items()}
            volume = math.prod(tiles.values()) * itemsize
            if 2 * volume > budget or tiles == nest.sizes:
                break
            read, written = 2 * read, written if is_lopsided else 2 * written
        for axis, tile in tiles.items():
            nest = nest.cut(axis, tile, "block")
        return nest

    def _with_long_runs(self, nest: Nest, views: Views) -> tuple[Nest, Views]:
        """Repeat scales that vary along a few channels, which would keep the runs short."""
        if len(nest.axes) < 2 or nest.sizes[inner := nest.axes[-1]] >= 32:
            return nest, views
        outer, channels = nest.axes[-2], nest.sizes[inner]
        scales = {n: v for n, v in views.items() if n not in "xy" and v.stride(inner)}
        is_dense = all(views[n].stride(outer) == views[n].stride(inner) * channels for n in "xy")
        if not is_dense or any(v.stride(a) for v in scales.values() for a in nest.axes[:-1]):
            return nest, views
        if any(v.offset or v.stride(inner) != v.stored.size for v in scales.values()):
            return nest, views
        repeats = round_up(even_tile(nest.sizes[outer], 2048 // channels), 32)
        for axis in nest.axes[:-1]:
            nest = nest.cut(axis, repeats if axis == outer else 1, "block")
        repeated = {}
        for name, view in scales.items():
            table = self.builder.derive(
                ArrayInfo(view.buffer, (), (), view.stored.dtype),
                lambda values: np.tile(values.ravel()[:channels], repeats),
                (repeats, channels),
                view.stored.dtype,
                f"{name}, repeated to fill vectors",
            )
            repeated[name] = table.view([outer, inner], view.loaded).within(nest.walks)
        return nest, {**views, **repeated}


def _tiles_of_runs(order: Nest, length: int) -> dict[str, int]:
    """The smallest tile that holds about `length` consecutive elements in this order."""
    tiles = {}
    for axis, size in reversed(list(order.sizes.items())):
        tiles[axis] = size if size < 2 * length and length > 1 else length
        length = -(-length // size)
    return tiles


def _run_length(nest: Nest, views: Views, replaced: str) -> int:
    """How long a conversion's runs would be, with a tile in this order in place of one side."""
    merged = nest.merged([view for name, view in views.items() if name != replaced])
    return merged.extent(merged.axes[-1])


def _aliases(view: View, axis: str, nest: Nest) -> bool:
    return view.stride(axis) % _ALIASING == 0 and nest.extent(axis) > 8
