"""Plans for every norm.

All norms are the same three passes: sum the moments of each *cell*, merge cells into statistics
and tables, and normalize. A cell is one statistic, or one channel of one if weight and bias are per
channel, for then the tables include them.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from primnorm._planning.elementwise import Epilogue, elementwise_stage
from primnorm._planning.nest import Nest, View, memory_order, round_up
from primnorm._planning.plan import Builder
from primnorm._planning.reduction import (
    LONGEST_SUM,
    Sums,
    rows_stage,
    totals_stage,
)
from primnorm._planning.schedule import Partials, Schedule
from primnorm._runtime.dtypes import FLOAT64, Format

_LOOKAHEAD = 4096  # bytes
TWO_SUMS = {"first": FLOAT64, "second": FLOAT64}


@dataclass
class Norm:
    """A checked call, over named axes."""

    sizes: dict[str, int]  # the data's axes
    kept: dict[str, int]  # the axes of the statistics
    members: dict[str, int]  # reduced axes along which a per-channel weight varies
    count: int  # elements behind a statistic
    arithmetic: Format
    views: dict[str, View]
    per_channel: bool = False
    centered: bool = True
    eps: float = 0.0
    epilogue: Epilogue = field(default_factory=Epilogue)
    # For groups in a blocked layout: the data's block axes, which `group` and `member` count anew.
    channel_blocks: tuple[str, ...] = ()


def folds_into_statistics(scale: View, norm: Norm) -> bool:
    """Whether a source scale is one number for each statistic, so that the data can do without."""
    return not any(scale.stride(axis) for axis in norm.sizes if axis not in norm.kept)


class NormPasses:
    def __init__(self, builder: Builder, norm: Norm) -> None:
        self.builder, self.norm = builder, norm
        self.views = views = dict(norm.views)
        self.folded = self._take("weight", "bias") if norm.per_channel else {}
        if "src_scale" in views and folds_into_statistics(views["src_scale"], norm):
            self.folded |= self._take("src_scale")
        self.is_given = "given_var" in views
        self._fetched = 0  # parts of the next block, before the final pass
        has_wide_range = views.get("sum", views["x"]).stored.limits[1] > 1e30
        self.has_unit = has_wide_range or "src_scale" in norm.views
        self.table_names = ["unit"] * self.has_unit + ["center", "gain", "offset"]
        self._arrange_axes()
        read = sum(views[n].stored.size for n in ("x", "dy", "residual") if n in views)
        fewest = min(8, builder.target.l2 // (2 * norm.count * read)) if "residual" in views else 1
        if "dweight" in views and not norm.per_channel:
            # Sums over rows, for the parameters, pay for a trip to their table once in each block.
            fewest = min(32, max(4, math.prod(self.kept.values()) // (4 * builder.target.cores)))
        self.schedule = Schedule(builder, self.nest, self.kept, views["x"], read, fewest)
        written = views["y"].stored.size if "y" in views else 0
        self.is_far = builder.target.is_beyond_cache(2 * self.nest.volume() * (read + written))
        self.stream = builder.target.is_beyond_cache(self.nest.volume() * (read + written)) or None

    def _arrange_axes(self) -> None:
        """Put the axes in memory order, merge them, and decide which have cells of their own."""
        norm, x = self.norm, self.views["x"]
        reduced = [axis for axis in norm.sizes if axis not in norm.kept]

        def role(axis: str) -> object:
            return axis if axis in (*norm.members, *norm.channel_blocks) else axis in norm.kept

        everything = [*norm.views.values(), *norm.epilogue.views.values()]
        # Only what every pass can merge; each stage then merges more for itself.
        self.nest = nest = Nest(memory_order(norm.sizes, x, reduced)).merged(everything, role)
        own = [axis for axis in nest.axes if role(axis) is not False]
        self.members = {axis: size for axis, size in norm.members.items() if size > 1}
        if norm.per_channel and own and not norm.channel_blocks and nest.axes[-1] not in own:
            # Tiny planes of a large batch: each position gets cells, so that vectors span channels.
            plane = nest.sizes[last := nest.axes[-1]]
            if plane < 8 and nest.volume() >= 8 * plane * nest.volume(own):
                own.append(last)
                self.members[last] = plane
        own = [*(a for a in own if a not in norm.channel_blocks), *norm.channel_blocks]
        self.cells = {axis: nest.sizes.get(axis, 1) for axis in own}
        self.kept = {axis: nest.sizes[axis] for axis in nest.axes if axis in norm.kept}
        self.statistics = dict(self.kept)
        if norm.channel_blocks:
            self.statistics["group"] = norm.kept["group"]

    def _take(self, *names: str) -> dict[str, View]:
        return {name: self.views.pop(name) for name in names if name in self.views}

    def _some(self, *names: str) -> dict[str, View]:
        return {name: self.views[name] for name in names if name in self.views}

    def _regrouped(self, table: View) -> View:
        if not self.norm.channel_blocks:
            return table
        size = self.norm.members["member"]
        return table.split(self.norm.channel_blocks[-1], "group", "member", size)

    def _tables(self, *names: str) -> dict[str, View]:
        new = (self.schedule.table(self.cells, self.norm.arithmetic) for _ in names)
        return dict(zip(names, map(self._regrouped, new), strict=True))

    @property
    def _gradient_unroll(self) -> int:
        """Two sums, their tables and any post-ops leave registers for no more."""
        return min(2, self.norm.epilogue.unroll(self.builder.target))

    def _sum(
        self, views: dict[str, View], terms: str, formats: dict[str, Format], shared: bool = False
    ) -> Partials:
        is_gradient = terms == "gradients"
        unroll = self._gradient_unroll if is_gradient else self.builder.target.unroll
        if "residual" not in self.norm.views and (is_gradient or "dy" not in self.views):
            views, self._fetched = views | self._ahead(0, 2), 1
        sums = Sums(self.schedule, views, self.cells, unroll)
        partials = sums.partials(formats, shared)
        steps = self.norm.epilogue.steps if is_gradient else ()
        self.schedule.add(
            sums.stage(partials, terms, steps=steps, has_unit=is_gradient and self.has_unit)
        )
        regrouped = {name: self._regrouped(view) for name, view in partials.views.items()}
        return Partials(regrouped, partials.chunks)

    def _combine(self, kernel: str, views: dict[str, View], chunks: int, **options: Any) -> None:
        views["reciprocal_count"] = self.builder.constant(1 / self.norm.count, FLOAT64)
        stage = totals_stage(
            self.schedule, kernel, views, self.statistics, self.members, chunks, **options
        )
        self.schedule.add(stage, 32 * chunks * math.prod(self.cells.values()))

    def _each_element(self, kernel: str, views: dict[str, View], **options: Any) -> None:
        schedule, target = self.schedule, self.builder.target
        size, unroll = views["x"].in_registers.size, self.norm.epilogue.unroll(target)
        schedule.add(
            elementwise_stage(
                target,
                kernel,
                views,
                schedule.nest,
                size,
                unroll,
                schedule.is_blocked,
                work=schedule.work,
                has_unit=self.has_unit and kernel != "add_residual",
                **options,
            )
        )

    def _ahead(self, part: int, parts: int) -> dict[str, View]:
        """Memory is only kept busy if each pass over a block fetches its part of the next."""
        schedule = self.schedule
        has_next = schedule.is_blocked and schedule.blocks > 2 * self.builder.target.cores
        # Two blocks that are far beyond L2 would only crowd each other out of L3.
        is_near = schedule.block_bytes <= 2 * self.builder.target.l2
        if not (self.is_far and has_next and is_near and "y" in self.views):
            return {}
        inputs = {n: self.norm.views[n] for n in ("x", "dy", "residual") if n in self.norm.views}
        ahead = {name: schedule.next_block(view, part, parts) for name, view in inputs.items()}
        return {f"ahead_{name}": view for name, view in ahead.items() if view}

    def _final_pass(self, kernel: str, views: dict[str, View], **options: Any) -> None:
        views |= self._ahead(self._fetched, self._fetched + 1)
        self._each_element(kernel, views, stream=self.stream, **options)
        self.schedule.close()

    def _statistic_views(self) -> dict[str, View]:
        views = {**self._some("given_mean", "given_var", "mean", "var"), **self.folded}
        views = {name: view.but(loaded=FLOAT64) for name, view in views.items()}
        return {**views, "eps": self.builder.constant(abs(self.norm.eps), FLOAT64)}

    @property
    def _is_by_rows(self) -> bool:
        """Whether each statistic belongs to one row, short enough for `normalize_rows`."""
        reduced = [axis for axis in self.nest.axes if axis not in self.kept]
        is_row = len(reduced) == 1 and reduced == self.nest.axes[-1:]
        is_plain = not (self.norm.per_channel or "src_scale" in self.norm.views)
        return is_row and is_plain and self.norm.count <= LONGEST_SUM

    @property
    def _has_rows(self) -> bool:
        return self._is_by_rows and not self.is_given

    def _rows(self, views: dict[str, View], per_row: dict[str, View], **options: Any) -> None:
        norm, target, nest = self.norm, self.builder.target, self.schedule.nest
        *outer, row = nest.axes
        if not self.schedule.is_blocked:  # long tasks, because each has to fill a pipeline
            tasks = min(16 * target.cores, target.threads_for(8 * nest.volume()))
            tasks = round_up(tasks, target.cores) if tasks > target.cores else tasks
            nest = nest.cut_to(-(-math.prod(self.kept.values()) // tasks), outer)
        if "dy" in views:
            options |= {"terms": "gradients", "centered": norm.centered}
        else:
            per_row = self._statistic_views() | per_row
            options["terms"] = "moments" if norm.centered else "squares"
        per_row["reciprocal_count"] = self.builder.constant(1 / norm.count, FLOAT64)
        levels = [*nest.pick(outer, 2), row]
        if self.is_far and "y" in views:
            ahead = -(-_LOOKAHEAD // (norm.count * views["x"].stored.size))
            options["parameters"] = {"rows_ahead": ahead}
        stage = rows_stage(
            target,
            views,
            per_row,
            nest,
            levels,
            target.widths(
                norm.arithmetic.size, 1, self._gradient_unroll if "dy" in views else None
            ),
            work=self.schedule.work,
            has_unit=self.has_unit,
            arithmetic=norm.arithmetic,
            **options,
        )
        self.schedule.add(stage)

    def make_tables(self, tables: dict[str, View]) -> None:
        """Find the statistics, and from them fill `tables`."""
        if self._has_rows:
            self._rows(self._some("x"), tables)
            return
        views = {**self._statistic_views(), **tables}
        partials = Partials({}, 1)
        if not self.is_given:
            source, formats = self._some("x", "src_zero", "src_scale"), dict(TWO_SUMS)
            if self.norm.centered:
                formats |= {"pivot": self.norm.arithmetic, "count": FLOAT64}
            partials = self._sum(source, "moments" if self.norm.centered else "squares", formats)
        views |= {name: view.but(loaded=FLOAT64) for name, view in partials.views.items()}
        self._combine(
            "statistics",
            views,
            partials.chunks,
            has_unit=self.has_unit,
            arithmetic=self.norm.arithmetic if tables else None,
        )

    def forward(self) -> None:
        views, epilogue = self.views, self.norm.epilogue
        if "residual" not in views and (
            self._has_rows or (self.is_given and self._has_small_tables())
        ):
            self.schedule.unblock()
        if "residual" in views:
            total = views.pop("sum")
            addends = self._take("x", "src_zero", "src_scale", "residual")
            if "src_scale" in self.folded:
                addends["src_scale"] = self.folded.pop("src_scale")
            self._each_element("add_residual", {**addends, "y": total})
            views["x"] = total.but(loaded=self.norm.arithmetic)
        if self._has_rows:
            operands = self._some("x", "weight", "bias", "y") | dict(epilogue.views)
            self._rows(operands, {}, stream=self.stream, **epilogue.options)
            self.schedule.close()
            return
        tables = self._tables(*self.table_names)
        self.make_tables(tables)
        operands = self._some("x", "src_zero", "src_scale", "weight", "bias", "y")
        self._final_pass("normalize", {**operands, **tables, **epilogue.views}, **epilogue.options)

    def _has_small_tables(self) -> bool:
        """Then there is no need for blocks, and memory is walked in order."""
        tables = math.prod(self.cells.values()) * 16
        return tables <= max(self.nest.volume() // 16, self.builder.target.l1)


def plan_forward(builder: Builder, norm: Norm) -> None:
    NormPasses(builder, norm).forward()


def plan_moments(builder: Builder, norm: Norm) -> None:
    passes = NormPasses(builder, norm)
    passes.make_tables({})
    passes.schedule.close()
