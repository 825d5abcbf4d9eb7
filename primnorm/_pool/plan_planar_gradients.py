"""Plans the backward pass of small sliding windows over planes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from primnorm._family.reordering.kernels.convert import Convert
from primnorm._family.reordering.stages import convert_stage
from primnorm._family.windows import Sliding
from primnorm._fusion.epilogue import Epilogue, Source
from primnorm._plan import tuning
from primnorm._plan.builder import Builder
from primnorm._plan.sizes import minimum, round_up, same
from primnorm._plan.stage import Stage, make_stage
from primnorm._plan.tiles import Loops, cut, settled
from primnorm._plan.views import View
from primnorm._pool.axes import Axes
from primnorm._pool.kernels.planar_gradients import OuterAxis, PlanarGradients
from primnorm._pool.tiling import PoolTile, tile_sizes
from primnorm._simd.formats import INT32, Format


class TileGradients(NamedTuple):
    """Those of the windows that touch a tile of dx, in its scratch."""

    stages: list[Stage]
    dy: View
    argmax: View | None = None


def can_go_by_rows(builder: Builder, axes: Axes) -> bool:
    """`axes` are those of the forward pass."""
    *outer, row = windows = list(axes.windows.values())
    if not all(isinstance(each, Sliding) for each in windows) or any(w.dilation > 1 for w in outer):
        return False
    is_small = (
        max(math.prod(w.taps for w in windows), row.taps * row.dilation) <= tuning.MOST_BLOCK_TAPS
    )
    if not (is_small and same(axes.channels, 1) and row.advance <= tuning.LARGEST_BLOCK_STRIDE):
        return False
    return builder.size_class(row.inputs >= tuning.SHORTEST_GRADIENT_ROW)


def to_scratch(tile: PoolTile, view: View, stored: Format) -> tuple[Stage, View]:
    """The tile's part of dy or of an argmax, which `view` is at."""
    scratch = tile.scratch((), stored)
    copy = Convert(source=Source(x=view.but(loaded=stored)), epilogue=Epilogue(y=scratch))
    return convert_stage(tile.builder, copy, tile.inputs.sizes), scratch


def plan_by_rows(
    builder: Builder,
    forward: Axes,
    dx: View,
    gradients_for: Callable[[PoolTile], TileGradients],
    units: Mapping[str, int],
) -> None:
    """`units` has what a tap along each axis adds to an argmax."""
    windows: Any = forward.windows
    axes = replace(forward, windows={axis: each.transposed() for axis, each in windows.items()})
    target, tiles, row = builder.target, Loops.over_tiles(), windows[axes.row]
    arithmetic, size = dx.in_registers, dx.in_registers.size
    moved = axes.volume * (dx.stored.size + 2)
    elements = minimum(tuning.tile_bytes(target, moved), forward.advance * target.l1 // 2) // size
    sizes = tile_sizes(target, axes, elements)
    sizes[axes.row] = minimum(round_up(sizes[axes.row], row.stride), row.inputs)
    tile = PoolTile(builder, axes, cut(axes.outputs, settled(axes.outputs, sizes), tiles))
    builder.scratch({axes.row: tuning.MOST_BLOCK_TAPS}, arithmetic)  # to read before
    stages, dy, argmax = gradients_for(tile)

    def outer_axis(axis: str, each: Sliding) -> OuterAxis:
        return OuterAxis(
            taps=each.taps,
            stride=each.stride,
            unit=units.get(axis, 0),
            first_pixel=tile.outputs.start(axis)
            + each.before
            - tile.inputs.start(axis) * each.stride,
            windows=tile.inputs.sizes[axis],
            pitch=dy.stride(axis) // size,
        )

    def at_planes(view: View) -> View:
        return view.but(strides={a: view.stride(a) for a in axes.planes}, access="dense")

    kernel = PlanarGradients(
        dy=at_planes(dy),
        argmax=argmax and at_planes(argmax).but(loaded=INT32),
        dx=tile.outputs.of(dx).but(streams=tuning.is_beyond_cache(target, moved)),
        outer=tuple(outer_axis(*each) for each in list(windows.items())[:-1]),
        offers=_offers(builder, row, units.get(axes.row, 0)),
        first_window=(tile.outputs.start(axes.row) + row.before) // row.stride
        - tile.inputs.start(axes.row),
        windows=tile.inputs.sizes[axes.row],
    )
    nest, shape = tile.outputs.sizes, tuning.row_shape(target, size, unroll=1)
    stages.append(make_stage(kernel, nest, tile.levels(nest, list(windows), 3), shape))
    builder.add_phase(stages, 2 * moved, tiles.total)


def _offers(builder: Builder, row: Sliding, unit: int) -> tuple[tuple[tuple[int, int], ...], ...]:
    """As `PlanarGradients` takes them. The padding of `"same"` depends on the row's length."""
    shifts = (n for n in range(1, row.stride) if builder.size_class(row.before % row.stride == n))
    shift = next(shifts, 0)
    return tuple(
        tuple(
            (distance // row.stride, tap * unit)
            for tap in range(row.taps)
            if (distance := pixel + shift - tap * row.dilation) % row.stride == 0
        )
        for pixel in range(row.stride)
    )
