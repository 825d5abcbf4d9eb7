"""The tables of a tile's windows, and the stages that fill them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from primnorm._family.windows import Bounds, Covers, Parts, Sliding, Windows
from primnorm._plan import tuning
from primnorm._plan.sizes import Size, is_fixed, where
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.views import View
from primnorm._pool.kernels.window_table import Transposition, WindowTable
from primnorm._pool.passes import Pass
from primnorm._pool.tiling import PoolTile
from primnorm._simd.formats import FLOAT64, INT32, INT64, Format

_LARGEST_INT32_SPAN = 1 << 25  # so that a tile's places, times a few channels, still fit


class TileTables:
    """The tables that a tile's passes ask for."""

    def __init__(self, tile: PoolTile, element_size: int, passes: Sequence[Pass]) -> None:
        self.tile = tile
        self.has_few_channels = tile.axes.has_few_channels(tile.builder.target, element_size)
        self.counted_from_padding = {
            a for each in passes if each.kernel.counts_padding for a in each.axes
        }
        self._tables: dict[tuple[str, Windows], WindowTables] = {}

    def of(self, axis: str, windows: Windows | None = None) -> WindowTables:
        """By default, for the windows that the tile has."""
        axes, key = self.tile.axes, (axis, windows or self.tile.windows[axis])
        if key not in self._tables:
            repeats = axes.channels if axis == axes.row and self.has_few_channels else 1
            self._tables[key] = WindowTables(self.tile, *key, repeats)
        return self._tables[key]

    def stages(self) -> list[Stage]:
        return [each.stage() for each in self._tables.values()]


class WindowTables:
    """Columns with an entry for each output of the tile along one axis."""

    def __init__(self, tile: PoolTile, axis: str, windows: Windows, repeats: int) -> None:
        """Each entry is there for so many channels."""
        self._tile, self._axis, self._windows, self._repeats = tile, axis, windows, repeats
        self._fields: dict[str, Any] = {}
        self.low, self._length = tile.real_range(axis, windows)

    def _column(self, stored: Format) -> View:
        nest = {self._axis: self._tile.outputs.largest[self._axis]}
        if self._repeats > 1:
            nest |= self._tile.axes.channel
        return self._tile.builder.scratch(nest, stored)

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
        if "divisor" not in self._fields:
            self._fields |= {"divisor": self._column(stored), "counts_padding": counts_padding}
        return self._fields["divisor"]  # type: ignore[no-any-return]

    def real_count(self, stored: Format) -> View:
        if self._windows.mode:  # its padding is made of real elements
            return self.divisor(stored)
        self._fields["real_count"] = column = self._column(stored)
        return column

    def position(self, stored: Format, first_weight: Size, skipped_weight: Size) -> View:
        """A weighted sum of where a window's real elements start, and of its taps before that."""
        self._fields |= {
            "position": (column := self._column(stored)),
            "first_weight": first_weight,
            "skipped_weight": skipped_weight,
        }
        return column

    def stage(self) -> Stage:
        """It fills the columns that have been asked for."""
        tile, axis, windows = self._tile, self._axis, self._windows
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
        row = tuning.row_shape(tile.builder.target, FLOAT64.size, unroll=1)
        stage = make_stage(kernel, {axis: tile.outputs.sizes[axis] * self._repeats}, [axis], row)
        return replace(stage, key=self._key())

    @property
    def _start(self) -> Size:
        return self._tile.outputs.start(self._axis)

    def _bounds(self) -> Bounds:
        """Those of the tile's own outputs and inputs."""
        if isinstance(self._windows, Parts):
            low, high = self._tile.reach(self._axis, self._windows)
            return Bounds(0, low - self.low, high - self.low)
        return self._windows.bounds.starting_at(self.low, self._start)

    def _transposition(self) -> Transposition | None:
        if not isinstance(self._windows, Covers):
            return None
        of, common = self._windows.of, self._windows.of.dilation // self._windows.dilation
        return Transposition(
            origin=self._start + of.before - self.low * of.stride,
            common=common,
            inverse=pow(of.stride // common, -1, self._windows.dilation),
        )

    def _key(self) -> Size:
        """Away from the ends, like tiles have the same tables, so a long axis fills few."""
        tile, axis, windows, start = self._tile, self._axis, self._windows, self._start
        if is_fixed(start):
            return 0
        if windows.cycle:
            low, high = tile.reach(axis, windows)
            is_inside = (low >= 0) & (high <= windows.inputs) & (low < high)
            start = where(is_inside, start % windows.cycle, start + windows.cycle)
        return start * (tile.outputs.largest[axis] + 1) + tile.outputs.sizes[axis]
