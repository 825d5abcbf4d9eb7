"""Plans for max pooling's backward pass.

Each task owns a tile of dx. It zeroes that tile in scratch, adds the gradients of all windows that
touch it, and narrows it into dx. No two tasks write one element, so there are no atomics.
With many channels and small windows, each element of dx gathers its gradients instead.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from primnorm._planning.elementwise import Epilogue, elementwise_stage
from primnorm._planning.nest import View
from primnorm._planning.plan import Builder
from primnorm._planning.pool import FLOAT32_DEPTH, Pool, plan_forward
from primnorm._planning.pool_grid import Axes, Grid
from primnorm._planning.pool_method import Ending, Method, Pass, Views, choose_passes
from primnorm._planning.pool_passes import Passes
from primnorm._planning.pool_rounds import has_dense_rows
from primnorm._planning.stage import Stage, make_stage
from primnorm._planning.transposition import convert_stage
from primnorm._planning.windows import Anywhere, Sliding, Tiles
from primnorm._runtime.dtypes import FLOAT32, FLOAT64, INT32, UINT8, Format


def plan_max_backward(builder: Builder, pool: Pool, anywhere: bool = False) -> bool:
    """The views are `dy`, `y` for dx, and `position` or else `x`.

    With `anywhere`, an index may point outside its own window. Returns whether the kernels
    tally the positions, which tells of those out of range.
    """
    target, dx, views = builder.target, pool.views["y"], dict(pool.views)
    axes = pool.axes(dx)
    if "position" not in views and (stored := _precomputed_positions(builder, pool, axes)):
        views["position"] = stored
    if "position" in views and _can_gather(builder, pool, axes, views["position"]):
        _gather(builder, pool, axes, views)
        return False
    covers = {
        axis: Anywhere(each.outputs, each.inputs, each.outputs, 1)
        if anywhere
        else each.transposed()
        for axis, each in axes.windows.items()
    }
    overlaps = math.prod(each.taps for each in covers.values())
    wide = FLOAT64 if overlaps > FLOAT32_DEPTH else pool.arithmetic
    spread = replace(axes, windows=covers)
    budget = 1 << 24 if anywhere else target.task_bytes(axes.volume * wide.size)
    grid = Grid.of(builder, spread, spread.tile_sizes(budget // wide.size))
    builder.reuse_scratch()
    stages, everything = list[Stage](), grid.nest(grid.tiles)
    if "position" not in views:
        stages += _recompute(grid, pool, axes, views)
    sums = grid.scratch(grid.tiles, wide)
    moved = axes.volume * (dx.stored.size + 2)
    zeros = {"x": builder.constant(0, wide), "y": sums}
    stages.append(elementwise_stage(target, "fill", zeros, everything, wide.size, is_block=True))
    stages.append(_scatter(grid, pool, axes, views, sums))
    narrowing = {"x": sums, "y": grid.result(dx)}
    stages.append(
        convert_stage(target, narrowing, everything, stream=target.is_beyond_cache(moved))
    )
    builder.add_phase(stages, moved, grid.blocks)
    return True


def _can_gather(builder: Builder, pool: Pool, axes: Axes, position: View) -> bool:
    """Whether vectors of channels do better to ask each window that holds them for its gradient."""
    if pool.position != "taps" or position.stored != UINT8 or pool.epilogue.views or axes.is_small:
        return False
    asked = math.prod(each.taps / each.ratio for each in axes.windows.values())
    return axes.channels >= builder.target.widths(4)[0] and asked <= 9


def _gather(builder: Builder, pool: Pool, axes: Axes, given: Views) -> None:
    target, positions, dx = builder.target, pool.positions(), given["y"]
    sliding = {axis: each for axis, each in axes.windows.items() if isinstance(each, Sliding)}
    assert positions
    covers = {axis: each.covers() for axis, each in sliding.items()}
    spread = replace(axes, windows=dict(covers))
    grid = Grid.of(builder, spread, spread.tile_sizes(target.task_bytes(4 * axes.volume) // 2))
    views, weights = {"y": dx}, {}
    for number, (axis, each) in enumerate(sliding.items()):
        table, _, entries = grid.tiles[axis].tabulate()
        unit = positions.units[axis]
        views[f"origin{number}"] = grid.table(axis, table.skipped * unit, entries, INT32)
        weights[axis] = -unit * each.stride * covers[axis].step // each.step
    moved = axes.volume * (dx.stored.size + 2)
    source = {"x": given["dy"], "x_position": given["position"].but(loaded=INT32)}
    passes = Passes(
        grid, Method("sum", pool.arithmetic, weights=weights), [Pass("pool_across", tuple(covers))]
    )
    ending = Ending(views, stream=target.is_beyond_cache(moved))
    stages = passes.stages({name: grid.source(view) for name, view in source.items()}, ending)
    builder.add_phase(stages, moved, grid.blocks)


def _position_format(pool: Pool) -> Format:
    positions = pool.positions()
    assert positions
    taps = math.prod(each.taps for each in pool.windows.values())
    return UINT8 if pool.position == "taps" and taps <= 256 else positions.format


def _precomputed_positions(builder: Builder, pool: Pool, axes: Axes) -> View | None:
    """Find the maxima in a phase of their own, if there is room to keep them all."""
    sizes = {**axes.planes, **{a: each.outputs for a, each in axes.windows.items()}, **axes.channel}
    stored, x = _position_format(pool), pool.views["x"]
    if math.prod(sizes.values()) * stored.size > max(axes.volume * x.stored.size // 16, 4 << 20):
        return None
    table = builder.table(sizes, stored, shared=True)
    others = {axis: size for axis, size in sizes.items() if axis not in axes.windows}
    plan_forward(
        builder,
        replace(pool, sizes=others, views={"x": x, "y_position": table}, epilogue=Epilogue()),
    )
    return table


def _recompute(grid: Grid, pool: Pool, axes: Axes, views: Views) -> list[Stage]:
    """Find the maxima of just the windows that touch a tile."""
    tiles = {
        axis: Tiles.over(axes.windows[axis], *each.inputs) for axis, each in grid.tiles.items()
    }
    forward, x = Grid(grid.builder, axes, grid.tile_sizes, tiles), views["x"]
    method = Method("max", x.stored.in_registers, pool.positions())
    views["position"] = forward.scratch(tiles, _position_format(pool))
    passes = choose_passes(
        grid.builder.target,
        axes,
        method.accumulator.size,
        has_dense_rows(axes, x),
        has_positions=True,
    )
    ending = Ending({"y_position": views["position"]})
    return Passes(forward, method, passes).stages({"x": forward.source(x)}, ending)


def _scatter(grid: Grid, pool: Pool, axes: Axes, given: Views, sums: View) -> Stage:
    builder, nest, tile = grid.builder, grid.nest(()), grid.nest(grid.tiles)
    positions, size = pool.positions(), sums.stored.size
    assert positions
    total = math.prod(w.inputs if positions.in_input else w.taps for w in axes.windows.values())
    farthest = max(w.inputs + w.taps * w.step for w in axes.windows.values())
    exact = FLOAT32 if max(total, farthest, tile.volume() // 8) < 1 << 20 else FLOAT64
    spans_pixels = axes.channels == 1 or (
        axes.channels < 8 and not axes.is_small and builder.target.fits_period(axes.channels, 4)
    )
    period = axes.channels if spans_pixels else 1
    channel = next(iter(axes.channel), None)
    views = {
        "dy": given["dy"].but(loaded=sums.stored),
        "position": given["position"].but(loaded=exact),
        "sums": sums.but(
            strides={axis: sums.stride(axis) for axis in axes.planes}, access="uniform"
        ),
        "place": builder.constant(
            np.arange(tile.extent(channel)) if channel else 0, exact, [*axes.channel]
        ).within(nest.walks),
    }
    if is_real := pool.epilogue.views.get("is_real"):
        views["is_real"] = is_real
    parameters = {"positions": total}
    for number, axis in enumerate(pool.windows):
        windows, tiles = axes.windows[axis], grid.tiles[axis]
        if positions.in_input:
            views[f"start{number}"] = grid.per_tile(axis, -tiles.starts, exact)
        else:
            assert isinstance(windows, Sliding)
            # Every tile's windows start at one of a few offsets, which pick from one table.
            starts = tiles.input_starts * windows.stride - windows.before - tiles.starts
            offsets, kinds = np.unique(starts, return_inverse=True)
            longest = int(tiles.input_sizes.max())
            values = (offsets[:, None] + np.arange(longest) * windows.stride).ravel()
            repeats = period if axis == axes.row else 1
            views[f"start{number}"] = grid.table(axis, values, kinds * longest, exact, repeats)
        if number < len(pool.windows) - 1:
            views[f"radix{number}"] = builder.constant(positions.units[axis], exact)
            views[f"inverse_radix{number}"] = builder.constant(1 / positions.units[axis], exact)
        parameters[f"step{number}"] = 1 if positions.in_input else windows.step
        parameters[f"tile{number}"] = tile.extent(axis)
        parameters[f"stride{number}"] = sums.stride(axis) // size
    levels = grid.levels(nest, [*axes.windows, *([] if spans_pixels else axes.channel)], 4)
    return make_stage(
        "pool_scatter",
        views,
        nest,
        levels,
        builder.target.widths(4, period, 1),
        channel if spans_pixels else None,
        parameters,
        work=0 if axes.is_small else axes.volume,
        rank=len(pool.windows),
        counts_hits=positions.in_input or None,
    )
