"""When the passes around a reduction run, and where their tables live."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Self, TypeVar

from primnorm._fusion.elementwise import Elementwise
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import (
    CHUNK,
    TILE,
    Size,
    ceil_div,
    even_tile,
    is_fixed,
    maximum,
    minimum,
    round_up,
    same,
    where,
)
from primnorm._plan.stage import Stage, elementwise_stage, make_stage
from primnorm._plan.tiles import Loops, balanced, cut, tile_sizes_for, uncut
from primnorm._plan.views import Nest, View, lookahead_of, volume
from primnorm._simd.formats import FLOAT32, Format, unsigned
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import Kernel, RowShape

T = TypeVar("T")


class Schedule:
    """Runs the stages of a reduction, such as: sum, find the statistics, normalize.

    Each index of the `kept` axes has a *set* of elements, which are reduced together. A schedule
    has one of two forms, with the same kernels:

    - Tiled: one phase. A tile is some whole sets, and a thread takes it through all stages while it
      is in cache. So memory is read once, and tables lie in the thread's scratch.
    - Not tiled, if sets are too large or too few for that: each stage is a phase, which goes over
      the whole array and cuts its own tiles. Tables are then shared.
    """

    def __init__(
        self,
        builder: Builder,
        nest: Nest,
        kept: Collection[str],
        read_bytes: int,
        fewest_sets: Size = 1,
        is_tiled: bool | None = None,
        tile_sizes: Nest | None = None,
    ) -> None:
        """`read_bytes` are those of one element in all inputs together.

        A tile has at least `fewest_sets`, if the cache allows. If `is_tiled` is None, the schedule
        chooses its form; without `tile_sizes`, also those.
        """
        self.builder, self.nest, self._kept = builder, nest, [a for a in nest if a in kept]
        # Its work in bytes moved. Narrow elements take as long as float32, and so does the result.
        self.moved = volume(nest) * (max(read_bytes, FLOAT32.size) + FLOAT32.size)
        self.chunks: Size | None = None  # a planner may group the tiles into so many chunks
        self._read_bytes, self._loops, self._stages = read_bytes, Loops.over_tiles(), list[Stage]()
        self.afterwards: list[Callable[[], None]] = []  # each adds a phase that needs all tiles
        # If this is set, a kernel over rows fetches it in place of its own input's later rows.
        self.next_tile: Lookahead | None = None
        self._passes = 0  # over the data, in phases of their own
        if is_tiled is not False:
            sizes = self._tile_sizes(fewest_sets) if tile_sizes is None else tile_sizes
            self.tile = cut(nest, sizes, self._loops)
        self.is_tiled = bool(self._tiles_pay()) if is_tiled is None else is_tiled
        if not self.is_tiled:
            self.tile = uncut(nest)

    @property
    def tiles(self) -> Size:
        return self._loops.total

    @property
    def follows_a_tile(self) -> Size:
        """Whether the current tile is not the first of its chunk."""
        return self.tiles * CHUNK // self.chunks != TILE

    @property
    def is_beyond_cache(self) -> Size:
        return tuning.is_beyond_cache(self.builder.target, self.moved)

    @property
    def _tile_bytes(self) -> Size:
        return volume(self.tile.largest) * self._read_bytes

    def _tile_sizes(self, fewest_sets: Size) -> dict[str, Size]:
        """Inner kept axes stay whole while they fit. The next is cut; outer ones go one by one."""
        nest, outer = self.nest, list(self._kept)
        bytes_per_index = volume(nest, (a for a in nest if a not in outer)) * self._read_bytes
        budget = self._wanted_bytes(fewest_sets * bytes_per_index)
        while outer:
            axis = outer.pop()
            least, is_outermost = self._fewest_for_long_runs(axis), not outer
            count = maximum(budget // bytes_per_index, least)
            is_always_short = is_fixed(least) and is_fixed(nest[axis]) and least >= nest[axis]
            # Comparing sizes that vary records a guard, and so takes a second plan for other
            # inputs. The outermost axis does without: its one tile may simply be all of it.
            may_compare = is_fixed(count) or not is_outermost
            if is_always_short or (may_compare and count >= nest[axis]):
                bytes_per_index *= nest[axis]
                continue
            multiple = tuning.COLUMN_MULTIPLE if axis == list(nest)[-1] else 1
            size = round_up(even_tile(nest[axis], count), multiple)
            threads = tuning.busy_threads(self.builder.target, self.moved)
            may_shrink = {} if is_fixed(size) else {axis: multiple}  # to suit the threads
            return balanced(nest, {axis: size} | dict.fromkeys(outer, 1), threads, may_shrink)
        return {}  # no axis is cut

    def _wanted_bytes(self, least: Size) -> Size:
        """How large a tile should be.

        Beyond the cache it is small, so that the next is prefetched all the time. Within the cache
        small tiles would only cost more calls of the kernels.
        """
        target = self.builder.target
        wanted = tuning.tile_bytes(target, volume(self.nest) * self._read_bytes)
        wanted = where(self.is_beyond_cache, minimum(wanted, target.l1), wanted)
        return maximum(wanted, minimum(least, tuning.cache_per_core(target) // 2))

    def _fewest_for_long_runs(self, axis: str) -> Size:
        """Along an axis that is cut, so that memory is read in long contiguous runs.

        Some channels of all images, say, lie in a run for each image; or for each pixel, if the
        channels are last. Wide elements count as float32 here.
        """
        axes = list(self.nest)
        outside, inside = axes[: axes.index(axis)], axes[axes.index(axis) + 1 :]
        if inside and set(outside) <= set(self._kept):  # whole sets that follow each other
            return 0
        element = min(self._read_bytes, FLOAT32.size)
        return tuning.SHORTEST_PIECE // (volume(self.nest, inside) * element)

    def _tiles_pay(self) -> Size:
        target, size = self.builder.target, self._tile_bytes
        threads = tuning.busy_threads(target, self.moved)
        fits = size <= tuning.cache_per_core(target)
        # If all of the data stays in L3 anyway, large tiles only pay if there are many.
        gains = (size <= target.l2) | self.is_beyond_cache | (self.tiles >= 4 * threads)
        return tuning.keeps_cores_busy(self.tiles, threads) & gains & fits

    # For the planners that add stages.

    def over(self, nest: Nest, kept: Collection[str]) -> Self:
        """The same phase and tiles, for stages over another nest that has the axes that are cut."""
        other = copy.copy(self)
        other.nest, other._kept = nest, [axis for axis in nest if axis in kept]
        largest = {a: self.tile.largest[a] if a in self.tile.starts else n for a, n in nest.items()}
        other.tile = replace(self.tile, sizes=self.in_tile(nest), largest=largest)
        return other

    def place(self, operands: T) -> T:
        """Move the views of arrays and shared tables to the current tile."""
        return self.tile.of_arrays(operands)

    def in_tile(self, nest: Nest) -> dict[str, Size]:
        """Cut another nest, such as that of the statistics, to the current tile."""
        return {a: self.tile.sizes[a] if a in self.tile.starts else n for a, n in nest.items()}

    def table(self, nest: Nest, stored: Format, shared: bool = False) -> View:
        """Working memory between stages. One that is `shared` outlasts the tiles."""
        if shared or not self.is_tiled:
            return self.builder.table(nest, stored)
        largest = {a: self.tile.largest[a] if a in self.tile.starts else n for a, n in nest.items()}
        return self.builder.scratch(largest, stored)

    def own_tiles(self) -> Loops | None:
        """New loops for a stage that has to cut its own tiles; None if the schedule is tiled."""
        return None if self.is_tiled else Loops.over_tiles()

    def add(self, stage: Stage, own_tiles: Loops | None, work: Size | None = None) -> None:
        """In a phase of its own, a stage has the `work` of a pass over the data by default."""
        if own_tiles is None:
            self._stages.append(stage)
        elif work is not None:
            self.builder.add_phase([stage], work, own_tiles.total)
        else:  # every second such pass runs backwards, and so starts on what the last left in cache
            descends = self._passes % 2 == 1
            self.builder.add_phase([stage], self.moved, own_tiles.total, descends=descends)
            self._passes += 1

    def add_elementwise(
        self,
        kernel: Elementwise,
        size: int,
        unroll: int | None = None,
        next_tile: Lookahead | None = None,
    ) -> None:
        """A pass over the data, which computes with elements of `size` bytes."""
        target, own_tiles = self.builder.target, self.own_tiles()
        kernel = replace(self.place(kernel), lookahead=next_tile or Lookahead())
        stage = elementwise_stage(target, kernel, self.tile.sizes, size, unroll, own_tiles)
        self.add(stage, own_tiles)

    def add_rows(
        self, kernel: Kernel, levels: Sequence[str | None], row: RowShape, work: Size | None = None
    ) -> None:
        """A kernel that takes whole sets, each of which is a row."""
        target, own_tiles = self.builder.target, self.own_tiles()
        if self.next_tile:
            _, *others = kernel.lookahead.operands  # type: ignore[attr-defined]
            operands = *self.next_tile.operands, *(each.but(prefetches=False) for each in others)
            kernel = replace(kernel, lookahead=Lookahead(operands=operands))  # type: ignore[call-arg]
        kernel, nest = self.place(kernel), self.tile.sizes
        if own_tiles and not tuning.is_tiny(target, volume(nest) * self._read_bytes):
            rows = {axis: nest[axis] for axis in self._kept}
            tiles = tuning.row_tiles(target, self.moved if work is None else work)
            tile = cut(nest, tile_sizes_for(rows, ceil_div(volume(rows), tiles)), own_tiles)
            kernel, nest = tile.of(kernel), tile.sizes
        self.add(make_stage(kernel, nest, levels, row), own_tiles, work)

    def close(self) -> None:
        """After the last stage."""
        if self.is_tiled:
            self.builder.add_phase(self._stages, self.moved, self.tiles, self.chunks)
        for add_phase in self.afterwards:
            add_phase()

    def prefetch_of_next_tile(
        self, inputs: Sequence[View], part: int, parts: int, only_if: Size
    ) -> Lookahead:
        """What a pass prefetches: all of the next tile, or with 2 `parts`, one half of it.

        Two passes that each fetch half keep memory busy throughout. The result has the current
        tile's offset already, so do not give it to `place`.
        """
        target, is_on = self.builder.target, self.is_tiled and bool(self.tile.starts)
        if is_on:  # two tiles that are far beyond L2 would only crowd each other out of L3
            is_on = only_if & (self.tiles > 2 * target.cores) & (self._tile_bytes <= 2 * target.l2)
        views = (self._part_of_next_tile(view, part, parts) for view in inputs)
        return lookahead_of(filter(None, views), is_on)

    def _part_of_next_tile(self, view: View, part: int, parts: int) -> View | None:
        """A kernel prefetches by walking this view with its own loops.

        To fetch half, the view pretends that elements are half as wide. Part 1 then starts halfway
        along each contiguous run.
        """
        size, strides = view.stored.size, dict(view.strides)
        if size < parts:  # bytes cannot be halved, so the first pass fetches them all
            return None if part else self._part_of_next_tile(view, 0, 1)
        run = size
        for axis in reversed(list(self.nest)):
            if not same(view.stride(axis), run):
                break
            strides[axis] //= parts
            run *= self.tile.largest[axis]
        address = self.place(view).address + (self.tile.to_next(view) + run // parts * part)
        return view.but(address=address, stored=unsigned(8 * size // parts), strides=strides)
