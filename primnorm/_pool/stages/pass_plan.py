"""One pass over a tile, as the makers of its stage get it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from primnorm._family.windows import Sliding, Windows
from primnorm._plan import tuning
from primnorm._plan.sizes import Size, is_fixed, maximum, round_up
from primnorm._plan.views import Nest, View, lookahead_of
from primnorm._pool.kernels.along import PoolSliding
from primnorm._pool.kernels.base import Delivery
from primnorm._pool.kernels.borders import Border
from primnorm._pool.kernels.reducer import Reducer
from primnorm._pool.kinds.base import Kind
from primnorm._pool.passes import Pass
from primnorm._pool.tables import TileTables
from primnorm._pool.tiling import Margins, PoolTile
from primnorm._simd.prefetch import Lookahead
from primnorm._simd.spec import RowShape


@dataclass(frozen=True, kw_only=True)
class PassPlan:
    tile: PoolTile
    tables: TileTables
    kind: Kind  # for the planner's questions
    axes: tuple[str, ...]  # that it pools
    pooled: Collection[str]  # once it has
    nest: Nest  # of what it delivers
    unroll: int
    elements: View  # that the tile's first pass reads
    # The fields that all kernels have.
    reducer: Reducer  # the kind, with just what this pass needs
    x: View
    x_others: tuple[View, ...]
    delivery: Delivery

    @property
    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("reducer", "x", "x_others", "delivery")}

    def position_step(self, axis: str) -> Size:
        return self.kind.position_step(axis, self.tile.windows[axis])

    def placement(self, axis: str) -> dict[str, Any]:
        """Where the tile's sliding windows lie on its inputs, as fields of a kernel."""
        windows, inputs = self.tile.windows[axis], self.tile.inputs
        start = self.tile.reach(axis, windows)[0] - inputs.start(axis)
        return {"taps": windows.taps, "start": start, "extent": inputs.sizes[axis]}

    def border(self, axis: str) -> Border | None:
        """Only padding that wraps needs elements from beyond the tile's own."""
        windows, inputs = self.tile.windows[axis], self.tile.inputs
        if windows.mode is None:
            return None
        if self.x.is_scratch or axis in self.tile.wrapping:
            return Border(mode=windows.mode, origin=0, length=inputs.sizes[axis])
        return Border(mode=windows.mode, origin=inputs.start(axis), length=windows.inputs)

    def lookahead(self, ahead: Size, only_if: Size = True, size: int = 1) -> Lookahead:
        """Of `x`, beyond the cache. `size` is that of a result, if larger than an element."""
        moved = self.tile.axes.volume * max(self.x.stored.size, size)
        is_far = tuning.is_beyond_cache(self.tile.builder.target, moved)
        return lookahead_of([self.x], is_far & only_if, ahead)


def row_shape(tile: PoolTile, kind: Kind, unroll: int, channels: int = 1) -> RowShape:
    size = max(part.size for part in kind.formats)
    return tuning.row_shape(tile.builder.target, size, channels, max(1, unroll))._replace(tail=None)


def sliding_row(tile: PoolTile) -> Sliding:
    row = tile.windows[tile.axes.row]
    assert isinstance(row, Sliding)
    return row


def scratch_margins(tile: PoolTile, kind: Kind, reader: Pass) -> Margins:
    """Around a tile's scratch, if the pass that reads it puts its padding there."""
    axes = tile.axes
    if reader.kernel.pads_every_axis:
        return {axis: _all_padding(tile.windows[axis]) for axis in reader.axes}
    is_along = reader.axes == (axes.row,) and axes.has_few_channels(
        tile.builder.target, kind.accumulator.size
    )
    if issubclass(reader.kernel, PoolSliding) or (is_along and tile.windows[axes.row].mode):
        return {axes.row: padding_margins(tile, kind)}
    return {}


def _all_padding(windows: Windows) -> tuple[Size, Size]:
    """With room for the overhang of `ceil_mode`."""
    assert isinstance(windows, Sliding)
    return windows.before, windows.after + (windows.stride if windows.may_overhang else 0)


def padding_margins(tile: PoolTile, kind: Kind) -> tuple[Size, Size]:
    """The pixels before and after a row that the padding of sliding windows takes."""
    axes, row = tile.axes, sliding_row(tile)
    width, longest = row_shape(tile, kind, 1, axes.channels).width, tile.inputs.largest[axes.row]
    reach = (tile.outputs.largest[axes.row] - 1) * row.stride + row.span
    left = round_up(row.before if is_fixed(row.before) else row.span, width)
    if row.mode:  # the tile may have further inputs, for its padding to mirror
        left, reach = left + width, longest + (row.after if is_fixed(row.after) else row.span)
    return left, round_up(maximum(longest, reach) + width, width) - longest
