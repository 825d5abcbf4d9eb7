"""The phases of a pool: one as a rule, two for very long windows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from primnorm._family.windows import Parts, Sliding, Windows, identity, joining, parts_of
from primnorm._fusion.elementwise import Apply
from primnorm._fusion.epilogue import Epilogue
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import (
    CHUNK,
    TILE,
    Size,
    ceil_div,
    even_tile,
    is_fixed,
    maximum,
    minimum,
    round_up,
    same,
)
from primnorm._plan.stage import Stage, elementwise_stage
from primnorm._plan.tiles import Loops, Tile, cut
from primnorm._plan.views import View, map_views, volume
from primnorm._pool.grid import Axes, Grid
from primnorm._pool.kernels.along import PoolCopy, PoolRuns
from primnorm._pool.kernels.base import Division
from primnorm._pool.kernels.running import PoolRunning
from primnorm._pool.kernels.scan import PoolScan
from primnorm._pool.long_windows import bands_of
from primnorm._pool.method import Ending, Method, Partials
from primnorm._pool.passes import Pass, choose_passes
from primnorm._pool.stages import TileStages
from primnorm._reorder.stages import transposition_companions, transposition_stages


def add_phases(
    builder: Builder,
    axes: Axes,
    method: Method,
    source: Partials,
    ending: Ending,
    source_divided_by: Mapping[str, Windows] | None = None,
) -> None:
    """Pool in one phase; or in two, if windows are too long and few to occupy the cores."""
    if parts := {} if source_divided_by else _long_windows(builder, axes):
        first, numbering = replace(axes, windows={**axes.windows, **parts}), method.numbering
        between = method.partials(lambda stored: builder.table(first.outputs, stored))
        # The thread that has overflowed must be the one to tell.
        doubt = ending.delivery.doubt if method.reducer.divides else None
        _Phase(builder, first, method).add(source, Ending(replace(between.delivery, doubt=doubt)))
        rest = {
            a: joining(parts[a]) if a in parts else identity(w.outputs)
            for a, w in axes.windows.items()
        }
        source, axes = between, replace(axes, windows=rest)
        method = Method(
            method.reducer,
            method.accumulator,
            numbering and numbering._replace(units={}),
            method.counts,
            has_prologue=False,
        )
    _Phase(builder, axes, method).add(source, ending, source_divided_by)


def _long_windows(builder: Builder, axes: Axes) -> dict[str, Parts]:
    target, parts = builder.target, {}
    tiles = (
        volume(axes.outputs) // axes.channels * ceil_div(axes.channels, tuning.FEWEST_TILE_CHANNELS)
    )
    is_idle = (tiles < 4 * target.cores) & (tuning.threads_for(target, 4 * axes.volume) > 1)
    channels = axes.channels if is_fixed(axes.channels) else tuning.PART_ELEMENTS
    for axis, each in axes.windows.items():
        length = (
            max(tuning.PART_PIXELS, tuning.PART_ELEMENTS // channels)
            if axis == axes.row
            else tuning.PART_ROWS
        )
        overlaps = each.cycle and each.taps > 2 * each.advance
        is_long = (each.taps > tuning.LONGEST_WINDOW) | (is_idle & (each.taps > 2 * length))
        if each.dilation == 1 and not (overlaps or each.mode) and builder.size_class(is_long):
            parts[axis] = parts_of(each, length)
    return parts


class _Phase:
    def __init__(self, builder: Builder, axes: Axes, method: Method) -> None:
        self.builder, self.target, self.axes, self.method = builder, builder.target, axes, method
        self.size, self.tiles = method.accumulator.size, Loops.over_tiles()
        builder.reuse_scratch()

    def add(
        self,
        source: Partials,
        ending: Ending,
        source_divided_by: Mapping[str, Windows] | None = None,
    ) -> None:
        x, axes = source.values, self.axes
        is_dense = axes.has_dense_rows(x) or bool(source_divided_by or source.scaling)
        has_argmax, may_subtract = bool(self.method.numbering), self.method.may_subtract
        passes = choose_passes(self.builder, axes, self.size, is_dense, has_argmax, may_subtract)
        is_plain = not (source.argmax or source.scaling or source.sums)
        moved, chunks = axes.volume * (max(x.stored.size, self.size) + 2), None
        if is_plain and self._wants_planes_in_lanes(passes, x, ending):
            moved *= tuning.IN_LANES_WORK
            stages = self._with_planes_in_lanes(x, ending, source_divided_by)
        else:
            if passes[0].kernel is PoolScan and is_plain and not source_divided_by:
                grid, chunks = self._scanned_grid(passes[0].axes[0], moved)
            elif passes[0].kernel is PoolRunning:
                grid = self._running_grid(passes[0].axes[0])
            else:
                grid = self._grid(passes, moved)
            if not source.scaling:  # the first pass finds its own way around these axes
                grid = grid.without_circling(
                    passes[0].axes[: 1 if passes[0].kernel is PoolRunning else None]
                )
            source = Partials(*grid.inputs.of((x, source.argmax, source.scaling, source.sums)))
            ending = replace(ending, delivery=grid.outputs.of(ending.delivery))
            stages = self._pooling(grid, passes, source, ending, source_divided_by)
        self.builder.add_phase(stages, moved, self.tiles.total, chunks)

    def _grid(self, passes: list[Pass], moved: Size) -> Grid:
        axes = self.axes
        if len(passes) > 1:  # scratch, which holds what the first pass leaves, should stay in L1
            budget = tuning.tile_bytes(self.target, axes.volume * self.size)
            budget = minimum(budget, self.target.l1 * min(2, _shrinking(axes, passes[0])))
        else:
            budget = tuning.direct_tile_bytes(self.target, axes.volume * self.size)
        sizes = axes.balanced(self.target, axes.tile_sizes(self.target, budget // self.size), moved)
        return Grid.of(self.builder, axes, sizes, self.tiles)

    def _running_grid(self, axis: str) -> Grid:
        """Its two rows of sums should stay in L1. Each tile sums its first windows from nothing."""
        axes, windows = self.axes, self.axes.windows[axis]
        pixel = self.size * len(self.method.formats)
        sizes = axes.tile_sizes(self.target, self.target.l1 // (3 * pixel))
        share = ceil_div(windows.outputs, self.target.cores)
        tall = minimum(tuning.RUNNING_OVERLAPS * windows.overlap, share)
        sizes[axis] = even_tile(windows.outputs, maximum(sizes[axis], tall))
        return Grid.of(self.builder, axes, sizes, self.tiles)

    def _scanned_grid(self, axis: str, moved: Size) -> tuple[Grid, Size]:
        """And its chunks. A thread goes along `axis`, and keeps the totals from tile to tile."""
        axes, target, windows = self.axes, self.target, self.axes.windows[axis]
        # A row, and what a sweep makes of it, should stay in L1.
        elements = target.l1 // (3 * self.size * len(self.method.formats))
        sizes = axes.tile_sizes(target, elements, {axis: bands_of(windows).outputs})
        nest = {a: size for a, size in axes.outputs.items() if a != axis} | {axis: windows.outputs}
        tile = cut(nest, sizes, self.tiles).in_order(list(axes.outputs))
        tiles, length = self.tiles.total, tuning.CHUNK_WINDOWS * (windows.overlap + 1)
        tiles_per_chunk = ceil_div(minimum(length, windows.outputs), sizes[axis])
        chunks = round_up(maximum(1, tiles // tiles_per_chunk), target.cores)
        chunks = minimum(chunks, tiles, tuning.row_tiles(target, moved))
        continues = (tile.numbers.get(axis, 0) > 0) & (tiles * CHUNK // chunks != TILE)
        return Grid(self.builder, axes, tile, continues), chunks

    def _pooling(
        self,
        grid: Grid,
        passes: list[Pass],
        source: Partials,
        ending: Ending,
        source_divided_by: Mapping[str, Windows] | None,
    ) -> list[Stage]:
        stages = []
        if source.scaling:
            real = grid.scratch((), source.scaling.x.loaded).but(slack="read")
            kernel = Apply(source=source.scaling, epilogue=Epilogue(y=real))
            source = Partials(real)
            for piece in grid.pieces(grid.circling):
                own = Apply(
                    source=piece.source(kernel.source), epilogue=piece.target(kernel.epilogue)
                )
                nest = {**grid.inputs.sizes, **piece.sizes}
                stage = elementwise_stage(self.target, own, nest, self.size, is_general=True)
                stages.append(stage.only_if(piece.exists))
        elif source_divided_by:  # first divide a tile of the source by its windows' divisors
            accumulator = self.method.accumulator
            windows = {axis: identity(each.inputs) for axis, each in grid.axes.windows.items()}
            inputs = Grid(self.builder, replace(grid.axes, windows=dict(windows)), grid.inputs)
            divided = grid.scratch((), accumulator)
            dividing = replace(
                Partials(divided).delivery, division=Division(arithmetic=accumulator, divisor=1)
            )
            stages = TileStages(
                inputs, replace(self.method, prescale=None), [Pass(PoolCopy)]
            ).stages(source, Ending(dividing, source_divided_by))
            source = Partials(divided)
        return stages + TileStages(grid, self.method, passes).stages(source, ending)

    def _wants_planes_in_lanes(self, passes: list[Pass], x: View, ending: Ending) -> bool:
        """Whether rows are so short that it pays to transpose planes into the lanes, and back."""
        axes, row = self.axes, self.axes.windows[self.axes.row]
        if axes.channel or not axes.planes or row.is_identity or passes[-1].kernel is PoolRuns:
            return False
        if not all(
            same(view.stride(axes.row), view.stored.size) or same(row.outputs, 1)
            for view in (x, *_results(ending))
        ):
            return False
        lanes, area = tuning.lanes(self.target, 4), axes.volume // volume(axes.planes)
        is_direct = len(passes) == 1 and passes[0].kernel is not PoolRunning
        is_short = row.outputs < (lanes if is_direct and isinstance(row, Sliding) else 2 * lanes)
        has_planes = list(axes.planes.values())[-1] >= tuning.FEWEST_PLANES_IN_LANES
        return self.builder.size_class(
            is_short & has_planes & (area <= tuning.LARGEST_PLANE_IN_LANES)
        )

    def _with_planes_in_lanes(
        self, x: View, ending: Ending, source_divided_by: Mapping[str, Windows] | None
    ) -> list[Stage]:
        builder, (*outer, (plane, count)) = self.builder, self.axes.planes.items()
        axes = Axes(dict(outer), self.axes.windows, {plane: count}, tuning.PLANES_IN_LANES)
        fitting = self.target.l1 // (4 * self.size * (self.axes.volume // volume(self.axes.planes)))
        tile = minimum(round_up(maximum(1, fitting), tuning.PLANES_IN_LANES), round_up(count, 8))
        grid = Grid.of(builder, axes, {**dict.fromkeys(axes.planes, 1), plane: tile}, self.tiles)
        in_lanes = grid.scratch((), x.stored)
        stages = self._transposing(grid.inputs.of(x), in_lanes, grid.inputs)
        tiles = {
            view: grid.scratch(axes.windows, view.stored).but(loaded=view.loaded)
            for view in _results(ending)
        }
        delivery = map_views(ending.delivery, lambda view: tiles.get(view) or grid.outputs.of(view))
        passes = choose_passes(builder, axes, self.size, True, bool(self.method.numbering))
        stages += self._pooling(
            grid, passes, Partials(in_lanes), replace(ending, delivery=delivery), source_divided_by
        )
        for view, own in tiles.items():
            stages += self._transposing(own, grid.outputs.of(view), grid.outputs)
        return stages

    def _transposing(self, source: View, target: View, tile: Tile) -> list[Stage]:
        self.builder.plan.companions += transposition_companions(self.builder, source)
        return transposition_stages(self.builder, source, target.but(streams=None), tile)


def _shrinking(axes: Axes, first: Pass) -> int:
    """How many inputs the first pass takes for each of its results, if a model fixes that."""
    advance = math.prod(axes.windows[axis].advance for axis in first.axes)
    return int(advance) if is_fixed(advance) else 1


def _results(ending: Ending) -> list[View]:
    delivery = ending.delivery
    y, mean = delivery.epilogue and delivery.epilogue.y, delivery.spread and delivery.spread.mean
    return [view for view in (y, delivery.argmax, mean) if view]
