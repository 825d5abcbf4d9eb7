"""Scheduling for passes that reduce and then revisit their data: blocks, tables and sums."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from primnorm._planning.elementwise import has_long_steps, period_axis
from primnorm._planning.nest import RUN, Nest, View, Walk, dense_strides, even_tile, round_up
from primnorm._planning.plan import Builder
from primnorm._planning.stage import Stage, is_short, make_stage
from primnorm._planning.target import WORTH_SPECIALIZING
from primnorm._runtime.dtypes import FLOAT64, Format, unsigned

# Elements in one partial sum. It is fixed, so that a row's bits depend on nothing but the row.
LONGEST_SUM = 1 << 14
_ROW_STRETCH = 64  # wide steps beyond which `normalize_rows` moves its sums to float64 on the way
_GROUP_BYTES = 64 << 10
_SHORTEST_PIECE = 4096  # bytes of a block that lie together; memory is slow at less
_MOST_COLUMNS = 512  # whose running sums stay in L1 beside the data

CHUNK = "chunk"  # the axis of a table of partial sums that counts them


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
        wanted, tiles = (
            max(wanted, min(self._fewest * block, target.cache_per_core // 2)),
            dict[str, int](),
        )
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


class Partials(NamedTuple):
    """Tables of partial sums, over `CHUNK` and the cells."""

    views: dict[str, View]
    chunks: int


class Sums:
    """The shape of one reduction: which kernel, which levels, and how the chunks are cut."""

    def __init__(
        self, schedule: Schedule, views: Mapping[str, View], cells: Mapping[str, int], unroll: int
    ) -> None:
        """`cells` are the axes that keep their own sums, in the order of their tables."""
        self._schedule, self._views, self._cells = schedule, views, cells
        target, x = schedule.builder.target, views["x"]
        assert x.loaded
        size = x.loaded.size
        index = View(0, 0, x.loaded, dense_strides(cells, size))  # stands for the tables
        nest = schedule.nest.merged([*views.values(), index], lambda axis: axis in cells)
        axes = [axis for axis in nest.axes if nest.extent(axis) > 1]
        kept, reduced = ([a for a in axes if (a in cells) == side] for side in (True, False))
        self._period = None
        if kept and reduced and axes[-2:] == [reduced[-1], kept[-1]]:
            self._period = period_axis(target, nest, [*views.values(), index], size)
        self._is_along = bool(self._period or not kept or axes[-1] in reduced)
        period = nest.extent(self._period)
        self._widths = target.widths(size, period, unroll)
        if self._is_along:
            inner = [*nest.pick(reduced[:-1], 1), reduced[-1] if reduced else None]
            self._levels = [*nest.pick([a for a in kept if a != self._period], 1), *inner]
            chunk, multiple = LONGEST_SUM // period, 64
        else:
            inner = nest.pick(reduced, 1)
            self._levels = [*nest.pick(kept[:-1], 1), *inner, kept[-1]]
            columns = min(nest.extent(kept[-1]), _MOST_COLUMNS)
            chunk, multiple = max(1024 // x.stored.size, 2 * LONGEST_SUM // columns), 1
            narrow, wide = self._widths
            if math.prod(nest.sizes.values()) >= WORTH_SPECIALIZING:
                self._widths = narrow, min(wide, round_up(columns, narrow))
        outside = len(nest.walks)
        for axis in reduced:
            if axis not in inner and not nest.is_walked(axis):
                nest = nest.cut(axis, 1)
        if not self._is_along and schedule.is_blocked:
            chunk *= 8  # no other thread will take a part of this block
        elif not self._is_along and (chunks := -(-nest.extent(inner[0]) // chunk)) > 1:
            chunk = -(-nest.extent(inner[0]) // round_up(chunks, 4))  # to share out evenly
        nest = nest.cut_to(chunk, [axis for axis in inner if axis], multiple)
        self._chunk_walks = nest.walks[outside:]
        self.nest = nest if schedule.is_blocked else self._spread(nest, size)

    def _spread(self, nest: Nest, size: int) -> Nest:
        """Cut the cells as well, so that there are tasks for every core."""
        outer, _, last = self._levels
        if not self._is_along and last:
            nest = nest.cut(last, round_up(even_tile(nest.sizes[last], _MOST_COLUMNS), 32))
        if outer:
            each = nest.volume(a for a in (*self._levels[1:], self._period) if a) * size
            wanted = self._schedule.builder.target.task_bytes(math.prod(nest.sizes.values()) * size)
            nest = nest.cut(outer, even_tile(nest.sizes[outer], wanted // each))
        for axis in nest.axes:
            if axis not in (*self._levels, self._period) and not nest.is_walked(axis):
                nest = nest.cut(axis, 1)
        # In memory order, so that a thread sums the data that it will revisit.
        return Nest(nest.sizes, tuple(sorted(nest.walks, key=lambda w: nest.axes.index(w.axis))))

    def partials(self, formats: Mapping[str, Format], shared: bool = False) -> Partials:
        chunks = math.prod(walk.tiles for walk in self._chunk_walks)
        views = {}
        for name, stored in formats.items():
            view = self._schedule.table({CHUNK: chunks, **self._cells}, stored, shared)
            views[name] = view.but(jumps={**view.jumps, **_counting(self._chunk_walks, view)})
        return Partials(views, chunks)

    def stage(self, partials: Partials, terms: str, **options: Any) -> Stage:
        views, (_, middle, _) = {**self._views, **partials.views}, self._levels
        x = views["x"]
        if self._is_along and not (middle or self._period):
            cells, _, run = self._levels
            options |= {"terms": terms, "work": self._schedule.work}
            levels = [None, cells, run]
            return rows_stage(
                self._views, partials.views, self.nest, levels, self._widths, **options
            )
        length, wide = self.nest.extent(self._levels[-1]), self._widths[1]
        alike = [n for n in ("x", "dy") if n in views and views[n].strides == x.strides]
        is_fetched = self._is_along or options.get("accumulates") or "ahead_x" in views
        return make_stage(
            "sums_along" if self._is_along else "sums_across",
            views,
            self.nest,
            self._levels,
            self._widths,
            self._period,
            work=self._schedule.work,
            knows_tail=self._is_along or length < wide or length % wide == 0,
            terms=terms,
            fetches_along=(not is_fetched and self.nest.extent(middle) <= 32) or None,
            prefetched=() if is_fetched else tuple(alike),
            **options,
        )


def rows_stage(
    views: Mapping[str, View],
    per_row: Mapping[str, View],
    nest: Nest,
    levels: Sequence[str | None],
    widths: tuple[int, int],
    **options: Any,
) -> Stage:
    """A stage of `normalize_rows`, whose order of summing depends only on the rows' length."""
    (_, rows, row), (narrow, wide), x = levels, widths, views["x"]
    length, stretch = nest.extent(row), _ROW_STRETCH * wide
    # Rows wait in cache for their group's statistics; there is less room beside those of dy.
    room = _GROUP_BYTES // (5 if "dy" in views else 1)
    options["is_short"] = (row and is_short(nest, row, wide)) or None
    if row and rows and length * narrow * (x.loaded or x.stored).size <= room:
        options["group"] = narrow
        per_row = {
            name: view.pinned(nest.walks).but(strides={**view.strides, row: view.stride(rows)})
            for name, view in per_row.items()
        }
    options["stretch"] = stretch if length > stretch else None
    # A long formula for each vector of a whole row would take long to compile.
    options["knows_tail"] = not (
        options.get("is_short") and has_long_steps(options.get("steps", ()))
    )
    return make_stage("normalize_rows", {**views, **per_row}, nest, levels, widths, **options)


def _counting(walks: Sequence[Walk], table: View) -> dict[str, int]:
    """Jumps that give each tile of these walks its own chunk of a table."""
    jumps, jump = {}, table.stride(CHUNK)
    for walk in reversed(walks):
        jumps[walk.name] = jump
        jump *= walk.tiles
    return jumps


def totals_stage(
    schedule: Schedule,
    kernel: str,
    views: Mapping[str, View],
    kept: Mapping[str, int],
    members: Mapping[str, int],
    chunks: int,
    **options: Any,
) -> Stage:
    """A stage of the kernels that combine partial sums, with vectors over the last `kept` axis."""
    target = schedule.builder.target
    nest = schedule.over(kept).merged(views.values())
    inside = Nest(members).merged(views.values())
    axes = [axis for axis in nest.axes if nest.extent(axis) > 1]
    if not schedule.is_blocked:
        each = 32 * chunks * inside.volume()
        nest = nest.cut_to(target.task_bytes(nest.volume() * each) // each, axes, 16)
    outer, inner = inside.pick(inside.axes, 2)
    levels = [*nest.pick(axes[:-1], 1), CHUNK if chunks > 1 else None, outer, inner]
    levels.append(axes[-1] if axes else None)
    cells = math.prod(kept.values()) * inside.volume()
    options["work"] = schedule.work if cells > 1024 else 0
    nest = Nest({**nest.sizes, CHUNK: chunks, **inside.sizes}, nest.walks)
    assert len(inside.axes) <= 2
    # Many statistics of one chunk each wait mostly for their square roots, so take more at once.
    is_plain = chunks * inside.volume() == 1 and nest.extent(levels[-1]) >= 64
    unroll = 4 if options["work"] and is_plain else 2
    return make_stage(kernel, views, nest, levels, target.widths(8, unroll=unroll), **options)
