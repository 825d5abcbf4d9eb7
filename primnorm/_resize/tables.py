"""The tables of a tile's weights along one axis, and the stages that fill them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, ceil_div, clamp, minimum, round_up, where
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.views import View
from primnorm._resize.kernels.tables import Normalization, RowPlaces, WeightTable, WeightTotals
from primnorm._resize.passes import PixelSteps
from primnorm._resize.problem import ResizeProblem
from primnorm._resize.tiling import Tiling
from primnorm._resize.windows import Resampling
from primnorm._simd.formats import FLOAT64, INT32, Format
from primnorm._simd.spec import Kernel, RowShape

BLOCK, TAP, ENTRY = "block", "tap", "entry"  # the tables' axes


class _Range(NamedTuple):
    """A tile's part of an axis."""

    start: Size
    size: Size
    largest: Size


class Columns(NamedTuple):
    """For each output of a tile. A resize that picks has only the first."""

    first: View
    taps: View | None  # how many
    weights: View | None  # also along `TAP`


def identity_columns(builder: Builder, working: Format, halvings: int) -> Columns:
    """For a pass that resizes no axis, with the kernel of one that does."""
    values = (0, INT32), (1, INT32), (0.5**halvings, working)
    return Columns(*(builder.constant(*v).but(strides={TAP: 0}, slack="read") for v in values))


class WeightTables:
    """A thread fills them again only when it comes to another part of the axis."""

    def __init__(self, builder: Builder, problem: ResizeProblem, tiling: Tiling, axis: str) -> None:
        self.builder, self.axis, self.windows = builder, axis, problem.windows[axis]
        self.inputs, self.outputs = (
            _Range(side.start(axis), side.sizes[axis], side.largest[axis])
            for side in (tiling.tile.inputs, tiling.tile.outputs)
        )
        self.key, self.working, self.picks = tiling.keys[axis], problem.working, problem.picks
        self.lanes = tuning.lanes(builder.target, self.working.size)
        self.taps = 1 if self.picks else minimum(self.windows.taps, self.inputs.largest)
        self.stages: list[Stage] = []

    def for_across(self, halvings: int) -> Columns:
        scratch, row = self.builder.scratch, {self.axis: round_up(self.outputs.largest, self.lanes)}
        columns = Columns(
            first=scratch(row, INT32),
            taps=None if self.picks else scratch(row, INT32),
            weights=None if self.picks else scratch({TAP: self.taps, **row}, self.working),
        )
        in_blocks = {
            name: view and view.split(self.axis, BLOCK, ENTRY, self.lanes)
            for name, view in columns._asdict().items()
        }
        self._add_table(self.outputs.size, halvings=halvings, **in_blocks)
        return columns

    def for_along(
        self, channels: Size, has_mirrored_pixels: bool, has_mirrored_channels: bool
    ) -> tuple[RowPlaces, View | None]:
        """And the weights."""
        lanes, scratch = self.lanes, self.builder.scratch
        blocks = ceil_div(self.outputs.largest * channels, lanes)
        nest = {BLOCK: blocks, TAP: self.taps, ENTRY: lanes}
        reach = self.windows.most_inputs(ceil_div(lanes, channels) + 2)
        first_pixel = self.inputs.size - 1 if has_mirrored_pixels else 0
        ring = RowPlaces(
            offsets=scratch(nest, INT32),
            ends=scratch({BLOCK: blocks}, INT32),
            channels=channels,
            origin=first_pixel * channels + (channels - 1 if has_mirrored_channels else 0),
            pixel_step=-channels if has_mirrored_pixels else channels,
            channel_step=-1 if has_mirrored_channels else 1,
            slots=round_up(minimum(reach, self.inputs.largest) * channels, lanes) + lanes,
            slot_bytes=lanes * self.working.size,
        )
        weights = None if self.picks else scratch(nest, self.working)
        self._add_table(self.outputs.size * channels, halvings=0, weights=weights, places=ring)
        return ring, weights

    def for_picture(self, channels: Size, steps: PixelSteps) -> tuple[RowPlaces, View | None]:
        """And the weights, with a whole window's for every entry."""
        self.taps, scratch = self.windows.filter.most_taps, self.builder.scratch
        blocks = ceil_div(self.outputs.largest * channels, self.lanes)
        reaches = (self.inputs.size - 1) * steps.pixel, (channels - 1) * steps.channel
        places = RowPlaces(
            channels=channels,
            origin=-sum(minimum(reach, 0) for reach in reaches),
            pixel_step=steps.pixel,
            channel_step=steps.channel,
            starts=scratch({BLOCK: blocks}, INT32),
            ends=scratch({BLOCK: blocks}, INT32),
            offsets=scratch({BLOCK: blocks, ENTRY: self.lanes}, INT32),
        )
        nest = {BLOCK: blocks, TAP: self.taps, ENTRY: self.lanes}
        weights = None if self.picks else scratch(nest, self.working)
        self._add_table(self.outputs.size * channels, halvings=0, weights=weights, places=places)
        return places, weights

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
        key = start * (room + 1) + count  # the same for all parts of a long window
        self._add(kernel, count, forward.taps, lanes, key)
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
