"""Pools of tiny planes. Their rows fill no vector, so the planes are transposed into its lanes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from primnorm._family.reordering.stages import transposition_companions, transposition_stages
from primnorm._family.windows import Sliding
from primnorm._fusion.epilogue import Source
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size, maximum, minimum, round_up, same
from primnorm._plan.stage import Stage
from primnorm._plan.tiles import Loops, Tile, cut
from primnorm._plan.views import View, map_views, volume
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.along import PoolRuns
from primnorm._pool.kernels.running import PoolRunning
from primnorm._pool.kinds.base import Kind
from primnorm._pool.passes import Pass
from primnorm._pool.problem import PoolProblem
from primnorm._pool.stages.tile import pool_tile
from primnorm._pool.tiling import PoolTile


def are_planes_tiny(builder: Builder, problem: PoolProblem, passes: Sequence[Pass]) -> bool:
    """Whether transposing them, and their results back, beats these passes."""
    axes, row = problem.axes, problem.axes.windows[problem.axes.row]
    if axes.channel or not axes.planes or row.is_identity or passes[-1].kernel is PoolRuns:
        return False
    if problem.source.is_computed or problem.source_others:
        return False
    ends = problem.source.x, *problem.delivery.targets
    if not (same(row.outputs, 1) or all(map(axes.has_dense_rows, ends))):
        return False
    lanes = tuning.lanes(builder.target, 4)
    is_direct = len(passes) == 1 and passes[0].kernel is not PoolRunning
    is_short = row.outputs < (lanes if is_direct and isinstance(row, Sliding) else 2 * lanes)
    return builder.size_class(is_short & fit_in_lanes(axes))


def fit_in_lanes(axes: Axes) -> Size:
    """Whether its planes are many and small."""
    has_planes = list(axes.planes.values())[-1] >= tuning.FEWEST_PLANES_IN_LANES
    return has_planes & (axes.volume // volume(axes.planes) <= tuning.LARGEST_PLANE_IN_LANES)


def tile_in_lanes(builder: Builder, planar: Axes, size: int, tiles: Loops) -> PoolTile:
    """The innermost axis of planes takes the role of the channels. `size` is an element's."""
    *outer, (plane, count) = planar.planes.items()
    axes = Axes(dict(outer), planar.windows, {plane: count}, tuning.PLANES_IN_LANES)
    fitting = maximum(1, builder.target.l1 // (4 * size * (planar.volume // volume(planar.planes))))
    lanes = minimum(round_up(fitting, tuning.PLANES_IN_LANES), round_up(count, 8))
    sizes = dict.fromkeys(axes.planes, 1) | {plane: lanes}
    return PoolTile(builder, axes, cut(axes.outputs, sizes, tiles))


def pool_planes_in_lanes(
    builder: Builder, kind: Kind, problem: PoolProblem, tiles: Loops
) -> list[Stage]:
    tile = tile_in_lanes(builder, problem.axes, kind.accumulator.size, tiles)
    x = tile.scratch((), problem.source.x.stored)
    results = {
        view: tile.scratch(tile.windows, view.stored).but(loaded=view.loaded)
        for view in problem.delivery.targets
    }
    delivery = map_views(problem.delivery, lambda view: results.get(view, view))
    in_lanes = replace(problem, axes=tile.axes, source=Source(x=x), delivery=delivery)
    stages = transposing(builder, problem.source.x, x, tile.inputs)
    stages += pool_tile(tile, kind, in_lanes, kind.passes(builder, in_lanes))
    for view, scratch in results.items():
        stages += transposing(builder, scratch, view.but(streams=None), tile.outputs)
    return stages


def transposing(builder: Builder, source: View, target: View, tile: Tile) -> list[Stage]:
    builder.plan.companions += transposition_companions(builder, source)
    return transposition_stages(builder, *tile.of_arrays((source, target)), tile)
