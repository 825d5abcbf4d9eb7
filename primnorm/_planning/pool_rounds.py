"""The phases of a pool: one as a rule, two for very long windows."""

from __future__ import annotations

import math
from dataclasses import replace

from primnorm._planning.nest import View, round_up
from primnorm._planning.plan import Builder
from primnorm._planning.pool_grid import Axes, Grid
from primnorm._planning.pool_method import (
    Ending,
    Method,
    Pass,
    Views,
    choose_passes,
)
from primnorm._planning.pool_passes import Passes
from primnorm._planning.stage import Stage
from primnorm._planning.transposition import transposition_stage
from primnorm._planning.windows import Parts, Tiles, Windows, blocks_of

_PLANES_IN_LANES = 32


def has_dense_rows(axes: Axes, view: View) -> bool:
    size = view.stored.size
    channel = all(view.stride(axis) == size for axis in axes.channel)
    return channel and view.stride(axes.row) == size * axes.channels


def run_rounds(
    builder: Builder,
    axes: Axes,
    method: Method,
    source: Views,
    ending: Ending,
    source_divided_by: dict[str, Windows] | None = None,
) -> None:
    """Pool in one phase; or in two, if windows are too long and few to occupy the cores."""
    if parts := {} if source_divided_by else _long_windows(builder, axes):
        first = replace(axes, windows=axes.windows | parts)
        sizes = {
            **axes.planes,
            **{a: each.outputs for a, each in first.windows.items()},
            **axes.channel,
        }
        between = {"y": builder.table(sizes, method.accumulator, shared=True)}
        if positions := method.positions:
            between["y_position"] = builder.table(sizes, positions.format, shared=True)
        _round(builder, first, method, source, Ending(between), {})
        source = {name.replace("y", "x"): view for name, view in between.items()}
        joining = {
            a: blocks_of(sizes[a], sizes[a] // each.outputs) for a, each in axes.windows.items()
        }
        axes = replace(axes, windows=dict(joining))
        method = replace(
            method, prescale=None, to_key=None, positions=positions and positions._replace(units={})
        )
    _round(builder, axes, method, source, ending, source_divided_by or {})


def _long_windows(builder: Builder, axes: Axes) -> dict[str, Windows]:
    target = builder.target
    tasks = math.prod(axes.planes.values()) * -(-axes.channels // 64)
    tasks *= math.prod(each.outputs for each in axes.windows.values())
    is_idle = tasks < 4 * target.cores and target.threads_for(4 * axes.volume) > 1
    parts: dict[str, Windows] = {}
    for axis, each in axes.windows.items():
        length = max(256, 8192 // axes.channels) if axis == axes.row else 64
        is_long = each.taps > (2 * length if is_idle else 1 << 16)
        if is_long and each.step == 1 and each.taps <= 2 * each.ratio:
            parts[axis] = Parts(
                each.inputs, each.outputs * -(-each.taps // length), length, 1, each
            )
    return parts


def _round(
    builder: Builder,
    axes: Axes,
    method: Method,
    source: Views,
    ending: Ending,
    source_divided_by: dict[str, Windows],
) -> None:
    target, size, x = builder.target, method.accumulator.size, source["x"]
    builder.reuse_scratch()
    moved = axes.volume * (max(x.stored.size, size) + 2)
    is_dense = has_dense_rows(axes, x) or bool(source_divided_by)
    passes = choose_passes(target, axes, size, is_dense, bool(method.positions))
    in_lanes = _wants_planes_in_lanes(builder, axes, passes, source, ending)
    if in_lanes:
        *outer, (plane, count) = axes.planes.items()
        axes = Axes(dict(outer), axes.windows, {plane: count})
        area = axes.volume // (math.prod(axes.planes.values()) * count)
        fitting = target.l1 // (4 * size * area)
        tile = min(round_up(max(1, fitting), _PLANES_IN_LANES), round_up(count, 8))
        sizes = {a: each.outputs for a, each in axes.windows.items()}
        grid = Grid.of(builder, axes, {**dict.fromkeys(axes.planes, 1), **sizes, plane: tile})
        passes = choose_passes(target, replace(axes, channel={plane: 64}), size, True)
    else:
        budget = target.task_bytes(axes.volume * size)
        # Scratch should stay in L1. Without any, long tasks lose least at their edges.
        budget = min(budget, target.l1) if len(passes) > 1 else 2 * budget
        grid = Grid.of(builder, axes, axes.tile_sizes(budget // size))
    source, stages = {name: grid.source(view) for name, view in source.items()}, list[Stage]()
    if in_lanes:
        tile_of_x = grid.scratch((), x.stored)
        stages.append(transposition_stage(builder, source["x"], tile_of_x, grid.nest(())))
        source = {"x": tile_of_x}
    if source_divided_by:
        stages += _divided(grid, method, source, source_divided_by)
    results = {name: view for name, view in ending.views.items() if name[0] == "y" and in_lanes}
    tiles = {n: grid.scratch(grid.tiles, v.stored).but(loaded=v.loaded) for n, v in results.items()}
    if in_lanes:
        ending = replace(ending, views=ending.views | tiles, stream=None)
    stages += Passes(grid, method, passes).stages(source, ending)
    for name, view in results.items():
        stages.append(transposition_stage(builder, tiles[name], view, grid.nest(grid.tiles)))
    builder.add_phase(stages, moved, grid.blocks)


def _wants_planes_in_lanes(
    builder: Builder, axes: Axes, passes: list[Pass], source: Views, ending: Ending
) -> bool:
    """Whether rows are so short that it pays to transpose planes into the lanes, and back."""
    if (
        axes.channel
        or not axes.planes
        or len(source) > 1
        or passes[-1].kernel in ("pool_runs", "pool_blocks")
    ):
        return False
    row, planes = axes.windows[axes.row], list(axes.planes.values())[-1]
    area = axes.volume // math.prod(axes.planes.values())
    lanes = builder.target.widths(4)[0]
    if axes.is_small or planes < 8 or area > 1024 or row.is_identity or row.outputs >= 2 * lanes:
        return False
    results = [view for name, view in ending.views.items() if name[0] == "y"]
    return all(view.stride(axes.row) in (0, view.stored.size) for view in (source["x"], *results))


def _divided(grid: Grid, method: Method, source: Views, by: dict[str, Windows]) -> list[Stage]:
    """Divide a tile of the source by its windows' divisors, and make that the source."""
    same = {axis: blocks_of(each.inputs, 1) for axis, each in grid.axes.windows.items()}
    tiles = {
        axis: Tiles(same[axis], *each.inputs, *each.inputs) for axis, each in grid.tiles.items()
    }
    inputs = Grid(grid.builder, replace(grid.axes, windows=dict(same)), grid.tile_sizes, tiles)
    ending = Ending({"y": grid.scratch((), method.accumulator)}, method.accumulator, by)
    stages = Passes(inputs, method, [Pass("pool_across", ())]).stages(source, ending)
    source["x"] = ending.views["y"]
    return stages
