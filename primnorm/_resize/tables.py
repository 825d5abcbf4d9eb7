"""The tables of a tile's weights along one axis, and the stages that fill them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, ceil_div, clamp, minimum, round_up, where
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.views import View
from primnorm._resize.kernels.tables import Normalization, RingPlaces, WeightTable, WeightTotals
from primnorm._resize.windows import Resampling
from primnorm._simd.formats import FLOAT64, INT32, Format
from primnorm._simd.spec import Kernel, RowShape

BLOCK, TAP, ENTRY = "block", "tap", "entry"  # the tables' axes


class Range(NamedTuple):
    """A tile's part of an axis."""

    start: Size
    size: Size
    largest: Size


class AxisTables:
    """A thread fills them again only when it comes to another part of the axis."""

    def __init__(
        self,
        builder: Builder,
        windows: Resampling,
        inputs: Range,
        outputs: Range,
        key: Size,
        working: Format,
    ) -> None:
        """The `key` tells apart the tiles that differ along this axis."""
        self.builder, self.windows, self.inputs, self.outputs = builder, windows, inputs, outputs
        self.key, self.working = key, working
        self.lanes = tuning.lanes(builder.target, working.size)
        self.picks = windows.filter.method == "nearest" and not windows.is_transposed
        self.taps = 1 if self.picks else minimum(windows.taps, inputs.largest)
        self.stages: list[Stage] = []

    def for_across(self, axis: str, halvings: int) -> tuple[View, View | None, View | None]:
        """Each window's first input, its count, and its weights, whose taps are along `TAP`."""
        row = {axis: round_up(self.outputs.largest, self.lanes)}
        first = self.builder.scratch(row, INT32)
        count = None if self.picks else self.builder.scratch(row, INT32)
        weights = (
            None if self.picks else self.builder.scratch({TAP: self.taps, **row}, self.working)
        )
        columns = {"first": first, "count": count, "weights": weights}
        in_blocks = {k: v and v.split(axis, BLOCK, ENTRY, self.lanes) for k, v in columns.items()}
        self._add_table(self.outputs.size, halvings=halvings, **in_blocks)
        return first, count, weights

    def for_along(self, channels: Size, **order: Size) -> tuple[RingPlaces, View | None]:
        """The `order` of a row's elements is as in `RingPlaces`."""
        lanes, scratch = self.lanes, self.builder.scratch
        blocks = ceil_div(self.outputs.largest * channels, lanes)
        nest = {BLOCK: blocks, TAP: self.taps, ENTRY: lanes}
        reach = self.windows.most_inputs(ceil_div(lanes, channels) + 2)
        ring = RingPlaces(
            offsets=scratch(nest, INT32),
            ends=scratch({BLOCK: blocks}, INT32),
            channels=channels,
            slots=round_up(minimum(reach, self.inputs.largest) * channels, lanes) + lanes,
            slot_bytes=lanes * self.working.size,
            **order,
        )
        weights = None if self.picks else scratch(nest, self.working)
        self._add_table(self.outputs.size * channels, halvings=0, weights=weights, ring=ring)
        return ring, weights

    def _add_table(self, entries: Size, **fields: Any) -> None:
        windows = self.windows
        kernel = WeightTable(
            **_over_windows(windows, self.inputs.start, self.inputs.size, self.outputs.start),
            entries=entries,
            is_transposed=windows.is_transposed,
            normalization=self._normalization() if windows.filter.antialias else None,
            **fields,
        )
        self._add(kernel, entries, self.taps, self.lanes, self.key)

    def _normalization(self) -> Normalization:
        """For the whole axis at once, unless that takes much memory: long windows are costly."""
        is_transposed = self.windows.is_transposed
        forward = self.windows.transposed() if is_transposed else self.windows
        own = self.inputs if is_transposed else self.outputs
        is_whole = forward.outputs <= tuning.MOST_WEIGHT_TOTALS
        start, count = where(is_whole, 0, own.start), where(is_whole, forward.outputs, own.size)
        lanes = tuning.lanes(self.builder.target, FLOAT64.size)
        room = round_up(where(is_whole, forward.outputs, own.largest), lanes)
        table = self.builder.scratch({ENTRY: room}, FLOAT64)
        low = clamp(forward.reach(start, start + 1)[0], 0, forward.inputs)
        kernel = WeightTotals(
            **_over_windows(forward, low, forward.inputs - low, start),
            entries=count,
            reciprocals=table.split(ENTRY, BLOCK, ENTRY, lanes),
        )
        self._add(kernel, count, forward.taps, lanes, where(is_whole, 0, self.key))
        reciprocals = table.at({ENTRY: own.start - start}).but(strides={})
        return Normalization(reciprocals=reciprocals, last=own.size - 1)

    def _add(self, kernel: Kernel, entries: Size, taps: Size, lanes: int, key: Size) -> None:
        nest = {BLOCK: ceil_div(entries, lanes), TAP: taps, ENTRY: lanes}
        stage = make_stage(kernel, nest, list(nest), RowShape(lanes, lanes))
        self.stages.append(replace(stage, key=key))


def _over_windows(
    windows: Resampling, first_input: Size, inputs: Size, first_output: Size
) -> dict[str, Any]:
    return {
        **windows.bounds.starting_at(first_input, first_output)._asdict(),
        "weighting": windows.weighting(first_input, first_output),
        "length": inputs,
    }
