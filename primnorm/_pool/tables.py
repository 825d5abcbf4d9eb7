"""The tables of a tile's windows, and the stages that fill them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from primnorm._family.windows import Bounds, Covers, Parts, Sliding, Windows
from primnorm._plan import tuning
from primnorm._plan.sizes import Size, is_fixed, where
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.views import View
from primnorm._pool.grid import Grid
from primnorm._pool.kernels.window_table import Transposition, WindowTable
from primnorm._simd.formats import FLOAT64, INT32, INT64, Format

_LARGEST_INT32_SPAN = 1 << 25  # so that a tile's places, times a few channels, still fit


class AxisTables:
    """Columns with an entry for each output of the tile along one axis."""

    def __init__(self, grid: Grid, axis: str, windows: Windows, repeats: int) -> None:
        """Each entry is there for so many channels."""
        self._grid, self._axis, self._windows, self._repeats = grid, axis, windows, repeats
        self._fields: dict[str, Any] = {}
        self.low, self._length = grid.real_range(axis, windows)

    def _column(self, stored: Format) -> View:
        nest = {self._axis: self._grid.outputs.largest[self._axis]}
        if self._repeats > 1:
            nest |= self._grid.axes.channel
        return self._grid.builder.scratch(nest, stored)

    def first_and_count(self) -> tuple[View, View]:
        windows = self._windows.of if isinstance(self._windows, Covers) else self._windows
        is_huge = (
            isinstance(windows, Sliding) and max(windows.span, windows.stride) > _LARGEST_INT32_SPAN
        )
        if "first" not in self._fields:
            stored = INT64 if is_huge else INT32
            self._fields |= {"first": self._column(stored), "count": self._column(stored)}
        first, count = self._fields["first"], self._fields["count"]
        return first, count.but(strides=first.strides)

    def divisor(self, stored: Format) -> View:
        counts_padding = isinstance(self._windows, Sliding) and self._windows.counts_padding
        self._fields |= {
            "divisor": (column := self._column(stored)),
            "counts_padding": counts_padding,
        }
        return column

    def real_count(self, stored: Format) -> View:
        self._fields["real_count"] = column = self._column(stored)
        return column

    def position(self, stored: Format, first_weight: Size, skipped_weight: Size) -> View:
        self._fields |= {
            "position": (column := self._column(stored)),
            "first_weight": first_weight,
            "skipped_weight": skipped_weight,
        }
        return column

    def stage(self) -> Stage:
        """It fills the columns that have been asked for."""
        grid, axis, windows = self._grid, self._axis, self._windows
        bounds, after = self._bounds(), windows.after if isinstance(windows, Sliding) else 0
        columns = {
            name: value.but(strides={}, access="dense", slack="write")
            if isinstance(value, View)
            else value
            for name, value in self._fields.items()
        }
        has_only_sizes = isinstance(windows, Sliding) and not {"first", "position"} & set(columns)
        kernel = WindowTable(
            **bounds._asdict(),
            dilation=windows.dilation,
            length=self._length,
            padded_length=windows.inputs + after - self.low,
            repeats=self._repeats,
            transposition=self._transposition(),
            whole_size=windows.taps if has_only_sizes else None,
            **columns,
        )
        row = tuning.row_shape(grid.builder.target, FLOAT64.size, unroll=1)
        stage = make_stage(kernel, {axis: grid.outputs.sizes[axis] * self._repeats}, [axis], row)
        return replace(stage, key=self._key())

    @property
    def _start(self) -> Size:
        return self._grid.outputs.starts.get(self._axis, 0)

    def _bounds(self) -> Bounds:
        """Those of the tile's own outputs and inputs."""
        if isinstance(self._windows, Parts):
            low, high = self._grid.reach(self._axis, self._windows)
            return Bounds(0, low - self.low, high - self.low)
        return self._windows.bounds.starting_at(self.low, self._start)

    def _transposition(self) -> Transposition | None:
        if not isinstance(self._windows, Covers):
            return None
        of, common = self._windows.of, self._windows.of.dilation // self._windows.dilation
        return Transposition(
            origin=self._start + of.before - self.low * of.stride,
            stride=of.stride,
            dilation=of.dilation,
            common=common,
            inverse=pow(of.stride // common, -1, self._windows.dilation),
        )

    def _key(self) -> Size:
        """Away from the ends, like tiles have the same tables, so a long axis fills few."""
        grid, axis, windows, start = self._grid, self._axis, self._windows, self._start
        if is_fixed(start):
            return 0
        if windows.cycle:
            low, high = grid.reach(axis, windows)
            is_inside = (low >= 0) & (high <= windows.inputs) & (low < high)
            start = where(is_inside, start % windows.cycle, start + windows.cycle)
        return start * (grid.outputs.largest[axis] + 1) + grid.outputs.sizes[axis]
