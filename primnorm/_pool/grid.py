"""A pool's axes in their roles, cut into tiles that all of its passes share."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from primnorm._family.windows import Parts, Windows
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
from primnorm._plan.tiles import Loops, Tile, balanced, cut, settled
from primnorm._plan.views import Nest, View, innermost, map_views, merged, volume
from primnorm._simd.formats import Format
from primnorm.dispatch import Target

T = TypeVar("T")


@dataclass(frozen=True)
class Axes:
    """Slowest first: `planes` are pooled one by one, and a `channel` lies inside the pixels."""

    planes: dict[str, Size]
    windows: Mapping[str, Windows]
    channel: dict[str, Size]  # one axis or none
    channel_step: int | None = None  # if not the usual `channel_tile`

    @classmethod
    def arrange(
        cls,
        order: Sequence[str],
        others: Nest,
        windows: Mapping[str, Windows],
        views: Collection[View],
    ) -> Axes:
        """By their `order` in memory, merged where all `views` allow."""
        spatial = [axis for axis in order if axis in windows]
        long = [
            a for a in spatial if not (same(windows[a].inputs, 1) and same(windows[a].outputs, 1))
        ]
        inside = order[order.index(long[-1]) + 1 :] if long else order
        planes, channels = (
            merged({a: others[a] for a in order if a in others and (a in inside) == side}, views)
            for side in (False, True)
        )
        inner = list(channels.items())
        ordered = {axis: windows[axis] for axis in (*(a for a in spatial if a not in long), *long)}
        return cls({**planes, **dict(inner[:-1])}, ordered, dict(inner[-1:]))

    @property
    def channels(self) -> Size:
        return volume(self.channel)

    @property
    def row(self) -> str:
        return list(self.windows)[-1]

    @property
    def outputs(self) -> dict[str, Size]:
        return {
            **self.planes,
            **{a: each.outputs for a, each in self.windows.items()},
            **self.channel,
        }

    @property
    def inputs(self) -> dict[str, Size]:
        return {
            **self.planes,
            **{a: each.inputs for a, each in self.windows.items()},
            **self.channel,
        }

    @property
    def volume(self) -> Size:
        """Elements of the input or the output, whichever has more."""
        return maximum(volume(self.inputs), volume(self.outputs))

    def has_few_channels(self, target: Target, size: int) -> bool:
        """Then vectors run along the rows. `size` is an element's."""
        channels = self.channels
        if same(channels, 1):
            return True
        grows = self.windows[self.row].grows
        most = tuning.MOST_GATHERED_CHANNELS if grows else tuning.MOST_SLIDING_CHANNELS
        return tuning.fits_in_vectors(target, channels, size) and channels <= most

    def has_dense_rows(self, view: View) -> bool:
        size = view.stored.size
        is_pixel_dense = all(same(view.stride(axis), size) for axis in self.channel)
        return is_pixel_dense and same(view.stride(self.row), size * self.channels)

    def channel_tile(self, target: Target) -> Size:
        """A tile has all channels or a multiple of this, since a kernel may be compiled for it."""
        if self.channel_step:
            return minimum(self.channels, self.channel_step)
        advance = math.prod(each.advance for each in self.windows.values())
        about = tuning.ADAPTIVE_TILE_CHANNELS
        if is_fixed(advance):
            about = max(target.l1 // (4 * advance), tuning.FEWEST_TILE_CHANNELS)
        return minimum(
            self.channels, round_up(even_tile(self.channels, about), tuning.FEWEST_TILE_CHANNELS)
        )

    def _global_channel_tile(self, target: Target, usual: int, pixels: Size) -> Size:
        """A multiple of the usual, which its kernel can take: no element is needed again in L1."""
        if usual == self.channels:
            return usual
        fitting = min(target.l2 // 4, tuning.GLOBAL_TILE_BYTES) // (4 * pixels)
        return minimum(round_up(even_tile(self.channels, fitting), usual), self.channels)

    def tile_sizes(
        self, target: Target, elements: Size, bands: Mapping[str, int] | None = None
    ) -> dict[str, Size]:
        """Tiles that take in about so many elements, unless windows overlap too much for that.

        Along an axis with `bands`, tiles share no work, and are a multiple of that many outputs.
        """
        channels = self.channel_tile(target)
        advance = math.prod(each.advance for each in self.windows.values())
        if all(each.is_global for each in self.windows.values()) and is_fixed(self.channels):
            channels = self._global_channel_tile(target, channels, advance)
        tiles = dict.fromkeys(self.planes, 1) | dict.fromkeys(self.channel, channels)
        taken = advance * channels
        for axis, each in reversed(list(self.windows.items())):
            is_row = (
                axis == self.row and is_fixed(channels) and channels < tuning.FEWEST_TILE_CHANNELS
            )
            # Where rows grow, the outputs of one cycle share the work on an input.
            least = maximum(
                tuning.TILE_OVERLAPS * max(each.overlap, each.cycle if each.grows else 0),
                tuning.SHORTEST_TILE_ROW // each.advance if is_row else 1,
            )
            tile = even_tile(each.outputs, maximum(elements // taken, least))
            if bands and axis in bands:
                tile = round_up(clamp(elements // taken, 1, each.outputs), bands[axis])
            elif is_row:
                tile = minimum(
                    where(tile > tuning.ROW_MULTIPLE, round_up(tile, tuning.ROW_MULTIPLE), tile),
                    each.outputs,
                )
            tiles[axis] = 1 if isinstance(each, Parts) or same(each.outputs, 1) else tile
            taken *= tiles[axis]
        for axis in list(self.planes)[-1:]:
            area = math.prod(
                maximum(each.most_inputs(tiles[a]), tiles[a]) for a, each in self.windows.items()
            )
            tiles[axis] = even_tile(self.planes[axis], elements // (area * channels))
        return tiles

    def balanced(self, target: Target, tile_sizes: Nest, moved: Size) -> dict[str, Size]:
        """By cutting more planes or more rows, so that no kernel's row changes."""
        outer = [axis for axis in (*self.planes, *self.windows) if axis != self.row]
        multiples = {axis: 1 for axis in outer if not is_fixed(tile_sizes[axis])}
        return balanced(self.outputs, tile_sizes, tuning.busy_threads(target, moved), multiples)


class Piece(NamedTuple):
    exists: Size
    sizes: Nest
    # From the start of the tile: in the input, and in scratch.
    source_starts: Nest
    target_starts: Nest

    def source(self, operands: T) -> T:
        return map_views(operands, lambda view: view.at(self.source_starts))

    def target(self, operands: T) -> T:
        return map_views(operands, lambda view: view.at(self.target_starts))


class Grid:
    """The current tile of a pool's outputs, and that of the real inputs which those need."""

    def __init__(
        self,
        builder: Builder,
        axes: Axes,
        outputs: Tile,
        continues: Size = 0,
        straight: Collection[str] = (),
    ) -> None:
        """It `continues` if this thread's last tile lay just before it on the scanned axis.

        Unless it is `straight`, an axis that wraps is *circling*: the tile's inputs may start
        before it or end after it, and then lie in two `pieces`.
        """
        self.builder, self.axes, self.outputs, self.continues = builder, axes, outputs, continues
        wrapping = (axis for axis, each in axes.windows.items() if each.mode == "wrap")
        self.circling = [
            axis for axis in wrapping if axis in outputs.starts and axis not in straight
        ]
        self.inputs = inputs = Tile(
            dict(outputs.sizes), dict(outputs.largest), dict(outputs.starts)
        )
        for axis, windows in axes.windows.items():
            if windows.is_identity:
                continue
            if axis in outputs.starts:
                inputs.starts[axis], inputs.sizes[axis] = self.real_range(axis, windows)
                inputs.largest[axis] = windows.most_inputs(outputs.largest[axis])
            else:
                inputs.sizes[axis] = inputs.largest[axis] = windows.inputs

    @classmethod
    def of(
        cls, builder: Builder, axes: Axes, tile_sizes: Nest, loops: Loops, settles: bool = False
    ) -> Grid:
        """If it `settles`, the plan knows which axes stay whole."""
        nest = axes.outputs
        return cls(
            builder, axes, cut(nest, settled(nest, tile_sizes) if settles else tile_sizes, loops)
        )

    def without_circling(self, axes: Collection[str]) -> Grid:
        if set(axes).isdisjoint(self.circling):
            return self
        return Grid(self.builder, self.axes, self.outputs, self.continues, axes)

    def halves(self, axis: str) -> tuple[Size, Size]:
        """Of a circling axis: how far its first piece is from the tile's start, and its length."""
        low, size, length = (
            self.inputs.starts[axis],
            self.inputs.sizes[axis],
            self.axes.inputs[axis],
        )
        return low % length - low, minimum(size, length - low % length)

    def pieces(self, circling: Sequence[str]) -> list[Piece]:
        """Of the tile's inputs, each without a gap along these axes."""
        pieces = [Piece(True, {}, {}, {})]
        for axis in circling:
            (shift, first), low, size = (
                self.halves(axis),
                self.inputs.starts[axis],
                self.inputs.sizes[axis],
            )
            pieces = [
                Piece(
                    own.exists & exists,
                    {**own.sizes, axis: length},
                    {**own.source_starts, axis: source},
                    {**own.target_starts, axis: target},
                )
                for own in pieces
                for exists, length, source, target in (
                    (True, first, shift, 0),
                    (first < size, size - first, -low, first),
                )
            ]
        return pieces

    def reach(self, axis: str, windows: Windows) -> tuple[Size, Size]:
        start = self.outputs.starts.get(axis, 0)
        return windows.reach(start, start + self.outputs.sizes[axis])

    def real_range(self, axis: str, windows: Windows) -> tuple[Size, Size]:
        """The start and length of the real inputs that this tile's windows hold; never empty."""
        if axis not in self.outputs.starts:
            return 0, windows.inputs
        low, high = self.reach(axis, windows)
        if windows.mode and axis in self.circling:
            is_whole = high - low >= windows.inputs
            return where(is_whole, 0, low), minimum(high - low, windows.inputs)
        if windows.mode in ("reflect", "symmetric"):  # and those that its padding mirrors
            low, high = minimum(low, 2 * windows.inputs - 1 - high), maximum(high, 1 - low)
        low = clamp(low, 0, windows.inputs - 1)
        return low, maximum(minimum(high, windows.inputs) - low, 1)

    def nest(self, pooled: Collection[str]) -> dict[str, Size]:
        """The tile after these axes have been pooled, and before the others have."""
        return {
            a: (self.outputs if a in pooled else self.inputs).sizes[a] for a in self.outputs.sizes
        }

    def scratch(
        self, pooled: Collection[str], stored: Format, margins: tuple[Size, Size] = (0, 0)
    ) -> View:
        """One tile, with `margins` of pixels around each row.

        Kernels fill it in address order, so a partial vector may spill into what comes later.
        """
        sizes = {
            a: (self.outputs if a in pooled else self.inputs).largest[a] for a in self.outputs.sizes
        }
        sizes[self.axes.row] += margins[0] + margins[1]
        view = self.builder.scratch(sizes, stored).at({self.axes.row: margins[0]})
        return view if self.circling else view.but(slack="write")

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
