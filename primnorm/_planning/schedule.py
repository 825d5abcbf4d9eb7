"""When the passes of a norm run, block by block or one after the other, and where tables live."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from primnorm._planning.nest import RUN, Nest, View, dense_strides, even_tile, round_up
from primnorm._planning.plan import Builder
from primnorm._planning.stage import Stage
from primnorm._runtime.dtypes import FLOAT64, Format, unsigned

_SHORTEST_PIECE = 4096  # bytes of a block that lie together; memory is slow at less

CHUNK = "chunk"  # the axis of a table of partial sums that counts them


class Partials(NamedTuple):
    """Tables of partial sums, over `CHUNK` and the cells."""

    views: dict[str, View]
    chunks: int


class Schedule:
    """Runs a series of stages either block by block, or one whole stage after the other.

    A block is a tile of the `kept` axes with all of the others. Where blocks fit the cache and
    occupy the cores, memory is read once and the tables are each thread's own. The sums are the
    same either way.
    """

    def __init__(
        self,
        builder: Builder,
        nest: Nest,
        kept: Collection[str],
        x: View,
        cell_bytes: int,
        fewest: int = 1,
    ) -> None:
        """`cell_bytes` are read for each element. A block should have `fewest` statistics."""
        self._fewest = fewest
        self.builder, self._stages = builder, list[Stage]()
        self._moved = nest.volume() * (max(cell_bytes, 4) + 4)
        target, total = builder.target, nest.volume() * cell_bytes
        blocked = self._blocked(nest, kept, x, cell_bytes, total)
        self.blocks = math.prod(walk.tiles for walk in blocked.walks)
        threads = min(target.cores, target.threads_for(self._moved))
        is_balanced = self.blocks >= 0.8 * round_up(self.blocks, threads)
        self.block_bytes = block = blocked.volume() * cell_bytes
        if block > target.l2 and not target.is_beyond_cache(2 * total):
            is_balanced &= self.blocks >= 4 * threads  # all of it stays in L3, blocks or not
        self.is_blocked = is_balanced and block <= target.cache_per_core
        self.nest = blocked if self.is_blocked else nest
        self._whole, self.runs, self.work = nest, 0, nest.volume()

    def _blocked(
        self, nest: Nest, kept: Collection[str], x: View, cell_bytes: int, total: int
    ) -> Nest:
        target = self.builder.target
        wanted = min(target.task_bytes(total), target.l1)
        block = nest.volume(axis for axis in nest.axes if axis not in kept) * cell_bytes
        wanted = max(wanted, min(self._fewest * block, target.cache_per_core // 2))
        tiles: dict[str, int] = {}
        for position, axis in reversed(list(enumerate(nest.axes))):
            if axis not in kept:
                continue
            tile, size = max(1, wanted // block), nest.sizes[axis]
            if any(outer not in kept for outer in nest.axes[:position]):
                tile = max(tile, _SHORTEST_PIECE // max(1, abs(x.stride(axis))))
            tile = round_up(even_tile(size, tile), 32 if axis == nest.axes[-1] else 1)
            tiles[axis] = 1 if any(tiles[a] < nest.sizes[a] for a in tiles) else min(tile, size)
            block *= tiles[axis]
        for axis in reversed(tiles):
            nest = nest.cut(axis, tiles[axis], "block")
        return nest

    def unblock(self) -> None:
        self.is_blocked, self.nest = False, self._whole

    def over(self, sizes: Mapping[str, int]) -> Nest:
        """A nest of other axes, with the same blocks."""
        return Nest(sizes, self.nest.walks)

    def table(self, sizes: Mapping[str, int], stored: Format, shared: bool = False) -> View:
        if shared or not self.is_blocked:
            return self.builder.table(sizes, stored, shared=True)
        nest = self.over(sizes)
        extents = {axis: nest.extent(axis) for axis in sizes}
        return self.builder.table(extents, stored, shared=False).within(nest.walks)

    def accumulators(self, cells: Mapping[str, int]) -> Partials:
        """Zeroed tables, one for each run of blocks, to which every task of that run adds."""
        pitch = round_up(math.prod(cells.values()), 16) + 128  # no shared cache lines
        memory = self.builder.allocate((2, self.runs, pitch), FLOAT64.dtype, zeroed=True)
        strides = {**dense_strides(cells, 8), CHUNK: 8 * pitch}
        first = View(memory.slot, 0, FLOAT64, strides, jumps={RUN: 8 * pitch}, slack="read")
        second = first.but(offset=8 * pitch * self.runs)
        return Partials({"first": first, "second": second}, self.runs)

    def add(self, stage: Stage, moved: int | None = None) -> None:
        """`moved` is the stage's work, if it does not pass over the data."""
        if self.is_blocked:
            self._stages.append(stage)
        else:
            self.builder.add_phase([stage], self._moved if moved is None else moved)

    def close(self) -> None:
        if self.is_blocked:
            self.builder.add_phase(self._stages, self._moved, self.blocks, self.runs)

    def next_block(self, view: View, part: int, parts: int) -> View | None:
        """One of 1 or 2 `parts` of each run of memory in the next block, to be fetched.

        Its elements are that much smaller, so a pass that walks it like `view` covers just that.
        """
        size, strides = view.stored.size, dict(view.strides)
        if size < parts:
            return self.next_block(view, 0, 1) if part else None
        run = size
        for axis in reversed(self.nest.axes):
            if view.stride(axis) != run:
                break
            strides[axis] //= parts
            run *= self.nest.extent(axis)
        offset = view.offset + int(view.jump(self.nest.walks[-1])) + run * part // parts
        return view.pinned(self.nest.walks).but(
            offset=offset, strides=strides, stored=unsigned(8 * size // parts), loaded=None
        )
