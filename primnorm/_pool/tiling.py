"""The tiles of a pool: how large they are, and the scratch and loops that cover one."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from primnorm._family.tiling import HaloTile
from primnorm._family.windows import Parts
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import (
    Size,
    clamp,
    even_tile,
    is_fixed,
    maximum,
    minimum,
    round_up,
    same,
    where,
)
from primnorm._plan.tiles import Tile, balanced
from primnorm._plan.views import Nest, View, innermost
from primnorm._pool.axes import Axes
from primnorm._simd.formats import Format
from primnorm.dispatch import Target

Margins = Mapping[str, tuple[Size, Size]]  # by axis


class PoolTile(HaloTile):
    def __init__(
        self,
        builder: Builder,
        axes: Axes,
        outputs: Tile,
        unwrapped: Collection[str] = (),
        continues: Size = False,
    ) -> None:
        """It `continues` if this thread's last tile lay just before it on the scanned axis."""
        super().__init__(axes.windows, outputs, unwrapped)
        self.builder, self.axes, self.continues = builder, axes, continues

    def scratch(
        self, pooled: Collection[str], stored: Format, margins: Margins | None = None
    ) -> View:
        """For the tile after these axes are pooled, with `margins` before and after some others.

        Kernels fill it in address order, so a partial vector may spill into what comes later.
        """
        sizes = self.after(pooled).largest
        for axis, (before, after) in (margins := margins or {}).items():
            sizes[axis] += before + after
        view = self.builder.scratch(sizes, stored).at({a: own[0] for a, own in margins.items()})
        return view if self.wrapping else view.but(slack="write")

    def levels(self, nest: Nest, spatial: Sequence[str], count: int) -> list[str | None]:
        """A kernel's level for the planes, and `count` more that end with these axes.

        Axes without a level are looped over outside the kernel. They must be the slowest, or
        `scratch` would not be filled in address order. So a further spatial axis takes the place
        of the planes.
        """
        if len(spatial) > count:
            return innermost(spatial, 1 + count)
        planes = [axis for axis in self.axes.planes if axis in nest]
        return [*innermost(planes, 1), *innermost(spatial, count)]


def channel_tile(target: Target, axes: Axes) -> Size:
    """A tile has all channels or a multiple of this, since a kernel may be compiled for it."""
    if axes.channel_step:
        return minimum(axes.channels, axes.channel_step)
    about = tuning.ADAPTIVE_TILE_CHANNELS
    if is_fixed(axes.advance):
        about = max(target.l1 // (4 * axes.advance), tuning.FEWEST_TILE_CHANNELS)
    tile = round_up(even_tile(axes.channels, about), tuning.FEWEST_TILE_CHANNELS)
    return minimum(axes.channels, tile)


def tile_sizes(
    target: Target,
    axes: Axes,
    elements: Size,
    segments: Mapping[str, int] | None = None,
    free: Collection[str] = (),
) -> dict[str, Size]:
    """Tiles that take in about so many elements, unless windows overlap too much for that.

    Along a scanned axis tiles share no work, and are a multiple of the outputs of its `segments`.
    Nor do they along the `free` axes.
    """
    channels = channel_tile(target, axes)
    are_global = all(each.is_global for each in axes.windows.values())
    if are_global and is_fixed(axes.channels) and channels < axes.channels:
        # No element is needed again, so the tile need not stay in L1.
        fitting = min(target.l2 // 4, tuning.GLOBAL_TILE_BYTES) // (4 * axes.advance)
        channels = minimum(round_up(even_tile(axes.channels, fitting), channels), axes.channels)
    tiles = dict.fromkeys(axes.planes, 1) | dict.fromkeys(axes.channel, channels)
    has_short_pixels = is_fixed(channels) and channels < tuning.FEWEST_TILE_CHANNELS
    taken = axes.advance * channels
    for axis, each in reversed(list(axes.windows.items())):
        if isinstance(each, Parts) or same(each.outputs, 1):
            tiles[axis] = 1
        elif segments and axis in segments:
            tiles[axis] = round_up(clamp(elements // taken, 1, each.outputs), segments[axis])
        elif axis in free and axis != axes.row:
            tiles[axis] = even_tile(each.outputs, elements // taken)
        else:
            is_row = axis == axes.row and has_short_pixels
            tiles[axis] = _outputs_along(axes, axis, elements // taken, is_row)
        taken *= tiles[axis]
    for axis in list(axes.planes)[-1:]:
        area = math.prod(
            maximum(each.most_inputs(tiles[a]), tiles[a]) for a, each in axes.windows.items()
        )
        tiles[axis] = even_tile(axes.planes[axis], elements // (area * channels))
    return tiles


def _outputs_along(axes: Axes, axis: str, wanted: Size, is_row: bool) -> Size:
    """So many that the halo is small beside them. A row of short pixels also fills its vectors."""
    each = axes.windows[axis]
    # Where rows grow, the outputs of one cycle share the work on an input.
    least = tuning.TILE_OVERLAPS * max(each.overlap, each.cycle if each.grows else 0)
    if not is_row:
        return even_tile(each.outputs, maximum(wanted, least))
    tile = even_tile(each.outputs, maximum(wanted, least, tuning.SHORTEST_TILE_ROW // each.advance))
    tile = where(tile > tuning.ROW_MULTIPLE, round_up(tile, tuning.ROW_MULTIPLE), tile)
    return minimum(tile, each.outputs)


def shared_evenly(target: Target, axes: Axes, sizes: Nest, moved: Size) -> dict[str, Size]:
    """As many tiles for each thread, by cutting planes or rows, so that no kernel's row changes."""
    outer = [axis for axis in (*axes.planes, *axes.windows) if axis != axes.row]
    multiples = {axis: 1 for axis in outer if not is_fixed(sizes[axis])}
    return balanced(axes.outputs, sizes, tuning.busy_threads(target, moved), multiples)
