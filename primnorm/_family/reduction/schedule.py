"""When the passes around a reduction run, and where their tables live."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TypeVar

from primnorm._fusion.elementwise import Elementwise, NextTile
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, even_tile, is_fixed, maximum, minimum, round_up, same, where
from primnorm._plan.stage import Stage, elementwise_stage
from primnorm._plan.tiles import Loops, balanced, cut, uncut
from primnorm._plan.views import Nest, View, map_views, volume
from primnorm._simd.formats import Format, unsigned

T = TypeVar("T")


class Schedule:
    """Runs a series of stages either tile by tile, or one whole stage after the other.

    A tile is a part of the `kept` axes with all of the others. Where tiles fit the cache and occupy
    the cores, memory is read once and the tables are each thread's own. The kernels are the same
    either way.
    """

    def __init__(
        self,
        builder: Builder,
        nest: Nest,
        kept: Collection[str],
        read_bytes: int,
        fewest: Size = 1,
        is_tiled: bool | None = None,
    ) -> None:
        """`read_bytes` are those of an element. A tile should have the `fewest` statistics."""
        self.builder, self.nest, self._stages = builder, nest, list[Stage]()
        self.moved = volume(nest) * (max(read_bytes, 4) + 4)
        self._read_bytes, self._loops = read_bytes, Loops.over_tiles()
        self._passes = 0  # over the data, in phases of their own
        self.chunks: Size | None = None  # of tiles, if each tile is not one
        if is_tiled is not False:
            self.tile = cut(nest, self._tile_sizes(kept, fewest), self._loops)
        self.is_tiled = bool(self._tiles_pay()) if is_tiled is None else is_tiled
        if not self.is_tiled:
            self.tile = uncut(nest)

    @property
    def tiles(self) -> Size:
        return self._loops.total

    @property
    def is_far(self) -> Size:
        return tuning.is_beyond_cache(self.builder.target, self.moved)

    @property
    def _tile_bytes(self) -> Size:
        return volume(self.tile.largest) * self._read_bytes

    def _tile_sizes(self, kept: Collection[str], fewest: Size) -> dict[str, Size]:
        target, nest, axes = self.builder.target, self.nest, list(self.nest)
        size = volume(nest, (axis for axis in nest if axis not in kept)) * self._read_bytes
        # From afar, small tiles keep memory busy. In cache they would only cost kernel calls.
        wanted = tuning.tile_bytes(target, volume(nest) * self._read_bytes)
        wanted = where(self.is_far, minimum(wanted, target.l1), wanted)
        wanted = maximum(wanted, minimum(fewest * size, tuning.cache_per_core(target) // 2))
        tile_sizes, is_whole = {}, True
        for position, axis in reversed(list(enumerate(axes))):
            if axis not in kept:
                continue
            tile, length = wanted // size, nest[axis]
            if axis == axes[-1] or any(outer not in kept for outer in axes[:position]):
                inside = volume(nest, axes[position + 1 :])
                least = tuning.SHORTEST_PIECE // (inside * min(self._read_bytes, 4))
                tile = (
                    least
                    if is_fixed(least) and is_fixed(length) and least >= length
                    else maximum(tile, least)
                )
            has_outer = any(outer in kept for outer in axes[:position])
            if is_whole is True and (has_outer or is_fixed(tile)) and tile >= length:
                size *= length  # it stays whole, and its loop can merge with the next
                continue
            tile = round_up(
                even_tile(length, tile), tuning.COLUMN_MULTIPLE if axis == axes[-1] else 1
            )
            tile_sizes[axis] = where(is_whole, tile, 1)
            is_whole = False if has_outer else is_whole
        multiples = {
            axis: tuning.COLUMN_MULTIPLE if axis == axes[-1] else 1
            for axis in list(tile_sizes)[:1]
            if not is_fixed(tile_sizes[axis])
        }
        return balanced(nest, tile_sizes, tuning.busy_threads(target, self.moved), multiples)

    def _tiles_pay(self) -> Size:
        target, size = self.builder.target, self._tile_bytes
        threads = tuning.busy_threads(target, self.moved)
        # If all of the data stays in L3 anyway, large tiles only pay if there are many.
        gains = (size <= target.l2) | self.is_far | (self.tiles >= 4 * threads)
        return (
            tuning.keeps_cores_busy(self.tiles, threads)
            & gains
            & (size <= tuning.cache_per_core(target))
        )

    def place(self, operands: T) -> T:
        """At the current tile."""
        return map_views(
            operands, lambda view: view if view.is_scratch else view.at(self.tile.starts)
        )

    def in_tile(self, nest: Nest) -> dict[str, Size]:
        """The current tile of a nest with other axes."""
        return {
            a: self.tile.sizes[a] if a in self.tile.starts else size for a, size in nest.items()
        }

    def table(self, nest: Nest, stored: Format, shared: bool = False) -> View:
        if shared or not self.is_tiled:
            return self.builder.table(nest, stored)
        tile = self.tile
        return self.builder.scratch(
            {a: tile.largest[a] if a in tile.starts else n for a, n in nest.items()}, stored
        )

    def own_tiles(self) -> Loops | None:
        """For a stage that has to cut its own."""
        return None if self.is_tiled else Loops.over_tiles()

    def add(self, stage: Stage, own_tiles: Loops | None, moved: Size | None = None) -> None:
        """`moved` is the stage's work, if it does not pass over the data."""
        if own_tiles is None:
            self._stages.append(stage)
        else:
            descends = moved is None and self._passes % 2 == 1
            self._passes += moved is None
            moved = self.moved if moved is None else moved
            self.builder.add_phase([stage], moved, own_tiles.total, descends=descends)

    def add_elementwise(self, kernel: Elementwise, size: int, unroll: int | None = None) -> None:
        """A pass over the data, which computes with elements of `size` bytes."""
        target, own_tiles, kernel = self.builder.target, self.own_tiles(), self.place(kernel)
        stage = elementwise_stage(target, kernel, self.tile.sizes, size, unroll, own_tiles)
        self.add(stage, own_tiles)

    def close(self) -> None:
        if self.is_tiled:
            self.builder.add_phase(self._stages, self.moved, self.tiles, self.chunks)

    def next_tile(self, inputs: Sequence[View], part: int, parts: int, is_far: Size) -> NextTile:
        """To keep memory busy, each of 1 or 2 passes over a tile fetches its part of the next."""
        target, is_on = self.builder.target, self.is_tiled and bool(self.tile.starts)
        if is_on:  # two tiles that are far beyond L2 would only crowd each other out of L3
            is_on = is_far & (self.tiles > 2 * target.cores) & (self._tile_bytes <= 2 * target.l2)
        views = (self._part_of_next_tile(view, part, parts) for view in inputs)
        return NextTile(operands=tuple(view.but(prefetches=is_on) for view in views if view))

    def _part_of_next_tile(self, view: View, part: int, parts: int) -> View | None:
        """Its elements are smaller, so a pass that walks it like `view` covers just that."""
        size, strides = view.stored.size, dict(view.strides)
        if size < parts:
            return None if part else self._part_of_next_tile(view, 0, 1)
        run = size
        for axis in reversed(list(self.nest)):
            if not same(view.stride(axis), run):
                break
            strides[axis] //= parts
            run *= self.tile.largest[axis]
        fastest = next(iter(self.tile.starts), None)
        jump = view.stride(fastest) * self.tile.largest[fastest] if fastest else 0
        address = self.place(view).address + (jump + run // parts * part)
        # It is at the current tile already, which `is_scratch` tells `place`.
        stored = unsigned(8 * size // parts)
        return View(address, stored, strides, extent=view.extent, is_scratch=True, is_hint=True)
