"""The stages that pool one tile: their tables, their widths, and the scratch between them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from primnorm._planning.nest import Ints, Nest, View, round_up
from primnorm._planning.pool_grid import Grid
from primnorm._planning.pool_method import (
    MOST_UNROLLED,
    Ending,
    Method,
    Pass,
    Positions,
    Views,
)
from primnorm._planning.stage import Stage, is_short, make_stage
from primnorm._planning.target import WORTH_UNROLLING
from primnorm._planning.windows import Covers, Sliding
from primnorm._runtime.dtypes import INT32, INT64, Format
from primnorm._runtime.frame import SCRATCH, Access

_LOOKAHEAD, _PAGE = 768, 4096  # bytes


class Passes:
    """Builds the stages of some passes over a grid."""

    def __init__(self, grid: Grid, method: Method, passes: Sequence[Pass]) -> None:
        self.grid, self.method, self.passes = grid, method, passes
        self.target, self.axes = grid.builder.target, grid.axes
        is_absolute = bool(method.positions and method.positions.in_input)
        self._tables = {axis: tiles.tabulate(not is_absolute) for axis, tiles in grid.tiles.items()}

    def stages(self, source: Views, ending: Ending) -> list[Stage]:
        """From `x`, and `x_position` if there is one, to the ending's `y` and `y_position`."""
        stages, method = [], self.method
        pooled = {axis for axis, each in self.axes.windows.items() if each.is_identity}
        source = {**source, "x": source["x"].but(loaded=method.accumulator)}
        for number, this in enumerate(self.passes):
            pooled |= set(this.axes)
            options: dict[str, Any] = {
                "work": 0 if self.axes.is_small else self.axes.volume,
                "reduction": method.reduction,
                "position": method.positions and method.positions.format,
                "prescale": None if number else method.prescale,
                "to_key": None if number else method.to_key,
            }
            is_last, unroll = number == len(self.passes) - 1, self.target.unroll
            if is_last:
                period = 1 if this.kernel == "pool_across" else self.axes.channels
                result = self._ending_views(ending, period)
                options |= {"quotient": ending.quotient, "stream": ending.stream or None}
                options |= {"from_key": ending.from_key, **ending.epilogue.options}
                unroll = ending.epilogue.unroll(self.target)
                if ending.quotient or ending.epilogue.steps:
                    unroll = max(1, unroll * min(4, method.accumulator.size) // 4)
            else:
                result = self._scratch(pooled, self.passes[number + 1])
            if method.positions or self.axes.is_small:
                unroll = 1 if self.axes.is_small else min(unroll, 2)
            build = {"pool_across": self._across, "pool_blocks": self._blocks}.get(
                this.kernel, self._along
            )
            stages.append(
                build(this, {**source, **result}, self.grid.nest(pooled), unroll, options)
            )
            source = {name.replace("y", "x"): result[name] for name in result if name[0] == "y"}
        return stages

    @property
    def _size(self) -> int:
        positions = self.method.positions
        return max(self.method.accumulator.size, positions.format.size if positions else 0)

    def _scratch(self, pooled: set[str], following: Pass) -> Views:
        margins = 0, 0
        if following.kernel == "pool_sliding":
            narrow, (start, end) = (
                self.target.widths(self._size, self.axes.channels)[0],
                self._reach(),
            )
            longest = int(self.grid.tiles[self.axes.row].input_sizes.max())
            left = round_up(max(0, -int(start.min())), narrow)
            margins = left, round_up(max(longest, int(end.max())) + narrow, narrow) - longest
        formats = {"y": self.method.accumulator}
        if self.method.positions:
            formats["y_position"] = self.method.positions.format
        return {name: self.grid.scratch(pooled, each, margins) for name, each in formats.items()}

    def _reach(self) -> tuple[Ints, Ints]:
        """Where each tile's windows start and end in its row, padding included."""
        tiles = self.grid.tiles[self.axes.row]
        start, end = tiles.windows.reach(tiles.starts, tiles.starts + tiles.sizes)
        return start - tiles.input_starts, end - tiles.input_starts

    def _ending_views(self, ending: Ending, period: int) -> Views:
        views = {**ending.views, **ending.epilogue.views}
        views = {name: self.grid.result(view) for name, view in views.items()}

        def add(
            kind: str, columns: dict[str, tuple[Ints, Ints]], stored: Format, neutral: int
        ) -> None:
            """Always three tables, so that the kernel does not depend on which axes have one."""
            for number, axis in enumerate(
                [*reversed(self.axes.windows), "", ""][: 3 * bool(columns)]
            ):
                views[f"{kind}{number}"] = (
                    self.grid.table(axis, *columns[axis], stored, 1 if number else period)
                    if axis in columns
                    else self.grid.builder.constant(neutral, stored)
                )

        for kind, chosen in (("divisor", ending.divided_by), ("real", ending.counted)):
            columns = {}
            for axis, windows in chosen.items():
                table, _, entries = self.grid.tiles[axis]._replace(windows=windows).tabulate()
                columns[axis] = table.divisor if kind == "divisor" else table.count, entries
            add(kind, columns, ending.quotient or INT64, 1)
        if positions := self.method.positions:
            add(
                "base", {a: self._bases(a, positions) for a in positions.units}, positions.format, 0
            )
            views["y_position"] = views["y_position"].but(loaded=positions.format)
        return views

    def _bases(self, axis: str, positions: Positions) -> tuple[Ints, Ints]:
        """The position from which each window's pass counts.

        That is its first real element; for a sliding pass, the padding before it.
        """
        table, _, entries = self._tables[axis]
        counted = table.skipped * (Pass("pool_sliding", (axis,)) in self.passes)
        step = self.axes.windows[axis].step
        base = table.first - counted * step if positions.in_input else table.skipped - counted
        return base * positions.units[axis], entries

    def _window_views(self, axis: str, suffix: str, period: int = 1) -> Views:
        table, origins, entries = self._tables[axis]
        first = np.where(table.count > 0, table.first - origins, 0)
        access: Access = "uniform" if suffix else "dense"
        stored = INT32 if self.grid.tiles[axis].input_sizes.max() < 1 << 26 else INT64
        return {
            name + suffix: self.grid.table(axis, values, entries, stored, period).but(access=access)
            for name, values in (("first", first), ("count", table.count))
        }

    def _steps(self, axis: str, suffix: str) -> dict[str, int]:
        step, positions = self.axes.windows[axis].step, self.method.positions
        unit = (
            positions.units.get(axis, 0) * (step if positions.in_input else 1) if positions else 0
        )
        return {f"step{suffix}": step, f"weight{suffix}": unit or self.method.weights.get(axis, 0)}

    def _across(
        self, this: Pass, views: Views, nest: Nest, unroll: int, options: dict[str, Any]
    ) -> Stage:
        inner = [*self.axes.windows, *self.axes.channel]
        split = inner.index(this.axes[-1]) + 1 if this.axes else 0
        run = Nest({axis: nest.sizes[axis] for axis in inner[split:]}, nest.walks).merged(
            views.values()
        )
        outer = {axis: size for axis, size in nest.sizes.items() if axis not in inner[split:]}
        nest = Nest({**outer, **run.sizes}, run.walks)
        vector = run.axes[-1] if run.axes else None
        levels = [*self.grid.levels(nest, inner[:split] + run.axes[:-1], 3), vector]
        parameters: dict[str, int] = {}
        usual = []
        for level, axis in enumerate(levels[1:4], 1):
            usual.append(self.axes.windows[axis].taps if axis in this.axes else 1)
            if axis in this.axes:
                views |= self._window_views(axis, str(level))
                parameters |= self._steps(axis, str(level))
                parameters |= {f"follows{level}": 0} if self.axes.is_small else {}
            elif self.axes.is_small:  # windows of one, so that a single kernel serves any axes
                for name, value in (("first", 0), ("count", 1)):
                    views[f"{name}{level}"] = self.grid.builder.constant(value, INT32)
                parameters |= {f"step{level}": 0, f"weight{level}": 0, f"follows{level}": 1}
        has_few_taps = math.prod(usual) <= MOST_UNROLLED or usual == [3, 3, 3]
        if has_few_taps and not self.axes.is_small:
            unroll = self._unroll_taps(views["x"], levels[1:4], usual, unroll, parameters, options)
        widths = self._widths(nest, vector, 1, unroll, options)
        if options["knows_tail"] and "unrolled" in options and levels[3] in this.axes:
            pitch = views["x"].stride(levels[3]) * parameters["step3"]
            is_packed = pitch == nest.extent(vector) * views["x"].stored.size
            options["pitch"] = pitch if is_packed and options["work"] >= WORTH_UNROLLING else None
        return make_stage(this.kernel, views, nest, levels, widths, None, parameters, **options)

    def _widths(
        self, nest: Nest, axis: str | None, period: int, unroll: int, options: dict[str, Any]
    ) -> tuple[int, int]:
        """A row ends in a step that overlaps the one before. Pick the width that wastes least."""
        narrow, widest = self.target.widths(self._size, period, unroll)
        longest, shortest = nest.extent(axis), nest.shortest(axis)
        options["has_short_rows"] = shortest < narrow or self.axes.is_small or None
        fitting = range(narrow, max(narrow, min(widest, shortest)) + 1, narrow)
        wide = min(fitting, key=lambda wide: -(-longest // wide) * (2 * wide + narrow))
        options["knows_tail"] = axis and is_short(nest, axis, wide)
        return narrow, wide

    def _unroll_taps(
        self,
        x: View,
        axes: Sequence[str | None],
        usual: list[int],
        unroll: int,
        parameters: dict[str, int],
        options: dict[str, Any],
    ) -> int:
        """Add what a kernel needs to take a usual window in one go. Returns how far to unroll."""
        seen = [0, 0, 0]  # taps that were in the window before, too
        for i, axis in enumerate(axes):
            windows = self.axes.windows.get(axis or "")
            if usual[i] > 1 and isinstance(windows, Sliding) and windows.step == 1:
                seen[i] = max(0, windows.taps - windows.stride)
        taps = dict(enumerate(itertools.product(*map(range, usual))))
        if self._is_far(x):
            # The same taps of a later window, unless windows are whole long rows.
            last = [axis for axis in axes if axis][-1:]
            advance = sum(abs(x.stride(axis)) * self.axes.windows[axis].ratio for axis in last)
            parameters["lookahead"] = round_up(_LOOKAHEAD, advance if 0 < advance <= 8192 else 1)
            options["fetched"] = tuple(i for i in taps if all(map(operator.ge, taps[i], seen)))
        options["unrolled"] = tuple(usual)
        # Transposed windows with a stride take turns in size.
        kinds = [self.axes.windows.get(axis or "") for axis in axes]
        options["is_ragged"] = (
            1 < len(taps) <= 4 and any(isinstance(w, Covers) for w in kinds)
        ) or None
        method = self.method
        if method.positions:  # every tap is needed twice, and all must fit in registers
            return min(unroll, 1 << max(1, 12 // len(taps)).bit_length() - 1)
        if method.reduction == "max" and method.accumulator.is_float and len(taps) > 1:
            options["watched"] = tuple(i for i in taps if taps[i][-1] >= seen[-1])
            return min(unroll, 2 if len(taps) > 3 else 4)
        return unroll

    def _is_far(self, x: View) -> bool:
        is_large = self.target.is_beyond_cache(2 * self.axes.volume * x.stored.size)
        return is_large and x.buffer != SCRATCH

    def _blocks(
        self, this: Pass, views: Views, nest: Nest, unroll: int, options: dict[str, Any]
    ) -> Stage:
        x, (*outer, row) = views["x"], self.axes.windows
        taps = {axis: each.taps for axis, each in self.axes.windows.items()}
        steps = ([x.stride(axis) * tap for tap in range(taps[axis])] for axis in outer)
        parameters = {f"offset{i}": sum(each) for i, each in enumerate(itertools.product(*steps))}
        # The hardware loses track of streams that take turns within a page.
        if self._is_far(x) and len(parameters) > 1 and 256 < max(parameters.values()) < _PAGE:
            parameters["lookahead"] = _PAGE
        views["x"] = x.but(strides={**x.strides, **{a: x.stride(a) * taps[a] for a in outer}})
        widths = self._widths(nest, row, self.axes.channels, max(1, unroll // 2), options)
        return self._stage_along(this, views, nest, widths, parameters, stride=taps[row], **options)

    def _along(
        self, this: Pass, views: Views, nest: Nest, unroll: int, options: dict[str, Any]
    ) -> Stage:
        axis, period = self.axes.row, self.axes.channels
        row = self.axes.windows[axis]
        parameters = {**self._steps(axis, ""), "taps": row.taps}
        if this.kernel == "pool_sliding":
            assert isinstance(row, Sliding)
            views["start"] = self.grid.per_tile(axis, self._reach()[0], INT64)
            views["extent"] = self.grid.per_tile(axis, self.grid.tiles[axis].input_sizes, INT64)
            options |= {
                "stride": row.stride,
                "unrolled": row.taps if row.taps <= 4 and not self.axes.is_small else None,
            }
            widths = self._widths(nest, axis, period, max(1, unroll // row.stride), options)
        else:
            views |= self._window_views(axis, "", period)
            widths = self.target.widths(self._size, period, unroll)
        return self._stage_along(this, views, nest, widths, parameters, **options)

    def _stage_along(
        self,
        this: Pass,
        views: Views,
        nest: Nest,
        widths: tuple[int, int],
        parameters: dict[str, int],
        **options: Any,
    ) -> Stage:
        levels = self.grid.levels(nest, list(self.axes.windows), 3)
        channel = next(iter(self.axes.channel), None)
        return make_stage(this.kernel, views, nest, levels, widths, channel, parameters, **options)
