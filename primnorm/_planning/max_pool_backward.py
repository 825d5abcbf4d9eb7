"""Plans for max pooling's backward pass.

Each task owns a tile of dx. It zeroes that tile, in scratch unless dx itself will do, and adds the
gradients of all windows that touch it. No two tasks write one element, so there are no atomics.
With many channels and small windows, each element of dx gathers its gradients instead.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from primnorm._planning.elementwise import Epilogue, elementwise_stage
from primnorm._planning.nest import Ints, Nest, View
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

_LONG_RUN, _LARGEST_TABLE = 128, 4096  # elements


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
    if (
        math.prod(each.outputs for each in axes.windows.values()) * axes.channels < _LONG_RUN
        and not anywhere
    ):
        budget = min(budget, _LARGEST_TABLE * wide.size)  # so that a run can span planes
    grid = Grid.of(builder, spread, spread.tile_sizes(budget // wide.size))
    builder.reuse_scratch()
    stages, everything = list[Stage](), grid.nest(grid.tiles)
    if "position" not in views:
        stages += _recompute(grid, pool, axes, views)
    moved = axes.volume * (dx.stored.size + 2)
    sums, stream = grid.scratch(grid.tiles, wide), target.is_beyond_cache(moved)
    is_like_dx = dx.stored == wide and all(
        dx.stride(a) == sums.stride(a) for a in everything.axes if everything.extent(a) > 1
    )
    if (
        is_direct := is_like_dx
        and not stream
        and all(w.axis in axes.planes for w in everything.walks)
    ):
        sums = grid.result(dx)
    zeros = {"x": builder.constant(0, wide), "y": sums}
    stages.append(elementwise_stage(target, "fill", zeros, everything, wide.size, is_block=True))
    stages.append(_scatter(grid, pool, axes, views, sums))
    if not is_direct:
        stages.append(
            convert_stage(target, {"x": sums, "y": grid.result(dx)}, everything, stream=stream)
        )
    builder.add_phase(stages, moved, grid.blocks)
    return True


def _can_gather(builder: Builder, pool: Pool, axes: Axes, position: View) -> bool:
    """Whether vectors of channels do better to ask each window that holds them for its gradient."""
    if pool.position != "taps" or position.stored != UINT8 or pool.epilogue.views or axes.is_small:
        return False
    asked = math.prod(each.taps / each.ratio for each in axes.windows.values())
    return axes.channels > builder.target.widths(4)[0] and asked <= 9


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


class _Run:
    """The innermost axes of a tile of dy, which tables over all of them turn into one long row."""

    def __init__(self, grid: Grid, dense: Collection[View], stored: Format) -> None:
        self._grid, self._stored, self.nest = grid, stored, grid.nest(())
        self.axes = self.nest.axes[-1:]
        if not all(view.stride(self.axes[0]) for view in dense):
            return
        for axis in self.nest.axes[-2::-1] if not grid.axes.is_small else ():
            inner, volume = self.axes[0], self.nest.volume(self.axes)
            is_joined = all(v.stride(axis) == v.stride(self.nest.axes[-1]) * volume for v in dense)
            is_long = volume >= _LONG_RUN or volume * self.nest.extent(axis) > _LARGEST_TABLE
            if (
                self.nest.is_walked(inner)
                or is_long
                or not (is_joined or self.nest.extent(axis) == 1)
            ):
                break
            self.axes.insert(0, axis)

    @property
    def joined(self) -> Nest:
        """The tile's nest, with the run as one axis that has the name of its last."""
        first, last, inner = self.axes[0], self.axes[-1], self.nest.volume(self.axes[1:])
        sizes = {a: size for a, size in self.nest.sizes.items() if a not in self.axes}
        walks = (w.scaled(last, inner) if w.axis == first else w for w in self.nest.walks)
        return Nest({**sizes, last: self.nest.sizes[first] * inner}, tuple(walks))

    def table(self, values: Mapping[str, Ints]) -> View:
        """The sum of values along some axes. Any with a walk must be the run's first, or alone."""
        axes = self.axes if set(values) <= set(self.axes) else list(values)
        columns = [values.get(axis, np.zeros(self.nest.extent(axis), int)) for axis in axes]
        return self._grid.builder.constant(sum(np.ix_(*columns)), self._stored, axes).within(
            self.nest.walks
        )


def _scatter(grid: Grid, pool: Pool, axes: Axes, given: Views, sums: View) -> Stage:
    builder, tile = grid.builder, grid.nest(grid.tiles)
    positions, size = pool.positions(), sums.stored.size
    assert positions
    total = math.prod(w.inputs if positions.in_input else w.taps for w in axes.windows.values())
    farthest = max(w.inputs + w.taps * w.step for w in axes.windows.values())
    exact = FLOAT32 if max(total, farthest, tile.volume() // 8) < 1 << 20 else FLOAT64
    views = {
        "dy": given["dy"].but(loaded=sums.stored),
        "position": given["position"].but(loaded=exact),
    }
    if is_real := pool.epilogue.views.get("is_real"):
        views["is_real"] = is_real
    run = _Run(grid, views.values(), exact)
    unpooled = {axis: sums.stride(axis) for axis in (*axes.planes, *axes.channel)}
    places = {
        a: np.arange(tile.extent(a)) * unpooled.pop(a) // size for a in run.axes if a in unpooled
    }
    views["place"] = run.table(places) if places else builder.constant(0, exact)
    views["sums"] = sums.but(strides=unpooled, access="uniform")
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
            table = run.table(
                {axis: (offsets[:, None] + np.arange(longest) * windows.stride).ravel()}
            )
            jumps = {**table.jumps, axis: kinds * longest * table.stride(axis)}
            views[f"start{number}"] = table.but(jumps=jumps)
        if number < len(pool.windows) - 1:
            views[f"radix{number}"] = builder.constant(positions.units[axis], exact)
            views[f"inverse_radix{number}"] = builder.constant(1 / positions.units[axis], exact)
        parameters[f"step{number}"] = 1 if positions.in_input else windows.step
        parameters[f"tile{number}"] = tile.extent(axis)
        parameters[f"stride{number}"] = sums.stride(axis) // size
    views = {name: view.pinned(run.nest.walks) for name, view in views.items()}
    nest = run.joined
    *outer, row = nest.axes
    return make_stage(
        "pool_scatter",
        views,
        nest,
        [*nest.pick(outer, 4), row],
        builder.target.widths(4, 1, 1),
        None,
        parameters,
        work=0 if axes.is_small else axes.volume,
        rank=len(pool.windows),
        counts_hits=positions.in_input or None,
    )
