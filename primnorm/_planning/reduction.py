"""The stages of a norm that add things up: sums, whole rows, and the merging of partial sums."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from primnorm._planning.elementwise import has_long_steps, period_axis
from primnorm._planning.nest import Nest, View, Walk, dense_strides, even_tile, round_up
from primnorm._planning.schedule import CHUNK, Partials, Schedule
from primnorm._planning.stage import Stage, is_short, make_stage
from primnorm._planning.target import WORTH_SPECIALIZING, Target
from primnorm._runtime.dtypes import Format

# Elements in one partial sum. It is fixed, so that a row's bits depend on nothing but the row.
LONGEST_SUM = 1 << 14
_ROW_STRETCH = 64  # wide steps beyond which `normalize_rows` moves its sums to float64 on the way
_MOST_COLUMNS = 512  # whose running sums stay in L1 beside the data


class Sums:
    """The shape of one reduction: which kernel, which levels, and how the chunks are cut."""

    def __init__(
        self, schedule: Schedule, views: Mapping[str, View], cells: Mapping[str, int], unroll: int
    ) -> None:
        """`cells` are the axes that keep their own sums, in the order of their tables."""
        self._schedule, self._views, self._cells = schedule, views, cells
        target, x = schedule.builder.target, views["x"]
        size = x.in_registers.size
        index = View(0, 0, x.in_registers, dense_strides(cells, size))  # stands for the tables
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
            target = self._schedule.builder.target
            return rows_stage(
                target, self._views, partials.views, self.nest, levels, self._widths, **options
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
    target: Target,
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
    room = target.l1 // 2 if "dy" in views else 2 * target.l1
    options["is_short"] = (row and is_short(nest, row, wide)) or None
    if row and rows and length * narrow * x.in_registers.size <= room:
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
