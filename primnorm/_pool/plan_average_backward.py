"""Plans average pooling's backward pass, which is a pool too.

An element of dx is the sum, over the windows that hold it, of dy over the window's divisor.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from primnorm._family.windows import Windows, identity
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import Size
from primnorm._plan.stage import Stage
from primnorm._plan.views import Nest, View
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.along import PoolCopy
from primnorm._pool.kernels.base import Delivery
from primnorm._pool.kinds.average import Average
from primnorm._pool.passes import Pass
from primnorm._pool.plan import plan_pool
from primnorm._pool.plan_planar_gradients import TileGradients, can_go_by_rows, plan_by_rows
from primnorm._pool.problem import PoolProblem
from primnorm._pool.stages.tile import into_partials, pool_tile
from primnorm._pool.tiling import PoolTile
from primnorm._simd.formats import Format


def plan_average_backward(
    builder: Builder,
    forward: Average,
    nest: Nest,
    windows: Mapping[str, Windows],
    dy: View,
    dx: Epilogue,
    is_careful: bool,
) -> None:
    """`nest` and `windows` are those of the forward pass."""
    transposed, arithmetic = {}, dx.y.loaded
    # What all windows are divided by is applied to the sums, and what varies to dy.
    sized = forward.sized_by(windows if forward.divisor is None else {})
    divisor = sized.size if forward.divisor is None else forward.divisor
    axes = Axes.arrange(nest, windows, (dy, dx))
    # With a divisor of the caller's, a sum of quotients could overflow on its way.
    is_plain = forward.divisor is None and not dx.is_real
    if is_plain and axes.windows[axes.row].advance > 1 and can_go_by_rows(builder, axes):

        def gradients_for(tile: PoolTile) -> TileGradients:
            return TileGradients(
                *_divide_tile(divisor, sized.uneven, arithmetic, tile, Source(x=dy))
            )

        plan_by_rows(builder, axes, dx.y, gradients_for, {})
        return
    for axis, each in windows.items():
        transposed[axis] = identity(each.inputs) if each.is_global else each.transposed()
        if each.is_global:  # dy only has to be broadcast
            dy = dy.but(strides={**dy.strides, axis: 0})
    source, delivery = Source(x=dy), Delivery(epilogue=dx)
    problem = PoolProblem(
        axes=Axes.arrange(nest, transposed, (source, delivery)),
        arithmetic=arithmetic,
        source=source,
        delivery=delivery,
        prologue=partial(_divide_tile, 1, sized.uneven, arithmetic) if sized.uneven else None,
        is_careful=is_careful,
    )
    plan_pool(builder, Average(divisor=divisor, sums_in_floats=True), problem)


def _divide_tile(
    size: Size, uneven: Mapping[str, Windows] | None, arithmetic: Format, tile: PoolTile, dy: Source
) -> tuple[list[Stage], View]:
    """A `Prologue`, which divides dy by its windows' sizes: an average of one element."""
    divided = tile.scratch((), arithmetic)
    axes = replace(tile.axes, windows={a: identity(w.inputs) for a, w in tile.windows.items()})
    kind = Average(accumulator=arithmetic, size=size, size_format=arithmetic, uneven=uneven)
    problem = PoolProblem(
        axes=axes, arithmetic=arithmetic, source=dy, delivery=into_partials([divided])
    )
    inputs = PoolTile(tile.builder, axes, tile.inputs)
    return pool_tile(inputs, kind, problem, [Pass(PoolCopy)]), divided
